"""The last passes, which turn a fragment's code into something that the GLSL emitter can print."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from treadle import ir
from treadle.backends.gpu import memory, words
from treadle.backends.gpu.failures import Payloads, Reporter, by_site, columns, word_at
from treadle.backends.shaders.addressing import lower_to_words, own_views
from treadle.backends.shaders.finishing import finish_function
from treadle.backends.shaders.pairs import takes_wide_data
from treadle.backends.webgl2.code import POSITION_BITS
from treadle.compiler.analysis.effects import Effects, types_used
from treadle.compiler.passes.simplify import simplify
from treadle.errors import Declined
from treadle.target import Target

PLACE = ir.builtin("place")
"""The number of the fragment's texel, counted row by row."""
TEXEL = ir.Buffer("texel", (ir.ONE,), 4, ir.U32)
"""What the fragment leaves in its texel. If it neither stores here nor reports a fault, it is discarded."""
QUERY = memory.FAULT_BASE
"""0 asks each failing fragment for the code of its line. Anything else is a rank and a word's position."""


class LoweredFragment(NamedTuple):
    function: ir.Function
    """Its parameters are the block of uniforms, in order."""
    textures: dict[ir.Buffer, ir.Buffer]
    """For each flat array of u32 words that it reads, the buffer whose memory that is."""
    outputs: tuple[ir.Buffer, ...]
    """`TEXEL`, `FAULTS` or both, in the order of the render targets."""


def give(value: ir.Value) -> ir.Store:
    return words.store(TEXEL, ir.ZERO, ir.bitcast(value, ir.U32))


def finish_fragment(
    function: ir.Function,
    target: Target,
    lower_stores: Callable[[ir.Block, words.Views], ir.Block] = lambda block, views: block,
    output: ir.Buffer = TEXEL,
) -> LoweredFragment | None:
    """Lowers a function that has no `Check`, nor stores once `lower_stores` has run. Raises `Declined`.

    Returns None if it turns out to do nothing.
    """
    function = simplify(function)
    views = {**own_views(), output: output}
    function = replace(function, body=lower_to_words(function.body, views))
    if takes_wide_data(function) or ir.F64 in types_used(function):
        raise Declined("it computes with 64-bit numbers, which GLSL ES 3.00 lacks; use f32, i32 and u32")
    function = replace(function, body=lower_stores(_Texels(views).block(function.body), views))
    function = finish_function(simplify(function), target)

    effects = Effects(function.body)
    outputs = tuple(each for each in (output, memory.FAULTS) if each in effects.written)
    textures = {
        view: views[view] for view in effects.accesses if view.space == "storage" and view not in outputs
    }
    if len(textures) > target.storage_buffers:
        raise Declined(
            f"it reads {len(textures)} arrays in one shader, and the limit is {target.storage_buffers}; "
            "split the loop, or keep several in one Array2D"
        )
    return LoweredFragment(function, textures, outputs) if outputs else None


class _Texels(ir.Rewriter):
    """Splits accesses into single u32 words, which are all that a texture holds."""

    def __init__(self, views: words.Views) -> None:
        super().__init__()
        others = [view for view in views if view.space == "storage" and view.unit is not ir.U32]
        self._textures = {view: words.flat_view(views[view], ir.U32) for view in others}
        views.update({texture: views[view] for view, texture in self._textures.items()})

    def statement(self, statement: ir.Statement) -> None:
        if not (isinstance(statement, (ir.Load, ir.Store)) and statement.buffer in self._textures):
            super().statement(statement)
            return
        texture, type = self._textures[statement.buffer], statement.storage
        count = words.word_count(type)
        indices = [self.value(statement.indices[0]) * count + lane for lane in range(count)]
        if isinstance(statement, ir.Load):
            loads = [self.emit(words.load(texture, index)) for index in indices]
            self.mapping[statement] = ir.op("quad", *loads) if count > 1 else ir.bitcast(loads[0], type)
            return
        value = self.value(statement.value)
        for lane, index in enumerate(indices):
            word = ir.op("lane", value, ir.const(ir.I32, lane)) if count > 1 else ir.bitcast(value, ir.U32)
            self.emit(words.store(texture, index, word))


class Answerer(Reporter):
    """Hands a failure, with the numbers of its message, to the host one word at a time.

    The draws that check change no array, so after a failure the host draws again for each word that it wants.
    """

    def report(self, attempt: ir.Attempt, code: ir.Value, payloads: Payloads) -> ir.Block:
        query = ir.cast(QUERY, ir.U32)
        rank = by_site(code, {site: words.word(site.rank) for site in payloads})
        answer = word_at(query & (1 << POSITION_BITS) - 1, [~rank, code, *columns(code, payloads)])
        is_asked = ir.op("eq", query, 0) | ir.op("eq", query >> POSITION_BITS, rank)
        return [ir.If(is_asked, [memory.report_code(0, answer)])]


def most_words(function: ir.Function) -> int:
    """Returns the most words that the numbers of any one message take."""
    checks = (each for each in ir.walk(function.body) if isinstance(each, ir.Check))
    return max((check.site.packing.size // 4 for check in checks), default=0)
