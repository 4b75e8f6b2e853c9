"""The device's own buffers, which generated code uses beside a call's arrays."""

from __future__ import annotations

from treadle import ir
from treadle.backends.gpu import words


def word_array(name: str, word: ir.ScalarType = ir.U32) -> ir.Buffer:
    """A flat array in device memory, whose length the code does not know."""
    return ir.Buffer(name, (ir.ZERO,), word.size, word)


FAULTS = word_array("faults")
"""Where launches report failures. Each starts with one code for each call, which is 0 if all is well."""
SCALARS = word_array("scalars")
"""First the numbers that pass between a call's stages, then every `Scalar` on the device."""
PARTIALS = word_array("partials")
"""What each workgroup of a reduction has folded."""
PARTIAL_QUADS = word_array("partials", ir.QUAD)
OWN_VIEWS: words.Views = {FAULTS: SCALARS, SCALARS: SCALARS, PARTIALS: PARTIALS, PARTIAL_QUADS: PARTIALS}

FAULT_BASE = ir.Param("fault_base", ir.I32)
"""Where in `FAULTS` this launch reports."""


def report_code(call: int, code: ir.Value) -> ir.Atomic:
    """Reports a site's code. The result's value is the greatest code that was reported before."""
    return words.atomic(FAULTS, FAULT_BASE + call, "max", code)


def load_scalar(out: ir.Block, address: ir.Value, type: ir.ScalarType) -> ir.Value:
    loads = [words.load(SCALARS, address + part) for part in range(words.word_count(type))]
    out += loads
    return words.from_words(loads, type)


def store_scalar(address: ir.Value, value: ir.Value) -> ir.Block:
    return [words.store(SCALARS, address + part, word) for part, word in enumerate(words.to_words(value))]


def is_report(loop: ir.Statement) -> bool:
    """Whether a loop only records a failure, so that it counts for nothing in an estimate of work."""
    match loop:
        case ir.For(body=[ir.Atomic(buffer=buffer)]):
            return buffer is FAULTS
    return False
