"""Follows the Python that runs while a program is recorded, so that what it reads gets guards.

Python's profiling hook reports each call before it starts. So only code that really runs is analysed, however
large the package that it is in, and the values are taken before that code can change them.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import gc
import importlib.util
import numbers
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np

from treadle.frontend import Captures
from treadle.frontend.source import cells_of, nested_in
from treadle.recording.guards import inspection, libraries, native_state
from treadle.recording.guards.builder import GuardBuilder
from treadle.recording.guards.bytecode import AccessPath, is_storing, last_argument
from treadle.recording.guards.kinds import (
    Guard,
    HostGuards,
    Incomparable,
    StateGuard,
    first_broken,
    identities,
)
from treadle.recording.guards.logs import Logs
from treadle.recording.guards.name_tracking import Reached
from treadle.runtime import deferral
from treadle.runtime.residents import array_view

_Result = TypeVar("_Result")
_SEED, _ENTROPY = random.Random.seed.__code__, random.SystemRandom.getrandbits.__code__
_ONE_VARIABLE, *_ALL_VARIABLES = (
    getattr(type(os.environ), name).__code__ for name in ("__getitem__", "__iter__", "__len__", "__repr__")
)
_IMPORTERS = ("_find_and_load", "import_module", "find_spec")


class _Role(enum.Enum):
    """Whose code a frame runs. Treadle's own frames, and those that they call, have none and are ignored."""

    AUTHOR = enum.auto()
    REFLECTIVE = enum.auto()
    """The user's code, if it can read attributes that it does not name."""
    LIBRARY = enum.auto()
    FORWARDING = enum.auto()
    """A library's code, if it only passes its arguments on."""


class _Captured(GuardBuilder):
    """Builds the guards that the whole recording depends on."""

    def __init__(self) -> None:
        super().__init__()
        self.deferring: list[Any] = []

    def flush(self) -> None:
        """Has each object with a `__treadle_flush__()` record the work that it has put off until now."""
        for each in self.deferring:
            each.__treadle_flush__()

    def _watched(self, value: Any) -> tuple[Any, ...]:
        """Pauses the recording, since watching a tensor computes it, and that is no part of the program."""
        if hasattr(type(value), "__treadle_flush__"):
            self.deferring.append(value)
        with deferral.recording(None):
            return super()._watched(value)


class RegionGuards(GuardBuilder):
    """Guards what a device loop or branch must leave unchanged, because its Python runs only once."""

    def __init__(self, captured: GuardBuilder, carried: Iterable[CellType]) -> None:
        super().__init__()
        self._captured = captured
        self._guarded.update((id(cell), "cell_contents") for cell in carried)

    def _is_always_exposed(self, value: Any) -> bool:
        """The tensors in what the recording has made must all be watched, and so computed, beforehand."""
        is_made = not (self._captured.knows(value) or isinstance(value, (type, ModuleType)))
        return is_made or super()._is_always_exposed(value)

    def _waits(self, reached: Reached) -> bool:
        """The code can change no more of a captured object than the recording has reached."""
        return super()._waits(reached) or self._captured.has_only_passed(reached.value)

    def _function(self, function: FunctionType, name: str) -> None:
        super()._function(function, name)
        if not self._captured.knows(function) and id(function.__code__) in self._functions:
            self._closure(function, ())
            for variable, cell in cells_of(function).items():
                self._attribute(cell, "cell_contents", variable)

    def _guards_absence(self, inherited: Any) -> bool:
        return not isinstance(inherited, (property, functools.cached_property))

    def _guard_keys(self, owner: Any) -> None:
        """Lets an object gain attributes, since that is how many cache what they have worked out."""

    def _native_state(self, value: Any, name: str, *, is_new: bool, is_exposed: bool) -> None:
        """Lets a cached function keep more results."""
        if not hasattr(type(value), "cache_info"):
            super()._native_state(value, name, is_new=is_new, is_exposed=is_exposed)


class Observer:
    """Makes the guards of one recording, and of each device loop or branch in it."""

    def __init__(self) -> None:
        self.captured = _Captured()
        self.builders: list[GuardBuilder] = [self.captured]
        """The recording's own builder, and then one for each device loop or branch that is open."""
        self._roles: dict[FrameType, _Role] = {}
        self._seen: dict[int, CodeType] = {}
        """The code that has run, and the code inside it, whose closures the recording itself makes."""
        self._programs: dict[int, tuple[FunctionType, Logs]] = {}
        """Each program with its logs, by the address of its rewritten code or of any code inside that."""
        self._misjudged_logs = False
        self._translations: dict[int, Captures] = {}
        self._generators: dict[str, StateGuard] = {}
        """The global random generators that a library may have drawn from."""
        self._natives: set[tuple[Any, ...]] = set()

    def observe(self, function: Callable[[], _Result]) -> _Result:
        """Runs a function under the hook. Another profiler gets the hook back in the frame that lost it."""
        previous, hook = sys.getprofile(), self._event
        sys.setprofile(hook)
        try:
            return function()
        finally:
            if sys.getprofile() is not hook:
                self.captured.guards.append(Incomparable("sys.setprofile", "another profiler"))
            if callable(previous):
                sys.setprofile(previous)
            else:
                _set_profiler(previous)
            self._roles.clear()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Removes the hook for a long stretch of Treadle's own work, which it would only slow down."""
        previous = sys.getprofile()
        sys.setprofile(None)
        try:
            yield
        finally:
            _set_profiler(previous)

    def expect(self, function: FunctionType, rewritten: CodeType, logs: Logs) -> None:
        """Notes that a program is about to run as the code `rewritten`, with the closure of `function`."""
        with self.paused():
            logs.drop_those_watched()
            for code in (rewritten, *nested_in(rewritten)):
                self._seen[id(code)], self._programs[id(code)] = code, (function, logs)
            self.captured.enter_closures(function.__code__, logs.names)
            for region in self.builders[1:]:
                region.enter_closures(function.__code__)

    def region(
        self, values: Mapping[str, Any], cells: Mapping[str, CellType], carried: Iterable[CellType] = ()
    ) -> RegionGuards:
        """Guards all that the running function can reach now, but for the `carried` variables."""
        with self.paused():
            region = RegionGuards(self.captured, carried)
            for name, value in values.items():
                region.add(value, name)
            for name, cell in cells.items():
                region.add_cell(cell, name)
            frame = next((each for each in reversed(self._roles) if id(each.f_code) in self._programs), None)
            if frame:
                function = self._programs[id(frame.f_code)][0]
                region.add(function, function.__name__)
                region.enter_closures(function.__code__)
                variables = {key: each for key, each in frame.f_locals.items() if "_treadle_" not in key}
                for name, value in variables.items():
                    region.add(value, name)
                region.announce(frame.f_code, frame.f_globals, variables)
        return region

    def change_in(self, region: RegionGuards) -> Guard | None:
        """Gives the guard of something that has changed since the region began, if anything has."""
        with self.paused():
            return HostGuards(region.guards).changed()

    def add_translation(self, captures: Captures) -> None:
        self._translations[id(captures)] = captures

    def guards(self) -> list[Guard]:
        """Gives the recording's guards, once it has ended."""
        # An iterator or generator that the recording advanced would have to advance at each replay.
        streams = self.captured.streams | dict.fromkeys(self._generators.values(), "a random generator")
        found: list[Guard] = [
            Incomparable(each.name, what) for each, what in streams.items() if first_broken([each])
        ]
        together = Captures()
        for each in self._translations.values():
            each.add_to(together)
        # A kernel's captured host array is recorded as a copy, like one that the program passes.
        arrays = (array_view(x) for each in self._translations.values() for x in each.arrays)
        found += (
            StateGuard("a captured array", x.tobytes, x.tobytes())
            for x in arrays
            if isinstance(x, np.ndarray)
        )
        places = self.captured.places() | together.places()
        objects = self.captured.addresses() | {address for address, _ in places}
        for logs in {logs for _, logs in self._programs.values()}:
            self._misjudged_logs |= logs.drop_those_read(places, objects)
            self._misjudged_logs |= logs.drop_those_deferring()
        if self._misjudged_logs:
            found.append(Incomparable("a variable that was taken for a log", None))
        if self.captured.compares_identity:
            found += identities(self.captured.guards)
        return [*found, *self.captured.guards, StateGuard("the kernels' captures", together.unchanged, True)]

    def _event(self, frame: FrameType, event: str, argument: Any) -> None:
        """Python calls this for every call and return, so it must be quick to pass over Treadle's own."""
        if event == "call":
            address = id(frame.f_code)
            if frame.f_back in self._roles or address in self._seen or address in self.captured.code:
                self._call(frame)
        elif event == "return":
            if frame in self._roles:
                del self._roles[frame]
            if frame.f_back in self._roles:
                self._return(frame, argument)
        elif event == "c_call" and frame in self._roles:
            self._native_call(frame, argument)

    def _call(self, frame: FrameType) -> None:
        module = frame.f_globals.get("__name__")
        package = libraries.package_of(module)
        if _is_printing(frame) or _is_unused_entropy(frame):
            return
        if package == "treadle":
            self._treadle_call(frame.f_code)
        elif not libraries.is_library(module):
            self._authors_call(frame)
        elif package not in libraries.OUTPUT_ONLY:
            self._library_call(frame, _Role.FORWARDING if package in libraries.FORWARDING else _Role.LIBRARY)

    def _treadle_call(self, code: CodeType) -> None:
        """Notes a read of a file. Each of Treadle's functions that opens one has a parameter `path`."""
        if "path" in code.co_varnames[: code.co_argcount]:
            self.captured.guards.append(Incomparable(f"{code.co_qualname}(path)", "a file"))

    def _authors_call(self, frame: FrameType) -> None:
        code, variables = frame.f_code, frame.f_locals
        if id(code) not in self._seen:
            if code.co_freevars and id(code) not in self.captured.code:
                self._find_closures(code)
            self._seen.update((id(each), each) for each in (code, *nested_in(code)))
        self._check_logs(frame)
        ignored = self._programs[id(code)][1].names if id(code) in self._programs else ()
        is_reflective = self.captured.announce(code, frame.f_globals, variables, ignored)
        for region in self.builders[1:]:
            region.announce(code, frame.f_globals, variables)
        self._roles[frame] = _Role.REFLECTIVE if is_reflective else _Role.AUTHOR

    def _find_closures(self, code: CodeType) -> None:
        """Searches the heap for a function that only a library holds, as `singledispatch` does."""
        for each in gc.get_referrers(code):
            if type(each) is FunctionType:
                self._add(each, code.co_name)

    def _check_logs(self, frame: FrameType) -> None:
        """If `x.add(...)`, `x.append(...)` or `x.y = ...` in a program runs a method, `x` is no log."""
        caller = frame.f_back
        if not (caller and id(caller.f_code) in self._programs):
            return
        logs = self._programs[id(caller.f_code)][1]
        owner, _, name = frame.f_code.co_qualname.rpartition(".")
        is_method = owner and not owner.endswith("<locals>") and frame.f_code.co_argcount
        if is_method and (name in ("add", "append") or is_storing(caller.f_code, caller.f_lasti)):
            receiver = frame.f_locals.get(frame.f_code.co_varnames[0])
            self._misjudged_logs |= logs.drop_those_read((), [id(receiver)])

    def _library_call(self, frame: FrameType, role: _Role) -> None:
        assert frame.f_back
        if role is _Role.LIBRARY and self._roles.get(frame.f_back) is not _Role.LIBRARY:
            self.captured.note_reflection()
            self._expose(list(frame.f_locals.values()))
        code = frame.f_code
        for builder in self.builders:
            builder.note_library_code(code)
        if any("random" in name for name in code.co_names):
            importlib.import_module("numpy.random")
            self._note_generator("numpy.random", libraries.numpy_generator())
        if "argv" in code.co_names:
            self.captured.add_entry(vars(sys), "argv", "sys.argv")
        if code is _ONE_VARIABLE and isinstance(key := frame.f_locals["key"], (str, bytes)):
            for builder in self.builders:
                builder.add_entry(frame.f_locals["self"], key, f"os.environ[{key!r}]")
        elif any(code is each for each in _ALL_VARIABLES):
            self._add(vars(os.environ)["_data"], "os.environ")
        elif code is _SEED and frame.f_locals["a"] is None:
            self.captured.guards.append(Incomparable("random.Random()", "a random generator"))
        self._roles[frame] = role

    def _return(self, frame: FrameType, value: Any) -> None:
        assert frame.f_back
        caller = self._roles[frame.f_back]
        is_import = "importlib" in str(frame.f_globals.get("__name__"))
        if is_import and value is None and frame.f_code.co_name in _IMPORTERS:
            if caller is not _Role.LIBRARY:
                read = functools.partial(_availability, name := frame.f_locals.get("name"))
                self.captured.guards.append(StateGuard(f"the module {name}", read, read()))
        elif is_import and isinstance(value, ModuleType):
            if caller is not _Role.LIBRARY:
                self._add_module(value)
            if caller is _Role.REFLECTIVE:
                self._expose([value])
        elif caller is _Role.REFLECTIVE or (
            caller is _Role.LIBRARY and id(frame.f_code) in self._seen  # The author's, as a callback.
        ):
            self._expose([value])

    def _add_module(self, module: ModuleType) -> None:
        """Adds a module and the packages around it, since `import a.b` gives `a`."""
        for name in libraries.packages_around(module.__name__):
            for builder in self.builders:
                builder.add_module(sys.modules.get(name, module))

    def _native_call(self, frame: FrameType, function: Any) -> None:
        is_inside = self._roles[frame] in (_Role.LIBRARY, _Role.FORWARDING)
        if generator := libraries.generator_behind(function):
            self._add(function.__self__, generator)
        key = (function.__qualname__, function.__module__, type(function.__self__), is_inside)
        if key in self._natives:
            return
        self._natives.add(key)
        name = libraries.origin_of(function)[1]
        if what := libraries.outside_source(function, caller_is_library=is_inside):
            self.captured.guards.append(Incomparable(self._library_entry(frame) or name, what))
        if libraries.may_draw_in_torch(function):
            self._note_generator("torch.default_generator", sys.modules["torch"].default_generator)

    def _library_entry(self, frame: FrameType | None) -> str | None:
        """The library function that the author called, which says more than what that called in the end."""
        name = None
        while frame and self._roles.get(frame) is _Role.LIBRARY:
            name, frame = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}", frame.f_back
        return name

    def _note_generator(self, name: str, generator: Any) -> None:
        """Notes a global generator's state. This waits for code that may draw, as other threads may too."""
        if name not in self._generators and isinstance(
            state := native_state.state_of(generator), native_state.CopiedState
        ):
            self._generators[name] = StateGuard(name, state.read, state.read())

    def _add(self, value: Any, name: str) -> None:
        for builder in self.builders:
            builder.add(value, name)

    def _expose(self, values: list[Any]) -> None:
        for builder in self.builders:
            builder.expose(values)


def _is_printing(frame: FrameType) -> bool:
    code = frame.f_code
    is_output = code.co_name in ("write", "writelines", "flush") and code.co_argcount > 0
    is_method = is_output and libraries.is_console(frame.f_locals.get(code.co_varnames[0]))
    return is_method or libraries.is_consoles_write(code)


def _is_unused_entropy(frame: FrameType) -> bool:
    """Whether this is `RandomState(seed)` reading the system's entropy, all of which it then overwrites."""
    caller = frame.f_back
    if frame.f_code is not _ENTROPY or not caller or "RandomState" not in caller.f_code.co_names:
        return False
    seed = last_argument(caller.f_code, caller.f_lasti)
    if not isinstance(seed, AccessPath):
        return seed
    variables = caller.f_globals if seed.is_global else caller.f_locals
    return isinstance(inspection.end_of(variables.get(seed.variable), seed.steps), numbers.Integral)


def _availability(module: Any) -> tuple[Any, ...]:
    """What changes when a module that could not be imported is loaded, installed or put on the path."""
    try:
        return sys.modules.get(module), importlib.util.find_spec(module) is not None
    except (ImportError, AttributeError, ValueError):
        return sys.modules.get(module), False


def _set_profiler(profiler: Any) -> None:
    """Gives the hook back. Until Python 3.12, `cProfile` holds it through an object that is not callable."""
    if profiler is None or callable(profiler):
        sys.setprofile(profiler)
    else:
        sys.setprofile(None)
        profiler.enable()
