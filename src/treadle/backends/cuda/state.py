"""The memory that all launches share: their fault words, their reductions' partials, and the Scalars."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from treadle import ir
from treadle.backends.base import DeviceNumber, PendingFault
from treadle.backends.cuda.api import STREAM
from treadle.backends.cuda.code import (
    COUNTER_WORDS,
    FAULT_WORDS,
    MIRROR_START,
    SCALARS_START,
    TEMPORARY_WORDS,
)
from treadle.backends.cuda.memory import PinnedBlock
from treadle.backends.cuda.stream import until
from treadle.backends.gpu.fault_words import FaultLayout
from treadle.locks import uninterrupted

if TYPE_CHECKING:
    from treadle.backends.cuda.driver import CudaDriver

_FIRST_NUMBER_WORDS = 1 << 14
_FIRST_PARTIAL_BYTES = 1 << 20
_FEWEST_FAULT_WORDS = 128
"""Each launch that may fail counts as at least this many, which bounds how many are unsettled."""
_SPINS = 400
"""How often the host looks for a result before it starts to ask the driver too, which is far slower."""
_FORMATS = {"bool": "I", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "f32": "f", "f64": "d"}
_READERS = {name: struct.Struct(f"<{code}").unpack_from for name, code in _FORMATS.items()}


class DeviceState:
    def __init__(self, driver: CudaDriver) -> None:
        self._driver = driver
        self.addresses = [0, driver.pool.take(_FIRST_PARTIAL_BYTES), 0]
        """Those of the state, the partials and the pinned memory, which every launch is given."""
        self._partial_bytes = _FIRST_PARTIAL_BYTES
        self._number_words = 0
        self._pinned: PinnedBlock | None = None
        self._grow(_FIRST_NUMBER_WORDS)
        self._free: list[int] = []
        self._next_number = TEMPORARY_WORDS
        self._tag = 0
        self._tags: dict[int, int] = {}
        """By a number's address, the tag of the launch that computes it."""
        self._next_fault = 0
        self._expected: list[tuple[Sequence[PendingFault], int, FaultLayout]] = []

    @uninterrupted
    def _grow(self, number_words: int) -> None:
        """The stream must be idle."""
        driver, old, before = self._driver, self._pinned, SCALARS_START + TEMPORARY_WORDS
        pinned = PinnedBlock(driver.context, MIRROR_START + 8 * number_words)
        state = driver.pool.take(4 * (before + number_words))
        pinned.data[:] = 0
        driver.context.call("cuMemsetD32Async", state, 0, before + number_words, STREAM)
        if old:
            pinned.data[: len(old.data)] = old.data
            nbytes = 4 * (before + self._number_words)
            driver.context.call("cuMemcpyDtoDAsync_v2", state, self.addresses[0], nbytes, STREAM)
            driver.pool.give(self.addresses[0], nbytes)
            old.free()
        self._pinned, self._number_words, self._mirror = pinned, number_words, pinned.data.data.cast("Q")
        self.addresses[::2] = state, pinned.on_device

    @uninterrupted
    def reserve_partials(self, nbytes: int) -> None:
        if nbytes > self._partial_bytes:
            old, capacity = (self.addresses[1], self._partial_bytes), 1 << (nbytes - 1).bit_length()
            self.addresses[1], self._partial_bytes = self._driver.pool.take(capacity), capacity
            self._driver.pool.give(*old)

    def new_numbers(self, types: Sequence[ir.ScalarType]) -> tuple[list[DeviceNumber], int]:
        """Returns places for a launch's results, and the tag with which it must write them."""
        self._tag = tag = self._tag % ir.U32.highest + 1
        numbers = []
        for type in types:
            address = self._free.pop() if self._free else self._new_address()
            numbers.append(DeviceNumber(self._driver, address, type, self._free))
            self._tags[address] = tag
        return numbers, tag

    def _new_address(self) -> int:
        if self._next_number - TEMPORARY_WORDS == self._number_words:
            self._driver.wait()
            self._grow(2 * self._number_words)
        self._next_number += 2
        return self._next_number - 2

    def read(self, number: DeviceNumber) -> ir.Number:
        """Waits only for the launch that computes the number."""
        place, type = MIRROR_START // 8 + number.address - TEMPORARY_WORDS, number.type
        tag, bits = self._tags[number.address], self._word(place, self._tags[number.address])
        if type.size == 8:
            bits |= self._word(place + 1, tag) << 32
        read: ir.Number = _READERS[type.name](bits.to_bytes(8, "little"))[0]
        return bool(read) if type is ir.BOOL else read

    def _word(self, place: int, tag: int) -> int:
        mirror = self._mirror
        for _ in range(_SPINS):
            if mirror[place] >> 32 == tag:
                break
        else:
            until(lambda: mirror[place] >> 32 == tag or self._driver.stream.is_idle())
        return mirror[place] & ir.U32.highest

    def make_room(self, layout: FaultLayout) -> int:
        """Returns the word from which the next launch can report."""
        if self._next_fault + layout.words > FAULT_WORDS:
            self._driver.wait()
        return self._next_fault

    def expect(self, calls: int, layout: FaultLayout) -> tuple[PendingFault, ...]:
        faults, start = tuple(map(PendingFault, [self._driver] * calls)), self._next_fault
        self._next_fault = start + max(layout.words, _FEWEST_FAULT_WORDS)
        self._expected.append((faults, start, layout))
        return faults

    @property
    def is_alarmed(self) -> bool:
        """Whether a launch that is still unsettled has failed."""
        return bool(self._mirror[0])

    @property
    def is_expecting(self) -> bool:
        return bool(self._expected)

    def settle(self) -> None:
        """Gives every launch its outcome. The stream must be idle."""
        found = None
        if self.is_alarmed:
            found = np.empty(min(self._next_fault, FAULT_WORDS), np.uint32)
            self._driver.transfers.download(self.addresses[0] + 4 * COUNTER_WORDS, found.view(np.uint8))
        for faults, start, layout in self._expected:
            for call, fault in enumerate(faults):
                if fault.code is None:
                    fault.code = 0 if found is None else layout.read(found[start:], call)
        if found is not None:
            self._driver.context.call(
                "cuMemsetD32Async", self.addresses[0] + 4 * COUNTER_WORDS, 0, len(found), STREAM
            )
        self._expected, self._next_fault, self._mirror[0] = [], 0, 0
