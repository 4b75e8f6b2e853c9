"""The kernels that pick elements and rows by index."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from treadle.lang import Array, Array2D, u8
from treadle.ops.elements import is_passed_by_value

T = TypeVar("T")
K = TypeVar("K")


def take(values: Array[T], index: Array[K], out: Array[T]) -> None:
    for i in range(len(index)):
        out[i] = values[index[i]]


def take_rows(values: Array2D[T], index: Array[K], out: Array2D[T]) -> None:
    for i in range(len(index)):
        for j in range(out.shape[1]):
            out[i, j] = values[index[i], j]


def take_bytes(values: Array2D[u8], index: Array[K], out: Array2D[u8]) -> None:
    for i in range(len(index)):
        for j in range(out.shape[1]):
            out[i, j] = u8(values[index[i], j])


def gatherer(dtype: np.dtype[Any], row: tuple[int, ...]) -> tuple[Callable[..., None], bool]:
    """The kernel for such rows, and whether it takes each as one element, as opposed to a matrix's row."""
    if dtype == np.uint8:
        return take_bytes, False
    return (take, True) if is_passed_by_value(dtype, row) else (take_rows, False)
