"""The processor's vectors, and how many of its cores Treadle uses."""

from __future__ import annotations

import os
from typing import NamedTuple

MAX_THREADS = 1024


class Machine(NamedTuple):
    """What the emitter needs to know about a processor."""

    lanes: int
    """How many 32-bit numbers a vector register holds: a power of two."""
    avx512: bool = False
    """Whether a masked access costs no more than a plain one."""
    avx2: bool = False

    @property
    def poll_convention(self) -> str:
        """x86 has few registers, so a poll for Ctrl-C keeps them all, and a loop spills none for it."""
        return "preserve_mostcc" if self.avx2 else "ccc"


def thread_count() -> int:
    """How many threads run a loop, the caller included."""
    chosen = os.environ.get("TREADLE_NUM_THREADS", "").strip()
    if not chosen:
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(usable or 1, MAX_THREADS)
    if not (chosen.isdecimal() and 1 <= int(chosen) <= MAX_THREADS):
        raise ValueError(
            f"TREADLE_NUM_THREADS is {chosen!r}, which is not a number of threads. "
            f"Set it to a whole number from 1 to {MAX_THREADS}, or unset it to use every core."
        )
    return int(chosen)
