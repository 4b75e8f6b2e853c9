"""Describes the host's objects so that another process can tell whether its own would compile alike.

A fingerprint holds all that the translator may learn from an object without going through `Captures`: the
whole of a number or a type, the code of a function, the layout of a class. The contents of a list, a dict or
an instance are no part of it, since reading those is noted.
"""

from __future__ import annotations

import dataclasses
import hashlib
import marshal
import struct
import sys
from enum import EnumMeta
from functools import partial
from types import CodeType, FunctionType, MethodDescriptorType, MethodType, ModuleType
from typing import Any, TypeVar, get_args, get_origin

import numpy as np

from treadle import codec, ir
from treadle.frontend.captures import MISSING, contents, is_ours
from treadle.frontend.originals import NAMES
from treadle.lang.callables import Constant
from treadle.lang.types import (
    EncodedType,
    EnumType,
    NumberType,
    RecordType,
    SequenceType,
    StructType,
    ValueType,
    resolve,
)

_IMMUTABLE_CLASS = 1 << 8
"""The flag of a class that is written in C, and whose attributes therefore cannot be set."""
_SET_ON_DEMAND = frozenset(["__slotnames__", "__annotations__"])
"""Python adds these to a class when it is first copied or inspected."""


class Untraceable(Exception):
    """A translation depends on something that another process could not check."""


class Fingerprints:
    """Numbers the objects as it meets them, so that fingerprints also say which of them are the same one."""

    def __init__(self, start: Fingerprints | None = None) -> None:
        self.objects: list[Any] = list(start.objects) if start else []
        self.numbers: dict[int, int] = dict(start.numbers) if start else {}
        """The position of each in `objects`, by its address."""
        self.declared: list[ValueType] = list(start.declared) if start else []
        """The structs and enums that it has met."""

    def of(self, value: Any) -> str:
        text = repr(self._describe(value))
        return text if len(text) < 32 else hashlib.blake2b(text.encode(), digest_size=16).hexdigest()

    def _all(self, values: Any) -> list[object]:
        return list(map(self._describe, values))

    def _describe(self, value: Any) -> object:
        """Nested lists and tuples of atoms. First come the values whose identity no kernel can see."""
        kind = type(value)
        if kind is str or kind is bool or value is None or value is MISSING:
            return ... if value is MISSING else value
        if kind is int:
            return value if value.bit_length() <= 64 else ("int", hex(value))
        if kind is float:
            return struct.pack(">d", value)
        if id(value) in self.numbers:
            return "again", self.numbers[id(value)]
        if kind is tuple:
            return self._all(value)
        if kind is ir.ScalarType:
            return "scalar", value.name
        if isinstance(value, ValueType):
            return kind.__name__, self._type(value)
        if isinstance(value, np.dtype):
            # A structured dtype stands for the latest struct with its layout.
            return "dtype", repr(value), self._resolved(value) if value.base.names else None
        if isinstance(value, (np.number, np.bool_)):
            return self._describe(kind), value.dtype.str, value.tobytes()
        if isinstance(value, tuple):
            return self._describe(kind), self._all(value)
        if kind is Constant:
            return "constant", self._describe(value.value)
        if kind is MethodType:
            return "method", self._all([value.__func__, value.__self__])
        if (fields := fields_of(value)) is not None:
            return kind.__name__, self._all(fields)
        if (origin := get_origin(value)) not in (None, value):
            return "generic", kind.__name__, self._all([origin, *get_args(value)])
        self.numbers[id(value)] = len(self.objects)
        self.objects.append(value)
        return NAMES.get(id(value)), self._object(value)

    def _object(self, value: Any) -> object:
        kind = type(value)
        if isinstance(value, type):
            return "class", self._class(value)
        if kind is FunctionType:
            names = value.__name__, value.__qualname__, value.__module__, value.__globals__.get("__name__")
            # Reads of the closure and the defaults are noted, but with them in its key each function that a
            # factory makes has an entry of its own.
            cells = value.__closure__ or ()
            held = value.__code__, value.__globals__, cells, tuple(map(contents, cells)), value.__defaults__
            return "function", self._all([*names, *held])
        if kind is CodeType:
            # Later versions of this format depend on reference counts. The bytes are only ever hashed.
            return "code", hashlib.blake2b(marshal.dumps(value, 2)).hexdigest()
        if kind is range or kind is bytes:
            return kind.__name__, value
        return self._describe(kind), self._all(_visible_parts(value))

    def _class(self, cls: type) -> object:
        name = cls.__module__, cls.__qualname__, cls.__name__
        if cls.__flags__ & _IMMUTABLE_CLASS:
            return name
        parts = [name, type(cls).__name__, [_members(base) for base in cls.__mro__], self._resolved(cls)]
        if issubclass(cls, Exception):
            parts.append(codec.digest(cls))
        if isinstance(cls, EnumMeta):
            parts += [list(cls.__members__), self._all(cls)]
        if issubclass(cls, tuple) and hasattr(cls, "_fields"):
            if any("__new__" in vars(base) and "_make" not in vars(base) for base in cls.__mro__[:-2]):
                raise Untraceable(f"{cls.__name__} runs code of its own as it is made")
            defaults = tuple(getattr(cls, "_field_defaults", {}).items())
            parts.append(self._all([cls._fields, defaults, getattr(cls.__new__, "__defaults__", None)]))
        return parts

    def _resolved(self, annotation: Any) -> object:
        try:
            return self._describe(resolve(annotation))
        except TypeError:
            return None

    def _type(self, type: ValueType) -> object:
        if isinstance(type, (StructType, EnumType)):
            if type not in self.declared:
                self.declared.append(type)
            return self._all([type.cls, getattr(type, "names", ()), getattr(type, "items", ())])
        if isinstance(type, SequenceType):
            return self._describe(type.element), type.length
        if isinstance(type, EncodedType):
            return type.dtype.str
        assert isinstance(type, (RecordType, NumberType)), type
        return self._all(type.items) if isinstance(type, RecordType) else type.scalar.name


def fields_of(value: Any) -> list[Any] | None:
    """The contents of one of Treadle's frozen dataclasses, as the types of parameters are, or else None."""
    settings = getattr(type(value), "__dataclass_params__", None)
    if settings and settings.frozen and is_ours(type(value)):
        return [getattr(value, each.name) for each in dataclasses.fields(value)]
    return None


def _members(cls: type) -> object:
    """Which attributes a class has, and of what kinds: the translator asks that before it reads one."""
    if cls.__flags__ & _IMMUTABLE_CLASS or is_ours(cls):
        return cls.__module__, cls.__qualname__
    return [
        (name, type(member).__name__, type(member) is FunctionType and member.__module__)
        for name, member in vars(cls).items()
        if name not in _SET_ON_DEMAND
    ]


def _visible_parts(value: Any) -> list[Any]:
    """What the translator takes from an instance directly."""
    if isinstance(value, ModuleType):
        return [value.__name__, sys.modules.get(value.__name__) is value]
    if isinstance(value, (int, float)):
        return [int(value) if isinstance(value, int) else float(value)]
    if isinstance(value, str):
        return ["".join(value)]
    if isinstance(value, (np.ndarray, np.void)):
        if value.dtype.hasobject:
            raise Untraceable("an array holds objects")
        return [value.dtype, value.shape]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, (TypeVar, MethodDescriptorType)):
        return [value.__name__, getattr(value, "__objclass__", None)]
    if type(value).__name__ == "TypeAliasType":
        return [value.__value__]
    if callable(value):
        wrapped = [type(getattr(value, name, None)) is FunctionType for name in ("py_func", "__wrapped__")]
        return [getattr(value, "__name__", None), getattr(value, "__module__", None), *wrapped]
    return []
