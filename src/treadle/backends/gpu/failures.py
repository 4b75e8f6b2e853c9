"""Turns checks into plain data flow, since GPU code cannot jump out of an iteration.

After a failure the invocation runs on, harmlessly: it loads element 0, stores nothing and leaves its loops.
A tier's `Reporter` then hands the failure to the host.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence

from treadle import ir
from treadle.backends.gpu import words
from treadle.compiler.analysis.effects import holds

Payloads = Mapping[ir.Site, Sequence[ir.Value]]
"""For each site of an attempt, the u32 words of its numbers, supposing that it is the one that failed."""

NO_WORD: ir.Value = ir.const(ir.U32, 0)


def by_site(code: ir.Value, choices: Mapping[ir.Site, ir.Value]) -> ir.Value:
    """Selects the value for the site with this code. Neighbouring sites mostly agree, which costs nothing."""
    (_, chosen), *later = sorted(choices.items(), key=lambda choice: choice[0].order)
    previous = chosen
    for site, value in later:
        if value is not previous:
            chosen, previous = ir.select(code <= site.code, value, chosen), value
    return chosen


def columns(code: ir.Value, payloads: Payloads) -> list[ir.Value]:
    """Selects the words of the site that has this code, padded to the longest payload."""
    return [
        by_site(code, {site: held[at] for site, held in payloads.items() if at < len(held)})
        for at in range(max(map(len, payloads.values())))
    ]


def word_at(position: ir.Value, choices: Sequence[ir.Value]) -> ir.Value:
    """Unlike `pick`, this needs no array, which would cost the shader memory on paths that do not fail."""
    chosen = choices[0]
    for at, choice in enumerate(choices[1:], 1):
        chosen = ir.select(ir.op("eq", position, at), choice, chosen)
    return chosen


class Reporter(ABC):
    @abstractmethod
    def report(self, attempt: ir.Attempt, code: ir.Value, payloads: Payloads) -> ir.Block:
        """Returns the code that runs once the attempt has failed at the site with this u32 code."""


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
        """Puts the attempt's flattened body between the start of these variables and the report."""
        made: ir.Block = [*(ir.Set(var, NO_WORD) for var in (self._code, *self._words)), *body]
        if reporter and self._payloads:
            code, held = ir.Get(self._code), {var: ir.Get(var) for var in self._words}
            payloads = {
                site: [held[each] if isinstance(each, ir.Var) else each for each in payload]
                for site, payload in self._payloads.items()
            }
            report = ir.If(ir.op("ne", code, 0), reporter.report(attempt, code, payloads))
            made += [code, *held.values(), report]
        return made


def flatten_checks(block: ir.Block, reporter: Reporter | None) -> ir.Block:
    """Replaces the checks and attempts, but for those in the bodies of parallel loops."""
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
        """It is None where nothing can have failed."""

    def _alive(self) -> ir.Value:
        return self._fault.alive(self.out) if self._fault else ir.TRUE

    def _block_with(self, fault: FaultState | None, block: ir.Block) -> ir.Block:
        outer, self._fault = self._fault, fault
        made, self._fault = self.block(block), outer
        return made

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Parallel):
            first, *rest = self.values(statement.extents)
            (plain := ir.Rewriter()).mapping = self.mapping
            body = plain.block(statement.body)
            self.emit(self.copy(statement, extents=(ir.select(self._alive(), first, 0), *rest), body=body))
        elif isinstance(statement, ir.Attempt):
            self._attempt(statement)
        elif self._fault and isinstance(statement, ir.Check):
            self._fault.check(self.out, self.copy(statement))
        elif self._fault and isinstance(statement, ir.Access):
            self._access(statement)
        elif self._fault and statement.nested:
            self._compound(statement)
        else:
            super().statement(statement)

    def _attempt(self, attempt: ir.Attempt) -> None:
        fault = FaultState(attempt)
        body = self._block_with(fault, attempt.body)
        self.out += fault.around(body, self.copy(attempt, body=[]), self._reporter)

    def _access(self, access: ir.Access) -> None:
        alive = self._alive()
        if isinstance(access, ir.Load):
            indices = tuple(ir.select(alive, index, 0) for index in self.values(access.indices))
            offset = self.value(access.offset)
            offset = offset if isinstance(offset, ir.Const) else ir.select(alive, offset, 0)
            self.emit(self.copy(access, indices=indices, offset=offset))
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
            self.emit(ir.If(self._alive(), self._block_with(None, [compound])))
        elif isinstance(compound, (ir.For, ir.Loop)):
            leave = self.collect(lambda: self.emit(ir.If(~self._alive(), [ir.Break()])))
            self.emit(self.copy(compound, body=leave + self.block(compound.body)))
        else:
            super().statement(compound)
