"""`td.compact`: keeps some elements in their order, by tiles on a GPU and by spans on the CPU."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from treadle.lang import Array, i32, local, popcount, u32
from treadle.lang import workgroups as wg
from treadle.lang.bundles import AnyType, bundle
from treadle.ops.algorithms.lookback import (
    across_lanes,
    across_subgroups,
    across_tiles,
    new_chain,
    rows_for,
    take_tile,
)
from treadle.ops.algorithms.passes import THREADS, Dense, Passes, ceil_div, passed, spans_for
from treadle.ops.algorithms.scans import sum_before, sum_spans
from treadle.ops.algorithms.sources import (
    Items,
    Source,
    chunk_at,
    clamped,
    key_at,
    key_from,
    keys_at,
    length_of,
    span_of,
    upto,
)
from treadle.ops.elements import LARGEST_VALUE


@bundle
class _Kept(NamedTuple):
    out: Any
    header: Any
    by_index: bool
    """Whether `out` takes the elements' indices."""
    span: Any = None
    chunk: Any = None
    """The type of a chunk of values, if it is short enough to be held while the tile looks back."""
    rows: int = 1


def _flags(source: Source, chunk: Any, keys: Any, length: Any) -> Any:
    flags = u32(0)
    for k in upto(source.width):
        if u32(chunk * source.width + k) < u32(length):
            flags |= u32(bool(key_from(source, keys[k]))) << k
    return flags


def _emit(source: Source, kept: _Kept, at: Any, index: Any) -> None:
    """Stores an element or its index, from a source whose width is 1."""
    kept.out[clamped(at, kept.out)] = index if kept.by_index else source.values[clamped(index, source.values)]


def compact_tiles(source: Source, kept: _Kept, chain: Array[u32]) -> None:
    lanes, lane, width = wg.subgroup_size(), wg.subgroup_lane(), source.width
    chunks, length = THREADS * kept.rows, length_of(source)
    tile = take_tile(chain)
    if tile > 0 and tile * chunks * width >= length:
        return
    first = tile * chunks + wg.subgroup_id() * lanes * kept.rows + lane
    # The loads go first, since a branch in a user's function would make each wait for the one before.
    held = None if kept.chunk is None else local(kept.chunk, kept.rows)
    if held is not None:
        for row in range(kept.rows):
            held[row] = chunk_at(source.values, first + row * lanes, width)
    places, carry = local(u32, kept.rows), u32(0)
    for row in range(kept.rows):
        chunk = first + row * lanes
        keys = held[row] if held is not None and source.keys is None else keys_at(source, chunk)
        flags = _flags(source, chunk, keys, length)
        before, total = across_lanes(u32(popcount(flags)))
        places[row] = (carry + before) << width | flags
        carry += total

    def share_of(other: Any) -> Any:
        share = u32(0)
        for step in range(lane, chunks, lanes):
            chunk = other * chunks + step
            share += u32(popcount(_flags(source, chunk, keys_at(source, chunk), length)))
        return share

    before, total = across_subgroups(carry)
    start = across_tiles(chain, tile, total, share_of)
    for row in range(kept.rows):
        at = start + before + (places[row] >> width)
        for k in upto(width):
            if places[row] >> k & 1:
                if held is None:
                    _emit(source, kept, at, first + row * lanes)
                else:
                    kept.out[clamped(at, kept.out)] = held[row][k]
                at += 1
    if wg.local_id().x == 0 and length - tile * chunks * width <= chunks * width:
        kept.header[0] = i32(start + total)


def _as_count(key: Any) -> Any:
    return i32(bool(key))


def compact_spans(source: Source, kept: _Kept, counts: AnyType) -> None:
    """Stores every element, and lets the next overwrite one that is not kept, which needs no branch."""
    first, stop = span_of(source, kept.span)
    at = sum_before(counts, 0)
    end = min(stop if counts is None else at + counts[wg.group_id().x], len(kept.out))
    for i in range(first, min(stop, len(source.values))):
        if not 0 <= at < end:
            break
        # A load after the store might have to wait for the store's address.
        count, item = _as_count(key_at(source, i)), i if kept.by_index else source.values[i]
        kept.out[at] = item
        at += count
    if wg.group_id().x == wg.num_groups().x - 1:
        kept.header[0] = at


def compact(passes: Passes, items: Items, out: Dense, header: Dense) -> None:
    """Adds the passes of a compaction. With no elements at all, `header` keeps its first zero."""
    length, by_index = items.capacity, not 0 < items.itemsize <= LARGEST_VALUE
    if not length:
        return
    to = passes.blank((length,), np.int32) if by_index else out
    kept = _Kept(to.rows(), header, by_index)
    if passes.target.workgroups:
        source, rows = items.source(items.widest), rows_for(length)
        kept = kept._replace(chunk=source.values.type.element if source.width > 1 else None, rows=rows)
        tiles = ceil_div(length, THREADS * rows * source.width)
        passes.dispatch(compact_tiles, THREADS, tiles, source, kept, new_chain(passes, tiles))
    else:
        (spans, span), source, counts = spans_for(length), items.source(), None
        if spans > 1:
            counts = passes.blank((spans,), np.int32)
            passes.dispatch(sum_spans, 1, spans, source, passed(span), _as_count, counts)
        passes.dispatch(compact_spans, 1, spans, source, kept._replace(span=passed(span)), counts)
    if by_index:
        passes.gather(items.values, to, header, out)
