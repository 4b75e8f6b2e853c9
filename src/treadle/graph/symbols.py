"""Recorded Scalar arithmetic, in a form that is the same from one scope to the next."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from treadle import ir
from treadle.runtime.routines import Routine


@functools.cache
def _stand_in(position: int, type: ir.ScalarType) -> ir.Param:
    return ir.Param("scalar", type)


def standardised(
    values: Sequence[ir.Value],
) -> tuple[tuple[ir.Value, ...], tuple[ir.Param, ...], list[ir.Value]]:
    """The values over parameters that all scopes share, those parameters, and what each stands for."""
    leaves = [leaf for leaf in ir.leaves(values) if not isinstance(leaf, ir.Const)]
    params = tuple(_stand_in(position, leaf.type) for position, leaf in enumerate(leaves))
    return ir.substitute(values, dict(zip(leaves, params, strict=True))), params, leaves


@functools.lru_cache(maxsize=1024)
def evaluator(values: tuple[ir.Value, ...], params: tuple[ir.Param, ...]) -> Routine:
    return Routine(ir.Function("arithmetic", (), params, [], values), is_scalar=True)
