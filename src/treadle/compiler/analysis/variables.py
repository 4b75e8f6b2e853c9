"""Finds ranges that integer variables stay in for a whole run, such as a counter's, by induction."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle import ir
from treadle.compiler.analysis.ranges import Facts, Interval, LinearForm, is_within

Observer = Callable[[ir.Statement | None, Facts], None]
"""Is called with each statement and the facts before it, and last with None and the facts at the end."""


def invariant_ranges(
    walk: Callable[[Mapping[ir.Var, Interval], Observer], Any],
    limits: Mapping[ir.Var, Interval],
    loops: Callable[[ir.Set], Sequence[ir.Statement]],
    accumulates: Callable[[Interval, Interval], bool],
    initial: tuple[int, ...] = (),
) -> dict[ir.Var, Interval]:
    """Returns ranges for the variables that stay within their limits.

    `walk` makes a `RangeWalk`, which visits the function while supposing that they all do. If no
    assignment then leaves the limits, the supposition is true by induction. Otherwise it is tried again
    without the offenders. Where `accumulates(span, step)` holds for an increment's result and for its step,
    the step is charged once for each trip of its `loops`, in place of the result.
    """
    seen: dict[ir.Set, tuple[Interval, Interval | None]] = {}

    def observe(update: ir.Statement | None, facts: Facts) -> None:
        if isinstance(update, ir.Set) and update.var in limits:
            form = facts.wrapping(update.value)
            own = next((x for x in form.terms if isinstance(x, ir.Get) and x.var is update.var), None)
            step = facts.bounds(form.minus(LinearForm(0, {own: 1}))) if own else None
            seen[update] = facts.span(update.value), step

    while limits:
        seen.clear()
        trips = walk(limits, observe).trips
        ends, growth = {var: list(initial) for var in limits}, dict.fromkeys(limits, (0, 0))
        for update, (span, step) in seen.items():
            if step and all(loop in trips for loop in loops(update)) and accumulates(span, step):
                runs = math.prod(trips[loop][1] for loop in loops(update))
                down, up = growth[update.var]
                growth[update.var] = down + runs * min(step[0], 0), up + runs * max(step[1], 0)
            else:
                ends[update.var] += span
        found = {
            var: (min(ends[var], default=0) + down, max(ends[var], default=0) + up)
            for var, (down, up) in growth.items()
        }
        kept = {var: limits[var] for var in limits if is_within(found[var], limits[var])}
        if len(kept) == len(limits):
            return found
        limits = kept
    return {}
