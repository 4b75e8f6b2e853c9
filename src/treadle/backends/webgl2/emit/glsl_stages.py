"""A draw's stages as GLSL ES 3.00.

The picture is drawn upside down, as GL sees it, which puts its top row first in memory and gives the fill
rule the same direction as WebGPU's.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle import ir
from treadle.backends.drawing.stages import OUTPUTS
from treadle.backends.webgl2.dialect import LEAST, preamble, sampler_name
from treadle.backends.webgl2.emit.glsl import GlslEmitter
from treadle.backends.webgl2.passes.fragments import LoweredFragment

_FIRST = "uintBitsToFloat(uvec4(outputs[0], outputs[1], outputs[2], outputs[3]))"
_SECOND = "uintBitsToFloat(uvec4(outputs[4], outputs[5], outputs[6], outputs[7]))"


def emit_vertex(stage: LoweredFragment, row: int) -> str:
    ending = [
        f"vec4 clip = {_FIRST};",
        "gl_Position = vec4(clip.x, -clip.y, 2.0 * clip.z - clip.w, clip.w);",
        f"carried = {_SECOND};",
    ]
    return preamble(row) + _StageEmitter(stage, 0).stage(["out vec4 carried;"], [], ending)


def emit_fragment(stage: LoweredFragment, row: int, first_unit: int) -> str:
    """Its textures follow those of the vertex stage."""
    globals = ["in vec4 carried;", "layout(location = 0) out vec4 colour;"]
    ending = [f"colour = {_FIRST};"]
    return preamble(row) + _StageEmitter(stage, first_unit).stage(globals, [], ending)


def emit_checks(stage: LoweredFragment, row: int, first_unit: int) -> str:
    globals = ["in vec4 carried;", f"uniform uint {LEAST};", "layout(location = 0) out uint fault;"]
    start, ending = ["bool kept = false;", "fault = 0u;"], [f"if (!kept || fault < {LEAST}) {{ discard; }}"]
    return preamble(row) + _StageEmitter(stage, first_unit).stage(globals, start, ending)


class _StageEmitter(GlslEmitter):
    def __init__(self, stage: LoweredFragment, first_unit: int) -> None:
        super().__init__(stage._replace(outputs=()))
        self._samplers = {view: sampler_name(unit) for unit, view in enumerate(stage.textures, first_unit)}

    def stage(self, globals: Sequence[str], start: Sequence[str], ending: Sequence[str]) -> str:
        self.inputs()
        self._names[OUTPUTS] = "outputs"
        size = int(ir.number_of(OUTPUTS.shape[0]) or 0)
        self.lines += [*globals, "void main() {", *(f"  {line}" for line in start)]
        self.line(f"  uint outputs[{size}] = uint[{size}]({', '.join(['0u'] * size)});")
        self.body()
        self.lines += [*(f"  {line}" for line in ending), "}"]
        return "\n".join(self.lines) + "\n"

    def builtin(self, builtin: ir.Builtin) -> str:
        axis = "xyzw"[builtin.axis]
        return {
            "vertex": "gl_VertexID",
            "instance": "gl_InstanceID",
            "pixel": f"int(gl_FragCoord.{axis})",
            "varying": f"carried.{axis}",
        }[builtin.name]
