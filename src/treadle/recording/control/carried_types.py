"""Remembers the types that a recording gave to carried names, so that an eager run can use the same.

A recording sees every path through a loop or branch. An eager run sees one, which may suggest other types.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

from treadle.recording.control.carrying import Typing
from treadle.recording.control.rewriting import ControlSite

Typings = tuple[Typing | None, ...]
RecordedTypes = dict[tuple[ControlSite, str], set[Typings]]

_current: ContextVar[RecordedTypes | None] = ContextVar("treadle_carried_types", default=None)


@contextlib.contextmanager
def using(recorded: RecordedTypes) -> Iterator[None]:
    token = _current.set(recorded)
    try:
        yield
    finally:
        _current.reset(token)


def note_types(site: ControlSite, name: str, typings: Sequence[Typing | None]) -> None:
    if (recorded := _current.get()) is not None:
        recorded.setdefault((site, name), set()).add(tuple(typings))


def recorded_types(site: ControlSite, name: str) -> Typings | None:
    found = (_current.get() or {}).get((site, name), ())
    return next(iter(found)) if len(found) == 1 else None
