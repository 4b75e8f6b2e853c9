"""Spares a periodic index such as `(j + 1) % n` its division, and lets its lanes load side by side."""

from __future__ import annotations

from treadle import ir
from treadle.compiler.passes.rarities import under_branches

_SHORT_PERIOD = 16
"""A constant up to this is more likely to pick from a table than to wrap a grid."""


def with_near_wraps(function: ir.Function) -> ir.Function:
    accesses = (each for each in ir.walk(function.body) if isinstance(each, ir.Access))
    indices = ir.postorder(index for each in accesses for index in each.indices)
    if not (wraps := set(filter(_is_wrap, indices))):
        return function
    rewriter = _NearWrapper(wraps)
    return under_branches(rewriter.function(function), rewriter.choices)


def _is_wrap(value: ir.Value) -> bool:
    if not (ir.is_op(value, "mod") and value.type.is_signed):
        return False
    index, period = value.args
    number = ir.number_of(period)
    is_sum = all(x.name in ("add", "sub", "cast") for x in ir.postorder([index]) if isinstance(x, ir.Op))
    is_near = is_sum and all(x.static or isinstance(x, ir.Slot) for x in ir.leaves([index]))
    is_long = period.static and (number is None or number > _SHORT_PERIOD)
    return is_near and is_long and bool(index.args) and not index.static


class _NearWrapper(ir.Rewriter):
    def __init__(self, wraps: set[ir.Value]) -> None:
        super().__init__()
        self._wraps = wraps
        self.choices: list[ir.Value] = []

    def operation(self, old: ir.Op, args: tuple[ir.Value, ...]) -> ir.Value:
        made = super().operation(old, args)
        if old not in self._wraps:
            return made
        index, period = args
        near = ir.select(index < 0, index + period, ir.select(index < period, index, index - period))
        unsigned = old.type.unsigned
        is_far = ir.cast(ir.op("max", period, 0), unsigned) <= ir.cast(near, unsigned)
        self.choices.append(ir.select(is_far, made, near))
        return self.choices[-1]
