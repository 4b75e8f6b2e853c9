"""A call's WGSL, for people to read. It needs no device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from treadle import ir
from treadle.backends.shaders.interface import HARDWARE_MATHS
from treadle.backends.webgpu.code import dispatches_in
from treadle.backends.webgpu.compilation import WgslCompilation
from treadle.compiler.analysis.known import Known
from treadle.target import Limits, Target

_EVERYTHING = Target(f64=True, i64=True, i64_atomics=True, fast_maths=HARDWARE_MATHS, storage_buffers=32)


def webgpu_source(
    function: ir.Function, known: Mapping[ir.Value, ir.Value], driver: Any, limits: Limits
) -> str:
    """One module for each dispatch, each under a comment that starts with `// dispatch`."""
    target = driver.target_for(function, limits) if driver else _EVERYTHING.lowered(limits)
    numbers = [ir.number_of(known.get(param, param)) for param in function.params]
    dispatches = list(
        dispatches_in(WgslCompilation(function, (), target).code(Known(function.params, numbers)).steps)
    )
    return "\n".join(
        f"// dispatch {number} of {len(dispatches)}\n{dispatch.module.text}"
        for number, dispatch in enumerate(dispatches, 1)
    )
