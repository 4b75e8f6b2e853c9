"""Reads a saved plan's draws, and checks that their shaders and operands fit one another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle import ir
from treadle.artifact import tags
from treadle.artifact.code import read_function
from treadle.artifact.fields import Fields, require
from treadle.artifact.safety import check_views, made_safe
from treadle.errors import Span
from treadle.graph import pipelines
from treadle.graph.pipelines import (
    POSITIONS,
    VEC2,
    VEC4,
    RenderPipeline,
    ShaderStage,
    is_varying,
    takes_attribute,
)
from treadle.graph.routines import Routine
from treadle.lang.types import ArrayType, TupleType, ValueType, VectorType, scalar_type
from treadle.render.drawings import Drawing
from treadle.render.pixels import Pixels
from treadle.runtime.storage import Storage
from treadle.symbolic import evaluate

_I32 = scalar_type(ir.I32)


def _stage(fields: Fields, spans: Sequence[Span]) -> ShaderStage:
    routine = Routine.of(function := made_safe(read_function(fields, spans)))
    require(not any(routine.writes), "a shader writes an array")
    require(not any(isinstance(each, ir.Workgroups) for each in function.body), "a shader is an entry")
    inputs, result = tuple(fields.each(Fields.type)), fields.type()
    taken = [leaf.loaded for each in inputs for _, leaf in each.leaves]
    supplied = function.params[: len(taken)]
    require(
        [param.type for param in supplied] == taken
        and [value.type for value in function.results] == [leaf.loaded for _, leaf in result.leaves]
        and all(set(buffer.shape).isdisjoint(supplied) for buffer in function.buffers),
        f"the shader `{function.name}` does not have the types that its draw says",
    )
    return ShaderStage(routine, inputs, result)


def read_drawing(fields: Fields, spans: Sequence[Span]) -> Drawing:
    def stage(field: Fields) -> ShaderStage:
        return field.record(lambda record: _stage(record, spans))

    name, fragment, vertex = fields.text(), stage(fields), fields.optional(stage)
    length, is_indexed = fields.optional(lambda field: field.integer(2, 4)), fields.flag()
    blend: Any = fields.choice((None, *tags.BLENDS[1:]))
    tests_depth, unchecked, stored = fields.trailing(lambda x: x.record(_options)) or (False, None, [])
    if vertex:
        inputs: Any = (*vertex.inputs, None, None)
        (position, instance, *taken), (varying, *_) = inputs, (*fragment.inputs, None)
        fits = (
            (position in POSITIONS[(length or 2) - 2 :] and instance == _I32)
            and (len(vertex.inputs), len(fragment.inputs)) == (2 + len(stored), 1)
            and all(map(takes_attribute, taken, stored))
            and (is_varying(varying) and vertex.result == TupleType([VEC4, *fragment.inputs]))
        )
    else:
        fits = fragment.inputs == (VEC2,) and length is None and blend is None and not tests_depth
    is_integer = unchecked is None or (is_indexed and unchecked.dtype.kind in "iu")
    require(
        fits and fragment.result == VEC4 and is_integer and (length or not (is_indexed or stored)),
        f"the shaders of the draw `{name}` do not fit one another",
    )
    pipeline = RenderPipeline(
        name,
        fragment,
        vertex,
        ArrayType(VectorType(ir.F32, length), 1) if length else None,
        ArrayType(unchecked or _I32, 1) if is_indexed else None,
        blend,
        "test" if tests_depth else None,
        tuple(ArrayType(each, 1) for each in stored),
        checks_indices=unchecked is not None,
    )
    return Drawing(pipeline)


def _options(fields: Fields) -> tuple[bool, ValueType | None, list[ValueType]]:
    return fields.flag(), fields.optional(Fields.type), fields.each(Fields.type)


def check_operands(pipeline: RenderPipeline, storages: Sequence[Storage], values: Sequence[ir.Value]) -> None:
    """Checks what a draw or a clear is given. The values are known to have the right types."""
    pixels, numbers = storages[0] if storages else None, [ir.number_of(value) for value in values]
    size = numbers[pipelines.HEIGHT], numbers[pipelines.WIDTH]
    require(
        isinstance(pixels, Pixels) and size == (pixels.height, pixels.width),
        "a draw has no canvas, or one of another size",
    )
    views, remaining = [], iter(values[pipelines.FIRST_MESH_LENGTH :])
    for mesh in pipeline.mesh_arrays:
        assert isinstance(mesh.element, ValueType)
        buffer = ir.Buffer("mesh", (next(remaining),), mesh.element.itemsize, mesh.element.unit)
        views.append((buffer, buffer.shape))
    for stage in pipeline.stages:
        function = stage.routine.function
        given: dict[Any, ir.Value] = dict(zip(function.params[stage.supplied :], remaining, strict=False))
        views += ((buffer, ir.substitute(buffer.shape, given)) for buffer in function.buffers)
    check_views(views, storages[1:])
    corners, instances = evaluate(pipeline.corners, numbers), numbers[pipelines.INSTANCES] or 0
    require(
        corners % 3 == 0 and 0 <= instances * max(corners, 1) <= ir.I32.highest,
        "a draw's count of corners is impossible",
    )
