"""A call's arguments as a graph takes them, and the staging of the host's own arrays."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from treadle.backends.registry import HOST
from treadle.runtime import host_arrays
from treadle.runtime.host_arrays import HostArray
from treadle.runtime.storage import Storage, borrowed_storage


class Operands:
    __slots__ = ("arrays", "clears", "is_queued", "marks", "numbers")

    def __init__(
        self,
        arrays: Iterable[Storage | HostArray] = (),
        numbers: Iterable[Any] = (),
        marks: Iterable[Any] = (),
        *,
        is_queued: bool = True,
        clears: bool = False,
    ) -> None:
        self.arrays = list(arrays)
        """One array for each of the routine's buffers."""
        self.numbers = list(numbers)
        """One Python number or `DeviceNumber` for each of the routine's parameters."""
        self.marks = list(marks)
        """The marks of the Scalars that the numbers came from."""
        self.is_queued = is_queued
        """Whether anything resident is among them, so that the call need not wait."""
        self.clears = clears
        """Whether the call overwrites its outputs entirely, which removes their marks of earlier failures."""

    def extend(self, more: Operands) -> None:
        self.arrays += more.arrays
        self.numbers += more.numbers
        self.marks += more.marks


def host_numbers(numbers: Iterable[Any]) -> list[Any]:
    """Gives the numbers that the host has, and None for the others."""
    return [each if isinstance(each, (int, float)) else None for each in numbers]


class Staging:
    """Gives each host array a `Storage` for one run, so that it moves between tiers as a Resident does."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        self.arrays = list(arrays)
        self._staged: dict[int, tuple[HostArray, HostArray]] = {}
        storages: dict[int, Storage] = {}
        for at, array in enumerate(arrays):
            if isinstance(array, np.ndarray):
                # An array that is passed twice is only read, and is uploaded once. But an empty one
                # overlaps nothing, so it may be written too, and a GPU cannot bind one buffer both ways.
                if id(array) not in storages or not array.size:
                    self._staged[at] = array, (dense := host_arrays.dense(array))
                    storages[id(array)] = borrowed_storage(dense)
                self.arrays[at] = storages[id(array)]

    def is_written(self, written: Collection[int]) -> bool:
        return any(at in written for at in self._staged)

    def copy_back(self, written: Collection[int]) -> None:
        for at, (array, dense) in self._staged.items():
            if at in written and HOST not in self.arrays[at].valid:
                self.arrays[at].read_into(host_arrays.bytes_of(dense))
            if at in written and dense is not array:
                np.copyto(array, dense)

    def release(self) -> None:
        for at in self._staged:
            self.arrays[at].free()
