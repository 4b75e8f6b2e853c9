"""The one queue: the lock that orders calls, and the marks that failed calls leave.

Each driver keeps its own commands in order, and an array that changes tier is first read from the old one.
So holding `LOCK` during a call is all that it takes for effects to happen in call order everywhere.
"""

from __future__ import annotations

import atexit
import gc
import itertools
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from treadle import ir
from treadle.backends.base import ON_LOSS, Allocation, Counters, DeviceNumber, Download, Driver, PendingFault
from treadle.backends.registry import HOST
from treadle.errors import DeviceError, describe
from treadle.locks import LOCK as LOCK

T = TypeVar("T")

_MAX_UNRAISED = 1024

_drivers: weakref.WeakSet[Driver] = weakref.WeakSet()
_serials = itertools.count()
_unsettled: deque[Mark] = deque()
_unraised: dict[int, Failure] = {}
garbage: list[tuple[Driver, Allocation]] = []
"""Allocations for `collect` to release. The garbage collector may not, as it can interrupt a call."""
attended: set[Driver] = set()
"""The drivers that `attend` must look at. While there are any, each call starts with that."""
watched: deque[Mark] = deque()
"""The marks that fell on arrays which cannot carry them."""
lent: dict[int, object] = {}
"""By `id`, the other libraries' arrays that fast paths have taken since the drivers were last told to hold
them. A loop that passes the same ones again and again so pays nothing for that."""


def enlist(driver: Driver) -> Driver:
    _drivers.add(driver)
    return driver


@ON_LOSS.append
def _dismiss_lost() -> None:
    _drivers.difference_update([driver for driver in _drivers if driver.loss])


def abandon_devices(reason: str) -> bool:
    """Gives up every device, with its queued calls and errors. Returns whether there were any."""
    drivers = list(_drivers)
    for driver in drivers:
        driver.abandon(reason)
    _unraised.clear()
    return bool(drivers)


def collect() -> None:
    if lent:
        for driver in list(attended):
            driver.hold(list(lent.values()))
        lent.clear()
    while garbage:
        driver, allocation = garbage.pop()
        driver.release(allocation)


ON_SHORTAGE: list[Callable[[], None]] = []
"""Each frees memory that is kept only to save time."""


def with_room(allocate: Callable[[], T]) -> T:
    """Allocates. If memory has run out, it frees what no tier is using, and tries once more."""
    try:
        return allocate()
    except MemoryError:
        for release in ON_SHORTAGE:
            release()
        gc.collect()
        collect()
        for driver in (HOST, *_drivers):
            driver.trim()
    return allocate()


def on_host(numbers: Sequence[Any]) -> list[Any]:
    """Returns the numbers with every `DeviceNumber` among them read. The caller holds the lock."""
    if DeviceNumber not in map(type, found := list(numbers)):
        return found
    for driver in {each.driver for each in found if type(each) is DeviceNumber}:
        places = [at for at, each in enumerate(found) if type(each) is DeviceNumber and each.driver is driver]
        for at, number in zip(places, driver.read_numbers([found[at] for at in places]), strict=True):
            found[at] = number
        Counters.readbacks += 1
    return found


class Failure(NamedTuple):
    serial: int
    """The call's place in the queue."""
    kernel: str
    site: ir.Site
    numbers: Sequence[ir.Number] = ()
    """The values that the site's message shows."""

    def error(self) -> Exception:
        """Returns the exception, which from now on counts as raised."""
        _unraised.pop(self.serial, None)
        site = self.site
        return site.error(describe(self.heading + site.text(self.numbers), site.span))

    @property
    def heading(self) -> str:
        place = f"kernel `{self.site.kernel}` of program" if self.site.kernel else "kernel"
        return f"in {place} `{self.kernel}`: " if self.kernel else ""


class Mark:
    """Whether a call failed, or took a value from one that did. A device may not have said yet."""

    __slots__ = ("_fault", "_kernel", "_parents", "_serial", "_sites", "failure", "settled")

    def __init__(
        self, kernel: str, sites: Sequence[ir.Site], fault: int | PendingFault, parents: Iterable[Mark]
    ) -> None:
        self._serial = next(_serials)
        self._kernel = kernel
        self._sites = sites
        self._fault = fault
        self._parents = tuple(parents)
        self.settled = False
        self.failure: Failure | None = None

    def try_to_settle(self) -> bool:
        """Finds the outcome if the device has reported. Marks settle in call order, so parents have."""
        code = self._fault if isinstance(self._fault, int) else self._fault.code
        loss = self._fault.driver.loss if isinstance(self._fault, PendingFault) and code is None else None
        if code is None and not loss:
            return False
        inherited = [parent.failure for parent in self._parents if parent.failure]
        if inherited:
            # Its own failure, if any, may be due only to the unspecified values that it was given.
            self.failure = min(inherited, key=lambda failure: failure.serial)
        elif loss:
            # Whatever met the loss has raised it, so `wait` does not raise it again for every call.
            self.failure = Failure(self._serial, self._kernel, ir.Site(0, DeviceError, loss, None))
        elif code:
            error = self._fault.error if isinstance(self._fault, PendingFault) else None
            site = ir.Site(0, type(error), str(error), None) if error else self._sites[ir.U32.highest - code]
            numbers = site.packing.unpack_from(code.data) if isinstance(code, ir.Fault) else ()
            self.failure = Failure(self._serial, self._kernel, site, numbers)
            if len(_unraised) < _MAX_UNRAISED:
                _unraised[self._serial] = self.failure
        self.settled, self._parents = True, ()
        return True

    def wait_for_device(self) -> None:
        if isinstance(self._fault, PendingFault):
            self._fault.driver.wait()


def mark_for(
    kernel: str, sites: Sequence[ir.Site], fault: int | PendingFault, taken: Iterable[Mark | None]
) -> Mark | None:
    """Returns the mark for what a call writes or returns, given the marks of the values that it took."""
    parents = {mark for mark in taken if mark and (mark.failure or not mark.settled)}
    if not fault and len(parents) < 2:
        return parents.pop() if parents else None
    _unsettled.append(mark := Mark(kernel, sites, fault, parents))
    while _unsettled and _unsettled[0].try_to_settle():
        _unsettled.popleft()
    return mark


def failed_mark(error: type[Exception], message: str) -> Mark:
    """Returns the mark for a value that no call will ever compute."""
    mark = Mark("", (), 0, ())
    mark.settled, mark.failure = True, Failure(-1, "", ir.Site(0, error, message, None))
    return mark


def watch(mark: Mark, driver: Driver) -> None:
    """Has a later call raise the mark's error, since it falls on an array that cannot carry it."""
    watched.append(mark)
    attended.add(driver)
    if failure := mark.failure or next((each.failure for each in mark._parents if each.failure), None):
        _unraised[failure.serial] = failure


def attend() -> None:
    """Lets go of other libraries' arrays that no queued call needs, and raises an error that fell on one."""
    collect()
    for driver in list(attended):
        driver.poll()
    while _unsettled and _unsettled[0].try_to_settle():
        _unsettled.popleft()
    while watched and watched[0].settled:
        if (failure := watched.popleft().failure) and failure.serial in _unraised:
            error = failure.error()
            error.add_note("It comes from an earlier call. The call that raised it has not run.")
            raise error
    if not (watched or garbage):
        attended.difference_update([driver for driver in list(attended) if not driver.is_holding])


def _settle_next() -> None:
    while not _unsettled[0].try_to_settle():
        _unsettled[0].wait_for_device()
    _unsettled.popleft()


def raise_marked(mark: Mark | None) -> None:
    """Waits until the mark's call has run, and raises its error if there is one."""
    while mark and not mark.settled:
        _settle_next()
    if mark and mark.failure:
        raise mark.failure.error()


async def awaited(download: Download, driver: Driver, mark: Mark | None, out: np.ndarray[Any, Any]) -> Any:
    """Finishes a download, and lets other tasks run until its bytes have arrived."""
    import asyncio

    pause = 0.0
    while True:
        with LOCK:
            if driver.loss:
                raise DeviceError(driver.loss)
            driver.poll()
            if download.ready():
                download.finish(out.reshape(-1).view(np.uint8))
                raise_marked(mark)
                return out
        await asyncio.sleep(pause)
        pause = min(2 * pause + 5e-5, 0.005)


def unsubmitted() -> int:
    """Returns how many drivers have gathered commands that they have not submitted yet."""
    return sum(driver.is_gathering for driver in _drivers)


def submit() -> None:
    with LOCK:
        for driver in list(_drivers):
            driver.submit()


def drain() -> None:
    """Waits for everything queued, and raises the earliest error that has not been raised yet."""
    with LOCK:
        collect()
        for driver in list(_drivers):
            driver.wait()
        collect()
        while _unsettled:
            _settle_next()
        watched.clear()
        if _unraised:
            raise _unraised[min(_unraised)].error()


@atexit.register
def _print_unraised() -> None:
    # A daemon thread that is stuck in a call must not keep the process from ending.
    if LOCK.acquire(timeout=5):
        try:
            if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1"):
                abandon_devices("Ctrl-C ended the program")
            drain()
        except Exception as error:
            more = f" (and {len(_unraised)} more)" if _unraised else ""
            print(f"Treadle: a queued call failed, and nothing read its results{more}:", file=sys.stderr)
            print(f"{type(error).__name__}: {error}", file=sys.stderr)
        finally:
            LOCK.release()
