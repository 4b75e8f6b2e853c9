"""Conjugate gradient, as one program."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
import operator
from typing import Any

import numpy as np

import treadle as td
from treadle.linalg import products, vectors
from treadle.linalg.matrices import (
    Matrix,
    Operator,
    as_array,
    csr,
    for_many_products,
    real_type,
    require_shape,
)

_MOST_ITERATIONS = int(np.iinfo(np.int32).max)


@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """A Resident and four Scalars, or host values if `b` was on the host."""

    x: Any
    iterations: Any
    residual: Any
    """The norm of `b - a @ x`, as the iteration has tracked it."""
    converged: Any
    breakdown: Any
    """The matrix or the preconditioner proved not to be positive definite, or a number overflowed."""


def cg(
    a: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: Any = 1e-5,
    atol: Any = 0.0,
    maxiter: int | None = None,
    miniter: int = 0,
    preconditioner: str | Operator | None = None,
) -> Solution:
    """Solves `a @ x = b` for a symmetric positive definite `a`, with no readback if `b` is resident.

    `a` is a SciPy matrix, a `csr`, or a function `(x, out)`; `preconditioner` is `"jacobi"` or such a
    function. It stops once the residual's norm is below `max(rtol * norm(b), atol)`, or after `maxiter`
    iterations, which is ten for each unknown unless given.
    """
    a, b = _operator("`a`", a) if callable(a) else csr(a), as_array("`b` of cg", b)
    x0 = None if x0 is None else as_array("`x0` of cg", x0)
    real = _check_system(a, b, x0)
    solution: Solution = _conjugate_gradient(
        a,
        _vector("`b` of cg", b, real),
        None if x0 is None else _vector("`x0` of cg", x0, real),
        _preconditioner(preconditioner, a),
        _tolerance("rtol", rtol, real),
        _tolerance("atol", atol, real),
        *_iteration_bounds(miniter, maxiter, len(b)),
    )
    if isinstance(b, td.Resident):
        return solution
    return Solution(
        solution.x.read(),
        int(solution.iterations),
        float(solution.residual),
        bool(solution.converged),
        bool(solution.breakdown),
    )


def _operator(name: str, function: Any) -> Any:
    if hasattr(function, "matvec"):
        raise TypeError(
            f"{name} of cg is a LinearOperator, which runs on the host; "
            "pass a function (x, out) that calls kernels"
        )
    return function


def _preconditioner(given: Any, a: Any) -> Any:
    if given is None or callable(given):
        return _operator("`preconditioner`", given)
    if not isinstance(given, str) or given != "jacobi":
        error = ValueError if isinstance(given, str) else TypeError
        raise error(f'`preconditioner` of cg must be "jacobi" or a function (r, out), not {given!r}')
    if not isinstance(a, Matrix):
        raise ValueError(
            'the "jacobi" preconditioner needs a matrix, but `a` is a function; '
            "pass a function (r, out) that divides by the diagonal"
        )
    return given


def _check_system(a: Any, b: Any, x0: Any) -> np.dtype[Any]:
    """Checks the shapes and types of a system, and returns the type to solve it in."""
    real = real_type("`b` of cg", b.dtype)
    if isinstance(a, Matrix):
        if a.shape[0] != a.shape[1]:
            raise ValueError(f"cg needs a square matrix, but this one has the shape {a.shape}")
        require_shape("`b` of cg", b, a.shape[0], f"the matrix is {a.shape[0]} x {a.shape[1]}")
        real = np.promote_types(real, a.dtype)
    elif len(b.shape) != 1:
        raise ValueError(f"`b` of cg has the shape {b.shape}, but must have one axis; pass b.ravel()")
    if x0 is not None:
        real_type("`x0` of cg", x0.dtype)
        require_shape("`x0` of cg", x0, len(b), "`b` has")
    return real


def _vector(subject: str, given: Any, real: np.dtype[Any]) -> td.Resident:
    if not isinstance(given, td.Resident):
        with np.errstate(over="ignore"):
            given = given.astype(real, copy=False)
        if not (is_finite := np.isfinite(given)).all():
            at = int(np.argmin(is_finite))
            raise ValueError(f"{subject} must be finite, but its element {at} is {given[at]}")
        return td.resident(given)
    if given.dtype == real:
        return given
    vectors.convert(given, real.type, converted := td.zeros(len(given), real))
    return converted


def _tolerance(name: str, given: Any, real: np.dtype[Any]) -> td.Scalar:
    """Makes a Scalar of a tolerance, so that another value does not record the solver anew."""
    if isinstance(given, td.Scalar):
        return given.astype(real)
    if not isinstance(given, numbers.Real):
        raise TypeError(f"`{name}` of cg must be a number or a Scalar, not {given!r}")
    if not float(given) >= 0:
        raise ValueError(f"`{name}` of cg must be 0 or more, not {given}")
    return td.scalar(min(float(given), float(np.finfo(real).max)), real)


def _iteration_bounds(miniter: Any, maxiter: Any, unknowns: int) -> tuple[int, int]:
    def count(name: str, given: Any) -> int:
        try:
            number = operator.index(given)
        except TypeError:
            raise TypeError(f"`{name}` of cg must be an integer, not {given!r}") from None
        if number < 0:
            raise ValueError(f"`{name}` of cg must be 0 or more, not {number}")
        return min(number, _MOST_ITERATIONS)

    fewest = count("miniter", miniter)
    most = count("maxiter", max(10 * unknowns, fewest) if maxiter is None else maxiter)
    if fewest > most:
        raise ValueError(f"`miniter` of cg ({fewest}) exceeds `maxiter` ({most})")
    return fewest, most


def _is_positive(value: Any) -> Any:
    return (value > 0) & (value < math.inf)


def _apply(function: Operator, x: td.Resident, out: td.Resident) -> None:
    if isinstance(returned := function(x, out), (td.Resident, np.ndarray)) and returned is not out:
        raise TypeError("a function (x, out) given to cg must store its result in `out`, and not return it")


def _precondition(preconditioner: Operator | None, r: td.Resident, z: td.Resident) -> tuple[Any, Any]:
    """Gives `r @ r` and `r @ z`."""
    if preconditioner is None:
        squares = vectors.inner(r, r)
        return squares, squares
    _apply(preconditioner, r, z)
    squares, weighted = vectors.norm2_and_inner(r, z)
    return squares, weighted


@td.program
def _conjugate_gradient(
    a: Any, b: Any, x0: Any, preconditioner: Any, rtol: Any, atol: Any, fewest: Any, most: Any
) -> Solution:
    multiply = for_many_products(a) if isinstance(a, Matrix) else a
    is_sound: Any = td.scalar(True)
    if isinstance(preconditioner, str):
        inverse_diagonal = td.zeros_like(b)
        is_sound = products.invert_diagonal(a.indptr, a.indices, a.data, inverse_diagonal)
        preconditioner = functools.partial(vectors.jacobi, inverse_diagonal)

    x, r, q = td.zeros_like(b) if x0 is None else td.copy(x0), td.zeros_like(b), td.zeros_like(b)
    if x0 is not None:
        _apply(multiply, x, r)
    # Dividing by a power of two changes no digit, and keeps the sums of squares in range.
    power_of_two = vectors.power_of_two_f32 if b.dtype == np.float32 else vectors.power_of_two_f64
    scale, is_zero = vectors.choose_scale(b, x, r, power_of_two)
    goal = td.maximum(rtol * td.sqrt(vectors.scale_down(1 / scale, is_zero, b, x, r)), atol / scale)
    # Below this nothing is left to gain, and the next products would underflow and look like a breakdown.
    nothing = float(np.finfo(b.dtype).tiny / np.finfo(b.dtype).eps ** 2)
    enough = td.maximum(goal * goal, nothing)

    z = r if preconditioner is None else td.zeros_like(b)
    rr, rz = _precondition(preconditioner, r, z)
    p, iterations = td.copy(z), 0
    for _ in td.loop(
        lambda: is_sound & ((iterations < fewest) | ~(rr < enough)), max_iterations=most, name="cg"
    ):
        _apply(multiply, p, q)
        alpha = rz / vectors.inner(p, q)
        moves = ~(rr < nothing) & (rz > 0) & _is_positive(alpha)
        is_sound = moves | (rr < nothing)
        alpha = td.where(moves, alpha, 0)
        vectors.lower_residual(alpha, q, r)
        new_rr, new_rz = _precondition(preconditioner, r, z)
        vectors.advance(alpha, td.where(moves, new_rz / rz, 0), z, p, x)
        rr, rz = td.where(moves, new_rr, rr), new_rz
        iterations += is_sound.astype(td.i32)

    is_finite = vectors.scale_up(scale, x)
    converged = (rr < enough) & is_finite
    return Solution(x, iterations, td.sqrt(rr) * scale, converged, ~converged & ~(is_sound & is_finite))
