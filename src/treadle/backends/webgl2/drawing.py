"""Compiles a draw to `GlRenderCode`. It needs no device."""

from __future__ import annotations

import functools

from treadle import ir
from treadle.backends.drawing.stages import (
    OUTPUTS,
    DrawStages,
    compile_stages,
    flattened,
    with_ordered_failures,
    zero_from,
)
from treadle.backends.gpu import memory
from treadle.backends.shaders.cutoffs import may_run_long
from treadle.backends.shaders.interface import uniform_layout
from treadle.backends.webgl2.code import GlRenderCode, StageCode
from treadle.backends.webgl2.dialect import UNIFORM_BYTES
from treadle.backends.webgl2.emit.glsl_stages import emit_checks, emit_fragment, emit_vertex
from treadle.backends.webgl2.passes.fragments import LoweredFragment, finish_fragment
from treadle.backends.webgl2.passes.queries import Answerer, most_words
from treadle.compiler.draws import DrawCompiler, DrawLaunch
from treadle.errors import Declined
from treadle.symbolic import positions_in
from treadle.target import Target


def compile_draw(draw: DrawCompiler, target: Target, row: int) -> list[DrawLaunch]:
    """`row` is the number of texels in a row of the textures that hold arrays."""
    return compile_stages(draw, target, functools.partial(_link, target=target, row=row), takes_indices=False)


@functools.lru_cache(maxsize=64)
def _link(stages: DrawStages, target: Target, row: int) -> GlRenderCode:
    vertex, fragment = (
        finish_fragment(*flattened(each, target, None), output=OUTPUTS) for each in stages[:2]
    )
    assert vertex and fragment
    layout = uniform_layout(vertex.function.params)
    if layout.size > UNIFORM_BYTES:
        raise Declined(f"its by-value arguments take over {UNIFORM_BYTES:,} bytes; pass an Array instead")
    checks, first_unit = _checks(stages.fragment, target), len(vertex.textures)

    def stage_code(stage: LoweredFragment, source: str) -> StageCode:
        units = [each.function.buffers.index(x) for each in (vertex, stage) for x in each.textures.values()]
        if len(units) > target.storage_buffers:
            raise Declined(f"it reads {len(units)} arrays, and the limit is {target.storage_buffers}")
        return StageCode(source, tuple(units))

    return GlRenderCode(
        vertex=emit_vertex(vertex, row),
        colours=stage_code(fragment, emit_fragment(fragment, row, first_unit)),
        checks=checks and stage_code(checks, emit_checks(checks, row, first_unit)),
        uniforms=layout.format,
        arrays=len(stages.vertex.buffers),
        fault_words=most_words(stages.fragment),
        blend=stages.blend,
        corners=stages.corners,
        uses=tuple(positions_in(stages.corners)),
    )


def _checks(fragment: ir.Function, target: Target) -> LoweredFragment | None:
    """A fragment stage that gives only its fault, or None if it cannot fail."""
    fragment, target = flattened(with_ordered_failures(fragment), target, Answerer())
    may_be_cut = target.cuts_loops and may_run_long(fragment.body)
    return finish_fragment(_WithoutOutputs(keep_work=may_be_cut).function(fragment), target)


class _WithoutOutputs(ir.Rewriter):
    """Only a loop that still runs can be seen to be cut short, which is what `keep_work` is for."""

    def __init__(self, *, keep_work: bool) -> None:
        super().__init__()
        self._keep_work = keep_work

    def statement(self, statement: ir.Statement) -> None:
        if not (isinstance(statement, ir.Store) and statement.buffer is OUTPUTS):
            super().statement(statement)
        elif self._keep_work:
            zero = zero_from(self.value(statement.value))
            self.emit(ir.If(ir.op("ne", zero, 0), [memory.report_code(0, zero)]))
