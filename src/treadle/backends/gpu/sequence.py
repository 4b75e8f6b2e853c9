"""A function's top level as a flat sequence of conditional statements, arranged to need few dispatches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from treadle import ir
from treadle.backends.gpu import memory, words
from treadle.compiler.analysis.effects import Effects, holds


@dataclass(eq=False)
class Enter(ir.Statement):
    """What follows, up to the matching `Leave`, is repeated `count` times."""

    count: int
    running: ir.Var | None
    """Everything inside runs only while this is true. It is None if the loop always runs to its end."""
    indirect: bool
    may_peek: bool
    assigned: frozenset[ir.Var]
    most: ir.Value
    """The same as `count`, or else a closer bound that depends on the call's numbers."""


class Leave(ir.Statement):
    pass


class Guarded(NamedTuple):
    """A statement that runs only if its condition holds."""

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
        """Reads that are left out of `items`. Each user reads the variable itself, which has not changed."""
        self._running: ir.Var | None = None
        self._alive = ir.TRUE
        self._flatten(body, ir.TRUE)
        self._hoist()
        if any(isinstance(item.statement, Enter) for item in self.items):
            self._defer_reads()

    def _add(self, condition: ir.Value, statement: ir.Statement) -> None:
        self.items.append(Guarded(self._alive & condition, statement))

    def _spans_dispatches(self, statement: ir.Statement) -> bool:
        """Even serial code does, if it has too many arrays to bind together, or two in one memory."""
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
        count = int(loop.stop.value if isinstance(loop.stop, ir.Const) else ir.I32.highest)
        self.items.append(
            Guarded(ir.TRUE, Enter(count, running, loop.indirect, loop.may_peek, assigned, loop.stop))
        )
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

        host: list[Guarded] | None = None  # The last chunk that is dispatched, if code may still join it.
        waiting: list[list[Guarded]] = []
        loops = _MemoryUse()  # That of the loops since then.
        for chunk, before in zip(chunks, [None, *(each.statement for each in boundaries)], strict=True):
            reduces = isinstance(before, ir.Parallel) and before.reductions
            if isinstance(before, ir.Parallel) and not reduces:
                loops.add(before.body)
            else:
                host = None
            waiting.append(chunk)
            if reduces or any(not isinstance(item.statement, ir.Get) for item in chunk):
                if host is None or loops.conflicts_with([item.statement for item in chunk]):
                    host, loops, waiting = chunk, _MemoryUse(), []
                for each in waiting:
                    host += each
                    each.clear()
                waiting = []
        self.items = [item for at, chunk in enumerate(chunks) for item in (*chunk, *boundaries[at : at + 1])]

    def _defer_reads(self) -> None:
        """A read is really made only just before its variable changes, where code is running anyway."""
        items, self.items = self.items, []
        renamer = _Renamer()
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
                renamer.rename(waiting.pop(var), kept)
            if isinstance(statement, Enter):
                outer.append(waiting)
                waiting = {}
            elif isinstance(statement, Leave):
                waiting = outer.pop()
            self.items.append(Guarded(renamer.value(condition), renamer.copy(statement)))


class _MemoryUse:
    """The memory that some parallel loops use."""

    def __init__(self) -> None:
        self._used: set[ir.Buffer] = set()
        self._written: set[ir.Buffer] = set()

    def add(self, body: ir.Block) -> None:
        effects = Effects(body)
        faults = [memory.FAULTS] if effects.can_fail else []
        self._used.update(buffer.memory for buffer in (*effects.accesses, *faults))
        self._written.update(buffer.memory for buffer in (*effects.written, *faults))

    def conflicts_with(self, code: ir.Block) -> bool:
        effects = Effects(code)
        return any(
            x.memory in (self._used if x in effects.written else self._written) for x in effects.accesses
        )


class _Renamer(ir.Rewriter):
    """Its replacements can change on the way, at a cost in line with the work since the last change."""

    def __init__(self) -> None:
        super().__init__()
        self._leaves: dict[ir.Value, ir.Value] = {}

    def leaf(self, value: ir.Value) -> ir.Value:
        return self._leaves.get(value, value)

    def rename(self, olds: list[ir.Get], new: ir.Value) -> None:
        self._leaves |= {old: x for old, x in self.mapping.items() if not old.args} | dict.fromkeys(olds, new)
        self.mapping.clear()
