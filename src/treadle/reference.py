"""The operations as short sequential Python: the definition that every tier is tested against.

Each takes anything that NumPy can make an array of, and gives NumPy values.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.lang.types import NumberType
from treadle.ops.elements import element_of, is_passed_by_value
from treadle.ops.functions import as_argument
from treadle.runtime.contents import natural_dtype
from treadle.runtime.host_arrays import view_of

__all__ = ["argmax", "argmin", "argsort", "compact", "exclusive_scan", "group_by", "histogram"]
__all__ += ["inclusive_scan", "max", "min", "reduce", "scatter_add", "sort_by", "sum", "take"]

_quiet = np.errstate(all="ignore")
"""As a decorator, it lets integers wrap and floats overflow with no warning, as they do in a kernel."""


def _array(values: Any) -> Any:
    if isinstance(values, (list, tuple, range)):
        return np.asarray(values, natural_dtype(values))
    return np.asarray(values if isinstance(values, np.ndarray) else _viewed(values))


def _viewed(values: Any) -> Any:
    """NumPy would take bytes for a string, and what has only DLPack for one object."""
    return values if (view := view_of(values)) is None else view


def _loaded(values: Any) -> list[Any]:
    """The elements as a function sees them: vectors with swizzles, structs as their class, bytes as i32."""
    if values.dtype == np.uint8:
        return list(values.astype(np.int32))
    if not is_passed_by_value(values.dtype, values.shape[1:]):
        return list(values)
    element = element_of(values.dtype, values.shape[1:])
    if isinstance(element, NumberType):
        return list(values)
    return [element.build(element.flatten(value)) for value in values]


def _given(args: Sequence[Any], values: Any) -> list[Any]:
    """Beside a 64-bit array a Python number stays one, so that it takes the width of what it meets."""
    given = list(map(_read, args))
    if any(isinstance(each, np.ndarray) and each.itemsize == 8 for each in given):
        return given
    return [as_argument(each, values.dtype) for each in given]


def _read(given: Any) -> Any:
    return given.read() if hasattr(given, "read") else given


def _keys(values: Any, key: Any, args: Sequence[Any]) -> list[Any]:
    if callable(key):
        given = _given(args, values)
        return [key(value, *given) for value in _loaded(values)]
    keys = values if key is None else _array(key)
    if len(keys) != len(values):
        raise ValueError(f"there are {len(keys):,} keys for {len(values):,} values; give one for each")
    return list(keys)


def _tree(items: Sequence[Any], combine: Callable[[Any, Any], Any] = operator.add) -> Any:
    while len(items) > 1:
        items = [*map(combine, items[0::2], items[1::2]), *items[len(items) & ~1 :]]
    return items[0]


@_quiet
def histogram(values: Any, bins: int, key: Any = None, *, args: Sequence[Any] = ()) -> Any:
    """Counts the elements that have each key, in plain Python. It defines `td.histogram`."""
    counts = np.zeros(bins, np.uint32)
    for each in map(int, _keys(_array(values), key, args)):
        if not 0 <= each < bins:
            raise IndexError(f"the key {each} is outside range({bins})")
        counts[each] += 1
    return counts


@_quiet
def inclusive_scan(values: Any) -> Any:
    """Gives the running sums that include each element, in plain Python. It defines `td.inclusive_scan`.

    A prefix is split into one block for each binary digit of its length, the largest first. Each block is
    summed in tree order, and the blocks' sums are added from left to right.
    """
    values = _array(values)
    out = values.astype(np.int32 if values.dtype.itemsize == 1 else values.dtype)
    blocks: list[Any] = []
    for length, value in enumerate(out.copy(), 1):
        blocks.append(value)
        for _ in range((length & -length).bit_length() - 1):
            blocks[-2:] = [blocks[-2] + blocks[-1]]
        out[length - 1] = functools.reduce(operator.add, blocks)
    return out


def exclusive_scan(values: Any) -> Any:
    """Gives the running sums that leave each element out, in plain Python. It defines `td.exclusive_scan`."""
    sums = inclusive_scan(values)
    return np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])


@_quiet
def compact(values: Any, keep: Any, *, args: Sequence[Any] = ()) -> Any:
    """Gives the elements for which `keep` holds, in plain Python. It defines `td.compact`."""
    values = _array(values)
    return values[[i for i, is_kept in enumerate(_keys(values, keep, args)) if is_kept]]


@_quiet
def argsort(values: Any, key: Any = None, *, args: Sequence[Any] = ()) -> Any:
    """Gives the indices that sort the elements by key, in plain Python. It defines `td.argsort`."""
    ranks = [(True, 0) if each != each else (False, each) for each in _keys(_array(values), key, args)]
    return np.array(sorted(range(len(ranks)), key=ranks.__getitem__), np.int32)


def sort_by(values: Any, key: Any = None, *, args: Sequence[Any] = ()) -> Any:
    """Sorts the elements stably by key, in plain Python. It defines `td.sort_by`."""
    values = _array(values)
    return values[argsort(values, key, args=args)]


def group_by(values: Any, groups: int, key: Any = None, *, args: Sequence[Any] = ()) -> tuple[Any, Any]:
    """Gives the elements sorted by key and each group's offset, in plain Python. It defines `td.group_by`."""
    offsets = itertools.accumulate(histogram(values, groups, key, args=args).tolist(), initial=0)
    return sort_by(values, key, args=args), np.array(list(offsets), np.int32)


@_quiet
def reduce(values: Any, initial: Any, combine: Any, *, args: Sequence[Any] = (), order: str = "left") -> Any:
    """Combines the elements from left to right, starting from `initial`, in plain Python.

    With `order="tree"` it combines them in tree order instead, and defines `td.reduce`.
    """
    if order not in ("left", "tree"):
        raise ValueError(f'`order` must be "left" or "tree", not {order!r}')
    values = _array(values)
    items, given = _loaded(values), _given(args, values)
    dtype = np.dtype(np.int32) if values.dtype == np.uint8 else values.dtype
    element = element_of(dtype, values.shape[1:])

    def typed(value: Any) -> Any:
        if not dtype.names:
            value = np.broadcast_to(np.asarray(value).astype(dtype), element.shape)
        return element.build(element.flatten(value))

    def combined(left: Any, right: Any) -> Any:
        return typed(combine(left, right, *given))

    if order == "tree" and items:
        items = [_tree(items, combined)]
    return functools.reduce(combined, items, typed(_read(initial)))


@_quiet
def sum(values: Any) -> Any:
    """Sums the whole array in tree order, in plain Python. It defines `td.sum`."""
    values = _array(values).ravel()
    wide = {"f": values.dtype.type, "u": np.uint64}.get(values.dtype.kind, np.int64)
    return wide(0) + _tree(list(values.astype(wide))) if len(values) else wide(0)


def _first_best(values: Any, beats: Callable[[Any, Any], Any]) -> Any:
    values, best = _array(values).ravel(), 0
    if not len(values):
        raise ValueError("an empty array has no least or greatest element")
    for i, value in enumerate(values):
        if value != value:
            return np.int32(i)
        best = i if beats(value, values[best]) else best
    return np.int32(best)


def argmin(values: Any) -> Any:
    """Finds the first least element or the first NaN, in plain Python. It defines `td.argmin`."""
    return _first_best(values, operator.lt)


def argmax(values: Any) -> Any:
    """Finds the first greatest element or the first NaN, in plain Python. It defines `td.argmax`."""
    return _first_best(values, operator.gt)


def min(values: Any) -> Any:
    """Gives the least element or NaN, in plain Python. It defines `td.min`."""
    return _array(values).ravel()[argmin(values)]


def max(values: Any) -> Any:
    """Gives the greatest element or NaN, in plain Python. It defines `td.max`."""
    return _array(values).ravel()[argmax(values)]


def take(values: Any, index: Any, *, axis: int | None = None) -> Any:
    """Gathers the elements or rows at `index`, in plain Python. It defines `td.take`."""
    values, index = _array(values), np.asarray(_viewed(_read(index)), np.int64)
    rows = values.ravel() if axis is None else values
    return np.array([rows[k] for k in index.flat], rows.dtype).reshape(index.shape + rows.shape[1:])[()]


@_quiet
def scatter_add(out: Any, index: Any, values: Any) -> None:
    """Adds each `values[i]` to `out[index[i]]`, in plain Python. It defines `td.scatter_add`."""
    if hasattr(out, "read"):
        raise TypeError("the reference adds to `out` on the host; pass `out.read()`")
    out, index = _viewed(out), _array(index)
    values = np.broadcast_to(np.asarray(_viewed(_read(values)), out.dtype), (len(index), *out.shape[1:]))
    segments: dict[int, list[Any]] = {}
    for k, value in zip(index, values, strict=True):
        segments.setdefault(range(len(out))[k], []).append(value)
    for row, addends in segments.items():
        out[row] = out[row] + _tree(addends)
