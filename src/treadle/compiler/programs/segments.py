"""Cuts a program's IR at its draws, which the host must queue between the functions that a tier runs."""

from __future__ import annotations

from typing import NamedTuple

from treadle import ir
from treadle.compiler.analysis.effects import Effects, holds
from treadle.compiler.programs.bodies import HostCommand


class CodeSegment(NamedTuple):
    body: ir.Block
    results: tuple[ir.Var, ...] = ()
    halt: HostCommand | None = None
    """What follows it. The results are then whether it is to run, unless it always is, and its values."""
    is_gated: bool = False


class Repeat(NamedTuple):
    """The last code of its body gives whether it is still running."""

    trips: int
    body: list[CodeSegment | Repeat]


def cut(body: ir.Block, results: tuple[ir.Var, ...]) -> list[CodeSegment | Repeat]:
    cutter = _Cutter()
    cutter.block(body, None)
    return cutter.finish(results)


class _Cutter:
    """No value is used across a draw, or a loop or branch around one: the lowering goes through variables."""

    def __init__(self) -> None:
        self._done: list[CodeSegment | Repeat] = []
        self._code: ir.Block = []

    def finish(self, results: tuple[ir.Var, ...]) -> list[CodeSegment | Repeat]:
        return [*self._done, CodeSegment(self._code, results)]

    def _end(self, code: CodeSegment) -> None:
        self._done.append(code)
        self._code = []

    def block(self, block: ir.Block, gate: ir.Var | None) -> None:
        pending: ir.Block = []

        def flush(*more: ir.Statement) -> None:
            is_open = ir.Get(gate) if gate else ir.TRUE
            self._code += [is_open] if isinstance(is_open, ir.Get) else []
            self._code.append(ir.If(is_open, [*pending, *more]))
            pending.clear()

        for statement in block:
            if isinstance(statement, HostCommand):
                holders = [ir.Var("number", value.type) for value in statement.values if not value.static]
                self._code += (ir.Set(holder, ir.const(holder.type, 0)) for holder in holders)
                flush(*map(ir.Set, holders, (value for value in statement.values if not value.static)))
                self._end(CodeSegment(self._code, (*filter(None, [gate]), *holders), statement, bool(gate)))
            elif isinstance(statement, ir.If) and holds(statement, HostCommand):
                flags = _flag(), _flag()
                self._code += (ir.Set(flag, ir.FALSE) for flag in flags)
                flush(*map(ir.Set, flags, (statement.condition, ~statement.condition)))
                for arm, flag in zip(ir.blocks(statement), flags, strict=True):
                    self.block(
                        arm, gate if arm is statement.then and statement.condition is ir.TRUE else flag
                    )
            elif isinstance(statement, ir.DeviceLoop) and holds(statement, HostCommand):
                self._code.append(ir.Set(running := _flag(), ir.FALSE))
                flush(ir.Set(running, ir.TRUE))
                self._end(CodeSegment(self._code))
                inner = _Cutter()
                inner.block(_stopping(statement.body, running), running)
                self._done.append(Repeat(int(ir.number_of(statement.stop) or 0), inner.finish((running,))))
            else:
                pending.append(statement)
        flush()


def _flag() -> ir.Var:
    return ir.Var("gate", ir.BOOL)


def _stopping(body: ir.Block, running: ir.Var) -> ir.Block:
    """A round's only `Break` is in its last statement."""
    *rest, last = body
    if isinstance(last, ir.If) and any(ir.jumps([last])):
        return [*rest, ir.If(last.condition, [ir.Set(running, ir.FALSE)])]
    return body


def codes(parts: list[CodeSegment | Repeat]) -> list[CodeSegment]:
    return [code for part in parts for code in (codes(part.body) if isinstance(part, Repeat) else [part])]


def shared_variables(parts: list[CodeSegment | Repeat]) -> list[ir.Var]:
    """Those that more than one code uses."""
    seen: dict[ir.Var, int] = {}
    for code in codes(parts):
        effects = Effects(code.body)
        for var in dict.fromkeys([*effects.read, *effects.assigned, *code.results]):
            seen[var] = seen.get(var, 0) + 1
    return [var for var, count in seen.items() if count > 1]
