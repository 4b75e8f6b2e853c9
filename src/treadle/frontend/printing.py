"""Translates `print`. Each call adds a record to a log, which the host reads and writes out afterwards.

A record has the number of its `Print`, how far each loop around it has come, and the numbers that it shows.
The host sorts the records by those, so that a parallel loop prints in the order in which Python would.
"""

from __future__ import annotations

import ast

from treadle import ir
from treadle.frontend import messages
from treadle.frontend.builder import Builder
from treadle.frontend.interface import LOG_WORDS, Print


def _words(value: ir.Value) -> list[ir.Value]:
    if value.type is ir.BOOL:
        return [ir.cast(value, ir.U32)]
    bits = ir.bitcast(value, value.type.unsigned)
    return [ir.cast(bits >> shift, ir.U32) for shift in range(0, value.type.bits, 32)]


def translate(b: Builder, call: ast.Call) -> None:
    if not b.arrays.can_allocate:
        raise b.error(
            "only a function with `@td.kernel` or `@td.jit` can `print`", "Store the value in an array."
        )
    site, values = messages.printed(b, call)
    b.inferred.prints, b.clock, arrays = True, b.clock + 1, b.arrays
    log = arrays.log = arrays.log or ir.Buffer("(printed)", (ir.const(ir.I32, LOG_WORDS),), 4, ir.U32)
    loops = [each for each in b.aliasing.regions if each.branch is None]
    record = [
        ir.const(ir.U32, len(arrays.prints) + 1),
        *(ir.cast(trip, ir.U32) for x in loops for trip in x.trips),
    ]
    record += (word for value in values for word in _words(value))
    arrays.prints.append(Print(site, tuple((each.start, len(each.trips)) for each in loops), b.clock))
    # The first word counts the words of all records. It stops soon after the log is full, so it cannot wrap.
    place = (log, (ir.ZERO,), ir.ZERO, ir.U32)
    has_room = b.emit(ir.If(b.emit(ir.Atomic(*place, "load", ())) < LOG_WORDS, []))
    has_room.then.append(start := ir.Atomic(*place, "add", (ir.const(ir.U32, len(record)),)))
    first = ir.cast(start, ir.I32) + 1
    writes: ir.Block = [
        ir.Atomic(log, (first + at,), ir.ZERO, ir.U32, "exchange", (x,)) for at, x in enumerate(record)
    ]
    has_room.then.append(ir.If(start < LOG_WORDS - len(record), writes))
