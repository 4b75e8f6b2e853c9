"""Dense linear systems and factorisations, of one matrix or of a stack of them."""

from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from treadle.lang.arrays.products import fused, pulled_through
from treadle.lang.arrays.support import blank, inexact, is_surely_below, product, regrouped, with_gradient
from treadle.lang.intrinsics import parallel

_BLOCK = 16


def _stack(a: Any) -> Any:
    return regrouped(a, (product(a.shape[:-2]), *a.shape[-2:]))


def _square(a: Any) -> Any:
    a = inexact(a)
    if a.ndim < 2:
        raise LinAlgError(f"{a.ndim}-dimensional array given. Array must be at least two-dimensional")
    if a.shape[-1] != a.shape[-2]:
        raise LinAlgError("Last 2 dimensions of the array must be square")
    return a


def _subtract(m: Any, rows: Any, columns: Any, steps: Any) -> None:
    """Takes the product of some columns and the same rows off a block. Each has a start and a stop."""
    for i, j in parallel(rows[1] - rows[0], columns[1] - columns[0]):
        total = m[rows[0] + i, columns[0] + j]
        for k in range(steps[0], steps[1]):
            total = fused(-m[rows[0] + i, k], m[k, columns[0] + j], total)
        m[rows[0] + i, columns[0] + j] = total


def _eliminate(m: Any) -> Any:
    """Makes a wide matrix upper triangular, with partial pivoting. Gives the number of swapped rows.

    A step brings only its own row and column up to date. The rest get a whole block of steps at once.
    """
    swaps, (n, width) = 0, m.shape
    for first in range(0, n, _BLOCK):
        last = min(first + _BLOCK, n)
        for k in range(first, last):
            _subtract(m.T, (k, k + 1), (k, n), (first, k))
            column = m[k:, k]
            best = k + np.argmax(np.abs(column.real) + np.abs(column.imag))
            pivot = m[best, k]
            if best != k:
                swaps += 1
                for j in parallel(width):
                    m[k, j], m[best, j] = m[best, j], m[k, j]
            if pivot != 0:
                m[k + 1 :, k] /= pivot
            _subtract(m, (k, k + 1), (k + 1, width), (first, k))
        _subtract(m, (last, n), (last, width), (first, last))
    return swaps


def _solve_in_place(m: Any, z: Any, one_side: bool) -> None:
    """Solves for the columns past the square part."""
    _eliminate(m)
    n, width = m.shape
    for last in range(n, 0, -_BLOCK):
        first = max(last - _BLOCK, 0)
        for k in range(last - 1, first - 1, -1):
            if m[k, k] == 0:
                raise LinAlgError("Singular matrix")
            _subtract(m, (k, k + 1), (n, width), (k + 1, last))
            m[k, n:] /= m[k, k]
        if one_side:
            _subtract(m.T, (n, n + 1), (0, first), (first, last))
        else:
            _subtract(m, (0, first), (n, width), (first, last))


def _for_each(function: Any, a: Any, *arguments: Any) -> None:
    """Calls a function with each position in a stack. If the matrices are small, each gets an iteration."""
    count = product(a.shape[:-2])
    if a.ndim > 2 and is_surely_below(a.shape[-2], 2 * _BLOCK):
        for z in parallel(count):
            function(_stack(a)[z], z, *arguments)
    else:
        for z in range(count):
            function(_stack(a)[z], z, *arguments)


def _eliminated(a: Any, b: Any) -> Any:
    n = a.shape[-1]
    both = blank((*a.shape[:-1], n + b.shape[-1]), a.dtype)
    both[..., :n], both[..., n:] = a, b
    _for_each(_solve_in_place, both, is_surely_below(b.shape[-1], 2))
    return both[..., n:].copy()


def _solved_backward(d: Any, x: Any, a: Any, b: Any) -> Any:
    back = np.where(np.all(d == 0, -2, keepdims=True), 0, _eliminated(np.swapaxes(a, -1, -2), d))
    stacked = (product(d.shape[:-2]), *d.shape[-2:])
    return -pulled_through(back.reshape(stacked), x.reshape(stacked).swapaxes(1, 2)).reshape(a.shape), back


def _solved(a: Any, b: Any) -> Any:
    batch, n = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-1]
    if b.shape[-2] != n:
        raise ValueError(f"shapes {a.shape} and {b.shape} not aligned: {n} is not {b.shape[-2]}")
    shape, dtype = (*batch, n, b.shape[-1]), np.result_type(a, b)
    a, b = np.broadcast_to(a, (*batch, n, n)), np.broadcast_to(b, shape)
    return with_gradient(
        _eliminated, _solved_backward, shape, a.astype(dtype, copy=False), b.astype(dtype, copy=False)
    )


def solve(a: Any, b: Any) -> Any:
    a, b = _square(a), inexact(b)
    return _solved(a, b[:, None])[..., 0] if b.ndim == 1 else _solved(a, b)


def inv(a: Any) -> Any:
    a = _square(a)
    return _solved(a, np.eye(a.shape[-1], dtype=a.dtype))


def _determinant(m: Any, z: Any, out: Any) -> None:
    swaps = _eliminate(m)
    out[z] = np.prod(np.diagonal(m)) * (1 - swaps % 2 * 2)


def det(a: Any) -> Any:
    a = _square(a)
    made = blank(product(a.shape[:-2]), a.dtype)
    _for_each(_determinant, a.copy(), made)
    return made.reshape(a.shape[:-2])[()]


def _factorise(m: Any, z: Any) -> None:
    for j in range(len(m)):
        for i in parallel(len(m) - j - 1):
            total = m[j + 1 + i, j]
            for k in range(j):
                total = fused(-m[j + 1 + i, k], np.conj(m[j, k]), total)
            m[j + 1 + i, j] = total
        square = m[j, j].real - np.sum((m[j, :j] * np.conj(m[j, :j])).real)
        if not square > 0:
            raise LinAlgError("Matrix is not positive definite")
        root = np.sqrt(square)
        m[j, j] = root
        m[j + 1 :, j] /= root


def cholesky(a: Any) -> Any:
    made = np.tril(_square(a)).copy()
    _for_each(_factorise, made)
    return made
