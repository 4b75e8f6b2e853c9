"""Stores an element's numbers 16 bytes at a time.

LLVM would join them too, but only after dropping those that store what was loaded, and each further store
costs the cache as much as a whole one.
"""

from __future__ import annotations

from dataclasses import replace

from treadle import ir
from treadle.backends.gpu.words import Views, quads_in


def store_quads(block: ir.Block, views: Views) -> ir.Block:
    """Adds the views that it makes to `views`."""
    return _QuadStorer(block, views).block(block)


class _QuadStorer(ir.Rewriter):
    def __init__(self, block: ir.Block, views: Views) -> None:
        super().__init__()
        self._quads = {
            first: run
            for first, run in quads_in(block).items()
            if first.buffer.space == "storage"
            and not first.buffer.strides
            and first.buffer.itemsize % 16 == 0
        }
        self._joined = {each for run in self._quads.values() for each in run}
        self._untyped = {first.buffer: replace(first.buffer, unit=None) for first in self._quads}
        views.update({view: buffer for buffer, view in self._untyped.items()})

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Store) and statement in self._quads:
            quad = ir.op("quad", *(ir.bitcast(self.value(x.value), ir.U32) for x in self._quads[statement]))
            self.emit(
                self.copy(statement, buffer=self._untyped[statement.buffer], storage=ir.QUAD, value=quad)
            )
        elif statement not in self._joined:
            super().statement(statement)
