"""A stable radix sort from the lowest digit up. Each pass counts digits by span, scans, and moves."""

from __future__ import annotations

import numpy as np

from treadle.ops.algorithms import radix
from treadle.ops.algorithms.histograms import bin_type, histogram
from treadle.ops.algorithms.passes import Dense, Passes, ceil_div, passed, spans_for, takes_large_tiles
from treadle.ops.algorithms.radix import BITS, RADIX, RadixPass
from treadle.ops.algorithms.scans import scan
from treadle.ops.algorithms.sources import Items
from treadle.ops.elements import element_of, order_for

_LARGEST_MOVED = 16
"""The most bytes of a value that moves in each pass. Larger ones move once, after their indices."""
_ROWS = 16
"""A GPU's span has this many elements for each invocation. It is short, so that neighbouring spans run
together and their stores meet in the cache."""


def _sort(passes: Passes, items: Items, out: Dense, offsets: Dense | None, by_index: bool) -> None:
    """Leaves the sorted values in `out`, or with `by_index` their indices.

    With the `offsets` of the groups that the keys name, it sorts by only as many digits as those need.
    """
    length, key, target = items.capacity, items.key, passes.target
    if not length:
        return
    bits = 8 * key.itemsize
    if offsets:
        bits = min(max(offsets.size - 2, 1).bit_length(), bits)
    shifts = range(0, bits, BITS)
    step = RadixPass(bin_type(key) if offsets else order_for(key), None, None, 8 * key.itemsize - BITS)
    if target.workgroups:
        room = (target.shared_bytes - radix.OVERHEAD) // (4 * RADIX)
        most = 2 * _ROWS if room >= 2 * _ROWS and takes_large_tiles(length, target) else _ROWS
        rows = most if room >= most and target.subgroup_size == radix.TEAM else radix.FEWEST_ROWS
        spans, span = ceil_div(length, RADIX * most), RADIX * most
        count, place, threads = radix.count_tiles, radix.move_tiles, RADIX
        is_own_key = not by_index and items.function is None and out.dtype.itemsize == 4
        digits = passes.blank((ceil_div(length, 4),), np.uint32) if by_index else None
        word = element_of(out.dtype) if is_own_key else None
        step = step._replace(word=word, has_ties=key.kind == "f", rows=rows)
    else:
        (spans, span), count, place, threads = spans_for(length), radix.count_spans, radix.move_spans, 1
        digits = passes.blank((length,), np.uint8) if by_index else None
    step = step._replace(span=passed(span), digits=digits)
    counts = passes.blank((RADIX * spans,), np.int32)
    # Two arrays take turns to be the destination, in such a way that the last pass writes `out`.
    turns = [out, passes.blank(out.shape, out.dtype)] if len(shifts) > 1 else [out]
    for remaining, shift in zip(reversed(range(len(shifts))), shifts, strict=True):
        to, step = turns[remaining % 2], step._replace(shift=passed(shift, np.uint32))
        wide = items.source(items.widest if target.workgroups and not by_index else 1)
        passes.dispatch(count, threads, spans, wide, step._replace(offsets=offsets), counts)
        scan(passes, Items(counts), starts := passes.blank(counts.shape, np.int32))
        passes.dispatch(place, threads, spans, items.source(), step._replace(out=to.rows()), starts)
        if by_index:
            step = step._replace(order=to)
        else:
            items = items._replace(values=to)


def argsort(passes: Passes, items: Items, out: Dense, offsets: Dense | None = None) -> None:
    _sort(passes, items, out, offsets, by_index=True)


def sort_by(passes: Passes, items: Items, out: Dense, offsets: Dense | None = None) -> None:
    if items.keys is None and 0 < items.itemsize <= _LARGEST_MOVED:
        _sort(passes, items, out, offsets, by_index=False)
    else:
        argsort(passes, items, order := passes.blank((items.capacity,), np.int32), offsets)
        passes.gather(items.values, order, items.header, out)


def find_offsets(passes: Passes, items: Items, offsets: Dense) -> None:
    """Stores where each group starts, and then where the last one ends."""
    histogram(passes, items, counts := passes.zeros(offsets.shape, np.uint32), bins=offsets.size - 1)
    scan(passes, Items(counts), offsets)


def group_by(passes: Passes, items: Items, out: Dense, offsets: Dense) -> None:
    find_offsets(passes, items, offsets)
    sort_by(passes, items, out, offsets)
