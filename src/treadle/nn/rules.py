"""The operations that rearrange, fold, normalise or multiply, each beside its gradient."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

import treadle as td
from treadle.nn.autograd import Outcome
from treadle.nn.elementwise import apply, assembled, converted, copied, reshaped, whole
from treadle.nn.graph import BOOL, F32, I32, DType, Evaluation, NodeView, Recipe, copy, deferred
from treadle.nn.layouts import MOST_ELEMENTS, Layout, Shape, along, axis_of, broadcast, dense, replaced
from treadle.nn.matmul import product
from treadle.nn.pointwise import add, common_type, neg, sub, unchanged
from treadle.nn.reductions import Combine, folded, plus, summed, summed_to


def clone(x: NodeView, dtype: DType | None = None) -> Outcome:
    return copied(x, dtype), [unchanged]


def reshape(x: NodeView, shape: Shape) -> Outcome:
    old = x.shape
    return reshaped(x, shape), [lambda g: reshaped(g, old)]


def permute(x: NodeView, order: Shape) -> Outcome:
    if sorted(order) != list(range(len(x.shape))):
        raise ValueError(f"the dimensions {order} are not an order of the axes of shape {x.shape}")
    return x.permuted(*order), [lambda g: g.permuted(*map(order.index, range(len(order))))]


def expand(x: NodeView, shape: Shape) -> Outcome:
    own = (-1,) * (len(shape) - len(x.shape)) + x.shape
    full = tuple(old if new == -1 else new for old, new in zip(own, shape, strict=False))
    if min(full, default=0) < 0 or broadcast([x.shape, full], "expand") != full:
        raise ValueError(f"cannot expand the shape {x.shape} to {shape}; only extents of 1 can grow")
    return x.expanded(full), [unchanged]


def narrow(x: NodeView, picks: Sequence[range]) -> Outcome:
    shape, slot = x.shape, dense(x.shape)
    for axis, each in enumerate(picks):
        x, slot = x.sliced(axis, each), slot.sliced(axis, each)
    return x, [lambda g: assembled(shape, F32, [(g, slot)])]


def cat(*parts: NodeView, dim: int) -> Outcome:
    first = parts[0].shape
    axis = axis_of(dim, first)
    for part in parts:
        if not first or len(part.shape) != len(first) or replaced(part.shape, axis) != replaced(first, axis):
            raise ValueError(
                f"cat: the shapes {first} and {part.shape} must have axis {axis}, and differ in no other"
            )
    ends = list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))
    spans = [range(*pair) for pair in itertools.pairwise(ends)]
    shape = replaced(first, axis, ends[-1])
    slots = [dense(shape).sliced(axis, span) for span in spans]
    joined = assembled(shape, common_type(parts), list(zip(parts, slots, strict=True)))
    return joined, [operator.methodcaller("sliced", axis, span) for span in spans]


def _folded_anew(combine: Combine, x: NodeView, axes: Shape) -> NodeView:
    """Reduces into a new node even if there is nothing to fold, so that later changes of `x` do not show."""
    result = folded(combine, x, axes)
    return copied(result) if result.node is x.node else result


def total(x: NodeView, axes: Shape) -> Outcome:
    shape = x.shape
    result = _folded_anew(plus, converted(x, I32) if x.dtype == BOOL else x, axes)
    return result, [lambda g: g.expanded(shape)]


def _scan(work: Evaluation, length: int, out: td.Resident, rows: td.Resident) -> None:
    copy(td.inclusive_scan(rows if len(rows) == length else rows.reshape(length, -1)).ravel(), out)


def running_total(x: NodeView) -> Outcome:
    """Sums along the first axis, in the order of `td.inclusive_scan`."""
    shape, backwards = x.shape, range(x.shape[0])[::-1]
    x = converted(x, I32) if x.dtype == BOOL else x
    return deferred(shape, x.dtype, Recipe(_scan, shape[:1]), whole(x)), [
        lambda g: running_total(g.sliced(0, backwards))[0].sliced(0, backwards)
    ]


def _matches(x: Any, best: Any) -> Any:
    """Whether `x` may be the extreme `best`, which is NaN if any element is."""
    return x == best or np.isnan(x)


def _position_of(best: NodeView, x: NodeView, axis: int) -> NodeView:
    """The first index on the axis where `x` is its extreme."""
    candidates = apply(
        lambda x, best, index: index if _matches(x, best) else MOST_ELEMENTS,
        *(x, best, along(x.shape, axis)),
        dtype=I32,
        name="candidates",
    )
    return folded(min, candidates, (axis,))


def extreme(x: NodeView, combine: Combine, axes: Shape, nans_tie: bool = True) -> Outcome:
    """Takes a maximum or minimum. Ties share the gradient. In PyTorch NaNs tie for `max`, but not `amax`."""
    if x.dtype == BOOL:
        return converted(folded(combine, converted(x, I32), axes), BOOL), []
    best = _folded_anew(combine, x, axes)

    def pullback(g: NodeView) -> NodeView:
        is_best = apply(_matches, x, best) if nans_tie else apply(lambda x, y: x == y, x, best, name="equals")
        count = summed(is_best, *axes)
        return apply(lambda g, is_best, n: g / n * is_best, g, is_best, count, name="extreme_backward")

    return best, [pullback]


def first_extreme(x: NodeView, combine: Combine, axis: int) -> Outcome:
    """Takes a maximum or minimum whose gradient all goes to the first of any ties."""
    best, _ = extreme(x, combine, (axis,))
    index, shape = _position_of(best, x, axis), x.shape
    return best, [lambda g: placed_at(g, index, shape, axis)]


def arg_extreme(x: NodeView, combine: Combine, axis: int) -> Outcome:
    x = converted(x, I32) if x.dtype == BOOL else x
    return _position_of(folded(combine, x, (axis,)), x, axis), []


def placed_at(x: NodeView, index: NodeView, shape: Shape, axis: int) -> NodeView:
    """Makes zeros, but for `x` where the position on the axis equals `index`."""
    return apply(lambda x, index, at: x if at == index else 0.0, x, index, along(shape, axis), name="select")


def pick(x: NodeView, index: NodeView, axis: int) -> Outcome:
    """Takes one element along the axis, or 0 for an index that is out of range."""
    shape = x.shape
    return summed(placed_at(x, index, shape, axis), axis), [lambda g: placed_at(g, index, shape, axis)]


def _exponentials(x: NodeView, axes: Shape) -> tuple[NodeView, NodeView]:
    """Gives the largest elements along the axes, and `exp(x - largest)`, which cannot overflow."""
    top = folded(max, converted(x, F32), axes)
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
    """Subtracts the mean first, so that the variance of large inputs does not cancel."""
    centred = apply(lambda x, mean: x - mean, x, _mean(converted(x, F32), axes), name="centre")
    variance = _mean(apply(lambda x: x * x, centred, name="square"), axes)
    scale = apply(lambda variance, eps: 1.0 / math.sqrt(variance + eps), variance, eps, name="rsqrt")
    y = apply(lambda x, scale: x * scale, centred, scale, name="layer_norm")

    def pullback(g: NodeView) -> NodeView:
        shift, slope = _mean(g, axes), _mean(apply(lambda g, y: g * y, g, y, name="mul"), axes)
        rest = apply(lambda g, y, shift, slope: g - shift - y * slope, g, y, shift, slope, name="residue")
        return apply(lambda rest, scale: rest * scale, rest, scale, name="layer_norm_backward")

    return y, [pullback]


def _product_like(model: Layout, a: NodeView, b: NodeView, batch: Shape) -> NodeView:
    """Multiplies into the model's layout, so that the gradient of a transposed weight needs no copy."""
    if model.is_dense or model.strides[-2] != 1:
        return product(a, b, batch)
    return product(b.transposed(), a.transposed(), batch).transposed()


def matmul(left: NodeView, right: NodeView) -> Outcome:
    shapes = left.shape, right.shape
    if not all(shapes) or left.shape[-1] != right.shape[-2:][0]:
        cause = f"{left.shape[-1]} is not {right.shape[-2:][0]}" if all(shapes) else "use `*` for a number"
        raise ValueError(f"matmul: cannot multiply the shapes {left.shape} and {right.shape}: {cause}")
    try:
        batch = outer = broadcast([left.shape[:-2], right.shape[:-2]], "matmul")
    except ValueError:
        raise ValueError(
            f"matmul: the batch axes of the shapes {left.shape} and {right.shape} do not broadcast"
        ) from None
    dtype = F32 if F32 in (left.dtype, right.dtype) else I32
    a, b = converted(left, dtype), converted(right, dtype)
    if len(right.shape) <= 2:
        # One tall product, whose gradient for the right operand needs no sum over the batch.
        a, batch = reshaped(a, (math.prod(a.shape[:-1]), a.shape[-1])), ()
    a = reshaped(a, (1, *a.shape)) if len(a.shape) == 1 else a
    b = reshaped(b, (*b.shape, 1)) if len(b.shape) == 1 else b
    result = product(a, b, batch)
    shape, a_layout, b_layout = result.shape, a.layout, b.layout

    def to_left(g: NodeView) -> NodeView:
        gradient = _product_like(a_layout, reshaped(g, shape), b.transposed(), batch)
        return reshaped(summed_to(gradient, a_layout.shape), shapes[0])

    def to_right(g: NodeView) -> NodeView:
        gradient = _product_like(b_layout, a.transposed(), reshaped(g, shape), batch)
        return reshaped(summed_to(gradient, b_layout.shape), shapes[1])

    columns = right.shape[-1:] if len(right.shape) > 1 else ()
    return reshaped(result, (*outer, *left.shape[-2:-1], *columns)), [to_left, to_right]


VIEWS = frozenset({reshape, permute, expand})
"""The rules whose results may share the operand's storage."""
NEED_ONLY_SHAPES = VIEWS | {add, sub, neg, clone, cat, total, running_total}
"""The rules whose gradients use no values. As in PyTorch, a tied weight `w.T` thus serves every step."""
