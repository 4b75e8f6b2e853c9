"""A function's top level as a flat sequence of conditional statements, arranged to need few dispatches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from treadle import ir
from treadle.backends.gpu import memory, words
from treadle.compiler.analysis.effects import Effects, holds


@dataclass(eq=False)
class Enter(ir.Statement):
    """What follows, up to the matching `Leave`, is encoded `count` times."""

    count: int
    running: ir.Var | None
    """The condition of everything inside, unless the loop always runs to its end."""
    indirect: bool
    may_peek: bool
    assigned: frozenset[ir.Var]


class Leave(ir.Statement):
    pass


class Guarded(NamedTuple):
    condition: ir.Value
    statement: ir.Statement

    @property
    def is_boundary(self) -> bool:
        return isinstance(self.statement, (ir.Parallel, Enter, Leave))


class FlatSequence:
    """`bindings` is how many of the call's arrays one shader can be sure to bind."""

    def __init__(self, body: ir.Block, bindings: int) -> None:
        self._bindings = bindings
        self.items: list[Guarded] = []
        self.direct: set[ir.Get] = set()
        """Reads that are no items: each user reads the variable for itself, which has not changed by then."""
        self._running: ir.Var | None = None
        self._alive = ir.TRUE
        self._flatten(body, ir.TRUE)
        self._hoist()
        if any(isinstance(item.statement, Enter) for item in self.items):
            self._defer_reads()

    def _add(self, condition: ir.Value, statement: ir.Statement) -> None:
        self.items.append(Guarded(self._alive & condition, statement))

    def _spans_dispatches(self, statement: ir.Statement) -> bool:
        """Also code for one invocation whose arrays cannot be bound together: too many, or one twice."""
        if holds(statement, ir.Parallel):
            return True
        arrays = Effects([statement]).accesses.keys() - memory.OWN_VIEWS.keys()
        if any(buffer.space == "local" for buffer in arrays):
            return False
        return len(arrays) > self._bindings or len({buffer.memory for buffer in arrays}) < len(arrays)

    def _flatten(self, block: ir.Block, condition: ir.Value) -> None:
        for statement in block:
            if isinstance(statement, ir.DeviceLoop) and self._spans_dispatches(statement):
                self._rounds(statement, self._alive & condition)
            elif isinstance(statement, ir.If) and (
                self._spans_dispatches(statement) or any(ir.jumps([statement]))
            ):
                self._flatten(statement.then, condition & statement.condition)
                self._flatten(statement.otherwise, condition & ~statement.condition)
            elif isinstance(statement, ir.Break):
                self._stop(condition)
            else:
                self._add(condition, statement)

    def _read_running(self) -> None:
        assert self._running
        self._alive = read = ir.Get(self._running)
        self.items.append(Guarded(ir.TRUE, read))

    def _stop(self, condition: ir.Value) -> None:
        assert self._running
        self._add(condition, ir.Set(self._running, ir.FALSE))
        self._read_running()

    def _rounds(self, loop: ir.DeviceLoop, condition: ir.Value) -> None:
        outer, effects = (self._running, self._alive), Effects(loop.body)
        may_end = effects.can_fail or any(ir.jumps(loop.body)) or condition is not ir.TRUE
        running = self._running = ir.Var("running", ir.BOOL) if may_end else None
        if running:
            self.items.append(Guarded(ir.TRUE, ir.Set(running, condition)))
        assigned = frozenset([*effects.assigned, *([running] if running else [])])
        count = int(ir.number_of(loop.stop) or 0)
        self.items.append(Guarded(ir.TRUE, Enter(count, running, loop.indirect, loop.may_peek, assigned)))
        self._alive = ir.TRUE
        if running:
            self._read_running()
        self._flatten(loop.body, ir.TRUE)
        if effects.can_fail:
            self._add(ir.TRUE, fault := words.atomic(memory.FAULTS, memory.FAULT_BASE, "load"))
            self._stop(ir.op("ne", fault, 0))
        self.items.append(Guarded(ir.TRUE, Leave()))
        self._running, self._alive = outer

    def _hoist(self) -> None:
        """Code after a loop that does not need its results joins code before it, and saves a dispatch."""
        chunks: list[list[Guarded]] = [[]]
        boundaries: list[Guarded] = []
        for item in self.items:
            if item.is_boundary:
                boundaries.append(item)
                chunks.append([])
            else:
                chunks[-1].append(item)

        def is_dispatched(position: int) -> bool:
            reduces = position > 0 and getattr(boundaries[position - 1].statement, "reductions", False)
            return bool(reduces) or any(not isinstance(item.statement, ir.Get) for item in chunks[position])

        for position in range(1, len(chunks)):
            effects = Effects([item.statement for item in chunks[position]])
            for earlier in reversed(range(position)) if is_dispatched(position) else ():
                if not _may_cross(effects, boundaries[earlier].statement):
                    break
                if is_dispatched(earlier):
                    for between in range(earlier + 1, position + 1):
                        chunks[earlier] += chunks[between]
                        chunks[between] = []
                    break
        self.items = [item for at, chunk in enumerate(chunks) for item in (*chunk, *boundaries[at : at + 1])]

    def _defer_reads(self) -> None:
        """A read is really made only just before its variable changes, where code is running anyway."""
        items, self.items = self.items, []
        renamer = ir.Rewriter()
        waiting: dict[ir.Var, list[ir.Get]] = {}
        outer: list[dict[ir.Var, list[ir.Get]]] = []
        for condition, statement in items:
            if isinstance(statement, ir.Get):
                waiting.setdefault(statement.var, []).append(statement)
                self.direct.add(statement)
                continue
            changed = statement.assigned if isinstance(statement, Enter) else Effects([statement]).assigned
            for var in [var for var in waiting if var in changed]:
                self.items.append(Guarded(ir.TRUE, kept := ir.Get(var)))
                leaves = {old: new for old, new in renamer.mapping.items() if not old.args}
                renamer = ir.Rewriter(leaves | dict.fromkeys(waiting.pop(var), kept))
            if isinstance(statement, Enter):
                outer.append(waiting)
                waiting = {}
            elif isinstance(statement, Leave):
                waiting = outer.pop()
            self.items.append(Guarded(renamer.value(condition), renamer.copy(statement)))


def _may_cross(code: Effects, boundary: ir.Statement) -> bool:
    if not isinstance(boundary, ir.Parallel) or boundary.reductions:
        return False
    loop = Effects(boundary.body)
    if loop.can_fail and memory.FAULTS in code.accesses:
        return False
    return all(
        {buffer.memory for buffer in one.written}.isdisjoint(buffer.memory for buffer in other.accesses)
        for one, other in ((code, loop), (loop, code))
    )
