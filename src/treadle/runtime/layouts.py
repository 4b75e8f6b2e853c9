"""Passes an array where it lies, whatever its strides, and finds the arguments that share memory.

A dense array is passed with its axes in the order of memory. One with gaps is passed as the flat span that it
lies in, followed by its extents, its offset and its strides, the longest first. Arguments that overlap are
all views of one span.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.backends.host import address_of
from treadle.ir import MAX_ELEMENTS
from treadle.lang.types import ArrayType, LaidOutArray, ValueType
from treadle.runtime import host_arrays
from treadle.runtime.residents import Resident
from treadle.runtime.striding import Strided


def strided_of(array: Any, element: ValueType) -> Strided | None:
    """Gives None for an array that can only be used through a copy, or that has no elements."""
    if element.shape or not array.size:
        return None
    if isinstance(array, Resident):
        return None if array._storage.strides or array._storage.exposed is not None else array._strided()
    size = array.itemsize
    if not (array.dtype.isnative and array.flags.aligned) or any(stride % size for stride in array.strides):
        return None
    strided = Strided(
        None, address_of(array) // size, array.shape, tuple(stride // size for stride in array.strides)
    )
    return strided if len(strided.span) <= MAX_ELEMENTS else None


class Overlap(NamedTuple):
    """Arguments whose memory overlaps."""

    first: str
    span: range | None
    """None if they are all the same dense array."""


def groups_of(
    names: Sequence[str],
    arrays: Sequence[Any],
    places: Sequence[Strided | None],
    writes: Sequence[bool],
) -> dict[str, Overlap]:
    """Groups the arguments of one dtype whose spans meet, where one of them is written."""
    members: list[list[int]] = []
    for at, strided in enumerate(places):
        if strided:
            met = [
                group
                for group in members
                if any(_meet(strided, places[x], arrays[at], arrays[x]) for x in group)
            ]
            members = [
                *(group for group in members if group not in met),
                sorted([at, *(x for group in met for x in group)]),
            ]
    groups = {}
    for group in members:
        theirs = [strided for at in group if (strided := places[at])]
        span = range(min(x.span.start for x in theirs), max(x.span.stop for x in theirs))
        if len(group) > 1 and any(writes[at] for at in group) and len(span) <= MAX_ELEMENTS:
            is_same = len(set(theirs)) == 1 and theirs[0].is_dense
            groups.update({names[at]: Overlap(names[group[0]], None if is_same else span) for at in group})
    return groups


def _meet(ours: Strided, theirs: Strided | None, array: Any, other: Any) -> bool:
    if not theirs or ours.memory is not theirs.memory or array.dtype != other.dtype:
        return False
    if ours.memory is None and (address_of(array) - address_of(other)) % array.itemsize:
        return False
    return ours.memory is not None or (
        ours.span.start < theirs.span.stop and theirs.span.start < ours.span.stop
    )


class Passed(NamedTuple):
    type: ArrayType
    operand: Any
    """A storage or a host array, or None if an earlier argument has brought the memory."""
    numbers: tuple[int, ...]


def passed(name: str, array: Any, element: ValueType, strided: Strided, group: Overlap | None) -> Passed:
    rank, order, storage = len(strided.shape), strided.order, strided.memory
    shares = group.first if group and group.first != name else None
    is_whole = strided.is_dense and (storage is None or storage.nbytes == array.nbytes)
    if is_whole and not (group and group.span):
        if shares:
            return Passed(LaidOutArray(element, rank, order, shares=shares), None, ())
        type = ArrayType(element, rank) if order == tuple(range(rank)) else LaidOutArray(element, rank, order)
        return Passed(type, storage or array.transpose(order), tuple(strided.shape[axis] for axis in order))
    span = range(storage.nbytes // element.itemsize) if storage else (group and group.span) or strided.span
    strides = [strided.strides[axis] if strided.shape[axis] > 1 else 1 for axis in order]
    has_unit_stride = strides[-1] == 1
    numbers = (*strided.shape, strided.start - span.start, *strides[: rank - has_unit_stride])
    type = LaidOutArray(element, rank, order, True, has_unit_stride, shares)
    if shares:
        return Passed(type, None, numbers)
    offset = (span.start - strided.start) * element.itemsize
    flat = storage or host_arrays.view_at(array, offset, (len(span),), (element.itemsize,))
    return Passed(type, flat, (len(span), *numbers))
