"""Top-level code as a fragment shader, which cannot store where it likes.

It gives a journal instead: for each store, a texel with the word's index, or -1 if the store did not
happen, and then a texel with the word. The driver draws each entry as a point on the array.
"""

from __future__ import annotations

from typing import NamedTuple

from treadle import ir
from treadle.backends.gpu import memory, words
from treadle.backends.webgl2.passes.fragments import PLACE, give
from treadle.compiler.analysis.effects import Effects
from treadle.errors import Declined

_MOST_ENTRIES = 512
"""The limit on a journal's entries. With many more, a shader takes tens of seconds to compile."""


class JournalSection(NamedTuple):
    """The consecutive entries that belong to one buffer."""

    buffer: ir.Buffer
    entries: range


class _JournalEntry(NamedTuple):
    address: ir.Var
    word: ir.Var


def _is_texture(buffer: ir.Buffer) -> bool:
    return buffer.space == "storage" and buffer is not memory.FAULTS


def _too_many() -> Declined:
    return Declined(
        f"it stores more than {_MOST_ENTRIES} numbers outside its parallel loops; store them in a loop"
    )


class Journal(ir.Rewriter):
    """Turns stores into entries. Those for one word hold the same value, so their order does not matter."""

    def __init__(self) -> None:
        super().__init__()
        self.sections: list[JournalSection] = []
        self._entries: dict[ir.Buffer, dict[ir.Value, _JournalEntry]] = {}

    def lower(self, block: ir.Block, views: words.Views) -> ir.Block:
        block = _StoreUnroller().block(block)
        effects = Effects(block)
        for view, accesses in effects.accesses.items():
            if view in effects.written and _is_texture(view):
                indices = (each.indices[0] for each in accesses if not isinstance(each, ir.Load))
                self._entries[view] = {
                    i: _JournalEntry(ir.Var("address", ir.I32), ir.Var("word", ir.U32)) for i in indices
                }
        entries: list[_JournalEntry] = []
        for view, own in self._entries.items():
            self.sections.append(JournalSection(views[view], range(len(entries), len(entries) + len(own))))
            entries += own.values()
        if len(entries) > _MOST_ENTRIES:
            raise _too_many()
        for entry in entries:
            self.out += [ir.Set(entry.address, ir.const(ir.I32, -1)), ir.Set(entry.word, ir.const(ir.U32, 0))]
        self.extend(block)
        if entries:
            texels = [ir.bitcast(self.emit(ir.Get(var)), ir.U32) for entry in entries for var in entry]
            self.emit(give(ir.op("pick", PLACE, *texels)))
        return self.out

    def statement(self, statement: ir.Statement) -> None:
        if not (isinstance(statement, ir.Access) and statement.buffer in self._entries):
            super().statement(statement)
        elif isinstance(statement, ir.Store):
            self._store(statement, self.value(statement.value))
        elif isinstance(statement, ir.Atomic):
            old = self.mapping[statement] = self._load(statement)
            self._store(statement, ir.op(statement.operation, old, *self.values(statement.operands)))
        elif isinstance(statement, ir.Load):
            self.mapping[statement] = self._load(statement)

    def _aliases(self, access: ir.Access) -> list[tuple[ir.Value, ir.Var]]:
        """Returns, for each entry that may be for the same word, the test of whether it is, and its word."""
        index = access.indices[0]
        return [
            (ir.op("eq", self.emit(ir.Get(entry.address)), self.value(index)), entry.word)
            for other, entry in self._entries[access.buffer].items()
            if other is index or not (isinstance(other, ir.Const) and isinstance(index, ir.Const))
        ]

    def _load(self, access: ir.Access) -> ir.Value:
        found: ir.Value = self.emit(words.load(access.buffer, self.value(access.indices[0])))
        for is_same, word in self._aliases(access):
            found = ir.select(is_same, self.emit(ir.Get(word)), found)
        return found

    def _store(self, access: ir.Access, value: ir.Value) -> None:
        index = access.indices[0]
        self.emit(ir.Set(self._entries[access.buffer][index].address, self.value(index)))
        for is_same, word in self._aliases(access):
            self.emit(ir.Set(word, ir.select(is_same, value, self.emit(ir.Get(word)))))


class _StoreUnroller(ir.Cloner):
    """Unrolls a loop that stores to several words, since an entry records only one."""

    def statement(self, statement: ir.Statement) -> None:
        if not isinstance(statement, (ir.For, ir.Loop)) or not _stores_widely(statement):
            super().statement(statement)
            return
        bounds = [ir.number_of(bound) for bound in self.values(ir.inputs(statement))]
        if not isinstance(statement, ir.For) or None in bounds or any(ir.jumps(statement.body)):
            raise _too_many()
        trips = range(*(int(bound or 0) for bound in bounds))
        if len(trips) > _MOST_ENTRIES:
            raise _too_many()
        for trip in trips:
            index = ir.const(statement.index.type, trip)
            self.out += _StoreUnroller({**self.mapping, statement.index: index}).block(statement.body)


def _stores_widely(loop: ir.Statement) -> bool:
    stores = (each for each in ir.walk([loop]) if isinstance(each, (ir.Store, ir.Atomic)))
    return any(_is_texture(store.buffer) and not store.indices[0].static for store in stores)
