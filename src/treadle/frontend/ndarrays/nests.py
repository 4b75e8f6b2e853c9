"""Emits the loops of an array statement, and reads one element of a view inside them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import mul
from typing import Any

from treadle import ir
from treadle.frontend.arrays import memory
from treadle.frontend.builder import Builder
from treadle.frontend.values import ArrayView

Position = tuple[ir.Value, ...]

_INDEX = "each element"
FEW = 16
"""So few elements are not worth a parallel loop."""


def is_own_index(leaf: ir.Value) -> bool:
    """Whether a value is the index of an array statement's loop, as opposed to one that an author wrote."""
    return isinstance(leaf, ir.Slot) and leaf.name == _INDEX


def size_of(shape: Sequence[ir.Value]) -> ir.Value:
    return reduce(mul, shape) if shape else ir.ONE


def constant_size(shape: Sequence[ir.Value]) -> float:
    """The number of elements, or infinity if it is known only at run time."""
    extents = [extent.value for extent in shape if isinstance(extent, ir.Const)]
    return math.prod(extents) if len(extents) == len(shape) else math.inf


def unravelled(flat: ir.Value, shape: Sequence[ir.Value]) -> Position:
    """The inverse of `flat_index`."""
    position: list[ir.Value] = []
    for axis in reversed(range(len(shape))):
        if shape[axis] is ir.ONE or all(extent is ir.ONE for extent in shape[:axis]):
            position.append(ir.ZERO if shape[axis] is ir.ONE else flat)
        else:
            position.append(ir.op("mod", flat, shape[axis]))
            flat = ir.op("floordiv", flat, shape[axis])
    return tuple(position[::-1])


def element(b: Builder, value: Any, position: Sequence[ir.Value]) -> Any:
    """Loads an element of an array. A number stands for each of an array's elements."""
    return memory.load(b, value.place(position)) if isinstance(value, ArrayView) else value


def for_each(
    b: Builder,
    shape: Sequence[ir.Value],
    body: Callable[[Position], object],
    order: Sequence[int] | None = None,
    mode: ir.LoopMode = "array",
) -> None:
    """Emits `body` for every position. `order` lists the axes from the outermost loop to the innermost."""
    position, loops, span = [ir.ZERO] * len(shape), list[ir.For](), b.span()
    out = b.out
    for axis in range(len(shape)) if order is None else order:
        if shape[axis] is not ir.ONE:
            position[axis] = index = ir.Slot(_INDEX, ir.I32)
            b.sizes.confine(index, ir.ZERO, shape[axis])
            loops.append(ir.For(index, ir.ZERO, shape[axis], ir.ONE, [], mode, span, "axis"))
            out.append(loops[-1])
            out = loops[-1].body
    outer = b.arrays.open_indices
    b.arrays.open_indices = (*outer, *(loop.index for loop in loops))
    try:
        b.within(out, lambda: body(tuple(position)))
    finally:
        b.arrays.open_indices = outer
    is_small = constant_size(shape) <= FEW and not any(isinstance(each, ir.For) for each in out)
    for loop in loops:
        loop.mode = "plain" if is_small and mode in ("array", "ordered") else mode
        loop.nest = "none" if loop is loops[-1] or loop.mode in ("plain", "steps") else "axis"


def copy(b: Builder, target: ArrayView, source: ArrayView) -> None:
    """Fills a new array."""
    for_each(
        b,
        target.shape,
        lambda at: memory.initialise(b, target.place(at), element(b, source, at)),
        target.order,
    )
