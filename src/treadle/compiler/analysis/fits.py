"""Finds the 64-bit integers that 32 bits can hold, given a call's sizes.

Weak integers are computed in 64 bits where they become floats, as in `(i + 1) / n`. Nearly all such numbers
are small, and `passes/narrow.py` computes those in 32 bits again.
"""

from __future__ import annotations

import functools

from treadle import ir
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.analysis.known import Known
from treadle.compiler.analysis.proof import Prover, RangeWalk
from treadle.compiler.analysis.ranges import Facts, is_within, range_of
from treadle.compiler.analysis.variables import invariant_ranges

Fitting = frozenset[ir.Value | ir.Var]
"""The values that fit an `i32` wherever they are used, and the variables that always do."""

_ANY_I32 = range_of(ir.I32)


def _candidates(function: ir.Function, effects: Effects) -> tuple[set[ir.Value], list[ir.Var]]:
    """Returns the `i64` values and variables that do not depend on a 64-bit number from the caller."""
    graph = ir.postorder([*ir.roots(function.body), *function.results])
    values = [value for value in graph if value.type is ir.I64]
    variables = {var: updates for var, updates in effects.assigned.items() if var.type is ir.I64}
    given: set[ir.Value] = set()
    while True:
        for value in values:
            is_input = isinstance(value, (ir.Param, ir.Access)) or ir.is_op(value, "bitcast")
            is_dropped = isinstance(value, ir.Get) and value.var not in variables
            if is_input or is_dropped or not given.isdisjoint(value.args):
                given.add(value)
        kept = {var: sets for var, sets in variables.items() if given.isdisjoint(each.value for each in sets)}
        if len(kept) == len(variables):
            return set(values) - given, list(variables)
        variables = kept


class FitFinder:
    def __init__(self, prover: Prover) -> None:
        self._prover = prover
        self._values, variables = _candidates(prover.function, prover.effects)
        # Reductions other than sums must keep their shape, which narrowing some of their operands would hide.
        folds = [fold for top in prover.loops for fold in top.folds if fold.operator != "add"]
        kept = {var for fold in folds for var in fold.vars}
        self._limits = {var: _ANY_I32 for var in variables if var not in kept}
        self._is_computed = any(value.args and not ir.is_op(value, "cast") for value in self._values)

    def _growing_loops(self, update: ir.Set) -> list[ir.Statement]:
        """Returns the loops through whose iterations an assignment's variable can go on growing."""
        live = self._prover.liveness.at_head
        return [loop for loop in self._prover.loops_around(update) if update.var in live[loop]]

    def find(self, known: Known) -> Fitting:
        if not (self._is_computed or self._limits):
            return frozenset()
        walk = functools.partial(RangeWalk, self._prover, known)
        ranges = invariant_ranges(
            walk, self._limits, self._growing_loops, lambda span, _: not is_within(span, _ANY_I32), (0,)
        )
        fitting = set(self._values)
        unrelated: set[ir.Value] = set()
        """The values that no candidate feeds, whose operands need no second visit."""

        def observe(statement: ir.Statement | None, facts: Facts) -> None:
            used = ir.inputs(statement) if statement else self._prover.function.results
            for value in ir.postorder(used, unrelated):
                if value in fitting and not is_within(facts.span(value), _ANY_I32):
                    fitting.remove(value)
                if value not in fitting and unrelated.issuperset(value.args):
                    unrelated.add(value)

        walk(ranges, observe)
        return frozenset([*fitting, *ranges])
