"""Prefix sums: in one pass for integers on a GPU, by spans on the CPU, and as a tree if the order matters."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from treadle.lang import Array, i32, local, u32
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
from treadle.ops.algorithms.passes import (
    THREADS,
    Dense,
    Passes,
    ceil_div,
    passed,
    spans_for,
    takes_large_tiles,
    unproved,
)
from treadle.ops.algorithms.sources import Items, Source, chunk_at, clamped, key_at, length_of, span_of, upto
from treadle.ops.elements import element_of

T = TypeVar("T")

FAN_BITS = 4
FAN = 1 << FAN_BITS
"""How many neighbours one invocation takes at each level of a tree."""


def _sum_of(chunk: Any) -> Any:
    return u32(chunk[0]) + u32(chunk[1]) + u32(chunk[2]) + u32(chunk[3])


def scan_tiles(
    source: Source, out: AnyType, number: AnyType, is_inclusive: AnyType, rows: AnyType, chain: Array[u32]
) -> None:
    """Scans one tile, `rows` chunks to an invocation. It sums past the count too, which does no harm."""
    lanes, lane, chunks = wg.subgroup_size(), wg.subgroup_lane(), THREADS * rows
    tile = take_tile(chain)
    if tile * chunks * 4 >= length_of(source):
        return
    first = tile * chunks + wg.subgroup_id() * lanes * rows + lane
    held = local(u32, 4 * rows)
    for row in range(rows):
        loaded = chunk_at(source.values, first + row * lanes, 4)
        for k in upto(4):
            held[4 * row + k] = u32(loaded[k])
    carry = u32(0)
    for row in range(rows):
        before, total = across_lanes(
            held[4 * row] + held[4 * row + 1] + held[4 * row + 2] + held[4 * row + 3]
        )
        running = carry + before
        for k in upto(4):
            after = running + held[4 * row + k]
            held[4 * row + k] = after if is_inclusive else running
            running = after
        carry += total

    def share_of(other: Any) -> Any:
        share = u32(0)
        for chunk in range(lane, chunks, lanes):
            share += _sum_of(chunk_at(source.values, other * chunks + chunk, 4))
        return share

    before, total = across_subgroups(carry)
    before += across_tiles(chain, tile, total, share_of)
    for row in range(rows):
        if 0 <= first + row * lanes < len(out):
            a, b, c, d = held[4 * row], held[4 * row + 1], held[4 * row + 2], held[4 * row + 3]
            chunk = [number(before + a), number(before + b), number(before + c), number(before + d)]
            out[first + row * lanes] = chunk


def _scan_chained(passes: Passes, items: Items, out: Dense, is_inclusive: bool) -> None:
    rows = rows_for(items.capacity) * (2 if takes_large_tiles(items.capacity, passes.target) else 1)
    tiles = ceil_div(items.capacity, 4 * THREADS * rows)
    output = out.flat(4), element_of(out.dtype), is_inclusive
    passes.dispatch(scan_tiles, THREADS, tiles, items.source(4), *output, rows, new_chain(passes, tiles))


def sum_spans(source: Source, span: i32, term: Callable[[Any], Any], sums: Array[T]) -> None:
    first, stop = span_of(source, span)
    total = T(0)  # type: ignore[misc]
    for i in range(first, stop):
        total += term(key_at(source, i))
    sums[wg.group_id().x] = total


def sum_before(sums: Any, total: Any) -> Any:
    """Adds the sums of the spans before this workgroup's. `sums` is None if there is only one span."""
    if sums is not None:
        for earlier in range(wg.group_id().x):
            total += sums[earlier]
    return total


def scan_spans(source: Source, span: i32, is_inclusive: AnyType, sums: AnyType, out: Array[T]) -> None:
    first, stop = span_of(source, span)
    running = sum_before(sums, T(0))  # type: ignore[misc]
    for i in range(first, stop):
        after = running + T(source.values[i])  # type: ignore[operator]
        out[i] = after if is_inclusive else running
        running = after


def _scan_in_spans(passes: Passes, items: Items, out: Dense, is_inclusive: bool) -> None:
    (spans, span), source, sums = spans_for(items.capacity), items.source(), None
    if spans > 1:
        sums = passes.blank((spans,), out.dtype)
        passes.dispatch(sum_spans, 1, spans - 1, source, passed(span), element_of(out.dtype), sums)
    passes.dispatch(scan_spans, 1, spans, source, passed(span), is_inclusive, sums, out)


@bundle
class _Level(NamedTuple):
    """One level of the tree: rows of `columns` numbers, in chunks of `width` if there is only one column."""

    values: Any
    above: Any
    """A row for each whole block and one more: first the blocks' sums, and later their exclusive scan."""
    out: Any
    number: Any
    rows: Any
    columns: Any
    width: int
    is_inclusive: bool
    is_last: bool


def paired(number: Any, held: Any) -> Any:
    """Returns, for each of `FAN` positions, the tree-order sum of the largest aligned block ending there."""
    sums = local(number, FAN)
    for k in range(FAN):
        sums[k] = held[k]
    stride = 1
    while stride < FAN:
        for k in range(2 * stride - 1, FAN, 2 * stride):
            sums[k] = sums[k - stride] + sums[k]
        stride *= 2
    return sums


def _paired_block(level: _Level, block: Any, column: Any) -> Any:
    held = local(level.number, FAN)
    for chunk in range(FAN // level.width):
        at = (block * (FAN // level.width) + chunk) * level.columns + column
        loaded = chunk_at(level.values, at, level.width)
        for k in upto(level.width):
            held[chunk * level.width + k] = level.number(loaded[k])
    return paired(level.number, held)


def sum_blocks(level: _Level) -> None:
    i = wg.global_id().x
    if i < (level.rows // FAN + 1) * level.columns:
        total = _paired_block(level, i // level.columns, i % level.columns)[FAN - 1]
        level.above[clamped(i, level.above)] = total


def scan_blocks(level: _Level) -> None:
    """The prefix of length m is that of m without its lowest bit, plus the block for that bit."""
    i, number, width = wg.global_id().x, level.number, level.width
    block, column = i // level.columns, i % level.columns
    if block > (level.rows - 1) // FAN:
        return
    held = _paired_block(level, block, column)
    prefixes = local(number, FAN + 1)
    prefixes[0], prefixes[FAN] = -number(0), held[FAN - 1]
    if level.above is not None:
        prefixes[0] = chunk_at(level.above, i, 1)[0]
        prefixes[FAN] = chunk_at(level.above, i + level.columns, 1)[0]
    for m in range(1, FAN):
        prefixes[m] = prefixes[m & (m - 1)] + held[m - 1]
    if level.is_last and block == 0:
        prefixes[0] = number(0)
    for chunk in range(FAN // width):
        at, m = (
            (block * (FAN // width) + chunk) * level.columns + column,
            chunk * width + i32(level.is_inclusive),
        )
        if 0 <= at < len(level.out):
            if width == 4:
                level.out[at] = [prefixes[m], prefixes[m + 1], prefixes[m + 2], prefixes[m + 3]]
            else:
                level.out[at] = prefixes[m]


def _scan_tree(passes: Passes, values: Dense, out: Dense, is_inclusive: bool, is_last: bool = True) -> None:
    """Scans in tree order. A prefix depends on nothing after it, so padding and a count do no harm."""
    rows, columns = out.shape[0], math.prod(out.shape[1:])
    width = 4 if passes.target.workgroups and columns == 1 and out.dtype.itemsize == 4 else 1
    sizes = unproved(rows), 1 if columns == 1 else passed(columns)
    level = _Level(values.flat(width), None, None, element_of(out.dtype), *sizes, width, False, False)
    if rows > FAN:
        sums, starts = (passes.blank((rows // FAN + 1, columns), out.dtype) for _ in range(2))
        passes.dispatch(sum_blocks, THREADS, ceil_div(sums.size, THREADS), level._replace(above=sums))
        _scan_tree(passes, sums, starts, is_inclusive=False, is_last=False)
        level = level._replace(above=starts)
    level = level._replace(out=out.flat(width), is_inclusive=is_inclusive, is_last=is_last)
    passes.dispatch(scan_blocks, THREADS, ceil_div(ceil_div(rows, FAN) * columns, THREADS), level)


def scan(passes: Passes, items: Items, out: Dense, is_inclusive: bool = False) -> None:
    """Sums along the first axis, in the type of `out`."""
    if not out.size:
        return
    is_any_order = out.dtype.kind != "f" and len(out.shape) == 1
    if is_any_order and not passes.target.workgroups:
        _scan_in_spans(passes, items, out, is_inclusive)
    elif is_any_order and out.dtype.itemsize == 4:
        _scan_chained(passes, items, out, is_inclusive)
    else:
        _scan_tree(passes, items.values, out, is_inclusive)
