"""Lets the commands print any name, whatever encoding the system gave the standard streams."""

from __future__ import annotations

import io
import sys


def escape_unencodable() -> None:
    """From now on, a character that standard output cannot encode is printed as its escape sequence."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def use_utf8_in_pipes() -> None:
    """Windows gives pipes and files a legacy code page, which lacks most letters that a name may have."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
