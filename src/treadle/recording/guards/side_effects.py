"""Tells, without running it, whether a program's Python can have a side effect on the host."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from treadle.frontend.source import nested_in
from treadle.recording.guards.builder import GuardBuilder
from treadle.recording.guards.bytecode import WHOLE, reads_of, stores_outside
from treadle.recording.guards.kinds import Incomparable, attribute_of
from treadle.recording.guards.libraries import is_library, package_of
from treadle.recording.guards.name_tracking import Reached

_QUIET_LIBRARIES = ("treadle", "numpy", "math", "dataclasses", "typing", "enum")
_NOISY_NAMES = frozenset(
    ["print", "input", "open", "breakpoint", "setattr", "delattr", "exec", "eval", "globals", "vars"]
) | {"save", "savez", "savetxt", "tofile", "present"}
_FROZEN = (tuple, MethodType, property, staticmethod, classmethod)
_CALLED_UNNAMED = frozenset(["__call__", "__getitem__", "__iter__", "__getattr__"])


class _Noticeable(Exception):
    """Ends the search for a side effect at the first that is possible."""


class _Audit(GuardBuilder):
    """Looks for side effects. Nothing runs, so every function that can be reached is taken to be called."""

    def __init__(self) -> None:
        super().__init__()
        self._mention(dict.fromkeys(_CALLED_UNNAMED, WHOLE))

    def run(self, values: Sequence[Any]) -> None:
        self.add(tuple(values), "")
        while self._functions:
            functions = list(next(iter(self._functions.values())))
            outer = functions[0].__code__
            for code in (outer, *nested_in(outer)):
                if _NOISY_NAMES & reads_of(code).names.keys() or stores_outside(code, outer.co_freevars):
                    raise _Noticeable
                for function in functions:
                    self.announce(code, function.__globals__, {})

    def _pass(self, value: Any, name: str) -> None:
        """No locals are known here to follow a path from, and a dict may be changed through one of them."""
        if not isinstance(value, ModuleType):
            self._pending.append(Reached(value, name))

    def _closure(self, function: FunctionType, ignored: Collection[str]) -> None:
        super()._closure(function, ignored)
        self._pending += (
            Reached(attribute_of(each, "cell_contents"), "") for each in function.__closure__ or ()
        )

    def _waits(self, reached: Reached) -> bool:
        return False

    def _visit(self, value: Any, name: str, *, is_new: bool, is_exposed: bool) -> None:
        if isinstance(value, ModuleType):
            module = value.__name__
        else:
            is_named = isinstance(value, (FunctionType, BuiltinFunctionType, type))
            module = (value if is_named else type(value)).__module__ or ""
        is_python = not (is_library(module) or isinstance(value, BuiltinFunctionType))
        is_known = is_python or package_of(module) in _QUIET_LIBRARIES or isinstance(value, _FROZEN)
        is_known |= isinstance(value, type) and module in ("builtins", "abc", "types")
        is_mutable = isinstance(value, (list, dict, set, np.ndarray, Iterator)) or "numpy.random" in module
        if is_mutable or not is_known:
            raise _Noticeable
        super()._visit(value, name, is_new=is_new, is_exposed=is_exposed)

    def _is_always_exposed(self, value: Any) -> bool:
        return False


def is_quiet(program: Any, constants: Any) -> bool:
    """Whether a program's Python can run once more unnoticed: it prints nothing and changes no host state."""
    audit = _Audit()
    try:
        audit.run([program, constants])
    except _Noticeable:
        return False
    return not any(isinstance(each, Incomparable) for each in audit.guards)
