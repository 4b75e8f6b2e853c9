"""`RenderPipeline`: the shaders of a draw, and everything else about it that is compiled in.

A draw's arrays are the canvas's pixels, the mesh's positions and indices where it has them, and then the
arrays of the vertex and of the fragment function. Its numbers are the instances (1 for a full-canvas draw),
the canvas's height and width, the lengths of the mesh's arrays, and then the numbers of the two functions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

from treadle import ir
from treadle.graph.routines import Routine
from treadle.lang.types import ArrayType, ValueType, VectorType, scalar_type
from treadle.symbolic import Expr

Blend = Literal["alpha", "add"] | None
INSTANCES, HEIGHT, WIDTH, FIRST_MESH_LENGTH = range(4)
"""Positions among a draw's numbers."""
QUAD_CORNERS = 6
VEC2, VEC4 = VectorType(ir.F32, 2), VectorType(ir.F32, 4)
VARYINGS = (scalar_type(ir.F32), VEC2, VectorType(ir.F32, 3), VEC4)
"""What a vertex function may pass to a fragment function. All but the first may be a mesh's positions."""


class ShaderStage(NamedTuple):
    """A translated vertex or fragment function."""

    routine: Routine
    inputs: tuple[ValueType, ...]
    """The types of its first parameters, which the draw supplies. A longer vector is cut to fit."""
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

    @property
    def stages(self) -> list[ShaderStage]:
        return [self.vertex, self.fragment] if self.vertex else [self.fragment]

    @property
    def mesh_arrays(self) -> int:
        return bool(self.positions) + bool(self.indices)

    @property
    def number_types(self) -> list[ir.ScalarType]:
        passed = (type for stage in self.stages for type in stage.passed_types)
        return [*[ir.I32] * (FIRST_MESH_LENGTH + self.mesh_arrays), *passed]

    @property
    def corners(self) -> Expr:
        """How many corners one instance has. A full-canvas draw is one triangle that covers the canvas."""
        if self.positions:
            return "number", FIRST_MESH_LENGTH + bool(self.indices)
        return QUAD_CORNERS if self.vertex else 3

    def relevant(self, relevant_to: Callable[[Routine], Iterable[int]]) -> list[int]:
        """The positions of the numbers that compiling may depend on, given those of each shader's own."""
        found = list(range(start := FIRST_MESH_LENGTH + self.mesh_arrays))
        for stage in self.stages:
            found += (
                start + at - stage.supplied for at in relevant_to(stage.routine) if at >= stage.supplied
            )
            start += len(stage.passed_types)
        return found

    def description(self) -> tuple[Any, ...]:
        """Plain data that names the pipeline in the disk cache."""
        stages = [(each.routine.digest, *map(str, (*each.inputs, each.result))) for each in self.stages]
        return self.name, stages, str(self.positions), self.mesh_arrays, self.blend
