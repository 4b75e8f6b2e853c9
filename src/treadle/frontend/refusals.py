"""The Python that kernels leave out, and what to write instead."""

from __future__ import annotations

import ast
from types import FunctionType
from typing import Any

import numpy as np

from treadle.errors import CompileError
from treadle.frontend.builder import Builder

_LOOP = "Write a `for` loop, with `td.local(T, n)` if it needs a small array."
_OUTSIDE = "Do that outside the kernel."
_SHARE = "Return the value, or store it in an array that is passed as an argument."
_SYNTAX: dict[tuple[type, ...], tuple[str, str]] = {
    (ast.ListComp, ast.SetComp, ast.DictComp): (
        "a comprehension",
        f"{_LOOP} `sum`, `min`, `max`, `any` and `all` take a generator expression.",
    ),
    (ast.Dict, ast.Set): ("a dict or a set", "Use a tuple, a list or a @td.struct."),
    (ast.JoinedStr,): (
        "an f-string",
        "Use a plain string, or write it in a `print`, a `raise` or an `assert`.",
    ),
    (ast.Yield, ast.YieldFrom): ("the value of a `yield`", "Write the `yield` as a statement of its own."),
    (ast.Await, ast.AsyncFor, ast.AsyncWith, ast.AsyncFunctionDef): ("`async` code", _OUTSIDE),
    (ast.Try, ast.TryStar): ("`try`", "Test for the case with `if`, or catch the error around the call."),
    (ast.With,): ("`with`", _OUTSIDE),
    (ast.Global,): ("`global`", _SHARE),
    (ast.Nonlocal,): ("`nonlocal`", _SHARE),
    (ast.Import, ast.ImportFrom): ("`import`", "Import it at the top of the file."),
    (ast.ClassDef,): ("`class`", "Define it outside the kernel, with @td.struct."),
    (ast.Delete,): ("`del`", "Remove it: locals need no freeing."),
    (ast.Match,): ("`match`", "Use `if` and `elif`."),
}
_FUNCTIONS = {
    ("breakpoint",): "Use `print`, or debug with `kernel.py_func`.",
    ("sorted", "map", "filter"): _LOOP,
}
_HOST_MODULES = tuple(
    f"treadle.{name}"
    for name in ("artifact", "gradients", "linalg.solvers", "ops.public", "recording", "render", "runtime")
)
_IN_NUMPY = {"sort_by": "sort", "inclusive_scan": "cumsum", "scatter_add": "add.at", "load": "", "trace": ""}


def refuse_if_for_the_host(b: Builder, function: Any) -> None:
    """Refuses a user's call of something like `td.sum` or a gradient, whose Python only queues other work."""
    owner = function if isinstance(function, FunctionType) else type(function)
    if not str(owner.__module__).startswith(_HOST_MODULES) or b.frame.module.startswith("treadle."):
        return
    name = owner.__qualname__.partition(".")[0]
    if name == "loop":
        remedy = "Use `range` or `while`. A loop in compiled code already runs on the device."
    elif in_numpy := _IN_NUMPY.get(name, name if hasattr(np, name) else ""):
        remedy = f"Use `np.{in_numpy}` here."
    else:
        remedy = "Call it outside this function. To keep both on the device, call them from a @td.program."
    raise b.error(f"Treadle's `{name}` cannot be called in compiled code", remedy)


def unavailable(b: Builder, function: Any) -> CompileError:
    """The error for calling a function that is neither the user's Python nor part of the kernel language."""
    name = getattr(function, "__name__", type(function).__name__)
    homes = [getattr(owner, "__module__", None) for owner in (function, getattr(function, "__self__", None))]
    if any("random" in str(home) for home in homes):
        remedy = (
            "Use `td.random(seed, index)`, `td.random_u32` or `td.random_normal`, which keep no state. For "
            "an array of numbers, pass `np.arange(n)` as the index. Or draw them outside, and pass them in."
        )
    elif any(str(home).startswith("numpy") for home in homes) or isinstance(function, np.ufunc):
        from treadle.frontend.ndarrays import table

        remedy = table.nearest(name)
    else:
        general = "Use a function of the kernel language, such as `math.sqrt`, or write it in plain Python."
        remedy = next((text for names, text in _FUNCTIONS.items() if name in names), general)
    return b.error(f"`{name}` is not available in a kernel", remedy)


def unsupported(b: Builder, node: ast.AST) -> CompileError:
    found = (entry for classes, entry in _SYNTAX.items() if isinstance(node, classes))
    what, remedy = next(found, ("this syntax", _OUTSIDE))
    return b.error(f"{what} is not supported in a kernel", remedy, node)
