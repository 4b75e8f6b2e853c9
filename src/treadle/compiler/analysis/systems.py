"""Shows that a few linear constraints have no solution in the integers.

Equations are solved exactly, as in Euclid's algorithm. Then unknowns leave the inequalities one at a time,
as in Fourier-Motzkin elimination, and each new inequality is rounded to what integers allow.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from treadle.symbolic import gcd

Row = dict[Hashable, int]
"""A coefficient for each unknown, and the constant under None."""

_MAX_ROWS = 256


def is_unsolvable(zero: Iterable[Row], not_negative: Iterable[Row]) -> bool:
    """Returns whether the rows provably cannot all be 0 and at least 0. It gives up on large systems."""
    equations, rows = list(zero), list(not_negative)
    while equations:
        equation = equations[-1]
        terms = _terms(equation)
        divisor = gcd(*terms.values())
        if equation.get(None, 0) % divisor if divisor else equation.get(None, 0):
            return True
        if not terms:
            equations.pop()
            continue
        # Shifting the unknown with the least coefficient leaves only remainders beside it. Once there are
        # none, the shifted unknown is 0.
        pivot = min(terms, key=lambda unknown: abs(terms[unknown]))
        shift = {key: -(coefficient // terms[pivot]) for key, coefficient in equation.items()}
        if abs(terms[pivot]) != divisor:
            del shift[pivot]
        equations, rows = (
            [_sum(row, 1, shift, row[pivot]) if row.get(pivot) else row for row in each]
            for each in (equations, rows)
        )
    return _contradict(rows)


def _terms(row: Row) -> Row:
    return {key: coefficient for key, coefficient in row.items() if key is not None and coefficient}


def _sum(a: Row, a_times: int, b: Row, b_times: int) -> Row:
    return {key: a.get(key, 0) * a_times + b.get(key, 0) * b_times for key in a | b}


def _contradict(rows: list[Row]) -> bool:
    while len(rows) <= _MAX_ROWS:
        tightest: list[Row] = []
        # Rows are found by their unknowns and then compared, because hashing a coefficient would pin it.
        alike: dict[frozenset[Hashable], list[tuple[Row, Row]]] = {}
        for row in rows:
            terms = _terms(row)
            divisor = gcd(*terms.values())
            if not divisor:
                if row.get(None, 0) < 0:
                    return True
                continue
            terms = {key: coefficient // divisor for key, coefficient in terms.items()}
            constant, others = row.get(None, 0) // divisor, alike.setdefault(frozenset(terms), [])
            if parallel := next((kept for direction, kept in others if direction == terms), None):
                parallel[None] = min(parallel[None], constant)
            else:
                tightest.append({**terms, None: constant})
                others.append((terms, tightest[-1]))
        if not tightest:
            break
        rows = _eliminate_one(tightest)
    return False


def _eliminate_one(rows: list[Row]) -> list[Row]:
    sides: dict[Hashable, tuple[list[Row], list[Row]]] = {}
    for row in rows:
        for unknown, coefficient in _terms(row).items():
            sides.setdefault(unknown, ([], []))[coefficient < 0].append(row)

    def cost(unknown: Hashable) -> tuple[int, int]:
        """Prefers an unknown whose coefficients on one side are all 1, since eliminating it is exact."""
        lower, upper = sides[unknown]
        coarseness = min(max((abs(row[unknown]) for row in side), default=0) for side in (lower, upper))
        return coarseness, len(lower) * len(upper)

    chosen = min(sides, key=cost)
    lower, upper = sides[chosen]
    combined = [_sum(low, -high[chosen], high, low[chosen]) for low in lower for high in upper]
    return [row for row in rows if chosen not in row] + combined
