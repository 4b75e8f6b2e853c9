"""The graphs of `sum`, `reduce` and `histogram`, and their tasks."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask import delayed

import treadle as td
from treadle.backends.registry import HOST
from treadle.dask import trees
from treadle.ops.public import in_tree_order
from treadle.runtime.pickling import WithSource

_FAN_IN = 32

Chunk = np.ndarray[Any, Any]


def sum(values: da.Array) -> da.Array:
    """Gives the sum of a whole Dask array as a lazy Dask array, with the bits that `td.sum` would give."""
    values = _by_rows(values, "sum")
    return _folded(values, np.ravel, math.prod(values.shape[1:]), td.sum, td.sum)


def reduce(values: da.Array, initial: Any, combine: Any, *, args: Any = ()) -> da.Array:
    """Combines the elements along a Dask array's first axis, and gives a lazy Dask array.

    The arguments are those of `td.reduce`, and so are the result's bits, whatever the chunks.
    """
    fold = functools.partial(in_tree_order, combine=combine, args=args)
    finish = functools.partial(td.reduce, initial=initial, combine=combine, args=args)
    return _folded(_by_rows(values, "reduce"), np.asanyarray, 1, fold, finish)


def histogram(values: da.Array, bins: int, key: Any = None, *, args: Any = ()) -> da.Array:
    """Counts how many elements of a Dask array have each key, and gives a lazy Dask array of `u32`.

    The arguments are those of `td.histogram`, so `key` may be a function or an array of the same length. A
    count that does not fit a `u32` is an `OverflowError`.
    """
    values = _by_rows(values, "histogram")
    if key is not None and not callable(key):
        keys = da.asarray(key)
        if keys.ndim != 1 or abs(keys.shape[0] - values.shape[0]) > 0:
            raise ValueError(f"`key` has shape {keys.shape}, and needs one element for each of the values")
        values, key = keys, None
    count = functools.partial(td.histogram, bins=bins, key=key, args=args)
    empty, shipped = _tried(count, values), _shipped(count)
    counts = [delayed(_count)(shipped, chunk) for chunk in values.to_delayed().ravel()]
    return da.from_delayed(_gathered(counts, delayed(_add_counts)), empty.shape, empty.dtype)


def _by_rows(values: Any, name: str) -> da.Array:
    """Rechunks the array to have whole rows in each chunk, so that a chunk's elements are neighbours."""
    if not isinstance(values, da.Array):
        raise TypeError(
            f"treadle.dask.{name} takes a Dask array, not a {type(values).__name__}; use td.{name}, "
            "or make one with dask.array.from_array"
        )
    if values.ndim == 0:
        return values[None]
    if any(map(math.isnan, values.shape[1:])):
        raise ValueError("the length of the rows is unknown; call compute_chunk_sizes() on the array first")
    if max(values.numblocks[1:], default=1) == 1:
        return values
    first = {0: "auto"} if values.size > 0 else {}
    return values.rechunk(dict.fromkeys(range(1, values.ndim), -1) | first)


def _tried(operation: Callable[[Chunk], Any], values: da.Array) -> Chunk:
    """Runs an operation on no elements, which gives its result's type and raises what any task would."""
    with td.using(prefer=[HOST.name]):
        return np.asarray(operation(np.empty((0, *values.shape[1:]), values.dtype)))


def _shipped(value: Any) -> Any:
    return delayed(WithSource(value), traverse=False)


def _gathered(parts: Sequence[Any], join: Callable[..., Any]) -> Any:
    while True:
        parts = [join(*parts[start : start + _FAN_IN]) for start in range(0, len(parts), _FAN_IN)]
        if len(parts) == 1:
            return parts[0]


def _folded(
    values: da.Array, elements_of: Any, per_row: int, fold: trees.Fold, finish: Callable[[Chunk], Any]
) -> da.Array:
    empty = _tried(finish, values)
    chunks, shipped = values.to_delayed().ravel(), _shipped((elements_of, fold, finish))
    lengths = [
        delayed(len)(chunk) if math.isnan(length) else length
        for chunk, length in zip(chunks, values.chunks[0], strict=True)
    ]
    if math.isnan(values.shape[0]):
        known = delayed(_starts)(lengths)
        starts = [known[position] for position in range(len(chunks))]
    else:
        starts = _starts(lengths)
    parts = [
        delayed(_nodes)(shipped, chunk, start, per_row) for chunk, start in zip(chunks, starts, strict=True)
    ]
    nodes = _gathered(parts, functools.partial(delayed(_merge), shipped))
    return da.from_delayed(delayed(_finish)(shipped, nodes, empty), empty.shape, empty.dtype)


def _starts(lengths: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(map(operator.index, lengths[:-1]), initial=0))


def _nodes(shipped: WithSource, chunk: Chunk, row: int, per_row: int) -> list[trees.Subtree]:
    elements_of, fold, _ = shipped.value
    return trees.nodes_of(elements_of(chunk), row * per_row, fold)


def _merge(shipped: WithSource, *parts: list[trees.Subtree]) -> list[trees.Subtree]:
    return trees.merged(itertools.chain(*parts), shipped.value[1])


def _finish(shipped: WithSource, nodes: list[trees.Subtree], empty: Chunk) -> Any:
    _, fold, finish = shipped.value
    return np.asarray(finish(np.stack([trees.root_of(nodes, fold)])) if nodes else empty)[()]


def _count(shipped: WithSource, chunk: Chunk) -> Any:
    return shipped.value(chunk)


def _add_counts(*parts: Chunk) -> Chunk:
    total = np.asarray(np.sum(parts, axis=0, dtype=np.uint64))
    if total.max(initial=0) > np.iinfo(np.uint32).max:
        raise OverflowError("a bin has more elements than a u32 can count; take histograms of parts")
    return total.astype(np.uint32)
