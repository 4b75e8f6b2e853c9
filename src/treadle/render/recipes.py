"""What a draw compiles. Binding needs only this, so importing Treadle loads none of what compiles it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle import ir
from treadle.backends.painting import Blend
from treadle.lang.callables import Constant
from treadle.lang.types import ArrayType, ValueType, VectorType

QUAD_CORNERS = 6
COVER_CORNERS = 3
"""One triangle reaches over the whole canvas."""
VEC2, VEC4 = VectorType(ir.F32, 2), VectorType(ir.F32, 4)


class Stage(NamedTuple):
    """The type of a parameter that is a shader, which brings its further arguments along."""

    function: ir.Function
    inputs: tuple[ValueType, ...]
    """The types of its first parameters, which the draw supplies. A longer vector is cut to fit."""
    result: ValueType

    @property
    def further(self) -> tuple[ir.Param, ...]:
        """The parameters after those, which the host passes."""
        return self.function.params[sum(each.count for each in self.inputs) :]


class Recipe(NamedTuple):
    """With no vertex stage it covers the canvas, and with no positions it is quads."""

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

    @property
    def number_types(self) -> list[ir.ScalarType]:
        """Of a draw's numbers: the instances, the canvas's and the mesh's sizes, and the shaders' own."""
        further = (param for stage in (self.vertex, self.fragment) if stage for param in stage.further)
        return [ir.I32] * (3 + bool(self.positions) + bool(self.indices)) + [param.type for param in further]

    def corners(self, numbers: Sequence[Any]) -> int:
        """Of one instance. The mesh's lengths follow the instances, the height and the width."""
        if not self.positions:
            return QUAD_CORNERS if self.vertex else COVER_CORNERS
        return int(numbers[4 if self.indices else 3])
