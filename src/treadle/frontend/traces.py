"""A translation's reads of the host as plain data, which another process can repeat on its own objects.

A trace starts from the function and the types of its parameters. Each step names a method of `Captures`, its
arguments among the objects that were met so far, and a fingerprint of what it found. If every step finds the
same again, then the translator would do just what it did before, so it need not run.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from treadle import ir
from treadle.frontend.captures import READS, Captures, is_ours
from treadle.frontend.fingerprints import Fingerprints, Untraceable, fields_of
from treadle.lang import types
from treadle.lang.callables import Constant
from treadle.lang.types import ValueType

_ATOMS = (type(None), bool, int, float, str)
_VALUES = (np.dtype, np.finfo, np.iinfo, np.number, range, type(sys.float_info))
"""Immutable, so that a read of one finds the same wherever its fingerprint is the same."""


class Tracer:
    """Records and replays the traces of one function with one type for each parameter."""

    def __init__(self, function: object, parameters: Sequence[Any]) -> None:
        self._roots = Fingerprints()
        self.key: str | None
        """The fingerprint of both, or None if they have none."""
        try:
            _require_types(parameters)
            self.key = self._roots.of((function, *parameters))
        except Exception:  # A user's object may raise anything when it is inspected.
            self.key = None

    def record(self, captures: Captures, result: ValueType | None) -> object:
        """The trace of a translation with its result's type, or None if it cannot be replayed."""
        seen = Fingerprints(self._roots)
        steps = []
        try:
            for method, arguments, found in captures.log.values():
                if method not in READS:
                    raise Untraceable(method)
                if (named := _ArgumentNames(seen, arguments)).are_from_host():
                    steps.append((method, named.names, seen.of(found)))
            return tuple(steps), result and _type_name(result, seen)
        except Exception:  # As above.
            return None

    def replay(self, trace: Any) -> tuple[ValueType | None, Captures] | None:
        """The result's type and the captures that translating would give, or None if anything differs."""
        seen, captures = Fingerprints(self._roots), Captures()
        steps, result = trace
        try:
            for method, names, expected in steps:
                found = READS[method](captures, *[_named(name, seen) for name in names])
                if seen.of(found) != expected:
                    return None
        except Exception:  # Translating will show the error at its line.
            return None
        return result and _named_type(result, seen), captures


def _require_types(given: Sequence[Any]) -> None:
    """The translator takes a parameter's type apart freely, so all of one must be in its fingerprint."""
    for each in given:
        if (parts := each if isinstance(each, tuple) else fields_of(each)) is not None:
            _require_types(parts)
        elif not isinstance(each, (ValueType, ir.ScalarType, Constant, type, *_ATOMS)):
            raise Untraceable(f"a parameter's type holds a {type(each).__name__}")


class _ArgumentNames:
    """Names a read's arguments. An atom is itself, and a list holds an object's number or a module's name."""

    def __init__(self, seen: Fingerprints, arguments: tuple[Any, ...]) -> None:
        self._seen = seen
        self._from_host = 0
        self._derived = 0
        """How many are Treadle's own, or were made by the translator from what it had read already."""
        self.names = self._name(arguments)

    def are_from_host(self) -> bool:
        """Whether the read can find something else in another process, and so has to be repeated there."""
        if self._derived > (0 if self._from_host else 1):
            raise Untraceable("a read involves an object that only the translator can make")
        return self._from_host > 0

    def _name(self, value: Any) -> Any:
        if type(value) in _ATOMS:
            return value
        if type(value) is tuple:
            return tuple(map(self._name, value))
        if id(value) in self._seen.numbers:
            self._from_host += 1
            return [self._seen.numbers[id(value)]]
        if is_ours(value) or is_ours(type(value)) or isinstance(value, _VALUES):
            self._derived += 1
            return None
        if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
            self._from_host += 1
            return [value.__name__]
        raise Untraceable(f"a {type(value).__name__} was reached by a read that was not noted")


def _named(name: Any, seen: Fingerprints) -> Any:
    if type(name) is list:
        return seen.objects[name[0]] if type(name[0]) is int else sys.modules[name[0]]
    return tuple(_named(each, seen) for each in name) if type(name) is tuple else name


def _type_name(value_type: Any, seen: Fingerprints) -> Any:
    """A struct or an enum by its number, and any other type as its class's name and arguments."""
    if isinstance(value_type, (types.StructType, types.EnumType)):
        return "declared", seen.declared.index(value_type)
    if isinstance(value_type, types.EncodedType):
        return "resolve", value_type.dtype.str
    kind = type(value_type).__name__
    if isinstance(value_type, types.TupleType):
        return kind, [_type_name(item, seen) for item in value_type.items]
    if isinstance(value_type, types.FixedType):
        return kind, _type_name(value_type.element, seen), value_type.length
    return kind, value_type.scalar, *value_type.shape[:1]


def _named_type(name: Any, seen: Fingerprints) -> Any:
    if type(name) is not tuple:
        return [_named_type(item, seen) for item in name] if type(name) is list else name
    kind, *arguments = name
    if kind == "declared":
        return seen.declared[arguments[0]]
    return vars(types)[kind](*[_named_type(each, seen) for each in arguments])
