"""Device memory, which is taken and given back in the stream's order, and pinned host memory."""

from __future__ import annotations

import itertools

import numpy as np

from treadle.backends.base import Bytes
from treadle.backends.cuda.api import STREAM, DeviceContext, ffi

_RELEASE_THRESHOLD = 4
_KEPT_SHARE = 16
"""The pool keeps up to this fraction of the device for reuse. The rest goes back, for other libraries."""
_SPARE_BYTES, _LARGEST_SPARE, _SMALLEST_CHARGE = 128 << 20, 16 << 20, 32 << 10
_ALIGNMENT, _LARGEST_ALIGNED = 16 << 10, 1 << 20
"""A block of a size between these is aligned to the first, or atomics on it can take a third longer."""
_PORTABLE_AND_MAPPED = 3


class DevicePool:
    """Freed memory can serve the next launch at once, since that runs after the last one to use it."""

    def __init__(self, context: DeviceContext) -> None:
        self._context, self._pool = context, 0
        self._spare: dict[int, list[int]] = {}
        """Small blocks by their size. The driver's own pool takes as long for one as a launch does."""
        self._spare_bytes = 0
        self._starts: dict[int, int] = {}
        """For each aligned block, the address that the driver knows it by."""
        # Some virtual GPUs, and Windows' TCC mode, have no pools. Freeing then waits for the device.
        if context.has_pools:
            properties = ffi.new(
                "pool_properties *", {"type": 1, "location_type": 1, "device": context.device}
            )
            self._pool = context.make("cuMemPoolCreate", properties)
            kept = ffi.new("uint64_t *", context.memory_bytes // _KEPT_SHARE)
            context.call("cuMemPoolSetAttribute", self._pool, _RELEASE_THRESHOLD, kept)

    def take(self, nbytes: int) -> int:
        """Raises `MemoryError`."""
        context = self._context
        if spare := self._spare.get(nbytes):
            self._spare_bytes -= max(nbytes, _SMALLEST_CHARGE)
            return spare.pop()
        if nbytes > context.memory_bytes:
            raise MemoryError(
                f"{nbytes:,} bytes are more than the {context.memory_bytes:,} of {context.name}"
            )
        if not _ALIGNMENT <= nbytes <= _LARGEST_ALIGNED:
            return self._allocate(nbytes)
        start = self._allocate(nbytes + _ALIGNMENT)
        self._starts[address := start + -start % _ALIGNMENT] = start
        return address

    def _allocate(self, nbytes: int) -> int:
        if self._pool:
            return self._context.make("cuMemAllocFromPoolAsync", nbytes, self._pool, STREAM)
        return self._context.make("cuMemAlloc_v2", nbytes)

    def give(self, address: int, nbytes: int) -> None:
        if nbytes > _LARGEST_SPARE:
            self._free(address)
            return
        if self._spare_bytes > _SPARE_BYTES:
            self._free_spare()
        self._spare_bytes += max(nbytes, _SMALLEST_CHARGE)
        self._spare.setdefault(nbytes, []).append(address)

    def _free(self, address: int) -> None:
        address = self._starts.pop(address, address)
        if self._pool:
            self._context.call("cuMemFreeAsync", address, STREAM)
        else:
            self._context.call("cuMemFree_v2", address)

    def _free_spare(self) -> None:
        spare, self._spare, self._spare_bytes = self._spare, {}, 0
        for address in itertools.chain.from_iterable(spare.values()):
            self._free(address)

    def trim(self) -> None:
        """Gives all free memory back to the device, which must be idle."""
        self._free_spare()
        if self._pool:
            # The pool learns only from this that what was freed is no longer in use.
            self._context.call("cuStreamSynchronize", STREAM)
            self._context.call("cuMemPoolTrimTo", self._pool, 0)


class PinnedBlock:
    """Host memory that the device can reach directly."""

    def __init__(self, context: DeviceContext, nbytes: int) -> None:
        self._context = context
        self.address = context.make("cuMemHostAlloc", nbytes, _PORTABLE_AND_MAPPED)
        self.on_device = context.make("cuMemHostGetDevicePointer_v2", self.address, 0)
        self.data: Bytes = np.frombuffer(ffi.buffer(ffi.cast("char *", self.address), nbytes), np.uint8)

    def free(self) -> None:
        self._context.call("cuMemFreeHost", self.address)
