"""Loads and stores, in the cheapest form that their addresses across the lanes allow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from treadle import ir
from treadle.backends.cpu.emit.emitters import Emitter
from treadle.backends.cpu.layouts import CACHE_LINE
from treadle.backends.llvm.instructions import Term, constant, mangle, spell, stored, vector, zeros

T = TypeVar("T")
_WIDEST_SPACING = 4
"""Lanes up to this many scalars apart are moved in one wide access and shuffled."""
_WIDEST_ELEMENT = 9
"""The same where the fields of an element share the access, and one instruction shuffles two registers."""
_PREFETCH_BYTES, _PREFETCH_ROWS = 2048, 4


def flat_index(code: Emitter, access: ir.Access, indices: list[Term] | None = None) -> Term:
    """Returns the element's flat index, which fits an i32 because no buffer has more elements."""
    index, *inner = indices or code.values(access.indices) or [constant(ir.I32, 0)]
    for extent, position in zip(access.buffer.shape[1:], inner, strict=True):
        width = code.value(extent)
        if code.lanes == 1:
            # Saying that it cannot wrap lets LLVM step through memory in inner loops.
            row = code.name(f"mul nuw nsw {index}, {width.text}")
            index = code.term(f"add nuw nsw {position}, {row}", ir.I32)
        else:
            index = code.op("add", code.op("mul", index, width), position)
    return index


def address(code: Emitter, buffer: ir.Buffer, index: Term, offset: Term) -> str:
    return code.advance(code.advance(code.base(buffer), index, buffer.itemsize), offset)


def spacing_of(index: Term, access: ir.Access, widest: int = _WIDEST_SPACING) -> int:
    """Returns how many scalars apart the lanes are likely to be, or 0 if that is not a few."""
    spacing, uneven = divmod((index.stride or 0) * access.buffer.itemsize, stored(access.storage).size)
    return spacing if 0 < spacing <= widest and not uneven else 0


def masked_read(code: Emitter, name: str, where: str, type: ir.ScalarType, mask: Term, suffix: str) -> Term:
    lanes = mask.lanes
    arguments = (where, constant(ir.I32, type.size), mask, zeros(type, lanes))
    call = code.intrinsic(f"masked.{name}", spell(type, lanes), *arguments)
    # LLVM 22 folds a later `select` into a masked load, and so moves the load past any store between them
    # (llvm-project bug 215453). It does not look through a `freeze`, which costs no instruction.
    return code.term(f"freeze {code.term(call + suffix, type, lanes)}", type, lanes)


class RowPosition(NamedTuple):
    """Says how far a vector is along its row. The next vector is likely to follow this one in memory."""

    done: Term
    prefetches: bool


class Transfer:
    """One load or store. At least one lane of its mask is on, so an address that all share is valid.

    A private buffer interleaves the lanes: the scalar at byte `b` becomes a vector at byte `b * lanes`.
    """

    walks_down = False
    """Whether an inner loop takes it from row to row, which the processor's own prefetching cannot follow."""

    def __init__(
        self,
        code: Emitter,
        access: ir.Access,
        mask: Term | None,
        step: RowPosition | None,
        is_whole: bool = False,
    ) -> None:
        """`is_whole` says that it stores one field of an element whose others are stored with it."""
        self.code = code
        self.mask = mask
        self.step = None if mask else step
        self.prefetches = bool(step and step.prefetches)
        self.buffer = access.buffer
        self.storage = access.storage
        self.type = stored(access.storage)
        self.index = flat_index(code, access)
        self.offset = code.value(access.offset)
        self.suffix = code.aliasing(access.buffer)
        self.interleaved = code.lanes > 1 and code.is_private(access.buffer)
        self.is_reversed = not self.interleaved and self.offset.lanes == 1 and self.index.stride == -1
        """Whether the lanes walk backwards through memory. It then works on them in the opposite order."""
        if self.is_reversed:
            self.index, self.step = self._ordered(self.index)._replace(stride=1), None
            self.mask = mask and self._ordered(mask)
        self.uniform = self.index.lanes == self.offset.lanes == 1
        is_shared = (
            (is_whole or not access.writes) and self.index.stride == 1 and self.offset.number is not None
        )
        widest = _WIDEST_ELEMENT if is_shared and code.module.machine.avx512 else _WIDEST_SPACING
        self.spacing = (
            0 if self.interleaved or self.offset.lanes > 1 else spacing_of(self.index, access, widest)
        )

    @property
    def scattered(self) -> bool:
        """Whether each lane needs an access of its own."""
        return not self.uniform and not self.spacing

    def load(self) -> Term:
        code = self.code
        if self.uniform:
            lanes = code.lanes if self.interleaved else 1
            raw = code.load(self._shared_address(), self.type, lanes, self.suffix)
        else:
            raw = self._ordered(self._choose(self._load_run, self._gather))
        if self.buffer.space != "storage":
            # It may never have been stored, and an undefined index would pass its check and stray.
            raw = code.term(f"freeze {raw}", raw.type, raw.lanes)
        if self.storage is ir.BOOL:
            return code.truth(raw)
        return code.convert("zext", raw, ir.I32) if self.storage is ir.U8 else raw

    def store(self, value: Term, blend: bool) -> None:
        code = self.code
        raw = self._raw(value)
        if self.uniform and self.interleaved:
            pointer = self._shared_address()
            if blend and self.mask:
                raw = code.op("select", self.mask, raw, code.load(pointer, self.type, code.lanes))
            code.store(pointer, code.spread(raw, code.lanes))
        elif self.uniform and raw.lanes == 1:
            code.store(self._shared_address(), raw, self.suffix)
        else:
            wide = code.spread(raw, code.lanes)
            self._choose(lambda first: self._store_run(first, wide), lambda: self._scatter(wide))

    def store_element(self, fields: list[Term]) -> None:
        """Stores all of each lane's element, whose scalars lie side by side, with no gaps in the masks."""
        code, width = self.code, self._piece_lanes()
        raw = [code.spread(self._raw(field), code.lanes) for field in fields]

        def run(first: Term) -> None:
            start = self._run_address(first, constant(ir.I32, 0))
            parts = (
                [code.shuffle(x, x, range(at, at + width)) for x in raw] for at in range(0, code.lanes, width)
            )
            for number, piece in enumerate(x for part in parts for x in self._woven(part)):
                slot = number * width
                pointer = code.advance(start, slot, self.type.size)
                if self.mask is None:
                    code.store(pointer, piece, self.suffix)
                else:
                    name, mask = (
                        f"store.{mangle(self.type, width)}.p0",
                        self._piece_mask(slot, width, whole=True),
                    )
                    self._masked_write(name, piece, f"ptr {pointer}", mask)

        def apart() -> None:
            for number, field in enumerate(raw):
                self.offset = constant(ir.I32, number * self.type.size)
                self._scatter(field)

        self._choose(run, apart)

    def prefetch_next_line(self) -> None:
        """For one of more streams of stores than the processor's own prefetching can follow."""
        if self.buffer.space == "storage":
            self.code.prefetch(self.code.advance(self._shared_address(), CACHE_LINE))

    def _raw(self, value: Term) -> Term:
        code, value = self.code, self._ordered(value)
        return code.convert("trunc", value, ir.U8) if self.storage is ir.U8 else code.storable(value)

    def _ordered(self, value: Term) -> Term:
        return (
            self.code.shuffle(value, value, reversed(range(value.lanes)))
            if self.is_reversed and value.lanes > 1
            else value
        )

    def _shared_address(self) -> str:
        code = self.code
        scale = code.lanes if self.interleaved else 1
        element = code.advance(code.base(self.buffer), self.index, self.buffer.itemsize * scale)
        return code.advance(element, self.offset, scale)

    def _choose(self, run: Callable[[Term], T], apart: Callable[[], T]) -> T:
        """Emits the access for evenly spaced lanes, for any lanes, or both behind a test."""
        code, index = self.code, self.index
        if not self.spacing or index.stride is None:
            return apart()
        if index.first:
            return run(index.first)
        first = code.lane(index, 0)
        strays = code.op("ne", index, code.consecutive(first, code.lanes, index.stride))
        end = code.label()
        with code.when(code.any(code.both(self.mask, strays)), rarely=True):
            # Only here does a load need a cell. LLVM's time grows with their number times that of the blocks.
            loaded: Any = apart()
            result = loaded and code.cell_of(loaded)
            code.jump(end)
        loaded = run(first)
        if result:
            code.set(result, loaded)
        code.start(end)
        return cast(T, result and code.get(result))

    def _run_address(self, first: Term, offset: Term) -> str:
        """Returns a run's address in a form that spares LLVM from widening an i32 index in every step.

        The index less the row's progress is mostly the same along the row, and cannot wrap, since neither
        is negative. LLVM then steps through memory with one register.
        """
        code = self.code
        if self.step is None or self.index.stride != 1:
            return address(code, self.buffer, first, offset)
        origin = address(code, self.buffer, code.op("sub", first, self.step.done), offset)
        return code.advance(origin, self.step.done, self.buffer.itemsize)

    def _load_run(self, first: Term) -> Term:
        code, spacing, width = self.code, self.spacing, self._piece_lanes()
        # Whole elements are safe to read, and LLVM then shares the loads among their fields.
        whole = self.index.stride == 1 and self.offset.number is not None
        field = int(self.offset.number or 0) // self.type.size if whole else 0
        start = self._run_address(first, constant(ir.I32, 0) if whole else self.offset)
        if self.prefetches and not self.is_reversed:
            self._prefetch(start)
        elif self.walks_down:
            row = code.value(self.buffer.shape[-1])
            self._prefetch(code.advance(start, row, _PREFETCH_ROWS * self.buffer.itemsize), 0)
        pieces = []
        for slot in range(0, code.lanes * spacing, width):
            pointer = code.advance(start, slot, self.type.size)
            if whole and self.mask is None:
                pieces.append(code.load(pointer, self.type, width, self.suffix))
            else:
                name = f"load.{mangle(self.type, width)}.p0"
                pieces.append(
                    self._masked_read(name, f"ptr {pointer}", self._piece_mask(slot, width, whole=whole))
                )
        groups = (pieces[at : at + spacing] for at in range(0, len(pieces), spacing))
        return code.join([self._thin(group, field) for group in groups])

    def _prefetch(self, start: str, ahead: int = _PREFETCH_BYTES) -> None:
        """Keeps memory busy across page boundaries, and while a reduction folds. It cannot fault."""
        code = self.code
        for line in range(0, code.lanes * self.spacing * self.type.size, CACHE_LINE):
            code.prefetch(code.advance(start, line + ahead))

    def _thin(self, pieces: list[Term], field: int) -> Term:
        """Gathers every nth scalar of n vectors, from `field` on, into one vector."""
        result, *rest = pieces
        width = result.lanes
        if len(pieces) % 2 == 0:
            # The fields of one parity share this step, so all together take n log n shuffles and not n².
            pairs = zip(pieces[::2], pieces[1::2], strict=True)
            halved = [self.code.shuffle(*pair, range(field % 2, 2 * width, 2)) for pair in pairs]
            return self._thin(halved, field // 2)
        slots = range(field, width * len(pieces), len(pieces))
        picks = [slot % width for slot in slots]
        for number, piece in enumerate(rest, 1):
            for lane, slot in enumerate(slots):
                if slot // width == number:
                    picks[lane] = width + slot % width
            result = self.code.shuffle(result, piece, picks)
            picks = list(range(width))
        return result

    def _woven(self, fields: list[Term]) -> list[Term]:
        """The inverse of `_thin`: n vectors in which the scalars of the n fields take turns."""
        shuffle, count, width = self.code.shuffle, len(fields), fields[0].lanes
        if count % 2 == 0:
            turns = [at // 2 + at % 2 * width for at in range(2 * width)]
            pairs = zip(self._woven(fields[::2]), self._woven(fields[1::2]), strict=True)
            return [shuffle(*pair, half) for pair in pairs for half in (turns[:width], turns[width:])]
        pieces = []
        for first in range(0, count * width, width):
            places = range(first, first + width)
            piece, picks = fields[0], [at // count for at in places]
            for number, other in enumerate(fields[1:], 1):
                picks = [
                    width + at // count if at % count == number else x
                    for x, at in zip(picks, places, strict=True)
                ]
                piece, picks = shuffle(piece, other, picks), list(range(width))
            pieces.append(piece)
        return pieces

    def _store_run(self, first: Term, value: Term) -> None:
        code, spacing, width = self.code, self.spacing, self._piece_lanes()
        start = self._run_address(first, self.offset)
        if spacing == 1 and self.mask is None:
            code.store(start, value, self.suffix)
            return
        for slot in range(0, code.lanes * spacing, width):
            piece = code.shuffle(value, value, (at // spacing for at in range(slot, slot + width)))
            pointer = f"ptr {code.advance(start, slot, self.type.size)}"
            mask = self._piece_mask(slot, width)
            self._masked_write(f"store.{mangle(self.type, width)}.p0", piece, pointer, mask)

    def _piece_lanes(self) -> int:
        """Spaced runs move a register at a time, since LLVM takes wider shuffles apart lane by lane."""
        register = max(2, 4 * self.code.module.machine.lanes // self.type.size)
        return self.code.lanes if self.spacing == 1 else min(self.code.lanes, register)

    def _piece_mask(self, slot: int, width: int, *, whole: bool = False) -> Term:
        """Returns part of the mask. Unless it is for `whole` elements, it leaves out all but their first."""
        lanes, spacing = self.code.lanes, self.spacing
        picks = (lanes if at % spacing and not whole else at // spacing for at in range(slot, slot + width))
        return self.code.shuffle(self._lane_mask(), zeros(ir.BOOL, lanes), picks)

    def _lane_mask(self) -> Term:
        return self.mask or vector(ir.BOOL, [True] * self.code.lanes)

    def _pointers(self) -> str:
        code, lanes = self.code, self.code.lanes
        scale = lanes if self.interleaved else 1
        steps = [(self.offset, scale), (self.index, self.buffer.itemsize * scale)]
        if self.interleaved:
            steps.append((vector(ir.I32, range(lanes)), self.type.size))
        elif self.uniform:
            steps.append((zeros(ir.I32, lanes), 1))
        pointers = f"ptr {code.base(self.buffer)}"
        for count, size in sorted(steps, key=lambda step: step[0].lanes):
            moved = code.name(f"getelementptr [{size} x i8], {pointers}, {count}")
            pointers = f"ptr {moved}" if count.lanes == 1 else f"<{lanes} x ptr> {moved}"
        return pointers

    def _gather(self) -> Term:
        lanes = self.code.lanes
        name = f"gather.{mangle(self.type, lanes)}.v{lanes}p0"
        return self._masked_read(name, self._pointers(), self._lane_mask())

    def _scatter(self, value: Term) -> None:
        name = f"scatter.{mangle(self.type, value.lanes)}.v{value.lanes}p0"
        self._masked_write(name, value, self._pointers(), self._lane_mask())

    def _masked_read(self, name: str, where: str, mask: Term) -> Term:
        return masked_read(self.code, name, where, self.type, mask, self.suffix)

    def _masked_write(self, name: str, value: Term, where: str, mask: Term) -> None:
        alignment = constant(ir.I32, self.type.size)
        call = self.code.intrinsic(f"masked.{name}", "void", value, where, alignment, mask)
        self.code.do(call + self.suffix)
