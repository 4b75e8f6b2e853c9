"""Replaces references by buffers, so that every access names its memory and no array is ever copied to swap.

A pointer is the number of a buffer. The pass follows the combinations of numbers that the live pointers can
have, which it calls states. Where they differ, a statement is emitted once for each, under a test of the
pointers. An allocation takes a buffer that no live pointer names, so a loop allocates nothing as it runs.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import and_, or_

from treadle import ir
from treadle.errors import CompileError
from treadle.frontend.ndarrays import nests
from treadle.frontend.ndarrays.storage import NewBuffer, Reference

Holder = ir.Var | ir.Value
"""What holds a pointer: a variable, a read of one, or an allocation."""
State = frozenset[tuple[Holder, int]]
"""A holder that is left out has 0, which is no buffer."""

_MOST_STATES = 256


def _holders_in(pointer: ir.Value) -> list[ir.Value]:
    if ir.is_op(pointer, "select"):
        return [holder for arm in pointer.args[1:] for holder in _holders_in(arm)]
    return [] if isinstance(pointer, ir.Const) else [pointer]


def _numbers(pointer: ir.Value, state: Mapping[Holder, int]) -> set[int]:
    if ir.is_op(pointer, "select"):
        return _numbers(pointer.args[1], state) | _numbers(pointer.args[2], state)
    return {int(pointer.value) if isinstance(pointer, ir.Const) else state.get(pointer, 0)}


class _Pointers:
    """Finds the holders of pointers, and where each is live."""

    def __init__(self, body: ir.Block, exported: Sequence[Reference]) -> None:
        statements = list(ir.walk(body))
        buffers = [*(each.buffer for each in statements if isinstance(each, ir.Access)), *exported]
        pending = [x for each in buffers if isinstance(each, Reference) for x in _holders_in(each.pointer)]
        pending += (each for each in statements if isinstance(each, NewBuffer))
        sets: dict[ir.Var, list[ir.Value]] = {}
        for each in statements:
            if isinstance(each, ir.Set):
                sets.setdefault(each.var, []).append(each.value)
        self.holders: dict[Holder, int] = {}
        """Each with a serial number, which keeps the code that is emitted the same from run to run."""
        self.carried: set[ir.Value] = set()
        """The holders whose pointers are put in variables."""
        while pending:
            self.holders.setdefault(holder := pending.pop(), len(self.holders))
            if isinstance(holder, ir.Get) and holder.var not in self.holders:
                self.holders[holder.var] = len(self.holders)
                sources = [x for value in sets.get(holder.var, ()) for x in _holders_in(value)]
                self.carried.update(sources)
                pending += sources
        self.before: dict[ir.Statement, set[Holder]] = {}
        self.after: dict[ir.Statement, set[Holder]] = {}
        self.at_head: dict[ir.Statement, set[Holder]] = {}
        self.used: dict[ir.Statement, set[Holder]] = {}
        """The holders that a statement mentions, at any depth."""
        self.indirect: set[ir.Statement] = set()
        """The statements that hold an access through a reference, whose pointer may have no holder."""
        self.assigned: dict[ir.Statement, set[Holder]] = {}
        for statement in reversed(statements):
            inner = [each for block in ir.blocks(statement) for each in block]
            self.used[statement] = set(self._uses(statement)).union(*map(self.used.__getitem__, inner))
            if isinstance(getattr(statement, "buffer", None), Reference) or not self.indirect.isdisjoint(
                inner
            ):
                self.indirect.add(statement)
            self.assigned[statement] = set(self._defines(statement)).union(
                *map(self.assigned.__getitem__, inner)
            )
        self._block(body, {x for each in exported for x in _holders_in(each.pointer)}, (set(), set()))

    def _uses(self, statement: ir.Statement) -> Iterable[Holder]:
        if isinstance(statement, ir.Access) and isinstance(statement.buffer, Reference):
            return _holders_in(statement.buffer.pointer)
        if isinstance(statement, ir.Set) and statement.var in self.holders:
            return _holders_in(statement.value)
        if isinstance(statement, ir.If):
            return filter(self.holders.__contains__, ir.leaves([statement.condition]))
        return [statement.var] if isinstance(statement, ir.Get) and statement in self.holders else []

    def _defines(self, statement: ir.Statement) -> list[Holder]:
        holder = statement.var if isinstance(statement, ir.Set) else statement
        return [holder] if isinstance(holder, (ir.Var, ir.Value)) and holder in self.holders else []

    def _block(
        self, block: ir.Block, live: set[Holder], jumps: tuple[set[Holder], set[Holder]]
    ) -> set[Holder]:
        for statement in reversed(block):
            self.after[statement] = live
            if isinstance(statement, (ir.Break, ir.Continue)):
                live = jumps[isinstance(statement, ir.Continue)]
            elif isinstance(statement, ir.If):
                live = set().union(*(self._block(arm, live, jumps) for arm in ir.blocks(statement)))
            elif isinstance(statement, (ir.For, ir.Loop)):
                head = self.at_head.setdefault(statement, set())
                head |= live
                while not (entering := self._block(statement.body, set(head), (live, set(head)))) <= head:
                    head |= entering
                live = set(head)
            self.before[statement] = live = live.difference(self._defines(statement)).union(
                self._uses(statement)
            )
        return live


@dataclass
class _Jumps:
    breaks: set[State] = field(default_factory=set)
    continues: set[State] = field(default_factory=set)


class Resolver(ir.Cloner):
    """Resolves one function. `given` has the numbers of the buffers that it does not allocate."""

    def __init__(self, body: ir.Block, given: Mapping[ir.Buffer, int], exported: Sequence[Reference]) -> None:
        super().__init__()
        self._pointers = _Pointers(body, exported)
        self.buffers = {number: buffer for buffer, number in given.items()}
        self.chosen: dict[ir.Value, int] = {}
        """The buffer of each allocation that is never put in a variable, and so always has the same one."""
        self._families: dict[Hashable, list[int]] = {}
        self._states: set[State] = {frozenset()}
        self._jumps = _Jumps()
        self._is_emitting = True
        variables = [each for each in self._pointers.holders if isinstance(each, ir.Var)]
        self.body = [*(ir.Set(var, ir.ZERO) for var in variables), *self.block(body)]

    def only_buffer(self, reference: Reference) -> ir.Buffer | None:
        """The buffer that an allocation has at the function's end, unless that point cannot be reached."""
        numbers = {dict(state).get(reference.pointer, 0) for state in self._states}
        return self.buffers.get(min(numbers)) if len(numbers) == 1 else None

    def statement(self, statement: ir.Statement) -> None:
        pointers = self._pointers
        if not self._states:
            return
        if isinstance(statement, (ir.Break, ir.Continue)):
            (self._jumps.breaks if isinstance(statement, ir.Break) else self._jumps.continues).update(
                self._states
            )
            self._states = set()
        elif (
            statement in pointers.indirect
            or pointers.used[statement]
            or pointers.assigned[statement]
            or any(ir.jumps([statement]))
        ):
            self._in_versions(statement)
            live = pointers.after[statement]
            self._states = {frozenset(x for x in state if x[0] in live) for state in self._states}
            if len(self._states) > _MOST_STATES:
                raise CompileError(
                    f"the names here can hold their arrays in more than {_MOST_STATES} ways",
                    getattr(statement, "span", None),
                    "Change some of the arrays in place, as in `a[:] = b`, and do not rebind their names.",
                )
            return
        if self._is_emitting:
            super().statement(statement)

    def _in_versions(self, statement: ir.Statement) -> None:
        """A statement in which no carried pointer changes is tested once, on the outside."""
        pointers = self._pointers
        kept = pointers.after[statement] | pointers.at_head.get(statement, set())
        is_stable = pointers.assigned[statement].isdisjoint(kept) and not isinstance(statement, ir.Value)
        holders = sorted(
            pointers.used[statement] & pointers.before[statement], key=pointers.holders.__getitem__
        )
        cases: dict[tuple[int, ...], set[State]] = {}
        for state in self._states if is_stable and self._is_emitting else ():
            cases.setdefault(tuple(dict(state).get(each, 0) for each in holders), set()).add(state)
        if len(cases) < 2:
            self._resolve(statement)
            return
        telling = [at for at in range(len(holders)) if len({case[at] for case in cases}) > 1]
        values = {at: self._read(holders[at]) for at in telling}
        ends: set[State] = set()
        versions = []
        for case in sorted(cases):
            outer, self.mapping, self._states = self.mapping, dict(self.mapping), cases[case]
            test = reduce(and_, (ir.op("eq", values[at], case[at]) for at in telling))
            versions.append((test, self.collect(lambda: self._resolve(statement))))
            self.mapping = outer
            ends |= self._states
        self._states = ends
        self.out += _chain(versions)

    def _read(self, holder: Holder) -> ir.Value:
        return self.emit(ir.Get(holder)) if isinstance(holder, ir.Var) else self.value(holder)

    def _resolve(self, statement: ir.Statement) -> None:
        if isinstance(statement, NewBuffer):
            self._allocate(statement)
        elif isinstance(statement, ir.Access):
            self._access(statement)
        elif isinstance(statement, ir.If):
            self._branch(statement)
        elif isinstance(statement, (ir.For, ir.Loop)):
            self._loop(statement)
        elif isinstance(statement, ir.Set):
            self._assign(statement.var, statement.value)
            self.emit(self.copy(statement))
        else:
            assert isinstance(statement, ir.Get), statement
            self._states = {_with(x, statement, dict(x).get(statement.var, 0)) for x in self._states}
            self.emit(self.copy(statement))

    def _assign(self, holder: Holder, pointer: ir.Value) -> None:
        self._states = {
            _with(x, holder, number) for x in self._states for number in _numbers(pointer, dict(x))
        }

    def _free(self, family: Hashable, model: ir.Buffer, taken: Iterable[int]) -> int:
        members = self._families.setdefault(family, [])
        if not (free := [number for number in members if number not in taken]):
            members.append(number := len(self.buffers) + 1)
            self.buffers[number] = replace(model)
            return number
        return free[0]

    def _allocate(self, allocation: NewBuffer) -> None:
        model, live = allocation.model, self._pointers.after[allocation] - {allocation}
        if allocation not in self._pointers.carried:
            if allocation not in self.chosen:
                is_shared = model.space == "storage"
                family = (model.shape, model.itemsize, model.unit) if is_shared else allocation
                taken = [number for holder, number in self.chosen.items() if holder in live]
                self.chosen[allocation] = self._free(family, model, taken)
            picks = dict.fromkeys(self._states, self.chosen[allocation])
        else:
            held = {state: [x for holder, x in state if holder in live] for state in self._states}
            picks = {state: self._free(allocation, model, taken) for state, taken in held.items()}
        self._states = {_with(state, allocation, number) for state, number in picks.items()}
        *earlier, last = sorted(set(picks.values()))
        pointer: ir.Value = ir.const(ir.I32, last)
        for number in reversed(earlier):
            holders = {holder for state in picks for holder, x in state if x == number and holder in live}
            tests = (
                ir.op("eq", self._read(x), number)
                for x in sorted(holders, key=self._pointers.holders.__getitem__)
            )
            pointer = ir.select(reduce(or_, tests, ir.FALSE), pointer, number)
        self.mapping[allocation] = pointer
        if model.space == "local":
            self.out += _chain(
                [(ir.op("eq", pointer, x), [ir.Fresh(self.buffers[x])]) for x in (*earlier, last)]
            )

    def _access(self, access: ir.Access) -> None:
        assert isinstance(access.buffer, Reference)
        if not self._is_emitting:
            return
        pointer = access.buffer.pointer
        numbers = sorted(
            {number for state in self._states for number in _numbers(pointer, dict(state))} - {0}
        )
        result = ir.Var(access.buffer.name, access.type) if isinstance(access, ir.Value) else None
        versions = []
        for number in numbers:
            buffer, indices = self.buffers[number], self.values(access.indices)
            if len(indices) < len(buffer.shape):
                indices = nests.unravelled(indices[0], buffer.shape)
            block: ir.Block = [made := self.copy(access, buffer=buffer, indices=indices)]
            if result and isinstance(made, ir.Value) and len(numbers) > 1:
                block.append(ir.Set(result, made))
            versions.append((ir.op("eq", self.value(pointer), number), block))
        self.out += _chain(versions)
        if result and isinstance(access, ir.Value) and len(numbers) != 1:
            # With no buffer, the name is unbound here, and reading it has failed already.
            self.mapping[access] = self.emit(ir.Get(result)) if numbers else ir.const(result.type, 0)

    def _outcomes(self, condition: ir.Value, state: Mapping[Holder, int]) -> set[bool]:
        """Decides a comparison of pointers, as a store makes to see whether it reads what it writes."""
        if ir.is_op(condition, "or"):
            pairs = itertools.product(*(self._outcomes(arg, state) for arg in condition.args))
            return {left or right for left, right in pairs}
        holders = [x for arg in condition.args for x in _holders_in(arg)] if ir.is_op(condition, "eq") else []
        if not holders or not all(holder in self._pointers.holders for holder in holders):
            return {True, False}
        return {
            left == right for left, right in itertools.product(*(_numbers(x, state) for x in condition.args))
        }

    def _branch(self, branch: ir.If) -> None:
        outcomes = {state: self._outcomes(branch.condition, dict(state)) for state in self._states}
        condition, possible = self.value(branch.condition), set().union(*outcomes.values())
        arms, ends = [], set()
        for arm, holds in ((branch.then, True), (branch.otherwise, False)):
            self._states = {state for state, each in outcomes.items() if holds in each}
            arms.append(self.block(arm))
            ends |= self._states
        self._states = ends
        self.out += [ir.If(condition, *arms)] if len(possible) > 1 else arms[False in possible]

    def _loop(self, loop: ir.For | ir.Loop) -> None:
        live, outer, is_emitting = self._pointers.at_head[loop], self._jumps, self._is_emitting
        head: set[State] = set()
        reached = self._states
        self._is_emitting, mapping, self.mapping = False, self.mapping, dict(self.mapping)
        while not (reached := {frozenset(x for x in state if x[0] in live) for state in reached}) <= head:
            head |= reached
            self._states, self._jumps = set(head), _Jumps()
            self.block(loop.body)
            reached = self._states | self._jumps.continues
        self._is_emitting, self.mapping = is_emitting, mapping
        if is_emitting:
            self._states = set(head)
            self.emit(self.clone(loop))
        self._states = self._jumps.breaks | (head if isinstance(loop, ir.For) else set())
        self._jumps = outer


def _with(state: State, holder: Holder, number: int) -> State:
    return frozenset([*(each for each in state if each[0] is not holder), *[(holder, number)] * bool(number)])


def _chain(versions: Sequence[tuple[ir.Value, ir.Block]]) -> ir.Block:
    """Runs the first block whose test holds. The last needs none."""
    made = versions[-1][1] if versions else []
    for test, block in reversed(versions[:-1]):
        made = [ir.If(test, block, made)]
    return made
