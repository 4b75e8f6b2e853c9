"""Cuts a routine into pieces: each parallel loop, and the serial code between two of them.

The loops and branches around those become the graph's own, so that a time loop is reversed as a `td.loop` is.
A piece keeps what the whole routine's proof decided, and so gives the same bits.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from treadle import ir
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.analysis.folds import Scatter, identity
from treadle.compiler.analysis.proof import ParallelSchedule, RangeWalk
from treadle.compiler.passes.simplify import simplify
from treadle.compiler.proofs import prover_of
from treadle.graph.routines import Routine
from treadle.ir.continues import without_continue
from treadle.symbolic import hint

UNBOUNDED = 1 << 20
"""A bound on a loop's trips that is above this says too little to size anything by."""


class _WithoutRules(ir.Rewriter):
    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Rule):
            self.mapping.update(zip(statement.results, self.values(statement.values), strict=True))
        else:
            super().statement(statement)


def without_rules(routine: Routine) -> Routine:
    function = routine.function
    made = _WithoutRules({ir.REVERSE: ir.FALSE}).function(function)
    if made is function:
        return routine
    return Routine.of(simplify(made, forward_stores=False), is_scalar=routine.is_scalar)


def without_jumps(body: ir.Block, running: ir.Var) -> ir.Block:
    """Returns a loop's body in which a `Break` only clears `running`. Other statements stay what they are."""

    def converted(block: ir.Block) -> ir.Block:
        made: ir.Block = []
        for each in block:
            if isinstance(each, ir.Break):
                made += [ir.Set(running, ir.FALSE), ir.Continue()]
            elif isinstance(each, ir.If) and any(ir.jumps([each], ir.Break)):
                made.append(ir.If(each.condition, converted(each.then), converted(each.otherwise)))
            else:
                made.append(each)
        return made

    return without_continue(converted(body))


class ProvedRoutine:
    """A routine with the proof for some numbers, and the pieces that have been cut from it."""

    def __init__(self, routine: Routine, numbers: Sequence[Any]) -> None:
        known = prover_of(routine).known(numbers)
        prover = prover_of(routine).narrowed(known)
        result = prover.prove(known)
        self.function, self.liveness, self.checks = prover.function, prover.liveness, dict(result.checks)
        self.numbers = dict(zip(self.function.params, numbers, strict=True))
        self.spread: dict[ir.Statement, tuple[Any, ParallelSchedule]] = {
            x.loop: (x, outcome) for x, outcome in result.loops if isinstance(outcome, ParallelSchedule)
        }
        self.outermost = {top.loop for top in prover.loops}
        trips = RangeWalk(prover, known, {}).trips.items()
        self.trips: dict[ir.Value, int] = {
            x.index: int(hint(most)) for x, (_, most) in trips if isinstance(x, ir.For)
        }
        """By its index, the most trips of each loop that can be reached."""
        self.running: dict[ir.Statement, ir.Var] = {}
        """For each time loop that a `Break` may end."""
        self.parts = self._parts(self.function.body)
        self._pieces = list(_pieces_in(self.parts))
        self.lasting = self._lasting()
        """The local arrays that outlive a piece, each with the storage that takes its place."""

    def _is_structure(self, statement: ir.Statement) -> bool:
        return any(
            x in self.spread or getattr(x, "condition", None) is ir.REVERSE for x in ir.walk([statement])
        )

    def _parts(self, block: ir.Block) -> list[Any]:
        """Returns pieces, and pairs of a statement and the parts of each of its blocks."""
        made: list[Any] = []
        for is_structure, run in itertools.groupby(block, self._is_structure):
            if not is_structure:
                made.append(Piece(self, list(run)))
            for each in run if is_structure else ():
                blocks = ir.blocks(each)
                if each in self.spread:
                    made.append(Piece(self, [each]))
                    continue
                if not isinstance(each, ir.If):
                    running = ir.Var("running", ir.BOOL)
                    self.running |= {each: running} if any(ir.jumps(blocks[0], ir.Break)) else {}
                    blocks = [without_jumps(blocks[0], running)]
                elif each.condition is ir.REVERSE:
                    blocks[0] = list(itertools.takewhile(lambda x: x not in marks_of(each), blocks[0]))
                made.append((each, [*map(self._parts, blocks)]))
        return made

    def _lasting(self) -> dict[ir.Buffer, ir.Buffer]:
        found = [x for top, _ in self.spread.values() for x in top.shared]
        found += (
            x
            for loop, live in self.liveness.at_head.items()
            if self._is_structure(loop)
            for x in live
            if isinstance(x, ir.Buffer)
        )
        branches = (each for each in ir.walk(self.function.body) if isinstance(each, ir.If))
        found += (x.buffer for each in branches if each.condition is ir.REVERSE for x in marks_of(each)[:-1])
        serial = [x for piece in self._pieces if not piece.top for x in piece.effects.accesses]
        found += (each for at, each in enumerate(serial) if each in serial[:at])
        return {each: replace(each, space="storage") for each in found if each.space == "local"}

    @functools.cached_property
    def users(self) -> dict[ir.Value | ir.Var, set[Piece | None]]:
        """The pieces that need each value and each variable. None stands for the code around them."""
        around = [x for part in _walk(self.parts) if not isinstance(part, Piece) for x in ir.inputs(part[0])]
        found: dict[ir.Value | ir.Var, set[Piece | None]] = {x: {None} for x in self.running.values()}
        found |= {each: {None} for each in ir.leaves([*around, *self.function.results])}
        for piece in self._pieces:
            for each in (*ir.free_values(piece.block), *piece.exposed):
                found.setdefault(each, set()).add(piece)
        return found


def marks_of(custom: ir.If) -> list[Any]:
    """The loads and the rule that end the gradient's arm."""
    rule = custom.then[-1]
    assert isinstance(rule, ir.Rule)
    return [*rule.arguments, rule]


def _walk(parts: list[Any]) -> Any:
    for part in parts:
        yield part
        for inner in () if isinstance(part, Piece) else part[1]:
            yield from _walk(inner)


def _pieces_in(parts: list[Any]) -> Any:
    return (part for part in _walk(parts) if isinstance(part, Piece))


proved_routine: Callable[[Routine, tuple[Any, ...]], ProvedRoutine] = functools.lru_cache(maxsize=256)(
    ProvedRoutine
)


def _exposed(block: ir.Block, assigned: set[ir.Var]) -> list[ir.Var]:
    """The variables that a block may read before it sets them. `assigned` gains those that it always sets."""
    found = []
    for each in block:
        if isinstance(each, ir.Get) and each.var not in assigned:
            found.append(each.var)
        elif isinstance(each, ir.Set):
            assigned.add(each.var)
        ends = [set(assigned) for _ in each.nested]
        found += (
            var for inner, end in zip(ir.blocks(each), ends, strict=True) for var in _exposed(inner, end)
        )
        assigned |= ends[0] & ends[1] if isinstance(each, ir.If) else set()
    return found


class Piece:
    def __init__(self, whole: ProvedRoutine, block: ir.Block) -> None:
        self.whole, self.block, self.effects = whole, block, Effects(block)
        top, schedule = whole.spread.get(block[0], (None, ParallelSchedule(0)))
        self.top, self.axes = top, top.nest[: schedule.axes] if top else []
        self.scatters: dict[ir.Store, Scatter] = dict(schedule.scatters)
        self._folded = [var for fold in top.folds for var in fold.vars] if top else None
        private = (
            set(self.effects.assigned).difference(self._folded) if top and self._folded is not None else set()
        )
        self.exposed = [var for var in dict.fromkeys(_exposed(block, set())) if var not in private]
        self.span = next((x.span for x in ir.walk(block) if getattr(x, "span", None)), None)  # type: ignore[attr-defined]

    @functools.cached_property
    def outputs(self) -> list[Any]:
        """The values and the variables that it leaves for others."""
        defined = [x for each in self.block if not each.nested for x in ir.outputs(each)]
        changed = self.effects.assigned if self._folded is None else self._folded
        return [each for each in (*defined, *changed) if each in self.whole.users]

    @functools.cached_property
    def buffers(self) -> dict[ir.Buffer, ir.Buffer]:
        """Each buffer that it is given, with the storage that it has for that."""
        renamed = {each: self.whole.lasting.get(each, each) for each in self.effects.accesses}
        return {old: new for old, new in renamed.items() if new.space == "storage"}

    @functools.cached_property
    def inputs(self) -> dict[Any, ir.Param]:
        """The values and the variables that it takes, each with its parameter."""
        extents = [extent for buffer in self.buffers for extent in buffer.shape]
        values = [
            x for x in (*extents, *ir.free_values(self.block)) if not isinstance(x, (ir.Const, ir.Builtin))
        ]
        _exposed(self.block, always := set[ir.Var]())
        kept = [each for each in self.outputs if isinstance(each, ir.Var) and each not in always]
        given: dict[Any, None] = dict.fromkeys([*values, *self.exposed, *kept])
        return {
            x: x if isinstance(x, ir.Param) else ir.Param(getattr(x, "name", "value"), x.type) for x in given
        }

    def function(self, copier: PieceCopier) -> ir.Function:
        """The piece as a function of its own."""
        copier.out += (ir.Set(each, param) for each, param in self.inputs.items() if isinstance(each, ir.Var))
        copier.extend(self.block)
        results = [copier.emit(ir.Get(x)) if isinstance(x, ir.Var) else copier.value(x) for x in self.outputs]
        buffers, params = (*self.buffers.values(),), (*self.inputs.values(),)
        return ir.Function(self.whole.function.name, buffers, params, copier.out, (*results,))

    @functools.cached_property
    def routine(self) -> Routine:
        """It still has its rules."""
        return Routine.of(self.function(PieceCopier(self, self.scatters)))


class PieceCopier(ir.Cloner):
    """Copies a piece, with its scatters as atomic updates and its loops in the modes that the proof found."""

    def __init__(self, piece: Piece, scatters: Mapping[ir.Store, Scatter]) -> None:
        super().__init__({old: new for old, new in piece.inputs.items() if isinstance(old, ir.Value)})
        self.piece, self._scatters = piece, scatters
        self._updated = {load: identity(operator, load.type) for operator, load, _ in scatters.values()}
        self.mapping[ir.REVERSE] = ir.FALSE

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Access):
            self.access(statement, self.piece.buffers.get(statement.buffer, statement.buffer))
        elif isinstance(statement, (ir.For, ir.Loop)):
            self.loop(statement)
        elif not (isinstance(statement, ir.Fresh) and statement.buffer in self.piece.buffers):
            super().statement(statement)

    def access(self, access: ir.Access, buffer: ir.Buffer) -> None:
        if isinstance(access, ir.Load) and access in self._updated:
            self.mapping[access] = self._updated[access]
        elif isinstance(access, ir.Store) and access in self._scatters:
            operation, _, terms = self._scatters[access]
            place = buffer, self.values(access.indices), self.value(access.offset), access.storage
            self.out += (
                ir.Atomic(*place, operation, (x,), span=access.span)
                for x in self.values(terms or [access.value])
            )
        else:
            self.emit(self.copy(access, buffer=buffer))

    def loop(self, loop: ir.For | ir.Loop) -> None:
        axes, changes = self.piece.axes, {}
        if loop in axes:
            mode = loop.mode if loop.mode in ("ordered", "tree") else "array"
            changes = {"mode": mode, "nest": "none" if loop is axes[-1] else "axis"}
        elif loop.mode != "tree" and loop not in self.piece.whole.outermost:
            changes = {"mode": "plain"} | ({"nest": "none"} if isinstance(loop, ir.For) else {})
        self.emit(self.clone(loop, **changes))
