"""The host's own memory and cores, which every tier uses: addresses, allocations and large copies."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import sys
import weakref
from collections import deque
from typing import Any

import numpy as np

from treadle.backends.base import Allocation, Bytes

_MAX_THREADS, _MOST_COPYING_THREADS = 1024, 16
_PIECE_BYTES, _HUGE_PAGE = 1 << 20, 2 << 20
_ALIGNMENT = 64
"""Allocations start on a cache line, since a vector access that straddles two costs twice as much."""
_SMALLEST_RECYCLED, _SMALLEST_LARGE, _LARGEST_RECYCLED = 1 << 17, 17 << 20, 260 << 20
"""Blocks of these sizes are reused. Freed ones go back to the system, and cost page faults anew."""
_spare_blocks: tuple[deque[Bytes], deque[Bytes]] = deque(maxlen=12), deque(maxlen=2)
"""The small and the large blocks that are free. The garbage collector appends at any time, in any thread."""

# NumPy's C interface fixes the data pointer as the first field after an array's object header. Reading it
# through one view of the address space, as words, makes no object on the way.
WORD = ctypes.sizeof(ctypes.c_size_t)
_DATA_FIELD = object.__basicsize__
WORDS = (ctypes.c_size_t * (sys.maxsize // WORD)).from_address(_DATA_FIELD)


def address_of(array: np.ndarray[Any, Any]) -> int:
    """Returns the address of the first element, many times faster than `array.ctypes.data`."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"only a NumPy array has an address, not a {type(array).__name__}")
    address: int = WORDS[id(array) // WORD]
    return address


def _block(nbytes: int) -> Bytes:
    spares = _spare_blocks[nbytes >= _SMALLEST_LARGE]
    if nbytes < _SMALLEST_RECYCLED:
        return np.empty(nbytes, np.uint8)
    for _ in range(len(spares)):
        block = spares.pop()
        if len(block) == nbytes:
            break
        spares.appendleft(block)
    else:
        if nbytes >= _SMALLEST_LARGE:
            # They would add to the peak of a program that has moved on to other sizes.
            spares.clear()
        block = np.empty(nbytes, np.uint8)
    if nbytes > _LARGEST_RECYCLED:
        return block
    # A view keeps the nearest array alive that is not itself a view of an array, so this outlives them all.
    lease = np.frombuffer(block.data, np.uint8)
    weakref.finalize(lease, spares.append, block).atexit = False
    return lease


class HostAllocation(Allocation):
    def __init__(self, nbytes: int) -> None:
        memory = _block(nbytes + _ALIGNMENT)
        start = address_of(memory)
        self.data: Bytes = memory[-start % _ALIGNMENT :][:nbytes]
        self.nbytes = nbytes
        self.handle = start + -start % _ALIGNMENT


def data_of(allocation: Allocation) -> Bytes:
    assert isinstance(allocation, HostAllocation)
    return allocation.data


def thread_count() -> int:
    """Returns how many threads run a loop, the caller included."""
    chosen = os.environ.get("TREADLE_NUM_THREADS", "").strip()
    if not chosen:
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(usable or 1, _MAX_THREADS)
    if not (chosen.isdecimal() and 1 <= int(chosen) <= _MAX_THREADS):
        raise ValueError(
            f"TREADLE_NUM_THREADS is {chosen!r}, which is not a number of threads. "
            f"Set it to a whole number from 1 to {_MAX_THREADS}, or unset it to use every core."
        )
    return int(chosen)


@functools.cache
def _helpers(process: int) -> tuple[Any, int]:
    """Returns the threads that copy, and their number, for one process: a forked child inherits none."""
    from concurrent.futures import ThreadPoolExecutor

    count = min(thread_count(), _MOST_COPYING_THREADS)
    return ThreadPoolExecutor(max(count - 1, 1), "treadle-copy"), count


def copy_bytes(target: Bytes, source: Bytes, threads: int = 8) -> None:
    """Copies on up to so many threads, since one core moves a fraction of what memory can."""
    if len(source) < 2 * _PIECE_BYTES:
        target[:] = source
        return
    pool, count = _helpers(os.getpid())
    size, skew = max(-(-len(source) // min(count, threads)), _PIECE_BYTES), 0
    if size > _PIECE_BYTES:
        # Threads that are the first to touch one huge page must wait for each other.
        size, skew = size + -size % _HUGE_PAGE, address_of(target) % _HUGE_PAGE
    cuts = [0, *range(size - skew, len(source), size), len(source)]
    started = []
    try:
        for start, stop in reversed(list(itertools.pairwise(cuts))):
            piece = slice(start, stop)
            try:
                started += [pool.submit(target.__setitem__, piece, source[piece])] if start else []
            except RuntimeError:
                start = 0  # No thread can start: memory is short, or the interpreter is ending.
            if not start:
                target[piece] = source[piece]
    finally:
        # Even after Ctrl-C, since the caller may unmap either side.
        for each in started:
            each.result()


def forget_spare_blocks() -> None:
    for spares in _spare_blocks:
        spares.clear()
