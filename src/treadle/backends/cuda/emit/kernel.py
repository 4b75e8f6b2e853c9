"""One kernel as a module of LLVM IR."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from treadle import ir
from treadle.backends.cuda.emit.frames import ArgumentReader, KernelInterface
from treadle.backends.cuda.emit.memory import DeviceMemoryEmitter
from treadle.backends.cuda.emit.unrolling import unrolling_of
from treadle.backends.cuda.emit.warps import WarpEmitter
from treadle.backends.cuda.emit.writer import PtxWriter
from treadle.backends.cuda.passes.primitives import Region, SetCondition
from treadle.backends.gpu.words import Views
from treadle.backends.llvm.instructions import StackSlot, Term, constant
from treadle.backends.llvm.modules import IS_OLD
from treadle.backends.llvm.operations import divide_by_root
from treadle.ir.schedule import schedule

_REGISTERS = {"local_id": "tid", "group_id": "ctaid", "group_count": "nctaid"}


class KernelModule(NamedTuple):
    text: str
    shared_bytes: int
    local_bytes: int


class KernelEmitter:
    """Emits a legalised function that is one invocation's code, with no `Check`, `Attempt` or `Parallel`."""

    def __init__(
        self,
        function: ir.Function,
        workgroup: tuple[int, int, int],
        interface: KernelInterface,
        views: Views,
        regions: Mapping[ir.Buffer, Region],
        architecture: int,
    ) -> None:
        self._function, self._workgroup, self._interface = function, workgroup, interface
        self._declarations: dict[str, str] = {}
        self._code = code = PtxWriter(self._declarations)
        self._arguments = ArgumentReader(code, interface)
        self._memory = DeviceMemoryEmitter(code, self._arguments, function.body, views, regions)
        self._warps = WarpEmitter(code, math.prod(workgroup), architecture)
        self._placed = schedule(function.body)
        self._terms: dict[ir.Value, Term] = {}
        self._cells: dict[ir.Var, StackSlot] = {}
        self._jumps: list[tuple[str, str]] = []
        """For each enclosing loop, the labels at which it ends and goes on."""
        self._unrolling: dict[str, str] = {}

    def module(self) -> KernelModule:
        self._block(self._function.body)
        memory = self._memory
        # Only the ASCII letters and digits of the author's name are used, to label it in a profiler.
        letters = (each if each.isascii() and each.isalnum() else "_" for each in self._function.name[:64])
        name = f"@treadle_{''.join(letters)}"
        arguments = f"ptr byval([{self._interface.nbytes} x i8]) align 8 %arguments"
        lines = [f"define ptx_kernel void {name}{self._code.define(arguments)}", *self._declarations.values()]
        if memory.shared_bytes:
            # It counts as used elsewhere, or LLVM would conclude that no barrier can change it.
            lines += [
                f"@shared = internal addrspace(3) global [{memory.shared_bytes} x i8] undef, align 16",
                "@llvm.compiler.used = appending global [1 x ptr] "
                '[ptr addrspacecast (ptr addrspace(3) @shared to ptr)], section "llvm.metadata"',
            ]
        lines.append("attributes #0 = { convergent nounwind }")
        kinds = (f'!{{!"memory {tag}", !{{!"any"}}, i64 0}}' for tag in memory.tags.values())
        lines += (f"!{tag} = !{{{kind}, {kind}, i64 0}}" for tag, kind in enumerate(kinds))
        lines += (f"{loop} = distinct !{{{loop}, !{{{how}}}}}" for loop, how in self._unrolling.items())
        bound = f"!{len(memory.tags)}"
        lines.append(f'{bound} = !{{ptr {name}, !"maxntidx", i32 {math.prod(self._workgroup)}}}')
        lines.append(f"!nvvm.annotations = !{{{bound}}}\n")
        return KernelModule("\n".join(lines), memory.shared_bytes, memory.local_bytes)

    def _term(self, value: ir.Value) -> Term:
        if value not in self._terms:
            if isinstance(value, ir.Const):
                # Reductions start from -0.0, and a later LLVM may be left to drop that from their sums.
                plain = constant(value.type, value.value)
                self._terms[value] = self._code.literal(value) if IS_OLD else plain
            elif isinstance(value, ir.Param):
                self._terms[value] = self._arguments.number(value)
            else:
                assert isinstance(value, ir.Builtin), value
                self._terms[value] = self._builtin(value.name, value.axis)
        return self._terms[value]

    def _builtin(self, name: str, axis: int) -> Term:
        code, size = self._code, self._workgroup[axis]
        if name == "global_id":
            group, local = self._builtin("group_id", axis), self._builtin("local_id", axis)
            with code.prologue():
                return code.op("add", code.op("mul", group, size), local)
        if name == "local_id" and size == 1:
            return constant(ir.I32, 0)
        read = code.register(f"{_REGISTERS[name]}.{'xyz'[axis]}")
        if name == "local_id":
            with code.prologue():
                code.do(code.intrinsic("assume", "void", code.op("lt", read._replace(type=ir.U32), size)))
        return read

    def _cell(self, var: ir.Var) -> StackSlot:
        if var not in self._cells:
            self._cells[var] = (
                self._code.cell(ir.U32, 4) if var.type is ir.QUAD else self._code.cell(var.type)
            )
        return self._cells[var]

    def _block(self, block: ir.Block) -> None:
        code = self._code
        for statement in block:
            for operation in self._placed.get(statement, ()):
                by_root = divide_by_root(code, operation, self._term, lambda x: code.estimate("rsqrt", x))
                self._terms[operation] = by_root or code.operation(
                    operation, [*map(self._term, operation.args)]
                )
            made = self._statement(statement, [*map(self._term, ir.inputs(statement))])
            if made and isinstance(statement, ir.Value):
                self._terms[statement] = made

    def _statement(self, statement: ir.Statement, given: list[Term]) -> Term | None:
        code = self._code
        match statement:
            case ir.Get():
                return code.get(self._cell(statement.var))
            case ir.Set():
                code.set(self._cell(statement.var), *given)
            case ir.Access():
                rank, shape = len(statement.indices), [*map(self._term, statement.buffer.shape)]
                return self._memory.emit(statement, given[:rank], shape, *given[rank:])
            case ir.If():
                otherwise, end = code.label(), code.label()
                code.jump_unless(given[0], otherwise)
                self._block(statement.then)
                code.jump(end)
                code.start(otherwise)
                self._block(statement.otherwise)
                code.start(end)
            case ir.For() | ir.Loop():
                self._loop(statement, given)
            case ir.Break() | ir.Continue():
                code.jump(self._jumps[-1][isinstance(statement, ir.Continue)])
            case ir.Barrier():
                code.barrier()
            case ir.Subgroup():
                return self._warps.emit(statement.operation, given)
            case SetCondition():
                value = code.op("cast", given[1], type=ir.U32)
                code.do(code.call("cudaGraphSetConditional", "void", given[0], value))
            case _:
                assert isinstance(statement, ir.Fresh), statement
        return None

    def _loop(self, loop: ir.For | ir.Loop, bounds: list[Term]) -> None:
        code, metadata = self._code, ""
        if unrolling := unrolling_of(loop):
            # These are numbered far past the memories' metadata, whose count is not known yet.
            self._unrolling[name := f"!{1_000_000 + len(self._unrolling)}"] = unrolling
            metadata = f", !llvm.loop {name}"
        counter, onward = code.cell_of(bounds[0]) if bounds else None, code.label()
        with code.repeat(metadata) as end:
            if counter and isinstance(loop, ir.For):
                self._terms[loop.index] = index = code.get(counter)
                code.jump_unless(code.op("lt", index, bounds[1]), end)
            self._jumps.append((end, onward))
            self._block(loop.body)
            self._jumps.pop()
            code.start(onward)
            if counter:
                code.set(counter, code.op("add", index, 1))
