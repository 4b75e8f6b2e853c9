"""Loads and stores, in the cheapest form that their addresses across the lanes allow."""

from __future__ import annotations

from collections.abc import Callable

from treadle import ir
from treadle.emit.llvm.code import Term, constant, mangle, spell, stored, vector, zeros
from treadle.emit.llvm.scope import Scope

_WIDEST_SPACING = 4
"""Lanes up to this many scalars apart are moved in one wide access and shuffled."""


def flat_index(code: Scope, access: ir.Access) -> Term:
    """The number of the element, which fits an i32 because no buffer has more."""
    index, *inner = code.values(access.indices) or [constant(ir.I32, 0)]
    for extent, position in zip(access.buffer.shape[1:], inner, strict=True):
        index = code.op("add", code.op("mul", index, code.value(extent)), position)
    return index


def address(code: Scope, buffer: ir.Buffer, index: Term, offset: Term) -> str:
    return code.advance(code.advance(code.base(buffer), index, buffer.itemsize), offset)


class Transfer:
    """One load or store. At least one lane of its mask is on, so an address that all share is valid.

    A private buffer interleaves the lanes: the scalar at byte `b` becomes a vector at byte `b * lanes`.
    """

    def __init__(self, code: Scope, access: ir.Access, mask: Term | None) -> None:
        self.code = code
        self.mask = mask
        self.buffer = access.buffer
        self.storage = access.storage
        self.type = stored(access.storage)
        self.index = flat_index(code, access)
        self.offset = code.value(access.offset)
        self.suffix = code.module.aliasing(access.buffer)
        self.interleaved = code.lanes > 1 and code.is_private(access.buffer)
        self.uniform = self.index.lanes == self.offset.lanes == 1
        self.spacing = self._spacing()

    @property
    def scattered(self) -> bool:
        """Whether each lane needs an access of its own."""
        return not self.uniform and not self.spacing

    def _spacing(self) -> int:
        """How many scalars apart the lanes are likely to be, or 0 if not few."""
        if self.interleaved or self.offset.lanes > 1 or self.index.stride is None:
            return 0
        spacing, uneven = divmod(self.index.stride * self.buffer.itemsize, self.type.size)
        return spacing if 0 < spacing <= _WIDEST_SPACING and not uneven else 0

    def load(self) -> Term:
        code = self.code
        if self.uniform:
            lanes = code.lanes if self.interleaved else 1
            raw = code.load(self._shared_address(), self.type, lanes, self.suffix)
        else:
            result = code.cell(self.type, code.lanes)
            self._choose(
                lambda first: code.set(result, self._load_run(first)),
                lambda: code.set(result, self._gather()),
            )
            raw = code.get(result)
        if self.storage is ir.BOOL:
            return code.truth(raw)
        return code.convert("zext", raw, ir.I32) if self.storage is ir.U8 else raw

    def store(self, value: Term, blend: bool) -> None:
        code = self.code
        raw = code.convert("trunc", value, ir.U8) if self.storage is ir.U8 else code.storable(value)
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

    def _shared_address(self) -> str:
        code = self.code
        scale = code.lanes if self.interleaved else 1
        element = code.advance(code.base(self.buffer), self.index, self.buffer.itemsize * scale)
        return code.advance(element, self.offset, scale)

    def _choose(self, run: Callable[[Term], None], apart: Callable[[], None]) -> None:
        """Emits the access for evenly spaced lanes, for any lanes, or both behind a test."""
        code, index = self.code, self.index
        if not self.spacing or index.stride is None:
            apart()
        elif index.first:
            run(index.first)
        else:
            first = code.lane(index, 0)
            strays = code.op("ne", index, code.consecutive(first, code.lanes, index.stride))
            end = code.label()
            with code.when(code.any(code.both(self.mask, strays)), rarely=True):
                apart()
                code.jump(end)
            run(first)
            code.start(end)

    def _load_run(self, first: Term) -> Term:
        code, spacing = self.code, self.spacing
        width = code.lanes * spacing
        if self.mask is None and self.index.stride == 1 and self.offset.number is not None:
            # Whole elements are safe to read, and LLVM then shares one load among their fields.
            field = int(self.offset.number) // self.type.size
            pointer = code.advance(code.base(self.buffer), first, self.buffer.itemsize)
            run = code.load(pointer, self.type, width, self.suffix)
        else:
            field = 0
            pointer = f"ptr {address(code, self.buffer, first, self.offset)}"
            run = self._masked_read(f"load.{mangle(self.type, width)}.p0", pointer, self._run_mask())
        return run if spacing == 1 else code.shuffle(run, run, range(field, width, spacing))

    def _store_run(self, first: Term, value: Term) -> None:
        code, spacing = self.code, self.spacing
        pointer = address(code, self.buffer, first, self.offset)
        if spacing == 1 and self.mask is None:
            code.store(pointer, value, self.suffix)
            return
        if spacing > 1:
            value = code.shuffle(value, value, (slot // spacing for slot in range(code.lanes * spacing)))
        name = f"store.{mangle(self.type, value.lanes)}.p0"
        self._masked_write(name, value, f"ptr {pointer}", self._run_mask())

    def _run_mask(self) -> Term:
        """The mask with a gap for each scalar that lies between two lanes."""
        lanes, spacing, mask = self.code.lanes, self.spacing, self._lane_mask()
        if spacing == 1:
            return mask
        picks = (lanes if slot % spacing else slot // spacing for slot in range(lanes * spacing))
        return self.code.shuffle(mask, zeros(ir.BOOL, lanes), picks)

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
        type, lanes = self.type, mask.lanes
        arguments = (where, constant(ir.I32, type.size), mask, zeros(type, lanes))
        call = self.code.intrinsic(f"masked.{name}", spell(type, lanes), *arguments)
        return self.code.term(call + self.suffix, type, lanes)

    def _masked_write(self, name: str, value: Term, where: str, mask: Term) -> None:
        alignment = constant(ir.I32, self.type.size)
        self.code.do(
            self.code.intrinsic(f"masked.{name}", "void", value, where, alignment, mask) + self.suffix
        )
