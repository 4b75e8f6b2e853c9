"""Gives a parallel loop its reductions: each iteration's starting values, the merges, and the results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from treadle import ir
from treadle.compiler.analysis.folds import Fold, identity
from treadle.compiler.passes.speculation import defer_failures


def with_reductions(loop: ir.Parallel, folds: Sequence[Fold], private: Mapping[ir.Var, ir.Var]) -> ir.Block:
    """The loop, with what must stand before and after it. `private` gives the body's name for each local."""
    before: ir.Block = []
    starts: ir.Block = []
    after: ir.Block = []
    body = loop.body
    reductions: list[ir.Reduction] = []
    guarding: dict[ir.Reduction, Fold] = {}
    for fold in folds:
        initial = tuple(map(ir.Get, fold.vars))
        before += initial
        own = fold._replace(
            vars=tuple(private[var] for var in fold.vars), holders=tuple(private[var] for var in fold.holders)
        )
        reductions.append(reduction := reduction_of(own, initial))
        # A flag that is decided before the loop spares every iteration the inner loops that it guards.
        has_loops = any(isinstance(each, (ir.For, ir.Loop)) for each in fold.guarded)
        starts += map(ir.Set, reduction.partials, initial if has_loops else reduction.identity)
        results: Sequence[ir.Value] = reduction.results
        if fold.keeps == "either":
            splitter = _FoldSplitter(own)
            body = splitter.block(body)
            leading = own._replace(vars=(splitter.leading[own.vars[0]],), keeps="last")
            reductions.append(ahead := reduction_of(leading, reduction.identity))
            starts += map(ir.Set, ahead.partials, ahead.identity)
            results = [ir.op(fold.operator, *ahead.results, *results)]
        elif fold.guarded or fold.operator in ("least", "greatest"):
            guarding[reduction] = own
        after += map(ir.Set, fold.vars, results)
    made = replace(loop, body=[*starts, *body], reductions=tuple(reductions))
    return [*before, *defer_failures(made, guarding), *after]


def reduction_of(fold: Fold, initial: tuple[ir.Value, ...]) -> ir.Reduction:
    left, right, results = (tuple(ir.Slot(var.name, var.type) for var in fold.vars) for _ in range(3))
    if fold.operator in ("least", "greatest"):
        wins = right[0] < left[0] if fold.operator == "least" else left[0] < right[0]
        merged = tuple(ir.select(wins, theirs, ours) for ours, theirs in zip(left, right, strict=True))
    elif fold.keeps == "last":
        merged = (ir.op(fold.operator, right[0], left[0]),)
    else:
        merged = (ir.op(fold.operator, left[0], right[0]),)
    return ir.Reduction(
        partials=fold.vars,
        identity=(identity(fold.operator, left[0].type), *(ir.const(slot.type, 0) for slot in left[1:])),
        left=left,
        right=right,
        merged=merged,
        initial=initial,
        results=results,
        any_order=fold.any_order,
    )


class _FoldSplitter(ir.Rewriter):
    """Splits a `max` or `min` that has operands on both sides of its running value into two folds.

    After many steps of `hi = max(a, hi, b)`, the result is the first greatest of the `a`s in reverse order,
    then the earlier `hi`, then the `b`s. The fold's own locals keep the latter, and `leading` the `a`s.
    """

    def __init__(self, fold: Fold) -> None:
        super().__init__()
        self._operator = fold.operator
        self.leading = {var: ir.Var(var.name, var.type) for var in fold.holders}
        self._ahead: dict[ir.Value, ir.Value] = {}
        """For each running value, the fold of the operands that stood on its left."""

    def statement(self, statement: ir.Statement) -> None:
        super().statement(statement)
        if isinstance(statement, ir.Get) and statement.var in self.leading:
            self._ahead[statement] = self.emit(ir.Get(self.leading[statement.var]))
        elif isinstance(statement, ir.Set) and statement.var in self.leading:
            self.emit(ir.Set(self.leading[statement.var], self._ahead[statement.value]))

    def operation(self, old: ir.Op, args: tuple[ir.Value, ...]) -> ir.Value:
        ahead = [self._ahead[arg] for arg in old.args if arg in self._ahead]
        if ahead and old.name == "select":
            self._ahead[old] = ir.select(args[0], *ahead)
        elif ahead and old.args[0] in self._ahead:
            self._ahead[old] = ahead[0]
        elif ahead:
            self._ahead[old] = ir.op(self._operator, args[0], ahead[0], fast=old.fast)
            return args[1]
        return super().operation(old, args)
