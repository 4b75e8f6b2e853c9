"""Encodes a program whose dispatches repeat. It may take many submissions, and peek at its loops."""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from treadle.backends.base import Counters, PendingFault
from treadle.backends.webgpu.code import FAULT_WORDS, LASTING_FAULT, LAUNCH_FAULT_WORDS
from treadle.backends.webgpu.passes.faults import FaultLayout
from treadle.backends.webgpu.stream import UNIFORM_SLOT, UNIFORM_SLOTS, Reading

if TYPE_CHECKING:
    from treadle.backends.webgpu.driver import WebGpuDriver

_FIRST_CHUNK, _LAST_CHUNK = 32, 128
"""Rounds between two looks. Each look costs a submission, and the rounds past the end are wasted."""
_MOST_LOOKS = 4
"""Unanswered ones. The host then lets the device catch up, which has that many chunks still to run."""
_DISPATCHES_PER_SUBMISSION = 160


class Step(NamedTuple):
    number: int
    """Of its bind group."""
    pipeline: Any
    groups: tuple[int, ...] | None
    offset: int
    """Of its indirect arguments."""


class Round(NamedTuple):
    trips: int
    flag: int | None
    """The address of the number that says whether it is still running, if the host may look."""
    steps: Sequence[Step | Round]
    dispatches: int
    """Of one trip."""


class Replay:
    """One call. Its faults gather in words of their own, since the others last for one submission."""

    def __init__(
        self, driver: WebGpuDriver, uniforms: struct.Struct, numbers: Sequence[Any], groups: Sequence[Any]
    ) -> None:
        self._driver = driver
        self._stream = driver.stream
        self._packed = uniforms.pack(*numbers, LASTING_FAULT, 0)
        self._groups = groups
        self._arguments = driver.route.handle(driver.arguments)
        self._submission = -1
        self._offsets: Any = None
        self._encoded = 0

    def run(self, steps: Sequence[Step | Round], faults: FaultLayout | None) -> int | PendingFault:
        stream = self._stream
        if faults:
            stream.route.clear(stream.encoder(), stream.state, 4 * LASTING_FAULT, 4 * faults.words)
        self._encode(steps)
        fault: int | PendingFault = 0
        if faults:
            if stream.fault_words + faults.words > LAUNCH_FAULT_WORDS:
                stream.submit()
            # A copy needs two buffers.
            between, nbytes, start = self._driver.partials, 4 * faults.words, 4 * stream.fault_words
            stream.expect([fault := PendingFault(self._driver)], faults)
            stream.copy(stream.state, 4 * LASTING_FAULT, between, 0, nbytes)
            stream.copy(between, 0, stream.state, start, nbytes)
        stream.submit()
        return fault

    def _open(self) -> Any:
        """The compute pass, with the uniforms in its submission."""
        stream = self._stream
        if self._submission != stream.number:
            slots = -(-len(self._packed) // UNIFORM_SLOT)
            if stream.slot + slots > UNIFORM_SLOTS:
                stream.submit()
            start = stream.slot * UNIFORM_SLOT
            stream.uniforms[start : start + len(self._packed)] = self._packed
            self._offsets, self._submission, self._encoded = stream.offsets[stream.slot], stream.number, 0
            stream.slot += slots
        return stream.compute or stream.open_compute()

    def _encode(self, steps: Sequence[Step | Round]) -> None:
        stream, route, groups = self._stream, self._stream.route, self._groups
        set_pipeline, set_bind_group, dispatch = route.set_pipeline, route.set_bind_group, route.dispatch
        compute, offsets = self._open(), self._offsets
        for step in steps:
            if type(step) is Round:
                self._repeat(step)
                compute, offsets = self._open(), self._offsets
                continue
            number, pipeline, counts, offset = step
            if pipeline is not stream.pipeline:
                stream.pipeline = pipeline
                set_pipeline(compute, pipeline)
            set_bind_group(compute, 0, groups[number], 1, offsets)
            if counts:
                dispatch(compute, *counts)
            else:
                route.dispatch_indirect(compute, self._arguments, offset)
        self._encoded += len(steps)

    def _repeat(self, loop: Round) -> None:
        stream = self._stream
        looks: deque[Reading] = deque()
        chunk = next_look = _FIRST_CHUNK
        for done in range(1, loop.trips + 1):
            self._encode(loop.steps)
            if loop.flag is not None and done == next_look < loop.trips:
                looks.append(stream.read([(stream.state, 4 * (FAULT_WORDS + loop.flag), 4)]))
                Counters.peeks += 1
                chunk = min(2 * chunk, _LAST_CHUNK)
                next_look += chunk
            elif self._encoded >= _DISPATCHES_PER_SUBMISSION:
                # The device starts on these while the host encodes the rest.
                stream.submit()
            if looks and done % 8 == 0 and self._has_ended(looks):
                Counters.skipped += (loop.trips - done) * loop.dispatches
                break
        stream.abandon(looks)

    def _has_ended(self, looks: deque[Reading]) -> bool:
        self._stream.poll()
        running = np.ones(4, np.uint8)
        while looks and running.any() and (looks[0].ready() or len(looks) > _MOST_LOOKS):
            looks.popleft().finish(running)
        return not running.any()
