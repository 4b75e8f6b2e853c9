"""What a recording takes for granted about Python's own modules and a few numerical packages.

A *library* computes its results from its arguments. It has three other sources, which are listed here: the
functions that ask the operating system, the global random generators, and `os.environ`. Its remaining globals
are caches, which need no guards. All other code is the author's, wherever it is installed.
"""

from __future__ import annotations

import importlib
import os
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

_NUMERICAL = frozenset(["numpy", "scipy", "torch", "pandas"])
_STANDARD_FOLDER = os.path.dirname(os.__file__)

OUTPUT_ONLY = frozenset(["logging", "warnings", "_warnings", "traceback", "importlib", "_frozen_importlib"])
"""They use clocks, files and caches, but give a program nothing to compute with, other than a module."""
FORWARDING = frozenset(["contextlib", "functools", "typing", "abc", "enum"])
"""They pass an object on, or look at its class, and read none of its attributes."""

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
"""The functions of those modules that give something else, or nothing that changes."""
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


def package_of(module: object) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def is_treadle(module: object) -> bool:
    return package_of(module) == "treadle"


def is_library(module: object) -> bool:
    package = package_of(module)
    if package not in sys.stdlib_module_names:
        return package in _NUMERICAL
    # The author's own `statistics.py` or `queue.py` hides the standard module of that name.
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return not file.endswith(".py") or file.startswith(os.path.join(_STANDARD_FOLDER, package))


def is_library_class(kind: type) -> bool:
    """A class that `make_dataclass` or `exec` has made for the author may name a library as its module."""
    module = sys.modules.get(kind.__module__)
    return is_library(kind.__module__) and getattr(module, "__dict__", {}).get(kind.__name__) is kind


def is_console(value: Any) -> bool:
    """In a notebook these are Python objects that use threads and sockets, but they only take output."""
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


def global_generators() -> Iterator[tuple[str, Callable[[], Any]]]:
    """The random generators that libraries use without being given them, and how to read their states."""
    numpy_random = importlib.import_module("numpy.random")
    yield "random", random.getstate
    yield "numpy.random", lambda: pickle.dumps(numpy_random.get_state(legacy=False))
    if get_state := getattr(sys.modules.get("torch"), "get_rng_state", None):
        yield "torch.default_generator", lambda: get_state().numpy().tobytes()
