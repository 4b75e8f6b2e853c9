"""Keeps the drivers' state whole against other threads, `fork` and Ctrl-C."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at ten times the cost.
import functools

# Hooks run before a fork in reverse order. Libraries log under `LOCK`, so logging's lock must be taken later.
import logging  # noqa: F401
import os
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

LOCK = threading.RLock()
"""Held during every call. A fork waits for it, so that the child inherits no call that is half done."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)

_postponed: list[Any] = []


def _postpone(*details: Any) -> None:
    _postponed[:] = details


def uninterrupted(step: Callable[P, T]) -> Callable[P, T]:
    """Holds Ctrl-C back until the step has ended. It suits one that never waits and must not stop halfway."""

    @functools.wraps(step)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        handler = _signal.getsignal(_signal.SIGINT)
        if handler is _postpone or not callable(handler):
            return step(*args, **kwargs)
        try:
            _signal.signal(_signal.SIGINT, _postpone)
        except ValueError:
            handler = None  # Only the main thread is ever interrupted.
        try:
            return step(*args, **kwargs)
        finally:
            if handler:
                _signal.signal(_signal.SIGINT, handler)
                if _postponed:
                    details, _postponed[:] = _postponed[:], ()
                    handler(*details)

    return guarded
