"""The memory that Python shares with native code: a function's frame, and the state of the thread pool."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

CACHE_LINE = 64
ENTRY = "treadle_run"
"""The symbol of a compiled function. Its only argument is the address of its frame."""
SLOT = 8
"""Each number or address in a frame has this many bytes."""

# A frame starts with these slots, which are filled once, when the code is loaded.
POOL, LAUNCH, POLL, THREADS, SCRATCH, SCRATCH_STRIDE = range(0, 6 * SLOT, SLOT)
# Then come those that are filled at each call: the time of the next look for Ctrl-C, and the arguments.
NEXT_LOOK, ARGUMENTS = 6 * SLOT, 7 * SLOT
# Below the frame's address is the area of the parallel loop that is running. It starts with these slots.
ITERATIONS, CHUNK_SIZE, CHUNKS = -SLOT, -2 * SLOT, -3 * SLOT

# A call's fault is a site's code, a lock, a key that is greatest for the earliest failure, and its numbers.
FAULT_LOCK, FAULT_KEY, FAULT_DATA = 4, SLOT, 2 * SLOT


class FrameLayout(NamedTuple):
    """What the caller of a compiled function must provide, and where it finds the outcome."""

    frame_bytes: int
    loop_bytes: int
    """The size of the area below the frame."""
    scratch_bytes: int
    """How much memory each thread needs beside its stack."""
    inputs: str
    """The `struct` format of the addresses and parameters, which follow the frame's fixed slots."""
    outputs: str
    """The `struct` format of the faults and results, which follow the inputs."""
    parallel: bool
    polls: bool
    """Whether any loop looks for Ctrl-C, which needs a pool even on one thread."""
    fault_data: tuple[tuple[int, int], ...]
    """Where in the frame the numbers of each call's message start and end, if it fails."""


_Pointer, _Count = ctypes.c_void_p, ctypes.c_int32
POOL_LINE = 128
"""Fields of the pool that different threads write are kept this many bytes apart."""


class Seat(ctypes.Structure):
    """One thread's part of the pool. Seat 0 is the caller's."""

    _fields_ = (
        ("lock", _Pointer),
        ("unclaimed", _Count),
        ("end", _Count),
        ("asleep", _Count),
        ("padding", ctypes.c_byte * (POOL_LINE - 20)),
    )


class PoolHeader(ctypes.Structure):
    """The pool's shared state, which the seats follow. `acquire` and `release` work on the seats' locks."""

    _fields_ = (
        ("acquire", _Pointer),
        ("release", _Pointer),
        ("task", _Pointer),
        ("frame", _Pointer),
        ("handler_now", _Pointer),
        ("raising_handler", _Pointer),
        ("threads", _Count),
        ("generation", _Count),
        ("main_thread", ctypes.c_ulong),
        ("padding", ctypes.c_byte * (POOL_LINE - 56 - ctypes.sizeof(ctypes.c_ulong))),
        ("unfinished", _Count),
        ("busy", _Count),
        ("more_padding", ctypes.c_byte * (POOL_LINE - 8)),
    )
