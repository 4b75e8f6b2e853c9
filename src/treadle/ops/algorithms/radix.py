"""The kernels of one pass of the radix sort, which count each span's digits and then move its elements.

On the CPU a thread takes a span. On a GPU a workgroup does, tile by tile, with an invocation for each digit.
The quick way to rank a tile is an atomic increment for each element. That is stable only where a GPU serves
lanes in their order, which none promises. So the sorted tile is checked, and a workgroup that finds it out of
order ranks with care from then on.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from treadle.lang import Array, bitcast, i32, local, popcount, u8, u32
from treadle.lang import workgroups as wg
from treadle.lang.bundles import bundle
from treadle.ops.algorithms.lookback import across_lanes, across_subgroups
from treadle.ops.algorithms.sources import Source, clamped, key_at, span_of, upto, visit_keys

BITS = 8
RADIX = 1 << BITS
TEAM = 32
"""How many invocations rank neighbouring elements together: a subgroup, where that has this size."""
_PAIRS = RADIX // TEAM // 2
"""Team k and team k + `_PAIRS` count in the two halves of a word."""
OVERHEAD = 4 * RADIX * (_PAIRS + 2) + 64
"""The bytes of shared memory beside a tile."""
FEWEST_ROWS = RADIX // TEAM


@bundle
class RadixPass(NamedTuple):
    """A pass moves either the values or their indices. For indices, counting saves the digits for moving."""

    ordered: Any
    """The function that turns a key into an unsigned integer."""
    shift: Any
    span: Any
    last_shift: int
    offsets: Any = None
    """The groups' offsets, if the keys name groups. Through it, a key out of range marks the result."""
    order: Any = None
    """The indices as the earlier passes have sorted them, or None in the first pass."""
    digits: Any = None
    """The digits that counting saves for moving the indices, or None if the values themselves move."""
    out: Any = None
    word: Any = None
    """The values' type, if they are their own keys and have 32 bits."""
    has_ties: bool = False
    """Whether values with different bits may have equal keys, as zeros and NaNs do."""
    rows: int = 1


def digit_of(step: RadixPass, key: Any) -> Any:
    # The mask changes nothing, but shows that the shift is within the key.
    return i32(step.ordered(key) >> (step.shift & step.last_shift)) & (RADIX - 1)


def index_at(step: RadixPass, position: Any) -> Any:
    if step.order is None:
        return position
    return step.order[clamped(position, step.order)]


def fresh_digit_at(source: Source, step: RadixPass, position: Any) -> Any:
    return digit_of(step, key_at(source, clamped(index_at(step, position), source.values)))


def move(source: Source, step: RadixPass, position: Any, to: Any) -> None:
    if step.digits is None:
        step.out[clamped(to, step.out)] = source.values[clamped(position, source.values)]
    else:
        step.out[clamped(to, step.out)] = index_at(step, position)


def _span_within(source: Source, step: RadixPass) -> Any:
    """Gives bounds that prove each position in range of the values."""
    first, stop = span_of(source, step.span)
    return max(first, 0), min(stop, len(source.values))


def count_spans(source: Source, step: RadixPass, counts: Array[i32]) -> None:
    first, stop = _span_within(source, step)
    # A local array would do, but the compiler would unroll each loop over it to keep it in registers.
    private = wg.shared(i32, RADIX)
    if step.digits is None:
        for i in range(first, stop):
            private[digit_of(step, key_at(source, i))] += 1
    else:
        # With nothing that depends on them, many of these scattered loads are in flight at once.
        for i in range(first, stop):
            step.digits[i] = u8(fresh_digit_at(source, step, i))
        for i in range(first, stop):
            private[step.digits[i] & (RADIX - 1)] += 1
    for digit in range(RADIX):
        counts[digit * wg.num_groups().x + wg.group_id().x] = private[digit]


def move_spans(source: Source, step: RadixPass, starts: Array[i32]) -> None:
    first, stop = _span_within(source, step)
    cursors = wg.shared(i32, RADIX, zeroed=False)
    for digit in range(RADIX):
        cursors[digit] = starts[digit * wg.num_groups().x + wg.group_id().x]
    for i in range(first, stop):
        digit = digit_of(step, key_at(source, i)) if step.digits is None else step.digits[i] & (RADIX - 1)
        to, item = cursors[digit], source.values[i] if step.digits is None else index_at(step, i)
        cursors[digit] = to + 1
        # A branch that is always taken costs a CPU less than a clamp.
        if 0 <= to < len(step.out):
            step.out[to] = item


def count_tiles(source: Source, step: RadixPass, counts: Array[i32]) -> None:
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
    wg.shared_barrier()
    counts[clamped(thread * wg.num_groups().x + wg.group_id().x, counts)] = private[thread]


def _counter_of(digit: Any) -> Any:
    """Returns the word in which this invocation's team counts a digit, and the shift of the team's half."""
    team = wg.local_id().x // TEAM
    return (team & (_PAIRS - 1)) * RADIX + digit, u32(team // _PAIRS * 16)


def _rank_quickly(digit: Any, counters: Any) -> Any:
    counter, half = _counter_of(digit)
    return wg.atomic_add(counters, counter, u32(1) << half) >> half & 0xFFFF


def _rank(digit: Any, counters: Any, masks: Any) -> Any:
    """Returns how many of the team's earlier elements have this digit. Its first lane updates the count."""
    team, lane = wg.local_id().x // TEAM, wg.local_id().x & (TEAM - 1)
    (counter, half), own = _counter_of(digit), u32(1) << u32(lane)
    if wg.subgroup_size() == TEAM:
        peers = ~u32(0)
        for bit in range(BITS):
            is_set = digit & (1 << bit) != 0
            peers &= wg.subgroup_ballot(is_set) ^ (u32(0) if is_set else ~u32(0))
        earlier = u32(0)
        if peers & (own - 1) == 0:
            earlier = wg.atomic_add(counters, counter, u32(popcount(peers)) << half)
        earlier = wg.subgroup_shuffle(earlier, i32(popcount(~peers & (peers - 1))))
    else:
        wg.atomic_or(masks, team * RADIX + digit, own)
        wg.shared_barrier()
        peers, earlier = masks[team * RADIX + digit], counters[counter]
        wg.shared_barrier()
        if peers & (own - 1) == 0:
            masks[team * RADIX + digit] = 0
            wg.atomic_add(counters, counter, u32(popcount(peers)) << half)
        wg.shared_barrier()
    return (earlier >> half & 0xFFFF) + u32(popcount(peers & (own - 1)))


def _word_at(source: Source, step: RadixPass, start: Any, offset: Any, stop: Any) -> Any:
    """Returns what stands for an element in shared memory: itself, or its digit and its place in the tile."""
    if step.word is not None:
        return bitcast(source.values[clamped(start + offset, source.values)], u32)
    position = start + min(offset, stop - 1 - start)
    if step.digits is None:
        return u32(fresh_digit_at(source, step, position) << 16 | offset)
    packed = step.digits[clamped(position >> 2, step.digits)]
    return (packed >> u32(8 * (position & 3)) & 0xFF) << 16 | u32(offset)


def _digit_in(step: RadixPass, word: Any) -> Any:
    if step.word is None:
        return i32(word >> 16) & (RADIX - 1)
    return digit_of(step, bitcast(word, step.word))


def _is_in_order(step: RadixPass, word: Any, following: Any) -> Any:
    """Elements that are their own keys need only be in order by the digits so far, unless ties show."""
    if step.word is None:
        return word <= following
    key, unseen = step.ordered(bitcast(word, step.word)), 32 - BITS - step.shift
    is_sorted = key << unseen <= step.ordered(bitcast(following, step.word)) << unseen
    if step.has_ties:
        return is_sorted & (word != u32(1 << 31)) & (key != ~u32(0))
    return is_sorted


def _lay_out(counters: Any) -> Any:
    """Turns the teams' counts of this invocation's digit into their starts. Gives its start and its count."""
    digit = wg.local_id().x
    before, both = local(u32, _PAIRS), u32(0)
    for pair in range(_PAIRS):
        before[pair] = both
        both += counters[pair * RADIX + digit]
    count = (both & 0xFFFF) + (both >> 16)
    start, total = across_lanes(count)
    start += across_subgroups(total)[0]
    for pair in range(_PAIRS):
        counters[pair * RADIX + digit] = before[pair] + start * 0x10001 + (both << 16)
    return i32(start), i32(count)


def _sort_tile(step: RadixPass, words: Any, length: Any, is_careful: Any, stage: Any) -> Any:
    """Leaves the words in `stage`, by digit. Gives the start and count of this invocation's digit."""
    thread = wg.local_id().x
    counters, ranks = wg.shared(u32, _PAIRS * RADIX, zeroed=False), local(u32, step.rows)
    for pair in range(_PAIRS):
        counters[pair * RADIX + thread] = 0
    wg.shared_barrier()
    if is_careful:
        if wg.subgroup_size() != TEAM:
            for row in range(FEWEST_ROWS):
                stage[row * RADIX + thread] = 0
            wg.shared_barrier()
        for row in range(step.rows):
            # What is past the end sorts last, and is never stored.
            digit = _digit_in(step, words[row]) if _offset_of(step, row) < length else RADIX - 1
            ranks[row] = _rank(digit & (RADIX - 1), counters, stage) << BITS | u32(digit)
    else:
        for row in range(step.rows):
            digit = _digit_in(step, words[row])
            ranks[row] = _rank_quickly(digit, counters) << BITS | u32(digit)
    wg.shared_barrier()
    place, count = _lay_out(counters)
    wg.shared_barrier()
    for row in range(step.rows):
        counter, half = _counter_of(i32(ranks[row] & (RADIX - 1)))
        stage[clamped((counters[counter] >> half & 0xFFFF) + (ranks[row] >> BITS), stage)] = words[row]
    return place, count


def _offset_of(step: RadixPass, row: Any) -> Any:
    return (wg.local_id().x // TEAM * step.rows + row) * TEAM + (wg.local_id().x & (TEAM - 1))


def move_tiles(source: Source, step: RadixPass, starts: Array[i32]) -> None:
    """A tile is sorted in shared memory first, so that each digit's elements are stored side by side."""
    thread, size = wg.local_id().x, RADIX * step.rows
    stage, shifts = wg.shared(u32, size, zeroed=False), wg.shared(i32, RADIX, zeroed=False)
    disorder = wg.shared(i32, 1, zeroed=False)
    if thread == 0:
        disorder[0] = 0
    cursor = starts[clamped(thread * wg.num_groups().x + wg.group_id().x, starts)]
    start, stop = span_of(source, step.span)
    was_disordered = False
    while start < stop:
        length, words = min(stop - start, size), local(u32, step.rows)
        is_careful = was_disordered or length < size
        for row in range(step.rows):
            words[row] = _word_at(source, step, start, _offset_of(step, row), stop)
        place, count = _sort_tile(step, words, length, is_careful, stage)
        shifts[thread] = cursor - place
        wg.shared_barrier()
        is_sorted = True
        for row in range(step.rows):
            words[row] = stage[row * RADIX + thread]
            is_sorted &= _is_in_order(step, words[row], stage[min(row * RADIX + thread + 1, size - 1)])
        if not is_sorted:
            disorder[0] = 1
        wg.shared_barrier()
        was_disordered = disorder[0] != 0
        if is_careful or not was_disordered:
            for row in range(step.rows):
                slot, word = row * RADIX + thread, words[row]
                to = shifts[_digit_in(step, word)] + slot
                if slot < length:
                    if step.word is None:
                        move(source, step, start + i32(word & 0xFFFF), to)
                    else:
                        step.out[clamped(to, step.out)] = bitcast(word, step.word)
            start, cursor = start + length, cursor + count
