"""Lowers accesses to whole words of flat arrays, which is all that a shader can address."""

from __future__ import annotations

import math

from treadle import ir
from treadle.backends.gpu import memory, words
from treadle.backends.gpu.words import Views, atomic, load, store
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.analysis.known import Known
from treadle.errors import Declined
from treadle.ir.counting import flat_index
from treadle.target import Target

ARGUMENTS = memory.word_array("arguments")
"""Where a shader leaves the size of a later launch, when the host does not know it."""
MAILBOX = memory.word_array("mailbox")
"""Where workgroups leave words for another of their dispatch. Between dispatches it is all zeros."""
VERDICT = words.shared_array("verdict", 1)
"""A word that a whole workgroup loads at once, after a barrier, to decide whether to reach other barriers."""


def own_views() -> Views:
    """Returns the views of the device's own buffers, with which the views of every shader start."""
    return {**memory.OWN_VIEWS, ARGUMENTS: ARGUMENTS, MAILBOX: memory.SCALARS, VERDICT: VERDICT}


def lower_to_words(block: ir.Block, views: Views, f32_atomics: bool = False) -> ir.Block:
    """Adds the views that it makes to `views`. Accesses to those already there are left alone."""
    return _WordLowerer(block, views, f32_atomics).block(block)


def arena_in_scalars(block: ir.Block, arena: ir.Buffer) -> ir.Block:
    """Moves a program's arena to the start of `SCALARS`, where it takes no binding of its own."""
    others = {each: each for each in Effects(block).accesses if each is not arena}
    return _WordLowerer(block, {**others, memory.SCALARS: arena}).block(block)


class _WordLowerer(ir.Rewriter):
    def __init__(self, body: ir.Block, views: Views, f32_atomics: bool = False) -> None:
        super().__init__()
        self._f32_atomics = f32_atomics
        self._quads = words.quads_in(body)
        self._in_quads = {each for run in self._quads.values() for each in run}
        self._left_alone = set(views)
        # A binding has one type, so a load beside the accesses that are already lowered shares their view.
        earlier = {buffer: view for view, buffer in views.items()}
        self._views = {
            buffer: earlier.get(buffer) or words.flat_view(buffer, self._word_for(buffer, accesses))
            for buffer, accesses in Effects(body).accesses.items()
            if buffer not in views
        }
        views.update({view: buffer for buffer, view in self._views.items()})

    def _word_for(self, buffer: ir.Buffer, accesses: list[ir.Access]) -> ir.ScalarType:
        unit = buffer.unit
        if buffer.space != "local" and buffer.itemsize % 16 == 0:
            is_read = [isinstance(each, ir.Load) and isinstance(each.offset, ir.Const) for each in accesses]
            if all(read or each in self._in_quads for read, each in zip(is_read, accesses, strict=True)):
                return ir.QUAD
        if unit is None or unit.size < 4:
            return ir.U32
        is_sum = all(isinstance(each, ir.Atomic) and each.operation == "add" for each in accesses)
        if unit is ir.F32 and buffer.space == "storage" and is_sum and self._f32_atomics:
            return unit
        # Floats travel as integers, which keeps every bit of a NaN or a subnormal, and allows atomics.
        plain = buffer.space != "storage" and not any(isinstance(each, ir.Atomic) for each in accesses)
        return unit if unit.is_int or plain else unit.unsigned

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Access) and statement.buffer in self._views:
            self._access(statement, self._views[statement.buffer])
        elif not isinstance(statement, ir.Fresh) or statement.buffer in self._left_alone:
            super().statement(statement)

    def _access(self, access: ir.Access, view: ir.Buffer) -> None:
        word, itemsize = view.unit, access.buffer.itemsize
        assert word
        element = flat_index(self.values(access.indices), self.values(access.buffer.shape))
        offset = self.value(access.offset)
        if itemsize % word.size == 0:
            index = element * (itemsize // word.size) + ir.op("floordiv", offset, word.size)
        else:
            offset += element * itemsize
            index = ir.op("floordiv", offset, word.size)
        byte = offset & (word.size - 1)
        if isinstance(access, ir.Load):
            self.mapping[access] = self._load(view, index, byte, access.storage)
        elif isinstance(access, ir.Atomic):
            self.mapping[access] = self._atomic(view, index, access)
        elif word is not ir.QUAD:
            assert isinstance(access, ir.Store)
            self._store(view, index, byte, access.storage, self.value(access.value))
        elif access in self._quads:
            lanes = (ir.bitcast(self.value(each.value), ir.U32) for each in self._quads[access])
            self.emit(store(view, index, ir.op("quad", *lanes)))

    def _load(self, view: ir.Buffer, index: ir.Value, byte: ir.Value, storage: ir.ScalarType) -> ir.Value:
        first = self.emit(load(view, index))
        if first.type.size == storage.size:
            return ir.bitcast(first, storage)
        parts = range(words.word_count(storage))
        if first.type is ir.QUAD:
            picked = [ir.op("pick", (byte >> 2) + part, *words.lanes(first)) for part in parts]
            return words.extract(picked, byte & 3, storage)
        return words.extract(
            [first, *(self.emit(load(view, index + part)) for part in parts[1:])], byte, storage
        )

    def _store(
        self, view: ir.Buffer, index: ir.Value, byte: ir.Value, storage: ir.ScalarType, value: ir.Value
    ) -> None:
        assert view.unit
        if view.unit.size == storage.size:
            self.emit(store(view, index, ir.bitcast(value, view.unit)))
        elif storage.size == 8:
            self.out += (store(view, index + part, word) for part, word in enumerate(words.to_words(value)))
        elif view.space == "local":
            mask, bits = words.byte_fields(value, byte)
            self.emit(store(view, index, self.emit(load(view, index)) & mask | bits))
        else:
            # Other invocations may be storing to the word's other bytes.
            mask, bits = words.byte_fields(value, byte)
            self.out += [atomic(view, index, "and", mask), atomic(view, index, "or", bits)]

    def _atomic(self, view: ir.Buffer, index: ir.Value, update: ir.Atomic) -> ir.Value:
        word, type = view.unit, update.storage
        assert word
        if word.size != type.size:
            field = f"a 64-bit field of `{view.name}`"
            raise Declined(f"it scatters into {field}, whose other fields differ in type")
        operands = self.values(update.operands)
        if type is word or update.operation not in ("min", "max", "add" if type.is_float else None):
            as_words = (ir.bitcast(operand, word) for operand in operands)
            return ir.bitcast(self.emit(atomic(view, index, update.operation, *as_words)), type)
        # The word's own atomics would misread the number, so it is updated by compare-and-swap.
        seen = ir.Var("seen", word)
        self.emit(ir.Set(seen, self.emit(atomic(view, index, "load"))))
        expected = ir.Get(seen)
        wanted = ir.bitcast(ir.op(update.operation, ir.bitcast(expected, type), *operands), word)
        found = atomic(view, index, "compare_exchange", expected, wanted)
        leave = ir.If(ir.op("eq", found, expected), [ir.Break()])
        self.emit(ir.Loop([expected, found, leave, ir.Set(seen, found)]))
        return ir.bitcast(self.emit(ir.Get(seen)), type)


def bound_bytes(buffer: ir.Buffer, known: Known, target: Target) -> int:
    """Returns an array's size. Raises `Declined` if the device cannot bind it, in whole quads."""
    nbytes = buffer.itemsize * math.prod(n for n in map(known.number, buffer.shape) if n is not None)
    if nbytes > (limit := target.binding_bytes) & ~15 or limit < 16:
        raise Declined(f"`{buffer.name}` takes {nbytes:,} bytes, and the device binds at most {limit:,}")
    return nbytes
