"""Gives a loop a second body for the interior of its grid, with no test, clamp or wrap of the edges."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from treadle import ir
from treadle.compiler.analysis.effects import holds
from treadle.compiler.passes.simplify import simplify
from treadle.compiler.passes.unroll import code_size

_LONGEST_BODY = 600
_TYPICAL_SIZE, _TYPICAL_PLACE = 1 << 20, 4096
"""They stand for parameters and counters in guessing how a test comes out. A wrong guess only costs time."""
_TESTS = ("lt", "le", "eq", "ne")
_LINEAR = ("add", "sub", "neg", "cast")


class Interior(ir.If):
    """Where the condition holds, both arms do the same. So lanes that disagree all take the second."""


def counted_blocks(statement: ir.Statement) -> Sequence[ir.Block]:
    """Returns the blocks that count towards a statement's cost, which leave out a grid's edges."""
    return [statement.then] if isinstance(statement, Interior) else list(ir.blocks(statement))


def with_interiors(function: ir.Function) -> ir.Function:
    made = _Splitter().function(function)
    return made if made is function else simplify(made)


class _Splitter(ir.Rewriter):
    def statement(self, statement: ir.Statement) -> None:
        if not isinstance(statement, ir.Parallel):
            super().statement(statement)
            return
        loop = self.rewritten(statement)
        if not (loop.is_coarse or holds(loop, ir.Atomic)) and code_size(loop.body) <= _LONGEST_BODY:
            decider = _Decider(loop)
            interior = decider.block(loop.body)
            # A guess that leaves little of the work has taken the outside for the interior.
            is_likely = 2 * _loads_in(interior) >= _loads_in(loop.body)
            if is_likely and loop.counters[-1] in ir.leaves([decider.condition]):
                loop = replace(loop, body=[Interior(decider.condition, interior, loop.body)])
        self.emit(loop)


def _loads_in(block: ir.Block) -> int:
    """Counts those that may run."""
    total = 0
    for each in block:
        blocks = ir.blocks(each)
        if isinstance(each, ir.If) and isinstance(each.condition, ir.Const):
            blocks = [each.then if each.condition.value else each.otherwise]
        total += isinstance(each, ir.Load) + sum(map(_loads_in, blocks))
    return total


class _Decider(ir.Cloner):
    """Copies a body for the iterations whose tests of their position come out as in the middle."""

    def __init__(self, loop: ir.Parallel) -> None:
        super().__init__()
        self.condition: ir.Value = ir.TRUE
        self._assumed: set[ir.Value] = set()
        self._ends: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}
        """The first and the last value of each inner loop's index."""
        self._counters = set(loop.counters)
        self._probe = _TypicalNumbers()
        for counter, extent in zip(loop.counters, loop.extents, strict=True):
            self._probe.mapping[counter] = ir.op("min", self._probe.value(extent) >> 1, _TYPICAL_PLACE)

    def statement(self, statement: ir.Statement) -> None:
        if not isinstance(statement, ir.For):
            super().statement(statement)
            return
        start, stop = self.values((statement.start, statement.stop))
        index = self.mapping[statement.index] = ir.Slot(statement.index.name, statement.index.type)
        if start.static and stop.static and ir.number_of(statement.step) == 1:
            self._ends[index] = start, stop - 1
            self._probe.mapping[index] = self._probe.value(start + stop) >> 1
        self.emit(self.copy(statement, index=index))

    def operation(self, old: ir.Op, args: tuple[ir.Value, ...]) -> ir.Value:
        made = super().operation(old, args)
        if not (isinstance(made, ir.Op) and len(made.args) == 2 and made.args[0].type.is_int):
            return made
        left, right = made.args
        if made.name in _TESTS and (outcome := self._guess(made)) is not None:
            return self._assume(made, outcome)
        if made.name in ("min", "max") and (outcome := self._guess(left < right)) is not None:
            self._assume(left <= right if outcome else right <= left, True)
            return left if outcome == (made.name == "min") else right
        if made.name == "mod" and right.static and self._guess(left >= 0) and self._guess(left < right):
            self._assume(left >= 0, True)
            self._assume(left < right, True)
            return left
        return made

    def _guess(self, test: ir.Value) -> bool | None:
        """Returns how a test of the position comes out in the middle, or None for any other test."""
        parts = [] if test.static else ir.postorder(test.args)
        moving = [each for each in parts if not each.static]
        inner = [each for each in moving if each in self._ends]
        leaves = [each for each in moving if not each.args and each not in self._ends]
        if not leaves or not self._counters.issuperset(leaves):
            return None
        names = _LINEAR if inner else (*_LINEAR, "mul")
        if any(isinstance(x, ir.Op) and not (x.name in names and x.type.is_int) for x in moving):
            return None
        if inner and not (len(inner) == 1 and _direction(test, inner[0])):
            return None
        if ir.is_op(test, "eq") or ir.is_op(test, "ne"):
            return ir.is_op(test, "ne")
        if ir.is_op(test, "lt") and ir.number_of(test.args[1]) == 0:
            return False
        number = ir.number_of(self._probe.value(test))
        return None if number is None else bool(number)

    def _assume(self, test: ir.Value, outcome: bool) -> ir.Value:
        needed = [test if outcome else ~test]
        for index in filter(self._ends.__contains__, ir.leaves([test])):
            # What holds at both ends of an inner loop holds between them, unless the sum wraps on the way.
            side = next(each for each in test.args if index in ir.leaves([each]))
            first, last = (ir.substitute([needed[0], side], {index: end}) for end in self._ends[index])
            is_rising = _direction(test, index) > 0
            needed = [first[0], last[0], first[1] <= last[1] if is_rising else last[1] <= first[1]]
        for each in needed:
            self.condition = self.condition if each in self._assumed else self.condition & each
            self._assumed.add(each)
        return ir.const(ir.BOOL, outcome)


def _direction(value: ir.Value, index: ir.Value) -> int:
    """Returns 1 or -1 if a side of an ordering rises or falls by one with the index, and otherwise 0."""
    if value is index:
        return 1
    holders = [at for at, arg in enumerate(value.args) if index in ir.leaves([arg])]
    if not isinstance(value, ir.Op) or len(holders) != 1 or value.name in ("eq", "ne"):
        return 0
    inside = value.args[holders[0]]
    if value.name == "cast" and value.type.size != inside.type.size:
        return 0
    is_flipped = value.name == "neg" or (value.name == "sub" and holders == [1])
    return _direction(inside, index) * (-1 if is_flipped else 1)


class _TypicalNumbers(ir.Rewriter):
    def leaf(self, value: ir.Value) -> ir.Value:
        is_size = isinstance(value, ir.Param) and value.type.is_int
        return ir.const(value.type, _TYPICAL_SIZE) if is_size else value
