"""Queues draws and clears. `graph/pipelines.py` says in which order they take their operands."""

from __future__ import annotations

import functools

from treadle import ir
from treadle.backends.base import DeviceNumber
from treadle.graph.graphs import graph_of
from treadle.graph.nodes import Action, Draw
from treadle.graph.pipelines import INSTANCES, VEC2, VEC4, RenderPipeline, ShaderStage
from treadle.graph.routines import Routine
from treadle.render.pixels import Pixels, levels_of
from treadle.runtime import deferral, queue
from treadle.runtime.executor import Executable
from treadle.runtime.operands import Operands
from treadle.runtime.storage import Storage

_REMEDY = "Remove the cause, or draw on a canvas of another tier: td.Canvas(width, height, tier=...)."


class Drawing:
    """A graph of one draw, which can be called with any operands. Callers hold the queue's lock."""

    def __init__(self, pipeline: RenderPipeline) -> None:
        self.name, self.pipeline = pipeline.name, pipeline
        count = pipeline.mesh_arrays + sum(len(stage.routine.writes) for stage in pipeline.stages)
        self.writes = [True, *[False] * count]
        self.graph = graph_of(Draw(self.name, [], self.writes, [], pipeline), pipeline.number_types)
        self._executable = Executable(self.graph, f"the draw of `{self.name}`", _REMEDY)

    def __call__(self, operands: Operands) -> None:
        pixels, *storages = [each for each in operands.arrays if isinstance(each, Storage)]
        assert isinstance(pixels, Pixels)
        for storage in storages:
            # Draws ignore `prefer`, so the calls that write it may well go on running on the CPU tier.
            storage.keeps_host_copy = True
        self._executable.run(operands, pixels.settings())
        pixels.tier = pixels.home.name
        for storage in storages:
            storage.drawn_on = pixels.tier


drawing_for = functools.lru_cache(maxsize=512)(Drawing)


def covering(shader: Routine) -> Drawing:
    """Returns the full-canvas draw of a fragment function."""
    return Drawing(RenderPipeline(shader.name, ShaderStage(shader, (VEC2,), VEC4)))


class _Clearing(Drawing):
    """A full-canvas draw of the colour in its last four numbers, which also removes the canvas's mark."""

    def __init__(self) -> None:
        centre = [ir.Param("centre", ir.F32) for _ in "xy"]
        colour = [ir.Param("colour", ir.F32) for _ in "rgba"]
        shader = Routine.of(ir.Function("clear", (), (*centre, *colour), [], tuple(colour)))
        super().__init__(RenderPipeline("clear", ShaderStage(shader, (VEC2,), VEC4)))

    def __call__(self, operands: Operands) -> None:
        pixels, numbers = operands.arrays[0], operands.numbers
        assert isinstance(pixels, Pixels)
        if DeviceNumber in map(type, numbers):
            before, pixels.mark = pixels.mark, None
            try:
                super().__call__(operands)
            except BaseException:
                pixels.mark = before
                raise
            return
        # No shader need run for a colour that the host has.
        if numbers[INSTANCES] > 0:
            pixels.fill(levels_of(*numbers[-4:]))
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
