"""Makes long loops look for Ctrl-C, so rarely that it costs them nothing.

Each loop counts its own trips down, across all the times that it is entered, and polls after about a
millisecond's worth. A counted loop does so once for a whole strip of trips, which leaves its body as LLVM
needs it for vectorising. A loop that is sure to end soon only adds to the weight of the loop around it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from treadle import ir
from treadle.backends.cpu.emit.durations import weight
from treadle.backends.cpu.emit.emitters import Emitter
from treadle.backends.cpu.emit.module import TOUCHES_NO_BUFFER
from treadle.backends.cpu.layouts import NEXT_LOOK, POLL, POOL
from treadle.backends.llvm.instructions import StackSlot, Term

BETWEEN_POLLS = 1 << 23
"""The operations between two polls. Even if every access misses the caches, that is under a second."""


class Polls:
    """Emits one function's polls. Once the call has been stopped, the function returns from where it is."""

    def __init__(self, code: Emitter) -> None:
        self._code = code
        self._stopped = code.label()

    def finish(self) -> None:
        """Ends the function with the block that a stopped call jumps to."""
        self._code.start(self._stopped)

    def poll(self) -> None:
        code = self._code
        code.module.polls = True
        function, pool = (code.name(f"load ptr, ptr {code.in_frame(slot)}") for slot in (POLL, POOL))
        call = f"void {function}(ptr {pool}, ptr %frame, i32 {code.worker}) cold{TOUCHES_NO_BUFFER}"
        code.do(f"call {code.module.machine.poll_convention} {call}")
        self.leave_if_stopped()

    def leave_if_stopped(self) -> None:
        """A parallel loop that was stopped has no results, so nothing after it may run either."""
        code = self._code
        code.jump_unless(code.op("le", 0, code.load_atomic(code.in_frame(NEXT_LOOK), ir.I64)), self._stopped)

    def period(self, body: ir.Block, runs: int = 1) -> ir.Value:
        """Returns how many trips may pass between two polls, as a u32, if each runs the body `runs` times."""
        module = self._code.module
        trips = ir.op("div", BETWEEN_POLLS / runs, weight(body, module.placed, module.unpolled))
        return ir.op("max", ir.cast(trips, ir.U32), 1)

    def _countdown(self, period: ir.Value) -> tuple[StackSlot, Term]:
        with self._code.prologue():
            (start,) = self._code.evaluate([period], {})
            return self._code.cell_of(start), start

    def count_trip(self, body: ir.Block, runs: int = 1) -> None:
        code = self._code
        countdown, period = self._countdown(self.period(body, runs))
        code.set(countdown, left := code.op("sub", code.get(countdown), 1))
        with code.when(code.op("eq", left, 0), rarely=True):
            self.poll()
            code.set(countdown, period)

    @contextmanager
    def strips(self, counter: StackSlot, limit: Term, body: ir.Block) -> Iterator[Term]:
        """Repeats until the counter is at its limit. Gives where each strip ends, which is past its start."""
        code, unsigned = self._code, counter.type.unsigned
        countdown, period = self._countdown(ir.cast(self.period(body), unsigned))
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

    @contextmanager
    def breakable_strips(self, counter: StackSlot, limit: Term, body: ir.Block) -> Iterator[Term]:
        """As `strips`, for a loop that may break out of a strip. It is charged for the trips that ran."""
        code, type = self._code, counter.type
        countdown, period = self._countdown(ir.cast(self.period(body), type.unsigned))
        with code.repeat() as end:
            start, left = code.get(counter), code.get(countdown)
            code.jump_unless(code.op("lt", start, limit), end)
            trips = code.op("min", code.op("cast", code.op("sub", limit, start), type=type.unsigned), left)
            yield (stop := code.op("add", start, code.op("cast", trips, type=type)))
            reached = code.get(counter)
            code.set(countdown, left := code.op("sub", left, code.op("sub", reached, start)))
            code.jump_unless(code.op("eq", reached, stop), end)
            with code.when(code.op("eq", left, 0), rarely=True):
                self.poll()
                code.set(countdown, period)
