"""The logs from which a backward routine undoes the stores that it has repeated."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from treadle import ir
from treadle.compiler.gradients.emitting import counting, read
from treadle.compiler.gradients.pieces import UNBOUNDED
from treadle.errors import CapacityError
from treadle.ir.counting import flat_index, unflatten

CAPACITY_SITE = ir.Site(
    0,
    CapacityError,
    "a loop with no known bound ran for longer than its gradient had room for; give it a bound, as in "
    "`for _ in range(most)` with a `break`",
    None,
)
_LONGEST_LOCAL = 64
_FIRST_GUESS = 256
"""Of how many iterations a loop has. With it a log has room for its square, or for each element once."""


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


class LogSize(NamedTuple):
    length: int
    columns: int
    """For how many iterations of a parallel loop it has room."""
    may_overflow: bool

    @property
    def is_local(self) -> bool:
        return self.length <= _LONGEST_LOCAL and not self.may_overflow

    def log(self, buffer: ir.Buffer, storage: ir.ScalarType, column: ir.Value) -> UndoLog:
        extents = (self.length,) if self.is_local else (self.length, self.columns)
        shape, types = tuple(ir.const(ir.I32, each) for each in extents), (ir.I32, ir.I32, storage.loaded)
        tables = tuple(
            ir.Buffer("log", shape, x.size, x, "local" if self.is_local else "storage") for x in types
        )
        return UndoLog(buffer, storage, tables, () if self.is_local else (column,), self.may_overflow)


def most_stores(block: ir.Block, buffer: ir.Buffer, trips: Mapping[ir.Value, int], elements: int) -> float:
    """How often a block can store into a buffer, which is infinite if no useful bound is known."""
    total = 0.0
    for each in block:
        if isinstance(each, ir.Store) and each.buffer is buffer:
            total += 1
        elif inner := max((most_stores(x, buffer, trips, elements) for x in ir.blocks(each)), default=0):
            times = (
                trips[each.index]
                if isinstance(each, ir.For)
                else math.inf
                if isinstance(each, ir.Loop)
                else 1
            )
            total += times and inner * (times if times <= max(UNBOUNDED, elements) else math.inf)
    return total


def log_size(stores: float, iterations: int, elements: int, guess: int) -> LogSize:
    """For so many stores in each of some iterations, into a buffer with so many elements."""
    columns = min(iterations, max(elements, guess * _FIRST_GUESS))
    if stores * columns <= ir.I32.highest:
        return LogSize(max(int(stores), 1), columns, False)
    room = min(max(guess * _FIRST_GUESS, guess // _FIRST_GUESS * elements), ir.I32.highest)
    return LogSize(max(room // columns, 1), columns, True)
