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
        """Sets every element to `value`, which may be a Scalar, and removes the mark of a failed call."""
        self._elements.fill(value)

    def fill(self, value: Any) -> None:
        """As `clear`."""
        self.clear(value)

    def reset(self) -> None:
        """Sets every element to zero."""
        self.clear()

    def write(self, value: Any) -> None:
        """Replaces the contents with a host or resident array. Another shape is a `ValueError`."""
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
    """An array that is kept between calls, as `td.workspace` makes it. Annotate it as `td.Workspace[T]`.

    Each loop may use a workspace in just one of these ways, or else the call raises `td.RaceError`:

    - It gathers: it reads any elements, and writes none.
    - It owns: each iteration reads and writes only the element at the loop's index.
    - It fills: it stores only through the slots of a `td.Counter`.
    """

    __slots__ = ()
    _type = WorkspaceType
    _maker = "td.workspace"


class Atomics(_FixedSize, Generic[T]):
    """Integers that many iterations update at once, from `td.atomics`. Annotate them as `td.Atomics[T]`.

    A kernel does not index them, but calls these methods:

    - `add`, `sub`, `min`, `max`, `and_`, `or_` and `xor` take `(index, value)`, and give nothing. A loop
      keeps to one of them, except that `add` and `sub` go together.
    - `load(index)` gives an element, in a loop that does not update these atomics.

    A loop over `td.unordered` may mix those, and may also call these:

    - `fetch_add`, `fetch_min`, `fetch_max` and `exchange` take `(index, value)`, and give the old element.
    - `compare_exchange(index, expected, value)` stores if the element equals `expected`, and gives the old
      element.
    - `store(index, value)` sets an element.
    """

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
    """A list that kernels append to, from `td.append_list`. Annotate it as `td.AppendList[T]`.

    A kernel calls `append(value)` in a loop over `td.unordered`. It can also use `reset()`, `count`,
    `capacity` and `overflowed`, and read the elements in a loop that does not append. On the host, `read()`
    gives a `RuntimeWarning` if any append was dropped.
    """

    __slots__ = ()
    _type = AppendListType
    _maker = "td.append_list"

    def __init__(self, dtype: Any, capacity: int) -> None:
        super().__init__(dtype, capacity)
        self._header = zeros(1, np.int32)

    @property
    def overflowed(self) -> Scalar:
        """Whether the calls so far have dropped an append, as a `bool` Scalar. It does not wait."""
        return snapshot(self._header, self.capacity, exceeds)

    def reset(self) -> None:
        """Empties the list, clears `overflowed`, and removes the mark of a failed call."""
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
    """Hands out the slots of one workspace. `td.counter` makes one, and `td.Counter` annotates it.

    In a loop over `td.unordered`, `slot = workspace.claim(counter)` reserves the next element, and
    `workspace.store(slot, value)` fills it. `slot.valid` is false if the workspace was full, and the store
    then does nothing.
    """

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
        """How many slots have been handed out, as a `td.Count`."""
        return count_of(self._header, self._maximum)

    @property
    def overflowed(self) -> Scalar:
        """Whether a claim so far has found the workspace full, as a `bool` Scalar. It does not wait."""
        return snapshot(self._header, self._maximum, exceeds)

    def read(self) -> int:
        """Waits, and gives the number of slots that have been handed out."""
        return self.count.read()

    def read_async(self) -> Any:
        """Starts a `read()` and gives an awaitable. The result is the count as of this call."""
        return self.count.read_async()

    def reset(self) -> None:
        """Makes every slot free again, and removes the mark of a failed call. The workspace is left alone."""
        self._header.fill(0)

    def destroy(self) -> None:
        """Frees the counter, after the calls that are already queued. The workspace is left alone."""
        self._header.destroy()

    def __repr__(self) -> str:
        return f"Counter(target={self._target!r})"


def workspace(dtype: Any, size: int) -> Workspace[Any]:
    """Makes a `td.Workspace` of `size` zeroed elements, which kernels gather from, own or fill.

    `dtype` is `i32`, `u32`, `f32`, a vector or matrix of those, an `IntEnum`, or a struct of such fields.
    """
    return Workspace(dtype, size)


def atomics(dtype: Any, size: int) -> Atomics[Any]:
    """Makes a `td.Atomics` of `size` zeros, which many iterations may update. `dtype` is `i32` or `u32`."""
    return Atomics(dtype, size)


def append_list(dtype: Any, capacity: int) -> AppendList[Any]:
    """Makes an empty `td.AppendList`, with room for `capacity` elements of a type that a workspace allows.

    Once the list is full it ignores further appends, and sets `overflowed`.
    """
    return AppendList(dtype, capacity)


def counter(target: Workspace[Any]) -> Counter:
    """Makes a `td.Counter` that hands out the slots of the workspace `target`, and of no other."""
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
