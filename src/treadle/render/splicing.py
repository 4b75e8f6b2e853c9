"""Lets Treadle's own functions call a user's translated shader, and talk to a GPU's fixed stages."""

from __future__ import annotations

from typing import Any

from treadle import ir
from treadle.compiler.passes import drawing
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import materialise, unpacked
from treadle.frontend.parameters import Declared, declare
from treadle.frontend.registry import intrinsic
from treadle.frontend.values import Data, Partial, number
from treadle.render.recipes import VEC2, VEC4, Stage


class _InOrder(ir.Rewriter):
    """A shader's loops run inside one invocation."""

    def statement(self, statement: ir.Statement) -> None:
        is_loop = isinstance(statement, (ir.For, ir.Loop))
        self.emit(self.copy(statement, mode="plain") if is_loop else self.copy(statement))


class _Callee:
    def __init__(self, stage: Stage) -> None:
        self.stage = stage


def _call(callee: _Callee, *inputs: Any) -> Any:
    """Stands for the shader, in the kernel language."""


@intrinsic(_call)
def _splice(b: Builder, callee: _Callee, *inputs: Any) -> Any:
    function, types, result = callee.stage
    leaves = [
        leaf
        for given, type in zip(inputs, types, strict=True)
        for leaf in materialise(b, given, "").leaves[: type.count]
    ]
    rewriter = _InOrder(dict(zip(function.params, leaves, strict=False)))
    b.out += rewriter.block(function.body)
    return unpacked(Data(result, rewriter.values(function.results)))


@declare.register
def _declare_stage(type: Stage, name: str) -> Declared:
    return Declared(Partial(_call, (_Callee(type),)), type.function.buffers, type.further)


def components(value: Any) -> Any:
    """A float or a vector, as a tuple of numbers."""


intrinsic(components)(lambda b, value: tuple(map(number, value.leaves)))


def centre_of(column: Any, row: Any) -> Any:
    """The `vec2` in the middle of a pixel."""


@intrinsic(centre_of)
def _centre_of(b: Builder, column: Data, row: Data) -> Data:
    return Data(VEC2, tuple(ir.cast(each.leaf, ir.F32) + 0.5 for each in (column, row)))


class WholePixels(ir.Rewriter):
    """Turns `int(pos.x)` back into the column, so that the proof sees its range and loads are neighbours."""

    def __init__(self, pixels: set[ir.Value]) -> None:
        super().__init__()
        self._centres = {ir.cast(each, ir.F32) + 0.5: each for each in pixels}
        self._centres |= {ir.op("floor", centre): each for centre, each in self._centres.items()}

    def operation(self, old: ir.Op, args: tuple[ir.Value, ...]) -> ir.Value:
        if old.name == "cast" and old.type.is_int and args[0] in self._centres:
            return ir.cast(self._centres[args[0]], old.type)
        return super().operation(old, args)


def invocation() -> Any:
    """In a vertex stage, the number of the vertex and of its instance."""


def pixel() -> Any:
    """In a fragment stage, the column and the row."""


def varying() -> Any:
    """In a fragment stage, what the vertices gave, as a `vec4`."""


def give(*values: Any) -> None:
    """Ends a stage with its outputs."""


def keep(*values: Any) -> None:
    """Makes a GPU compute values that nothing uses."""


intrinsic(invocation)(lambda b: (number(drawing.VERTEX), number(drawing.INSTANCE)))
intrinsic(pixel)(lambda b: (number(drawing.COLUMN), number(drawing.ROW)))
intrinsic(varying)(lambda b: Data(VEC4, drawing.VARYING))


def _leaves(b: Builder, values: tuple[Any, ...]) -> tuple[ir.Value, ...]:
    return materialise(b, values, "a stage's outputs").leaves


@intrinsic(give)
def _give(b: Builder, *values: Any) -> None:
    b.out += drawing.give(_leaves(b, values))


@intrinsic(keep)
def _keep(b: Builder, *values: Any) -> None:
    b.out += (ir.Check(ir.op("eq", drawing.zero_from(leaf), 0), ir.CUT_SHORT) for leaf in _leaves(b, values))
