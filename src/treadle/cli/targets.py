"""Finds what `FILE:NAME` stands for, and evaluates the `--arg` options that go with it."""

from __future__ import annotations

import ast
import difflib
import inspect
import ntpath
import os
import re
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import treadle as td
from treadle.cli.scripts import Mistake
from treadle.programs.decorator import Program
from treadle.programs.plans import Plan
from treadle.runtime.kernels import Decorated


class NamedFile(NamedTuple):
    path: Path
    name: str | None

    @classmethod
    def of(cls, text: str) -> NamedFile:
        """Splits at the last colon, unless that follows a drive letter or is part of the file's own name."""
        file, _, name = text.rpartition(":")
        if not ntpath.splitdrive(text)[1].count(":") or re.search(r"[/\\]", name) or os.path.isfile(text):
            return cls(Path(text), None)
        if not file or not all(map(str.isidentifier, name.split("."))):
            raise Mistake(
                f"{text} is not a file and a name, as app.py:plan is"
                + "; pass arguments with --arg" * ("(" in name)
            )
        return cls(Path(file), name)

    def __str__(self) -> str:
        return f"{self.path}:{self.name}" if self.name else str(self.path)

    def found_in(self, module: types.ModuleType) -> Any:
        assert self.name
        found: Any = module
        for part in self.name.split("."):
            if not hasattr(found, part):
                close = difflib.get_close_matches(part, dir(found), 1)
                known = [name for name, x in vars(module).items() if isinstance(x, (Decorated, Plan))]
                if close:
                    remedy = f"did you mean `{close[0]}`?"
                elif known:
                    remedy = f"it has {', '.join(known)}"
                else:
                    remedy = 'the name must be defined outside functions and `if __name__ == "__main__":`'
                raise Mistake(f"{self.path} has no `{self.name}`; {remedy}")
            found = getattr(found, part)
        return found


class GivenArguments:
    """The values of `--arg` options: Python expressions, which see the file's names, `np` and `td`."""

    def __init__(self, texts: Sequence[str], module: types.ModuleType) -> None:
        self.positional: list[Any] = []
        self.named: dict[str, Any] = {}
        scope = {"np": np, "td": td} | vars(module)
        for text in texts:
            name, expression = match.groups() if (match := _NAMED.fullmatch(text)) else (None, text)
            value = _evaluated(text, expression.strip(), scope)
            if name in self.named:
                raise Mistake(f"--arg gives `{name}` twice")
            if name:
                self.named[name] = value
            else:
                self.positional.append(value)

    def __bool__(self) -> bool:
        return bool(self.positional or self.named)

    def call(self, function: Callable[..., Any]) -> Any:
        return function(*self.positional, **self.named)

    def require_fit(self, name: str | None, function: Callable[..., Any]) -> None:
        signature = inspect.signature(function)
        try:
            self.call(signature.bind)
        except TypeError as problem:
            raise Mistake(
                f"`{name}` takes ({', '.join(signature.parameters)}): {problem}. "
                "Give each argument as --arg VALUE or --arg NAME=VALUE"
            ) from None


_NAMED = re.compile(r"\s*([^\W\d]\w*)\s*=(?!=)(.*)", re.DOTALL)


def _evaluated(text: str, expression: str, scope: dict[str, Any]) -> Any:
    try:
        return eval(compile(ast.parse(expression, mode="eval"), "<--arg>", "eval"), scope)
    except (SyntaxError, NameError) as error:
        problem = error.msg if isinstance(error, SyntaxError) else error
        raise Mistake(
            f"--arg {text}: {problem}. A value is a Python expression, so a string needs quotes of its own, "
            """as in --arg "name='text'\""""
        ) from None
    except Exception as error:
        raise Mistake(f"--arg {text}: {type(error).__name__}: {error}") from None


def is_program(value: Any) -> bool:
    """Whether it is a program, a gradient, or a program that was looked up on an object."""
    return isinstance(value, Program) or isinstance(getattr(value, "func", None), Program)


def made_by(target: NamedFile, found: Any, arguments: GivenArguments) -> Any:
    """Calls a plain function with the arguments. Anything else that takes none stands for itself."""
    if callable(found) and not isinstance(found, (Decorated, td.LoadedPlan)):
        arguments.require_fit(target.name, found)
        return arguments.call(found)
    if arguments:
        raise Mistake(f"`{target.name}` is no function that makes a plan, so it takes no --arg")
    return found


def plan_named(target: NamedFile, module: types.ModuleType, texts: Sequence[str]) -> Plan:
    found, name = target.found_in(module), target.name
    if isinstance(found, Decorated) and not is_program(found):
        raise Mistake(
            f"`{name}` is no plan or program; call it from a function marked @td.program, and build that"
        )
    arguments = GivenArguments(texts, module)
    if is_program(found) and not arguments and inspect.signature(found).parameters:
        raise Mistake(
            f"`{name}` is a program, and a file needs its shapes and types; give example arguments with "
            f"--arg, or add `plan = {name}.plan(...)` and build {target.path}:plan"
        )
    plan = arguments.call(found.plan) if is_program(found) else made_by(target, found, arguments)
    if not isinstance(plan, Plan):
        raise Mistake(
            f"`{name}` {'is' if plan is found else 'returns'} a value of type {type(plan).__name__}, not a "
            "plan; make one with `program.plan(...)`, from a function marked @td.program"
        )
    return plan
