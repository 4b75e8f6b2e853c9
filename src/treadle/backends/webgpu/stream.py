"""Gathers commands into submissions, and brings bytes and fault codes back."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import wgpu

from treadle.backends.base import Bytes, Counters, Download, Driver, PendingFault
from treadle.backends.gpu.fault_words import LAUNCH_FAULT_WORDS, FaultLayout
from treadle.backends.host import copy_bytes
from treadle.backends.webgpu.code import FAULT_WORDS, TEMPORARY_WORDS
from treadle.backends.webgpu.routes import Mapping, Route
from treadle.errors import DeviceError
from treadle.locks import uninterrupted

UNIFORM_SLOT = 256
"""Every device accepts dynamic offsets that are multiples of this."""
UNIFORM_SLOTS = 512
STAGING_BYTES = 8 << 20
"""The most that one kept staging buffer holds. Larger transfers take turns through two."""

FIRST_BUDGET = 1 << 23
"""This many iterations take about 50 µs, as a submission does. An idle device should get that much soon."""
_LAST_BUDGET = 1 << 31
_LONGEST_GATHERING = 5e-4
"""Heavy work waits at most this many seconds, or the device would idle while a large submission fills."""
_MAX_IN_FLIGHT = 64
_OUTBOXES = 3
_PATIENT_SECONDS = 0.5
"""A wait that has lasted this long asks whether the device is still there."""
_LEAST_STAGING = 4096
_LARGEST_REPORT = 256 << 10
"""Every submission in flight may hold a staging buffer for its faults, so many small ones are kept."""
_STORAGE = "STORAGE | INDEX | COPY_SRC | COPY_DST"

Region = tuple[Any, int, int]
"""A buffer, an offset and a size, all in whole words."""
Encodable = tuple[int, Any, Callable[..., None], tuple[Any, ...]]
"""A dispatch: the number of its bind group, its pipeline, and the route's function with its arguments."""
_Expected = tuple[Sequence[PendingFault], int, FaultLayout]
"""The faults of one launch's calls, and where its words start."""


class Reading(Download):
    """Bytes that a submission copies to a staging buffer."""

    def __init__(self, stream: Stream, mapping: Mapping) -> None:
        self._stream = stream
        self._mapping = mapping
        self._number = stream.number

    def ready(self) -> bool:
        return self._mapping.ready()

    def finish(self, out: Bytes) -> None:
        self._mapping.is_stale = self._mapping.ready()
        self._stream.wait_until(self._mapping.ready)
        self.take(out)

    def take(self, out: Bytes) -> None:
        """Copies the bytes out and frees the staging buffer. The reading must be ready."""
        try:
            copy_bytes(out, self._mapping.bytes()[: len(out)])
        except wgpu.GPUError as error:
            self._stream.fail(error)
        self._mapping.close()
        self._stream.note_finished(self._number)
        self._stream.keep_staging(self._mapping.buffer)


class Stream:
    """The commands that are being gathered, and the submissions in flight. Launches use its fields directly,
    since theirs is the hottest path there is."""

    def __init__(self, owner: Driver, route: Route) -> None:
        self._owner = owner
        self.route = route
        self._set_pipeline, self._set_bind_group = route.set_pipeline, route.set_bind_group
        self._spin_seconds = 0.0 if owner.is_software else 0.05
        self._encoder: Any = None
        self.compute: Any = None
        self.pipeline: Any = None
        """The pipeline that the open compute pass has now."""
        self.number = 0
        """The number of the submission that is being gathered."""

        self.uniforms = bytearray(UNIFORM_SLOT * UNIFORM_SLOTS)
        self._uniform_bytes = np.frombuffer(self.uniforms, np.uint8)
        self._sent_uniforms = bytearray()
        self.slot = 0
        self.offsets = [route.offsets(UNIFORM_SLOT * slot) for slot in range(UNIFORM_SLOTS)]
        self.uniform_buffer = self.create(len(self.uniforms), "UNIFORM | COPY_DST")
        self._expected: list[_Expected] = []
        self.fault_words = 0
        """How many fault words the launches of this submission have taken."""
        self.state = self.create(4 * FAULT_WORDS + 4 * TEMPORARY_WORDS * 4)
        """The buffer of the faults and the scalars."""
        self.budget = self._allowance = FIRST_BUDGET
        """Work that may still be added before the next submission."""

        self._in_flight = 0
        self._sent_at = 0.0
        self._reports: deque[tuple[Reading, int, list[_Expected]]] = deque()
        self._abandoned: deque[Reading] = deque()
        self._outboxes: deque[Mapping] = deque()
        self._staging: dict[int, list[Any]] = {}

    def create(self, nbytes: int, usage: int | str = _STORAGE) -> Any:
        self._refuse_if_lost()
        try:
            return self.route.device.create_buffer(size=nbytes, usage=usage)
        except wgpu.GPUError as error:
            self.require_device()
            raise MemoryError(
                f"the WebGPU device cannot allocate {nbytes:,} bytes. Destroy Residents that are no longer "
                f"needed, or use the CPU tier. ({error})"
            ) from None

    def fail(self, error: Exception) -> NoReturn:
        """Commands that were gathered cannot run now, so nothing on the device can be trusted."""
        cause = str(error).strip().splitlines()[-1].strip()
        self._owner.lose(f"the WebGPU device was lost with all that it held ({cause})")
        raise (MemoryError if "memory" in cause.lower() else DeviceError)(self._owner.loss) from None

    def require_device(self) -> None:
        with self.checked():
            self.route.require_device()

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        """Wraps calls of wgpu that only a lost device refuses."""
        self._refuse_if_lost()
        try:
            yield
        except wgpu.GPUError as error:
            self.fail(error)

    def _refuse_if_lost(self) -> None:
        if self._owner.loss:
            raise DeviceError(self._owner.loss)

    def write(self, buffer: Any, offset: int, data: Bytes) -> None:
        try:
            self.route.write(buffer, offset, data)
        except wgpu.GPUError as error:
            self.fail(error)

    @property
    def is_overdue(self) -> bool:
        return time.perf_counter() - self._sent_at > _LONGEST_GATHERING

    @property
    def is_gathering(self) -> bool:
        return self._encoder is not None

    @uninterrupted
    def open_compute(self) -> Any:
        self.compute = self.route.begin_compute(self.encoder())
        return self.compute

    def encode(self, compute: Any, steps: Sequence[Encodable], groups: Sequence[Any], offsets: Any) -> None:
        """Adds dispatches to the open compute pass. `offsets` says where their uniforms are."""
        for number, pipeline, dispatch, size in steps:
            if pipeline is not self.pipeline:
                self.pipeline = pipeline
                self._set_pipeline(compute, pipeline)
            self._set_bind_group(compute, 0, groups[number], 1, offsets)
            dispatch(compute, *size)

    def encoder(self) -> Any:
        """Returns the command encoder, with no compute pass open."""
        self._refuse_if_lost()
        if self.compute is not None:
            self._end_compute()
        if self._encoder is None:
            self._encoder = self.route.begin()
        return self._encoder

    @uninterrupted
    def _end_compute(self) -> None:
        self.route.end_compute(self.compute)
        self.compute = self.pipeline = None

    def copy(self, source: Any, start: int, target: Any, offset: int, nbytes: int) -> None:
        self.route.copy(self.encoder(), source, start, target, offset, nbytes)

    def take_slots(self, nbytes: int, fault_words: int = 0) -> int:
        """Makes room for uniforms and faults in this submission, and returns the first uniform slot."""
        slots = -(-nbytes // UNIFORM_SLOT)
        if self.slot + slots > UNIFORM_SLOTS or self.fault_words + fault_words > LAUNCH_FAULT_WORDS:
            self.submit()
        self.slot += slots
        return self.slot - slots

    def expect(self, faults: Sequence[PendingFault], layout: FaultLayout) -> None:
        """A launch reports from `fault_words` on. Its caller has made sure that there is room."""
        start = self.fault_words
        self.fault_words = start + layout.words
        self._expected.append((faults, start, layout))

    def spend(self, work: int) -> None:
        """Counts a command outside a launch, with what it costs even if it is small."""
        self.budget -= work + (self._allowance >> 7)
        if self.budget <= 0:
            self.submit()

    def submit(self, *, writes_only: bool = False) -> None:
        """With `writes_only` it submits even if nothing is encoded, to start the queue's writes."""
        if self._encoder is None and not writes_only:
            return
        self._await_turn()
        self._send()
        self._keep_pace()

    def _await_turn(self) -> None:
        """llvmpipe blocks in a submission until the one before has run, and Ctrl-C cannot end that."""
        if self._in_flight and self._owner.is_software:
            self._refuse_if_lost()
            self.route.fence()
            self.wait_until(lambda: not self._in_flight)

    @uninterrupted
    def _send(self) -> None:
        self._refuse_if_lost()
        expected, count = self._expected, self.fault_words
        if count:
            report = self._stage([(self.state, 0, 4 * count)])
            self._expected, self.fault_words = [], 0
            self.route.clear(self.encoder(), self.state, 0, 4 * count)
        # A loop that calls, reads and calls again mostly passes the same numbers.
        if (used := self.uniforms[: UNIFORM_SLOT * self.slot]) and used != self._sent_uniforms:
            self.write(self.uniform_buffer, 0, self._uniform_bytes[: len(used)])
            self._sent_uniforms = used
        encoder, self._encoder, self.slot = self.encoder(), None, 0
        self.number += 1
        try:
            self.route.submit(encoder)
        except wgpu.GPUError as error:
            self.fail(error)
        Counters.submissions += 1
        if count:
            self._reports.append((Reading(self, self.route.map(*report)), count, expected))
        # While the device is busy, larger submissions cost it nothing and the host less.
        self.budget = self._allowance = min(4 * self._allowance, _LAST_BUDGET)
        self._in_flight += 1
        self._sent_at = time.perf_counter()

    def _keep_pace(self) -> None:
        """Keeps the host from running too far ahead of the device."""
        if self._in_flight >= 8 and self.number % 8 == 0:
            self.route.fence()
            self.poll()
        if self._in_flight >= _MAX_IN_FLIGHT:
            self.route.fence()
            self.wait_until(lambda: self._in_flight <= _MAX_IN_FLIGHT // 2)

    def poll(self) -> None:
        self._refuse_if_lost()
        self._in_flight = self.route.poll()
        if self._abandoned or (self._reports and self._reports[0][0].ready()):
            self._note_faults()

    @uninterrupted
    def _note_faults(self) -> None:
        while self._abandoned and self._abandoned[0].ready():
            self._abandoned.popleft().take(np.empty(0, np.uint8))
        while self._reports and self._reports[0][0].ready():
            reading, count, expected = self._reports.popleft()
            words = np.empty(count, np.uint32)
            reading.take(words.view(np.uint8))
            any_failed = np.count_nonzero(words)
            for faults, start, layout in expected:
                for call, fault in enumerate(faults):
                    fault.code = layout.read(words[start:], call) if any_failed else 0

    def note_finished(self, number: int) -> None:
        self._in_flight = min(self._in_flight, self.number - number)

    def send(self, buffer: Any, offset: int, data: Bytes) -> None:
        """Uploads up to `STAGING_BYTES`, in whole words. Kept buffers take turns, so that copies overlap."""
        if len(self._outboxes) < _OUTBOXES:
            staging = self.create(STAGING_BYTES, "MAP_WRITE | COPY_SRC")
            self._outboxes.appendleft(self.route.map(staging, STAGING_BYTES, writes=True))
        self.wait_until(self._outboxes[0].ready)
        self._post(buffer, offset, data)
        self._keep_pace()

    @uninterrupted
    def _post(self, buffer: Any, offset: int, data: Bytes) -> None:
        outbox = self._outboxes.popleft()
        with self.checked():
            outbox.put(data)
        outbox.close()
        self.copy(outbox.buffer, 0, buffer, offset, len(data))
        self._send()
        self._outboxes.append(self.route.map(outbox.buffer, STAGING_BYTES, writes=True))

    def abandon(self, readings: Iterable[Reading]) -> None:
        """Gives up on some readings. Their staging buffers are taken back once they have arrived."""
        self._abandoned += readings

    def wait_until(self, done: Callable[[], bool]) -> None:
        """Polls from this thread: it answers sooner than wgpu's own thread, and Ctrl-C can end it."""
        self._refuse_if_lost()
        start = time.perf_counter()
        while not done():
            self.poll()
            waited = time.perf_counter() - start
            if waited > self._spin_seconds and not done():
                time.sleep(min(waited / 50, 0.005))
                if waited > _PATIENT_SECONDS:
                    self.require_device()
        if self._encoder is None and self._in_flight <= 1:
            self.budget = self._allowance = FIRST_BUDGET

    def wait(self) -> None:
        self.submit()
        self.route.fence()
        self.wait_until(lambda: not self._in_flight and not self._reports)

    def _stage(self, regions: Sequence[Region]) -> tuple[Any, int]:
        """Copies the regions to a staging buffer, and returns it with their total size."""
        nbytes = sum(size for _, _, size in regions)
        capacity = nbytes if nbytes > STAGING_BYTES else max(1 << (nbytes - 1).bit_length(), _LEAST_STAGING)
        kept = self._staging.get(capacity)
        staging = kept.pop() if kept else self.create(capacity, "MAP_READ | COPY_DST")
        offset = 0
        for buffer, start, size in regions:
            self.copy(buffer, start, staging, offset, size)
            offset += size
        return staging, nbytes

    def keep_staging(self, staging: Any) -> None:
        if staging.size <= STAGING_BYTES:
            kept = self._staging.setdefault(staging.size, [])
            if len(kept) < (_MAX_IN_FLIGHT if staging.size <= _LARGEST_REPORT else 3):
                kept.append(staging)

    def read(self, regions: Sequence[Region]) -> Reading:
        """Starts to read the regions, one after another, as they are after every command so far."""
        self._await_turn()
        reading = self._begin_read(regions)
        self._keep_pace()
        return reading

    @uninterrupted
    def _begin_read(self, regions: Sequence[Region]) -> Reading:
        staged = self._stage(regions)
        self._send()
        return Reading(self, self.route.map(*staged))
