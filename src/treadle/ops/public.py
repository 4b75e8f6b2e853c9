"""The operations as users call them.

Each takes NumPy arrays and gives NumPy values, or takes anything resident and gives resident results with no
readback. `key`, `keep` and `combine` are plain functions, which receive `args` after the values.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from treadle.lang import Array, i32
from treadle.ops import derivatives, kernels
from treadle.ops.elements import folded_type
from treadle.ops.inputs import (
    OperationInput,
    apart_from,
    array_from,
    input_from,
    on_host,
    placed,
    size_from,
    with_count,
)
from treadle.ops.nodes import perform
from treadle.runtime import deferral, host_arrays, queue
from treadle.runtime.contents import as_contents, is_single
from treadle.runtime.creation import allocated, full, resident
from treadle.runtime.residents import adopted, storage_of
from treadle.runtime.scalars import Scalar, as_snapshot
from treadle.structured.counts import Count, Counted, counted_like, is_resident, parts


def _result(name: str, given: OperationInput, *options: Any) -> Any:
    """Performs an operation, and brings its results to where its input was."""
    if given.is_resident:
        return perform(name, given, *options)
    with placed(False):
        return on_host(perform(name, given, *options))


def _by_key(name: str, values: Any, key: Any, args: Any, kinds: str, size: int = 0) -> Any:
    """Performs an operation whose elements have keys, which must be numbers of these kinds."""
    called = "keep" if name == "compact" else "key"

    def by_key(name: str, values: Any, key: Any, args: Any) -> Any:
        given = input_from(values, key, args, called)
        return _result(name, given, given.key_dtype(called, kinds), size)

    with queue.LOCK:
        if name not in ("argsort", "histogram") and derivatives.is_differentiated(values):
            return derivatives.moved(name, by_key, values, key, args)
        return by_key(name, values, key, args)


def histogram(values: Any, bins: int, key: Any = None, *, args: Any = ()) -> Any:
    """Counts how many elements have each key in `range(bins)`, and gives an array of `bins` `u32` counts.

    `key` is a function `key(element, *args)` that gives an integer, or an array with a key for each element.
    By default each element is its own key. A key outside `range(bins)` is an `IndexError`.
    """
    return _by_key("histogram", values, key, args, "iub", size_from(bins, "bins"))


def _scan(name: str, values: Any) -> Any:
    with queue.LOCK:
        given = input_from(values)
        if given.values.dtype.names:
            raise TypeError("a scan adds numbers, vectors or rows, not structs; pass an array of one field")
        if derivatives.is_differentiated(values):
            return derivatives.scanned(functools.partial(_scan, name), values)
        return _result(name, given)


def exclusive_scan(values: Any) -> Any:
    """Gives running sums along the first axis: for each element, the sum of those before it.

    The first result is zero. The types and the rounding are those of `td.inclusive_scan`.
    """
    return _scan("exclusive_scan", values)


def inclusive_scan(values: Any) -> Any:
    """Gives running sums along the first axis: for each element, the sum of it and those before it.

    The result has the values' type, except that `u8` and `bool` give `i32`. Integers wrap. Floats are added
    in a fixed order, which gives the same bits on every tier.
    """
    return _scan("inclusive_scan", values)


def compact(values: Any, keep: Any, *, args: Any = ()) -> Any:
    """Gives the elements for which `keep` holds, in their order.

    `keep` is a function `keep(element, *args)`, or an array with a flag for each element. For resident values
    the result is a `td.CountedArray`, whose `count` stays on the device.
    """
    if keep is None:
        raise TypeError("`keep` must be a function or an array of the same length, not None")
    return _by_key("compact", values, keep, args, "iubf")


def group_by(values: Any, groups: int, key: Any = None, *, args: Any = ()) -> Any:
    """Sorts the elements stably by a key in `range(groups)`, and gives the tuple `(values, offsets)`.

    Group `g` is `values[offsets[g]:offsets[g + 1]]`, so there are `groups + 1` offsets, of type `i32`.

    `key` is a function `key(element, *args)` that gives an integer, or an array with a key for each element.
    By default each element is its own key. A key outside `range(groups)` is an `IndexError`.
    """
    return _by_key("group_by", values, key, args, "iub", size_from(groups, "groups"))


def sort_by(values: Any, key: Any = None, *, args: Any = ()) -> Any:
    """Gives the elements along the first axis, stably sorted by ascending key.

    `key` is a function `key(element, *args)` that gives one number, or an array with a key for each element.
    By default each element is its own key. The order is NumPy's: NaN comes last, and -0.0 equals 0.0.
    """
    return _by_key("sort_by", values, key, args, "iubf")


def argsort(values: Any, key: Any = None, *, args: Any = ()) -> Any:
    """Gives the `i32` indices of the elements, in the order that `td.sort_by` gives for these arguments."""
    return _by_key("argsort", values, key, args, "iubf")


def reduce(values: Any, initial: Any, combine: Any, *, args: Any = ()) -> Any:
    """Combines the elements along the first axis into one value, with `combine(left, right, *args)`.

    The elements are combined in tree order: neighbours in pairs, then those results in pairs, and so on. The
    result is `combine(initial, rest)`, where `rest` is the root of that tree, or `initial` if there are no
    elements. It has the values' type, or `i32` for `u8`.
    """
    if not callable(combine):
        raise TypeError(f"`combine` must be a function of two values, not a {type(combine).__name__}")
    with queue.LOCK:
        given = input_from(values, combine, args, "combine", as_snapshot(initial))
        return (
            derivatives.reduced(given)
            if derivatives.is_differentiated(given.values)
            else _result("reduce", given)
        )


def in_tree_order(values: Any, combine: Any, args: Any) -> Any:
    """Combines the elements of a host array that is not empty, as `reduce` does but with no initial value."""
    with queue.LOCK:
        given = input_from(values, combine, args, "combine")
        element = folded_type(given.values.dtype, given.values.shape[1:])
        return element.pack(element.flatten(on_host(_result("reduce", given))))[()]


def _scale_count(count: Count, factor: i32, header: Array[i32]) -> None:
    header[0] = count * factor  # type: ignore[assignment]


def _raveled(values: Any) -> Any:
    if values.ndim == 1:
        return values
    elements, count = parts(values)
    if count is None:
        return elements.ravel()
    header = allocated((1,), np.dtype(np.int32), is_blank=True)
    kernels.kernel(_scale_count)(count, math.prod(elements.shape[1:]), header)
    return Counted(elements.ravel(), header)


def _over_all(name: str, values: Any, kernel_for: Any, *options: bool) -> Any:
    values = adopted(values)
    array = array_from(np.asarray(values)[None] if isinstance(values, np.generic) else values, "values")
    if array.dtype.names:
        raise TypeError(f"td.{name} takes numbers, not structs; use td.reduce, or pass an array of one field")
    if options and not parts(array)[0].size:
        raise ValueError(f"td.{name} needs at least one element; use td.reduce, which has an initial value")
    with deferral.operation(name), placed(is_resident(values)):
        made = kernel_for(array.dtype, *options)(_raveled(array))
    return made if is_resident(values) else on_host(made)


def sum(values: Any) -> Any:
    """Gives the sum of the whole array.

    Floats are added pairwise in a fixed tree, which gives the same bits on every tier. Integers are added in
    64 bits, as in NumPy.
    """
    return _over_all("sum", values, kernels.summing)


def min(values: Any) -> Any:
    """Gives the least element of the whole array, or NaN if it holds one.

    An empty array is a `ValueError`.
    """
    return _over_all("min", values, kernels.extreme, True)


def max(values: Any) -> Any:
    """Gives the greatest element of the whole array, or NaN if it holds one.

    An empty array is a `ValueError`.
    """
    return _over_all("max", values, kernels.extreme, False)


def argmin(values: Any) -> Any:
    """Gives the `i32` index, in the flattened array, of the first least element or of the first NaN.

    An empty array is a `ValueError`.
    """
    return _over_all("argmin", values, kernels.locating, True)


def argmax(values: Any) -> Any:
    """Gives the `i32` index, in the flattened array, of the first greatest element or of the first NaN.

    An empty array is a `ValueError`.
    """
    return _over_all("argmax", values, kernels.locating, False)


def _index_from(given: Any) -> Any:
    is_empty_list = isinstance(given, (list, tuple)) and not given
    index = array_from(np.empty(0, np.int32) if is_empty_list else given, "index")
    if index.dtype.kind not in "iu":
        raise TypeError(f"`index` must hold integers, not {index.dtype}; to select by a mask use td.compact")
    return index


def _as_matrix(array: Any) -> Any:
    elements, count = parts(array)
    return with_count(elements.reshape(len(elements), math.prod(elements.shape[1:])), count)


def _gathered(values: Any, index: Any) -> Any:
    """Returns the rows of `values` at an index of one axis. Either may be counted."""
    row = parts(values)[0].shape[1:]
    out = allocated((len(parts(index)[0]), *row), values.dtype, is_blank=True)
    function = kernels.gatherer(values.dtype, row)
    values, rows = (values, out) if function is kernels.take else (_as_matrix(values), _as_matrix(out))
    kernels.kernel(function)(values, index, rows)
    return out


def take(values: Any, index: Any, *, axis: int | None = None) -> Any:
    """Gathers the elements of the flattened array at `index`, or with `axis=0` its rows, as `np.take` does.

    `index` is one integer or an array of them. An index out of range is an `IndexError`.
    """
    if axis not in (None, 0):
        raise ValueError(f"`axis` must be None or 0, not {axis!r}")
    values, index = adopted(values), adopted(index)
    index = index[()] if isinstance(index, np.ndarray) and not index.ndim else as_snapshot(index)
    stays = is_resident(values) or is_resident(index) or isinstance(index, Scalar)
    is_one = isinstance(index, (int, np.integer, Scalar))
    with queue.LOCK, deferral.operation("take"), placed(stays):
        values = array_from(values, "values")
        index = _index_from(full(1, index) if is_one else index)
        positions, count = parts(index)
        out = _gathered(_raveled(values) if axis is None else values, _raveled(index))
        if is_one:
            return out[0] if stays else on_host(out)[0]
        made = counted_like(
            out.reshape(positions.shape + out.shape[1:]) if positions.ndim > 1 else out, count
        )
    return made if stays else on_host(made)


def _addends(values: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    if is_resident(values):
        if values.dtype != dtype:
            raise TypeError(f"`values` holds {values.dtype} and `out` {dtype}; convert one of them first")
        return array_from(values, "values")
    if isinstance(values, Scalar) or is_single(values) or np.shape(values) == shape[1:]:
        return full(shape, values, dtype)
    return array_from(as_contents(values, dtype), "values")


def scatter_add(out: Any, index: Any, values: Any) -> None:
    """Adds each `values[i]` to `out[index[i]]`, in place. An index may repeat.

    The elements of `out` may be numbers or rows, and `values` may also be one number or row for all indices.
    The values for one element are summed pairwise in a fixed tree, in the order of the input, and that sum is
    added to the element. So floats give the same bits on every tier.
    """
    out, index, values = map(adopted, (out, index, values))
    host = None if is_resident(out) else host_arrays.view_of(out)
    if host is None and not is_resident(out):
        raise TypeError(f"`out` is changed in place, so it must be an array, not a {type(out).__name__}")
    if host is not None and not host.flags.writeable:
        raise TypeError("`out` is changed in place, but it is read-only; pass a copy, `np.array(out)`")
    target, count = parts(out if host is None else resident(host))
    memory = storage_of(target).exposed
    if memory is not None and (not memory.flags.writeable or host_arrays.overlaps_itself(memory)):
        raise TypeError(
            "`out` is changed in place, but it is read-only or a broadcast; pass `td.resident(out)`"
        )
    if count is not None:
        raise TypeError("`out` must have a fixed length, so it cannot be a counted result or an append list")
    if target.dtype.kind not in "iuf" or target.dtype.itemsize < 4:
        raise TypeError(f"`out` must hold numbers of 32 or 64 bits, not {target.dtype}; convert it first")
    stays = host is None or any(is_resident(x) or isinstance(x, (Scalar, Count)) for x in (index, values))
    with queue.LOCK, placed(stays):
        index = apart_from(_index_from(index), target)
        if index.ndim != 1:
            raise ValueError(f"`index` must have one axis, not {index.ndim}; use ravel()")
        row, given = target.shape[1:], input_from(index)
        values = apart_from(_addends(as_snapshot(values), (given.capacity, *row), target.dtype), target)
        if (other := parts(values)[0].shape[1:]) != row:
            raise ValueError(f"the rows of `values` have shape {other} and those of `out` {row}; reshape one")
        if host is None and derivatives.is_differentiated(values):
            derivatives.scatter(scatter_add, target, index, values)
            return
        given.values, given.keys = given.pair_with(values, "values"), given.values
        perform("scatter_add", given, index.dtype, len(target), target)
        if host is not None:
            np.copyto(host, on_host(target))
