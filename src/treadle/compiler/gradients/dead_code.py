"""Drops what a backward routine computes in vain. Nothing in it can fail or run for ever."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace

from treadle import ir
from treadle.compiler.analysis.dependences import Dependences
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.analysis.liveness import Live, Liveness
from treadle.compiler.passes.simplify import Forwarder, pruned
from treadle.graph.nodes import Call
from treadle.graph.routines import Routine


class _SureLiveness(Liveness):
    def _simple(self, statement: ir.Statement, live: Live) -> bool:
        return (
            statement in self.needed if isinstance(statement, ir.Bound) else super()._simple(statement, live)
        )

    def _block(self, block: ir.Block, live: Live, targets: tuple[Live, Live]) -> Live:
        for statement in reversed(block):
            if not _is_idle(statement, live):
                live = super()._block([statement], live, targets)
        return set(live)


def _is_idle(statement: ir.Statement, live: Live) -> bool:
    """Whether it is a loop that changes nothing which is needed. Its jumps alone would keep it."""
    if not isinstance(statement, (ir.For, ir.Loop)):
        return False
    effects = Effects(statement.body)
    return live.isdisjoint(effects.assigned) and all(
        x.space == "local" and x not in live for x in effects.written
    )


def without_dead_code(block: ir.Block, results: Iterable[ir.Value]) -> ir.Block:
    """The statements that stay are the same objects."""
    return pruned(block, _SureLiveness(block, results).kept)


def order_in(block: ir.Block) -> Callable[[ir.Access, ir.Access], bool]:
    """Returns a test of whether one access may precede another of the same number, in one iteration."""
    dependences, positions = (
        Dependences(block, Effects(block)),
        {x: at for at, x in enumerate(ir.walk(block))},
    )

    def may_precede(first: ir.Access, second: ir.Access) -> bool:
        offsets = ir.number_of(first.offset), ir.number_of(second.offset)
        if first.storage is not second.storage or (None not in offsets and offsets[0] != offsets[1]):
            return False
        ours, theirs = ([x, *dependences.around(x)] for x in (first, second))
        common = [each for each in ours if each in theirs]
        if any(isinstance(each, (ir.For, ir.Loop)) and each.mode != "array" for each in common):
            return True
        if common and isinstance(common[0], ir.If):
            sides = {way[way.index(common[0]) - 1] in common[0].then for way in (ours, theirs)}
            if len(sides) > 1:
                return False
        return positions[first] < positions[second]

    return may_precede


class _WithoutStores(ir.Rewriter):
    def __init__(self, buffers: set[ir.Buffer]) -> None:
        super().__init__()
        self._buffers = buffers

    def statement(self, statement: ir.Statement) -> None:
        if not (isinstance(statement, ir.Access) and statement.writes and statement.buffer in self._buffers):
            super().statement(statement)


def tidied(function: ir.Function) -> ir.Function:
    function = Forwarder(forward_stores=False).function(function)
    return replace(function, body=without_dead_code(function.body, function.results))


@functools.lru_cache(maxsize=1024)
def _trimmed(
    routine: Routine, dead: frozenset[int], wanted: tuple[int, ...]
) -> tuple[Routine, list[int], list[int]]:
    function = routine.function
    effects, may_precede = Effects(function.body), order_in(function.body)
    # A resource's update may give a value, and the other buffers may be read back.
    unread = {
        buffer
        for buffer in (function.buffers[at] for at in dead)
        for accesses in [effects.accesses.get(buffer, [])]
        if not any(isinstance(x, ir.Atomic) and not x.type.is_float for x in accesses)
        and not any(x.writes and not y.writes and may_precede(x, y) for x in accesses for y in accesses)
    }
    function = tidied(
        _WithoutStores(unread).function(
            replace(function, results=tuple(function.results[at] for at in wanted))
        )
    )
    accessed = Effects(function.body).accesses
    buffers = [at for at, each in enumerate(function.buffers) if each in accessed]
    used = set(
        ir.leaves(
            [*ir.roots(function.body), *function.results, *(x for each in accessed for x in each.shape)]
        )
    )
    params = [at for at, each in enumerate(function.params) if each in used]
    made = replace(
        function,
        buffers=tuple(function.buffers[at] for at in buffers),
        params=tuple(function.params[at] for at in params),
    )
    return Routine.of(made, is_scalar=routine.is_scalar), buffers, params


def trimmed(call: Call, is_live: Callable[[object], bool]) -> Call:
    """Returns a call that gives only what is live afterwards, and takes only what it needs for that."""
    if call.routine.kind == "entry":
        return call
    dead = frozenset(at for at, array in enumerate(call.arrays) if call.writes[at] and not is_live(array))
    wanted = tuple(at for at, held in enumerate(call.results) if is_live(held))
    routine, buffers, params = _trimmed(call.routine, dead, wanted)
    arrays, numbers = [call.arrays[at] for at in buffers], [call.numbers[at] for at in params]
    results = tuple(call.results[at] for at in wanted)
    return Call(call.name, arrays, routine.writes, numbers, routine, call.clears, results=results)
