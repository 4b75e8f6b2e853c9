"""Detects that a driver has cut a loop short, as Mesa's software drivers do after 65,535 trips."""

from __future__ import annotations

from itertools import filterfalse

from treadle import ir
from treadle.backends.gpu import memory
from treadle.backends.gpu.words import word
from treadle.backends.shaders.harden import OPAQUE_ZERO


def canary(calls: int) -> ir.Block:
    """For the end of a shader. Once a driver has cut one loop short, it ends every later one after a trip."""
    trips = ir.Var("trips", ir.U32)
    zero, one = ir.const(ir.U32, 0), ir.const(ir.U32, 1)
    trip = ir.Slot("trip", ir.U32)
    made = ir.Get(trips)
    code = word(ir.CUT_SHORT.code)
    return [
        ir.Set(trips, zero),
        ir.For(trip, zero, OPAQUE_ZERO + 2, one, [ir.Set(trips, trip + 1)]),
        made,
        ir.If(made < 2, [memory.report_code(call, code) for call in range(calls)]),
    ]


def may_run_long(block: ir.Block) -> bool:
    return _most_trips(block) > 10_000


def _most_trips(block: ir.Block) -> float:
    trips = 0.0
    for statement in filterfalse(is_report, block):
        inner = sum(map(_most_trips, ir.blocks(statement)))
        if isinstance(statement, ir.For):
            start, stop = ir.number_of(statement.start), ir.number_of(statement.stop)
            trips += float("inf") if start is None or stop is None else (abs(stop - start) + 1) * (1 + inner)
        else:
            trips += float("inf") if isinstance(statement, ir.Loop) else inner
    return trips


def is_report(loop: ir.Statement) -> bool:
    """Whether a loop only records a failure, so that it counts for nothing in an estimate of work."""
    match loop:
        case ir.For(body=[ir.Atomic(buffer=memory.FAULTS)]):
            return True
    return False
