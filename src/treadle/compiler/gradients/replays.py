"""Runs a piece's statements again in its backward run, for the values that the derivatives need.

Memory is as it was before the piece. A store is repeated only if a load that is needed may follow it, and is
then logged, so that it can be undone.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from treadle import ir
from treadle.errors import CapacityError
from treadle.ir.counting import flat_index, unflatten

TOO_LONG = "a loop with no known bound ran for longer than its gradient had room for"
CAPACITY_SITE = ir.Site(
    0, CapacityError, f"{TOO_LONG}; give it a bound, as in `for _ in range(most)` with a `break`", None
)


def accumulate(out: ir.Block, var: ir.Var, value: ir.Value) -> None:
    out += [held := ir.Get(var), ir.Set(var, held + value)]


def read(out: ir.Block, var: ir.Var) -> ir.Value:
    out.append(made := ir.Get(var))
    return made


def counting(stop: ir.Value, start: ir.Value = ir.ZERO) -> ir.For:
    return ir.For(ir.Slot("step", ir.I32), start, stop, ir.ONE, [])


@dataclass(eq=False)
class UndoLog:
    """The places and the old values of the numbers of one type that an iteration has stored in a buffer."""

    buffer: ir.Buffer
    storage: ir.ScalarType
    tables: tuple[ir.Buffer, ...]
    """For the elements, the offsets and the values. If they are storage, each iteration has a column."""
    column: tuple[ir.Value, ...]
    may_overflow: bool
    length: ir.Var = field(default_factory=lambda: ir.Var("logged", ir.I32))

    def push(self, out: ir.Block, store: ir.Store) -> None:
        at = read(out, self.length)
        if self.may_overflow:
            out.append(ir.Check(at < self.tables[0].shape[0], CAPACITY_SITE))
        out.append(old := ir.Load(store.buffer, store.indices, store.offset, store.storage))
        entry = (
            flat_index(store.indices, store.buffer.shape),
            ir.op("floordiv", store.offset, self.storage.size),
            old,
        )
        for table, value in zip(self.tables, entry, strict=True):
            if table is not self.tables[1] or self._has_offsets:
                out.append(ir.Store(table, (at, *self.column), ir.ZERO, value.type, value))
        out.append(ir.Set(self.length, at + 1))

    @property
    def _has_offsets(self) -> bool:
        return self.buffer.itemsize > self.storage.size

    def roll_back(self, out: ir.Block, length: ir.Value) -> None:
        now = read(out, self.length)
        loop = counting(now - length)
        flat, which, old = (
            ir.Load(x, (now - 1 - loop.index, *self.column), ir.ZERO, x.unit or ir.I32) for x in self.tables
        )
        offset: ir.Value = ir.ZERO
        loop.body += [flat, old]
        if self._has_offsets:
            count = ir.const(ir.I32, self.buffer.itemsize // self.storage.size)
            loop.body += [which, checked := ir.Bound(which, count, CAPACITY_SITE)]
            offset = checked * self.storage.size
        loop.body.append(
            ir.Store(self.buffer, (*unflatten(flat, self.buffer.shape),), offset, self.storage, old)
        )
        out += [loop, ir.Set(self.length, length)]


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
            self.mapping.update(zip(statement.results, self.values(statement.values), strict=True))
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
