"""A pass of the radix sort on a GPU. A workgroup takes a span, tile by tile, with an invocation per digit."""

from __future__ import annotations

from typing import Any

from treadle.lang import Array, bitcast, i32, local, popcount, u32
from treadle.lang import workgroups as wg
from treadle.ops.chains import across_lanes, across_subgroups
from treadle.ops.digits import BITS, RADIX, Pass, digit_of, fresh_digit_at, move
from treadle.ops.scans import span_of
from treadle.ops.sources import Source, clamped, upto, visit_keys

TEAM = 32
"""How many invocations rank neighbouring elements together: a subgroup, where that has this size."""
_PAIRS = RADIX // TEAM // 2
"""Team k and team k + `_PAIRS` count in the two halves of a word."""
OVERHEAD = 4 * RADIX * (_PAIRS + 2) + 64
"""The bytes of shared memory beside a tile."""
FEWEST_ROWS = RADIX // TEAM


def count_tiles(source: Source, step: Pass, counts: Array[i32]) -> None:
    private, thread = wg.shared(i32, RADIX), wg.local_id().x
    first, stop = span_of(source, step.span)
    if step.digits is None:
        visit_keys(
            source, first, stop, RADIX, thread, lambda key: wg.atomic_add(private, digit_of(step, key), 1)
        )
    else:
        for word in range(first // 4 + thread, (stop - 1) // 4 + 1, RADIX):
            packed = u32(0)
            for k in upto(4):
                packed |= u32(fresh_digit_at(source, step, min(4 * word + k, stop - 1))) << 8 * k
            for k in upto(4):
                if 4 * word + k < stop:
                    wg.atomic_add(private, packed >> 8 * k & 0xFF, 1)
            step.digits[clamped(word, step.digits)] = packed
    wg.barrier()
    counts[clamped(thread * wg.num_groups().x + wg.group_id().x, counts)] = private[thread]


def _rank(digit: Any, tallies: Any, masks: Any) -> Any:
    """How many of the team's elements so far have this digit. The first lane with each digit counts them."""
    team, lane = wg.local_id().x // TEAM, wg.local_id().x & (TEAM - 1)
    tally, half, own = (team & (_PAIRS - 1)) * RADIX + digit, u32(team // _PAIRS * 16), u32(1) << u32(lane)
    if wg.subgroup_size() == TEAM:
        peers = ~u32(0)
        for bit in range(BITS):
            is_set = digit & (1 << bit) != 0
            peers &= wg.subgroup_ballot(is_set) ^ (u32(0) if is_set else ~u32(0))
        earlier = u32(0)
        if peers & (own - 1) == 0:
            earlier = wg.atomic_add(tallies, tally, u32(popcount(peers)) << half)
        earlier = wg.subgroup_shuffle(earlier, i32(popcount(~peers & (peers - 1))))
    else:
        wg.atomic_or(masks, team * RADIX + digit, own)
        wg.barrier()
        peers, earlier = masks[team * RADIX + digit], tallies[tally]
        wg.barrier()
        if peers & (own - 1) == 0:
            masks[team * RADIX + digit] = 0
            wg.atomic_add(tallies, tally, u32(popcount(peers)) << half)
        wg.barrier()
    return (earlier >> half & 0xFFFF) + u32(popcount(peers & (own - 1)))


def _word_at(source: Source, step: Pass, start: Any, offset: Any, stop: Any) -> Any:
    """What stands for an element in shared memory: itself, or its digit and its place in the tile."""
    position = start + min(offset, stop - 1 - start)
    if step.word is not None:
        return bitcast(source.values[clamped(position, source.values)], u32)
    if step.digits is None:
        return u32(fresh_digit_at(source, step, position) << 16 | offset)
    packed = step.digits[clamped(position >> 2, step.digits)]
    return (packed >> u32(8 * (position & 3)) & 0xFF) << 16 | u32(offset)


def _digit_in(step: Pass, word: Any) -> Any:
    if step.word is None:
        return i32(word >> 16) & (RADIX - 1)
    return digit_of(step, bitcast(word, step.word))


def _lay_out(tallies: Any) -> Any:
    """Turns the teams' counts of this invocation's digit into their starts. Gives its start and its count."""
    digit = wg.local_id().x
    before, both = local(u32, _PAIRS), u32(0)
    for pair in range(_PAIRS):
        before[pair] = both
        both += tallies[pair * RADIX + digit]
    count = (both & 0xFFFF) + (both >> 16)
    start, total = across_lanes(count)
    start += across_subgroups(total, RADIX)[0]
    for pair in range(_PAIRS):
        tallies[pair * RADIX + digit] = before[pair] + start * 0x10001 + (both << 16)
    return i32(start), i32(count)


def move_tiles(source: Source, step: Pass, starts: Array[i32]) -> None:
    """A tile is sorted in shared memory first, so that each digit's elements are stored side by side."""
    thread, size = wg.local_id().x, RADIX * step.rows
    team = thread // TEAM
    stage = wg.shared(u32, size, zeroed=False)
    tallies = wg.shared(u32, _PAIRS * RADIX, zeroed=False)
    shifts = wg.shared(i32, RADIX, zeroed=False)
    cursor = starts[clamped(thread * wg.num_groups().x + wg.group_id().x, starts)]
    first, stop = span_of(source, step.span)
    own = team * TEAM * step.rows + (thread & (TEAM - 1))
    for start in range(first, stop, size):
        words, ranks = local(u32, step.rows), local(u32, step.rows)
        for row in range(step.rows):
            words[row] = _word_at(source, step, start, own + row * TEAM, stop)
        for pair in range(_PAIRS):
            tallies[pair * RADIX + thread] = 0
        if wg.subgroup_size() != TEAM:
            for row in range(FEWEST_ROWS):
                stage[row * RADIX + thread] = 0
        wg.barrier()
        for row in range(step.rows):
            # What is past the end sorts last, and is never stored.
            digit = _digit_in(step, words[row]) if own + row * TEAM < stop - start else RADIX - 1
            ranks[row] = _rank(digit & (RADIX - 1), tallies, stage) << BITS | u32(digit)
        wg.barrier()
        place, count = _lay_out(tallies)
        shifts[thread] = cursor - place
        cursor += count
        wg.barrier()
        for row in range(step.rows):
            both = tallies[(team & (_PAIRS - 1)) * RADIX + i32(ranks[row] & (RADIX - 1))]
            stage[clamped((both >> u32(team // _PAIRS * 16) & 0xFFFF) + (ranks[row] >> BITS), stage)] = words[
                row
            ]
        wg.barrier()
        for row in range(step.rows):
            words[row] = stage[row * RADIX + thread]
        for row in range(step.rows):
            slot, word = row * RADIX + thread, words[row]
            to = shifts[_digit_in(step, word)] + slot
            if slot < stop - start:
                if step.word is None:
                    move(source, step, start + i32(word & 0xFFFF), to)
                else:
                    step.out[clamped(to, step.out)] = bitcast(word, step.word)
