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
        self._choices: dict[ir.Value, list[ir.Value]] = {}
        for choice in choices:
            self._choices.setdefault(choice.args[0], []).append(choice)

    def statement(self, statement: ir.Statement) -> None:
        for condition in filter(self._choices.__contains__, self._placed.get(statement, ())):
            results = {choice: ir.Var("chosen", choice.type) for choice in self._choices[condition]}
            rare, usual = (
                [ir.Set(var, self.value(x.args[at])) for x, var in results.items()] for at in (1, 2)
            )
            self.out += [*usual, ir.If(self.value(condition), [*rare])]
            self.mapping.update({choice: self.emit(ir.Get(var)) for choice, var in results.items()})
        super().statement(statement)
