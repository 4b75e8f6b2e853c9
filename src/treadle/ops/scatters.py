"""Adding values into rows by index: atomically where the order cannot show, and else by sorting first.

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
from treadle.ops.bundles import Viewed, bundle, element_of, entry, flat, kernel
from treadle.ops.devices import THREADS, Device, ceil_div
from treadle.ops.histograms import require_bin
from treadle.ops.inputs import Items
from treadle.ops.scans import FAN, FAN_BITS, paired
from treadle.ops.sorting import group_offsets, sorted_order
from treadle.ops.sources import Source, clamped, key_at, length_of
from treadle.runtime.creation import blank
from treadle.runtime.residents import Resident


def row_for(index: Any, rows: Any) -> Any:
    """A negative index counts from the end. One that is out of range stays as it is, for the message."""
    row = index + rows if index < 0 else index
    return index if row < 0 else row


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
    """Of `count` blocks of a level from a sorted position on, and then `rest` if there is room."""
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
    """From the segment's end: what is left over at each level is the odd last node of the one above."""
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


def add_into(device: Device, index: Items, out: Resident, values: Resident) -> None:
    """The key of `index` is the row."""
    columns, number, length = math.prod(out.shape[1:]), element_of(out.dtype), index.capacity
    if not length or not columns:
        return
    key, source = index.key_dtype("index", "iu"), index.source()
    segments = _Segments(
        Viewed(values, number, (length, columns)),
        Viewed(out, number, (len(out), columns)),
        number,
        1 if columns == 1 else np.int32(columns),
    )
    has_atomics = out.dtype.itemsize == 4 or device.target.i64_atomics or not device.has_workgroups
    if out.dtype.kind != "f" and has_atomics:
        kernel(add_atomically)(source, segments)
        return
    windows = [length >> shift for shift in range(FAN_BITS, length.bit_length(), FAN_BITS)]
    partials = blank((max(sum(windows), 1), columns), out.dtype)
    offsets = group_offsets(device, index, key, len(out))
    segments = segments._replace(
        order=flat(sorted_order(device, index, key, offsets)),
        offsets=flat(offsets),
        partials=Viewed(partials, number, partials.shape),
    )
    for level, count in enumerate(windows, 1):
        described = segments._replace(out=None, level=np.int32(level))
        entry(sum_windows, THREADS).dispatch(ceil_div(count * columns, THREADS), source, described)
    entry(add_segments, THREADS).dispatch(max(ceil_div(out.size, THREADS), 1), source, segments)
