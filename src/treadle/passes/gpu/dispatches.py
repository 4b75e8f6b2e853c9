"""A function as a sequence of dispatches, for one call's sizes."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

from treadle import ir
from treadle.analysis.ranges import Facts
from treadle.passes.gpu import memory, words
from treadle.passes.gpu.geometry import Geometry, choose_geometry
from treadle.passes.gpu.invocations import invocation_code
from treadle.passes.gpu.shader import Shader, finish_shader
from treadle.passes.gpu.stages import Stage, Stages
from treadle.passes.gpu.trees import Node, Tree
from treadle.passes.gpu.workgroups import Grid, choose_grid, entry_code
from treadle.passes.harden import OPAQUE_ZERO
from treadle.target import Target

_MOST_ITEMS = 64


class Dispatch(NamedTuple):
    shader: Shader
    groups: tuple[int, ...] | None
    """None if the dispatch before it leaves them in `ARGUMENTS`."""
    iterations: int = 0
    """As far as the host knows."""
    partial_bytes: int = 0


class _Sized(NamedTuple):
    """A stage's loop, and how it is launched."""

    stage: int
    geometry: Geometry | Grid
    indirect: bool


class Lowering:
    """Keeps the shaders that it has made, since calls of other sizes mostly need the same ones."""

    def __init__(self, function: ir.Function, on_device: Collection[ir.Param], target: Target) -> None:
        self._function = function
        self._target = target
        self._stages = Stages(function, on_device)
        self.params = (*self._stages.params, memory.FAULT_BASE, OPAQUE_ZERO)
        """The uniforms of every shader."""
        self._shaders: dict[Hashable, Shader] = {}

    def dispatches(self, known: Mapping[ir.Value, ir.Value]) -> list[Dispatch]:
        constants, facts = ir.Rewriter(known), Facts(known)

        def number(value: ir.Value) -> int | None:
            found = ir.number_of(constants.value(value)) if self._stages.is_on_host(value) else None
            return None if found is None else int(found)

        made: list[Dispatch] = []
        unfinished: _Sized | None = None
        for position, stage in enumerate(self._stages.stages):
            loop = stage.loop if number(stage.condition) != 0 else None
            sized = None
            if loop:
                extents = [number(extent) for extent in loop.extents]
                limits = [facts.span(extent)[1] for extent in loop.extents]
                most = min(math.prod(max(limit, 0) for limit in limits), ir.I32.highest)
                geometry = (
                    choose_grid(loop, self._target, number)
                    if isinstance(loop, ir.Workgroups)
                    else self._with_room(choose_geometry(loop, self._target, number, most), loop, most)
                )
                sized = _Sized(position, geometry, None in extents)
            launched = sized if sized and sized.indirect else None
            if unfinished or launched or any(number(condition) != 0 for condition, _ in stage.runs):
                made.append(Dispatch(self._serial(position, unfinished, launched), (1, 1, 1)))
            unfinished = sized if loop and loop.reductions else None
            if loop and sized:
                groups = tuple(number(count) or 0 for count in geometry.groups(loop.extents))
                tile = geometry.workgroup * geometry.items
                tiles = -(-most // tile) if sized.indirect else groups[0] * groups[1] * groups[2]
                space = Tree(loop.reductions).partial_bytes(tiles)
                made.append(
                    Dispatch(self._spread(sized), None if sized.indirect else groups, tiles * tile, space)
                )
        return made

    def _with_room(self, geometry: Geometry, loop: ir.Parallel, iterations: int) -> Geometry:
        """Larger tiles, where what the reductions leave for each would not fit in one binding."""
        tree = Tree(loop.reductions)
        while geometry.items < _MOST_ITEMS and (
            tree.partial_bytes(iterations // (geometry.workgroup * geometry.items) + 1)
            > self._target.binding_bytes
        ):
            geometry = geometry._replace(items=2 * geometry.items)
        return geometry

    def _finish(self, body: ir.Block, workgroup: int | tuple[int, int, int], views: words.Views) -> Shader:
        function = replace(self._function, params=self.params, body=body, results=())
        shape = (workgroup, 1, 1) if isinstance(workgroup, int) else workgroup
        return finish_shader(function, shape, views, self._target)

    def _spread(self, sized: _Sized) -> Shader:
        key = (sized.stage, sized.geometry)
        if key not in self._shaders:
            views = memory.own_views()
            loop, geometry = gated(self._stages.stages[sized.stage]), sized.geometry
            if isinstance(geometry, Grid):
                assert isinstance(loop, ir.Workgroups)
                code, shape = entry_code(loop, geometry), geometry.shape
            else:
                code, shape = invocation_code(loop, geometry, views), (geometry.workgroup, 1, 1)
            self._shaders[key] = self._finish(self._stages.fetch(code), shape, views)
        return self._shaders[key]

    def _serial(self, position: int, unfinished: _Sized | None, launched: _Sized | None) -> Shader:
        """One dispatch ends the reductions of the loop before, runs the stage's code, and sizes its loop."""
        key = (position, unfinished, launched)
        if key not in self._shaders:
            stage = self._stages.stages[position]
            code = self._stages.serial_code(stage)
            if launched:
                groups = launched.geometry.groups(gated(stage).extents)
                code += self._stages.fetch(
                    [
                        words.store(memory.ARGUMENTS, ir.const(ir.I32, axis), ir.cast(count, ir.U32))
                        for axis, count in enumerate(groups)
                    ]
                )
            if unfinished:
                code = self._after_reductions(unfinished, code)
            self._shaders[key] = self._finish(
                code, unfinished.geometry.workgroup if unfinished else 1, memory.own_views()
            )
        return self._shaders[key]

    def _after_reductions(self, sized: _Sized, then: ir.Block) -> ir.Block:
        loop = gated(self._stages.stages[sized.stage])
        assert isinstance(sized.geometry, Geometry)
        tree = Tree(loop.reductions)
        code: ir.Block = []

        def deliver(root: Node) -> ir.Block:
            initial = tuple(value for reduction in loop.reductions for value in reduction.initial)
            results = [slot for reduction in loop.reductions for slot in reduction.results]
            merged = tree.merge(initial, root)
            return [
                each for pair in zip(results, merged, strict=True) for each in self._stages.spill(*pair)
            ] + then

        node = tree.gather_partials(code, sized.geometry.tiles(loop.extents), sized.geometry.workgroup)
        return self._stages.fetch(code + tree.across_workgroup(node, sized.geometry.workgroup, deliver))


def gated(stage: Stage) -> ir.Parallel:
    """The stage's loop, which is empty unless its condition holds."""
    assert stage.loop
    first, *rest = stage.loop.extents
    return replace(stage.loop, extents=(ir.select(stage.condition, first, 0), *rest))
