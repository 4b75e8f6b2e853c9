"""Keeps an invocation's own elements in registers, so that memory moves 16 bytes at a time."""

from __future__ import annotations

from collections.abc import Mapping

from treadle import ir
from treadle.backends.gpu import words
from treadle.compiler.analysis.effects import Effects
from treadle.ir.counting import product


class HeldElements:
    """`items` consecutive elements of a buffer, from element `first` on, as words in variables.

    The last invocation's words may reach past the loop, or into the buffer's padding. They are written back
    as they were read, which is safe because no other invocation uses them.
    """

    def __init__(
        self, buffer: ir.Buffer, loop: ir.Parallel, items: int, first: ir.Value, count: ir.Value
    ) -> None:
        self.buffer = buffer
        self._words = [ir.Var(buffer.name, ir.U32) for _ in range(items * buffer.itemsize // 4)]
        self._lanes = 1 if len(self._words) % 4 else 4
        self.view = words.flat_view(buffer, ir.U32 if self._lanes == 1 else ir.QUAD)
        self._units = range(len(self._words) // self._lanes)
        self._start = ir.cast(ir.op("floordiv", first, items), ir.I32) * len(self._units)
        self._first = first
        self._limit = ir.op("min", count, ir.cast(product(buffer.shape), ir.U32))
        self._changed: set[int] = set()
        always = {
            int(ir.number_of(store.offset) or 0) + byte
            for store in ir.without_attempts(loop.body)
            if isinstance(store, ir.Store) and store.buffer is buffer
            for byte in range(store.storage.size)
        }
        is_read = any(isinstance(access, ir.Load) for access in Effects(loop.body).accesses[buffer])
        overwritten = len(always) == buffer.itemsize and not is_read
        self._needs_old = first + items > self._limit if overwritten else ir.TRUE

    def _exists(self, unit: int) -> ir.Value:
        return self._first + unit * self.view.itemsize // self.buffer.itemsize < self._limit

    def _variables(self, unit: int) -> list[ir.Var]:
        return self._words[unit * self._lanes : (unit + 1) * self._lanes]

    def fill(self) -> ir.Block:
        code: ir.Block = []
        for unit in self._units:
            # A load that needs no branch can be in flight together with the others.
            loaded = words.load(self.view, ir.select(self._exists(unit), self._start + unit, 0))
            code += [loaded, *map(ir.Set, self._variables(unit), words.lanes(loaded))]
        return [ir.If(self._needs_old, code)]

    def write_back(self) -> ir.Block:
        code: ir.Block = []
        for unit in sorted({word // self._lanes for word in self._changed}):
            gets = list(map(ir.Get, self._variables(unit)))
            value = gets[0] if self._lanes == 1 else ir.op("quad", *gets)
            code += [*gets, ir.If(self._exists(unit), [words.store(self.view, self._start + unit, value)])]
        return code

    def _place(self, item: int, access: ir.Access) -> tuple[range, ir.Value]:
        word, byte = divmod(item * self.buffer.itemsize + int(ir.number_of(access.offset) or 0), 4)
        return range(word, word + words.word_count(access.storage)), ir.const(ir.I32, byte)

    def load(self, out: ir.Block, item: int, access: ir.Load) -> ir.Value:
        positions, byte = self._place(item, access)
        gets = [ir.Get(self._words[position]) for position in positions]
        out += gets
        return words.extract(gets, byte, access.storage)

    def store(self, out: ir.Block, item: int, access: ir.Store, value: ir.Value) -> None:
        positions, byte = self._place(item, access)
        self._changed.update(positions)
        parts = words.to_words(value)
        if access.storage.size == 1:
            mask, bits = words.byte_fields(value, byte)
            out.append(old := ir.Get(self._words[positions[0]]))
            parts = [old & mask | bits]
        out += (ir.Set(self._words[position], part) for position, part in zip(positions, parts, strict=True))


class IterationCopier(ir.Cloner):
    """A fresh copy of a loop's body, as an invocation's `item`-th iteration."""

    def __init__(
        self, mapping: Mapping[ir.Value, ir.Value], held: Mapping[ir.Buffer, HeldElements], item: int
    ) -> None:
        super().__init__(mapping)
        self._held = held
        self._item = item

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Load) and statement.buffer in self._held:
            self.mapping[statement] = self._held[statement.buffer].load(self.out, self._item, statement)
        elif isinstance(statement, ir.Store) and statement.buffer in self._held:
            self._held[statement.buffer].store(self.out, self._item, statement, self.value(statement.value))
        else:
            super().statement(statement)
