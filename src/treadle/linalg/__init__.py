"""Sparse matrices and conjugate gradient, written with Treadle's public names alone."""

from treadle.linalg.matrices import csr, spmv
from treadle.linalg.solvers import cg

__all__ = ["cg", "csr", "spmv"]
