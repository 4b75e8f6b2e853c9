"""Computes the long side of a choice under a branch, where that side is almost never taken."""

from __future__ import annotations

from collections.abc import Iterable

from treadle import ir
from treadle.ir.schedule import schedule


def under_branches(function: ir.Function, choices: Iterable[ir.Value]) -> ir.Function:
    """The choices with one condition share a branch, as a sine and a cosine share their reduction."""
    return _Brancher(function, choices).function(function)


class _Brancher(ir.Rewriter):
    def __init__(self, function: ir.Function, choices: Iterable[ir.Value]) -> None:
        super().__init__()
        self._placed = schedule(function.body, function.results)
        self._sides: dict[ir.Value, list[ir.Value]] = {}
        for condition, rare, _ in (choice.args for choice in choices):
            self._sides.setdefault(condition, []).append(rare)

    def statement(self, statement: ir.Statement) -> None:
        for condition in filter(self._sides.__contains__, self._placed.get(statement, ())):
            results = {side: ir.Var("rare", side.type) for side in self._sides[condition]}
            self.out += [ir.Set(var, ir.const(var.type, 0)) for var in results.values()]
            self.emit(
                ir.If(self.value(condition), [ir.Set(var, self.value(x)) for x, var in results.items()])
            )
            self.mapping.update({side: self.emit(ir.Get(var)) for side, var in results.items()})
        super().statement(statement)
