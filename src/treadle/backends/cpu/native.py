"""Machine code as plain data, and as a loaded function that one foreign call runs."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from treadle import ir
from treadle.backends.base import Gate, GatedArgument
from treadle.backends.cpu import jit, layouts
from treadle.backends.cpu.layouts import ARGUMENTS, NEXT_LOOK, FrameLayout, GateHead
from treadle.backends.cpu.pool import pool_of
from treadle.backends.host import thread_count

_Entry = ctypes.CFUNCTYPE(None)
_loaded: WeakValueDictionary[tuple[NativeCode, int], NativeFunction] = WeakValueDictionary()


class NativeCode(NamedTuple):
    objects: tuple[bytes, ...]
    layout: FrameLayout
    uses: tuple[int, ...] = ()


def load(code: NativeCode) -> NativeFunction:
    """Loads machine code. Equal code is loaded once, for as long as anything holds it."""
    key = code, thread_count()
    return _loaded.get(key) or _loaded.setdefault(key, NativeFunction(*key))


class NativeFunction:
    """Loaded machine code. It has one frame, so two threads must not run it at once."""

    def __init__(self, code: NativeCode, threads: int) -> None:
        layout = code.layout
        self._engine, (address,) = jit.load(code.objects, [layouts.ENTRY])
        # With no declared argument types, ctypes passes a prepared argument on without converting it.
        self._entry = _Entry(address)
        self._frame = layouts.aligned(layout.frame_bytes, below=layout.loop_bytes)
        self._frame_argument = ctypes.byref(self._frame)
        inputs = struct.Struct(layout.inputs.replace("=", f"={ARGUMENTS - NEXT_LOOK}x"))
        self._pack, self._inputs = inputs.pack_into, inputs
        self._unpack = struct.Struct(layout.outputs).unpack_from
        self._outputs_at = NEXT_LOOK + inputs.size
        self._fault_data = layout.fault_data
        self._is_fused = len(layout.fault_data) > 1

        threads = threads if layout.parallel else 1
        self._pool = pool_of(threads) if threads > 1 else None
        watcher = self._pool or (pool_of(1) if layout.polls else None)
        self._scratch = layouts.aligned(threads * layout.scratch_bytes)
        pool = (watcher.address, watcher.launch, watcher.poll) if watcher else (0, 0, 0)
        scratch = ctypes.addressof(self._scratch), layout.scratch_bytes
        struct.pack_into("=QQQi4xQQ", self._frame, layouts.POOL, *pool, threads, *scratch)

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

    def outcome(self) -> tuple[Any, ...]:
        """Gives what `run` would have, after a run through a gate."""
        return self._with_numbers(self._unpack(self._frame, self._outputs_at))

    def gate(self, arguments: Sequence[GatedArgument], passed: Sequence[Any]) -> Gate:
        from treadle.backends.cpu.gates import new_gate

        frame, template = (
            ctypes.addressof(self._frame),
            ctypes.create_string_buffer(self._inputs.pack(*passed)),
        )
        head = {
            GateHead.ENTRY: ctypes.cast(self._entry, ctypes.c_void_p).value or 0,
            GateHead.FRAME: frame,
            GateHead.INPUTS: frame + NEXT_LOOK,
            GateHead.TEMPLATE: ctypes.addressof(template),
            GateHead.INPUT_BYTES: self._inputs.size,
            GateHead.FAULT: frame + self._outputs_at,
            # In a forked child, `run` must first start the workers anew. With no pool any word but 0 will do.
            GateHead.IS_READY: self._pool.address + layouts.STARTED
            if self._pool
            else frame + layouts.THREADS,
        }
        return Gate(new_gate(head, frame + ARGUMENTS, arguments, (self, template)), self.outcome)

    def _with_numbers(self, outcome: tuple[Any, ...]) -> tuple[Any, ...]:
        pairs = zip(outcome, self._fault_data, strict=False)
        faults = [code and ir.Fault(code, self._frame[start:end]) for code, (start, end) in pairs]
        return (*faults, *outcome[len(faults) :])
