"""The NumPy functions that the translator builds itself. Each takes the `Builder`, then NumPy's arguments."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from operator import and_
from typing import Any

import numpy as np

from treadle import ir
from treadle.frontend import calls
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import items_of
from treadle.frontend.ndarrays import (
    elementwise,
    fusion,
    nests,
    reductions,
    selection,
    storage,
    stores,
    views,
)
from treadle.frontend.ndarrays.elementwise import as_array
from treadle.frontend.ndarrays.failures import Shape, refuse, require
from treadle.frontend.scalars import arithmetic, dtypes, promotion
from treadle.frontend.scalars import functions as scalars
from treadle.frontend.scalars.weak import weak_number
from treadle.frontend.values import AXES, BOOL, ArrayView, Data, is_scalar, is_sequence, number, zero
from treadle.lang.types import ValueType, resolve_value, scalar_type


def _element(b: Builder, dtype: Any) -> ValueType | None:
    return None if dtype is None else dtypes.element_type(b, dtype)


def _order(b: Builder, order: Any, rank: int, like: ArrayView | None = None) -> tuple[int, ...] | None:
    if order not in ("C", "F", "A", "K", None):
        raise refuse(b, ValueError, "order must be one of 'C', 'F', 'A', or 'K'")
    backwards = tuple(reversed(range(rank)))
    own = like.order if like and len(like.shape) == rank else None
    return backwards if order == "F" or (order == "A" and own == backwards) else own if order == "K" else None


def new_shape(b: Builder, shape: Any) -> Shape:
    extents = views.integers(b, shape)
    for extent in extents:
        if not b.sizes.at_most(0, extent):
            require(b, extent >= 0, ValueError, "negative dimensions are not allowed")
    if nests.constant_size(extents) > ir.MAX_ELEMENTS:
        size = nests.size_of([ir.cast(extent, ir.I64) for extent in extents])
        message = f"an array may have fewer than {ir.MAX_ELEMENTS:,} elements, and this one has the shape "
        if not b.sizes.at_most(size, ir.MAX_ELEMENTS - 1):
            require(b, size < ir.MAX_ELEMENTS, ValueError, message, extents)
    return tuple(extent if b.sizes.at_most(0, extent) else ir.op("max", extent, 0) for extent in extents)


def _filled(b: Builder, shape: Shape, value: Any, element: ValueType, order: Any) -> Any:
    if not (is_scalar(value) or (isinstance(value, Data) and value.type == element)):
        source = as_array(b, value, element)
        message = ("could not broadcast input array from shape ", source.shape, " into shape ", shape)
        value = views.broadcast(b, source, shape, *message)
    if is_scalar(value):
        dtypes.require_fit(b, value, element.dtype)
    made = fusion.computed(
        b, shape, lambda at: elementwise.cast(b, nests.element(b, value, at), element), order, element
    )
    return views.unwrapped(b, made)


def full(b: Builder, shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Any:
    extents = new_shape(b, shape)
    element = _element(b, dtype) or as_array(b, fill_value).element
    return _filled(b, extents, fill_value, element, _order(b, order, len(extents)))


def zeros(b: Builder, shape: Any, dtype: Any = None, order: Any = "C") -> Any:
    element = dtypes.element_type(b, dtype)
    return full(b, shape, zero(element), element, order)


def ones(b: Builder, shape: Any, dtype: Any = None, order: Any = "C") -> Any:
    return full(b, shape, 1, dtypes.element_type(b, dtype), order)


def full_like(
    b: Builder, a: Any, fill_value: Any, dtype: Any = None, order: Any = "K", *, shape: Any = None
) -> Any:
    model = as_array(b, a)
    extents = model.shape if shape is None else new_shape(b, shape)
    return _filled(
        b, extents, fill_value, _element(b, dtype) or model.element, _order(b, order, len(extents), model)
    )


def zeros_like(b: Builder, a: Any, dtype: Any = None, order: Any = "K", *, shape: Any = None) -> Any:
    element = _element(b, dtype) or as_array(b, a).element
    return full_like(b, a, zero(element), element, order, shape=shape)


def ones_like(b: Builder, a: Any, dtype: Any = None, order: Any = "K", *, shape: Any = None) -> Any:
    return full_like(b, a, 1, dtype, order, shape=shape)


def asarray(b: Builder, a: Any, dtype: Any = None) -> Any:
    made = as_array(b, a, _element(b, dtype))
    return made if b.frame.is_library else views.unwrapped(b, made)


def array(b: Builder, object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K") -> Any:
    made = as_array(b, object, _element(b, dtype))
    if isinstance(object, ArrayView) and views.constant_of(b, copy, "`copy`"):
        made = fusion.copied(b, made, _order(b, order, len(made.shape), made))
    return views.unwrapped(b, made)


def ascontiguousarray(b: Builder, a: Any, dtype: Any = None) -> Any:
    made = as_array(b, a, _element(b, dtype))
    return made if views.is_contiguous(b, made) else fusion.copied(b, made)


def copy(b: Builder, a: Any, order: Any = "K") -> Any:
    return array(b, as_array(b, a), order=order)


def copy_in_rows(b: Builder, a: Any, order: Any = "C") -> Any:
    return copy(b, a, order)


def astype(b: Builder, x: Any, dtype: Any, *, copy: Any = True) -> Any:
    element = dtypes.element_type(b, dtype)
    if is_scalar(x):
        return elementwise.cast(b, x, element)
    view = as_array(b, x)
    is_kept = view.element == element and not views.constant_of(b, copy, "`copy`")
    return view if is_kept else elementwise.converted(b, view, element)


def item(b: Builder, a: Any) -> Any:
    message = "can only convert an array of size 1 to a Python scalar"
    return dtypes.as_python(b, a if is_scalar(a) else views.only_element(b, a, ValueError, message))


def shape(b: Builder, a: Any) -> tuple[Any, ...]:
    return tuple(map(weak_number, as_array(b, a).shape))


def ndim(b: Builder, a: Any) -> int:
    if is_sequence(a):
        return 1 + max((ndim(b, each) for each in items_of(b, a)), default=0)
    return 0 if is_scalar(a) else len(as_array(b, a).shape)


def size(b: Builder, a: Any, axis: Any = None) -> Any:
    extents = as_array(b, a).shape
    return weak_number(nests.size_of([extents[each] for each in views.axes_of(b, axis, len(extents))]))


def dtype(b: Builder, dtype: Any) -> ValueType:
    return dtypes.element_type(b, dtype)


def result_type(b: Builder, *arrays_and_dtypes: Any) -> ValueType:
    def promotable(each: Any) -> promotion.Promotable:
        if is_scalar(each):
            return promotion.type_of(each)
        return (each.element if isinstance(each, ArrayView) else dtypes.element_type(b, each)).dtype

    return resolve_value(promotion.result_type(*map(promotable, arrays_and_dtypes)))


def iscomplexobj(b: Builder, x: Any) -> bool:
    return as_array(b, x).element.dtype.kind == "c"


def _part(b: Builder, value: Any, at: int) -> Any:
    if is_scalar(value):
        own = promotion.type_of(value)
        if np.dtype(own).kind != "c":
            return dtypes.cast(b, 0, np.dtype(own), is_weak=isinstance(own, type)) if at else value
        return Data(scalar_type(value.leaves[at].type), (value.leaves[at],), value.weak)
    view = as_array(b, value)
    if view.element.dtype.kind != "c":
        return zeros_like(b, view) if at else view
    part = resolve_value(np.finfo(view.element.dtype).dtype)
    return replace(view, element=part, offset=at * part.itemsize, is_dense=False)


def real(b: Builder, val: Any) -> Any:
    return _part(b, val, 0)


def imag(b: Builder, val: Any) -> Any:
    return _part(b, val, 1)


def reshape(b: Builder, a: Any, shape: Any, order: Any = "C") -> ArrayView:
    view, extents = as_array(b, a), list(views.integers(b, shape))
    total = nests.size_of(view.shape)
    message = ("cannot reshape array of size ", total, " into shape ", tuple(extents))
    unknown = [at for at, extent in enumerate(extents) if b.sizes.assume(extent < 0)]
    if len(unknown) > 1:
        raise refuse(b, ValueError, "can only specify one unknown dimension")
    for at in unknown:
        others = [*extents[:at], *extents[at + 1 :]]
        rest = list(view.shape)
        for extent in [each for each in others if each in rest]:
            if extent in rest:
                rest.remove(extent)
                others.remove(extent)
        require(b, nests.size_of([*extents[:at], *extents[at + 1 :]]) > 0, ValueError, *message)
        extents[at] = ir.op("floordiv", nests.size_of(rest), nests.size_of(others))
    fits = ir.op(
        "eq", ir.cast(nests.size_of([ir.cast(x, ir.I64) for x in extents]), ir.I64), ir.cast(total, ir.I64)
    )
    for extent in extents:
        fits &= ir.TRUE if b.sizes.at_most(0, extent) else extent >= 0
    require(b, fits, ValueError, *message)
    extents = [extent if b.sizes.at_most(0, extent) else ir.op("max", extent, 0) for extent in extents]
    if _order(b, order, 2):
        return transpose(b, views.reshaped(b, transpose(b, view), tuple(extents[::-1])))
    return views.reshaped(b, view, tuple(extents))


def with_shape(b: Builder, view: ArrayView, shape: Any) -> ArrayView:
    """What `a.shape = ...` makes of an array, which must be the same elements."""
    made = reshape(b, view, shape)
    if views.regrouped(b, view, made.shape)[1] and not views.can_view(b, view, made.shape):
        raise refuse(b, AttributeError, "Incompatible shape for in-place modification. Use `.reshape()`.")
    return made


def reshape_to(b: Builder, a: Any, *shape: Any, order: Any = "C") -> Any:
    return reshape(b, a, shape[0] if len(shape) == 1 else shape, order)


def ravel(b: Builder, a: Any, order: Any = "C") -> ArrayView:
    view = as_array(b, a)
    view = views.transposed(view, _order(b, order, len(view.shape), view) or range(len(view.shape)))
    return views.flattened(b, view if views.is_contiguous(b, view) else fusion.copied(b, view))


def flatten(b: Builder, a: Any, order: Any = "C") -> ArrayView:
    return fusion.copied(b, ravel(b, a, order))


def transpose(b: Builder, a: Any, axes: Any = None) -> ArrayView:
    view = as_array(b, a)
    rank = len(view.shape)
    order = tuple(reversed(range(rank))) if axes is None else views.axes_of(b, axes, rank)
    if len(order) != rank:
        raise refuse(b, ValueError, "axes don't match array")
    return views.transposed(view, order)


def transpose_to(b: Builder, a: Any, *axes: Any) -> ArrayView:
    return transpose(b, a, axes[0] if len(axes) == 1 else axes or None)


def swapaxes(b: Builder, a: Any, axis1: Any, axis2: Any) -> ArrayView:
    view = as_array(b, a)
    first, second = (views.axis_of(b, each, len(view.shape)) for each in (axis1, axis2))
    swapped = {first: second, second: first}
    return views.transposed(view, [swapped.get(axis, axis) for axis in range(len(view.shape))])


def moveaxis(b: Builder, a: Any, source: Any, destination: Any) -> ArrayView:
    view = as_array(b, a)
    moved, places = (views.axes_of(b, each, len(view.shape)) for each in (source, destination))
    if len(moved) != len(places):
        raise refuse(b, ValueError, "`source` and `destination` must have the same number of elements")
    order = [axis for axis in range(len(view.shape)) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return views.transposed(view, order)


def squeeze(b: Builder, a: Any, axis: Any = None) -> Any:
    view = as_array(b, a)
    gone = views.axes_of(b, axis, len(view.shape))
    if axis is None:
        subject = "the rank that `squeeze` gives with no axis"
        gone = tuple(x for x in gone if views.constant_of(b, number(ir.op("eq", view.shape[x], 1)), subject))
    for each in gone:
        message = "cannot select an axis to squeeze out which has size not equal to one"
        require(b, ir.op("eq", view.shape[each], 1), ValueError, message)
    kept = [each for each in range(len(view.shape)) if each not in gone]
    position = [AXES[kept.index(each)] if each in kept else ir.ZERO for each in range(len(view.shape))]
    return views.unwrapped(b, views.reindexed(view, [view.shape[each] for each in kept], position))


def expand_dims(b: Builder, a: Any, axis: Any) -> ArrayView:
    view = as_array(b, a)
    rank = len(view.shape) + (len(items_of(b, axis)) if is_sequence(axis) else 1)
    added = views.axes_of(b, axis, rank)
    return views.subscript(b, view, [None if each in added else slice(None) for each in range(rank)])


def broadcast_to(b: Builder, array: Any, shape: Any) -> ArrayView:
    view, extents = as_array(b, array), new_shape(b, shape)
    message = ("an array of shape ", view.shape, " cannot be broadcast to the shape ", extents)
    require(b, ir.const(ir.BOOL, len(view.shape) <= len(extents)), ValueError, *message)
    return replace(views.broadcast(b, view, extents, *message), is_read_only=True)


def broadcast_shapes(b: Builder, *args: Any) -> tuple[Any, ...]:
    return tuple(map(weak_number, views.broadcast_shape(b, [new_shape(b, each) for each in args])))


def diagonal(b: Builder, a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> ArrayView:
    view, shift = as_array(b, a), views.integer(b, offset)
    if len(view.shape) < 2:
        raise refuse(b, ValueError, "diag requires an array of at least two dimensions")
    view = moveaxis(b, view, (axis1, axis2), (-2, -1))
    *outer, rows, columns = view.shape
    top, left = ir.op("max", -shift, 0), ir.op("max", shift, 0)
    length = ir.op("max", ir.op("min", rows - top, columns - left), 0)
    position = [*AXES[: len(outer)], AXES[len(outer)] + top, AXES[len(outer)] + left]
    return views.reindexed(view, [*outer, length], position, is_dense=False, is_read_only=True)


def where(b: Builder, condition: Any, x: Any = None, y: Any = None, /) -> Any:
    if x is None and y is None:
        return selection.nonzero(b, as_array(b, condition))
    if x is None or y is None:
        raise refuse(b, ValueError, "either both or neither of x and y should be given")
    x, y = (as_array(b, each) if is_sequence(each) else each for each in (x, y))
    element = elementwise.common_element(b, [x, y])

    def chosen(test: Any, *sides: Any) -> Any:
        holds = arithmetic.truth(b, test)
        left, right = (elementwise.cast(b, side, element) for side in sides)
        return replace(left, leaves=tuple(map(partial(ir.select, holds), left.leaves, right.leaves)))

    return elementwise.mapped(b, chosen, condition, x, y, element=element)


def nonzero(b: Builder, a: Any) -> tuple[ArrayView, ...]:
    return selection.nonzero(b, as_array(b, a))


def rounded(b: Builder, a: Any, decimals: Any = 0) -> Any:
    places = views.constant_of(b, decimals, "`decimals`")

    def one(x: Any) -> Any:
        x = dtypes.as_numpy(b, x) if b.numpy_rules else x
        dtype = promotion.result_type(promotion.type_of(x))
        if dtype.kind in "iu":
            return dtypes.cast(b, one(dtypes.cast(b, x, np.dtype(float))), dtype) if places < 0 else x
        if dtype.kind == "b":
            return calls.call(b, np.rint, [x], {})
        there, back = ("mul", "div") if places > 0 else ("div", "mul")
        whole = calls.call(b, np.rint, [arithmetic.binary(b, there, x, 10.0 ** abs(places))], {})
        return arithmetic.binary(b, back, whole, 10.0 ** abs(places))

    return elementwise.mapped(b, one, a)


def _reducer(operator: str) -> Callable[..., Any]:
    def combined(
        b: Builder, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False, initial: Any = None
    ) -> Any:
        view = as_array(b, a)
        wanted = reductions.accumulator(b, view, dtype) if operator in ("add", "mul") else view.element.dtype
        made = reductions.over_axes(
            b, view, axis, keepdims,
            lambda moved, kept: reductions.reduced(b, moved, kept, operator, wanted, initial is not None),
        )  # fmt: skip
        if initial is None:
            return made
        combine = (
            partial(scalars.BY_NAME[operator], b)
            if operator in scalars.BY_NAME
            else partial(arithmetic.binary, b, operator)
        )
        return elementwise.mapped(b, combine, dtypes.cast(b, initial, wanted), made)

    def extreme(b: Builder, a: Any, axis: Any = None, *, keepdims: Any = False, initial: Any = None) -> Any:
        return combined(b, a, axis, keepdims=keepdims, initial=initial)

    return combined if operator in ("add", "mul") else extreme


def _tester(operator: str) -> Callable[..., Any]:
    def test(b: Builder, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
        reducing = partial(reductions.reduced, b, operator=operator, dtype=BOOL.dtype)
        return reductions.over_axes(b, as_array(b, a), axis, keepdims, reducing)

    return test


def _locator(operator: str) -> Callable[..., Any]:
    def locate(b: Builder, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
        view = as_array(b, a)
        axis = axis if axis is None else views.axis_of(b, axis, len(view.shape))
        return reductions.over_axes(
            b, view, axis, keepdims, partial(reductions.located, b, operator=operator)
        )

    return locate


REDUCTIONS = {
    **{name: _reducer(x) for name, x in {"sum": "add", "prod": "mul", "min": "min", "max": "max"}.items()},
    "any": _tester("or"),
    "all": _tester("and"),
    "argmin": _locator("min"),
    "argmax": _locator("max"),
}


def tabulate(b: Builder, shape: Any, function: Any, *arguments: Any) -> Any:
    def evaluate(at: nests.Position) -> Any:
        return calls.call(b, function, [tuple(map(weak_number, at)), *arguments], {})

    return views.unwrapped(b, fusion.computed(b, new_shape(b, shape), evaluate))


def blank(b: Builder, shape: Any, dtype: Any) -> ArrayView:
    return storage.allocate(b, new_shape(b, shape), dtypes.element_type(b, dtype))


def pair_up(b: Builder, *arrays: ArrayView) -> None:
    loads = [nests.element(b, each, [ir.ZERO] * len(each.shape)).leaf for each in arrays]
    b.emit(ir.Rule((*loads,), (), (), span=b.span()))


def regrouped(b: Builder, a: Any, shape: Any) -> ArrayView:
    return views.regrouped(b, a, views.integers(b, shape))[0]


def store_result(
    b: Builder, out: Any, value: Any, what: str, where: Any = None, *, is_exact: bool = False
) -> Any:
    """Handles the argument `out`. Only a ufunc may broadcast its result to that."""
    out = out[0] if isinstance(out, tuple) and len(out) == 1 else out
    if not isinstance(out, ArrayView):
        raise refuse(b, TypeError, "return arrays must be of ArrayType")
    if is_exact:
        own = as_array(b, value).shape
        fits = reduce(
            and_, map(partial(ir.op, "eq"), own, out.shape), ir.const(ir.BOOL, len(own) == len(out.shape))
        )
        require(b, fits, ValueError, f"the output of {what} has the shape ", out.shape, ", not ", own)
    stores.require_same_kind(b, value, out, what)
    stores.store(b, out, value, where)
    return out
