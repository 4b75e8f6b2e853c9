"""Runs a fuse scope of a form that has run before by making the same launches, with nothing recorded.

It is for a library that knows when its calls repeat, as tensors do from step to step. The launches, marks and
reports are those of the scope itself, so a repeat differs only in its speed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from treadle.backends.base import Driver
from treadle.bounded import keep
from treadle.errors import TierError
from treadle.graph.nodes import Step, next_serial
from treadle.recording.batches import Batch, PlannedLaunch
from treadle.recording.scopes import Scope, fuse, rehearsed
from treadle.runtime import deferral, foreign, queue, reports
from treadle.runtime.executor import Runner
from treadle.runtime.launches import LoadedLaunch, picker
from treadle.runtime.residents import Resident, raw_storage, storage_of
from treadle.runtime.settings import current
from treadle.runtime.storage import Storage, new_storage

Part = Callable[[Scope, int], None]
"""Makes the calls of the part at a position. It may be asked for one part without those before it."""

_MARK = attrgetter("mark")
_MOST_FORMS = 256
_MOST_KEPT_BYTES = 256 << 20
"""The most scratch memory that all forms together keep from one run to the next."""

_repeats: dict[Hashable, _Repeat | bool] = {}
"""True for a form that has been seen once, and False for one that cannot be repeated."""
_keeping: dict[_Repeat, int] = {}
"""The bytes of scratch memory that each keeps, with the one that ran last at the end."""


def unset(array: Resident) -> Resident:
    """Notes that a new array of zeros will be overwritten before it is read, so that no tier fills it."""
    raw_storage(array).is_blank = True
    return array


def run_scope(form: Hashable, arrays: Sequence[Resident], numbers: Sequence[Any], record: Part) -> None:
    """Runs one fuse scope, which has a part for each of `numbers`.

    Unless `form` is None, the caller promises that an equal one makes the same calls on `arrays` and on the
    scope's own arrays, whatever the `numbers`. A part whose numbers have changed is recorded again.
    """
    with queue.LOCK:
        key, storages = (form, current()), list(map(storage_of, arrays))
        may_repeat = form is not None and not (deferral.active() or foreign.LIVE) and _are_plain(storages)
        if (found := may_repeat and _repeats.get(key)) is None:
            keep(_repeats, key, True, _MOST_FORMS)
        if isinstance(found, _Repeat) and found.run(storages, numbers, record):
            return
    first, ends = next_serial(), [0]

    def learn(batch: Batch) -> None:
        _repeats[key] = False
        with contextlib.suppress(_Unrepeatable):
            _repeats[key] = _Repeat(batch, storages, first, numbers, ends)

    with fuse() as scope:
        for at in range(len(numbers)):
            record(scope, at)
            ends += [len(scope._nodes())] if found is True else []
        if found is True:
            scope._before_running = learn


def _are_plain(storages: list[Storage]) -> bool:
    """Whether each has memory of its own, which only calls can reach."""
    for each in storages:
        if each.exposed is not None or each.lent_on or each.read_only_because is not None:
            return False
    return len(set(storages)) == len(storages)


def _free_scratch(most_bytes: int = 0) -> None:
    while sum(_keeping.values()) > most_bytes or len(_keeping) > _MOST_FORMS:
        del _keeping[oldest := next(iter(_keeping))]
        oldest.free()


queue.ON_SHORTAGE.append(_free_scratch)


class _Unrepeatable(Exception):
    pass


class _NotedLaunch(NamedTuple):
    planned: PlannedLaunch
    """Without its arrays, which it must not keep alive."""
    runner: Runner
    numbers: list[Any]
    arrays: Callable[[Sequence[Any]], Sequence[Any]]
    """Picks its arrays among all."""
    fresh: list[int]
    """The scratch arrays whose lives start with it."""
    zeroed: list[int]
    """Those of them that it needs filled."""


class _Direct(NamedTuple):
    """A launch that needs nothing but handles."""

    launch: LoadedLaunch
    run: Callable[..., Sequence[Any]]
    handles: Callable[[Sequence[Any]], Sequence[Any]]
    numbers: Sequence[Any]


class _Repeat:
    """The launches of a scope, whose arrays are numbered: first the given ones, and then its scratch memory.

    Scratch arrays of one size whose lives do not overlap have the same number.
    """

    def __init__(
        self, batch: Batch, given: list[Storage], first: int, numbers: Sequence[Any], ends: list[int]
    ) -> None:
        """The arrays after the serial `first` are the scope's own. `ends` has where each part starts."""
        planned = batch.launches()
        if not planned:
            raise _Unrepeatable
        self._numbers, self._ends = list(numbers), ends
        self._steps = [(_subject(step), step.numbers) for step in batch.steps]
        self._sizes: list[tuple[int, int, bool]] = []
        """Of each scratch array, its bytes, those of a row, and whether it needs memory."""
        self._scratch: list[Storage] = []
        self._scratch_handles: list[Any] = []
        self._launches: list[_NotedLaunch] = []
        self._direct: list[_Direct | None] = []
        self._uses: dict[int, tuple[bool, bool]] = {}
        """Whether each given array is written, and whether that is before anything reads it."""
        places, free = {x: at for at, x in enumerate(given)}, dict[Hashable, list[int]]()
        last = {array: each for each in planned for array in each.arrays}
        for each in planned:
            fresh = [x for x in dict.fromkeys(each.arrays) if x not in places]
            for array in fresh:
                if array.serial < first or array.pattern is None or any(array.pattern):
                    raise _Unrepeatable
                size = array.nbytes, array.itemsize, array not in each.registers
                places[array] = free[size].pop() if free.get(size) else len(given) + len(self._sizes)
                self._sizes += [size] * (places[array] == len(given) + len(self._sizes))
            self._add(each, [places[x] for x in each.arrays], fresh, len(given))
            for array in dict.fromkeys(each.arrays):
                if last[array] is each and places[array] >= len(given):
                    free.setdefault(self._sizes[places[array] - len(given)], []).append(places[array])
        self._driver: Driver = self._launches[0].runner.driver
        if any(each.runner.driver is not self._driver for each in self._launches):
            raise _Unrepeatable

    def _add(self, planned: PlannedLaunch, places: list[int], fresh: list[Storage], given: int) -> None:
        numbers = [number for at in planned.steps for number in self._steps[at][1]]
        runner, _ = planned.executable.prepare(numbers, planned.settings)
        overwritten: set[int] = set()
        if only := runner.only_launch(numbers):
            launch, passed = only
            overwritten = {places[slot] for slot in launch.step.overwritten}
            handles = picker([places[slot] for slot in launch.step.buffers])
        self._direct.append(only and _Direct(launch, launch.launch.run, handles, passed))
        for slot, at in enumerate(places):
            if at < given:
                writes, overwrites = self._uses.get(at, (False, at in overwritten))
                self._uses[at] = writes or slot in runner.written, overwrites
        own = {array: places[planned.arrays.index(array)] for array in fresh}
        zeroed = [
            at for x, at in own.items() if not (x.is_blank or x in planned.registers or at in overwritten)
        ]
        planned = planned._replace(arrays=[], registers=set())
        self._launches.append(_NotedLaunch(planned, runner, numbers, picker(places), [*own.values()], zeroed))

    def free(self) -> None:
        for each in self._scratch:
            each.free()
        self._scratch = []

    def run(self, given: list[Storage], numbers: Sequence[Any], record: Part) -> bool:
        """Gives False, having run nothing, if the scope must be recorded after all."""
        driver = self._driver
        if queue.attended:
            queue.attend()
        if queue.garbage:
            queue.collect()
        # While it runs, a shortage of memory must not take its own.
        _keeping.pop(self, None)
        try:
            if driver.loss:
                raise _Unrepeatable
            launches, direct = self._launches, self._direct
            if numbers != self._numbers:
                launches, direct = self._revised(numbers, record)
            self._allocate()
        except (_Unrepeatable, TierError, MemoryError):
            self._scratch = []
            return False
        handles = [None] * len(given) + self._scratch_handles
        for at, (writes, overwrites) in self._uses.items():
            handles[at] = given[at].handle_for(driver, writes, overwrites=overwrites)
        try:
            self._launch([*given, *self._scratch], handles, launches, direct)
        finally:
            _keeping[self] = sum(each.nbytes for each in self._scratch if each.valid) + 1
            _free_scratch(_MOST_KEPT_BYTES)
        return True

    def _allocate(self) -> None:
        if not self._scratch:
            self._scratch = [new_storage(nbytes, row, is_transient=True) for nbytes, row, _ in self._sizes]
            pairs = zip(self._scratch, self._sizes, strict=True)
            self._scratch_handles = [x.handle_on(self._driver) if size[2] else None for x, size in pairs]

    def _revised(
        self, numbers: Sequence[Any], record: Part
    ) -> tuple[list[_NotedLaunch], list[_Direct | None]]:
        """Returns the launches for other numbers. Those that take any are chosen again, with their guards."""
        changed: dict[int, list[Any]] = {}
        for at in (
            at for at, pair in enumerate(zip(numbers, self._numbers, strict=True)) if pair[0] != pair[1]
        ):
            steps, positions = rehearsed(record, at), range(*self._ends[at : at + 2])
            if list(map(_subject, steps)) != [self._steps[each][0] for each in positions]:
                raise _Unrepeatable
            changed.update(zip(positions, (step.numbers for step in steps), strict=True))
        launches, direct = list(self._launches), list(self._direct)
        for at, launch in enumerate(launches):
            if not changed.keys().isdisjoint((planned := launch.planned).steps):
                own = [x for step in planned.steps for x in changed.get(step, self._steps[step][1])]
                runner, _ = planned.executable.prepare(own, planned.settings)
                if runner.driver is not self._driver:
                    raise _Unrepeatable
                launches[at], direct[at] = launch._replace(runner=runner, numbers=own), None
        return launches, direct

    def _launch(
        self,
        arrays: list[Storage],
        handles: list[Any],
        launches: list[_NotedLaunch],
        direct: list[_Direct | None],
    ) -> None:
        for array in self._scratch:
            array.mark = None
        # Until something has a mark, there is none to pass on.
        is_accounted = bool(reports.OPEN) or any(map(_MARK, arrays))
        for each, quick in zip(launches, direct, strict=True):
            for at in each.zeroed:
                arrays[at].fill(bytes(4 if arrays[at].nbytes % 4 == 0 else 1))
            if quick:
                outcome = quick.run(*quick.handles(handles), *quick.numbers)
                if not (is_accounted or any(outcome)):
                    continue
            for at in each.fresh:
                arrays[at].mark = None
            taken = [()] * len(each.planned.steps)
            with reports.because(each.planned.why) if reports.OPEN else contextlib.nullcontext():
                if quick:
                    marks = quick.launch.account(outcome, each.arrays(arrays), taken)
                else:
                    marks = each.runner.run(each.arrays(arrays), each.numbers, taken)[1]
            is_accounted = is_accounted or any(marks)


def _subject(step: Step) -> object:
    return getattr(step, "routine", step.name)
