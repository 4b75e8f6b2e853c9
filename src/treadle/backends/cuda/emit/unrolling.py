"""Chooses which loops are unrolled."""

from __future__ import annotations

import math

from treadle import ir
from treadle.backends.gpu.memory import is_report

_LONG_LOOP = 32
_MOST_UNROLLED = 16384
"""The most statements to which a loop is unrolled so that a local array can live in registers, and a
shared one be reached with no arithmetic."""


def unrolling_of(loop: ir.For | ir.Loop) -> str | None:
    """Returns the metadata that overrides LLVM's own choice, if any should."""
    if is_report(loop):
        return '!"llvm.loop.unroll.disable"'
    if (size := _unrolled_size(loop)) <= _MOST_UNROLLED and _indexes_on_chip(loop):
        return '!"llvm.loop.unroll.full"'
    loads = sum(isinstance(x, ir.Load) and x.buffer.space == "storage" for x in loop.body)
    # With every load of a long loop under way at once, few workgroups would find room for their registers.
    is_long = size < math.inf and loads and size > _LONG_LOOP * _unrolled_size(ir.If(ir.TRUE, loop.body))
    return '!"llvm.loop.unroll.count", i32 4' if is_long else None


def _unrolled_size(statement: ir.Statement) -> float:
    """Returns how many statements there would be if all the loops in this one were written out."""
    size = 1 + sum(_unrolled_size(each) for block in ir.blocks(statement) for each in block)
    if not isinstance(statement, ir.For):
        return math.inf if isinstance(statement, ir.Loop) else size
    start, stop = ir.number_of(statement.start), ir.number_of(statement.stop)
    return math.inf if start is None or stop is None else size * max(stop - start, 1)


def _indexes_on_chip(loop: ir.Statement) -> bool:
    accesses = (x for x in ir.walk([loop]) if isinstance(x, ir.Access) and x.buffer.space != "storage")
    places = ir.leaves(value for access in accesses for value in (*access.indices, access.offset))
    return isinstance(loop, ir.For) and loop.index in places
