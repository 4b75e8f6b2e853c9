"""Runs a user's file, reports whatever goes wrong there, and can print any name in it."""

from __future__ import annotations

import contextlib
import difflib
import io
import os
import shlex
import subprocess
import sys
import traceback
import types
from collections.abc import Iterator, Sequence
from pathlib import Path

from treadle.errors import ArtifactError, CompileError

_OURS = (str(Path(__file__).parent.parent) + os.sep, "<")

_INTERRUPTED = 130
"""The status by which a shell reports Ctrl-C."""


class Mistake(Exception):
    """Something is wrong with what the command was given. The text names a remedy."""


def quoted(word: str) -> str:
    """Returns a word as it must be typed into this system's shell."""
    return subprocess.list2cmdline([word]) if os.name == "nt" else shlex.quote(word)


def _require_file(path: Path) -> None:
    if os.path.isdir(path):
        raise Mistake(f"{path} is a folder; give the path of a Python file")
    if not os.path.isfile(path):
        others = [each.name for kind in ("*.py", "*.trdl") for each in path.parent.glob(kind)]
        close = difflib.get_close_matches(path.name, others, 1, 0.66)
        remedy = f"did you mean {path.parent / close[0]}?" if close else "give the path of a Python file"
        raise Mistake(f"there is no file {path}; {remedy}")


def _contents(path: Path, most: int = -1) -> bytes:
    _require_file(path)
    try:
        with path.open("rb") as file:
            return file.read(most)
    except OSError as error:
        raise Mistake(f"cannot read {path}: {error.strerror}") from None


def is_saved_plan(path: Path) -> bool:
    """A file's revision has zero bytes, which no Python file has. A damaged plan is known by its name."""
    start = _contents(path, 8)
    return path.suffix.lower() == ".trdl" or (start.startswith(b"TRDL") and b"\0" in start)


def require_script(path: Path) -> None:
    if is_saved_plan(path):
        raise Mistake(f"{path} is a saved plan, not a Python file; run it from Python with td.load")
    if path.suffix == ".ipynb":
        raise Mistake(f"{path} is a notebook; export it as a Python file first")
    if b"\0" in _contents(path):
        raise Mistake(f"{path} is not text that Python can read; if it is UTF-16, save it as UTF-8")


def execute(path: Path, name: str, arguments: Sequence[str] = ()) -> types.ModuleType:
    """Runs a file as `python path` would, in a module of the given name."""
    require_script(path)
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path.absolute())
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    exec(compile(_contents(path), module.__file__, "exec", dont_inherit=True), vars(module))
    return module


def imported(path: Path) -> types.ModuleType:
    """Runs a file as a module, so what stands under `if __name__ == "__main__"` does not run."""
    try:
        return execute(path, "__treadle_app__" if path.stem in sys.modules else path.stem)
    except SystemExit:
        raise Mistake(
            f'{path} exits as it is imported; move that code under `if __name__ == "__main__":`'
        ) from None


def run_to_its_end(path: Path, arguments: Sequence[str]) -> types.ModuleType:
    """Runs a file as a script, which may end with `sys.exit(0)`, and returns its module."""
    require_script(path)
    try:
        with failing_as_python_does():
            execute(path, "__main__", arguments)
    except SystemExit as ending:
        if ending.code:
            raise
    return sys.modules["__main__"]


@contextlib.contextmanager
def failing_as_python_does() -> Iterator[None]:
    """Shows a script's error with the traceback, and ends with the status, that `python` would give."""
    try:
        yield
    except SystemExit:
        raise
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code is not execute.__code__:
            frames = frames.tb_next
        if not frames:
            raise
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        sys.excepthook(type(error), error.with_traceback(frames.tb_next), frames.tb_next)
        raise SystemExit(_INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1) from None


def message_for(error: BaseException) -> str:
    """Describes an error, with the last line of the user's that led to it unless it shows one already."""
    if isinstance(error, (Mistake, ArtifactError)):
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
