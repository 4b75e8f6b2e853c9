"""Loads for an inner loop in which each lane walks along a row of its own, as in a matrix times a vector.

A gather would take each number by itself. Instead, a register's worth of each row is loaded at once, and the
square that they make is transposed. The loop is unrolled, so that each trip takes a column from registers.
"""

from __future__ import annotations

from treadle import ir
from treadle.backends.cpu.emit.cost import vectorises_along
from treadle.backends.cpu.emit.emitters import Emitter
from treadle.backends.cpu.emit.memory import flat_index, masked_read, spacing_of
from treadle.backends.llvm.instructions import Term, mangle, vector
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.passes.hoisting import Progress

_MOST_TILES = 4
_LONGEST_BODY = 48
"""A longer body would be slow to compile when unrolled, and has other work to do while it gathers."""
_PREFETCH_BYTES = 256


class RowTile:
    """The next elements of each lane's row. An element may have two numbers, as a complex one does."""

    def __init__(self, code: Emitter, load: ir.Load, firsts: Term, mask: Term | None) -> None:
        self._code, self._buffer, self._type = code, load.buffer, load.storage
        machine = code.module.machine
        self._side = min(4 * machine.lanes, 64 if machine.avx512 else 32) // self._type.size
        self._fields = load.buffer.itemsize // self._type.size
        self.trips = self._side // self._fields
        """How many trips one tile serves."""
        self._firsts = code.allocate(4 * code.lanes)
        # A lane that is off reads from the buffer's start, which has as many elements as any row.
        code.store(self._firsts, code.op("select", mask, firsts, 0) if mask else firsts)

    def advance(self, trip: int, done: Term, left: Term) -> None:
        """Starts each unrolled trip. `done` trips of the loop came before it, and `left` remain."""
        code, side = self._code, self._side
        self._column = trip % self.trips * self._fields
        if self._column == 0:
            numbers = code.op("mul", code.op("min", left, side), self._fields)
            inside = code.op("lt", vector(ir.I32, range(side)), numbers)
            self._squares = [
                self._transposed([self._run(first + lane, done, inside) for lane in range(side)])
                for first in range(0, code.lanes, side)
            ]

    def read(self, offset: int) -> Term:
        return self._code.join([square[self._column + offset // self._type.size] for square in self._squares])

    def _run(self, lane: int, done: Term, inside: Term) -> Term:
        code, size = self._code, self._buffer.itemsize
        first = code.load(code.advance(self._firsts, lane, 4), ir.I32)
        start = code.advance(code.advance(code.base(self._buffer), done, size), first, size)
        code.prefetch(code.advance(start, _PREFETCH_BYTES))
        name = f"load.{mangle(self._type, self._side)}.p0"
        return masked_read(code, name, f"ptr {start}", self._type, inside, code.aliasing(self._buffer))

    def _transposed(self, rows: list[Term]) -> list[Term]:
        """Swaps the blocks beside the diagonal, of each size in turn."""
        side = self._side
        for gap in (1 << level for level in range(side.bit_length() - 1)):
            low = [side + at - gap if at & gap else at for at in range(side)]
            high = [side + at if at & gap else at + gap for at in range(side)]
            rows = [
                self._code.shuffle(rows[at & ~gap], rows[at | gap], high if at & gap else low)
                for at in range(side)
            ]
        return list(map(self._pinned, rows))

    def _pinned(self, column: Term) -> Term:
        """Stops LLVM from moving a shuffle down to the trip that uses it, which would spill its inputs."""
        text = f'call {column.spelled} asm sideeffect "", "=v,0"({column}) inaccessiblememonly nounwind'
        return self._code.term(text, column.type, column.lanes)


def tiles_for(code: Emitter, loop: ir.For, progress: Progress, mask: Term | None) -> dict[ir.Load, RowTile]:
    """Prepares the tiles of a loop whose trips all lanes share. Loads of one element have the same tile."""
    module = code.module
    if not module.machine.avx2 or loop.index.type is not ir.I32 or module.size_of(loop.body) > _LONGEST_BODY:
        return {}
    # A tile holds what later trips will read, so nothing may stand in the way of their reading it.
    if not all(isinstance(each, (ir.Get, ir.Set, ir.Load, ir.Store, ir.If)) for each in ir.walk(loop.body)):
        return {}
    written = {buffer.memory for buffer in Effects(loop.body).written}
    tiles: dict[object, RowTile] = {}
    found: dict[ir.Load, RowTile] = {}
    for load in loop.body:
        if not (isinstance(load, ir.Load) and _walks_along(load, progress)) or load.buffer.memory in written:
            continue
        key = load.buffer, load.indices, load.storage
        if key not in tiles and len(tiles) < _MOST_TILES and not vectorises_along(loop, load):
            firsts = flat_index(code, load, code.evaluate(load.indices, {loop.index: code.value(loop.start)}))
            if firsts.lanes > 1 and not spacing_of(firsts, load):
                tiles[key] = RowTile(code, load, firsts, mask)
        if key in tiles:
            found[load] = tiles[key]
    return found


def _walks_along(load: ir.Load, progress: Progress) -> bool:
    *outer, last = load.indices or (ir.ZERO,)
    size = load.storage.size
    return (
        load.buffer.space == "storage"
        and size >= 4
        and load.buffer.itemsize in (size, 2 * size)
        and isinstance(load.offset, ir.Const)
        and progress.follows(last)
        and all(map(progress.stays, outer))
    )
