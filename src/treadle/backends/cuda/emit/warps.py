"""Subgroup operations, on warps of 32 lanes."""

from __future__ import annotations

from collections.abc import Sequence

from treadle import ir
from treadle.backends.cuda.emit.writer import PtxWriter
from treadle.backends.llvm.instructions import Term, constant

_LANES = 32
_FOLDS_IN_HARDWARE = 80
"""The first architecture with `redux.sync`."""


class WarpEmitter:
    """For a workgroup of one row of `size` invocations, whose last warp may lack some lanes."""

    def __init__(self, code: PtxWriter, size: int, architecture: int) -> None:
        self._code, self._size, self._architecture = code, size, architecture

    def emit(self, name: str, operands: Sequence[Term]) -> Term:
        code, x = self._code, operands[0]
        if name in ("any", "all", "ballot"):
            return self._vote(name, x)
        if name in ("shuffle", "broadcast"):
            return self._shuffle("idx", x, operands[1])
        if name.endswith("_add"):
            return self._scan(x, is_inclusive=name == "inclusive_add")
        if x.type.is_int and self._architecture >= _FOLDS_IN_HARDWARE:
            kind = "b32" if name in ("and", "or", "xor") else "s32" if x.type.is_signed else "u32"
            return code.collective(f"redux.sync.{name}.{kind} $0, $1, -1;", x.type, x)
        is_partial = bool(self._size % _LANES)
        for distance in (1, 2, 4, 8, 16):
            folded = code.op(name, x, self._shuffle("bfly", x, constant(ir.I32, distance)))
            if is_partial:
                exists = code.op("lt", code.op("xor", code.register("tid.x"), distance), self._size)
                folded = code.op("select", exists, folded, x)
            x = folded
        # Where lanes are missing, only the first has met all the others.
        return self._shuffle("idx", x, constant(ir.I32, 0)) if is_partial else x

    def _shuffle(self, mode: str, x: Term, lane: Term) -> Term:
        limit = 0 if mode == "up" else _LANES - 1
        return self._code.collective(f"shfl.sync.{mode}.b32 $0, $1, $2, {limit}, -1;", x.type, x, lane)

    def _vote(self, name: str, holds: Term) -> Term:
        code = self._code
        word = code.op("cast", code.op("not", holds) if name == "all" else holds, type=ir.U32)
        text = "{ .reg .pred p; setp.ne.u32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1; }"
        ballot = code.collective(text, ir.U32, word)
        return ballot if name == "ballot" else code.op("eq" if name == "all" else "ne", ballot, 0)

    def _scan(self, x: Term, *, is_inclusive: bool) -> Term:
        code, through = self._code, x
        lane = code.op("and", code.register("tid.x"), _LANES - 1)
        for distance in (1, 2, 4, 8, 16):
            total = code.op("add", self._shuffle("up", through, constant(ir.I32, distance)), through)
            through = code.op("select", code.op("le", distance, lane), total, through)
        if is_inclusive:
            return through
        if x.type.is_int:
            return code.op("sub", through, x)
        return code.op("select", code.op("eq", lane, 0), 0, self._shuffle("up", through, constant(ir.I32, 1)))
