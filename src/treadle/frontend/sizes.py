"""Compares lengths and indices while a function is translated.

A comparison of loop indices is reduced to one of the arguments, through the loops' bounds. The numbers of the
present call decide that one, and it is kept as a guard: a later call that breaks it is translated anew.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from treadle import ir
from treadle.ir.primitives import fold

Form = dict[ir.Value, int]
"""A sum of multiples of values. The multiple of `ir.ONE` is its constant."""
Integer = ir.Value | int

_MOST_STEPS = 8
"""How many bounds are put in the place of one another before a comparison is given up."""


def combined(left: Form, right: Form, times: int) -> Form:
    total = {atom: left.get(atom, 0) + times * right.get(atom, 0) for atom in left | right}
    return {atom: multiple for atom, multiple in total.items() if multiple}


def form_of(value: Integer) -> Form:
    """Casts are seen through. Where the sum lies in range, it equals the value even if a step has wrapped."""
    if isinstance(value, (int, ir.Const)):
        return combined({}, {ir.ONE: 1}, int(value if isinstance(value, int) else value.value))
    name, args = getattr(value, "name", None), value.args
    if not args or not args[0].type.is_signed:
        return {value: 1}
    if name == "cast" and value.type.is_signed:
        return form_of(args[0])
    if name in ("add", "sub"):
        return combined(form_of(args[0]), form_of(args[1]), 1 if name == "add" else -1)
    if name == "neg" or (name == "mul" and isinstance(args[1], ir.Const)):
        return combined({}, form_of(args[0]), -1 if name == "neg" else int(ir.number_of(args[1]) or 0))
    return {value: 1}


def value_of(form: Form, type: ir.ScalarType = ir.I32) -> ir.Value:
    total: ir.Value = ir.const(type, 0)
    for atom, multiple in form.items():
        if atom is not ir.ONE:
            term = ir.cast(atom, type) * abs(multiple)
            total = total + term if multiple > 0 else total - term
    return total + form.get(ir.ONE, 0)


class Sizes:
    """What one pass knows of integers. With no `numbers`, it knows only what holds for every call."""

    def __init__(self, numbers: Mapping[ir.Value, ir.Number | None]) -> None:
        self._hints = dict(numbers)
        self.guards: dict[ir.Value, None] = {}
        """The conditions on the arguments that the pass has relied on."""
        self._ranges: dict[ir.Value, tuple[int, ir.Value, ir.Value, ir.Value]] = {}

    def hint(self, value: ir.Value) -> ir.Number | None:
        """The number in the present call, if the host can compute it. Only a guard may rely on it."""
        if not value.static:
            return None
        hints = self._hints
        for each in ir.postorder([value], hints):
            numbers = [number for arg in each.args if (number := hints[arg]) is not None]
            if not isinstance(each, ir.Op) or len(numbers) < len(each.args):
                hints[each] = ir.number_of(each)
            elif each.name == "select":
                hints[each] = numbers[1] if numbers[0] else numbers[2]
            else:
                hints[each] = fold(each.name, each.type, each.args[0].type, numbers)
        return hints[value]

    def learn(self, numbers: Mapping[ir.Value, ir.Number]) -> None:
        self._hints.update(numbers)

    def is_on_host(self, value: ir.Value) -> bool:
        return self.hint(value) is not None

    def assume(self, condition: ir.Value) -> bool:
        """Whether a condition holds in the present call. If so, it becomes a guard."""
        if holds := bool(self.hint(condition)):
            self.guards[condition] = None
        return holds

    def pin(self, value: ir.Value) -> ir.Number | None:
        """Makes a constant of a number that the host has, so that another number is translated anew."""
        number = self.hint(value)
        return number if number is not None and self.assume(ir.op("eq", value, number)) else None

    def confine(self, value: ir.Value, start: ir.Value, stop: ir.Value, step: ir.Value = ir.ONE) -> None:
        """Notes that a value lies in `range(start, stop, step)`."""
        self._ranges[value] = len(self._ranges), start, stop, step

    def twin(self, index: ir.Value) -> ir.Value:
        """Gives the index of another iteration of the same loop."""
        self.confine(made := ir.Slot("twin", index.type), *self._ranges[index][1:])
        return made

    def at_most(self, low: Integer, high: Integer) -> bool:
        """Whether `low <= high` is sure to hold."""
        ceilings = self._ceilings(combined(form_of(low), form_of(high), -1), _MOST_STEPS)
        return any(self.assume(ceiling <= 0) for ceiling in ceilings)

    def equal(self, left: Integer, right: Integer) -> bool:
        gap = combined(form_of(left), form_of(right), -1)
        return all(map(self.is_on_host, gap)) and self.assume(ir.op("eq", value_of(gap, ir.I64), 0))

    def limit(self, value: ir.Value, sign: int = 1, steps: int = _MOST_STEPS) -> ir.Value | None:
        """An `i64` on the host that the value never exceeds, or with a negative sign, never falls below."""
        ceilings = self._ceilings(combined({}, form_of(value), sign), steps)
        least = min(ceilings, key=lambda each: self.hint(each) or 0, default=None)
        return least if least is None or sign > 0 else -least

    @staticmethod
    def tidied(value: ir.Value) -> ir.Value:
        """Cancels the terms of a sum, so that the length of `a[i : i + 3]` is a constant."""
        return value_of(form_of(value), value.type)

    def narrowed(self, value: ir.Value) -> ir.Value:
        """Gives an `i64` as an `i32` if it is sure to fit one, and otherwise as it is."""
        if value.type is not ir.I64:
            return value
        if ir.is_op(value, "cast") and value.args[0].type in (ir.I32, ir.BOOL):
            return ir.cast(value.args[0], ir.I32)
        fits = self.at_most(value, ir.I32.highest) and self.at_most(ir.I32.lowest, value)
        return value_of(form_of(value)) if fits else value

    def _ceilings(self, form: Form, steps: int) -> Iterator[ir.Value]:
        """Yields upper bounds that the host can compute. The innermost loop's index is replaced first."""
        atoms = [atom for atom in form if not self.is_on_host(atom)]
        if not atoms:
            yield value_of(form, ir.I64)
        elif steps:
            atom = max(atoms, key=lambda each: self._ranges.get(each, (len(self._ranges),))[0])
            rest = combined(form, {atom: 1}, -form[atom])
            for end in self._ends(atom, 1 if form[atom] > 0 else -1, steps - 1):
                yield from self._ceilings(combined(rest, form_of(end), form[atom]), steps - 1)

    def _ends(self, atom: ir.Value, sign: int, steps: int) -> list[Integer]:
        """Gives upper bounds of a value, or with a negative sign, lower bounds."""
        if atom in self._ranges:
            _, start, stop, step = self._ranges[atom]
            if self.assume(step > 0):
                return [stop - 1 if sign > 0 else start]
            return [start if sign > 0 else stop + 1] if self.assume(step < 0) else []
        if isinstance(atom, ir.Bound):
            return [atom.extent - 1 if sign > 0 else 0]
        if not (isinstance(atom, ir.Op) and atom.type.is_signed):
            return []
        name, args = atom.name, atom.args[atom.name == "select" :]
        if name == ("min" if sign > 0 else "max"):
            return list(args)
        if name == "mod":
            return [args[1] - 1 if sign > 0 else 0] if self.assume(args[1] > 0) else []
        if name not in ("min", "max", "select", "floordiv", "mul"):
            return []
        left, right = (self.limit(arg, sign, steps // 2 + 1) if steps else None for arg in args)
        if left is None or right is None:
            return []
        if name == "floordiv":
            return [ir.op(name, left, right)] if self.assume(args[1] > 0) else []
        if name == "mul":
            return [left * right] if all(self.at_most(0, arg) for arg in args) else []
        return [ir.op("max" if sign > 0 else "min", left, right)]
