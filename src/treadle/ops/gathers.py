"""Picking elements and rows by index."""

from __future__ import annotations

import math
from typing import Any, TypeVar

import numpy as np

from treadle.lang import Array, Array2D, u8
from treadle.ops.bundles import AnyArray, kernel
from treadle.ops.inputs import LARGEST_VALUE, split
from treadle.runtime.creation import blank
from treadle.runtime.residents import Resident
from treadle.structured.counts import Counted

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


def as_rows(array: Any) -> Any:
    elements, count = split(array)
    rows: Any = elements.reshape(len(elements), math.prod(elements.shape[1:]))
    return rows if count is None else Counted(rows, count._header)


def gathered(values: Any, index: Any) -> Resident:
    """The rows of `values` at an index of one axis. Either may be counted."""
    elements: AnyArray = split(values)[0]
    row = elements.shape[1:]
    out = blank((len(split(index)[0]), *row), elements.dtype)
    if elements.dtype == np.uint8:
        kernel(take_bytes)(as_rows(values), index, as_rows(out))
    elif row and not 0 < math.prod(row) * elements.dtype.itemsize <= LARGEST_VALUE:
        kernel(take_rows)(as_rows(values), index, as_rows(out))
    else:
        kernel(take)(values, index, out)
    return out
