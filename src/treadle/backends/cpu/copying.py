"""Large copies in the host's memory, on several threads. One core moves a fraction of what memory can."""

from __future__ import annotations

import functools
import os
from typing import Any

from treadle.backends.base import Bytes
from treadle.backends.cpu.machine import thread_count

_PIECE_BYTES = 1 << 20
_MOST_THREADS = 8


@functools.cache
def _helpers(process: int) -> tuple[Any, int]:
    """By process, since a forked child has none of its parent's threads."""
    from concurrent.futures import ThreadPoolExecutor

    count = min(thread_count(), _MOST_THREADS)
    return ThreadPoolExecutor(max(count - 1, 1), "treadle-copy"), count


def copy_bytes(target: Bytes, source: Bytes) -> None:
    """NumPy lets go of the GIL while it copies."""
    if len(source) < 2 * _PIECE_BYTES:
        target[:] = source
        return
    pool, count = _helpers(os.getpid())
    size = max(-(-len(source) // count), _PIECE_BYTES)
    started = []
    try:
        for start in reversed(range(0, len(source), size)):
            piece = slice(start, start + size)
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
