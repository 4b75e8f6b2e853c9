"""The memory in which scatters add up. Each leaves it all zeros, so one block on a tier serves them all."""

from __future__ import annotations

import contextlib
import mmap

import numpy as np

from treadle.backends.base import Driver
from treadle.runtime.queue import ON_SHORTAGE
from treadle.runtime.storage import Storage, borrowed_storage, new_storage

_LARGEST_KEPT = 512 << 20
_idle: dict[Driver, Storage] = {}


def take(driver: Driver, nbytes: int) -> Storage:
    """Returns zeros, which the caller gives back only if it is sure that they are zeros again."""
    if (kept := _idle.pop(driver, None)) and kept.nbytes >= nbytes and not driver.loss:
        return kept
    if kept:
        kept.free()
    nbytes = max(nbytes + -nbytes % 16, 16)
    if driver.shares_host_memory:
        # The system gives zeroed pages as they are touched, and most never are.
        pages = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        return borrowed_storage(np.frombuffer(pages, np.uint8))
    return new_storage(nbytes, is_blank=False, is_transient=True)


def give_back(driver: Driver, storage: Storage) -> None:
    if storage.nbytes <= _LARGEST_KEPT:
        _idle[driver] = storage
    else:
        storage.free()


@ON_SHORTAGE.append
def _forget() -> None:
    while _idle:
        _idle.popitem()[1].free()
