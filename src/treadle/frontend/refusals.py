"""The Python that kernels leave out, and what to write instead."""

from __future__ import annotations

import ast

from treadle.errors import CompileError
from treadle.frontend.builder import Builder

_LOOP = "Write a `for` loop, with `td.local(T, n)` if it needs a small array."
_OUTSIDE = "Do that outside the kernel."
_SHARE = "Return the value, or store it in an array that is passed as an argument."
_SYNTAX: dict[tuple[type, ...], tuple[str, str]] = {
    (ast.Slice,): ("a slice", "Index single elements in a loop, or slice the array before the call."),
    (ast.ListComp, ast.SetComp, ast.DictComp): ("a comprehension", _LOOP),
    (ast.GeneratorExp,): ("a generator expression", _LOOP),
    (ast.Dict, ast.Set): ("a dict or a set", "Use a tuple, a list or a @td.struct."),
    (ast.JoinedStr,): ("an f-string", "Use a plain string: a kernel formats no text."),
    (ast.Yield, ast.YieldFrom): ("`yield`", "Store the values in an array."),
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


def unsupported(b: Builder, node: ast.AST) -> CompileError:
    found = (entry for classes, entry in _SYNTAX.items() if isinstance(node, classes))
    what, remedy = next(found, ("this syntax", _OUTSIDE))
    return b.error(f"{what} is not supported in a kernel", remedy, node)
