"""Whether two accesses, made by different iterations, can touch the same scalar."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from treadle import ir
from treadle.compiler.analysis.effects import writes
from treadle.compiler.analysis.ranges import Facts, Interval, Linear
from treadle.compiler.analysis.systems import Row, is_unsolvable
from treadle.symbolic import gcd


class Footprint:
    """Where one access may go: a form for each axis, and one for the offset within the element."""

    def __init__(self, access: ir.Access, facts: Facts, counters: Collection[ir.Value]) -> None:
        self.access = access
        self.forms = [facts.exact(value) for value in (*access.indices, access.offset)]
        self.spans = [facts.bounds(form) for form in self.forms]
        unknowns = [*counters, *(unknown for form in self.forms for unknown in form.terms)]
        self.not_zero = facts.not_zero
        unknowns += (unknown for form in self.not_zero for unknown in form.terms)
        self.constraints = facts.constraints_on(unknowns)
        unknowns += (unknown for form, _ in self.constraints for unknown in form.terms)
        self.intervals = {unknown: facts.bounds(Linear(0, {unknown: 1})) for unknown in unknowns}


def may_collide(
    a: Footprint, b: Footprint, counters: Collection[ir.Value], uniform: Collection[ir.Value]
) -> bool:
    """Iterations differ in some of `counters`, and agree in all of `uniform`."""
    return _intervals_allow(a, b, counters, uniform) and _constraints_allow(a, b, counters, uniform)


def may_precede(
    a: Footprint, b: Footprint, counters: Sequence[ir.Value], uniform: Collection[ir.Value], *, or_tie: bool
) -> bool:
    """Whether `a` may touch a scalar in an earlier iteration than `b` does, or with `or_tie` in the same.

    The counters rise from one iteration to the next, the last of them fastest.
    """
    if _are_apart(a, b):
        return False
    system = _SamePlace(a, b, uniform)
    zero = list(system.zero)
    for counter in counters:
        trip = Linear(0, {counter: 1})
        ahead = (trip, "b", 1), (trip, "a", -1)
        if not is_unsolvable(zero, [*system.not_negative, system.row(-1, *ahead)]):
            return True
        zero.append(system.row(0, *ahead))
    return or_tie and not is_unsolvable(zero, system.not_negative)


def region_of(seed: Footprint, footprints: Sequence[Footprint]) -> list[Footprint]:
    """Those that overlap the seed, directly or through others. The rest use other fields or columns."""
    reached = [seed]
    for each in reached:
        reached += [other for other in footprints if other not in reached and not _are_apart(each, other)]
    return [each for each in footprints if each in reached]


def collisions(
    footprints: Sequence[Footprint], counters: Collection[ir.Value], uniform: Collection[ir.Value]
) -> Iterator[tuple[Footprint, Footprint]]:
    """Each write, with each access by which another iteration may touch the same scalar."""
    for write in footprints:
        for other in footprints if writes(write.access) else ():
            atomic = isinstance(write.access, ir.Atomic) and isinstance(other.access, ir.Atomic)
            if not atomic and may_collide(write, other, counters, uniform):
                yield write, other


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
                (Linear(-low, {each: 1}), high - low) for each, (low, high) in footprint.intervals.items()
            ]
            for form, limit in (*footprint.constraints, *intervals):
                (self.zero if limit == 0 else self.not_negative).append(self.row(0, (form, side, 1)))
                if limit:
                    self.not_negative.append(self.row(limit, (form, side, -1)))

    def row(self, constant: int, *forms: tuple[Linear, str, int]) -> Row:
        """The sum of a constant and of forms, each with its side and its sign."""
        made: Row = {None: constant}
        for form, side, sign in forms:
            made[None] += sign * form.constant
            for unknown, coefficient in form.terms.items():
                key = (unknown, "both" if unknown in self._uniform else side)
                made[key] = made.get(key, 0) + sign * coefficient
        return made

    def must_be_zero(self, *forms: tuple[Linear, str, int]) -> bool:
        negated = [(form, side, -sign) for form, side, sign in forms]
        return all(
            is_unsolvable(self.zero, [*self.not_negative, self.row(-1, *each)]) for each in (forms, negated)
        )


def _constraints_allow(
    a: Footprint, b: Footprint, counters: Collection[ir.Value], uniform: Collection[ir.Value]
) -> bool:
    """The slower test, which sees through `d[i, j]` beside `d[j, i]`, or `a[i // w, i % w]`."""
    system = _SamePlace(a, b, uniform)
    trips = [Linear(0, {counter: 1}) for counter in counters]
    return not (
        all(system.must_be_zero((trip, "a", 1), (trip, "b", -1)) for trip in trips)
        or any(system.must_be_zero((form, "a", 1)) for form in a.not_zero)
        or any(system.must_be_zero((form, "b", 1)) for form in b.not_zero)
    )


def _intervals_allow(
    a: Footprint, b: Footprint, counters: Collection[ir.Value], uniform: Collection[ir.Value]
) -> bool:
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
        intervals[unknown, "a-b"] = (0, 0) if unknown in uniform else (low - other_high, high - other_low)

    equations = [_equation(left, right, intervals) for left, right in zip(a.forms, b.forms, strict=True)]
    for _ in range(1 + sum(len(terms) for _, terms in equations)):
        before = dict(intervals)
        if not all(_narrow(constant, terms, intervals) for constant, terms in equations):
            return False
        if intervals == before:
            break
    return any(intervals[counter, "a-b"] != (0, 0) for counter in counters)


_Terms = dict[tuple[ir.Value, str], int]


def _equation(
    left: Linear, right: Linear, intervals: dict[tuple[ir.Value, str], Interval]
) -> tuple[int, _Terms]:
    """`left - right` as a constant and terms, in differences of unknowns wherever that is possible."""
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
    """Tightens `intervals` to what `constant + terms == 0` allows. False if it has no solution."""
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
        low, high = (
            max(-(-low // coefficient), intervals[key][0]),
            min(high // coefficient, intervals[key][1]),
        )
        if low > high:
            return False
        intervals[key] = (low, high)
    return True
