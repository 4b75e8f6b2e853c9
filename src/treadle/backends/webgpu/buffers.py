"""Arrays on the device: a pool of buffers, and the bind groups that are kept for them."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from typing import Any

from treadle.backends.base import Allocation
from treadle.backends.webgpu.stream import Stream

_MAX_BINDINGS = 8192


class GpuAllocation(Allocation):
    def __init__(self, buffer: Any) -> None:
        self.buffer = buffer
        self.handle = Handle(buffer)
        self.released_in = -1
        self.is_idle = True
        """No command that is still to be submitted uses it, so a write may go ahead of those."""
        self.is_exposed = False
        """The user has the buffer, so it must never serve another array."""


class Handle:
    __slots__ = ("buffer", "keys")

    def __init__(self, buffer: Any) -> None:
        self.buffer = buffer
        self.keys: set[tuple[Hashable, tuple[Handle, ...]]] = set()


class BufferPool:
    """Reusing a buffer saves making it, and making its bind groups again."""

    def __init__(self, stream: Stream, limit: int) -> None:
        self._stream = stream
        self._limit = limit
        self._free: dict[int, deque[GpuAllocation]] = {}
        """By size, with the size that was last released at the end."""
        self._free_bytes = 0
        self.bindings: dict[tuple[Hashable, tuple[Handle, ...]], Any] = {}

    def remember(self, key: tuple[Hashable, tuple[Handle, ...]], groups: Any) -> None:
        if len(self.bindings) >= _MAX_BINDINGS:
            self.forget_bindings()
        self.bindings[key] = groups
        for handle in key[1]:
            handle.keys.add(key)

    def forget_bindings(self) -> None:
        for key in list(self.bindings):
            self._forget(key)

    def _forget(self, key: tuple[Hashable, tuple[Handle, ...]]) -> None:
        self.bindings.pop(key, None)
        for handle in key[1]:
            handle.keys.discard(key)

    def take(self, capacity: int, *, for_upload: bool) -> GpuAllocation:
        free = self._free.get(capacity)
        if free and not (for_upload and free[0].released_in == self._stream.number):
            allocation = self._pop(capacity)
            allocation.is_idle = for_upload
            return allocation
        try:
            buffer = self._stream.create(capacity)
        except MemoryError:
            self.trim(0)
            self._stream.wait()
            buffer = self._stream.create(capacity)
        allocation = GpuAllocation(buffer)
        allocation.is_idle = for_upload
        return allocation

    def _pop(self, capacity: int) -> GpuAllocation:
        """Ctrl-C strikes after a call, so here and in `give` the one call comes last."""
        free, charge = self._free[capacity], _charge(capacity)
        if len(free) == 1:
            del self._free[capacity]
        self._free_bytes -= charge
        return free.popleft()

    def give(self, allocation: GpuAllocation) -> None:
        capacity = allocation.buffer.size
        if allocation.is_exposed or capacity > self._limit:
            self._drop(allocation)
            return
        allocation.released_in = self._stream.number
        free, charge = self._free.get(capacity) or deque(), _charge(capacity)
        if free:
            del self._free[capacity]
        self._free[capacity] = free
        self._free_bytes += charge
        free.append(allocation)
        self.trim(self._limit)

    def trim(self, limit: int) -> None:
        while self._free_bytes > limit:
            self._drop(self._pop(next(iter(self._free))))

    def _drop(self, allocation: GpuAllocation) -> None:
        """Never `destroy()`: submitting a destroyed buffer aborts. wgpu frees it after its last command."""
        for key in list(allocation.handle.keys):
            self._forget(key)


def _charge(capacity: int) -> int:
    """Small buffers count for more than their bytes, which bounds their number too."""
    return max(capacity, 1 << 18)
