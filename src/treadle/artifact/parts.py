"""Arguments and results as trees of parts, which need none of the author's classes."""

from __future__ import annotations

import collections
import dataclasses
import enum
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle import ir
from treadle.artifact import tags
from treadle.artifact.fields import Fields, Record, number_field, require, type_record
from treadle.lang.types import ValueType, resolve_value, type_of
from treadle.recording.structures import parts_of
from treadle.render.canvases import LONGEST_SIDE, Canvas
from treadle.render.meshes import Mesh, quad
from treadle.runtime.textures import Texture
from treadle.structured.counts import Count, Counted
from treadle.structured.resources import AppendList, Atomics, Counter, Workspace

HOLDERS: dict[str, tuple[type, tuple[str, ...]]] = {
    "workspace": (Workspace, ("_elements",)),
    "atomics": (Atomics, ("_elements",)),
    "append_list": (AppendList, ("_elements", "_header")),
    "counted": (Counted, ("_elements", "_header")),
    "count": (Count, ("_header", "_maximum")),
    "counter": (Counter, ("_header", "_maximum", "_target")),
    "texture": (Texture, ("_texels",)),
    "mesh": (Mesh, ("_positions", "_indices", "_attributes")),
}
"""Treadle's own classes, with the attributes that are their parts, in the order of the format."""
CONSTANTS = ("none", "bool", "int", "float", "str", "value", "named")


class Part(NamedTuple):
    kind: str
    detail: Any = None
    """A constant's value, a class's name, or the place of an array, a canvas or a Scalar's first number."""
    children: tuple[Part, ...] = ()
    names: tuple[Any, ...] = ()
    """The names of a class's fields, or the parts that are a dict's keys."""
    type: ValueType | None = None
    shape: tuple[int, ...] = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (self.type.itemsize if self.type else 4)

    def walk(self) -> Iterator[Part]:
        yield self
        for child in self.children:
            yield from child.walk()


class Named(NamedTuple):
    """Stands for a default, such as a function or a class, that a file knows only by its name."""

    name: str


def array_part(place: int, array: Any) -> Part:
    return Part("array", place, type=resolve_value(array.dtype), shape=array.shape)


def constant_part(value: Any) -> Part | None:
    """Returns the part for a compiled-in value, or None if a loaded plan could not recognise the value."""
    if value is None:
        return Part("none")
    if isinstance(value, Named):
        return Part("named", value.name)
    if isinstance(value, (np.generic, np.ndarray)) or hasattr(type(value), "__treadle_type__"):
        return _typed_part(value)
    for kind in (bool, int, str):
        if isinstance(value, kind):
            return Part(kind.__name__, kind(value.value if isinstance(value, enum.Enum) else value))
    if isinstance(value, float):
        return Part("float", number_field(ir.F64, value))
    if isinstance(value, enum.Enum):
        return Part("named", f"{type(value).__name__}.{value.name}")
    if isinstance(value, np.dtype) or value is quad:
        return Part("named", str(value))
    # Two closures or lambdas of one name may do different things, and so may two objects' methods.
    function = getattr(value, "__wrapped__", value)
    name = getattr(function, "__qualname__", "<") if callable(value) else "<"
    is_bound = getattr(function, "__closure__", None) or getattr(type(value), "__func__", None)
    return None if name.rpartition(".")[2].startswith("<") or is_bound else Part("named", name)


def _typed_part(value: Any) -> Part | None:
    try:
        held = (
            resolve_value(np.dtype((value.dtype, value.shape)))
            if type(value) is np.ndarray
            else type_of(value)
        )
        pairs = zip(held.leaves, held.flatten(value), strict=True)
    except (TypeError, OverflowError):
        return None
    return Part("value", tuple(number_field(leaf, number) for (_, leaf), number in pairs), type=held)


def part_of(value: Any, leaf: Callable[[Any], Part]) -> Part:
    """Takes a value apart. `leaf` makes the part for each piece that is no container, from left to right."""

    def each(values: Any) -> tuple[Part, ...]:
        return tuple(part_of(item, leaf) for item in values)

    for kind, (cls, attributes) in HOLDERS.items():
        if type(value) is cls:
            return Part(kind, None, each(getattr(value, name) for name in attributes))
    name = type(value).__name__
    if isinstance(value, (Canvas, Named)) or (items := parts_of(value)) is None:
        return leaf(value)
    if isinstance(value, dict):
        return Part("dict", None, each(items), each(value))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Part("namedtuple", name, each(items), tuple(value._fields))
    if isinstance(value, (tuple, list)):
        return Part("list" if isinstance(value, list) else "tuple", None, each(items))
    if shape := hasattr(type(value), "__treadle_shape__") and value.__treadle_shape__():
        # A tensor is saved as the array that is its first part, since its device is the loader's choice.
        return leaf(items[0])._replace(shape=shape)
    if hasattr(type(value), "__treadle_parts__"):
        return Part("object", name, each(items))
    return Part("dataclass", name, each(items), tuple(field.name for field in dataclasses.fields(value)))


def part_record(part: Part) -> Record:
    children = list(map(part_record, part.children))
    fields: Record
    match part.kind:
        case "none":
            fields = []
        case "bool" | "int" | "float" | "str" | "named":
            fields = [part.detail]
        case "value" | "scalar" | "array":
            assert part.type
            detail = list(part.detail) if part.kind == "value" else part.detail
            fields = [type_record(part.type), detail, *([list(part.shape)] if part.shape else [])]
        case "canvas":
            fields = [part.detail, *part.shape]
        case "dict":
            fields = [children, list(map(part_record, part.names))]
        case "namedtuple" | "dataclass":
            fields = [children, part.detail, list(part.names)]
        case "object":
            fields = [children, part.detail]
        case _:
            fields = [children]
    return [tags.PARTS.index(part.kind), *fields]


def read_side(fields: Fields) -> int:
    return fields.integer(1, LONGEST_SIDE)


def read_part(fields: Fields) -> Part:
    match kind := fields.choice(tags.PARTS):
        case "none":
            return Part(kind)
        case "bool":
            return Part(kind, fields.flag())
        case "int":
            return Part(kind, fields.integer(-math.inf, math.inf))
        case "float":
            return Part(kind, fields.integer(0, ir.U64.highest))
        case "str" | "named":
            return Part(kind, fields.text())
        case "value":
            held, numbers = fields.type(), fields.each(lambda field: field.integer(-math.inf, math.inf))
            require(len(numbers) == held.count, "a constant has the wrong count of numbers")
            return Part(kind, tuple(numbers), type=held)
        case "scalar":
            held = fields.type()
            return Part(kind, fields.integer(), type=held)
        case "array":
            held = fields.type()
            require(not held.shape, "an array's dtype has axes of its own")
            return Part(kind, fields.integer(), type=held, shape=fields.shape())
        case "canvas":
            return Part(kind, fields.integer(), shape=(read_side(fields), read_side(fields)))
    children = tuple(fields.records(read_part))
    if kind == "mesh" and len(children) == 2:
        children += (Part("dict"),)
    if kind in HOLDERS:
        _check_holder(kind, children)
    if kind not in ("dict", "namedtuple", "dataclass"):
        return Part(kind, fields.text() if kind == "object" else None, children)
    name = None if kind == "dict" else fields.text()
    names: Sequence[Any] = fields.records(read_part) if kind == "dict" else fields.each(Fields.text)
    require(len(set(names)) == len(names) == len(children), f"a {kind} has not one name for each part")
    return Part(kind, name, children, tuple(names))


def _check_holder(kind: str, children: tuple[Part, ...]) -> None:
    """Checks that a resource's parts fit one another, since kernels rely on that."""
    attributes = HOLDERS[kind][1]
    require(len(children) == len(attributes), f"a {kind} has the wrong number of parts")
    for name, part in zip(attributes, children, strict=True):
        if name == "_header":
            fits = part.kind == "array" and part.shape == (1,) and part.type == resolve_value(np.int32)
        elif name == "_maximum":
            fits = part.kind == "int" and 0 <= part.detail <= ir.I32.highest
        elif name == "_target":
            fits = part.kind == "workspace" and part.children[0].shape[0] == children[1].detail
        elif name == "_attributes":
            fits = part.kind == "dict" and all(each.kind == "array" for each in part.children)
        else:
            fits = part.kind == "array" or (name, part.kind) == ("_indices", "none")
        require(fits, f"the parts of a {kind} do not fit one another")


def value_of(part: Part, leaf: Callable[[Part], Any]) -> Any:
    """Rebuilds a value, with new classes of the same fields. `leaf` makes the arrays and Scalars."""
    items = [value_of(child, leaf) for child in part.children]
    match part.kind:
        case "none" | "bool" | "int" | "str":
            return part.detail
        case "float":
            return Fields([part.detail]).number(ir.F64)
        case "value":
            assert part.type
            numbers = Fields(list(part.detail))
            return part.type.build([numbers.number(scalar) for _, scalar in part.type.leaves])
        case "tuple" | "list":
            return items if part.kind == "list" else tuple(items)
        case "dict":
            return dict(zip((value_of(key, leaf) for key in part.names), items, strict=True))
        case "namedtuple":
            return collections.namedtuple(part.detail, part.names, rename=True)(*items)
        case "dataclass":
            require(all(map(str.isidentifier, (part.detail, *part.names))), "a class has an impossible name")
            return dataclasses.make_dataclass(part.detail, part.names)(*items)
        case "workspace" | "atomics" | "append_list" | "counted" | "count" | "counter":
            cls, attributes = HOLDERS[part.kind]
            made: Any = object.__new__(cls)
            for name, item in zip(attributes, items, strict=True):
                setattr(made, name, item)
            return made
    return leaf(part)
