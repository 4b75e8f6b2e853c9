"""Sums across a workgroup, and across the tiles of a dispatch in a single pass (decoupled look-back).

Each tile publishes its total, looks back over earlier tiles until one has its whole prefix, and publishes its
own. A GPU need not run the tile that is waited for, so after a while the waiting one sums that tile itself.
Atomics do not order other accesses, so each half of a sum shares a word with the flag that describes it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.lang import i32, popcount, u32
from treadle.lang import workgroups as wg
from treadle.ops.algorithms.passes import THREADS, Dense, Passes
from treadle.ops.algorithms.sources import clamped

_TOTAL, _PREFIX = 1 << 16, 2 << 16
_PATIENCE = 64
"""How often a tile is asked for its total before that is computed again."""


def rows_for(length: int) -> int:
    """Returns the chunks that an invocation takes. More shorten the look-back; fewer fill a GPU sooner."""
    return 2 if length < 1 << 21 else 8


def new_chain(passes: Passes, tiles: int) -> Dense:
    """Allocates what the tiles publish: two words for each, and then the number of the next tile to take."""
    return passes.zeros((2 * tiles + 1,), np.uint32)


def take_tile(chain: Any) -> Any:
    """Returns this workgroup's tile. Tiles are numbered as they start, so all earlier ones have started."""
    taken = wg.shared(u32, 1, zeroed=False)
    if wg.local_id().x == 0:
        taken[0] = wg.atomic_add(chain, len(chain) - 1, 1)
    wg.shared_barrier()
    return i32(min(taken[0], u32(wg.num_groups().x - 1)))


def across_subgroups(total: Any) -> Any:
    """Given each subgroup's `u32` total, returns the sum over earlier subgroups and the sum over all."""
    count, own, lane = THREADS // wg.subgroup_size(), wg.subgroup_id(), wg.subgroup_lane()
    totals = wg.shared(u32, count, zeroed=False)
    if lane == 0:
        totals[own] = total
    wg.shared_barrier()
    if count <= wg.subgroup_size():
        each = totals[lane] if lane < count else u32(0)
        return wg.subgroup_add(each if lane < own else u32(0)), wg.subgroup_add(each)
    stride = 1
    while stride < count:
        earlier = totals[clamped(own - stride, totals)] if own >= stride else u32(0)
        wg.shared_barrier()
        if lane == 0:
            totals[own] += earlier
        wg.shared_barrier()
        stride *= 2
    return totals[own] - total, totals[count - 1]


def across_lanes(value: Any) -> Any:
    """Returns the sum over the subgroup's lower lanes, and the sum over all its lanes."""
    through = wg.subgroup_inclusive_add(value)
    return through - value, wg.subgroup_broadcast(through, wg.subgroup_size() - 1)


def _publish(chain: Any, tile: Any, flag: int, value: Any) -> None:
    """Taking the maximum keeps a total that arrives late from replacing the prefix, whose flag is greater."""
    if wg.subgroup_lane() == 0:
        wg.atomic_max(chain, clamped(2 * tile, chain), flag | value & 0xFFFF)
        wg.atomic_max(chain, clamped(2 * tile + 1, chain), flag | value >> 16)


def _look_back(chain: Any, tile: Any, share_of: Any) -> Any:
    lane, lanes = wg.subgroup_lane(), wg.subgroup_size()
    prefix, nearest, tries = u32(0), tile - 1, 0
    while nearest >= 0:
        low, high = u32(_PREFIX), u32(_PREFIX)
        if lane <= nearest:
            low = wg.atomic_load(chain, clamped(2 * (nearest - lane), chain))
            high = wg.atomic_load(chain, clamped(2 * (nearest - lane) + 1, chain))
        flag = low & high & (_TOTAL | _PREFIX)
        stops = u32(wg.subgroup_ballot(flag != _TOTAL))
        first_stop = stops & (~stops + 1)
        totals = min(i32(popcount(first_stop - 1)), lanes)
        is_whole = (wg.subgroup_ballot(flag == _PREFIX) & first_stop) != 0
        prefix += wg.subgroup_add(low & 0xFFFF | high << 16 if lane < totals + i32(is_whole) else u32(0))
        if is_whole:
            break
        nearest -= totals
        tries = tries + 1 if totals == 0 else 0
        if tries > _PATIENCE:
            total = wg.subgroup_add(share_of(nearest))
            _publish(chain, nearest, _TOTAL, total)
            prefix, nearest, tries = prefix + total, nearest - 1, 0
    return prefix


def across_tiles(chain: Any, tile: Any, total: Any, share_of: Any) -> Any:
    """Returns the sum over earlier tiles. `share_of(tile)` recomputes this lane's part of a tile's total."""
    found = wg.shared(u32, 1, zeroed=False)
    if wg.subgroup_id() == 0:
        _publish(chain, tile, _TOTAL, total)
        prefix = _look_back(chain, tile, share_of)
        _publish(chain, tile, _PREFIX, prefix + total)
        if wg.subgroup_lane() == 0:
            found[0] = prefix
    wg.shared_barrier()
    return found[0]
