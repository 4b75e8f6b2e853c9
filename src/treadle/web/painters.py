"""Links a draw's stages for any WebGPU device, where `drivers.webgpu.painter` does so for one."""

from __future__ import annotations

from typing import Any, NamedTuple

from treadle.backends.base import Launch
from treadle.backends.painting import Linked, Painter, Stages
from treadle.backends.shaders.interface import uniform_layout
from treadle.backends.webgpu.emit.wgsl_limits import require_browser_sizes
from treadle.backends.webgpu.passes.shader import LoweredShader, require_uniforms
from treadle.backends.webgpu.portable import Memoryless, PortableDriver
from treadle.compiler.passes.drawing import stage_shader, uniforms_of
from treadle.target import Limits, Target


class Drawn(NamedTuple):
    """What a launch of a `PortablePainter` gives, in place of its fault."""

    stages: Stages
    vertex: LoweredShader
    fragment: LoweredShader
    corners: int


class PortablePainter(Memoryless, Painter):
    takes_indices = True
    longest_side = 8192

    def __init__(self, driver: PortableDriver) -> None:
        super().__init__(driver)
        self.target = driver.target

    def link(self, stages: Stages, on_device: frozenset[int], limits: Limits) -> Linked:
        return _Shaders(stages, self.target.lowered(limits))


class _Shaders(Linked):
    def __init__(self, stages: Stages, target: Target) -> None:
        require_uniforms(uniform_layout(uniforms_of(stages.vertex)).size)
        self._stages = stages
        self._vertex = stage_shader(stages.vertex, target, reports=False)
        self._fragment = stage_shader(stages.fragment, target, reports=True)
        require_browser_sizes(self._vertex)
        require_browser_sizes(self._fragment)

    def prepare(self, corners: int) -> Launch:
        def describe(*passed: Any) -> tuple[Drawn]:
            return (Drawn(self._stages, self._vertex, self._fragment, corners),)

        return Launch(describe, 1)
