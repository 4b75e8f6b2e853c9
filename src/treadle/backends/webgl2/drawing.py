"""Compiles a draw to `GlRenderCode`. It needs no device."""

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
    zero_from,
)
from treadle.backends.gpu import memory
from treadle.backends.shaders.finishing import may_run_long
from treadle.backends.webgl2.code import FragmentCode, GlRenderCode
from treadle.backends.webgl2.dialect import uniforms_format
from treadle.backends.webgl2.emit.glsl import GlslEmitter
from treadle.backends.webgl2.passes.fragments import Answerer, LoweredFragment, finish_fragment, most_words
from treadle.compiler.draws import DrawCompiler, DrawLaunch
from treadle.errors import Declined
from treadle.symbolic import positions_in
from treadle.target import Target

_WORDS = int(ir.number_of(OUTPUTS.shape[0]) or 0)
_NO_OUTPUTS = f"uint outputs[{_WORDS}] = uint[{_WORDS}]({', '.join(['0u'] * _WORDS)});"
_FIRST = f"uintBitsToFloat(uvec4({output_words(0)}))"
# The picture is drawn upside down, as GL sees it. That puts its top row first in memory, and gives the fill
# rule the same direction as WebGPU's.
_VERTEX_ENDING = [
    f"vec4 clip = {_FIRST};",
    "gl_Position = vec4(clip.x, -clip.y, 2.0 * clip.z - clip.w, clip.w);",
]
_CHECKING = (
    ["uniform uint least;", "layout(location = 0) out uint fault;"],
    ["bool kept = false;", "fault = 0u;"],
    "if (!kept || fault < least) { discard; }",
)
"""A stage that gives only its fault keeps just the fragments whose code is `least` or more."""


def compile_draw(draw: DrawCompiler, target: Target, row: int) -> list[DrawLaunch]:
    """Compiles a draw. `row` is the number of texels in a row of the textures that hold arrays."""
    return compile_stages(draw, target, functools.partial(_link, target=target, row=row), takes_indices=False)


@functools.lru_cache(maxsize=64)
def _link(stages: DrawStages, target: Target, row: int) -> GlRenderCode:
    vertex, fragment = (
        finish_fragment(*flattened(each, target, None), output=OUTPUTS) for each in stages[:2]
    )
    assert vertex and fragment
    checks, passed = _checks(stages.fragment, target), locations(stages.varying)
    ending = [
        f"{name} = {'' if is_flat else 'uintBitsToFloat'}(uvec4({words}));" for name, is_flat, words in passed
    ]

    def declared(way: str) -> list[str]:
        return [f"flat {way} uvec4 {x.name};" if x.is_flat else f"{way} vec4 {x.name};" for x in passed]

    def shader(stage: LoweredFragment, outputs: list[str], start: list[str], ending: str) -> FragmentCode:
        units = [each.function.buffers.index(x) for each in (vertex, stage) for x in each.textures.values()]
        if len(units) > target.storage_buffers:
            raise Declined(f"it reads {len(units)} arrays, and the limit is {target.storage_buffers}")
        emitter = GlslEmitter(stage, len(vertex.textures))
        return FragmentCode(emitter.module(row, [*declared("in"), *outputs], start, [ending]), tuple(units))

    return GlRenderCode(
        uniforms=uniforms_format(vertex.function.params),
        vertex=GlslEmitter(vertex).module(row, declared("out"), [_NO_OUTPUTS], _VERTEX_ENDING + ending),
        colours=shader(
            fragment, ["layout(location = 0) out vec4 colour;"], [_NO_OUTPUTS], f"colour = {_FIRST};"
        ),
        checks=checks and shader(checks, *_CHECKING),
        arrays=len(stages.vertex.buffers),
        fault_words=most_words(stages.fragment),
        blend=stages.blend,
        depth=stages.depth,
        corners=stages.corners,
        uses=tuple(positions_in(stages.corners)),
    )


def _checks(fragment: ir.Function, target: Target) -> LoweredFragment | None:
    """Returns a fragment stage that gives only its fault, or None if it cannot fail."""
    fragment, target = flattened(with_ordered_failures(fragment), target, Answerer())
    may_be_cut = target.cuts_loops and may_run_long(fragment.body)
    return finish_fragment(_WithoutOutputs(keep_work=may_be_cut).function(fragment), target)


class _WithoutOutputs(ir.Rewriter):
    """Drops a stage's outputs. `keep_work` still computes them, so that a loop that is cut short shows."""

    def __init__(self, *, keep_work: bool) -> None:
        super().__init__()
        self._keep_work = keep_work

    def statement(self, statement: ir.Statement) -> None:
        if not (isinstance(statement, ir.Store) and statement.buffer is OUTPUTS):
            super().statement(statement)
        elif self._keep_work:
            zero = zero_from(self.value(statement.value))
            self.emit(ir.If(ir.op("ne", zero, 0), [memory.report_code(0, zero)]))
