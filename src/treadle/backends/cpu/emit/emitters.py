"""Where one LLVM function finds the IR's values and buffers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from treadle import ir
from treadle.backends.cpu.emit.frames import FrameWriter
from treadle.backends.cpu.emit.module import LlvmModule, alias_scope
from treadle.backends.cpu.emit.roots import inverse_root
from treadle.backends.cpu.layouts import CACHE_LINE, FOLLOWERS, SCRATCH, SCRATCH_STRIDE, SLOT
from treadle.backends.llvm.instructions import Term
from treadle.backends.llvm.operations import divide_by_root
from treadle.compiler.analysis.effects import is_loaded

STACK_BYTES = 64 << 10
"""How much of a thread's stack one function's local buffers may take. The rest go in scratch memory."""


class Emitter(FrameWriter):
    """Emits a serial function, whose parameters and buffers are in the frame."""

    worker = "0"
    """The number of the thread that runs it."""

    def __init__(self, module: LlvmModule, lanes: int = 1) -> None:
        super().__init__(module)
        self.lanes = lanes
        self.terms: dict[ir.Value, Term] = {}
        self.bases: dict[ir.Buffer, str] = {}
        self._stack_left = STACK_BYTES
        self._scopes: dict[ir.Buffer, int] = {}

    def value(self, value: ir.Value) -> Term:
        if value not in self.terms:
            self.terms[value] = self._from_outside(value)
        return self.terms[value]

    def values(self, values: Iterable[ir.Value]) -> list[Term]:
        return [self.value(value) for value in values]

    def _from_outside(self, value: ir.Value) -> Term:
        return self.literal(value) if isinstance(value, ir.Const) else self._argument(value)

    def _argument(self, value: ir.Value) -> Term:
        # The host passes every float as an f64.
        passed = self.frame_number(self._offset(value), ir.F64 if value.type.is_float else value.type)
        with self.prologue():
            return self.convert("fptrunc", passed, ir.F32) if value.type is ir.F32 else passed

    def place(self, before: ir.Statement | None) -> None:
        """Emits the operations that are scheduled before a statement."""
        for operation in self.module.placed.get(before, ()):
            estimated = divide_by_root(self, operation, self.value, lambda x: inverse_root(self, x))
            made = estimated or self._wrapped(operation)
            self.terms[operation] = made or self._operation(operation, self.values(operation.args))

    def _wrapped(self, choice: ir.Op) -> Term | None:
        """Emits a loaded index that may count from the end. One test then serves its check too."""
        if self.lanes > 1 or choice.name != "select" or not choice.type.is_signed:
            return None
        is_negative, moved, index = choice.args
        is_wrap = ir.is_op(moved, "add") and moved.args[0] is index and is_negative is (index < 0)
        if not (is_wrap and moved.args[1].static and is_loaded([index])):
            return None
        result, unsigned = self.cell_of(self.value(index)), index.type.unsigned
        extent = self.op("max", self.value(moved.args[1]), 0)._replace(type=unsigned)
        given = self.value(index)._replace(type=unsigned)
        with self.when(self.op("le", extent, given), rarely=True):
            # Without an effect here, LLVM would turn the branch back into a selection.
            self.do('call void asm sideeffect "", ""() inaccessiblememonly nounwind')
            self.set(result, self._operation(choice, self.values(choice.args)))
        return self.get(result)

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
        return buffer.space != "storage"

    def base(self, buffer: ir.Buffer) -> str:
        if buffer not in self.bases:
            if self.is_private(buffer):
                self.bases[buffer] = self.allocate(buffer.nbytes * self.lanes)
            else:
                self.bases[buffer] = self.frame_pointer(self._offset(buffer))
        return self.bases[buffer]

    def _offset(self, passed: ir.Value | ir.Buffer) -> int:
        """Returns where the frame has a value or an address that the caller passes."""
        return self.module.arguments[passed]

    def aliasing(self, buffer: ir.Buffer) -> str:
        """Returns the metadata that tells LLVM that an access touches no other buffer."""
        if buffer.space != "storage":
            return ""
        number = self._scopes.setdefault(buffer.memory, len(self._scopes))
        self.module.alias_scopes = max(self.module.alias_scopes, number + 1)
        return alias_scope(number)

    def prefetch(self, pointer: str) -> None:
        self.do(self.intrinsic("prefetch.p0", "void", f"ptr {pointer}", "i32 0", "i32 3", "i32 1"))

    def allocate(self, size: int) -> str:
        if size > self._stack_left:
            return self.scratch(size)
        self._stack_left -= size
        return self.stack(size)

    def scratch(self, size: int) -> str:
        """Reserves memory that belongs to the thread that runs this function."""
        return self.in_frame(self.module.reserve(size, CACHE_LINE))


class TaskEmitter(Emitter):
    """Emits a parallel loop's function, whose caller leaves all that it needs below the frame.

    So its text depends only on the loop, and a loop that a program has in many places is compiled once.
    """

    worker = "%worker"

    def __init__(self, module: LlvmModule, lanes: int, private: set[ir.Buffer]) -> None:
        super().__init__(module, lanes)
        self.captures: dict[ir.Value | ir.Buffer, int] = {}
        """What the caller must pass, and where."""
        self.loop_bytes, self.scratch_bytes = -FOLLOWERS, 0
        self._private = private

    def reserve(self, size: int) -> int:
        """Reserves space below the frame, and returns its offset."""
        self.loop_bytes += size
        return -self.loop_bytes

    def _offset(self, passed: ir.Value | ir.Buffer) -> int:
        if passed not in self.captures:
            self.captures[passed] = self.reserve(SLOT)
        return self.captures[passed]

    def _argument(self, value: ir.Value) -> Term:
        return self.frame_number(self._offset(value), value.type)

    def passed(self, number: int) -> Term:
        """Loads, here and now, a u32 that the caller passes so that it stays out of this function's text."""
        return self.load(self.in_frame(self._offset(ir.const(ir.U32, number))), ir.U32)

    def is_private(self, buffer: ir.Buffer) -> bool:
        return buffer in self._private

    def scratch(self, size: int) -> str:
        offset = self.scratch_bytes
        self.scratch_bytes += size + -size % CACHE_LINE
        with self.prologue():
            worker = self.op("cast", Term(self.worker, ir.I32), type=ir.I64)
            start = self.op("mul", worker, self.frame_number(SCRATCH_STRIDE, ir.I64))
            return self.advance(self.frame_pointer(SCRATCH), self.op("add", start, offset))
