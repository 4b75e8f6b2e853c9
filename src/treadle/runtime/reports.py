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
    """A run of calls that executed as one, because they were fused. `Report.groups` lists them."""

    calls: list[str]
    """The names of the kernels or operations, in order."""
    tier: str
    """The name of the tier that ran the group."""
    workgroup: int | None
    """The number of invocations in the group's largest workgroup, or None on a tier without workgroups."""
    indirect: bool
    """Whether the device, and not the host, decided the size of one of the group's dispatches."""
    why: str | None
    """Why the group was not fused with the one before it. It is None for the first group."""


class Report:
    """What the calls in a block did: where they ran, how they were fused, and what was transferred.

    `td.trace()` gives one, and so does the `report` of a fuse scope. A report covers the calls of every
    thread, and can be read before its block has ended.
    """

    def __init__(self) -> None:
        self.groups: list[Group] = []
        """A list with a `td.Group` for each run of calls that executed as one, in order."""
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
        """The name of the tier that ran the calls, or None if nothing ran.

        If several did, it is the first of them in the order "cuda", "webgpu", "webgl2", "cpu".
        """
        return min((group.tier for group in self.groups), key=TIERS.index, default=None)

    @property
    def dispatches(self) -> int:
        """How many pieces of work were launched on a GPU. The CPU tier counts none."""
        return self._dispatches - self._count("skipped")

    @property
    def submissions(self) -> int:
        """How many batches of work were handed to a GPU. The CPU tier counts none."""
        return self._count("submissions")

    @property
    def uploads(self) -> int:
        """How many times data was copied from the host to a GPU."""
        return self._count("uploads")

    @property
    def readbacks(self) -> int:
        """How many times an array or a Scalar was copied from a GPU to the host."""
        return self._count("readbacks")

    @property
    def peeks(self) -> int:
        """How many times the host looked, without blocking, whether a loop on the device had ended."""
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
    """Gives a `td.Report` on the calls and transfers in a `with` block.

        with td.trace() as report:
            saxpy(2.0, x, y)
        print(report.tier, report.readbacks)

    Queued calls are submitted to their device at both ends of the block, but nothing waits for them.
    """
    queue.submit()
    with including([report := Report()]):
        try:
            yield report
        finally:
            queue.submit()
