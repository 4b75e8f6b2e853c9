"""Sums and extremes over axes, in an order that depends on the shape alone."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import treadle as td
from treadle import Array, i32
from treadle.lang.arrays.products import LANES, RUN
from treadle.nn.elementwise import reshaped, whole
from treadle.nn.graph import NodeView, T, deferred, zeros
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


def _folded_once(combine: Combine, x: NodeView, left: int) -> NodeView:
    """Makes one pass over a value of three axes, which shrinks the middle one to `left`."""
    rows, extent, inner = x.shape
    sizes = rows, extent * inner, left * inner
    return deferred((rows, left, inner), x.dtype, lambda _, out, a: fold(combine, a, out, *sizes), whole(x))


def folded(combine: Combine, value: NodeView, axes: Shape) -> NodeView:
    """Reduces over the axes, which stay in the shape with an extent of 1."""
    if not value.size:
        if combine is not plus and any(value.shape[axis] == 0 for axis in axes):
            raise ValueError(f"an empty axis of shape {value.shape} has no largest or smallest element")
        return zeros(tuple(1 if axis in axes else n for axis, n in enumerate(value.shape)), value.dtype)
    for is_folded, group in itertools.groupby(range(len(value.shape)), axes.__contains__):
        run, shape = list(group), value.shape
        before, within, after = shape[: run[0]], shape[run[0] : run[-1] + 1], shape[run[-1] + 1 :]
        if is_folded:
            value = reshaped(value, (math.prod(before), math.prod(within), math.prod(after)))
            while (extent := value.shape[1]) > 1:
                lanes = LANES if value.shape[2] < LANES and extent > RUN else 1
                value = _folded_once(combine, value, ceil_div(extent, RUN * lanes) * lanes)
            value = reshaped(value, (*before, *[1] * len(run), *after))
    return value


def summed(value: NodeView, *axes: int) -> NodeView:
    return folded(plus, value, axes)


def summed_to(value: NodeView, shape: Shape) -> NodeView:
    """Undoes broadcasting, as a gradient must."""
    if value.shape == shape:
        return value
    padded = (1,) * (len(value.shape) - len(shape)) + shape
    return reshaped(summed(value, *(axis for axis, extent in enumerate(padded) if extent == 1)), shape)
