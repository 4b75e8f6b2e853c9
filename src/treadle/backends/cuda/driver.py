"""The CUDA driver: one device, its memory, and what it shares of that with other libraries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from treadle import ir
from treadle.backends.base import Allocation, Bytes, Counters, DeviceNumber, Download, Launch, OtherStreams
from treadle.backends.cuda.api import STREAM, DeviceContext
from treadle.backends.cuda.discovery import DeviceModel
from treadle.backends.cuda.launch import LoadedKernels
from treadle.backends.cuda.memory import DevicePool
from treadle.backends.cuda.modules import KernelLoader
from treadle.backends.cuda.portable import PtxDriver
from treadle.backends.cuda.state import DeviceState
from treadle.backends.cuda.stream import CudaStream, until
from treadle.backends.cuda.timestamps import EventTimer
from treadle.backends.cuda.transfers import Transfers
from treadle.backends.gpu.interface import capacity_for
from treadle.errors import Declined
from treadle.locks import uninterrupted

_DLPACK_CUDA = 2
_SEED_BYTES = 64 << 10


class CudaAllocation(Allocation):
    def __init__(self, address: int, nbytes: int, capacity: int, owner: object = None) -> None:
        self.address, self.nbytes, self.capacity = address, nbytes, capacity
        self.handle = address
        self.owner = owner
        """What keeps the memory alive, if it is another library's."""


class CudaDriver(PtxDriver):
    """Raises `Declined`."""

    def __init__(self, ordinal: int) -> None:
        self.context = context = DeviceContext(ordinal, self.lose)
        super().__init__(
            str(DeviceModel(context.name, context.capability, context.version)), context.capability
        )
        self.dlpack_device = (_DLPACK_CUDA, ordinal)
        self.garbage: list[tuple[int, int]] = []
        """Memory that finalisers have let go of. They may not free it, as they can interrupt a call."""
        self.dead_code: list[tuple[str, int]] = []
        """The calls that free code which is no longer used. They would block while the device is busy."""
        self.stream = CudaStream(context)
        self.transfers = Transfers(context, self.stream)
        self.loader = KernelLoader(context, self.dead_code)
        self.timer = EventTimer(context) if Counters.is_timing else None
        self.laps = self.timer.laps if self.timer else None
        self._loaded: WeakValueDictionary[Any, LoadedKernels] = WeakValueDictionary()
        try:
            self.pool = DevicePool(context)
            self.state = DeviceState(self)
        except MemoryError as error:
            raise Declined(str(error)) from None

    def lose(self, reason: str) -> None:
        self.context.loss = self.context.loss or reason
        super().lose(reason)

    def load(self, code: Any, numbers: Sequence[Any]) -> Launch:
        if self.dead_code:
            self.poll()
        if (loaded := self._loaded.get(code)) is None:
            loaded = self._loaded[code] = LoadedKernels(self, code)
        return loaded.launch(numbers)

    def read_numbers(self, numbers: Sequence[DeviceNumber]) -> list[ir.Number]:
        self.context.require_device()
        return list(map(self.state.read, numbers))

    def allocate(self, nbytes: int, itemsize: int, *, for_upload: bool = False) -> CudaAllocation:
        while self.garbage:
            self.pool.give(*self.garbage.pop())
        capacity = capacity_for(nbytes, itemsize)
        return CudaAllocation(self.pool.take(capacity), nbytes, capacity)

    def release(self, allocation: Any) -> None:
        if self.context.loss:
            return
        if allocation.owner is not None:
            self.stream.hold(allocation.owner)
        elif allocation.address in self.stream.partners:
            self.stream.among([allocation.address], self.pool.give, allocation.address, allocation.capacity)
        else:
            self.pool.give(allocation.address, allocation.capacity)
        if (
            (users := self.stream.partners.get(allocation.address))
            and users.pop(allocation, None)
            and not users
        ):
            del self.stream.partners[allocation.address]

    def borrow(self, address: int, nbytes: int, owner: object, layout: Sequence[int]) -> CudaAllocation:
        allocation = CudaAllocation(address, nbytes, nbytes, owner)
        allocation.handle = (address, *layout) if layout else address
        return allocation

    def keep_order(self, allocation: Any, streams: OtherStreams) -> None:
        self.stream.partners.setdefault(allocation.address, {})[allocation] = streams

    def hand_over(self, stream: int | None) -> None:
        if stream is not None and stream > STREAM:
            self.stream.order(STREAM, stream)

    def hold(self, owner: object) -> None:
        if not self.loss:
            self.stream.hold(owner)

    @property
    def is_holding(self) -> bool:
        return self.stream.is_holding

    def upload(self, allocation: Any, data: Bytes) -> None:
        self.stream.among(
            [allocation.address], self.transfers.upload, allocation.address, np.ascontiguousarray(data)
        )

    def download(self, allocation: Any, out: Bytes) -> None:
        self.stream.among([allocation.address], self.transfers.download, allocation.address, out)

    def begin_download(self, allocation: Allocation) -> Download:
        self.copy(allocation, snapshot := self.allocate(allocation.nbytes, 0))
        return self.transfers.later(
            snapshot.address, lambda: self.garbage.append((snapshot.address, snapshot.capacity))
        )

    def copy(self, source: Any, target: Any) -> None:
        if source.nbytes:
            self.stream.among(
                [source.address, target.address], self._copy, target.address, source.address, source.nbytes
            )

    def _copy(self, target: int, source: int, nbytes: int) -> None:
        self.context.call("cuMemcpyDtoDAsync_v2", target, source, nbytes, STREAM)

    def fill(self, allocation: Any, pattern: bytes) -> None:
        if allocation.nbytes:
            self.stream.among(
                [allocation.address], self._fill, allocation.address, allocation.nbytes, pattern
            )

    def _fill(self, address: int, nbytes: int, pattern: bytes) -> None:
        if len(set(pattern)) == 1:
            self.context.call("cuMemsetD8Async", address, pattern[0], nbytes, STREAM)
        elif len(pattern) == 4:
            self.context.call(
                "cuMemsetD32Async", address, int.from_bytes(pattern, "little"), nbytes // 4, STREAM
            )
        else:
            seed = pattern * max(min(nbytes, _SEED_BYTES) // len(pattern), 1)
            self.transfers.upload(address, np.frombuffer(seed, np.uint8))
            done = len(seed)
            while done < nbytes:
                self._copy(address + done, address, min(done, nbytes - done))
                done *= 2

    def trim(self) -> None:
        self.wait()
        self.pool.trim()

    def poll(self) -> None:
        if self.loss:
            return
        self.stream.let_go()
        if self.state.is_alarmed or ((self.state.is_expecting or self.dead_code) and self.stream.is_idle()):
            self.wait()

    def wait(self) -> None:
        while self.garbage:
            self.pool.give(*self.garbage.pop())
        until(self.stream.is_idle)
        self.state.settle()
        self.stream.let_go(is_idle=True)
        if self.timer:
            self.timer.collect()
        while self.dead_code:
            self._free_code()

    @uninterrupted
    def _free_code(self) -> None:
        self.context.call(*self.dead_code.pop(0))
