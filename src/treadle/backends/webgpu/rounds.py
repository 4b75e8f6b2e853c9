"""Encodes a program that has loops. It may take many submissions, and look whether a loop has ended."""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from treadle.backends.base import Counters, PendingFault
from treadle.backends.webgpu.code import FAULT_WORDS, LASTING_FAULT, FaultLayout
from treadle.backends.webgpu.stream import UNIFORM_SLOT, Encodable, Reading

if TYPE_CHECKING:
    from treadle.backends.webgpu.driver import WebGpuDriver

_FIRST_CHUNK, _LAST_CHUNK = 32, 128
"""The trips between two looks. Each look costs a submission, and the trips past the end are wasted."""
_MOST_LOOKS = 4
"""With this many looks unanswered, the host lets the device catch up."""
_DISPATCHES_PER_SUBMISSION = 160


class EncodedLoop(NamedTuple):
    """A `DispatchLoop` that is ready to be encoded."""

    trips: int
    flag: int | None
    parts: Sequence[list[Encodable] | EncodedLoop]
    dispatches_per_trip: int


class LoopingCall:
    """One call. Its faults gather in words of their own, since each submission clears the ordinary ones."""

    def __init__(
        self, driver: WebGpuDriver, uniforms: struct.Struct, numbers: Sequence[Any], groups: Sequence[Any]
    ) -> None:
        self._driver = driver
        self._stream = driver.stream
        self._packed = uniforms.pack(*numbers, LASTING_FAULT, 0)
        self._groups = groups
        self._submission = -1
        self._offsets: Any = None
        self._encoded = 0

    def run(
        self, parts: Sequence[list[Encodable] | EncodedLoop], faults: FaultLayout | None
    ) -> int | PendingFault:
        stream = self._stream
        if faults:
            stream.route.clear(stream.encoder(), stream.state, 4 * LASTING_FAULT, 4 * faults.words)
        self._encode(parts)
        fault: int | PendingFault = 0
        if faults:
            stream.take_slots(0, faults.words)
            # A buffer cannot be copied onto itself, so the words go through another.
            between, nbytes, start = self._driver.partials, 4 * faults.words, 4 * stream.fault_words
            stream.expect([fault := PendingFault(self._driver)], faults)
            stream.copy(stream.state, 4 * LASTING_FAULT, between, 0, nbytes)
            stream.copy(between, 0, stream.state, start, nbytes)
        stream.submit()
        return fault

    def _send_uniforms(self) -> None:
        """Each submission needs its own copy of them."""
        stream, slot = self._stream, self._stream.take_slots(len(self._packed))
        stream.uniforms[slot * UNIFORM_SLOT : slot * UNIFORM_SLOT + len(self._packed)] = self._packed
        self._offsets, self._submission, self._encoded = stream.offsets[slot], stream.number, 0

    def _encode(self, parts: Sequence[list[Encodable] | EncodedLoop]) -> None:
        stream = self._stream
        for part in parts:
            if isinstance(part, EncodedLoop):
                self._repeat(part)
                continue
            if self._submission != stream.number:
                self._send_uniforms()
            stream.encode(stream.compute or stream.open_compute(), part, self._groups, self._offsets)
            self._encoded += len(part)

    def _repeat(self, loop: EncodedLoop) -> None:
        stream = self._stream
        looks: deque[Reading] = deque()
        chunk = next_look = _FIRST_CHUNK
        for done in range(1, loop.trips + 1):
            self._encode(loop.parts)
            if loop.flag is not None and done == next_look < loop.trips:
                looks.append(stream.read([(stream.state, 4 * (FAULT_WORDS + loop.flag), 4)]))
                Counters.peeks += 1
                chunk = min(2 * chunk, _LAST_CHUNK)
                next_look += chunk
            elif self._encoded >= _DISPATCHES_PER_SUBMISSION:
                # The device starts on these while the host encodes the rest.
                stream.submit()
            if looks and done % 8 == 0 and self._has_ended(looks):
                Counters.skipped += (loop.trips - done) * loop.dispatches_per_trip
                break
        stream.abandon(looks)

    def _has_ended(self, looks: deque[Reading]) -> bool:
        self._stream.poll()
        running = np.ones(4, np.uint8)
        while looks and running.any() and (looks[0].ready() or len(looks) > _MOST_LOOKS):
            looks.popleft().finish(running)
        return not running.any()
