"""How each tier runs a draw."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle import frontend, ir
from treadle.analysis.effects import Effects
from treadle.drivers.base import DeviceNumber, Driver, Launch
from treadle.drivers.host import HOST
from treadle.drivers.painting import Blend, Linked, Painter, Stages
from treadle.errors import Declined
from treadle.lang.callables import Constant
from treadle.lang.types import ArrayType, TupleType, VectorType, resolve_value, scalar_type
from treadle.passes import drawing
from treadle.passes.gpu.shader import may_run_long
from treadle.passes.simplify import simplify
from treadle.render import raster, stages
from treadle.render.pixels import painter_for
from treadle.render.splicing import Stage, WholePixels
from treadle.runtime.bounded import keep
from treadle.runtime.routines import Plan, Routine, Variant, size_of
from treadle.target import Limits

_I32, _U32 = scalar_type(ir.I32), scalar_type(ir.U32)
_BATCH = 1 << 14
"""Triangles. Their working space stays in a processor's cache."""


class Recipe(NamedTuple):
    """What a draw compiles. With no vertex stage it covers the canvas, and with no positions it is quads."""

    name: str
    fragment: Stage
    vertex: Stage | None = None
    positions: ArrayType | None = None
    indices: ArrayType | None = None
    blend: Blend = None

    @property
    def shape_types(self) -> tuple[Any, ...]:
        return *(
            each or Constant(None) for each in (self.positions, self.indices, self.vertex)
        ), self.fragment

    def corners(self, numbers: Sequence[Any]) -> int:
        """Of one instance. The mesh's lengths follow the instances, the height and the width."""
        if not self.positions:
            return stages.QUAD_CORNERS if self.vertex else stages.COVER_CORNERS
        return int(numbers[4 if self.indices else 3])

    def routine(self, function: Callable[..., Any], *types: Any) -> Routine:
        made = simplify(frontend.translate_helper(function, types).function, forward_stores=False)
        loops = (each for each in ir.walk(made.body) if isinstance(each, ir.For) and each.mode != "plain")
        pixels = {drawing.COLUMN, drawing.ROW, *(loop.index for loop in loops if function is raster.cover)}
        made.name = self.name
        return Routine(WholePixels(pixels).function(made))


class DrawPlan(NamedTuple):
    driver: Driver
    """The tier's own, which holds the arrays."""
    draw: Plan
    """Its driver holds the pixels. Its launch takes a handle for those, then the other operands."""
    checks: Plan | None = None
    """A kernel that runs first, and fails where the vertex stage does. It takes all but the pixels."""


class GpuPlanner:
    def __init__(self, recipe: Recipe, driver: Driver) -> None:
        self._recipe = recipe
        self._driver = driver
        self._painter: Painter = painter_for(driver)
        self._looks_up = bool(recipe.indices) and self._painter.takes_indices
        self._vertex = self._routine(stages.vertex_stage, self._looks_up)
        self._fragment = self._routine(stages.fragment_stage, recipe.blend)
        self._may_be_cut = self._painter.target.cuts_loops and may_run_long(self._vertex.function.body)
        self._linked: dict[Hashable, Linked | str] = {}
        routines = [self._vertex, self._fragment, *([self._checks] if recipe.vertex else [])]
        self.relevant = sorted({position for each in routines for position in each.relevant})

    def _routine(self, function: Callable[..., Any], option: object) -> Routine:
        return self._recipe.routine(function, _I32, _I32, _I32, *self._recipe.shape_types, Constant(option))

    @functools.cached_property
    def _checks(self) -> Routine:
        return self._routine(stages.vertex_checks, self._may_be_cut)

    def plan(self, numbers: Sequence[Any], limits: Limits) -> DrawPlan:
        """Raises `Declined`."""
        self._require_room(numbers, limits)
        on_device = frozenset(at for at, each in enumerate(numbers) if type(each) is DeviceNumber)
        vertex, fragment = (each.variant(each.known(numbers)) for each in (self._vertex, self._fragment))
        launch = self._link(vertex, fragment, on_device, limits).prepare(self._recipe.corners(numbers))
        checks = None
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


@functools.cache
def _working_space() -> tuple[tuple[np.ndarray[Any, Any], tuple[int, ...]], ...]:
    """The rasteriser's last four arrays, with their shapes. The queue's lock lets all draws share them."""
    corner = resolve_value(raster.Corner).itemsize
    layouts = (
        ((3 * _BATCH,), corner),
        ((3 * _BATCH,), 16),
        ((_BATCH,), 16),
        ((_BATCH // raster.GROUP, raster.BANDS), 4),
    )
    return tuple((np.zeros((*shape, itemsize), np.uint8), shape) for shape, itemsize in layouts)


class CpuPlanner:
    def __init__(self, recipe: Recipe) -> None:
        from treadle.drivers.cpu import jit

        self._recipe = recipe
        pixels = ArrayType(_U32, 2)
        self._extents: list[int] = []
        if recipe.vertex:
            assert isinstance(recipe.vertex.result, TupleType)
            elements = (
                _I32,
                resolve_value(raster.Corner),
                recipe.vertex.result.items[1],
                VectorType(ir.I32, 4),
            )
            space = (*(ArrayType(element, 1) for element in elements), ArrayType(_U32, 2))
            options = map(Constant, (recipe.blend, jit.host().machine.lanes))
            self._routine = recipe.routine(
                raster.rasterise, _I32, pixels, *recipe.shape_types, *space, *options
            )
            self._extents = [3, *(extent for _, shape in _working_space() for extent in shape)]
        else:
            self._routine = recipe.routine(raster.cover, _I32, pixels, recipe.fragment)
        given = len(self._routine.function.params) - len(self._extents)
        self.relevant = [position for position in self._routine.relevant if position < given]

    def plan(self, numbers: Sequence[Any], limits: Limits) -> DrawPlan:
        known = self._routine.known([*numbers, *self._extents])
        variant = self._routine.variant(known)
        launch = variant.prepare(HOST, frozenset(), limits, known)
        if self._recipe.vertex:
            launch = Launch(self._in_batches(launch.run, self._recipe.corners(numbers) // 3))
        return DrawPlan(HOST, Plan(variant, HOST, launch))

    def _in_batches(self, run: Callable[..., tuple[Any, ...]], triangles: int) -> Callable[..., tuple[int]]:
        batch = np.zeros(3, np.int32)
        space = [each.ctypes.data for each in (batch, *(array for array, _ in _working_space()))]
        arrays = len(self._routine.function.buffers) - len(space)

        def run_all(*passed: Any) -> tuple[int]:
            arguments = (*passed[:arrays], *space, *passed[arrays:], *self._extents)
            total, fault = passed[arrays] * triangles, 0
            for first in range(0, total, _BATCH):
                batch[:] = first // triangles, first % triangles * 3, min(total - first, _BATCH)
                fault = max(fault, run(*arguments)[0])
            return (fault,)

        return run_all
