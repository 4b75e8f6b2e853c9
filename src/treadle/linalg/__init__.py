"""Sparse matrices and iterative solvers, written with Treadle's public names alone."""

from treadle.linalg.matrices import csr, spmv
from treadle.linalg.solvers import bicgstab, cg

__all__ = ["bicgstab", "cg", "csr", "spmv"]
