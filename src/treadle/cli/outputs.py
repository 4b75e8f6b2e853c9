"""Checks the paths that a command will write, so that a bad one is reported before any work is done."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from treadle.cli.scripts import Mistake


@contextlib.contextmanager
def writing(path: str | Path) -> Iterator[None]:
    """Turns the system's refusal into one line."""
    try:
        yield
    except OSError as error:
        raise Mistake(f"cannot write {path}: {error.strerror or error}") from None


def _mode(path: Path) -> int | None:
    try:
        return path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return None


def _require_writable_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise OSError(
            f"{folder} is a file, not a folder" if folder.exists() else f"there is no folder {folder}"
        )
    # Permission bits do not tell the whole truth on Windows, on a network or on a read-only disk.
    probe = folder / f".treadle-{os.urandom(8).hex()}"
    probe.touch(exist_ok=False)
    probe.unlink()


def check_file(text: str, source: Path, new_folder: Path | None) -> None:
    """`new_folder` is one that the command itself will have made by then."""
    path = Path(text)
    with writing(text):
        mode = _mode(path)
        if (mode and stat.S_ISDIR(mode)) or text.endswith(("/", os.sep)) or path == new_folder:
            raise OSError(f"it is a folder; name a file, such as {path / 'plan.trdl'}")
        if mode and not stat.S_ISREG(mode):
            raise OSError("it is not a regular file")
        if mode and source.exists() and path.samefile(source):
            raise OSError("it is the Python file that makes the plan; name a .trdl file")
        if path.parent != new_folder:
            _require_writable_folder(path.resolve().parent if path.is_symlink() else path.parent)


def check_folder(folder: Path, files: Iterable[str]) -> None:
    """The folder need not exist yet."""
    with writing(folder):
        _require_writable_folder(next((x for x in (folder, *folder.parents) if _mode(x)), folder))
    for path in (folder / name for name in files):
        with writing(path):
            if (mode := _mode(path)) and not stat.S_ISREG(mode):
                raise OSError("it is not a regular file")
            if mode and not os.access(path, os.W_OK):
                raise OSError(os.strerror(errno.EACCES))
