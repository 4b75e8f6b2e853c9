"""Finds the statements that have an effect, and the locals that carry a value across or out of a loop."""

from __future__ import annotations

from collections.abc import Iterable

from treadle import ir

Live = set[ir.Var | ir.Buffer]


class Liveness:
    """A backward analysis. A local buffer counts as one variable, which only `Fresh` overwrites."""

    def __init__(self, body: ir.Block, results: Iterable[ir.Value] = ()) -> None:
        self.kept: set[ir.Statement] = set()
        """The statements that are not dead code."""
        self.at_head: dict[ir.Statement, Live] = {}
        """For each loop, the locals that are live where an iteration starts."""
        self.after: dict[ir.Statement, Live] = {}
        self.needed: set[ir.Value] = set()
        self._need(results)
        self._block(body, set(), (set(), set()))

    def _need(self, values: Iterable[ir.Value]) -> None:
        self.needed.update(ir.postorder(values, self.needed))

    def _block(self, block: ir.Block, live: Live, targets: tuple[Live, Live]) -> Live:
        live = set(live)
        for statement in reversed(block):
            if statement.nested:
                live = self._compound(statement, live, targets)
                matters = isinstance(statement, ir.Loop) or any(
                    not self.kept.isdisjoint(inner) for inner in ir.blocks(statement)
                )
            elif isinstance(statement, (ir.Break, ir.Continue)):
                live, matters = set(targets[isinstance(statement, ir.Continue)]), True
            else:
                matters = self._simple(statement, live)
            if matters:
                self.kept.add(statement)
                self._need(ir.inputs(statement))
        return live

    def _simple(self, statement: ir.Statement, live: Live) -> bool:
        if isinstance(statement, (ir.Set, ir.Fresh)):
            target = statement.var if isinstance(statement, ir.Set) else statement.buffer
            was_live = target in live
            live.discard(target)
            return was_live or isinstance(statement, ir.Fresh)
        if isinstance(statement, (ir.Get, ir.Load)):
            if statement in self.needed:
                live.add(statement.var if isinstance(statement, ir.Get) else statement.buffer)
            return statement in self.needed
        if isinstance(statement, ir.Subgroup):
            return statement in self.needed
        if isinstance(statement, ir.Store) and statement.buffer.space == "local":
            return statement.buffer in live
        return True

    def _compound(self, statement: ir.Statement, live: Live, targets: tuple[Live, Live]) -> Live:
        if isinstance(statement, ir.If):
            return set().union(*[self._block(arm, live, targets) for arm in ir.blocks(statement)])
        (body,) = ir.blocks(statement)
        if isinstance(statement, ir.Attempt):
            return self._block(body, live, targets)
        if isinstance(statement, ir.Parallel):
            for reduction in statement.reductions:
                self._need(reduction.merged)
            partials: Live = {var for reduction in statement.reductions for var in reduction.partials}
            return live | self._block(body, partials, targets)
        self.after[statement] = set(live)
        head = self.at_head.setdefault(statement, set())
        if isinstance(statement, ir.For):
            head |= live
        while not (entering := self._block(body, head, (live, head))) <= head:
            head |= entering
        return set(head)
