"""Times each kernel by the device's own clock."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from treadle.backends.base import Lap
from treadle.backends.cuda.api import STREAM, DeviceContext, ffi


class EventTimer:
    def __init__(self, context: DeviceContext) -> None:
        self._context = context
        self.laps: list[Lap] = []
        self._running: deque[tuple[Lap, int, int]] = deque()
        self._spare: list[int] = []

    def timed(self, label: int | None, enqueue: Callable[[], None]) -> Callable[[], None]:
        def enqueue_between_events() -> None:
            self.collect()
            start = self._now()
            enqueue()
            self.laps.append(lap := Lap(label, "device"))
            self._running.append((lap, start, self._now()))

        return enqueue_between_events

    def _now(self) -> int:
        event = self._spare.pop() if self._spare else self._context.make("cuEventCreate", 0)
        self._context.call("cuEventRecord", event, STREAM)
        return event

    def collect(self) -> None:
        while self._running and self._context.is_done("cuEventQuery", self._running[0][2]):
            lap, *events = self._running.popleft()
            self._context.call("cuEventElapsedTime", milliseconds := ffi.new("float *"), *events)
            lap.seconds = milliseconds[0] / 1000
            self._spare += events
