"""Makes long loops look for Ctrl-C, so rarely that it costs them nothing.

Each loop counts its own trips down, across all the times that it is entered, and polls after about a
millisecond's worth. A counted loop does so once for a whole strip of trips, which leaves its body as LLVM
needs it for vectorising. A short loop of constant length only adds to the weight of the loop around it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from treadle import ir
from treadle.emit.llvm.code import Cell, Term, constant
from treadle.emit.llvm.module import NEXT_LOOK, POLL, POOL
from treadle.emit.llvm.scope import Scope

BETWEEN_POLLS = 1 << 23
"""In operations. Even if every access misses the caches, that takes a fraction of a second."""
UNPOLLED = 1 << 17
"""The most work that a constant loop, or a parallel loop on one thread, may do without a poll of its own."""
_ACCESS = 4


class Polls:
    """Once the call has been stopped, the function returns from wherever it is."""

    def __init__(self, code: Scope) -> None:
        self._code = code
        self._stopped = code.label()

    def finish(self) -> None:
        """For the end of the function."""
        self._code.start(self._stopped)

    def poll(self) -> None:
        code = self._code
        code.module.polls = True
        function, pool = (code.name(f"load ptr, ptr {code.in_frame(slot)}") for slot in (POLL, POOL))
        call = (
            f"call i1 {function}(ptr {pool}, ptr %frame, i32 %worker) cold{code.module.touching_no_buffer()}"
        )
        code.jump_unless(code.op("not", code.term(call, ir.BOOL)), self._stopped)

    def leave_if_stopped(self) -> None:
        """A parallel loop that was stopped has no results, so nothing after it may run."""
        code = self._code
        code.jump_unless(code.op("le", 0, code.load(code.in_frame(NEXT_LOOK), ir.I64)), self._stopped)

    def weight(self, body: ir.Block) -> int:
        """Of one trip, without the loops in it that poll for themselves."""
        total = 1
        for statement in body:
            total += len(self._code.module.placed.get(statement, ()))
            if isinstance(statement, (ir.For, ir.Loop)):
                total += self.brief_weight(statement) or 1
            elif isinstance(statement, ir.Parallel):
                total += UNPOLLED
            else:
                total += _ACCESS if isinstance(statement, ir.Access) else 0
                total += sum(map(self.weight, ir.blocks(statement)))
        return total

    def brief_weight(self, loop: ir.For | ir.Loop) -> int | None:
        """Of a whole loop, if it is certain to be too short to need polls."""
        if not (
            isinstance(loop, ir.For) and isinstance(loop.start, ir.Const) and isinstance(loop.stop, ir.Const)
        ):
            return None
        total = max(int(loop.stop.value - loop.start.value), 1) * self.weight(loop.body)
        return total if total <= UNPOLLED else None

    def _countdown(self, weight: int, type: ir.ScalarType) -> tuple[Cell, Term]:
        period = constant(type, max(BETWEEN_POLLS // weight, 1))
        with self._code.prologue():
            return self._code.cell_of(period), period

    def count_trip(self, weight: int) -> None:
        code = self._code
        countdown, period = self._countdown(weight, ir.U32)
        code.set(countdown, left := code.op("sub", code.get(countdown), 1))
        with code.when(code.op("eq", left, 0), rarely=True):
            self.poll()
            code.set(countdown, period)

    @contextmanager
    def strips(self, counter: Cell, limit: Term, weight: int) -> Iterator[Term]:
        """Repeats until the counter is at its limit. Gives where each strip ends, which is past its start."""
        code, unsigned = self._code, counter.type.unsigned
        countdown, period = self._countdown(weight, unsigned)
        with code.repeat() as end:
            start, left = code.get(counter), code.get(countdown)
            code.jump_unless(code.op("lt", start, limit), end)
            trips, stop = code.op("cast", code.op("sub", limit, start), type=unsigned), code.cell_of(limit)
            code.set(countdown, code.op("sub", left, trips))
            with code.when(code.op("lt", left, trips), rarely=True):
                self.poll()
                taken = code.op("min", trips, period)
                code.set(stop, code.op("add", start, code.op("cast", taken, type=counter.type)))
                code.set(countdown, code.op("sub", period, taken))
            yield code.get(stop)
