"""Forwards known values, and drops what is repeated, decided or never used."""

from __future__ import annotations

from collections.abc import Hashable

from treadle import ir
from treadle.compiler.analysis.effects import Effects, writes
from treadle.compiler.analysis.liveness import Liveness

_Knowledge = tuple[dict[Hashable, ir.Value], dict[ir.Buffer, dict[Hashable, ir.Value]]]


def simplify(function: ir.Function, *, forward_stores: bool = True) -> ir.Function:
    """Before the proof, stores are not forwarded: that would hide the shape of a scatter."""
    forwarded = Forward(forward_stores).function(function)
    return _Prune(Liveness(forwarded).kept).function(forwarded)


def _place(access: ir.Access) -> Hashable:
    return access.buffer, access.indices, access.offset, access.storage


class _Prune(ir.Rewriter):
    def __init__(self, kept: set[ir.Statement]) -> None:
        super().__init__()
        self._kept = kept

    def statement(self, statement: ir.Statement) -> None:
        if statement in self._kept:
            super().statement(statement)


class Forward(ir.Rewriter):
    def __init__(self, forward_stores: bool) -> None:
        super().__init__()
        self._forward_stores = forward_stores
        self._known: dict[Hashable, ir.Value] = {}
        """By variable, by the operands of a `Bound`, or by a condition that was checked."""
        self._memory: dict[ir.Buffer, dict[Hashable, ir.Value]] = {}

    def block(self, block: ir.Block) -> ir.Block:
        saved = self.save()
        made = super().block(block)
        self.restore(saved)
        return made

    def save(self) -> _Knowledge:
        return dict(self._known), {buffer: dict(held) for buffer, held in self._memory.items()}

    def restore(self, saved: _Knowledge) -> None:
        self._known, self._memory = saved

    def statement(self, statement: ir.Statement) -> None:
        if self.out and isinstance(self.out[-1], (ir.Break, ir.Continue)):
            return
        if statement.nested:
            self._compound(statement)
            return
        made = self.copy(statement)
        if isinstance(made, ir.Get):
            self._once(statement, made, self._known, made.var)
        elif isinstance(made, ir.Bound):
            self._once(statement, made, self._known, (made.index, made.extent))
        elif isinstance(made, ir.Load):
            self._once(statement, made, self._memory.setdefault(made.buffer.memory, {}), _place(made))
        elif isinstance(made, ir.Check):
            if made.condition is not ir.TRUE and made.condition not in self._known:
                self._known[self.emit(made).condition] = ir.TRUE
        else:
            self._remember(self.emit(made))

    def _once(
        self,
        old: ir.Statement,
        made: ir.Get | ir.Bound | ir.Load,
        table: dict[Hashable, ir.Value],
        key: Hashable,
    ) -> None:
        assert isinstance(old, ir.Value)
        if key not in table:
            self.emit(made)
        self.mapping[old] = table.setdefault(key, made)

    def _remember(self, made: ir.Statement) -> None:
        if isinstance(made, ir.Set):
            self._known[made.var] = made.value
        elif isinstance(made, (ir.Barrier, ir.Subgroup)):
            self._memory = {buffer: held for buffer, held in self._memory.items() if buffer.space == "local"}
        elif isinstance(made, ir.Access) and writes(made):
            self._memory[made.buffer.memory] = {}
            if self._forward_stores and isinstance(made, ir.Store) and made.storage is not ir.U8:
                self._memory[made.buffer.memory][_place(made)] = made.value

    def _compound(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.If) and isinstance(
            condition := self.value(statement.condition), ir.Const
        ):
            self.extend(statement.then if condition.value else statement.otherwise)
        elif isinstance(statement, ir.Attempt) and not Effects(statement.body).can_fail:
            self.extend(statement.body)
        else:
            # What a loop changes is unknown inside it too, since an earlier iteration may have run.
            if not isinstance(statement, (ir.If, ir.Attempt)):
                self.forget(statement)
            made = self.copy(statement)
            self.forget(statement)
            self._remember(self.emit(_as_selection(made) or made))

    def forget(self, compound: ir.Statement) -> None:
        for inner in ir.walk([compound]):
            if isinstance(inner, ir.Set):
                self._known.pop(inner.var, None)
            elif isinstance(inner, ir.Access) and writes(inner):
                self._memory.pop(inner.buffer.memory, None)
            elif isinstance(inner, (ir.Barrier, ir.Subgroup)):
                self._remember(inner)


def _as_selection(statement: ir.Statement) -> ir.Set | None:
    """A branch that only chooses between two values that are already there."""
    match statement:
        case ir.If(then=[ir.Set() as first], otherwise=[ir.Set() as second]) if (
            first.var is second.var and not first.value.args and not second.value.args
        ):
            return ir.Set(first.var, ir.select(statement.condition, first.value, second.value), first.span)
    return None
