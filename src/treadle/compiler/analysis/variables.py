"""Ranges for the locals that are never negative, such as counters and the index of a best element."""

from __future__ import annotations

import math
from collections.abc import Mapping

from treadle import ir
from treadle.compiler.analysis.ranges import Facts, Interval, Linear


class Assignments:
    """What one walk sees stored in the locals, while it supposes that each lies in its range.

    If that keeps them all in their ranges, the supposition is true by induction over the run.
    """

    def __init__(self, supposed: Mapping[ir.Var, Interval]) -> None:
        self._supposed = supposed
        self._spans: dict[ir.Var, list[int]] = {var: [] for var in supposed}
        self._growth = dict.fromkeys(supposed, 0)

    def read(self, get: ir.Get, facts: Facts) -> None:
        if get.var in self._supposed:
            facts.confine(get, *self._supposed[get.var])

    def write(self, update: ir.Set, facts: Facts, most_runs: float) -> None:
        var = update.var
        if var not in self._supposed:
            return
        form = facts.wrapping(update.value)
        own = next((each for each in form.terms if isinstance(each, ir.Get) and each.var is var), None)
        least, most = facts.bounds(form.minus(Linear(0, {own: 1}))) if own else (-1, 0)
        if least >= 0 and most_runs < math.inf:
            self._growth[var] += most * most_runs
        else:
            self._spans[var] += facts.span(update.value)

    def ranges(self) -> dict[ir.Var, Interval]:
        """Of the locals that stay neither negative nor too large for their type."""
        found = {
            var: (min(ends, default=0), max(ends, default=0) + self._growth[var])
            for var, ends in self._spans.items()
        }
        return {
            var: (low, high) for var, (low, high) in found.items() if low >= 0 and high <= var.type.highest
        }
