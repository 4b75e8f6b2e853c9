"""An exact scatter as three ordinary loops over integer digits.

The first looks at the old values, the second is the author's and adds each term to its number's digits, and
the third rounds each number that had terms. Digit `p` of all the numbers lies in plane `p`, and the first two
loops find which planes are in use, so the others are never touched. The memory is all zeros before and after.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from treadle import ir
from treadle.compiler.analysis.folds import Fold
from treadle.compiler.passes.reductions import reduction_of
from treadle.compiler.scatters.digits import MINUS_INFINITY, PLUS_INFINITY, Parts, Rounder, flagged_bits
from treadle.compiler.scatters.methods import SPARSE, Destination, ScatterMethod, is_sum
from treadle.ir.counting import ceil_div, flat_index, unflatten

_NOT_MINUS_ZERO, _LISTED = 4, 8
"""More flags: the number has a term that is not -0.0, and it is in the list of a sparse scatter."""
_NOWHERE = ir.I32.highest
_RUN = 8
"""How many old values an iteration looks at, so that its reductions count for little."""


def _count(start: ir.Value, stop: ir.Value, body: Callable[[ir.Value], ir.Block]) -> ir.For:
    index = ir.Slot("plane", ir.I32)
    return ir.For(index, start, stop, ir.ONE, body(index))


def _update(var: ir.Var, operator: str, value: ir.Value) -> ir.Block:
    return [held := ir.Get(var), ir.Set(var, ir.op(operator, held, value))]


class _Range:
    """The lowest and the highest of the values that some code uses."""

    def __init__(self, name: str) -> None:
        self._vars = ir.Var(name, ir.I32), ir.Var(name, ir.I32)
        self._starts = ir.const(ir.I32, _NOWHERE), ir.const(ir.I32, -1)
        self.reductions = tuple(
            reduction_of(Fold(operator, (var,), (var,)), (start,))
            for operator, var, start in zip(("min", "max"), self._vars, self._starts, strict=True)
        )
        self.lowest, self.highest = (each.results[0] for each in self.reductions)
        """Those over all iterations, after a loop that has its `reductions`."""

    def start(self) -> ir.Block:
        return list(map(ir.Set, self._vars, self._starts))

    def use(self, lowest: ir.Value, highest: ir.Value) -> ir.Block:
        return [*_update(self._vars[0], "min", lowest), *_update(self._vars[1], "max", highest)]

    def so_far(self, out: ir.Block) -> tuple[ir.Value, ir.Value]:
        out += (gets := [ir.Get(var) for var in self._vars])
        return gets[0], gets[1]


class _Sighting:
    """Whether any iteration of a loop has met something."""

    def __init__(self) -> None:
        self._var = ir.Var("seen", ir.I32)
        self.reductions = (reduction_of(Fold("or", (self._var,), (self._var,)), (ir.ZERO,)),)
        self.has_seen = ir.op("ne", self.reductions[0].results[0], 0)

    def start(self) -> ir.Block:
        return [ir.Set(self._var, ir.ZERO)]

    def see(self) -> ir.Set:
        return ir.Set(self._var, ir.ONE)


def _surveying(loop: ir.Parallel, surveys: Sequence[_Range | _Sighting]) -> ir.Parallel:
    body = [*(x for each in surveys for x in each.start()), *loop.body]
    return replace(
        loop, body=body, reductions=(*loop.reductions, *(x for each in surveys for x in each.reductions))
    )


class Digits:
    """The digits of a window of one type's numbers. They take `size` words of `memory` from `start`."""

    def __init__(
        self,
        destinations: Sequence[Destination],
        method: ScatterMethod,
        memory: ir.Buffer,
        start: ir.Value,
        turn: ir.Value,
    ) -> None:
        self._method, self._memory, self._start = method, memory, start
        self.type = destinations[0].type
        self._format, self._planes = method.format(self.type), method.planes(self.type)
        # Only numbers that need several passes can be more than an `i32` counts.
        self._wide = ir.I64 if method.passes > 1 else ir.I32
        self._firsts: dict[Destination, ir.Value] = {}
        total: ir.Value = ir.const(self._wide, 0)
        for each in destinations:
            self._firsts[each], total = total, total + each.numbers(self._wide)
        window = ceil_div(total, method.passes)
        self._window, self._skipped = ir.cast(window, ir.I32), window * ir.cast(turn, self._wide)
        self._present = ir.cast(ir.op("max", ir.op("min", window, total - self._skipped), 0), ir.I32)
        self.size = self._window * (method.copies * self._planes)
        self._list = start + self.size
        if method.is_sparse:
            self.size += ir.cast(ir.op("floordiv", total, SPARSE), ir.I32) + 2
        self._old_planes, self._minus_zero = _Range("old_plane"), _Sighting()
        self._used, self._numbers, self._flagged = _Range("plane"), _Range("number"), _Sighting()
        self.surveys = (self._used, self._numbers, self._flagged) if method.is_surveyed else ()
        """What the author's loop must find out."""

    def _place(self, plane: ir.Value | int, number: ir.Value) -> ir.Value:
        return self._start + self._window * self._method.copies * plane + number

    def _word(self, index: ir.Value) -> tuple[ir.Buffer, tuple[ir.Value], ir.Value, ir.ScalarType]:
        return self._memory, (index,), ir.ZERO, self._method.word

    def _taken(self, out: ir.Block, index: ir.Value) -> ir.Value:
        """Reads a word as an `i64`, and leaves it zero."""
        word = ir.Load(*self._word(index))
        out += [word, ir.If(ir.op("ne", word, 0), [ir.Store(*self._word(index), ir.const(word.type, 0))])]
        return ir.cast(word, ir.I64)

    def _at_number(self, number: ir.Value, access: Callable[..., ir.Block]) -> ir.Block:
        """Returns what `access` makes of the buffer, indices, offset and type of a number in the window."""
        code: ir.Block = []
        for each, first in reversed(self._firsts.items()):
            own = ir.cast(number, self._wide) + self._skipped - first
            element = ir.op("quot", own, len(each.offsets))
            which, offsets = ir.cast(own - element * len(each.offsets), ir.I32), each.offsets
            offset = which * self.type.size + offsets[0]
            if offsets[-1] - offsets[0] != (len(offsets) - 1) * self.type.size:
                offset = ir.op("pick", which, *(ir.const(ir.I32, x) for x in offsets))
            indices = tuple(unflatten(ir.cast(element, ir.I32), each.buffer.shape))
            made = access(
                each.buffer, indices, offset if len(offsets) > 1 else ir.const(ir.I32, offsets[0]), self.type
            )
            code = [ir.If(own < each.numbers(self._wide), made, code)] if code else made
        return code

    def _old_value(self, out: ir.Block, number: ir.Value) -> Parts:
        var = ir.Var("old", self.type)
        out += [
            *self._at_number(number, lambda *place: [x := ir.Load(*place), ir.Set(var, x)]),
            old := ir.Get(var),
        ]
        return Parts(self._format, old)

    def before(self, loop: ir.Parallel) -> ir.Block:
        """Finds the planes of the old values, and whether one is -0.0, for which the terms' signs count."""
        if self._method.is_sparse or not self._method.is_surveyed:
            return []
        first, extent = ir.Slot("number", ir.I32), ceil_div(self._present, _RUN)

        def look(turn: ir.Value) -> ir.Block:
            code: ir.Block = []
            old = self._old_value(code, first + turn * extent)
            code += [
                ir.If(old.is_term, self._old_planes.use(old.place, old.last_place))
            ] * self._method.in_step
            code.append(ir.If(ir.op("eq", old.bits, self._format.minus_zero), [self._minus_zero.see()]))
            return [ir.If(first + turn * extent < self._present, code)]

        body: ir.Block = [_count(ir.ZERO, ir.const(ir.I32, _RUN), look)]
        made = ir.Parallel((first,), (extent,), body, span=loop.span, label=loop.label)
        return [_surveying(made, [self._minus_zero, *[self._old_planes] * self._method.in_step])]

    def add(self, update: ir.Atomic, spread: ir.Value | None) -> ir.Block:
        """`spread` chooses among the copies, unless each worker has its own."""
        each = next(x for x in self._firsts if x.buffer is update.buffer)
        which = ir.op("quot", update.offset, self.type.size)
        if (offset := ir.number_of(update.offset)) is not None:
            which = ir.const(ir.I32, each.offsets.index(int(offset)))
        element = ir.cast(flat_index(update.indices, each.buffer.shape), self._wide)
        own = self._firsts[each] + element * len(each.offsets) + ir.cast(which, self._wide) - self._skipped
        code: ir.Block = []
        sign_counts = ir.TRUE if self._method.is_sparse else self._minus_zero.has_seen
        if not self._method.is_surveyed:
            code.append(old := ir.Load(update.buffer, update.indices, update.offset, self.type))
            sign_counts = ir.op("eq", Parts(self._format, old).bits, self._format.minus_zero)
        code += self._add_term(
            Parts(self._format, update.operands[0]), ir.cast(own, ir.I32), sign_counts, spread
        )
        is_inside = ir.cast(own, self._wide.unsigned) < ir.cast(self._window, self._wide.unsigned)
        return [ir.If(is_inside, code)] if self._method.passes > 1 else code

    def _add_term(
        self, term: Parts, number: ir.Value, sign_counts: ir.Value, spread: ir.Value | None
    ) -> ir.Block:
        method = self._method

        def atomic(operation: str, plane: ir.Value | int, value: ir.Value) -> ir.Atomic:
            operands = (ir.cast(value, method.word),)
            if spread is None:
                place = self._word(self._place(plane, number))
                return ir.ReplicatedAtomic(*place, operation, operands, self._window, method.copies)
            copy = (spread & method.copies - 1) * self._window
            return ir.Atomic(*self._word(self._place(plane, number + copy)), operation, operands)

        code: ir.Block = []
        if method.word is ir.I64:
            pieces = term.pieces(method.pieces(self.type))
            for at, piece in enumerate(pieces):
                code.append(old := atomic("add", term.place + at, piece))
                if method.may_overflow:
                    is_crowded = ir.cast(old + (1 << 62), ir.U64) >= 1 << 63
                    code.append(ir.If(is_crowded, self._make_room(term.place + at, atomic)))
            code += self._used.use(term.place, term.place + (len(pieces) - 1))
        else:
            code += self._with_carries(term, lambda plane, value: atomic("add", plane, value))
        counts = ir.op("ne", term.bits, self._format.minus_zero) & sign_counts
        flags = (
            term.flags | ir.select(counts, ir.const(ir.I32, _NOT_MINUS_ZERO), 0) | _LISTED * method.is_sparse
        )
        flagging: ir.Block = [before := atomic("or", self._planes - 1, flags), self._flagged.see()]
        if method.is_sparse:
            slot = ir.Atomic(*self._word(self._list), "add", (ir.const(method.word, 1),))
            entry = ir.Store(
                *self._word(self._list + ir.cast(slot, ir.I32) + 1), ir.cast(number, method.word)
            )
            flagging.append(ir.If(ir.op("eq", before, 0), [slot, entry]))
        return [
            *self._numbers.use(number, number),
            ir.If(term.is_term, code),
            ir.If(ir.TRUE if method.is_sparse else ir.op("ne", flags, 0), flagging),
        ]

    def _make_room(self, plane: ir.Value, atomic: Callable[..., ir.Atomic]) -> ir.Block:
        """Moves a word's upper half to the digit that has its weight. Several may do so at once."""
        upper, taken = plane + 32 // self._format.digit_bits, atomic("exchange", plane, ir.ZERO)
        moved = [atomic("add", plane, taken & ir.U32.highest), atomic("add", upper, taken >> 32)]
        return [taken, *moved, *self._used.use(upper, upper)]

    def _with_carries(self, term: Parts, add: Callable[[ir.Value, ir.Value], ir.Atomic]) -> ir.Block:
        """Whatever a word cannot take goes to the next. Past the term's own digits that is rare."""
        rest, plane = ir.Var("rest", ir.I64), ir.Var("plane", ir.I32)

        def step(more: ir.Value | int) -> ir.Block:
            value, at = ir.Get(rest), ir.Get(plane)
            old = add(at, value)
            carry = ir.cast(old, ir.I64) + value - ir.cast(old + ir.cast(value, ir.I32), ir.I64) >> 32
            return [value, at, old, ir.Set(rest, carry + more), ir.Set(plane, at + 1)]

        first, *others = term.wide_pieces()
        code = [ir.Set(rest, first), ir.Set(plane, term.place), *step(others[0] if others else 0)]
        left = ir.Get(rest)
        further: ir.Block = [left, ir.If(ir.op("eq", left, 0), [ir.Break()]), *step(0)]
        for _ in range(1 + len(others)):
            code += [any_left := ir.Get(rest), ir.If(ir.op("ne", any_left, 0), step(0))]
        code += [any_left := ir.Get(rest), ir.If(ir.op("ne", any_left, 0), [ir.Loop(further)])]
        end = ir.Get(plane)
        return [*code, end, *self._used.use(term.place, end - 1)]

    def _in_copies(
        self, plane: ir.Value | int, number: ir.Value, use: Callable[[ir.Value], ir.Block]
    ) -> ir.Block:
        place, copies = self._place(plane, number), ir.const(ir.I32, self._method.copies)
        return (
            use(place)
            if copies is ir.ONE
            else [_count(ir.ZERO, copies, lambda x: use(place + x * self._window))]
        )

    def after(self, loop: ir.Parallel) -> ir.Block:
        code: ir.Block = []
        counter, body = ir.Slot("number", ir.I32), ir.Block()
        extent, number = self._present, ir.cast(counter, ir.I32)
        if self._method.is_sparse:
            extent = ir.cast(self._taken(code, self._list), ir.I32)
            number = ir.cast(self._taken(body, self._list + counter + 1), ir.I32)
        if self._method.is_surveyed:
            is_used = (self._numbers.lowest <= number) & (number <= self._numbers.highest)
            planes = self._used.lowest, self._used.highest
            body.append(ir.If(is_used, self._finish(number, *planes, self._flagged.has_seen)))
        else:
            body += self._finish(number, ir.ZERO, ir.const(ir.I32, self._planes - 2), ir.TRUE)
        return [*code, ir.Parallel((counter,), (extent,), body, span=loop.span, label=loop.label)]

    def _finish(self, number: ir.Value, lowest: ir.Value, highest: ir.Value, has_flags: ir.Value) -> ir.Block:
        """Rounds a number, if it has digits in these planes or flags."""
        flags, own = ir.Var("flags", ir.I32), _Range("own_plane")

        def take_flags(place: ir.Value) -> ir.Block:
            out: ir.Block = []
            word = self._taken(out, place)
            return out + _update(flags, "or", ir.cast(word, ir.I32))

        def look(plane: ir.Value, place: ir.Value) -> ir.Block:
            is_used = ir.op("ne", word := ir.Load(*self._word(place)), 0)
            return [word, *own.use(ir.select(is_used, plane, _NOWHERE), ir.select(is_used, plane, -1))]

        code = [ir.Set(flags, ir.ZERO), *own.start()]
        code.append(_count(lowest, highest + 1, lambda x: self._in_copies(x, number, partial(look, x))))
        code += [
            ir.If(has_flags, self._in_copies(self._planes - 1, number, take_flags)),
            flagged := ir.Get(flags),
        ]
        planes = own.so_far(code)
        has_digits = planes[1] >= 0
        rounding = self._round(
            number, flagged, has_digits, *((lowest, highest) if self._method.in_step else planes)
        )
        return [*code, ir.If(has_digits | ir.op("ne", flagged, 0), rounding)]

    def _round(
        self, number: ir.Value, flags: ir.Value, has_digits: ir.Value, lowest: ir.Value, highest: ir.Value
    ) -> ir.Block:
        format, rounder, width = self._format, Rounder(self._format), self._format.digit_bits
        # The words of several copies could overflow if they were added whole.
        halves = [ir.Var("half", ir.I64) for _ in range(2)]
        code = rounder.start()
        old = self._old_value(code, number)
        low, high = ir.select(old.is_term, old.place, _NOWHERE), ir.select(old.is_term, old.last_place, -1)
        if self._method.in_step:
            low, high = self._old_planes.lowest, self._old_planes.highest

        def take(place: ir.Value) -> ir.Block:
            out: ir.Block = []
            word = self._taken(out, place)
            return (
                out
                + _update(halves[0], "add", word & (1 << width) - 1)
                + _update(halves[1], "add", word >> width)
            )

        def digit(plane: ir.Value) -> ir.Block:
            piece: ir.Value = ir.const(ir.I64, 0)
            for at, each in enumerate(old.wide_pieces()):
                piece = ir.select(old.is_term & ir.op("eq", plane, old.place + at), each, piece)
            fetch = ir.If((lowest <= plane) & (plane <= highest), self._in_copies(plane, number, take))
            gets = [ir.Get(each) for each in halves]
            start = map(ir.Set, halves, (piece, ir.const(ir.I64, 0)))
            return [*start, fetch, *gets, *rounder.take(plane, gets[0], gets[1])]

        end = ir.op("max", high, highest) + 1
        code.append(_count(ir.op("min", low, lowest), end, digit))
        code += rounder.take_carry(end)
        is_cancelled = ir.op("eq", old.bits, format.minus_zero) & ir.op("ne", flags & _NOT_MINUS_ZERO, 0)
        finite = ir.select(has_digits, rounder.rounded(code), ir.select(is_cancelled, 0, old.bits))
        infinite = (flags | old.flags) & (PLUS_INFINITY | MINUS_INFINITY)
        bits = ir.select(ir.op("eq", infinite, 0), finite, flagged_bits(format, infinite))
        value = ir.bitcast(ir.select(old.is_nan, old.bits, bits), self.type)
        return code + self._at_number(
            number, lambda buffer, at, offset, type: [ir.Store(buffer, at, offset, type, value)]
        )


class _Depositor(ir.Rewriter):
    def __init__(self, digits: Sequence[Digits], spread: ir.Value | None) -> None:
        super().__init__()
        self._digits, self._spread = {each.type: each for each in digits}, spread

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Atomic) and is_sum(statement):
            self.out += self._digits[statement.type].add(self.rewritten(statement), self._spread)
        else:
            super().statement(statement)


def depositing(loop: ir.Parallel, digits: Sequence[Digits], has_workers: bool) -> ir.Parallel:
    """Returns the author's loop, with its terms sent to the digits."""
    spread = None if has_workers else flat_index(loop.counters, loop.extents)
    made = replace(loop, body=_Depositor(digits, spread).block(loop.body))
    return _surveying(made, [survey for each in digits for survey in each.surveys])
