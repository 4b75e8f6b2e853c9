"""Numbers as 32-bit words, and accesses to flat arrays of words."""

from __future__ import annotations

from collections.abc import Sequence

from treadle import ir
from treadle.ir.counting import product

Views = dict[ir.Buffer, ir.Buffer]
"""For each flat array of words, the buffer whose memory it is."""


def word(number: int) -> ir.Value:
    return ir.const(ir.U32, number)


def word_count(type: ir.ScalarType) -> int:
    return max(type.size // 4, 1)


def to_words(value: ir.Value) -> list[ir.Value]:
    if value.type is ir.BOOL:
        return [ir.cast(value, ir.U32)]
    bits = ir.bitcast(value, value.type.unsigned)
    return [ir.cast(bits, ir.U32), ir.cast(bits >> 32, ir.U32)] if value.type.size == 8 else [bits]


def from_words(words: Sequence[ir.Value], type: ir.ScalarType) -> ir.Value:
    if type is ir.BOOL:
        return ir.cast(words[0], type)
    bits = ir.cast(words[0], type.unsigned)
    return ir.bitcast(bits | ir.cast(words[1], ir.U64) << 32 if type.size == 8 else bits, type)


def lanes(value: ir.Value) -> list[ir.Value]:
    """Returns a quad's four words, or else the value itself."""
    return [ir.op("lane", value, ir.const(ir.I32, k)) for k in range(4)] if value.type is ir.QUAD else [value]


def extract(words: Sequence[ir.Value], byte: ir.Value, storage: ir.ScalarType) -> ir.Value:
    """Returns the scalar that starts at a byte of the first word."""
    if storage.size > 1:
        return from_words(words, storage)
    return ir.cast(words[0] >> ir.cast(byte * 8, ir.U32) & 0xFF, storage.loaded)


def byte_fields(value: ir.Value, byte: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Returns the mask that clears one byte of a word, and the bits that then put the value there."""
    shift = ir.cast(byte * 8, ir.U32)
    return ~(ir.const(ir.U32, 0xFF) << shift), (ir.cast(value, ir.U32) & 0xFF) << shift


def flat_view(buffer: ir.Buffer, word: ir.ScalarType) -> ir.Buffer:
    """Returns the buffer as a flat array. A storage buffer's view has no length, since none is declared."""
    count = product(buffer.shape) * buffer.itemsize if buffer.space != "storage" else ir.ZERO
    length = ir.op("floordiv", count + (word.size - 1), word.size)
    return ir.Buffer(buffer.name, (length,), word.size, word, buffer.space)


def shared_array(name: str, length: int, type: ir.ScalarType = ir.U32) -> ir.Buffer:
    return ir.Buffer(name, (ir.const(ir.I32, length),), type.size, type, "shared")


def load(view: ir.Buffer, index: ir.Value) -> ir.Load:
    assert view.unit
    return ir.Load(view, (index,), ir.ZERO, view.unit)


def store(view: ir.Buffer, index: ir.Value, value: ir.Value) -> ir.Store:
    return ir.Store(view, (index,), ir.ZERO, value.type, value)


def atomic(view: ir.Buffer, index: ir.Value, operation: str, *operands: ir.Value) -> ir.Atomic:
    assert view.unit
    return ir.Atomic(view, (index,), ir.ZERO, view.unit, operation, operands)


def quads_in(body: ir.Block) -> dict[ir.Store, list[ir.Store]]:
    """Returns each run of four stores that together fill 16 aligned bytes of an element, by its first."""
    blocks = (body, *(inner for statement in ir.walk(body) for inner in ir.blocks(statement)))
    return {run[0]: run for block in blocks for at in range(len(block)) if (run := _quad_at(block, at))}


def _quad_at(block: ir.Block, position: int) -> list[ir.Store] | None:
    """Returns the four stores that start here, if together they fill 16 aligned bytes."""
    run = [each for each in block[position : position + 4] if isinstance(each, ir.Store)]
    if len(run) < 4 or (start := ir.number_of(run[0].offset)) is None or start % 16:
        return None
    place = (run[0].buffer, run[0].indices)
    fills = all(
        (each.buffer, each.indices) == place
        and each.storage.size == 4
        and ir.number_of(each.offset) == start + 4 * lane
        for lane, each in enumerate(run)
    )
    return run if fills else None
