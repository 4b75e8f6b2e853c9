"""What Python and native code agree on: the processor, a function's frame, the thread pool and gates."""

from __future__ import annotations

import ctypes
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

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
# These last from loop to loop: the iterations of the latest heavy one, and how many light ones may follow it.
HEAVY_ITERATIONS, FOLLOWERS = -4 * SLOT, -5 * SLOT

# A call's fault is a site's code, a lock, a key that is greatest for the earliest failure, and its numbers.
FAULT_LOCK, FAULT_KEY, FAULT_DATA = 4, SLOT, 2 * SLOT


class Machine(NamedTuple):
    """What the emitter needs to know about a processor."""

    lanes: int
    """How many 32-bit numbers a vector register holds: a power of two."""
    avx512: bool = False
    """Whether a masked access costs no more than a plain one."""
    avx2: bool = False
    has_slow_gathers: bool = False
    """Whether a gather takes longer than a load for each lane would."""

    @property
    def poll_convention(self) -> str:
        """x86 has few registers, so a poll for Ctrl-C keeps them all, and a loop spills none for it."""
        return "preserve_mostcc" if self.avx2 else "ccc"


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


POOL_LINE = 128
"""Fields of the pool that different threads write are kept this many bytes apart."""
# The pool's first line is filled once, but for the job's fields. `GENERATION` counts the jobs.
HANDLER_NOW, RAISING_HANDLER, MAIN_THREAD, SEATS, GENERATION, JOB_TASK, JOB_FRAME = range(0, 7 * SLOT, SLOT)
SEATED = 7 * SLOT
"""How many threads, from the first, have been dealt chunks of the present job."""
UNFINISHED, BUSY, STARTED = range(POOL_LINE, POOL_LINE + 3 * SLOT, SLOT)
# Then each thread has a line, its seat. These are the fields of the first, which is the caller's.
SEAT_LOCK, SEAT_UNCLAIMED, SEAT_END, SEAT_ASLEEP = range(2 * POOL_LINE, 2 * POOL_LINE + 4 * SLOT, SLOT)


class GateHead(IntEnum):
    """The slots with which a gate's table starts. A `GateRow` follows for each argument."""

    ARGUMENTS, ENTRY, FRAME, INPUTS, TEMPLATE, INPUT_BYTES, FAULT, IS_READY, NONE = range(9)


class GateRow(IntEnum):
    """`KIND` is a letter, for an array, a float or an integer. `PLACE` is its address in the frame."""

    KIND, CLASS, PLACE, LOWEST, HIGHEST, DTYPE, FLAGS, RANK, SHAPE, BYTES, WRITES = range(11)


def aligned(size: int, below: int = 0) -> Any:
    """Returns zeroed memory that starts at a line, with room for `below` more bytes before it."""
    memory = np.zeros(below + POOL_LINE + size, np.uint8)
    start = below + -(memory.ctypes.data + below) % POOL_LINE
    return (ctypes.c_char * size).from_buffer(memory.data, start)
