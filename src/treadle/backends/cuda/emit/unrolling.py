"""Chooses which loops are unrolled."""

from __future__ import annotations

import math

from treadle import ir
from treadle.backends.gpu.memory import is_report

_LONG_LOOP, _TINY_BODY = 32, 16
_MOST_UNROLLED = 16384
"""The most statements to which a loop is unrolled so that a local array can live in registers, and a
shared one be reached with no arithmetic."""


def unrolling_of(loop: ir.For | ir.Loop) -> str | None:
    """Returns the metadata that overrides LLVM's own choice, if any should."""
    if is_report(loop):
        return '!"llvm.loop.unroll.disable"'
    if (size := _unrolled_size(loop)) <= _MOST_UNROLLED and _indexes_on_chip(loop):
        return '!"llvm.loop.unroll.full"'
    is_long = _LONG_LOOP * _unrolled_size(ir.If(ir.TRUE, loop.body)) < size < math.inf
    if not is_long:
        return None
    loads = (x for x in loop.body if isinstance(x, ir.Load) and x.buffer.space == "storage")
    own = {value for statement in ir.walk([loop]) for value in ir.outputs(statement)}
    if not own.isdisjoint(ir.leaves(index for load in loads for index in load.indices)):
        # With all its loads under way at once, few workgroups would find room for their registers.
        return '!"llvm.loop.unroll.count", i32 4'
    for value in ir.postorder(ir.roots(loop.body)):
        own.update([] if own.isdisjoint(value.args) else [value])
    # Counting the trips of so small a body would take a good share of the time.
    is_tiny = not any(map(ir.blocks, loop.body)) and len(own) <= _TINY_BODY
    return '!"llvm.loop.unroll.count", i32 16' if is_tiny else None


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
