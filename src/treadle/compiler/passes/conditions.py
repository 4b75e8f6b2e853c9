"""Turns `if a and b:` into one `If` inside another, where evaluating `b` takes statements.

The front end passes such a `b` through a variable, which would hide its comparisons from the proof.
"""

from __future__ import annotations

from treadle import ir


def nest_conjunctions(function: ir.Function) -> ir.Function:
    return _Nester().function(function)


class _Nester(ir.Rewriter):
    def extend(self, block: ir.Block) -> None:
        position = 0
        while position < len(block):
            match block[position : position + 3]:
                case [
                    ir.If(then=[*_, ir.Set() as computed], otherwise=[ir.Set() as skipped]) as first,
                    ir.Get() as second,
                    ir.If(otherwise=[]) as both,
                ] if (
                    computed.var is skipped.var is second.var
                    and skipped.value is ir.FALSE
                    and both.condition is first.condition & second
                    and second not in ir.free_values(both.then)
                    and not any(ir.jumps(both.then))
                ):
                    # Before `computed`, so that it directly follows the statements of a further `and`.
                    then = [*first.then[:-1], ir.If(computed.value, both.then), computed]
                    self.statement(ir.If(first.condition, then, first.otherwise))
                    self.statement(second)
                    position += 3
                case _:
                    self.statement(block[position])
                    position += 1
