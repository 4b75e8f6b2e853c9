"""32-bit indices in a normal form, which shows how they depend on a loop's counters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable

from treadle import ir
from treadle.ir.counting import product

Polynomial = dict[tuple[int, ...], int]
"""The coefficient of each product of atoms. The atoms go by their numbers, in order."""

_MOST_TERMS = 64


class Polynomials:
    """Some values as polynomials. Wrapping is exact modulo 2**32, so i32 and u32 are alike here."""

    def __init__(self, values: Iterable[ir.Value]) -> None:
        self._atoms: list[ir.Value] = []
        self._forms: dict[ir.Value, Polynomial] = {}
        for value in ir.postorder(values):
            form = self._expand(value) if value.type in (ir.I32, ir.U32) else None
            if form is None:
                form = {(len(self._atoms),): 1}
                self._atoms.append(value)
            self._forms[value] = {term: wrapped for term, n in form.items() if (wrapped := ir.I32.wrap(n))}

    def _expand(self, value: ir.Value) -> Polynomial | None:
        if isinstance(value, ir.Const):
            return {(): int(value.value)}
        if not isinstance(value, ir.Op):
            return None
        first, last = self._forms[value.args[0]], self._forms[value.args[-1]]
        if value.name in ("cast", "bitcast") and value.args[0].type in (ir.I32, ir.U32):
            return first
        if value.name in ("add", "sub"):
            return _sum(first, last if value.name == "add" else _times(last, {(): -1}))
        if value.name == "neg":
            return _times(first, {(): -1})
        if value.name == "mul" and len(first) * len(last) <= _MOST_TERMS:
            return _times(first, last)
        if value.name == "shl" and (count := ir.number_of(value.args[1])) is not None and 0 <= count < 32:
            return _times(first, {(): 1 << int(count)})
        return None

    def are_equal(self, left: ir.Value, right: ir.Value) -> bool:
        return self._forms[left] == self._forms[right]

    def affine(
        self, value: ir.Value, unknowns: Collection[ir.Value]
    ) -> tuple[ir.Value, dict[ir.Value, ir.Value]] | None:
        """Returns a value as a base and a stride for each unknown, or None if it is not affine in them."""
        base: ir.Value = ir.ZERO
        strides: dict[ir.Value, ir.Value] = {}
        for term, coefficient in self._forms[value].items():
            factors = [self._atoms[number] for number in term]
            unknown = next((factor for factor in factors if factor in unknowns), None)
            if unknown is not None:
                factors.remove(unknown)
            if any(leaf in unknowns for leaf in ir.leaves(factors)):
                return None
            scale = product(ir.cast(factor, ir.I32) for factor in factors) * coefficient
            if unknown is None:
                base += scale
            else:
                strides[unknown] = strides.get(unknown, ir.ZERO) + scale
        return base, strides


def _sum(left: Polynomial, right: Polynomial) -> Polynomial:
    return {term: left.get(term, 0) + right.get(term, 0) for term in {**left, **right}}


def _times(left: Polynomial, right: Polynomial) -> Polynomial:
    made: Counter[tuple[int, ...]] = Counter()
    for term, coefficient in left.items():
        for other, other_coefficient in right.items():
            made[tuple(sorted(term + other))] += coefficient * other_coefficient
    return dict(made)
