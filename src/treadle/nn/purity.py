"""Tells whether a user's function or argument can change between a call and a later read."""

from __future__ import annotations

import functools
from enum import Enum
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

import treadle as td

IMMUTABLE = (int, float, complex, str, bytes, range, type(None), np.number, np.bool_, np.dtype, Enum)
_LIBRARIES = ("treadle", "numpy", "math", "builtins", "typing")


def is_constant(value: Any) -> bool:
    """Whether nothing that it holds or names can change. Where that cannot be told, the answer is no."""
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return isinstance(value, IMMUTABLE) or type(value) is td.Scalar or _is_fixed_code(value, set())


def _is_fixed_code(value: Any, seen: set[int]) -> bool:
    """Whether it is code that captures only more such code. A captured number may be rebound."""
    if isinstance(value, ModuleType):
        return value.__name__ in _LIBRARIES
    value = value.py_func if isinstance(value, td.Kernel) else value
    if isinstance(value, (FunctionType, BuiltinFunctionType, type)) and _is_of_a_library(value):
        return True
    if not isinstance(value, FunctionType) or vars(value):
        return False
    if id(value) in seen:
        return True
    seen.add(id(value))
    names = names_in(value.__code__)
    try:
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
    except ValueError:
        return False
    captured += (value.__globals__[name] for name in names if name in value.__globals__)
    defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
    # `np.random` is the one part of those libraries that has a state.
    return (
        "random" not in names
        and is_constant(defaults)
        and all(_is_fixed_code(each, seen) for each in captured)
    )


def _is_of_a_library(value: Any) -> bool:
    is_method = not isinstance(getattr(value, "__self__", None), ModuleType | None)
    module = value.__module__ or ""
    return not is_method and module.partition(".")[0] in _LIBRARIES and "random" not in module


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> frozenset[str]:
    inner = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union(*inner)
