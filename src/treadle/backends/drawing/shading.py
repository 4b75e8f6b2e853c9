"""Lets a back end's own functions in the kernel language call a user's translated shaders.

The last parameter of such a function is the pipeline, which it sees as a `_DrawParts`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from treadle import frontend, ir
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.passes.simplify import simplify
from treadle.compiler.proofs import prover_of
from treadle.frontend import calls
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import materialise, unpacked
from treadle.frontend.parameters import Declared, declare
from treadle.frontend.registry import intrinsic
from treadle.frontend.values import Data, NamedItems, Partial, number
from treadle.graph.pipelines import QUAD_CORNERS, Blend, Depth, RenderPipeline, ShaderStage
from treadle.graph.routines import Routine
from treadle.lang import f32, i32, vec2, vec4
from treadle.lang.callables import Constant

COLUMN, ROW = ir.builtin("pixel", 0), ir.builtin("pixel", 1)
_QUAD_RIGHT, _QUAD_TOP = 0b010110, 0b110100
"""Masks of the corners of a quad that lie on its right, and of those on its top."""


@functools.lru_cache(maxsize=256)
def routine_around(pipeline: RenderPipeline, function: Callable[..., Any], *types: Any) -> Routine:
    """Translates a function that takes parameters of these types, and then the pipeline."""
    made = frontend.translate_helper(function, (*types, pipeline)).function
    if not pipeline.vertex:
        made = _WholePixels().function(simplify(made, forward_stores=False))
    return Routine.of(replace(made, name=pipeline.name))


class _InOrder(ir.Rewriter):
    """Makes a shader's loops plain, since they run inside one invocation."""

    def statement(self, statement: ir.Statement) -> None:
        is_loop = isinstance(statement, (ir.For, ir.Loop))
        self.emit(self.copy(statement, mode="plain") if is_loop else self.copy(statement))


def _call(shader: Constant, *inputs: Any) -> Any:
    """Stands for a shader in the kernel language."""


@intrinsic(_call)
def _inline(b: Builder, shader: Constant, *inputs: Any) -> Any:
    routine, types, result = shader.value
    function, pairs = prover_of(routine).function, zip(inputs, types, strict=True)
    leaves = [leaf for given, type in pairs for leaf in materialise(b, given, "").leaves[: type.count]]
    rewriter = _InOrder({x: ir.cast(leaf, x.type) for x, leaf in zip(function.params, leaves, strict=False)})
    b.out += rewriter.block(function.body)
    return unpacked(Data(result, rewriter.values(function.results)))


@declare.register
def _declare_stage(type: ShaderStage, name: str) -> Declared:
    """A shader brings its further parameters along, which become those of the function around it."""
    function = type.routine.function
    return Declared(Partial(_call, (Constant(type),)), function.buffers, function.params[type.supplied :])


class _DrawParts(NamedTuple):
    """Its arrays are arrays and its shaders can be called. Whatever the draw lacks is None."""

    positions: Any
    indices: Any
    attributes: Any
    vertex: Any
    fragment: Any
    blend: Blend
    depth: Depth
    checks_indices: bool
    varying: Any
    """The varying's type, for `joined`."""
    smooth: tuple[int, ...]
    flat: tuple[int, ...]
    """With `smooth`, the positions of the varying's numbers among those that `split` gives."""
    fragment_can_fail: bool


@declare.register
def _declare_pipeline(type: RenderPipeline, name: str) -> Declared:
    def field(name: str) -> Declared:
        return declare(getattr(type, name) or Constant(None), name)

    attributes = [declare(each, "attribute") for each in type.attributes]
    fields = [field("positions"), field("indices"), *attributes, field("vertex"), field("fragment")]
    (positions, indices, *values, vertex, fragment), (smooth, flat) = (x.value for x in fields), type.varying
    seen = _DrawParts(
        *(positions, indices, tuple(values), vertex, fragment, type.blend, type.depth, type.checks_indices),
        varying=Constant(type.fragment.inputs[0]),
        smooth=tuple(range(smooth)),
        flat=tuple(range(smooth, smooth + flat)),
        fragment_can_fail=Effects(type.fragment.routine.function.body).can_fail,
    )
    return Declared(
        NamedItems.of(_DrawParts, seen),
        tuple(buffer for each in fields for buffer in each.buffers),
        tuple(param for each in fields for param in each.params),
    )


def each(function: Any, *tuples: Any) -> Any:
    """In the kernel language, `tuple(map(function, *tuples))`."""


def split(varying: Any) -> Any:
    """In the kernel language, a varying as a tuple of f32: its floats, and then the bits of the rest."""


def joined(type: Any, smooth: Any, flat: Any) -> Any:
    """In the kernel language, makes a varying of its floats and of the rest's bits, as f32 or u32."""


@intrinsic(each)
def _map(b: Builder, function: Any, *tuples: Any) -> Any:
    return tuple(calls.call(b, function, items, {}) for items in zip(*tuples, strict=True))


@intrinsic(split)
def _split(b: Builder, varying: Any) -> Any:
    leaves = sorted(materialise(b, varying, "a varying").leaves, key=lambda leaf: not leaf.type.is_float)
    return tuple(number(ir.bitcast(x if x.type.is_float else ir.cast(x, ir.U32), ir.F32)) for x in leaves)


@intrinsic(joined)
def _join(b: Builder, type: Constant, smooth: Any, flat: Any) -> Any:
    floats, words = (iter([each.leaves[0] for each in numbers]) for numbers in (smooth, flat))
    leaves = (
        next(floats) if leaf.is_float else ir.cast(ir.bitcast(next(words), ir.U32), leaf.loaded)
        for _, leaf in type.value.leaves
    )
    return unpacked(Data(type.value, tuple(leaves)))


def centre_of(column: Any, row: Any) -> Any:
    return vec2(f32(i32(column)) + 0.5, f32(i32(row)) + 0.5)


class _WholePixels(ir.Rewriter):
    """Turns `int(pos.x)` back into the column, so that the proof sees its range and loads are neighbours."""

    def __init__(self) -> None:
        super().__init__()
        self._centres: dict[ir.Value, ir.Value] = {}
        self._add(COLUMN)
        self._add(ROW)

    def _add(self, pixel: ir.Value) -> None:
        centre = ir.cast(pixel, ir.F32) + 0.5
        self._centres |= {centre: pixel, ir.op("floor", centre): pixel}

    def statement(self, statement: ir.Statement) -> None:
        # A shader's own loops are plain, so any other one runs over the canvas.
        if isinstance(statement, ir.For) and statement.mode != "plain":
            self._add(statement.index)
        super().statement(statement)

    def operation(self, old: ir.Op, args: tuple[ir.Value, ...]) -> ir.Value:
        if old.name == "cast" and old.type.is_int and args[0] in self._centres:
            return ir.cast(self._centres[args[0]], old.type)
        return super().operation(old, args)


def corner_count(draw: Any) -> Any:
    if draw.positions is None:
        return QUAD_CORNERS
    return len(draw.positions) if draw.indices is None else len(draw.indices)


def vertex_of(corner: Any, draw: Any) -> Any:
    """The number of a corner's vertex, which may be out of range."""
    return corner if draw.indices is None else draw.indices[min(max(corner, 0), len(draw.indices) - 1)]


def checked_vertex_of(corner: Any, draw: Any) -> Any:
    vertex = vertex_of(corner, draw)
    if draw.checks_indices and not 0 <= i32(vertex) < len(draw.positions):
        raise IndexError(f"the index {vertex} is out of range for a mesh of {len(draw.positions)} positions")
    return vertex


def placed(vertex: Any, instance: Any, draw: Any) -> Any:
    """Calls the vertex function. The vertex is checked elsewhere, and clamping tells the proof so."""
    if draw.positions is None:
        x, y = 1.0 if _QUAD_RIGHT >> vertex & 1 else -1.0, 1.0 if _QUAD_TOP >> vertex & 1 else -1.0
        return draw.vertex(vec4(x, y, 0.0, 1.0), instance)
    given, *attributes = each(
        lambda array: array[min(max(i32(vertex), 0), len(array) - 1)], (draw.positions, *draw.attributes)
    )
    z, w = given[2] if len(given) > 2 else 0.0, given[3] if len(given) > 3 else 1.0
    return draw.vertex(vec4(given[0], given[1], z, w), instance, *attributes)


def unrounded_levels(colour: Any, blend: Any) -> Any:
    """A colour's channels from 0 to 255, where NaN is 0. For blending by alpha they are premultiplied."""
    positive = np.where(colour > 0.0, colour, 0.0)
    within: Any = np.where(positive < 1.0, positive, 1.0)
    if blend == "alpha":
        return vec4(within.x, within.y, within.z, 1.0) * np.rint(within.w * 255.0)
    return within * 255.0
