"""Takes short last axes out of loops and arrays, since lanes run along the last axis and would stay empty."""

from __future__ import annotations

from dataclasses import replace

from treadle import ir
from treadle.backends.cpu.passes.extents import SHORT_ROW
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.passes.numbering import numbered, positioned
from treadle.compiler.passes.simplify import simplify
from treadle.compiler.passes.unroll import code_size, written_out
from treadle.ir.counting import unflatten

_LONGEST_COPIES = 800
"""In statements and operations, of all the copies of a body together."""
_COPIABLE = (ir.Get, ir.Set, ir.Load, ir.Store, ir.If, ir.Check, ir.Attempt)


def without_short_rows(function: ir.Function) -> ir.Function:
    """The iterations must be numbered already, since the order in which they run may change."""
    rewriter = _Widener()
    made = rewriter.function(function)
    return _with_wide_elements(simplify(made) if rewriter.has_unrolled else made)


def _short(value: ir.Value) -> range | None:
    number = ir.number_of(value)
    return range(int(number)) if number is not None and 0 < number <= SHORT_ROW else None


def _may_copy(body: ir.Block, times: int) -> bool:
    return all(isinstance(x, _COPIABLE) for x in ir.walk(body)) and times * code_size(body) <= _LONGEST_COPIES


class _Widener(ir.Rewriter):
    has_unrolled = _is_inside = False
    _call: int | None = None
    """That of the attempt around the statement."""

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Parallel):
            self._is_inside = True
            loop = self.rewritten(statement)
            self._is_inside = False
            self.out += self._in_line(loop) or [self._widened(loop)]
        elif isinstance(statement, ir.Attempt):
            outer, self._call = self._call, statement.call
            super().statement(statement)
            self._call = outer
        elif self._is_inside and isinstance(statement, ir.For):
            self.out += self._unrolled(self.rewritten(statement))
        else:
            super().statement(statement)

    def _unrolled(self, loop: ir.For) -> ir.Block:
        is_plain = (ir.number_of(loop.start), ir.number_of(loop.step)) == (0, 1)
        if is_plain and (trips := _short(loop.stop)) and _may_copy(loop.body, len(trips)):
            return self._copies(loop.body, loop.index, trips)
        return [loop]

    def _copies(self, body: ir.Block, index: ir.Value, trips: range) -> ir.Block:
        self.has_unrolled = True
        return written_out(body, index, trips)

    def _in_line(self, loop: ir.Parallel) -> ir.Block | None:
        """Writes out a loop of a few iterations, which would take less time than its launch."""
        body, trips = loop.body, _short(loop.extents[0])
        if len(loop.extents) > 1 or loop.reductions or not (trips and _may_copy(body, len(trips))):
            return None
        if len(body) == 1 and isinstance(body[0], ir.Attempt) and body[0].call == self._call:
            body = body[0].body
        inside = list(ir.walk(body))
        # Among the checks of one line the earliest iteration decides, so the first failure can end the call.
        lines = {each.site.rank for each in inside if isinstance(each, ir.Check)}
        if len(lines) > 1 or any(isinstance(each, ir.Attempt) for each in inside):
            return None
        return self._copies(body, loop.counters[0], trips)

    def _widened(self, loop: ir.Parallel) -> ir.Parallel:
        while joined := _joined(loop, may_divide=False):
            loop = joined
        # A reduction takes one term from each iteration, and an ordered loop's lanes store in their order.
        while len(loop.counters) > 1 and not (loop.reductions or loop.is_ordered or loop.is_coarse):
            if not ((trips := _short(loop.extents[-1])) and _may_copy(loop.body, len(trips))):
                break
            body = self._copies(loop.body, loop.counters[-1], trips)
            loop = replace(loop, counters=loop.counters[:-1], extents=loop.extents[:-1], body=body)
        return (loop.reductions and _joined(loop, may_divide=True)) or loop


def _joined(loop: ir.Parallel, *, may_divide: bool) -> ir.Parallel | None:
    """Makes one axis of the last two, in the same order.

    Accesses that walk through whole rows need no division for that. Any other use of the two counters does.
    """
    if len(loop.counters) < 2 or not _short(loop.extents[-1]):
        return None
    *outer, row, column = loop.counters
    if any(isinstance(each, ir.Attempt) and each.position != loop.counters for each in loop.body):
        return None
    joiner = _Joiner(row, column, loop.extents[-1])
    body = joiner.block(positioned(loop.body, (), ()))
    if not {row, column}.isdisjoint(ir.leaves(ir.roots(body))):
        if not may_divide:
            return None
        place = unflatten(joiner.counter, loop.extents[-2:])
        body = ir.Rewriter(dict(zip((row, column), place, strict=True))).block(body)
    extents = (*loop.extents[:-2], loop.extents[-2] * loop.extents[-1])
    return numbered(replace(loop, counters=(*outer, joiner.counter), extents=extents, body=body))


class _Joiner(ir.Rewriter):
    """The last index then runs past the end of a row, so no analysis of overlaps may see the result."""

    def __init__(self, row: ir.Value, column: ir.Value, width: ir.Value) -> None:
        super().__init__()
        self._row, self._column, self._width = row, column, width
        self.counter = ir.Slot("element", ir.I32)

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, (ir.Load, ir.Store)) and (indices := self._along(statement)):
            self.emit(self.copy(statement, indices=indices))
        else:
            super().statement(statement)

    def _along(self, access: ir.Access) -> tuple[ir.Value, ...] | None:
        if len(access.indices) < 2 or access.buffer.shape[-1] is not self._width:
            return None
        *outer, row, column = self.values(access.indices)
        shifts = [x for x in row.args if x is not self._row] if ir.is_op(row, "add") else []
        if column is not self._column or not (row is self._row or len(shifts) == 1):
            return None
        return (*outer, ir.ZERO, self.counter + (shifts[0] if shifts else ir.ZERO) * self._width)


def _with_wide_elements(function: ir.Function) -> ir.Function:
    """Makes a short row one element where its columns are constants, so that a vector loads whole rows."""
    aliased = {each.alias_of for each in function.buffers}
    calls = (each for each in ir.walk(function.body) if isinstance(each, ir.SubroutineCall))
    passed = {buffer for call in calls for buffer in call.buffers}
    made = {
        buffer: replace(buffer, shape=buffer.shape[:-1], itemsize=buffer.itemsize * len(columns))
        for buffer, accesses in Effects(function.body).accesses.items()
        if buffer.space == "storage" and len(buffer.shape) > 1 and (columns := _short(buffer.shape[-1]))
        if not (buffer.alias_of or buffer.strides or buffer in aliased or buffer in passed)
        if all(
            isinstance(x, (ir.Load, ir.Store)) and ir.number_of(x.indices[-1]) in columns for x in accesses
        )
    }
    if not made:
        return function
    buffers = tuple(made.get(each, each) for each in function.buffers)
    return replace(_Folder(made).function(function), buffers=buffers)


class _Folder(ir.Rewriter):
    def __init__(self, buffers: dict[ir.Buffer, ir.Buffer]) -> None:
        super().__init__()
        self._buffers = buffers

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Access) and (wide := self._buffers.get(statement.buffer)):
            *indices, column = self.values(statement.indices)
            offset = self.value(statement.offset) + column * statement.buffer.itemsize
            self.emit(self.copy(statement, buffer=wide, indices=tuple(indices), offset=offset))
        else:
            super().statement(statement)
