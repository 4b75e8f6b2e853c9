"""What a program returns: a pattern of holes, which each replay fills with its own Scalars and arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import numpy as np

from treadle.lang.types import ValueType
from treadle.recording.control.carrying import is_number
from treadle.recording.invocations import is_host_array
from treadle.recording.structures import mapped, parts_of, rebuilt
from treadle.runtime.creation import copy
from treadle.runtime.residents import Resident, ResidentView, storage_of
from treadle.runtime.scalars import Scalar, WeakScalar, Widening, is_weak, makes_weak_scalars, scalar, seen_as
from treadle.runtime.storage import Storage
from treadle.structured.counts import Count, Stored
from treadle.structured.resources import Counter


class ScalarHole:
    def __init__(self, type: ValueType, start: int) -> None:
        self.type = type
        self.start = start
        """Where its numbers begin among the graph's results."""


class ArrayHole:
    def __init__(self, output: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.output, self.shape, self.dtype = output, shape, dtype


class ResultMaker:
    """Fills a pattern. One hole in several places gives one object, and holes over one output give views."""

    def __init__(self, pattern: Any) -> None:
        self._parts: list[Any] = []
        """Every part of the pattern. The lists below say which of them each replay replaces, and how."""
        self._places: dict[int, int] = {}
        self._scalars: list[tuple[int, ValueType, slice]] = []
        self._arrays: list[tuple[int, ArrayHole, int]] = []
        self._containers: list[tuple[int, Any, list[int]]] = []
        self._owners: dict[int, int] = {}
        self._replaced: set[int] = set()
        self._root = self._add(pattern)

    def _add(self, part: Any) -> int:
        if id(part) in self._places:
            return self._places[id(part)]
        inner = [self._add(each) for each in parts_of(part) or ()]
        self._places[id(part)] = at = len(self._parts)
        self._parts.append(part)
        if type(part) is ScalarHole:
            self._scalars.append((at, part.type, slice(part.start, part.start + part.type.count)))
        elif type(part) is ArrayHole:
            self._arrays.append((at, part, self._owners.setdefault(part.output, at)))
        elif self._replaced.isdisjoint(inner):
            return at
        else:
            self._containers.append((at, part, inner))
        self._replaced.add(at)
        return at

    def filled(self, numbers: Sequence[Any], mark: Any, outputs: Sequence[Storage]) -> Any:
        made = self._parts.copy()
        for at, type, span in self._scalars:
            made[at] = Scalar(type, tuple(numbers[span]), mark)
        for at, hole, owner in self._arrays:
            if owner == at:
                made[at] = Resident(hole.shape, hole.dtype, outputs[hole.output])
            else:
                made[at] = made[owner].reshape(hole.shape)
        for at, old, inner in self._containers:
            made[at] = rebuilt(old, [made[each] for each in inner])
        return made[self._root]


def detached(result: Any, is_own: Callable[[Storage], bool]) -> Any:
    """Returns the result with Scalars for numbers, and copies of arrays that a later call could change."""
    copies: dict[int, Resident] = {}

    def detach(leaf: Any) -> Any:
        if is_number(leaf) and not isinstance(leaf, Enum):
            made = scalar(leaf)
            if is_weak(leaf) and makes_weak_scalars():
                # Another program called this one, and may yet take the number in 64 bits.
                return WeakScalar(made, Widening(lambda wide: wide, [leaf]))
            return seen_as(made)
        is_foreign = is_host_array(leaf) or isinstance(leaf, ResidentView)
        if is_foreign or (isinstance(leaf, Resident) and not is_own(storage_of(leaf))):
            if id(leaf) not in copies:
                copies[id(leaf)] = copy(leaf)
            return copies[id(leaf)]
        return leaf

    return _outside_resources(
        result,
        detach,
        lambda resource: mapped(resource, lambda leaf: leaf if is_number(leaf) else detach(leaf)),
    )


def on_the_host(result: Any) -> Any:
    def read(leaf: Any) -> Any:
        return leaf.read() if isinstance(leaf, (Scalar, Resident)) else leaf

    return _outside_resources(
        result, read, lambda resource: resource.read() if isinstance(resource, (Stored, Count)) else resource
    )


def _outside_resources(value: Any, leaf: Callable[[Any], Any], resource: Callable[[Any], Any]) -> Any:
    """Maps a result's leaves. A resource, or an object with its own parts, goes to `resource` whole."""
    if isinstance(value, (Stored, Count, Counter)) or hasattr(type(value), "__treadle_parts__"):
        return resource(value)
    parts = parts_of(value)
    return (
        leaf(value)
        if parts is None
        else rebuilt(value, [_outside_resources(part, leaf, resource) for part in parts])
    )
