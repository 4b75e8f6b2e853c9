"""`td.share`: a Resident's own memory, for other libraries."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

from treadle.backends.base import Allocation, Driver
from treadle.backends.host import data_of
from treadle.backends.registry import BACKENDS, HOST
from treadle.runtime import deferral, dlpack, libraries, queue
from treadle.runtime.arguments import Composite
from treadle.runtime.host_arrays import HostArray
from treadle.runtime.residents import Resident, whole_storage_of
from treadle.runtime.settings import current
from treadle.runtime.storage import Storage
from treadle.runtime.tiers import driver_for


class SharedArray:
    """What `td.share` gives: an array for `from_dlpack`, which keeps the memory alive."""

    def __init__(self, array: HostArray, driver: Driver) -> None:
        self._array, self._driver = array, driver

    def __repr__(self) -> str:
        return f"<shared {self._array.dtype} array of shape {self._array.shape} on {self._driver.name}>"

    def __array__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("what td.share gives is for a library's from_dlpack(); for a NumPy copy, use read()")

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._driver.dlpack_device or self._array.__dlpack_device__()

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        device = self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(map(int, dl_device)) != device):
            raise BufferError(
                f"td.share gives the memory on {self._driver.name} itself; for a copy, use read()"
            )
        with queue.LOCK:
            self._driver.hand_over(stream)
        return dlpack.capsule_of(self._array, device, max_version)


class _Lease:
    """Owns a device's memory for as long as the Resident or another library uses it."""

    _garbage, _attended = queue.garbage, queue.attended

    def __init__(self, driver: Driver, allocation: Allocation) -> None:
        self._held = driver, allocation

    def __del__(self) -> None:
        self._garbage.append(self._held)
        self._attended.add(self._held[0])


def share(resident: Resident) -> SharedArray:
    """Exports a Resident's own memory through DLPack, as in `torch.from_dlpack(td.share(r))`.

    The Resident moves to CUDA, or to the CPU if that tier is missing or not preferred, and stays there. Each
    side sees what the other writes, and the memory lasts while either holds it. The call does not wait.
    """
    given = resident.__treadle_resident__() if hasattr(resident, "__treadle_resident__") else resident
    if isinstance(given, Composite):
        raise TypeError("DLPack has no counts; share a Resident that a kernel has filled from the list")
    if not isinstance(given, Resident):
        remedy = "pass its resident()" if hasattr(given, "resident") else "make one with td.resident()"
        raise TypeError(f"td.share takes a Resident, not a {type(resident).__name__}; {remedy}")
    if given.dtype.names:
        raise TypeError("DLPack has no structs; copy the field that you need to a Resident of its own")
    deferral.refuse("td.share()")
    with queue.LOCK:
        storage = whole_storage_of(given, "td.share()")
        if storage.exposed is None:
            _expose(storage, _sharing_driver())
        driver, memory = storage.lent_on, storage.exposed
        assert driver and memory is not None
        if storage.mark and (storage.mark.settled or driver is HOST):
            queue.raise_marked(storage.mark)
        elif storage.mark:
            queue.watch(storage.mark, driver)
        array = memory.view(given.dtype).reshape(given.shape)
        array.flags.writeable = storage.read_only_because is None
        return SharedArray(array, driver)


def _sharing_driver() -> Driver:
    settings = current()
    tiers = (x for x, backend in BACKENDS.items() if backend.dlpack_types and x in (settings.prefer or [x]))
    return next((found for tier in tiers if isinstance(found := driver_for(tier, settings), Driver)), HOST)


def _expose(storage: Storage, driver: Driver) -> None:
    if storage.lent_on:
        raise TypeError(
            "rt.buffer() has given out this Resident's buffer, so it cannot move; share td.copy() of it"
        )
    storage.handle_on(driver)
    own = storage.allocations[driver]
    if driver.dlpack_device:
        lease, streams = (
            _Lease(driver, own),
            functools.partial(libraries.current_streams, driver.dlpack_device[1]),
        )
        storage.allocations[driver] = borrowed = driver.borrow(own.handle, own.nbytes, lease, ())
        for each in (own, borrowed):
            driver.keep_order(each, streams)
        storage.exposed = dlpack.ghost(own.handle, [own.nbytes], None, dlpack.BYTE, lease, is_read_only=False)
    else:
        storage.exposed = data_of(own)
    storage.written_on(driver)
    storage.lent_on = driver
