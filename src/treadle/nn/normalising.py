"""Softmax and layer norm. Both subtract first, so that large inputs neither overflow nor cancel."""

from __future__ import annotations

import math

from treadle.nn.autograd import Outcome
from treadle.nn.elementwise import apply, converted
from treadle.nn.graph import F32, NodeView
from treadle.nn.layouts import Shape
from treadle.nn.pointwise import unchanged
from treadle.nn.reductions import folded, larger, summed


def _exponentials(x: NodeView, axes: Shape) -> tuple[NodeView, NodeView]:
    """Gives the largest elements along the axes, and `exp(x - largest)`."""
    top = folded(larger, converted(x, F32), axes)
    return top, apply(lambda x, top: math.exp(x - top), x, top, name="exp")


def softmax(x: NodeView, axes: Shape) -> Outcome:
    if not x.size:
        return converted(x, F32), [unchanged]
    _, weights = _exponentials(x, axes)
    y = apply(lambda weight, total: weight / total, weights, summed(weights, *axes), name="softmax")

    def pullback(g: NodeView) -> NodeView:
        mean = summed(apply(lambda g, y: g * y, g, y, name="mul"), *axes)
        return apply(lambda g, y, mean: (g - mean) * y, g, y, mean, name="softmax_backward")

    return y, [pullback]


def log_softmax(x: NodeView, axes: Shape) -> Outcome:
    if not x.size:
        return converted(x, F32), [unchanged]
    top, weights = _exponentials(x, axes)
    level = apply(lambda total: math.log(total), summed(weights, *axes), name="log")
    y = apply(lambda x, top, level: x - top - level, x, top, level, name="log_softmax")

    def pullback(g: NodeView) -> NodeView:
        total = summed(g, *axes)
        return apply(lambda g, y, total: g - math.exp(y) * total, g, y, total, name="log_softmax_backward")

    return y, [pullback]


def _mean(x: NodeView, axes: Shape) -> NodeView:
    count = float(math.prod(x.shape[axis] for axis in axes))
    return apply(lambda total, count: total / count, summed(x, *axes), count, name="mean")


def standardise(x: NodeView, axes: Shape, eps: float) -> Outcome:
    centred = apply(lambda x, mean: x - mean, x, _mean(converted(x, F32), axes), name="centre")
    variance = _mean(apply(lambda x: x * x, centred, name="square"), axes)
    scale = apply(lambda variance, eps: 1.0 / math.sqrt(variance + eps), variance, eps, name="rsqrt")
    y = apply(lambda x, scale: x * scale, centred, scale, name="layer_norm")

    def pullback(g: NodeView) -> NodeView:
        shift, slope = _mean(g, axes), _mean(apply(lambda g, y: g * y, g, y, name="mul"), axes)
        rest = apply(lambda g, y, shift, slope: g - shift - y * slope, g, y, shift, slope, name="residue")
        return apply(lambda rest, scale: rest * scale, rest, scale, name="layer_norm_backward")

    return y, [pullback]
