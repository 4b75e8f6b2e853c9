"""Functions as arguments of a kernel. They are compiled in, so each one makes its own instance of it."""

from __future__ import annotations

from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np


class CallableType:
    """What `Callable` means as an annotation."""

    def __str__(self) -> str:
        return "Callable"


class Constant:
    """The type of an argument that is compiled in, such as a function. It has only that one value.

    A lambda is a new object each time that its line runs. Those with the same code and captured values are
    equal here, so a call in a loop compiles once.
    """

    def __init__(self, value: Any) -> None:
        self.value = value
        self._held: list[Any] = []
        """The objects whose addresses are in the key, kept alive so that no other object gets one."""
        self._key = self._key_of(value)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def _key_of(self, value: Any) -> object:
        if value is None or isinstance(value, (int, float, str, np.number)):
            return type(value), repr(value)
        if isinstance(value, tuple):
            return type(value), *map(self._key_of, value)
        if any(value is each for each in self._held):
            return "again", next(position for position, each in enumerate(self._held) if each is value)
        self._held.append(value)
        if isinstance(value, FunctionType):
            cells = tuple(_contents(cell) for cell in value.__closure__ or ())
            defaults = (value.__defaults__, tuple((value.__kwdefaults__ or {}).items()))
            return id(value.__code__), id(value.__globals__), self._key_of(cells), self._key_of(defaults)
        if isinstance(value, partial):
            return partial, self._key_of((value.func, value.args, tuple(value.keywords.items())))
        return (id(value.__self__), id(value.__func__)) if isinstance(value, MethodType) else id(value)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
