"""Cuts a program's IR at its draws, which the host must queue between the functions that a tier runs."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from treadle import ir
from treadle.compiler.analysis.effects import Effects, holds
from treadle.compiler.programs.runs import HostCommand


@dataclass(eq=False)
class CodeSegment:
    """Code that becomes one function."""

    body: ir.Block
    results: tuple[ir.Var, ...] = ()
    command: HostCommand | None = None
    """What follows it. The results are then its gate, if it `is_gated`, and its values that are computed."""
    is_gated: bool = False


@dataclass
class SegmentLoop:
    """A loop that the host runs. The result of its last segment says whether it is still running."""

    trips: int
    body: list[CodeSegment | SegmentLoop]


def cut(
    body: ir.Block, results: tuple[ir.Var, ...], gate: ir.Var | None = None
) -> list[CodeSegment | SegmentLoop]:
    """No value may be used across a draw, or across a loop or branch around one, except through a variable.

    If there is a `gate`, the code runs only while that is true.
    """
    cutter = _Cutter()
    cutter.block(body, gate)
    return [*cutter.done, CodeSegment(cutter.code, results)]


class _Cutter:
    """A branch around a draw is flattened: its arms stand in a row, each under a variable as its gate."""

    def __init__(self) -> None:
        self.done: list[CodeSegment | SegmentLoop] = []
        self.code: ir.Block = []

    def _end(self, segment: CodeSegment) -> None:
        self.done.append(segment)
        self.code = []

    def block(self, block: ir.Block, gate: ir.Var | None) -> None:
        pending: ir.Block = []

        def flush(*values: ir.Value) -> list[ir.Var]:
            """Emits the pending code. Gives a variable for each value, which is 0 if the gate is shut."""
            holders = [ir.Var("held", value.type) for value in values]
            self.code += (ir.Set(holder, ir.const(holder.type, 0)) for holder in holders)
            gated = [*pending, *map(ir.Set, holders, values)]
            self.code += [is_open := ir.Get(gate), ir.If(is_open, gated)] if gate else gated
            pending.clear()
            return holders

        for statement in block:
            if isinstance(statement, HostCommand):
                holders = flush(*(value for value in statement.values if not value.static))
                self._end(CodeSegment(self.code, (*filter(None, [gate]), *holders), statement, bool(gate)))
            elif isinstance(statement, ir.If) and holds(statement, HostCommand):
                taken, skipped = flush(statement.condition, ~statement.condition)
                self.block(statement.then, gate if statement.condition is ir.TRUE else taken)
                self.block(statement.otherwise, skipped)
            elif isinstance(statement, ir.DeviceLoop) and holds(statement, HostCommand):
                (running,) = flush(ir.TRUE)
                self._end(CodeSegment(self.code))
                *body, last = statement.body
                # The loop's only `Break` is in its last statement.
                if isinstance(last, ir.If) and any(ir.jumps([last])):
                    last = ir.If(last.condition, [ir.Set(running, ir.FALSE)])
                trips = int(ir.number_of(statement.stop) or 0)
                self.done.append(SegmentLoop(trips, cut([*body, last], (running,), running)))
            else:
                pending.append(statement)
        flush()


def segments_in(parts: list[CodeSegment | SegmentLoop]) -> list[CodeSegment]:
    return [
        x for part in parts for x in (segments_in(part.body) if isinstance(part, SegmentLoop) else [part])
    ]


def shared_variables(segments: list[CodeSegment]) -> list[ir.Var]:
    """Returns those that more than one segment uses."""
    users: Counter[ir.Var] = Counter()
    for segment in segments:
        effects = Effects(segment.body)
        users.update(dict.fromkeys([*effects.read, *effects.assigned, *segment.results], 1))
    return [var for var, count in users.items() if count > 1]
