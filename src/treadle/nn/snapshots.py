"""What a user's function can reach, as it was at one moment, so that the function can be run as of then.

`is_constant` tells that none of it can change. Otherwise a `Snapshot` remembers it, but copies no objects, so
they keep their identity and may hold locks or files. Instead, each place that has changed gets its old value
back while the function runs.
"""

from __future__ import annotations

import array
import contextlib
import functools
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from types import BuiltinFunctionType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

import treadle as td
from treadle.nn.graph import lasting_copy
from treadle.nn.modules import Module
from treadle.nn.tensors import Tensor

_ABSENT: Any = object()
_IMMUTABLE = (int, float, complex, str, bytes, range, type(None), np.number, np.bool_, np.dtype, Enum)
_STATELESS = ("treadle", "numpy", "math", "builtins", "typing")
"""The libraries that have no state, but for `np.random`."""
_LIBRARIES = sys.stdlib_module_names | {"treadle", "numpy", "scipy", "torch"}
_IMPLICIT = ("__call__", "__getitem__", "__getattr__", "__iter__", "__eq__", "__float__", "__bool__")
"""The methods that code may run without naming them."""
_REFLECTIVE = frozenset(["getattr", "vars", "asdict", "astuple", "__dict__"])


def is_constant(value: Any) -> bool:
    """Whether nothing that it holds or names can change. Where that cannot be told, the answer is no."""
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return isinstance(value, _IMMUTABLE) or type(value) is td.Scalar or _is_fixed_code(value, set())


def _is_fixed_code(value: Any, seen: set[int]) -> bool:
    """Whether it is code that captures only more such code. A captured number may be rebound."""
    if isinstance(value, ModuleType):
        return value.__name__ in _STATELESS
    value = value.py_func if isinstance(value, td.Kernel) else value
    if isinstance(value, (FunctionType, BuiltinFunctionType, type)) and _package(value) in _STATELESS:
        is_method = not isinstance(getattr(value, "__self__", None), ModuleType | None)
        if not is_method and "random" not in value.__module__:
            return True
    if not isinstance(value, FunctionType) or vars(value):
        return False
    if id(value) in seen:
        return True
    seen.add(id(value))
    names = _names_in(value.__code__)
    try:
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
    except ValueError:
        return False
    captured += (value.__globals__[name] for name in names if name in value.__globals__)
    defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
    return "random" not in names and is_constant(defaults) and all(_is_fixed_code(x, seen) for x in captured)


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union(*inner)


def _package(value: Any) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(name).partition(".")[0]


class _Location(NamedTuple):
    """A variable, attribute or item, or the contents of a list or of a host array."""

    read: Callable[[], Any]
    write: Callable[[Any], None]
    is_same: Callable[[Any, Any], bool] = operator.is_


def _attribute(owner: Any, name: str) -> _Location:
    """The location of an owner's own attribute, which is written past any `__setattr__` of its class."""
    kind: Any = type if isinstance(owner, type) else object

    def read() -> Any:
        if isinstance(owner, type):
            return vars(owner).get(name, _ABSENT)
        with contextlib.suppress(AttributeError, ValueError):
            return getattr(owner, name)
        return _ABSENT

    return _Location(
        read, lambda x: kind.__delattr__(owner, name) if x is _ABSENT else kind.__setattr__(owner, name, x)
    )


def _item(owner: dict[Any, Any], key: Any) -> _Location:
    return _Location(
        lambda: owner.get(key, _ABSENT), lambda x: owner.pop(key) if x is _ABSENT else owner.update({key: x})
    )


def _members(owner: Any) -> _Location:
    def write(members: Iterable[Any]) -> None:
        owner.clear()
        (owner.update if isinstance(owner, set) else owner.extend)(members)

    return _Location(
        lambda: tuple(owner), write, lambda a, b: len(a) == len(b) and all(map(operator.is_, a, b))
    )


def _contents(view: Any) -> _Location:
    return _Location(view.copy, functools.partial(np.copyto, view), lambda a, b: a.tobytes() == b.tobytes())


class Snapshot:
    """Remembers all that the roots can reach. It covers only the attributes that some code there names."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._slots: dict[_Location, Any] = {}
        """The value that each location had."""
        self._residents: dict[td.Resident, td.Resident] = {}
        """A copy of each Resident."""
        self._names = set(_IMPLICIT)
        self._unnamed: list[tuple[str, _Location]] = []
        self._pending = list(roots)
        seen: dict[int, Any] = {}
        while self._pending:
            while self._pending:
                value = self._pending.pop()
                if id(value) not in seen and not isinstance(value, _IMMUTABLE):
                    seen[id(value)] = value
                    self._visit(value)
            waiting, self._unnamed = self._unnamed, []
            for name, slot in waiting:
                if name in self._names or not _REFLECTIVE.isdisjoint(self._names):
                    self._keep(slot)
                else:
                    self._unnamed.append((name, slot))
        self._unnamed.clear()

    def _keep(self, slot: _Location) -> None:
        self._slots[slot] = value = slot.read()
        self._pending.append(value)

    def _visit(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self._pending.append((value if value._base is None else value._base).resident())
        elif isinstance(value, td.Resident):
            # One that was destroyed cannot be used later either.
            with contextlib.suppress(TypeError):
                self._residents[value] = lasting_copy(value)
        elif isinstance(value, (array.array, bytearray, memoryview)) or hasattr(type(value), "__dlpack__"):
            # NumPy cannot see a tensor on another library's device, and so neither can a kernel.
            with contextlib.suppress(TypeError, RuntimeError):
                slot = _contents(np.asarray(value))
                self._slots[slot] = slot.read()
        elif isinstance(value, (tuple, frozenset)):
            self._pending += value
        elif isinstance(value, (list, set, deque)):
            self._keep(_members(value))
        elif isinstance(value, dict):
            for key in list(value):
                self._keep(_item(value, key))
        elif isinstance(value, MethodType):
            self._pending += value.__self__, value.__func__
        elif isinstance(value, functools.partial):
            self._pending += value.func, value.args, value.keywords
        elif isinstance(value, property):
            self._pending.append(value.fget)
        elif isinstance(value, (FunctionType, type, ModuleType)):
            if _package(value) not in _LIBRARIES:
                self._definition(value)
        elif hasattr(value, "__wrapped__"):
            self._pending.append(value.__wrapped__)
        else:
            self._instance(value)

    def _definition(self, value: Any) -> None:
        if isinstance(value, type):
            self._pending += value.__bases__
            self._unnamed += ((name, _attribute(value, name)) for name in vars(value))
            return
        self._unnamed += ((name, _item(vars(value), name)) for name in vars(value))
        if isinstance(value, FunctionType):
            self._names |= (names := _names_in(value.__code__))
            self._pending += value.__defaults__, value.__kwdefaults__
            for name in names.intersection(value.__globals__):
                self._keep(_item(value.__globals__, name))
            for cell in value.__closure__ or ():
                self._keep(_attribute(cell, "cell_contents"))

    def _instance(self, value: Any) -> None:
        own = getattr(value, "__dict__", {})
        members = (pair for kind in type(value).__mro__ for pair in vars(kind).items())
        slots = [(name, _item(own, name)) for name in own]
        slots += (
            (name, _attribute(value, name)) for name, x in members if isinstance(x, MemberDescriptorType)
        )
        if _package(type(value)) == "treadle" and not isinstance(value, Module):
            # Such as a sparse matrix or a texture, of which only the arrays change.
            self._pending += (each for _, slot in slots if isinstance(each := slot.read(), td.Resident))
        else:
            self._pending.append(type(value))
            self._unnamed += slots

    def run_as_before(self, run: Callable[[], None]) -> None:
        """Runs a function on the old values. What it writes is for the caller, and is not rewound."""
        outdated = [slot for slot, then in self._slots.items() if not slot.is_same(slot.read(), then)]
        while True:
            try:
                with td.fuse() as scope, self._rewound(outdated):
                    run()
                    for resident, old in self._residents.items():
                        if not scope.writes(resident):
                            scope.substitute(resident, old)
                return
            except _SelfModified as conflict:
                outdated = [slot for slot in outdated if slot not in conflict.args[0]]

    @contextlib.contextmanager
    def _rewound(self, slots: Sequence[_Location]) -> Iterator[None]:
        """In the block, these slots have their old values.

        If the block changes one of them, all that it did is undone, and `_SelfModified` is raised.
        """
        now = {slot: slot.read() for slot in self._slots} if slots else {}
        undone: Iterable[_Location] = slots
        try:
            for slot in slots:
                slot.write(self._slots[slot])
            yield
            if changed := [slot for slot in slots if not slot.is_same(slot.read(), self._slots[slot])]:
                undone = now
                raise _SelfModified(changed)
        finally:
            for slot in undone:
                if not slot.is_same(slot.read(), now[slot]):
                    slot.write(now[slot])


class _SelfModified(Exception):
    """Lists the locations that the function itself changes, such as a log, which must not be rewound."""
