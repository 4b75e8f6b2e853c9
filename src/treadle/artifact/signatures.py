"""A saved plan's parameters, and the check of a call's arguments against them."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from treadle import ir
from treadle.artifact import tags
from treadle.artifact.fields import Fields, require
from treadle.artifact.parts import CONSTANTS, HOLDERS, Named, Part, constant_part, read_part, value_of
from treadle.frontend import ParameterSpec
from treadle.lang.types import StructType, ValueType
from treadle.recording.invocations import Invocation, is_host_array
from treadle.recording.structures import parts_of
from treadle.render.canvases import Canvas
from treadle.render.pixels import Pixels, pixels_of
from treadle.runtime import host_arrays
from treadle.runtime.arguments import in_order
from treadle.runtime.residents import Resident, array_view, storage_of
from treadle.runtime.scalars import Scalar, as_snapshot, seen_as, value_type
from treadle.runtime.storage import Storage
from treadle.runtime.textures import Texture, texels_of, texture_of

MOST_NUMBERS = 1 << 16
"""The most numbers in all the by-value arguments together."""


def _default_leaf(part: Part) -> Named:
    require(part.kind == "named", "a parameter's default is no constant")
    return Named(part.detail)


class SavedSignature:
    def __init__(self, fields: Fields, subject: str) -> None:
        self.subject = subject
        self.arrays: list[Part] = []
        """Each distinct array or canvas, by its place."""
        self.array_names: list[str] = []
        """For each of those, the name of the first parameter that it belongs to."""
        self.numbers: list[tuple[str, ir.ScalarType]] = []
        """The type of each by-value number, with the name of the parameter that it belongs to."""
        self._parts: list[Part] = []
        self.python = inspect.Signature(fields.records(self._parameter))

    def _parameter(self, fields: Fields) -> inspect.Parameter:
        name, kind = fields.text(), getattr(inspect.Parameter, fields.choice(tags.PARAMETERS).upper())
        self._parts.append(fields.record(read_part))
        for part in self._parts[-1].walk():
            if part.kind == "scalar":
                assert part.type
                require(part.detail == len(self.numbers), "an argument's numbers are out of order")
                require(part.detail + part.type.count <= MOST_NUMBERS, "its arguments have too many numbers")
                self.numbers += ((name, leaf.loaded) for _, leaf in part.type.leaves)
            elif part.kind in ("array", "canvas"):
                require(part.detail <= len(self.arrays), "an argument's arrays are out of order")
                if part.detail == len(self.arrays):
                    self.arrays.append(part)
                    self.array_names.append(name)
                first = self.arrays[part.detail]
                require((first.kind, first.nbytes) == (part.kind, part.nbytes), "an argument has two sizes")
        default = fields.optional(lambda field: field.record(read_part))
        value = value_of(default, _default_leaf) if default else inspect.Parameter.empty
        return inspect.Parameter(name, kind, default=value)

    def stand_ins(self) -> list[Storage]:
        return [
            Storage(
                part.nbytes, host_arrays.row_bytes(np.broadcast_to(np.empty((), part.type.dtype), part.shape))
            )
            if part.type
            else Pixels(part.shape[1], part.shape[0], None)
            for part in self.arrays
        ]

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
        """Checks a call's arguments, and puts them in the file's order. The caller holds the queue's lock."""
        values = in_order(self.subject, self.python, args, kwargs)
        matcher = _Matcher(self.subject)
        for name, value, part in zip(self.python.parameters, values, self._parts, strict=True):
            matcher.match(part, value, name)
        invocation = Invocation(self.subject, matcher.parameters, matcher.leaves)
        invocation.arrays, invocation.names = matcher.arrays, matcher.names
        return invocation


def _shown(value: Any) -> str:
    if isinstance(value, Resident) or is_host_array(value):
        return f"an array of {value.dtype} with shape {value.shape}"
    if isinstance(value, (tuple, list)):
        return f"a {type(value).__name__} of {len(value)}"
    is_short = isinstance(value, (int, float, str, np.generic, np.ndarray, Canvas)) or callable(value)
    return repr(value) if is_short or value is None else f"a value of type {type(value).__name__}"


class _Matcher:
    def __init__(self, subject: str) -> None:
        self._subject = subject
        self.parameters: list[ParameterSpec] = []
        self.leaves: list[Any] = []
        self.arrays: list[Any] = []
        self.names: list[str] = []
        self._places: dict[int, int] = {}

    def _refusal(self, path: str, problem: str) -> TypeError:
        return TypeError(
            f"{self._subject}, parameter `{path}`: {problem}. Pass what it was saved with, or save a plan "
            "for these arguments"
        )

    def _require(self, holds: object, path: str, expected: str, value: Any) -> None:
        if not holds:
            raise self._refusal(path, f"it was saved for {expected}, but got {_shown(value)}")

    def match(self, part: Part, value: Any, path: str) -> None:
        if part.kind in CONSTANTS:
            if constant_part(value) != part:
                saved = value_of(part, _default_leaf)
                self._require(False, path, f"`{saved.name}`" if part.kind == "named" else repr(saved), value)
        elif part.kind == "array":
            self._array(part, value, path)
        elif part.kind == "scalar":
            assert part.type
            self.parameters.append(ParameterSpec(path, part.type))
            self.leaves.append(_as_type(as_snapshot(value), part.type))
        elif part.kind == "canvas":
            fits = isinstance(value, Canvas) and (value.height, value.width) == part.shape
            self._require(fits, path, f"a canvas of {part.shape[1]} x {part.shape[0]}", value)
            self._place(part.detail, pixels_of(value), pixels_of(value), path)
        else:
            for child, (step, item) in zip(part.children, self._items(part, value, path), strict=True):
                self.match(child, item, path + step)

    def _items(self, part: Part, value: Any, path: str) -> Sequence[tuple[str, Any]]:
        count = len(part.children)
        if part.kind in HOLDERS:
            cls, attributes = HOLDERS[part.kind]
            if cls is Texture and is_host_array(value):
                value = texture_of(texels_of(value))
            self._require(type(value) is cls, path, f"a value of type {cls.__name__}", value)
            return [("", getattr(value, name)) for name in attributes]
        if part.kind == "dict":
            keys = [value_of(key, _default_leaf) for key in part.names]
            fits = isinstance(value, Mapping) and value.keys() == set(keys)
            self._require(fits, path, f"a dict with the keys {keys}", value)
            return [(f"[{key!r}]", value[key]) for key in keys]
        if part.names and all(hasattr(value, name) for name in part.names):
            return [(f".{name}", getattr(value, name)) for name in part.names]
        if part.kind == "dataclass":
            self._require(not count, path, f"a {part.detail} with the fields {', '.join(part.names)}", value)
            return []
        is_like = (
            type(value).__name__ == part.detail if part.kind == "object" else isinstance(value, (tuple, list))
        )
        items = parts_of(value) if is_like else None
        self._require(
            items is not None and len(items) == count, path, f"a {part.detail or part.kind} of {count}", value
        )
        return [(f"[{at}]", item) for at, item in enumerate(items or ())]

    def _array(self, part: Part, value: Any, path: str) -> None:
        assert part.type
        value = value.resident() if hasattr(type(value), "__treadle_shape__") else value
        array = value if is_host_array(value) else array_view(value)
        fits = array is not None and (array.shape, host_arrays.native(array.dtype)) == (
            part.shape,
            part.type.dtype,
        )
        self._require(fits, path, f"an array of {part.type.dtype} with shape {part.shape}", value)
        self.parameters.append(ParameterSpec(path, None))
        self.leaves.append(array)
        operand = storage_of(array) if isinstance(array, Resident) else array
        self._place(part.detail, operand if isinstance(array, Resident) else value, operand, path)

    def _place(self, place: int, identity: object, operand: Any, path: str) -> None:
        """Checks that the same arguments share an array as when the plan was saved, as its proofs assume."""
        found = self._places.setdefault(id(identity), len(self.arrays))
        if found != place:
            one, other = ("is", "was saved as") if found < len(self.arrays) else ("was saved as", "is")
            name = self.names[found if found < len(self.arrays) else place]
            raise self._refusal(path, f"it {one} the same object as `{name}`, and {other} another")
        if place == len(self.arrays):
            self.arrays.append(operand)
            self.names.append(path)


def _as_type(value: Any, wanted: ValueType) -> Any:
    """Converts a struct or an enum of the caller's own class to the file's type with the same layout."""
    if isinstance(value, Scalar):
        is_like = value_type(value) != wanted and (value.dtype, value.shape) == (wanted.dtype, wanted.shape)
        return seen_as(value, wanted) if is_like else value
    if isinstance(getattr(type(value), "__treadle_type__", None), StructType):
        return np.asarray(value)
    if isinstance(value, (tuple, list)) and len(value) == len(parts := wanted.parts()):
        return [_as_type(item, part) for item, (_, part) in zip(value, parts, strict=True)]
    return value
