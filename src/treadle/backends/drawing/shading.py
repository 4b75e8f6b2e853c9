"""Lets a back end's own functions in the kernel language call a user's translated shaders.

The last parameter of such a function is the pipeline, whose fields it can read. There `positions` and
`indices` are arrays, `vertex` and `fragment` can be called, and whatever the draw lacks is None.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from treadle import frontend, ir
from treadle.compiler.passes.simplify import simplify
from treadle.compiler.proofs import prover_of
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import materialise, unpacked
from treadle.frontend.parameters import Declared, declare
from treadle.frontend.registry import intrinsic
from treadle.frontend.values import Data, NamedItems, Partial, number
from treadle.graph.pipelines import QUAD_CORNERS, RenderPipeline, ShaderStage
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
    rewriter = _InOrder(dict(zip(function.params, leaves, strict=False)))
    b.out += rewriter.block(function.body)
    return unpacked(Data(result, rewriter.values(function.results)))


@declare.register
def _declare_stage(type: ShaderStage, name: str) -> Declared:
    """A shader brings its further parameters along, which become those of the function around it."""
    function = type.routine.function
    return Declared(Partial(_call, (Constant(type),)), function.buffers, function.params[type.supplied :])


@declare.register
def _declare_pipeline(type: RenderPipeline, name: str) -> Declared:
    names = ("positions", "indices", "vertex", "fragment")
    fields = [declare(getattr(type, each) or Constant(None), each) for each in names]
    return Declared(
        NamedItems.of(
            RenderPipeline, type._replace(**{x: y.value for x, y in zip(names, fields, strict=True)})
        ),
        tuple(buffer for each in fields for buffer in each.buffers),
        tuple(param for each in fields for param in each.params),
    )


def components(value: Any) -> Any:
    """In the kernel language, gives a float or a vector as a tuple of numbers."""


intrinsic(components)(lambda b, value: tuple(map(number, value.leaves)))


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


def position_of(corner: Any, positions: Any, indices: Any) -> Any:
    """A corner's position as a `vec4`. The host has checked the indices, and clamping tells the proof so."""
    if positions is None:
        x, y = 1.0 if _QUAD_RIGHT >> corner & 1 else -1.0, 1.0 if _QUAD_TOP >> corner & 1 else -1.0
        return vec4(x, y, 0.0, 1.0)
    number = corner if indices is None else indices[min(max(corner, 0), len(indices) - 1)]
    given = positions[min(max(number, 0), len(positions) - 1)]
    return vec4(given[0], given[1], given[2] if len(given) > 2 else 0.0, given[3] if len(given) > 3 else 1.0)


def unrounded_levels(colour: Any, blend: Any) -> Any:
    """A colour's channels from 0 to 255, where NaN is 0. For blending by alpha they are premultiplied."""
    positive = np.where(colour > 0.0, colour, 0.0)
    within: Any = np.where(positive < 1.0, positive, 1.0)
    if blend == "alpha":
        return vec4(within.x, within.y, within.z, 1.0) * np.rint(within.w * 255.0)
    return within * 255.0
