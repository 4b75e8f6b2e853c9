"""Reductions of a whole array to one value."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, TypeVar

import numpy as np

from treadle.lang import Array, i32, local
from treadle.lang import workgroups as wg
from treadle.ops.bundles import bundle, element_of, entry, in_chunks
from treadle.ops.devices import THREADS, Device, ceil_div
from treadle.ops.digits import order_for
from treadle.ops.inputs import Items
from treadle.ops.sources import Source, chunk_at, length_of, upto
from treadle.runtime.creation import blank
from treadle.runtime.kernels import Kernel
from treadle.runtime.residents import Resident

T = TypeVar("T")

_FAN_BITS = 5
_FAN = 1 << _FAN_BITS


@bundle
class _Fold(NamedTuple):
    below: Any
    """The results of the level below, or None for the values themselves."""
    above: Any
    element: Any
    shift: Any
    """Each element of this level stands for `1 << shift` values."""


@bundle
class Ends(NamedTuple):
    initial: Any
    folded: Any
    element: Any


def _as(element: Any, value: Any) -> Any:
    held = local(element, 1)
    held[0] = value
    return held[0]


def fold_blocks(source: Source, fold: _Fold) -> None:
    """The source's function is the one that combines."""
    block, length = wg.global_id().x, length_of(source)
    if length == 0 or block > (length - 1) >> fold.shift >> _FAN_BITS:
        return
    last = ((length - 1) >> fold.shift) - block * _FAN
    width = source.width if fold.below is None else 1
    held = local(fold.element, _FAN)
    for chunk in range(_FAN // width):
        loaded = chunk_at(
            source.values if fold.below is None else fold.below, block * (_FAN // width) + chunk, width
        )
        for k in upto(width):
            held[chunk * width + k] = loaded[k]
    stride = 1
    while stride < _FAN:
        for left in range(0, _FAN, 2 * stride):
            if left + stride <= last:
                held[left] = source.key(held[left], held[left + stride], *source.args)
        stride *= 2
    fold.above[block] = held[0]


def fold_ends(source: Source, ends: Ends):  # type: ignore[no-untyped-def]
    result = ends.initial
    if length_of(source) > 0:
        result = _as(ends.element, source.key(result, ends.folded[0], *source.args))
    return result


def folded_type(items: Items) -> Any:
    """Bytes load as `i32`, and stay so."""
    return (
        element_of(np.dtype(np.int32)) if items.element == element_of(np.dtype(np.uint8)) else items.element
    )


def folded(device: Device, items: Items) -> Resident:
    """An array of one: all the values in tree order. Each level takes a 32nd of the one below."""
    element, source, length = folded_type(items), items.source(device.width_for(items)), items.capacity
    below, shift = None, 0
    while True:
        length = max(ceil_div(length, _FAN), 1)
        above = blank(length, element)
        fold = _Fold(below, in_chunks(above, element, length), element, np.int32(shift))
        if items.capacity:
            entry(fold_blocks, THREADS).dispatch(ceil_div(length, THREADS), source, fold)
        if length == 1:
            return above
        below, shift = fold.above, shift + _FAN_BITS


def _require_some(values: Any) -> None:
    if len(values) == 0:
        raise ValueError("an empty array has no least or greatest element")


@functools.cache
def summing(dtype: np.dtype[Any]) -> Kernel:
    """As NumPy does, it sums integers in 64 bits."""
    wide: Any = {"f": dtype.type, "u": np.uint64}.get(dtype.kind, np.int64)

    def sum(values: Array[T]):  # type: ignore[no-untyped-def]
        total = wide(0)
        for i in range(len(values)):
            total += wide(values[i])
        return total

    return Kernel(sum, "exact", {"T": T})


@functools.cache
def extreme(dtype: np.dtype[Any], is_least: bool) -> Kernel:
    pick = min if is_least else max
    loaded: Any = np.int32 if dtype.itemsize == 1 else dtype.type
    narrowed: Any = bool if dtype.kind == "b" else dtype.type

    def extremum(values: Array[T]) -> T:
        _require_some(values)
        best = loaded(values[0])
        for i in range(len(values)):
            best = pick(best, loaded(values[i]))
        return narrowed(best)  # type: ignore[no-any-return]

    return Kernel(extremum, "exact", {"T": T})


@functools.cache
def locating(dtype: np.dtype[Any], is_least: bool) -> Kernel:
    """As in NumPy, the first NaN is both the least and the greatest."""
    ordered, is_float = order_for(dtype), dtype.kind == "f"
    top = (np.uint64 if dtype.itemsize == 8 else np.uint32)((1 << 8 * max(dtype.itemsize, 4)) - 1)

    def rank(value: Any) -> Any:
        if not is_least:
            return ~ordered(value)
        # One more takes a NaN round to zero.
        return ordered(value) + 1 if is_float else ordered(value)

    def locate(values: Array[T]) -> i32:
        _require_some(values)
        best, position = top, 0
        for i in range(len(values)):
            each = rank(values[i])
            if each < best:
                best, position = each, i
        return position

    return Kernel(locate, "exact", {"T": T})
