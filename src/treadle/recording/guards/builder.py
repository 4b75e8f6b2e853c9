"""Finds the host's objects that some code can reach, and makes a guard for each thing that it may read.

Containers, arrays and other native objects are guarded entirely. Of an ordinary object only those attributes
are guarded whose names the code mentions, so that a program does not depend on a counter that it never reads.
An object is *exposed*, and then guarded entirely and deeply, once it gets to code that can read attributes
without naming them: `vars`, `getattr`, or any library.

A file or another *resource* would spoil every guard on what holds it. So one that lies behind a name *waits*
until some code mentions that name, or may come to it without doing so.
"""

from __future__ import annotations

import builtins
import functools
import gc
import importlib.util
import inspect
import logging
import operator
import os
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
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from treadle.frontend.captures import MISSING
from treadle.frontend.source import cells_of, nested_in
from treadle.recording.guards import inspection, libraries, native_state
from treadle.recording.guards.bytecode import WHOLE, AccessPath, ItemKey, Step, reads_of
from treadle.recording.guards.inspection import is_authors_function, namespace_of
from treadle.recording.guards.kinds import Guard, Incomparable, MembersGuard, StateGuard
from treadle.recording.guards.libraries import is_library, is_treadle
from treadle.recording.guards.name_tracking import NameTracker, Owner, Reached, joined
from treadle.recording.guards.native_state import PLAIN
from treadle.runtime.residents import LAYOUT, Resident

_REFLECTORS = frozenset(map(id, [getattr, hasattr, vars, pickle.dumps, pickle.dump, pickle.Pickler]))
_GETTERS = (operator.attrgetter, operator.methodcaller)
_FROZEN = (tuple, frozenset, property, staticmethod, classmethod, slice)
_WRAPPERS = (property, staticmethod, classmethod)


class GuardBuilder(NameTracker):
    """Takes the code and the values that a recording meets, and guards all that the code may read of them."""

    def __init__(self) -> None:
        super().__init__()
        self.streams: dict[Guard, str] = {}
        """The guards of iterators and random generators, each with words for what it guards."""
        self.code: dict[int, CodeType] = {}
        """The code of the user's functions that can be reached, by address, whether or not they have run."""
        self.compares_identity = False
        self._has_reflected = False
        self._computes_names = False
        self._computes_keys = False
        self._library_names: set[str] = set()
        self._loose: list[Owner] = []
        self._holds_reflector = False
        self._reached: dict[int, tuple[Any, str]] = {}
        self._exposed: set[int] = set()
        self._waiting: defaultdict[int, list[Reached]] = defaultdict(list)
        self._announced: set[int] = set()
        self._functions: defaultdict[int, list[FunctionType]] = defaultdict(list)
        """The functions that have been reached and have not run yet, by the address of their code."""
        self._method_names: defaultdict[int, set[str]] = defaultdict(set)
        """For the code of each method, the names by which Python or Treadle may call it, as `__len__`."""

    def knows(self, value: Any) -> bool:
        return id(value) in self._reached or id(value) in self._passed

    def has_only_passed(self, value: Any) -> bool:
        return id(value) in self._passed and id(value) not in self._reached

    def addresses(self) -> set[int]:
        return {*self._reached, *self._passed}

    def add(self, value: Any, name: str, behind: Step | None = None) -> None:
        self._pending.append(Reached(value, name, False, behind))
        self._drain()

    def add_cell(self, cell: CellType, name: str) -> None:
        self._attribute(cell, "cell_contents", name)
        self._drain()

    def add_entry(self, namespace: Mapping[Any, Any], key: Any, name: str) -> None:
        self._entry(namespace, key, name)
        self._drain()

    def add_module(self, module: ModuleType) -> None:
        """Adds a module that has just been imported, or has gained a submodule."""
        self.add(module, module.__name__)
        if owner := self._owners.get(id(module)):
            self._guard_names(owner, self.names, ())
            self._drain()

    def add_attribute(self, owner_name: str, key: str, value: Any) -> None:
        """Adds the value of an attribute whose owner may be another object at the next call."""
        self._loose.append(Owner(owner_name, held := {key: value}, held))
        self._own(self._loose[-1])
        self._drain()

    def note_reflection(self) -> None:
        """Notes that some code may read attributes that it does not name, of any object."""
        self._has_reflected = True
        while self._loose:
            self._guard_all(self._loose.pop())
        self._drain()

    def note_library_code(self, code: CodeType) -> None:
        """Notes that a library's code runs, which may use the resources that it names."""
        if not self._library_names.issuperset(code.co_names):
            self._library_names.update(code.co_names)
            self._release()

    def attribute_test(self) -> Callable[[str], bool]:
        """Gives a test of whether the code so far may have read an attribute of a given name."""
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
        """Guards what a call that is about to start may read. Gives whether the code is reflective."""
        reads = reads_of(code)
        if id(code) not in self._announced:
            self._announced.add(id(code))
            self._read_once(code, globals)
        self._drain()
        self.enter_closures(code, ignored)
        ends = [self._start(path, globals, variables) for path in reads.paths if path.variable not in ignored]
        if not reads.names.keys().isdisjoint(["locals", "vars", "eval", "exec"]):
            ends += [self._start(AccessPath(name, False, ()), globals, variables) for name in variables]
        modules = [module for name, level in reads.imports for module in self._imported(name, level, globals)]
        self._drain()
        self._release()
        if is_reflective := reads.is_reflective or self._holds_reflector:
            self.note_reflection()
            self.expose([*ends, *modules])
        for each in ends:
            # It has a native `repr` and `==`, which read all of it.
            if type(each) is SimpleNamespace and id(each) in self._owners:
                self._guard_all(self._owners[id(each)])
            elif type(each) is SimpleNamespace:
                self.expose([each])
        self._drain()
        return is_reflective

    def _read_once(self, code: CodeType, globals: dict[str, Any]) -> None:
        reads = reads_of(code)
        self.code.update((id(each), each) for each in (code, *nested_in(code)))
        self.compares_identity |= reads.compares_identity
        self._computes_names |= reads.is_reflective
        self._computes_keys |= reads.computes_keys
        self._mention(reads.names, reads.probed)
        self._mention(dict.fromkeys(self._method_names.pop(id(code), ()), WHOLE))
        if "globals" in reads.names:
            for key in [key for key in globals if not key.startswith("__")]:
                self.add_entry(globals, key, key)
        if clock := libraries.unobservable_clock(reads, code.co_consts):
            self.guards.append(Incomparable(clock, "a clock"))

    def enter_closures(self, code: CodeType, ignored: Collection[str] = ()) -> None:
        """Guards the variables and defaults of the functions with this code, one of which is about to run."""
        while functions := self._functions.pop(id(code), None):
            for function in functions:
                self._closure(function, ignored)
            self._drain()

    def expose(self, values: Iterable[Any]) -> None:
        """Guards the values entirely. One that the recording made needs no guards, but its contents may."""
        stack, seen = list(values), set()
        while stack:
            value = stack.pop()
            if type(value) in PLAIN or id(value) in seen:
                continue
            seen.add(id(value))
            if id(value) in self._reached or id(value) in self._waiting:
                self._pending.append(Reached(*self._reached.get(id(value)) or self._passed[id(value)], True))
            elif id(value) not in self._passed and inspection.holds_only_data(value):
                stack += gc.get_referents(value)
        self._drain()

    def _start(self, path: AccessPath, globals: dict[str, Any], variables: Mapping[str, Any]) -> Any:
        """Follows a path, and gives the value at its end. Most locals hold what is new or already reached."""
        name = path.variable
        if not path.is_global:
            value = variables.get(name)
            if self.has_only_passed(value):
                self._follow(value, self._passed[id(value)][1], path.steps)
        elif (value := self._entry(globals, name, name, [path.steps])) is MISSING:
            standard = vars(builtins).get(name)
            is_standard = isinstance(standard, (type, BuiltinFunctionType)) and standard.__name__ == name
            if not (is_standard and is_library(standard.__module__)):
                value = self._entry(vars(builtins), name, name, [path.steps])
        return inspection.end_of(value, path.steps)

    def _imported(self, name: str, level: int, globals: dict[str, Any]) -> list[Any]:
        """Guards the modules that an import statement names. One not yet loaded is added once it is."""
        if level and not globals.get("__package__"):
            return []
        names = libraries.packages_around(
            importlib.util.resolve_name("." * level + name, globals.get("__package__"))
        )
        return [self._entry(sys.modules, each, each) for each in names if each in sys.modules]

    def _drain(self) -> None:
        """Visits the pending values, and all that they lead to."""
        while self._pending:
            value, name, is_exposed, _ = reached = self._pending.pop()
            if type(value) in PLAIN or value is MISSING:
                continue
            is_new = id(value) not in self._reached
            if is_new and self._waits(reached):
                self._pass(value, name)
                continue
            self._waiting.pop(id(value), None)
            is_exposed = (is_exposed or self._is_always_exposed(value)) and id(value) not in self._exposed
            if is_new or is_exposed:
                name = self._reached.setdefault(id(value), (value, name))[1]
                self._exposed.update([id(value)] * is_exposed)
                self._visit(value, name, is_new=is_new, is_exposed=is_exposed)

    def _waits(self, reached: Reached) -> bool:
        if self._is_named(reached) or not inspection.is_resource(reached.value):
            return False
        self._waiting[id(reached.value)].append(reached)
        return True

    def _release(self) -> None:
        self._pending += (each for same in self._waiting.values() for each in same if self._is_named(each))
        self._drain()

    def _is_named(self, reached: Reached) -> bool:
        """Whether the code so far may have taken the value from its holder."""
        step = reached.behind
        if step is None or self._computes_names or self._holds_reflector:
            return True
        if isinstance(step, ItemKey):
            return self._computes_keys or not isinstance(step.key, str) or bool(self.names.get(step.key))
        return bool(self.names.get(step)) or (reached.is_exposed and step in self._library_names)

    def _is_always_exposed(self, value: Any) -> bool:
        """Whether it has a library's methods, whose code is not analysed and may read any attribute."""
        return inspection.has_library_methods(type(value))

    def _visit(self, value: Any, name: str, *, is_new: bool, is_exposed: bool) -> None:
        kind = type(value)
        self._holds_reflector |= (
            id(value) in _REFLECTORS or kind in _GETTERS or id(value) in map(id, _GETTERS)
        )
        # The observer sees each variable that is read from the environment.
        if (
            native_state.is_immutable(kind)
            or kind in _GETTERS
            or libraries.is_console(value)
            or value is os.environ
        ):
            return
        if hasattr(kind, "__treadle_watch__"):
            if is_new:
                self._watch(value, name)
        elif is_treadle(kind.__module__) and not issubclass(kind, (tuple, functools.partial, np.ndarray)):
            if is_new:
                self._treadle_object(value, name)
        elif issubclass(kind, ModuleType):
            is_authors = not (is_library(value.__name__) or is_treadle(value.__name__))
            self._own(Owner(name, value, vars(value)), is_exposed and is_authors)
        elif value is sys.modules:
            self._own(Owner(name, value, value))
        elif issubclass(kind, type):
            self._class(value, name, is_exposed)
        elif kind is FunctionType:
            self._function(value, name)
            if is_exposed and is_authors_function(value):
                self._defaults(value)
            self._own(Owner(name, value, vars(value)))
        elif issubclass(kind, (MethodType, BuiltinFunctionType, MethodWrapperType)):
            owner = None if isinstance(value.__self__, ModuleType) else value.__self__
            self._pending += Reached(owner, name, is_exposed), Reached(getattr(value, "__func__", None), name)
        elif issubclass(kind, logging.Logger):
            read = functools.partial(libraries.logger_state, value)
            self.guards.append(StateGuard(name, read, read()))
        elif not issubclass(kind, logging.Handler):
            self._native_state(value, name, is_new=is_new, is_exposed=is_exposed)
            if not libraries.is_table(kind):
                self._instance(value, name, is_exposed)

    def _instance(self, value: Any, name: str, is_exposed: bool) -> None:
        kind = type(value)
        self._pending.append(Reached(kind, name, is_exposed))
        classes = tuple(each for each in kind.__mro__ if not native_state.is_native(each))
        if classes and not is_library(kind.__module__):
            self._attribute(value, "__class__", f"{name}.__class__", ())
        computed = frozenset(["base"] if issubclass(kind, np.ndarray) and value.base is not None else [])
        if (namespace := namespace_of(value)) or classes or computed or kind is SimpleNamespace:
            self._own(Owner(name, value, namespace, classes, computed=computed), is_exposed)

    def _watch(self, value: Any, name: str) -> None:
        kind, namespace = type(value), namespace_of(value)
        self.guards.append(MembersGuard(name, value.__treadle_watch__, things := self._watched(value)))
        keys = inspection.only_steps(namespace.items())
        for each in (kind, *things):
            self._pending.append(Reached(each, joined(name, key := keys.get(id(each))), False, key))
        if is_treadle(kind.__module__):
            self._own(Owner(name, value, namespace, is_public=True, computed=_host_state(kind)))

    def _watched(self, value: Any) -> tuple[Any, ...]:
        return tuple(value.__treadle_watch__())

    def _treadle_object(self, value: Any, name: str) -> None:
        """Guards little: a kernel guards its own captures, and a replay reads a Resident's contents anew."""
        if isinstance(value, Resident):
            self._attribute(value, LAYOUT, name, ())
        elif isinstance(function := namespace_of(value).get("__wrapped__"), FunctionType):
            is_program = hasattr(type(value), "__treadle_program__")
            parts = (function.__defaults__, function.__kwdefaults__, function if is_program else None)
            self._pending += (
                Reached(each, name) for each in (*parts, *(function.__kwdefaults__ or {}).values())
            )
        elif computed := _host_state(type(value)):
            self._own(Owner(name, value, {}, computed=computed))

    def _class(self, kind: type, name: str, is_exposed: bool) -> None:
        if libraries.is_library_class(kind) or is_treadle(kind.__module__) or native_state.is_native(kind):
            return
        for key, member in vars(kind).items():
            inner = native_state.state_of(member) if isinstance(member, _WRAPPERS) else None
            for function in inner.read() if isinstance(inner, native_state.ContainerState) else [member]:
                if isinstance(function, FunctionType):
                    self.code[id(function.__code__)] = function.__code__
                    self._method_names[id(function.__code__)].add(key)
            # These are called without being named, and what wraps them is not the author's code.
            if key.startswith("__") and callable(member) and not is_authors_function(member):
                self._entry(vars(kind), key, f"{kind.__name__}.{key}")
        self._own(Owner(kind.__name__, kind, vars(kind), kind.__mro__[1:]), is_exposed)
        self._pending += (
            Reached(type(kind), name),
            *(Reached(base, name, is_exposed) for base in kind.__bases__),
        )

    def _function(self, function: FunctionType, name: str) -> None:
        if is_authors_function(function):
            self.code[id(function.__code__)] = self._attribute(function, "__code__", name, ())
            self._functions[id(function.__code__)].append(function)
        else:  # A function from `singledispatch` keeps its implementations here.
            self._pending.append(Reached(vars(function).get("registry"), f"{name}.registry"))

    def _closure(self, function: FunctionType, ignored: Collection[str]) -> None:
        """Guards a function's closure and defaults. `announce` follows the paths that start from them."""
        code = function.__code__
        # The code that runs for a program has calls in place of `is`, so its own has to tell.
        self.compares_identity |= any(reads_of(each).compares_identity for each in (code, *nested_in(code)))
        has_class = not all(each.co_flags & inspect.CO_OPTIMIZED for each in nested_in(code))
        for variable, cell in cells_of(function).items():
            if variable not in ignored:
                value = self._attribute(cell, "cell_contents", variable, WHOLE if has_class else ())
                self._pass(value, variable)
        self._defaults(function)

    def _defaults(self, function: FunctionType) -> None:
        name = f"a default argument of {function.__name__}"
        for key in ("__defaults__", "__kwdefaults__"):
            if getattr(function, key):
                self._attribute(function, key, name)
        self._pending += (Reached(each, name) for each in (function.__kwdefaults__ or {}).values())

    def _native_state(self, value: Any, name: str, *, is_new: bool, is_exposed: bool) -> None:
        state = native_state.state_of(value)
        if isinstance(state, native_state.OpaqueState):
            self.guards += [Incomparable(name, state.what)] * is_new
            state = state.partly
        held: Iterable[Any] = ()
        if isinstance(state, native_state.ContainerState):
            held = members = tuple(state.read())
            self.guards += [MembersGuard(name, state.read, members)] * (is_new and type(value) not in _FROZEN)
        elif state:
            held = state.held
            self.guards += [guard := StateGuard(name, state.read, state.read())] * is_new
            self.streams.update({guard: state.stream} if state.stream and is_new else {})
        inner = [each for each in held if type(each) not in PLAIN]
        steps = inspection.steps_into(value) if inner else {}
        for each in inner:
            step = steps.get(id(each))
            self._pending.append(Reached(each, joined(name, step), is_exposed, None if is_exposed else step))
        if callable(value) or isinstance(state, native_state.CopiedState) or isinstance(value, defaultdict):
            # Native code calls these, where the observer cannot see it.
            for each in inner:
                if isinstance(each, BuiltinFunctionType) and (what := libraries.outside_source(each)):
                    self.guards.append(Incomparable(name, what))
                elif isinstance(each, BuiltinFunctionType) and libraries.may_draw_in_torch(each):
                    self.guards.append(Incomparable(name, "a random generator"))


def _host_state(kind: type) -> frozenset[str]:
    """The properties of one of Treadle's classes that give what the host may change."""
    return getattr(kind, "__treadle_host_state__", frozenset())
