"""Records a failed check: its site, its iteration and the numbers of its message.

A chunk of a parallel loop keeps its earliest failure on its own stack, and hands that over as it ends. So no
loop holds a call or an atomic for it, and a chunk that does not fail pays one store and one load.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle import ir
from treadle.backends.cpu.emit.emitters import Emitter, TaskEmitter
from treadle.backends.cpu.layouts import FAULT_DATA, FAULT_KEY, FAULT_LOCK
from treadle.backends.llvm.instructions import Term, constant


class Failures:
    """Emits writes to a fault record. They are volatile, to keep it out of the loop's registers."""

    _first = 0
    """The number from which the sites are counted."""

    def __init__(self, code: Emitter) -> None:
        self._code = code

    def _record(self, call: int) -> str:
        return self._code.in_frame(self._code.module.faults[call])

    def _write(self, record: str, offset: int, value: Term) -> None:
        self._code.do(f"store volatile {value}, ptr {self._code.advance(record, offset)}, align 4")

    def _key(self, record: str) -> Term:
        code = self._code
        return code.term(f"load volatile i64, ptr {code.advance(record, FAULT_KEY)}, align 8", ir.U64)

    def note(
        self, call: int, site: ir.Site, values: Sequence[Term], iteration: Term, failing: Term | None
    ) -> None:
        """Records a failure if it is the earliest so far. `failing` masks the lanes, and None means all."""
        code, record = self._code, self._record(call)
        lane: Term | int = 0
        if failing and failing.lanes > 1:
            bits = code.name(f"bitcast {failing} to i{failing.lanes}")
            wide = code.term(f"zext i{failing.lanes} {bits} to i64", ir.U64)
            lane = code.term(code.intrinsic("cttz.i64", "i64", wide, constant(ir.BOOL, False)), ir.U64)
        number = code.op("cast", code.lane(iteration, lane), type=ir.U64)
        key = code.op("sub", ir.U64.highest - (site.rank - self._first << 32), number)
        with code.when(code.op("lt", self._key(record), key)):
            self._write(record, FAULT_KEY, key)
            self._write(record, 0, constant(ir.U32, site.code + self._first))
            offset = FAULT_DATA
            for value in (code.lane(each, lane) for each in values):
                whole = code.op("cast", value, type=ir.U32) if value.type is ir.BOOL else value
                self._write(record, offset, whole)
                offset += whole.type.size


class ChunkFailures(Failures):
    """A chunk's own records. They count sites from the loop's first, so equal loops have equal code."""

    _code: TaskEmitter

    def __init__(self, code: TaskEmitter, loop: ir.Parallel) -> None:
        super().__init__(code)
        checks = (each for each in ir.walk(loop.body) if isinstance(each, ir.Check))
        self._first = min((check.site.rank for check in checks), default=0)
        self._own: dict[int, str] = {}

    def _record(self, call: int) -> str:
        code = self._code
        if call not in self._own:
            with code.prologue():
                self._own[call] = code.name(f"alloca [{code.module.fault_bytes} x i8], align 8")
                self._write(self._own[call], FAULT_KEY, constant(ir.U64, 0))
        return self._own[call]

    def hand_over(self) -> None:
        """Passes the chunk's failures on. Whoever holds the lock waits for nothing, so spinning is safe."""
        code = self._code
        for call, own in self._own.items():
            key = self._key(own)
            with code.when(code.op("ne", key, 0), rarely=True):
                first = code.passed(self._first)
                shared = code.advance("%frame", code.passed(code.module.faults[call]))
                key = code.op("sub", key, code.op("lsh", code.op("cast", first, type=ir.U64), 32))
                lock = code.advance(shared, FAULT_LOCK)
                with code.repeat() as locked:
                    held = code.update("xchg", lock, constant(ir.U32, 1), "acquire")
                    code.jump_unless(code.op("ne", held, 0), locked)
                with code.when(code.op("lt", self._key(shared), key)):
                    self._write(shared, FAULT_KEY, key)
                    for offset in (0, *range(FAULT_DATA, code.module.fault_bytes, 4)):
                        word = code.term(f"load volatile i32, ptr {code.advance(own, offset)}", ir.U32)
                        self._write(shared, offset, word if offset else code.op("sub", word, first))
                code.store_atomic(lock, constant(ir.U32, 0), "release")
