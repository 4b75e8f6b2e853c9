"""Error types, source spans and caret rendering."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple


class Span(NamedTuple):
    """A range of columns on one line of the user's source. Columns count characters from 0."""

    file: str
    line: int
    column: int
    end_column: int
    source: str
    """The whole line, kept here because the file may have changed by the time an error shows it."""
    caller: Span | None = None
    """If this line is in a helper function, the call that led to it."""

    @property
    def text(self) -> str:
        return self.source[self.column : self.end_column]

    @property
    def outermost(self) -> Span:
        """The line of the kernel itself from which this one was reached, through any helpers."""
        return self.caller.outermost if self.caller else self

    def render(self) -> str:
        """Formats the file, the line and carets under the range, followed by the calls that led here."""
        code = self.source.strip()
        indent = len(self.source) - len(self.source.lstrip())
        carets = " " * _width(self.source[indent : self.column]) + "^" * max(_width(self.text), 1)
        shown = f'  File "{self.file}", line {self.line}\n    {code}\n    {carets}'
        return f"{shown}\n  called from\n{self.caller.render()}" if self.caller else shown


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)


def describe(message: str, span: Span | None, remedy: str | None = None) -> str:
    """Joins the three parts that every diagnostic has: the cause, the place and what to do about it."""
    return "\n".join(part for part in (message, span and span.render(), remedy) if part)


class CompileError(Exception):
    """A kernel, an entry, a shader or a program cannot be compiled. The text shows the line and a remedy."""

    def __init__(self, message: str, span: Span | None = None, remedy: str | None = None) -> None:
        super().__init__(message, span, remedy)
        self.message = message
        """The cause, without the place or the remedy."""
        self.span = span
        """The place in your source, which has a `file`, a `line` and a `column`, or None if it is not known.
        """
        self.remedy = remedy
        """What to do about the error, or None."""

    def __str__(self) -> str:
        return describe(self.message, self.span, self.remedy)


class RaceError(CompileError):
    """A loop that must run in parallel, such as one over `td.parallel`, cannot be proved free of races."""


class CapacityError(MemoryError):
    """An array outgrew the room that it was given. The runtime catches this, and repeats the call."""


class CutGraph(ValueError, RuntimeError):
    """A recording would lose the backward graph of a tensor."""


class SequentialWarning(UserWarning):
    """A loop cannot be proved free of races, so it runs in order, on the CPU tier."""


class RecordingWarning(UserWarning):
    """A program reads something that cannot be compared, such as a clock, so every call records it anew."""


class TierError(RuntimeError):
    """Every tier that was allowed has declined a call. The text gives each tier's reason."""

    def __init__(self, subject: str, reasons: Mapping[str, str], remedy: str | None = None) -> None:
        lines = "".join(f"\n  {tier}: {reason}" for tier, reason in reasons.items())
        self._remedy = remedy or (
            "Remove the cause, or allow another tier with td.configure(prefer=...) or TREADLE_PREFER."
        )
        super().__init__(f"no tier can run {subject}:{lines}\n{self._remedy}")
        self._subject = subject
        self.reasons = dict(reasons)
        """A dict with each tier's reason for declining, by the tier's name."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._subject, self.reasons, self._remedy)


class DeviceError(RuntimeError):
    """The device was lost, or its driver cut a loop short."""


class ArtifactError(ValueError):
    """A saved plan is damaged or has another revision of the format, or a plan cannot be saved to a file."""


class Declined(Exception):
    """A tier cannot take a call. The text is its reason. Users meet it only inside a `TierError`."""
