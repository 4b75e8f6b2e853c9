"""The last passes of every shader. One detects that Mesa's software drivers have cut a long loop short."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import filterfalse

from treadle import ir
from treadle.backends.gpu import memory
from treadle.backends.gpu.words import word
from treadle.backends.shaders.harden import OPAQUE_ZERO, harden
from treadle.backends.shaders.pairs import split_integers
from treadle.compiler.passes.legalise import legalise
from treadle.target import Target


def finish_function(function: ir.Function, target: Target) -> ir.Function:
    """Makes a function whose memory is flat words fit for an emitter."""
    if target.cuts_loops and may_run_long(function.body):
        function = replace(function, body=function.body + _canary(function.calls))
    return harden(split_integers(legalise(function, target), target), target)


def _canary(calls: int) -> ir.Block:
    """Returns a test for a shader's end. Once it has cut a loop, a driver ends later ones after a trip."""
    trips, trip = ir.Var("trips", ir.U32), ir.Slot("trip", ir.U32)
    return [
        ir.Set(trips, word(0)),
        ir.For(trip, word(0), OPAQUE_ZERO + 2, word(1), [ir.Set(trips, trip + 1)]),
        made := ir.Get(trips),
        ir.If(made < 2, [memory.report_code(call, word(ir.CUT_SHORT.code)) for call in range(calls)]),
    ]


def may_run_long(block: ir.Block) -> bool:
    return _most_trips(block) > 10_000


def _most_trips(block: ir.Block) -> float:
    trips = 0.0
    for statement in filterfalse(memory.is_report, block):
        inner = sum(map(_most_trips, ir.blocks(statement)))
        if isinstance(statement, ir.For):
            start, stop = ir.number_of(statement.start), ir.number_of(statement.stop)
            trips += math.inf if start is None or stop is None else (abs(stop - start) + 1) * (1 + inner)
        else:
            trips += math.inf if isinstance(statement, ir.Loop) else inner
    return trips
