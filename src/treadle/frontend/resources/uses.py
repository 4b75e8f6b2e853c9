"""A record of what a function does with its structured resources, for the rules that span statements."""

from __future__ import annotations

from typing import NamedTuple

from treadle import ir
from treadle.errors import Span


class Use(NamedTuple):
    resource: str
    operation: str
    """The method that the author called, or `count`."""


class Uses:
    def __init__(self) -> None:
        self.by_statement: dict[ir.Statement, Use] = {}
        self.kinds: dict[ir.Buffer, str] = {}
        """For the elements of each resource: `workspace`, `atomics` or `append list`."""
        self.slots: dict[ir.Statement, tuple[ir.Statement, Span]] = {}
        """For each store through a slot: the claim that made the slot, and where the store is."""
        self.strays: dict[str, str] = {}
        """By counter: a workspace that is claimed with it, and is not its target."""

    def note(self, statement: ir.Statement, resource: str, operation: str) -> None:
        self.by_statement[statement] = Use(resource, operation)
