"""One call of a routine: moves its arrays to its tier, runs it, and passes marks on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from treadle.backends.base import Allocation, Counters, DeviceNumber, Driver, size_of
from treadle.backends.cpu.driver import HOST
from treadle.lang.types import TupleType, ValueType
from treadle.runtime import deferral, host_arrays, queue, reports
from treadle.runtime.host_arrays import HostArray
from treadle.runtime.routines import Plan, Routine
from treadle.runtime.scalars import Scalar, on_host
from treadle.runtime.settings import Settings, current
from treadle.runtime.storage import Storage


class Runnable(Protocol):
    """A routine, or a recorded program."""

    name: str
    writes: tuple[bool, ...]

    def plan(self, numbers: Sequence[Any], settings: Settings) -> Plan | None: ...


class Operands:
    """A call's arguments as its function takes them."""

    __slots__ = ("arrays", "clears", "is_queued", "numbers", "scalars")

    def __init__(self) -> None:
        self.arrays: list[Storage | HostArray] = []
        """One for each buffer."""
        self.numbers: list[Any] = []
        """One for each parameter: a number, or a `DeviceNumber`."""
        self.scalars: list[Scalar] = []
        """Those that `numbers` came from."""
        self.is_queued = False
        """Whether anything resident is among them."""
        self.clears = False
        """Whether the call replaces all of what it writes, and with that its mark."""


def run(routine: Routine, operands: Operands, result: ValueType | None, settings: Settings) -> Any:
    """The caller holds the queue's lock."""
    if recorder := deferral.active():
        return recorder.call(routine, operands, result, current())
    for array, writes in zip(operands.arrays, routine.writes, strict=True):
        if writes and type(array) is Storage and array.read_only_because is not None:
            array.require_writable()
    return execute(routine, operands, result, settings)


def execute(routine: Runnable, operands: Operands, result: ValueType | None, settings: Settings) -> Any:
    numbers = operands.numbers
    for scalar in operands.scalars:
        scalar._require_settled()
    plan = routine.plan(numbers, settings)
    if plan is None:
        numbers = on_host(numbers)
        plan = routine.plan(numbers, settings)
        assert plan
    driver = plan.driver
    queue.collect()
    staging = Staging(driver)
    try:
        handles, written, taken = [], [], []
        # One loop with no call for an array that is in place, since a training step passes dozens.
        for array, writes in zip(operands.arrays, routine.writes, strict=True):
            if not isinstance(array, Storage):
                handles.append(staging.handle(array, writes))
                continue
            valid = array.valid
            handles.append(
                valid[driver] if len(valid) == 1 and driver in valid else array.handle_for(driver, writes)
            )
            if writes:
                written.append(array)
            if array.mark is not None and not (writes and operands.clears):
                taken.append(array.mark)
        handles += (
            staging.temporary(size_of(each, {}), each.itemsize).handle for each in plan.variant.scratch
        )
        passed = [each.address if type(each) is DeviceNumber else each for each in numbers]
        fault, *results = plan.launch.run(*handles, *passed)
        marks = [*taken, *(scalar._mark for scalar in operands.scalars)]
        mark = account(routine.name, plan, fault, written, marks)
        if staging.writes_host or not operands.is_queued:
            driver.submit()
            queue.raise_marked(mark)
            staging.copy_back()
    finally:
        staging.release()
    if result is None:
        return None
    return scalars_of(result, results, mark) if operands.is_queued else result.build(on_host(results))


def account(
    name: str, plan: Plan, fault: Any, written: Sequence[Storage], taken: Iterable[queue.Mark | None]
) -> queue.Mark | None:
    """Notes what a call that was just queued has done."""
    mark = queue.mark_for(name, plan.variant.sites, fault, taken)
    for storage in written:
        if len(storage.valid) != 1 or storage.lent_on or plan.driver not in storage.valid:
            storage.written_on(plan.driver)
        storage.mark = mark
    if reports.OPEN:
        reports.record([name], plan.driver.name, plan.launch)
    return mark


def scalars_of(type: ValueType, numbers: Sequence[Any], mark: queue.Mark | deferral.Pending | None) -> Any:
    """A Scalar, or a tuple of them."""
    if not isinstance(type, TupleType):
        return Scalar(type, tuple(numbers), mark)
    remaining = iter(numbers)
    return tuple(scalars_of(item, [next(remaining) for _ in range(item.count)], mark) for item in type.items)


class Staging:
    """Brings a call's arrays to its tier, and what it wrote of the host's own arrays back."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._temporaries: list[Allocation] = []
        self._copies: list[HostArray] = []
        self._written: list[tuple[HostArray, HostArray, Allocation | None]] = []

    @property
    def writes_host(self) -> bool:
        return bool(self._written)

    def temporary(self, nbytes: int, itemsize: int, *, for_upload: bool = False) -> Allocation:
        self._temporaries.append(self._driver.allocate(nbytes, itemsize, for_upload=for_upload))
        return self._temporaries[-1]

    def handle(self, array: Storage | HostArray, writes: bool) -> Any:
        if isinstance(array, Storage):
            if len(array.valid) == 1 and self._driver in array.valid:
                return array.valid[self._driver]
            return array.handle_for(self._driver, writes)
        self._copies.append(dense := host_arrays.dense(array))
        allocation = None
        if self._driver is not HOST:
            allocation = self.temporary(dense.nbytes, host_arrays.row_bytes(dense), for_upload=True)
            self._driver.upload(allocation, host_arrays.bytes_of(dense))
            Counters.uploads += 1
        if writes:
            self._written.append((array, dense, allocation))
        if allocation:
            return allocation.handle
        from treadle.backends.cpu.native import address_of

        return address_of(dense)

    def copy_back(self) -> None:
        for array, dense, allocation in self._written:
            if allocation:
                self._driver.download(allocation, host_arrays.bytes_of(dense))
                Counters.readbacks += 1
            if dense is not array:
                np.copyto(array, dense)

    def release(self) -> None:
        while self._temporaries:
            self._driver.release(self._temporaries.pop())
