"""Gives a parallel loop its reductions: each iteration's starting values, the merges, and the results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from treadle import ir
from treadle.analysis.folds import Fold, identity


def with_reductions(loop: ir.Parallel, folds: Sequence[Fold], private: Mapping[ir.Var, ir.Var]) -> ir.Block:
    """The loop, with what must stand before and after it. `private` gives the body's name for each local."""
    reads = [tuple(map(ir.Get, fold.vars)) for fold in folds]
    reductions = tuple(_reduction(fold, private, initial) for fold, initial in zip(folds, reads, strict=True))
    starts = [
        ir.Set(var, start)
        for each in reductions
        for var, start in zip(each.partials, each.identity, strict=True)
    ]
    block: ir.Block = [get for initial in reads for get in initial]
    block.append(replace(loop, body=[*starts, *loop.body], reductions=reductions))
    for fold, reduction in zip(folds, reductions, strict=True):
        block += map(ir.Set, fold.vars, reduction.results)
    return block


def _reduction(fold: Fold, private: Mapping[ir.Var, ir.Var], initial: tuple[ir.Value, ...]) -> ir.Reduction:
    left, right, results = (tuple(ir.Slot(var.name, var.type) for var in fold.vars) for _ in range(3))
    if fold.operator in ("least", "greatest"):
        wins = right[0] < left[0] if fold.operator == "least" else left[0] < right[0]
        merged = tuple(ir.select(wins, theirs, ours) for ours, theirs in zip(left, right, strict=True))
    else:
        merged = (ir.op(fold.operator, left[0], right[0]),)
    return ir.Reduction(
        partials=tuple(private[var] for var in fold.vars),
        identity=(identity(fold.operator, left[0].type), *(ir.const(slot.type, 0) for slot in left[1:])),
        left=left,
        right=right,
        merged=merged,
        initial=initial,
        results=results,
        any_order=fold.any_order,
    )
