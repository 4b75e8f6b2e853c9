"""The one thread on which a GL context is current."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class GlThread:
    """Runs jobs in order. It is a daemon, since an executor's threads are gone before `atexit` waits."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="treadle-webgl2", daemon=True).start()

    @property
    def backlog(self) -> int:
        return self._jobs.qsize()

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job

    def call(self, work: Callable[[], T]) -> T:
        """Waits for the job. Ctrl-C ends the wait, and the job still runs before any later one."""
        outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

        def job() -> None:
            try:
                outcomes.put((work(), None))
            except BaseException as error:
                outcomes.put((None, error))

        self._jobs.put(job)
        result: T
        result, error = outcomes.get()
        if error:
            raise error
        return result

    def post(self, job: Callable[[], None]) -> None:
        """Queues a job that cannot fail, and does not wait for it."""
        self._jobs.put(job)

    def stop(self) -> None:
        self._jobs.put(None)
