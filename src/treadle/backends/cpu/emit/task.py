"""A parallel loop's body as a function that runs one chunk of its iterations."""

from __future__ import annotations

import math
from itertools import takewhile

from treadle import ir
from treadle.backends.cpu.emit.atomics import AtomicEmitter
from treadle.backends.cpu.emit.cost import Cost
from treadle.backends.cpu.emit.divergence import LaneDivergence, private_buffers
from treadle.backends.cpu.emit.emitters import TaskEmitter
from treadle.backends.cpu.emit.failures import ChunkFailures
from treadle.backends.cpu.emit.memory import RowPosition
from treadle.backends.cpu.emit.module import LlvmModule
from treadle.backends.cpu.emit.polls import Polls
from treadle.backends.cpu.emit.reductions import BLOCK_VECTORS, LaneFold, Node, Roots, TreeFold
from treadle.backends.cpu.emit.statements import StatementEmitter
from treadle.backends.cpu.layouts import CHUNK_SIZE, ITERATIONS
from treadle.backends.llvm.instructions import StackSlot, Term, constant, vector
from treadle.compiler.analysis.contention import appends, scatters

_LONG_BODY = 100
"""Past this many statements and operations, a second copy of the body is not worth compiling."""
_SHORT_BODY = 12
"""In a body of up to this size, a reduction spends much of its time on folding."""
_SHORT_MAP = 40
"""A body of plain loads and stores of up to this size waits mostly for memory."""


class Task:
    """Emits a chunk's function. Neighbours along the last axis share a vector; a row's last is masked."""

    def __init__(self, module: LlvmModule, loop: ir.Parallel, call: int, lanes: int) -> None:
        self.code = code = TaskEmitter(module, lanes, private_buffers(loop))
        self.roots = [Roots(code, reduction) for reduction in loop.reductions]
        self._loop = loop
        self._call = call
        chunk = Term("%chunk", ir.I32)
        total, size = (code.frame_number(offset, ir.I32) for offset in (ITERATIONS, CHUNK_SIZE))
        begin = code.op("mul", chunk, size)
        count = code.op("min", size, code.op("sub", total, begin))

        atomics = AtomicEmitter(code, code.op("le", total, size), set(ir.leaves(ir.roots(loop.body))))
        self.scatters = scatters(loop)
        for buffer, family in self.scatters.items():
            atomics.privatise(buffer, family, count)
        for append in appends(loop.body):
            atomics.batch(append)
        divergence = LaneDivergence(loop if lanes > 1 else None)
        failures, self._polls = ChunkFailures(code, loop), Polls(code)
        self._statements = StatementEmitter(code, divergence, atomics, failures, self._polls)
        self._folds = [
            (LaneFold if each.reduction.any_order else TreeFold)(code, each) for each in self.roots
        ]
        self._trees = [fold for fold in self._folds if isinstance(fold, TreeFold)]
        # With narrow vectors, prefetching takes the lightest loops as long as all their work on cached data.
        self._prefetches = (
            module.machine.avx512 or bool(self._trees) or module.size_of(loop.body) > _SHORT_BODY
        )
        self._period = self._polls.period(loop.body)
        self._polls_each_vector = bool(self._trees) and (ir.number_of(self._period) or 0) < BLOCK_VECTORS
        """Whether it must poll inside a tree's block, whose fixed size inner loops can make too slow."""
        self._counters = self._locate(begin)
        self._blocks(count)
        for fold in self._folds:
            fold.finish(chunk)
        atomics.merge_copies()
        failures.hand_over()
        self._polls.finish()
        apart = self._statements.scattered | dict.fromkeys(atomics.one_by_one, False)
        self.cost = Cost(module, loop.body, lanes, apart, divergence.divergent)

    def define(self) -> str:
        """Adds the function to the module, and gives its name."""
        code, module = self.code, self.code.module
        module.loop_bytes = max(module.loop_bytes, code.loop_bytes)
        module.scratch_bytes = max(module.scratch_bytes, code.scratch_bytes)
        return module.add_function(
            code.define("ptr %frame, i32 %chunk, i32 %worker"), has_loops=self._statements.has_loops
        )

    def _locate(self, flat: Term) -> list[StackSlot]:
        """Returns the counters of the iteration with this flat number."""
        code = self.code
        inner = []
        for extent in reversed(code.values(self._loop.extents[1:])):
            inner.append(code.cell_of(code.op("rem", flat, extent)))
            flat = code.op("quot", flat, extent)
        return [code.cell_of(flat), *reversed(inner)]

    def _blocks(self, count: Term) -> None:
        """Runs the chunk in blocks. Between two of them, trees are folded and Ctrl-C may be noticed."""
        code, body = self.code, self._loop.body
        period = ir.number_of(self._period) or 0
        *outer, row = (ir.number_of(extent) or math.inf for extent in self._loop.extents)
        is_polled = not self._polls_each_vector and math.prod(outer) * (row / code.lanes + 1) > period
        if not (is_polled or self._trees):
            self._rows(count)
            return
        vectors = ir.const(ir.I32, BLOCK_VECTORS) if self._trees else ir.cast(self._period, ir.I32)
        (size,) = code.evaluate([vectors * code.lanes], {})
        remaining = code.cell_of(count)
        with code.repeat() as end:
            left = code.get(remaining)
            code.jump_unless(code.op("lt", 0, left), end)
            filled = code.op("min", left, size)
            self._rows(filled)
            for tree in self._trees:
                tree.close_block(filled)
            code.set(remaining, code.op("sub", left, filled))
            if is_polled:
                code.jump_unless(code.op("lt", filled, left), end)
                if self._trees:
                    self._polls.count_trip(body, BLOCK_VECTORS)
                else:
                    self._polls.poll()

    def _rows(self, count: Term) -> None:
        """Runs the next `count` iterations, and moves the counters past them."""
        code, loop = self.code, self._loop
        column = self._counters[-1]
        if len(loop.counters) == 1:
            self._row(code.get(column), count, constant(ir.I32, 0))
            code.set(column, code.op("add", code.get(column), count))
            return
        progress = code.cell_of(constant(ir.I32, 0))
        with code.repeat() as end:
            done = code.get(progress)
            code.jump_unless(code.op("lt", done, count), end)
            *outer, start = at = [code.get(cell) for cell in self._counters]
            code.terms.update(zip(loop.counters[:-1], outer, strict=True))
            extents = code.values(loop.extents)
            step = code.op("min", code.op("sub", count, done), code.op("sub", extents[-1], start))
            self._row(start, step, done)
            code.set(progress, code.op("add", done, step))
            for cell, counter, extent in reversed(list(zip(self._counters, at, extents, strict=True))):
                moved = code.op("add", counter, step)
                wraps = code.op("eq", moved, extent)
                code.set(cell, code.op("select", wraps, 0, moved))
                step = code.op("cast", wraps, type=ir.I32)

    def _row(self, start: Term, count: Term, position: Term) -> None:
        """Runs `count` iterations of one row. The first is at `position` in its block."""
        code, lanes = self.code, self.code.lanes

        def run(done: Term, masked: bool) -> None:
            mask = (
                code.op("lt", vector(ir.I32, range(lanes)), code.op("sub", count, done)) if masked else None
            )
            for fold, partials in zip(self._folds, self._vector(start, done, mask), strict=True):
                fold.add(partials, mask, code.op("add", position, done))

        # A chunk is whole vectors, so where a row is too, nothing is left over.
        has_rest = lanes > 1 and (ir.number_of(self._loop.extents[-1]) or 1) % lanes != 0
        if has_rest and code.module.machine.avx512 and code.module.size_of(self._loop.body) > _LONG_BODY:
            vectors = code.op("add", code.op("rsh", code.op("sub", count, 1), lanes.bit_length() - 1), 1)
            with code.count(0, vectors) as number:
                run(code.op("mul", number, lanes), masked=True)
            return
        whole = code.op("and", count, -lanes)
        ahead = self._in_fours(start, count) if self._folds else self._in_pairs(start, count)
        with code.count(ahead, whole, lanes) as done:
            run(done, masked=False)
        if has_rest:
            with code.when(code.op("lt", whole, count)):
                self._statements.is_at_edge = True
                run(whole, masked=True)
                self._statements.is_at_edge = False

    def _in_fours(self, start: Term, count: Term) -> Term | int:
        """Runs the start of a block four vectors at a time, where that pays. Gives how far it came.

        Folding them in registers keeps loads in flight, which a pass over a stored block does not.
        """
        code, lanes = self.code, self.code.lanes
        if not self._trees or len(self._counters) > 1 or code.module.size_of(self._loop.body) > _SHORT_BODY:
            return 0
        end = code.op("and", count, -4 * lanes)
        with code.count(0, end, 4 * lanes) as done:
            vectors = [self._vector(start, code.op("add", done, at * lanes), None) for at in range(4)]
            for fold, *four in zip(self._folds, *vectors, strict=True):
                fold.add_four(four, done)
        return end

    def _in_pairs(self, start: Term, count: Term) -> Term | int:
        """Runs the start of a short map's row two vectors at a time. Gives how far it came.

        The loads of both come first, since a load waits for an earlier store to the same place in any page.
        With so many in flight, prefetching would only cost time.
        """
        code, lanes, body = self.code, self.code.lanes, self._loop.body
        loads = list(takewhile(lambda each: isinstance(each, ir.Load), body))
        stores, accesses = body[len(loads) :], (each for each in body if isinstance(each, ir.Access))
        if (
            lanes != 8
            or not loads
            or not all(isinstance(each, ir.Store) for each in stores)
            or any(each.buffer.itemsize != 4 or each.buffer.space != "storage" for each in accesses)
            or code.module.size_of(self._loop.body) > _SHORT_MAP
        ):
            return 0
        end = code.op("and", count, -2 * lanes)
        with code.count(0, end, 2 * lanes) as done:
            loaded = []
            for at in (done, code.op("add", done, lanes)):
                self._run(loads, start, RowPosition(at, prefetches=False), None)
                loaded.append((at, dict(code.terms)))
            for at, terms in loaded:
                code.terms.update(terms)
                self._run(stores, start, RowPosition(at, prefetches=False), None)
        return end

    def _vector(self, start: Term, done: Term, mask: Term | None) -> list[Node]:
        """Runs one vector of iterations. Gives what they add to each reduction."""
        code, statements = self.code, self._statements
        self._run(self._loop.body, start, RowPosition(done, self._prefetches), mask)
        if self._polls_each_vector:
            self._polls.count_trip(self._loop.body)
        return [
            [code.get(statements.variable(var)) for var in fold.reduction.partials] for fold in self._folds
        ]

    def _run(self, block: ir.Block, start: Term, step: RowPosition, mask: Term | None) -> None:
        code = self.code
        first = code.term(f"add nuw nsw {start}, {step.done.text}", ir.I32)
        code.terms[self._loop.counters[-1]] = code.consecutive(first, code.lanes)
        self._statements.step = step
        self._statements.run(block, mask, self._call)
