"""Slots: one-time rights to store in a workspace, which can be tested and used up and nothing else."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import Any, ClassVar

from treadle import ir
from treadle.errors import Span
from treadle.frontend.arrays import access
from treadle.frontend.builder import Builder
from treadle.frontend.values import ArrayView, Data, Restricted, Volatile, number


@dataclass(eq=False)
class Reservation(Restricted):
    """The result of `workspace.claim(counter)`: a slot that is not yet bound to a name."""

    outlives_block: ClassVar[bool] = False
    array: ArrayView
    index: ir.Atomic
    valid: ir.Value
    is_named: bool = False

    def __str__(self) -> str:
        return f"a slot of `{self.array.buffer.name}`"

    def remedy(self, name: str = "slot") -> str:
        return (
            f"In the function that claims it, write `if {name}.valid: {self.array.buffer.name}.store({name}, "
            "value)`. For an index to compute with, use `fetch_add` on td.Atomics."
        )

    def bound_to(self, b: Builder, name: str, role: str) -> Restricted:
        if role != "local" or self.is_named:
            problems = {"parameter": "passed to a helper", "result": "returned", "item": "put in a tuple"}
            raise b.error(f"{self} cannot be {problems.get(role, 'given a second name')}", self.remedy())
        self.is_named = True
        for use in _captures(b.frame.definition.node, name):
            raise b.error(f"the slot `{name}` cannot be captured by a function", self.remedy(name), use)
        return NamedSlot(self, name, b.span())


def _captures(function: ast.AST, name: str) -> list[ast.Name]:
    """Finds the places where the functions inside this one use its local."""
    found: list[ast.Name] = []
    for inner in ast.walk(function):
        if inner is not function and isinstance(inner, (ast.Lambda, ast.FunctionDef)):
            uses = [node for node in ast.walk(inner) if isinstance(node, ast.Name) and node.id == name]
            parameters = (node.arg for node in ast.walk(inner.args) if isinstance(node, ast.arg))
            if name not in parameters and all(isinstance(use.ctx, ast.Load) for use in uses):
                found += uses
    return found


@dataclass(eq=False)
class NamedSlot(Restricted, Volatile):
    """A slot in a local. Only `.valid` and `store` take it unevaluated, so `load` refuses every other use."""

    outlives_block: ClassVar[bool] = False
    reservation: Reservation
    name: str
    origin: Span

    def __str__(self) -> str:
        return f"the slot `{self.name}`"

    def load(self, b: Builder) -> Data:
        raise b.error(
            f"{self} is a right to store once, not a value: it allows no arithmetic, and cannot be given a "
            "second name, returned or passed to a helper",
            self.reservation.remedy(self.name),
        )

    def bound_to(self, b: Builder, name: str, role: str) -> Restricted:
        return self.reservation.bound_to(b, name, role)

    def replaced(self, b: Builder) -> None:
        # A loop over a tuple is unrolled, and comes to the same assignment again.
        if b.span() != self.origin:
            raise b.error(f"{self} cannot be reassigned", "Give each slot a name of its own.")


@access.attribute.register(Reservation)
@access.attribute.register(NamedSlot)
def _(owner: Reservation | NamedSlot, b: Builder, name: str) -> Any:
    reservation = owner.reservation if isinstance(owner, NamedSlot) else owner
    if name != "valid":
        raise b.error(f"{owner} has no `{name}`, only `valid`", reservation.remedy())
    return number(reservation.valid)
