"""How an array's elements appear to the operations' kernels: as values, and as keys to sort by."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from treadle.lang import bitcast, u32, u64
from treadle.lang.types import ValueType, resolve_value

LARGEST_VALUE = 64
"""The most bytes of an element that is passed by value. A function sees a larger row as an array."""


@functools.lru_cache(maxsize=1024)
def element_of(dtype: np.dtype[Any], row: tuple[int, ...] = ()) -> ValueType:
    return resolve_value(np.dtype((dtype, row)))


def is_passed_by_value(dtype: np.dtype[Any], row: tuple[int, ...]) -> bool:
    return not row or 0 < dtype.itemsize * math.prod(row) <= LARGEST_VALUE


def folded_type(dtype: np.dtype[Any], row: tuple[int, ...]) -> ValueType:
    """Returns the type that `td.reduce` combines and gives. Bytes load as `i32`, and stay so."""
    if row and (nbytes := dtype.itemsize * math.prod(row)) > LARGEST_VALUE:
        raise TypeError(
            f"td.reduce combines rows of at most {LARGEST_VALUE} bytes, not {nbytes}; "
            "reduce each column, or write a kernel"
        )
    return element_of(np.dtype(np.int32) if dtype == np.uint8 and not row else dtype, row)


def _float_order(bits: Any, sign: Any, infinity: Any) -> Any:
    """Maps a float's bits to an integer of the same order, NaN last. A GPU's `<` might flush subnormals."""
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
    """Returns a function that turns keys into unsigned integers with the same order and the same ties."""
    return _ORDERS.get(f"{key.kind}{key.itemsize}", u32)
