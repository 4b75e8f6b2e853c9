"""Shares the cotangent of a parallel loop's reduction out among the iterations, which then need no order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from treadle import ir
from treadle.compiler.analysis.folds import Fold, identity
from treadle.compiler.gradients.emitting import read
from treadle.ir.derivatives import ZERO

Shares = Sequence[ir.Value | None]
"""A cotangent for each of a fold's variables that is active."""
EachPartial = Callable[[Callable[[ir.Block, ir.Value, ir.Value], None], list[ir.Var]], None]
"""Emits a parallel loop that hands each iteration's own value and its number to a function.

That may fold them into the listed variables.
"""


class FoldReversal(NamedTuple):
    start: Callable[[ir.Value], ir.Value]
    """From an iteration's number, to the running value with which it is replayed."""
    shares: Callable[[ir.Value, ir.Value], Shares]
    """From its number and the running value after it."""
    of_initial: Shares


def fold_reversal(
    out: ir.Block, fold: Fold, initial: Sequence[ir.Value], cotangents: Shares, each_partial: EachPartial
) -> FoldReversal:
    neutral = identity(fold.operator, fold.vars[0].type)

    def folded(operator: str, start: ir.Value, term: Callable[[ir.Value, ir.Value], ir.Value]) -> ir.Value:
        out.append(ir.Set(var := ir.Var(operator, start.type), start))
        each_partial(
            lambda code, *given: code.append(ir.Set(var, ir.op(operator, read(code, var), term(*given)))),
            [var],
        )
        return read(out, var)

    if fold.operator == "add" or not any(cotangents):
        return FoldReversal(lambda position: neutral, lambda position, partial: cotangents, cotangents)
    if fold.operator == "mul":
        return _of_product(initial[0], cotangents, folded)
    is_least, is_last = fold.operator in ("min", "least"), fold.keeps == "last"

    def entry(partial: ir.Value) -> ir.Value:
        """A NaN never wins a comparison, though it does win `min` and `max`."""
        return (
            partial
            if fold.operator in ("min", "max")
            else ir.select(ir.op("eq", partial, partial), partial, neutral)
        )

    best = folded("min" if is_least else "max", initial[0], lambda partial, position: entry(partial))

    def is_best(value: ir.Value) -> ir.Value:
        return ir.op("eq", value, best) | (ir.op("ne", value, value) & ir.op("ne", best, best))

    loser = ir.const(ir.I32, -1 if is_last else ir.I32.highest)
    first = ir.select(is_best(initial[0]), -1, loser)
    winner = folded(
        "max" if is_last else "min", first, lambda partial, at: ir.select(is_best(partial), at, loser)
    )

    def shares(position: ir.Value, *_: ir.Value) -> Shares:
        return [each and ir.select(ir.op("eq", position, winner), each, ZERO) for each in cotangents]

    return FoldReversal(
        lambda at: ir.select(ir.op("eq", at, winner), neutral, best), shares, shares(ir.const(ir.I32, -1))
    )


def _of_product(initial: ir.Value, cotangents: Shares, folded: Callable[..., ir.Value]) -> FoldReversal:
    def unless_zero(factor: ir.Value, *_: ir.Value) -> ir.Value:
        return ir.select(ir.op("eq", factor, 0), 1.0, factor)

    def zeros_in(factor: ir.Value, *_: ir.Value) -> ir.Value:
        return ir.cast(ir.op("eq", factor, 0), ir.I32)

    product, zeros = (
        folded("mul", unless_zero(initial), unless_zero),
        folded("add", zeros_in(initial), zeros_in),
    )

    def shares(position: ir.Value, factor: ir.Value) -> Shares:
        others = ir.select(
            ir.op("eq", zeros, zeros_in(factor)), ir.op("div", product, unless_zero(factor)), 0.0
        )
        return [each and ir.select(ir.op("eq", each, 0), each, each * others) for each in cotangents]

    return FoldReversal(lambda position: ir.const(initial.type, 1), shares, shares(ir.ZERO, initial))
