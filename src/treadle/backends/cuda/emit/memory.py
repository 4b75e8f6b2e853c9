"""Loads, stores and atomic updates, in device, shared and local memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

from treadle import ir
from treadle.backends.cuda.emit.frames import ArgumentReader, global_pointer
from treadle.backends.cuda.emit.writer import PtxWriter
from treadle.backends.cuda.passes.primitives import Acquiring, Region, Releasing, memory_of
from treadle.backends.gpu.words import Views
from treadle.backends.llvm.instructions import Term, constant, spell, stored
from treadle.compiler.analysis.effects import Effects, holds

_ALIGNMENT = 16
_ONE = constant(ir.U32, 1)
_ORDERS: dict[type, str] = {Acquiring: "acquire", Releasing: "release"}
_ORDERED = {
    "load": "ld.{}.gpu.b{} $0, [$1];",
    "add": "atom.{}.gpu.add.u{} $0, [$1], $2;",
    "exchange": "atom.{}.gpu.exch.b{} $0, [$1], $2;",
}
_NEVER_FLUSHED = 2.0**-100
"""The hardware's atomic sum of f32 flushes subnormals. With a term this large, that cannot change a bit."""


class DeviceMemoryEmitter:
    """Emits one kernel's accesses. Its owner declares the metadata and the shared memory that they need."""

    def __init__(
        self,
        code: PtxWriter,
        arguments: ArgumentReader,
        body: ir.Block,
        views: Views,
        regions: Mapping[ir.Buffer, Region],
    ) -> None:
        self._code, self._arguments, self._views, self._regions = code, arguments, views, regions
        effects = Effects(body)
        self._constant = {memory_of(x, views) for x in effects.accesses if x.space == "storage"}
        """The memory whose loads may be moved anywhere, and go through the cache for read-only data."""
        self._constant -= {memory_of(buffer, views) for buffer in effects.written}
        for loop in (each for each in ir.walk(body) if isinstance(each, ir.For)):
            # Beside a workgroup's barrier in a loop, a load is a prefetch, which must stay where it is.
            if ir.Barrier in map(type, loop.body) and not holds(loop, Acquiring):
                loads = (each for each in ir.walk(loop.body) if isinstance(each, ir.Load))
                self._constant -= {memory_of(load.buffer, views) for load in loads}
        self._bases: dict[ir.Buffer, str] = {}
        self._handle = functools.cache(arguments.handle)
        self.shared_bytes = self.local_bytes = 0
        self.tags: dict[ir.Buffer, int] = {}
        """For each memory, the number of the metadata which tells LLVM that no other overlaps it."""

    def emit(
        self, access: ir.Access, indices: Sequence[Term], shape: Sequence[Term], offset: Term, *given: Term
    ) -> Term | None:
        """`given` is what a store or an update takes."""
        code, buffer, source = self._code, access.buffer, self._views.get(access.buffer, access.buffer)
        type, lanes = (ir.U32, 4) if access.storage is ir.QUAD else (stored(access.storage), 1)
        alignment = math.gcd(_ALIGNMENT, buffer.itemsize, int(offset.number or 0))
        if offset.number is None or source.strides:
            alignment = type.size
        if buffer not in self._regions and source.strides:
            pointers = self._strided(source, buffer, indices, shape, offset, type.size * lanes)
        else:
            element = code.advance(self._base(buffer), self._flat(indices, shape), buffer.itemsize)
            pointers = [code.advance(element, offset)]
        if isinstance(access, ir.Atomic):
            return self._atomic(access, pointers[0], *given)

        memory = memory_of(buffer, self._views)
        suffix = f", align {alignment if len(pointers) == 1 else 1}, !tbaa !{self._tag(memory)}"
        parts = spell(type, lanes) if len(pointers) == 1 else f"i{8 * type.size * lanes // len(pointers)}"
        if isinstance(access, ir.Store):
            value = (
                code.convert("trunc", given[0], type) if access.storage is ir.U8 else code.storable(given[0])
            )
            for pointer, part in zip(pointers, self._split(value, parts, len(pointers)), strict=True):
                code.do(f"store {parts} {part}, ptr {pointer}{suffix}")
            return None
        suffix += ", !invariant.load !{}" * (memory in self._constant)
        loads = [code.name(f"load {parts}, ptr {pointer}{suffix}") for pointer in pointers]
        loaded = Term(self._joined(loads, parts, spell(type, lanes)), type, lanes)
        if access.storage is ir.BOOL:
            return code.truth(loaded)
        return code.convert("zext", loaded, ir.I32) if type is ir.U8 else loaded

    def _tag(self, memory: ir.Buffer) -> int:
        return self.tags.setdefault(memory, len(self.tags))

    def _split(self, value: Term, part: str, count: int) -> list[str]:
        if count == 1:
            return [value.text]
        whole = self._code.name(f"bitcast {value} to <{count} x {part}>")
        return [self._code.name(f"extractelement <{count} x {part}> {whole}, i32 {k}") for k in range(count)]

    def _joined(self, parts: Sequence[str], part: str, type: str) -> str:
        if len(parts) == 1:
            return parts[0]
        whole, vector = "poison", f"<{len(parts)} x {part}>"
        for at, each in enumerate(parts):
            whole = self._code.name(f"insertelement {vector} {whole}, {part} {each}, i32 {at}")
        return self._code.name(f"bitcast {vector} {whole} to {type}")

    def _base(self, buffer: ir.Buffer) -> str:
        if buffer not in self._bases:
            self._bases[buffer] = self._new_base(buffer)
        return self._bases[buffer]

    def _new_base(self, buffer: ir.Buffer) -> str:
        code = self._code
        if buffer.space == "local":
            self.local_bytes += buffer.nbytes
            return code.array(max(buffer.nbytes, buffer.itemsize), _ALIGNMENT)
        if buffer.space == "shared":
            start = self.shared_bytes
            self.shared_bytes += max(buffer.nbytes, buffer.itemsize) + _ALIGNMENT - 1 & -_ALIGNMENT
            with code.prologue():
                return code.advance(code.name("addrspacecast ptr addrspace(3) @shared to ptr"), start)
        region = self._regions.get(buffer)
        source = self._views.get(buffer, buffer)
        address = self._arguments.number(region.base) if region else self._handle(source)[0]
        with code.prologue():
            return code.advance(global_pointer(code, address), region.offset if region else 0)

    def _flat(self, indices: Sequence[Term], shape: Sequence[Term]) -> Term:
        """Returns an element's position. It is unsigned, since a view of words may have more than 2**31."""
        code, flat = self._code, indices[0] if indices else constant(ir.I32, 0)
        for index, extent in zip(indices[1:], shape[1:], strict=True):
            flat = code.op("add", code.op("mul", flat, extent), index)
        return code.convert("zext", flat, ir.U64)

    def _strided(
        self,
        source: ir.Buffer,
        buffer: ir.Buffer,
        indices: Sequence[Term],
        shape: Sequence[Term],
        offset: Term,
        size: int,
    ) -> list[str]:
        """Returns the address of each of the array's numbers that an access of `size` bytes covers."""
        assert source.strides
        code, (rank, unit) = self._code, source.strides
        extents = [code.convert("trunc", each, ir.U32) for each in self._handle(source)[1 : 1 + rank]]
        strides = self._handle(source)[1 + rank :]

        def distance(position: Term, axes: range) -> Term:
            """Returns how many bytes lie before a number, given its place among those of the last axes."""
            total = constant(ir.I64, 0)
            for axis in reversed(axes):
                index = position
                if axis != axes[0]:
                    position = code.op("quot", index, extents[axis])
                    index = code.op("sub", index, code.op("mul", position, extents[axis]))
                total = code.op(
                    "add", total, code.op("mul", code.op("cast", index, type=ir.I64), strides[axis])
                )
            return total

        def address(within: Term) -> str:
            number, byte = code.op("quot", within, unit), code.op("rem", within, unit)
            found, is_flat = code.cell(ir.I64), constant(ir.BOOL, True)
            # Mostly the buffer's axes are the array's first ones, and then no index needs to be divided.
            if 1 < rank >= len(indices) > 0 and buffer.itemsize % unit == 0:
                inner = functools.reduce(functools.partial(code.op, "mul"), extents[len(indices) :], _ONE)
                is_flat = code.op("ne", inner, buffer.itemsize // unit)
                for ours, theirs in zip(shape, extents, strict=False):
                    is_flat = code.op("or", is_flat, code.op("ne", ours, theirs))
                with code.when(code.op("not", is_flat)):
                    total = distance(number, range(len(indices), rank))
                    for index, stride in zip(indices, strides, strict=False):
                        total = code.op(
                            "add", total, code.op("mul", code.op("cast", index, type=ir.I64), stride)
                        )
                    code.set(found, total)
            with code.when(is_flat):
                start = code.op("mul", self._flat(indices, shape), buffer.itemsize)
                bytes_before = code.op("add", start, code.op("cast", within, type=ir.U64))
                position = code.op("cast", code.op("quot", bytes_before, unit), type=ir.U32)
                # An operation reads its input's last 16 bytes whole, and ignores what lies past the end.
                last = code.op("sub", functools.reduce(functools.partial(code.op, "mul"), extents), 1)
                code.set(found, distance(code.op("min", position, last), range(rank)))
                byte = byte if buffer.itemsize % unit == 0 else code.op("rem", bytes_before, unit)
            return code.advance(code.advance(self._base(buffer), code.get(found)), byte if size < unit else 0)

        within = Term(offset.text, ir.U32)
        return [address(code.op("add", within, part)) for part in range(0, size, unit)]

    def _atomic(self, update: ir.Atomic, pointer: str, *operands: Term) -> Term:
        code, name, type = self._code, update.operation, update.storage
        order = _ORDERS.get(update.__class__, "relaxed")
        if name == "load" or order != "relaxed":
            address = code.term(f"ptrtoint ptr {pointer} to i64", ir.U64)
            return code.ordered(_ORDERED[name].format(order, type.bits), type, address, *operands)
        if name == "compare_exchange":
            return self._swap(pointer, *operands)
        if type is ir.F32 and update.buffer.space == "storage":
            return self._add_single(pointer, *operands)
        sign = "u" if name in ("min", "max") and not type.is_signed else ""
        return code.update(
            {"exchange": "xchg"}.get(name, "f" * type.is_float + sign + name), pointer, operands[0]
        )

    def _swap(self, pointer: str, expected: Term, wanted: Term) -> Term:
        pair = self._code.name(f"cmpxchg ptr {pointer}, {expected}, {wanted} monotonic monotonic")
        return self._code.term(f"extractvalue {{{expected.spelled}, i1}} {pair}, 0", expected.type)

    def _add_single(self, pointer: str, term: Term) -> Term:
        code = self._code
        old, is_tiny = code.cell(ir.F32), code.op("lt", code.op("abs", term), _NEVER_FLUSHED)
        with code.when(code.op("not", is_tiny)):
            code.set(old, code.update("fadd", pointer, term))
        with code.when(is_tiny, rarely=True), code.repeat() as end:
            seen = code.term(f"load volatile i32, ptr {pointer}, align 4", ir.U32)
            code.set(old, before := code.op("bitcast", seen, type=ir.F32))
            wanted = code.op("bitcast", code.op("add", before, term), type=ir.U32)
            code.jump_unless(code.op("ne", wanted, seen), end)
            code.jump_unless(code.op("ne", self._swap(pointer, seen, wanted), seen), end)
        return code.get(old)
