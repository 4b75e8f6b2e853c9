"""Compiles a function for the short extents of its large arrays, such as the 3 of an array of points."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from treadle import ir
from treadle.compiler.analysis.known import Known
from treadle.compiler.passes.simplify import simplify
from treadle.ir.counting import product

SHORT_ROW = 9
FEW_TRIPS = 32
_LARGE = 1024
"""An array of fewer elements would not repay another version of the code."""


class Shortness(NamedTuple):
    """What a version of a function takes for granted."""

    extents: tuple[tuple[ir.Value, int], ...]
    limited: frozenset[ir.Value]
    """The bounds of inner loops that are at most `FEW_TRIPS`."""


class ShortnessFinder:
    def __init__(self, function: ir.Function) -> None:
        loops = (each for each in ir.walk(function.body) if isinstance(each, ir.Parallel))
        inside = [each for loop in loops for each in ir.walk(loop.body)]
        used = {each.buffer for each in inside if isinstance(each, ir.Access)}
        self._shapes = [each.shape for each in function.buffers if each in used and len(each.shape) > 1]
        # Only a sum that may be reordered has two forms, between which its length decides.
        self._bounds = dict.fromkeys(
            loop.stop
            for loop in inside
            if isinstance(loop, ir.For) and isinstance(loop.stop, ir.Param)
            if any(isinstance(each, ir.Set) and getattr(each.value, "fast", False) for each in loop.body)
        )

    def find(self, known: Known) -> Shortness:
        def is_under(value: ir.Value, limit: int) -> bool:
            number = known.number(value)
            return number is not None and bool(number < limit)

        extents: dict[ir.Value, int] = {}
        for shape in self._shapes:
            for extent in reversed(shape[1:]):
                if not is_under(extent, SHORT_ROW + 1) or is_under(product(shape), _LARGE):
                    break
                if isinstance(extent, ir.Param):
                    extents[extent] = int(known.number(extent) or 0)
        limited = frozenset(x for x in self._bounds if x not in extents and is_under(x, FEW_TRIPS + 1))
        return Shortness(tuple(extents.items()), limited)


def with_shortness(function: ir.Function, shortness: Shortness) -> ir.Function:
    if not any(shortness):
        return function
    numbers = {param: ir.const(param.type, number) for param, number in shortness.extents}
    made: dict[ir.Buffer, ir.Buffer] = {}
    for buffer in sorted(function.buffers, key=lambda each: each.alias_of is not None):
        shape = ir.substitute(buffer.shape, numbers)
        made[buffer] = replace(buffer, shape=shape, alias_of=buffer.alias_of and made[buffer.alias_of])
    rewriter = _Shortener(made, shortness.limited)
    rewriter.mapping |= numbers
    return simplify(replace(rewriter.function(function), buffers=tuple(made[x] for x in function.buffers)))


class _Shortener(ir.BufferRenamer):
    def __init__(self, buffers: dict[ir.Buffer, ir.Buffer], limited: frozenset[ir.Value]) -> None:
        super().__init__(buffers)
        self._limited = limited

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.For) and statement.stop in self._limited:
            self.emit(self.copy(statement, stop=ir.op("min", statement.stop, FEW_TRIPS)))
        else:
            super().statement(statement)


def has_few_trips(loop: ir.For) -> bool:
    limit = ir.number_of(loop.stop.args[1] if ir.is_op(loop.stop, "min") else loop.stop)
    return limit is not None and limit <= FEW_TRIPS and ir.number_of(loop.start) == 0
