"""Turns a loop's `continue`s into branches."""

from __future__ import annotations

from treadle import ir


def without_continue(body: ir.Block) -> ir.Block:
    """Returns a loop's body with its `continue`s turned into branches."""
    if not any(ir.jumps(body, ir.Continue)):
        return body
    running = ir.Var("running", ir.BOOL)

    def convert(block: ir.Block) -> ir.Block:
        for position, statement in enumerate(block):
            if isinstance(statement, ir.Continue):
                return [*block[:position], ir.Set(running, ir.FALSE)]
            if isinstance(statement, ir.If) and any(ir.jumps([statement], ir.Continue)):
                then, otherwise, rest = statement.then, statement.otherwise, block[position + 1 :]
                if ir.ends_in_jump(then):
                    otherwise, rest = otherwise + rest, []
                elif ir.ends_in_jump(otherwise):
                    then, rest = then + rest, []
                made = [*block[:position], ir.If(statement.condition, convert(then), convert(otherwise))]
                return [*made, (still := ir.Get(running)), ir.If(still, convert(rest))] if rest else made
        return block

    return [ir.Set(running, ir.TRUE), *convert(body)]
