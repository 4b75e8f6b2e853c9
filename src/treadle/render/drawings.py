"""Queues draws and clears. `graph/pipelines.py` says in which order they take their operands."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from treadle import ir
from treadle.backends.base import DeviceNumber
from treadle.graph.graphs import graph_of
from treadle.graph.nodes import Action, Draw
from treadle.graph.pipelines import INSTANCES, VEC2, VEC4, Depth, RenderPipeline, ShaderStage
from treadle.graph.routines import Routine
from treadle.render.pixels import FARTHEST, Pixels, levels_of
from treadle.runtime import deferral, queue
from treadle.runtime.executor import Executable
from treadle.runtime.operands import Operands
from treadle.runtime.storage import Storage

_REMEDY = "Remove the cause, or draw on a canvas of another tier: td.Canvas(width, height, tier=...)."


class Drawing:
    """A graph of one draw, which can be called with any operands. Callers hold the queue's lock."""

    def __init__(self, pipeline: RenderPipeline) -> None:
        self.name, self.pipeline = pipeline.name, pipeline
        reads = [False] * (len(pipeline.mesh_arrays) + sum(len(x.routine.writes) for x in pipeline.stages))
        self.writes = [True, *reads]
        """For each of the operands' arrays. The depths are not among those: they go with the pixels."""
        node = Draw(self.name, [], [True] * pipeline.targets + reads, [], pipeline)
        self.graph = graph_of(node, pipeline.number_types)
        self._executable = Executable(self.graph, f"the draw of `{self.name}`", _REMEDY)

    def for_canvas(self, pixels: Pixels) -> Drawing:
        """Returns the drawing to run on this canvas."""
        return self

    def with_depths(self, arrays: Sequence[Any]) -> list[Any]:
        """Returns the graph's arrays, given those of the operands."""
        return [arrays[0], arrays[0].require_depths(), *arrays[1:]] if self.pipeline.depth else list(arrays)

    def __call__(self, operands: Operands) -> None:
        pixels, *storages = [each for each in operands.arrays if isinstance(each, Storage)]
        assert isinstance(pixels, Pixels)
        for storage in storages:
            # Draws ignore `prefer`, so the calls that write it may well go on running on the CPU tier.
            storage.keeps_host_copy = True
        if self.pipeline.depth:
            operands = Operands(self.with_depths(operands.arrays), operands.numbers, operands.marks)
        self._executable.run(operands, pixels.settings())
        pixels.tier = pixels.home.name
        for storage in storages:
            storage.drawn_on = pixels.tier


drawing_for = functools.lru_cache(maxsize=512)(Drawing)


def covering(shader: Routine) -> Drawing:
    """Returns the full-canvas draw of a fragment function."""
    return Drawing(RenderPipeline(shader.name, ShaderStage(shader, (VEC2,), VEC4)))


def _of_one_colour(depth: Depth) -> RenderPipeline:
    """Returns a full-canvas draw of the colour in its last four numbers."""
    centre = [ir.Param("centre", ir.F32) for _ in "xy"]
    colour = [ir.Param("colour", ir.F32) for _ in "rgba"]
    shader = Routine.of(ir.Function("clear", (), (*centre, *colour), [], tuple(colour)))
    return RenderPipeline("clear", ShaderStage(shader, (VEC2,), VEC4), depth=depth)


class _Clearing(Drawing):
    """Sets the colour, resets the depths if the canvas has any, and removes the canvas's mark."""

    def __init__(self) -> None:
        super().__init__(_of_one_colour(None))

    @functools.cached_property
    def _with_reset(self) -> Drawing:
        return Drawing(_of_one_colour("reset"))

    def for_canvas(self, pixels: Pixels) -> Drawing:
        return self._with_reset if pixels.depths else self

    def __call__(self, operands: Operands) -> None:
        pixels, numbers = operands.arrays[0], operands.numbers
        assert isinstance(pixels, Pixels)
        if DeviceNumber in map(type, numbers):
            before, pixels.mark = pixels.mark, None
            if pixels.depths:
                pixels.depths.mark = None
            try:
                Drawing.__call__(self.for_canvas(pixels), operands)
            except BaseException:
                pixels.mark = before
                raise
            return
        # No shader need run for a colour that the host has.
        if numbers[INSTANCES] > 0:
            pixels.fill(levels_of(*numbers[-4:]))
            if pixels.depths:
                pixels.depths.fill(FARTHEST)
        pixels.mark = queue.mark_for(self.name, (), 0, [pixels.mark, *operands.marks])


CLEARING = _Clearing()


def operands_for(pixels: Pixels, *parts: Operands, instances: Operands | None = None) -> Operands:
    made = Operands([pixels], instances.numbers if instances else [1], instances.marks if instances else ())
    made.numbers += pixels.height, pixels.width
    for part in parts:
        made.extend(part)
    return made


def submit(drawing: Drawing, operands: Operands) -> None:
    """Queues a draw or a clear, or records it. With no instances, either does nothing."""
    if recorder := deferral.active():
        recorder.command(drawing.name, Action(drawing, gate=INSTANCES), operands, drawing.writes)
    else:
        deferral.require_settled(operands.marks)
        drawing(operands)
