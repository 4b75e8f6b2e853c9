"""The threads that share parallel loops. They live in native code and never take the GIL again."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import ctypes
import functools
import os
import threading
from contextlib import suppress

from treadle import cache
from treadle.backends.cpu import jit
from treadle.backends.cpu.layouts import POOL_LINE, PoolHeader, Seat

_HANDLER_NOW = functools.partial(_signal.getsignal, _signal.SIGINT)
"""Native code calls it to learn what Ctrl-C would do. It runs no bytecode, and so no handler."""


@functools.cache
def _library() -> jit.Library:
    """The native half of every pool."""
    key = ("thread pool", jit.identity())
    compiled = cache.fetch(key)
    if compiled is None:
        from treadle.backends.cpu.emit import pool, watch

        compiled = jit.object_code(pool.source(jit.host().triple), jit.Effort.NONE), watch.IMPORTS
        cache.put(key, compiled)
    code, imports = compiled
    return jit.Library([code], {name: _python_function(name) for name in imports})


def _python_function(name: str) -> int | None:
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value


def _held_lock() -> int:
    """One of CPython's own locks, which work on every platform and need no GIL."""
    allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
    acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
        ("PyThread_acquire_lock", ctypes.pythonapi)
    )
    lock: int | None = allocate()
    if lock is None:
        raise MemoryError("there is no memory for the CPU tier's thread pool")
    acquire(lock, 0)
    return lock


class Pool:
    """The caller of a loop runs any chunk that no worker claims, so it never depends on one."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.started = False
        self._library = _library()
        self.launch = self._library.address("treadle_launch")
        self.poll = self._library.address("treadle_poll")
        work = self._library.address("treadle_work")
        self._work = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32)(work)
        self._size = ctypes.sizeof(PoolHeader) + threads * ctypes.sizeof(Seat)
        self._memory = ctypes.create_string_buffer(self._size + POOL_LINE)
        self.address = ctypes.addressof(self._memory) + -ctypes.addressof(self._memory) % POOL_LINE
        # Workers use this code and memory until the process ends, even while the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """Makes it a pool with no workers yet, which is also what a forked child has."""
        self.started = False
        self._starting = _thread.allocate_lock()
        ctypes.memset(self.address, 0, self._size)
        header = PoolHeader.from_address(self.address)
        header.acquire = _python_function("PyThread_acquire_lock_timed")
        header.release = _python_function("PyThread_release_lock")
        header.threads, header.main_thread = self.threads, threading.main_thread().ident
        header.handler_now, header.raising_handler = id(_HANDLER_NOW), id(_signal.default_int_handler)
        for seat in (Seat * self.threads).from_address(self.address + ctypes.sizeof(PoolHeader)):
            seat.lock = _held_lock()

    def start(self) -> None:
        if not self._starting.acquire(blocking=False):
            return
        self.started = True
        # Python refuses new threads at exit and at the system's limit. The others then do their share.
        with suppress(RuntimeError):
            for worker in range(1, self.threads):
                _thread.start_new_thread(self._work, (self.address, worker))


@functools.cache
def pool_of(threads: int) -> Pool:
    return Pool(threads)
