"""Where one LLVM function finds the IR's values and buffers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from treadle import ir
from treadle.backends.cpu.emit.code import Term, constant
from treadle.backends.cpu.emit.estimates import divide_by_root
from treadle.backends.cpu.emit.module import Module
from treadle.backends.cpu.emit.operations import Builder
from treadle.backends.cpu.layouts import SCRATCH, SCRATCH_STRIDE, SLOT

STACK_BYTES = 64 << 10
"""How much of a thread's stack one function's local buffers may take. The rest go in scratch memory."""


def local_bytes(buffer: ir.Buffer) -> int:
    return buffer.itemsize * math.prod(int(ir.number_of(extent) or 0) for extent in buffer.shape)


class Scope(Builder):
    """A parallel loop's function reads what it does not define from the frame, where its caller puts it."""

    def __init__(self, module: Module, lanes: int = 1, private: set[ir.Buffer] | None = None) -> None:
        super().__init__(module)
        self.lanes = lanes
        self.terms: dict[ir.Value, Term] = {}
        self.bases: dict[ir.Buffer, str] = {}
        self.captures: dict[ir.Value | ir.Buffer, int] = {}
        """What the caller must put in the frame, and where."""
        self._private = private
        self._stack_left = STACK_BYTES

    def value(self, value: ir.Value) -> Term:
        if value not in self.terms:
            self.terms[value] = self._from_outside(value)
        return self.terms[value]

    def values(self, values: Iterable[ir.Value]) -> list[Term]:
        return [self.value(value) for value in values]

    def _from_outside(self, value: ir.Value) -> Term:
        if isinstance(value, ir.Const):
            number = constant(value.type, value.value)
            if value.type.is_float and value is ir.const(value.type, -0.0):
                # LLVM 15 makes `-0.0 if x < 0.0 else x` the processor's maximum, as if the zeros were one.
                with self.prologue():
                    return self._call("arithmetic.fence", number)
            return number
        if not isinstance(value, ir.Param):
            return self.frame_number(self._capture(value), value.type)
        # The host passes every float as an f64.
        passed = self.frame_number(
            self.module.arguments[value], ir.F64 if value.type.is_float else value.type
        )
        with self.prologue():
            return self.convert("fptrunc", passed, ir.F32) if value.type is ir.F32 else passed

    def _capture(self, thing: ir.Value | ir.Buffer) -> int:
        assert self._private is not None, f"{thing!r} is used where it is not defined"
        self.captures[thing] = self.module.reserve(SLOT)
        return self.captures[thing]

    def place(self, before: ir.Statement | None) -> None:
        """Emits the operations that are scheduled before a statement."""
        for operation in self.module.placed.get(before, ()):
            estimated = divide_by_root(self, operation, self.value)
            self.terms[operation] = estimated or self._operation(operation, self.values(operation.args))

    def evaluate(self, values: Iterable[ir.Value], given: Mapping[ir.Value, Term]) -> list[Term]:
        """Emits, here and now, operations that have no place in the schedule."""
        wanted = list(values)
        known = dict(given)
        for value in ir.postorder(wanted, given):
            if isinstance(value, ir.Op):
                known[value] = self._operation(value, [known[arg] for arg in value.args])
            else:
                known[value] = self.value(value)
        return [known[value] for value in wanted]

    def _operation(self, operation: ir.Op, args: list[Term]) -> Term:
        return self.op(operation.name, *args, type=operation.type, fast=operation.fast)

    def is_private(self, buffer: ir.Buffer) -> bool:
        return buffer.space != "storage" and (self._private is None or buffer in self._private)

    def base(self, buffer: ir.Buffer) -> str:
        if buffer not in self.bases:
            if buffer.space == "storage":
                self.bases[buffer] = self.frame_pointer(self.module.arguments[buffer])
            elif self.is_private(buffer):
                self.bases[buffer] = self.allocate(local_bytes(buffer) * self.lanes)
            else:
                self.bases[buffer] = self.frame_pointer(self._capture(buffer))
        return self.bases[buffer]

    def allocate(self, size: int) -> str:
        if size > self._stack_left:
            return self.scratch(size)
        self._stack_left -= size
        return self.stack(size)

    def scratch(self, size: int) -> str:
        """Memory that belongs to the thread that runs this function."""
        with self.prologue():
            worker = self.op("cast", Term("%worker", ir.I32), type=ir.I64)
            start = self.op("mul", worker, self.frame_number(SCRATCH_STRIDE, ir.I64))
            offset = self.op("add", start, self.module.reserve_scratch(size))
            return self.advance(self.frame_pointer(SCRATCH), offset)
