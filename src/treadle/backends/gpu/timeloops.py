"""Turns each loop that holds a parallel one into a `DeviceLoop`, whose steps the host encodes."""

from __future__ import annotations

from treadle import ir
from treadle.compiler.analysis.effects import holds
from treadle.ir.continues import without_continue
from treadle.ir.counting import trip_count

UNBOUNDED = ir.const(ir.I32, ir.I32.highest)
"""The `stop` of a loop of which only the device knows when it ends."""


def as_device_loops(body: ir.Block) -> ir.Block:
    return _Converter().block(body)


class _Converter(ir.Rewriter):
    def statement(self, statement: ir.Statement) -> None:
        is_loop = isinstance(statement, (ir.For, ir.Loop)) and not isinstance(statement, ir.DeviceLoop)
        if isinstance(statement, ir.Parallel) or not (is_loop and holds(statement, ir.Parallel)):
            super().statement(statement)
            return
        assert isinstance(statement, (ir.For, ir.Loop))
        head: ir.Block = []
        most: ir.Value = UNBOUNDED
        if isinstance(statement, ir.For):
            start, stop, step = self.values(ir.inputs(statement))
            trips = trip_count(start, stop, step)
            self.emit(ir.Set(counter := ir.Var("trip", trips.type), ir.const(trips.type, 0)))
            head.append(done := ir.Get(counter))
            most = ir.cast(ir.op("min", trips, ir.I32.highest), ir.I32) if trips.static else UNBOUNDED
            if most is UNBOUNDED or not isinstance(most, ir.Const):
                head.append(ir.If(done >= trips, [ir.Break()]))
            head.append(ir.Set(counter, done + 1))
            # The `min` changes nothing, but shows how large the loops inside can get.
            self.mapping[statement.index] = start + ir.cast(ir.op("min", done, trips), start.type) * step
        body = head + without_continue(self.block(statement.body))
        self.emit(ir.DeviceLoop(ir.Slot("round", ir.I32), ir.ZERO, most, ir.ONE, body, may_peek=True))
