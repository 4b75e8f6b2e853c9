"""The fields that records are made of: how each is written, and a cursor that reads them strictly."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from treadle import ir
from treadle.artifact import tags
from treadle.lang.types import (
    EncodedType,
    FixedType,
    MatrixType,
    NumberType,
    RecordType,
    StructType,
    TupleType,
    ValueType,
    VectorType,
    fixed_type,
    resolve_value,
    scalar_type,
)

T = TypeVar("T")
Record = list[Any]

MOST_BYTES = 1 << 40
"""The largest array that a file may describe."""


class Damage(Exception):
    """A file breaks a rule of the format. The text completes "it cannot be loaded: ..."."""


def require(holds: object, problem: str) -> None:
    if not holds:
        raise Damage(problem)


def scalar_tag(scalar: ir.ScalarType) -> int:
    return tags.SCALARS.index(scalar.name)


def number_field(type: ir.ScalarType, number: ir.Number) -> int:
    """Returns a number's field. A float is the bits of a binary64, which keeps -0.0, infinities and NaN."""
    return int.from_bytes(struct.pack("<d", number), "little") if type.is_float else int(number)


def type_record(type: ValueType) -> Record:
    """An enum is written as an i32, and a struct as its fields, since a file holds none of their classes."""
    tag = tags.TYPES.index
    if isinstance(type, NumberType):
        return [tag("number"), scalar_tag(type.scalar)]
    if isinstance(type, (VectorType, MatrixType)):
        kind = "vector" if isinstance(type, VectorType) else "matrix"
        return [tag(kind), scalar_tag(type.scalar), type.length]
    if isinstance(type, FixedType):
        return [tag("fixed"), type_record(type.element), type.length]
    if isinstance(type, EncodedType):
        return [tag("encoded"), tags.ENCODED.index(type.dtype.name)]
    assert isinstance(type, RecordType)
    items = list(map(type_record, type.items))
    return [tag("struct"), items, list(type.names)] if isinstance(type, StructType) else [tag("tuple"), items]


class Fields:
    """Reads an array from left to right. Every method raises `Damage` unless it finds what it names."""

    def __init__(self, items: object) -> None:
        if type(items) is not list:
            raise Damage("an array was expected in its structure")
        self._items: Record = items
        self._at = 0

    def _next(self, kind: type[T]) -> T:
        if self._at == len(self._items):
            raise Damage("a record has too few fields")
        item = self._items[self._at]
        if type(item) is not kind:
            raise Damage(f"a field holds {type(item).__name__} where the format has {kind.__name__}")
        self._at += 1
        return item

    def integer(self, lowest: float = 0, highest: float = ir.I32.highest) -> int:
        found = self._next(int)
        if not lowest <= found <= highest:
            raise Damage(f"a number is outside its range of {lowest} to {highest}")
        return found

    def flag(self) -> bool:
        return self._next(bool)

    def text(self) -> str:
        found = self._next(str)
        require(found.encode(errors="replace").decode() == found, "a string is not Unicode")
        return found

    def choice(self, table: Sequence[T]) -> T:
        """Reads an index into the table: a tag, or a reference to something that was defined earlier."""
        found = self._next(int)
        require(0 <= found < len(table), "it has an unknown tag, or refers to something that is not in scope")
        return table[found]

    def optional(self, read: Callable[[Fields], T]) -> T | None:
        if self._items[self._at : self._at + 1] == [None]:
            self._at += 1
            return None
        return read(self)

    def trailing(self, read: Callable[[Fields], T]) -> T | None:
        """Reads a field that a record may end without."""
        return read(self) if self._at < len(self._items) else None

    def record(self, read: Callable[[Fields], T]) -> T:
        """Reads an array with `read`, which must take all of it."""
        inner = Fields(self._next(list))
        made = read(inner)
        require(inner._at == len(inner._items), "a record has too many fields")
        return made

    def _items_of(self) -> Iterator[Fields]:
        inner = Fields(self._next(list))
        while inner._at < len(inner._items):
            yield inner

    def each(self, read: Callable[[Fields], T]) -> list[T]:
        """Reads an array, calling `read` for each of its fields."""
        return [read(inner) for inner in self._items_of()]

    def records(self, read: Callable[[Fields], T]) -> list[T]:
        return [inner.record(read) for inner in self._items_of()]

    def choices(self, table: Sequence[T]) -> list[T]:
        return [inner.choice(table) for inner in self._items_of()]

    def storage(self) -> ir.ScalarType:
        return tags.SCALAR_TYPES[self.choice(tags.SCALARS)]

    def scalar(self) -> ir.ScalarType:
        found = self.storage()
        require(found is not ir.U8, "a value has the type u8, which is for storage only")
        return found

    def number(self, type: ir.ScalarType) -> ir.Number:
        if type.is_float:
            bits = self.integer(0, ir.U64.highest)
            return ir.const(type, struct.unpack("<d", bits.to_bytes(8, "little"))[0]).value
        return bool(self.integer(0, 1)) if type is ir.BOOL else self.integer(type.lowest, type.highest)

    def shape(self) -> tuple[int, ...]:
        found = tuple(self.each(Fields.integer))
        require(0 < len(found) <= 32 and math.prod(found) <= ir.I32.highest, "an array's shape is impossible")
        return found

    def type(self) -> ValueType:
        return self.record(_type)


def _type(fields: Fields) -> ValueType:
    kind = fields.choice(tags.TYPES)
    if kind == "number":
        return scalar_type(fields.storage())
    if kind in ("vector", "matrix"):
        return (VectorType if kind == "vector" else MatrixType)(fields.scalar(), fields.integer(2, 4))
    if kind == "encoded":
        return resolve_value(np.dtype(fields.choice(tags.ENCODED)))
    if kind == "fixed":
        element = fields.type()
        return fixed_type(element, fields.integer(1, ir.I32.highest // element.itemsize))
    items = fields.each(Fields.type)
    require(0 < sum(item.itemsize + 8 for item in items) <= ir.I32.highest, "a type's size is impossible")
    if kind == "tuple":
        return TupleType(items)
    names = fields.each(Fields.text)
    require(len(set(names)) == len(names) == len(items), "a struct's names do not match its fields")
    same = TupleType(items)
    layout: Any = {"names": names, "formats": [same.dtype[at] for at in range(len(items))]}
    # This finds the user's own class, if one has the layout.
    return resolve_value(np.dtype(layout | {"offsets": same.offsets, "itemsize": same.itemsize}))
