"""Atomic updates, and the private copies that spare a scatter from them."""

from __future__ import annotations

from typing import NamedTuple

from treadle import ir
from treadle.backends.cpu.emit.appends import AppendBatch, running_sums
from treadle.backends.cpu.emit.emitters import Emitter
from treadle.backends.cpu.emit.instructions import Term, constant, spell
from treadle.backends.cpu.emit.memory import address, flat_index
from treadle.compiler.analysis.contention import Append
from treadle.compiler.analysis.folds import identity

_COPY_BYTES = 256 << 10
_UPDATES_PER_SCALAR = 4
"""A private copy pays for its clearing and merging once a chunk has this many iterations per scalar."""


class _PrivateCopy(NamedTuple):
    family: str
    identity: Term
    shared: str
    private: str
    scalars: Term
    in_use: Term


class AtomicEmitter:
    """Updates are plain loads and stores wherever no other thread can reach the memory."""

    def __init__(self, code: Emitter, alone: Term) -> None:
        self._code = code
        self._alone = alone
        self._copies: dict[ir.Buffer, _PrivateCopy] = {}
        self._appends: dict[ir.Atomic, AppendBatch] = {}
        self.batches: dict[ir.Buffer, AppendBatch] = {}
        self.one_by_one: set[ir.Statement] = set()
        """The updates that each lane makes for itself."""

    def batch(self, append: Append) -> None:
        """Collects a chunk's appends, to hand them over many at a time."""
        if append.elements not in self.batches:
            self.batches[append.elements] = AppendBatch(self._code, append)
        self._appends[append.taken] = self.batches[append.elements]

    def privatise(self, buffer: ir.Buffer, family: str, iterations: Term) -> None:
        """Sends a chunk's updates to a copy of the buffer, if it turns out to be small enough."""
        code, type = self._code, buffer.unit
        assert type is not None
        size = constant(ir.I64, buffer.itemsize // type.size)
        for extent in code.values(buffer.shape):
            size = code.op("mul", size, code.op("cast", extent, type=ir.I64))
        repaid = code.op("cast", code.op("quot", iterations, _UPDATES_PER_SCALAR), type=ir.I64)
        small = code.op("le", size, code.op("min", repaid, _COPY_BYTES // type.size))
        in_use = code.op("and", small, code.op("not", self._alone))
        scalars = code.op("select", in_use, code.op("cast", size, type=ir.I32), 0)
        neutral = code.value(identity(family, type))
        copy = _PrivateCopy(family, neutral, code.base(buffer), code.scratch(_COPY_BYTES), scalars, in_use)
        with code.count(0, scalars) as position:
            code.store(code.advance(copy.private, position, type.size), neutral)
        code.bases[buffer] = code.name(f"select {in_use}, ptr {copy.private}, ptr {copy.shared}")
        self._copies[buffer] = copy

    def merge_copies(self) -> None:
        code = self._code
        for batch in self.batches.values():
            batch.hand_over()
        for copy in self._copies.values():
            type = copy.identity.type
            with code.count(0, copy.scalars) as position:
                total = code.load(code.advance(copy.private, position, type.size), type)
                with code.when(code.op("ne", total, copy.identity)):
                    self._indivisible(
                        copy.family, code.advance(copy.shared, position, type.size), type, [total]
                    )

    def emit(self, atomic: ir.Atomic, mask: Term | None) -> Term:
        code = self._code
        if atomic in self._appends:
            return self._appends[atomic].take(mask)
        terms = [flat_index(code, atomic), code.value(atomic.offset), *code.values(atomic.operands)]
        if code.lanes == 1:
            return self._update(atomic, *terms)
        is_one_place = terms[0].lanes == terms[1].lanes == 1
        if is_one_place and atomic.operation == "add" and atomic.type.is_int:
            before, total = running_sums(code, terms[2], mask)
            return code.op("add", self._update(atomic, *terms[:2], total), before)
        if is_one_place and atomic.operation == "exchange" and terms[2].lanes == 1:
            # After the first lane that is on, each finds what it stores itself.
            ranks, _ = running_sums(code, constant(ir.I32, 1), mask)
            return code.op("select", code.op("eq", ranks, 0), self._update(atomic, *terms), terms[2])
        self.one_by_one.add(atomic)
        results = code.cell(atomic.type, code.lanes)
        with (
            code.count(0, code.lanes) as lane,
            code.when(code.lane(mask or constant(ir.BOOL, True), lane)),
        ):
            old = self._update(atomic, *(code.lane(term, lane) for term in terms))
            inserted = f"insertelement {code.get(results)}, {old}, {lane}"
            code.set(results, code.term(inserted, atomic.type, code.lanes))
        return code.get(results)

    def _update(self, atomic: ir.Atomic, index: Term, offset: Term, *operands: Term) -> Term:
        code = self._code
        pointer = address(code, atomic.buffer, index, offset)
        copy = self._copies.get(atomic.buffer)
        unshared = code.op("or", self._alone, copy.in_use) if copy else self._alone
        old, end = code.cell(atomic.type), code.label()
        with code.when(unshared):
            code.set(old, self._plain(atomic.operation, pointer, atomic.type, list(operands)))
            code.jump(end)
        code.set(old, self._indivisible(atomic.operation, pointer, atomic.type, list(operands)))
        code.start(end)
        return code.get(old)

    def _plain(self, operation: str, pointer: str, type: ir.ScalarType, operands: list[Term]) -> Term:
        code = self._code
        old = code.load(pointer, type)
        if operation == "exchange":
            code.store(pointer, operands[0])
        elif operation == "compare_exchange":
            code.store(pointer, code.op("select", code.op("eq", old, operands[0]), operands[1], old))
        elif operation != "load":
            code.store(pointer, code.op(operation, old, operands[0]))
        return old

    def _indivisible(self, operation: str, pointer: str, type: ir.ScalarType, operands: list[Term]) -> Term:
        code = self._code
        if operation == "load":
            return code.load_atomic(pointer, type)
        if operation == "compare_exchange":
            pair = code.name(f"cmpxchg ptr {pointer}, {operands[0]}, {operands[1]} monotonic monotonic")
            return code.term(f"extractvalue {{{spell(type)}, i1}} {pair}, 0", type)
        if operation == "exchange":
            operation = "xchg"
        elif type.is_float:
            operation = f"f{operation}"
        elif operation in ("min", "max") and not type.is_signed:
            operation = f"u{operation}"
        return code.update(operation, pointer, operands[0])
