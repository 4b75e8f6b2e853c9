"""Tells each iteration's `Attempt` where it stands in its loop, so that the earliest failure can be found."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

from treadle import ir
from treadle.ir.counting import flat_index

P = TypeVar("P", bound=ir.Parallel)


def positioned(block: ir.Block, position: tuple[ir.Value, ...], row_shape: tuple[ir.Value, ...]) -> ir.Block:
    """The block, with a position on each of its attempts."""
    return [
        replace(each, position=position, row_shape=row_shape) if isinstance(each, ir.Attempt) else each
        for each in block
    ]


def numbered(loop: P) -> P:
    """Iterations count row by row, and an entry's invocations do so by their global id."""
    position: tuple[ir.Value, ...] = loop.counters
    shape = loop.extents
    if isinstance(loop, ir.Workgroups):
        position = loop.global_id[::-1]
        shape = tuple(count * size for count, size in zip(loop.counts, loop.size, strict=True))[::-1]
    return replace(loop, body=positioned(loop.body, position, shape[1:]))


def number_iterations(function: ir.Function) -> ir.Function:
    return _Numberer().function(function)


class _Numberer(ir.Rewriter):
    def statement(self, statement: ir.Statement) -> None:
        self.emit(numbered(statement) if isinstance(statement, ir.Parallel) else self.rewritten(statement))


def iteration_of(attempt: ir.Attempt) -> ir.Value:
    """Its number in the loop, which is 0 for an attempt that is no iteration."""
    return flat_index(attempt.position, (ir.ZERO, *attempt.row_shape)) if attempt.position else ir.ZERO
