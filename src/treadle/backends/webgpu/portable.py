"""The WebGPU device that every conforming one can stand in for. It makes shaders, and runs none."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

from treadle import ir
from treadle.backends.base import Code, Compilation, Driver, Launch
from treadle.backends.shaders.interface import HARDWARE_MATHS
from treadle.backends.webgpu.code import RenderCode, WebGpuCode, described_launch
from treadle.backends.webgpu.compilation import WgslCompilation
from treadle.backends.webgpu.drawing import compile_draw
from treadle.backends.webgpu.emit.wgsl_agreement import emit_strict_wgsl
from treadle.errors import Declined
from treadle.symbolic import evaluate
from treadle.target import Limits, Target


class Memoryless(Driver):
    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("a plan that was recorded for any WebGPU device has none to run on; call its program")

    allocate = release = upload = download = copy = fill = _refuse


class PortableDriver(Memoryless):
    """Default limits, no subgroups, no fused `fma`, and 64-bit numbers only if it `is_wide`."""

    name = "webgpu"
    description = "any WebGPU device"
    fuses = keeps_numbers = True

    def __init__(self, *, is_wide: bool = False) -> None:
        self.target = Target(f64=is_wide, i64=is_wide, i64_atomics=is_wide, fast_maths=HARDWARE_MATHS)

    @property
    def identity(self) -> str:
        target = self.target._replace(fast_maths=frozenset())  # A set prints differently in each process.
        return f"{self.name} {self.description} {target}"

    def compile(self, function: ir.Function, on_device: frozenset[ir.Param], limits: Limits) -> Compilation:
        return WgslCompilation(function, on_device, self.entry_target(limits))

    def load(self, code: Code, numbers: Sequence[Any]) -> Launch:
        """The launch says what the code would do, but cannot run."""
        if isinstance(code, RenderCode):
            return Launch(self._refuse)
        assert isinstance(code, WebGpuCode)
        if any(evaluate(each, numbers) > self.target.binding_bytes for each in code.partial_bytes):
            raise Declined("its reductions need a larger buffer than the device binds")
        return described_launch(code, self._refuse)

    def entry_target(self, limits: Limits) -> Target:
        return self.target.lowered(limits)

    def storage_bindings(self, limits: Limits) -> int:
        return self.entry_target(limits).storage_buffers


class BrowserDriver(PortableDriver):
    """Its shaders also pass the checks that browsers make and native drivers do not."""

    description = "any browser's WebGPU device"

    def compile(
        self, function: ir.Function, on_device: frozenset[ir.Param], limits: Limits
    ) -> WgslCompilation:
        target = self.entry_target(limits)
        return WgslCompilation(
            function, on_device, target, functools.partial(emit_strict_wgsl, target=target)
        )

    def compile_draw(self, draw: Any) -> list[Any]:
        return compile_draw(draw, self.entry_target(draw.limits), for_browsers=True)
