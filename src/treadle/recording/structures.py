"""Takes nested values apart into leaves (arrays, numbers and the rest), and rebuilds them around others."""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from treadle.runtime.arguments import Composite
from treadle.runtime.residents import Resident
from treadle.runtime.scalars import Scalar
from treadle.structured.counts import Count
from treadle.structured.resources import Counter

_LEAVES = frozenset([Resident, Scalar, int, float, bool, str, type(None)])
"""The commonest types of leaves, which are tested first because every replay takes its arguments apart."""
T = TypeVar("T")

_RESOURCES = (Composite, Count, Counter)


def per_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Remembers what a function says of the classes that it has lately been given."""
    return functools.lru_cache(maxsize=1024)(function)


def _field_names(value: Any) -> list[str]:
    if isinstance(value, _RESOURCES):
        slots = (name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()))
        return [name for name in slots if name != "__weakref__"]
    return [field.name for field in dataclasses.fields(value)]


def parts_of(value: Any) -> Sequence[Any] | None:
    """Gives a value's parts, or None for a leaf. See also `__treadle_parts__` and `__treadle_rebuild__`."""
    kind = type(value)
    take_apart = None if kind in _LEAVES else _way_apart(kind)
    return take_apart(value) if take_apart else None


@per_class
def _way_apart(kind: Any) -> Callable[[Any], Sequence[Any]] | None:
    if issubclass(kind, tuple) or kind is list:
        return list
    if hasattr(kind, "__treadle_parts__"):
        return lambda value: tuple(value.__treadle_parts__())
    if kind is dict:
        return lambda value: list(value.values())
    is_record = hasattr(kind, "__dataclass_fields__") and not hasattr(kind, "__treadle_type__")
    if is_record or issubclass(kind, _RESOURCES):
        return lambda value: [getattr(value, name) for name in _field_names(value)]
    return None


def rebuilt(value: Any, parts: list[Any]) -> Any:
    if hasattr(type(value), "__treadle_rebuild__"):
        return value.__treadle_rebuild__(tuple(parts))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return tuple.__new__(type(value), parts)
    if isinstance(value, (tuple, list)):
        return type(value)(parts)
    if isinstance(value, dict):
        return dict(zip(value, parts, strict=True))
    made = object.__new__(type(value)) if isinstance(value, _RESOURCES) else copy.copy(value)
    for name, part in zip(_field_names(value), parts, strict=True):
        object.__setattr__(made, name, part)
    return made


def flatten(value: Any, leaves: list[Any], records: list[Any] | None = None) -> object:
    """Appends a value's leaves to `leaves`, and its containers of classes other than Python's to `records`.

    Gives a key that is equal for all values of the same structure.
    """
    parts = parts_of(value)
    if parts is None:
        leaves.append(value)
        return None
    if records is not None and type(value) not in (tuple, list, dict):
        records.append(value)
    key: list[object] = [type(value), tuple(value) if type(value) is dict else ()]
    for part in parts:
        if type(part) in _LEAVES:
            leaves.append(part)
            key.append(None)
        else:
            key.append(flatten(part, leaves, records))
    return tuple(key)


def taken_apart(value: Any) -> tuple[object, list[Any]]:
    leaves: list[Any] = []
    return flatten(value, leaves), leaves


def leaves_of(value: Any) -> list[Any]:
    return taken_apart(value)[1]


def with_leaves(value: Any, leaves: Iterator[Any]) -> Any:
    return mapped(value, lambda _: next(leaves))


def mapped(old: Any, change: Callable[[Any], Any], made: dict[Any, tuple[Any, Any]] | None = None) -> Any:
    """Rebuilds a value with changed leaves. Other parts keep their identity, and shared parts stay shared."""
    parts = parts_of(old)
    if parts is None:
        return change(old)
    made = {} if made is None else made
    new = [mapped(part, change, made) for part in parts]
    if all(map(operator.is_, new, parts)):
        return old
    key = (id(old), *map(id, new))
    if key not in made:
        made[key] = (old, new), rebuilt(old, new)
    return made[key][1]
