"""Unrolls short loops. An entry's local arrays then become registers, and its strides constants."""

from __future__ import annotations

from functools import partial

from treadle import ir
from treadle.compiler.analysis.effects import Effects, sources
from treadle.compiler.passes.simplify import Forwarder, simplify
from treadle.ir.continues import without_continue

_MOST_SCALARS = 256
"""Of a local array that is worth keeping in registers."""
_FOR_REGISTERS = 8192
"""The most statements that unrolling may make of a loop that indexes such an array."""
_FOR_CONSTANTS = 320
"""And of one that changes an integer other than by its index, such as a stride that halves."""
_FEW_TRIPS = 9
_STRAIGHT = (ir.Get, ir.Set, ir.Load, ir.If)


def unroll(function: ir.Function) -> ir.Function:
    unrolled = _Unroller(forward_stores=False).function(function)
    fixed = {
        buffer
        for buffer, accesses in Effects(unrolled.body).accesses.items()
        if _is_small_local(buffer)
        and all(isinstance(x, ir.Const) for each in accesses for x in (*each.indices, each.offset))
    }
    return simplify(ir.Promoter(fixed).function(unrolled), forward_stores=False)


def _is_small_local(buffer: ir.Buffer) -> bool:
    length = ir.number_of(buffer.shape[0])
    return buffer.space == "local" and (length or 0) * buffer.itemsize <= 4 * _MOST_SCALARS


def _budget(loop: ir.For | ir.Loop) -> int:
    """How many statements the loop may become."""
    statements = list(ir.walk(loop.body))
    assigned = Effects(loop.body).assigned
    changing: set[ir.Value | ir.Var] = {
        var for var, sets in assigned.items() if var in sources([each.value for each in sets], loop.body)
    }
    changing = {var for var in changing if var.type.is_int}
    index = set(ir.outputs(loop))
    operations = [value for value in ir.postorder(ir.roots(loop.body)) if isinstance(value, ir.Op)]
    choosers = [each.args[0] for each in operations if each.name == "pick"]
    addresses: list[ir.Value] = []
    for statement in statements:
        if isinstance(statement, ir.Access):
            (choosers if _is_small_local(statement.buffer) else addresses).extend(statement.indices)
            choosers.append(statement.offset)
    if not sources(choosers, loop.body).isdisjoint(changing | index):
        return _FOR_REGISTERS
    shifts = [each.args[1] for each in operations if each.name in ("shl", "shr")]
    strides = not changing.isdisjoint(sources(addresses, loop.body)) or isinstance(loop, ir.Loop)
    return _FOR_CONSTANTS if strides or not index.isdisjoint(sources(shifts, loop.body)) else 0


class _Unroller(Forwarder):
    """Knowing the variables' constants is what tells when a `while` ends."""

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Bound):
            index, extent = (ir.number_of(self.value(each)) for each in ir.inputs(statement))
            if index is not None and extent is not None and -extent <= index < extent:
                self.mapping[statement] = ir.const(ir.I32, index % extent)
                return
        if self.out and isinstance(self.out[-1], (ir.Break, ir.Continue)):
            return
        if not (isinstance(statement, (ir.For, ir.Loop)) and self._unrolled(statement)):
            super().statement(statement)

    def _unrolled(self, loop: ir.For | ir.Loop) -> bool:
        bounds = [ir.number_of(self.value(each)) for each in ir.inputs(loop)]
        if None in bounds or bounds[2:] == [0] or not (budget := _budget(loop)):
            return False
        breaks = any(ir.jumps(loop.body, ir.Break))
        if any(ir.jumps(loop.body, ir.Continue)) and breaks:
            return False
        body = without_continue(loop.body)
        trips = range(*(int(each or 0) for each in bounds)) if bounds else range(budget + 1)
        if bounds and len(trips) > budget:
            return False
        made: ir.Block = []
        size = 0
        saved = self.save()
        for trip in trips:
            index: dict[ir.Value, ir.Value] = {slot: ir.const(slot.type, trip) for slot in ir.outputs(loop)}
            iteration = self.collect(partial(self.extend, ir.Cloner(index).block(body)))
            ends = bool(iteration) and isinstance(iteration[-1], ir.Break)
            made += iteration[:-1] if ends else iteration
            size += len(list(ir.walk(iteration))) + 1
            if size > budget or (not bounds and not ends and any(ir.jumps(iteration))):
                self.restore(saved)
                return False
            if ends:
                break
        if any(ir.jumps(made)):
            # A loop of one trip gives each `break` somewhere to go.
            self.restore(saved)
            self.forget(loop)
            made = [ir.For(ir.Slot("once", ir.I32), ir.ZERO, ir.ONE, ir.ONE, made, span=loop.span)]
        self.out += made
        return True


def code_size(block: ir.Block) -> int:
    """Counts its statements and values, which is what each copy of it adds."""
    return len(list(ir.walk(block))) + len(ir.postorder(ir.roots(block)))


def written_out(body: ir.Block, index: ir.Value, trips: range) -> ir.Block:
    """Returns a copy of the body for each trip, with that number in place of the index."""
    return [each for trip in trips for each in ir.Cloner({index: ir.const(index.type, trip)}).block(body)]


def unroll_short_loops(block: ir.Block) -> ir.Block:
    """Writes out the loops of a few trips inside parallel ones, so that all their loads can overlap."""
    return _ShortUnroller().block(block)


class _ShortUnroller(ir.Rewriter):
    _is_inside = False

    def statement(self, statement: ir.Statement) -> None:
        if type(statement) is ir.Parallel:
            self._is_inside = True
            super().statement(statement)
            self._is_inside = False
        elif self._is_inside and isinstance(statement, ir.For) and (trips := _few_trips(statement)):
            self.out += written_out(self.block(statement.body), statement.index, trips)
        else:
            super().statement(statement)


def _few_trips(loop: ir.For) -> range | None:
    bounds, inside = [ir.number_of(each) for each in ir.inputs(loop)], ir.walk(loop.body)
    if None in bounds or loop.mode == "tree" or not all(isinstance(each, _STRAIGHT) for each in inside):
        return None
    start, stop, step = (int(each or 0) for each in bounds)
    trips = range(start, stop, step)
    return trips if not trips[_FEW_TRIPS:] and len(trips) * code_size(loop.body) <= _FOR_CONSTANTS else None
