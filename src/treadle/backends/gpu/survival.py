"""Turns an entry's checks into plain data flow, such that a failure cannot split a workgroup at a barrier.

An invocation that has failed runs on with the rest. What it loads does not depend on its having failed, so
it takes the branches that they take; its indices are clamped, and it no longer writes the caller's arrays.
"""

from __future__ import annotations

from treadle import ir
from treadle.backends.gpu import words
from treadle.backends.gpu.failures import FaultState, Reporter
from treadle.compiler.analysis.effects import Effects, holds
from treadle.compiler.analysis.known import Known
from treadle.compiler.analysis.proof import Prover
from treadle.compiler.analysis.uniformity import Divergence, uniform_loops

_NO_SITE = ir.Site(0, IndexError, "", None)


def survive_failures(launch: ir.Workgroups, reporter: Reporter) -> ir.Block:
    """Returns the launch's body, with no `Check` or `Attempt`."""
    if not Effects(launch.body).can_fail:
        return launch.body
    return _Survivor(_always_in_range(launch), _loops_in_step(launch), reporter).block(launch.body)


def _loops_in_step(launch: ir.Workgroups) -> dict[ir.Statement, Divergence]:
    """Returns the loops that no invocation may leave alone, and the group that must leave each together.

    They are those that a barrier or a subgroup operation may stand in or depend on.
    """
    kinds = {Divergence.WORKGROUP: ir.Barrier, Divergence.SUBGROUP: ir.Subgroup}
    groups = [group for group, kind in kinds.items() if holds(launch, kind)]
    loops = uniform_loops(launch) if groups else {}
    return {loop: max(level, min(groups)) for loop, level in loops.items() if level <= max(groups)}


def _always_in_range(launch: ir.Workgroups) -> set[ir.Access]:
    """Returns the accesses to shared and local arrays whose proof rests on no check."""
    unchecked = _Unchecked()
    # In a program the launch may use what earlier stages computed, of which this proof knows nothing.
    earlier = (value for value in ir.free_values([launch]) if isinstance(value, ir.Statement))
    unchecked.mapping.update({value: ir.Slot("earlier", value.type) for value in earlier})
    function = ir.Function("", (), (), [unchecked.copy(launch)])
    doubted = {statement for statement, _ in Prover(function).prove(Known(), trust_checks=False).checks}
    return {access for access, bounds in unchecked.bounds.items() if doubted.isdisjoint(bounds)}


class _Unchecked(ir.Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.bounds: dict[ir.Access, list[ir.Bound]] = {}

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Access) and statement.buffer.space != "storage":
            pairs = zip(self.values(statement.indices), statement.buffer.shape, strict=True)
            self.bounds[statement] = [self.emit(ir.Bound(*pair, _NO_SITE)) for pair in pairs]
        if not isinstance(statement, ir.Check):
            super().statement(statement)


def _clamped(value: ir.Value, highest: ir.Value) -> ir.Value:
    return ir.cast(ir.op("min", ir.cast(value, ir.U32), ir.cast(highest, ir.U32)), ir.I32)


class _Survivor(ir.Rewriter):
    _fault: FaultState
    """An entry's whole body is one attempt, and this is its state."""

    def __init__(
        self, in_range: set[ir.Access], in_step: dict[ir.Statement, Divergence], reporter: Reporter
    ) -> None:
        super().__init__()
        self._reporter = reporter
        self._in_range = in_range
        self._in_step = in_step
        self._guard: ir.If | None = None
        self._may_have_failed = False
        self._alarm = words.shared_array("failed", 1)

    def _alive(self) -> ir.Value:
        return self._fault.alive(self.out)

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Attempt):
            self._fault = FaultState(statement)
            body = self.block(statement.body)
            self.out += self._fault.around(body, self.copy(statement, body=[]), self._reporter)
        elif isinstance(statement, ir.Check):
            self._fault.check(self.out, self.copy(statement))
            self._may_have_failed = True
        elif isinstance(statement, (ir.For, ir.Loop)):
            self._loop(statement)
        elif isinstance(statement, ir.Access) and self._may_have_failed:
            is_write = statement.buffer.space == "storage" and not isinstance(statement, ir.Load)
            (self._while_alive if is_write else self._clamp)(statement)
        else:
            super().statement(statement)

    def _clamp(self, access: ir.Access) -> None:
        buffer, indices, offset = access.buffer, self.values(access.indices), self.value(access.offset)
        if not isinstance(offset, ir.Const):
            size = access.storage.size
            offset = _clamped(offset & -size, ir.const(ir.I32, buffer.itemsize - size))
        if access not in self._in_range:
            tops = (ir.op("max", extent, 1) - 1 for extent in self.values(buffer.shape))
            indices = tuple(map(_clamped, indices, tops))
        self.emit(self.copy(access, indices=indices, offset=offset))

    def _while_alive(self, access: ir.Access) -> None:
        # The components of one element stay side by side, to become one wide store.
        if not (self._guard and self.out and self.out[-1] is self._guard):
            self._guard = self.emit(ir.If(self._alive(), []))
        self._guard.then.append(made := self.copy(access))
        if isinstance(made, ir.Atomic):
            assert isinstance(access, ir.Atomic)
            old = ir.Var("old", made.type)
            self._guard.then.append(ir.Set(old, made))
            self.mapping[access] = self.emit(ir.Get(old))

    def _loop(self, loop: ir.For | ir.Loop) -> None:
        has_check = Effects(loop.body).can_fail
        if not (has_check or self._may_have_failed):
            super().statement(loop)
        elif has_check or loop in self._in_step:
            self._may_have_failed = True
            leave = self.collect(lambda: self._leave(loop))
            self.emit(self.copy(loop, body=leave + self.block(loop.body)))
        else:
            alive, self._may_have_failed = self._alive(), False
            self.emit(ir.If(alive, [self.copy(loop)]))
            self._may_have_failed = True

    def _leave(self, loop: ir.For | ir.Loop) -> None:
        if loop not in self._in_step:
            self.emit(ir.If(~self._alive(), [ir.Break()]))
        elif isinstance(loop, ir.Loop) and self._in_step[loop] is Divergence.SUBGROUP:
            self.emit(ir.If(self.emit(ir.Subgroup("any", (~self._alive(),))), [ir.Break()]))
        elif isinstance(loop, ir.Loop):
            # With unspecified values a `while` may never end, so one failure ends it for the whole workgroup.
            self.emit(ir.If(~self._alive(), [words.atomic(self._alarm, ir.ZERO, "or", words.word(1))]))
            raised = words.atomic(self._alarm, ir.ZERO, "load")
            self.out += [ir.Barrier(), raised, ir.Barrier(), ir.If(ir.op("ne", raised, 0), [ir.Break()])]
