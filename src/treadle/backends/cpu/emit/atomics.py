"""Atomic updates, and the private copies and batches that spare scatters and appends from them."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from treadle import ir
from treadle.backends.cpu.emit.additions import AdditionBatch
from treadle.backends.cpu.emit.emitters import Emitter
from treadle.backends.cpu.emit.memory import address, flat_index
from treadle.backends.cpu.layouts import THREADS
from treadle.backends.llvm.instructions import Term, constant, spell, zeros
from treadle.compiler.analysis.contention import Append
from treadle.compiler.analysis.folds import identity

_TRUE = constant(ir.BOOL, True)
_BATCH_BYTES = 16 << 10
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


class _Spilled:
    """A vector on the stack, indexed by lane."""

    def __init__(self, code: Emitter, term: Term) -> None:
        self._code, self._term = code, term
        if term.lanes > 1:
            self._pointer = code.stack(term.type.size * term.lanes)
            code.store(self._pointer, term)

    def __getitem__(self, lane: Term) -> Term:
        code, type = self._code, self._term.type
        return (
            self._term
            if self._term.lanes == 1
            else code.load(code.advance(self._pointer, lane, type.size), type)
        )


class AtomicEmitter:
    """Emits atomic updates, as plain loads and stores wherever no other thread can reach the memory."""

    def __init__(self, code: Emitter, alone: Term, used: Container[ir.Value] = ()) -> None:
        """`used` are the updates whose old values are needed."""
        self._code, self._used = code, used
        self._additions: dict[ir.Buffer, AdditionBatch] = {}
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
        for additions in self._additions.values():
            additions.hand_over()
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
        if isinstance(atomic, ir.ReplicatedAtomic):
            with code.prologue():
                copy = code.op("rem", Term(code.worker, ir.I32), atomic.copies)
            terms[0] = code.op("add", terms[0], code.op("mul", copy, code.value(atomic.stride)))
            if atomic.operation == "add" and atomic not in self._used:
                if atomic.buffer not in self._additions:
                    self._additions[atomic.buffer] = AdditionBatch(code, atomic, copy)
                self._additions[atomic.buffer].add(terms[0], terms[2], mask)
                return terms[2]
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
        end = code.label()
        if atomic not in self._used:
            # Most vectors of a scatter are whole and go to a private copy, so no lane needs a branch.
            is_whole = code.op("not", code.any(code.op("not", mask))) if mask else _TRUE
            with code.when(code.op("and", is_whole, self._is_unshared(atomic))):
                for at in range(code.lanes):
                    element, byte, *given = (code.lane(each, at) for each in terms)
                    self._plain(
                        atomic.operation, address(code, atomic.buffer, element, byte), atomic.type, given
                    )
                code.jump(end)
        # Taking a lane out of a register by a variable number would store the whole vector each time.
        index, offset, *operands, is_on = (_Spilled(code, each) for each in (*terms, mask or _TRUE))
        results = code.stack(atomic.type.size * code.lanes)
        with code.count(0, code.lanes) as lane, code.when(is_on[lane]):
            old = self._update(atomic, index[lane], offset[lane], *(each[lane] for each in operands))
            code.store(code.advance(results, lane, atomic.type.size), old)
        code.start(end)
        return code.term(f"freeze {code.load(results, atomic.type, code.lanes)}", atomic.type, code.lanes)

    def _is_unshared(self, atomic: ir.Atomic) -> Term:
        code, copy = self._code, self._copies.get(atomic.buffer)
        if isinstance(atomic, ir.ReplicatedAtomic):
            return code.op(
                "or", self._alone, code.op("le", code.frame_number(THREADS, ir.I32), atomic.copies)
            )
        return code.op("or", self._alone, copy.in_use) if copy else self._alone

    def _update(self, atomic: ir.Atomic, index: Term, offset: Term, *operands: Term) -> Term:
        code = self._code
        pointer = address(code, atomic.buffer, index, offset)
        old, end = code.cell(atomic.type), code.label()
        with code.when(self._is_unshared(atomic)):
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


def running_sums(code: Emitter, amounts: Term, mask: Term | None) -> tuple[Term, Term]:
    """Returns each lane's sum over the earlier lanes that are on, and the sum over all that are."""
    lanes = code.lanes
    own = sums = code.spread(amounts if mask is None else code.op("select", mask, amounts, 0), lanes)
    for step in (1 << level for level in range(lanes.bit_length() - 1)):
        picks = (lane - step if lane >= step else lanes for lane in range(lanes))
        sums = code.op("add", sums, code.shuffle(sums, zeros(sums.type, lanes), picks))
    return code.op("sub", sums, own), code.lane(sums, lanes - 1)


class AppendBatch:
    """Collects a chunk's appends to one list in the thread's own memory, where the loop's stores then go.

    A whole batch costs one atomic update and one copy.
    """

    def __init__(self, code: Emitter, append: Append) -> None:
        self._code = code
        self._elements = elements = append.elements
        self._room = max(_BATCH_BYTES // elements.itemsize, 4 * code.lanes)
        self._header, self._list = code.base(append.taken.buffer), code.base(elements)
        code.bases[elements] = self._private = code.scratch(self._room * elements.itemsize)
        self._filled = code.cell_of(constant(ir.I32, 0))

    def take(self, mask: Term | None) -> Term:
        """Gives each lane a slot. One that is off gets the next lane's or a free one, so it may store too."""
        code = self._code
        with code.when(code.op("lt", self._room - code.lanes, code.get(self._filled)), rarely=True):
            self.hand_over()
        start = code.get(self._filled)
        ranks, total = running_sums(code, constant(ir.I32, 1), mask)
        code.set(self._filled, code.op("add", start, total))
        return code.op("add", start, ranks) if mask else code.consecutive(start, code.lanes)

    def hand_over(self) -> None:
        code, size = self._code, self._elements.itemsize
        count = code.get(self._filled)._replace(type=ir.U32)
        capacity = code.op("cast", code.value(self._elements.shape[0]), type=ir.U32)
        with code.when(code.op("ne", count, 0)):
            start = code.update("add", self._header, count)
            with code.when(code.op("le", ir.FAR_PAST_FULL, start), rarely=True):
                code.update("xchg", self._header, code.op("add", capacity, 1))
            with code.when(code.op("lt", start, capacity)):
                kept = code.op("min", count, code.op("sub", capacity, start))
                ends = (f"ptr {code.advance(self._list, start, size)}", f"ptr {self._private}")
                nbytes = code.op("mul", kept, size)
                code.do(code.intrinsic("memcpy.p0.p0.i32", "void", *ends, nbytes, constant(ir.BOOL, False)))
        code.set(self._filled, constant(ir.I32, 0))
