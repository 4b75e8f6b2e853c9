"""The part of the race proof that needs no arguments: each top-level loop's shape and its locals."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from treadle import ir
from treadle.analysis.effects import Effects
from treadle.analysis.folds import Fold, FoldFinder, Scatter
from treadle.analysis.liveness import Liveness
from treadle.errors import Span


class Conflict(NamedTuple):
    """Why a loop cannot run in parallel."""

    cause: str
    span: Span | None
    remedy: str


def top_level_loops(block: ir.Block) -> Iterator[ir.For | ir.Loop]:
    for statement in block:
        if isinstance(statement, (ir.For, ir.Loop)):
            if statement.mode != "plain":
                yield statement
        else:
            for inner in ir.blocks(statement):
                yield from top_level_loops(inner)


def nest_of(loop: ir.For) -> list[ir.For]:
    """The loop, and those inside it that could form one index space with it."""
    nest = [loop]
    while nest[-1].nest != "none" and len(nest[-1].body) == 1:
        (inner,) = nest[-1].body
        if not isinstance(inner, ir.For) or inner.mode == "plain" or any(ir.jumps(inner.body, ir.Break)):
            break
        if {outer.index for outer in nest} & set(ir.leaves(ir.inputs(inner))):
            break
        nest.append(inner)
    return nest


class TopLoop:
    """A loop that is parallel unless `conflict`, or the proof for a call's arguments, says otherwise."""

    def __init__(self, loop: ir.For | ir.Loop, liveness: Liveness) -> None:
        self.loop = loop
        self.effects = Effects(loop.body)
        self.nest = nest_of(loop) if isinstance(loop, ir.For) else []
        self.declared_axes = 1 + next((n for n, axis in enumerate(self.nest) if axis.nest != "axis"), 0)
        """How many axes must be parallel for the loop to count as parallel."""
        live = liveness.at_head[loop]
        self.shared = [
            buffer for buffer in self.effects.accesses if buffer.space != "local" or buffer in live
        ]
        """The buffers that iterations have in common."""
        self.folds: list[Fold] = []
        carried = [var for var in self.effects.assigned if var in live]
        self._finder = FoldFinder(loop.body, self.effects, carried)
        self._scatters: dict[ir.Buffer, dict[ir.Store, Scatter] | None] = {}
        self.conflict = self._control_conflict() or self._local_conflict(carried, liveness)

    @cached_property
    def varying(self) -> set[ir.Value]:
        """The values of its statements that may differ from one iteration to another."""
        found: set[ir.Value] = set()
        for statement in ir.walk([self.loop]):
            is_steady = (
                isinstance(statement, ir.Bound)
                or (isinstance(statement, ir.Get) and statement.var not in self.effects.assigned)
                or (isinstance(statement, ir.Load) and statement.buffer not in self.effects.written)
            )
            if not is_steady or not found.isdisjoint(ir.leaves(ir.inputs(statement))):
                found.update(ir.outputs(statement))
        return found

    def scatters(self, buffer: ir.Buffer) -> dict[ir.Store, Scatter] | None:
        if buffer not in self._scatters:
            self._scatters[buffer] = self._finder.scatters(buffer, floats=self.loop.mode == "unordered")
        return self._scatters[buffer]

    def _control_conflict(self) -> Conflict | None:
        if isinstance(self.loop, ir.Loop):
            return Conflict(
                "each iteration of a `while` decides whether there is another",
                None,
                "Write a `for` over a range, or repeat the kernel's call from Python.",
            )
        loop = self.loop
        while True:
            for jump in ir.jumps(loop.body, ir.Break):
                assert isinstance(jump, ir.Break)
                return Conflict(
                    "it can end early, so an iteration runs only if no earlier one ended it",
                    jump.span,
                    "Let every iteration run, and find the answer with a reduction such as `min` or `or`.",
                )
            inner = next((each for each in loop.body if isinstance(each, ir.For)), None)
            if loop.nest != "axis" or inner is None:
                return None
            loop = inner

    def _local_conflict(self, carried: list[ir.Var], liveness: Liveness) -> Conflict | None:
        self.folds = [fold for var in carried if (fold := self._finder.fold(var))]
        folded = {var for fold in self.folds for var in fold.vars}
        for var in carried:
            if var in folded:
                continue
            update = self.effects.assigned[var][0]
            if var not in self.effects.read and var in liveness.after[self.loop]:
                return Conflict(
                    f"`{var.name}` is assigned in it and read after it, so the last iteration would decide",
                    update.span,
                    f"Make `{var.name}` a reduction, store it in an array, or use another name "
                    "after the loop.",
                )
            return Conflict(
                f"`{var.name}` carries a value out of an iteration, and is not a reduction with one operator",
                update.span,
                f"Give `{var.name}` a value at the start of each iteration, or only update it (as in "
                f"`{var.name} += e`) and read it after the loop.",
            )
        return None
