"""Everything that a translation read from the host, so that a later call can tell whether it changed."""

from __future__ import annotations

from operator import is_
from types import BuiltinMethodType, CellType, MethodType
from typing import Any

import numpy as np

from treadle.lang.vectors import Shaped

MISSING: Any = object()


def _same(new: Any, old: Any) -> bool:
    if new is old:
        return True
    if type(new) is not type(old):
        return False
    if isinstance(old, (int, float, str, range)):
        return repr(new) == repr(old)
    if isinstance(old, (np.generic, Shaped)):
        return bool(np.asarray(new).tobytes() == np.asarray(old).tobytes())
    if isinstance(old, (tuple, list)):
        return len(new) == len(old) and all(map(_same, new, old))
    return isinstance(old, (MethodType, BuiltinMethodType)) and bool(new == old)


class Captures:
    """Each method reads something and notes what it saw."""

    def __init__(self) -> None:
        self._seen: set[tuple[int, object]] = set()
        self._entries: list[tuple[dict[Any, Any], Any, Any]] = []
        self._attributes: list[tuple[Any, str, Any]] = []
        self._lists: list[tuple[list[Any], tuple[Any, ...]]] = []
        self._arrays: list[tuple[Any, bytes]] = []

    def _is_new(self, owner: object, key: object) -> bool:
        before = len(self._seen)
        self._seen.add((id(owner), key))
        return len(self._seen) > before

    def entry(self, mapping: dict[Any, Any], key: object) -> Any:
        """A global or another item of a dict, or `MISSING`."""
        value = mapping.get(key, MISSING)
        if self._is_new(mapping, (key,)):
            self._entries.append((mapping, key, value))
        return value

    def attribute(self, owner: object, name: str) -> Any:
        value = getattr(owner, name)
        if self._is_new(owner, name):
            self._attributes.append((owner, name, value))
        return value

    def cell(self, cell: CellType) -> Any:
        """A closure's variable, or `MISSING`."""
        try:
            return self.attribute(cell, "cell_contents")
        except ValueError:
            return MISSING

    def items(self, items: list[Any]) -> tuple[Any, ...]:
        if self._is_new(items, None):
            self._lists.append((items, tuple(items)))
        return tuple(items)

    def components(self, array: Any) -> Any:
        """A vector or matrix, which may be changed in place."""
        if self._is_new(array, None):
            self._arrays.append((array, array.tobytes()))
        return array

    def unchanged(self) -> bool:
        """Whether translating again would give the same function. This runs at every call."""
        for mapping, key, old in self._entries:
            if mapping.get(key, MISSING) is not old and not _same(mapping.get(key, MISSING), old):
                return False
        try:
            for owner, name, old in self._attributes:
                if getattr(owner, name) is not old and not _same(getattr(owner, name), old):
                    return False
        except (AttributeError, ValueError):
            return False
        for items, old in self._lists:
            if len(items) != len(old) or not (all(map(is_, items, old)) or _same(tuple(items), old)):
                return False
        return not self._arrays or all(array.tobytes() == old for array, old in self._arrays)
