"""Compiles a draw for the CPU tier, whose rasteriser is a kernel with the user's shaders inside."""

from __future__ import annotations

from treadle import ir
from treadle.backends.cpu import jit, raster
from treadle.backends.cpu.batches import WORKING_SPACE, RasterCode, WorkingArray
from treadle.backends.cpu.compilation import NativeCompilation
from treadle.backends.drawing.shading import routine_around
from treadle.compiler.draws import DrawCompiler, DrawLaunch
from treadle.frontend.parameters import Declared, declare
from treadle.frontend.values import ArrayView
from treadle.lang.callables import Constant
from treadle.lang.types import ArrayType, scalar_type
from treadle.symbolic import positions_in
from treadle.target import Target

_INSTANCES_AND_PIXELS = scalar_type(ir.I32), ArrayType(scalar_type(ir.U32), 2)


@declare.register
def _declare_working_array(type: WorkingArray, name: str) -> Declared:
    """Declares an array of the rasteriser's with constant extents, which make the code shorter and faster."""
    buffer = ir.Buffer(name, tuple(ir.const(ir.I32, each) for each in type.shape), 4, type.type)
    return Declared(ArrayView.whole(buffer, scalar_type(type.type)), (buffer,))


def compile_draw(draw: DrawCompiler, target: Target) -> list[DrawLaunch]:
    pipeline = draw.pipeline
    if not pipeline.vertex:
        return [draw.kernel(draw.prove(routine_around(pipeline, raster.cover, *_INSTANCES_AND_PIXELS)))]
    lanes = Constant(jit.host().machine.lanes)
    routine = routine_around(pipeline, raster.rasterise, *WORKING_SPACE, *_INSTANCES_AND_PIXELS, lanes)
    # The rasteriser is slow to compile, so one version serves all sizes of canvases and arrays.
    call = draw.prove(routine, for_any_numbers=True)
    # The rasteriser's own loops gain nothing from LLVM's slower passes, so only the shaders' count.
    statements = (each for stage in pipeline.stages for each in ir.walk(stage.routine.function.body))
    has_loop = any(isinstance(each, (ir.For, ir.Loop)) for each in statements)
    effort = jit.Effort.THOROUGH if has_loop else jit.Effort.QUICK
    function = NativeCompilation(call.variant.function, target, effort).code(call.known())
    arrays, corners = len(routine.writes) - len(WORKING_SPACE), pipeline.corners
    return [
        DrawLaunch(RasterCode(function, arrays, corners, tuple(positions_in(corners))), call.variant.sites)
    ]
