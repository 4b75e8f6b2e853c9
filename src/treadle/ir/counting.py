"""Arithmetic on the sizes of loops, as IR, so that the host and the device use the same formulas."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from treadle import ir


def trip_count(start: ir.Value, stop: ir.Value, step: ir.Value) -> ir.Value:
    """`len(range(start, stop, step))`, in the unsigned type of the same width, where it always fits."""
    unsigned = start.type.unsigned
    rising = step > 0
    low, high = ir.select(rising, start, stop), ir.select(rising, stop, start)
    stride = ir.cast(ir.select(rising, step, -step), unsigned)
    return ir.select(low < high, ceil_div(ir.cast(high - low, unsigned), stride), ir.const(unsigned, 0))


def ceil_div(dividend: ir.Value, divisor: ir.Value | int) -> ir.Value:
    """For a dividend that is not negative. It cannot overflow."""
    if divisor == 1 or divisor is ir.const(dividend.type, 1):
        return dividend
    return ir.select(dividend > 0, ir.op("floordiv", dividend - 1, divisor) + 1, 0)


def product(values: Iterable[ir.Value]) -> ir.Value:
    return functools.reduce(ir.Value.__mul__, values, ir.ONE)


def flat_index(indices: Sequence[ir.Value], shape: Sequence[ir.Value]) -> ir.Value:
    flat: ir.Value = ir.ZERO
    for index, extent in zip(indices, shape, strict=True):
        flat = flat * extent + index
    return flat


def unflatten(flat: ir.Value, shape: Sequence[ir.Value]) -> list[ir.Value]:
    """The inverse of `flat_index`."""
    indices = []
    for extent in reversed(shape[1:]):
        divisor = ir.cast(ir.op("max", extent, 1), ir.U32)
        outer = ir.cast(ir.op("quot", ir.cast(flat, ir.U32), divisor), ir.I32)
        indices.append(flat - outer * extent)
        flat = outer
    return [flat, *reversed(indices)]
