"""A draw on a GPU's own rasteriser: a vertex stage, a fragment stage, and perhaps a kernel of checks.

Each stage is a function with no parallel loop that stores to `OUTPUTS`. All three take everything that the
draw is given but the canvas, so they have one layout. A vertex stage cannot report a fault on every device,
so its checks only keep it inside its arrays, and the kernel, which runs first, reports them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from treadle import ir
from treadle.backends.drawing.shading import (
    COLUMN,
    ROW,
    centre_of,
    checked_vertex_of,
    corner_count,
    each,
    joined,
    placed,
    routine_around,
    split,
    unrounded_levels,
    vertex_of,
)
from treadle.backends.gpu import memory, words
from treadle.backends.gpu.failures import Reporter, flatten_checks
from treadle.backends.shaders.addressing import bound_bytes
from treadle.backends.shaders.finishing import may_run_long
from treadle.backends.shaders.harden import OPAQUE_ZERO
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.analysis.known import Known
from treadle.compiler.draws import DrawCompiler, DrawLaunch
from treadle.compiler.passes.numbering import positioned
from treadle.compiler.proofs import ProvedCall
from treadle.errors import Declined
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import materialise
from treadle.frontend.registry import intrinsic
from treadle.frontend.values import number
from treadle.graph.pipelines import HEIGHT, MOST_VARYING, WIDTH, Blend, Depth, VaryingCounts
from treadle.lang import parallel, vec4
from treadle.lang.callables import Constant
from treadle.lang.types import scalar_type
from treadle.symbolic import Expr
from treadle.target import Target

OUTPUTS = ir.Buffer("outputs", (ir.const(ir.I32, 8 + MOST_VARYING),), 4, ir.U32)
"""The bits of a vertex's clip position and then its varying, with a vector to spare, or of a colour."""
_VERTEX, _INSTANCE = ir.builtin("vertex"), ir.builtin("instance")
_SMOOTH = tuple(ir.builtin("smooth", axis, ir.F32) for axis in range(MOST_VARYING))
_FLAT = tuple(ir.builtin("flat", axis, ir.U32) for axis in range(MOST_VARYING))
_WIDEST = ir.const(ir.I32, 1 << 15)
"""A bound on a canvas's width, which no device exceeds."""


class DrawStages(NamedTuple):
    """The two proved stages, whose buffers and parameters correspond one by one."""

    vertex: ir.Function
    fragment: ir.Function
    blend: Blend
    indices: int | None
    """The position of the buffer from which the device takes each vertex's number, if it does."""
    corners: Expr
    depth: Depth
    varying: VaryingCounts


class VaryingLocation(NamedTuple):
    """Four numbers of a varying, which the device passes from stage to stage as one vector."""

    name: str
    is_flat: bool
    outputs: str
    """The words that the vertex stage leaves for it, as the arguments of a vector's constructor."""


def output_words(first: int) -> str:
    return ", ".join(f"{OUTPUTS.name}[{at}]" for at in range(first, first + 4))


def locations(varying: VaryingCounts) -> list[VaryingLocation]:
    return [
        VaryingLocation(f"{kind}{at // 4}", kind == "flat", output_words(first + at))
        for kind, first, count in (("smooth", 4, varying.smooth), ("flat", 4 + varying.smooth, varying.flat))
        for at in range(0, count, 4)
    ]


def compile_stages(
    draw: DrawCompiler, target: Target, link: Callable[[DrawStages], Any], *, takes_indices: bool
) -> list[DrawLaunch]:
    """Proves a draw's stages, and has `link` make the tier's code of them. Raises `Declined`."""
    pipeline, element = draw.pipeline, draw.pipeline.indices and draw.pipeline.indices.element
    is_indexed = takes_indices and element in (scalar_type(ir.I32), scalar_type(ir.U32))

    def prove(function: Callable[..., None], *options: bool) -> ProvedCall:
        return draw.prove(
            routine_around(pipeline, function, *[scalar_type(ir.I32)] * 3, *map(Constant, options))
        )

    vertex, fragment = prove(_vertex_stage, is_indexed), prove(_fragment_stage)
    function = vertex.variant.function
    known = Known(function.params, draw.numbers)
    try:
        if any((known.number(function.params[side]) or 0) > target.texture_side for side in (HEIGHT, WIDTH)):
            raise Declined(f"the device's canvases have at most {target.texture_side:,} pixels a side")
        for buffer in function.buffers:
            bound_bytes(buffer, known, target)
    finally:
        draw.assume(known.guards())
    indices = 1 if is_indexed else None
    stages = DrawStages(
        function,
        fragment.variant.function,
        pipeline.blend,
        indices,
        pipeline.corners,
        pipeline.depth,
        pipeline.varying,
    )
    launches = [DrawLaunch(link(stages), fragment.variant.sites)]
    may_be_cut = target.cuts_loops and may_run_long(function.body)
    if may_be_cut or pipeline.checks_indices or Effects(function.body).can_fail:
        launches.insert(0, draw.kernel(prove(_vertex_checks, may_be_cut)))
    return launches


def _vertex_stage(instances: Any, height: Any, width: Any, is_indexed: Any, draw: Any) -> None:
    """Places a corner. If the draw `is_indexed`, the device has turned the corner into its index already."""
    corner, instance = _read(_VERTEX), _read(_INSTANCE)
    if draw.vertex is None:
        _give(
            vec4(3.0 if corner == 1 else -1.0, 3.0 if corner == 2 else -1.0, 1.0 if draw.depth else 0.0, 1.0)
        )
    elif 0 <= instance < instances:
        clip, varying = placed(corner if is_indexed else vertex_of(corner, draw), instance, draw)
        _give((clip, *split(varying)))


def _vertex_checks(instances: Any, height: Any, width: Any, may_be_cut: Any, draw: Any) -> None:
    """Fails where the vertex stage does. Little is left of the shader but its indices."""
    for instance, corner in parallel(instances, corner_count(draw)):
        clip, varying = placed(checked_vertex_of(corner, draw), instance, draw)
        if may_be_cut:
            _keep((clip, *split(varying)))


def _fragment_stage(instances: Any, height: Any, width: Any, draw: Any) -> None:
    column, row = _read(COLUMN), _read(ROW)
    # A device also runs the stage beside a triangle, perhaps outside the canvas, and drops the result.
    if 0 <= column < width and 0 <= row < height:
        colour = draw.fragment(centre_of(column, row) if draw.vertex is None else _varying(draw))
        # Devices differ in how they round, but not where the colour is on a level already.
        _give(np.rint(unrounded_levels(colour, draw.blend)) * (1 / 255))


def _varying(draw: Any) -> Any:
    smooth, flat = each(_read, _SMOOTH[: len(draw.smooth)]), each(_read, _FLAT[: len(draw.flat)])
    return joined(draw.varying, smooth, flat)


def _read(builtin: Any) -> Any:
    """Reads a number that the device gives a stage."""


def _give(outputs: Any) -> None:
    """Ends a stage with its outputs."""


def _keep(outputs: Any) -> None:
    """Makes a GPU compute values that nothing uses."""


intrinsic(_read)(lambda b, builtin: number(builtin))


@intrinsic(_give)
def _store_outputs(b: Builder, outputs: Any) -> None:
    leaves = enumerate(materialise(b, outputs, "a stage's outputs").leaves)
    b.out += (words.store(OUTPUTS, ir.const(ir.I32, at), ir.bitcast(leaf, ir.U32)) for at, leaf in leaves)


@intrinsic(_keep)
def _check_outputs(b: Builder, outputs: Any) -> None:
    leaves = materialise(b, outputs, "a stage's outputs").leaves
    b.out += (ir.Check(ir.op("eq", zero_from(leaf), 0), ir.CUT_SHORT) for leaf in leaves)


def zero_from(value: ir.Value) -> ir.Value:
    """Returns a u32 zero for which a shader must still compute the value."""
    return ir.bitcast(value, ir.U32) * OPAQUE_ZERO


def with_ordered_failures(fragment: ir.Function) -> ir.Function:
    """Orders a fragment stage's failures by pixel, if the pixel alone decides what a fragment reports."""
    if {*_SMOOTH, *_FLAT}.isdisjoint(ir.leaves(ir.roots(fragment.body))):
        return replace(fragment, body=positioned(fragment.body, (ROW, COLUMN), (_WIDEST,)))
    return _Untied().function(fragment)


class _Untied(ir.Rewriter):
    """A mesh's fragments have no order, so among the checks of one line the earliest decides."""

    def statement(self, statement: ir.Statement) -> None:
        changes = {"site": statement.site._replace(tied=0)} if isinstance(statement, ir.Check) else {}
        self.emit(self.copy(statement, **changes))


def flattened(stage: ir.Function, target: Target, reporter: Reporter | None) -> tuple[ir.Function, Target]:
    """Returns the stage with the driver's uniforms and its checks as branches, and the target for it.

    A stage with no reporter cannot report a loop that was cut short either.
    """
    params, body = (*stage.params, memory.FAULT_BASE, OPAQUE_ZERO), flatten_checks(stage.body, reporter)
    return replace(stage, params=params, body=body), target._replace(
        cuts_loops=target.cuts_loops and bool(reporter)
    )
