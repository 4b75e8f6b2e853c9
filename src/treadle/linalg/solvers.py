"""The solvers' public functions, which check their arguments and start a program of `krylov.py`."""

from __future__ import annotations

import numbers
import operator
from typing import Any

import numpy as np

import treadle as td
from treadle.lang.gradients import differentiator
from treadle.linalg import derivatives, krylov, multigrid, vectors
from treadle.linalg.krylov import Solution
from treadle.linalg.matrices import Matrix, as_array, converted, csr, real_type, require_shape

_MOST_ITERATIONS = int(np.iinfo(np.int32).max)


def cg(
    a: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: Any = 1e-5,
    atol: Any = 0.0,
    maxiter: int | None = None,
    miniter: int = 0,
    preconditioner: Any = None,
) -> Solution:
    """Solves `a @ x = b` by conjugate gradients, for a symmetric `a` that is positive or negative definite.

    It gives a `linalg.Solution`. Check its `converged`, since a solve that falls short raises no error. If
    `b` is a Resident, nothing is read back from the device.

    - `a` is a `linalg.Matrix`, anything that `linalg.csr` takes, or a function `(x, out)` that stores the
      product in `out`.
    - `x0` is the first guess, which is zero by default. Neither `b` nor `x0` is changed.
    - The solve stops once the residual's norm is below `max(rtol * norm(b), atol)`, as in SciPy.
    - `maxiter` and `miniter` bound the iterations. By default `maxiter` is ten for each unknown.
    - `preconditioner` is `"jacobi"`, a PyAMG hierarchy, or a matrix or a function `(r, out)` that
      approximates the inverse of `a`.
    """
    return _solved("cg", krylov.conjugate_gradient, a, b, x0, preconditioner, rtol, atol, miniter, maxiter)


def bicgstab(
    a: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: Any = 1e-5,
    atol: Any = 0.0,
    maxiter: int | None = None,
    miniter: int = 0,
    preconditioner: Any = None,
) -> Solution:
    """Solves `a @ x = b` by the BiCGSTAB method, for a square `a` that need not be symmetric.

    The arguments and the result are those of `linalg.cg`.
    """
    return _solved(
        "bicgstab",
        krylov.stabilised_biconjugate_gradient,
        a,
        b,
        x0,
        preconditioner,
        rtol,
        atol,
        miniter,
        maxiter,
    )


def _solved(
    solver: str,
    program: Any,
    a: Any,
    b: Any,
    x0: Any,
    preconditioner: Any,
    rtol: Any,
    atol: Any,
    miniter: Any,
    maxiter: Any,
) -> Solution:
    a, b = _operator(f"`a` of {solver}", a) if callable(a) else csr(a), as_array(f"`b` of {solver}", b)
    x0 = None if x0 is None else as_array(f"`x0` of {solver}", x0)
    real = _check_system(solver, a, b, x0)
    right = _vector(f"`b` of {solver}", b, real)
    start = None if x0 is None else _vector(f"`x0` of {solver}", x0, real)
    inverse = _preconditioner(f"`preconditioner` of {solver}", preconditioner, a, len(b), real)
    rtol, atol = _tolerance(solver, "rtol", rtol, real), _tolerance(solver, "atol", atol, real)
    bounds = _iteration_bounds(solver, miniter, maxiter, len(b))
    solution: Solution = program(a, right, start, inverse, rtol, atol, *bounds)

    def again(d: td.Resident) -> Any:
        # A cotangent has a scale of its own, to which `atol` means nothing.
        size = td.sqrt(vectors.inner(right, right))
        share = td.maximum(rtol, td.where(size > 0, atol / size, 0))
        if solver == "cg":
            return program(a, d, None, inverse, share, atol * 0, *bounds)
        jacobi = isinstance(inverse, str) and krylov.jacobi_for(solver, a, d)[0]
        return program(derivatives.transposed(a, d), d, None, jacobi or inverse, share, atol * 0, *bounds)

    if differentiator.get():
        solution = derivatives.with_gradient(solution, a, right, again)
    if isinstance(b, td.Resident):
        return solution
    return Solution(
        solution.x.read(),
        int(solution.iterations),
        float(solution.residual),
        bool(solution.converged),
        bool(solution.breakdown),
    )


def _operator(subject: str, function: Any) -> Any:
    if hasattr(function, "matvec"):
        raise TypeError(
            f"{subject} is a LinearOperator, which runs on the host; pass a function (x, out) that calls "
            "kernels, or a PyAMG hierarchy itself and not its aspreconditioner()"
        )
    return function


def _preconditioner(subject: str, given: Any, a: Any, unknowns: int, real: np.dtype[Any]) -> Any:
    if given is None or callable(given):
        return _operator(subject, given)
    is_hierarchy = hasattr(given, "levels")
    if is_hierarchy or isinstance(given, (Matrix, np.ndarray)) or hasattr(given, "tocsr"):
        if (shape := (given.levels[0].A if is_hierarchy else given).shape) != (unknowns, unknowns):
            raise ValueError(
                f"{subject} is for a matrix of the shape {shape}, but the system has {unknowns} unknowns; "
                "build it from this system's matrix"
            )
        if is_hierarchy:
            return multigrid.hierarchy(given, real)
        if isinstance(given, Matrix) and given.dtype.itemsize > real.itemsize:
            raise TypeError(
                f"{subject} holds {given.dtype}, but the system only {real}; convert one with astype()"
            )
        real_type(subject, given.dtype)
        return given if isinstance(given, Matrix) else csr(given.astype(real))
    if not isinstance(given, str) or given != "jacobi":
        error = ValueError if isinstance(given, str) else TypeError
        raise error(
            f'{subject} must be "jacobi", a matrix, a PyAMG hierarchy or a function (r, out), not {given!r}'
        )
    if not isinstance(a, Matrix):
        raise ValueError(
            'the "jacobi" preconditioner needs a matrix, but `a` is a function; '
            "pass a function (r, out) that divides by the diagonal"
        )
    return given


def _check_system(solver: str, a: Any, b: Any, x0: Any) -> np.dtype[Any]:
    """Checks the shapes and types of a system, and returns the type to solve it in."""
    real = real_type(f"`b` of {solver}", b.dtype)
    if isinstance(a, Matrix):
        if a.shape[0] != a.shape[1]:
            raise ValueError(f"{solver} needs a square matrix, but this one has the shape {a.shape}")
        require_shape(f"`b` of {solver}", b, a.shape[0], f"the matrix is {a.shape[0]} x {a.shape[1]}")
        real = np.promote_types(real, a.dtype)
    elif len(b.shape) != 1:
        raise ValueError(f"`b` of {solver} has the shape {b.shape}, but must have one axis; pass b.ravel()")
    if x0 is not None:
        real_type(f"`x0` of {solver}", x0.dtype)
        require_shape(f"`x0` of {solver}", x0, len(b), "`b` has")
    return real


def _vector(subject: str, given: Any, real: np.dtype[Any]) -> td.Resident:
    if not isinstance(given, td.Resident):
        with np.errstate(over="ignore"):
            given = given.astype(real, copy=False)
        if not (is_finite := np.isfinite(given)).all():
            at = int(np.argmin(is_finite))
            raise ValueError(f"{subject} must be finite, but its element {at} is {given[at]}")
        return td.resident(given)
    return converted(given, real)


def _tolerance(solver: str, name: str, given: Any, real: np.dtype[Any]) -> td.Scalar:
    """Makes a Scalar of a tolerance, so that another value does not record the solver anew."""
    if isinstance(given, td.Scalar):
        return given.astype(real)
    if not isinstance(given, numbers.Real):
        raise TypeError(f"`{name}` of {solver} must be a number or a Scalar, not {given!r}")
    if not float(given) >= 0:
        raise ValueError(f"`{name}` of {solver} must be 0 or more, not {given}")
    return td.scalar(min(float(given), float(np.finfo(real).max)), real)


def _iteration_bounds(solver: str, miniter: Any, maxiter: Any, unknowns: int) -> tuple[int, int]:
    def count(name: str, given: Any) -> int:
        try:
            number = operator.index(given)
        except TypeError:
            raise TypeError(f"`{name}` of {solver} must be an integer, not {given!r}") from None
        if number < 0:
            raise ValueError(f"`{name}` of {solver} must be 0 or more, not {number}")
        return min(number, _MOST_ITERATIONS)

    fewest = count("miniter", miniter)
    most = count("maxiter", max(10 * unknowns, fewest) if maxiter is None else maxiter)
    if fewest > most:
        raise ValueError(f"`miniter` of {solver} ({fewest}) exceeds `maxiter` ({most})")
    return fewest, most
