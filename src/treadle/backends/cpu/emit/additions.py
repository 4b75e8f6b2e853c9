"""Collects an exact scatter's additions, and makes them many at a time in a loop that does nothing else.

Only so short a loop keeps enough cache misses under way. The rest of the body stays in whole vectors. Threads
that share a copy of the digits take turns at it, which is several times as fast as indivisible updates.
"""

from __future__ import annotations

from treadle import ir
from treadle.backends.cpu.emit.emitters import Emitter
from treadle.backends.cpu.emit.module import LlvmModule
from treadle.backends.llvm.instructions import Term, constant

_ROOM, _AHEAD = 2048, 64
_SPARE_BYTES = ir.ReplicatedAtomic.SPARE_BYTES


class AdditionBatch:
    def __init__(self, code: Emitter, model: ir.Atomic, copy: Term) -> None:
        self._code, self._type = code, model.type
        self._indices = code.scratch((_ROOM + code.lanes + _AHEAD) * 4)
        self._values = code.scratch((_ROOM + code.lanes) * self._type.size)
        self._filled = code.cell(ir.I32)
        self._buffer, self._copy = model.buffer, copy
        self._function = _adder(code.module, self._type)

    def add(self, index: Term, value: Term, mask: Term | None) -> None:
        code = self._code
        if mask:
            # A lane that is off adds 0 to the word beside the lock.
            spare = code.op("add", code.op("mul", self._copy, _SPARE_BYTES // self._type.size), 1)
            index, value = code.op("select", mask, index, spare), code.op("select", mask, value, 0)
        start = code.get(self._filled)
        code.store(code.advance(self._indices, start, 4), code.spread(index, code.lanes))
        code.store(code.advance(self._values, start, self._type.size), code.spread(value, code.lanes))
        code.set(self._filled, filled := code.op("add", start, code.lanes))
        with code.when(code.op("le", _ROOM, filled), rarely=True):
            self.hand_over()

    def hand_over(self) -> None:
        code = self._code
        pointers = ", ".join(f"ptr {each}" for each in (code.base(self._buffer), self._indices, self._values))
        lock = code.advance(code.base(self._buffer), self._copy, _SPARE_BYTES)
        code.do(f"call void {self._function}({pointers}, {code.get(self._filled)}, ptr {lock})")
        code.set(self._filled, constant(ir.I32, 0))


def _adder(module: LlvmModule, type: ir.ScalarType) -> str:
    code, count = Emitter(module), Term("%count", ir.I32)

    def word(at: Term) -> str:
        return code.advance("%words", code.load(code.advance("%indices", at, 4), ir.I32), type.size)

    with code.repeat() as end:
        code.jump_unless(code.op("ne", code.update("xchg", "%lock", constant(ir.I32, 1), "acquire"), 0), end)
        with code.repeat() as free:
            code.jump_unless(code.op("ne", code.load_atomic("%lock", ir.I32), 0), free)
    with code.count(0, count) as at:
        ahead, pointer = f"ptr {word(code.op('add', at, _AHEAD))}", word(at)
        code.do(code.intrinsic("prefetch.p0", "void", ahead, "i32 1", "i32 3", "i32 1"))
        value = code.load(code.advance("%values", at, type.size), type)
        code.store(pointer, code.op("add", code.load(pointer, type), value))
    code.store_atomic("%lock", constant(ir.I32, 0), "release")
    parameters = f"ptr %words, ptr %indices, ptr %values, {count}, ptr %lock"
    return module.add_function(code.define(parameters), has_loops=True)
