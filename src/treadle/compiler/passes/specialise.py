"""Applies a proof: proved loops become `Parallel`, and indices keep only the checks that they need."""

from __future__ import annotations

from dataclasses import replace
from itertools import chain, groupby
from typing import NamedTuple

from treadle import ir
from treadle.compiler.analysis.effects import holds
from treadle.compiler.analysis.folds import Scatter, identity
from treadle.compiler.analysis.loops import TopLoop
from treadle.compiler.analysis.proof import ParallelSchedule, ProofResult, Prover
from treadle.compiler.passes.hoisting import always_fits, hoistable
from treadle.compiler.passes.interchange import interchanged
from treadle.compiler.passes.reductions import with_reductions
from treadle.compiler.passes.simplify import simplify
from treadle.compiler.passes.trees import TreeSpeller, is_tree
from treadle.errors import Span
from treadle.ir.continues import without_continue
from treadle.ir.counting import trip_count
from treadle.ir.types import MAX_ELEMENTS


class Specialised(NamedTuple):
    function: ir.Function
    sites: tuple[ir.Site, ...]
    """The places that can fail, indexed by their `order`."""
    scratch: tuple[ir.Buffer, ...]
    """Local arrays that iterations share. The host passes them after the kernel's own buffers."""


def specialise(prover: Prover, proof: ProofResult) -> Specialised:
    function = prover.function
    rewriter = _Specialiser(prover, proof)
    body = rewriter.block(function.body)
    if not any(holds(statement, ir.Parallel) for statement in body):
        # A device may run such a function many times at once, as it does a draw's fragment stage.
        rewriter.order_by_line(body)
    body, results = ir.attempted(body, rewriter.values(function.results))
    scratch = tuple(rewriter.scratch.values())
    made = replace(function, buffers=function.buffers + scratch, body=body, results=results)
    return Specialised(simplify(made), tuple(rewriter.sites), scratch)


class _Specialiser(TreeSpeller):
    def __init__(self, prover: Prover, proof: ProofResult) -> None:
        super().__init__()
        self._checks = dict(proof.checks)
        self._schedules = {
            top.loop: (top, schedule)
            for top, schedule in proof.loops
            if isinstance(schedule, ParallelSchedule)
        }
        tops = [top for top, _ in self._schedules.values()]
        # On a GPU each step of a time loop is several dispatches, and a local array would not outlast one.
        timed = [x for top in tops for outer in top.around[:1] for x in outer.effects.accesses]
        self._lasting = {x for x in chain(timed, *(top.shared for top in tops)) if x.space == "local"}
        self.scratch: dict[ir.Buffer, ir.Buffer] = {}
        self.sites = [ir.CUT_SHORT]
        self._numbered: dict[object, ir.Site] = {}
        # These four describe the parallel loop that is being copied.
        self._private: dict[ir.Var, ir.Var] = {}
        self._own: dict[ir.Buffer, ir.Buffer] = {}
        self._outer: dict[ir.Var, ir.Value] = {}
        self._scatters: dict[ir.Store, Scatter] = {}

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Bound):
            self.mapping[statement] = self._bound(statement)
        elif isinstance(statement, ir.Check):
            if statement in self._checks:
                values = self.values(statement.values)
                self._check(self.value(statement.condition), statement.site, statement, values)
        elif isinstance(statement, ir.Workgroups):
            self.order_by_line(self.emit(self.copy(statement)).body)
        elif isinstance(statement, ir.For) and statement in self._schedules:
            self._parallel(*self._schedules[statement])
        elif is_tree(statement):
            # A GPU may share such a loop out, but a check that leaves it early needs it spelled out now.
            can_fail = any(each in self._checks for each in ir.walk([statement]))
            super().statement(statement) if can_fail else self.emit(self.clone(statement))
        elif isinstance(statement, ir.For) and (bounds := hoistable(statement, self._checks)):
            self._in_two_versions(statement, bounds)
        elif isinstance(statement, ir.Get) and statement.var in self._outer:
            self.mapping[statement] = self._outer[statement.var]
        elif isinstance(statement, (ir.Get, ir.Set)):
            self.emit(self.copy(statement, var=self._private.get(statement.var, statement.var)))
        elif isinstance(statement, ir.Access):
            self._access(statement)
        elif not isinstance(statement, ir.Fresh):
            super().statement(statement)
        elif statement.buffer in self._own or statement.buffer not in self._lasting:
            self.emit(self.copy(statement, buffer=self._buffer(statement.buffer)))

    def _buffer(self, buffer: ir.Buffer) -> ir.Buffer:
        if buffer in self._own or buffer not in self._lasting:
            return self._own.get(buffer, buffer)
        return self.scratch.setdefault(buffer, replace(buffer, space="storage"))

    def _in_two_versions(self, loop: ir.For, bounds: list[ir.Bound]) -> None:
        """Emits a loop twice: with all its checks, and without those that one test before it replaces."""
        fits = ir.TRUE
        for bound in bounds:
            fits &= self.value(always_fits(loop, bound))
        versions = []
        for spared in ([], bounds):
            outer, self.mapping = self.mapping, dict(self.mapping)
            checks = {bound: self._checks.pop(bound) for bound in spared}
            versions.append(self.clone(loop))
            self.mapping, self._checks = outer, self._checks | checks
        self.emit(ir.If(fits, [versions[1]], [versions[0]]))

    def _check(
        self, condition: ir.Value, site: ir.Site, origin: object, values: tuple[ir.Value, ...] = ()
    ) -> None:
        if origin not in self._numbered:
            self.sites.append(site._replace(order=len(self.sites)))
            self._numbered[origin] = self.sites[-1]
        self.emit(ir.Check(condition, self._numbered[origin], values))

    def _bound(self, bound: ir.Bound) -> ir.Value:
        needed = self._checks.get(bound)
        index, length = given = self.values((bound.index, bound.extent))
        extent = ir.cast(length, index.type)
        if needed == "from_end":
            index += extent
        elif needed in ("any_sign", "either") and index.type.is_signed:
            index = ir.select(index < 0, index + extent, index)
        if needed in ("too_high", "either"):
            fits = ir.cast(index, index.type.unsigned) < ir.cast(extent, index.type.unsigned)
            self._check(fits, bound.site.with_index(index.type, length.type), bound, given)
        return ir.cast(index, ir.I32)

    def _access(self, access: ir.Access) -> None:
        buffer = self._buffer(access.buffer)
        if isinstance(access, ir.Store) and access in self._scatters:
            operation, _, terms = self._scatters[access]
            place = (buffer, self.values(access.indices), self.value(access.offset), access.storage)
            for term in self.values(terms or [access.value]):
                self.emit(ir.Atomic(*place, operation, (term,), span=access.span))
        elif not (isinstance(access, ir.Load) and access in self.mapping):
            self.emit(self.copy(access, buffer=buffer))

    def _parallel(self, top: TopLoop, schedule: ParallelSchedule) -> None:
        axes = top.nest[: schedule.axes]
        counters: list[ir.Slot] = []
        counts = []
        for axis in axes:
            start, stop, step = self.values(ir.inputs(axis))
            count, self.mapping[axis.index] = trip_count(start, stop, step), start
            # The library's loops serve every shape, and lanes should not run along an axis of one element.
            is_needed = axis is axes[-1] and not counters
            if is_needed or not top.is_array_statement or ir.number_of(count) != 1:
                counters.append(counter := ir.Slot(axis.index.name, ir.I32))
                counts.append(count)
                self.mapping[axis.index] = start + ir.cast(counter, start.type) * step
        if schedule.may_overflow:
            self._limit_size(counts, top.loop.span)

        effects = top.effects
        self._private = {var: ir.Var(var.name, var.type) for var in effects.assigned}
        self._own = {buffer: replace(buffer) for buffer in effects.written if buffer not in top.shared}
        self._outer = {var: self.emit(ir.Get(var)) for var in effects.read if var not in effects.assigned}
        self._scatters = dict(schedule.scatters)
        # With the identity in place of the load, what would have been stored is the atomic's operand.
        self.mapping.update(
            {load: identity(operator, load.type) for operator, load, _ in self._scatters.values()}
        )
        body: ir.Block = [ir.Attempt(without_continue(self.block(axes[-1].body)))]
        self.order_by_line(body)
        extents = tuple(_as_extent(count) for count in counts)
        loop = ir.Parallel(
            tuple(counters), extents, body, span=top.loop.span, is_ordered=top.loop.mode == "ordered"
        )
        if not top.is_array_statement and all(fold.any_order for fold in top.folds):
            loop = interchanged(loop)
        self.out += with_reductions(loop, top.folds, self._private)
        self._private, self._own, self._outer, self._scatters = {}, {}, {}, {}

    def order_by_line(self, body: ir.Block) -> None:
        """Renumbers error sites so that, of several iterations' failures, the earliest line's is raised.

        The sites of one line are tied, so that among them the earliest iteration decides, as in Python.
        """
        checks = [statement for statement in ir.walk(body) if isinstance(statement, ir.Check)]
        sites = {check.site.order: check.site for check in checks}
        orders = iter(sorted(sites))
        by_line = sorted(sites.values(), key=lambda site: (_lines(site.span), site.order))
        for _, line in groupby(by_line, lambda site: _lines(site.span)):
            for tied, site in enumerate(line):
                order = next(orders)
                sites[site.order] = self.sites[order] = site._replace(order=order, tied=tied)
        for check in checks:
            check.site = sites[check.site.order]

    def _limit_size(self, counts: list[ir.Value], span: Span | None) -> None:
        room: ir.Value = ir.const(ir.U32, MAX_ELEMENTS)
        fits, empty = ir.TRUE, ir.FALSE
        for count in counts:
            fits &= count <= ir.cast(room, count.type)
            empty |= ir.op("eq", count, 0)
            room = ir.op("floordiv", room, ir.cast(count, ir.U32))
        message = f"an index space holds at most {MAX_ELEMENTS:,} iterations, and this loop has more"
        self._check(fits | empty, ir.Site(0, ValueError, message, span), object())


def _lines(span: Span | None) -> tuple[int, ...]:
    """Returns the kernel's own line, then those in the helpers that it leads to."""
    return (*_lines(span.caller), span.line) if span else ()


def _as_extent(count: ir.Value) -> ir.Value:
    """A count past the limit is left only beside an empty axis, where any extent will do."""
    return ir.cast(ir.op("min", count, MAX_ELEMENTS), ir.I32)
