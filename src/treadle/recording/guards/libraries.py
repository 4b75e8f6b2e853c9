"""What a recording takes for granted about Python's own modules and a few numerical packages.

A *library* computes its results from its arguments. Its other sources are few: the functions that ask the
operating system, the global random generators, `os.environ` and `sys.argv`. Its remaining globals are caches,
which need no guards. All other code is the author's, wherever it is installed.
"""

from __future__ import annotations

import itertools
import os
import random
import sys
from collections.abc import Collection, Iterator
from types import CodeType
from typing import Any

from treadle.recording.guards.bytecode import Reads

_NUMERICAL = frozenset(["numpy", "scipy", "torch", "pandas"])
_STANDARD_FOLDER = os.path.dirname(os.__file__)

OUTPUT_ONLY = frozenset(["logging", "warnings", "_warnings", "traceback", "importlib", "_frozen_importlib"])
"""Libraries that use clocks, files and caches, but give a program nothing to compute with but modules."""
FORWARDING = frozenset(["contextlib", "functools", "typing", "abc", "enum"])
"""Libraries that pass an object on, or look at its class, and read none of its attributes."""

_SYSTEM = {
    "time": "a clock",
    **dict.fromkeys(["posix", "nt", "_winapi", "_posixsubprocess", "resource"], "the operating system"),
    **dict.fromkeys(["io", "_io", "mmap", "_sqlite3", "sqlite3", "_dbm", "_gdbm", "winreg"], "a file"),
    **dict.fromkeys(["_socket", "_ssl", "select", "_multiprocessing"], "another process"),
    **dict.fromkeys(["_queue", "_asyncio"], "another thread or task"),
    **dict.fromkeys(["ctypes", "_ctypes"], "native code"),
    "_uuid": "a random generator",
}
"""The standard library's native modules whose results do not follow from their arguments."""
_EXCEPTIONS = {
    **dict.fromkeys(["sleep", "fspath", "getpid", "cpu_count", "sched_getaffinity"]),
    **dict.fromkeys(["_path_normpath", "_path_splitroot", "_path_splitroot_ex"]),
    **dict.fromkeys(["write", "writelines", "flush", "isatty", "getvalue", "text_encoding"]),
    "urandom": "a random generator",
}
"""The functions of those modules whose results depend on something else, or (None) on nothing."""
_ELSEWHERE = {
    **{
        (module, name): "a clock"
        for module in ("datetime", "_datetime")
        for name in ("now", "utcnow", "today")
    },
    **{("_thread", name): "another thread" for name in ("start_new_thread", "start_joinable_thread")},
    ("builtins", "input"): "the keyboard",
    ("numpy", "fromfile"): "a file",
    ("torch", "from_file"): "a file",
}
_DATE_PARSERS = frozenset(["datetime64", "Timestamp", "Period", "to_datetime", "date_range"])
_PRESENT = ("now", "today", "utcnow")


def package_of(module: object) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def packages_around(module: str) -> Iterator[str]:
    """Yields `a`, `a.b` and `a.b.c` for `a.b.c`."""
    return itertools.accumulate(module.split("."), "{}.{}".format)


def is_treadle(module: object) -> bool:
    return package_of(module) == "treadle"


def is_numerical(module: object) -> bool:
    return package_of(module) in _NUMERICAL


def is_library(module: object) -> bool:
    package = package_of(module)
    if package not in sys.stdlib_module_names:
        return package in _NUMERICAL
    # The author's own `statistics.py` or `queue.py` hides the standard module of that name.
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return not file.endswith(".py") or file.startswith(os.path.join(_STANDARD_FOLDER, package))


def is_library_class(kind: type) -> bool:
    """Whether a library defines it. One made by `make_dataclass` or `exec` may only claim that module."""
    module = sys.modules.get(kind.__module__)
    return is_library(kind.__module__) and getattr(module, "__dict__", {}).get(kind.__name__) is kind


def is_table(kind: type) -> bool:
    """Whether it is a pandas table, whose attributes hold caches, and whose pickle is all its state."""
    return package_of(kind.__module__) == "pandas" and hasattr(kind, "shape")


def is_table_storage(value: Any) -> bool:
    """Whether it is one of Arrow's arrays, in which pandas keeps strings. Arrow itself may read files."""
    return package_of(getattr(value, "__module__", type(value).__module__)) == "pyarrow"


def is_consoles_write(code: CodeType) -> bool:
    """Whether it is the plain function that IPython puts in place of the console's `write` in each cell."""
    writers = (getattr(each, "write", None) for each in (sys.stdout, sys.stderr))
    return any(getattr(each, "__code__", None) is code for each in writers)


def logger_state(logger: Any) -> tuple[Any, ...]:
    """Gives all that decides which messages a logger lets through."""
    return logger.getEffectiveLevel(), logger.disabled, logger.manager.disable


def is_console(value: Any) -> bool:
    """Whether it is stdout or stderr. In a notebook they use threads and sockets, but only take output."""
    return value is sys.stdout or value is sys.stderr


def origin_of(function: Any) -> tuple[str, str]:
    """The module that defines a native function or method, if it says so, and the function's full name."""
    name, owner = function.__name__, getattr(function, "__self__", None)
    if module := getattr(function, "__module__", None):
        return module, f"{module}.{name}"
    classes = (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)
    found = next((each for each in reversed(classes) if name in vars(each)), None)
    return (found.__module__, f"{found.__qualname__}.{name}") if found else ("", name)


def hidden_state(module: str) -> str | None:
    """What the native functions of a module may depend on besides their arguments, if anything."""
    return _SYSTEM.get(package_of(module)) if is_library(module) or is_treadle(module) else "native code"


def outside_source(function: Any, *, caller_is_library: bool = False) -> str | None:
    """What a native function's result depends on besides its arguments and its object, if anything does."""
    module, name = origin_of(function)[0], function.__name__
    if caller_is_library and not is_library(module):
        return None
    what = hidden_state(module)
    if what and is_library(module):
        return _EXCEPTIONS.get(name, what)
    return what or _ELSEWHERE.get((package_of(module), name))


def unobservable_clock(reads: Reads, constants: Collection[object]) -> str | None:
    """Finds a use of the clock by NumPy or pandas in the text, since the profiler does not report it."""
    for path in reads.paths:
        for owner, method in itertools.pairwise((path.variable, *path.steps)):
            if owner in _DATE_PARSERS and method in _PRESENT:
                return f"{owner}.{method}"
    texts = [each for each in constants if isinstance(each, str) and each in _PRESENT]
    parsers = sorted(_DATE_PARSERS & reads.names.keys())
    return f"{parsers[0]}({texts[0]!r})" if parsers and texts else None


def generator_behind(function: Any) -> str | None:
    """The name of the global random generator that a native method belongs to, if it does."""
    if function.__self__ is random.random.__self__:  # type: ignore[attr-defined]
        return "random"
    is_torchs = function.__self__ is getattr(sys.modules.get("torch"), "default_generator", function)
    return "torch.default_generator" if is_torchs else None


def numpy_generator() -> Any:
    """Gives the generator behind `np.random.rand` and its like, or None if it is not imported yet."""
    draw = getattr(sys.modules.get("numpy.random"), "rand", None)
    return getattr(draw, "__self__", None)


def may_draw_in_torch(function: Any) -> bool:
    """Whether it is one of the operators that PyTorch tags as using a random generator."""
    if package_of(origin_of(function)[0]) != "torch":
        return False
    torch = sys.modules["torch"]
    operator = getattr(torch.ops.aten, function.__name__, None)
    overloads: list[str] = getattr(operator, "overloads", list)()
    return any(torch.Tag.nondeterministic_seeded in getattr(operator, each).tags for each in overloads)
