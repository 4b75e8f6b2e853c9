"""Appends that collect in a thread's own memory, so that a batch costs one atomic update and one copy."""

from __future__ import annotations

from treadle import ir
from treadle.backends.cpu.emit.emitters import Emitter
from treadle.backends.cpu.emit.instructions import Term, constant, zeros
from treadle.compiler.analysis.contention import Append

_BATCH_BYTES = 16 << 10


def running_sums(code: Emitter, amounts: Term, mask: Term | None) -> tuple[Term, Term]:
    """For each lane, the sum over the earlier lanes that are on. Then the sum over all of them."""
    lanes = code.lanes
    own = sums = code.spread(amounts if mask is None else code.op("select", mask, amounts, 0), lanes)
    for step in (1 << level for level in range(lanes.bit_length() - 1)):
        picks = (lane - step if lane >= step else lanes for lane in range(lanes))
        sums = code.op("add", sums, code.shuffle(sums, zeros(sums.type, lanes), picks))
    return code.op("sub", sums, own), code.lane(sums, lanes - 1)


class AppendBatch:
    """Stands in for one list during a chunk: the loop's stores go to it, at the places that it hands out."""

    def __init__(self, code: Emitter, append: Append) -> None:
        self._code = code
        self._elements = elements = append.elements
        self._room = max(_BATCH_BYTES // elements.itemsize, 4 * code.lanes)
        self._header, self._list = code.base(append.taken.buffer), code.base(elements)
        code.bases[elements] = self._private = code.scratch(self._room * elements.itemsize)
        self._filled = code.cell_of(constant(ir.I32, 0))

    def take(self, mask: Term | None) -> Term:
        """A lane that is off gets the place of the next that is on, or a free one, so it may store too."""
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
