"""The conventions that the driver shares with the GLSL that Treadle generates."""

from collections.abc import Sequence

from treadle import ir
from treadle.backends.gpu.interface import HARDWARE_MATHS, uniform_layout
from treadle.errors import Declined
from treadle.target import Target

GLSL_ES = Target(
    fast_maths=HARDWARE_MATHS, bit_counts=frozenset(), storage_buffers=16, binding_bytes=ir.I32.highest
)
"""The language itself, which a device's limits narrow. Its storage buffers are texture units."""
VERSION = "#version 300 es"
MOST_ROW = 16384
"""Texels in a row, on a device that allows as many."""
UNIFORM_BLOCK = "Params"
UNIFORM_BYTES = 16384
"""The size of the largest block of uniforms that every device takes."""


def preamble(row: int) -> str:
    """Returns the start of every shader, for textures whose rows hold `row` texels, a power of two."""
    return f"""{VERSION}
precision highp float;
precision highp int;
precision highp usampler2D;
const int ROW = {row};
ivec2 at(int index) {{ return ivec2(index & {row - 1}, index >> {row.bit_length() - 1}); }}
"""


PLACE = "int place = int(gl_FragCoord.y) * ROW + int(gl_FragCoord.x);"


def sampler_name(unit: int) -> str:
    return f"array{unit}"


def uniforms_format(params: Sequence[ir.Param]) -> str:
    """Returns the `struct` format of the block of uniforms. Raises `Declined`."""
    if (layout := uniform_layout(params)).size > UNIFORM_BYTES:
        raise Declined(f"its by-value arguments take over {UNIFORM_BYTES:,} bytes; pass an Array instead")
    return layout.format
