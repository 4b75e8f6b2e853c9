"""Runs an all-pairs loop in blocks, which share their operands through shared memory and registers.

Each invocation takes several rows and columns. It first runs their inner loops together, a slice of trips at
a time, while it fetches the next slice. Then it runs each iteration's body, with the inner loops' results in
their places. Every iteration makes its own operations in their order, so no bit changes.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence

from treadle import ir
from treadle.backends.gpu.blockings import Blocking, Side
from treadle.compiler.analysis.contractions import Contraction, all_pairs, place_of
from treadle.compiler.passes.hoisting import Progress
from treadle.ir.counting import product, unflatten

_LOCAL_ID = ir.builtin("local_id")
_Values = dict[ir.Value, ir.Value]
_Results = dict[Hashable, ir.Var]
"""An iteration's own variable for each variable and element of an inner loop."""


def block_code(loop: ir.Parallel, blocking: Blocking, number: ir.Value) -> ir.Block:
    """Returns the code with which a workgroup runs the block of this number."""
    pairs, grid = all_pairs(loop), blocking.grid(loop.extents)
    assert pairs
    *table, down, across = unflatten(number, grid)
    axes = blocking.table_axes(len(loop.extents))
    shared: _Values = {loop.counters[axis]: at for axis, at in zip(axes, table, strict=True)}
    threads = unflatten(_LOCAL_ID, [ir.const(ir.I32, side.threads) for side in blocking.sides])
    rows, columns = (_Edge(loop, *each) for each in zip(blocking.sides, (down, across), threads, strict=True))
    # Neighbours in this order share an operand of each side in a register.
    items = sorted(
        itertools.product(range(rows.side.items), range(columns.side.items)),
        key=lambda item: (item[0] // rows.side.lanes, item[1] // columns.side.lanes),
    )
    counters = {
        (r, c): shared | rows.counters(rows.own(r)) | columns.counters(columns.own(c)) for r, c in items
    }
    inner = [_InnerLoop(each, blocking, (rows, columns), shared, counters) for each in pairs.contractions]
    code = [statement for each in inner for statement in each.code()]
    for r, c in items:
        finisher = _Epilogue(counters[r, c], {each.loop: (each.trips, each.results[r, c]) for each in inner})
        code.append(ir.If(rows.exists(r) & columns.exists(c), finisher.block(loop.body)))
    return [ir.If(ir.cast(number, ir.U32) < ir.cast(product(grid), ir.U32), code)]


class _Edge:
    """A block's rows, or its columns.

    Those in one element of shared memory lie `width` apart. Neighbouring invocations then touch neighbouring
    numbers, whichever way an array is laid out and however it is aligned.
    """

    def __init__(self, loop: ir.Parallel, side: Side, block: ir.Value, thread: ir.Value) -> None:
        self._loop, self.side, self.thread = loop, side, thread
        self.width = side.extent // side.lanes
        self._first = block * side.extent
        self._left = side.length(loop.extents) - self._first

    def own(self, at: int) -> ir.Value:
        """Where in the block one of this invocation's lies."""
        element, lane = divmod(at, self.side.lanes)
        return self.thread + (element * self.side.threads + lane * self.width)

    def exists(self, at: int) -> ir.Value:
        return self.own(at) < self._left

    def counters(self, place: ir.Value) -> _Values:
        """A place past the end stands for the last one, so that its loads are in range."""
        loop, axes = self._loop, self.side.axes
        found = unflatten(self._first + ir.op("min", place, self._left - 1), [loop.extents[x] for x in axes])
        return {loop.counters[axis]: at for axis, at in zip(axes, found, strict=True)}


def _in_range(load: ir.Load, indices: Sequence[ir.Value]) -> tuple[ir.Value, ...]:
    """Gives those of element 0, which even an empty array has memory for, in place of any out of range."""
    inside = (
        ir.cast(x, ir.U32) < ir.cast(n, ir.U32) for x, n in zip(indices, load.buffer.shape, strict=True)
    )
    fits = functools.reduce(ir.Value.__and__, inside, ir.TRUE)
    return tuple(ir.select(fits, index, 0) for index in indices)


class _Operand:
    """The way of one load from memory to registers, and from there through shared memory to all its users."""

    def __init__(self, load: ir.Load, edge: _Edge, blocking: Blocking, loop: ir.For) -> None:
        self.load, self.edge, self._depth = load, edge, blocking.depth
        # One more than the width, so that a column of it lies in all the banks.
        self._pitch, lanes, type = edge.width + 1, edge.side.lanes, load.type
        length = ir.const(ir.I32, blocking.stages * blocking.depth * self._pitch)
        self._shared = ir.Buffer(load.buffer.name, (length,), lanes * type.size, type, "shared")
        count, is_along = edge.width * blocking.depth, Progress(loop).follows(_uncast(load.indices[-1]))
        self._spots: list[tuple[ir.Value, ir.Value, list[ir.Var]]] = []
        """The trip and the element that this invocation brings at each turn, and the registers for them."""
        for first in range(0, count, blocking.workgroup):
            shape = (edge.width, blocking.depth) if is_along else (blocking.depth, edge.width)
            spot = unflatten(_LOCAL_ID + first & count - 1, [ir.const(ir.I32, each) for each in shape])
            trip, element = reversed(spot) if is_along else spot
            self._spots.append((trip, element, [ir.Var("fetched", type) for _ in range(lanes)]))
        self._takes_part = count > _LOCAL_ID if count < blocking.workgroup else ir.TRUE

    def fetch(self, inner: _InnerLoop, done: ir.Value) -> ir.Block:
        code: ir.Block = []
        for trip, element, held in self._spots:
            index = inner.index_at(done + ir.op("min", trip, inner.trips - 1))
            for lane, var in enumerate(held):
                counters = self.edge.counters(element + lane * self.edge.width)
                loaded = inner.loaded(self.load, ir.Rewriter(inner.shared | counters | index))
                code += [loaded, ir.Set(var, loaded)]
        return code

    def share(self, stage: ir.Value) -> ir.Block:
        code: ir.Block = []
        for trip, element, held in self._spots:
            place, gets = (stage * self._depth + trip) * self._pitch + element, list(map(ir.Get, held))
            offsets = (ir.const(ir.I32, lane * self.load.type.size) for lane in range(len(held)))
            code += gets
            code += (
                ir.Store(self._shared, (place,), at, x.type, x) for at, x in zip(offsets, gets, strict=True)
            )
        return [ir.If(self._takes_part, code)]

    def read(self, stage: ir.Value, trip: ir.Value) -> list[ir.Load]:
        """Gives the number of each of this invocation's rows or columns."""
        side, type = self.edge.side, self.load.type
        start = (stage * self._depth + trip) * self._pitch + self.edge.thread
        return [
            ir.Load(self._shared, (start + element * side.threads,), ir.const(ir.I32, lane * type.size), type)
            for element, lane in (divmod(at, side.lanes) for at in range(side.items))
        ]


def _uncast(value: ir.Value) -> ir.Value:
    return _uncast(value.args[0]) if ir.is_op(value, "cast") else value


class _InnerLoop:
    """One inner loop, for all of an invocation's iterations."""

    def __init__(
        self,
        contraction: Contraction,
        blocking: Blocking,
        edges: Sequence[_Edge],
        shared: _Values,
        counters: Mapping[tuple[int, int], _Values],
    ) -> None:
        self._contraction, self._blocking, self.shared = contraction, blocking, shared
        self.loop = loop = contraction.loop
        trips, self._start, self._step = ir.substitute([contraction.trips, loop.start, loop.step], shared)
        self.trips = ir.cast(trips, ir.I32)
        self._operands = [
            (at, _Operand(load, edges[at], blocking, loop))
            for at, loads in enumerate(contraction.sides)
            for load in loads
        ]
        self._values = {item: dict(each) for item, each in counters.items()}
        """What stands for the counters and the earlier loads in each iteration."""
        self.results = {
            item: {place: ir.Var("carried", first.type) for place, first in contraction.initial.items()}
            for item in counters
        }

    def index_at(self, trip: ir.Value) -> _Values:
        return {self.loop.index: self._start + ir.cast(trip, self.loop.index.type) * self._step}

    def loaded(self, load: ir.Load, rewriter: ir.Rewriter) -> ir.Load:
        indices = rewriter.values(load.indices)
        return rewriter.copy(
            load, indices=_in_range(load, indices) if self._contraction.is_speculative else indices
        )

    def code(self) -> ir.Block:
        first: ir.Block = []
        before: ir.Block = []
        for item, values in self._values.items():
            rewriter = ir.Rewriter(values)
            before += (self.loaded(load, rewriter) for load in self._contraction.before)
            values.update({load: rewriter.value(load) for load in self._contraction.before})
            for place, value in self._contraction.initial.items():
                first.append(ir.Set(self.results[item][place], rewriter.value(value)))
        return [ir.If(self.trips > 0, before + first + self._slices())]

    def _slices(self) -> ir.Block:
        depth, stages = self._blocking.depth, self._blocking.stages
        operands, number = [each for _, each in self._operands], ir.Slot("slice", ir.I32)
        whole = ir.op("floordiv", self.trips, depth)
        # The last slice ends with the loop, so that no fetch needs a test. It may overlap the one before.
        last = ir.op("max", self.trips - depth, 0)

        def fetch(done: ir.Value) -> ir.Block:
            return [statement for each in operands for statement in each.fetch(self, done)]

        def share(number: ir.Value) -> ir.Block:
            return [statement for each in operands for statement in each.share(number & stages - 1)]

        body = [
            *fetch(ir.op("min", (number + 1) * depth, last)),
            # A compiler would put the fetches off to save registers, but cannot move them past this.
            ir.Barrier(),
            self._trips(number, number * depth, ir.ZERO, ir.const(ir.I32, depth)),
            *[ir.Barrier()] * (stages == 1),
            *share(number + 1),
        ]
        rest = [ir.Barrier(), self._trips(whole, last, whole * depth - last, self.trips - last)]
        return [*fetch(ir.ZERO), *share(ir.ZERO), ir.For(number, ir.ZERO, whole, ir.ONE, body), *rest]

    def _trips(self, number: ir.Value, done: ir.Value, start: ir.Value, stop: ir.Value) -> ir.For:
        """Makes some trips of the slice of this number, which is shared and follows `done` trips."""
        trip, stage = ir.Slot("trip", ir.I32), number & self._blocking.stages - 1
        read = [(at, each.load, each.read(stage, trip)) for at, each in self._operands]
        body: ir.Block = [load for _, _, loads in read for load in loads]
        index = self.index_at(done + trip)
        for item, values in self._values.items():
            given: _Values = {load: loads[item[at]] for at, load, loads in read}
            body += _Jammer(values | index, given, self.results[item], self).block(self.loop.body)
        return ir.For(trip, start, stop, ir.ONE, body)


class _Jammer(ir.Cloner):
    """Copies an inner loop's body for one iteration, with that one's own variables."""

    def __init__(self, values: _Values, given: _Values, results: _Results, inner: _InnerLoop) -> None:
        super().__init__(values | given)
        self._given, self._results, self._inner = given, results, inner

    def statement(self, statement: ir.Statement) -> None:
        var = self._results.get(place_of(statement))
        if var and isinstance(statement, (ir.Get, ir.Load)):
            self.mapping[statement] = self.emit(ir.Get(var))
        elif var and isinstance(statement, (ir.Set, ir.Store)):
            self.emit(ir.Set(var, self.value(statement.value)))
        elif not isinstance(statement, ir.Load):
            super().statement(statement)
        elif statement not in self._given:
            self.emit(self._inner.loaded(statement, self))


class _Epilogue(ir.Cloner):
    """Copies the body for one iteration, whose inner loops have been run."""

    def __init__(self, counters: _Values, loops: Mapping[ir.For, tuple[ir.Value, _Results]]) -> None:
        super().__init__(counters)
        self._loops = loops

    def statement(self, statement: ir.Statement) -> None:
        if not isinstance(statement, ir.For) or statement not in self._loops:
            super().statement(statement)
            return
        trips, results = self._loops[statement]
        code: ir.Block = []
        for write in {
            place_of(x): x for x in ir.walk(statement.body) if isinstance(x, (ir.Set, ir.Store))
        }.values():
            code += [result := ir.Get(results[place_of(write)]), self.copy(write, value=result)]
        self.emit(ir.If(trips > 0, code))
