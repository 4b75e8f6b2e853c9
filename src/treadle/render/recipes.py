"""What a draw compiles. Binding needs only this, so importing Treadle loads none of what compiles it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle import ir
from treadle.drivers.painting import Blend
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

    def corners(self, numbers: Sequence[Any]) -> int:
        """Of one instance. The mesh's lengths follow the instances, the height and the width."""
        if not self.positions:
            return QUAD_CORNERS if self.vertex else COVER_CORNERS
        return int(numbers[4 if self.indices else 3])
