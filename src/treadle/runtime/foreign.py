"""Other libraries' arrays in a device's memory, which calls use where they lie."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from treadle import ir
from treadle.backends.base import Bytes, Counters, Driver
from treadle.backends.host import address_of
from treadle.backends.registry import BACKENDS
from treadle.errors import TierError
from treadle.runtime import dlpack, host_arrays, queue
from treadle.runtime.host_arrays import HostArray
from treadle.runtime.settings import current
from treadle.runtime.storage import Storage
from treadle.runtime.tiers import driver_for

REMEDY = "Another library's GPU array is never copied. To let it move, pass td.resident() of it."
_QUAD = 16
_DEFAULT_STREAM, _NO_ORDERING = 1, -1
"""As DLPack numbers streams."""

LIVE: weakref.WeakValueDictionary[Hashable, ForeignStorage] = weakref.WeakValueDictionary()
"""An array that is passed twice has one storage, so that fused calls see that they depend on each other."""


class _NoDevice(TierError, TypeError):
    """On a machine without the tier, such an array has always been a `TypeError`."""


def _torch_stream(ordinal: int) -> int | None:
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized()):
        return None
    return int(torch.cuda.current_stream(ordinal).cuda_stream)


def _cupy_stream(ordinal: int) -> int | None:
    cupy = sys.modules.get("cupy")
    return int(cupy.cuda.get_current_stream(ordinal).ptr) if cupy else None


_STREAM_FINDERS = {"torch": _torch_stream, "cupy": _cupy_stream}
"""The libraries that can be asked for their current stream."""
_IMMUTABLE = ("jax", "jaxlib")


def current_streams(ordinal: int) -> Iterator[int]:
    """Yields the current stream of each library that is in use and can be asked."""
    return (stream for find in _STREAM_FINDERS.values() if (stream := find(ordinal)) is not None)


class ForeignStorage(Storage):
    """It lasts while calls that take the array are being made. The queue watches the marks that it gets."""

    exposed: HostArray
    _attended = queue.attended

    def __init__(self, driver: Driver, array: HostArray) -> None:
        super().__init__(array.nbytes, host_arrays.row_bytes(array), is_transient=True)
        self.driver, self.exposed = driver, array
        self.libraries: set[str | None] = set()
        self.streams: set[int] = set()
        """Those that were current when a call was given the array."""
        if not array.flags.writeable:
            self.read_only_because = "it is another library's array, and that does not let it be written"
        address, layout = address_of(array), list[int]()
        # A call may use whole quads of an array of our own, beyond its end too.
        if array.size and (not array.flags.c_contiguous or address % _QUAD or array.nbytes % _QUAD):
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

    def __init__(self, driver: Driver, libraries: set[str | None], streams: set[int]) -> None:
        assert driver.dlpack_device
        self._ordinal, self._libraries, self._streams = driver.dlpack_device[1], libraries, streams

    def __call__(self) -> Iterator[int | None]:
        yield from self._streams
        for library in self._libraries:
            yield _STREAM_FINDERS[library](self._ordinal) if library else None


def storage_for(value: Any) -> ForeignStorage | None:
    """Returns the storage of another library's GPU array, or None for any other value. Raises `TypeError`."""
    if not callable(getattr(type(value), "__dlpack_device__", None)) or isinstance(value, np.ndarray):
        return None
    try:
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
        remedy = "The array is on another library's device; copy it to the CPU first."
        raise _NoDevice("a call on this array", {tier: driver}, remedy)
    assert driver.dlpack_device
    if ordinal != driver.dlpack_device[1]:
        raise TypeError(
            f"the array is on GPU {ordinal}, and Treadle uses GPU {driver.dlpack_device[1]}; move the array, "
            f"or call td.configure({tier}_device={ordinal})"
        )
    packages = [each.__module__.partition(".")[0] for each in type(value).__mro__]
    library = next((each for each in packages if each in _STREAM_FINDERS), None)
    if hasattr(value, "resolve_neg") and (value.is_neg() or value.is_conj()):
        raise TypeError(
            "the tensor's memory does not hold its values; pass its resolve_neg() or resolve_conj()"
        )
    # A library that cannot be asked for its stream makes ours wait for the array.
    stream = _NO_ORDERING if library else _DEFAULT_STREAM
    try:
        capsule = value.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        capsule = value.__dlpack__(stream=stream)
    array = dlpack.ghost_of(capsule, is_read_only=any(each in _IMMUTABLE for each in packages))
    host_arrays.require_size(array.shape)
    if not array.flags.aligned:
        raise TypeError("the array's numbers do not lie at multiples of their size; pass a copy")
    key = (driver, address_of(array), array.shape, array.strides, array.dtype, array.flags.writeable)
    with queue.LOCK:
        if not array.size or (storage := LIVE.get(key)) is None:
            storage = ForeignStorage(driver, array)
            LIVE[key if array.size else storage.serial] = storage
        storage.libraries.add(library)
        storage.streams.clear()
        storage.streams.update([_STREAM_FINDERS[library](ordinal) or 0] if library else [])
    return storage
