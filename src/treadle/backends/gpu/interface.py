"""What a driver must know about GPU code even when it compiles none. Importing it loads no pass."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from treadle import ir

HARDWARE_MATHS = frozenset(["exp", "log", "log2", "sin", "cos", "tan"])
"""The built-in functions that `math="fast"` uses. The others go wrong at ordinary inputs on some drivers."""


def uniform_layout(params: Sequence[ir.Param]) -> struct.Struct:
    """Returns how the host packs a block of uniforms: each number aligned, and a `bool` as a `u32`."""
    codes = {ir.BOOL: "I", ir.I32: "i", ir.U32: "I", ir.I64: "q", ir.U64: "Q", ir.F32: "f", ir.F64: "d"}
    layout, size = "<", 0
    for param in params:
        width = max(param.type.size, 4)
        layout += "x" * (-size % width) + codes[param.type]
        size += -size % width + width
    return struct.Struct(layout + "x" * (-size % 16))


def fields_of(format: str) -> list[tuple[int, int]]:
    """Returns the offset and the size of each number in a block of uniforms."""
    fields, offset = [], 0
    for code in format[1:]:
        size = struct.calcsize(f"<{code}")
        fields += [(offset, size)] if code != "x" else []
        offset += size
    return fields


def capacity_for(nbytes: int, itemsize: int = 0) -> int:
    """Returns the size of an array's memory: whole quads, and at least one element, since an iteration that
    has failed loads element 0."""
    return max(nbytes, itemsize, 1) + 15 & ~15
