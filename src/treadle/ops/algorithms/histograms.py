"""`td.histogram`: counts keys, in a private copy of the bins for each workgroup or thread."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from treadle.lang import Array, i32, u32
from treadle.lang import workgroups as wg
from treadle.lang.bundles import bundle
from treadle.ops.algorithms.passes import THREADS, Dense, Passes, ceil_div, passed
from treadle.ops.algorithms.sources import (
    Items,
    Source,
    key_at,
    key_from,
    keys_at,
    length_of,
    span_of,
    upto,
    visit_keys,
)
from treadle.symbolic import maximum

_STEP = 16 * THREADS
"""A span is a multiple of this many elements, which is what `visit_keys` takes at a time."""
_MOST_GROUPS = 1024


@bundle
class _Bins(NamedTuple):
    count: Any
    number: Any
    """A type that holds both a key and `count`."""
    room: int = 0
    """The length of a workgroup's private copy, which is a power of two."""
    span: Any = None


def bin_type(key: np.dtype[Any]) -> Any:
    """Returns an unsigned type, in which a negative key lies past every bin, so one comparison checks it."""
    return np.uint64 if key.itemsize == 8 else np.uint32


def require_bin(is_inside: Any, key: Any, count: Any) -> None:
    if not is_inside:
        raise IndexError(
            "a key or an index is outside the range of the bins, groups or rows "
            f"(index {key}, length {count})"
        )


def _require_key(key: Any, bins: _Bins) -> None:
    require_bin(bins.number(key) < bins.number(bins.count), key, bins.count)


def count_keys(source: Source, bins: _Bins, counts: Array[u32]) -> None:
    for i in range(length_of(source)):
        key = key_at(source, i)
        _require_key(key, bins)
        counts[i32(bins.number(key))] += u32(1)


def count_keys_privately(source: Source, bins: _Bins, counts: Array[u32]) -> None:
    private, thread = wg.shared(u32, bins.room + 1), wg.local_id().x

    def count(key: Any) -> None:
        """Every key that is out of range lands just past the bins, so the loop needs no check."""
        slot = i32(min(bins.number(key), bins.number(bins.count)))
        wg.atomic_add(private, min(u32(slot), u32(bins.room)), 1)

    first, stop = span_of(source, bins.span)
    visit_keys(source, first, stop, THREADS, thread, count)
    wg.shared_barrier()
    for slot in range(thread, bins.count, THREADS):
        if private[slot] != 0:
            wg.atomic_add(counts, slot, private[slot])
    if private[bins.count] != 0:
        # The first invocation to fail is the one that is reported, so each looks through a run of neighbours.
        share, width = bins.span // THREADS, source.width
        start = first + min(thread * share, stop - first)
        for chunk in range(start // width, (start + min(share, stop - start) - 1) // width + 1):
            keys = keys_at(source, chunk)
            for k in upto(width):
                if u32(chunk * width + k) < u32(stop):
                    _require_key(key_from(source, keys[k]), bins)


def histogram(passes: Passes, items: Items, counts: Dense, bins: int | None = None) -> None:
    """Adds to `counts`, which starts as zeros. With `bins`, only that many of its elements are bins."""
    if not items.capacity:
        return
    bins = counts.size if bins is None else bins
    described = _Bins(passed(bins), bin_type(items.key))
    room = max(THREADS, 1 << (bins - 1).bit_length()) if passes.target.workgroups else None
    if room and 4 * (room + 1) <= passes.target.shared_bytes:
        span = _STEP * ceil_div(maximum(ceil_div(items.capacity, _MOST_GROUPS), 4 * room), _STEP)
        described, groups = described._replace(room=room, span=passed(span)), ceil_div(items.capacity, span)
        passes.dispatch(count_keys_privately, THREADS, groups, items.source(items.widest), described, counts)
    else:
        passes.call(count_keys, items.source(), described, counts)
