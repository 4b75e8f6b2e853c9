"""Keeps in a variable what one trip of a serial loop stores and the next one loads, as in `a[i - 1]`.

The trips of such a loop wait for each other, and the way through memory would be most of that wait.
"""

from __future__ import annotations

from treadle import ir
from treadle.compiler.passes.hoisting import Progress
from treadle.ir.counting import trip_count


def carry_recurrences(function: ir.Function) -> ir.Function:
    return _RecurrenceKeeper().function(function)


class _RecurrenceKeeper(ir.Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self._variables: dict[ir.Statement, ir.Var] = {}
        """For each such load, and for the store that it follows."""

    def statement(self, statement: ir.Statement) -> None:
        variable = self._variables.get(statement)
        if variable and isinstance(statement, ir.Load):
            self.mapping[statement] = self.emit(ir.Get(variable))
            return
        if variable and isinstance(statement, ir.Store):
            self.emit(ir.Set(variable, self.value(statement.value)))
        if isinstance(statement, ir.For) and (pairs := _recurrences(statement)):
            first_trip: ir.Block = []
            for load, store in pairs:
                self._variables[load] = self._variables[store] = made = ir.Var(load.buffer.name, load.type)
                indices = self.values(ir.substitute(load.indices, {statement.index: statement.start}))
                first_trip += [
                    first := ir.Load(load.buffer, indices, load.offset, load.storage),
                    ir.Set(made, first),
                ]
                self.emit(ir.Set(made, ir.const(load.type, 0)))
            self.emit(ir.If(ir.op("ne", trip_count(*self.values(ir.inputs(statement))), 0), first_trip))
        super().statement(statement)


def _recurrences(loop: ir.For) -> list[tuple[ir.Load, ir.Store]]:
    stores = [each for each in loop.body if isinstance(each, ir.Store) and each.storage is not ir.U8]
    if not stores or any(isinstance(x, (ir.For, ir.Loop, ir.Parallel, ir.SubroutineCall)) for x in loop.body):
        return []
    inside, progress, pairs = list(ir.walk(loop.body)), Progress(loop), []
    if any(isinstance(each, (ir.Continue, ir.Parallel, ir.SubroutineCall)) for each in inside):
        return []
    for load in loop.body:
        # The first trip's load moves ahead of the loop, so nothing before it may guard or change it.
        if not isinstance(load, (ir.Load, ir.Get, ir.Set)):
            break
        if isinstance(load, ir.Load) and isinstance(load.offset, ir.Const):
            writes = [
                x
                for x in inside
                if isinstance(x, ir.Access) and x.writes and x.buffer.memory is load.buffer.memory
            ]
            following = ir.substitute(load.indices, {loop.index: loop.index + loop.step})
            is_regular = all(progress.stays(x) or progress.follows(x) for x in load.indices)
            pairs += [
                (load, store)
                for store in stores
                if is_regular and writes == [store] and store.buffer is load.buffer
                if (store.indices, store.offset, store.storage) == (following, load.offset, load.storage)
            ]
    return list({store: (load, store) for load, store in pairs}.values())
