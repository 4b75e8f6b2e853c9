"""The contents of a Resident, and which tiers have them now. Callers hold the queue's lock."""

from __future__ import annotations

import functools
import math
import weakref
from typing import Any, ClassVar, NamedTuple

import numpy as np

from treadle import ir
from treadle.backends.base import ON_LOSS, Allocation, Bytes, Counters, Download, Driver
from treadle.backends.host import HostAllocation, address_of, data_of
from treadle.backends.registry import HOST
from treadle.errors import DeviceError
from treadle.graph.nodes import ArrayName
from treadle.runtime import host_arrays, queue

_storages: dict[int, weakref.ref[Storage]] = {}
"""By serial. A `WeakSet` would run Python code twice for each array that a call makes."""
_anchors: dict[int, dict[Driver, Allocation]] = {}
"""Keeps device allocations reachable, so that collecting a cycle cannot finalise ones to be reused."""


class Storage(ArrayName):
    """An array's contents, on the tiers that have them now. A Resident and its views share one."""

    _garbage, _storages, _anchors, serial = queue.garbage, _storages, _anchors, -1
    """`__del__` needs these on the class: it also runs at exit, and after Ctrl-C has ended `__init__`."""
    frees: ClassVar[list[int]] = [0]
    """How many have been freed, as is one whose size changes. A list spares the class a change each time."""
    is_snapshot = False
    """Whether it belongs to no Resident, but holds the copy of a host array that a recorded call took."""
    read_only_because: str | None = None
    """Why it may not be written. Only new calls test this, so one recorded earlier may still write it."""
    write_back: Any = None
    """If it is the copy of a slice, a call may write it all the same, and then calls this `WriteBack`."""
    exposed: host_arrays.HostArray | None = None
    """If another library can reach its memory, an array with that address, which may be a device's."""
    strides: ir.Strides | None = None
    """None unless it is another library's array, and is not laid out as ours are."""

    def __init__(self, nbytes: int, itemsize: int, *, is_transient: bool = False) -> None:
        """A transient storage lasts for a single run, so `td.memory()` does not count it."""
        super().__init__(nbytes, itemsize)
        self.allocations: dict[Driver, Allocation] = {}
        """A device's allocation is kept while another tier has the contents, so that its buffer stays."""
        self.valid: dict[Driver, Any] = {}
        """The handle of each allocation that has the contents. A call that writes leaves only its own."""
        self.pattern: bytes | None = None
        """The bytes that the contents repeat, as after a fill, as long as no allocation holds them."""
        self.mark: queue.Mark | None = None
        self.lent_on: Driver | None = None
        """The driver whose memory was given out. The user may write that, so no other copy is valid."""
        self.keeps_host_copy = False
        """Whether it is known to go back and forth, which makes a copy on the host worth its memory."""
        self.drawn_on: str | None = None
        """The tier of the last draw that read it."""
        if not is_transient:
            _storages[self.serial] = weakref.ref(self)

    def __del__(self) -> None:
        self._storages.pop(self.serial, None)
        for held in self._anchors.pop(self.serial, {}).items():
            if not held[0].shares_host_memory:
                self._garbage.append(held)

    def require_writable(self) -> None:
        if self.read_only_because is not None:
            raise ValueError(f"this Resident is read-only: {self.read_only_because}")

    def overlaps(self, other: Storage) -> bool:
        ours, theirs = self.exposed, other.exposed
        return self is other or (
            ours is not None and theirs is not None and host_arrays.overlap(ours, theirs)
        )

    def free(self) -> None:
        self.frees[0] += 1
        for driver, allocation in self.allocations.items():
            driver.release(allocation)
        self.allocations.clear()
        self.valid, self.pattern, self.mark, self.nbytes = {}, None, None, 0
        self.lent_on = self.exposed = None

    def forget(self, driver: Driver) -> None:
        """Drops a lost driver's copy. If it was the only one, the array is marked until it is written."""
        del self.allocations[driver]
        if self.lent_on is driver:
            self.lent_on = self.exposed = None
        if driver in self.valid:
            del self.valid[driver]
            if not self.valid:
                self.pattern, self.is_blank = bytes(math.gcd(self.nbytes, 4)), False
                message = f"this array's contents are gone, and write() gives it new ones: {driver.loss}"
                self.mark = queue.failed_mark(DeviceError, message)

    @property
    def home(self) -> Driver:
        """A tier that has the contents: a device if one does, and otherwise the host."""
        return next((driver for driver in self.valid if driver is not HOST), HOST)

    def _allocation(self, driver: Driver, *, for_upload: bool = False) -> Allocation:
        if driver not in self.allocations:
            if queue.garbage:
                queue.collect()
            if driver is not HOST:
                _anchors[self.serial] = self.allocations
            self.allocations[driver] = queue.with_room(
                functools.partial(driver.allocate, self.nbytes, self.itemsize, for_upload=for_upload)
            )
        return self.allocations[driver]

    def handle_on(self, driver: Driver, *, overwrites: bool = False) -> Any:
        """Brings the contents to a tier, if they are not there."""
        if driver in self.valid:
            return self.valid[driver]
        if self.lent_on:
            return self._carry(self.lent_on, driver).handle
        if self.pattern is not None:
            allocation = self._allocation(driver)
            if not (overwrites or self.is_blank):
                driver.fill(allocation, self.pattern)
            self.pattern = None
        elif driver is HOST:
            self.read_into(data_of(self._allocation(HOST)))
            self.keeps_host_copy = True
        else:
            self.handle_on(HOST)
            driver.upload(self._allocation(driver, for_upload=True), data_of(self.allocations[HOST]))
            Counters.uploads += 1
            if not self.keeps_host_copy:
                del self.valid[HOST], self.allocations[HOST]
        self.valid[driver] = self.allocations[driver].handle
        return self.valid[driver]

    def handle_for(self, driver: Driver, writes: bool, *, overwrites: bool = False) -> Any:
        """Returns the handle for a call. A write first drops other tiers' copies, as Ctrl-C may halt it."""
        handle = self.handle_on(driver, overwrites=overwrites)
        if writes and len(self.valid) > 1:
            self.valid = {driver: handle}
        return handle

    def _carry(self, source: Driver, target: Driver) -> Allocation:
        source.download(self.allocations[source], data := np.empty(self.nbytes, np.uint8))
        target.upload(self._allocation(target), data)
        Counters.readbacks += source is not HOST
        Counters.uploads += target is not HOST
        return self.allocations[target]

    def written_on(self, driver: Driver) -> None:
        if self.lent_on and driver is not self.lent_on:
            self._carry(driver, self.lent_on)
            return
        self.valid, self.pattern = {driver: self.allocations[driver].handle}, None

    def read_into(self, out: Bytes) -> None:
        if self.pattern is not None:
            out.reshape(-1, len(self.pattern))[:] = np.frombuffer(self.pattern, np.uint8)
            return
        driver = HOST if HOST in self.valid else self.home
        driver.download(self.allocations[driver], out)
        Counters.readbacks += driver is not HOST

    def begin_read(self) -> Download:
        if self.pattern is not None or HOST in self.valid:
            self.read_into(data := np.empty(self.nbytes, np.uint8))
            return Download(data)
        Counters.readbacks += 1
        return self.home.begin_download(self.allocations[self.home])

    def write(self, data: Bytes) -> None:
        driver = self.home
        driver.upload(self._allocation(driver), data)
        Counters.uploads += driver is not HOST
        self.written_on(driver)
        self.mark = None

    def fill(self, pattern: bytes) -> None:
        if self.valid:
            driver = self.home
            driver.fill(self.allocations[driver], pattern)
            self.written_on(driver)
        else:
            self.pattern, self.is_blank = pattern, False
        self.mark = None

    def copy_from(self, source: Storage) -> None:
        if source.pattern is not None:
            self.fill(source.pattern)
        elif source.home is HOST:
            self.write(data_of(source.allocations[HOST]))
        else:
            driver = source.home
            driver.copy(source.allocations[driver], self._allocation(driver))
            self.written_on(driver)
        self.mark = source.mark


@ON_LOSS.append
def _forget_lost() -> None:
    for storage in _live_storages():
        for driver in [driver for driver in storage.allocations if driver.loss]:
            storage.forget(driver)


def _live_storages() -> list[Storage]:
    """Copies the table in one step, since other threads make storages without holding the lock."""
    return [storage for reference in _storages.copy().values() if (storage := reference())]


def new_storage(
    nbytes: int, itemsize: int = 0, *, is_blank: bool = True, is_transient: bool = False
) -> Storage:
    """Returns a storage of zeros, or a blank one of unspecified contents. It takes no memory until used."""
    storage = Storage(nbytes, itemsize, is_transient=is_transient)
    storage.pattern, storage.is_blank = bytes(math.gcd(nbytes, 4)), is_blank
    return storage


class _Borrowed(HostAllocation):
    def __init__(self, array: host_arrays.HostArray) -> None:
        self.data = host_arrays.bytes_of(array)
        self.nbytes = array.nbytes
        self.handle = address_of(array)


def borrowed_storage(array: host_arrays.HostArray) -> Storage:
    """Returns a storage whose memory on the host is that of a dense NumPy array, with no copy."""
    storage = Storage(array.nbytes, host_arrays.row_bytes(array), is_transient=True)
    storage.allocations[HOST] = allocation = _Borrowed(array)
    storage.valid[HOST], storage.keeps_host_copy = allocation.handle, True
    return storage


class Memory(NamedTuple):
    """The memory that Residents take, on all tiers together. `td.memory()` gives it."""

    buffers: int
    """The number of buffers. A Resident has one on each tier that holds a copy of it."""
    bytes: int
    """The size of those buffers together."""


def memory() -> Memory:
    """Gives the buffers and bytes that Residents take now, as a `td.Memory`.

    Freed buffers that a tier keeps for reuse are not counted.
    """
    with queue.LOCK:
        queue.collect()
        counts = [
            (len(storage.allocations) + (storage.pattern is not None), storage.nbytes)
            for storage in _live_storages()
        ]
    return Memory(sum(count for count, _ in counts), sum(count * nbytes for count, nbytes in counts))
