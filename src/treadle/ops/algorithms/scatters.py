"""`td.scatter_add`: adds atomically where the order cannot show, and otherwise sorts by row first.

After sorting, each row's values are a segment. Its tree is summed in blocks of `FAN ** level` values, counted
from its start. No two whole blocks of one level start in the same window of that length, so each is kept
under its window's number, and one long segment is summed by as many invocations as many short ones.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from treadle.lang import local
from treadle.lang import workgroups as wg
from treadle.lang.bundles import bundle
from treadle.ops.algorithms.histograms import require_bin
from treadle.ops.algorithms.passes import THREADS, Dense, Passes, ceil_div, passed
from treadle.ops.algorithms.scans import FAN, FAN_BITS, paired
from treadle.ops.algorithms.sorting import argsort, find_offsets
from treadle.ops.algorithms.sources import Items, Source, clamped, key_at, length_of
from treadle.ops.elements import element_of
from treadle.symbolic import maximum


@bundle
class _Segments(NamedTuple):
    values: Any
    out: Any
    number: Any
    columns: Any
    order: Any = None
    offsets: Any = None
    partials: Any = None
    """A row for each window of each level from 1 up."""
    level: Any = None


def add_atomically(index: Source, segments: _Segments) -> None:
    for i in range(length_of(index)):
        for j in range(segments.columns):
            row = key_at(index, i)
            require_bin(0 <= row < len(segments.out), row, len(segments.out))
            segments.out[row, j] += segments.values[i, j]


def _level_start(index: Source, level: Any) -> Any:
    start = 0
    for lower in range(1, level):
        start += index.capacity >> FAN_BITS * lower
    return start


def _block_sum(
    index: Source, segments: _Segments, level: Any, first: Any, count: Any, column: Any, rest: Any
) -> Any:
    """Sums `count` blocks of a level, from a sorted position on, followed by `rest` if there is room."""
    held = local(segments.number, FAN)
    start = _level_start(index, level) + (first >> FAN_BITS * level)
    for k in range(FAN):
        held[k] = rest if k == count else -segments.number(0)
        if k < count:
            if level == 0:
                source = clamped(segments.order[clamped(first + k, segments.order)], segments.values)
                held[k] = segments.values[source, column]
            else:
                held[k] = segments.partials[clamped(start + k, segments.partials), column]
    return paired(segments.number, held)[FAN - 1]


def sum_windows(index: Source, segments: _Segments) -> None:
    window, column = wg.global_id().x // segments.columns, wg.global_id().x % segments.columns
    shift, offsets = FAN_BITS * segments.level, segments.offsets
    if window >= length_of(index) >> shift:
        return
    last = ((window + 1) << shift) - 1
    row = key_at(index, clamped(segments.order[clamped(last, segments.order)], index.values))
    start, stop = offsets[clamped(row, offsets)], offsets[clamped(row + 1, offsets)]
    first = start + ((last - start) >> shift << shift)
    if (stop - first) >> shift > 0:
        total = _block_sum(index, segments, segments.level - 1, first, FAN, column, segments.number(0))
        segments.partials[
            clamped(_level_start(index, segments.level) + window, segments.partials), column
        ] = total


def add_segments(index: Source, segments: _Segments) -> None:
    """Works back from a segment's end, since what is left over at one level is the last node of the next."""
    row, column = wg.global_id().x // segments.columns, wg.global_id().x % segments.columns
    if row >= len(segments.out):
        return
    first = segments.offsets[row + 1]
    blocks = first - segments.offsets[row]
    if blocks <= 0:
        return
    total, level = -segments.number(0), 0
    while blocks > 0:
        count = blocks & (FAN - 1)
        first -= count << FAN_BITS * level
        total = _block_sum(index, segments, level, first, count, column, total)
        blocks, level = blocks >> FAN_BITS, level + 1
    segments.out[row, column] += total


def scatter_add(passes: Passes, items: Items, out: Dense) -> None:
    """The key of each value is the row of `out` that it is added to."""
    columns, number, length = math.prod(out.shape[1:]), element_of(out.dtype), items.capacity
    rows, target = out.shape[0], passes.target
    if not length or not columns:
        return
    assert items.keys
    key = items.key if items.key.itemsize > 1 else np.dtype(np.int32)
    index = Items(items.keys, header=items.header, key=key, rows=passed(rows) if key.kind == "i" else None)
    source = index.source()
    segments = _Segments(items.values.matrix(), out.matrix(), number, 1 if columns == 1 else passed(columns))
    if out.dtype.kind != "f" and (out.dtype.itemsize == 4 or target.i64_atomics):
        passes.call(add_atomically, source, segments)
        return
    windows = [length >> shift for shift in range(FAN_BITS, length.bit_length(), FAN_BITS)]
    find_offsets(passes, index, offsets := passes.blank((rows + 1,), np.int32))
    argsort(passes, index, order := passes.blank((length,), np.int32), offsets)
    partials = passes.blank((maximum(sum(windows), 1), columns), out.dtype)
    segments = segments._replace(order=order, offsets=offsets, partials=partials.matrix())
    for level, count in enumerate(windows, 1):
        described = segments._replace(out=None, level=passed(level))
        passes.dispatch(sum_windows, THREADS, ceil_div(count * columns, THREADS), source, described)
    passes.dispatch(add_segments, THREADS, maximum(ceil_div(out.size, THREADS), 1), source, segments)
