"""The native half of the thread pool, and the watch that lets Ctrl-C end a long call.

A loop's chunks are dealt out in one run of neighbours for each thread, so that a thread meets the same
data in loop after loop. A thread that has finished its own run takes from the others'.

Nothing here relies on x86's strong memory ordering, which ARM lacks:

- The caller writes a job and its data, and then releases each `SEAT_UNCLAIMED`. A thread reads them only
  after it has claimed a chunk by acquiring one of those, and the job cannot end until it reports that chunk.
- A thread reports its chunks by a releasing subtraction from `UNFINISHED`. The subtractions form one release
  sequence, so a caller that acquires 0 there sees every chunk's stores, and may reuse the job's fields.
- A sleeper sets its `SEAT_ASLEEP` and then looks for news. A waker writes the news and then looks at
  `SEAT_ASLEEP`. All four are sequentially consistent, so at least one thread sees what the other wrote.
- The other atomics of a loop can thus be relaxed: within a job they publish no other memory. The exceptions
  are the locks of a fault record and of an exact scatter's digits, which acquire and release.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable

from treadle import ir
from treadle.backends.cpu import layouts
from treadle.backends.cpu.emit.frames import FrameWriter
from treadle.backends.cpu.emit.module import LlvmModule
from treadle.backends.cpu.layouts import Machine
from treadle.backends.llvm.instructions import Term, constant, spell

_SPINS = 4000
"""How often a thread looks for news before it sleeps: some tens of microseconds to a few hundred."""
_NAP_MICROSECONDS = 20_000
"""How long a waiting caller sleeps before it polls for Ctrl-C. The last worker wakes it sooner, since no
timeout is short enough for that: Windows rounds one up to its timer's tick, which may be 15.6 ms."""
_FIRST_LOOK, _BETWEEN_LOOKS = 4 * 10**8, 10**8
"""The nanoseconds before the first look for Ctrl-C, and between later ones."""
_WORKER, _CHUNKS = Term("%worker", ir.I32), Term("%chunks", ir.I32)
_OFF, _ON = constant(ir.I32, 0), constant(ir.I32, 1)
_CALLER = constant(ir.I32, 0)
_FOREVER = -1


def source(triple: str, machine: Machine) -> tuple[str, list[str]]:
    """Returns the pool's LLVM IR, and the names of CPython's functions that it calls."""
    module = LlvmModule(ir.Function("pool", (), (), []), machine, frozenset())
    functions = []
    for header, parameters, body in [
        (f"{machine.poll_convention} void @treadle_poll", "ptr %frame, i32 %worker", _PoolCode.watch),
        ("internal void @drain", "i32 %worker", _PoolCode.drain),
        ("void @treadle_work", "i32 %worker", _PoolCode.work),
        ("void @treadle_launch", "ptr %task, ptr %frame, i32 %chunks", _PoolCode.launch),
    ]:
        body(code := _PoolCode(module, triple))
        code.start(code.done)
        functions.append(f"define {header}{code.define(f'ptr %pool, {parameters}')}")
    return "\n".join([*functions, module.text()]), [name for name in module.declarations if "Py" in name]


class _PoolCode(FrameWriter):
    """Builds one of the pool's functions, whose first argument is `%pool`."""

    def __init__(self, module: LlvmModule, triple: str) -> None:
        super().__init__(module)
        self._triple = triple
        self.done = self.label()

    def _field(self, offset: int, seat: Term | int = 0) -> str:
        return self.advance(self.advance("%pool", offset), seat, layouts.POOL_LINE)

    def _pointer(self, offset: int, seat: Term | int = 0) -> str:
        return self.name(f"load ptr, ptr {self._field(offset, seat)}")

    def _python(self, result: ir.ScalarType, name: str, *arguments: Term | str) -> Term:
        return self.term(self.call(name, spell(result), *arguments), result)

    def _poll(self, frame: str, worker: Term) -> None:
        self.do(
            f"call {self.module.machine.poll_convention} void @treadle_poll(ptr %pool, ptr {frame}, {worker})"
        )

    def _pause(self) -> None:
        """Hints to the processor that the thread is spinning."""
        if self._triple.startswith("x86_64"):
            self.do(self.intrinsic("x86.sse2.pause", "void"))
        elif self._triple.startswith(("aarch64", "arm64")):
            self.do(self.intrinsic("aarch64.isb", "void", "i32 15"))

    def _acquire(self, seat: Term, microseconds: int) -> Term:
        lock = f"ptr {self._pointer(layouts.SEAT_LOCK, seat)}"
        return self._python(ir.I32, "PyThread_acquire_lock_timed", lock, f"i64 {microseconds}", _OFF)

    def _sleep(self, seat: Term, has_no_news: Callable[[], Term], microseconds: int = _FOREVER) -> None:
        """Sleeps until it is woken or the time is up, unless there is news. It may be woken with none."""
        asleep, awake = self._field(layouts.SEAT_ASLEEP, seat), self.label()
        self.store_atomic(asleep, _ON, "seq_cst")
        with self.when(has_no_news()):
            self.jump_unless(self.op("eq", self._acquire(seat, microseconds), 0), awake)
        with self.when(self.op("eq", self.update("xchg", asleep, _OFF, "seq_cst"), 0)):
            # A waker came first. Its release must be taken now, or it would end a later sleep.
            self._acquire(seat, _FOREVER)
        self.start(awake)

    def _wake(self, seat: Term) -> None:
        """Wakes a thread if it sleeps. Whoever clears another's `SEAT_ASLEEP` releases its lock once."""
        asleep = self._field(layouts.SEAT_ASLEEP, seat)
        with (
            self.when(self.op("ne", self.load_atomic(asleep, ir.I32, "seq_cst"), 0)),
            self.when(self.op("ne", self.update("xchg", asleep, _OFF, "seq_cst"), 0)),
        ):
            lock = self._pointer(layouts.SEAT_LOCK, seat)
            self.do(self.call("PyThread_release_lock", "void", f"ptr {lock}"))

    def drain(self) -> None:
        """Runs chunks until none is left to claim, starting with the thread's own."""
        # If this is an earlier job's number, a worker only misses some chunks, which the caller then runs.
        threads = self.load_atomic(self._field(layouts.SEATED), ir.I32)
        self.jump_unless(self.op("lt", _WORKER, threads), self.done)
        with self.count(0, threads) as visit:
            owner = self.op("rem", self.op("add", _WORKER, visit), threads)
            unclaimed, ran = self._field(layouts.SEAT_UNCLAIMED, owner), self.cell_of(_OFF)
            with self.repeat() as spent:
                self.jump_unless(self.op("lt", 0, self.load_atomic(unclaimed, ir.I32)), spent)
                left = self.update("sub", unclaimed, _ON, "acquire")
                self.jump_unless(self.op("lt", 0, left), spent)
                chunk = self.op("sub", self.load(self._field(layouts.SEAT_END, owner), ir.I32), left)
                self._poll(frame := self._pointer(layouts.JOB_FRAME), _WORKER)
                next_look = self.load_atomic(self.advance(frame, layouts.NEXT_LOOK), ir.I64)
                with self.when(self.op("le", 0, next_look)):
                    self.do(f"call void {self._pointer(layouts.JOB_TASK)}(ptr {frame}, {chunk}, {_WORKER})")
                self.set(ran, self.op("add", self.get(ran), 1))
            with self.when(self.op("ne", self.get(ran), 0)):
                before = self.update("sub", self._field(layouts.UNFINISHED), self.get(ran), "seq_cst")
                with self.when(self.op("eq", before, self.get(ran))):
                    self._wake(_CALLER)

    def work(self) -> None:
        """A worker's whole life."""
        generation = self._field(layouts.GENERATION)
        with self.repeat():
            served, news = self.load_atomic(generation, ir.I32, "acquire"), self.label()
            self.do(f"call void @drain(ptr %pool, {_WORKER})")
            with self.count(0, _SPINS):
                self.jump_unless(self.op("eq", self.load_atomic(generation, ir.I32), served), news)
                self._pause()
            self._sleep(
                _WORKER, lambda: self.op("eq", self.load_atomic(generation, ir.I32, "seq_cst"), served)
            )
            self.start(news)

    def launch(self) -> None:
        """Runs every chunk of a task, alone if another thread has the pool."""
        busy, unfinished = self._field(layouts.BUSY), self._field(layouts.UNFINISHED)
        with self.when(self.op("ne", self.update("xchg", busy, _ON, "acquire"), 0)):
            with self.count(0, _CHUNKS) as chunk:
                self.do(f"call void %task(ptr %frame, {chunk}, i32 0)")
            self.jump(self.done)
        self.do(f"store ptr %task, ptr {self._field(layouts.JOB_TASK)}")
        self.do(f"store ptr %frame, ptr {self._field(layouts.JOB_FRAME)}")
        self.store_atomic(unfinished, _CHUNKS)
        self._deal()
        self.do("call void @drain(ptr %pool, i32 0)")

        def is_running() -> Term:
            return self.op("ne", self.load_atomic(unfinished, ir.I32, "seq_cst"), 0)

        spins = self.cell_of(_OFF)
        with self.repeat() as finished:
            self.jump_unless(is_running(), finished)
            self._pause()
            self.set(spins, self.op("min", self.op("add", self.get(spins), 1), _SPINS))
            with self.when(self.op("eq", self.get(spins), _SPINS)):
                self._sleep(_CALLER, is_running, _NAP_MICROSECONDS)
                # A worker may be in a loop that never ends, and only this thread can learn of Ctrl-C.
                self._poll("%frame", _CALLER)
        self.store_atomic(busy, _OFF, "release")

    def _deal(self) -> None:
        """Gives each thread its run of chunks, and wakes no more workers than there are chunks for."""
        threads, start = (
            self.op("min", self.load(self._field(layouts.SEATS), ir.I32), _CHUNKS),
            self.cell_of(_OFF),
        )
        self.store_atomic(self._field(layouts.SEATED), threads)
        with self.count(0, threads) as owner:
            end = self.op("quot", self.op("mul", self.op("add", owner, 1), _CHUNKS), threads)
            self.store(self._field(layouts.SEAT_END, owner), end)
            share = self.op("sub", end, self.get(start))
            self.store_atomic(self._field(layouts.SEAT_UNCLAIMED, owner), share, "release")
            self.set(start, end)
        self.update("add", self._field(layouts.GENERATION), _ON, "seq_cst")
        with self.count(1, threads) as worker:
            self._wake(worker)

    def watch(self) -> None:
        """Sets the frame's `NEXT_LOOK` to -1, which stops every thread, if Ctrl-C is to end the call.

        It runs no signal handler, which might use the arrays that are being written. It only looks whether
        Python's own handler is about to raise `KeyboardInterrupt`.
        """
        next_look = self.in_frame(layouts.NEXT_LOOK)
        due = self.load_atomic(next_look, ir.I64)
        self.jump_unless(self.op("and", self.op("eq", _WORKER, 0), self.op("le", 0, due)), self.done)
        now = self._now()
        with self.when(self.op("eq", due, 0)):
            self.store_atomic(next_look, self.op("add", now, _FIRST_LOOK))
            self.jump(self.done)
        self.jump_unless(self.op("le", due, now), self.done)
        unsigned_long = ir.U64 if ctypes.sizeof(ctypes.c_ulong) == 8 else ir.U32
        thread = self._python(unsigned_long, "PyThread_get_thread_ident")
        main = self.load(self._field(layouts.MAIN_THREAD), ir.U64)
        self.jump_unless(self.op("eq", self.op("cast", thread, type=ir.U64), main), self.done)
        self.store_atomic(next_look, self.op("add", now, _BETWEEN_LOOKS))
        gil = self._python(ir.I32, "PyGILState_Ensure")
        handler_now = self._pointer(layouts.HANDLER_NOW)
        handler = self.name(self.call("PyObject_CallNoArgs", "ptr", f"ptr {handler_now}"))
        self.do(self.call("Py_DecRef", "void", f"ptr {handler}"))
        with (
            self.when(self.term(f"icmp eq ptr {handler}, {self._pointer(layouts.RAISING_HANDLER)}", ir.BOOL)),
            self.when(self.op("ne", self._python(ir.I32, "PyOS_InterruptOccurred"), 0)),
        ):
            self.do(self.call("PyErr_SetInterrupt", "void"))
            self.store_atomic(next_look, constant(ir.I64, -1))
        self.do(self.call("PyGILState_Release", "void", gil))

    def _now(self) -> Term:
        if sys.version_info >= (3, 13):
            self._python(ir.I32, "PyTime_MonotonicRaw", f"ptr {(time := self.cell(ir.I64)).pointer}")
            return self.get(time)
        return self._python(ir.I64, "_PyTime_GetMonotonicClock")
