"""`trace`: what the calls in a block did."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from treadle.backends.base import Counters, Driver, Launch
from treadle.backends.registry import TIERS
from treadle.runtime import queue

_TALLIED = ("submissions", "uploads", "readbacks", "peeks", "skipped")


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


class Report:
    """What the calls in a block did. It covers every thread, and can be read while it is still open."""

    def __init__(self) -> None:
        self.groups: list[Group] = []
        self._counts = dict.fromkeys(_TALLIED, 0)
        self._dispatches = 0
        self._since: dict[str, int] | None = None
        """What the process's counters were when the report was opened."""

    def _add(self, names: list[str], tier: str, launch: Launch) -> None:
        """Notes a launch. One with no names only prepares for the next, and counts towards its group."""
        if names:
            first, *rest = launch.groups or [Group(names, tier, launch.workgroup, launch.indirect, None)]
            self.groups += [first._replace(why=_reasons[-1] if self.groups else None), *rest]
        self._dispatches += launch.dispatches
        self._counts["submissions"] += launch.submissions

    def _timed(self, driver: Driver, launch: Launch) -> Launch:
        return launch

    def _count(self, name: str) -> int:
        return self._counts[name] + (getattr(Counters, name) - self._since[name] if self._since else 0)

    @property
    def tier(self) -> str | None:
        """The best tier that ran anything."""
        return min((group.tier for group in self.groups), key=TIERS.index, default=None)

    @property
    def dispatches(self) -> int:
        return self._dispatches - self._count("skipped")

    @property
    def submissions(self) -> int:
        return self._count("submissions")

    @property
    def uploads(self) -> int:
        return self._count("uploads")

    @property
    def readbacks(self) -> int:
        return self._count("readbacks")

    @property
    def peeks(self) -> int:
        return self._count("peeks")

    def __repr__(self) -> str:
        counts = ("dispatches", "submissions", "uploads", "readbacks", "peeks")
        shown = ", ".join(f"{name}={getattr(self, name)}" for name in counts)
        return f"Report(tier={self.tier!r}, {shown}, groups={len(self.groups)})"


OPEN: list[Report] = []
_reasons = ["each call runs by itself outside a fuse scope"]


def record(names: list[str], tier: str, launch: Launch) -> None:
    for report in OPEN:
        report._add(names, tier, launch)


def expect_submissions(report: Report) -> None:
    """Counts the submissions that will start a closed report's dispatches, without making them now."""
    report._counts["submissions"] += queue.unsubmitted() if report.dispatches else 0


def timed(driver: Driver, launch: Launch) -> Launch:
    """Lets an open report wrap a launch that is being loaded, in order to time it."""
    for report in OPEN:
        launch = report._timed(driver, launch)
    return launch


@contextlib.contextmanager
def because(why: str | None) -> Iterator[None]:
    """Says why the block's groups did not join those before them. The caller holds the queue's lock."""
    _reasons.append(why or "it starts a fuse scope")
    try:
        yield
    finally:
        _reasons.pop()


@contextlib.contextmanager
def including(reports: Sequence[Report]) -> Iterator[None]:
    """Adds what happens in the block to the reports."""
    with queue.LOCK:
        for report in reports:
            report._since = {name: getattr(Counters, name) for name in _TALLIED}
        OPEN.extend(reports)
    try:
        yield
    finally:
        with queue.LOCK:
            for report in reports:
                OPEN.remove(report)
                report._counts, report._since = {name: report._count(name) for name in _TALLIED}, None


@contextlib.contextmanager
def trace() -> Iterator[Report]:
    """Reports on the calls and transfers in a `with` block. It submits at both ends, and never waits."""
    queue.submit()
    with including([report := Report()]):
        try:
            yield report
        finally:
            queue.submit()
