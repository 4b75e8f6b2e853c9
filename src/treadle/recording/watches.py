"""Notes the host's values that a program can reach, to tell later whether one has changed."""

from __future__ import annotations

import functools
import gc
import io
import itertools
import operator
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from enum import Enum
from types import BuiltinMethodType, CellType, CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np

from treadle.frontend import Captures
from treadle.frontend.captures import MISSING
from treadle.runtime.residents import Resident

_ALWAYS_USED = ("__call__", "__getitem__", "__iter__", "__getattr__")
_USER_LEVEL = ("treadle.linalg",)
_PLAIN = (int, float, complex, str, bytes, range, np.generic, type(None))


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> frozenset[str]:
    """Strings count too, since they may go to `getattr`."""
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset([*code.co_names, *(each for each in code.co_consts if isinstance(each, str))]).union(
        *inner
    )


class Watch:
    """Of an object it follows only the attributes whose names some function that it has met uses."""

    def __init__(self, home: str | None, *, is_strict: bool, carried: Iterable[CellType] = ()) -> None:
        """`home` is the program's module. A strict watch includes what programs change and never read.

        The `carried` variables may change, whichever closures lead to them.
        """
        self._carried = set(map(id, carried))
        self._home = (home or "").partition(".")[0]
        self._is_strict = is_strict
        self._captures = Captures()
        self._probes: list[tuple[Callable[[], Any], Any]] = []
        self._watchers: list[tuple[Callable[[], Any], tuple[Any, ...]]] = []
        self._seen: dict[int, Any] = {}
        self._names = set(_ALWAYS_USED)
        self._owners: list[Any] = []
        self._stack: list[Any] = []

    def unchanged(self) -> bool:
        for watcher, old in self._watchers:
            new = tuple(watcher())
            is_identical = len(new) == len(old) and all(map(operator.is_, new, old))
            if not is_identical and list(map(_identity, new)) != list(map(_identity, old)):
                return False
        return self._captures.unchanged() and all(probe() == old for probe, old in self._probes)

    def is_new_object(self, value: Any) -> bool:
        """Whether it has attributes of its own, and could not be reached when the watch began."""
        return hasattr(value, "__dict__") and not (
            callable(value) or id(value) in self._seen or isinstance(value, Enum)
        )

    def add(self, values: Iterable[Any], cells: Iterable[CellType] = ()) -> None:
        self._stack += [*values, *map(self._cell, cells)]
        while self._stack:
            while self._stack:
                value = self._stack.pop()
                if not isinstance(value, _PLAIN) and value is not MISSING and id(value) not in self._seen:
                    self._seen[id(value)] = value
                    self._visit(value)
            for owner in self._owners:
                found = (self._captures.entry(owner, name) for name in self._names.intersection(owner))
                self._stack += (
                    value for value in found if not isinstance(value, _PLAIN) and id(value) not in self._seen
                )

    def _cell(self, cell: CellType) -> Any:
        return None if id(cell) in self._carried else self._captures.cell(cell)

    def _probe(self, probe: Callable[[], Any]) -> None:
        self._probes.append((probe, probe()))

    def _is_followed(self, module: str | None) -> bool:
        """Libraries are taken to keep no state that changes what they give."""
        root = (module or "").partition(".")[0]
        if root == "treadle":
            return str(module).startswith(_USER_LEVEL)
        file = getattr(sys.modules.get(root), "__file__", None) or ""
        return root == self._home or not (root in sys.stdlib_module_names or "-packages" in file)

    def _visit(self, value: Any) -> None:
        kind, captures = type(value), self._captures
        if hasattr(kind, "__treadle_watch__"):
            self._watchers.append((value.__treadle_watch__, things := tuple(value.__treadle_watch__())))
            self._stack += things
        elif hasattr(kind, "_written_only"):
            self._function(value.__wrapped__, () if self._is_strict else value._written_only())
        elif isinstance(value, Resident):
            captures.attribute(value, "_key")
        elif isinstance(value, FunctionType):
            if self._is_followed(value.__globals__.get("__name__")):
                self._function(value, ())
            self._stack.append(getattr(value, "__wrapped__", None))
        elif isinstance(value, (MethodType, BuiltinMethodType)):
            self._stack += [value.__self__, getattr(value, "__func__", None)]
        elif isinstance(value, functools.partial):
            self._stack += [value.func, value.args, value.keywords]
        elif isinstance(value, (property, staticmethod, classmethod)):
            self._stack.append(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, ModuleType):
            if self._is_followed(value.__name__) or value.__name__ in ("numpy", "numpy.random", "random"):
                self._owners.append(vars(value))
        elif isinstance(value, type):
            self._owners += (vars(base) for base in value.__mro__ if self._is_followed(base.__module__))
        else:
            self._contents(value)
            self._attributes(value)

    def _function(self, function: FunctionType, ignored: Collection[str]) -> None:
        code, captures = function.__code__, self._captures
        names = _names_in(captures.attribute(function, "__code__"))
        self._names |= names
        self._stack += (
            captures.entry(function.__globals__, name)
            for name in names.intersection(function.__globals__)
            if name not in ignored
        )
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        self._stack += (self._cell(cell) for name, cell in cells if name not in ignored)
        self._stack += [function.__defaults__, function.__kwdefaults__]

    def _contents(self, value: Any) -> None:
        if isinstance(value, (tuple, frozenset)):
            self._stack += value
        elif isinstance(value, list):
            self._stack += self._captures.items(value)
        elif isinstance(value, dict):
            self._probe(value.__len__)
            self._stack += [self._captures.entry(value, key) for key in value]
        elif isinstance(value, (set, deque, bytearray)):
            self._probe(lambda: list(map(_identity, value)))
            self._stack += value
        elif isinstance(value, np.ndarray):
            self._captures.components(value)
        elif isinstance(value, itertools.count):
            self._probe(value.__repr__)
        elif isinstance(value, itertools.cycle) and not self._is_strict:
            # Its place cannot be seen, so it counts as having moved.
            self._probe(object)
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self._probe(lambda: _progress(value))
            self._stack += _held_by(value)
        elif isinstance(value, random.Random):
            self._probe(value.getstate)
        elif type(value).__module__.startswith("numpy.random") and hasattr(value, "random"):
            self._probe(lambda: pickle.dumps(_bit_generator(value).state))

    def _attributes(self, value: Any) -> None:
        module = type(value).__module__
        if module.partition(".")[0] == "treadle" and not module.startswith(_USER_LEVEL):
            return
        if module.partition(".")[0] in sys.stdlib_module_names and module not in (
            "types",
            "argparse",
            self._home,
        ):
            return
        self._stack.append(type(value))
        if isinstance(held := getattr(value, "__dict__", None), dict):
            self._owners.append(held)
        slots = (name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()))
        self._stack += [
            self._captures.attribute(value, name)
            for name in slots
            if not name.startswith("__") and hasattr(value, name)
        ]


def _held_by(iterator: Iterator[Any]) -> list[Any]:
    """Such as the iterators inside a `zip`, or a generator's locals and the globals that it names."""
    if not isinstance(iterator, GeneratorType):
        return gc.get_referents(iterator) if type(iterator).__module__ in ("builtins", "itertools") else []
    frame = iterator.gi_frame
    if frame is None:
        return []
    inner = (each for each in gc.get_referents(iterator) if isinstance(each, Iterator))
    return [*frame.f_locals.values(), *inner, *map(frame.f_globals.get, frame.f_code.co_names)]


def _progress(iterator: Iterator[Any]) -> list[Any]:
    frame = getattr(iterator, "gi_frame", None)
    return [operator.length_hint(iterator), frame and frame.f_lasti, *map(_identity, _held_by(iterator))]


def _bit_generator(generator: Any) -> Any:
    return getattr(generator, "bit_generator", None) or generator._bit_generator


def _identity(value: Any) -> Any:
    """Equal for the same object, or for equal numbers."""
    return (type(value), repr(value)) if isinstance(value, _PLAIN) else _Kept(value)


class _Kept:
    __slots__ = ("value",)
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Kept) and other.value is self.value
