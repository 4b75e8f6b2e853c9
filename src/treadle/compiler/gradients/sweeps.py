"""The backward run of a block of statements.

The block is first replayed, and then each statement is reversed, the last first. A branch or a loop is
reversed by restoring the state in which it started, and sweeping its own blocks in the same way. Whatever the
derivatives do not need of a replay is dead code, so a loop that only sums saves and repeats nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from typing import Protocol

from treadle import ir
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.gradients.activity import memory_of
from treadle.compiler.gradients.emitting import accumulate, counting, read
from treadle.compiler.gradients.pieces import without_jumps
from treadle.compiler.gradients.replays import Replayer, Replaying
from treadle.errors import CompileError, Span
from treadle.ir.counting import trip_count
from treadle.ir.derivatives import ZERO, carriers, nothing, pulled_back

Cotangents = dict[ir.Value, ir.Value]
_DIGIT = 5
"""A loop keeps the states of at most 2**_DIGIT iterations for each digit of its count, in that base."""
_FEW = 64


class ShadowMemory(Protocol):
    """Where the cotangents of the numbers in buffers are. Each access comes with its replayed copy."""

    def add(self, out: ir.Block, load: ir.Load, replayed: ir.Access, cotangent: ir.Value) -> None: ...

    def take(self, out: ir.Block, write: ir.Access, replayed: ir.Access) -> ir.Value: ...


def add_to(cotangents: Cotangents, value: ir.Value, share: ir.Value) -> None:
    cotangents[value] = cotangents[value] + share if value in cotangents else share


def pull_back(
    operations: Iterable[ir.Value],
    cotangents: Cotangents,
    active: Container[Hashable],
    primal: Callable[[ir.Value], ir.Value] = lambda value: value,
) -> None:
    """Passes the cotangents of some operations on to their operands. Operands must be listed first."""
    for each in reversed(list(operations)):
        if isinstance(each, ir.Op) and each in cotangents:
            if not each.type.is_float or each.name == "bitcast":
                raise refusal("a number that passes through its bits", None)
            shares = pulled_back(each.name, cotangents.pop(each), primal(each), [*map(primal, each.args)])
            for arg, share in zip(each.args, shares, strict=True):
                if share and arg in active and arg in carriers(each):
                    add_to(cotangents, arg, share)


class Sweeper:
    def __init__(
        self,
        active: Container[Hashable],
        memory: ShadowMemory,
        replaying: Replaying,
        trips: Mapping[ir.Value, int],
    ) -> None:
        self._active, self._memory, self._replaying, self._trips = active, memory, replaying, trips
        self._shadows: dict[ir.Var, ir.Var] = {}

    def shadow(self, var: ir.Var) -> ir.Var:
        """The variable of its cotangent."""
        return self._shadows.setdefault(var, ir.Var(f"d {var.name}", var.type))

    def _matters(self, statement: ir.Statement) -> bool:
        for each in ir.walk([statement]):
            target = (
                each.var
                if isinstance(each, ir.Set)
                else isinstance(each, ir.Access) and each.writes and memory_of(each)
            )
            if target in self._active:
                return True
        return False

    def sweep(
        self,
        out: ir.Block,
        block: ir.Block,
        mapping: Mapping[ir.Value, ir.Value],
        seed: Callable[[], Cotangents] = dict,
        results: Iterable[ir.Value] = (),
        *,
        indices: Iterable[ir.Value] = (),
    ) -> Cotangents:
        """Returns the cotangents of the values from outside the block, which depend on none of its `indices`.

        `seed` runs after the replay.
        """
        replayer, reversals = Replayer(self._replaying, mapping, out), {}
        for statement in block:
            if statement.nested and self._matters(statement):
                reversals[statement] = self._replay_compound(replayer, statement)
            else:
                replayer.statement(statement)
        # An operation's cotangent is whole once the last statement that it depends on is reached.
        places = {x: at for at, each in enumerate(block) if not each.nested for x in ir.outputs(each)}
        places |= dict.fromkeys(indices, -1)
        ready: dict[int, list[ir.Value]] = {}
        for value in ir.postorder([*ir.roots(block), *results]):
            if value.args and value in self._active:
                ready.setdefault(at := max(places.get(arg, -2) for arg in value.args), []).append(value)
                places[value] = at
            elif value.args:
                places[value] = max(places.get(arg, -2) for arg in value.args)
        cotangents = seed()
        for at, statement in reversed(list(enumerate(block))):
            pull_back(ready.get(at, ()), cotangents, self._active, replayer.value)
            shares = (
                reversals[statement]()
                if statement in reversals
                else self._reverse(replayer, statement, cotangents)
            )
            for value, share in shares:
                if value in self._active:
                    add_to(cotangents, value, share)
        pull_back(ready.get(-1, ()), cotangents, self._active, replayer.value)
        return cotangents

    def _reverse(
        self, replayer: Replayer, statement: ir.Statement, cotangents: Cotangents
    ) -> Iterable[tuple[ir.Value, ir.Value]]:
        out = replayer.out
        if isinstance(statement, ir.Get) and statement in cotangents:
            accumulate(out, self.shadow(statement.var), cotangents.pop(statement))
        elif isinstance(statement, ir.Set) and statement.var in self._active:
            taken = read(out, shadow := self.shadow(statement.var))
            out.append(ir.Set(shadow, nothing(taken)))
            return [(statement.value, taken)]
        elif isinstance(statement, ir.Rule) and any(each in cotangents for each in statement.results):
            given = [cotangents.pop(each, ir.const(each.type, 0)) for each in statement.results]
            return self._by_rule(replayer, statement, given)
        elif isinstance(statement, ir.Access) and memory_of(statement) in self._active:
            replayed = ir.changed(
                statement, indices=replayer.values(statement.indices), offset=replayer.value(statement.offset)
            )
            if isinstance(statement, ir.Load):
                if statement in cotangents:
                    self._memory.add(out, statement, replayed, cotangents.pop(statement))
                return []
            return [(ir.inputs(statement)[-1], self._memory.take(out, statement, replayed))]
        return []

    def _by_rule(
        self, replayer: Replayer, rule: ir.Rule, given: list[ir.Value]
    ) -> Iterable[tuple[ir.Value, ir.Value]]:
        if not rule.backward:
            if any(each in self._active for each in rule.arguments):
                raise refusal(rule.refusal, rule.span)
            return []
        operands = [*given, *replayer.values((*rule.arguments, *(rule.nearby or rule.values)))]
        inlined = Replayer(
            Replaying({x.buffer for x in ir.walk(rule.backward.body) if isinstance(x, ir.Access)}),
            dict(zip(rule.backward.params, operands, strict=True)),
            replayer.out,
        )
        inlined.extend(rule.backward.body)
        is_unused = ir.TRUE
        for each in given:
            is_unused &= ir.op("eq", each, 0) if each.type.is_float else ir.TRUE
        pairs = zip(rule.arguments, inlined.values(rule.backward.results), strict=True)
        return [
            (argument, ir.select(is_unused, ZERO, share))
            for argument, share in pairs
            if argument.type.is_float
        ]

    def _replay_compound(
        self, replayer: Replayer, statement: ir.Statement
    ) -> Callable[[], Iterable[tuple[ir.Value, ir.Value]]]:
        """Replays a branch or a loop, and returns the function that later reverses it."""
        out, effects, mapping = replayer.out, Effects([statement]), dict(replayer.mapping)
        before = {var: read(out, var) for var in effects.read}
        marks = {log: read(out, log.length) for log in self._replaying.logs_of(effects.accesses)}
        count = ir.ZERO
        if isinstance(statement, ir.Loop) or (
            isinstance(statement, ir.For) and any(ir.jumps(statement.body, ir.Break))
        ):
            out.append(ir.Set(trips := ir.Var("trips", ir.I32), ir.ZERO))
            accumulate(counted := ir.Block(), trips, ir.ONE)
            replayer.statement(ir.changed(statement, body=counted + statement.body))
            count = read(out, trips)
        else:
            replayer.statement(statement)
            if isinstance(statement, ir.For):
                count = ir.cast(trip_count(*replayer.values(ir.inputs(statement))), ir.I32)

        def reverse() -> Iterable[tuple[ir.Value, ir.Value]]:
            out.extend(map(ir.Set, before, before.values()))
            for log, mark in marks.items():
                log.roll_back(out, mark)
            totals: dict[ir.Value, ir.Var] = {}

            def sweep(into: ir.Block, block: ir.Block, known: Mapping[ir.Value, ir.Value]) -> None:
                for value, share in self.sweep(into, block, known, indices=ir.outputs(statement)).items():
                    accumulate(into, totals.setdefault(value, ir.Var("cotangent", value.type)), share)

            made: ir.Block = []
            if isinstance(statement, ir.If):
                made.append(branch := ir.If(replayer.value(statement.condition), [], []))
                for into, arm in zip(ir.blocks(branch), ir.blocks(statement), strict=True):
                    sweep(into, arm, mapping)
            else:
                assert isinstance(statement, (ir.For, ir.Loop))
                _LoopReversal(statement, mapping, self._replaying, self._trips).emit(made, count, sweep)
            out.extend([*(ir.Set(var, nothing(value)) for value, var in totals.items()), *made])
            return [(value, read(out, var)) for value, var in totals.items()]

        return reverse


def refusal(what: str, span: Span | None) -> CompileError:
    remedy = (
        "Pass what goes into it through td.stop_gradient, or give it a derivative with td.custom_gradient."
    )
    if "complex" in what:
        remedy = f"{remedy} Or keep the real and imaginary parts in two arrays of floats."
    return CompileError(f"{what} cannot be differentiated", span, remedy)


class _LoopReversal:
    """Runs a loop's iterations backwards, with no bound on their number and in little memory.

    The state before iteration k has a slot that depends only on the place and the value of k's lowest digit
    that is not zero. To step back over a boundary, the loop is run again from the nearest earlier state.
    So it is repeated once for each digit of its count.
    """

    def __init__(
        self,
        loop: ir.For | ir.Loop,
        mapping: Mapping[ir.Value, ir.Value],
        replaying: Replaying,
        trips: Mapping[ir.Value, int],
    ) -> None:
        self._loop, self._mapping, self._replaying = loop, mapping, replaying
        self._body = without_jumps(loop.body, ir.Var("running", ir.BOOL))
        effects = Effects(loop.body)
        self._logs = list(replaying.logs_of(effects.written))
        most = (
            min(trips.get(loop.index, ir.I32.highest), ir.I32.highest)
            if isinstance(loop, ir.For)
            else ir.I32.highest
        )
        self._is_short = most <= _FEW
        slots = ir.const(ir.I32, most + 1 if self._is_short else -(-most.bit_length() // _DIGIT) << _DIGIT)
        state = [
            *(var for var in effects.assigned if var in effects.read),
            *(log.length for log in self._logs),
        ]
        stored = {var: ir.U32 if var.type is ir.BOOL else var.type for var in state}
        self._tables = {var: ir.Buffer(var.name, (slots,), x.size, x, "local") for var, x in stored.items()}

    def _at(self, trip: ir.Value) -> dict[ir.Value, ir.Value]:
        if not isinstance(loop := self._loop, ir.For):
            return dict(self._mapping)
        start, step = ir.substitute((loop.start, loop.step), self._mapping)
        return {**self._mapping, loop.index: start + ir.cast(trip, start.type) * step}

    def _place(self, trip: ir.Value) -> ir.Value:
        """How many bits lie below its lowest digit that is not zero."""
        return (
            ir.ZERO
            if self._is_short
            else ir.op("floordiv", ir.op("popcount", (trip & -trip) - 1) & 31, _DIGIT) * _DIGIT
        )

    def _slot(self, trip: ir.Value) -> ir.Value:
        place = self._place(trip)
        return (
            trip
            if self._is_short
            else (ir.op("floordiv", place, _DIGIT) << _DIGIT) + (trip >> place & (1 << _DIGIT) - 1)
        )

    def _save(self, out: ir.Block, trip: ir.Value) -> None:
        for var, table in self._tables.items():
            value = ir.cast(read(out, var), table.unit or var.type)
            out.append(ir.Store(table, (self._slot(trip),), ir.ZERO, value.type, value))

    def _restore(self, out: ir.Block, trip: ir.Value) -> None:
        logs = {log.length: log for log in self._logs}
        for var, table in self._tables.items():
            out.append(saved := ir.Load(table, (self._slot(trip),), ir.ZERO, table.unit or var.type))
            logs[var].roll_back(out, saved) if var in logs else out.append(
                ir.Set(var, ir.cast(saved, var.type))
            )

    def emit(
        self,
        out: ir.Block,
        count: ir.Value,
        sweep: Callable[[ir.Block, ir.Block, Mapping[ir.Value, ir.Value]], None],
    ) -> None:
        out += map(ir.Fresh, self._tables.values())
        self._save(out, ir.ZERO)
        out.append(backwards := counting(count))
        after = count - backwards.index
        nearest = ir.select(ir.op("eq", backwards.index, 0), 0, after - (ir.ONE << self._place(after)))
        self._restore(backwards.body, nearest)
        backwards.body.append(again := counting(after - 1, nearest))
        Replayer(self._replaying, self._at(again.index), again.body).extend(self._body)
        self._save(again.body, again.index + 1)
        sweep(backwards.body, self._body, self._at(after - 1))
