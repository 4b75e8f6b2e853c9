"""Resident sparse matrices, and the choice of how to multiply by one."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import treadle as td
from treadle.linalg import products, vectors
from treadle.linalg.products import LANES
from treadle.runtime.residents import adopted

Operator = Callable[[Any, Any], Any]
"""`operator(x, out)` stores its product with `x` in `out`."""

_LONGEST_SUM = 128
"""The most terms that one iteration adds up. Longer rows are cut into blocks."""
_BLOCK = 64 * LANES
_SAMPLED = 61
_MOST_PADDING = 1.5
"""The most padded entries for each stored one. Beyond it, the zeros cost more than even rows gain."""
_MOST_PADDED_BYTES = 1 << 27
"""Every WebGPU device can bind an array of this size."""
_MOST_ELEMENTS = np.iinfo(np.int32).max


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Matrix:
    """A sparse matrix on the device, in compressed sparse row (CSR) form. `linalg.csr` makes one.

    `a @ x` multiplies it by a vector, and gives a Resident if `x` is one. Each row's columns ascend and do
    not repeat.
    """

    shape: tuple[int, int]
    """The numbers of rows and of columns."""
    indptr: td.Resident
    """An `i32` Resident with where each row starts in `data`, and where the last ends. Do not write to it."""
    indices: td.Resident
    """An `i32` Resident with the column of each entry. Do not write to it."""
    data: td.Resident
    """A Resident with the value of each entry. Write to it to change the values and keep the pattern."""
    _width: int
    """The number of entries in the longest row."""
    _offsets: td.Resident | None
    """How far each diagonal that holds entries is from the main one, if those diagonals are mostly full."""
    _levels: tuple[td.Resident, ...]
    """Where each block of the long rows starts and stops: in `data`, then in the sums of the level before."""
    _sumptr: td.Resident | None
    """As `indptr`, for the last level's sums. A short row has none."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype of the entries: `f32` or `f64`."""
        return self.data.dtype

    @property
    def nnz(self) -> int:
        """The number of stored entries."""
        return len(self.data)

    def __matmul__(self, x: Any) -> Any:
        """The product with a vector, as a Resident if that is one."""
        x = as_array("the vector of `@`", x)
        require_shape(
            "the vector of `@`", x, self.shape[1], f"the matrix is {self.shape[0]} x {self.shape[1]}"
        )
        real = np.promote_types(real_type("the vector of `@`", x.dtype), self.dtype)
        if not isinstance(x, td.Resident):
            spmv(self, x.astype(real, copy=False), made := np.empty(self.shape[0], real))
            return made
        spmv(self, converted(x, real), out := td.zeros(self.shape[0], real))
        return out

    def __repr__(self) -> str:
        return f"<treadle csr matrix, {self.shape[0]} x {self.shape[1]}, {self.nnz} entries of {self.dtype}>"


def real_type(subject: str, dtype: Any) -> np.dtype[Any]:
    """Returns the type to compute in. As in SciPy, integers count as `f64`."""
    given = np.dtype(dtype)
    if given.kind not in "biuf" or given.itemsize > 8:
        raise TypeError(f"{subject} must hold real numbers of at most 64 bits, not {given}")
    return np.dtype(np.float32 if given.kind == "f" and given.itemsize <= 4 else np.float64)


def converted(vector: td.Resident, real: np.dtype[Any]) -> td.Resident:
    if vector.dtype == real:
        return vector
    vectors.convert(vector, real.type, made := td.zeros(len(vector), real))
    return made


def as_array(subject: str, value: Any) -> Any:
    _require_unmasked(subject, value)
    return value if isinstance(value := adopted(value), td.Resident) else np.asarray(value)


def _require_unmasked(subject: str, value: Any) -> None:
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            f"{subject}: a masked array's mask would be ignored; pass `a.filled(value)` or `a.data`"
        )


def require_shape(subject: str, vector: Any, length: int, reason: str) -> None:
    if vector.shape != (length,):
        raise ValueError(f"{subject} has the shape {vector.shape}, but must have {(length,)}, since {reason}")


def csr(matrix: Any) -> Matrix:
    """Copies a SciPy sparse matrix of any format, or a NumPy matrix, into a `linalg.Matrix` on the device.

    Duplicate entries are added up. Floats of up to 32 bits become `f32`, and other real numbers `f64`. An
    entry that is NaN or infinite is a `ValueError`. This needs SciPy, which the `sparse` extra installs.
    """
    if isinstance(matrix, Matrix):
        return matrix
    rows = _canonical(matrix)
    lengths = np.diff(rows.indptr)
    levels, sumptr = _cut_long_rows(rows.indptr[:-1], lengths)
    return Matrix(
        (int(rows.shape[0]), int(rows.shape[1])),
        td.resident(rows.indptr, td.i32),
        td.resident(rows.indices, td.i32),
        td.resident(rows.data),
        int(lengths.max(initial=0)),
        None if levels else _diagonal_offsets(rows),
        tuple(td.resident(blocks, td.i32) for blocks in levels),
        td.resident(sumptr, td.i32) if levels else None,
    )


def _canonical(matrix: Any) -> Any:
    """Returns a checked SciPy CSR array with no duplicates. The caller's matrix is left as it is."""
    if not isinstance(matrix, np.ndarray) and not hasattr(matrix, "tocsr"):
        raise TypeError(f"expected a SciPy sparse matrix or a NumPy matrix, not {type(matrix).__name__}")
    _require_unmasked("the matrix", matrix)
    if len(matrix.shape) != 2:
        raise ValueError(f"a matrix has two axes, but this one has the shape {matrix.shape}")
    if max(*matrix.shape, getattr(matrix, "nnz", 0)) >= _MOST_ELEMENTS - _BLOCK:
        raise ValueError(f"a matrix must have under {_MOST_ELEMENTS - _BLOCK:,} rows, columns and entries")
    from scipy import sparse

    real = real_type("the matrix", matrix.dtype)
    rows = sparse.csr_array(matrix if matrix.dtype == real else matrix.astype(real))
    rows.check_format(full_check=True)
    if not rows.has_canonical_format:
        (rows := rows.copy()).sum_duplicates()
    if not (is_finite := np.isfinite(rows.data)).all():
        at = int(np.argmin(is_finite))
        row = np.searchsorted(rows.indptr, at, side="right") - 1
        raise ValueError(
            f"the matrix must be finite, but its entry [{row}, {rows.indices[at]}] is {rows.data[at]}"
        )
    return rows


def _diagonal_offsets(rows: Any) -> td.Resident | None:
    n = rows.shape[0]
    if rows.shape != (n, n) or not rows.nnz:
        return None
    is_used, entries = np.zeros(2 * n, bool), rows.tocoo(copy=False)
    # A sample rules most irregular matrices out.
    for step in (_SAMPLED, 1):
        is_used[entries.col[::step] - entries.row[::step]] = True
        if np.count_nonzero(is_used) * n > _MOST_PADDING * rows.nnz:
            return None
    return td.resident(np.flatnonzero(np.roll(is_used, n)) - n, td.i32)


def _cut_long_rows(starts: Any, lengths: Any) -> tuple[list[Any], Any]:
    """Cuts long rows into levels of blocks. Returns those, and where each row's last sums start."""
    levels = []
    lengths = np.where(lengths > _LONGEST_SUM, lengths, 0).astype(np.int64)
    offsets = None
    while lengths.any() and lengths.max() > _LONGEST_SUM:
        counts = -(-lengths // _BLOCK)
        offsets = np.concatenate([[0], np.cumsum(counts)])
        row = np.repeat(np.arange(len(counts)), counts)
        first = starts[row] + _BLOCK * (np.arange(len(row)) - offsets[row])
        levels.append(np.stack([first, np.minimum(first + _BLOCK, starts[row] + lengths[row])], axis=1))
        offsets, lengths = LANES * offsets, LANES * counts
        starts = offsets[:-1]
    return levels, offsets


def spmv(a: Any, x: Any, out: Any) -> None:
    """Multiplies the sparse matrix `a` by the vector `x`, and stores the product in `out`.

    `a` is a `linalg.Matrix`, or anything that `linalg.csr` takes. The vectors are two different Residents or
    NumPy arrays of one type, which is the matrix's or `f64`.
    """
    a, x, out = csr(a), as_array("`x` of spmv", x), adopted(out)
    if not isinstance(out, (td.Resident, np.ndarray)):
        raise TypeError(f"`out` of spmv must be a Resident or a NumPy array, not {type(out).__name__}")
    require_shape("`x` of spmv", x, a.shape[1], f"the matrix is {a.shape[0]} x {a.shape[1]}")
    require_shape("`out` of spmv", out, a.shape[0], f"the matrix is {a.shape[0]} x {a.shape[1]}")
    if x is out:
        raise TypeError("spmv cannot multiply in place; give it another array as `out`")
    if x.dtype.name != out.dtype.name or x.dtype.name not in (a.dtype.name, "float64"):
        raise TypeError(
            f"spmv got a matrix of {a.dtype}, `x` of {x.dtype} and `out` of {out.dtype}; "
            "convert them to one type with astype()"
        )
    if not a._levels:
        products.multiply_rows(a.indptr, a.indices, a.data, x, out)
        return
    sums = [td.zeros(LANES * len(blocks), x.dtype.name) for blocks in a._levels]
    products.multiply_blocks(a._levels[0], a.indices, a.data, x, sums[0])
    for blocks, terms, totals in zip(a._levels[1:], sums, sums[1:], strict=False):
        products.add_blocks(blocks, terms, totals)
    products.finish_rows(a.indptr, a.indices, a.data, a._sumptr, sums[-1], x, out)


def for_many_products(a: Matrix) -> Operator:
    """Returns a faster `spmv` with the same bits, for a square matrix and finite vectors. It makes a copy.

    Rows of about one length are first padded and transposed, so that neighbouring rows are read together.
    Full diagonals need no column numbers then, which halves what a product reads of the matrix.
    """
    shape = (a._width if a._offsets is None else len(a._offsets), a.shape[0])
    padded = shape[0] * shape[1]
    fits = padded * a.dtype.itemsize <= _MOST_PADDED_BYTES or a.data.nbytes > _MOST_PADDED_BYTES
    if a._levels or not fits or not 0 < padded <= min(_MOST_PADDING * a.nnz, _MOST_ELEMENTS):
        return functools.partial(spmv, a)
    values = td.zeros(shape, a.dtype)
    if a._offsets is not None:
        products.split_diagonals(a.indptr, a.indices, a.data, a._offsets, values)
        return functools.partial(products.multiply_diagonals, a._offsets, values)
    products.pad_rows(a.indptr, a.indices, a.data, columns := td.zeros(shape, td.i32), values)
    return functools.partial(products.multiply_padded, columns, values)
