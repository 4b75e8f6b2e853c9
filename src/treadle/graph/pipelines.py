"""`RenderPipeline`: the shaders of a draw, and everything else about it that is compiled in.

A draw's arrays are the canvas's pixels, its depths if the draw uses them, the mesh's positions, indices and
attributes where it has them, and then the arrays of the vertex and of the fragment function. Its numbers are
the instances (1 for a full-canvas draw), the canvas's height and width, the lengths of the mesh's arrays, and
then the numbers of the two functions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import numpy as np

from treadle import ir
from treadle.graph.routines import Routine
from treadle.lang.types import ArrayType, EncodedType, RecordType, ValueType, VectorType
from treadle.symbolic import Expr

Blend = Literal["alpha", "add"] | None
Depth = Literal["test", "reset"] | None
"""Whether a fragment is drawn only where nothing nearer has been, or makes its pixel's depth the farthest."""
INSTANCES, HEIGHT, WIDTH, FIRST_MESH_LENGTH = range(4)
"""Positions among a draw's numbers."""
QUAD_CORNERS = 6
VEC2, VEC4 = VectorType(ir.F32, 2), VectorType(ir.F32, 4)
POSITIONS = (VEC2, VectorType(ir.F32, 3), VEC4)
MOST_VARYING = 48
"""The most numbers in a varying. Every device can pass that many from one stage to the next."""


def is_varying(type: object) -> bool:
    """Whether a vertex function may pass this to a fragment function."""
    if not isinstance(type, ValueType) or type.count > MOST_VARYING:
        return False
    allowed = (ir.F32, ir.I32, ir.U32, ir.U8, ir.BOOL) if isinstance(type, RecordType) else (ir.F32,)
    return not _is_encoded(type) and all(leaf in allowed for _, leaf in type.leaves)


def _is_encoded(type: ValueType) -> bool:
    return isinstance(type, EncodedType) or any(_is_encoded(part) for _, part in type.parts())


def takes_attribute(taken: ValueType, stored: ValueType) -> bool:
    """Whether a vertex function's parameter can be made of an attribute's element, with no fraction lost."""
    if taken.shape != stored.shape or taken.count != stored.count:
        return False
    if _is_encoded(taken) or _is_encoded(stored) or stored.dtype.names or taken.dtype.names:
        return taken.dtype == stored.dtype
    return bool(np.can_cast(stored.dtype.base, taken.dtype.base, "same_kind")) or (
        stored.dtype.base.kind == "i" and taken.dtype.base.kind == "u"
    )


class VaryingCounts(NamedTuple):
    """The floats of a varying are interpolated. Its other numbers are those of a triangle's first corner."""

    smooth: int
    flat: int


class ShaderStage(NamedTuple):
    """A translated vertex or fragment function."""

    routine: Routine
    inputs: tuple[ValueType, ...]
    """The types of its first parameters, which the draw supplies. A longer vector is cut to fit.

    A vertex function's are the position, the instance and then the attributes.
    """
    result: ValueType

    @property
    def supplied(self) -> int:
        """How many of the routine's numbers the draw supplies. The host passes those after them."""
        return sum(each.count for each in self.inputs)

    @property
    def passed_types(self) -> tuple[ir.ScalarType, ...]:
        return self.routine.param_types[self.supplied :]


class RenderPipeline(NamedTuple):
    """A draw's shaders and state. With no vertex stage it covers the canvas; with no positions, quads."""

    name: str
    fragment: ShaderStage
    vertex: ShaderStage | None = None
    positions: ArrayType | None = None
    indices: ArrayType | None = None
    blend: Blend = None
    depth: Depth = None
    attributes: tuple[ArrayType, ...] = ()
    checks_indices: bool = False
    """Whether the indices are a Resident's, which the host has not seen."""

    @property
    def stages(self) -> list[ShaderStage]:
        return [self.vertex, self.fragment] if self.vertex else [self.fragment]

    @property
    def targets(self) -> int:
        """How many of its first arrays are the canvas's."""
        return 1 + bool(self.depth)

    @property
    def mesh_arrays(self) -> list[ArrayType]:
        return [*filter(None, (self.positions, self.indices)), *self.attributes]

    @property
    def varying(self) -> VaryingCounts:
        leaves = self.fragment.inputs[0].leaves if self.vertex else ()
        smooth = sum(leaf.is_float for _, leaf in leaves)
        return VaryingCounts(smooth, len(leaves) - smooth)

    @property
    def number_types(self) -> list[ir.ScalarType]:
        passed = (type for stage in self.stages for type in stage.passed_types)
        return [*[ir.I32] * (FIRST_MESH_LENGTH + len(self.mesh_arrays)), *passed]

    @property
    def corners(self) -> Expr:
        """How many corners one instance has. A full-canvas draw is one triangle that covers the canvas."""
        if self.positions:
            return "number", FIRST_MESH_LENGTH + bool(self.indices)
        return QUAD_CORNERS if self.vertex else 3

    def relevant(self, relevant_to: Callable[[Routine], Iterable[int]]) -> list[int]:
        """The positions of the numbers that compiling may depend on, given those of each shader's own."""
        found = list(range(start := FIRST_MESH_LENGTH + len(self.mesh_arrays)))
        for stage in self.stages:
            found += (
                start + at - stage.supplied for at in relevant_to(stage.routine) if at >= stage.supplied
            )
            start += len(stage.passed_types)
        return found

    def description(self) -> tuple[Any, ...]:
        """Plain data that names the pipeline in the disk cache."""
        stages = [(each.routine.digest, *map(str, (*each.inputs, each.result))) for each in self.stages]
        mesh = [str(each) for each in (self.positions, self.indices, *self.attributes)]
        return self.name, stages, mesh, self.checks_indices, self.blend, self.depth
