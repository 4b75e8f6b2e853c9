"""A legalised function as native code that one foreign call runs."""

from __future__ import annotations

import ctypes
import struct
import sys
from typing import Any

import numpy as np

from treadle import ir
from treadle.backends.cpu import jit
from treadle.backends.cpu.emit import Machine, emit
from treadle.backends.cpu.emit.function import ENTRY
from treadle.backends.cpu.emit.module import (
    ARGUMENTS,
    CACHE_LINE,
    LAUNCH,
    NEXT_LOOK,
    POLL,
    POOL,
    SCRATCH,
    SCRATCH_STRIDE,
    THREADS,
)
from treadle.backends.cpu.pool import pool_of
from treadle.backends.cpu.threads import thread_count

Loops = frozenset[ir.Statement]
_Entry = ctypes.CFUNCTYPE(None)


class Executable:
    """It keeps one frame, so two threads must not run the same one at once."""

    def __init__(
        self, function: ir.Function, machine: Machine, threads: int, unpolled: Loops = frozenset()
    ) -> None:
        emitted = emit(function, machine, unpolled)
        self.source = emitted.text
        self._library = jit.Library(emitted.text, _effort(function))
        # With no declared argument types, ctypes passes a prepared argument on without converting it.
        self._entry = _Entry(self._library.address(ENTRY))
        self._frame = ctypes.create_string_buffer(emitted.frame_bytes)
        self._frame_argument = ctypes.byref(self._frame)
        inputs = struct.Struct(emitted.inputs.replace("=", f"={ARGUMENTS - NEXT_LOOK}x"))
        self._pack = inputs.pack_into
        self._unpack = struct.Struct(emitted.outputs).unpack_from
        self._outputs_at = NEXT_LOOK + inputs.size
        self._fault_data = emitted.fault_data
        self._is_fused = function.calls > 1

        threads = threads if emitted.parallel else 1
        self._pool = pool_of(threads) if threads > 1 else None
        watcher = self._pool or (pool_of(1) if emitted.polls else None)
        self._scratch = np.empty(threads * emitted.scratch_bytes + CACHE_LINE, np.uint8)
        scratch = address_of(self._scratch)
        fixed = {SCRATCH: scratch + -scratch % CACHE_LINE, SCRATCH_STRIDE: emitted.scratch_bytes}
        if watcher:
            fixed |= {POOL: watcher.address, LAUNCH: watcher.launch, POLL: watcher.poll}
        for offset, number in fixed.items():
            struct.pack_into("=Q", self._frame, offset, number)
        struct.pack_into("=i", self._frame, THREADS, threads)

    def run(self, *arguments: Any) -> tuple[Any, ...]:
        """Takes an address for each buffer, then the parameters. Gives each call's fault, then the results.

        A fault is 0, or an `ir.Fault`.
        """
        pool = self._pool
        if pool is not None and not pool.started:
            pool.start()
        frame = self._frame
        self._pack(frame, NEXT_LOOK, *arguments)
        self._entry(self._frame_argument)
        outcome = self._unpack(frame, self._outputs_at)
        return self._with_numbers(outcome) if outcome[0] or self._is_fused else outcome

    def _with_numbers(self, outcome: tuple[Any, ...]) -> tuple[Any, ...]:
        pairs = zip(outcome, self._fault_data, strict=False)
        faults = [code and ir.Fault(code, self._frame.raw[place]) for code, place in pairs]
        return (*faults, *outcome[len(faults) :])


def _effort(function: ir.Function) -> jit.Effort:
    has_loop = any(isinstance(statement, (ir.For, ir.Loop)) for statement in ir.walk(function.body))
    return jit.Effort.THOROUGH if has_loop else jit.Effort.QUICK


def compile_function(function: ir.Function, unpolled: Loops = frozenset()) -> Executable:
    return Executable(function, jit.host().machine, thread_count(), unpolled)


def source_of(function: ir.Function, unpolled: Loops = frozenset()) -> str:
    return emit(function, jit.host().machine, unpolled).text


def describe() -> str:
    host, threads = jit.host(), thread_count()
    return f"{host.cpu}, {host.machine.lanes} lanes, {threads} thread{'s' * (threads != 1)}"


# NumPy's C interface fixes the data pointer as the first field after an array's object header. Reading it
# through one view of the address space, as words, makes no object on the way.
WORD = ctypes.sizeof(ctypes.c_size_t)
_DATA_FIELD = object.__basicsize__
WORDS = (ctypes.c_size_t * (sys.maxsize // WORD)).from_address(_DATA_FIELD)


def address_of(array: np.ndarray[Any, Any]) -> int:
    """Where the first element is. The array may be read-only."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"only a NumPy array has an address, not a {type(array).__name__}")
    address: int = WORDS[id(array) // WORD]
    return address
