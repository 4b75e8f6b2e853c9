"""Rewrites a piece for its backward run, in which nothing can fail and as little as possible is in memory."""

from __future__ import annotations

import itertools
import math

from treadle import ir
from treadle.compiler.analysis.folds import Scatter
from treadle.compiler.gradients.pieces import Piece, PieceCopier
from treadle.compiler.passes.simplify import Forwarder
from treadle.ir.counting import flat_index

_MOST_PROMOTED = 256
"""A local array of up to this many bytes becomes variables."""
_MOST_UNROLLED_TRIPS, _MOST_UNROLLED_STATEMENTS = 16, 256


def updates_in(piece: Piece) -> dict[ir.Store, Scatter]:
    """Its scatters, and the other stores that only add to floats. Their old values are never needed."""
    found = dict(piece.scatters)
    for buffer in piece.buffers if piece.top else ():
        assert piece.top
        adding = piece.top.scatters(piece.effects.accesses[buffer], exact=True) or {}
        found |= {store: each for store, each in adding.items() if each.operator == "sum"}
    return found


class Preparer(PieceCopier):
    """Its loops are all plain but for trees. `trips` and `axes` name the copy's loops by their indices."""

    def __init__(self, piece: Piece, *, is_parallel: bool) -> None:
        super().__init__(piece, updates_in(piece) if is_parallel else {})
        self.trips: dict[ir.Value, int] = {}
        self.axes: list[ir.Slot] = []
        self._is_parallel = is_parallel
        self._variables: dict[tuple[ir.Buffer, int, int], ir.Var] = {}
        # Such a fold is searched for its winner, and that runs code which Python may have skipped.
        self._clamps = any(
            fold.operator in ("least", "greatest") for fold in (piece.top.folds if piece.top else ())
        )
        # Nearby values, too, may take a path that the forward run has not checked.
        self._clamps |= any(isinstance(each, ir.Rule) and each.nearby for each in ir.walk(piece.block))

    def prepared(self) -> tuple[ir.Function, ir.Block, tuple[ir.Value, ...]]:
        """Returns a function with the piece's signature, and the body and the results to differentiate."""
        function, forwarder = self.piece.function(self), Forwarder(forward_stores=True)
        forwarder.extend(function.body)
        return function, forwarder.out, forwarder.values(function.results)

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Bound):
            self._bound(statement)
        elif not isinstance(statement, ir.Check):
            super().statement(statement)

    def _bound(self, bound: ir.Bound) -> None:
        index, extent = self.values((bound.index, bound.extent))
        if isinstance(extent, ir.Const) and not isinstance(index, ir.Const):
            # It may give an offset, which a saved plan takes only from a checked index.
            self.emit(self.copy(bound))
            return
        index = ir.cast(index, ir.I32)
        if self.piece.whole.checks.get(bound, "too_high") != "too_high" or isinstance(index, ir.Const):
            index = ir.select(index < 0, index + extent, index)
        self.mapping[bound] = ir.op("max", ir.op("min", index, extent - 1), 0) if self._clamps else index

    def loop(self, loop: ir.For | ir.Loop) -> None:
        is_axis = self._is_parallel and loop in self.piece.axes
        if isinstance(loop, ir.Loop):
            self.emit(self.clone(loop, mode="plain"))
        elif is_axis or not self._unrolled(loop):
            mode = "tree" if loop.mode == "tree" and not is_axis else "plain"
            made = self.emit(self.clone(loop, mode=mode, nest=loop.nest if mode == "tree" else "none"))
            self.trips[made.index] = self.piece.whole.trips.get(loop.index, 0)
            self.axes[:0] = [made.index] * is_axis

    def _unrolled(self, loop: ir.For) -> bool:
        bounds = [int(x.value) for x in self.values(ir.inputs(loop)) if isinstance(x, ir.Const)]
        if len(bounds) < 3 or loop.mode == "tree" or any(ir.jumps(loop.body)):
            return False
        indices = range(*bounds)
        if indices[_MOST_UNROLLED_TRIPS:] or len(indices) * _size_of(loop.body) > _MOST_UNROLLED_STATEMENTS:
            return False
        outer = self.mapping
        for index in indices:
            self.mapping = outer | {loop.index: ir.const(loop.index.type, index)}
            self.extend(loop.body)
        self.mapping = outer
        return True

    def access(self, access: ir.Access, buffer: ir.Buffer) -> None:
        is_table = buffer not in self.piece.effects.written
        if buffer.space != "local" or buffer.nbytes > _MOST_PROMOTED or is_table:
            super().access(access, buffer)
            return
        flat, offset = flat_index(self.values(access.indices), buffer.shape), self.value(access.offset)
        elements = range(math.prod(int(ir.number_of(each) or 0) for each in buffer.shape))
        found: ir.Value = ir.const(access.storage.loaded, 0)
        for element, byte in itertools.product(elements, range(0, buffer.itemsize, access.storage.size)):
            is_it = ir.op("eq", flat, element) & ir.op("eq", offset, byte)
            if is_it is not ir.FALSE:
                key = buffer, element * buffer.itemsize + byte, id(found.type)
                held = self.emit(
                    ir.Get(var := self._variables.setdefault(key, ir.Var(buffer.name, found.type)))
                )
                if isinstance(access, ir.Store):
                    value = self.value(access.value)
                    self.emit(
                        ir.Set(
                            var, ir.select(is_it, value & 0xFF if access.storage is ir.U8 else value, held)
                        )
                    )
                found = ir.select(is_it, held, found)
        if isinstance(access, ir.Load):
            self.mapping[access] = found


def _size_of(block: ir.Block) -> int:
    """How many statements it has if its own short loops are unrolled too."""
    size = 0
    for each in block:
        bounds = (
            [int(x.value) for x in ir.inputs(each) if isinstance(x, ir.Const)]
            if isinstance(each, ir.For)
            else []
        )
        times = len(range(*bounds)[: _MOST_UNROLLED_TRIPS + 1]) if len(bounds) == 3 else 1
        size += 1 + (times if times <= _MOST_UNROLLED_TRIPS else 1) * sum(map(_size_of, ir.blocks(each)))
    return size
