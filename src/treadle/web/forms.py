"""How a plan's arguments and results are put together, so that JavaScript sees them as Python does."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from typing import Any

import numpy as np

from treadle.lang.types import StructType, ValueType
from treadle.recording.invocations import is_host_array
from treadle.recording.portable import PlannedCall, refusal
from treadle.recording.results import ArrayHole, ScalarHole
from treadle.recording.structures import parts_of
from treadle.render.canvases import Canvas
from treadle.render.pixels import pixels_of
from treadle.runtime import queue
from treadle.runtime.residents import Resident, storage_of
from treadle.runtime.scalars import Scalar, value_type
from treadle.structured import counts
from treadle.structured.counts import Count, Counted, Stored
from treadle.structured.resources import Counter
from treadle.web.memories import Memories

Form = dict[str, Any]


class Forms:
    """A form is JSON that tells the player where each part of a value lies. `forms.js` reads it."""

    def __init__(self, plan: PlannedCall, memories: Memories) -> None:
        self._plan = plan
        self._memories = memories

    def inputs(self) -> Form:
        """Returns the arguments' form, in which a number is `at` its place among `numbers`."""
        positions = itertools.count()
        fixed = {position for position, _ in self._plan.recording.pinned}
        places = ({"at": at, "fixed": at in fixed} for at in positions)
        pairs = zip(self._plan.parameters, self._plan.invocation.args, strict=True)
        fields = [
            [parameter.name, self._form(value, functools.partial(self._argument, parameter.name, places))]
            for parameter, value in pairs
        ]
        return {"kind": "record", "fields": fields}

    def numbers(self) -> list[int]:
        """Returns the bits of the arguments' numbers, and then of the Scalars that the program captured."""
        recording, invocation = self._plan.recording, self._plan.invocation
        if any(each.type.size == 8 for each in recording.graph.inputs):
            raise refusal(invocation.subject, "it captures a 64-bit Scalar")
        numbers = queue.on_host(recording.numbers_for(invocation.numbers))
        for mark in (*recording.marks, *invocation.marks):
            queue.raise_marked(mark)
        pairs = zip(numbers, recording.graph.inputs, strict=True)
        return [
            int.from_bytes(np.array(number, each.type.dtype).tobytes(), "little") for number, each in pairs
        ]

    def result(self, words: Sequence[int]) -> Form:
        """Returns the result's form, in which a number is `at` one of these words of the device's scalars."""
        return self._form(self._plan.recording.pattern, functools.partial(self._result, words))

    def _argument(self, name: str, places: Iterator[Form], leaf: Any) -> Form | None:
        if isinstance(leaf, Scalar):
            type = value_type(leaf)
            if any(storage.size == 8 for _, storage in type.leaves):
                subject = f"the parameter `{name}` of {self._plan.invocation.subject}"
                raise refusal(subject, f"its type is {type}, and the device has no 64-bit numbers")
            return _number(type, places)
        if isinstance(leaf, Resident):
            return self._array(storage_of(leaf), leaf.shape, leaf.dtype)
        return self._array(leaf, leaf.shape, leaf.dtype) if is_host_array(leaf) else None

    def _result(self, words: Sequence[int], leaf: Any) -> Form | None:
        if isinstance(leaf, ArrayHole):
            return self._array(self._plan.recording.graph.outputs[leaf.output], leaf.shape, leaf.dtype)
        if isinstance(leaf, ScalarHole):
            return _number(leaf.type, ({"at": word, "on_device": True} for word in words[leaf.start :]))
        return None

    def _array(self, array: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Form:
        """JavaScript gets an array of structs as bytes."""
        form = {"kind": "array", "memory": self._memories.number_of(array), "shape": shape}
        if dtype.names:
            offsets = {name: offset for name, (_, offset, *_) in (dtype.fields or {}).items()}
            layout = {"itemsize": dtype.itemsize, "offsets": offsets}
            return form | layout | {"type": "uint8", "length": math.prod(shape) * dtype.itemsize}
        return form | {"type": dtype.name, "length": math.prod(shape)}

    def _form(self, value: Any, of_leaf: Callable[[Any], Form | None]) -> Form:
        def inner(part: Any) -> Form:
            return self._form(part, of_leaf)

        parts = parts_of(value)
        if parts is None:
            return of_leaf(value) or self._constant(value)
        if isinstance(value, (Count, Counter)):
            count = value if isinstance(value, Count) else value.count
            return _count(inner(counts.header_of(count)), count.maximum)
        if isinstance(value, Stored):
            form = inner(counts.elements_of(value))
            if isinstance(value, Counted):
                form["count"] = _count(inner(counts.header_of(value)), form["shape"][0])
            return form
        names = _names(value, parts)
        if names is None:
            return {"kind": "list", "items": list(map(inner, parts))}
        return {"kind": "record", "fields": [[*pair] for pair in zip(names, map(inner, parts), strict=True)]}

    def _constant(self, value: Any) -> Form:
        if isinstance(value, Canvas):
            return {"kind": "canvas", "memory": self._memories.number_of(pixels_of(value))}
        value = value.value if isinstance(value, Enum) else value
        value = value.item() if isinstance(value, np.generic) else value
        is_plain = isinstance(value, (int, str)) or (isinstance(value, float) and math.isfinite(value))
        return {"kind": "constant", "value": value if is_plain else None}


def _count(header: Form, maximum: int) -> Form:
    return {"kind": "count", "memory": header["memory"], "maximum": maximum}


def _number(type: ValueType, places: Iterator[Form]) -> Form:
    items = [_number(part, places) for _, part in type.parts()]
    if isinstance(type, StructType):
        return {"kind": "record", "fields": [[*pair] for pair in zip(type.names, items, strict=True)]}
    if items:
        return {"kind": "list", "items": items}
    return {"kind": "number", "type": type.leaves[0][1].loaded.dtype.name, **next(places)}


def _names(value: Any, parts: Sequence[Any]) -> list[str] | None:
    """Returns the names of a record's parts, or None for a sequence."""
    if isinstance(value, dict):
        return list(map(str, value))
    if hasattr(value, "_fields"):
        return list(value._fields)
    if hasattr(value, "__treadle_parts__"):
        held = {id(part): name for name, part in getattr(value, "__dict__", {}).items()}
        names = [held.get(id(part), str(at)) for at, part in enumerate(parts)]
        return names if len(set(names)) == len(names) else None
    return [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else None
