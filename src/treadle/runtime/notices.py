"""Says on a terminal that a compile is taking long, while it is still running.

The compiling thread only lists what it is working on. A second thread samples that list, so it can speak
while LLVM or a driver has the first one. It exists only on a terminal, and ends soon after the compiles do.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from treadle.locks import LOCK, uninterrupted

PATIENCE = 2.0
"""The seconds of waiting after which the notice appears."""
_SAMPLES = 40
"""How many samples are taken in that time."""

PreparationKind = Literal["compile", "driver", "other"]
"""A miss of the cache, the work of a GPU's driver, or what every process repeats, such as a recording."""


@dataclass(eq=False)
class Preparation:
    subject: str
    kind: PreparationKind


class CompileWait:
    """Adds up compiles that follow one another closely, since to the user they are one wait."""

    def __init__(self) -> None:
        self.has_missed_cache = False
        self._balance = 0.0
        """The seconds of preparing less those of anything else, so that occasional compiles never add up."""
        self._in_driver = 0.0
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._named: set[str] = set()

    @property
    def is_over(self) -> bool:
        return self._balance < 0

    def add(self, seconds: float, stack: list[Preparation]) -> str | None:
        """Counts one sample, and returns the notice if it is due."""
        if not stack:
            self._balance = min(self._balance, PATIENCE) - seconds
            return None
        subject = stack[0].subject
        self._balance += seconds
        self._seconds[subject] += seconds
        self._in_driver += seconds * (stack[-1].kind == "driver")
        if self._balance < PATIENCE or not (self.has_missed_cache or self._in_driver > PATIENCE / 2):
            return None
        others = ""
        if not self._named:
            subject = max(self._seconds, key=self._seconds.__getitem__)
            others = " and other functions" * (self._seconds[subject] < PATIENCE * 0.75)
        elif subject in self._named or self._seconds[subject] < PATIENCE:
            return None
        self._named.add(subject)
        return f"Treadle is compiling {subject}{others}. Later calls will reuse the result.\n"


def _is_terminal(stream: Any) -> bool:
    try:
        # Rich replaces the stream while it shows a progress bar, and older versions then deny the terminal.
        return bool(getattr(stream, "rich_proxied_file", stream).isatty())
    except (AttributeError, OSError, ValueError):
        return False


class NoticeSampler(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="treadle-compile-notice", daemon=True)
        self.wait, self.stopping = CompileWait(), threading.Event()

    def run(self) -> None:
        global _sampler
        before = time.monotonic()
        while not self.stopping.wait(PATIENCE / _SAMPLES):
            now = time.monotonic()
            notice, before = self.wait.add(now - before, _stack.copy()), now
            if notice and _is_terminal(stream := sys.stderr):
                with contextlib.suppress(OSError, ValueError):
                    stream.write(notice)
                    stream.flush()
            with _sampler_lock:
                if self.wait.is_over and not _stack and _sampler is self:
                    _sampler = None
                    return


_stack: list[Preparation] = []
_sampler: NoticeSampler | None = None
_sampler_lock = threading.RLock()


@uninterrupted
def _start() -> None:
    global _sampler
    thread = NoticeSampler()
    # Python starts no thread while it exits, and the compile must go on all the same.
    with contextlib.suppress(RuntimeError):
        thread.start()
        _sampler = thread


def stop_sampling() -> None:
    """Ends the sampler, which must not be inside `sys.stderr` when the process forks or exits."""
    global _sampler
    thread, _sampler = _sampler, None
    if thread:
        thread.stopping.set()
        thread.join(1)


def _before_fork() -> None:
    LOCK.acquire()
    stop_sampling()


atexit.register(stop_sampling)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=LOCK.release, after_in_child=LOCK.release)


@contextlib.contextmanager
def preparing(subject: str, kind: PreparationKind = "compile") -> Iterator[None]:
    """Counts the block's time towards a notice, which names the subject of the outermost such block."""
    preparation = Preparation(subject, kind)
    try:
        with _sampler_lock:
            _stack.append(preparation)
            if not _sampler and _is_terminal(sys.stderr):
                _start()
            if (sampler := _sampler) and kind == "compile":
                sampler.wait.has_missed_cache = True
        yield
    finally:
        if preparation in _stack:
            _stack.remove(preparation)
