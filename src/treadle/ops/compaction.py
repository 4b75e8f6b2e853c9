"""Keeping some elements, in their order."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from treadle.lang import Array, i32, local, popcount, u32
from treadle.lang import workgroups as wg
from treadle.ops.bundles import bundle, element_of, entry, flat, in_chunks
from treadle.ops.chains import across_lanes, across_subgroups, across_tiles, new_chain, take_tile
from treadle.ops.devices import THREADS, Device, ceil_div, spans_for
from treadle.ops.gathers import gathered
from treadle.ops.inputs import LARGEST_VALUE, Items
from treadle.ops.scans import span_of
from treadle.ops.sources import Source, clamped, fetch, key_at, key_from, length_of, unchanged, upto
from treadle.runtime.creation import blank
from treadle.structured.counts import Counted, new_header


@bundle
class _Kept(NamedTuple):
    out: Any
    header: Any
    stored: Any
    """None if `out` takes the indices."""
    span: Any = None
    staged: Any = None
    """The values' type, if they pass through shared memory themselves. Otherwise their indices do."""
    key_chunk: Any = None
    """The type of what `fetch` gives for the keys, if that is short enough to be held."""
    threads: int = 1
    rows: int = 1


def _flags(source: Source, chunk: Any, keys: Any, length: Any) -> Any:
    flags = u32(0)
    for k in upto(source.width):
        if u32(chunk * source.width + k) < u32(length):
            flags |= u32(bool(key_from(source, keys[k]))) << k
    return flags


def _emit(source: Source, kept: _Kept, at: Any, index: Any) -> None:
    if kept.stored is None:
        kept.out[at] = index
    elif source.width == 1:
        kept.out[at] = kept.stored(source.values[clamped(index, source.values)])
    else:
        chunk = source.values[clamped(index // source.width, source.values)]
        kept.out[at] = kept.stored(chunk[index & (source.width - 1)])


def compact_tiles(source: Source, kept: _Kept, chain: Array[u32]) -> None:
    """A tile packs what it keeps in shared memory, so that neighbouring lanes store side by side."""
    lanes, lane, width = wg.subgroup_size(), wg.subgroup_lane(), source.width
    chunks, length, number = kept.threads * kept.rows, length_of(source), kept.staged or i32
    stage = wg.shared(number, chunks * width, zeroed=False)
    tile = take_tile(chain)
    if tile > 0 and tile * chunks * width >= length:
        return
    first = tile * chunks + wg.subgroup_id() * lanes * kept.rows + lane
    held, flags, starts = local(number, kept.rows * width), local(u32, kept.rows), local(u32, kept.rows)
    # The loads go first, since a branch in a user's function would make each wait for the one before.
    keys = local(kept.key_chunk, kept.rows) if kept.key_chunk is not None else None
    for row in range(kept.rows):
        values, fetched = fetch(source, first + row * lanes)
        for k in upto(width):
            held[row * width + k] = (first + row * lanes) * width + k if kept.staged is None else values[k]
        if keys is not None:
            keys[row] = fetched
    for row in range(kept.rows):
        chunk = first + row * lanes
        flags[row] = _flags(source, chunk, fetch(source, chunk)[1] if keys is None else keys[row], length)
    carry = u32(0)
    for row in range(kept.rows):
        before, total = across_lanes(u32(popcount(flags[row])))
        starts[row] = carry + before
        carry += total
    before, total = across_subgroups(carry, kept.threads)
    for row in range(kept.rows):
        at = before + starts[row]
        for k in upto(width):
            if flags[row] >> k & 1:
                stage[clamped(at, stage)] = held[row * width + k]
                at += 1

    def share_of(other: Any) -> Any:
        share = u32(0)
        for step in range(lane, chunks, lanes):
            chunk = other * chunks + step
            share += u32(popcount(_flags(source, chunk, fetch(source, chunk)[1], length)))
        return share

    start = i32(across_tiles(chain, tile, total, share_of))
    # Starting at a multiple of 32 gives each subgroup whole lines of memory.
    for slot in range(wg.local_id().x - (start & 31), i32(total), kept.threads):
        if slot >= 0:
            if kept.staged is None:
                _emit(source, kept, clamped(start + slot, kept.out), stage[clamped(slot, stage)])
            else:
                kept.out[clamped(start + slot, kept.out)] = stage[clamped(slot, stage)]
    if wg.local_id().x == 0 and length - tile * chunks * width <= chunks * width:
        kept.header[0] = start + i32(total)


def count_kept(source: Source, span: i32, counts: Array[i32]) -> None:
    first, stop = span_of(source, span)
    count = 0
    for i in range(first, stop):
        count += i32(bool(key_at(source, i)))
    counts[wg.group_id().x] = count


def compact_spans(source: Source, kept: _Kept, counts: Array[i32]) -> None:
    """Every element is stored, and the next overwrites one that is not kept: no branch to mispredict."""
    first, stop = span_of(source, kept.span)
    at = 0
    for earlier in range(wg.group_id().x):
        at += counts[earlier]
    end = at + counts[wg.group_id().x]
    for i in range(first, stop):
        if at >= end:
            break
        _emit(source, kept, clamped(at, kept.out), i)
        at += i32(bool(key_at(source, i)))
    if wg.group_id().x == wg.num_groups().x - 1:
        kept.header[0] = end


def tile_shape(device: Device, length: int, width: int) -> tuple[int, int]:
    """As many rows as shared memory holds, unless the input is too short to fill a GPU with such tiles."""
    room = (device.target.shared_bytes - 8 * THREADS) // (4 * width * THREADS)
    return THREADS, max(1, min(room, 2 if length < 1 << 21 else 8))


def compacted(device: Device, items: Items) -> Counted:
    by_index = not 0 < items.itemsize <= LARGEST_VALUE
    items.key_dtype("keep", "iubf")
    out = blank(items.capacity, np.int32) if by_index else items.blank_like()
    header = blank(1, np.int32) if items.capacity else new_header()
    element = element_of(out.dtype, out.shape[1:])
    kept = _Kept(in_chunks(out, element, len(out)), flat(header), None if by_index else items.stored)
    if items.capacity and device.has_workgroups:
        width = items.widest
        threads, rows = tile_shape(device, items.capacity, width)
        is_staged = items.itemsize == 4 and items.stored is unchanged
        kept = kept._replace(staged=element if is_staged else None, threads=threads, rows=rows)
        tiles, source = ceil_div(items.capacity, threads * rows * width), items.source(width)
        if width > 1:
            kept = kept._replace(key_chunk=(source.keys or source.values).element)
        entry(compact_tiles, threads).dispatch(tiles, source, kept, new_chain(tiles))
    elif items.capacity:
        spans, span = spans_for(items.capacity)
        source, counts = items.source(), blank(spans, np.int32)
        entry(count_kept, 1).dispatch(spans, source, span, counts)
        entry(compact_spans, 1).dispatch(spans, source, kept._replace(span=np.int32(span)), counts)
    return Counted(gathered(items.values, Counted(out, header)) if by_index else out, header)
