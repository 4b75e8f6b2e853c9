"""Products of vectors and matrices.

An element of a matrix product is a chain of fused multiply-adds from zero, with k ascending. If the result is
small and k long, the chain is cut into pieces whose totals are then added. The sizes alone decide that.
"""

from typing import Any

import numpy as np

from treadle.lang.arrays.support import (
    blank,
    fastest_axis,
    is_in_loop,
    is_surely_below,
    product,
    regrouped,
    tabulate,
    unsupported,
    with_gradient,
)
from treadle.lang.intrinsics import fma, parallel

_SMALL_RESULT = 1 << 17
"""A result with fewer elements leaves a GPU's cores idle, unless the sum over k is split up too."""
_SHORT_SUM, _LONG_SUM = 192, 16384
RUN, LANES = 32, 16
"""One pass adds `RUN` numbers that lie evenly apart. Of a narrow result it leaves a multiple of `LANES`.

Short runs keep a GPU busy and a sum's rounding error small. Tensors are summed in the same way.
"""
_ROWS, PANEL = 6, 32
_EACH_ROW = tuple(range(_ROWS))
_BAND, _WIDE = 16, 4 * PANEL
_EACH_PANEL = tuple(range(0, _WIDE, PANEL))
_NARROW, _THIN, _FEW = 6, 2 * _ROWS, 16
_CACHED = 1 << 16


def most_pieces(size: Any, k: Any) -> Any:
    wanted = min(k // _SHORT_SUM, 4 * _SMALL_RESULT // max(size, 1)) if size < _SMALL_RESULT else 1
    return max(wanted, 2 * (k // _LONG_SUM), 1)


def count_pieces(size: Any, k: Any) -> Any:
    """Into how many pieces the sum over k is split. This decides the bits, so no tier has a say in it."""
    most = most_pieces(size, k)
    for count in range(most, most // 2, -1):
        if k % count == 0:
            return count
    return most


def fused(a: Any, b: Any, total: Any) -> Any:
    if total.dtype.kind == "c":
        real = fma(-a.imag, b.imag, fma(a.real, b.real, total.real))
        return total.dtype.type(complex(real, fma(a.imag, b.real, fma(a.real, b.imag, total.imag))))
    return fma(a, b, total) if total.dtype.kind == "f" else a * b + total


def _chain(a: Any, b: Any, z: Any, i: Any, j: Any, start: Any, stop: Any) -> Any:
    total = a.dtype.type(0)
    for k in range(start, stop):
        total = fused(a[z, i, k], b[z, k, j], total)
    return total


def _element(at: Any, a: Any, b: Any) -> Any:
    return _chain(a, b, at[0], at[1], at[2], 0, a.shape[2])


def _by_rows(a: Any, b: Any, pieces: Any, length: Any, totals: Any) -> None:
    """For a result with few columns. Neighbouring iterations have neighbouring rows of the whole stack."""
    most, batch, m, n = totals.shape
    for band, j, piece, lane in parallel((batch * m + _BAND - 1) // _BAND, n, most, _BAND):
        row = np.int32(band * _BAND + lane)
        if piece < pieces and row < batch * m:
            z, i = (0, row) if is_surely_below(batch, 2) else (row // np.int32(m), row % np.int32(m))
            totals[piece, z, i, j] = _chain(a, b, z, i, j, piece * length, piece * length + length)


def _by_vector(a: Any, b: Any, pieces: Any, length: Any, totals: Any) -> None:
    """Multiplies where one side is a vector. The iterations follow the matrix through its memory."""
    if is_surely_below(a.shape[1], 2) and not is_surely_below(b.shape[2], 2):
        a, b, totals = b.swapaxes(1, 2), a.swapaxes(1, 2), totals.swapaxes(2, 3)
    most, batch, m, _ = totals.shape
    if fastest_axis(a) == 2:
        _by_rows(a, b, pieces, length, totals)
        return
    for piece, z, band, lane in parallel(most, batch, (m + _WIDE - 1) // _WIDE, PANEL):
        first, start = band * _WIDE + lane, piece * length
        if piece < pieces and band * _WIDE + _WIDE <= m:
            sums = (a.dtype.type(0),) * len(_EACH_PANEL)
            for k in range(start, start + length):
                updated: Any = ()
                for at, gap in enumerate(_EACH_PANEL):
                    updated += (fused(a[z, first + gap, k], b[z, k, 0], sums[at]),)
                sums = updated
            for at, gap in enumerate(_EACH_PANEL):
                totals[piece, z, first + gap, 0] = sums[at]
        elif piece < pieces:
            for panel in range((m - band * _WIDE + PANEL - 1) // PANEL):
                i = first + panel * PANEL
                if i < m:
                    totals[piece, z, i, 0] = _chain(a, b, z, i, 0, start, start + length)


def pack(read: Any, packed: Any, n: Any, is_by_column: bool) -> None:
    """Lays `n` columns out in panels. `read` takes a matrix, a row and a column."""
    matrices, panels, depth, _ = packed.shape
    if is_by_column:
        for z, panel, part, lane in parallel(matrices, panels, (depth + PANEL - 1) // PANEL, PANEL):
            for k in range(part * PANEL, min(part * PANEL + PANEL, depth)):
                packed[z, panel, k, lane] = read(z, k, min(panel * PANEL + lane, n - 1))
    else:
        for z, k, panel, lane in parallel(matrices, depth, panels, PANEL):
            packed[z, panel, k, lane] = read(z, k, min(panel * PANEL + lane, n - 1))


def reads_well_in_place(k: Any, n: Any) -> Any:
    """Whether a row-major matrix has only whole panels and fits the cache, so that packing gains nothing."""
    return (n % PANEL == 0) & (k * n <= _CACHED)


def from_panels(packed: Any) -> Any:
    """Gives the function that reads what `pack` has stored. A single matrix serves the whole batch."""
    return lambda z, k, panel, lane: packed[min(z, len(packed) - 1), panel, k, lane]


def by_panel(left: Any, right: Any, pieces: Any, length: Any, totals: Any) -> None:
    """Each iteration has a few rows of one column, and a panel of the right side stays in the cache."""
    most, batch, m, n = totals.shape
    panels, bands = (n + PANEL - 1) // PANEL, (m + _ROWS - 1) // _ROWS
    for task, panel, band, lane in parallel(most * batch, panels, bands, PANEL):
        piece, z = (0, task) if is_surely_below(most, 2) else (task // batch, task % batch)
        top, j = band * _ROWS, panel * PANEL + lane
        if piece < pieces:
            sums = (totals.dtype.type(0),) * _ROWS
            for k in range(piece * length, piece * length + length):
                updated: Any = ()
                for r in _EACH_ROW:
                    updated += (fused(left(z, min(top + r, m - 1), k), right(z, k, panel, lane), sums[r]),)
                sums = updated
            for r in _EACH_ROW:
                if top + r < m and j < n:
                    totals[piece, z, top + r, j] = sums[r]


def _by_matrix(a: Any, b: Any, pieces: Any, length: Any, totals: Any) -> None:
    """Packing the right side pays only if the result has enough rows, and panels if it has enough columns."""
    (batch, m, k), n, is_by_column = a.shape, b.shape[2], fastest_axis(b) == 1

    def left(z: Any, row: Any, column: Any) -> Any:
        return a[z, row, column]

    def in_place(z: Any, row: Any, panel: Any, lane: Any) -> Any:
        return b[z, row, min(panel * PANEL + lane, n - 1)]

    packs = (n >= _NARROW) & (m > _THIN) & (is_by_column or not reads_well_in_place(k, n))
    if n < _NARROW:
        _by_rows(a, b, pieces, length, totals)
    elif packs:
        packed = blank((batch, (n + PANEL - 1) // PANEL if packs else 0, k, PANEL), a.dtype)
        pack(lambda z, row, column: b[z, row, column], packed, n, is_by_column)
        by_panel(left, from_panels(packed), pieces, length, totals)
    elif is_by_column:
        _by_rows(b.swapaxes(1, 2), a.swapaxes(1, 2), pieces, length, totals.swapaxes(2, 3))
    else:
        by_panel(left, in_place, pieces, length, totals)


def _in_pieces(a: Any, b: Any, multiply: Any) -> Any:
    (batch, m, k), n = a.shape, b.shape[2]
    totals = blank((most_pieces(batch * m * n, k), batch, m, n), a.dtype)
    pieces = np.int32(count_pieces(batch * m * n, k))
    length = np.int32(k) // pieces
    multiply(a, b, pieces, length, totals)
    if len(totals) > 1:
        for z, i, j in parallel(batch, m, n):
            count = pieces
            while count > 1:
                lanes = np.int32(LANES if m * n < LANES and count > RUN else 1)
                left = (count + RUN * lanes - 1) // (RUN * lanes) * lanes
                for first in range(left):
                    total = totals[first, z, i, j]
                    for piece in range(first + left, count, left):
                        total = total + totals[piece, z, i, j]
                    totals[first, z, i, j] = total
                count = left
            if pieces * length < k:
                # Few terms are left over. A `for` loop would be tiled, which is slow to compile.
                rest, at = a.dtype.type(0), pieces * length
                while at < k:
                    rest, at = fused(a[z, i, at], b[z, at, j], rest), at + 1
                totals[0, z, i, j] = totals[0, z, i, j] + rest
    return totals[0]


def pulled_through(cotangents: Any, b: Any) -> Any:
    """A product of two stacks, in which a cotangent of zero adds nothing, not even a NaN."""
    made = _in_pieces(cotangents, b, _by_matrix)
    for z, i, j in parallel(*made.shape):
        if np.isnan(made[z, i, j]):
            total, k = made.dtype.type(0), 0
            while k < b.shape[1]:
                if cotangents[z, i, k] != 0:
                    total = fused(cotangents[z, i, k], b[z, k, j], total)
                k += 1
            made[z, i, j] = total
    return made


def _multiplied(a: Any, b: Any, has_vector: bool) -> Any:
    """Multiplies two stacks of matrices."""
    is_narrow = has_vector or is_surely_below(a.shape[1] * b.shape[2], _FEW * _FEW)
    if is_in_loop() and is_narrow and is_surely_below(a.shape[2], 2 * _SHORT_SUM):
        return tabulate((*a.shape[:2], b.shape[2]), _element, a, b)
    multiply = _by_vector if has_vector else _by_matrix

    def backward(d: Any, made: Any, a: Any, b: Any) -> Any:
        return pulled_through(d, b.swapaxes(1, 2)), pulled_through(d.swapaxes(1, 2), a).swapaxes(1, 2)

    return with_gradient(lambda a, b: _in_pieces(a, b, multiply), backward, (*a.shape[:2], b.shape[2]), a, b)


def matmul(x1: Any, x2: Any) -> Any:
    a, b = np.asarray(x1), np.asarray(x2)
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError("matmul: an operand does not have enough dimensions; use `*` to scale")
    k, theirs = a.shape[-1], b.shape[0 if b.ndim == 1 else -2]
    if k != theirs:
        raise ValueError(f"shapes {a.shape} and {b.shape} not aligned: {k} is not {theirs}")
    dtype = np.result_type(a, b)
    wide = np.float32 if dtype == np.float16 else dtype
    a, b = a.astype(wide, copy=False), b.astype(wide, copy=False)
    if a.ndim == 1 and b.ndim == 1:
        return dtype.type(np.sum(a * regrouped(b, (k,)), dtype=wide))
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    if b.ndim <= 2:
        batch = a.shape[:-2]
        left, right = (
            regrouped(a, (1, product(a.shape[:-1]), k)),
            regrouped(b, (1, theirs, *(columns or (1,)))),
        )
    else:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        left = regrouped(
            np.broadcast_to(a, (*batch, *(rows or (1,)), k)), (product(batch), *(rows or (1,)), k)
        )
        right = regrouped(np.broadcast_to(b, batch + b.shape[-2:]), (product(batch), *b.shape[-2:]))
    made = _multiplied(left, right, a.ndim == 1 or b.ndim == 1)
    return regrouped(made, batch + rows + columns).astype(dtype, copy=False)


def dot(a: Any, b: Any) -> Any:
    if np.ndim(a) == 0 or np.ndim(b) == 0:
        return np.multiply(np.asarray(a), np.asarray(b))
    if np.ndim(b) <= 2 or np.ndim(a) == 1:
        return np.matmul(a, b)
    columns = np.moveaxis(b, -2, 0)
    flat = regrouped(columns, (len(columns), product(columns.shape[1:])))
    return np.matmul(a, flat).reshape(a.shape[:-1] + columns.shape[1:])


def vdot(a: Any, b: Any) -> Any:
    a = np.ravel(a)
    return np.matmul(np.conj(a) if a.dtype.kind == "c" else a, np.ravel(b))


def inner(a: Any, b: Any) -> Any:
    return np.dot(a, np.swapaxes(b, -1, -2) if np.ndim(b) > 1 else b)


def outer(a: Any, b: Any) -> Any:
    return np.multiply.outer(np.ravel(a), np.ravel(b))


def _crossed(at: Any, a: Any, b: Any) -> Any:
    p, q = (*at[:-1], (at[-1] + 1) % 3), (*at[:-1], (at[-1] + 2) % 3)
    return a[p] * b[q] - a[q] * b[p]


def cross(a: Any, b: Any, *, axis: Any = -1) -> Any:
    a, b = np.moveaxis(a, axis, -1), np.moveaxis(b, axis, -1)
    if is_surely_below(a.shape[-1], 3) and is_surely_below(b.shape[-1], 3):
        if a.shape[-1] != 2 or b.shape[-1] != 2:
            raise ValueError("incompatible dimensions for cross product (dimension must be 2 or 3)")
        return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        raise ValueError("incompatible dimensions for cross product (both must be 2, or both 3)")
    shape = (*np.broadcast_shapes(a.shape[:-1], b.shape[:-1]), 3)
    return np.moveaxis(
        tabulate(shape, _crossed, np.broadcast_to(a, shape), np.broadcast_to(b, shape)), -1, axis
    )


def _convolved(at: Any, a: Any, v: Any, first: Any) -> Any:
    place, total = at[0] + first, a.dtype.type(0)
    for k in range(len(v)):
        index = place - (len(v) - 1) + k
        if 0 <= index < len(a):
            total = fused(a[index], v[len(v) - 1 - k], total)
    return total


def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    if mode not in ("full", "same", "valid"):
        unsupported("this mode of `np.convolve`", "Use full, same or valid.")
    dtype = np.result_type(np.asarray(a), np.asarray(v))
    a, v = np.atleast_1d(a).astype(dtype), np.atleast_1d(v).astype(dtype)
    short, long = min(len(a), len(v)), max(len(a), len(v))
    if short == 0:
        raise ValueError("the arrays of a convolution cannot be empty")
    first = 0 if mode == "full" else (short - 1) // 2 if mode == "same" else short - 1
    return tabulate(long if mode == "same" else long + short - 1 - 2 * first, _convolved, a, v, first)
