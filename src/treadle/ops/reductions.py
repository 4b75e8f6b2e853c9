"""The kernels of `td.sum`, `td.min`, `td.max`, `td.argmin` and `td.argmax`, which suit every tier."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

import numpy as np

from treadle.lang import Array, i32
from treadle.ops.orders import order_for
from treadle.runtime.kernels import Kernel

T = TypeVar("T")


def _require_some(values: Any) -> None:
    if len(values) == 0:
        raise ValueError("an empty array has no least or greatest element")


@functools.cache
def summing(dtype: np.dtype[Any]) -> Kernel:
    """As NumPy does, it sums integers in 64 bits."""
    wide: Any = {"f": dtype.type, "u": np.uint64}.get(dtype.kind, np.int64)

    def sum(values: Array[T]):  # type: ignore[no-untyped-def]
        total = wide(0)
        for i in range(len(values)):
            total += wide(values[i])
        return total

    return Kernel(sum, "exact", {"T": T})


@functools.cache
def extreme(dtype: np.dtype[Any], is_least: bool) -> Kernel:
    pick = min if is_least else max
    loaded: Any = np.int32 if dtype.itemsize == 1 else dtype.type
    narrowed: Any = bool if dtype.kind == "b" else dtype.type

    def extremum(values: Array[T]) -> T:
        _require_some(values)
        best = loaded(values[0])
        for i in range(len(values)):
            best = pick(best, loaded(values[i]))
        return narrowed(best)  # type: ignore[no-any-return]

    return Kernel(extremum, "exact", {"T": T})


@functools.cache
def locating(dtype: np.dtype[Any], is_least: bool) -> Kernel:
    """As in NumPy, the first NaN is both the least and the greatest."""
    ordered, is_float = order_for(dtype), dtype.kind == "f"
    top = (np.uint64 if dtype.itemsize == 8 else np.uint32)((1 << 8 * max(dtype.itemsize, 4)) - 1)

    def rank(value: Any) -> Any:
        if not is_least:
            return ~ordered(value)
        # A NaN has all bits set, so adding one wraps it round to the least rank.
        return ordered(value) + 1 if is_float else ordered(value)

    def locate(values: Array[T]) -> i32:
        _require_some(values)
        best, position = top, 0
        for i in range(len(values)):
            each = rank(values[i])
            if each < best:
                best, position = each, i
        return position

    return Kernel(locate, "exact", {"T": T})
