"""Sparse products and conjugate gradient."""

import numpy as np

import treadle as td
from tests.released.making import Cases, floats, integers
from treadle import Array, f32, f64, linalg

cases = Cases()
SIZE = 300


def banded(dtype):
    beside = floats(1, SIZE - 1, low=-1.0, high=0.0, dtype=dtype)
    return np.diag(floats(2, SIZE, low=2.5, high=9.0, dtype=dtype)) + np.diag(beside, 1) + np.diag(beside, -1)


def irregular(dtype):
    """Its first row is full, and so is multiplied in blocks. The diagonal dominates."""
    kept = integers(3, SIZE, SIZE) > 96
    kept[0] = True
    upper = np.triu(floats(4, SIZE, SIZE, low=-0.1, high=0.1, dtype=dtype) * kept, 1)
    return upper + upper.T + np.diag(floats(5, SIZE, low=20.0, high=60.0, dtype=dtype))


def solved(*args, **options):
    result = linalg.cg(*args, **options)
    return {name: getattr(result, name) for name in ("x", "iterations", "residual", "converged", "breakdown")}


@cases
def products(tier):
    outs = np.zeros((2, SIZE), f32)
    for matrix, out in zip((banded(f32), irregular(f32)), outs, strict=True):
        linalg.spmv(linalg.csr(matrix), floats(6, SIZE), out)
    return list(outs)


@cases
def banded_f32(tier):
    return solved(banded(f32), floats(6, SIZE), maxiter=40)


@cases
def irregular_f64_with_jacobi(tier):
    b, start = floats(6, SIZE, dtype=f64), floats(7, SIZE, dtype=f64)
    return solved(irregular(f64), b, start, rtol=1e-11, atol=1e-13, maxiter=40, preconditioner="jacobi")


@td.kernel
def stiffness(x: Array[f32], out: Array[f32]) -> None:
    for i in range(len(x)):
        out[i] = 2.3 * x[i] - (x[i - 1] if i > 0 else 0.0) - (x[i + 1] if i + 1 < len(x) else 0.0)


@cases
def matrix_free(tier):
    return solved(stiffness, td.resident(floats(6, SIZE)), rtol=1e-3, maxiter=40, miniter=2)
