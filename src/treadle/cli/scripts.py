"""Runs a user's file, turns whatever goes wrong there into one message, and can print any name in it."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import traceback
import types
from collections.abc import Iterator, Sequence
from pathlib import Path

from treadle.errors import CompileError

_OURS = (str(Path(__file__).parent.parent) + os.sep, "<")


class Mistake(Exception):
    """Something is wrong with what the command was given. The text names a remedy."""


def execute(path: Path, name: str, arguments: Sequence[str] = ()) -> types.ModuleType:
    """Runs a file as `python path` would, in a module of the given name."""
    if not path.is_file():
        raise Mistake(f"there is no file {path}; give the path of a Python file")
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path.absolute())
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    exec(compile(path.read_bytes(), module.__file__, "exec", dont_inherit=True), vars(module))
    return module


def imported(path: Path) -> types.ModuleType:
    """Runs a file as a module, so what stands under `if __name__ == "__main__"` does not run."""
    try:
        return execute(path, "__treadle_app__" if path.stem in sys.modules else path.stem)
    except SystemExit:
        raise Mistake(
            f'{path} exits as it is imported; move that code under `if __name__ == "__main__":`'
        ) from None


def message_for(error: BaseException) -> str:
    """Describes an error, with the last line of the user's that led to it unless it shows one already."""
    if isinstance(error, Mistake):
        return str(error)
    if isinstance(error, SyntaxError):
        *place, problem = traceback.format_exception_only(error)
        return "".join([problem, *place]).rstrip()
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    libraries = (*_OURS, sys.prefix + os.sep, os.path.dirname(os.__file__) + os.sep)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    if not own or (isinstance(error, CompileError) and error.span):
        return text
    return f'{text}\n  File "{own[-1].filename}", line {own[-1].lineno}\n    {own[-1].line}'


@contextlib.contextmanager
def reporting_mistakes() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except Exception as error:
        sys.stdout.flush()
        print(f"error: {message_for(error)}", file=sys.stderr)
        raise SystemExit(1) from None


def escape_unencodable() -> None:
    """From now on, a character that standard output cannot encode is printed as its escape sequence."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def use_utf8_in_pipes() -> None:
    """Windows gives pipes and files a legacy code page, which lacks most letters that a name may have."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
