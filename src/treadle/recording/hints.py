"""The types that a recording gave to carried names. An eager run cannot tell them from its one path."""

from __future__ import annotations

import contextlib
import dis
from collections.abc import Collection, Iterator, Sequence
from contextvars import ContextVar
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from treadle.recording.carrying import Typing
from treadle.recording.rewriting import Site
from treadle.recording.watches import Watch

Typings = tuple[Typing | None, ...]
Hints = dict[tuple[Site, str], set[Typings]]

_current: ContextVar[Hints | None] = ContextVar("treadle_hints", default=None)


@contextlib.contextmanager
def using(hints: Hints) -> Iterator[None]:
    token = _current.set(hints)
    try:
        yield
    finally:
        _current.reset(token)


def note_hint(site: Site, name: str, typings: Sequence[Typing | None]) -> None:
    if (hints := _current.get()) is not None:
        hints.setdefault((site, name), set()).add(tuple(typings))


def hint_for(site: Site, name: str) -> Typings | None:
    found = (_current.get() or {}).get((site, name), ())
    return next(iter(found)) if len(found) == 1 else None


_QUIET_LIBRARIES = ("treadle", "numpy", "math", "dataclasses", "typing", "enum")
_NOISY_NAMES = frozenset(
    ["print", "input", "open", "breakpoint", "setattr", "delattr", "exec", "eval", "globals", "vars"]
) | {"save", "savez", "savetxt", "tofile", "present"}
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL", "IMPORT_NAME")


def _stores_outside(code: CodeType, outside: Collection[str]) -> bool:
    return any(
        each.opname in _STORES or (each.opname == "STORE_DEREF" and each.argval in outside)
        for each in dis.get_instructions(code)
    ) or any(_stores_outside(each, outside) for each in code.co_consts if isinstance(each, CodeType))


class _Audit(Watch):
    is_quiet = True

    def _function(self, function: FunctionType, ignored: Collection[str]) -> None:
        super()._function(function, ignored)
        code = function.__code__
        self.is_quiet &= _NOISY_NAMES.isdisjoint(self._names) and not _stores_outside(code, code.co_freevars)

    def _visit(self, value: Any) -> None:
        super()._visit(value)
        if isinstance(value, ModuleType):
            module = value.__name__
        else:
            is_named = isinstance(value, (FunctionType, BuiltinFunctionType, type))
            module = (value if is_named else type(value)).__module__ or ""
        is_known = module.partition(".")[0] in _QUIET_LIBRARIES or self._is_followed(module)
        is_mutable = isinstance(value, (list, dict, set, np.ndarray, Iterator)) or "numpy.random" in module
        self.is_quiet &= not is_mutable and (is_known or isinstance(value, tuple))


def is_quiet(program: Any, constants: Any) -> bool:
    """Whether its Python may run once more unnoticed: it prints nothing, and changes no host state."""
    audit = _Audit(program.__module__, is_strict=True)
    audit.add([program, constants])
    return audit.is_quiet
