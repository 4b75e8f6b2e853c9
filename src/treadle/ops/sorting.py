"""A stable radix sort from the lowest digit up. Each pass counts digits by span, scans, and moves."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from treadle.lang import Array, i32, local, u8
from treadle.lang import workgroups as wg
from treadle.ops import ranking
from treadle.ops.bundles import element_of, entry, flat, in_chunks
from treadle.ops.devices import Device, ceil_div, spans_for
from treadle.ops.digits import BITS, RADIX, Pass, fresh_digit_at, move, order_for
from treadle.ops.gathers import gathered
from treadle.ops.histograms import bin_type, counted_keys
from treadle.ops.inputs import Items, with_count
from treadle.ops.scans import offsets_from, span_of
from treadle.ops.sources import Source
from treadle.runtime.creation import blank
from treadle.runtime.residents import Resident

_LARGEST_MOVED = 16
"""In bytes. Larger values move once, after their indices are sorted."""
_ROWS = 16
_GPU_SPAN = RADIX * _ROWS
"""Short, so that neighbouring spans run together and their stores meet in the cache."""


def count_spans(source: Source, step: Pass, counts: Array[i32]) -> None:
    first, stop = span_of(source, step.span)
    private = local(i32, RADIX)
    if step.digits is None:
        for i in range(first, stop):
            private[fresh_digit_at(source, step, i)] += 1
    else:
        # With nothing that depends on them, many of these scattered loads are in flight at once.
        for i in range(first, stop):
            step.digits[i] = u8(fresh_digit_at(source, step, i))
        for i in range(first, stop):
            private[step.digits[i] & (RADIX - 1)] += 1
    for digit in range(RADIX):
        counts[digit * wg.num_groups().x + wg.group_id().x] = private[digit]


def move_spans(source: Source, step: Pass, starts: Array[i32]) -> None:
    first, stop = span_of(source, step.span)
    cursors = wg.shared(i32, RADIX, zeroed=False)
    for digit in range(RADIX):
        cursors[digit] = starts[digit * wg.num_groups().x + wg.group_id().x]
    for i in range(first, stop):
        digit = fresh_digit_at(source, step, i) if step.digits is None else step.digits[i] & (RADIX - 1)
        to = cursors[digit]
        cursors[digit] = to + 1
        move(source, step, i, to)


def _passes(
    device: Device, items: Items, key: np.dtype[Any], offsets: Resident | None, by_index: bool
) -> Resident:
    """The sorted values, or with `by_index` their indices. Two arrays take turns to hold them."""
    length = items.capacity
    bits = (
        8 * key.itemsize if offsets is None else min(max(len(offsets) - 2, 1).bit_length(), 8 * key.itemsize)
    )
    shifts = range(0, bits, BITS)
    turns = [blank(length, np.int32) if by_index else items.blank_like() for _ in shifts[:2]]
    if not length:
        return turns[0]
    element = element_of(turns[0].dtype, turns[0].shape[1:])
    step = Pass(order_for(key) if offsets is None else bin_type(key), None, None, stored=items.stored)
    if device.has_workgroups:
        room = (device.target.shared_bytes - ranking.OVERHEAD) // (4 * RADIX)
        is_roomy = room >= _ROWS and device.target.subgroup_size == ranking.TEAM
        rows, spans, span = _ROWS if is_roomy else ranking.FEWEST_ROWS, ceil_div(length, _GPU_SPAN), _GPU_SPAN
        count, place = entry(ranking.count_tiles, RADIX), entry(ranking.move_tiles, RADIX)
        is_own_key = not by_index and items.key is None and items.values.dtype.itemsize == 4
        digits = blank(ceil_div(length, 4), np.uint32) if by_index else None
        step = step._replace(word=element if is_own_key else None, has_ties=key.kind == "f", rows=rows)
    else:
        (spans, span), count, place = spans_for(length), entry(count_spans, 1), entry(move_spans, 1)
        digits = blank(length, np.uint8) if by_index else None
    step = step._replace(span=np.int32(span), digits=None if digits is None else flat(digits))
    counts = blank(RADIX * spans, np.int32)
    for turn, shift in enumerate(shifts):
        out = turns[turn % 2]
        step = step._replace(shift=np.uint32(shift))
        source = items.source()
        wide = source if by_index else items.source(device.width_for(items))
        count.dispatch(spans, wide, step._replace(offsets=None if offsets is None else flat(offsets)), counts)
        place.dispatch(
            spans, source, step._replace(out=in_chunks(out, element, length)), offsets_from(device, counts)
        )
        if by_index:
            step = step._replace(order=flat(out))
        else:
            items = replace(items, values=out)
    return out


def sorted_order(
    device: Device, items: Items, key: np.dtype[Any], offsets: Resident | None = None
) -> Resident:
    """With the `offsets` of groups that the keys name, it sorts by only as many digits as those have."""
    return _passes(device, items, key, offsets, by_index=True)


def sorted_values(
    device: Device, items: Items, key: np.dtype[Any], offsets: Resident | None = None
) -> Resident:
    if items.keys is None and 0 < items.itemsize <= _LARGEST_MOVED:
        return _passes(device, items, key, offsets, by_index=False)
    return gathered(items.values, with_count(sorted_order(device, items, key, offsets), items.count))


def group_offsets(device: Device, items: Items, key: np.dtype[Any], groups: int) -> Resident:
    return offsets_from(device, counted_keys(device, items, key, groups, spare=1))
