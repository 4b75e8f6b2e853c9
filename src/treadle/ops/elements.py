"""How the rows of an array appear to the kernels of operations, and to users' functions."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from treadle.lang.types import ValueType, resolve_value

LARGEST_VALUE = 64
"""In bytes. Larger elements are moved by their indices, and a function sees such a row as an array."""


@functools.lru_cache(maxsize=1024)
def element_of(dtype: np.dtype[Any], row: tuple[int, ...] = ()) -> ValueType:
    return resolve_value(np.dtype((dtype, row)))


def is_passed_by_value(dtype: np.dtype[Any], row: tuple[int, ...]) -> bool:
    return not row or 0 < dtype.itemsize * math.prod(row) <= LARGEST_VALUE


def folded_type(dtype: np.dtype[Any], row: tuple[int, ...]) -> ValueType:
    """The type of what `td.reduce` combines and gives. Bytes load as `i32`, and stay so."""
    return element_of(np.dtype(np.int32) if dtype == np.uint8 and not row else dtype, row)
