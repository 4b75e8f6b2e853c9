"""Workspaces, atomics, append lists and counters on the host, and as arguments."""

from __future__ import annotations

import functools
import operator
import warnings
from dataclasses import replace
from types import GenericAlias
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from treadle import ir
from treadle.graph.routines import Routine
from treadle.lang.resources import (
    AppendListType,
    AtomicsType,
    CounterType,
    ResourceType,
    WorkspaceType,
    exceeds,
    header_buffer,
    header_reset,
)
from treadle.lang.types import ArrayType, resolve_value
from treadle.runtime import calls, deferral, queue
from treadle.runtime.arguments import Binding, bind
from treadle.runtime.contents import as_contents
from treadle.runtime.creation import zeros
from treadle.runtime.host_arrays import HostArray
from treadle.runtime.operands import Operands
from treadle.runtime.residents import Resident, as_resident, storage_of
from treadle.runtime.scalars import Scalar
from treadle.runtime.settings import current
from treadle.structured.counts import Count, Counted, Stored, count_of, snapshot

T = TypeVar("T")


class _Resource(Stored):
    """A workspace, atomics or an append list. Each subclass is also the annotation for its parameters."""

    __slots__ = ()
    _type: ClassVar[type[ResourceType]]
    _maker: ClassVar[str]

    def __class_getitem__(cls, arguments: Any) -> GenericAlias:
        return GenericAlias(cls, arguments)

    def __init__(self, dtype: Any, capacity: int) -> None:
        element = resolve_value(dtype)
        self._type(element)
        try:
            capacity = operator.index(capacity)
        except TypeError:
            raise TypeError(f"the size of {self._maker}(T, size) is an integer, not {capacity!r}") from None
        self._elements = zeros(capacity, element)

    @classmethod
    def __treadle_parameter__(cls, *elements: Any) -> ResourceType:
        if len(elements) != 1:
            raise TypeError(f"td.{cls.__name__} needs one element type, as in td.{cls.__name__}[i32]")
        return cls._type(elements[0] if isinstance(elements[0], TypeVar) else resolve_value(elements[0]))

    def _as_array(self, concrete: ArrayType, into: Binding) -> ArrayType:
        into.forbid_writing(
            f"the kernel writes it, but what {self._maker} makes is read-only as an Array; declare the "
            f"parameter as td.{type(self).__name__}[{concrete.element}]"
        )
        return super()._as_array(concrete, into)


class _FixedSize(_Resource):
    """A resource that has no count, so that all its elements exist."""

    __slots__ = ()

    def __treadle_resident__(self) -> Resident:
        return self._elements

    def clear(self, value: Any = 0) -> None:
        """Sets every element to one value, which may be a Scalar. It removes the mark of a failed call."""
        self._elements.fill(value)

    def fill(self, value: Any) -> None:
        """As `clear`."""
        self.clear(value)

    def reset(self) -> None:
        """Sets every element to zero."""
        self.clear()

    def write(self, value: Any) -> None:
        """Sets new contents of the same shape, from the host or from something resident."""
        given = as_resident(value)
        data = given if isinstance(given, Resident) else as_contents(given, self.dtype)
        if data.shape != self.shape:
            raise ValueError(
                f"cannot write an array of shape {data.shape} into one of {self.shape}, whose size is fixed; "
                f"make a new one with {self._maker}, or set every element with clear()"
            )
        self._elements.write(data)

    def __getitem__(self, index: Any) -> Scalar:
        element: Scalar = self._elements[index]
        return element


class Workspace(_FixedSize, Generic[T]):
    """`td.Workspace[T]`: an array that is kept between calls, and has one role in each loop."""

    __slots__ = ()
    _type = WorkspaceType
    _maker = "td.workspace"


class Atomics(_FixedSize, Generic[T]):
    """`td.Atomics[T]`: integers that a kernel changes only by indivisible operations."""

    __slots__ = ()
    _type = AtomicsType
    _maker = "td.atomics"


@functools.cache
def _emptier() -> Routine:
    """Returns the routine that zeroes a list's header. It claims to write the elements, to unmark them."""
    length, header = ir.Param("length", ir.I32), header_buffer("list")
    buffers = (ir.Buffer("list", (length,), 4, ir.U32), header)
    made = Routine.of(ir.Function("reset", buffers, (length,), [header_reset(header)]))
    made.writes = (True, True)
    return made


class AppendList(_Resource, Counted, Generic[T]):
    """`td.AppendList[T]`: a list that kernels append to, with a capacity, a count and an overflow flag."""

    __slots__ = ()
    _type = AppendListType
    _maker = "td.append_list"

    def __init__(self, dtype: Any, capacity: int) -> None:
        super().__init__(dtype, capacity)
        self._header = zeros(1, np.int32)

    @property
    def overflowed(self) -> Scalar:
        """Whether an append has been dropped, at this point in the queue. It does not wait."""
        return snapshot(self._header, self.capacity, exceeds)

    def reset(self) -> None:
        """Empties it, lowers its flag, and removes the mark of a failed call."""
        with queue.LOCK:
            storages = [storage_of(self._elements), storage_of(self._header)]
            if not deferral.active():
                self._header.fill(0)
                storages[0].mark = None
                return
            operands = Operands(storages, [self._elements.nbytes // 4], clears=True)
            calls.submit(_emptier(), operands, current())

    def _first(self, asked: int, elements: HostArray) -> HostArray:
        if asked > len(elements):
            warnings.warn(
                f"the append list overflowed its capacity of {len(elements):,}, so some appends were "
                "dropped; make a larger one",
                RuntimeWarning,
                stacklevel=3,
            )
        return super()._first(asked, elements)


class Counter:
    """`td.Counter`: hands out the slots of one workspace."""

    __slots__ = ("__weakref__", "_header", "_maximum", "_target")

    def __init__(self, target: Workspace[Any]) -> None:
        if not isinstance(target, Workspace):
            raise TypeError(
                f"the target of a counter is a workspace, not a value of type {type(target).__name__}; make "
                "one with td.workspace(T, size)"
            )
        storage_of(target._elements)
        self._target = target
        self._maximum = target.capacity
        self._header = zeros(1, np.int32)

    @classmethod
    def __treadle_parameter__(cls) -> CounterType:
        return CounterType()

    @property
    def count(self) -> Count:
        """How many slots have been handed out."""
        return count_of(self._header, self._maximum)

    @property
    def overflowed(self) -> Scalar:
        """Whether a claim has found the workspace full, at this point in the queue. It does not wait."""
        return snapshot(self._header, self._maximum, exceeds)

    def read(self) -> int:
        """Waits, and gives the count."""
        return self.count.read()

    def read_async(self) -> Any:
        """As `read`, to be awaited."""
        return self.count.read_async()

    def reset(self) -> None:
        """Makes every slot free again, and removes the mark of a failed call. The workspace is left alone."""
        self._header.fill(0)

    def destroy(self) -> None:
        """Frees it, after the calls that are already queued. The workspace is left alone."""
        self._header.destroy()

    def __repr__(self) -> str:
        return f"Counter(target={self._target!r})"


def workspace(dtype: Any, size: int) -> Workspace[Any]:
    """A zeroed array that kernels gather from, own by index, or fill through slots."""
    return Workspace(dtype, size)


def atomics(dtype: Any, size: int) -> Atomics[Any]:
    """Zeroed `i32` or `u32` numbers that many iterations may update at once."""
    return Atomics(dtype, size)


def append_list(dtype: Any, capacity: int) -> AppendList[Any]:
    """An empty list. Once it is full it ignores further appends, and raises its flag."""
    return AppendList(dtype, capacity)


def counter(target: Workspace[Any]) -> Counter:
    """A counter that reserves slots of this workspace only."""
    return Counter(target)


def _kind_of(value: Any) -> str:
    return f"a value of type {type(value).__name__}"


@bind.register
def _bind_resource(declared: ResourceType, value: Any, into: Binding) -> ResourceType:
    kind = next(each for each in (Workspace, Atomics, AppendList) if each._type is type(declared))
    if not isinstance(value, kind):
        raise TypeError(
            f"expected {declared}, but got {_kind_of(value)}; make one with {kind._maker}(T, size)"
        )
    element = into.variables[declared.element] if isinstance(declared.element, TypeVar) else declared.element
    concrete, elements = replace(declared, element=element), value._elements
    if (elements.dtype, elements.shape[1:]) != (element.dtype, element.shape):
        held = resolve_value(np.dtype((elements.dtype, elements.shape[1:])))
        raise TypeError(
            f"expected {concrete}, but this one holds {held}; make it with {kind._maker}({element}, size), "
            "or change the annotation"
        )
    into.add_array(storage_of(elements), [len(elements)])
    if isinstance(value, AppendList):
        return AppendListType(element, 1, into.add_header(value._header, value.capacity))
    return concrete


@bind.register
def _bind_counter(declared: CounterType, value: Any, into: Binding) -> CounterType:
    if not isinstance(value, Counter):
        raise TypeError(
            f"expected td.Counter, but got {_kind_of(value)}; make one with td.counter(target=workspace)"
        )
    if sum(given is value for _, given in into.pairs) > 1:
        raise TypeError("the same counter is passed twice; give the kernel one parameter for both")
    target = next((parameter.name for parameter, given in into.pairs if given is value._target), None)
    for parameter, given in into.pairs if target is None else ():
        if isinstance(parameter.type, WorkspaceType) and isinstance(given, Workspace):
            raise TypeError(
                f"it is passed with the workspace `{parameter.name}`, which is not its target; pass its "
                f"target, or a counter made by td.counter(target={parameter.name})"
            )
    into.numbers.append(value._maximum)
    return CounterType(into.add_header(value._header, value._maximum), target)
