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
from treadle.runtime.residents import Resident, storage_of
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


def filled(pattern: Any, numbers: Sequence[Any], mark: Any, outputs: Sequence[Storage]) -> Any:
    """Fills a pattern. One hole in several places gives one object, and holes over one output give views."""
    made: dict[Any, Any] = {}
    owners: dict[int, Resident] = {}

    def fill(leaf: Any) -> Any:
        if type(leaf) not in (ScalarHole, ArrayHole):
            return leaf
        if leaf in made:
            return made[leaf]
        if type(leaf) is ScalarHole:
            made[leaf] = Scalar(leaf.type, tuple(numbers[leaf.start : leaf.start + leaf.type.count]), mark)
        elif leaf.output in owners:
            made[leaf] = owners[leaf.output].reshape(leaf.shape)
        else:
            made[leaf] = owners[leaf.output] = Resident(leaf.shape, leaf.dtype, outputs[leaf.output])
        return made[leaf]

    return mapped(pattern, fill)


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
        if is_host_array(leaf) or (isinstance(leaf, Resident) and not is_own(storage_of(leaf))):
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
