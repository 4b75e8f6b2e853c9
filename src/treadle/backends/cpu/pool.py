"""The threads that share parallel loops. They live in native code and never take the GIL again."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import ctypes
import functools
import os
import struct
import threading
from contextlib import suppress

from treadle.backends.cpu import jit, layouts

_HANDLER_NOW = functools.partial(_signal.getsignal, _signal.SIGINT)
"""Native code calls it to learn what Ctrl-C would do. It runs no bytecode, and so no handler."""
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)


def _source() -> tuple[str, list[str]]:
    from treadle.backends.cpu.emit import pool

    return pool.source(jit.host().triple, jit.host().machine)


class ThreadPool:
    """Workers that share a loop's chunks. The caller runs any that none claims, so it never needs them."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self.launch, self.poll, self._work = jit.resident_code(
            _source, "treadle_launch", "treadle_poll", "treadle_work"
        )
        self._memory = layouts.aligned(layouts.SEAT_LOCK + threads * layouts.POOL_LINE)
        self.address = ctypes.addressof(self._memory)
        # Workers use this memory until the process ends, even while the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """Makes it a pool with no workers yet, which is also what a forked child has."""
        self.started = False
        self._starting = _thread.allocate_lock()
        ctypes.memset(self.address, 0, len(self._memory))
        watch = id(_HANDLER_NOW), id(_signal.default_int_handler), threading.main_thread().ident
        struct.pack_into("=QQQi", self._memory, layouts.HANDLER_NOW, *watch, self._threads)
        for seat in range(layouts.SEAT_LOCK, len(self._memory), layouts.POOL_LINE):
            # CPython's own locks work on every platform, and need no GIL.
            if (lock := _new_lock()) is None:
                raise MemoryError("there is no memory for the CPU tier's thread pool")
            _acquire(lock, 0)
            struct.pack_into("=Q", self._memory, seat, lock)

    def start(self) -> None:
        if not self._starting.acquire(blocking=False):
            return
        self.started = True
        struct.pack_into("=Q", self._memory, layouts.STARTED, 1)
        work = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32)(self._work)
        # Python refuses new threads at exit and at the system's limit. The others then do their share.
        with suppress(RuntimeError):
            for worker in range(1, self._threads):
                _thread.start_new_thread(work, (self.address, worker))


pool_of = functools.cache(ThreadPool)
