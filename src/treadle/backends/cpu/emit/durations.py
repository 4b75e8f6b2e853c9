"""Decides which loops must poll for Ctrl-C, from an upper bound on their work."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from treadle import ir
from treadle.compiler.analysis.effects import holds
from treadle.compiler.analysis.known import Known
from treadle.ir.schedule import schedule

Loops = frozenset[ir.Statement]
Placed = Mapping[ir.Statement | None, Sequence[ir.Op]]

SHORT = 1 << 17
"""The operations of a short loop: some tens of microseconds, beside which a poll costs nothing."""
_LONGEST_UNPOLLED = 1 << 25
_ACCESS = 4


def _trip(body: ir.Block, placed: Placed, unpolled: Container[ir.Statement]) -> tuple[int, list[ir.For]]:
    """Returns the operations of one trip outside its inner loops, and the inner loops that do not poll."""
    total, loops = 1, []
    waiting = list(body)
    while waiting:
        statement = waiting.pop()
        total += 1 + len(placed.get(statement, ())) + _ACCESS * isinstance(statement, ir.Access)
        if isinstance(statement, (ir.Parallel, ir.SubroutineCall)):
            total += SHORT
        elif isinstance(statement, ir.For) and statement in unpolled:
            loops.append(statement)
        elif not isinstance(statement, (ir.For, ir.Loop)):
            waiting += (inner for block in ir.blocks(statement) for inner in block)
    return total, loops


def weight(body: ir.Block, placed: Placed, unpolled: Container[ir.Statement]) -> ir.Value:
    """Returns one trip's operations as an f32 over the parameters. Loops that poll count for nothing."""
    own, loops = _trip(body, placed, unpolled)
    total: ir.Value = ir.const(ir.F32, own)
    for loop in loops:
        trips = ir.cast(ir.op("max", loop.start, loop.stop) - loop.start, loop.start.type.unsigned)
        total += ir.cast(trips, ir.F32) * weight(loop.body, placed, unpolled)
    return total


class Durations:
    """Finds a function's short loops. One that is entered often and ends soon would feel even a rare poll."""

    def __init__(self, function: ir.Function) -> None:
        loops = [each for each in ir.walk_all(function) if isinstance(each, (ir.For, ir.Loop, ir.Parallel))]
        self._inner = {inner for loop in loops for inner in ir.walk(loop.body)}
        self._counted = [
            loop
            for loop in reversed(loops)
            if isinstance(loop, ir.For) and loop.start.static and loop.stop.static
            if not holds(loop, (ir.Parallel, ir.SubroutineCall))
        ]
        functions = [function, *ir.subroutines(function)] if self._counted else []
        self._placed = {at: ops for x in functions for at, ops in schedule(x.body, x.results).items()}

    def unpolled(self, known: Known) -> Loops:
        """Returns the loops that are sure to end soon in a call with these numbers. Most calls agree."""
        found: set[ir.Statement] = set()
        for loop in self._counted:
            # The bound of a loop that can end early may be far too high to charge to the loop around it.
            if loop in self._inner and not any(ir.jumps(loop.body, ir.Break)):
                work, limit = self._work(loop, found, known), _LONGEST_UNPOLLED
            else:
                work, limit = self._work(loop, found, Known((), ())), SHORT
            if work is not None and work <= limit:
                found.add(loop)
        return frozenset(found)

    def _work(self, loop: ir.For, unpolled: Container[ir.Statement], known: Known) -> int | None:
        """Returns the operations of a whole loop, or None if they depend on a number that is not known."""
        start, stop = known.number(loop.start), known.number(loop.stop)
        if start is None or stop is None:
            return None
        total, loops = _trip(loop.body, self._placed, unpolled)
        for inner in loops:
            if (work := self._work(inner, unpolled, known)) is None:
                return None
            total += work
        return max(stop - start, 0) * total
