"""Statements, for one iteration or for a vector of them under a mask.

Code runs only while at least one lane is on. A lane that leaves a loop or an attempt ahead of the
others is noted in that exit's cell, and stays off until the others arrive there.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby
from typing import NamedTuple

from treadle import ir
from treadle.backends.cpu.emit.atomics import AtomicEmitter
from treadle.backends.cpu.emit.divergence import LaneDivergence
from treadle.backends.cpu.emit.emitters import Emitter
from treadle.backends.cpu.emit.failures import Failures
from treadle.backends.cpu.emit.memory import RowPosition, Transfer
from treadle.backends.cpu.emit.module import IN_FOURS, STARTS_A_LINE
from treadle.backends.cpu.emit.polls import Polls
from treadle.backends.cpu.emit.tiles import RowTile, tiles_for
from treadle.backends.cpu.passes.interiors import Interior
from treadle.backends.llvm.instructions import StackSlot, Term, constant, zeros
from treadle.compiler.analysis.effects import effects_of, holds, is_loaded
from treadle.compiler.passes.hoisting import Progress
from treadle.compiler.passes.numbering import iteration_of
from treadle.ir.verify import MalformedError

_SHORT_BODY = 32
"""In statements and operations."""


class _Exit(NamedTuple):
    label: str
    departed: StackSlot | None
    """The lanes that have taken it, or None if all lanes take it together."""


def _whole_elements(block: ir.Block) -> dict[ir.Statement, list[ir.Store]]:
    """Finds the runs of stores that fill one element of several like scalars. Gives each store its run."""

    def place(each: ir.Statement) -> object:
        return isinstance(each, ir.Store) and (each.buffer, each.indices, each.storage)

    found: dict[ir.Statement, list[ir.Store]] = {}
    for _, run in groupby(block, place):
        if len(stores := [each for each in run if isinstance(each, ir.Store)]) > 1:
            offsets = range(0, stores[0].buffer.itemsize, stores[0].storage.size)
            if [ir.number_of(each.offset) for each in stores] == list(offsets):
                found |= dict.fromkeys(stores, stores)
    return found


def _cursors(block: ir.Block) -> set[ir.Value]:
    """Finds the loaded numbers that are stored again plus one, as a counting sort's places are."""
    values = (each.value for each in block if isinstance(each, ir.Store) and ir.is_op(each.value, "add"))
    return {x.args[0] for x in values if isinstance(x.args[0], ir.Load) and ir.number_of(x.args[1]) == 1}


class StatementEmitter:
    def __init__(
        self,
        code: Emitter,
        divergence: LaneDivergence,
        atomics: AtomicEmitter,
        failures: Failures,
        polls: Polls,
        launch: Callable[[Emitter, Polls, ir.Parallel, int], None] | None = None,
    ) -> None:
        self.scattered: dict[ir.Statement, bool] = {}
        """The accesses that became gathers or scatters, and whether the lanes of each lie evenly apart."""
        self.step: RowPosition | None = None
        self.has_loops = False
        self.is_at_edge = False
        """Whether it emits the last lanes of a row, which are not worth code for the interior."""
        self._elements: dict[ir.Statement, list[ir.Store]] = {}
        self._first_loads: dict[object, ir.Load] = {}
        self._cursors: set[ir.Value] = set()
        self._tiles: dict[ir.Load, RowTile] = {}
        self._progress: Progress | None = None
        """That of the innermost loop, if it is counted and all lanes share its trips."""
        self._code = code
        self._divergence = divergence
        self._atomics = atomics
        self._failures = failures
        self._polls = polls
        self._launch = launch
        self._cells: dict[ir.Var, StackSlot] = {}
        self._strides: dict[ir.Var, int | None] = {}
        self._mask: Term | None = None
        self._exits: dict[type[ir.Statement], _Exit] = {}
        self._taken: list[StackSlot] = []
        """The exits that some lanes may have taken during the statement being emitted."""
        self._call = 0
        self._attempts: list[ir.Attempt] = []
        self._loops = self._branches = 0

    def run(
        self, body: ir.Block, mask: Term | None, call: int, then: Callable[[], None] | None = None
    ) -> None:
        """Emits a body as an attempt of the given call. `then` emits what follows it unless it fails."""
        code = self._code
        outer = self._exits, self._call, self._mask
        failure = self._exit(self._has_divergent_check(body))
        self._exits, self._call = {ir.Check: failure}, call
        self._block(body, mask)
        if then:
            then()
        code.start(failure.label)
        self._exits, self._call, self._mask = outer
        self._taken = [cell for cell in self._taken if cell != failure.departed]

    def variable(self, var: ir.Var) -> StackSlot:
        if var not in self._cells:
            lanes = self._code.lanes if var in self._divergence.varying else 1
            self._cells[var] = self._code.cell(var.type, lanes)
        return self._cells[var]

    def _has_divergent_check(self, block: ir.Block) -> bool:
        divergent = self._divergence.divergent
        return bool(divergent) and any(isinstance(s, ir.Check) and s in divergent for s in ir.walk(block))

    def _exit(self, divergent: bool) -> _Exit:
        code = self._code
        return _Exit(code.label(), code.cell_of(zeros(ir.BOOL, code.lanes)) if divergent else None)

    def _without(self, mask: Term | None, departed: StackSlot) -> Term:
        return self._code.both(mask, self._code.op("not", self._code.get(departed)))

    def _depart(self, departed: StackSlot, lanes: Term | None) -> None:
        code = self._code
        code.set(departed, code.op("or", code.get(departed), lanes or True))

    def _block(self, block: ir.Block, mask: Term | None) -> None:
        code = self._code
        outer_mask, taken = self._mask, self._taken
        self._mask = mask
        end = code.label()
        self._elements |= _whole_elements(block) if code.lanes > 1 else {}
        self._cursors |= _cursors(block) if code.lanes == 1 and self._loops else set()
        for statement in block:
            self._taken = []
            code.place(statement)
            if isinstance(statement, ir.Check):
                taken += self._check(statement, end)
                continue
            self._statement(statement)
            taken += self._taken
            if self._taken and statement is not block[-1]:
                for departed in dict.fromkeys(self._taken):
                    remaining = self._mask = self._without(self._mask, departed)
                code.jump_unless(code.any(remaining), end)
        code.start(end)
        self._mask, self._taken = outer_mask, taken

    def _statement(self, statement: ir.Statement) -> None:
        code = self._code
        match statement:
            case ir.Get():
                held = code.get(self.variable(statement.var))
                code.terms[statement] = held._replace(stride=self._strides.get(statement.var))
            case ir.Set():
                self._set(statement)
            case ir.Load() | ir.Store():
                self._transfer(statement)
            case ir.Atomic():
                code.terms[statement] = self._atomics.emit(statement, self._mask)
            case ir.Attempt():
                self._attempts.append(statement)
                self.run(statement.body, self._mask, statement.call)
                self._attempts.pop()
            case ir.If():
                self._branch(statement)
            case ir.For() | ir.Loop():
                # A program's loop around launches gains nothing from being optimised.
                self.has_loops |= not (self._launch and holds(statement, (ir.Parallel, ir.SubroutineCall)))
                self._loops += 1
                outer, self._progress = self._progress, None
                self._loop(statement)
                self._progress = outer
                self._loops -= 1
            case ir.Break() | ir.Continue():
                label, departed = self._exits[type(statement)]
                if departed:
                    self._depart(departed, self._mask)
                    self._taken.append(departed)
                else:
                    code.jump(label)
            case ir.Parallel() if self._launch:
                self._launch(code, self._polls, statement, self._call)
                # Outside every attempt, the calls that are fused with a failed one still have to finish.
                if self._attempts:
                    fault = code.load(code.in_frame(code.module.faults[self._call]), ir.U32)
                    code.jump_unless(code.op("eq", fault, 0), self._exits[ir.Check].label)
            case ir.SubroutineCall():
                self._subroutine_call(statement)
            case ir.Fresh():
                pass
            case _:
                raise MalformedError(f"{type(statement).__name__} must be lowered before LLVM IR is emitted")

    def _subroutine_call(self, call: ir.SubroutineCall) -> None:
        code = self._code
        name, results = code.module.subroutines[call.function]
        bases = [f"ptr {code.base(buffer)}" for buffer in call.buffers]
        arguments = ["ptr %frame", *bases, *code.values(call.arguments)]
        code.do(f"call void {name}({', '.join(map(str, arguments))})")
        self._polls.leave_if_stopped()
        if effects_of(call.function).can_fail:
            place = code.in_frame(code.module.faults[self._call])
            with code.when(code.op("ne", fault := code.load(place, ir.U32), 0), rarely=True):
                # The callee counts its sites from its own first one.
                code.store(place, code.op("sub", fault, call.site_offset))
                code.jump(self._exits[ir.Check].label)
        for result, offset in zip(call.results, results, strict=True):
            code.terms[result] = code.load(code.in_frame(offset), result.type)

    def _set(self, statement: ir.Set) -> None:
        code = self._code
        cell, value = self.variable(statement.var), code.value(statement.value)
        is_blended = statement in self._divergence.blended
        if value.stride or not is_blended:
            # Otherwise the lanes that keep their value are likely to keep their stride.
            self._strides[statement.var] = value.stride
        if self._mask and is_blended:
            value = code.op("select", self._mask, value, code.get(cell))
        code.set(cell, value)

    def _transfer(self, access: ir.Load | ir.Store) -> None:
        code = self._code
        if isinstance(access, ir.Load) and access in self._tiles:
            code.terms[access] = self._tiles[access].read(int(ir.number_of(access.offset) or 0))
            return
        is_batched = access.buffer in self._atomics.batches
        step = None if is_batched or self._loops else self.step
        transfer = Transfer(code, access, None if is_batched else self._mask, step, access in self._elements)
        if is_loaded(access.indices[:-1]):
            # The row after one that data chose is not the next to be read.
            transfer.prefetches = False
        elif isinstance(access, ir.Load):
            # The fields of an element lie in the same lines.
            first = self._first_loads.setdefault((access.buffer, access.indices), access)
            transfer.prefetches &= first is access
        if self._progress and len(access.indices) > 1 and not isinstance(access.buffer.shape[-1], ir.Const):
            row, column = access.indices[-2:]
            transfer.walks_down = self._progress.follows(row) and self._progress.stays(column)
        if isinstance(access, ir.Store) and not self._cursors.isdisjoint(ir.leaves(access.indices)):
            transfer.prefetch_next_line()
        if transfer.scattered and not is_batched:
            self.scattered[access] = bool(transfer.index.stride)
        if isinstance(access, ir.Load):
            code.terms[access] = transfer.load()
        elif (fields := self._elements.get(access)) and transfer.index.stride == 1 and transfer.spacing:
            if access is fields[-1]:
                transfer.store_element(code.values(each.value for each in fields))
        else:
            transfer.store(code.value(access.value), access in self._divergence.blended)

    def _check(self, check: ir.Check, block_end: str) -> list[StackSlot]:
        """Gives the exit that some lanes may have taken, if they can fail apart."""
        code = self._code
        label, departed = self._exits[ir.Check]
        is_met = code.value(check.condition)
        if departed is None or check not in self._divergence.divergent:
            with code.when(code.op("not", is_met), rarely=True):
                self._report(check, self._mask)
                code.jump(label)
            return []
        failing = code.both(self._mask, code.op("not", is_met))
        if is_met.lanes > 1:
            self._mask = code.both(self._mask, is_met)
        with code.when(code.any(failing), rarely=True):
            self._report(check, failing)
            self._depart(departed, failing)
            code.jump_unless(code.any(code.both(self._mask, is_met)), block_end)
        return [departed]

    def _report(self, check: ir.Check, failing: Term | None) -> None:
        code, iteration = self._code, constant(ir.I32, 0)
        if self._attempts:
            attempt = self._attempts[-1]
            given = {each: code.value(each) for each in ir.inputs(attempt)}
            (iteration,) = code.evaluate([iteration_of(attempt)], given)
        self._failures.note(self._call, check.site, code.values(check.values), iteration, failing)

    def _branch(self, branch: ir.If) -> None:
        code = self._code
        if isinstance(branch, Interior) and self.is_at_edge:
            self._block(branch.otherwise, self._mask)
            return
        condition = code.value(branch.condition)
        if isinstance(branch, Interior) and condition.lanes > 1:
            condition = code.op("not", code.any(code.both(self._mask, code.op("not", condition))))
        if condition.lanes == 1:
            end = code.label()
            with code.when(condition):
                self._block(branch.then, self._mask)
                code.jump(end)
            self._block(branch.otherwise, self._mask)
            code.start(end)
            return
        self._branches += 1
        for block, chosen in ((branch.then, condition), (branch.otherwise, code.op("not", condition))):
            mask = code.both(self._mask, chosen)
            if self._branches % 8 == 0:
                # LLVM takes cubic time to reason about the masks of a long `elif` chain.
                mask = code.opaque(mask)
            if self._is_harmless(block):
                self._block(block, mask)
            else:
                with code.when(code.any(mask)):
                    self._block(block, mask)
        self._branches -= 1

    def _is_harmless(self, block: ir.Block) -> bool:
        """Whether running it with every lane off does nothing, and costs less than a wrong prediction."""
        kinds = (ir.Get, ir.Set, ir.Break, ir.Continue)
        operations = sum(len(self._code.module.placed.get(statement, ())) for statement in block)
        return operations <= 8 and all(isinstance(statement, kinds) for statement in block)

    def _loop(self, loop: ir.For | ir.Loop) -> None:
        code, outer, polls = self._code, self._exits, self._polls
        divergent, breaks = loop in self._divergence.divergent, any(ir.jumps(loop.body, ir.Break))
        broken = self._exit(divergent and breaks)
        after = broken.label
        gone = [broken.departed, outer[ir.Check].departed if self._has_divergent_check(loop.body) else None]
        counter, limit = self._counter(loop) if isinstance(loop, ir.For) else (None, None)
        tiles: dict[ir.Load, RowTile] = {}
        if isinstance(loop, ir.For) and code.lanes > 1 and not divergent:
            self._progress = Progress(loop)
            tiles = tiles_for(code, loop, self._progress, self._mask)
            self._tiles |= tiles
        is_polled = loop not in code.module.unpolled
        strips: AbstractContextManager[Term | None] = nullcontext()
        if is_polled and counter and limit and limit.lanes == 1:
            strips = (polls.breakable_strips if breaks else polls.strips)(counter, limit, loop.body)
        with strips as strip_end, code.repeat(self._hint(loop)) as end:
            if strip_end and breaks:
                broken = broken._replace(label=end)  # The strip must be charged on the way out.
            # The body is written out once for each trip that a tile serves.
            for trip in range(max((tile.trips for tile in tiles.values()), default=1)):
                mask = self._mask
                for departed in filter(None, gone):
                    mask = self._without(mask, departed)
                if isinstance(loop, ir.For) and counter and limit:
                    count, start = code.get(counter), code.value(loop.start)
                    done = count._replace(type=start.type)
                    code.terms[loop.index] = count if start.lanes == 1 else code.op("add", start, done)
                    if limit.lanes > 1:
                        mask = code.both(mask, code.op("lt", count, limit))
                    elif trip or not strip_end:
                        code.jump_unless(code.op("lt", count, strip_end or limit), end)
                    for tile in dict.fromkeys(tiles.values()):
                        tile.advance(trip, code.op("sub", count, start), code.op("sub", limit, count))
                if mask and mask is not self._mask:
                    code.jump_unless(code.any(mask), broken.label)
                continued = self._exit(divergent and any(ir.jumps(loop.body, ir.Continue)))
                self._exits = {**outer, ir.Break: broken, ir.Continue: continued}
                self._block(loop.body, mask)
                code.start(continued.label)
                if counter:
                    no_wrap = "nsw" if counter.type.is_signed else "nuw"
                    code.set(counter, code.term(f"add {no_wrap} {code.get(counter)}, 1", counter.type))
            if counter and strip_end:
                code.jump_unless(code.op("lt", code.get(counter), strip_end), end)
            elif is_polled:
                polls.count_trip(loop.body)
        code.start(after)
        self._exits = outer
        self._taken = [cell for cell in self._taken if cell not in (broken.departed, continued.departed)]

    def _hint(self, loop: ir.For | ir.Loop) -> str:
        """A short loop that stores where its data says is not vectorised, and is bound by its jump back."""
        if self._code.lanes > 1:
            return ""
        if not isinstance(loop, ir.For) or self._code.module.size_of(loop.body) > _SHORT_BODY:
            return STARTS_A_LINE
        inside = list(ir.walk(loop.body))
        places = ir.leaves(x for each in inside if isinstance(each, ir.Store) for x in each.indices)
        is_flat = not any(
            isinstance(each, (ir.For, ir.Loop, ir.Parallel, ir.SubroutineCall)) for each in inside
        )
        return IN_FOURS if is_flat and not set(inside).isdisjoint(places) else STARTS_A_LINE

    def _counter(self, loop: ir.For) -> tuple[StackSlot, Term]:
        """Returns a counter that all lanes share, and its limit. It counts trips if the lanes start apart."""
        code = self._code
        start, stop = code.value(loop.start), code.value(loop.stop)
        if start.lanes == 1:
            return code.cell_of(start), stop
        trips = code.op("sub", code.op("max", start, stop), start)
        unsigned = start.type.unsigned
        return code.cell_of(constant(unsigned, 0)), Term(trips.text, unsigned, trips.lanes)
