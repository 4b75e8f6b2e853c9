"""Lifts the statements that compute a nest's inner bounds out of it, so that the nest is one index space."""

from __future__ import annotations

from treadle import ir
from treadle.compiler.analysis.effects import Effects
from treadle.ir.counting import trip_count


def lift_inner_bounds(function: ir.Function) -> ir.Function:
    return _Lifter().function(function)


class _Lifter(ir.Rewriter):
    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.For):
            self._lift([statement], Effects(statement.body))
        elif isinstance(statement, ir.Loop):
            self.emit(self.copy(statement, body=ir.Rewriter(self.mapping).block(statement.body)))
        else:
            super().statement(statement)

    def _lift(self, outer: list[ir.For], effects: Effects) -> None:
        bounds, inner = outer[-1].body[:-1], next(reversed(outer[-1].body), None)
        indices = {axis.index for axis in outer}
        if (
            outer[-1].nest == "none"
            or not isinstance(inner, ir.For)
            or not all(_is_invariant(statement, effects) for statement in bounds)
            or not indices.isdisjoint(ir.leaves([*ir.roots(bounds), *ir.inputs(inner)]))
        ):
            body = ir.Rewriter(self.mapping).block(outer[-1].body)
            for axis in reversed(outer):
                body = [self.copy(axis, body=body)]
            self.out += body
        elif not bounds:
            self._lift([*outer, inner], effects)
        else:
            # Python evaluates inner bounds only if the outer loops run, and evaluating them may fail.
            runs = ir.TRUE
            for axis in outer:
                runs &= ir.op("ne", trip_count(*self.values(ir.inputs(axis))), 0)

            def lifted() -> None:
                self.extend(bounds)
                self._lift([*outer, inner], effects)

            self.emit(ir.If(runs, self.collect(lifted)))


def _is_invariant(statement: ir.Statement, effects: Effects) -> bool:
    if isinstance(statement, ir.Get):
        return statement.var not in effects.assigned
    if isinstance(statement, ir.Load):
        return statement.buffer not in effects.written
    return isinstance(statement, (ir.Bound, ir.Check))
