"""Compiles a draw to `RenderCode`. It needs no device."""

from __future__ import annotations

import functools
import struct

from treadle import ir
from treadle.backends.drawing.stages import (
    OUTPUTS,
    DrawStages,
    compile_stages,
    flattened,
    with_ordered_failures,
)
from treadle.backends.gpu import words
from treadle.backends.shaders.addressing import own_views
from treadle.backends.shaders.interface import uniform_layout
from treadle.backends.webgpu.code import DRAW_WORDS, RenderCode, WebGpuCode
from treadle.backends.webgpu.compilation import WgslCompilation
from treadle.backends.webgpu.emit.browsers import require_browser_sizes
from treadle.backends.webgpu.emit.wgsl_stages import emit_fragment, emit_vertex
from treadle.backends.webgpu.passes.faults import FaultReporter
from treadle.backends.webgpu.passes.shader import LoweredShader, finish_shader, require_uniforms
from treadle.compiler.analysis.known import Known
from treadle.compiler.draws import DrawCompiler, DrawLaunch
from treadle.graph.pipelines import INSTANCES
from treadle.symbolic import positions_in
from treadle.target import Target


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
    return RenderCode(
        vertex=vertex.module(emit_vertex(vertex), positions),
        fragment=fragment.module(emit_fragment(fragment, 1 + len(vertex.bindings)), positions),
        uniforms=layout.format,
        arrays=len(stages.vertex.buffers),
        faults=fragment.faults,
        blend=stages.blend,
        indices=stages.indices,
        corners=stages.corners,
        fetched=tuple((at, *field) for at, field in enumerate(_fields(layout.format)) if at in on_device),
        sizing=_sizing(target) if INSTANCES in on_device else None,
        uses=tuple(positions_in(stages.corners)),
    )


def _finished(stage: ir.Function, target: Target, *, reports: bool) -> LoweredShader:
    faults = FaultReporter(stage, runs_once=False)
    stage, target = flattened(stage, target, faults if reports else None)
    return finish_shader(stage, (1, 1, 1), {**own_views(), OUTPUTS: OUTPUTS}, target, faults, OUTPUTS)


def _fields(format: str) -> list[tuple[int, int]]:
    """The offset and the size of each number in a block of uniforms."""
    codes = ((at, code) for at, code in enumerate(format) if code not in "<x")
    return [(struct.calcsize(format[:at]), struct.calcsize(f"<{code}")) for at, code in codes]


def _sizing(target: Target) -> WebGpuCode:
    """Indexed or not, an indirect draw's arguments are the corners, the instances, and then zeros."""
    arguments = ir.Buffer("arguments", (ir.const(ir.I32, DRAW_WORDS),), 4, ir.I32)
    corners, instances = ir.Param("corners", ir.I32), ir.Param("instances", ir.I32)
    values = (corners, ir.op("max", instances, 0), *[ir.ZERO] * (DRAW_WORDS - 2))
    stores: ir.Block = [words.store(arguments, ir.const(ir.I32, at), each) for at, each in enumerate(values)]
    function = ir.Function("size_draw", (arguments,), (corners, instances), stores)
    return WgslCompilation(function, [instances], target).code(Known((), ()))
