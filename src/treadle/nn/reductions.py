"""Sums and extremes over axes, in an order that depends on the shape alone."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import treadle as td
from treadle import Array, i32
from treadle.lang.arrays.products import LANES, RUN
from treadle.nn.elementwise import reshaped, whole
from treadle.nn.graph import Evaluation, NodeView, Recipe, T, deferred, zeros
from treadle.nn.layouts import Shape, ceil_div

Combine = Callable[[Any, Any], Any]
"""`plus`, `max` or `min`."""


def plus(a: Any, b: Any) -> Any:
    return a + b


@td.kernel
def fold(combine: Callable[..., Any], x: Array[T], out: Array[T], rows: i32, length: i32, width: i32) -> None:
    """Cuts each row into pieces of `width` and combines those, so that neighbours read neighbours."""
    pieces = length // width
    for i, j in td.grid(rows, width):
        total = x[i * length + j]
        for k in range(1, pieces):
            total = combine(total, x[i * length + k * width + j])
        if j < length - pieces * width:
            total = combine(total, x[i * length + min(pieces * width + j, length - 1)])
        out[i * width + j] = total


def _fold(work: Evaluation, combine: Combine, sizes: Shape, out: td.Resident, x: td.Resident) -> None:
    fold(combine, x, out, *sizes)


@functools.lru_cache(maxsize=1024)
def _passes(combine: Combine, shape: Shape, axes: Shape) -> tuple[list[tuple[Shape, Recipe]], Shape]:
    """Gives the result's shape and the recipe of each pass over a dense value, and the last shape."""
    passes: list[tuple[Shape, Recipe]] = []
    for is_folded, group in itertools.groupby(range(len(shape)), axes.__contains__):
        run = list(group)
        if is_folded:
            before, within, after = shape[: run[0]], shape[run[0] : run[-1] + 1], shape[run[-1] + 1 :]
            rows, extent, inner = math.prod(before), math.prod(within), math.prod(after)
            while extent > 1:
                lanes = LANES if inner < LANES and extent > RUN else 1
                left = ceil_div(extent, RUN * lanes) * lanes
                sizes, extent = (rows, extent * inner, left * inner), left
                passes.append(((rows, left, inner), Recipe(_fold, (combine, sizes))))
            shape = (*before, *[1] * len(run), *after)
    return passes, shape


def folded(combine: Combine, value: NodeView, axes: Shape) -> NodeView:
    """Reduces over the axes, which stay in the shape with an extent of 1."""
    if not value.size:
        if combine is not plus and any(value.shape[axis] == 0 for axis in axes):
            raise ValueError(f"an empty axis of shape {value.shape} has no largest or smallest element")
        return zeros(tuple(1 if axis in axes else n for axis, n in enumerate(value.shape)), value.dtype)
    passes, last = _passes(combine, value.shape, axes)
    for shape, recipe in passes:
        value = deferred(shape, value.dtype, recipe, whole(value))
    return reshaped(value, last)


def summed(value: NodeView, *axes: int) -> NodeView:
    return folded(plus, value, axes)


def summed_to(value: NodeView, shape: Shape) -> NodeView:
    """Undoes broadcasting, as a gradient must."""
    if value.shape == shape:
        return value
    padded = (1,) * (len(value.shape) - len(shape)) + shape
    return reshaped(summed(value, *(axis for axis, extent in enumerate(padded) if extent == 1)), shape)
