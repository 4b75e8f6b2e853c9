"""The device's own buffers, which shaders use beside a call's arrays."""

from __future__ import annotations

from treadle import ir
from treadle.backends.webgpu.passes import words

LAUNCH_FAULT_WORDS = 1 << 18
"""The words in which all the launches of one submission report, and so the most that one may need."""
LASTING_FAULT = LAUNCH_FAULT_WORDS
"""Where a program with loops reports. Those words are not cleared with each submission as the others are."""
FAULT_WORDS = 2 * LAUNCH_FAULT_WORDS
TEMPORARY_WORDS = 2 * 4096
"""Room for the slots of a full arena, and for as many numbers that pass between dispatches."""
ARGUMENT_SLOTS = 64


def _words(name: str, count: int = 0, word: ir.ScalarType = ir.U32) -> ir.Buffer:
    return ir.Buffer(name, (ir.const(ir.I32, count),), word.size, word)


FAULTS = _words("faults", FAULT_WORDS)
"""Each launch's `FaultLayout`, one after another. It shares one binding with `SCALARS`, which follows it."""
SCALARS = _words("scalars")
"""First the numbers that pass between a call's dispatches, then every `Scalar` on the device."""
PARTIALS = _words("partials")
"""What each workgroup of a reduction has folded."""
PARTIAL_QUADS = _words("partials", word=ir.QUAD)
ARGUMENTS = _words("arguments", 3 * ARGUMENT_SLOTS)
"""The workgroup counts of indirect dispatches."""

FAULT_BASE = ir.Param("fault_base", ir.I32)
"""Where in `FAULTS` this launch reports."""


def own_views() -> words.Views:
    return {
        FAULTS: SCALARS,
        SCALARS: SCALARS,
        PARTIALS: PARTIALS,
        PARTIAL_QUADS: PARTIALS,
        ARGUMENTS: ARGUMENTS,
    }


def report_code(call: int, code: ir.Value) -> ir.Atomic:
    """Its value is the greatest code that was reported before."""
    return words.atomic(FAULTS, FAULT_BASE + call, "max", code)


def load_scalar(out: ir.Block, address: ir.Value, type: ir.ScalarType) -> ir.Value:
    loads = [words.load(SCALARS, address + part) for part in range(words.word_count(type))]
    out += loads
    return words.from_words(loads, type)


def store_scalar(address: ir.Value, value: ir.Value) -> ir.Block:
    return [words.store(SCALARS, address + part, word) for part, word in enumerate(words.to_words(value))]
