"""The V-cycle of a hierarchy that PyAMG has built.

PyAMG smooths by Gauss-Seidel, which runs in order. Here each side of the cycle makes two sweeps of Jacobi,
whose weights are those of a Chebyshev polynomial. That is parallel, and the cycle stays symmetric.
"""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any

import numpy as np

import treadle as td
from treadle.linalg import vectors
from treadle.linalg.matrices import Matrix, Operator, csr, for_many_products, spmv

_LARGEST_INVERTED = 2000
_POWER_STEPS, _MARGIN = 10, 1.15
_SYMMETRIC_WEIGHTS = (1 / 0.9045084971874737, 1 / 0.3454915028125263)
"""The reciprocal roots of the Chebyshev polynomial of the fourth kind, for eigenvalues up to 1. Unlike the
first kind's, they need no lower bound."""
_CAUTIOUS_WEIGHTS = (1.0, 1.0)
"""For a matrix that is not symmetric, whose eigenvalues may be complex."""


@dataclasses.dataclass(frozen=True, eq=False)
class Resolution:
    a: Matrix
    inverse_diagonal: td.Resident
    """It is scaled so that its product with `a` has no eigenvalue above 1."""
    restriction: Matrix | None
    prolongation: Matrix | None


@dataclasses.dataclass(frozen=True, eq=False)
class Hierarchy:
    levels: tuple[Resolution, ...]
    coarsest_inverse: Matrix | None
    """None if the coarsest matrix is too large to invert, and so is the last of the levels."""
    weights: tuple[float, ...]


_converted: weakref.WeakKeyDictionary[Any, tuple[list[Any], np.dtype[Any], Hierarchy]] = (
    weakref.WeakKeyDictionary()
)


def hierarchy(given: Any, real: np.dtype[Any]) -> Hierarchy:
    """Returns a resident copy, which is kept for as long as PyAMG's hierarchy has the same matrices."""
    matrices = [getattr(level, name, None) for level in given.levels for name in "ARP"]
    before, dtype, made = _converted.get(given, ([], None, None))
    if made is None or dtype != real or list(map(id, before)) != list(map(id, matrices)):
        if any(each is not None and each.dtype.kind == "c" for each in matrices):
            raise TypeError("the hierarchy must hold real numbers, not complex ones")
        made = _resident(given.levels, real)
        # What a program's recording has made is gone with it.
        if not td.is_recording():
            _converted[given] = matrices, real, made
    return made


def _resident(given: Any, real: np.dtype[Any]) -> Hierarchy:
    def level(a: Any, *transfers: Any) -> Resolution:
        restriction, prolongation = (
            None if each is None else csr(each.astype(real, copy=False)) for each in transfers
        )
        return Resolution(
            csr(a.astype(real, copy=False)),
            td.resident(_inverse_diagonal(a.tocsr()), real),
            restriction,
            prolongation,
        )

    levels, finest, coarsest = [level(each.A, each.R, each.P) for each in given[:-1]], given[0].A, given[-1].A
    v = np.random.default_rng(0).standard_normal(finest.shape[0])
    image = finest @ v
    is_symmetric = _norm(image - finest.T @ v) <= 1e-5 * _norm(image)
    weights = _SYMMETRIC_WEIGHTS if is_symmetric else _CAUTIOUS_WEIGHTS
    if coarsest.shape[0] > _LARGEST_INVERTED:
        return Hierarchy((*levels, level(coarsest, None, None)), None, weights)
    precision = max(np.finfo(real).eps, np.finfo(np.result_type(coarsest.dtype, np.float32)).eps)
    inverse = np.linalg.pinv(coarsest.toarray().astype(float), 100 * float(precision))
    return Hierarchy(tuple(levels), csr(inverse.astype(real)), weights)


def _norm(x: Any) -> float:
    """NumPy's would wake BLAS's threads, which then spin on the cores that the solve needs."""
    return float(np.sqrt(np.einsum("i,i", x, x)))


def _inverse_diagonal(a: Any) -> Any:
    diagonal = a.diagonal().astype(float)
    inverse = np.divide(1, diagonal, out=np.zeros_like(diagonal), where=diagonal != 0)
    bound = float((abs(inverse) * (abs(a) @ np.ones(len(inverse)))).max(initial=0)) or 1.0
    # The rows' sums are a sure bound, but can be twice too high. The power method comes close from below.
    x, estimate = np.random.default_rng(0).standard_normal(len(inverse)), bound
    for _ in range(_POWER_STEPS):
        x = inverse * (a @ (x / _norm(x)))
        if not 0 < _MARGIN * (estimate := _norm(x)) < bound:
            break
    return inverse / min(bound, _MARGIN * estimate or bound)


def v_cycle(hierarchy: Hierarchy) -> Operator:
    """Returns the function that makes one cycle from zero. It allocates what every cycle needs."""
    levels, weights = hierarchy.levels, hierarchy.weights
    products = [for_many_products(level.a) for level in levels]
    spare = [td.zeros_like(level.inverse_diagonal) for level in levels]
    coarse = [
        [td.zeros(level.restriction.shape[0], level.a.dtype) for _ in range(2)]
        for level in levels
        if level.restriction
    ]

    def cycle(b: td.Resident, x: td.Resident, depth: int = 0) -> None:
        if depth == len(levels):
            spmv(hierarchy.coarsest_inverse, b, x)
            return
        level, multiply, product = levels[depth], products[depth], spare[depth]

        def smooth(weight: float) -> None:
            multiply(x, product)
            vectors.relax(weight, level.inverse_diagonal, b, product, x)

        vectors.relax_from_zero(weights[0], level.inverse_diagonal, b, x)
        for weight in weights[1:]:
            smooth(weight)
        if level.restriction:
            multiply(x, product)
            vectors.subtract_from(b, product)
            spmv(level.restriction, product, coarse[depth][0])
            cycle(coarse[depth][0], coarse[depth][1], depth + 1)
            spmv(level.prolongation, coarse[depth][1], product)
            vectors.lower_residual(-1, product, x)
        for weight in weights:
            smooth(weight)

    return cycle
