"""Decides which loops must poll for Ctrl-C, from an upper bound on their work."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from treadle import ir
from treadle.compiler.analysis.effects import holds
from treadle.ir.schedule import schedule

Loops = frozenset[ir.Statement]
Placed = Mapping[ir.Statement | None, Sequence[ir.Op]]

SHORT = 1 << 17
"""In operations: some tens of microseconds, beside which a poll costs nothing."""
_LONGEST_UNPOLLED = 1 << 25
_ACCESS = 4


def weight(body: ir.Block, placed: Placed, unpolled: Container[ir.Statement]) -> ir.Value:
    """The operations of one trip, as an f32 in terms of the parameters. Loops that poll count for nothing."""
    total, loops = 1, []
    waiting = list(body)
    while waiting:
        statement = waiting.pop()
        total += 1 + len(placed.get(statement, ())) + _ACCESS * isinstance(statement, ir.Access)
        if isinstance(statement, ir.Parallel):
            total += SHORT
        elif isinstance(statement, ir.For) and statement in unpolled:
            loops.append(_whole(statement, placed, unpolled))
        elif not isinstance(statement, (ir.For, ir.Loop)):
            waiting += (inner for block in ir.blocks(statement) for inner in block)
    return sum(loops, ir.const(ir.F32, total))


def _whole(loop: ir.For, placed: Placed, unpolled: Container[ir.Statement]) -> ir.Value:
    trips = ir.cast(ir.op("max", loop.start, loop.stop) - loop.start, loop.start.type.unsigned)
    return ir.cast(trips, ir.F32) * weight(loop.body, placed, unpolled)


class Durations:
    """Of a legalised function. A loop that is entered often and ends soon would feel even a rare poll."""

    def __init__(self, function: ir.Function) -> None:
        loops = [each for each in ir.walk(function.body) if isinstance(each, (ir.For, ir.Loop, ir.Parallel))]
        self._inner = {inner for loop in loops for inner in ir.walk(loop.body)}
        self._counted = [
            loop
            for loop in reversed(loops)
            if isinstance(loop, ir.For) and loop.start.static and loop.stop.static
            if not holds(loop, ir.Parallel)
        ]
        self._placed = schedule(function.body, function.results) if self._counted else {}

    def unpolled(self, known: Mapping[ir.Value, ir.Value]) -> Loops:
        """The loops that are sure to end soon in a call with these numbers. Most calls agree on them."""
        found: set[ir.Statement] = set()
        constants = ir.Rewriter(known)
        for loop in self._counted:
            whole = _whole(loop, self._placed, found)
            # The bound of a loop that can end early may be far too high to charge to the loop around it.
            if loop in self._inner and not any(ir.jumps(loop.body, ir.Break)):
                whole, limit = constants.value(whole), _LONGEST_UNPOLLED
            else:
                limit = SHORT
            if isinstance(whole, ir.Const) and whole.value <= limit:
                found.add(loop)
        return frozenset(found)
