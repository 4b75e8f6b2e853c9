"""A route that gives each dispatch and draw a pass of its own, between two of the device's timestamps."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from treadle.backends.base import Lap
from treadle.backends.webgpu.native import NativeRoute

_LAPS_PER_SET = 2048
"""A query set holds at most 4,096 timestamps."""


class TimedRoute(NativeRoute):
    """Each submission waits for its timestamps."""

    def __init__(self, device: Any) -> None:
        super().__init__(device)
        self.laps: list[Lap] = []
        self._unresolved: list[Lap] = []
        self._sets: list[tuple[Any, Any]] = []
        self._set_pipeline, self._set_bind_group = self.set_pipeline, self.set_bind_group
        self.set_pipeline = lambda compute, pipeline: setattr(compute, "pipeline", pipeline)
        self.set_bind_group = lambda compute, *group: setattr(compute, "group", group)
        self.dispatch = functools.partial(self._dispatch, self.dispatch)
        self.dispatch_indirect = functools.partial(self._dispatch, self.dispatch_indirect)

    def labelled(self, pipeline: Any, label: int | None) -> Any:
        return self.handle(pipeline), label

    def timestamp_writes(self, label: int | None = None) -> dict[str, Any]:
        number, place = divmod(len(self._unresolved), _LAPS_PER_SET)
        if number == len(self._sets):
            queries = self.device.create_query_set(type="timestamp", count=2 * _LAPS_PER_SET)
            usage = "QUERY_RESOLVE | COPY_SRC"
            self._sets.append((queries, self.device.create_buffer(size=16 * _LAPS_PER_SET, usage=usage)))
        self.laps.append(lap := Lap(label, "device"))
        self._unresolved.append(lap)
        return {
            "query_set": self._sets[number][0],
            "beginning_of_pass_write_index": 2 * place,
            "end_of_pass_write_index": 2 * place + 1,
        }

    def _dispatch(self, dispatch: Callable[..., None], compute: Any, *size: Any) -> None:
        pipeline, label = compute.pipeline
        own = compute.encoder.begin_compute_pass(timestamp_writes=self.timestamp_writes(label))
        self._set_pipeline(self.handle(own), pipeline)
        self._set_bind_group(self.handle(own), *compute.group)
        dispatch(self.handle(own), *size)
        own.end()

    def begin_compute(self, encoder: Any) -> Any:
        """Returns a stand-in for a pass, which holds what the next dispatch's own pass is to be given."""
        return SimpleNamespace(encoder=self.public_encoder(encoder))

    def end_compute(self, compute: Any) -> None:
        """Each dispatch has ended its own pass."""

    def submit(self, encoder: Any) -> None:
        laps, self._unresolved = self._unresolved, []
        batches = [laps[start : start + _LAPS_PER_SET] for start in range(0, len(laps), _LAPS_PER_SET)]
        for batch, (queries, buffer) in zip(batches, self._sets, strict=False):
            self.public_encoder(encoder).resolve_query_set(queries, 0, 2 * len(batch), buffer, 0)
        super().submit(encoder)
        for batch, (_, buffer) in zip(batches, self._sets, strict=False):
            ticks = np.frombuffer(self.device.queue.read_buffer(buffer, 0, 16 * len(batch)), np.int64)
            for lap, (start, end) in zip(batch, ticks.reshape(-1, 2).tolist(), strict=True):
                lap.seconds = max(end - start, 0) * self.seconds_per_tick
