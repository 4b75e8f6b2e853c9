"""Turns checks into plain data flow, since a shader cannot jump out of an iteration.

After a failure the invocation runs on, harmlessly: it loads element 0, stores nothing and leaves its loops.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from treadle import ir
from treadle.backends.gpu import words
from treadle.backends.gpu.reporting import NO_WORD, Reporter
from treadle.compiler.analysis.effects import holds


class FaultState:
    """The variables that hold an attempt's first failure, until the attempt ends and reports it.

    A check costs a selection for its code and one for each word of its numbers, but no branch. Numbers that
    are available everywhere, as most lengths are, wait for the branch that reports.
    """

    def __init__(self, attempt: ir.Attempt) -> None:
        self._seen: dict[tuple[ir.Site, int], set[ir.Value]] = defaultdict(set)
        """A loop that was copied has several checks for one site, whose constants may differ."""
        for check in (each for each in ir.walk(attempt.body) if isinstance(each, ir.Check)):
            for at, value in enumerate(check.values):
                self._seen[check.site, at].add(value)
        self._code = ir.Var("fault", ir.U32)
        self._words: list[ir.Var] = []
        self._payloads: dict[ir.Site, list[ir.Var | ir.Value]] = {}

    def alive(self, out: ir.Block) -> ir.Value:
        out.append(code := ir.Get(self._code))
        return ir.op("eq", code, 0)

    def check(self, out: ir.Block, check: ir.Check) -> None:
        fails = self.alive(out) & ~check.condition
        changes = {self._code: words.word(check.site.code)}
        payload: list[ir.Var | ir.Value] = []
        for at, value in enumerate(check.values):
            if value.static and len(self._seen[check.site, at]) == 1:
                payload += words.to_words(value)
                continue
            for part in words.to_words(value):
                if len(changes) > len(self._words):
                    self._words.append(ir.Var("reported", ir.U32))
                payload.append(var := self._words[len(changes) - 1])
                changes[var] = part
        self._payloads[check.site] = payload
        for var, value in changes.items():
            out += [held := ir.Get(var), ir.Set(var, ir.select(fails, value, held))]

    def around(self, body: ir.Block, attempt: ir.Attempt, reporter: Reporter | None) -> ir.Block:
        """The attempt's flattened body, between the start of these variables and the report."""
        made: ir.Block = [*(ir.Set(var, NO_WORD) for var in (self._code, *self._words)), *body]
        if reporter and self._payloads:
            code, held = ir.Get(self._code), {var: ir.Get(var) for var in self._words}
            payloads = {
                site: [held[each] if isinstance(each, ir.Var) else each for each in payload]
                for site, payload in self._payloads.items()
            }
            made += [
                code,
                *held.values(),
                ir.If(ir.op("ne", code, 0), reporter.report(attempt, code, payloads)),
            ]
        return made


def flatten_checks(block: ir.Block, reporter: Reporter | None) -> ir.Block:
    """Leaves the bodies of parallel loops as they are."""
    return _Flattener(reporter).block(block)


def _has_own_check(statement: ir.Statement) -> bool:
    if isinstance(statement, (ir.Attempt, ir.Parallel)):
        return False
    return isinstance(statement, ir.Check) or any(_has_own_check(s) for b in ir.blocks(statement) for s in b)


class _Flattener(ir.Rewriter):
    def __init__(self, reporter: Reporter | None) -> None:
        super().__init__()
        self._reporter = reporter
        self._fault: FaultState | None = None
        """None where nothing can have failed."""

    def _alive(self) -> ir.Value:
        return self._fault.alive(self.out) if self._fault else ir.TRUE

    def _with_fault(self, fault: FaultState | None, fill: Callable[[], object]) -> None:
        outer, self._fault = self._fault, fault
        fill()
        self._fault = outer

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Parallel):
            first, *rest = self.values(statement.extents)
            body = ir.Rewriter(self.mapping).block(statement.body)
            self.emit(self.copy(statement, extents=(ir.select(self._alive(), first, 0), *rest), body=body))
        elif isinstance(statement, ir.Attempt):
            self._attempt(statement)
        elif self._fault is None:
            super().statement(statement)
        elif isinstance(statement, ir.Check):
            self._fault.check(self.out, self.copy(statement))
        elif isinstance(statement, ir.Access):
            self._access(statement)
        elif statement.nested:
            self._compound(statement)
        else:
            super().statement(statement)

    def _attempt(self, attempt: ir.Attempt) -> None:
        fault = FaultState(attempt)
        body = self.collect(lambda: self._with_fault(fault, lambda: self.extend(attempt.body)))
        self.out += fault.around(body, self.copy(attempt, body=[]), self._reporter)

    def _access(self, access: ir.Access) -> None:
        alive = self._alive()
        if isinstance(access, ir.Load):
            indices = tuple(ir.select(alive, index, 0) for index in self.values(access.indices))
            offset = self.value(access.offset)
            self.emit(
                self.copy(
                    access,
                    indices=indices,
                    offset=offset if isinstance(offset, ir.Const) else ir.select(alive, offset, 0),
                )
            )
        elif isinstance(access, ir.Atomic):
            old = ir.Var("old", access.type)
            made = self.copy(access)
            self.emit(ir.If(alive, [made, ir.Set(old, made)]))
            self.mapping[access] = self.emit(ir.Get(old))
        else:
            self.emit(ir.If(alive, [self.copy(access)]))

    def _compound(self, compound: ir.Statement) -> None:
        if holds(compound, ir.Barrier):
            # Every invocation must reach the barrier, failed or not.
            super().statement(compound)
        elif not _has_own_check(compound):
            alive = self._alive()
            self.emit(
                ir.If(alive, self.collect(lambda: self._with_fault(None, lambda: self.statement(compound))))
            )
        elif isinstance(compound, (ir.For, ir.Loop)):
            leave = self.collect(lambda: self.emit(ir.If(~self._alive(), [ir.Break()])))
            self.emit(self.copy(compound, body=leave + self.block(compound.body)))
        else:
            super().statement(compound)
