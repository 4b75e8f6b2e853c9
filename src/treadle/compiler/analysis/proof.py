"""The proof for one call: which loops are parallel, and which indices and checks cannot fail.

It runs on the call's actual extents and integers, so that `a[i*w + j]` is a linear form. Those numbers are
`SymInt`s, and so the result holds for every call that satisfies the guards that `Known` has collected.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from treadle import ir
from treadle.compiler.analysis.conflicts import Conflict
from treadle.compiler.analysis.dependences import Dependences
from treadle.compiler.analysis.effects import Effects, sources
from treadle.compiler.analysis.folds import Scatter
from treadle.compiler.analysis.known import Known
from treadle.compiler.analysis.liveness import Liveness
from treadle.compiler.analysis.loops import TopLoop, top_level_loops
from treadle.compiler.analysis.overlap import Footprint, Iterations, region_of
from treadle.compiler.analysis.ranges import UNDERSTOOD, Facts, Interval, LinearForm
from treadle.compiler.analysis.speculation import speculation_conflict
from treadle.compiler.analysis.variables import Observer, invariant_ranges
from treadle.errors import describe
from treadle.ir.types import MAX_ELEMENTS

BoundsCheck = Literal["from_end", "any_sign", "too_high", "either"]
"""What an index still needs. "from_end" is always negative and in range, and "any_sign" is in range but may
have either sign. "too_high" is not negative but must be checked, and "either" may fail at both ends."""


class ParallelSchedule(NamedTuple):
    """How a loop runs in parallel."""

    axes: int
    """How many loops of its nest, from the outermost, form the index space."""
    scatters: frozenset[tuple[ir.Store, Scatter]] = frozenset()
    """The stores that must be atomic updates."""
    may_overflow: bool = False
    """Whether its size is known only as it starts, and might exceed `MAX_ELEMENTS`."""

    @property
    def is_exact(self) -> bool:
        return any(scatter.operator == "sum" for _, scatter in self.scatters)

    @property
    def scattered(self) -> set[ir.Buffer]:
        return {store.buffer for store, _ in self.scatters}


class ProofResult(NamedTuple):
    loops: tuple[tuple[TopLoop, ParallelSchedule | Conflict], ...]
    """The outcome for each of `Prover.loops`. After a loop that runs in order come those inside it."""
    checks: frozenset[tuple[ir.Statement, BoundsCheck]]
    """The `Bound`s and `Check`s that are not proved needless."""


class Prover:
    """Holds the part of a function's proof that is the same for all its calls."""

    def __init__(self, function: ir.Function) -> None:
        self.function = function
        self.liveness, self.effects = Liveness(function.body, function.results), Effects(function.body)
        self.loops = [TopLoop(loop, self.liveness) for loop in top_level_loops(function.body)]
        indices = [statement.index for statement in ir.walk(function.body) if isinstance(statement, ir.Bound)]
        self.indexing = sources(indices, function.body)
        """What indices are computed from. Only for these variables is the range followed through the code."""
        self.relevant = _relevant(function)
        """The parameters whose values a proof, or the size of a loop, may depend on."""

    def prove(self, known: Known, *, trust_checks: bool = True) -> ProofResult:
        """Proves one call. Without `trust_checks`, the result holds even after a `Bound` has failed."""
        outcomes: dict[TopLoop, ParallelSchedule | Conflict] = {}
        checks = self._judge(self.loops, known, trust_checks, outcomes).checks
        level = self.loops
        while level := [x for top in level if isinstance(outcomes[top], Conflict) for x in top.inner]:
            self._judge(level, known, trust_checks, outcomes)

        def in_order(tops: list[TopLoop]) -> Iterator[tuple[TopLoop, ParallelSchedule | Conflict]]:
            for top in tops:
                yield top, outcomes[top]
                yield from in_order(top.inner if isinstance(outcomes[top], Conflict) else [])

        return ProofResult(tuple(in_order(self.loops)), frozenset(checks.items()))

    def _judge(
        self, tops: list[TopLoop], known: Known, trust_checks: bool, outcomes: dict[TopLoop, Any]
    ) -> RangeWalk:
        """Adds the outcomes of some loops, none of which is inside another."""
        walk_with = functools.partial(RangeWalk, self, known, trust_checks=trust_checks, tops=tops)
        walk = walk_with({})
        outcomes.update({top: walk.judge(top) for top in tops})
        if failed := [top for top in tops if isinstance(outcomes[top], Conflict) and not top.conflict]:
            # Knowing that a counter is never negative may settle a race. It must drop no check, because after
            # a failure the variables hold anything.
            limits = {var: (0, var.type.highest) for var in self.effects.assigned if var.type.is_int}
            ranges = invariant_ranges(walk_with, limits, self.loops_around, lambda _, step: step[0] >= 0)
            second = walk_with(ranges)
            second.trips = walk.trips
            outcomes.update({top: second.judge(top) for top in failed})
        return walk

    @functools.cached_property
    def loops_around(self) -> Callable[[ir.Statement], list[ir.Statement]]:
        return Dependences(self.function.body, self.effects).loops_around


def _relevant(function: ir.Function) -> tuple[ir.Param, ...]:
    """Returns the parameters that indices, loop bounds and checks depend on, unlike a seed or a threshold."""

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
    sized = [each for each in statements if isinstance(each, (ir.Bound, ir.For, ir.Parallel))]
    places = [index for each in statements if isinstance(each, ir.Access) for index in each.indices]
    checked = [each.condition for each in statements if isinstance(each, ir.Check)]
    found = reach([*checked, *places, *(value for each in sized for value in ir.inputs(each))])
    indexing = {value for value in found if not value.args and not value.static}
    for statement in statements:
        if isinstance(statement, ir.If) and not indexing.isdisjoint(compared := reach([statement.condition])):
            found |= compared
    found.update(extent for buffer in function.buffers for extent in buffer.shape)
    return tuple(param for param in function.params if param in found)


def _forget_assigned(compound: ir.Statement, facts: Facts) -> None:
    for statement in ir.walk([compound]) if facts.variables else ():
        if isinstance(statement, ir.Set):
            facts.variables.pop(statement.var, None)


def _is_transparent(value: ir.Op) -> bool:
    understood = value.name in UNDERSTOOD or value.type is ir.BOOL
    return understood and not any(arg.type.is_float for arg in value.args)


class RangeWalk:
    """One pass over a function, which supposes that some variables lie in the given ranges.

    It shows the observer each statement that can be reached, with the facts there.
    """

    def __init__(
        self,
        prover: Prover,
        known: Known,
        ranges: Mapping[ir.Var, Interval],
        observer: Observer = lambda statement, facts: None,
        *,
        trust_checks: bool = True,
        tops: Sequence[TopLoop] = (),
    ) -> None:
        self._indexing, self._ranges = prover.indexing, ranges
        self._observer, self._trust_checks = observer, trust_checks
        self._tops = {top.loop: top for top in tops}
        self._top: TopLoop | None = None
        self._counters: dict[ir.For, ir.Slot] = {}
        self._footprints: dict[ir.Access, Footprint] = {}
        self._mixed_signs: set[ir.Value] = set()
        self.trips: dict[ir.Statement, Interval] = {}
        self.checks: dict[ir.Statement, BoundsCheck] = {}
        facts = Facts(known)
        extents = [extent for buffer in prover.function.buffers for extent in buffer.shape]
        self._extents = [number for number in map(known.number, extents) if number is not None]
        for extent in extents:
            facts.confine(extent, 0, MAX_ELEMENTS)
        self.block(prover.function.body, facts)
        observer(None, facts)

    def block(self, block: ir.Block, facts: Facts) -> None:
        """A statement that cannot be reached needs no check and has no footprint."""
        for statement in block:
            if not facts.reachable:
                return
            self._observer(statement, facts)
            if isinstance(statement, ir.Bound):
                self._bound(statement, facts if self._trust_checks else facts.fork())
            elif isinstance(statement, ir.Check):
                if not facts.decide(statement.condition):
                    self.checks[statement] = "either"
                    facts.assume(statement.condition, True)
            elif isinstance(statement, ir.Access):
                self._access(statement, facts)
            elif isinstance(statement, ir.Set):
                if statement.var in self._indexing and statement.var.type.is_int:
                    facts.variables[statement.var] = facts.span(statement.value)
            elif isinstance(statement, ir.Get):
                for ranges in (self._ranges, facts.variables):
                    if statement.var in ranges:
                        facts.confine(statement, *ranges[statement.var])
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
        if isinstance(loop, ir.For):
            self._enter(loop, facts)
        outer, self._top = self._top, self._top or self._tops.get(loop)
        self.block(loop.body, facts)
        self._top = outer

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
        if top and not (top.conflict or top.is_array_statement) and access.buffer in top.effects.written:
            counters = [self._counters[axis] for axis in top.nest]
            self._footprints[access] = Footprint.of(access, facts, counters)

    def _bound(self, bound: ir.Bound, facts: Facts) -> None:
        index, extent = facts.exact(bound.index), facts.exact(bound.extent)
        low, high = facts.bounds(index)
        if low >= 0:
            room = extent.minus(index, 1)
            facts.define(bound, index)
            if facts.bounds(room)[0] < 0:
                self.checks[bound] = "too_high"
                facts.require(room)
        elif high < 0:
            facts.define(bound, index.plus(extent))
            self.checks[bound] = "from_end" if facts.bounds(index.plus(extent))[0] >= 0 else "either"
        else:
            fits = min(facts.bounds(index.plus(extent))[0], facts.bounds(extent.minus(index, 1))[0]) >= 0
            self.checks[bound] = "any_sign" if fits else "either"
            self._mixed_signs.add(bound)
            facts.confine(bound, 0, facts.bounds(extent)[1] - 1)

    def _enter(self, loop: ir.For, facts: Facts) -> None:
        """Defines a loop's index in terms of its trip number, and notes how many trips it can make."""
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
        facts.define(loop.index, start.plus(LinearForm(0, {counter: step.constant})))
        for distance in distances:
            facts.require(distance.minus(LinearForm(1, {counter: stride})))

    def judge(self, top: TopLoop) -> ParallelSchedule | Conflict:
        """Returns the schedule with the most axes that has no race, or the conflict that prevents one."""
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
        if conflict := speculation_conflict(top, self.trips, self._extents):
            return conflict
        best = min(outcomes, key=lambda each: len(each.scattered))
        trips = [self.trips.get(axis, (0, 0)) for axis in top.nest[: best.axes]]
        if (size := math.prod(fewest for fewest, _ in trips)) > MAX_ELEMENTS:
            message = f"this loop has {size:,} iterations, and an index space holds at most {MAX_ELEMENTS:,}"
            remedy = "Split the work over several calls, or give each iteration an inner loop."
            if top.outer:
                return Conflict(message, None, remedy, is_race=False)
            raise ValueError(describe(message, top.loop.span, remedy))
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
        """Returns the stores to a buffer that must be atomic updates, if that avoids every race."""
        accesses = top.effects.accesses[buffer]
        remaining = [self._footprints[each] for each in accesses if each in self._footprints]
        if not remaining:
            return {}
        counters = [self._counters[axis] for axis in top.nest[:axes]]
        varying = top.varying.union(self._counters.values())
        unknowns = {unknown for footprint in remaining for unknown in footprint.intervals}
        uniform = {unknown for unknown in unknowns if varying.isdisjoint(ir.leaves([unknown]))}
        # A scatter beside other uses of its array never moves a float sum from left to right into tree order.
        is_declared = top.loop.mode not in ("range", "quiet") and axes == top.declared_axes
        keeps_order = is_declared or all(fold.any_order for fold in top.folds)
        exact = is_declared and top.is_exact
        found: dict[ir.Store, Scatter] = {}
        rise = all(axis.index is not self._counters[axis] for axis in top.nest[:axes])
        iterations = Iterations(counters, uniform, rise)
        while collision := iterations.first_collision(remaining):
            # A buffer that is only updated, and in one way, lets each worker collect its updates in private.
            if whole := top.scatters(accesses):
                return whole
            region, remaining = region_of(collision[0], remaining)
            if keeps_order and (updates := top.scatters([each.access for each in region], exact=exact)):
                found |= updates
            elif top.loop.mode != "assumed":
                return top.diagnosis.shared_memory(region, iterations, self._mixed_signs)
        return found
