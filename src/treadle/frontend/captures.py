"""Everything that a translation read from the host, so that a later call can tell whether it changed."""

from __future__ import annotations

from collections.abc import Callable
from operator import is_, methodcaller
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from treadle.lang.vectors import Shaped

MISSING: Any = object()
_BYTES = methodcaller("tobytes")


def same(new: Any, old: Any) -> bool:
    """Whether two values compile alike: they are one object, or equal numbers, strings or sequences."""
    if new is old:
        return True
    if type(new) is not type(old):
        return False
    if isinstance(old, (bytes, int, str, frozenset)):
        return bool(new == old)
    if isinstance(old, (float, complex, range)):
        return repr(new) == repr(old)
    if isinstance(old, (np.generic, Shaped)):
        return new.dtype == old.dtype and bool(np.asarray(new).tobytes() == np.asarray(old).tobytes())
    if isinstance(old, (tuple, list)):
        return len(new) == len(old) and all(map(same, new, old))
    return isinstance(old, (MethodType, BuiltinMethodType)) and bool(new == old)


def _is_treadles(namespace: dict[Any, Any]) -> bool:
    name = namespace.get("__name__")
    return isinstance(name, str) and name.partition(".")[0] == "treadle" and "__spec__" in namespace


class Captures:
    """Each method reads something and notes what it saw."""

    def __init__(self) -> None:
        self._seen: set[tuple[int, object]] = set()
        self._entries: list[tuple[dict[Any, Any], Any, Any]] = []
        self._absent: list[tuple[dict[Any, Any], Any, Any]] = []
        """The entries that were `MISSING`, as builtins are from the globals. They are quicker to test."""
        self._attributes: list[tuple[Any, str, Any]] = []
        self._lists: list[tuple[list[Any], tuple[Any, ...]]] = []
        self._results: list[tuple[Any, Callable[[Any], Any], Any]] = []
        self._own: set[int] = set()
        """The addresses of Treadle's own functions, and of their closures' cells."""

    def add_to(self, together: Captures) -> None:
        """Adds what it read to the captures of a program's kernels.

        What was read from Treadle's own modules and functions, which users do not change, is left out. That
        is nearly all for the kernels behind operations and tensors, of which a program may call dozens.
        """

        def is_new(owner: object, key: object, value: object) -> bool:
            return together._is_new(owner, (key, id(value)))

        for ours, theirs in ((self._entries, together._entries), (self._absent, together._absent)):
            theirs += (each for each in ours if not _is_treadles(each[0]) and is_new(*each))
        together._attributes += (
            each for each in self._attributes if not self._is_own(each[0]) and is_new(*each)
        )
        together._lists += self._lists
        together._results += self._results

    def _is_own(self, owner: object) -> bool:
        return id(owner) in self._own or (isinstance(owner, ModuleType) and _is_treadles(vars(owner)))

    def places(self) -> set[tuple[int, Any]]:
        """What was read, by its owner's address and its key, which is None for a whole object."""
        keyed = ((id(owner), key) for owner, key, _ in (*self._entries, *self._absent, *self._attributes))
        return {*keyed, *((id(each[0]), None) for each in (*self._lists, *self._results))}

    def function(self, function: FunctionType) -> None:
        """One that is about to be translated."""
        if _is_treadles(function.__globals__):
            self._own.update(map(id, (function, *(function.__closure__ or ()))))
        self.attribute(function, "__code__")

    def _is_new(self, owner: object, key: object) -> bool:
        before = len(self._seen)
        self._seen.add((id(owner), key))
        return len(self._seen) > before

    def entry(self, mapping: dict[Any, Any], key: object) -> Any:
        """A global or another item of a dict, or `MISSING`."""
        value = mapping.get(key, MISSING)
        if self._is_new(mapping, (key,)):
            (self._absent if value is MISSING else self._entries).append((mapping, key, value))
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
        self.result(_BYTES, array)
        return array

    def result(self, function: Callable[[Any], Any], value: object) -> Any:
        """What a function, such as `bool`, makes of an object that may be changed in place."""
        found = function(value)
        if self._is_new(value, function):
            self._results.append((value, function, found))
        return found

    def unchanged(self) -> bool:
        """Whether translating again would give the same function. This runs at every call."""
        for mapping, key, _ in self._absent:
            if key in mapping:
                return False
        for mapping, key, old in self._entries:
            if mapping.get(key, MISSING) is not old and not same(mapping.get(key, MISSING), old):
                return False
        try:
            for owner, name, old in self._attributes:
                if getattr(owner, name) is not old and not same(getattr(owner, name), old):
                    return False
            for value, function, old in self._results:
                if not same(function(value), old):
                    return False
        except Exception:  # Translating again will show the error at its line.
            return False
        for items, old in self._lists:
            if len(items) != len(old) or not (all(map(is_, items, old)) or same(tuple(items), old)):
                return False
        return True
