"""The gradient of a solve, which is a second solve, with the transposed matrix."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import treadle as td
from treadle.lang.gradients import differentiator
from treadle.linalg import vectors
from treadle.linalg.krylov import Solution
from treadle.linalg.matrices import Matrix, Operator, spmv


@td.program
def _product(x: Any, a: Any) -> Any:
    out = td.zeros_like(x)
    spmv(a, x, out) if isinstance(a, Matrix) else a(x, out)
    return out


def transposed(a: Any, like: td.Resident) -> Operator:
    _, pullback = td.vjp(_product)(td.zeros_like(like), a)
    return lambda x, out: vectors.convert(pullback(x), x.dtype.type, out)


@td.kernel
def _copy_if(is_sound: bool, source: Any, out: Any) -> None:
    if not is_sound:
        raise RuntimeError(
            "the second solve, for a gradient, did not converge as the first did; "
            "raise `maxiter` or `rtol`, or use a preconditioner"
        )
    for i in range(len(out)):
        out[i] = source[i]


def with_gradient(
    solution: Solution, a: Any, b: td.Resident, again: Callable[[td.Resident], Solution]
) -> Solution:
    """`again` solves the transposed system.

    A change of the matrix or of `b` moves `x` by the inverse times the change of the residual. So the
    residual's own gradient gives theirs.
    """
    recording = differentiator.get()
    assert recording
    norm = recording.opaque(lambda: solution.residual + 0, "the residual of a solve")
    solution = dataclasses.replace(td.stop_gradient(solution), residual=norm)
    vectors.subtract_from(b, residual := _product(solution.x, a))

    def backward(d: td.Resident, residual: td.Resident, x: td.Resident) -> tuple[td.Resident, None]:
        second = again(d)
        _copy_if(second.converged | ~solution.converged, second.x, checked := td.zeros_like(d))
        return checked, None

    return dataclasses.replace(
        solution, x=td.custom_gradient(lambda residual, x: x, backward)(residual, solution.x)
    )
