"""One launch of a schedule, loaded on a driver: it moves its arrays there, runs, and passes marks on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any

from treadle.backends.base import DeviceNumber, Driver
from treadle.compiler.schedule import LaunchStep
from treadle.runtime import queue, reports
from treadle.runtime.queue import Mark
from treadle.runtime.storage import Storage

_MARK = attrgetter("mark")


def _picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Returns a function that gives a list's items at these places."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class LoadedLaunch:
    """A loaded `LaunchStep`. `retained` has the schedule's own arrays by place. Raises `Declined`."""

    def __init__(
        self, step: LaunchStep, driver: Driver, numbers: Sequence[Any], retained: Mapping[int, Storage]
    ) -> None:
        self.step, self.driver = step, driver
        launch = reports.timed(driver, driver.load(step.code, [numbers[at] for at in step.numbers]))
        shapes = launch.loops or {}
        groups = [
            reports.Group(list(calls), driver.name, workgroup, indirect, why)
            for label, calls, why in step.groups
            for workgroup, indirect in [shapes.get(label, (None, False))]
        ]
        self.launch = launch._replace(groups=groups, labels=[group.label for group in step.groups])
        marked = {slot for call in step.calls for slot in (*call.takes, *call.writes)}
        written = {slot for call in step.calls for slot in call.writes}
        slots = dict.fromkeys(step.buffers)
        # A training step has dozens of temporaries. They never move, so their handles are looked up once.
        fixed = [slot for slot in slots if slot in retained and slot not in marked]
        moving = [slot for slot in slots if slot not in fixed]
        self._fixed = [retained[slot] for slot in fixed]
        self._fixed_handles: list[Any] = []
        self._moving = [(slot, slot in written, slot in step.overwritten) for slot in moving]
        self._written = [slot for slot in moving if slot in written]
        self._calls = [(name, sites, _picker(takes), writes) for name, sites, takes, writes in step.calls]
        self._numbers = _picker(step.numbers)
        places = {slot: at for at, slot in enumerate(moving + fixed)}
        order = [places[slot] for slot in step.buffers]
        self._arrange = None if order == list(range(len(order))) else itemgetter(*order)

    def run(self, arrays: Sequence[Any], numbers: list[Any], taken: Sequence[Iterable[Any]]) -> list[Any]:
        """Launches, stores the results in `numbers`, and returns each call's mark, as `account` does."""
        driver, step = self.driver, self.step
        if queue.garbage:
            queue.collect()
        handles = [
            valid[driver]
            if len(valid := arrays[slot].valid) == 1 and driver in valid
            else arrays[slot].handle_for(driver, writes, overwrites=overwrites)
            for slot, writes, overwrites in self._moving
        ]
        if self._fixed:
            self._fixed_handles = self._fixed_handles or [each.handle_on(driver) for each in self._fixed]
            handles += self._fixed_handles
        passed = self._numbers(numbers)
        if DeviceNumber in map(type, passed):
            passed = [each.address if type(each) is DeviceNumber else each for each in passed]
        outcome = self.launch.run(*(self._arrange(handles) if self._arrange else handles), *passed)
        for slot in self._written:
            storage = arrays[slot]
            if len(storage.valid) != 1 or storage.lent_on or driver not in storage.valid:
                storage.written_on(driver)
        for at, number in zip(step.results, outcome[len(step.calls) :], strict=False):
            numbers[at] = number
        return self.account(outcome, arrays, taken)

    def account(
        self, faults: Sequence[Any], arrays: Sequence[Any], taken: Sequence[Iterable[Any]]
    ) -> list[Any]:
        """Marks what each call wrote, and returns the marks. `taken` has the marks of each call's Scalars."""
        marks: list[Mark | None] = []
        for (name, sites, takes, writes), fault, inherited in zip(self._calls, faults, taken, strict=False):
            marks.append(mark := queue.mark_for(name, sites, fault, {*map(_MARK, takes(arrays)), *inherited}))
            for slot in writes:
                arrays[slot].mark = mark
        if reports.OPEN:
            names = [] if self.step.is_auxiliary else [call.name for call in self.step.calls]
            reports.record(names, self.driver.name, self.launch)
        return marks
