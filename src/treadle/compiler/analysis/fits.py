"""Finds the 64-bit integers that 32 bits can hold, given a call's sizes.

Weak integers are computed in 64 bits where they become floats, as in `(i + 1) / n`. Nearly all such numbers
are small, and `passes/narrow.py` computes those in 32 bits again.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from treadle import ir
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.analysis.liveness import Liveness
from treadle.compiler.analysis.proof import Prover
from treadle.compiler.analysis.ranges import Facts, Interval, Linear

Fitting = frozenset[ir.Value | ir.Var]
"""The values that fit an `i32` wherever they are used, and the variables that always do."""

_ANY_I32 = (ir.I32.lowest, ir.I32.highest)


def _fits(interval: tuple[float, float]) -> bool:
    return ir.I32.lowest <= interval[0] and interval[1] <= ir.I32.highest


def _candidates(function: ir.Function, effects: Effects) -> tuple[set[ir.Value], list[ir.Var]]:
    """The `i64` values and variables that owe nothing to a 64-bit number from the caller."""
    graph = ir.postorder([*ir.roots(function.body), *function.results])
    values = [value for value in graph if value.type is ir.I64]
    variables = [var for var in effects.assigned if var.type is ir.I64]
    given: set[ir.Value] = set()
    while True:
        for value in values:
            is_input = isinstance(value, (ir.Param, ir.Access)) or ir.is_op(value, "bitcast")
            if (
                is_input
                or not given.isdisjoint(value.args)
                or (isinstance(value, ir.Get) and value.var not in variables)
            ):
                given.add(value)
        kept = [var for var in variables if given.isdisjoint(each.value for each in effects.assigned[var])]
        if len(kept) == len(variables):
            return set(values) - given, variables
        variables = kept


def _updates(
    block: ir.Block, loops: tuple[ir.Statement, ...]
) -> Iterator[tuple[ir.Set, tuple[ir.Statement, ...]]]:
    """Each assignment, with the loops around it."""
    for statement in block:
        if isinstance(statement, ir.Set):
            yield statement, loops
        for inner in ir.blocks(statement):
            yield from _updates(
                inner, (*loops, statement) if isinstance(statement, (ir.For, ir.Loop)) else loops
            )


class FitFinder:
    def __init__(self, prover: Prover) -> None:
        self._prover = prover
        function = prover.function
        self._values, self._variables = _candidates(function, Effects(function.body))
        # The other reductions must keep their shape, which narrowing only some of their operands would hide.
        kept = {
            var for top in prover.loops for fold in top.folds if fold.operator != "add" for var in fold.vars
        }
        self._variables = [var for var in self._variables if var not in kept]
        is_computed = any(value.args and not ir.is_op(value, "cast") for value in self._values)
        self._has_work = is_computed or bool(self._variables)
        self._loops: dict[ir.Set, list[ir.Statement]] = {}
        """For each assignment, the loops through whose iterations its variable can go on growing."""
        if self._variables:
            live = Liveness(function).at_head
            for update, loops in _updates(function.body, ()):
                if update.var in self._variables:
                    self._loops[update] = [loop for loop in loops if update.var in live[loop]]

    def find(self, known: Mapping[ir.Value, ir.Value]) -> Fitting:
        if not self._has_work:
            return frozenset()
        ranges = dict.fromkeys(self._variables, _ANY_I32)
        while ranges:
            supposed, ranges = ranges, self._ranges(known, ranges)
            if len(ranges) == len(supposed):
                break
        too_large: set[ir.Value] = set()

        def observe(statement: ir.Statement | None, facts: Facts) -> None:
            used = ir.inputs(statement) if statement else self._prover.function.results
            for value in ir.postorder(used):
                if value in self._values and value not in too_large and not _fits(facts.span(value)):
                    too_large.add(value)

        self._prover.observe(known, ranges, observe)
        return frozenset([*(self._values - too_large), *ranges])

    def _ranges(
        self, known: Mapping[ir.Value, ir.Value], supposed: Mapping[ir.Var, Interval]
    ) -> dict[ir.Var, Interval]:
        """Of the variables that fit if all the `supposed` do. If all of them do, induction proves it."""
        seen: dict[ir.Set, tuple[Interval, Interval | None]] = {}

        def observe(update: ir.Statement | None, facts: Facts) -> None:
            if isinstance(update, ir.Set) and update.var in supposed:
                form = facts.wrapping(update.value)
                own = next((x for x in form.terms if isinstance(x, ir.Get) and x.var is update.var), None)
                step = facts.bounds(form.minus(Linear(0, {own: 1}))) if own else None
                seen[update] = facts.span(update.value), step

        trips = self._prover.observe(known, supposed, observe)
        ends: dict[ir.Var, list[int]] = {var: [0] for var in supposed}
        growth: dict[ir.Var, tuple[float, float]] = dict.fromkeys(supposed, (0, 0))
        for update, (span, step) in seen.items():
            runs = math.prod(trips.get(loop, math.inf) for loop in self._loops[update])
            if step is None or _fits(span) or not runs < math.inf:
                ends[update.var] += span
            else:
                down, up = growth[update.var]
                growth[update.var] = down + runs * min(step[0], 0), up + runs * max(step[1], 0)
        found = {var: (min(ends[var]) + down, max(ends[var]) + up) for var, (down, up) in growth.items()}
        return {var: (low, high) for var, (low, high) in found.items() if _fits((low, high))}
