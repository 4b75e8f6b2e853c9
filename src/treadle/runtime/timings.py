"""How long each pass takes: by the device's own timestamps where it has them, else by the host's clock."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle.backends.base import WHOLE_LOOP, Counters, Driver, Lap, Launch
from treadle.runtime import queue, reports


class Pass(NamedTuple):
    name: str
    tier: str
    workgroup: int | None
    indirect: bool
    clock: str | None
    """`"device"` or `"host"`, or None for a part of a program that is timed only as a whole."""


@dataclass
class Total:
    runs: int = 0
    seconds: float = 0.0


class Timings(reports.Report):
    """A report of how long each pass takes. It times only the launches that are loaded while it is open."""

    def __init__(self) -> None:
        super().__init__()
        self.passes: dict[Pass, Total] = {}
        self._laps: list[Lap] = []
        """The times of the launches since the last call was noted."""
        self._unfinished: deque[tuple[Total, Lap]] = deque()

    def _timed(self, driver: Driver, launch: Launch) -> Launch:
        def run(*passed: Any) -> tuple[Any, ...]:
            if driver.laps is not None:
                driver.laps.clear()
                outcome = launch.run(*passed)
                self._laps += driver.laps
                return outcome
            driver.wait()
            start = time.perf_counter()
            outcome = launch.run(*passed)
            driver.wait()
            self._laps.append(Lap(None, "host", time.perf_counter() - start))
            return outcome

        return launch._replace(run=run)

    def _add(self, names: list[str], tier: str, launch: Launch) -> None:
        if not (names and self._laps):
            return
        laps, self._laps = self._laps, []
        clock, name = laps[0].clock, " + ".join(names)
        is_split = bool(launch.labels) and clock == "device" and all(x.label != WHOLE_LOOP for x in laps)
        whole = Pass(
            name + " (scalars and control)" * is_split, tier, launch.workgroup, launch.indirect, clock
        )
        if is_split:
            whole = whole._replace(workgroup=None, indirect=False)
        parts = {
            label: Pass(f"{name}: {' + '.join(group.calls)}", tier, group.workgroup, group.indirect, None)
            for label, group in zip(launch.labels, launch.groups, strict=False)
        }
        previous = None
        for lap in laps:
            each = parts[lap.label]._replace(clock=clock) if is_split and lap.label in parts else whole
            total = self.passes.setdefault(each, Total())
            total.runs += is_split or each != previous
            self._unfinished.append((total, lap))
            previous = each
        for each in () if is_split else parts.values():
            self.passes.setdefault(each, Total())
        self._collect()

    def _collect(self) -> None:
        while self._unfinished and (seconds := self._unfinished[0][1].seconds) is not None:
            self._unfinished.popleft()[0].seconds += seconds


@contextlib.contextmanager
def timing(timings: Timings) -> Iterator[None]:
    """Times the block's passes. A GPU takes its own timestamps only if it is first opened in the block."""
    Counters.is_timing = True
    try:
        with reports.including([timings]):
            yield
    finally:
        Counters.is_timing = False
        queue.submit()
        timings._collect()
