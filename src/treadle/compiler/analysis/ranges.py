"""Describes integer values as linear forms with bounds, from a call's numbers and the comparisons in force.

Any constant, coefficient or bound here may be a `SymInt`, so none of them may be hashed or given to `int`.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping

from treadle import ir
from treadle.compiler.analysis.known import Known

Interval = tuple[int, int]

_MAX_DEPTH = 24
"""Deeper values are unknowns. This bounds the work and the depth of Python's recursion."""
_MAX_RELATIONS = 12
"""Older relations are forgotten, so that a statement costs the same however many branches precede it."""

_LINEAR = ("add", "sub", "neg", "mul", "shl")
_BITWISE = ("shr", "and", "or", "xor", "popcount", "clz")
UNDERSTOOD = frozenset([*_LINEAR, *_BITWISE, "min", "max", "abs", "floordiv", "mod", "select", "cast"])
"""The integer operations whose operands say something about their result."""


def range_of(type: ir.ScalarType) -> Interval:
    return type.lowest, type.highest


def is_within(inner: Interval, outer: Interval) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


class LinearForm:
    """`constant + sum(coefficient * unknown)`. An unknown is a value, or a loop's trip number."""

    __slots__ = ("constant", "terms")

    def __init__(self, constant: int, terms: Mapping[ir.Value, int] | None = None) -> None:
        self.constant = constant
        self.terms = terms or {}

    def plus(self, other: LinearForm, times: int = 1) -> LinearForm:
        terms = dict(self.terms)
        for unknown, coefficient in other.terms.items():
            terms[unknown] = terms.get(unknown, 0) + times * coefficient
            if not terms[unknown]:
                del terms[unknown]
        return LinearForm(self.constant + times * other.constant, terms)

    def minus(self, other: LinearForm, less: int = 0) -> LinearForm:
        return self.plus(other, -1).plus(LinearForm(-less))

    def times(self, factor: int) -> LinearForm:
        return LinearForm(0).plus(self, factor) if factor else LinearForm(0)


class Facts:
    """What is known at one point of a function. `fork` gives the facts for a nested block."""

    def __init__(self, known: Known) -> None:
        self._known = known
        self._forms: dict[ir.Value, LinearForm] = {}
        self._intervals: dict[ir.Value, Interval] = {}
        self._relations: tuple[LinearForm, ...] = ()
        """Forms with several unknowns that are not negative."""
        self.not_zero: tuple[LinearForm, ...] = ()
        self._origins: dict[ir.Value, tuple[LinearForm, int]] = {}
        """For a quotient or a remainder: a form, between 0 and a limit, that ties it to its dividend."""
        self.variables: dict[ir.Var, Interval] = {}
        """What the integer variables hold here, for those of which something is known."""
        self.reachable = True

    def fork(self) -> Facts:
        other = copy.copy(self)
        other._forms, other._intervals = self._forms.copy(), self._intervals.copy()
        other._origins, other.variables = self._origins.copy(), self.variables.copy()
        return other

    def define(self, value: ir.Value, form: LinearForm) -> None:
        self._forms[value] = form

    def confine(self, unknown: ir.Value, low: int, high: int) -> None:
        old_low, old_high = self.interval(unknown)
        low, high = max(low, old_low), min(high, old_high)
        self._intervals[unknown] = (low, max(low, high))
        self.reachable &= low <= high

    def interval(self, unknown: ir.Value) -> Interval:
        return self._intervals.get(unknown) or range_of(unknown.type)

    def constraints_on(self, unknowns: Iterable[ir.Value]) -> list[tuple[LinearForm, int | None]]:
        """Returns the forms that tie these unknowns to others. Each lies between 0 and its limit, if any."""
        given = dict.fromkeys(unknowns)
        found: list[tuple[LinearForm, int | None]] = [
            (form, None) for form in self._relations if not given.keys().isdisjoint(form.terms)
        ]
        reached = list(given | dict.fromkeys(unknown for form, _ in found for unknown in form.terms))
        for unknown in reached:
            if unknown in self._origins:
                found.append(self._origins[unknown])
                reached += [other for other in found[-1][0].terms if other not in reached]
        return found

    def bounds(self, form: LinearForm) -> Interval:
        return -self._highest(form.times(-1), 2), self._highest(form, 2)

    def _highest(self, form: LinearForm, steps: int) -> int:
        best = form.constant + sum(
            coefficient * self.interval(unknown)[coefficient > 0]
            for unknown, coefficient in form.terms.items()
        )
        for relation in self._relations if steps and form.terms else ():
            # Adding a multiple of something that is not negative gives an upper bound, and may cancel a term.
            multiples = [
                -form.terms[unknown] // coefficient
                for unknown, coefficient in relation.terms.items()
                if form.terms.get(unknown, 0) * coefficient < 0
            ]
            for position, multiple in enumerate(multiples):
                if multiple and multiple not in multiples[:position]:
                    best = min(best, self._highest(form.plus(relation, multiple), steps - 1))
        return best

    def exact(self, value: ir.Value, depth: int = 0) -> LinearForm:
        """Returns a form that equals the value. If the arithmetic may wrap, that is the value itself."""
        form = self.wrapping(value, depth)
        return form if is_within(self.bounds(form), range_of(value.type)) else LinearForm(0, {value: 1})

    def span(self, value: ir.Value, depth: int = 0) -> Interval:
        return self.bounds(self.exact(value, depth))

    def wrapping(self, value: ir.Value, depth: int = 0) -> LinearForm:
        """Returns a form that equals the value modulo the size of its type."""
        if value not in self._forms:
            if (number := self._known.number(value)) is not None:
                self._forms[value] = LinearForm(number)
            elif isinstance(value, ir.Op) and value.name in UNDERSTOOD and depth < _MAX_DEPTH:
                self._forms[value] = self._combine(value, depth + 1) or self._estimate(value, depth + 1)
            else:
                return LinearForm(0, {value: 1})
        return self._forms[value]

    def _combine(self, value: ir.Op, depth: int) -> LinearForm | None:
        if value.name == "cast":
            source = value.args[0]
            if not source.type.is_int:
                return None
            return (self.wrapping if source.type.size >= value.type.size else self.exact)(source, depth)
        if value.name == "select":
            taken = self.decide(value.args[0], depth)
            return None if taken is None else self.wrapping(value.args[1 if taken else 2], depth)
        if value.name not in _LINEAR:
            return None
        left, right = (self.wrapping(arg, depth) for arg in (value.args[0], value.args[-1]))
        if value.name in ("add", "sub"):
            return left.plus(right, 1 if value.name == "add" else -1)
        if value.name == "neg":
            return left.times(-1)
        if value.name == "shl":
            is_small = not right.terms and 0 <= right.constant < value.type.bits
            return left.times(1 << right.constant) if is_small else None
        if not right.terms:
            return left.times(right.constant)
        return None if left.terms else right.times(left.constant)

    def _estimate(self, value: ir.Op, depth: int) -> LinearForm:
        """Returns the value as an unknown, after confining it to what its operands allow."""
        found: Interval | None = None
        if value.name == "select":
            arms: list[int] = []
            for arm, holds in ((value.args[1], True), (value.args[2], False)):
                facts = self.fork()
                facts.assume(value.args[0], holds, depth + _MAX_DEPTH // 4)
                if facts.reachable:
                    arms += facts.span(arm, depth + _MAX_DEPTH // 4)
            found = (min(arms), max(arms)) if arms else None
        elif value.name == "cast":
            found = (0, 1) if value.args[0].type is ir.BOOL else None
        elif value.name in ("popcount", "clz"):
            found = (0, value.type.bits)
        else:
            found = _interval_of(value.name, [self.span(arg, depth) for arg in value.args])
            self._note_origin(value, depth)
        if found and is_within(found, range_of(value.type)):
            self.confine(value, *found)
        return LinearForm(0, {value: 1})

    def _note_origin(self, value: ir.Op, depth: int) -> None:
        dividend, right = value.args[0], self.exact(value.args[-1], depth)
        number, itself = right.constant, LinearForm(0, {value: 1})
        if right.terms or number <= 0:
            return
        if value.name == "floordiv" or (value.name == "shr" and number < value.type.bits):
            divisor = number if value.name == "floordiv" else 1 << number
            self._origins[value] = (self.exact(dividend, depth).plus(itself, -divisor), divisor - 1)
        elif value.name == "mod" or (value.name == "and" and number & (number + 1) == 0):
            if value.name == "mod":
                divisor, quotient = number, ir.op("floordiv", *value.args)
            else:
                divisor, quotient = number + 1, dividend >> number.bit_length()
            whole = self.exact(quotient, depth).times(divisor)
            self._origins[value] = (self.exact(dividend, depth).minus(whole).minus(itself), 0)

    def require(self, form: LinearForm) -> None:
        """Notes that a form is not negative."""
        low, high = self.bounds(form)
        if high < 0:
            self.reachable = False
        elif low < 0 and len(form.terms) == 1:
            ((unknown, coefficient),) = form.terms.items()
            low, high = self.interval(unknown)
            edge = form.constant // abs(coefficient)
            self.confine(unknown, *((-edge, high) if coefficient > 0 else (low, edge)))
        elif low < 0:
            self._relations = (*self._relations[1 - _MAX_RELATIONS :], form)

    def assume(self, condition: ir.Value, holds: bool, depth: int = 0) -> None:
        if self.decide(condition, depth) is (not holds):
            self.reachable = False
        if not isinstance(condition, ir.Op) or depth >= _MAX_DEPTH:
            return
        if condition.name == "not":
            self.assume(condition.args[0], not holds, depth + 1)
        elif condition.name == ("and" if holds else "or"):
            for arg in condition.args:
                self.assume(arg, holds, depth + 1)
        elif (gap := self._gap(condition, depth)) is not None:
            if condition.name in ("lt", "le"):
                self.require(gap if holds else LinearForm(-1).minus(gap))
            elif holds == (condition.name == "eq"):
                self.require(gap)
                self.require(gap.times(-1))
            elif 0 in (edges := self.bounds(gap)):
                self.require(gap.times(1 if edges[0] == 0 else -1).plus(LinearForm(-1)))
            else:
                self.not_zero = (*self.not_zero[1 - _MAX_RELATIONS :], gap)

    def decide(self, condition: ir.Value, depth: int = 0) -> bool | None:
        """Returns whether a condition holds, or None if it may go either way."""
        if (number := self._known.number(condition)) is not None:
            return bool(number)
        if not isinstance(condition, ir.Op) or depth >= _MAX_DEPTH:
            return None
        if condition.name in ("not", "and", "or"):
            parts = [self.decide(arg, depth + 2) for arg in condition.args]
            if condition.name == "not":
                return None if parts[0] is None else not parts[0]
            decisive = condition.name == "or"
            return decisive if decisive in parts else None if None in parts else not decisive
        if (gap := self._gap(condition, depth)) is None:
            return None
        low, high = self.bounds(gap)
        if condition.name in ("lt", "le"):
            return True if low >= 0 else False if high < 0 else None
        equal = True if low == high == 0 else None if low <= 0 <= high else False
        return None if equal is None else equal == (condition.name == "eq")

    def _gap(self, comparison: ir.Op, depth: int) -> LinearForm | None:
        """Returns a form that is at least 0 just when a `<` or `<=` holds, or else the sides' difference."""
        if comparison.name not in ("lt", "le", "eq", "ne") or not comparison.args[0].type.is_int:
            return None
        left, right = (self.exact(arg, depth + 1) for arg in comparison.args)
        return right.minus(left, int(comparison.name == "lt"))


def _interval_of(name: str, operands: list[Interval]) -> Interval | None:
    (low, high), (right_low, right_high) = operands[0], operands[-1]
    if name in ("min", "max"):
        pick = min if name == "min" else max
        return pick(low, right_low), pick(high, right_high)
    if name == "abs":
        return max(low, -high, 0), max(high, -low)
    if name == "mul":
        return hull(a * b for a in operands[0] for b in operands[1])
    if name == "floordiv" and right_low > 0:
        return hull(a // b for a in operands[0] for b in operands[1])
    if name == "mod" and right_low >= 0:
        return 0, min(max(right_high - 1, 0), high if low >= 0 else right_high)
    if name == "floordiv":
        return min(low, -high, 0), max(high, -low)
    if name == "mod":
        return right_low + 1, max(right_high - 1, 0)
    if name == "shr" and right_low >= 0:
        return hull(a >> min(b, 64) for a in operands[0] for b in operands[1])
    if name == "shl" and right_low >= 0 and right_high < 32:
        return hull(a << b for a in operands[0] for b in operands[1])
    if name in ("or", "xor") and min(low, right_low) >= 0:
        return 0, min((1 << max(high, right_high).bit_length()) - 1, high + right_high)
    if name == "and" and max(low, right_low) >= 0:
        return 0, min(top for bottom, top in operands if bottom >= 0)
    return None


def hull(numbers: Iterable[int]) -> Interval:
    listed = list(numbers)
    return min(listed), max(listed)
