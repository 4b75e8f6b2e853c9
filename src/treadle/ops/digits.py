"""Keys as unsigned integers in NumPy's order, and one pass of a radix sort over them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from treadle.lang import bitcast, i32, u32, u64
from treadle.ops.bundles import bundle
from treadle.ops.sources import Source, clamped, key_at

BITS = 8
RADIX = 1 << BITS


def _float_order(bits: Any, sign: Any, infinity: Any) -> Any:
    """From the bits alone, since a GPU may take a subnormal for zero. Every NaN has all bits set."""
    size = bits & ~sign
    return sign | ~sign if size > infinity else sign - size if bits >= sign else sign + size


def _order_f32(key: Any) -> Any:
    return _float_order(bitcast(key, u32), u32(1 << 31), u32(0xFF << 23))


def _order_f64(key: Any) -> Any:
    return _float_order(bitcast(key, u64), u64(1 << 63), u64(0x7FF << 52))


def _order_i32(key: Any) -> Any:
    return u32(key) ^ u32(1 << 31)


def _order_i64(key: Any) -> Any:
    return u64(key) ^ u64(1 << 63)


_ORDERS = {"f4": _order_f32, "f8": _order_f64, "i4": _order_i32, "i8": _order_i64, "u8": u64}


def order_for(key: np.dtype[Any]) -> Any:
    """A function that gives keys as unsigned integers with the same order, and the same ties."""
    return _ORDERS.get(f"{key.kind}{key.itemsize}", u32)


@bundle
class Pass(NamedTuple):
    """It moves either the values, or their indices. Then counting leaves the digits for moving to use."""

    ordered: Any
    shift: Any
    span: Any
    offsets: Any = None
    """Of the groups, if the keys name those. It is passed for its mark, since making it checked the keys."""
    order: Any = None
    """The indices so far. None before the first pass."""
    digits: Any = None
    """None if the values move."""
    out: Any = None
    stored: Any = None
    word: Any = None
    """The values' type, if they are their own keys and have 32 bits."""
    has_ties: bool = False
    """Whether values with different bits may have equal keys, as zeros and NaNs do."""
    rows: int = 1


def digit_of(step: Pass, key: Any) -> Any:
    return i32(step.ordered(key) >> step.shift) & (RADIX - 1)


def index_at(step: Pass, position: Any) -> Any:
    if step.order is None:
        return position
    return step.order[clamped(position, step.order)]


def fresh_digit_at(source: Source, step: Pass, position: Any) -> Any:
    return digit_of(step, key_at(source, clamped(index_at(step, position), source.values)))


def move(source: Source, step: Pass, position: Any, to: Any) -> None:
    if step.digits is None:
        step.out[clamped(to, step.out)] = step.stored(source.values[clamped(position, source.values)])
    else:
        step.out[clamped(to, step.out)] = index_at(step, position)
