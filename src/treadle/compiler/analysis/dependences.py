"""How the statements and values of a loop's body depend on each other, by operands and by control flow."""

from __future__ import annotations

from collections.abc import Iterable

from treadle import ir
from treadle.compiler.analysis.effects import Effects


class Dependences:
    """An index of one body, with which each question costs about as much as its answer is long."""

    def __init__(self, body: ir.Block, effects: Effects) -> None:
        self._effects = effects
        self._parents: dict[ir.Statement, ir.Statement] = {}
        self._positions: dict[ir.Statement, int] = {}
        self._statements_using: dict[ir.Value, list[ir.Statement]] = {}
        self._operations_using: dict[ir.Value, list[ir.Value]] = {}
        for position, statement in enumerate(ir.walk(body)):
            self._positions[statement] = position
            self._parents.update((inner, statement) for block in ir.blocks(statement) for inner in block)
            for value in ir.inputs(statement):
                self._statements_using.setdefault(value, []).append(statement)
        for value in ir.postorder(self._statements_using):
            for arg in value.args:
                self._operations_using.setdefault(arg, []).append(value)
        self.jumps = [each for each in self._positions if isinstance(each, (ir.Break, ir.Continue))]

    def dependents(self, sources: Iterable[ir.Value]) -> set[ir.Value]:
        """Returns the sources, and every operation that is computed from them."""
        found: set[ir.Value] = set()
        waiting = list(sources)
        while waiting:
            if (value := waiting.pop()) not in found:
                found.add(value)
                waiting += self._operations_using.get(value, ())
        return found

    def users(self, values: Iterable[ir.Value]) -> list[ir.Statement]:
        """Returns the statements that take any of these values directly, in the order of the source."""
        found = {statement for value in values for statement in self._statements_using.get(value, ())}
        return sorted(found, key=self._positions.__getitem__)

    def around(self, statement: ir.Statement) -> list[ir.Statement]:
        """Returns the branches and inner loops in which a statement stands, innermost first."""
        found = []
        while statement in self._parents:
            found.append(statement := self._parents[statement])
        return found

    def loops_around(self, statement: ir.Statement) -> list[ir.Statement]:
        return [each for each in self.around(statement) if isinstance(each, (ir.For, ir.Loop))]

    def always_runs_once(self, statement: ir.Statement) -> bool:
        return not (self.around(statement) or any(self.may_run_before(x, statement) for x in self.jumps))

    def may_run_before(self, first: ir.Statement, second: ir.Statement) -> bool:
        """Returns whether one statement may precede another within one iteration."""
        repeats = not set(self.loops_around(first)).isdisjoint(self.loops_around(second))
        return repeats or self._positions[first] < self._positions[second]

    def reads(self, statements: Iterable[ir.Statement]) -> set[ir.Get | ir.Load | ir.Atomic]:
        """Returns every read that may decide whether the statements run, or with which operands."""
        seen: set[ir.Statement] = set()
        waiting = [*statements, *self.jumps]
        while waiting:
            statement = waiting.pop()
            if statement in seen or statement not in self._positions:
                continue
            seen.add(statement)
            waiting += self.around(statement)[:1]
            waiting += (leaf for leaf in ir.leaves(ir.inputs(statement)) if isinstance(leaf, ir.Statement))
            if isinstance(statement, ir.Get):
                waiting += self._effects.assigned.get(statement.var, ())
            elif isinstance(statement, ir.Load) and statement.buffer.space == "local":
                waiting += (each for each in self._effects.accesses[statement.buffer] if each.writes)
        return {each for each in seen if isinstance(each, (ir.Get, ir.Load, ir.Atomic))}
