"""Calls a function that has arrays of its own: allocates those, and makes its array results."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.backends.base import Driver
from treadle.bounded import keep
from treadle.errors import CapacityError
from treadle.frontend.interface import LOG_WORDS, Interface
from treadle.graph.routines import Routine
from treadle.runtime import calls, deferral, host_arrays, queue
from treadle.runtime.arguments import Binding
from treadle.runtime.array_results import (
    ArrayMaker,
    array_maker,
    arrays_in,
    assembled,
    owners_in,
    position_of,
)
from treadle.runtime.creation import allocated
from treadle.runtime.guesses import FIRST_ROOM, grown, guessing, named_by
from treadle.runtime.operands import Operands
from treadle.runtime.printing import write_out
from treadle.runtime.queue import on_host
from treadle.runtime.scalars import scalars_of
from treadle.runtime.settings import Settings
from treadle.runtime.storage import Storage, new_storage
from treadle.runtime.translations import Instance

_LARGEST_KEPT = 1 << 20
"""Making a temporary of more bytes than this costs little beside using it."""
_kept: dict[ArrayCall, list[Storage | None]] = {}
"""The small temporaries of the calls that were last repeated."""


class ArrayCall:
    """All that follows from a call's numbers. It holds no argument, so it serves later such calls too."""

    def __init__(self, instance: Instance, binding: Binding, stays: bool) -> None:
        """`stays` says whether the results are to be resident."""
        assert instance.prologue
        self._name, self._result = instance.routine.name, instance.result
        self.interface = interface = instance.prologue.interface
        self._numbers = numbers = instance.prologue.numbers(binding.hints) or ()
        self.derived = [numbers[at] for at in interface.derived]
        self.own = [(tuple([max(numbers[at], 0) for at in x.extents]), x.itemsize) for x in interface.arrays]
        """The shape and the item size of each of the function's own arrays."""
        self.stays, self._first, self._owners = stays, len(binding.arrays), owners_in(binding)
        self._returned = list(dict.fromkeys(arrays_in(interface.result)))
        self._makers: list[ArrayMaker] = []

    @property
    def is_repeatable(self) -> bool:
        """Whether a fast path may make the call, which neither retries it nor has the host's operands."""
        has_views = any(each.buffer < self._first and each.argument is None for each in self._returned)
        return not (self.interface.capacities or self.interface.prints or has_views)

    def operands(self, binding: Binding) -> Operands:
        """Gives the function's operands, less its own arrays."""
        numbers = [*(binding.numbers[at] for at in self.interface.passed), *self.derived]
        return Operands(binding.arrays, numbers, binding.marks, is_queued=binding.is_queued)

    def new_arrays(self) -> list[Storage]:
        for shape, _ in self.own:
            host_arrays.require_size(shape)
        return [new_storage(*size) for size in self._sizes]

    def arrays_on(self, driver: Driver) -> tuple[list[Storage], list[Any]]:
        """Gives a fast path the function's own arrays, and their handles. It always has the same driver."""
        sizes = self._sizes
        if (kept := _kept.get(self)) is None:
            returned = {each.buffer - self._first for each in self._returned}
            kept = [
                new_storage(*size, is_transient=True)
                if size[0] <= _LARGEST_KEPT and at not in returned
                else None
                for at, size in enumerate(sizes)
            ]
            keep(_kept, self, kept, 16)
        arrays = [each or new_storage(*size) for each, size in zip(kept, sizes, strict=True)]
        for each in arrays:
            each.mark = None
        return arrays, [each.handle_on(driver) for each in arrays]

    @functools.cached_property
    def _sizes(self) -> list[tuple[int, int]]:
        return [(math.prod(shape) * itemsize, itemsize) for shape, itemsize in self.own]

    def results(self, computed: Sequence[Any], mark: Any, given: Sequence[Any], arrays: Sequence[Any]) -> Any:
        """`given` has the array arguments, and `arrays` the operands with the function's own."""
        result, makers = self._result, self._makers
        count = result.count if result else 0
        choosers, sizes = (
            computed[count : count + self.interface.choosers],
            computed[count + self.interface.choosers :],
        )
        if guesses := guessing.get():
            sizes = sizes and guesses.sizes(sizes)
        elif sizes or self.interface.capacities:
            deferral.refuse(f"calling `{self._name}`, whose result has a size that depends on data,")
            queue.raise_marked(mark)
        leaves = computed[:count]
        values = result and (scalars_of(result, leaves, mark) if self.stays else result.build(leaves))
        if self.interface.result == 0:
            return values
        if sizes or not makers:
            numbers = [*self._numbers, *on_host(sizes)]
            makers[:] = [
                array_maker(each, self._returned, numbers, self._owners, self.stays)
                for each in self._returned
            ]
        made = {each: make(given, arrays) for each, make in zip(self._returned, makers, strict=True)}
        for each in self._returned if choosers and not self.stays else ():
            if each.chooser is not None and choosers[each.chooser] >= 0:
                made[each] = given[position_of(self._owners, *each.choices[choosers[each.chooser]])]
        return assembled(self.interface.result, made, values)

    def settings_for(self, settings: Settings) -> Settings:
        return settings if self.stays or settings.prefer else settings.on_host()


def call(instance: Instance, binding: Binding, settings: Settings) -> Any:
    """Makes the call. If an array turns out to need more room, it undoes the call and makes it again."""
    routine, _, _, prologue = instance
    assert prologue
    if prologue.capacities and (guesses := guessing.get()):
        prologue.capacities = guesses.rooms(len(prologue.capacities))
    if not prologue.capacities or guessing.get():
        return _attempt(instance, binding, settings)
    deferral.refuse(f"calling `{routine.name}`, in which the size of an array depends on data,")
    largest = max((each.array.size for each in binding.given), default=0)
    # Room that a larger call once needed is not kept for ever.
    most = 64 * largest + (1 << 20)
    prologue.capacities = rooms = [min(max(room, FIRST_ROOM), most) for room in prologue.capacities]
    written = [array for array, writes in zip(binding.arrays, routine.writes, strict=False) if writes]
    undo = restorer(written)
    while True:
        try:
            return _attempt(instance, binding, settings)
        except CapacityError as error:
            rooms[named_by(error)] = grown(rooms[named_by(error)], error)
        undo()


def restorer(arrays: Sequence[Any]) -> Callable[[], None]:
    """Returns a function that gives storages and host arrays their present contents again."""
    saved = list(map(_snapshot, arrays))

    def restore() -> None:
        for array, before in zip(arrays, saved, strict=True):
            array.copy_from(before) if isinstance(array, Storage) else np.copyto(array, before)

    return restore


def _attempt(instance: Instance, binding: Binding, settings: Settings) -> Any:
    recorder = deferral.active()
    plan = ArrayCall(instance, binding, bool(recorder) or binding.is_queued)
    operands, settings = plan.operands(binding), plan.settings_for(settings)
    own = [allocated(shape, np.dtype(f"V{size}"), is_blank=True) for shape, size in plan.own if recorder]
    operands.arrays += [each._storage for each in own] if recorder else plan.new_arrays()
    if plan.interface.prints:
        computed, mark = _printing(instance.routine, plan.interface, operands, settings)
    else:
        computed, mark = calls.submit(instance.routine, operands, settings)
    return plan.results(computed, mark, [each.value for each in binding.given], operands.arrays)


def _printing(
    routine: Routine, interface: Interface, operands: Operands, settings: Settings
) -> deferral.Outcome:
    """Runs the call and waits for its log. What it printed before a failure is written too."""
    deferral.refuse(f"calling `{routine.name}`, which prints,")
    operands.arrays.append(log := new_storage(4 * LOG_WORDS, 4, is_blank=False))
    try:
        computed, mark = calls.submit(routine, operands, settings)
        if interface.capacities:
            queue.raise_marked(mark)
    except Exception as error:
        if not isinstance(error, CapacityError):
            write_out(log, interface.prints, routine.name)
        raise
    write_out(log, interface.prints, routine.name)
    return computed, mark


def _snapshot(array: Any) -> Any:
    if not isinstance(array, Storage):
        return array.copy()
    made = new_storage(array.nbytes, array.itemsize)
    made.copy_from(array)
    return made
