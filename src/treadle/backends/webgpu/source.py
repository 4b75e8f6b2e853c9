"""A call's WGSL, for people to read. It needs no device."""

from __future__ import annotations

from typing import Any

from treadle import ir
from treadle.backends.base import Known
from treadle.backends.shaders.interface import HARDWARE_MATHS
from treadle.backends.webgpu.emit.wgsl import emit_wgsl
from treadle.backends.webgpu.passes.dispatches import Lowering, distinct
from treadle.target import Limits, Target

_EVERYTHING = Target(f64=True, i64=True, i64_atomics=True, fast_maths=HARDWARE_MATHS, storage_buffers=32)


def webgpu_source(function: ir.Function, known: Known, driver: Any, limits: Limits) -> str:
    """One module for each dispatch, each under a comment that starts with `// dispatch`."""
    target = driver.target_for(function, limits) if driver else _EVERYTHING.lowered(limits)
    dispatches = list(distinct(Lowering(function, (), target).dispatches(known)))
    return "\n".join(
        f"// dispatch {number} of {len(dispatches)}\n{emit_wgsl(dispatch.shader)}"
        for number, dispatch in enumerate(dispatches, 1)
    )
