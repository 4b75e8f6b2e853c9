"""The kernels that multiply by a sparse matrix."""

from typing import TYPE_CHECKING, Any, TypeVar

import treadle as td
from treadle import Array, Array2D, i32

if TYPE_CHECKING:
    # In a kernel a literal takes the type of what it meets, which a type checker cannot follow.
    Entry = Any
    Real = Any
else:
    Entry, Real = TypeVar("Entry"), TypeVar("Real")

LANES = 16
"""A block of a long row is dealt out to this many sums, so that neighbours read neighbouring entries."""


def _sum_of_products(indices: Any, data: Any, x: Any, start: i32, stop: i32, step: i32) -> Any:
    total = 0.0
    # These limits prove `k` in range once, for all the entries.
    for k in range(max(start, 0), min(stop, len(data), len(indices)), step):
        total += data[k] * x[indices[k]]
    return total


@td.kernel
def multiply_rows(
    indptr: Array[i32], indices: Array[i32], data: Array[Entry], x: Array[Real], out: Array[Real]
) -> None:
    for i in range(len(out)):
        out[i] = _sum_of_products(indices, data, x, indptr[i], indptr[i + 1], 1)


@td.kernel
def multiply_blocks(
    blocks: Array2D[i32], indices: Array[i32], data: Array[Entry], x: Array[Real], sums: Array[Real]
) -> None:
    for block, lane in td.grid(len(blocks), LANES):
        start, stop = blocks[block, 0] + lane, blocks[block, 1]
        sums[block * LANES + lane] = _sum_of_products(indices, data, x, start, stop, LANES)


@td.kernel
def add_blocks(blocks: Array2D[i32], terms: Array[Real], sums: Array[Real]) -> None:
    for block, lane in td.grid(len(blocks), LANES):
        total = 0.0
        for k in range(blocks[block, 0] + lane, blocks[block, 1], LANES):
            total += terms[k]
        sums[block * LANES + lane] = total


@td.kernel
def finish_rows(
    indptr: Array[i32],
    indices: Array[i32],
    data: Array[Entry],
    sumptr: Array[i32],
    sums: Array[Real],
    x: Array[Real],
    out: Array[Real],
) -> None:
    for i in range(len(out)):
        total = 0.0
        if sumptr[i] == sumptr[i + 1]:
            total = _sum_of_products(indices, data, x, indptr[i], indptr[i + 1], 1)
        for k in range(sumptr[i], sumptr[i + 1]):
            total += sums[k]
        out[i] = total


@td.kernel
def pad_rows(
    indptr: Array[i32], indices: Array[i32], data: Array[Entry], columns: Array2D[i32], values: Array2D[Entry]
) -> None:
    """Entry `k` of row `i` goes to `[k, i]`. A short row is filled up with zeros on the diagonal."""
    for k, i in td.grid(*values.shape):
        at = indptr[i] + k
        is_stored = at < indptr[i + 1]
        columns[k, i] = indices[at] if is_stored else i
        values[k, i] = data[at] if is_stored else 0.0


@td.kernel
def multiply_padded(columns: Array2D[i32], values: Array2D[Entry], x: Array[Real], out: Array[Real]) -> None:
    for i in range(len(out)):
        total = 0.0
        for k in range(len(values)):
            # The clamp spares a bounds check, which would keep each load waiting for the one before it.
            total += values[k, i] * x[min(max(columns[k, i], 0), len(x) - 1)]
        out[i] = total


@td.kernel
def split_diagonals(
    indptr: Array[i32], indices: Array[i32], data: Array[Entry], offsets: Array[i32], values: Array2D[Entry]
) -> None:
    """Entry `[i, i + offsets[k]]` goes to `[k, i]`."""
    for i in range(values.shape[1]):
        at, stop = indptr[i], indptr[i + 1]
        for k in range(len(values)):
            is_stored = at < stop and indices[at] == i + offsets[k]
            values[k, i] = data[at] if is_stored else 0.0
            at += int(is_stored)


@td.kernel
def multiply_diagonals(offsets: Array[i32], values: Array2D[Entry], x: Array[Real], out: Array[Real]) -> None:
    for i in range(len(out)):
        total = 0.0
        for k in range(len(values)):
            j = i + offsets[k]
            total += values[k, i] * (x[j] if 0 <= j < len(x) else 0.0)
        out[i] = total


@td.kernel
def invert_diagonal(
    indptr: Array[i32], indices: Array[i32], data: Array[Entry], out: Array[Real]
) -> tuple[bool, bool, bool]:
    """Stores the diagonal's reciprocals. Gives whether all of it is positive, negative, and not zero."""
    is_positive, is_negative, is_full = True, True, True
    for i in range(len(out)):
        low, high = indptr[i], indptr[i + 1]
        while high - low > 1:
            middle = low + (high - low) // 2
            if indices[middle] <= i:
                low = middle
            else:
                high = middle
        entry = data[low] if low < high and indices[low] == i else 0.0
        out[i] = 1.0 / entry if entry != 0.0 else 0.0
        is_positive = is_positive and entry > 0.0
        is_negative = is_negative and entry < 0.0
        is_full = is_full and entry != 0.0
    return is_positive, is_negative, is_full
