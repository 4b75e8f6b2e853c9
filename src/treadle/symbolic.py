"""Integers that record what is assumed about them, so that compiled work can serve calls with other numbers.

The compiler runs on one call's real sizes and offsets, each held in a `SymInt`. Arithmetic builds a
polynomial in the call's numbers, and every comparison notes the range that the polynomial must stay in for
the outcome to be the same. Those ranges are the `Guards`: for any numbers that satisfy them, the compiler
would take the same path and make the same decisions. The technique is known as concolic execution.
"""

from __future__ import annotations

import functools
import math
import operator
import struct
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, cast

Expr = int | tuple[Any, ...]
"""Plain data: a constant, `("number", position)`, or one of `_OPERATORS` followed by its operands."""

_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "*": operator.mul,
    # A guard rules a divisor of 0 out, but it may be tested after one that divides.
    "//": lambda dividend, divisor: dividend // (divisor or 1),
    "min": min,
    "max": max,
}

_Monomial = tuple[int, ...]
"""A product of atoms, by their indices in `Assumptions`. An atom is a number, a quotient or a maximum."""
_Terms = tuple[tuple[_Monomial, int], ...]
"""A polynomial without its constant: monomials in order, each with a coefficient that is not 0."""
_Range = tuple[float, float]
"""Integers, or infinities for open ends."""

_UNBOUNDED = (-math.inf, math.inf)
_MAX_SIZE = 40
"""A product or an atom with more parts than this is pinned, which keeps every guard short."""


def evaluate(expr: Expr, numbers: Sequence[Any]) -> int:
    if isinstance(expr, int):
        return expr
    if expr[0] == "number":
        return int(numbers[expr[1]])
    return functools.reduce(_OPERATORS[expr[0]], [evaluate(operand, numbers) for operand in expr[1:]])


def positions_in(expr: Expr) -> set[int]:
    """Returns the positions of the numbers that an expression reads."""
    if isinstance(expr, int):
        return set()
    return {expr[1]} if expr[0] == "number" else set().union(*map(positions_in, expr[1:]))


def substituted(expr: Expr, numbers: Sequence[Expr]) -> Expr:
    """Returns the expression with `numbers[p]` wherever this one reads the number at position `p`."""
    if isinstance(expr, int):
        return expr
    if expr[0] == "number":
        return numbers[expr[1]]
    return expr[0], *[substituted(operand, numbers) for operand in expr[1:]]


def python(expr: Expr, names: Sequence[str]) -> str:
    """Returns Python source for an expression, given source for the number at each position."""
    if isinstance(expr, int):
        return f"{expr:d}"
    if expr[0] == "number":
        return names[expr[1]]
    operands = [python(operand, names) for operand in expr[1:]]
    if expr[0] == "//":
        return f"({operands[0]} // {operands[1] if isinstance(expr[2], int) else f'({operands[1]} or 1)'})"
    if expr[0] in ("min", "max"):
        return f"{expr[0]}({', '.join(operands)})"
    return f"({(' + ' if expr[0] == '+' else ' * ').join(operands)})"


@dataclass(frozen=True)
class Guards:
    """Conditions on a call's numbers, as plain data. They do not say which numbers the host must have."""

    ranges: tuple[tuple[Expr, int | None, int | None], ...] = ()
    """Expressions, each with its least and its greatest allowed value. None leaves that end open."""
    floats: tuple[tuple[int, bytes], ...] = ()
    """The positions of floats, each with the bytes that it must have as a double."""

    def hold(self, numbers: Sequence[Any]) -> bool:
        try:
            return self._test(numbers)
        except (TypeError, struct.error):  # The host lacks a number that the guards are about.
            return False

    @functools.cached_property
    def _test(self) -> Callable[[Sequence[Any]], bool]:
        names = [f"numbers[{position}]" for position in range(max(self.positions, default=0) + 1)]
        return cast("Callable[[Sequence[Any]], bool]", eval(f"lambda numbers: {self.python(names)}", {}))

    @property
    def positions(self) -> set[int]:
        """The positions of the numbers that the guards read."""
        return {at for at, _ in self.floats}.union(*[positions_in(expr) for expr, _, _ in self.ranges])

    def python(self, names: Sequence[str]) -> str:
        """Returns a Python condition that needs no globals, given source for the number at each position."""
        tests = []
        for expr, low, high in self.ranges:
            text = python(expr, names)
            if low is not None and low == high:
                tests.append(f"{text} == {low:d}")
            else:
                text = text if low is None else f"{low:d} <= {text}"
                tests.append(text if high is None else f"{text} <= {high:d}")
        for position, bits in self.floats:
            (number,) = struct.unpack("<d", bits)
            if number and math.isfinite(number):
                tests.append(f"{names[position]} == {number!r}")
            else:  # `==` takes -0.0 for 0.0, and no NaN for itself.
                tests.append(f"__import__('struct').pack('<d', {names[position]}) == {bits!r}")
        return " and ".join(tests) or "True"

    def substituted(self, numbers: Sequence[Any]) -> Guards:
        """Returns the conditions on other numbers, given each position's constant or its expression in those.

        The constants must satisfy the guards, since a condition on them alone is dropped.
        """
        ranges = [(substituted(expr, numbers), low, high) for expr, low, high in self.ranges]
        floats = [(numbers[at][1], bits) for at, bits in self.floats if isinstance(numbers[at], tuple)]
        return Guards() & Guards(tuple([each for each in ranges if positions_in(each[0])]), tuple(floats))

    def about(self, positions: Collection[int]) -> Guards:
        """Returns the conditions that read any of these positions."""
        ranges = tuple([each for each in self.ranges if not positions_in(each[0]).isdisjoint(positions)])
        return Guards(ranges, tuple([each for each in self.floats if each[0] in positions]))

    def __and__(self, other: Guards) -> Guards:
        merged: dict[Expr, _Range] = {}
        for expr, low, high in (*self.ranges, *other.ranges):
            _narrow(merged, expr, -math.inf if low is None else low, math.inf if high is None else high)
        return Guards(_plain(merged.items()), tuple(dict.fromkeys((*self.floats, *other.floats))))


def _narrow(ranges: dict[Any, _Range], key: object, low: float, high: float) -> None:
    old_low, old_high = ranges.get(key, _UNBOUNDED)
    if low > old_low or high < old_high:
        ranges[key] = max(low, old_low), min(high, old_high)


def _plain(ranges: Iterable[tuple[Expr, _Range]]) -> tuple[tuple[Expr, int | None, int | None], ...]:
    return tuple(
        (expr, low if isinstance(low, int) else None, high if isinstance(high, int) else None)
        for expr, (low, high) in ranges
        if (low, high) != _UNBOUNDED
    )


class Assumptions:
    """Makes the `SymInt`s for one call's numbers, and collects what their comparisons assume."""

    def __init__(self) -> None:
        self._atoms: list[Expr] = []
        self._integers: list[int] = []
        """For each atom, its `SymInt`."""
        self._indices: dict[Expr, int] = {}
        self._ranges: dict[_Terms, _Range] = {}
        self._floats: dict[int, bytes] = {}

    def integer(self, position: int, value: int) -> int:
        """Returns a `SymInt` for the number at a position."""
        return self._atom(("number", position), value)

    def pin_float(self, position: int, value: float) -> None:
        self._floats[position] = struct.pack("<d", value)

    def _atom(self, expr: Expr, value: int) -> int:
        if expr not in self._indices:
            index = self._indices[expr] = len(self._atoms)
            self._atoms.append(expr)
            self._integers.append(_make(self, value, 0, (((index,), 1),)))
        made = self._integers[self._indices[expr]]
        return made if _size(expr) <= _MAX_SIZE else int(made)

    def _expr(self, terms: _Terms, constant: int = 0) -> Expr:
        def joined(name: str, operands: list[Expr]) -> Expr:
            return (name, *operands) if len(operands) > 1 else operands[0]

        products = [
            joined("*", [*[coefficient] * (coefficient != 1), *[self._atoms[atom] for atom in monomial]])
            for monomial, coefficient in terms
        ]
        return joined("+", [*products, *[constant] * (constant != 0)])

    def guards(self) -> Guards:
        """Returns all that has been assumed so far, without the conditions that follow from the others."""
        ranges: dict[_Terms, _Range] = {}
        for terms, (low, high) in self._ranges.items():
            divisor = math.gcd(*[coefficient for _, coefficient in terms])
            if terms[0][1] < 0:
                terms, low, high = _scaled(terms, -1), -high, -low
            _narrow(
                ranges,
                tuple([(monomial, coefficient // divisor) for monomial, coefficient in terms]),
                -(-low // divisor) if isinstance(low, int) else low,
                high // divisor if isinstance(high, int) else high,
            )
        box = {terms[0][0][0]: each for terms, each in ranges.items() if len(terms) == len(terms[0][0]) == 1}
        closed = {
            atom: (low, high) for atom, (low, high) in box.items() if -math.inf < low <= high < math.inf
        }
        # Each end of a range says that a polynomial is at least some number.
        floors = {
            _scaled(terms, sign): sign * end
            for terms, ends in ranges.items()
            if len(terms) > 1 or len(terms[0][0]) > 1
            for sign, end in zip((1, -1), ends, strict=True)
            if _least(_scaled(terms, sign), closed) < sign * end
        }
        for terms in sorted(floors, key=len, reverse=True):
            floor, monomials = floors.pop(terms), set(terms)
            if not any(
                _least(_sum(terms, other, -1), closed) >= floor - other_floor
                for other, other_floor in floors.items()
                if not monomials.isdisjoint(other)
            ):
                floors[terms] = floor
        kept: dict[Expr, _Range] = {self._atoms[atom]: box[atom] for atom in sorted(box)}
        for terms, floor in sorted(floors.items()):
            if terms[0][1] > 0:
                _narrow(kept, self._expr(terms), floor, math.inf)
            else:
                _narrow(kept, self._expr(_scaled(terms, -1)), -math.inf, -floor)
        return Guards(_plain(kept.items()), tuple(self._floats.items()))


def _size(expr: Expr) -> int:
    return 1 if isinstance(expr, int) or expr[0] == "number" else 1 + sum(map(_size, expr[1:]))


def _least(terms: _Terms, box: dict[int, _Range]) -> float:
    """Returns a lower bound of a polynomial whose atoms lie in these ranges."""
    total: float = 0
    for monomial, coefficient in terms:
        ends: Sequence[float] = (coefficient,)
        for atom in monomial:
            if atom not in box:
                return -math.inf
            ends = [a * b for a in (min(ends), max(ends)) for b in box[atom]]
        total += min(ends)
    return total


def _scaled(terms: _Terms, factor: int) -> _Terms:
    return terms if factor == 1 else tuple([(monomial, factor * each) for monomial, each in terms])


@functools.lru_cache(maxsize=4096)
def _sum(left: _Terms, right: _Terms, times: int) -> _Terms:
    total = dict(left)
    for monomial, coefficient in right:
        total[monomial] = total.get(monomial, 0) + times * coefficient
    return tuple(sorted([term for term in total.items() if term[1]]))


def _make(assumptions: Assumptions, value: int, constant: int, terms: _Terms) -> int:
    return SymInt(assumptions, value, constant, terms) if terms else value  # type: ignore[return-value]


class SymInt:
    """An integer that knows its expression, and records the outcome of every comparison as a guard.

    It stands in for an `int`, and is annotated as one. It is no subclass, so that nothing can read its value
    unnoticed: `int()`, `range()`, hashing, formatting and any operation that has no symbolic form *pin* it,
    which means that they guard that it has exactly this value.
    """

    __slots__ = ("_assumptions", "_constant", "_terms", "_value")

    def __init__(self, assumptions: Assumptions, value: int, constant: int, terms: _Terms) -> None:
        self._assumptions = assumptions
        self._value = value
        self._constant = constant
        self._terms = terms

    @property
    def expr(self) -> Expr:
        return self._assumptions._expr(self._terms, self._constant)

    def _confine(self, low: int | None, high: int | None) -> None:
        least = -math.inf if low is None else low - self._constant
        most = math.inf if high is None else high - self._constant
        _narrow(self._assumptions._ranges, self._terms, least, most)

    def _exceeds(self, other: Any, margin: int) -> bool:
        """Returns whether `self - other >= margin`, for a margin of 0 or 1."""
        if type(other) is SymInt:
            return bool(self - other >= margin)
        if not isinstance(other, float):
            bound = operator.index(other) + margin
        elif not math.isinf(other):
            bound = math.floor(other) + 1 if margin else math.ceil(other)
        else:
            return other < 0
        if self._value >= bound:
            self._confine(bound, None)
        else:
            self._confine(None, bound - 1)
        return self._value >= bound

    def __ge__(self, other: Any) -> bool:
        return self._exceeds(other, 0)

    def __gt__(self, other: Any) -> bool:
        return self._exceeds(other, 1)

    def __le__(self, other: Any) -> bool:
        return not self._exceeds(other, 1)

    def __lt__(self, other: Any) -> bool:
        return not self._exceeds(other, 0)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (int, float, SymInt, Integral)) and self <= other and self >= other

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def __index__(self) -> int:
        self._confine(self._value, self._value)
        return self._value

    def __hash__(self) -> int:
        return hash(int(self))

    def __format__(self, specification: str) -> str:
        return format(int(self), specification)

    def __repr__(self) -> str:
        return repr(int(self))

    def _plus(self, other: Any, times: int) -> Any:
        if type(other) is SymInt:
            assert other._assumptions is self._assumptions, "the numbers belong to different calls"
            value, constant = self._value + times * other._value, self._constant + times * other._constant
            return _make(self._assumptions, value, constant, _sum(self._terms, other._terms, times))
        if isinstance(other, float):
            return int(self) + times * other
        step = times * operator.index(other)
        return SymInt(self._assumptions, self._value + step, self._constant + step, self._terms)

    def __add__(self, other: Any) -> Any:
        return self._plus(other, 1)

    def __sub__(self, other: Any) -> Any:
        return self._plus(other, -1)

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, float):
            return int(self) * other
        if type(other) is not SymInt:
            if (factor := operator.index(other)) == 1:
                return self
            terms = _scaled(self._terms, factor) if factor else ()
            return _make(self._assumptions, self._value * factor, self._constant * factor, terms)
        assert other._assumptions is self._assumptions, "the numbers belong to different calls"
        terms = _sum(_scaled(self._terms, other._constant), other._terms, self._constant)
        for ours, coefficient in self._terms:
            products = tuple([(tuple(sorted(ours + theirs)), each) for theirs, each in other._terms])
            terms = _sum(terms, products, coefficient)
        if sum(len(monomial) for monomial, _ in terms) > _MAX_SIZE:
            return int(self) * int(other)
        return _make(self._assumptions, self._value * other._value, self._constant * other._constant, terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __floordiv__(self, divisor: Any) -> Any:
        if type(divisor) is SymInt:
            return divisor.__rfloordiv__(self)
        divisor = operator.index(divisor)
        if divisor < 0:
            return -self // -divisor
        if all(coefficient % divisor == 0 for _, coefficient in self._terms):
            terms = tuple([(monomial, coefficient // divisor) for monomial, coefficient in self._terms])
            return _make(self._assumptions, self._value // divisor, self._constant // divisor, terms)
        # Quotients that differ by a constant share one atom, so that their difference is seen to be constant.
        whole = self._constant // divisor
        rest = self - whole * divisor
        return self._assumptions._atom(("//", rest.expr, divisor), rest._value // divisor) + whole

    def __rfloordiv__(self, dividend: Any) -> Any:
        if self < 0:
            return -dividend // -self
        if not self > 0:
            raise ZeroDivisionError("integer division by zero")
        # Long division by the highest term leaves a rest that mostly lies within one divisor of 0.
        highest, leading = max(self._terms, key=lambda term: len(term[0]))
        quotient = 0
        for monomial, coefficient in dividend._terms if type(dividend) is SymInt else ():
            if coefficient % leading == 0 and all(monomial.count(x) >= highest.count(x) for x in highest):
                factors = list(monomial)
                for atom in highest:
                    factors.remove(atom)
                product = math.prod([self._assumptions._integers[atom] for atom in factors])
                quotient += product * (coefficient // leading)
        rest = dividend - quotient * self
        for small in (0, -1):
            if hint(rest) // self._value == small and small * self <= rest < (small + 1) * self:
                return quotient + small
        return quotient + self._assumptions._atom(("//", expr_of(rest), self.expr), hint(rest) // self._value)

    def __mod__(self, divisor: Any) -> Any:
        return self - self // divisor * divisor

    def __rmod__(self, dividend: Any) -> Any:
        return dividend - dividend // self * self

    def __lshift__(self, places: Any) -> Any:
        return self * (1 << int(places))

    def __rshift__(self, places: Any) -> Any:
        return self // (1 << int(places))

    def __and__(self, mask: Any) -> Any:
        mask = int(mask)
        if mask >= 0 and mask & (mask + 1) == 0:
            return self % (mask + 1)
        return self - self % -mask if mask < 0 and mask & -mask == -mask else int(self) & mask

    def bit_length(self) -> int:
        length, size = self._value.bit_length(), abs(self)
        size._confine(1 << length >> 1, (1 << length) - 1)
        return length


def _pinned(self: SymInt, method: str, other: Any) -> Any:
    if isinstance(other, float):
        return getattr(float(self), method)(other)
    return getattr(int(self), method)(int(other))


for _name in ("truediv", "pow", "divmod", "lshift", "rshift", "and", "or", "xor"):
    for _method in {f"__{_name}__", f"__r{_name}__"} - vars(SymInt).keys():
        setattr(SymInt, _method, functools.partialmethod(_pinned, _method))


def expr_of(number: int | SymInt) -> Expr:
    return number.expr if isinstance(number, SymInt) else int(number)


def hint(number: Any) -> Any:
    """Returns a number's value in this call, with no guard. Nothing that is kept may depend on it."""
    return number._value if type(number) is SymInt else number


def gcd(*numbers: int) -> int:
    """Is like `math.gcd`, but pins only remainders, so that `gcd(4 * width, 4)` holds for every width."""
    divisor = math.gcd(*[each for each in numbers if not isinstance(each, SymInt)])
    for each in sorted([abs(each) for each in numbers if isinstance(each, SymInt) and divisor != 1]):
        if not divisor:
            divisor = each
        elif remainder := int(each % divisor):
            divisor = math.gcd(divisor, remainder)
    return divisor


def maximum(left: Any, right: Any) -> int:
    """Is like `max`, but leaves the choice to the expression, so that it needs no guard."""
    if not isinstance(gap := left - right, SymInt):
        return cast("int", right + max(gap, 0))
    return gap._assumptions._atom(("max", expr_of(left), expr_of(right)), max(hint(left), hint(right)))
