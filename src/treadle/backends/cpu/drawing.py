"""Compiles a draw for the CPU tier, whose rasteriser is a kernel with the user's shaders inside."""

from __future__ import annotations

from typing import NamedTuple

from treadle import ir
from treadle.backends.cpu import jit, raster
from treadle.backends.cpu.batches import RasterCode, WorkingArray, working_space
from treadle.backends.cpu.compilation import NativeCompilation
from treadle.backends.drawing.shading import routine_around
from treadle.compiler.draws import DrawCompiler, DrawLaunch
from treadle.frontend.parameters import Declared, declare
from treadle.frontend.values import ArrayView
from treadle.lang.callables import Constant
from treadle.lang.types import ArrayType, scalar_type
from treadle.symbolic import positions_in
from treadle.target import Target


class _Targets(NamedTuple):
    """The type of a parameter that is a canvas's pixels and its depths, or None for those."""

    has_depths: bool


@declare.register
def _declare_targets(type: _Targets, name: str) -> Declared:
    pixels = declare(ArrayType(scalar_type(ir.U32), 2), "pixels")
    if not type.has_depths:
        return pixels._replace(value=(pixels.value, None))
    depths = ir.Buffer("depths", pixels.params, 4, ir.F32)
    views = pixels.value, ArrayView.whole(depths, scalar_type(ir.F32))
    return Declared(views, (*pixels.buffers, depths), pixels.params)


@declare.register
def _declare_working_array(type: WorkingArray, name: str) -> Declared:
    """Declares an array of the rasteriser's with constant extents, which make the code shorter and faster."""
    buffer = ir.Buffer(name, tuple(ir.const(ir.I32, each) for each in type.shape), 4, type.type)
    return Declared(ArrayView.whole(buffer, scalar_type(type.type)), (buffer,))


def compile_draw(draw: DrawCompiler, target: Target) -> list[DrawLaunch]:
    pipeline, varying = draw.pipeline, sum(draw.pipeline.varying)
    own, space = (scalar_type(ir.I32), _Targets(bool(pipeline.depth))), working_space(varying)
    if not pipeline.vertex:
        return [draw.kernel(draw.prove(routine_around(pipeline, raster.cover, *own)))]
    lanes = Constant(jit.host().machine.lanes)
    routine = routine_around(pipeline, raster.rasterise, *space, *own, lanes)
    # The rasteriser is slow to compile, so one version serves all sizes of canvases and arrays.
    call = draw.prove(routine, for_any_numbers=True)
    # The rasteriser's own loops gain nothing from LLVM's slower passes, so only the shaders' count.
    statements = (each for stage in pipeline.stages for each in ir.walk(stage.routine.function.body))
    has_loop = any(isinstance(each, (ir.For, ir.Loop)) for each in statements)
    effort = jit.Effort.THOROUGH if has_loop else jit.Effort.QUICK
    function = NativeCompilation(call.variant.function, target, effort).code(call.known())
    arrays, corners = len(routine.writes) - len(space), pipeline.corners
    code = RasterCode(function, arrays, corners, varying, tuple(positions_in(corners)))
    return [DrawLaunch(code, call.variant.sites)]
