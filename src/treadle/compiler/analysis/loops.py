"""The part of the race proof that needs no arguments: each top-level loop's shape and its locals."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

from treadle import ir
from treadle.compiler.analysis.conflicts import Conflict, Diagnosis
from treadle.compiler.analysis.effects import Effects, sources
from treadle.compiler.analysis.folds import Fold, FoldFinder, Scatter
from treadle.compiler.analysis.liveness import Liveness

_FEW = 16


def top_level_loops(block: ir.Block) -> Iterator[ir.For | ir.Loop]:
    for statement in block:
        if isinstance(statement, (ir.For, ir.Loop)):
            if statement.mode != "plain":
                yield statement
        else:
            for inner in ir.blocks(statement):
                yield from top_level_loops(inner)


def nest_of(loop: ir.For) -> list[ir.For]:
    """Returns the loop, and those inside it that could form one index space with it."""
    nest = [loop]
    while nest[-1].nest != "none" and len(nest[-1].body) == 1:
        (inner,) = nest[-1].body
        if (
            not isinstance(inner, ir.For)
            or inner.mode in ("plain", "steps")
            or any(ir.jumps(inner.body, ir.Break))
        ):
            break
        if {outer.index for outer in nest} & set(ir.leaves(ir.inputs(inner))):
            break
        nest.append(inner)
    return nest


def _holds_float_scatter(loop: ir.For | ir.Loop) -> bool:
    """Whether a loop inside it has one that would be exact."""
    for inner in (each for each in ir.walk(loop.body) if isinstance(each, ir.For)):
        if inner.mode == "scatter" or (inner.mode, loop.mode) == ("parallel", "quiet"):
            stores = [x for x in ir.walk(inner.body) if isinstance(x, ir.Store) and x.storage.is_float]
            places = sources(
                [at for x in stores if x.buffer.space != "local" for at in x.indices], inner.body
            )
            if stores and (inner.mode == "scatter" or any(isinstance(each, ir.Load) for each in places)):
                return True
    return False


class TopLoop:
    """A loop that is parallel unless `conflict`, or the proof for a call's arguments, says otherwise."""

    def __init__(self, loop: ir.For | ir.Loop, liveness: Liveness, outer: TopLoop | None = None) -> None:
        """`outer` is the loop around it, if that one runs in order."""
        self.loop, self.outer, self._liveness = loop, outer, liveness
        self.is_array_statement = loop.mode in ("array", "tree", "ordered")
        self.effects = Effects(loop.body)
        self.nest = nest_of(loop) if isinstance(loop, ir.For) else []
        self.declared_axes = 1 + next((n for n, axis in enumerate(self.nest) if axis.nest != "axis"), 0)
        """How many axes must be parallel for the loop to count as parallel."""
        live = liveness.at_head[loop]
        self.shared = [each for each in self.effects.accesses if each.space != "local" or each in live]
        """The buffers that iterations have in common."""
        carried = [var for var in self.effects.assigned if var in live]
        self._finder = FoldFinder(loop.body, self.effects, carried)
        self.folds: list[Fold] = self._finder.folds()
        self._scatters: dict[tuple[object, ...], dict[ir.Store, Scatter] | None] = {}
        self.diagnosis = Diagnosis(loop, self.effects, carried, self._finder)
        self.conflict = self._control_conflict() or self._local_conflict(carried, liveness)
        if outer and not (self.conflict or self.is_array_statement or loop.mode == "scatter"):
            self.conflict = self._inner_conflict()

    @property
    def around(self) -> list[TopLoop]:
        return [*self.outer.around, self.outer] if self.outer else []

    @cached_property
    def inner(self) -> list[TopLoop]:
        """The loops inside it that may be parallel if it is not."""
        return [TopLoop(loop, self._liveness, self) for loop in top_level_loops(self.loop.body)]

    def _inner_conflict(self) -> Conflict | None:
        for fold in self.folds:
            if fold.operator in ("add", "mul") and not fold.any_order:
                cause = f"the float total `{fold.vars[0].name}` keeps its order from left to right"
                return Conflict(cause, None, "For tree order, use `np.sum` of an array.", is_race=False)
        bounds = [[int(x.value) for x in ir.inputs(axis) if isinstance(x, ir.Const)] for axis in self.nest]
        is_constant = all(len(each) == 3 for each in bounds) and not Effects(self.nest[-1].body).loops
        if is_constant and math.prod([len(range(*each)) for each in bounds]) <= _FEW:
            return Conflict("it has too few iterations to gain", None, "", is_race=False)
        return None

    @cached_property
    def varying(self) -> set[ir.Value]:
        """The values in the loop that may differ from one iteration to another."""
        found: set[ir.Value] = set()
        seen: set[ir.Value] = set()
        for statement in ir.walk([self.loop]):
            seen.update(operands := ir.postorder(ir.inputs(statement), seen))
            for value in operands:
                if not found.isdisjoint(value.args):
                    found.add(value)
            is_steady = (
                isinstance(statement, ir.Bound)
                or (isinstance(statement, ir.Get) and statement.var not in self.effects.assigned)
                or (isinstance(statement, ir.Load) and statement.buffer not in self.effects.written)
            )
            if not is_steady or not found.isdisjoint(ir.inputs(statement)):
                found.update(ir.outputs(statement))
        return found

    @property
    def is_exact(self) -> bool:
        """Whether it may have exact scatters. Inside a `@td.kernel`'s loop they have always run in order."""
        is_free = not self.outer or self.around[0].loop.mode == "quiet"
        return self.loop.mode == "scatter" or (self.loop.mode == "parallel" and is_free)

    def scatters(
        self, accesses: Sequence[ir.Access], *, exact: bool = False
    ) -> dict[ir.Store, Scatter] | None:
        """Returns some accesses to one buffer as scatters, if that is all that they are."""
        key = (exact, *accesses)
        if key not in self._scatters:
            float_sum = "add" if self.loop.mode == "unordered" else "sum" if exact else None
            self._scatters[key] = self._finder.scatters(accesses, float_sum)
        return self._scatters[key]

    def _control_conflict(self) -> Conflict | None:
        if self.loop.mode == "steps":
            return Conflict("its steps depend on each other", None, "", is_race=False)
        if self.loop.mode in ("range", "quiet") and _holds_float_scatter(self.loop):
            return Conflict(
                "the scatter inside it is exact only as a loop of its own", None, "", is_race=False
            )
        if isinstance(self.loop, ir.Loop):
            return self.diagnosis.while_loop()
        loop = self.loop
        while True:
            if breaks := [jump for jump in ir.jumps(loop.body) if isinstance(jump, ir.Break)]:
                return self.diagnosis.early_exit(breaks)
            inner = next((each for each in loop.body if isinstance(each, ir.For)), None)
            if loop.nest != "axis" or inner is None:
                return None
            loop = inner

    def _local_conflict(self, carried: list[ir.Var], liveness: Liveness) -> Conflict | None:
        folded = {var for fold in self.folds for var in fold.vars}
        others = [var for var in carried if var not in folded]
        # A local that the loop reads is named first, as it is often why the others are no reductions.
        for var in others:
            if var in self.effects.read or var not in liveness.after[self.loop]:
                return self.diagnosis.carried_local(var)
        return self.diagnosis.last_value(others[0]) if others else None
