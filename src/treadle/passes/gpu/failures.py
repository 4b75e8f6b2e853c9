"""Turns checks into plain data flow, since a shader cannot jump out of an iteration.

After a failure the invocation runs on, harmlessly: it loads element 0, stores nothing and leaves its loops.
"""

from __future__ import annotations

from collections.abc import Callable

from treadle import ir
from treadle.analysis.effects import holds
from treadle.passes.harden import OPAQUE_ZERO
from treadle.passes.specialise import CUT_SHORT

Reporter = Callable[[int, ir.Value], ir.Block]
"""Gives the statements that record a u32 fault code for a call."""


def fault_code(site: ir.Site) -> int:
    """Never 0, and greatest for the site that must be raised."""
    return ir.U32.highest - site.order


def flatten_checks(block: ir.Block, report: Reporter) -> ir.Block:
    """Leaves the bodies of parallel loops as they are."""
    return _Flattener(report).block(block)


def canary(report: Reporter, calls: int) -> ir.Block:
    """For the end of a shader. Once a driver has cut one loop short, it ends every later one after a trip."""
    trips = ir.Var("trips", ir.U32)
    zero, one = ir.const(ir.U32, 0), ir.const(ir.U32, 1)
    trip = ir.Slot("trip", ir.U32)
    made = ir.Get(trips)
    code = ir.const(ir.U32, fault_code(CUT_SHORT))
    return [
        ir.Set(trips, zero),
        ir.For(trip, zero, OPAQUE_ZERO + 2, one, [ir.Set(trips, trip + 1)]),
        made,
        ir.If(made < 2, [statement for call in range(calls) for statement in report(call, code)]),
    ]


def _has_own_check(statement: ir.Statement) -> bool:
    if isinstance(statement, (ir.Attempt, ir.Parallel)):
        return False
    return isinstance(statement, ir.Check) or any(_has_own_check(s) for b in ir.blocks(statement) for s in b)


class _Flattener(ir.Rewriter):
    def __init__(self, report: Reporter) -> None:
        super().__init__()
        self._report = report
        self._fault: ir.Var | None = None
        """The code of the first failure so far, or None where nothing can have failed."""

    def _alive(self) -> ir.Value:
        return ir.op("eq", self.emit(ir.Get(self._fault)), 0) if self._fault else ir.TRUE

    def _with_fault(self, fault: ir.Var | None, fill: Callable[[], object]) -> None:
        outer, self._fault = self._fault, fault
        fill()
        self._fault = outer

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Parallel):
            first, *rest = self.values(statement.extents)
            body = ir.Rewriter(self.mapping).block(statement.body)
            self.emit(self.copy(statement, extents=(ir.select(self._alive(), first, 0), *rest), body=body))
        elif isinstance(statement, ir.Attempt):
            self._attempt(statement)
        elif self._fault is None:
            super().statement(statement)
        elif isinstance(statement, ir.Check):
            fault = self.emit(ir.Get(self._fault))
            fails = ir.op("eq", fault, 0) & ~self.value(statement.condition)
            self.emit(ir.Set(self._fault, ir.select(fails, fault_code(statement.site), fault)))
        elif isinstance(statement, ir.Access):
            self._access(statement)
        elif statement.nested:
            self._compound(statement)
        else:
            super().statement(statement)

    def _attempt(self, attempt: ir.Attempt) -> None:
        fault = ir.Var("fault", ir.U32)
        self.emit(ir.Set(fault, ir.const(ir.U32, 0)))
        self._with_fault(fault, lambda: self.extend(attempt.body))
        code = self.emit(ir.Get(fault))
        self.emit(ir.If(ir.op("ne", code, 0), self._report(attempt.call, code)))

    def _access(self, access: ir.Access) -> None:
        alive = self._alive()
        if isinstance(access, ir.Load):
            indices = tuple(ir.select(alive, index, 0) for index in self.values(access.indices))
            offset = self.value(access.offset)
            self.emit(
                self.copy(
                    access,
                    indices=indices,
                    offset=offset if isinstance(offset, ir.Const) else ir.select(alive, offset, 0),
                )
            )
        elif isinstance(access, ir.Atomic):
            old = ir.Var("old", access.type)
            made = self.copy(access)
            self.emit(ir.If(alive, [made, ir.Set(old, made)]))
            self.mapping[access] = self.emit(ir.Get(old))
        else:
            self.emit(ir.If(alive, [self.copy(access)]))

    def _compound(self, compound: ir.Statement) -> None:
        if holds(compound, ir.Barrier):
            # Every invocation must reach the barrier, failed or not.
            super().statement(compound)
        elif not _has_own_check(compound):
            alive = self._alive()
            self.emit(
                ir.If(alive, self.collect(lambda: self._with_fault(None, lambda: self.statement(compound))))
            )
        elif isinstance(compound, (ir.For, ir.Loop)):
            leave = self.collect(lambda: self.emit(ir.If(~self._alive(), [ir.Break()])))
            self.emit(self.copy(compound, body=leave + self.block(compound.body)))
        else:
            super().statement(compound)
