"""Picking elements and rows by index."""

from __future__ import annotations

import math
from typing import Any, TypeVar

import numpy as np

from treadle.lang import Array, Array2D, u8
from treadle.ops.bundles import kernel
from treadle.ops.inputs import LARGEST_VALUE, with_count
from treadle.runtime.creation import blank
from treadle.runtime.residents import Resident
from treadle.structured.counts import parts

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
    elements, count = parts(array)
    return with_count(elements.reshape(len(elements), math.prod(elements.shape[1:])), count)


def gathered(values: Any, index: Any) -> Resident:
    """The rows of `values` at an index of one axis. Either may be counted."""
    elements = parts(values)[0]
    row = elements.shape[1:]
    out = blank((len(parts(index)[0]), *row), elements.dtype)
    if elements.dtype == np.uint8:
        kernel(take_bytes)(as_rows(values), index, as_rows(out))
    elif row and not 0 < math.prod(row) * elements.dtype.itemsize <= LARGEST_VALUE:
        kernel(take_rows)(as_rows(values), index, as_rows(out))
    else:
        kernel(take)(values, index, out)
    return out
