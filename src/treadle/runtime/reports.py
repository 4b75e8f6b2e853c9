"""`trace`: what the calls in a block did."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from treadle.drivers.base import Launch, Tally
from treadle.runtime import queue
from treadle.runtime.settings import TIERS


class Group(NamedTuple):
    """A run of calls that executed as one."""

    calls: list[str]
    tier: str
    workgroup: int | None
    """The invocations in its largest workgroup, on a tier that has those."""
    indirect: bool
    """Whether the device decided the size of one of its dispatches."""
    why: str | None
    """Why it did not join the group before it. None for the first."""


def _tally() -> dict[str, int]:
    return {"submissions": Tally.submissions, "uploads": Tally.uploads, "readbacks": Tally.readbacks}


class Report:
    """It covers every thread, since they share one queue, and it can be read while it is still open."""

    def __init__(self) -> None:
        self.groups: list[Group] = []
        self.dispatches = 0
        self.peeks = 0
        self._start = _tally()
        self._end: dict[str, int] | None = None

    def _count(self, name: str) -> int:
        return (self._end or _tally())[name] - self._start[name]

    @property
    def tier(self) -> str | None:
        """The best tier that ran anything."""
        return min((group.tier for group in self.groups), key=TIERS.index, default=None)

    @property
    def submissions(self) -> int:
        return self._count("submissions")

    @property
    def uploads(self) -> int:
        return self._count("uploads")

    @property
    def readbacks(self) -> int:
        return self._count("readbacks")

    def __repr__(self) -> str:
        counts = ("dispatches", "submissions", "uploads", "readbacks", "peeks")
        shown = ", ".join(f"{name}={getattr(self, name)}" for name in counts)
        return f"Report(tier={self.tier!r}, {shown}, groups={len(self.groups)})"


OPEN: list[Report] = []


def record(name: str, tier: str, launch: Launch) -> None:
    for report in OPEN:
        why = "each call runs by itself outside a fused scope" if report.groups else None
        report.groups.append(Group([name], tier, launch.workgroup, launch.indirect, why))
        report.dispatches += launch.dispatches


@contextlib.contextmanager
def trace() -> Iterator[Report]:
    """Reports on the calls and transfers in a `with` block. It submits at both ends, and never waits."""
    with queue.LOCK:
        queue.submit()
        OPEN.append(report := Report())
    try:
        yield report
    finally:
        with queue.LOCK:
            OPEN.remove(report)
            queue.submit()
            report._end = _tally()
