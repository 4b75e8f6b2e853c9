"""The iterations of the solvers, each as one program."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import numpy as np

import treadle as td
from treadle.linalg import products, vectors
from treadle.linalg.matrices import Matrix, Operator, for_many_products
from treadle.linalg.multigrid import Hierarchy, v_cycle


@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """The result of `linalg.cg` or `linalg.bicgstab`.

    If `b` was a Resident, then `x` is a Resident and the other fields are Scalars. Otherwise they are a NumPy
    array and Python's own numbers.
    """

    x: Any
    """The last iterate, which solves the system if `converged` is true."""
    iterations: Any
    """How many iterations were completed."""
    residual: Any
    """The norm of `b - a @ x`, as the iteration has tracked it. Rounding can leave the true norm larger."""
    converged: Any
    """Whether the residual met the tolerance."""
    breakdown: Any
    """Whether the method could not go on, as when a number overflows or the matrix of `cg` is not definite.
    """


def _is_positive(value: Any) -> Any:
    return (value > 0) & (value < math.inf)


def jacobi_for(solver: str, a: Matrix, like: td.Resident) -> tuple[Operator, Any]:
    """Gives the preconditioner, and whether the diagonal suits the solver."""
    inverse = td.zeros_like(like)
    all_positive, all_negative, none_zero = products.invert_diagonal(a.indptr, a.indices, a.data, inverse)
    return functools.partial(
        vectors.jacobi, inverse
    ), all_positive | all_negative if solver == "cg" else none_zero


class _System:
    """What both methods start from and end with. `x` and `r` are divided by a power of two meanwhile."""

    def __init__(
        self, solver: str, a: Any, b: Any, x0: Any, preconditioner: Any, rtol: Any, atol: Any
    ) -> None:
        self._solver, self._a = solver, for_many_products(a) if isinstance(a, Matrix) else a
        self._b, self.is_sound = b, td.scalar(True)
        if isinstance(preconditioner, str):
            preconditioner, self.is_sound = jacobi_for(solver, a, b)
        elif isinstance(preconditioner, Matrix):
            preconditioner = for_many_products(preconditioner)
        elif isinstance(preconditioner, Hierarchy):
            preconditioner = v_cycle(preconditioner)
        self._preconditioner: Operator | None = preconditioner

        self.x, self.r = x, r = td.zeros_like(b) if x0 is None else td.copy(x0), td.zeros_like(b)
        if x0 is not None:
            self.multiply(x, r)
        # Dividing by a power of two changes no digit, and keeps the sums of squares in range.
        power_of_two = vectors.power_of_two_f32 if b.dtype == np.float32 else vectors.power_of_two_f64
        self._scale, is_zero = vectors.choose_scale(solver, b, x, r, power_of_two)
        size = td.sqrt(vectors.scale_down(1 / self._scale, is_zero, b, x, r))
        goal = td.maximum(rtol * size, atol / self._scale)
        self.nothing = float(np.finfo(b.dtype).tiny / np.finfo(b.dtype).eps ** 2)
        """Below this nothing is left to gain. The next products would underflow and look like a breakdown."""
        self.enough = td.maximum(goal * goal, self.nothing)
        self.floor = size * size * float(8 * np.finfo(b.dtype).eps)
        """Rounding may keep the square of a good solution's true residual as high as this."""

    def _apply(self, function: Operator, x: td.Resident, out: td.Resident) -> None:
        if isinstance(returned := function(x, out), (td.Resident, np.ndarray)) and returned is not out:
            raise TypeError(
                f"a function (x, out) given to {self._solver} must store its result in `out`, "
                "and not return it"
            )

    def multiply(self, x: td.Resident, out: td.Resident) -> None:
        self._apply(self._a, x, out)

    def renew_residual(self) -> Any:
        """Computes `r` from `x`, in place of what the iteration has tracked. Gives `r @ r`."""
        self.multiply(self.x, self.r)
        return vectors.residual_of(1 / self._scale, self._b, self.r)

    def room_for(self, x: td.Resident) -> td.Resident:
        """Returns where `precondition` is to leave what it makes of a vector."""
        return x if self._preconditioner is None else td.zeros_like(x)

    def precondition(self, x: td.Resident, out: td.Resident) -> None:
        if self._preconditioner is not None:
            self._apply(self._preconditioner, x, out)

    def solution(self, iterations: Any, rr: Any, is_sound: Any) -> Solution:
        is_finite = vectors.scale_up(self._scale, self.x)
        converged = (rr < self.enough) & is_finite
        return Solution(
            self.x, iterations, td.sqrt(rr) * self._scale, converged, ~converged & ~(is_sound & is_finite)
        )


def _squares(system: _System, z: td.Resident) -> tuple[Any, Any]:
    """Preconditions the residual into `z`. Gives `r @ r` and `r @ z`."""
    if z is system.r:
        squares = vectors.inner(z, z)
        return squares, squares
    system.precondition(system.r, z)
    squares, weighted = vectors.norm2_and_inner(system.r, z)
    return squares, weighted


@td.program
def conjugate_gradient(
    a: Any, b: Any, x0: Any, preconditioner: Any, rtol: Any, atol: Any, fewest: Any, most: Any
) -> Solution:
    system = _System("cg", a, b, x0, preconditioner, rtol, atol)
    x, r, is_sound, enough, nothing = system.x, system.r, system.is_sound, system.enough, system.nothing
    z, q = system.room_for(r), td.zeros_like(b)
    rr, rz = _squares(system, z)
    p, iterations = td.copy(z), 0
    is_negative, has_negative_inverse = td.scalar(False), rz < 0
    for _ in td.loop(
        lambda: is_sound & ((iterations < fewest) | ~(rr < enough)), max_iterations=most, name="cg"
    ):
        system.multiply(p, q)
        pq = vectors.inner(p, q)
        # The first step shows the matrix's sign. The preconditioner may be negative only if that is.
        is_negative = td.where(iterations == 0, pq < 0, is_negative)
        keeps_signs = ((pq < 0) == is_negative) & ((rz < 0) == (has_negative_inverse & is_negative))
        moves = ~(rr < nothing) & keeps_signs & _is_positive(abs(rz / pq))
        is_sound = moves | (rr < nothing)
        alpha = td.where(moves, rz / pq, 0)
        vectors.lower_residual(alpha, q, r)
        new_rr, new_rz = _squares(system, z)
        vectors.advance(alpha, td.where(moves, new_rz / rz, 0), z, p, x)
        rr, rz = td.where(moves, new_rr, rr), new_rz
        iterations += is_sound.astype(td.i32)
    return system.solution(iterations, rr, is_sound)


@td.program
def stabilised_biconjugate_gradient(
    a: Any, b: Any, x0: Any, preconditioner: Any, rtol: Any, atol: Any, fewest: Any, most: Any
) -> Solution:
    system = _System("bicgstab", a, b, x0, preconditioner, rtol, atol)
    x, r, is_sound, enough, nothing = system.x, system.r, system.is_sound, system.enough, system.nothing
    shadow, p, v, t = td.copy(r), td.copy(r), td.zeros_like(b), td.zeros_like(b)
    y, z = system.room_for(p), system.room_for(r)
    rr = rho = vectors.inner(r, r)
    iterations, last_start = 0, rr + math.inf
    for _ in td.loop(
        lambda: is_sound & ((iterations < fewest) | ~(rr < enough)), max_iterations=most, name="bicgstab"
    ):
        system.precondition(p, y)
        system.multiply(y, v)
        alpha = rho / vectors.inner(shadow, v)
        moves = ~(rr < nothing) & _is_positive(abs(alpha))
        is_sound = moves | (rr < nothing)
        alpha = td.where(moves, alpha, 0)
        vectors.lower_residual(alpha, v, r)
        system.precondition(r, z)
        system.multiply(z, t)
        squares, weighted = vectors.norm2_and_inner(t, r)
        # With no second half to the step, the next one cannot move, and reports the breakdown.
        turns = moves & _is_positive(abs(weighted / squares))
        omega = td.where(turns, weighted / squares, 0)
        vectors.add_two(alpha, y, omega, z, x)
        vectors.lower_residual(omega, t, r)
        new_rr, new_rho = vectors.norm2_and_inner(r, shadow)
        vectors.redirect(td.where(turns, new_rho / rho * (alpha / omega), 0), omega, r, v, p)
        rr, rho = td.where(moves, new_rr, rr), td.where(turns, new_rho, 0)
        iterations += is_sound.astype(td.i32)
        # The residual can first grow so large that the tracked one loses all touch with the true one.
        # Then it starts again from the true one, for as long as that helps.
        if moves & (rr < enough):
            true = system.renew_residual()
            helps = true < last_start / 4
            vectors.copy_twice(r, shadow, p)
            is_sound = helps | (true < system.floor)
            rr, rho, last_start = td.where(is_sound & ~helps, rr, true), true, true
    return system.solution(iterations, rr, is_sound)
