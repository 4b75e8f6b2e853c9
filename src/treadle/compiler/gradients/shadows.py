"""The buffers that hold cotangents, and how the iterations of a parallel loop may share them."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from treadle import ir
from treadle.compiler.analysis.known import Known
from treadle.compiler.analysis.proof import ParallelSchedule, Prover
from treadle.compiler.gradients.emitting import accumulate, counting, read
from treadle.compiler.gradients.pieces import Piece, PieceCopier
from treadle.compiler.gradients.replays import Replayer
from treadle.ir.counting import flat_index
from treadle.ir.derivatives import nothing


def _place(
    buffer: ir.Buffer, access: ir.Access
) -> tuple[ir.Buffer, tuple[ir.Value, ...], ir.Value, ir.ScalarType]:
    return buffer, access.indices, access.offset, access.storage


def claim_of(
    claims: Mapping[ir.Buffer, ir.Buffer], access: ir.Access
) -> tuple[ir.Buffer, tuple[ir.Value, ...], ir.Value, ir.ScalarType]:
    return claims[access.buffer], (flat_index(access.indices, access.buffer.shape),), ir.ZERO, ir.I32


class Claimer(Replayer):
    """In place of each store it claims the element for an iteration, or with None clears its claim."""

    def __init__(
        self, claims: Mapping[ir.Buffer, ir.Buffer], iteration: ir.Value | None, *replaying: Any
    ) -> None:
        super().__init__(*replaying)
        self._claims, self._iteration = claims, iteration

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Store) and statement.buffer in self._claims:
            place = claim_of(self._claims, self.rewritten(statement))
            self.emit(
                ir.Atomic(*place, "max", (self._iteration,)) if self._iteration else ir.Store(*place, ir.ZERO)
            )
        else:
            super().statement(statement)


def zeroed(local: ir.Buffer, word: ir.ScalarType) -> ir.Block:
    loops = [counting(extent) for extent in local.shape]
    indices, offsets = tuple(each.index for each in loops), range(0, local.itemsize, word.size)
    body: ir.Block = [
        ir.Store(local, indices, ir.const(ir.I32, at), word, ir.const(word, 0)) for at in offsets
    ]
    for loop in reversed(loops):
        loop.body, body = body, [loop]
    return body


def add_at(out: ir.Block, buffer: ir.Buffer, access: ir.Access, term: ir.Value) -> None:
    out += [old := ir.Load(*_place(buffer, access)), ir.Store(*_place(buffer, access), old + term)]


@dataclass
class Shadows:
    """A store takes its element's cotangent and leaves zero, and a load adds to it."""

    buffers: Mapping[ir.Buffer, ir.Buffer]
    scattered: dict[ir.Buffer, ir.Buffer] = field(default_factory=dict)
    """For the buffers whose elements several iterations load, where those add their terms exactly."""
    gathered: set[ir.Buffer] = field(default_factory=set)
    """Those whose loads other loops deal with."""
    claims: dict[ir.Buffer, ir.Buffer] = field(default_factory=dict)
    """For those whose elements several iterations store, the number of the last that stores each."""
    iteration: ir.Value = ir.ZERO

    def add(self, out: ir.Block, load: ir.Load, replayed: ir.Access, cotangent: ir.Value) -> None:
        if load.buffer in self.scattered:
            out.append(
                ir.Atomic(*_place(self.scattered[load.buffer], replayed), "sum", (cotangent,), span=load.span)
            )
        elif load.buffer not in self.gathered:
            add_at(out, self.buffers[load.buffer], replayed, cotangent)

    def take(self, out: ir.Block, write: ir.Access, replayed: ir.Access) -> ir.Value:
        if write.buffer not in self.claims:
            return self._taken(out, write, replayed)
        out += [
            ir.Set(var := ir.Var("taken", write.storage), nothing(var)),
            last := ir.Load(*claim_of(self.claims, replayed)),
        ]
        out.append(branch := ir.If(ir.op("eq", last, self.iteration), []))
        branch.then.append(ir.Set(var, self._taken(branch.then, write, replayed)))
        return read(out, var)

    def _taken(self, out: ir.Block, write: ir.Access, replayed: ir.Access) -> ir.Value:
        place = _place(self.buffers[write.buffer], replayed)
        out.append(taken := ir.Load(*place))
        if isinstance(write, ir.Store):
            out.append(ir.Store(*place, ir.const(taken.type, 0)))
        return taken


@dataclass
class Gathering:
    """Changes no shadow, and only adds up what some loads would add, in a variable for each offset."""

    buffers: Mapping[ir.Buffer, ir.Buffer]
    loads: Container[ir.Load]
    totals: Mapping[ir.Value, ir.Var]

    def add(self, out: ir.Block, load: ir.Load, replayed: ir.Access, cotangent: ir.Value) -> None:
        if load in self.loads:
            accumulate(out, self.totals[load.offset], cotangent)

    def take(self, out: ir.Block, write: ir.Access, replayed: ir.Access) -> ir.Value:
        out.append(taken := ir.Load(*_place(self.buffers[write.buffer], replayed)))
        return taken


class _Probe(PieceCopier):
    """Makes each of one buffer's float loads a store too, and drops what the others are given."""

    def __init__(self, piece: Piece, probed: ir.Buffer) -> None:
        super().__init__(piece, piece.scatters)
        self._probed = probed

    def access(self, access: ir.Access, buffer: ir.Buffer) -> None:
        is_ours = buffer is self._probed and access.storage.is_float
        if isinstance(access, ir.Store) and (
            access in self.piece.scatters or not (is_ours or buffer.space == "local")
        ):
            return
        start = len(self.out)
        super().access(access, buffer)
        for load in self.out[start:] if is_ours and isinstance(access, ir.Load) else ():
            assert isinstance(load, ir.Load)
            self.emit(ir.Store(*_place(buffer, load), ir.const(load.type, 0), span=load.span))

    def loop(self, loop: ir.For | ir.Loop) -> None:
        super().loop(loop)
        if loop in self.piece.axes:
            self.out[-1] = ir.changed(self.out[-1], mode="parallel")


def is_owned(piece: Piece, buffer: ir.Buffer, known: Known) -> bool:
    """Whether no two iterations use one float of the buffer."""
    function = piece.function(_Probe(piece, buffer))
    loops = Prover(replace(function, results=())).prove(known).loops
    return isinstance(outcome := loops[0][1], ParallelSchedule) and not outcome.scatters
