"""Writes the text of a vertex or fragment function's `explain`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle import ir
from treadle.backends.registry import TIERS
from treadle.graph.pipelines import VEC2, VEC4, RenderPipeline, ShaderStage
from treadle.graph.routines import Routine
from treadle.lang.types import TupleType, ValueType, scalar_type
from treadle.render.drawings import Drawing
from treadle.runtime.compiled import schedules_for
from treadle.runtime.explanations import in_sections, memory_sections, proved_for, typical_numbers
from treadle.runtime.operands import host_numbers
from treadle.runtime.settings import current
from treadle.runtime.tiers import driver_for

VERTEX_INPUTS = (VEC2, scalar_type(ir.I32))
"""What `td.quad` gives a vertex function."""
_TYPICAL_DRAW = (1, 256, 256)
"""The instances, and the canvas's height and width."""


def explain(kind: str, stage: ShaderStage, passed: Sequence[Any] | None) -> str:
    """`passed` has the numbers of the further arguments, or is None for typical ones."""
    routine = stage.routine
    numbers = host_numbers(typical_numbers(routine.function)[stage.supplied :] if passed is None else passed)
    variant = proved_for(routine, [*[None] * stage.supplied, *numbers])[0]
    drawing = Drawing(_pipeline_around(stage))
    sections = {
        "Draw": [f"takes {' and '.join(map(str, stage.inputs))} from the draw, and returns {stage.result}"],
        **memory_sections(routine, variant),
        "Tiers": [f"{tier}: {_acceptance(tier, drawing, [*_TYPICAL_DRAW, *numbers])}" for tier in TIERS],
    }
    return in_sections(f"{kind} {routine.name}{', for typical sizes' * (passed is None)}", sections)


def _pipeline_around(stage: ShaderStage) -> RenderPipeline:
    """A tier compiles only whole draws, so a shader that needs a partner gets one that gives zeros."""
    name = stage.routine.name
    if isinstance(stage.result, TupleType):
        return RenderPipeline(name, _giving_zeros((stage.result.items[1],), VEC4), stage)
    if stage.inputs == (VEC2,):
        return RenderPipeline(name, stage)
    return RenderPipeline(name, stage, _giving_zeros(VERTEX_INPUTS, TupleType((VEC4, stage.inputs[0]))))


def _giving_zeros(inputs: tuple[ValueType, ...], result: ValueType) -> ShaderStage:
    params = tuple(ir.Param("given", leaf.loaded) for each in inputs for _, leaf in each.leaves)
    zeros = tuple(ir.const(leaf.loaded, 0) for _, leaf in result.leaves)
    return ShaderStage(Routine.of(ir.Function("zeros", (), params, [], zeros)), inputs, result)


def _acceptance(tier: str, drawing: Drawing, numbers: Sequence[Any]) -> str:
    settings = current().drawing()
    driver = driver_for(tier, settings, opens=False)
    if isinstance(driver, str):
        return f"no: {driver}"
    schedule = schedules_for(drawing.graph, driver, settings.compile_options, (), ())(numbers)[1]
    return f"no: {schedule}" if isinstance(schedule, str) else "yes"
