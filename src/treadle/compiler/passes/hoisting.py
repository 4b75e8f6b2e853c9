"""Finds the indices of an inner loop that one test before it can show to be in range on every trip."""

from __future__ import annotations

from collections.abc import Container

from treadle import ir
from treadle.compiler.passes.trees import Indices

_LONGEST_BODY = 80
"""Statements. The loop is emitted twice, and in a long body the checks count for little."""


def hoistable(loop: ir.For, doubted: Container[ir.Statement]) -> list[ir.Bound]:
    """Those that are the loop's index plus something that stays the same, as `k` in a sparse row."""
    inside = list(ir.walk(loop.body))
    if loop.index.type is not ir.I32 or loop.step is not ir.ONE or len(inside) > _LONGEST_BODY:
        return []
    if any(isinstance(each, (Indices, ir.For, ir.Loop, ir.Barrier, ir.Subgroup)) for each in inside):
        return []
    varying = {loop.index, *(value for each in inside for value in ir.outputs(each))}

    def stays(value: ir.Value) -> bool:
        return varying.isdisjoint(ir.leaves([value]))

    def follows(index: ir.Value) -> bool:
        if ir.is_op(index, "add") and stays(index.args[0]):
            return follows(index.args[1])
        is_shifted = (ir.is_op(index, "add") or ir.is_op(index, "sub")) and stays(index.args[1])
        return follows(index.args[0]) if is_shifted else index is loop.index

    # One under a condition is often guarded by it, and then the test before the loop would mostly fail.
    bounds = (each for each in loop.body if isinstance(each, ir.Bound) and each in doubted)
    return [bound for bound in bounds if follows(bound.index) and stays(bound.extent)]


def always_fits(loop: ir.For, bound: ir.Bound) -> ir.Value:
    """Exact even where the index wraps. If the loop has no trips, either answer will do."""
    (first,) = ir.substitute([bound.index], {loop.index: loop.start})
    trips, start, extent = (ir.cast(each, ir.U32) for each in (loop.stop - loop.start, first, bound.extent))
    return (start <= extent) & (trips <= extent - start)
