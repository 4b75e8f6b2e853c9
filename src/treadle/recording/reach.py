"""Finds the host's objects that some code can reach, and makes a guard for each thing that it may read.

Containers, arrays and other native objects are guarded entirely. Of an ordinary object only those attributes
are guarded whose names the code mentions, so that a program does not depend on a counter that it never reads.
An object is *exposed*, and then guarded entirely and deeply, once it gets to code that can read attributes
without naming them: `vars`, `getattr`, or any library.
"""

from __future__ import annotations

import functools
import gc
import importlib.util
import logging
import operator
import pickle
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from enum import Enum
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from treadle.frontend.captures import MISSING
from treadle.recording import libraries, snapshots
from treadle.recording.bytecode import Path, nested_in, reads_of
from treadle.recording.guards import Attribute, Entry, Guard, Incomparable, Members, State, attribute_of
from treadle.recording.libraries import is_library, is_treadle
from treadle.recording.snapshots import PLAIN
from treadle.runtime.residents import Resident

_REFLECTORS = frozenset(map(id, [getattr, hasattr, vars, pickle.dumps, pickle.dump, pickle.Pickler]))
_GETTERS = (operator.attrgetter, operator.methodcaller)
_READ_BY_NATIVE_CODE = ("__array_interface__", "__match_args__", "__wrapped__", "_value_")
"""Python and its forwarding libraries read these for code that does not name them."""
_PLAIN_BASES = frozenset(["builtins", "abc", "typing", "types", "argparse", "enum"])
"""The libraries whose base classes, such as `Namespace` and `ABC`, read no attributes of their own."""


class _Owner(NamedTuple):
    """An object, class or module, whose attributes are guarded as code that names them is met."""

    name: str
    value: Any
    namespace: Mapping[str, Any]
    classes: tuple[type, ...] = ()
    """Where an attribute is looked for next."""
    is_public: bool = False
    """Whether only its public attributes count, since the others are Treadle's business."""


class Reach:
    """The guards so far. Each takes its value when it is made, so code is announced before it runs."""

    def __init__(self) -> None:
        self.guards: list[Guard] = []
        self.streams: dict[Guard, str] = {}
        """The guards of iterators and random generators, with what each is."""
        self.code: dict[int, CodeType] = {}
        """By address, the author's functions that can be reached, whether or not they have run."""
        self.names: set[str] = set(_READ_BY_NATIVE_CODE)
        self._has_reflected = False
        self._loose: list[_Owner] = []
        self._probed: set[str] = set()
        self._holds_reflector = False
        self._reached: dict[int, tuple[Any, str]] = {}
        self._exposed: set[int] = set()
        self._guarded: set[tuple[int, Any]] = set()
        self._owners: dict[int, _Owner] = {}
        self._announced: set[int] = set()
        self._functions: defaultdict[int, list[FunctionType]] = defaultdict(list)
        """By the address of their code, those that have been reached and have not run."""
        self._method_names: defaultdict[int, set[str]] = defaultdict(set)
        """Likewise, the names by which Python or Treadle may call them, as with `__len__` or `forward`."""
        self._pending: list[tuple[Any, str, bool]] = []

    def knows(self, value: Any) -> bool:
        return id(value) in self._reached

    def places(self) -> set[tuple[int, Any]]:
        """Each entry and attribute that has a guard, by its owner's address and its key."""
        return set(self._guarded)

    def addresses(self) -> set[int]:
        return set(self._reached)

    def add(self, value: Any, name: str) -> None:
        self._pending.append((value, name, False))
        self._drain()

    def add_cell(self, cell: CellType, name: str) -> None:
        self._attribute(cell, "cell_contents", name)
        self._drain()

    def add_global(self, globals: dict[str, Any], name: str) -> None:
        self._entry(globals, name, name)
        self._drain()

    def add_module(self, module: ModuleType) -> None:
        """One that has just been imported, or has gained a submodule."""
        self.add(module, module.__name__)
        if owner := self._owners.get(id(module)):
            self._guard_names(owner, self.names, ())
            self._drain()

    def add_attribute(self, owner_name: str, key: str, value: Any) -> None:
        """For an attribute whose owner may be another object at the next call."""
        self._loose.append(_Owner(owner_name, held := {key: value}, held))
        self._own(self._loose[-1], False)
        self._drain()

    def note_reflection(self) -> None:
        """Some code may read attributes that it does not name, of objects that need not be known here."""
        self._has_reflected = True
        while self._loose:
            self._guard_all(self._loose.pop())
        self._drain()

    def attribute_test(self) -> Callable[[str], bool]:
        """Tells whether the code so far may have read an attribute of a given name."""
        return bool if self._has_reflected else frozenset(self.names).__contains__

    def is_new_object(self, value: Any) -> bool:
        """Whether it has attributes of its own, and was made by the code that has run since this began."""
        return hasattr(value, "__dict__") and not (
            callable(value) or self.knows(value) or isinstance(value, Enum)
        )

    def announce(
        self,
        code: CodeType,
        globals: dict[str, Any],
        variables: Mapping[str, Any],
        ignored: Collection[str] = (),
    ) -> bool:
        """Guards what a call that is about to start may read. Gives whether it exposes whatever it gets."""
        reads = reads_of(code)
        if id(code) not in self._announced:
            self._announced.add(id(code))
            self.code.update((id(each), each) for each in (code, *nested_in(code)))
            self._mention(reads.names | self._method_names.pop(id(code), set()), reads.probed)
            if "globals" in reads.names:
                for key in [key for key in globals if not key.startswith("__")]:
                    self.add_global(globals, key)
        self._drain()
        self.enter_closures(code, ignored)
        ends = [
            self._follow(path, globals, variables) for path in reads.paths if path.variable not in ignored
        ]
        modules = [module for name, level in reads.imports for module in self._imported(name, level, globals)]
        self._drain()
        is_reflective = reads.is_reflective or self._holds_reflector
        if is_reflective:
            self.note_reflection()
        # A `SimpleNamespace` has a native `repr` and `==`, which read all of it.
        self.expose(each for each in (*ends, *modules) if is_reflective or type(each) is SimpleNamespace)
        return is_reflective

    def enter_closures(self, code: CodeType, ignored: Collection[str] = ()) -> None:
        """Guards the variables and defaults of the functions with this code, one of which is about to run."""
        while functions := self._functions.pop(id(code), None):
            for function in functions:
                self._closure(function, ignored)
            self._drain()

    def expose(self, values: Iterable[Any]) -> None:
        """An object that the recording made needs no guards, but those inside it may."""
        stack, seen = list(values), set()
        while stack:
            value = stack.pop()
            if type(value) in PLAIN or id(value) in seen:
                continue
            seen.add(id(value))
            if id(value) in self._reached:
                self._pending.append((*self._reached[id(value)], True))
            elif not (
                issubclass(type(value), (type, ModuleType, FunctionType))
                or is_treadle(type(value).__module__)
            ):
                stack += gc.get_referents(value) if _holds_only_data(value) else ()
        self._drain()

    def _follow(self, path: Path, globals: dict[str, Any], variables: Mapping[str, Any]) -> Any:
        """Gives the value at the end of a path, or the last on it that can be found without running code."""
        name, steps = path.variable, list(path.attributes)
        if path.is_global:
            value = self._entry(globals, name, name, reaches=False)
            # Only the entries on the path are read of a module, unless the module itself is passed on.
            while steps and type(value) is ModuleType and steps[0] in vars(value):
                name += f".{steps[0]}"
                value = self._entry(vars(value), steps.pop(0), name, reaches=False)
            self._pending.append((value, name, False))
        else:
            value = variables.get(name)
        for step in steps:
            defined = _class_attribute(type(value), step)
            if isinstance(defined, (FunctionType, property)):
                return None  # It is announced when it runs.
            if isinstance(defined, MemberDescriptorType) and not is_treadle(type(value).__module__):
                value = attribute_of(value, step)
            elif step in (namespace := _namespace_of(value)):
                value = namespace[step]
            else:
                break
        return value

    def _imported(self, name: str, level: int, globals: dict[str, Any]) -> list[Any]:
        """A module that is not loaded yet is added once it is."""
        if level and not globals.get("__package__"):
            return []
        parts = importlib.util.resolve_name("." * level + name, globals.get("__package__")).split(".")
        names = (".".join(parts[: at + 1]) for at in range(len(parts)))
        return [self._entry(sys.modules, each, each) for each in names if each in sys.modules]

    def _drain(self) -> None:
        while self._pending:
            value, name, is_exposed = self._pending.pop()
            if type(value) in PLAIN or value is MISSING:
                continue
            is_new = id(value) not in self._reached
            is_exposed = (is_exposed or self._is_always_exposed(value)) and id(value) not in self._exposed
            if is_new or is_exposed:
                name = self._reached.setdefault(id(value), (value, name))[1]
                self._exposed.update([id(value)] * is_exposed)
                self._visit(value, name, is_new=is_new, is_exposed=is_exposed)

    def _is_always_exposed(self, value: Any) -> bool:
        """A library's code is not announced, so nobody knows which attributes of its objects it reads."""
        modules = (each.__module__ for each in type(value).__mro__)
        return any(libraries.package_of(each) not in _PLAIN_BASES and is_library(each) for each in modules)

    def _visit(self, value: Any, name: str, *, is_new: bool, is_exposed: bool) -> None:
        kind = type(value)
        self._holds_reflector |= (
            id(value) in _REFLECTORS or kind in _GETTERS or id(value) in map(id, _GETTERS)
        )
        if snapshots.is_immutable(kind) or kind in _GETTERS or libraries.is_console(value):
            return
        if hasattr(kind, "__treadle_watch__"):
            if is_new:
                self.guards.append(Members(name, value.__treadle_watch__, things := self._watched(value)))
                self._pending += ((each, name, False) for each in (kind, *things))
            if is_new and is_treadle(kind.__module__):
                self._own(_Owner(name, value, _namespace_of(value), is_public=True), False)
        elif is_treadle(kind.__module__) and not issubclass(kind, (tuple, functools.partial, np.ndarray)):
            if is_new:
                self._treadle_object(value, name)
        elif issubclass(kind, ModuleType):
            is_authors = not (is_library(value.__name__) or is_treadle(value.__name__))
            self._own(_Owner(name, value, vars(value)), is_exposed and is_authors)
        elif value is sys.modules:
            self._own(_Owner(name, value, value), False)
        elif issubclass(kind, type):
            self._class(value, name, is_exposed)
        elif kind is FunctionType:
            self._function(value, name)
            self._own(_Owner(name, value, vars(value)), False)
        elif issubclass(kind, (MethodType, BuiltinFunctionType, MethodWrapperType)):
            owner = None if isinstance(value.__self__, ModuleType) else value.__self__
            self._pending += [(owner, name, is_exposed), (getattr(value, "__func__", None), name, False)]
        elif issubclass(kind, (logging.Logger, logging.Handler)):
            self._logger(value, name)
        else:
            self._native_state(value, name, is_new=is_new, is_exposed=is_exposed)
            self._pending.append((kind, name, is_exposed))
            classes = tuple(each for each in kind.__mro__ if not snapshots.is_native(each))
            if (namespace := _namespace_of(value)) or classes or kind is SimpleNamespace:
                self._own(_Owner(name, value, namespace, classes), is_exposed)

    def _watched(self, value: Any) -> tuple[Any, ...]:
        return tuple(value.__treadle_watch__())

    def _treadle_object(self, value: Any, name: str) -> None:
        """A kernel guards what it compiles in by itself, and a Resident's contents are read at the replay."""
        if isinstance(value, Resident):
            self._attribute(value, "_key", name, reaches=False)
        elif isinstance(function := _namespace_of(value).get("__wrapped__"), FunctionType):
            is_program = hasattr(type(value), "_logs")
            parts = (function.__defaults__, function.__kwdefaults__, function if is_program else None)
            self._pending += ((each, name, False) for each in parts)
        elif hasattr(type(value), "_host_state"):
            self._own(_Owner(name, value, {}), False)

    def _logger(self, value: Any, name: str) -> None:
        if isinstance(value, logging.Logger):

            def read() -> tuple[Any, ...]:
                return value.getEffectiveLevel(), value.disabled, value.manager.disable

            self.guards.append(State(name, read, read()))

    def _class(self, kind: type, name: str, is_exposed: bool) -> None:
        if libraries.is_library_class(kind) or is_treadle(kind.__module__) or snapshots.is_native(kind):
            return
        for key, member in vars(kind).items():
            inner = snapshots.native_state(member) if isinstance(member, _WRAPPERS) else None
            for function in inner.read() if isinstance(inner, snapshots.Holder) else [member]:
                if isinstance(function, FunctionType):
                    self.code[id(function.__code__)] = function.__code__
                    self._method_names[id(function.__code__)].add(key)
            # These are called without being named, and what wraps them is not the author's code.
            if key.startswith("__") and callable(member) and not _is_authors_function(member):
                self._entry(vars(kind), key, f"{kind.__name__}.{key}")
        self._own(_Owner(kind.__name__, kind, vars(kind), kind.__mro__[1:]), is_exposed)
        self._pending += [(type(kind), name, False), *((base, name, is_exposed) for base in kind.__bases__)]

    def _function(self, function: FunctionType, name: str) -> None:
        if _is_authors_function(function):
            self.code[id(function.__code__)] = self._attribute(function, "__code__", name, reaches=False)
            self._functions[id(function.__code__)].append(function)

    def _closure(self, function: FunctionType, ignored: Collection[str]) -> None:
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if variable not in ignored:
                self._attribute(cell, "cell_contents", variable)
        for key in ("__defaults__", "__kwdefaults__"):
            if getattr(function, key):
                self._attribute(function, key, f"a default argument of {function.__name__}")

    def _native_state(self, value: Any, name: str, *, is_new: bool, is_exposed: bool) -> None:
        state = snapshots.native_state(value)
        if isinstance(state, snapshots.Opaque):
            self.guards += [Incomparable(name, state.what)] * is_new
            state = state.partly
        held: Iterable[Any] = ()
        if isinstance(state, snapshots.Holder):
            held = members = tuple(state.read())
            self.guards += [Members(name, state.read, members)] * (is_new and type(value) not in _FROZEN)
        elif state:
            held = state.held
            self.guards += [guard := State(name, state.read, state.read())] * is_new
            self.streams.update({guard: state.stream} if state.stream and is_new else {})
        inner = [each for each in held if type(each) not in PLAIN]
        labels = _labels(value, name) if inner else {}
        self._pending += ((each, labels.get(id(each), name), is_exposed) for each in inner)
        if callable(value) or isinstance(state, snapshots.Copied) or isinstance(value, defaultdict):
            # Native code calls these, where the observer cannot see it.
            for each in inner:
                if isinstance(each, BuiltinFunctionType) and (what := libraries.outside_source(each)):
                    self.guards.append(Incomparable(name, what))

    def _own(self, owner: _Owner, is_exposed: bool) -> None:
        if id(owner.value) not in self._owners:
            self._owners[id(owner.value)] = owner
            self._guard_names(owner, self.names, self._probed)
        if is_exposed:
            self._guard_all(owner)

    def _mention(self, names: frozenset[str], probed: frozenset[str]) -> None:
        new, newly_probed = names - self.names, probed - self._probed
        self.names |= new
        self._probed |= newly_probed
        for owner in list(self._owners.values()) if new or newly_probed else ():
            self._guard_names(owner, new, newly_probed)

    def _guard_names(self, owner: _Owner, names: Collection[str], probed: Collection[str]) -> None:
        """An absent attribute matters if it would hide one of the class, or if the code asks for it."""
        inherited = {
            key: vars(each)[key] for each in owner.classes[::-1] for key in vars(each).keys() & names
        }
        absent = [key for key in (names if "__getattr__" in inherited else inherited) if key[:2] != "__"]
        for key in sorted({*(owner.namespace.keys() & names), *absent, *probed, *_slots(inherited)}):
            if isinstance(inherited.get(key), MemberDescriptorType) and not isinstance(owner.value, type):
                self._attribute(owner.value, key, f"{owner.name}.{key}")
            elif key in owner.namespace:
                if not (key in _INTERNALS or (owner.is_public and key.startswith("_"))):
                    self._entry(owner.namespace, key, f"{owner.name}.{key}")
            elif self._guards_absence(inherited.get(key)) and owner.namespace is not _NO_NAMESPACE:
                self._entry(owner.namespace, key, f"{owner.name}.{key}")
        for key in getattr(type(owner.value), "_host_state", frozenset()).intersection(names):
            self._attribute(owner.value, key, f"{owner.name}.{key}")

    def _guards_absence(self, inherited: Any) -> bool:
        return not isinstance(inherited, property)

    def _guard_all(self, owner: _Owner) -> None:
        is_instance = not isinstance(owner.value, (type, ModuleType))
        keys = [key for key in owner.namespace if is_instance or not key.startswith("__")]
        if owner.namespace is not _NO_NAMESPACE:
            self._guard_keys(owner)
        values = {key: self._entry(owner.namespace, key, f"{owner.name}.{key}") for key in keys}
        for each in owner.classes if is_instance else ():
            values |= {
                key: self._attribute(owner.value, key, f"{owner.name}.{key}") for key in _slots(vars(each))
            }
        # A module that another has imported is not part of its data.
        self._pending += (
            (each, f"{owner.name}.{key}", not isinstance(each, ModuleType)) for key, each in values.items()
        )

    def _guard_keys(self, owner: _Owner) -> None:
        def read() -> list[Any]:
            return [key for key in owner.namespace if key not in _INTERNALS]

        self.guards.append(State(owner.name, read, read()))

    def _is_first(self, owner: Any, key: Any) -> bool:
        is_first = (id(owner), key) not in self._guarded
        self._guarded.add((id(owner), key))
        return is_first

    def _entry(self, namespace: Mapping[Any, Any], key: Any, name: str, *, reaches: bool = True) -> Any:
        value = namespace.get(key, MISSING)
        if self._is_first(namespace, key):
            self.guards.append(Entry(name, namespace, key, value))
        self._pending += [(value, name, False)] * reaches
        return value

    def _attribute(self, owner: Any, key: str, name: str, *, reaches: bool = True) -> Any:
        value = attribute_of(owner, key)
        if self._is_first(owner, key):
            self.guards.append(Attribute(name, owner, key, value))
            self._pending += [(value, name, False)] * reaches
        return value


_NO_NAMESPACE: Mapping[str, Any] = {}
_FROZEN = (tuple, frozenset, property, staticmethod, classmethod, slice)
_WRAPPERS = (property, staticmethod, classmethod)
_INTERNALS = frozenset(
    [
        "__dict__",
        "__weakref__",
        "__builtins__",
        "__spec__",
        "__loader__",
        "__slotnames__",
        "__warningregistry__",
    ]
)
"""Python keeps these for itself, and adds the last two when an object is first copied or code first warns."""


def _namespace_of(value: Any) -> Mapping[str, Any]:
    """Its `__dict__`, found without running any code of its class."""
    try:
        found: Mapping[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return _NO_NAMESPACE
    return found


def _class_attribute(kind: type, key: str) -> Any:
    return next((vars(each)[key] for each in kind.__mro__ if key in vars(each)), MISSING)


def _slots(members: Mapping[str, Any]) -> list[str]:
    return [key for key, each in members.items() if isinstance(each, MemberDescriptorType)]


def _is_authors_function(value: Any) -> bool:
    module = value.__globals__.get("__name__") if isinstance(value, FunctionType) else "builtins"
    return not (is_library(module) or is_treadle(module))


def _holds_only_data(value: Any) -> bool:
    """Frames, and the generators and exceptions that hold them, would lead to everything that exists."""
    native = next(filter(snapshots.is_native, type(value).__mro__))
    return native.__name__ not in ("frame", "traceback", "cell")


def _labels(container: Any, name: str) -> dict[int, str]:
    if isinstance(container, dict):
        return {id(each): f"{name}[{key!r}]" for key, each in dict.items(container) if type(key) in PLAIN}
    if type(container) in (list, tuple):
        return {id(each): f"{name}[{at}]" for at, each in enumerate(container)}
    return {}
