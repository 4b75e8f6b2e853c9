"""A workgroup collects its scatters and appends in shared memory, and hands them over as it ends.

Updates of one word in device memory take turns across the whole device, and those in shared memory only
within a workgroup.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from treadle import ir
from treadle.backends.gpu import words
from treadle.compiler.analysis.contention import Append, appends, scatters
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.analysis.folds import identity
from treadle.ir.counting import flat_index, product, unflatten

HostNumber = Callable[[ir.Value], int | None]
"""Gives a value's number if the host has it. That may be a `SymInt`, so comparing it records a guard."""

_LOCAL_ID = ir.builtin("local_id")
_MOST_BYTES = 24 << 10
"""More would leave room for fewer workgroups on each core."""
_LIST_OVERHEAD = 32
_SMALLEST_SCATTER = 256


class Collected(NamedTuple):
    """A buffer with a stand-in in shared memory."""

    buffer: ir.Buffer
    size: int
    """The stand-in's length: in words for a scatter, and in elements for a list."""
    family: str | None
    """The operation of a scatter, such as `add`, or None for a list."""


def choose_collected(loop: ir.Parallel, tile: int, room: int, known: HostNumber) -> tuple[Collected, ...]:
    """Returns what pays for workgroups of `tile` iterations with `room` bytes of shared memory left."""
    room = min(room, _MOST_BYTES)
    chosen = []
    for buffer, family in scatters(loop).items():
        count = known(product(buffer.shape))
        if count and buffer.unit and buffer.unit.size == 4:
            # Rounded up, so that arrays of other sizes mostly need the same shader.
            size = max(1 << (count * buffer.itemsize // 4 - 1).bit_length(), _SMALLEST_SCATTER)
            if size <= tile and 4 * size <= room:
                chosen.append(Collected(buffer, size, family))
                room -= 4 * size
    found = appends(loop.body)
    lists = dict.fromkeys(append.elements for append in found if known(append.elements.shape[0]))
    repeats = 4 if Effects(loop.body).loops else 1
    for buffer in lists:
        wanted = tile * repeats * sum(append.elements is buffer for append in found)
        size = min(wanted, (room // len(lists) - _LIST_OVERHEAD) // buffer.itemsize)
        chosen += [Collected(buffer, size, None)] if size >= 32 else []
    return tuple(chosen)


def collect(code: ir.Block, collected: Sequence[Collected], workgroup: int) -> ir.Block:
    """Rewrites an invocation's code to use the stand-ins."""
    scattered = {each.buffer: _SharedScatter(each, workgroup) for each in collected if each.family}
    sizes = {each.buffer: each.size for each in collected if not each.family}
    found = [append for append in appends(code) if append.elements in sizes]
    lists = {each.elements: _SharedList(each, sizes[each.elements], workgroup) for each in found}
    stand_ins: list[_SharedScatter | _SharedList] = [*scattered.values(), *lists.values()]
    if not stand_ins:
        return code
    made = [statement for each in stand_ins for statement in each.start()]
    made += [ir.Barrier(), *_Redirector(scattered, lists, found).block(code), ir.Barrier()]
    made += (statement for each in lists.values() for statement in each.reserve())
    made += [ir.Barrier()] if lists else []
    return made + [statement for each in stand_ins for statement in each.hand_over()]


def _shared_out(size: int, workgroup: int, limit: ir.Value, work: Callable[[ir.Value], ir.Block]) -> ir.Block:
    """The invocations do `work` for each position below `limit`, which is at most `size`."""
    turn = ir.Slot("turn", ir.I32)
    position = turn * workgroup + _LOCAL_ID
    turns = ir.const(ir.I32, -(-size // workgroup))
    return [ir.For(turn, ir.ZERO, turns, ir.ONE, [ir.If(position < limit, work(position))])]


class _SharedScatter:
    """A private copy of a small array, which starts as the operation's identity and is merged at the end."""

    def __init__(self, collected: Collected, workgroup: int) -> None:
        self._buffer, self._size, family = collected
        assert family and self._buffer.unit
        self._family, self._type = family, self._buffer.unit
        self._width = self._buffer.itemsize // 4
        used = product(self._buffer.shape) * self._width
        self._for_each_word = functools.partial(_shared_out, self._size, workgroup, used)
        self._identity = identity(family, self._type)
        self._shared = words.shared_array(self._buffer.name, self._size, self._type)

    def start(self) -> ir.Block:
        return self._for_each_word(lambda at: [words.store(self._shared, at, self._identity)])

    def update(self, atomic: ir.Atomic) -> ir.Atomic:
        word = flat_index(atomic.indices, self._buffer.shape) * self._width + (atomic.offset >> 2)
        return words.atomic(self._shared, word, atomic.operation, *atomic.operands)

    def hand_over(self) -> ir.Block:
        def merge(at: ir.Value) -> ir.Block:
            total = words.load(self._shared, at)
            *indices, word = unflatten(at, [*self._buffer.shape, ir.const(ir.I32, self._width)])
            update = ir.Atomic(self._buffer, tuple(indices), word * 4, self._type, self._family, (total,))
            is_touched = ir.op("ne", ir.bitcast(total, ir.U32), ir.bitcast(self._identity, ir.U32))
            return [total, ir.If(is_touched, [update])]

        return self._for_each_word(merge)


class _SharedList:
    """A workgroup's appended elements, for which it reserves room once. Any excess is appended directly."""

    def __init__(self, first: Append, size: int, workgroup: int) -> None:
        self._first, self._size, self._workgroup = first, size, workgroup
        elements = self._first.elements
        shape = (ir.const(ir.I32, size),)
        self._shared = ir.Buffer(elements.name, shape, elements.itemsize, elements.unit, "shared")
        self._asked, self._start = words.shared_array("asked", 1), words.shared_array("start", 1)

    def start(self) -> ir.Block:
        return [ir.If(ir.op("eq", _LOCAL_ID, 0), [words.store(self._asked, ir.ZERO, words.word(0))])]

    def append(self, stores: list[ir.Store], directly: ir.Block) -> ir.Block:
        place = words.atomic(self._asked, ir.ZERO, "add", words.word(1))
        index = (ir.cast(place, ir.I32),)
        kept: ir.Block = [ir.Store(self._shared, index, x.offset, x.storage, x.value) for x in stores]
        pulled_back = words.atomic(self._asked, ir.ZERO, "min", words.word(self._size))
        excess = [ir.If(place >= ir.FAR_PAST_FULL, [pulled_back]), *directly]
        return [place, ir.If(place < self._size, kept, excess)]

    def _count(self, out: ir.Block) -> ir.Value:
        out.append(asked := words.load(self._asked, ir.ZERO))
        return ir.cast(ir.op("min", asked, self._size), ir.I32)

    def reserve(self) -> ir.Block:
        code: ir.Block = []
        count, header = self._count(code), self._first.taken.buffer
        taken = words.atomic(header, ir.ZERO, "add", count)
        start = ir.cast(taken, ir.U32)
        pulled_back = words.atomic(header, ir.ZERO, "exchange", self._first.elements.shape[0] + 1)
        guard = ir.If(start >= ir.FAR_PAST_FULL, [pulled_back])
        code.append(ir.If(count > 0, [taken, guard, words.store(self._start, ir.ZERO, start)]))
        return [ir.If(ir.op("eq", _LOCAL_ID, 0), code)]

    def hand_over(self) -> ir.Block:
        code: ir.Block = [start := words.load(self._start, ir.ZERO)]
        elements, stores = self._first.elements, self._first.stores
        capacity = ir.cast(elements.shape[0], ir.U32)
        kept = ir.op("min", self._count(code), ir.cast(capacity - ir.op("min", start, capacity), ir.I32))

        def copy(at: ir.Value) -> ir.Block:
            loads = [ir.Load(self._shared, (at,), each.offset, each.storage) for each in stores]
            index = (ir.cast(start, ir.I32) + at,)
            return [*loads, *(ir.Store(elements, index, each.offset, each.storage, each) for each in loads)]

        return code + _shared_out(self._size, self._workgroup, kept, copy)


class _Redirector(ir.Rewriter):
    def __init__(
        self,
        scattered: dict[ir.Buffer, _SharedScatter],
        lists: dict[ir.Buffer, _SharedList],
        found: list[Append],
    ) -> None:
        super().__init__()
        self._scattered, self._lists = scattered, lists
        self._appends: dict[ir.Statement, Append] = {append.taken: append for append in found}
        self._replaced = {statement for append in found for statement in append.following}

    def statement(self, statement: ir.Statement) -> None:
        if statement in self._appends:
            self._append(self._appends[statement])
        elif isinstance(statement, ir.Atomic) and statement.buffer in self._scattered:
            self.emit(self._scattered[statement.buffer].update(self.copy(statement)))
        elif statement not in self._replaced:
            super().statement(statement)

    def _append(self, append: Append) -> None:
        self.out += map(self.copy, append.reads)
        stores = list(map(self.copy, append.stores))
        directly = Omitter(self.mapping, append.reads).block([append.taken, *append.following])
        self.out += self._lists[append.elements].append(stores, directly)


class Omitter(ir.Rewriter):
    """Leaves out some reads, for which its mapping already has a value."""

    def __init__(self, mapping: Mapping[ir.Value, ir.Value], omitted: Container[object]) -> None:
        super().__init__(mapping)
        self._omitted = omitted

    def statement(self, statement: ir.Statement) -> None:
        if statement not in self._omitted:
            super().statement(statement)
