"""A record of what a kernel does with its structured resources, for the rules that span statements."""

from __future__ import annotations

from typing import NamedTuple

from treadle import ir


class Use(NamedTuple):
    resource: str | None
    """The parameter's name. None for a count that is passed by itself."""
    operation: str


class Uses:
    def __init__(self) -> None:
        self.by_statement: dict[ir.Statement, Use] = {}
        self.workspaces: set[ir.Buffer] = set()
        self.lists: set[ir.Buffer] = set()
        self.slots: dict[ir.Statement, ir.Statement] = {}
        """For each store through a slot, the claim that made the slot."""

    def note(self, statement: ir.Statement, resource: str | None, operation: str) -> None:
        self.by_statement[statement] = Use(resource, operation)
