"""Makes the results of a function that returns arrays, from the memory that the call has used."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from treadle.backends.host import data_of
from treadle.backends.registry import HOST
from treadle.frontend.interface import ReturnedArray
from treadle.runtime.arguments import Binding
from treadle.runtime.host_arrays import HostArray, view_at
from treadle.runtime.residents import Resident, ResidentView, resident_at
from treadle.runtime.storage import Storage
from treadle.runtime.striding import Strided

ArrayMaker = Callable[[Sequence[Any], Sequence[Any]], Any]
"""Takes a call's array arguments and its operands. It holds neither, so later calls may use it too."""


def arrays_in(tree: Any) -> Iterator[ReturnedArray]:
    if isinstance(tree, ReturnedArray):
        yield tree
    elif isinstance(tree, list):
        for branch in tree:
            yield from arrays_in(branch)


def assembled(tree: Any, arrays: dict[ReturnedArray, Any], values: Any) -> Any:
    if isinstance(tree, ReturnedArray):
        return arrays[tree]
    if isinstance(tree, list):
        return tuple([assembled(branch, arrays, values) for branch in tree])
    return None if tree is None else values[tree]


def owners_in(binding: Binding) -> list[tuple[int, np.dtype[Any]]]:
    """For each array argument, the position of its operand and its dtype."""
    return [(each.buffer, each.array.dtype) for each in binding.given]


def position_of(owners: Sequence[tuple[int, np.dtype[Any]]], buffer: int, argument: int) -> int:
    """The position among the array arguments of one of those that lie in an operand."""
    return [at for at, (operand, _) in enumerate(owners) if operand == buffer][argument]


def array_maker(
    returned: ReturnedArray,
    others: Sequence[ReturnedArray],
    numbers: Sequence[Any],
    owners: Sequence[tuple[int, np.dtype[Any]]],
    stays: bool,
) -> ArrayMaker:
    """If the results are to stay resident, it makes a Resident, and otherwise a NumPy array."""
    buffer, named, inner = returned.buffer, returned.dtype, returned.element_shape
    sharing = [at for at, (operand, _) in enumerate(owners) if operand == buffer]
    if returned.argument is not None:
        position = position_of(owners, buffer, returned.argument)
        return lambda given, operands: given[position]
    is_alone = not sharing and all(each is returned or each.buffer != buffer for each in others)
    dtype = np.dtype(named) if isinstance(named, str) else dict(owners)[named]
    shape = (*[numbers[at] for at in returned.shape], *inner)
    extents = [max(numbers[at], 0) for at in returned.extents]

    def located(pitches: Sequence[int]) -> tuple[int, tuple[int, ...]]:
        def moved(places: Sequence[int]) -> int:
            return sum([numbers[at] * pitch for at, pitch in zip(places, pitches, strict=True)])

        within = (math.prod(inner[axis + 1 :]) for axis in range(len(inner)))
        return moved(returned.starts) if math.prod(shape) else 0, (*map(moved, returned.steps), *within)

    start, strides = located([math.prod([*extents[axis + 1 :], *inner]) for axis in range(len(extents))])
    in_bytes = [stride * dtype.itemsize for stride in strides]

    def make(given: Sequence[Any], operands: Sequence[Any]) -> Any:
        memory = operands[buffer]
        if isinstance(memory, np.ndarray):
            offset, steps = located(memory.strides[: len(extents)])
            steps = (*steps[: len(returned.steps)], *memory.strides[len(extents) :])
            return view_at(memory, offset, shape, steps, writeable=not returned.is_read_only)
        if stays:
            owner = next((given[at] for at in sharing if isinstance(given[at], Resident)), None)
            resident = resident_at(strided := Strided(memory, start, shape, strides), dtype, owner)
            # Calls take a whole Resident faster, and this one is part of an array that had room to spare.
            is_part = isinstance(resident, ResidentView) and is_alone and strided.is_row_major
            return copy.deepcopy(resident) if is_part else resident
        made: HostArray = np.ndarray(shape, dtype, _on_host(memory), start * dtype.itemsize, in_bytes)
        if returned.is_read_only:
            made.flags.writeable = False
        return made

    return make


def _on_host(storage: Storage) -> HostArray:
    """Gives the bytes of an array that nothing else will use. If the CPU made it, that needs no copy."""
    if HOST in storage.valid:
        return data_of(storage.allocations[HOST])
    storage.read_into(made := np.empty(storage.nbytes, np.uint8))
    return made
