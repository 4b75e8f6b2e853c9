"""The one stream: waiting for it, and its order among the streams of other libraries."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from treadle.backends.base import Allocation, OtherStreams
from treadle.backends.cuda.api import STREAM, DeviceContext, ffi
from treadle.errors import DeviceError

T = TypeVar("T")

_NO_TIMING = 2
_SPIN_SECONDS = 2e-3
_SLEEP_SHARE, _LONGEST_SLEEP = 1 / 500, 2e-3
"""A wait sleeps for a share of the time that it has taken so far, and so ends late by about that share."""


def until(is_over: Callable[[], bool]) -> None:
    """Waits in Python, and not in the driver, so that Ctrl-C ends the wait."""
    start = time.perf_counter()
    while not is_over():
        if (elapsed := time.perf_counter() - start) > _SPIN_SECONDS:
            time.sleep(min(elapsed * _SLEEP_SHARE, _LONGEST_SLEEP) if elapsed > 0.03 else 0)


class CudaStream:
    def __init__(self, context: DeviceContext) -> None:
        self._context = context
        self._spare_events: list[int] = []
        self._held: deque[tuple[int, Any]] = deque()
        """What must stay alive, each with the event after which it need not."""
        self.partners: dict[int, dict[Allocation, OtherStreams]] = {}
        """By address, the allocations that other libraries use too, and how to find their streams."""

    def is_idle(self) -> bool:
        return self._context.is_done("cuStreamQuery", STREAM)

    def fence(self, stream: int = STREAM) -> int:
        """Returns an event that follows all that is queued. `retire` takes it back."""
        context = self._context
        event = self._spare_events.pop() if self._spare_events else context.make("cuEventCreate", _NO_TIMING)
        context.call("cuEventRecord", event, stream)
        return event

    def has_passed(self, event: int) -> bool:
        return self._context.is_done("cuEventQuery", event)

    def retire(self, event: int) -> None:
        self._spare_events.append(event)

    def finish(self, event: int) -> None:
        until(lambda: self.has_passed(event))
        self.retire(event)

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def hold(self, thing: Any) -> None:
        """Keeps a reference until all that is queued has run."""
        self._held.append((self.fence(), thing))

    def let_go(self, *, is_idle: bool = False) -> None:
        while self._held and (is_idle or self.has_passed(self._held[0][0])):
            self.retire(self._held.popleft()[0])

    def order(self, earlier: int, later: int) -> None:
        """Makes the later stream wait for all that the earlier has queued."""
        self._context.call("cuStreamWaitEvent", later, event := self.fence(earlier), 0)
        self.retire(event)

    def among(self, addresses: Iterable[Any], enqueue: Callable[..., T], *given: Any) -> T:
        """Queues work on some memory after what its other users have queued, and before their next."""
        users = [find for each in self.partners.keys() & addresses for find in self.partners[each].values()]
        streams = {stream for find in users for stream in find()}
        others = [stream for stream in streams if stream is not None and stream > STREAM]
        for stream in others:
            self._context.call("cuStreamIsCapturing", stream, capturing := ffi.new("int *"))
            if capturing[0]:
                raise DeviceError(
                    "a call cannot be captured in another library's CUDA graph; make it outside"
                )
            self.order(stream, STREAM)
        try:
            return enqueue(*given)
        finally:
            for stream in others:
                self.order(STREAM, stream)
            if None in streams:
                until(self.is_idle)
