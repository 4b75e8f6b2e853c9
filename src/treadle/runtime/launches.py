"""One launch of a schedule, loaded on a driver: it moves its arrays there, runs, and passes marks on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any

from treadle.backends.base import DeviceNumber, Driver
from treadle.compiler.schedule import LaunchStep
from treadle.runtime import queue, reports
from treadle.runtime.queue import Mark
from treadle.runtime.storage import Storage


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Returns a function that gives a list's items at these places."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


@functools.lru_cache(maxsize=256)
def _compiled(parameters: str, text: str) -> Callable[..., Any]:
    """A training step has dozens of arrays. Written out one by one, they take half as long as in a loop."""
    made: Callable[..., Any] = eval(f"lambda {parameters}: {text}", {"fetch": _fetch})
    return made


def _fetch(storage: Storage, driver: Driver, writes: bool, overwrites: bool, moved: list[Storage]) -> Any:
    if writes:
        moved.append(storage)
    return storage.handle_for(driver, writes, overwrites=overwrites)


def _handles_of(step: LaunchStep, fixed: Sequence[int]) -> Callable[..., Any]:
    """Returns a function that brings a step's arrays to a driver, but for those whose handles it is given.

    It notes the written arrays that were not already on that driver alone.
    """
    written = {slot for call in step.calls for slot in call.writes}
    terms = {slot: f"fixed[{at}]" for at, slot in enumerate(fixed)}
    for slot in set(step.buffers).difference(fixed):
        is_ready = f"driver in (valid := arrays[{slot}].valid)" + " and len(valid) == 1" * (slot in written)
        fetch = f"fetch(arrays[{slot}], driver, {slot in written}, {slot in step.overwritten}, moved)"
        terms[slot] = f"valid[driver] if {is_ready} else {fetch}"
    return _compiled("arrays, driver, fixed, moved", f"[{', '.join(map(terms.__getitem__, step.buffers))}]")


def _marks_of(slots: Iterable[int]) -> Callable[..., set[Any]]:
    return _compiled("arrays, others", "{" + "".join(f"arrays[{slot}].mark, " for slot in slots) + "*others}")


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
        # A schedule's own temporaries never move, so their handles are looked up once.
        fixed = [slot for slot in dict.fromkeys(step.buffers) if slot in retained and slot not in marked]
        self._fixed = [retained[slot] for slot in fixed]
        self._fixed_handles: list[Any] = []
        self._handles, self._numbers = _handles_of(step, fixed), picker(step.numbers)
        self._calls = [(name, sites, _marks_of(takes), writes) for name, sites, takes, writes in step.calls]

    def run(self, arrays: Sequence[Any], numbers: list[Any], taken: Sequence[Iterable[Any]]) -> list[Any]:
        """Launches, stores the results in `numbers`, and returns each call's mark, as `account` does."""
        driver, step = self.driver, self.step
        if queue.garbage:
            queue.collect()
        if len(self._fixed_handles) < len(self._fixed):
            self._fixed_handles = [each.handle_on(driver) for each in self._fixed]
        moved: list[Storage] = []
        handles, passed = self._handles(arrays, driver, self._fixed_handles, moved), self._numbers(numbers)
        if DeviceNumber in map(type, passed):
            passed = [each.address if type(each) is DeviceNumber else each for each in passed]
        outcome = self.launch.run(*handles, *passed)
        for storage in moved:
            storage.written_on(driver)
        if step.results:
            for at, number in zip(step.results, outcome[len(step.calls) :], strict=False):
                numbers[at] = number
        return self.account(outcome, arrays, taken)

    def account(
        self, faults: Sequence[Any], arrays: Sequence[Any], taken: Sequence[Iterable[Any]]
    ) -> list[Any]:
        """Marks what each call wrote, and returns the marks. `taken` has the marks of each call's Scalars."""
        marks: list[Mark | None] = []
        for (name, sites, takes, writes), fault, inherited in zip(self._calls, faults, taken, strict=False):
            marks.append(mark := queue.mark_for(name, sites, fault, takes(arrays, inherited)))
            for slot in writes:
                arrays[slot].mark = mark
        if reports.OPEN:
            names = [] if self.step.is_auxiliary else [call.name for call in self.step.calls]
            reports.record(names, self.driver.name, self.launch)
        return marks
