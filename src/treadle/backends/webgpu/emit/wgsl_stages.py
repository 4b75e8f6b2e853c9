"""A draw's stages as WGSL modules. They share binding 0, the block of uniforms."""

from __future__ import annotations

from treadle import ir
from treadle.backends.drawing.stages import OUTPUTS
from treadle.backends.webgpu.emit.wgsl import WgslEmitter
from treadle.backends.webgpu.passes.shader import LoweredShader

_PASSED = "struct Passed { @builtin(position) place: vec4<f32>, @location(0) carried: vec4<f32> }"
_FIRST = "bitcast<vec4<f32>>(vec4(outputs[0], outputs[1], outputs[2], outputs[3]))"
_SECOND = "bitcast<vec4<f32>>(vec4(outputs[4], outputs[5], outputs[6], outputs[7]))"


def emit_vertex(shader: LoweredShader) -> str:
    inputs = "@builtin(vertex_index) vertex: u32, @builtin(instance_index) instance: u32"
    return _WgslStageEmitter(shader).stage(
        1, f"@vertex fn main({inputs}) -> Passed", f"Passed({_FIRST}, {_SECOND})"
    )


def emit_fragment(shader: LoweredShader, first_binding: int) -> str:
    """Its bindings follow those of the vertex stage."""
    opening = "@fragment fn main(passed: Passed) -> @location(0) vec4<f32>"
    return _WgslStageEmitter(shader).stage(first_binding, opening, _FIRST)


class _WgslStageEmitter(WgslEmitter):
    def stage(self, first_binding: int, opening: str, result: str) -> str:
        self._resources(first_binding)
        self._paths[OUTPUTS] = "outputs"
        self.line(_PASSED)
        self.line(f"{opening} {{")
        self.line(f"  var outputs = {self._array(OUTPUTS)}();")
        self.body()
        self.line(f"  return {result};")
        self.line("}")
        return "\n".join(self.lines) + "\n"

    def builtin(self, builtin: ir.Builtin) -> str:
        axis = "xyzw"[builtin.axis]
        spellings = {"pixel": f"i32(passed.place.{axis})", "varying": f"passed.carried.{axis}"}
        return spellings.get(builtin.name, f"i32({builtin.name})")
