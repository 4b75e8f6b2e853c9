"""Finds the indices of an inner loop that one test before it can show to be in range on every trip."""

from __future__ import annotations

from collections.abc import Container

from treadle import ir
from treadle.compiler.passes.trees import Indices

_LONGEST_BODY = 80
"""Statements. The loop is emitted twice, and in a long body the checks count for little."""


class Progress:
    """Tells how a value changes from one trip of a loop to the next."""

    def __init__(self, loop: ir.For) -> None:
        self._index = loop.index
        self._varying = {value for each in ir.walk([loop]) for value in ir.outputs(each)}

    def stays(self, value: ir.Value) -> bool:
        return self._varying.isdisjoint(ir.leaves([value]))

    def follows(self, value: ir.Value) -> bool:
        """Whether it is the loop's index plus something that stays the same."""
        if ir.is_op(value, "add") and self.stays(value.args[0]):
            return self.follows(value.args[1])
        is_shifted = (ir.is_op(value, "add") or ir.is_op(value, "sub")) and self.stays(value.args[1])
        return self.follows(value.args[0]) if is_shifted else value is self._index


def hoistable(loop: ir.For, doubted: Container[ir.Statement]) -> list[ir.Bound]:
    """Those that are the loop's index plus something that stays the same, as `k` in a sparse row."""
    inside = list(ir.walk(loop.body))
    if loop.index.type is not ir.I32 or loop.step is not ir.ONE or len(inside) > _LONGEST_BODY:
        return []
    if any(isinstance(each, (Indices, ir.For, ir.Loop, ir.Barrier, ir.Subgroup)) for each in inside):
        return []
    progress = Progress(loop)
    # One under a condition is often guarded by it, and then the test before the loop would mostly fail.
    bounds = (each for each in loop.body if isinstance(each, ir.Bound) and each in doubted)
    return [bound for bound in bounds if progress.follows(bound.index) and progress.stays(bound.extent)]


def always_fits(loop: ir.For, bound: ir.Bound) -> ir.Value:
    """Exact even where the index wraps. If the loop has no trips, either answer will do."""
    (first,) = ir.substitute([bound.index], {loop.index: loop.start})
    trips, start, extent = (ir.cast(each, ir.U32) for each in (loop.stop - loop.start, first, bound.extent))
    return (start <= extent) & (trips <= extent - start)
