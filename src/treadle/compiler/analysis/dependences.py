"""What the statements of a loop's body depend on, through their operands and the conditions around them."""

from __future__ import annotations

from collections.abc import Iterable

from treadle import ir
from treadle.compiler.analysis.effects import Effects, writes


class Dependences:
    def __init__(self, body: ir.Block, effects: Effects) -> None:
        self._effects = effects
        self._parents: dict[ir.Statement, ir.Statement] = {}
        self._positions: dict[ir.Statement, int] = {}
        for position, statement in enumerate(ir.walk(body)):
            self._positions[statement] = position
            self._parents.update((inner, statement) for block in ir.blocks(statement) for inner in block)
        self.jumps = [each for each in self._positions if isinstance(each, (ir.Break, ir.Continue))]

    def around(self, statement: ir.Statement) -> list[ir.Statement]:
        """The branches and inner loops in which a statement stands, innermost first."""
        found = []
        while statement in self._parents:
            found.append(statement := self._parents[statement])
        return found

    def always_runs_once(self, statement: ir.Statement) -> bool:
        return not self.around(statement) and not any(
            self.may_run_before(jump, statement) for jump in self.jumps
        )

    def may_run_before(self, first: ir.Statement, second: ir.Statement) -> bool:
        """Within one iteration."""
        shared = set(self.around(first)).intersection(self.around(second))
        repeats = any(isinstance(each, (ir.For, ir.Loop)) for each in shared)
        return repeats or self._positions[first] < self._positions[second]

    def reads(self, statements: Iterable[ir.Statement]) -> set[ir.Get | ir.Load | ir.Atomic]:
        """Every read that may decide whether the statements run, or with which operands."""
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
                waiting += (each for each in self._effects.accesses[statement.buffer] if writes(each))
        return {each for each in seen if isinstance(each, (ir.Get, ir.Load, ir.Atomic))}
