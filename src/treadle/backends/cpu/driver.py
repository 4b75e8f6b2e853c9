"""The CPU tier as a driver. Its memory is also where a Resident waits before its first use."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle import ir
from treadle.backends.base import Allocation, Bytes, Compilation, Driver, Launch
from treadle.backends.cpu.addresses import address_of
from treadle.backends.cpu.copying import copy_bytes
from treadle.target import Limits, Target

_TARGET = Target(
    f64=True,
    i64=True,
    ieee=True,
    fused_fma=frozenset(["f32", "f64"]),
    bit_counts=frozenset([4, 8]),
    workgroups=False,
)
_ALIGNMENT = 64
"""A vector access that straddles two cache lines costs two."""
_RECYCLED_SIZES = range(1 << 17, 17 << 20)
"""Such a block goes back to the system when it is freed, and its page faults cost more than most loops."""
_spare_blocks: deque[Bytes] = deque(maxlen=12)
"""The garbage collector appends to it, at any time and from any thread."""


def _block(nbytes: int) -> Bytes:
    if nbytes not in _RECYCLED_SIZES:
        return np.empty(nbytes, np.uint8)
    for _ in range(len(_spare_blocks)):
        block = _spare_blocks.pop()
        if len(block) == nbytes:
            break
        _spare_blocks.appendleft(block)
    else:
        block = np.empty(nbytes, np.uint8)
    # A view keeps the nearest array alive that is not itself a view of an array, so this outlives them all.
    lease = np.frombuffer(block.data, np.uint8)
    weakref.finalize(lease, _spare_blocks.append, block).atexit = False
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


class HostDriver(Driver):
    """It runs each call at once, which keeps the queue's order with no queue."""

    name = "cpu"
    target = _TARGET
    fuses = runs_in_order = shares_host_memory = True

    @property
    def description(self) -> str:  # type: ignore[override]
        from treadle.backends.cpu import native

        return native.describe()

    @property
    def identity(self) -> str:
        from treadle.backends.cpu import jit

        return jit.identity()

    def compile(self, function: ir.Function, on_device: frozenset[ir.Param], limits: Limits) -> Compilation:
        from treadle.backends.cpu.compilation import NativeCompilation

        return NativeCompilation(function, self.target)

    def load(self, code: Any, numbers: Sequence[Any]) -> Launch:
        from treadle.backends.cpu import batches, native

        if isinstance(code, batches.RasterCode):
            return batches.load(code, numbers, self.allocate)
        return Launch(native.load(code).run)

    def compile_draw(self, draw: Any) -> list[Any]:
        from treadle.backends.cpu.drawing import compile_draw

        return compile_draw(draw, self.target)

    def entry_target(self, limits: Limits) -> Target:
        return _TARGET.lowered(limits)

    def allocate(self, nbytes: int, itemsize: int, *, for_upload: bool = False) -> Allocation:
        return HostAllocation(nbytes)

    def release(self, allocation: Allocation) -> None:
        """NumPy frees the memory with the last reference."""

    def trim(self) -> None:
        _spare_blocks.clear()

    def upload(self, allocation: Allocation, data: Bytes) -> None:
        copy_bytes(data_of(allocation), data)

    def download(self, allocation: Allocation, out: Bytes) -> None:
        copy_bytes(out, data_of(allocation))

    def copy(self, source: Allocation, target: Allocation) -> None:
        copy_bytes(data_of(target), data_of(source))

    def fill(self, allocation: Allocation, pattern: bytes) -> None:
        word = np.dtype(f"u{next(size for size in (8, 4, 1) if len(pattern) % size == 0)}")
        data_of(allocation).view(word).reshape(-1, len(pattern) // word.itemsize)[:] = np.frombuffer(
            pattern, word
        )


HOST = HostDriver()
