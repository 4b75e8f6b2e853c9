"""Dense linear systems and factorisations, of one matrix or of a stack of them."""

from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from treadle.lang.arrays.support import blank, inexact, product, regrouped
from treadle.lang.intrinsics import parallel


def _stack(a: Any) -> Any:
    return regrouped(a, (product(a.shape[:-2]), *a.shape[-2:]))


def _square(a: Any) -> Any:
    a = inexact(a)
    if a.ndim < 2:
        raise LinAlgError(f"{a.ndim}-dimensional array given. Array must be at least two-dimensional")
    if a.shape[-1] != a.shape[-2]:
        raise LinAlgError("Last 2 dimensions of the array must be square")
    return a


def _eliminate(m: Any) -> Any:
    """Makes a wide matrix upper triangular, with partial pivoting. Gives the number of swapped rows."""
    swaps = 0
    for k in range(len(m)):
        best = k + np.argmax(np.abs(m[k:, k]))
        pivot = m[best, k]
        if best != k:
            swaps += 1
            for j in parallel(m.shape[1]):
                m[k, j], m[best, j] = m[best, j], m[k, j]
        if pivot != 0:
            m[k + 1 :, k] /= pivot
            m[k + 1 :, k + 1 :] -= m[k + 1 :, k, None] * m[k, k + 1 :]
    return swaps


def _solved(a: Any, b: Any) -> Any:
    batch, n = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-1]
    if b.shape[-2] != n:
        raise ValueError(f"shapes {a.shape} and {b.shape} not aligned: {n} is not {b.shape[-2]}")
    both = blank((*batch, n, n + b.shape[-1]), np.result_type(a, b))
    both[..., :n], both[..., n:] = a, b
    for m in _stack(both):
        _eliminate(m)
        for k in range(n - 1, -1, -1):
            if m[k, k] == 0:
                raise LinAlgError("Singular matrix")
            m[k, n:] /= m[k, k]
            m[:k, n:] -= m[:k, k, None] * m[k, n:]
    return both[..., n:].copy()


def solve(a: Any, b: Any) -> Any:
    a, b = _square(a), inexact(b)
    return _solved(a, b[:, None])[..., 0] if b.ndim == 1 else _solved(a, b)


def inv(a: Any) -> Any:
    a = _square(a)
    return _solved(a, np.eye(a.shape[-1], dtype=a.dtype))


def det(a: Any) -> Any:
    a = _square(a)
    matrices = _stack(a).copy()
    made = blank(len(matrices), a.dtype)
    for z in range(len(matrices)):
        swaps = _eliminate(matrices[z])
        made[z] = np.prod(np.diagonal(matrices[z])) * (1 - swaps % 2 * 2)
    return made.reshape(a.shape[:-2])[()]


def cholesky(a: Any) -> Any:
    made = np.tril(_square(a)).copy()
    n = made.shape[-1]
    for m in _stack(made):
        for j in range(n):
            m[j + 1 :, j] -= np.sum(m[j + 1 :, :j] * np.conj(m[j, :j]), 1)
            square = m[j, j].real - np.sum((m[j, :j] * np.conj(m[j, :j])).real)
            if not square > 0:
                raise LinAlgError("Matrix is not positive definite")
            root = np.sqrt(square)
            m[j, j] = root
            m[j + 1 :, j] /= root
    return made
