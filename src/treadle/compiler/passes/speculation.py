"""Holds back the failures of code that a parallel loop runs, although Python might have skipped it.

Each iteration starts its reductions from their identities. So it evaluates `b[i]` in `same and b[i] == 0`,
and `labels[i]` under `if cost[i] < best`, whatever earlier iterations found. A check that fails there only
leaves a record. The records are folded with the reduction, whose merge drops those that Python would not have
reached, and one that is left after the loop is raised there.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from treadle import ir
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.analysis.folds import Fold, dependents

Scalars = tuple[ir.Value, ...]


def defer_failures(loop: ir.Parallel, folds: Mapping[ir.Reduction, Fold]) -> ir.Block:
    """The loop, then the checks that raise what it has recorded. `folds` name the body's own locals."""
    checks = _checks_in(loop.body)
    graph = ir.postorder(ir.roots(loop.body)) if folds and checks else []
    ledgers: list[_Ledger] = []
    regions: dict[ir.Statement, _Ledger] = {}
    for reduction, fold in folds.items() if checks else ():
        gets = [get for get in graph if isinstance(get, ir.Get) and get.var in fold.holders]
        running = dependents(graph, gets)
        guards = [
            each for each in ir.walk(loop.body) if isinstance(each, ir.If) and each.condition in running
        ]
        if guarded := _checks_in(guards):
            kind = _ContestLedger if fold.operator in ("least", "greatest") else _FlagLedger
            ledgers.append(kind(reduction, fold, guarded, running))
            regions.update(dict.fromkeys(guards, ledgers[-1]))
    if not ledgers:
        return [loop]

    # A failure on a later line must not be raised first, just because the loop need not hold it back.
    held = {check for ledger in ledgers for check in ledger.checks}
    earliest = min(check.site.rank for check in held)
    *starts, attempt = loop.body
    if later := [check for check in checks if check not in held and check.site.rank >= earliest]:
        ledgers.append(_UnguardedLedger(later))
        regions[attempt] = ledgers[-1]

    reductions = {each: each for each in loop.reductions}
    # What a region sets is read after it, even where a failure has cut it short.
    partials = {var for each in reductions for var in each.partials}
    unset = [var for var in Effects(list(regions)).assigned if var not in partials]
    starts += (ir.Set(var, ir.const(var.type, 0)) for var in unset)
    raises: list[ir.Check] = []
    for ledger in ledgers:
        reductions[ledger.base] = extended = ledger.extended()
        own = slice(len(ledger.base.partials), None)
        starts += map(ir.Set, extended.partials[own], extended.identity[own])
        raises += ledger.raises(extended.results[own])
    body = starts + _FailureRecorder(regions).block([attempt])
    raises.sort(key=lambda check: check.site.order)
    return [replace(loop, body=body, reductions=tuple(reductions.values())), *raises]


def _checks_in(block: Iterable[ir.Statement]) -> list[ir.Check]:
    return list(dict.fromkeys(each for each in ir.walk(list(block)) if isinstance(each, ir.Check)))


def _choose(condition: ir.Value, if_true: Scalars, if_false: Scalars) -> Scalars:
    return tuple(ir.select(condition, *pair) for pair in zip(if_true, if_false, strict=True))


class _Ledger(ABC):
    """The record of a failure among some checks, as further scalars of a reduction.

    A record is the number of its site, or 0 if there is none, and then the values that the check reports.
    """

    def __init__(self, base: ir.Reduction, checks: Sequence[ir.Check]) -> None:
        self.base = base
        self.checks = checks
        self._places: dict[ir.Site, dict[int, int]] = {}
        """For each site, where its record keeps each of the values that are not known after the loop."""
        places: dict[tuple[ir.ScalarType, int], int] = {}
        for check in checks:
            own = self._places.setdefault(check.site, {})
            for at, value in enumerate(check.values):
                if not value.static and at not in own:
                    earlier = sum(check.values[other].type is value.type for other in own)
                    own[at] = places.setdefault((value.type, earlier), 1 + len(places))
        self._blank = (ir.const(ir.I32, 0), *(ir.const(type, 0) for type, _ in places))
        self._identity = self._empty()
        self._vars = tuple(ir.Var("failure", each.type) for each in self._identity)

    def _empty(self) -> tuple[ir.Const, ...]:
        """The ledger's scalars where nothing has failed. They start with the record that would be raised."""
        return self._blank

    @abstractmethod
    def _merge(self, left: Scalars, right: Scalars) -> Scalars:
        """The ledger's scalars for two neighbours, whose other scalars are `base.left` and `base.right`."""

    def _update(self, held: Scalars, record: Scalars, check: ir.Check, region: ir.Statement) -> Scalars:
        """The new scalars of an iteration in which a check fails. By default its first failure counts."""
        return _choose(ir.op("eq", held[0], 0), record, held)

    def extended(self) -> ir.Reduction:
        base = self.base
        left, right, results = (tuple(ir.Slot(var.name, var.type) for var in self._vars) for _ in range(3))
        return ir.Reduction(
            partials=base.partials + self._vars,
            identity=base.identity + self._identity,
            left=base.left + left,
            right=base.right + right,
            merged=base.merged + self._merge(left, right),
            initial=base.initial + self._identity,
            results=base.results + results,
            any_order=False,
        )

    def note(self, check: ir.Check, region: ir.Statement) -> ir.Block:
        """What an iteration does in place of failing."""
        record: list[ir.Value] = [ir.const(ir.I32, check.site.order), *self._blank[1:]]
        for at, place in self._places[check.site].items():
            record[place] = check.values[at]
        held = tuple(map(ir.Get, self._vars))
        return [*held, *map(ir.Set, self._vars, self._update(held, tuple(record), check, region))]

    def raises(self, results: Scalars) -> list[ir.Check]:
        made = []
        for site, check in {check.site: check for check in self.checks}.items():
            places = self._places[site]
            values = tuple(
                results[places[at]] if at in places else each for at, each in enumerate(check.values)
            )
            made.append(ir.Check(ir.op("ne", results[0], site.order), site, values))
        return made


class _FlagLedger(_Ledger):
    """For `and` and `or`: Python reaches an iteration's guarded code only if no earlier one decided."""

    def __init__(
        self, base: ir.Reduction, fold: Fold, checks: Sequence[ir.Check], running: set[ir.Value]
    ) -> None:
        super().__init__(base, checks)
        self._is_open = base.left[0] if fold.operator == "and" else ~base.left[0]

    def _merge(self, left: Scalars, right: Scalars) -> Scalars:
        return _choose(self._is_open & ir.op("eq", left[0], 0), right, left)


class _ContestLedger(_Ledger):
    """For `if e < best`: Python reaches the guarded code only if `e` beats all that came before it.

    Of a run of iterations, it keeps the first and the last failure whose `e` was the best so far, each with
    that `e`. The last has the best `e`, so it outlives every other, and Python fails just if it is left in
    the end. Which of the others Python reaches first depends on what precedes the run. No fixed number of
    records could always tell, so if the first is dropped, the last stands in for it.
    """

    def __init__(
        self, base: ir.Reduction, fold: Fold, checks: Sequence[ir.Check], running: set[ir.Value]
    ) -> None:
        self._is_least = fold.operator == "least"
        self._running = running
        super().__init__(base, checks)

    def _empty(self) -> tuple[ir.Const, ...]:
        return (*self._blank, self.base.identity[0]) * 2

    def _halves(self, scalars: Scalars) -> tuple[Scalars, Scalars]:
        return scalars[: len(scalars) // 2], scalars[len(scalars) // 2 :]

    def _outlives(self, record: Scalars) -> ir.Value:
        """Whether a record of the right neighbour has an `e` that beats the left neighbour's best."""
        return record[-1] < self.base.left[0] if self._is_least else record[-1] > self.base.left[0]

    def _merge(self, left: Scalars, right: Scalars) -> Scalars:
        (our_first, our_last), (their_first, their_last) = self._halves(left), self._halves(right)
        last = _choose(self._outlives(their_last), their_last, our_last)
        theirs = _choose(self._outlives(their_first), their_first, last)
        return _choose(ir.op("eq", our_first[0], 0), theirs, our_first) + last

    def _contender(self, guard: ir.Statement) -> ir.Value:
        """The `e` of a guard."""
        compared = (value for value in ir.postorder(ir.inputs(guard)) if value in self._running)
        comparison = next(value for value in compared if ir.is_op(value, "lt"))
        return comparison.args[0 if self._is_least else 1]

    def _update(self, held: Scalars, record: Scalars, check: ir.Check, region: ir.Statement) -> Scalars:
        last = (*record, self._contender(region))
        return super()._update(self._halves(held)[0], last, check, region) + last

    def note(self, check: ir.Check, region: ir.Statement) -> ir.Block:
        # Either Python fails here, or it has a better value already, so taking this one changes no result.
        return [*super().note(check, region), ir.Set(self.base.partials[0], self._contender(region))]


class _UnguardedLedger(_Ledger):
    """For checks that no reduction guards. The earliest line counts, and then the earliest iteration."""

    def __init__(self, checks: Sequence[ir.Check]) -> None:
        super().__init__(ir.Reduction((), (), (), (), (), (), (), any_order=False), checks)

    def _empty(self) -> tuple[ir.Const, ...]:
        return (*self._blank, ir.const(ir.I32, ir.I32.highest))

    def _merge(self, left: Scalars, right: Scalars) -> Scalars:
        return _choose(right[-1] < left[-1], right, left)

    def _update(self, held: Scalars, record: Scalars, check: ir.Check, region: ir.Statement) -> Scalars:
        return (*record, ir.const(ir.I32, check.site.rank))


class _FailureRecorder(ir.Rewriter):
    """Turns each deferred check into a branch that notes the failure, and leaves the check's region."""

    def __init__(self, regions: Mapping[ir.Statement, _Ledger]) -> None:
        super().__init__()
        self._regions = regions
        self._open: tuple[ir.Statement, ir.Var] | None = None
        """The region that is being copied, and the local that says whether this run of it has failed."""

    def _deferred(self, block: ir.Block) -> list[ir.Check]:
        checks = self._regions[self._open[0]].checks if self._open else ()
        return [check for check in _checks_in(block) if check in checks]

    def statement(self, statement: ir.Statement) -> None:
        if statement in self._regions:
            blocks = {name: self._region(statement, getattr(statement, name)) for name in statement.nested}
            self.emit(self.copy(statement, **blocks))
        elif self._open and isinstance(statement, ir.Check) and self._deferred([statement]):
            region, failed = self._open
            note = self.block(self._regions[region].note(statement, region))
            self.emit(ir.If(~self.value(statement.condition), [*note, ir.Set(failed, ir.TRUE), ir.Break()]))
        else:
            super().statement(statement)
            if self._open and isinstance(statement, (ir.For, ir.Loop)) and self._deferred(statement.body):
                self.emit(ir.If(self.emit(ir.Get(self._open[1])), [ir.Break()]))

    def _region(self, region: ir.Statement, block: ir.Block) -> ir.Block:
        outer, self._open = self._open, (region, failed := ir.Var("failed", ir.BOOL))
        made = self.block(block)
        if self._deferred(block):
            # A loop of one trip gives each `Break` somewhere to go.
            made = [ir.Set(failed, ir.FALSE), ir.For(ir.Slot("once", ir.I32), ir.ZERO, ir.ONE, ir.ONE, made)]
        self._open = outer
        return made
