"""Decides whether two accesses, made by different iterations, can touch the same scalar."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from treadle import ir
from treadle.compiler.analysis.ranges import Facts, Interval, LinearForm, hull
from treadle.compiler.analysis.systems import Row, is_unsolvable
from treadle.symbolic import gcd

_FEW = 8
"""More accesses than this are first compared as one, which keeps the work in line with their number."""


@dataclass(eq=False)
class Footprint:
    """The places that one access may touch."""

    access: ir.Access
    forms: list[LinearForm]
    """The address as linear forms: one for each axis, and one for the offset within the element."""
    spans: list[Interval]
    intervals: dict[ir.Value, Interval]
    """The range of each unknown, the loops' counters among them."""
    constraints: Sequence[tuple[LinearForm, int | None]] = ()
    not_zero: Sequence[LinearForm] = ()

    @classmethod
    def of(cls, access: ir.Access, facts: Facts, counters: Collection[ir.Value]) -> Footprint:
        forms = [facts.exact(value) for value in (*access.indices, access.offset)]
        unknowns = [*counters, *(unknown for form in (*forms, *facts.not_zero) for unknown in form.terms)]
        constraints = facts.constraints_on(unknowns)
        unknowns += (unknown for form, _ in constraints for unknown in form.terms)
        intervals = {unknown: facts.bounds(LinearForm(0, {unknown: 1})) for unknown in unknowns}
        return cls(access, forms, list(map(facts.bounds, forms)), intervals, constraints, facts.not_zero)


def _hull(footprints: Sequence[Footprint]) -> Footprint:
    """Returns a footprint that covers all of these. What differs among their forms becomes a new unknown."""
    first = footprints[0]
    intervals = {
        unknown: hull(end for each in footprints for end in each.intervals[unknown])
        for unknown in first.intervals
        if all(unknown in each.intervals for each in footprints)
    }
    spans = [hull(end for each in footprints for end in each.spans[axis]) for axis in range(len(first.forms))]
    forms = []
    for axis, form in enumerate(first.forms):
        rest = ir.Slot("rest", ir.I64)
        is_shared = all(each.forms[axis].terms == form.terms for each in footprints)
        intervals[rest] = hull(each.forms[axis].constant for each in footprints) if is_shared else spans[axis]
        forms.append(LinearForm(0, {**(form.terms if is_shared else {}), rest: 1}))
    return Footprint(first.access, forms, spans, intervals)


def _near(
    left: Sequence[Footprint], right: Sequence[Footprint], may_meet: Callable[[Footprint, Footprint], bool]
) -> Iterable[Footprint]:
    """Returns `left`, less any for which `may_meet` is false with all of `right` at once."""
    whole = _hull(right) if len(right) > _FEW else None
    return (each for each in left if whole is None or may_meet(each, whole))


class Iterations(NamedTuple):
    """Any two iterations of a loop differ in some of `counters`, and agree in all of `uniform`."""

    counters: Sequence[ir.Value]
    uniform: Collection[ir.Value]
    counters_rise: bool
    """False if a step is known only at run time, so that the order of the iterations is not known."""

    def collisions(
        self, left: Sequence[Footprint], right: Sequence[Footprint]
    ) -> Iterator[tuple[Footprint, Footprint]]:
        """Pairs each of `left` with the first of `right` that may touch its scalar in another iteration."""
        for a in _near(left, right, self._intervals_allow):
            for b in right:
                are_atomic = isinstance(a.access, ir.Atomic) and isinstance(b.access, ir.Atomic)
                if not are_atomic and self._intervals_allow(a, b) and self._constraints_allow(a, b):
                    yield a, b
                    break

    def first_collision(self, footprints: Sequence[Footprint]) -> tuple[Footprint, Footprint] | None:
        return next(self.collisions([each for each in footprints if each.access.writes], footprints), None)

    def may_precede(
        self, earlier: Sequence[Footprint], later: Sequence[Footprint], runs_before: Callable[..., bool]
    ) -> bool:
        """Returns whether one of `earlier` may touch a scalar before one of `later` does."""
        return not self.counters_rise or any(
            self._may_precede(a, b, or_tie=runs_before(a.access, b.access))
            for a in _near(earlier, later, self._may_precede)
            for b in later
        )

    def _may_precede(self, a: Footprint, b: Footprint, *, or_tie: bool = True) -> bool:
        if _are_apart(a, b):
            return False
        system = _SamePlace(a, b, self.uniform)
        zero = list(system.zero)
        for counter in self.counters:
            trip = LinearForm(0, {counter: 1})
            ahead = (trip, "b", 1), (trip, "a", -1)
            if not is_unsolvable(zero, [*system.not_negative, system.row(-1, *ahead)]):
                return True
            zero.append(system.row(0, *ahead))
        return or_tie and not is_unsolvable(zero, system.not_negative)

    def _constraints_allow(self, a: Footprint, b: Footprint) -> bool:
        """The slower test, which sees through `d[i, j]` beside `d[j, i]`, or `a[i // w, i % w]`."""
        system = _SamePlace(a, b, self.uniform)
        trips = [LinearForm(0, {counter: 1}) for counter in self.counters]
        return not (
            all(system.must_be_zero((trip, "a", 1), (trip, "b", -1)) for trip in trips)
            or any(system.must_be_zero((form, "a", 1)) for form in a.not_zero)
            or any(system.must_be_zero((form, "b", 1)) for form in b.not_zero)
        )

    def _intervals_allow(self, a: Footprint, b: Footprint) -> bool:
        """The quick test, which is enough for most loops.

        Equal addresses give one equation for each axis. Narrowing the unknowns' intervals through those
        either shows that there is no solution, or that every counter is the same in both iterations.
        """
        if _are_apart(a, b):
            return False
        intervals: dict[tuple[ir.Value, str], Interval] = {}
        for side, footprint in (("a", a), ("b", b)):
            intervals.update({(unknown, side): interval for unknown, interval in footprint.intervals.items()})
        for unknown in a.intervals.keys() & b.intervals.keys():
            (low, high), (other_low, other_high) = a.intervals[unknown], b.intervals[unknown]
            is_uniform = unknown in self.uniform
            intervals[unknown, "a-b"] = (0, 0) if is_uniform else (low - other_high, high - other_low)

        equations = [_equation(left, right, intervals) for left, right in zip(a.forms, b.forms, strict=True)]
        for _ in range(1 + sum(len(terms) for _, terms in equations)):
            before = dict(intervals)
            if not all(_narrow(constant, terms, intervals) for constant, terms in equations):
                return False
            if intervals == before:
                break
        return any(intervals[counter, "a-b"] != (0, 0) for counter in self.counters)


def region_of(seed: Footprint, footprints: list[Footprint]) -> tuple[list[Footprint], list[Footprint]]:
    """Splits footprints into those that overlap the seed, even through others, and those that do not."""
    reached, rest = [seed], [each for each in footprints if each is not seed]
    for each in reached:
        if near := dict.fromkeys(other for other in rest if not _are_apart(each, other)):
            reached += near
            rest = [other for other in rest if other not in near]
    outside = set(rest)
    return [each for each in footprints if each not in outside], rest


def _are_apart(a: Footprint, b: Footprint) -> bool:
    return any(
        high < other_low or other_high < low
        for (low, high), (other_low, other_high) in zip(a.spans, b.spans, strict=True)
    )


class _SamePlace:
    """The linear constraints under which two accesses, on sides "a" and "b", touch the same scalar."""

    def __init__(self, a: Footprint, b: Footprint, uniform: Collection[ir.Value]) -> None:
        self._uniform = uniform
        pairs = zip(a.forms, b.forms, strict=True)
        self.zero = [self.row(0, (left, "a", 1), (right, "b", -1)) for left, right in pairs]
        self.not_negative: list[Row] = []
        for side, footprint in (("a", a), ("b", b)):
            intervals = [
                (LinearForm(-low, {each: 1}), high - low) for each, (low, high) in footprint.intervals.items()
            ]
            for form, limit in (*footprint.constraints, *intervals):
                (self.zero if limit == 0 else self.not_negative).append(self.row(0, (form, side, 1)))
                if limit:
                    self.not_negative.append(self.row(limit, (form, side, -1)))

    def row(self, constant: int, *forms: tuple[LinearForm, str, int]) -> Row:
        """Returns the sum of a constant and of forms, each with its side and its sign."""
        made: Row = {None: constant}
        for form, side, sign in forms:
            made[None] += sign * form.constant
            for unknown, coefficient in form.terms.items():
                key = (unknown, "both" if unknown in self._uniform else side)
                made[key] = made.get(key, 0) + sign * coefficient
        return made

    def must_be_zero(self, *forms: tuple[LinearForm, str, int]) -> bool:
        negated = [(form, side, -sign) for form, side, sign in forms]
        return all(
            is_unsolvable(self.zero, [*self.not_negative, self.row(-1, *each)]) for each in (forms, negated)
        )


_Terms = dict[tuple[ir.Value, str], int]


def _equation(
    left: LinearForm, right: LinearForm, intervals: dict[tuple[ir.Value, str], Interval]
) -> tuple[int, _Terms]:
    """Returns `left - right` as a constant and terms, in differences of unknowns wherever possible."""
    constant = left.constant - right.constant
    terms: _Terms = {}
    for unknown in {**left.terms, **right.terms}:
        ours, theirs = left.terms.get(unknown, 0), right.terms.get(unknown, 0)
        shared = (unknown, "a-b") in intervals
        if ours == theirs:
            terms[unknown, "a-b"] = ours
        elif shared and (pinned := intervals[unknown, "a"])[0] == pinned[1]:
            terms[unknown, "a-b"] = theirs
            constant += (ours - theirs) * pinned[0]
        elif shared and (pinned := intervals[unknown, "b"])[0] == pinned[1]:
            terms[unknown, "a-b"] = ours
            constant += (ours - theirs) * pinned[0]
        else:
            terms[unknown, "a"], terms[unknown, "b"] = ours, -theirs
    return constant, {key: coefficient for key, coefficient in terms.items() if coefficient}


def _narrow(constant: int, terms: _Terms, intervals: dict[tuple[ir.Value, str], Interval]) -> bool:
    """Tightens `intervals` to what `constant + terms == 0` allows. Returns whether it may have a solution."""
    free = {key: coefficient for key, coefficient in terms.items() if intervals[key][0] != intervals[key][1]}
    constant += sum(coefficient * intervals[key][0] for key, coefficient in terms.items() if key not in free)
    if not free:
        return constant == 0
    if constant % gcd(*free.values()):
        return False
    for key, coefficient in free.items():
        others = [(c, intervals[other]) for other, c in free.items() if other != key]
        low = -constant - sum(c * interval[c > 0] for c, interval in others)
        high = -constant - sum(c * interval[c < 0] for c, interval in others)
        if coefficient < 0:
            low, high, coefficient = -high, -low, -coefficient
        low = max(-(-low // coefficient), intervals[key][0])
        high = min(high // coefficient, intervals[key][1])
        if low > high:
            return False
        intervals[key] = (low, high)
    return True
