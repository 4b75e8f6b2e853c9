"""Calls a function that has arrays of its own: allocates those, and makes its array results."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from treadle.backends.host import data_of
from treadle.backends.registry import HOST
from treadle.errors import CapacityError
from treadle.frontend.interface import LOG_WORDS, Interface, ReturnedArray
from treadle.graph.routines import Routine
from treadle.ir import MAX_ELEMENTS
from treadle.runtime import calls, deferral, host_arrays, queue
from treadle.runtime.arguments import Binding
from treadle.runtime.creation import allocated
from treadle.runtime.operands import Operands
from treadle.runtime.printing import write_out
from treadle.runtime.prologues import Prologue
from treadle.runtime.queue import on_host
from treadle.runtime.residents import Resident, resident_at
from treadle.runtime.scalars import scalars_of
from treadle.runtime.settings import Settings
from treadle.runtime.storage import Storage, new_storage
from treadle.runtime.striding import Strided
from treadle.runtime.translations import Instance

_FIRST_CAPACITY = 1024
_NEEDED = re.compile(r"array (\d+) needs room for (\d+)")


def operands_of(prologue: Prologue, binding: Binding) -> tuple[Operands, Sequence[Any]]:
    """Gives the function's operands, less its own arrays, and the prologue's results."""
    interface, numbers = prologue.interface, prologue.numbers(binding.hints)
    assert numbers
    passed = [*(binding.numbers[at] for at in interface.passed), *(numbers[at] for at in interface.derived)]
    return Operands(binding.arrays, passed, binding.marks, is_queued=binding.is_queued), numbers


def call(instance: Instance, binding: Binding, settings: Settings) -> Any:
    """Makes the call. If an array turns out to need more room, it undoes the call and makes it again."""
    routine, _, _, prologue = instance
    assert prologue
    if not prologue.capacities:
        return _attempt(instance, binding, settings)
    deferral.refuse(f"calling `{routine.name}`, in which the size of an array depends on data,")
    largest = max((each.array.size for each in binding.given), default=0)
    # Room that a larger call once needed is not kept for ever.
    least, most = max(largest, _FIRST_CAPACITY), 64 * largest + (1 << 20)
    prologue.capacities = rooms = [min(max(room, least), most) for room in prologue.capacities]
    written = [array for array, writes in zip(binding.arrays, routine.writes, strict=False) if writes]
    saved = list(map(_snapshot, written))
    while True:
        try:
            return _attempt(instance, binding, settings)
        except CapacityError as error:
            which, needed = map(int, _NEEDED.findall(str(error))[0])
            host_arrays.require_size((needed,))
        rooms[which] = min(max(needed, 2 * rooms[which]), MAX_ELEMENTS)
        for array, before in zip(written, saved, strict=True):
            array.copy_from(before) if isinstance(array, Storage) else np.copyto(array, before)


def _attempt(instance: Instance, binding: Binding, settings: Settings) -> Any:
    routine, result, _, prologue = instance
    assert prologue
    interface, recorder = prologue.interface, deferral.active()
    operands, numbers = operands_of(prologue, binding)
    own = []
    for extents, itemsize in interface.arrays:
        host_arrays.require_size(shape := tuple([max(numbers[at], 0) for at in extents]))
        if recorder:
            own.append(allocated(shape, np.dtype(f"V{itemsize}"), is_blank=True))
        size = math.prod(shape) * itemsize
        operands.arrays.append(own[-1]._storage if recorder else new_storage(size, itemsize))
    stays = bool(recorder) or binding.is_queued
    if not (stays or settings.prefer):
        settings = settings.on_host()
    if interface.prints:
        computed, mark = _printing(routine, interface, operands, settings)
    else:
        computed, mark = calls.submit(routine, operands, settings)
    count = result.count if result else 0
    sizes = computed[count:]
    if interface.capacities or sizes:
        deferral.refuse(f"calling `{routine.name}`, whose result has a size that depends on data,")
        queue.raise_marked(mark)
        sizes = on_host(sizes)
    values = result and (
        scalars_of(result, computed[:count], mark) if stays else result.build(computed[:count])
    )
    if interface.result == 0:
        return values
    return _ResultBuilder(binding, operands, [*numbers, *sizes], values, stays).built(interface.result)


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


class _ResultBuilder:
    """Makes one call's results."""

    def __init__(
        self, binding: Binding, operands: Operands, numbers: Sequence[Any], values: Any, stays: bool
    ) -> None:
        self._binding, self._operands = binding, operands
        self._numbers, self._values, self._stays = numbers, values, stays
        self._made: dict[Any, Any] = {}

    def built(self, tree: Any) -> Any:
        if isinstance(tree, ReturnedArray):
            if tree not in self._made:
                self._made[tree] = self._array(tree)
            return self._made[tree]
        if isinstance(tree, list):
            return tuple(map(self.built, tree))
        return None if tree is None else self._values[tree]

    def _array(self, returned: ReturnedArray) -> Any:
        given = [each for each in self._binding.given if each.buffer == returned.buffer]
        if returned.argument is not None:
            return given[returned.argument].value
        numbers, memory = self._numbers, self._operands.arrays[returned.buffer]
        named = returned.dtype
        dtype = np.dtype(named) if isinstance(named, str) else self._first_in(named).dtype
        shape, inner = tuple([numbers[at] for at in returned.shape]), returned.element_shape
        extents = [max(numbers[at], 0) for at in returned.extents]
        pitches = [math.prod([*extents[axis + 1 :], *inner]) for axis in range(len(extents))]
        if isinstance(memory, np.ndarray):
            pitches = [stride // dtype.itemsize for stride in memory.strides[: len(extents)]]
        start = sum([numbers[at] * pitch for at, pitch in zip(returned.starts, pitches, strict=True)])
        strides = [
            sum([numbers[at] * x for at, x in zip(row, pitches, strict=True)]) for row in returned.steps
        ]
        strides += (math.prod(inner[axis + 1 :]) for axis in range(len(inner)))
        shape += inner
        start = start if math.prod(shape) else 0
        if isinstance(memory, Storage) and self._stays:
            owner = next((each.array for each in given if isinstance(each.array, Resident)), None)
            return resident_at(Strided(memory, start, shape, tuple(strides)), dtype, owner)
        if isinstance(memory, Storage):
            memory = _on_host(memory).view(dtype)
        if (
            not given
            and 0 not in shape
            and memory.size == math.prod(shape)
            and strides == sorted(strides)[::-1]
        ):
            return memory.reshape(shape)
        first = as_strided(memory, (2,), (start * memory.itemsize,))[1:]
        in_bytes = [stride * memory.itemsize for stride in strides]
        return as_strided(first, shape, in_bytes, writeable=not returned.is_read_only)

    def _first_in(self, buffer: int) -> Resident | host_arrays.HostArray:
        return next(each.array for each in self._binding.given if each.buffer == buffer)


def _on_host(storage: Storage) -> host_arrays.HostArray:
    """Gives the bytes of an array that nothing else will use. If the CPU made it, that needs no copy."""
    if HOST in storage.valid:
        return data_of(storage.allocations[HOST])
    storage.read_into(made := np.empty(storage.nbytes, np.uint8))
    return made
