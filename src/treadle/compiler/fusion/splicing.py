"""Copies the functions of several calls into one, and merges the loops of a group."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from treadle import ir
from treadle.compiler.fusion.outlines import statements_of


class Piece(NamedTuple):
    """A call's specialised function, and what its buffers and parameters are in the larger one."""

    function: ir.Function
    buffers: Sequence[ir.Buffer]
    values: Sequence[ir.Value]
    results: Sequence[ir.Var]
    """Where to leave them."""
    call: int = 0
    renumber: Callable[[ir.Site], ir.Site] | None = None


class _Copier(ir.Cloner):
    """Nothing of the copy is shared with another copy of the same function."""

    def __init__(self, piece: Piece, label: int) -> None:
        super().__init__(dict(zip(piece.function.params, piece.values, strict=True)))
        self._piece = piece
        self._label = label
        self._own: dict[Any, Any] = dict(zip(piece.function.buffers, piece.buffers, strict=True))

    def _fresh(self, old: Any) -> Any:
        if old not in self._own:
            self._own[old] = ir.Var(old.name, old.type) if isinstance(old, ir.Var) else replace(old)
        return self._own[old]

    def statement(self, statement: ir.Statement) -> None:
        held = vars(statement)
        changes = {
            name: self._fresh(each) for name, each in held.items() if isinstance(each, (ir.Var, ir.Buffer))
        }
        if isinstance(statement, ir.Parallel):
            changes["label"] = self._label
        elif isinstance(statement, ir.Attempt):
            changes["call"] = self._piece.call
        elif isinstance(statement, ir.Check) and self._piece.renumber:
            changes["site"] = self._piece.renumber(statement.site)
        self.emit(self.clone(statement, **changes))

    def reduction(self, reduction: ir.Reduction) -> ir.Reduction:
        return replace(super().reduction(reduction), partials=tuple(map(self._fresh, reduction.partials)))

    def whole(self) -> ir.Block:
        body = self.block(statements_of(self._piece.function))
        return body + list(map(ir.Set, self._piece.results, self.values(self._piece.function.results)))


def splice(
    pieces: Sequence[Piece], registers: Collection[ir.Buffer], *, label: int = 0, fails_alone: bool
) -> ir.Block:
    """One group. With `fails_alone`, a failure ends only its own call, else the `Attempt` around it."""

    def own(piece: Piece, block: ir.Block) -> ir.Block:
        return [ir.Attempt(block, piece.call)] if fails_alone else block

    if len(pieces) == 1 and not registers:
        return own(pieces[0], _Copier(pieces[0], label).whole())
    prologue: ir.Block = []
    loops: list[ir.Parallel] = []
    for piece in pieces:
        block = _Copier(piece, label).whole()
        at, loop = next((at, each) for at, each in enumerate(block) if isinstance(each, ir.Parallel))
        prologue += block[:at]
        loops.append(loop)
    counters = loops[0].counters
    merger = _Merger(
        registers,
        {own: shared for each in loops for own, shared in zip(each.counters, counters, strict=True)},
    )
    body = merger.block([statement for each in loops for statement in each.body])
    zeros = [ir.Set(var, ir.const(var.type, 0)) for var in merger.variables.values()]
    merged = replace(loop, counters=counters, extents=loops[0].extents, body=[*zeros, *body])
    return [*prologue, merged, *own(piece, block[at + 1 :])]


class _Merger(ir.Rewriter):
    def __init__(self, registers: Collection[ir.Buffer], counters: dict[ir.Value, ir.Value]) -> None:
        super().__init__(counters)
        self._registers = registers
        self.variables: dict[tuple[ir.Buffer, ir.Value], ir.Var] = {}

    def statement(self, statement: ir.Statement) -> None:
        if not isinstance(statement, ir.Access) or statement.buffer not in self._registers:
            super().statement(statement)
            return
        fresh = ir.Var(statement.buffer.name, statement.storage.loaded)
        var = self.variables.setdefault((statement.buffer, statement.offset), fresh)
        self.redirect(statement, var)
