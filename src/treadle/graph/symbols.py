"""Recorded Scalar arithmetic, in a form that is the same from one scope to the next."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from treadle import ir
from treadle.graph.routines import Routine
from treadle.ir.primitives import fold


def leaves_among(numbers: Iterable[Any]) -> list[ir.Value]:
    """Returns the leaves of the IR values among a step's numbers. The others are plain, and have none."""
    return ir.leaves(each for each in numbers if isinstance(each, ir.Value))


@functools.cache
def _stand_in(position: int, type: ir.ScalarType) -> ir.Param:
    return ir.Param("scalar", type)


def standardised(
    values: Sequence[ir.Value],
) -> tuple[tuple[ir.Value, ...], tuple[ir.Param, ...], list[ir.Value]]:
    """Returns the values over parameters that all scopes share, those parameters, and their meanings."""
    leaves = [leaf for leaf in ir.leaves(values) if not isinstance(leaf, ir.Const)]
    params = tuple(_stand_in(position, leaf.type) for position, leaf in enumerate(leaves))
    return ir.substitute(values, dict(zip(leaves, params, strict=True))), params, leaves


@functools.lru_cache(maxsize=1024)
def evaluator(values: tuple[ir.Value, ...], params: tuple[ir.Param, ...]) -> Routine:
    return Routine.of(ir.Function("arithmetic", (), params, [], values), is_scalar=True)


def folded(function: ir.Function, numbers: Sequence[ir.Number]) -> tuple[ir.Number, ...] | None:
    """Computes a function's results on the host, or returns None if that would need the compiler."""
    if function.body:
        return None
    known: dict[ir.Value, Any] = dict(zip(function.params, numbers, strict=True))
    for value in ir.postorder(function.results, known):
        if isinstance(value, ir.Op):
            args = [known[arg] for arg in value.args]
            if value.name == "select":
                known[value] = args[1] if args[0] else args[2]
            else:
                known[value] = fold(value.name, value.type, value.args[0].type, args)
        else:
            known[value] = ir.number_of(value)
        if known[value] is None:
            return None
    return tuple(known[result] for result in function.results)
