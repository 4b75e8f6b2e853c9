"""Reduces an array over some of its axes. A float sum is in tree order, row by row over those axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle import ir
from treadle.frontend.builder import Builder
from treadle.frontend.ndarrays import elementwise, fusion, nests, views
from treadle.frontend.ndarrays.failures import Shape, require
from treadle.frontend.ndarrays.nests import Position
from treadle.frontend.scalars import dtypes, promotion, ufuncs
from treadle.frontend.values import AXES, ArrayView, Data, Leaves, number, shown
from treadle.ir.counting import flat_index
from treadle.lang.types import ValueType, resolve_value

_BLOCK = 32
"""How many rows the first step of a reduction over outer axes takes together. It is a power of two."""
_NAMES = {"min": "minimum", "max": "maximum"}


def index_type(b: Builder) -> ValueType:
    return dtypes.element_type(b, int)


def _identity(operator: str, type: ir.ScalarType) -> ir.Value:
    if operator in ("min", "max"):
        low, high = (-math.inf, math.inf) if type.is_float else (type.lowest, type.highest)
        return ir.const(type, high if operator == "min" else low)
    return ir.const(type, {"mul": 1, "and": -1}.get(operator, 0))


def _fold(
    b: Builder,
    shape: Shape,
    order: Sequence[int],
    operator: str,
    starts: Leaves,
    terms: Callable[[Position], Leaves],
) -> Leaves:
    """Combines the terms at all positions with `starts`, leaf by leaf."""
    is_tree = starts[0].type.is_float and operator in ("add", "mul")
    if (size := nests.constant_size(shape)) <= nests.FEW:
        level = [terms(nests.unravelled(ir.const(ir.I32, at), shape)) for at in range(int(size))]
        while len(level) > 1:
            pairs = zip(level[::2], level[1::2], strict=False)
            level = [_merged(b, operator, *pair) for pair in pairs] + level[len(level) & ~1 :]
        return _merged(b, operator, starts, level[0]) if level else starts
    span = b.span()
    totals = [ir.Var(span.text, start.type) for start in starts]
    b.out += map(ir.Set, totals, starts)

    def body(at: Position) -> None:
        given = terms(at)
        held = tuple(b.emit(ir.Get(total, span)) for total in totals)
        b.out += (ir.Set(*pair, span) for pair in zip(totals, _merged(b, operator, held, given), strict=True))

    # The first of equal floats wins, and 0.0 equals -0.0, so only integers may follow the layout.
    nests.for_each(b, shape, body, None if starts[0].type.is_float else order, "tree" if is_tree else "array")
    return tuple(b.emit(ir.Get(total, span)) for total in totals)


def _merged(b: Builder, operator: str, left: Leaves, right: Leaves) -> Leaves:
    return tuple(ir.op(operator, *pair) for pair in zip(left, right, strict=True))


def count(b: Builder, mask: ArrayView) -> ir.Value:
    """The number of true elements, as an `i32`."""

    def term(at: Position) -> Leaves:
        return (ir.cast(nests.element(b, mask, at).leaf, ir.I32),)

    (total,) = _fold(b, mask.shape, mask.order, "add", (ir.ZERO,), term)
    b.sizes.confine(total, ir.ZERO, nests.size_of(mask.shape) + 1)
    return total


def over_axes(
    b: Builder, view: ArrayView, axis: Any, keepdims: Any, reduce: Callable[[ArrayView, int], ArrayView]
) -> Any:
    """Calls `reduce` with the axes to keep moved to the front, and with their number."""
    if view.element.shape or view.element.dtype.names:
        raise b.error(f"{shown(view)} cannot be reduced", "Write a loop, or pass it as an array of numbers.")
    rank = len(view.shape)
    axes = sorted(views.axes_of(b, axis, rank))
    kept = [each for each in range(rank) if each not in axes]
    made = reduce(views.transposed(view, [*kept, *axes]), len(kept))
    if views.constant_of(b, keepdims, "`keepdims`"):
        shape = [extent if each in kept else ir.ONE for each, extent in enumerate(view.shape)]
        made = views.reindexed(made, shape, [AXES[each] for each in kept])
    return views.unwrapped(b, made)


def _along(b: Builder, view: ArrayView, kept: int, fold: Callable[[ArrayView], Data]) -> ArrayView:
    """The array of what `fold` makes of each block of the axes after the first `kept`."""

    def evaluate(at: Position) -> Data:
        return fold(views.reindexed(view, view.shape[kept:], (*at, *AXES[: len(view.shape) - kept])))

    if not kept:
        total = evaluate(())
        element = resolve_value(promotion.result_type(promotion.type_of(total)))
        return fusion.computed(b, (), lambda at: total, element=element)
    with b.under_rules(numpy=True):
        return fusion.computed(b, view.shape[:kept], evaluate, [x for x in view.order if x < kept])


def reduced(
    b: Builder, view: ArrayView, kept: int, operator: str, dtype: promotion.Dtype, may_be_empty: bool = False
) -> ArrayView:
    """Reduces by a primitive of the IR, in a dtype."""
    size = nests.size_of(view.shape[kept:])
    if operator in _NAMES and not may_be_empty:
        message = f"zero-size array to reduction operation {_NAMES[operator]} which has no identity"
        require(b, size > 0, ValueError, message)
    if dtype.kind == "c" and operator != "add":
        return _along(b, view, kept, lambda block: _in_order(b, block, operator, dtype))
    if dtype.kind == "b":
        operator = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(operator, operator)
    identity = _identity(operator, scalar := dtypes.scalar_for(dtype))
    # A `float16` is rounded only at the end, as in NumPy.
    wide = dtype if dtype.kind == "c" else scalar.dtype

    def fold(block: ArrayView, result: promotion.Dtype, start: ir.Value) -> Data:
        def terms(at: Position) -> Leaves:
            value = nests.element(b, block, at)
            return dtypes.working(b, value, wide if block.element.dtype == wide else dtype)

        starts = (start,) * (2 if dtype.kind == "c" else 1)
        return dtypes.encoded(b, result, *_fold(b, block.shape, block.order, operator, starts, terms))

    if _runs_across_rows(b, view, kept):
        neutral = -identity if operator == "add" and scalar.is_float else identity
        view = _in_blocks(b, view, kept, lambda block: fold(block, wide, neutral))
    return _along(b, view, kept, lambda block: fold(block, dtype, identity))


def _runs_across_rows(b: Builder, view: ArrayView, kept: int) -> bool:
    """Whether each result's terms lie far apart. In a loop, the memory for blocks would cost more."""
    is_long = nests.constant_size(view.shape[kept:]) > _BLOCK
    return views.moving_axes(view)[-1] < kept and is_long and b.arrays.can_allocate and not b.is_in_loop


def _in_blocks(b: Builder, view: ArrayView, kept: int, fold: Callable[[ArrayView], Data]) -> ArrayView:
    """Reduces `_BLOCK` rows at a time, which runs along the rows and leaves the tree as it is."""
    inner = view.shape[kept:]
    size = nests.size_of(inner)

    def evaluate(at: Position) -> Data:
        first = at[kept] * _BLOCK
        position = (*at[:kept], *nests.unravelled(first + AXES[0], inner))
        return fold(views.reindexed(view, [ir.op("min", size - first, _BLOCK)], position))

    shape = (*view.shape[:kept], ir.op("floordiv", size - 1, _BLOCK) + 1)
    with b.under_rules(numpy=True):
        made = fusion.computed(b, shape, evaluate, [min(x, kept) for x in view.order if x <= kept])
    return fusion.stored(b, made)


def _in_order(b: Builder, block: ArrayView, operator: str, dtype: promotion.Dtype) -> Data:
    """Multiplies or compares complex numbers, whose two parts depend on each other."""
    start = dtypes.cast(
        b, 1 if operator == "mul" else nests.element(b, block, [ir.ZERO] * len(block.shape)), dtype
    )
    totals = [ir.Var("total", leaf.type) for leaf in start.leaves]
    b.out += map(ir.Set, totals, start.leaves)

    def held() -> Data:
        return Data(start.type, tuple(b.emit(ir.Get(total)) for total in totals))

    def body(at: Position) -> None:
        operands = [held(), elementwise.cast(b, nests.element(b, block, at), start.type)]
        leaves = ufuncs.apply(b, ufuncs.OPERATORS[operator], operands).leaves
        b.out += map(ir.Set, totals, leaves)

    nests.for_each(b, block.shape, body, mode="plain")
    return held()


def located(b: Builder, view: ArrayView, kept: int, operator: str) -> ArrayView:
    """Finds the first least or greatest element. The first NaN comes before any number."""
    dtype, result = view.element.dtype, index_type(b).dtype
    if dtype.kind == "c":
        raise b.error(f"`arg{operator}` takes no complex numbers", "Give it `np.abs(a)` or `a.real`.")
    message = f"attempt to get arg{operator} of an empty sequence"
    require(b, nests.size_of(view.shape[kept:]) > 0, ValueError, message)
    type = ir.I32 if dtype.kind == "b" else dtypes.scalar_for(dtype)

    def fold(block: ArrayView) -> Data:
        best, place, first_nan = ir.Var("best", type), ir.Var("place", ir.I32), ir.Var("nan", ir.I32)
        nowhere = ir.const(ir.I32, ir.I32.highest)
        b.out += [ir.Set(best, _identity(operator, type)), ir.Set(place, ir.ZERO), ir.Set(first_nan, nowhere)]

        def body(at: Position) -> None:
            value = ir.cast(dtypes.decoded(b, nests.element(b, block, at))[0], type)
            flat, held = flat_index(at, block.shape), b.emit(ir.Get(best))
            wins = value < held if operator == "min" else held < value
            b.emit(ir.If(wins, [ir.Set(best, value), ir.Set(place, flat)]))
            if type.is_float:
                if_nan = ir.select(ir.op("ne", value, value), flat, nowhere)
                b.emit(ir.Set(first_nan, ir.op("min", b.emit(ir.Get(first_nan)), if_nan)))

        nests.for_each(b, block.shape, body)
        found, nan = b.emit(ir.Get(place)), b.emit(ir.Get(first_nan))
        return dtypes.cast(
            b, number(ir.select(nan < nowhere, nan, found) if type.is_float else found), result
        )

    return _along(b, view, kept, fold)


def accumulator(b: Builder, view: ArrayView, dtype: Any) -> promotion.Dtype:
    """The dtype of a sum or a product: NumPy widens bools and integers to 64 bits."""
    if dtype is not None:
        return dtypes.element_type(b, dtype).dtype
    own = view.element.dtype
    return np.dtype({"b": np.int64, "i": np.int64, "u": np.uint64}.get(own.kind, own))
