"""Forwards known values, and drops the statements that are repeated, decided or never used."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

from treadle import ir
from treadle.compiler.analysis.effects import can_fail
from treadle.compiler.analysis.liveness import Liveness


def simplify(function: ir.Function, *, forward_stores: bool = True) -> ir.Function:
    """Before the proof, stores are not forwarded: that would hide the shape of a scatter."""
    function = Forwarder(forward_stores).function(function)
    body = pruned(function.body, Liveness(function.body, function.results).kept)
    return function if body == function.body else replace(function, body=body)


def pruned(block: ir.Block, kept: set[ir.Statement]) -> ir.Block:
    made = []
    for statement in filter(kept.__contains__, block):
        for name in statement.nested:
            if (inner := pruned(getattr(statement, name), kept)) != getattr(statement, name):
                statement = ir.changed(statement, **{name: inner})
        made.append(statement)
    return made


def _target(statement: ir.Statement) -> Hashable:
    """What a statement overwrites, if anything: a variable, a buffer, or all memory that others can see."""
    if isinstance(statement, ir.Set):
        return statement.var
    if isinstance(statement, ir.Access):
        return statement.buffer.memory if statement.writes else None
    return ir.Barrier if isinstance(statement, (ir.Barrier, ir.Subgroup, ir.SubroutineCall)) else None


class Forwarder(ir.Rewriter):
    """Value numbering for statements: a read, a bound or a check that is already there is not made again."""

    def __init__(self, forward_stores: bool) -> None:
        super().__init__()
        self._forward_stores = forward_stores
        self._known: dict[Hashable, Any] = {}
        """The result of each read, bound and check, by its `_key`, and the version of each target."""
        self._undo: list[tuple[Hashable, Any]] = []
        """What each entry of `_known` replaced. Leaving a block costs no more than the block added."""
        self._overwritten: set[Hashable] = set()
        """The targets of the innermost compound statement so far."""

    def _learn(self, key: Hashable, value: object) -> None:
        self._undo.append((key, self._known.get(key)))
        self._known[key] = value

    def save(self) -> int:
        return len(self._undo)

    def restore(self, saved: int) -> None:
        while len(self._undo) > saved:
            key, self._known[key] = self._undo.pop()

    def _overwrite(self, targets: Iterable[Hashable]) -> None:
        """A new version of a target makes every key that holds the old one useless."""
        for target in filter(None, targets):
            self._overwritten.add(target)
            self._learn(target, object())

    def forget(self, compound: ir.Statement) -> None:
        self._overwrite(set(map(_target, ir.walk([compound]))))

    def _key(self, statement: ir.Get | ir.Set | ir.Bound | ir.Access) -> Hashable:
        """Statements with equal keys have equal results. A write has the key of the read that it decides."""
        version = self._known.get
        if isinstance(statement, (ir.Get, ir.Set)):
            return statement.var, version(statement.var)
        if isinstance(statement, ir.Bound):
            return statement.index, statement.extent
        buffer = statement.buffer
        versions = version(buffer.memory), buffer.space == "local" or version(ir.Barrier)
        return buffer, statement.indices, statement.offset, statement.storage, versions

    def block(self, block: ir.Block) -> ir.Block:
        saved = self.save()
        made = super().block(block)
        self.restore(saved)
        return made

    def statement(self, statement: ir.Statement) -> None:
        if self.out and isinstance(self.out[-1], (ir.Break, ir.Continue)):
            return
        if statement.nested:
            self._compound(statement)
        elif isinstance(statement, (ir.Get, ir.Bound, ir.Load)):
            key = self._key(made := self.rewritten(statement))
            if earlier := self._known.get(key):
                self.mapping[statement] = earlier
            else:
                self._learn(key, self.emit(made))
        elif isinstance(statement, ir.Check):
            check = self.rewritten(statement)
            if check.condition is not ir.TRUE and not self._known.get(check.condition):
                self._learn(self.emit(check).condition, ir.TRUE)
        else:
            self._emit_write(self.rewritten(statement))

    def _emit_write(self, made: ir.Statement) -> None:
        self._overwrite([_target(self.emit(made))])
        if isinstance(made, ir.Set) or (
            self._forward_stores and isinstance(made, ir.Store) and made.storage is not ir.U8
        ):
            self._learn(self._key(made), made.value)

    def _compound(self, statement: ir.Statement) -> None:
        condition = self.value(statement.condition) if isinstance(statement, ir.If) else None
        if isinstance(statement, ir.If) and isinstance(condition, ir.Const):
            self.extend(statement.then if condition.value else statement.otherwise)
        elif isinstance(statement, ir.Attempt) and not can_fail(statement.body):
            self.extend(statement.body)
        else:
            # What a loop changes is unknown inside it too, since an earlier iteration may have run.
            if not isinstance(statement, (ir.If, ir.Attempt)):
                self.forget(statement)
            outer, self._overwritten = self._overwritten, set()
            made = self.rewritten(statement)
            inner, self._overwritten = self._overwritten, outer
            self._overwrite(inner)
            self._emit_write(_as_selection(made) or made)


def _as_selection(statement: ir.Statement) -> ir.Set | None:
    """A branch that only chooses between two values that are already there."""
    match statement:
        case ir.If(then=[ir.Set() as first], otherwise=[ir.Set() as second]) if (
            first.var is second.var and not first.value.args and not second.value.args
        ):
            return ir.Set(first.var, ir.select(statement.condition, first.value, second.value), first.span)
    return None
