"""Other libraries' arrays in a device's memory, which calls use where they lie."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from treadle import ir
from treadle.backends.base import Bytes, Counters, Driver
from treadle.backends.host import address_of
from treadle.backends.registry import BACKENDS
from treadle.errors import TierError
from treadle.runtime import deferral, dlpack, host_arrays, queue
from treadle.runtime.host_arrays import HostArray
from treadle.runtime.libraries import ArrayLibrary, is_immutable, library_of
from treadle.runtime.settings import current
from treadle.runtime.storage import Storage
from treadle.runtime.tiers import driver_for

REMEDY = "Another library's GPU array is never copied. To let it move, pass td.resident() of it."
QUAD = 16
DEFAULT_STREAM, _NO_ORDERING = 1, -1
"""As DLPack numbers streams."""

LIVE: dict[Hashable, weakref.ref[ForeignStorage]] = {}
"""An array that is passed twice has one storage, so that fused calls see that they depend on each other."""


class _NoDevice(TierError, TypeError):
    """On a machine without the tier, such an array has always been a `TypeError`."""


class ForeignStorage(Storage):
    """It lasts while calls that take the array are being made. The queue watches the marks that it gets."""

    exposed: HostArray
    _attended, _live = queue.attended, LIVE
    key: Hashable = None

    def __init__(self, driver: Driver, array: HostArray) -> None:
        super().__init__(array.nbytes, host_arrays.row_bytes(array), is_transient=True)
        self.driver, self.exposed = driver, array
        self.libraries: set[ArrayLibrary | None] = set()
        """Those of the objects that it was passed as, with None for one that cannot be asked."""
        self.streams: set[int] = set()
        """Those that were current when a call was given the array."""
        if not array.flags.writeable:
            self.read_only_because = "it is another library's array, and that does not let it be written"
        address, layout = address_of(array), list[int]()
        # A call may use whole quads of an array of our own, beyond its end too.
        if array.size and (not array.flags.c_contiguous or address % QUAD or array.nbytes % QUAD):
            axes = array.reshape(-1) if array.flags.c_contiguous else array
            self.strides, layout = ir.Strides(axes.ndim, array.itemsize), [*axes.shape, *axes.strides]
        if array.size:
            allocation = driver.borrow(address, array.nbytes, array, layout)
        else:
            allocation = driver.allocate(0, self.itemsize)
        self._anchors[self.serial] = self.allocations
        self.allocations[driver], self.valid[driver] = allocation, allocation.handle
        driver.keep_order(allocation, _StreamsOf(driver, self.libraries, self.streams))

    def __del__(self) -> None:
        super().__del__()
        self._attended.add(self.driver)
        if (entry := self._live.get(self.key)) and entry() in (None, self):
            del self._live[self.key]

    @property
    def mark(self) -> queue.Mark | None:
        return None

    @mark.setter
    def mark(self, mark: queue.Mark | None) -> None:
        if isinstance(mark, queue.Mark):
            queue.watch(mark, self.driver)

    def handle_on(self, driver: Driver, *, overwrites: bool = False) -> Any:
        if driver not in self.valid:
            reason = self.driver.loss or f"an array lies in another library's {self.driver.name} memory"
            raise TierError("this call", {driver.name: reason}, REMEDY)
        return self.valid[driver]

    def read_into(self, out: Bytes) -> None:
        array, driver = self.exposed, self.driver
        if not self.strides:
            super().read_into(out)
            return
        low, high = np.lib.array_utils.byte_bounds(array)
        span = driver.borrow(low, high - low, array, ())
        driver.keep_order(span, _StreamsOf(driver, self.libraries, self.streams))
        try:
            driver.download(span, data := np.empty(high - low, np.uint8))
        finally:
            driver.release(span)
        Counters.readbacks += 1
        seen = np.ndarray(array.shape, array.dtype, data, address_of(array) - low, array.strides)
        out.view(array.dtype).reshape(array.shape)[...] = seen


class _StreamsOf:
    """Finds the streams of an array's libraries. The driver holds it, so it must not hold the storage."""

    def __init__(self, driver: Driver, libraries: set[ArrayLibrary | None], streams: set[int]) -> None:
        assert driver.dlpack_device
        self._ordinal, self._libraries, self._streams = driver.dlpack_device[1], libraries, streams

    def __call__(self) -> Iterator[int | None]:
        yield from self._streams
        for library in self._libraries:
            yield library.stream(self._ordinal) if library else None


def storage_for(value: Any) -> ForeignStorage | None:
    """Returns the storage of another library's GPU array, or None for any other value. Raises `TypeError`."""
    if not callable(getattr(type(value), "__dlpack_device__", None)) or isinstance(value, np.ndarray):
        return None
    try:
        with deferral.unobserved():
            kind, ordinal = map(int, value.__dlpack_device__())
            tier = next((tier for tier, backend in BACKENDS.items() if kind in backend.dlpack_types), None)
            return _storage_on(tier, ordinal, value) if tier else None
    except (BufferError, RuntimeError, ValueError) as error:
        if isinstance(error, TierError):
            raise
        raise TypeError(f"the array cannot be shared: {error}") from None


def _storage_on(tier: str, ordinal: int, value: Any) -> ForeignStorage:
    driver = driver_for(tier, current())
    if isinstance(driver, str):
        remedy = "The array is on another library's device. Remove the cause, or copy it to the CPU first."
        raise _NoDevice("a call on this array", {tier: driver}, remedy)
    assert driver.dlpack_device
    if ordinal != driver.dlpack_device[1]:
        raise TypeError(
            f"the array is on GPU {ordinal}, and Treadle uses GPU {driver.dlpack_device[1]}; move the array, "
            f"or call td.configure({tier}_device={ordinal})"
        )
    library = library_of(type(value))
    if hasattr(value, "resolve_neg") and (value.is_neg() or value.is_conj()):
        raise TypeError(
            "the tensor's memory does not hold its values; pass its resolve_neg() or resolve_conj()"
        )
    # A library that cannot be asked for its stream makes ours wait for the array.
    stream = _NO_ORDERING if library else DEFAULT_STREAM
    try:
        capsule = value.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        capsule = value.__dlpack__(stream=stream)
    array = dlpack.ghost_of(capsule, is_read_only=is_immutable(type(value)))
    host_arrays.require_size(array.shape)
    if not array.flags.aligned:
        raise TypeError("the array's numbers do not lie at multiples of their size; pass a copy")
    key = (driver, address_of(array), array.shape, array.strides, array.dtype, array.flags.writeable)
    with queue.LOCK:
        if not (entry := LIVE.get(key)) or not (storage := entry()):
            storage = ForeignStorage(driver, array)
            # An empty array overlaps nothing, not even itself.
            storage.key = key if array.size else storage.serial
            LIVE[storage.key] = weakref.ref(storage)
        storage.libraries.add(library)
        storage.streams.clear()
        storage.streams.update([library.stream(ordinal) or 0] if library else [])
    return storage
