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
        self.keys: set[_BindingKey] = set()
        """The keys of the bind groups that use it."""
        self.released_in = -1
        """The number of the submission that was being gathered when it was last released."""
        self.is_idle = False
        """Whether no command that is still to be submitted uses it, so that a write may go ahead of those."""
        self.is_exposed = False
        """Whether the user has the buffer, so that it must never serve another array."""

    @property
    def handle(self) -> GpuAllocation:
        return self


_BindingKey = tuple[Hashable, tuple[GpuAllocation, ...]]


class BufferPool:
    """Keeps up to `limit` bytes of released buffers. Reusing one saves making it and its bind groups."""

    def __init__(self, stream: Stream, limit: int) -> None:
        self._stream = stream
        self._limit = limit
        self._free: dict[int, deque[GpuAllocation]] = {}
        """They are grouped by size, with the size that was last released at the end."""
        self._free_bytes = 0
        self.bindings: dict[_BindingKey, Any] = {}

    def remember(self, key: _BindingKey, groups: Any) -> None:
        if len(self.bindings) >= _MAX_BINDINGS:
            self.forget_bindings()
        self.bindings[key] = groups
        for handle in key[1]:
            handle.keys.add(key)

    def forget_bindings(self) -> None:
        for key in list(self.bindings):
            self._forget(key)

    def _forget(self, key: _BindingKey) -> None:
        self.bindings.pop(key, None)
        for handle in key[1]:
            handle.keys.discard(key)

    def take(self, capacity: int, *, for_upload: bool) -> GpuAllocation:
        """An upload overtakes the commands being gathered, so it takes no buffer that those may use."""
        free = self._free.get(capacity)
        if free and not (for_upload and free[0].released_in == self._stream.number):
            return self._pop(capacity)
        try:
            return GpuAllocation(self._stream.create(capacity))
        except MemoryError:
            self.trim(0)
            self._stream.wait()
            return GpuAllocation(self._stream.create(capacity))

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
        for key in list(allocation.keys):
            self._forget(key)


def _charge(capacity: int) -> int:
    """Small buffers count for more than their bytes, which bounds their number too."""
    return max(capacity, 1 << 18)
