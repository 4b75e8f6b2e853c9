"""Sparse matrices, and iterative solvers of linear systems that run whole on the device."""

from treadle.linalg.krylov import Solution
from treadle.linalg.matrices import Matrix, csr, spmv
from treadle.linalg.solvers import bicgstab, cg

__all__ = ["Matrix", "Solution", "bicgstab", "cg", "csr", "spmv"]
