"""Compiles a draw to `RenderCode`. It needs no device."""

from __future__ import annotations

import functools

from treadle import ir
from treadle.backends.drawing.stages import (
    OUTPUTS,
    DrawStages,
    compile_stages,
    flattened,
    locations,
    output_words,
    with_ordered_failures,
)
from treadle.backends.gpu import words
from treadle.backends.gpu.faults import FaultReporter
from treadle.backends.gpu.interface import fields_of, uniform_layout
from treadle.backends.shaders.addressing import own_views
from treadle.backends.shaders.clike import varying_name
from treadle.backends.shaders.harden import OPAQUE_ZERO
from treadle.backends.webgpu.code import DRAW_WORDS, RenderCode, WebGpuCode
from treadle.backends.webgpu.compilation import WgslCompilation
from treadle.backends.webgpu.emit.browsers import require_browser_sizes
from treadle.backends.webgpu.emit.wgsl import WgslEmitter
from treadle.backends.webgpu.passes.shader import LoweredShader, finish_shader, require_uniforms
from treadle.compiler.analysis.known import Known
from treadle.compiler.draws import DrawCompiler, DrawLaunch
from treadle.graph.pipelines import INSTANCES, VaryingCounts
from treadle.symbolic import positions_in
from treadle.target import Target

_FIRST = f"bitcast<vec4<f32>>(vec4({output_words(0)}))"
_CORNER = "@builtin(vertex_index) vertex: u32, @builtin(instance_index) instance: u32"
_VERTEX = f"@vertex fn main({_CORNER}) -> Passed"
_FRAGMENT = "@fragment fn main(passed: Passed) -> @location(0) vec4<f32>"


def _passing(varying: VaryingCounts) -> tuple[str, str]:
    """Returns the struct that goes from the vertex stage to the fragment stage, and its making."""
    fields, values = ["@builtin(position) place: vec4<f32>"], [_FIRST]
    for at, (name, is_flat, outputs) in enumerate(locations(varying)):
        how, type = ("@interpolate(flat) ", "u32") if is_flat else ("", "f32")
        fields.append(f"@location({at}) {how}{name}: vec4<{type}>")
        values.append(f"bitcast<vec4<{type}>>(vec4({outputs}))")
    return f"struct Passed {{ {', '.join(fields)} }}", f"Passed({', '.join(values)})"


def compile_draw(draw: DrawCompiler, target: Target, *, for_browsers: bool = False) -> list[DrawLaunch]:
    link = functools.partial(_link, on_device=draw.on_device, target=target, for_browsers=for_browsers)
    return compile_stages(draw, target, link, takes_indices=True)


@functools.lru_cache(maxsize=64)
def _link(stages: DrawStages, on_device: frozenset[int], target: Target, for_browsers: bool) -> RenderCode:
    vertex = _finished(stages.vertex, target, reports=False)
    fragment = _finished(with_ordered_failures(stages.fragment), target, reports=True)
    layout = uniform_layout(vertex.function.params)
    require_uniforms(layout.size)
    if for_browsers:
        require_browser_sizes(vertex)
        require_browser_sizes(fragment)
    positions = {buffer: at for stage in stages[:2] for at, buffer in enumerate(stage.buffers)}
    passed, making = _passing(stages.varying)
    return RenderCode(
        vertex=vertex.module(_DrawEmitter(vertex).stage(1, passed, _VERTEX, making), positions),
        fragment=fragment.module(
            _DrawEmitter(fragment).stage(1 + len(vertex.bindings), passed, _FRAGMENT, _FIRST), positions
        ),
        uniforms=layout.format,
        arrays=len(stages.vertex.buffers),
        faults=fragment.faults,
        blend=stages.blend,
        depth=stages.depth,
        indices=stages.indices,
        corners=stages.corners,
        fetched=tuple((at, *field) for at, field in enumerate(fields_of(layout.format)) if at in on_device),
        sizing=_sizing(target) if INSTANCES in on_device else None,
        uses=tuple(positions_in(stages.corners)),
    )


def _finished(stage: ir.Function, target: Target, *, reports: bool) -> LoweredShader:
    faults = FaultReporter(stage, OPAQUE_ZERO, runs_once=False)
    stage, target = flattened(stage, target, faults if reports else None)
    return finish_shader(stage, (1, 1, 1), {**own_views(), OUTPUTS: OUTPUTS}, target, faults, OUTPUTS)


def _sizing(target: Target) -> WebGpuCode:
    """Indexed or not, an indirect draw's arguments are the corners, the instances, and then zeros."""
    arguments = ir.Buffer("arguments", (ir.const(ir.I32, DRAW_WORDS),), 4, ir.I32)
    corners, instances = ir.Param("corners", ir.I32), ir.Param("instances", ir.I32)
    values = (corners, ir.op("max", instances, 0), *[ir.ZERO] * (DRAW_WORDS - 2))
    stores: ir.Block = [words.store(arguments, ir.const(ir.I32, at), each) for at, each in enumerate(values)]
    function = ir.Function("size_draw", (arguments,), (corners, instances), stores)
    return WgslCompilation(function, [instances], target).code(Known((), ()))


class _DrawEmitter(WgslEmitter):
    def stage(self, first_binding: int, passed: str, signature: str, result: str) -> str:
        """The stages share binding 0, the uniforms. The fragment stage's other bindings come last."""
        self._resources(first_binding)
        self._paths[OUTPUTS] = "outputs"
        self.lines += passed, f"{signature} {{", f"  var outputs = {self._array(OUTPUTS)}();"
        self.body()
        return "\n".join([*self.lines, f"  return {result};", "}\n"])

    def builtin(self, builtin: ir.Builtin) -> str:
        if builtin.name in VaryingCounts._fields:
            return f"passed.{varying_name(builtin)}"
        return (
            f"i32(passed.place.{'xy'[builtin.axis]})" if builtin.name == "pixel" else f"i32({builtin.name})"
        )
