"""Workspaces, atomics, append lists and counters inside a kernel, and the IR of their methods."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

from treadle import ir
from treadle.frontend.arrays import access, memory
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import convert
from treadle.frontend.parameters import Declared, Deferred, declare, declare_array
from treadle.frontend.registry import intrinsic
from treadle.frontend.resources.counts import CountValue, declare_maximum, with_count
from treadle.frontend.resources.slots import NamedSlot, Reservation
from treadle.frontend.scalars.weak import weak_number
from treadle.frontend.values import ArrayView, Data, Partial, Place, Restricted, number, shown, zero
from treadle.lang.resources import (
    AppendListType,
    AtomicsType,
    CounterType,
    WorkspaceType,
    exceeds,
    header_reset,
)

H = TypeVar("H", bound=Callable[..., Any])


@dataclass(frozen=True)
class ResourceValue(Restricted):
    name: str
    kind: ClassVar[str]
    methods: ClassVar[dict[str, Callable[..., Any]]]
    properties: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        cls.methods = {}

    def __str__(self) -> str:
        return f"the {self.kind} `{self.name}`"

    def bound_to(self, b: Builder, name: str, role: str) -> Restricted:
        if role == "parameter":
            return self
        what = "returned" if role == "result" else f"given a second name, `{name}`"
        raise b.error(
            f"{self} cannot be {what}", f"Use `{self.name}` itself, or pass it to a helper as an argument."
        )


@dataclass(frozen=True)
class _Elements(ResourceValue):
    view: ArrayView
    properties: ClassVar[tuple[str, ...]] = ("capacity", "dtype", "ndim", "shape", "size")

    def as_array(self, b: Builder) -> ArrayView:
        return self.view

    def length(self, b: Builder) -> ir.Value:
        return self.view.shape[0]


class _WorkspaceValue(_Elements):
    kind = "workspace"


class _AtomicsValue(_Elements):
    kind = "atomics"

    def as_array(self, b: Builder) -> ArrayView:
        raise b.error(
            f"{self} cannot be indexed",
            f"Use its operations, such as `{self.name}.add(index, value)` and `{self.name}.load(index)`, or "
            f"declare the parameter as Array[{self.view.element}] to read it.",
        )


@dataclass(frozen=True)
class _AppendListValue(_Elements):
    count: CountValue
    kind = "append list"
    properties = (*_Elements.properties, "count", "overflowed")

    def as_array(self, b: Builder) -> ArrayView:
        return replace(self.view, shape=(self.length(b), *self.view.shape[1:]))

    def length(self, b: Builder) -> ir.Value:
        return self.count.load(b).leaf


@dataclass(frozen=True)
class _CounterValue(ResourceValue):
    count: CountValue
    target: str | None
    kind = "counter"
    properties = ("count", "overflowed")


def atomic_view(value: Any) -> Any:
    """Gives the array behind atomics or a workspace, for an entry's `td.atomic_add` and its like."""
    return value.view if isinstance(value, (_AtomicsValue, _WorkspaceValue)) else value


@declare.register(WorkspaceType)
@declare.register(AtomicsType)
def _(type: WorkspaceType | AtomicsType, name: str) -> Declared:
    array = declare_array(type, name)
    value = (_WorkspaceValue if isinstance(type, WorkspaceType) else _AtomicsValue)(name, array.value)

    def start(b: Builder, others: object) -> ResourceValue:
        b.uses.kinds[array.buffers[0]] = value.kind
        return value

    return array._replace(value=Deferred(start))


@declare.register
def _(type: AppendListType, name: str) -> Declared:
    array = declare_array(type, name)

    def make(b: Builder, count: CountValue) -> ResourceValue:
        b.uses.kinds[array.value.buffer] = _AppendListValue.kind
        return _AppendListValue(name, array.value, replace(count, producer=name))

    return with_count(array, name, type.shares, make)


@declare.register
def _(type: CounterType, name: str) -> Declared:
    def make(b: Builder, count: CountValue) -> ResourceValue:
        return _CounterValue(name, replace(count, producer=name), type.target)

    return with_count(declare_maximum(name), name, type.shares, make)


@access.subscript.register
def _(owner: ResourceValue, b: Builder, index: Any) -> Any:
    return access.subscript(owner.as_array(b), b, index)


@access.attribute.register(ResourceValue)
def _(owner: Any, b: Builder, name: str) -> Any:
    if name in owner.methods:
        return Partial(owner.methods[name], (owner,))
    if name not in owner.properties:
        listed = ", ".join([*(f"{method}()" for method in owner.methods), *owner.properties])
        raise b.error(f"{owner} has no `{name}` in a kernel", f"It has {listed}.")
    if name in ("count", "overflowed"):
        return owner.count if name == "count" else number(exceeds(owner.count.word(b), owner.count.maximum))
    if name == "capacity":
        return weak_number(owner.view.shape[0])
    return access.attribute(replace(owner.view, shape=(owner.length(b), *owner.view.shape[1:])), b, name)


def _method(*owners: type[ResourceValue], places: bool = False) -> Callable[[H], H]:
    def register(handler: H) -> H:
        for owner in owners:
            owner.methods[handler.__name__] = handler
        return intrinsic(places=places)(handler)

    return register


@_method(_WorkspaceValue, _AtomicsValue)
def clear(b: Builder, self: _Elements, /, value: Any = None) -> None:
    buffer, element = self.view.buffer, self.view.element
    is_zero = value is None or (type(value) is int and value == 0)
    filling = zero(element) if is_zero else convert(b, value, element, f"an element of `{self.name}`")
    loop = b.emit(
        ir.For(ir.Slot("index", ir.I32), ir.ZERO, buffer.shape[0], ir.ONE, [], "parallel", b.span())
    )
    b.uses.note(loop, self.name, "clear")
    b.within(loop.body, lambda: memory.store(b, Place(buffer, (loop.index,), element), filling))


@_method(_WorkspaceValue, _AtomicsValue, _AppendListValue, _CounterValue)
def reset(b: Builder, self: ResourceValue, /) -> None:
    if isinstance(self, (_AppendListValue, _CounterValue)):
        b.uses.note(b.emit(header_reset(self.count.header, b.span())), self.name, "reset")
    elif isinstance(self, _Elements):
        clear(b, self)
        b.uses.note(b.out[-1], self.name, "reset")


def _reserve(
    b: Builder, source: _AppendListValue | _CounterValue, into: ArrayView, operation: str
) -> Reservation:
    """Takes the next place in an array. The header counts on when the array is full, but never wraps."""
    span = b.span()

    def update(name: str, operand: ir.Value) -> ir.Atomic:
        return ir.Atomic(source.count.header, (ir.ZERO,), ir.ZERO, ir.I32, name, (operand,), span=span)

    taken = b.emit(update("add", ir.ONE))
    b.uses.note(taken, source.name, operation)
    position = ir.cast(taken, ir.U32)
    b.emit(ir.If(position >= ir.FAR_PAST_FULL, [update("exchange", source.count.maximum + 1)]))
    return Reservation(into, taken, position < ir.cast(into.buffer.shape[0], ir.U32))


def _fill(b: Builder, claim: Reservation, value: Data) -> ir.If:
    guard = b.emit(ir.If(claim.valid, []))
    b.within(
        guard.then, lambda: memory.store(b, Place(claim.array.buffer, (claim.index,), value.type), value)
    )
    for each in guard.then:
        assert isinstance(each, ir.Store)
        each.reserved = True
    return guard


@_method(_AppendListValue)
def append(b: Builder, self: _AppendListValue, /, value: Any) -> None:
    element = convert(b, value, self.view.element, f"an element of `{self.name}`")
    _fill(b, _reserve(b, self, self.view, "append"), element)


@_method(_WorkspaceValue)
def claim(b: Builder, self: _WorkspaceValue, /, counter: Any) -> Reservation:
    if not isinstance(counter, _CounterValue):
        raise b.error(
            f"`claim` takes a counter, not {shown(counter)}",
            f"Make one with `td.counter(target={self.name})`, and pass it as a td.Counter.",
        )
    if counter.target not in (None, self.name):
        b.uses.strays[counter.name] = self.name
    return _reserve(b, counter, self.view, "claim")


@_method(_WorkspaceValue, places=True)
def store(b: Builder, self: _WorkspaceValue, /, slot: Any, value: Any) -> None:
    taken = slot.reservation if isinstance(slot, NamedSlot) else slot
    if not isinstance(taken, Reservation):
        raise b.error(
            f"`store` takes a slot, not {shown(slot)}",
            f"Get one with `slot = {self.name}.claim(counter)`, or write `{self.name}[i] = value`.",
        )
    if taken.array != self.view:
        owner = taken.array.buffer.name
        raise b.error(
            f"this slot was claimed from `{owner}`, so it gives no right to store in `{self.name}`",
            f"Store it in `{owner}`, or claim a slot of `{self.name}` with a counter of its own.",
        )
    element = convert(b, memory.load(b, value), self.view.element, f"an element of `{self.name}`")
    b.uses.slots[_fill(b, taken, element)] = (taken.index, b.span())


def _atomic(b: Builder, owner: _AtomicsValue, method: str, index: Any, *operands: Any) -> Data:
    place = access.subscript(owner.view, b, index)
    leaves = tuple(convert(b, each, place.type, f"an element of `{owner.name}`").leaf for each in operands)
    operation = "exchange" if method == "store" else method.removeprefix("fetch_").rstrip("_")
    made = ir.Atomic(place.buffer, place.indices, ir.ZERO, place.type.unit, operation, leaves, span=b.span())
    b.uses.note(b.emit(made), owner.name, method)
    return number(made)


def _define_update(name: str, *, gives_old: bool) -> None:
    def update(b: Builder, self: _AtomicsValue, /, index: Any, value: Any) -> Data | None:
        old = _atomic(b, self, name, index, value)
        return old if gives_old else None

    update.__name__ = name
    _method(_AtomicsValue)(update)


for _name in ("add", "sub", "min", "max", "and_", "or_", "xor", "store"):
    _define_update(_name, gives_old=False)
for _name in ("fetch_add", "fetch_min", "fetch_max", "exchange"):
    _define_update(_name, gives_old=True)


@_method(_AtomicsValue)
def load(b: Builder, self: _AtomicsValue, /, index: Any) -> Data:
    return _atomic(b, self, "load", index)


@_method(_AtomicsValue)
def compare_exchange(b: Builder, self: _AtomicsValue, /, index: Any, expected: Any, value: Any) -> Data:
    return _atomic(b, self, "compare_exchange", index, expected, value)
