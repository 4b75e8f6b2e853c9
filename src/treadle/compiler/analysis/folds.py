"""Recognises the updates that iterations may share: reductions into locals, and scatters into arrays."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import zip_longest
from typing import Literal, NamedTuple

from treadle import ir
from treadle.compiler.analysis.dependences import Dependences
from treadle.compiler.analysis.effects import Effects

_OPERATORS = ("add", "mul", "min", "max", "and", "or", "xor")
_ATOMIC_OPERATORS = ("add", "min", "max", "and", "or", "xor")


class Fold(NamedTuple):
    """A reduction. `least` and `greatest` keep the first best of `vars[0]`, and the rest go with it."""

    operator: str
    vars: tuple[ir.Var, ...]
    holders: tuple[ir.Var, ...]
    """The locals through which the running value passes, `vars[0]` among them."""
    guarded: frozenset[ir.Statement] = frozenset()
    """For `and` and `or`: the statements that Python skips once the result is decided."""
    keeps: Literal["first", "last", "either"] = "first"
    """Which of two equal values a float `min` or `max` keeps, as the order of its operands decides.

    It shows because 0.0 equals -0.0. With "either", the loop's updates have both orders.
    """

    @property
    def any_order(self) -> bool:
        return len(self.vars) == 1 and not self.vars[0].type.is_float


class Scatter(NamedTuple):
    """A store that writes back what `load` read, combined with values that do not depend on it."""

    operator: str
    """An `Atomic`'s operation."""
    load: ir.Load
    terms: tuple[ir.Value, ...] = ()
    """If they must not be combined beforehand: what it adds or compares, one by one."""


def identity(operator: str, type: ir.ScalarType) -> ir.Const:
    if operator in ("min", "least"):
        return ir.const(type, float("inf") if type.is_float else type.highest)
    if operator in ("max", "greatest"):
        return ir.const(type, float("-inf") if type.is_float else type.lowest)
    return ir.const(type, {"add": -0.0, "mul": 1, "and": -1}.get(operator, 0))


def _absorbing(operator: str, type: ir.ScalarType) -> ir.Const | None:
    """Returns the value that no operand changes. Assigning it is the same as combining with it."""
    number = None if type.is_float else {"mul": 0, "and": 0, "or": -1}.get(operator)
    return None if number is None else ir.const(type, number)


def dependents(graph: list[ir.Value], sources: Collection[ir.Value]) -> set[ir.Value]:
    """Returns the sources and what `graph` computes from them. It lists operands before their users."""
    found: set[ir.Value] = set(sources)
    for value in graph:
        if not found.isdisjoint(value.args):
            found.add(value)
    return found


def is_chain(running: set[ir.Value], operator: str) -> bool:
    """Returns whether each running value is its source, combined by one operator with independent values."""
    for value in running:
        if isinstance(value, ir.Op):
            which = [arg in running for arg in value.args]
            decided = _absorbing(operator, value.type)
            if not (
                (value.name == operator and sum(which) == 1)
                or ((value.name, operator) == ("sub", "add") and which == [True, False])
                or (
                    value.name == "select"
                    and not which[0]
                    and all(arm in running or arm is decided for arm in value.args[1:])
                )
            ):
                return False
    return True


class FoldFinder:
    """Looks at one loop's body. `carried` are the locals that it sets and that outlive an iteration."""

    def __init__(self, body: ir.Block, effects: Effects, carried: Collection[ir.Var]) -> None:
        self._body = body
        self._effects = effects
        self._carried = carried

    @cached_property
    def dependences(self) -> Dependences:
        return Dependences(self._body, self._effects)

    def folds(self) -> list[Fold]:
        found = [fold for var in self._carried if (fold := self._fold(var))]
        # In `if e < best: best, seen = e, True`, `seen` looks like an `or`, but it goes with the winner.
        followers = {var for fold in found for var in fold.vars[1:]}
        return [fold for fold in found if fold.vars[0] not in followers]

    def _fold(self, var: ir.Var) -> Fold | None:
        operators = ("and", "or", "xor") if var.type is ir.BOOL else _OPERATORS
        found = next((fold for name in operators if (fold := self._accumulation(var, name))), None)
        return found or self._selection(var)

    def _accumulation(self, var: ir.Var, operator: str) -> Fold | None:
        """Recognises `total = total + e`, with any one operator, under any conditions."""
        # The running value may pass through locals of the iteration, such as a helper's result.
        holders = {var}
        while True:
            running = self.dependences.dependents(x for v in holders for x in self._effects.read.get(v, ()))
            users = self.dependences.users(running)
            shortcuts = [user for user in users if isinstance(user, ir.If)]
            reached = {user.var for user in users if isinstance(user, ir.Set)}
            for shortcut in shortcuts:
                reached.update(self._escaping(shortcut))
            if reached <= holders:
                break
            holders |= reached
        if any(holder in self._carried for holder in holders - {var}):
            return None
        if not all(isinstance(user, (ir.Set, ir.If)) for user in users):
            return None
        # `t = t and e` evaluates `e` only while `t` is the identity, so there `e` stands for `t and e`.
        logical = var.type is ir.BOOL and operator != "xor"
        implied: set[ir.Statement] = set()
        for shortcut in shortcuts:
            negated = ir.is_op(shortcut.condition, "not")
            open_arm, decided_arm = ir.blocks(shortcut)[:: 1 if negated == (operator == "or") else -1]
            tested = shortcut.condition.args[0] if negated else shortcut.condition
            if not logical or Effects(open_arm).written or any(ir.jumps(open_arm)):
                return None
            if not all(isinstance(inner, ir.Set) and inner.value in running for inner in decided_arm):
                return None
            if negated and all(user is shortcut for user in self.dependences.users({shortcut.condition})):
                running.discard(shortcut.condition)
            if tested not in running:
                return None
            implied.update(ir.walk(open_arm))
        decided = _absorbing(operator, var.type)
        if not is_chain(running, operator) or not all(
            update.value in running or update.value is decided or update in implied
            for holder in holders
            for update in self._effects.assigned[holder]
        ):
            return None
        in_order = tuple(holder for holder in self._effects.assigned if holder in holders)
        fold = Fold(operator, (var,), in_order, frozenset(implied))
        if operator in ("min", "max") and var.type.is_float:
            on_left = {value.args[0] in running for value in running if ir.is_op(value, operator)}
            if False in on_left:
                return fold._replace(keeps="either" if True in on_left else "last")
        return fold

    def _escaping(self, branch: ir.If) -> list[ir.Var]:
        """Returns the locals through which what follows a branch can tell whether it was taken."""
        inside = Effects([branch])
        return [
            var
            for var in inside.assigned
            if var in self._carried or inside.read.get(var) != self._effects.read.get(var)
        ]

    def _selection(self, best: ir.Var) -> Fold | None:
        """Recognises `if e < best: best, arg = e, i`, and the same as a conditional expression."""
        gets: set[ir.Value] = set(self._effects.read.get(best, ()))
        forms: set[tuple[str, frozenset[ir.Var]]] = set()
        updates: set[ir.Statement] = set()
        tainted = self.dependences.dependents(gets)
        current: dict[ir.Statement, set[ir.Value]] = {}
        _note_current(self._body, best, set(), current)
        for user in self.dependences.users(tainted):
            if isinstance(user, ir.Set) and ir.is_op(user.value, "select") and user.value.args[2] in gets:
                condition, entry = user.value.args[:2]
                sets, entries = [user], {user.var: entry}
            elif isinstance(user, ir.If) and not user.otherwise:
                condition, sets = user.condition, _only_assignments(user.then)
                entries = {update.var: update.value for update in sets}
            else:
                return None
            while ir.is_op(condition, "and") and sum(arg in tainted for arg in condition.args) == 1:
                condition = next(arg for arg in condition.args if arg in tainted)
            if not ir.is_op(condition, "lt") or not tainted.isdisjoint(entries.values()):
                return None
            low, high = condition.args
            if not any(new is entries.get(best) and old in gets for new, old in ((low, high), (high, low))):
                return None
            if not current[user].issuperset(gets.intersection(ir.leaves(ir.inputs(user)))):
                return None
            forms.add(("least" if high in gets else "greatest", frozenset(entries)))
            updates.update(sets)
        if len(forms) != 1:
            return None
        ((operator, members),) = forms
        followers = [var for var in self._effects.assigned if var in members and var is not best]
        if any(var in self._effects.read for var in followers):
            return None
        if not all(updates.issuperset(self._effects.assigned[var]) for var in members):
            return None
        return Fold(operator, (best, *followers), (best,))

    def scatters(
        self, accesses: Sequence[ir.Access], float_sum: str | None
    ) -> dict[ir.Store, Scatter] | None:
        """Returns each store as a scatter, if the accesses are nothing but updates with one operator.

        `float_sum` is the operation by which floats are added. With None, floats make no scatter.
        """
        loops_around = self.dependences.loops_around
        found: dict[ir.Store, Scatter] = {}
        for load, store in _pairs(accesses):
            if not (isinstance(load, ir.Load) and isinstance(store, ir.Store)):
                return None
            if loops_around(load) != loops_around(store) or load.storage.size < 4:
                return None
            running = self.dependences.dependents([load])
            place = (*store.indices, store.offset)
            if self.dependences.users(running) != [store] or not running.isdisjoint(place):
                return None
            if load.type.is_float:
                made = _float_scatter(store.value, load, running, float_sum) if float_sum else None
            else:
                made = next((Scatter(x, load) for x in _ATOMIC_OPERATORS if is_chain(running, x)), None)
            if made is None:
                return None
            found[store] = made
        return found if len({scatter.operator for scatter in found.values()}) == 1 else None


def _float_scatter(stored: ir.Value, load: ir.Load, running: set[ir.Value], sum: str) -> Scatter | None:
    if sum == "add" and is_chain(running, "add"):
        return Scatter("add", load)

    def terms_of(value: ir.Value, operator: str) -> list[ir.Value] | None:
        if not isinstance(value, ir.Op):
            return []
        which = [arg in running for arg in value.args]
        # A wider term makes the update wider, and is rounded to the element's type instead.
        if value.name == "cast" and value.type.is_float and value.type.size >= load.type.size:
            return terms_of(value.args[0], operator)
        if value.name == "select" and which == [False, True, True]:
            arms = [terms_of(arm, operator) for arm in value.args[1:]]
            if arms[0] is None or arms[1] is None:
                return None
            pairs = zip_longest(arms[0], arms[1], fillvalue=identity(operator, load.type))
            return [ir.select(value.args[0], *pair) for pair in pairs]
        is_difference = (value.name, operator, which) == ("sub", "add", [True, False])
        if not (is_difference or (value.name == operator and which.count(True) == 1)):
            return None
        earlier, term = terms_of(value.args[which[1]], operator), ir.cast(value.args[which[0]], load.type)
        return None if earlier is None else [*earlier, -term if is_difference else term]

    for operator in ("add", "min", "max")[sum == "add" :]:
        if stored in running and (terms := terms_of(stored, operator)) is not None:
            # Adding -0.0 changes nothing, so such a term has been simplified away.
            terms = terms or [identity(operator, load.type)]
            return Scatter(sum if operator == "add" else operator, load, tuple(terms))
    return None


def _only_assignments(arm: ir.Block) -> list[ir.Set]:
    """Returns what an arm assigns, all under one condition, or nothing if it has any other effect."""
    effects = [statement for statement in arm if not isinstance(statement, (ir.Get, ir.Load, ir.Bound))]
    if len(effects) == 1 and isinstance(effects[0], ir.If) and not effects[0].otherwise:
        return _only_assignments(effects[0].then)
    sets = [statement for statement in effects if isinstance(statement, ir.Set)]
    return sets if len(sets) == len(effects) else []


def _note_current(
    block: ir.Block, var: ir.Var, gets: set[ir.Value], found: dict[ir.Statement, set[ir.Value]]
) -> None:
    """Notes, for each statement, the reads of a local that still give its value there."""
    for statement in block:
        found[statement] = gets
        changes = var in Effects([statement]).assigned
        for inner in ir.blocks(statement):
            _note_current(inner, var, set() if changes and not isinstance(statement, ir.If) else gets, found)
        if changes:
            gets = set()
        elif isinstance(statement, ir.Get) and statement.var is var:
            gets = gets | {statement}


def _pairs(accesses: Sequence[ir.Access]) -> list[tuple[ir.Access | None, ir.Access | None]]:
    """Pairs each load with the next store to the same place, and what has no partner with None."""
    waiting: dict[tuple[ir.Value, ...], ir.Access] = {}
    pairs: list[tuple[ir.Access | None, ir.Access | None]] = []
    for access in accesses:
        place = (*access.indices, access.offset)
        if isinstance(access, ir.Load) and place not in waiting:
            waiting[place] = access
        else:
            pairs.append((waiting.pop(place, None), access))
            # Two updates of one component that overlap in time may hit one element, and then one is lost.
            offsets = [ir.number_of(offset) for offset in (access.offset, *(other[-1] for other in waiting))]
            if waiting and (None in offsets or offsets[0] in offsets[1:]):
                pairs.append((None, None))
    return pairs + [(load, None) for load in waiting.values()]
