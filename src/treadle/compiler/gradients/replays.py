"""Runs a piece's statements again in its backward run, for the values that the derivatives need.

Memory is as it was before the piece. A store is repeated only if a load that is needed may follow it, and is
then logged, so that it can be undone.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from treadle import ir
from treadle.compiler.gradients.logs import UndoLog


@dataclass
class Replaying:
    """What all replays in one backward routine share."""

    repeated: set[ir.Buffer] = field(default_factory=set)
    """The buffers whose stores are made again."""
    logs: dict[tuple[ir.Buffer, ir.ScalarType], UndoLog] = field(default_factory=dict)
    origins: dict[ir.Statement, ir.Access] = field(default_factory=dict)
    """The piece's own access for each load, and for each stand-in for an atomic's value."""

    def logs_of(self, buffers: Mapping[ir.Buffer, object] | set[ir.Buffer]) -> Iterator[UndoLog]:
        return (log for log in self.logs.values() if log.buffer in buffers)


class Replayer(ir.Cloner):
    def __init__(self, shared: Replaying, mapping: Mapping[ir.Value, ir.Value], out: ir.Block) -> None:
        super().__init__(mapping)
        self._shared, self.out = shared, out

    def statement(self, statement: ir.Statement) -> None:
        shared = self._shared
        if isinstance(statement, ir.Rule):
            self.mapping.update(
                zip(statement.results, self.values(statement.nearby or statement.values), strict=True)
            )
        elif isinstance(statement, ir.Store):
            if statement.buffer in shared.repeated:
                made = self.copy(statement)
                if log := shared.logs.get((made.buffer, made.storage)):
                    log.push(self.out, made)
                self.emit(made)
        elif isinstance(statement, (ir.Load, ir.Atomic)):
            place = (
                statement.buffer,
                self.values(statement.indices),
                self.value(statement.offset),
                statement.storage,
            )
            self.mapping[statement] = load = self.emit(ir.Load(*place, span=statement.span))
            shared.origins[load] = statement
        elif not isinstance(statement, ir.Fresh):
            super().statement(statement)
