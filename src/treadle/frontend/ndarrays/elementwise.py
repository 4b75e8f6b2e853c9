"""Applies a function of numbers to the elements of arrays, with broadcasting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from treadle import ir
from treadle.frontend import calls
from treadle.frontend.arrays import iterables, memory
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import common, convert, items_of, kind_of, unpacked
from treadle.frontend.ndarrays import fusion, nests, selection, storage, views
from treadle.frontend.ndarrays.failures import refuse
from treadle.frontend.scalars import arithmetic, functions, promotion
from treadle.frontend.values import AXES, BOOL, ArrayView, Data, is_of, is_scalar, is_sequence, shown
from treadle.ir.counting import flat_index
from treadle.lang.types import FixedType, ValueType, resolve_value

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_LONGEST_CHOICE = 16
"""A list of up to this many numbers needs no memory."""


def as_array(b: Builder, value: Any, element: ValueType | None = None) -> ArrayView:
    """Makes an array of a number or of nested lists and tuples, as `np.asarray` does."""
    value = memory.load(b, value)
    if isinstance(value, (range, iterables.IterationSpace)):
        space = iterables.iteration(b, value)
        if space.item is None and len(space.axes) == 1:
            value = calls.call(b, np.arange, [space.axes[0].number(x) for x in space.axes[0].bounds], {})
    if not isinstance(value, ArrayView):
        shape, items = _nested(b, value)
        if not any(isinstance(item, ArrayView) for item in items):
            return _listed(b, shape, items, element)
        value = calls.call(b, np.stack, [tuple(as_array(b, x, element) for x in items_of(b, value))], {})
    view: ArrayView = value
    return view if element in (None, view.element) else converted(b, view, element)


def _nested(b: Builder, value: Any) -> tuple[tuple[int, ...], list[Any]]:
    if is_scalar(value) or isinstance(value, ArrayView):
        return (), [value]
    if not is_sequence(value):
        raise b.error(
            f"{shown(value)} cannot be made an array", "Use an array, a number or a list of numbers."
        )
    parts = [_nested(b, item) for item in items_of(b, value)]
    items = [item for _, part in parts for item in part]
    if len({shape for shape, _ in parts}) > 1 and not any(isinstance(x, ArrayView) for x in items):
        raise refuse(b, ValueError, "setting an array element with a sequence: the shape is inhomogeneous")
    return (len(parts), *(parts[0][0] if parts else ())), items


def common_element(b: Builder, values: Sequence[Any], *, as_arrays: bool = False) -> ValueType:
    """The type that holds the elements of all these arrays and numbers."""
    samples = [unpacked(_sample(x.element)) if isinstance(x, ArrayView) else x for x in values]
    if not all(map(is_scalar, samples)) or not (b.frame.has_wide_defaults or b.numpy_rules):
        return common(b, [kind for sample in samples if (kind := kind_of(sample))]).type
    types = [promotion.type_of(sample) for sample in samples]
    if as_arrays:
        # An integer that no `int64` holds has become a `u64`.
        kinds = (kind.type.dtype for sample in samples if (kind := kind_of(sample)))
        types = [x if x == np.uint64 else np.dtype(own) for x, own in zip(kinds, types, strict=True)]
    return resolve_value(promotion.result_type(*types))


def _sample(element: ValueType) -> Data:
    leaves = tuple(ir.Slot("element", leaf.loaded) for _, leaf in element.leaves)
    return Data(element, leaves, is_byte=element == BOOL)


def _listed(b: Builder, shape: tuple[int, ...], items: list[Any], element: ValueType | None) -> ArrayView:
    element = element or common_element(b, items or [0.0], as_arrays=True)
    extents = tuple(ir.const(ir.I32, extent) for extent in shape)
    values = [convert(b, item, element, "an element") for item in items]
    if 0 < len(values) <= _LONGEST_CHOICE:

        def chosen(at: nests.Position) -> Data:
            flat, columns = flat_index(at, extents), zip(*(x.leaves for x in values), strict=True)
            return Data(element, tuple(ir.op("pick", flat, *column) for column in columns))

        return fusion.computed(b, extents, chosen, element=element)
    made = storage.allocate(b, extents, element)
    for flat, value in enumerate(values):
        memory.initialise(b, made.place(nests.unravelled(ir.const(ir.I32, flat), extents)), value)
    return made


def cast(b: Builder, value: Any, element: ValueType) -> Any:
    """Converts one element as `astype` does."""
    from treadle.frontend.scalars import dtypes

    if is_scalar(value) and not element.shape and not element.dtype.names:
        return dtypes.cast(b, value, element.dtype)
    return convert(b, value, element, "an element")


def converted(b: Builder, view: ArrayView, element: ValueType) -> ArrayView:
    made: ArrayView = mapped(b, lambda x: cast(b, x, element), view, element=element, unwraps=False)
    return made


def mapped(
    b: Builder,
    function: Callable[..., Any],
    *values: Any,
    element: ValueType | None = None,
    unwraps: bool = True,
) -> Any:
    """Gives the array of `function`'s results. Numbers among the values stay as they are, and so weak."""
    values = tuple(as_array(b, x) if isinstance(x, tuple) or is_of(x, FixedType) else x for x in values)
    arrays = [value for value in values if isinstance(value, ArrayView)]
    if not arrays:
        return function(*values)
    if mask := selection.common_mask(arrays):
        wholes = [selection.unmasked(x) if isinstance(x, ArrayView) else x for x in values]
        return selection.masked(b, mask, mapped(b, function, *wholes, element=element))
    shape = views.broadcast_shape(b, [each.shape for each in arrays])
    operands = [views.broadcast(b, x, shape) if isinstance(x, ArrayView) else x for x in values]
    order = views.common_order([each for each in operands if isinstance(each, ArrayView)])
    made = fusion.computed(
        b, shape, lambda at: function(*(nests.element(b, each, at) for each in operands)), order, element
    )
    return views.unwrapped(b, made) if unwraps else made


def by_operator(b: Builder, name: str, *values: Any) -> Any:
    if name in ("abs", "min", "max"):
        return mapped(b, partial(functions.BY_NAME[name], b), *values)
    function = arithmetic.compare if name in _COMPARISONS else arithmetic.binary
    return mapped(b, partial(arithmetic.unary if len(values) == 1 else function, b, name), *values)


def outer(b: Builder, function: Callable[..., Any], left: ArrayView, right: ArrayView) -> Any:
    """Applies a function to every pair of an element of `left` and one of `right`."""
    padded = views.reindexed(left, (*left.shape, *[ir.ONE] * len(right.shape)), AXES[: len(left.shape)])
    return mapped(b, function, padded, right)
