"""What the tier can do, and a call's GLSL for people to read. Neither needs a device."""

from __future__ import annotations

from typing import Any

from treadle import ir
from treadle.backends.base import Known
from treadle.backends.shaders.interface import HARDWARE_MATHS
from treadle.backends.webgl2.emit.glsl import MOST_ROW, emit_glsl
from treadle.backends.webgl2.passes.draws import Lowering
from treadle.target import Limits, Target

GLSL_ES = Target(fast_maths=HARDWARE_MATHS, bit_counts=frozenset(), storage_buffers=16)
"""What every device has. Its storage buffers are texture units."""


def webgl2_source(function: ir.Function, known: Known, driver: Any, limits: Limits) -> str:
    """One fragment shader for each draw. Each starts with its `#version` line, as GLSL ES demands."""
    target, row = (driver.target, driver.textures.row) if driver else (GLSL_ES, MOST_ROW)
    draws = Lowering(function, target.lowered(limits)).draws(known)
    return "\n".join(emit_glsl(draw.fragment, row) for draw in draws)
