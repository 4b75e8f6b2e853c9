"""Functions that join, repeat, shift and pad arrays."""

from typing import Any

import numpy as np

from treadle.lang.arrays.support import (
    AXES,
    axis_index,
    axis_tuple,
    blank,
    constant,
    inexact,
    regrouped,
    replaced,
    tabulate,
    unsupported,
)

_WHOLE = slice(None)
_KINDS = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}


def _cut(a: Any, axis: int, start: Any, stop: Any) -> Any:
    return a[(*(_WHOLE,) * axis, slice(start, stop))]


def _each(function: Any, items: Any, *arguments: Any) -> Any:
    made: Any = ()
    for item in tuple(items):
        made += (function(item, *arguments),)
    return made


def _require_same_kind(source: Any, dtype: Any) -> None:
    if _KINDS[np.result_type(source, dtype).kind] > _KINDS[np.dtype(dtype).kind]:
        raise TypeError(f"Cannot cast array data to {np.dtype(dtype)} according to the rule 'same_kind'")


def concatenate(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Any:
    arrays = _each(np.ravel if axis is None else np.asarray, arrays)
    first = arrays[0]
    axis = axis_index(0 if axis is None else axis, first.ndim)
    total = 0
    for a in arrays:
        if a.ndim != first.ndim:
            raise ValueError("all the input arrays must have same number of dimensions")
        if replaced(a.shape, axis, 0) != replaced(first.shape, axis, 0):
            raise ValueError(
                "all the input array dimensions except for the concatenation axis must match exactly, but "
                f"the shapes are {first.shape} and {a.shape}"
            )
        total += a.shape[axis]
        if dtype is not None:
            _require_same_kind(a, dtype)
    made = blank(replaced(first.shape, axis, total), np.result_type(*arrays) if dtype is None else dtype)
    start = 0
    for a in arrays:
        _cut(made, axis, start, start + a.shape[axis])[...] = a
        start += a.shape[axis]
    return made


def stack(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Any:
    arrays = _each(np.asarray, arrays)
    for a in arrays:
        if a.shape != arrays[0].shape:
            raise ValueError("all input arrays must have the same shape")
    return np.concatenate(_each(np.expand_dims, arrays, axis), axis, dtype=dtype)


def atleast_1d(a: Any) -> Any:
    a = np.asarray(a)
    return a if a.ndim else a[None]


def atleast_2d(a: Any) -> Any:
    a = np.atleast_1d(a)
    return a if a.ndim > 1 else a[None]


def _atleast_3d(a: Any) -> Any:
    a = np.atleast_2d(a)
    return a if a.ndim > 2 else a[..., None]


def _as_columns(a: Any) -> Any:
    a = np.atleast_1d(a)
    return a if a.ndim > 1 else a[:, None]


def hstack(tup: Any, *, dtype: Any = None) -> Any:
    arrays = _each(np.atleast_1d, tup)
    return np.concatenate(arrays, min(arrays[0].ndim - 1, 1), dtype=dtype)


def vstack(tup: Any, *, dtype: Any = None) -> Any:
    return np.concatenate(_each(np.atleast_2d, tup), dtype=dtype)


def dstack(tup: Any) -> Any:
    return np.concatenate(_each(_atleast_3d, tup), 2)


def column_stack(tup: Any) -> Any:
    return np.concatenate(_each(_as_columns, tup), 1)


def append(arr: Any, values: Any, axis: Any = None) -> Any:
    return np.concatenate((arr, values), axis)


def _repeated(at: Any, a: Any, axis: int, times: Any) -> Any:
    return a[replaced(at, axis, at[axis] // times)]


def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    a = np.ravel(a) if axis is None else np.asarray(a)
    axis = axis_index(0 if axis is None else axis, a.ndim)
    if np.any(np.less(repeats, 0)):
        raise ValueError("repeats may not contain negative values.")
    if np.ndim(repeats) == 0:
        return tabulate(replaced(a.shape, axis, a.shape[axis] * repeats), _repeated, a, axis, repeats)
    counts = np.broadcast_to(repeats, a.shape[axis])
    return np.take(a, np.searchsorted(np.cumsum(counts), np.arange(counts.sum()), side="right"), axis)


def tile(A: Any, reps: Any) -> Any:
    reps = tuple(reps) if np.ndim(reps) else (reps,)
    a = np.asarray(A)
    a = a[(*(None,) * (len(reps) - a.ndim), ...)]
    shape: Any = ()
    pairs: Any = ()
    for extent, times in zip(a.shape, (1,) * (a.ndim - len(reps)) + reps, strict=True):
        shape, pairs = (*shape, extent * times), (*pairs, times, extent)
    return np.broadcast_to(a[(None, _WHOLE) * a.ndim], pairs).copy().reshape(shape)


def _rolled(at: Any, a: Any, axis: int, shift: Any) -> Any:
    index = np.int32(at[axis]) - shift
    return a[replaced(at, axis, index + (np.int32(a.shape[axis]) if index < 0 else np.int32(0)))]


def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    a = np.asarray(a)
    shape = a.shape
    a = np.ravel(a) if axis is None else a
    axes = constant(0 if axis is None else axis)
    axes = axes if np.ndim(axes) else (axes,)
    shifts = tuple(shift) if np.ndim(shift) else (shift,) * len(axes)
    for each, step in zip(axes * len(shifts) if len(axes) == 1 else axes, shifts, strict=True):
        along = axis_index(each, a.ndim)
        a = tabulate(a.shape, _rolled, a, along, np.int32(step % a.shape[along]))
    return regrouped(a, shape).copy() if axis is None else a


def _padded(at: Any, a: Any, axis: int, before: Any, mode: str) -> Any:
    index, extent = at[axis] - before, a.shape[axis]
    if mode == "edge":
        index = min(max(index, 0), extent - 1)
    elif mode == "wrap":
        index %= extent
    else:
        period = 2 * extent - (2 if mode == "reflect" else 0)
        index %= period
        index = index if index < extent else period - index - (0 if mode == "reflect" else 1)
    return a[replaced(at, axis, index)]


def _pair(given: Any, axis: int) -> Any:
    """Takes an axis's two numbers from one number, one pair, or a pair for each axis."""
    if np.ndim(given) == 0:
        return given, given
    items = tuple(given)
    items = tuple(items[axis if len(items) > 1 else 0]) if np.ndim(given) == 2 else items
    return items[0], items[-1]


def pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "wrap", "reflect", "symmetric"):
        unsupported("this mode of `np.pad`", "Use constant, edge, wrap, reflect or symmetric.")
    a = np.asarray(array)
    shape: Any = ()
    inner: Any = ()
    for axis in AXES[: a.ndim]:
        before, after = _pair(pad_width, axis)
        if before < 0 or after < 0:
            raise ValueError("index can't contain negative values")
        shape += (before + a.shape[axis] + after,)
        inner += (slice(before, before + a.shape[axis]),)
        if mode != "constant":
            if a.shape[axis] == 0 and shape[axis] > 0:
                raise ValueError(
                    f"can't extend empty axis {axis} using modes other than 'constant' or 'empty'"
                )
            a = tabulate(replaced(a.shape, axis, shape[axis]), _padded, a, axis, before, mode)
    if mode == "constant":
        made = blank(shape, a.dtype)
        made[inner] = a
        for axis in AXES[: a.ndim]:
            _cut(made, axis, None, inner[axis].start)[...] = _pair(constant_values, axis)[0]
            _cut(made, axis, inner[axis].stop, None)[...] = _pair(constant_values, axis)[1]
        return made
    return a


def diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Any:
    a = np.asarray(a)
    axis = axis_index(axis, a.ndim)
    if constant(n) not in AXES:
        unsupported("a difference of this order", "Give `n` from 0 to 31.")
    if prepend is not None:
        a = np.concatenate((_as_edge(prepend, a, axis), a), axis)
    if append is not None:
        a = np.concatenate((a, _as_edge(append, a, axis)), axis)
    for _ in AXES[: constant(n)]:
        later, earlier = _cut(a, axis, 1, None), _cut(a, axis, None, -1)
        a = later != earlier if a.dtype.kind == "b" else later - earlier
    return a


def _slopes(f: Any, axis: int, dx: Any, is_second_order: bool) -> Any:
    if np.ndim(dx):
        unsupported("`np.gradient` with uneven spacing", "Give one number for each axis, or use slices.")
    if f.shape[axis] < 2 + is_second_order:
        raise ValueError("Shape of array too small to calculate a numerical gradient")
    first, second, before_last, last = (
        _cut(f, axis, 0, 1),
        _cut(f, axis, 1, 2),
        _cut(f, axis, -2, -1),
        _cut(f, axis, -1, None),
    )
    middle = (_cut(f, axis, 2, None) - _cut(f, axis, None, -2)) / (2.0 * dx)
    if is_second_order:
        start = -1.5 / dx * first + 2.0 / dx * second + -0.5 / dx * _cut(f, axis, 2, 3)
        end = 0.5 / dx * _cut(f, axis, -3, -2) + -2.0 / dx * before_last + 1.5 / dx * last
    else:
        start, end = (second - first) / dx, (last - before_last) / dx
    return np.concatenate((start, middle, end), axis).astype(f.dtype)


def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    if np.asarray(f).dtype.kind == "b":
        unsupported("`np.gradient` of booleans", "Convert them with `astype(float)`.")
    f = inexact(f)
    axes = axis_tuple(axis, f.ndim)
    if len(varargs) not in (0, 1, len(axes)) or constant(edge_order) not in (1, 2):
        unsupported(
            "this form of `np.gradient`", "Give one spacing or one for each axis, and an order of 1 or 2."
        )
    slopes: Any = ()
    for at, each in enumerate(axes):
        dx = varargs[at if len(varargs) > 1 else 0] if len(varargs) else 1.0
        slopes += (_slopes(f, each, dx, constant(edge_order) == 2),)
    return slopes[0] if len(axes) == 1 else slopes


def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    y = np.asarray(y)
    axis = axis_index(axis, y.ndim)
    if x is not None and np.ndim(x) == 1:
        dx = np.diff(x).reshape(replaced((1,) * y.ndim, axis, len(x) - 1))
    elif x is not None:
        dx = np.diff(x, axis=axis - y.ndim)
    return np.sum(dx * (_cut(y, axis, 1, None) + _cut(y, axis, None, -1)) / 2.0, axis)


def _as_edge(value: Any, a: Any, axis: int) -> Any:
    return value if np.ndim(value) else np.broadcast_to(value, replaced(a.shape, axis, 1))


def flip(m: Any, axis: Any = None) -> Any:
    m = np.asarray(m)
    for each in axis_tuple(axis, m.ndim):
        m = m[(*(_WHOLE,) * each, slice(None, None, -1))]
    return m


def fliplr(m: Any) -> Any:
    return np.flip(m, 1)


def flipud(m: Any) -> Any:
    return np.flip(m, 0)


def take(a: Any, indices: Any, axis: Any = None) -> Any:
    a = np.ravel(a) if axis is None else np.asarray(a)
    axis = axis_index(0 if axis is None else axis, a.ndim)
    return a[(*(_WHOLE,) * axis, np.asarray(indices).astype(np.int64))]


def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    axis = axis_index(axis, arr.ndim)
    where: Any = ()
    for each in AXES[: arr.ndim]:
        line = np.arange(arr.shape[each]).reshape(replaced((1,) * arr.ndim, each, -1))
        where += (indices if each == axis else line,)
    return arr[where]


def fill_diagonal(a: Any, val: Any) -> None:
    if a.ndim != 2 or np.ndim(val) > 1:
        unsupported(
            "`np.fill_diagonal` beyond a matrix and a line of values", "Store to `a[i, i, i]` in a loop."
        )
    line = np.arange(min(a.shape))
    a[line, line] = val if np.ndim(val) == 0 else np.asarray(val)[line % len(val)]


def copyto(dst: Any, src: Any) -> None:
    _require_same_kind(src, dst.dtype)
    dst[...] = src


def fill(a: Any, value: Any) -> None:
    a[...] = value
