"""What a `for` can run over. Each iterable is one or more ranges, and a way to make an item from indices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import EnumMeta
from functools import partial, reduce
from typing import Any, ClassVar, NamedTuple

from treadle import ir
from treadle.frontend import host
from treadle.frontend.arrays import access, memory
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import Kind, common, convert, kind_of, origin_of
from treadle.frontend.originals import np
from treadle.frontend.registry import intrinsic
from treadle.frontend.scalars import arithmetic, weak
from treadle.frontend.values import (
    COMPUTED,
    ArrayView,
    Data,
    Place,
    Restricted,
    Selection,
    constant,
    is_number,
    is_scalar,
    number,
    shown,
)
from treadle.lang import intrinsics
from treadle.lang.types import SequenceType


class LoopAxis(NamedTuple):
    start: ir.Value
    stop: ir.Value
    step: ir.Value
    number: Callable[[ir.Value], Data] = weak.weak_number
    """Turns an IR value of the bounds' type into the number that the user's code sees, weak or typed."""

    @property
    def bounds(self) -> tuple[ir.Value, ir.Value, ir.Value]:
        return self.start, self.stop, self.step

    @property
    def never_empty(self) -> bool:
        start, stop, step = map(ir.number_of, self.bounds)
        return start is not None and stop is not None and step is not None and (stop - start) * step > 0

    def trips(self) -> ir.Value:
        """The number of iterations, in the bounds' type."""
        rising = self.step > 0
        low, high = ir.select(rising, self.start, self.stop), ir.select(rising, self.stop, self.start)
        if self.step is ir.const(self.step.type, 1):
            return ir.op("max", high, low) - low
        unsigned = low.type.unsigned
        steps = ir.op(
            "floordiv", ir.cast(high - low - 1, unsigned), ir.cast(ir.op("abs", self.step), unsigned)
        )
        return ir.select(low < high, ir.cast(steps, low.type) + 1, 0)


@dataclass(frozen=True)
class IterationSpace:
    outlives_block: ClassVar[bool] = False
    axes: tuple[LoopAxis, ...]
    item: Callable[..., Any] | None = None
    """Makes the item from the indices. If None, the item is the index, or the tuple of indices."""
    mode: ir.LoopMode = "range"

    def item_at(self, indices: Sequence[ir.Value]) -> Any:
        if self.item:
            return self.item(*indices)
        numbers = tuple(axis.number(index) for axis, index in zip(self.axes, indices, strict=True))
        return numbers if len(numbers) > 1 else numbers[0]


def _counting(stop: ir.Value, seen_as: Callable[[ir.Value], Data] = weak.weak_number) -> tuple[LoopAxis]:
    return (LoopAxis(ir.const(stop.type, 0), stop, ir.const(stop.type, 1), seen_as),)


def iteration(b: Builder, value: Any) -> IterationSpace:
    if isinstance(value, IterationSpace):
        return value
    value = value.as_array(b) if isinstance(value, Restricted) else value
    value = value.load(b) if isinstance(value, Selection) else value
    if isinstance(value, range):
        return _range(b, value.start, value.stop, value.step)
    if isinstance(value, tuple):
        if not value:
            return IterationSpace(_counting(ir.ZERO))
        if all(isinstance(item, tuple) and len(item) == len(value[0]) for item in value):
            return _together(b, list(zip(*value, strict=True)))
        value = weak.make_fixed(b, value)
    if isinstance(value, ArrayView) or (
        isinstance(value, (Data, Place)) and isinstance(value.type, SequenceType)
    ):
        stop = value.shape[0] if isinstance(value, ArrayView) else ir.const(ir.I32, value.type.shape[0])
        return IterationSpace(
            _counting(stop), lambda index: memory.load(b, access.subscript(value, b, number(index)))
        )
    raise b.error(
        f"a `for` cannot run over {shown(value)} here",
        "Loop over `range(n)`, an array or a tuple. A generator may stand only alone or in `enumerate`.",
    )


def members(b: Builder, value: Any) -> Any:
    """Turns an enum class into the tuple of its members, and leaves anything else as it is."""
    return host.capture(b, tuple(value), value.__name__) if isinstance(value, EnumMeta) else value


@intrinsic(range)
def _range(b: Builder, first: Any, stop: Any = None, step: Any = 1, /) -> IterationSpace:
    bounds = [0, first, step] if stop is None else [first, stop, step]
    if b.numpy_rules:
        bounds = [_as_bound(b, bound) for bound in bounds]
    for bound in bounds:
        if not is_number(bound):
            remedy = "For an array, use `range(len(a))` or `td.grid(*a.shape)`."
            raise b.error(f"a loop's bounds must be integers, not {shown(bound)}", remedy)
    arithmetic.require_integers(b, "a loop's range", *bounds)
    bounds = [arithmetic.operand(b, bound) for bound in bounds]
    kind = common(b, [each for bound in bounds if (each := kind_of(bound))])
    known_step = constant(bounds[2])
    if known_step == 0:
        raise b.error("the step of a range must not be 0", "Use a positive or a negative step.")
    if kind.type.dtype.kind == "u" and known_step is not None and known_step < 0:
        raise b.error(
            f"a range of {kind.type} cannot count down", "Cast its bounds with `int(...)` or `td.i64(...)`."
        )
    axis = _axis(b, kind, bounds)
    b.check(ir.op("ne", axis.step, 0), ValueError, "the step of a range must not be 0")
    return IterationSpace((axis,))


def _as_bound(b: Builder, bound: Any) -> Any:
    """Under NumPy's rules an index is a Python integer, though it counts in 32 bits if it fits them."""
    if not (isinstance(bound, Data) and is_scalar(bound) and bound.type.dtype.kind in "biu"):
        return bound
    from treadle.frontend.scalars import dtypes

    wide = dtypes.cast(b, bound, np.dtype(np.int64), is_weak=True)
    narrow = b.sizes.narrowed(wide.leaf)
    return wide if narrow is wide.leaf else weak.weak_number(narrow)


def _axis(b: Builder, kind: Kind, bounds: Sequence[Any]) -> LoopAxis:
    """Makes a range's axis. If its index reaches a 64-bit type, the whole loop counts in 64 bits."""
    wide = False
    seen_as: Callable[[ir.Value], Data] = weak.weak_number
    if kind.weak and kind.weak.keeps_width:
        seen_as = partial(_index, Kind(kind.type, kind.weak._replace(computed=True)), None)
    elif kind.weak and kind.type.itemsize == 4 and any(origin_of(x, ir.I32) is not None for x in bounds):
        weak.note_sources(b, origin := b.fresh_key("index"), kind, bounds, "index")
        wide = weak.is_widened(b, kind, origin)
        seen_as = partial(_index, Kind(kind.type, COMPUTED), origin)
    start, stop, step = (weak.leaves_of(b, bound, kind, wide, "a bound")[0] for bound in bounds)
    return LoopAxis(start, stop, step, seen_as)


def _index(kind: Kind, origin: int | None, leaf: ir.Value) -> Data:
    assert kind.type.unit
    wide = None if leaf.type is kind.type.unit else (leaf,)
    return Data(kind.type, (ir.cast(leaf, kind.type.unit),), kind.weak, origin, wide)


def contains(b: Builder, items: range | IterationSpace, value: Any) -> ir.Value:
    """Translates `value in range(...)`."""
    over = iteration(b, items)
    if over.item or len(over.axes) > 1 or not is_number(value):
        raise b.error(f"`in` cannot look for {shown(value)} here", "Test an integer against a plain `range`.")
    arithmetic.require_integers(b, "`in range(...)`", value)

    def test(x: ir.Value, start: ir.Value, stop: ir.Value, step: ir.Value) -> ir.Value:
        rising = step > 0
        distance = ir.cast(ir.select(rising, x - start, start - x), x.type.unsigned)
        rest = ir.op("mod", distance, ir.cast(ir.op("abs", step), distance.type))
        return ir.select(rising, (start <= x) & (x < stop), (stop < x) & (x <= start)) & ir.op("eq", rest, 0)

    (axis,) = over.axes
    return arithmetic.componentwise(b, test, (value, *map(axis.number, axis.bounds)), tests=True).leaf


def _grid(b: Builder, axes: Sequence[Any], mode: ir.LoopMode) -> IterationSpace:
    if not 1 <= len(axes) <= 4:
        raise b.error(f"a loop takes one to four axes, not {len(axes)}", "Nest further loops inside it.")
    ranges = [
        iteration(b, axis) if isinstance(axis, (range, IterationSpace)) else _range(b, axis) for axis in axes
    ]
    if any(each.item or each.mode != "range" for each in ranges):
        raise b.error("each axis must be an integer or a `range`", "Compute other indices inside the loop.")
    return IterationSpace(tuple(each.axes[0] for each in ranges), None, mode)


@intrinsic(intrinsics.parallel)
def _parallel(b: Builder, *axes: Any, assume_independent: Any = False) -> IterationSpace:
    assumed = constant(assume_independent)
    if assumed is None:
        raise b.error("`assume_independent` must be known at compile time", "Write True or False.")
    return _grid(b, axes, "assumed" if assumed else "parallel")


@intrinsic(intrinsics.unordered)
def _unordered(b: Builder, *axes: Any) -> IterationSpace:
    return _grid(b, axes, "unordered")


@intrinsic(np.ndindex)
def _ndindex(b: Builder, *axes: Any) -> IterationSpace:
    over = _grid(b, axes[0] if len(axes) == 1 and isinstance(axes[0], tuple) else axes, "range")
    return over if len(over.axes) > 1 else replace(over, item=lambda index: (over.axes[0].number(index),))


def _numbered(b: Builder, value: Any) -> IterationSpace:
    """Gives the same items over one axis that counts from 0, as `zip` and `enumerate` need."""
    given = iteration(b, value)
    if len(given.axes) > 1:
        raise b.error("a grid of several axes cannot be wrapped", "Loop over the grid itself.")
    (axis,) = given.axes
    return IterationSpace(
        _counting(axis.trips(), axis.number),
        lambda k: given.item_at([axis.start + k * axis.step]),
        given.mode,
    )


@intrinsic(reversed, places=True)
def _reversed(b: Builder, items: Any, /) -> Any:
    if isinstance(items, tuple):
        return items[::-1]
    given = iteration(b, items)
    start, stop, step, seen_as = given.axes[0]
    if len(given.axes) == 1 and step is ir.ONE and start is ir.ZERO:
        return replace(given, axes=(LoopAxis(ir.op("max", stop, 0) - 1, start - 1, -step, seen_as),))
    forward = _numbered(b, given)
    return replace(forward, item=lambda k: forward.item_at([forward.axes[0].stop - 1 - k]))


@intrinsic(enumerate, places=True)
def _enumerate(b: Builder, items: Any, /, start: Any = 0) -> Any:
    items, start = members(b, items), memory.load(b, start)
    if isinstance(items, tuple):
        return tuple((arithmetic.binary(b, "add", start, k), item) for k, item in enumerate(items))
    given = _numbered(b, items)
    seen_as = given.axes[0].number
    return replace(given, item=lambda k: (arithmetic.binary(b, "add", seen_as(k), start), given.item_at([k])))


@intrinsic(zip, places=True)
def _zip(b: Builder, first: Any, /, *rest: Any, strict: Any = False) -> Any:
    sources = (first, *rest)
    if all(isinstance(source, tuple) and len(source) == len(first) for source in sources):
        return tuple(zip(*sources, strict=True))
    return _together(b, sources, arithmetic.truth(b, strict))


def _together(b: Builder, sources: Sequence[Any], strict: ir.Value = ir.FALSE) -> IterationSpace:
    parts = [_numbered(b, source) for source in sources]
    type = common(b, [kind for part in parts if (kind := kind_of(number(part.axes[0].stop)))]).type
    stops = [convert(b, number(part.axes[0].stop), type, "a length").leaf for part in parts]
    for stop in stops[1:]:
        b.check(~strict | ir.op("eq", stop, stops[0]), ValueError, "zip() was given different lengths")
    alike = (part.axes[0].number for part in parts if part.axes[0].stop.type is stops[0].type)
    seen_as = next(alike, weak.weak_number)
    modes = [part.mode for part in parts if part.mode != "range"]
    return IterationSpace(
        _counting(reduce(partial(ir.op, "min"), stops), seen_as),
        lambda k: tuple(part.item_at([ir.cast(k, part.axes[0].stop.type)]) for part in parts),
        modes[0] if modes else "range",
    )


@intrinsic(len, places=True)
def _len(b: Builder, items: Any, /) -> Any:
    if isinstance(items, (tuple, range, str, EnumMeta)):
        return len(items)
    if isinstance(items, (Data, Place)) and isinstance(items.type, SequenceType):
        return items.type.length
    items = items.load(b) if isinstance(items, Selection) else items
    if isinstance(items, ArrayView) and items.shape:
        return weak.weak_number(items.shape[0])
    if isinstance(items, Restricted):
        return weak.weak_number(items.length(b))
    if isinstance(items, IterationSpace):
        (axis,) = _numbered(b, items).axes
        return axis.number(axis.stop)
    raise b.error(f"{shown(items)} has no length", "Use `len` on an array, a vector, a Fixed or a tuple.")
