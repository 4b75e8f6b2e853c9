"""The proof for one call: which loops are parallel, and which indices and checks cannot fail.

It runs on the call's actual extents and integers, so `a[i*w + j]` is a linear form with plain numbers.
The verdict says which variant of the kernel is right, and most calls of a kernel share one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from treadle import ir
from treadle.compiler.analysis.conflicts import Conflict, Region
from treadle.compiler.analysis.effects import Effects, sources
from treadle.compiler.analysis.folds import Scatter
from treadle.compiler.analysis.known import Known
from treadle.compiler.analysis.liveness import Liveness
from treadle.compiler.analysis.loops import TopLoop, top_level_loops
from treadle.compiler.analysis.overlap import Footprint, collisions, region_of
from treadle.compiler.analysis.ranges import UNDERSTOOD, Facts, Interval, Linear
from treadle.compiler.analysis.speculation import speculation_conflict
from treadle.compiler.analysis.variables import Assignments
from treadle.errors import describe
from treadle.ir.types import MAX_ELEMENTS

BoundsCheck = Literal["from_end", "any_sign", "too_high", "either"]
"""An index that is in range, and negative or of either sign; one that is not negative; and any other."""

Observer = Callable[[ir.Statement | None, Facts], None]
"""Is given a statement and what is known before it, and last None and what is known for the results."""


class ParallelSchedule(NamedTuple):
    """How a loop runs in parallel."""

    axes: int
    scatters: frozenset[tuple[ir.Store, Scatter]] = frozenset()
    """The stores that must be atomic updates."""
    may_overflow: bool = False
    """Its size is known only as it starts, and might exceed `MAX_ELEMENTS`."""

    @property
    def scattered(self) -> set[ir.Buffer]:
        return {store.buffer for store, _ in self.scatters}


class ProofResult(NamedTuple):
    loops: tuple[ParallelSchedule | Conflict, ...]
    """One for each of `Prover.loops`."""
    doubts: frozenset[tuple[ir.Statement, BoundsCheck]]
    """The `Bound`s and `Check`s that are not proved needless."""


class Prover:
    def __init__(self, function: ir.Function) -> None:
        self.function = function
        liveness = Liveness(function)
        self.loops = [TopLoop(loop, liveness) for loop in top_level_loops(function.body)]
        self._indexing = _indexing_variables(function.body)
        self.relevant = _relevant(function)
        """The parameters whose values a verdict, or the size of a loop, may depend on."""

    def prove(self, known: Mapping[ir.Value, ir.Value], *, trust_checks: bool = True) -> ProofResult:
        """`known` has a constant for each relevant parameter whose value the host has.

        Without `trust_checks`, what follows a `Bound` is proved even for an invocation that has failed it.
        """
        known = Known.of(known)
        walk = self._walk(known, trust_checks, {})
        outcomes = [walk.judge(top) for top in self.loops]
        if any(
            isinstance(each, Conflict) and not top.conflict
            for top, each in zip(self.loops, outcomes, strict=True)
        ):
            # After a failure the locals hold anything, so no check may be dropped on account of their ranges.
            wiser = self._walk(known, trust_checks, self._ranges(known, trust_checks))
            wiser.trips = walk.trips
            outcomes = [
                each if isinstance(each, ParallelSchedule) else wiser.judge(top)
                for top, each in zip(self.loops, outcomes, strict=True)
            ]
        return ProofResult(tuple(outcomes), frozenset(walk.doubts))

    def observe(
        self, known: Mapping[ir.Value, ir.Value], ranges: Mapping[ir.Var, Interval], observer: Observer
    ) -> dict[ir.Statement, int]:
        """Shows the facts at each statement that can be reached, supposing these ranges of variables.

        It gives the most trips that each `for` can make.
        """
        walk = self._walk(known, True, ranges, observer)
        return {loop: most for loop, (_, most) in walk.trips.items()}

    def _ranges(self, known: Mapping[ir.Value, ir.Value], trust_checks: bool) -> dict[ir.Var, Interval]:
        candidates = [var for var in Effects(self.function.body).assigned if var.type.is_int]
        while candidates:
            walk = self._walk(known, trust_checks, {var: (0, var.type.highest) for var in candidates})
            ranges = walk.assignments.ranges()
            if len(ranges) == len(candidates):
                return ranges
            candidates = list(ranges)
        return {}

    def _walk(
        self,
        known: Mapping[ir.Value, ir.Value],
        trust_checks: bool,
        ranges: Mapping[ir.Var, Interval],
        observer: Observer | None = None,
    ) -> _Walk:
        walk = _Walk(self.loops, self._indexing, trust_checks, Assignments(ranges))
        walk.observer = observer
        facts = Facts(known)
        for buffer in self.function.buffers:
            for extent in buffer.shape:
                facts.confine(extent, 0, MAX_ELEMENTS)
                walk.extents.append(facts.wrapping(extent).constant)
        walk.block(self.function.body, facts)
        if observer:
            observer(None, facts)
        return walk


def _relevant(function: ir.Function) -> tuple[ir.Param, ...]:
    """Leaves out seeds, thresholds and the like, so that changing one needs no new proof."""

    def reach(start: list[ir.Value]) -> set[ir.Value]:
        seen: set[ir.Value] = set()
        while start:
            value = start.pop()
            if value not in seen:
                seen.add(value)
                if isinstance(value, ir.Op) and (value.static or _is_transparent(value)):
                    start += value.args
        return seen

    statements = list(ir.walk(function.body))
    found = reach(
        [
            v
            for s in statements
            if isinstance(s, (ir.Bound, ir.For, ir.Check, ir.Parallel))
            for v in ([s.condition] if isinstance(s, ir.Check) else ir.inputs(s))
        ]
    )
    indexing = {value for value in found if not value.args and not value.static}
    for statement in statements:
        if isinstance(statement, ir.If) and not indexing.isdisjoint(compared := reach([statement.condition])):
            found |= compared
    found.update(extent for buffer in function.buffers for extent in buffer.shape)
    return tuple(param for param in function.params if param in found)


def _indexing_variables(body: ir.Block) -> set[ir.Var]:
    """The integer variables whose ranges are worth following, because an index is computed from them."""
    bounds = [statement.index for statement in ir.walk(body) if isinstance(statement, ir.Bound)]
    return {each for each in sources(bounds, body) if isinstance(each, ir.Var) and each.type.is_int}


def _forget_assigned(compound: ir.Statement, facts: Facts) -> None:
    for statement in ir.walk([compound]) if facts.variables else ():
        if isinstance(statement, ir.Set):
            facts.variables.pop(statement.var, None)


def _is_transparent(value: ir.Op) -> bool:
    understood = value.name in UNDERSTOOD or value.type is ir.BOOL
    return understood and not any(arg.type.is_float for arg in value.args)


class _Walk:
    def __init__(
        self, loops: list[TopLoop], indexing: set[ir.Var], trust_checks: bool, assignments: Assignments
    ) -> None:
        self.assignments = assignments
        self.observer: Observer | None = None
        self._most_runs: float = 1
        """Of the statement that is being looked at."""
        self._indexing = indexing
        self._trust_checks = trust_checks
        self._tops = {top.loop: top for top in loops}
        self._top: TopLoop | None = None
        self._counters: dict[ir.For, ir.Slot] = {}
        self.trips: dict[ir.For, tuple[int, int]] = {}
        self.extents: list[int] = []
        self._footprints: dict[ir.Access, Footprint] = {}
        self._mixed_signs: set[ir.Value] = set()
        self.doubts: set[tuple[ir.Statement, BoundsCheck]] = set()

    def block(self, block: ir.Block, facts: Facts) -> None:
        """What cannot be reached raises no doubt and has no footprint."""
        for statement in block:
            if not facts.reachable:
                return
            if self.observer:
                self.observer(statement, facts)
            if isinstance(statement, ir.Bound):
                self._bound(statement, facts if self._trust_checks else facts.fork())
            elif isinstance(statement, ir.Check):
                if not facts.decide(statement.condition):
                    self.doubts.add((statement, "either"))
                    facts.assume(statement.condition, True)
            elif isinstance(statement, ir.Access):
                self._access(statement, facts)
            elif isinstance(statement, ir.Set):
                self.assignments.write(statement, facts, self._most_runs)
                if statement.var in self._indexing:
                    facts.variables[statement.var] = facts.span(statement.value)
            elif isinstance(statement, ir.Get):
                self.assignments.read(statement, facts)
                if statement.var in facts.variables:
                    facts.confine(statement, *facts.variables[statement.var])
            elif isinstance(statement, ir.If):
                self._branch(statement, facts)
            elif isinstance(statement, (ir.For, ir.Loop)):
                _forget_assigned(statement, facts)
                self._loop(statement, facts.fork())
            elif isinstance(statement, ir.Workgroups):
                _forget_assigned(statement, facts)
                self._workgroups(statement, facts.fork())
            elif isinstance(statement, ir.Attempt):
                self.block(statement.body, facts.fork())
                _forget_assigned(statement, facts)

    def _loop(self, loop: ir.For | ir.Loop, facts: Facts) -> None:
        outer = self._top, self._most_runs
        if isinstance(loop, ir.For):
            self._enter(loop, facts)
        self._top = self._top or self._tops.get(loop)
        self._most_runs *= self.trips[loop][1] if isinstance(loop, ir.For) else math.inf
        self.block(loop.body, facts)
        self._top, self._most_runs = outer

    def _workgroups(self, launch: ir.Workgroups, facts: Facts) -> None:
        for counter, extent in zip(launch.counters, launch.extents, strict=True):
            facts.confine(counter, 0, facts.span(extent)[1] - 1)
            facts.require(facts.exact(extent).minus(facts.exact(counter), 1))
        self.block(launch.body, facts)

    def _branch(self, branch: ir.If, facts: Facts) -> None:
        arms = ((branch.then, True), (branch.otherwise, False))
        ends: list[dict[ir.Var, Interval]] = []
        for arm, holds in arms:
            inside = facts
            if arm:
                inside = facts.fork()
                inside.assume(branch.condition, holds)
                self.block(arm, inside)
            if inside.reachable and not ir.ends_in_jump(arm):
                ends.append(inside.variables)
        facts.variables = {
            var: (min(low, ends[-1][var][0]), max(high, ends[-1][var][1]))
            for var, (low, high) in (ends[0].items() if ends else ())
            if var in ends[-1]
        }
        for arm, holds in arms:
            if ir.ends_in_jump(arm):
                facts.assume(branch.condition, not holds)

    def _access(self, access: ir.Access, facts: Facts) -> None:
        if isinstance(access, ir.Load) and access.storage is ir.U8:
            facts.confine(access, 0, 255)
        top = None if isinstance(access, ir.Store) and access.reserved else self._top
        if top and not top.conflict and access.buffer in top.effects.written:
            counters = [self._counters[axis] for axis in top.nest]
            self._footprints[access] = Footprint(access, facts, counters)

    def _bound(self, bound: ir.Bound, facts: Facts) -> None:
        index, extent = facts.exact(bound.index), facts.exact(bound.extent)
        low, high = facts.bounds(index)
        if low >= 0:
            room = extent.minus(index, 1)
            facts.define(bound, index)
            if facts.bounds(room)[0] < 0:
                self.doubts.add((bound, "too_high"))
                facts.require(room)
        elif high < 0:
            facts.define(bound, index.plus(extent))
            self.doubts.add((bound, "from_end" if facts.bounds(index.plus(extent))[0] >= 0 else "either"))
        else:
            fits = min(facts.bounds(index.plus(extent))[0], facts.bounds(extent.minus(index, 1))[0]) >= 0
            self.doubts.add((bound, "any_sign" if fits else "either"))
            self._mixed_signs.add(bound)
            facts.confine(bound, 0, facts.bounds(extent)[1] - 1)

    def _enter(self, loop: ir.For, facts: Facts) -> None:
        start, step = facts.exact(loop.start), facts.exact(loop.step)
        counter = self._counters[loop] = ir.Slot("trip", ir.U64)
        if step.terms or not step.constant:
            ends = (*facts.span(loop.start), *facts.span(loop.stop))
            self.trips[loop] = (0, max(ends) - min(ends))
            # The index still tells iterations apart, so it serves as the counter.
            self._counters[loop] = loop.index
            facts.confine(loop.index, min(ends), max(ends))
            if facts.bounds(step)[0] >= 0:
                facts.require(facts.exact(loop.index).minus(start))
                facts.require(facts.exact(loop.stop).minus(facts.exact(loop.index), 1))
            return
        direction, stride = (1, step.constant) if step.constant > 0 else (-1, -step.constant)
        stops = [loop.stop]
        if ir.is_op(loop.stop, "min" if direction > 0 else "max"):
            stops += loop.stop.args
        distances = [facts.exact(stop).minus(start).times(direction) for stop in stops]
        fewest = -(-facts.bounds(distances[0])[0] // stride)
        most = min(-(-facts.bounds(distance)[1] // stride) for distance in distances)
        self.trips[loop] = (max(fewest, 0), max(most, 0))
        facts.confine(counter, 0, most - 1)
        facts.define(loop.index, start.plus(Linear(0, {counter: step.constant})))
        for distance in distances:
            facts.require(distance.minus(Linear(1, {counter: stride})))

    def judge(self, top: TopLoop) -> ParallelSchedule | Conflict:
        if top.conflict:
            return top.conflict
        deepest = top.declared_axes if top.loop.mode == "assumed" else len(top.nest)
        outcomes: list[ParallelSchedule] = []
        for axes in range(deepest, top.declared_axes - 1, -1):
            outcome = self._try(top, axes)
            if isinstance(outcome, ParallelSchedule):
                outcomes.append(outcome)
                # Fewer axes can spare a scatter its atomics, but only where the fold's order cannot show.
                if not outcome.scattered or not all(fold.any_order for fold in top.folds):
                    break
        if not outcomes:
            return outcome
        if conflict := speculation_conflict(top, self.trips, self.extents):
            return conflict
        best = min(outcomes, key=lambda spread: len(spread.scattered))
        trips = [self.trips.get(axis, (0, 0)) for axis in top.nest[: best.axes]]
        if (size := math.prod(fewest for fewest, _ in trips)) > MAX_ELEMENTS:
            raise ValueError(
                describe(
                    f"this loop has {size:,} iterations, and an index space holds at most {MAX_ELEMENTS:,}",
                    top.loop.span,
                    "Split the work over several calls, or give each iteration an inner loop.",
                )
            )
        return best._replace(may_overflow=math.prod(most for _, most in trips) > MAX_ELEMENTS)

    def _try(self, top: TopLoop, axes: int) -> ParallelSchedule | Conflict:
        scatters: dict[ir.Store, Scatter] = {}
        for buffer in top.shared:
            outcome = self._scatters(top, buffer, axes) if buffer in top.effects.written else {}
            if isinstance(outcome, Conflict):
                return outcome
            scatters |= outcome
        return ParallelSchedule(axes, frozenset(scatters.items()))

    def _scatters(self, top: TopLoop, buffer: ir.Buffer, axes: int) -> dict[ir.Store, Scatter] | Conflict:
        """The stores to a buffer that must be atomic updates, if that is enough to avoid every race."""
        accesses = top.effects.accesses[buffer]
        remaining = [self._footprints[each] for each in accesses if each in self._footprints]
        if not remaining:
            return {}
        counters = [self._counters[axis] for axis in top.nest[:axes]]
        varying = top.varying.union(self._counters.values())
        unknowns = {unknown for footprint in remaining for unknown in footprint.intervals}
        uniform = {unknown for unknown in unknowns if varying.isdisjoint(ir.leaves([unknown]))}
        # A scatter beside other uses of its array never moves a float sum from left to right into tree order.
        is_declared = top.loop.mode != "range" and axes == top.declared_axes
        keeps_order = is_declared or all(fold.any_order for fold in top.folds)
        found: dict[ir.Store, Scatter] = {}
        while collision := next(collisions(remaining, counters, uniform), None):
            # A buffer that is only updated, and in one way, lets each worker collect its updates in private.
            if whole := top.scatters(accesses):
                return whole
            region = region_of(collision[0], remaining)
            if keeps_order and (updates := top.scatters([each.access for each in region])):
                found |= updates
            elif top.loop.mode != "assumed":
                rise = all(self._counters[axis] is not axis.index for axis in top.nest[:axes])
                return top.diagnosis.shared_memory(Region(region, counters, uniform, rise), self._mixed_signs)
            remaining = [each for each in remaining if each not in region]
        return found
