"""The native half of a gate: one function for all of them, which CPython calls as a built-in."""

from __future__ import annotations

import ctypes

from treadle import ir
from treadle.backends.cpu.emit.frames import FrameWriter
from treadle.backends.cpu.emit.module import LlvmModule
from treadle.backends.cpu.layouts import SLOT, GateHead, GateRow, Machine
from treadle.backends.llvm.instructions import Term, constant

_WORD = ctypes.sizeof(ctypes.c_void_p)
_TYPE = object.__basicsize__ - _WORD
_DATA, _RANK, _SHAPE, _, _, _DTYPE, _FLAGS = (object.__basicsize__ + at * _WORD for at in range(7))
"""Where NumPy's C interface has these fields of an array."""
_TABLE = bytes.__basicsize__ - 1
_FINITE = 3e38
"""A float of a larger size is left to Python, which knows whether its parameter can hold it."""


def source(machine: Machine) -> tuple[str, list[str]]:
    """Returns its LLVM IR, and the names of CPython's functions that it calls."""
    module = LlvmModule(ir.Function("gate", (), (), []), machine, frozenset())
    text = _GateCode(module).function()
    return f"{text}\n{module.text()}", [name for name in module.declarations if "Py" in name]


class _GateCode(FrameWriter):
    def __init__(self, module: LlvmModule) -> None:
        super().__init__(module)
        self._head, self._refused = self.advance("%self", _TABLE), self.label()

    def _field(self, record: str, field: int) -> Term:
        return self.load(self.advance(record, field * SLOT), ir.I64)

    def _pointer(self, record: str, field: int = 0) -> str:
        return self.name(f"load ptr, ptr {self.advance(record, field * SLOT)}")

    def _require(self, name: str, left: Term, right: Term | float) -> None:
        self.jump_unless(self.op(name, left, right), self._refused)

    def _row(self, at: Term) -> str:
        return self.advance(self.advance(self._head, len(GateHead) * SLOT), at, len(GateRow) * SLOT)

    def function(self) -> str:
        head = self._head
        count = self.op("cast", self._field(head, GateHead.ARGUMENTS), type=ir.I32)
        self._require("eq", Term("%count", ir.I64), self._field(head, GateHead.ARGUMENTS))
        self._require("ne", self.load(self._pointer(head, GateHead.IS_READY), ir.I64), 0)
        ends = (f"ptr {self._pointer(head, each)}" for each in (GateHead.INPUTS, GateHead.TEMPLATE))
        size = self._field(head, GateHead.INPUT_BYTES)
        self.do(self.intrinsic("memcpy.p0.p0.i64", "void", *ends, size, constant(ir.BOOL, False)))
        with self.count(0, count) as at:
            self._take(at)
        state = self.name(self.call("PyEval_SaveThread", "ptr"))
        self.do(f"call void {self._pointer(head, GateHead.ENTRY)}(ptr {self._pointer(head, GateHead.FRAME)})")
        self.do(self.call("PyEval_RestoreThread", "void", f"ptr {state}"))
        is_sound = self.op("eq", self.load(self._pointer(head, GateHead.FAULT), ir.U32), 0)
        long = ir.I64 if ctypes.sizeof(ctypes.c_long) == 8 else ir.I32
        self._give(self.name(self.call("PyBool_FromLong", "ptr", self.op("cast", is_sound, type=long))))
        self.start(self._refused)
        self.do(self.call("Py_IncRef", "void", f"ptr {(none := self._pointer(head, GateHead.NONE))}"))
        self._give(none)
        text = self.define("ptr %self, ptr %arguments, i64 %count").replace("ret void", "unreachable")
        return f"define ptr @treadle_gate{text}"

    def _give(self, result: str) -> None:
        self.do(f"ret ptr {result}")
        self._lines.append(f"{self.label()}:")

    def _take(self, at: Term) -> None:
        row, given = self._row(at), self._pointer(self.advance("%arguments", at, _WORD))
        self._require("eq", self.load(self.advance(given, _TYPE), ir.I64), self._field(row, GateRow.CLASS))
        place, kind = self._pointer(row, GateRow.PLACE), self._field(row, GateRow.KIND)
        with self.when(self.op("eq", kind, ord("a"))):
            self.store(place, self._array(at, row, given))
        with self.when(self.op("eq", kind, ord("f"))):
            number = self.term(self.call("PyFloat_AsDouble", "double", f"ptr {given}"), ir.F64)
            self._require("lt", self.op("abs", number), _FINITE)
            self.store(place, number)
        with self.when(self.op("eq", kind, ord("i"))):
            overflow = self.cell(ir.I32)
            call = self.call("PyLong_AsLongLongAndOverflow", "i64", f"ptr {given}", f"ptr {overflow.pointer}")
            self.store(place, number := self.term(call, ir.I64))
            self._require("eq", self.get(overflow), 0)
            self._require("le", self._field(row, GateRow.LOWEST), number)
            self._require("le", number, self._field(row, GateRow.HIGHEST))

    def _array(self, at: Term, row: str, array: str) -> Term:
        """Gives its address."""

        def own(offset: int, type: ir.ScalarType) -> Term:
            return self.op("cast", self.load(self.advance(array, offset), type), type=ir.I64)

        flags, rank = self._field(row, GateRow.FLAGS), self._field(row, GateRow.RANK)
        self._require("eq", own(_DTYPE, ir.I64), self._field(row, GateRow.DTYPE))
        self._require("eq", self.op("and", own(_FLAGS, ir.I32), flags), flags)
        self._require("eq", own(_RANK, ir.I32), rank)
        shapes = self._pointer(self.advance(array, _SHAPE)), self._pointer(row, GateRow.SHAPE)
        with self.count(0, self.op("cast", rank, type=ir.I32)) as axis:
            ours, theirs = (self.load(self.advance(each, axis, SLOT), ir.I64) for each in shapes)
            self._require("eq", ours, theirs)
        start = own(_DATA, ir.I64)
        end = self.op("add", start, self._field(row, GateRow.BYTES))
        with self.count(0, at) as earlier:
            other = self._row(earlier)
            writes = self.op("or", self._field(row, GateRow.WRITES), self._field(other, GateRow.WRITES))
            with self.when(
                self.op(
                    "and", self.op("ne", writes, 0), self.op("eq", self._field(other, GateRow.KIND), ord("a"))
                )
            ):
                first = self.load(self._pointer(other, GateRow.PLACE), ir.I64)
                last = self.op("add", first, self._field(other, GateRow.BYTES))
                self.jump_unless(
                    self.op("or", self.op("le", end, first), self.op("le", last, start)), self._refused
                )
        return start
