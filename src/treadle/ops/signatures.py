"""What an operation takes and gives, whichever tier runs it.

Its node's arrays are the values, the keys and the count's header if there are any, the results, and the
arrays among the function's `args`. Its numbers are the capacity, the number of bins, groups or rows, the
numbers among `args`, and the initial value of `reduce`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_I32, _U32 = np.dtype(np.int32), np.dtype(np.uint32)
KEEP_COUNT = frozenset(["argsort", "exclusive_scan", "group_by", "inclusive_scan", "sort_by"])
"""The operations that give one element for each that they take, and so keep their input's count."""


class OperandTypes(NamedTuple):
    """An operation's `parameters`, which are the same for all lengths."""

    dtype: np.dtype[Any]
    row: tuple[int, ...]
    keys: np.dtype[Any] | None
    """The dtype of the array of keys, if there is one."""
    is_counted: bool
    key: np.dtype[Any] | None
    """The dtype of a key, wherever it comes from."""


class ResultArray(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_blank: bool = True
    """Whether its first contents are ignored. If not, they are zeros, or what is to be added to."""


def results_of(
    name: str, shape: tuple[int, ...], dtype: np.dtype[Any], size: int, is_counted: bool
) -> Sequence[ResultArray]:
    """Returns the arrays that an operation writes. If the first is counted, the last is its header."""
    match name:
        case "histogram":
            made = [ResultArray((size,), _U32, is_blank=False)]
        case "exclusive_scan" | "inclusive_scan":
            made = [ResultArray(shape, dtype if dtype.itemsize > 1 else _I32)]
        case "compact":
            made = [ResultArray(shape, dtype), ResultArray((1,), _I32, is_blank=shape[0] > 0)]
        case "group_by":
            made = [ResultArray(shape, dtype), ResultArray((size + 1,), _I32)]
        case "sort_by":
            made = [ResultArray(shape, dtype)]
        case "argsort":
            made = [ResultArray(shape[:1], _I32)]
        case "scatter_add":
            made = [ResultArray((size, *shape[1:]), dtype, is_blank=False)]
        case _:
            made = []
    return [*made, ResultArray((1,), _I32)] if is_counted and name in KEEP_COUNT else made
