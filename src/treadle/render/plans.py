"""How each tier runs a draw."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from treadle import frontend, ir
from treadle.backends.base import Allocation, DeviceNumber, Driver, Launch, size_of
from treadle.backends.cpu.driver import HOST, data_of
from treadle.backends.painting import Linked, Painter, Stages
from treadle.backends.shaders.cutoffs import may_run_long
from treadle.bounded import keep
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.passes import drawing
from treadle.compiler.passes.simplify import simplify
from treadle.compiler.proofs import Variant
from treadle.errors import Declined
from treadle.graph.routines import Routine
from treadle.lang.callables import Constant
from treadle.lang.types import ArrayType, scalar_type
from treadle.render import raster, stages
from treadle.render.pixels import painter_for
from treadle.render.recipes import Recipe
from treadle.render.splicing import WholePixels
from treadle.runtime import reports
from treadle.runtime.routines import Plan
from treadle.target import Limits

_I32 = scalar_type(ir.I32)
_PIXELS = ArrayType(scalar_type(ir.U32), 2)
_BATCH = 1 << 14
"""Triangles. Their working space stays in a processor's caches."""


def _routine_for(recipe: Recipe, function: Callable[..., Any], *types: Any) -> Routine:
    made = simplify(frontend.translate_helper(function, types).function, forward_stores=False)
    loops = (each for each in ir.walk(made.body) if isinstance(each, ir.For) and each.mode != "plain")
    pixels = {drawing.COLUMN, drawing.ROW, *(loop.index for loop in loops if function is raster.cover)}
    return Routine(WholePixels(pixels).function(replace(made, name=recipe.name)))


class DrawPlan(NamedTuple):
    driver: Driver
    """The tier's own, which holds the arrays."""
    draw: Plan
    """Its driver holds the pixels. Its launch takes a handle for those, then the other operands."""
    checks: Plan | None = None
    """A kernel that runs first, and fails where the vertex stage does. It takes all but the pixels."""


class Planner(Protocol):
    relevant: list[int]
    """The positions of the numbers that a plan depends on, beside the canvas's size."""

    def plan(self, numbers: Sequence[Any], limits: Limits) -> DrawPlan:
        """Raises `Declined`."""


class GpuPlanner:
    def __init__(self, recipe: Recipe, driver: Driver, painter: Painter) -> None:
        self._recipe = recipe
        self._driver = driver
        self._painter = painter
        self._looks_up = bool(recipe.indices) and self._painter.takes_indices
        self._vertex = self._routine(stages.vertex_stage, self._looks_up)
        self._fragment = self._routine(stages.fragment_stage, recipe.blend)
        self._may_be_cut = self._painter.target.cuts_loops and may_run_long(self._vertex.function.body)
        self._linked: dict[Hashable, Linked | str] = {}
        routines = [self._vertex, self._fragment, *([self._checks] if recipe.vertex else [])]
        self.relevant = sorted({position for each in routines for position in each.relevant})

    def _routine(self, function: Callable[..., Any], option: object) -> Routine:
        return _routine_for(
            self._recipe, function, _I32, _I32, _I32, *self._recipe.shape_types, Constant(option)
        )

    @functools.cached_property
    def _checks(self) -> Routine:
        return self._routine(stages.vertex_checks, self._may_be_cut)

    def plan(self, numbers: Sequence[Any], limits: Limits) -> DrawPlan:
        self._require_room(numbers, limits)
        on_device = frozenset(at for at, each in enumerate(numbers) if type(each) is DeviceNumber)
        vertex, fragment = (each.variant(each.known(numbers)) for each in (self._vertex, self._fragment))
        launch = self._link(vertex, fragment, on_device, limits).prepare(self._recipe.corners(numbers))
        launch, checks = reports.timed(self._driver, launch), None
        if self._may_be_cut or Effects(vertex.function.body).can_fail:
            known = self._checks.known(numbers)
            variant = self._checks.variant(known)
            params = frozenset(self._checks.function.params[at] for at in on_device)
            checks = Plan(variant, self._driver, variant.prepare(self._driver, params, limits, known))
            launch = launch._replace(dispatches=launch.dispatches + checks.launch.dispatches)
        return DrawPlan(self._driver, Plan(fragment, self._painter, launch), checks)

    def _require_room(self, numbers: Sequence[Any], limits: Limits) -> None:
        if max(numbers[1:3]) > self._painter.longest_side:
            raise Declined(f"the device's canvases have at most {self._painter.longest_side:,} pixels a side")
        known, limit = self._vertex.known(numbers), self._painter.target.lowered(limits).binding_bytes
        for buffer in self._vertex.function.buffers:
            if (nbytes := size_of(buffer, known)) > limit & ~15:
                raise Declined(
                    f"`{buffer.name}` takes {nbytes:,} bytes, and the device binds at most {limit:,}"
                )

    def _link(self, vertex: Variant, fragment: Variant, on_device: frozenset[int], limits: Limits) -> Linked:
        key = (vertex, fragment, on_device, limits)
        if key not in self._linked:
            both = Stages(
                vertex.function, fragment.function, self._recipe.blend, 1 if self._looks_up else None
            )
            try:
                keep(self._linked, key, self._painter.link(both, on_device, limits))
            except Declined as reason:
                keep(self._linked, key, str(reason))
        linked = self._linked[key]
        if isinstance(linked, str):
            raise Declined(linked)
        return linked


_GROUPS = _BATCH // raster.GROUP
_WORKING_SPACE = (
    ((3,), ir.I32),
    ((_GROUPS, raster.FIELDS, 3 * raster.GROUP), ir.F32),
    ((_GROUPS, 4, raster.GROUP), ir.I32),
    ((_GROUPS, raster.BANDS), ir.U32),
)
"""The rasteriser's last four arrays."""


@functools.cache
def _working_space() -> list[Allocation]:
    """The queue's lock lets all draws share it."""
    return [HOST.allocate(4 * math.prod(shape), 4) for shape, _ in _WORKING_SPACE]


class CoverPlanner:
    """A full-canvas draw on the CPU tier is one parallel loop."""

    def __init__(self, recipe: Recipe) -> None:
        self._routine = _routine_for(recipe, raster.cover, _I32, _PIXELS, recipe.fragment)
        self.relevant = self._routine.relevant

    def plan(self, numbers: Sequence[Any], limits: Limits) -> DrawPlan:
        known = self._routine.known(numbers)
        variant = self._routine.variant(known)
        return DrawPlan(HOST, Plan(variant, HOST, variant.prepare(HOST, frozenset(), limits, known)))


class RasterPlanner:
    """It is proved and compiled once, whatever the sizes of the canvas and of the user's arrays."""

    def __init__(self, recipe: Recipe) -> None:
        from treadle.backends.cpu import jit

        self._recipe = recipe
        self.relevant = list(range(3, 3 + bool(recipe.positions) + bool(recipe.indices)))
        space = (ArrayType(scalar_type(type), len(shape)) for shape, type in _WORKING_SPACE)
        options = map(Constant, (recipe.blend, jit.host().machine.lanes))
        routine = _routine_for(recipe, raster.rasterise, _I32, _PIXELS, *recipe.shape_types, *space, *options)
        self._extents = [extent for shape, _ in _WORKING_SPACE for extent in shape]
        known = routine.known([None] * (len(routine.function.params) - len(self._extents)) + [*self._extents])
        self._variant = routine.variant(known)
        self._run = self._variant.prepare(HOST, frozenset(), (), known).run

    def plan(self, numbers: Sequence[Any], limits: Limits) -> DrawPlan:
        launch = Launch(functools.partial(self._in_batches, self._recipe.corners(numbers) // 3))
        return DrawPlan(HOST, Plan(self._variant, HOST, launch))

    def _in_batches(self, triangles: int, *passed: Any) -> tuple[int]:
        space = _working_space()
        batch, arrays = data_of(space[0]).view(np.int32), len(self._variant.function.buffers) - len(space)
        arguments = (*passed[:arrays], *(each.handle for each in space), *passed[arrays:], *self._extents)
        total, fault = passed[arrays] * triangles, 0
        for first in range(0, total, _BATCH):
            batch[:] = first // triangles, first % triangles * 3, min(total - first, _BATCH)
            fault = max(fault, self._run(*arguments)[0])
        return (fault,)


def planner_for(recipe: Recipe, driver: Driver) -> Planner:
    if driver is not HOST:
        return GpuPlanner(recipe, driver, painter_for(driver))
    return RasterPlanner(recipe) if recipe.vertex else CoverPlanner(recipe)
