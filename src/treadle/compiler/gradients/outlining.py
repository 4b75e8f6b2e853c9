"""Replaces a call by the calls of its routine's pieces, in loops and branches of the graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from treadle import ir
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.gradients.pieces import UNBOUNDED, Piece, ProvedRoutine, marks_of, proved_routine
from treadle.compiler.proofs import prover_of
from treadle.graph.nodes import (
    Allocate,
    ArrayName,
    Branch,
    Call,
    Carry,
    CustomNode,
    Held,
    LoopNode,
    Node,
    as_value,
)
from treadle.ir.counting import trip_count

Pin = Callable[[Sequence[Any]], list[Any] | None]
"""Computes values that follow from a program's plain arguments, and ties its recording to those."""


@dataclass(eq=False, repr=False)
class PieceCall(Call):
    piece: Piece = field(kw_only=True)


def _proved(call: Call, numbers: Sequence[Any]) -> ProvedRoutine:
    relevant = prover_of(call.routine).relevant
    given = (ir.number_of(x) if isinstance(x, ir.Value) else x for x in numbers)
    return proved_routine(call.routine, tuple([x if at in relevant else None for at, x in enumerate(given)]))


def outlined(call: Call, pin: Pin) -> list[Node]:
    whole, numbers = _proved(call, call.numbers), list(call.numbers)
    # What a loop overwrites may have to be saved, so its length is worth a recording of its own.
    loops = (x for x in ir.walk(whole.function.body) if isinstance(x, ir.For) and x not in whole.spread)
    unbounded = (x for x in loops if whole.trips.get(x.index, 0) > UNBOUNDED and Effects(x.body).written)
    bounds = set(ir.leaves(value for loop in unbounded for value in ir.inputs(loop)))
    for at, param in enumerate(whole.function.params):
        if param in bounds and param.type.is_int and isinstance(numbers[at], ir.Value):
            (numbers[at],) = pin([numbers[at]]) or [numbers[at]]
    return _Outliner(call, _proved(call, numbers), numbers).nodes


class _Outliner:
    def __init__(self, call: Call, whole: ProvedRoutine, numbers: Sequence[Any]) -> None:
        self._call, self._whole = call, whole
        function = whole.function
        self._values = ir.Rewriter(
            {x: as_value(y, x.type) for x, y in zip(function.params, numbers, strict=True)}
        )
        self._variables: dict[ir.Var, ir.Value] = {}
        own = {each: ArrayName.blank(each.nbytes, each.itemsize) for each in whole.lasting}
        self._arrays = dict(zip(function.buffers, call.arrays, strict=True)) | own
        self.nodes = [*map(Allocate, own.values()), *self._block(whole.parts)]
        if call.results:
            self.nodes.append(Carry([*zip(call.results, self._values.values(function.results), strict=True)]))

    def _now(self, each: ir.Value | ir.Var) -> ir.Value:
        if isinstance(each, ir.Var):
            return self._variables.get(each) or ir.const(each.type, 0)
        return self._values.value(each)

    def _block(self, parts: list[Any]) -> list[Node]:
        made: list[Node] = []
        for part in parts:
            if isinstance(part, Piece):
                made += self._piece(part)
            elif not isinstance(part[0], ir.If):
                made += self._loop(part[0], *part[1])
            else:
                made += (self._custom if part[0].condition is ir.REVERSE else self._branch)(part[0], *part[1])
        return made

    def _piece(self, piece: Piece) -> list[Node]:
        if all(isinstance(each, (ir.Get, ir.Set)) for each in piece.block):
            for each in piece.block:
                if isinstance(each, ir.Set):
                    self._variables[each.var] = self._now(each.value)
                elif isinstance(each, ir.Get):
                    self._values.mapping[each] = self._now(each.var)
            return []
        numbers = [x.value if isinstance(x, ir.Const) else x for x in map(self._now, piece.inputs)]
        results = tuple(Held(self._call.name, each.type) for each in piece.outputs)
        for output, held in zip(piece.outputs, results, strict=True):
            (self._variables if isinstance(output, ir.Var) else self._values.mapping)[output] = held
        arrays, routine = [self._arrays[each] for each in piece.buffers], piece.routine
        options: Any = {"results": results, "settings": self._call.settings, "piece": piece}
        return [PieceCall(self._call.name, arrays, routine.writes, numbers, routine, **options)]

    def _custom(self, custom: ir.If, backward: list[Any], forward: list[Any]) -> list[Node]:
        arrays = [self._arrays[load.buffer] for load in marks_of(custom)[:-1]]
        output, *inputs = zip(arrays[::2], arrays[1::2], strict=True)
        elements = [(x.storage.size, ((0, x.storage),)) for x in marks_of(custom)[2:-1:2]]
        return [CustomNode(self._block(forward), self._block(backward), [output], inputs, elements)]

    def _branch(self, branch: ir.If, *arms: list[Any]) -> list[Node]:
        if isinstance(condition := self._now(branch.condition), ir.Const):
            return self._block(arms[not condition.value])
        before, blocks, ends = self._variables, [], []
        for arm in arms:
            self._variables = dict(before)
            blocks.append(self._block(arm))
            ends.append(self._variables)
        changed = {x: Held(x.name, x.type) for x in ends[0] | ends[1] if ends[0].get(x) is not ends[1].get(x)}
        for block, self._variables in zip(blocks, ends, strict=True):
            block.append(Carry([(held, self._now(var)) for var, held in changed.items()]))
        self._variables |= changed
        return [Branch("", condition, *blocks)]

    def _loop(self, loop: ir.For | ir.Loop, parts: list[Any]) -> list[Node]:
        counter, most, condition = Held("iteration", ir.I32), ir.I32.highest, ir.TRUE
        if isinstance(loop, ir.For):
            start, stop, step = map(self._now, ir.inputs(loop))
            self._values.mapping[loop.index] = start + ir.cast(counter, start.type) * step
            if isinstance(count := trip_count(start, stop, step), ir.Const):
                most = min(int(count.value), most)
            else:
                most = min(self._whole.trips.get(loop.index, 0), most)
                condition = ir.cast(counter, count.type) < count
        if not most:
            return []
        running = self._whole.running.get(loop)
        live = self._whole.liveness.at_head[loop] | self._whole.liveness.after[loop]
        carried = [var for var in Effects(loop.body).assigned if var in live]
        if running:
            self._variables[running] = ir.TRUE
        heads = {var: Held(var.name, var.type) for var in (*carried, *filter(None, [running]))}
        entry = Carry([(held, self._now(var)) for var, held in heads.items()])
        self._variables |= heads
        body = [*self._block(parts), Carry([(held, self._now(var)) for var, held in heads.items()])]
        self._variables |= heads
        condition &= heads[running] if running else ir.TRUE
        name = f"line {loop.span.line}" if loop.span else "loop"
        return [entry, LoopNode(name, "", most, 0, "auto", counter, [], condition, body)]
