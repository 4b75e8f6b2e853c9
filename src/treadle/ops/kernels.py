"""The operations' kernels that suit every tier, and so are called as any kernel is."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from treadle.lang import Array, Array2D, i32
from treadle.ops.elements import is_passed_by_value, order_for
from treadle.runtime.kernels import Kernel

T = TypeVar("T")
K = TypeVar("K")


@functools.cache
def kernel(function: Callable[..., Any]) -> Kernel:
    """Makes a kernel at its first use, which keeps `import treadle` quick."""
    return Kernel(function, "exact", {})


def take(values: Array[T], index: Array[K], out: Array[T]) -> None:
    for i in range(len(index)):
        out[i] = values[index[i]]


def take_rows(values: Array2D[T], index: Array[K], out: Array2D[T]) -> None:
    for i in range(len(index)):
        for j in range(out.shape[1]):
            out[i, j] = values[index[i], j]


def gatherer(dtype: np.dtype[Any], row: tuple[int, ...]) -> Callable[..., None]:
    return take if dtype != np.uint8 and is_passed_by_value(dtype, row) else take_rows


def common_length(values: Array[T], others: Array[K], header: Array[i32]) -> None:
    if len(values) != len(others):
        raise ValueError("the arrays given to an operation differ in their counts")
    header[0] = len(values)


def _require_some(values: Any) -> None:
    if len(values) == 0:
        raise ValueError("an empty array has no least or greatest element")


@functools.cache
def summing(dtype: np.dtype[Any]) -> Kernel:
    """Returns the kernel of `td.sum`, which adds integers in 64 bits, as NumPy does."""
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
    """Returns the kernel of `td.argmin` or `td.argmax`. As in NumPy, the first NaN wins in both."""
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
