"""Finds the loads that make a stencil, whose gradient each element can gather for itself with no atomics."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from treadle import ir

_MOST_SHIFTS = 32
Numbers = Callable[[ir.Value], int | None]


class Shift(NamedTuple):
    """An index that is `sign * counter + offset`, perhaps wrapped round into its axis."""

    axis: ir.For
    sign: int
    offset: ir.Value
    wraps: bool

    def iteration(self, index: ir.Value, extent: ir.Value, number: Numbers) -> tuple[ir.Value, ir.Value]:
        """The one counter that can give an index, and whether the loop has it."""
        start, stop = (ir.cast(each, ir.I32) for each in (self.axis.start, self.axis.stop))
        trip = (index - self.offset if self.sign > 0 else self.offset - index) - start
        if self.wraps:
            moved, size = number(self.offset + start * self.sign), number(extent)
            if self.sign > 0 and moved is not None and size and abs(moved) <= size:
                trip = (
                    ir.select(trip < 0, trip + extent, trip)
                    if moved > 0
                    else ir.select(trip < extent, trip, trip - extent)
                )
            else:
                trip = ir.op("mod", trip, extent)
        return ir.cast(start + trip, self.axis.index.type), (trip >= 0) & (trip < stop - start)


Family = tuple[ir.Value | ir.For, ...]
"""For each axis of a buffer, the loop that some loads move along, or the index that they all have."""
Stencil = dict[Family, dict[tuple[Shift, ...], list[ir.Load]]]


def _slope(value: ir.Value, counter: ir.Value) -> int | None:
    """By how much it grows with a counter. None unless it is that many times the counter, and a constant."""
    if value.static or value is counter:
        return int(value is counter)
    name = value.name if isinstance(value, ir.Op) and value.args[0].type.is_int else ""
    slopes = (
        [_slope(arg, counter) for arg in value.args] if name in ("add", "sub", "neg", "cast", "mul") else []
    )
    if not slopes or slopes[0] is None or slopes[-1] is None:
        return None
    if name == "mul":
        factor = ir.number_of(value.args[1])
        return None if factor is None else slopes[0] * int(factor)
    return {"add": slopes[0] + slopes[-1], "sub": slopes[0] - slopes[-1], "neg": -slopes[0]}.get(
        name, slopes[0]
    )


def _shift_of(
    index: ir.Value, extent: ir.Value, axes: Sequence[ir.For], trips: Callable[[ir.For], int], number: Numbers
) -> Shift | None:
    wraps, size = False, number(extent)
    while True:
        if ir.is_op(index, "cast") and index.args[0].type.is_int:
            index = index.args[0]
        elif ir.is_op(index, "mod") and index.type.is_signed and size and number(index.args[1]) == size:
            index, wraps = index.args[0], True
        elif (
            ir.is_op(index, "select")
            and index.type is ir.I32
            and index is ir.select((inner := index.args[2]) < 0, inner + extent, inner)
        ):
            index, wraps = inner, True
        else:
            break
    for axis in axes:
        if (
            (sign := _slope(index, axis.index)) in (1, -1)
            and sign
            and (not wraps or trips(axis) <= (size or 0))
        ):
            (offset,) = ir.substitute([index], {axis.index: ir.const(axis.index.type, 0)})
            return Shift(axis, sign, ir.cast(offset, ir.I32), wraps)
    return None


def stencil_of(
    loads: Sequence[ir.Load], axes: Sequence[ir.For], trips: Callable[[ir.For], int], number: Numbers
) -> Stencil | None:
    """Groups a buffer's loads, if each of them gives every iteration an element of its own."""
    if not all(ir.number_of(x.step) == 1 and x.start.static and x.stop.static for x in axes):
        return None
    found: Stencil = {}
    for load in loads:
        moving = [pair for pair in zip(load.indices, load.buffer.shape, strict=True) if not pair[0].static]
        shifts = [shift for pair in moving if (shift := _shift_of(*pair, axes, trips, number))]
        if not (
            len(moving) == len(shifts) == len(axes) == len({x.axis for x in shifts})
            and isinstance(load.offset, ir.Const)
        ):
            return None
        along = iter(shifts)
        family = tuple(index if index.static else next(along).axis for index in load.indices)
        found.setdefault(family, {}).setdefault((*shifts,), []).append(load)
    return found if sum(map(len, found.values())) <= _MOST_SHIFTS else None
