"""Reading and rewriting the IR. Graphs of values can be very deep, so nothing here recurses on them."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from treadle.ir.statements import (
    Access,
    Attempt,
    Block,
    Break,
    Buffer,
    Continue,
    For,
    Fresh,
    Function,
    Get,
    If,
    Load,
    Parallel,
    Reduction,
    Rule,
    Set,
    Statement,
    Store,
    SubroutineCall,
    Var,
)
from treadle.ir.types import U8
from treadle.ir.values import Op, Slot, Value, op

S = TypeVar("S", bound=Statement)


def blocks(statement: Statement) -> list[Block]:
    return [getattr(statement, name) for name in statement.nested]


def walk(block: Block) -> Iterator[Statement]:
    """Every statement, at any depth, in the order of the source."""
    stack = [iter(block)]
    while stack:
        for statement in stack[-1]:
            yield statement
            if statement.nested:
                stack += [iter(getattr(statement, name)) for name in reversed(statement.nested)]
                break
        else:
            stack.pop()


def inputs(statement: Statement) -> list[Value]:
    """The values that a statement needs before it runs. Those of its blocks are not among them."""
    found: list[Value] = []
    for name in statement.inputs:
        held = getattr(statement, name)
        found += held if isinstance(held, tuple) else (held,)
    if isinstance(statement, Parallel):
        for reduction in statement.reductions:
            found += reduction.initial
    return found


def outputs(statement: Statement) -> list[Value]:
    """The values that a statement defines, for its blocks or for what follows it."""
    if isinstance(statement, For):
        return [statement.index]
    if isinstance(statement, Parallel):
        slots = (slot for fold in statement.reductions for slot in (*fold.left, *fold.right, *fold.results))
        return [*statement.counters, *slots]
    if isinstance(statement, (SubroutineCall, Rule)):
        return list(statement.results)
    return [statement] if isinstance(statement, Value) else []


def subroutines(function: Function) -> list[Function]:
    """The functions that it calls, each once."""
    calls = (each for each in walk(function.body) if isinstance(each, SubroutineCall))
    return list(dict.fromkeys(call.function for call in calls))


def walk_all(function: Function) -> Iterator[Statement]:
    """Every statement of a function, and then those of its subroutines."""
    for each in (function, *subroutines(function)):
        yield from walk(each.body)


def roots(block: Block) -> list[Value]:
    """Every value that a statement in the block uses directly, at any depth."""
    found: list[Value] = []
    for statement in walk(block):
        found += inputs(statement)
        if isinstance(statement, Parallel):
            found += (value for reduction in statement.reductions for value in reduction.merged)
    return found


def postorder(values: Iterable[Value], known: Container[Value] = ()) -> list[Value]:
    """The values and all that they are computed from, operands first, stopping at `known` ones."""
    order: list[Value] = []
    seen: set[Value] = set()
    stack: list[tuple[Any, Iterator[Value]]] = [(None, iter(values))]
    while stack:
        for value in stack[-1][1]:
            if value not in seen and value not in known:
                seen.add(value)
                if value.args:
                    stack.append((value, iter(value.args)))
                    break
                order.append(value)
        else:
            order.append(stack.pop()[0])
    return order[:-1]


def leaves(values: Iterable[Value]) -> list[Value]:
    return [value for value in postorder(values) if not value.args]


def free_values(block: Block) -> list[Value]:
    """The leaves that a block uses and does not define, constants included."""
    defined = {value for statement in walk(block) for value in outputs(statement)}
    return [leaf for leaf in leaves(roots(block)) if leaf not in defined]


def jumps(block: Block, kinds: type | tuple[type, ...] = (Break, Continue)) -> Iterator[Statement]:
    """The jumps in a loop's body that belong to that loop."""
    for statement in block:
        if isinstance(statement, kinds):
            yield statement
        elif isinstance(statement, (If, Attempt)):
            for inner in blocks(statement):
                yield from jumps(inner, kinds)


def without_attempts(block: Block) -> Block:
    """The statements that run unless something fails, with each `Attempt` replaced by its body."""
    return [x for top in block for x in (without_attempts(top.body) if isinstance(top, Attempt) else [top])]


def attempted(body: Block, results: Iterable[Value], call: int = 0) -> tuple[Block, tuple[Value, ...]]:
    """A block that runs the body as an `Attempt`, and the values that its results have after that."""
    sets = [Set(Var("result", result.type), result) for result in results]
    gets = tuple(Get(each.var) for each in sets)
    return [Attempt([*body, *sets], call), *gets], gets


def ends_in_jump(block: Block) -> bool:
    last = block[-1] if block else None
    if isinstance(last, If):
        return ends_in_jump(last.then) and ends_in_jump(last.otherwise)
    return isinstance(last, (Break, Continue))


class Rewriter:
    """Rebuilds IR, replacing the values in `mapping`. A pass overrides `statement` or `operation`.

    What it does not change, it shares with the original: statements, their blocks and the function itself.
    So no pass may modify its input or its result in place. To repeat code in a function, use a `Cloner`.
    """

    def __init__(self, mapping: Mapping[Value, Value] | None = None) -> None:
        self.mapping: dict[Value, Value] = dict(mapping or {})
        self.out: Block = []

    def function(self, function: Function) -> Function:
        body, results = self.block(function.body), self.values(function.results)
        is_same = body == function.body and results == function.results
        return function if is_same else replace(function, body=body, results=results)

    def block(self, block: Block) -> Block:
        """The rewritten statements, in a new list."""
        outer, self.out = self.out, []
        self.extend(block)
        made, self.out = self.out, outer
        return made

    def collect(self, fill: Callable[[], object]) -> Block:
        """The statements that `fill` emits, as a block of their own."""
        outer, self.out = self.out, []
        fill()
        made, self.out = self.out, outer
        return made

    def extend(self, block: Block) -> None:
        for statement in block:
            self.statement(statement)

    def emit(self, statement: S) -> S:
        self.out.append(statement)
        return statement

    def statement(self, statement: Statement) -> None:
        self.emit(self.rewritten(statement))

    def rewritten(self, statement: S) -> S:
        """The statement with its inputs and blocks rewritten. It is the same object if none has changed."""
        changes = self._add_changes(statement, {})
        return self._stands_for(statement, changed(statement, **changes) if changes else statement)

    def copy(self, statement: S, **changes: Any) -> S:
        """As `rewritten`, but always a new object. The fields in `changes` are taken as given."""
        return self._stands_for(statement, changed(statement, **self._add_changes(statement, changes)))

    def _add_changes(self, statement: Statement, changes: dict[str, Any]) -> dict[str, Any]:
        new: object
        for name in statement.inputs:
            if name not in changes:
                old = getattr(statement, name)
                if (new := self.values(old) if type(old) is tuple else self.value(old)) != old:
                    changes[name] = new
        if statement.nested:
            if isinstance(statement, Parallel) and "reductions" not in changes:
                new = tuple(map(self.reduction, statement.reductions))
                changes |= {"reductions": new} if new != statement.reductions else {}
            for name in statement.nested:
                if name not in changes and (new := self.block(old := getattr(statement, name))) != old:
                    changes[name] = new
        return changes

    def _stands_for(self, old: Any, new: S) -> S:
        if isinstance(new, Value):
            self.mapping[old] = new
        return new

    def reduction(self, reduction: Reduction) -> Reduction:
        merged, initial = self.values(reduction.merged), self.values(reduction.initial)
        is_same = merged == reduction.merged and initial == reduction.initial
        return reduction if is_same else replace(reduction, merged=merged, initial=initial)

    def values(self, values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(map(self.value, values))

    def value(self, value: Value) -> Value:
        mapping = self.mapping
        if value in mapping:
            return mapping[value]
        pending = [value]
        while pending:
            node = pending[-1]
            for arg in node.args:
                if arg not in mapping:
                    pending.append(arg)
                    break
            else:
                pending.pop()
                if isinstance(node, Op):
                    mapping[node] = self.operation(node, tuple(map(mapping.__getitem__, node.args)))
                else:
                    mapping[node] = self.leaf(node)
        return mapping[value]

    def leaf(self, value: Value) -> Value:
        return value

    def operation(self, old: Op, args: tuple[Value, ...]) -> Value:
        return old if args == old.args else op(old.name, *args, type=old.type, fast=old.fast)


class Cloner(Rewriter):
    """Makes a copy that may stand beside the original, since they share no statement and no loop index."""

    def statement(self, statement: Statement) -> None:
        self.emit(self.clone(statement))

    def clone(self, statement: S, **changes: Any) -> S:
        if isinstance(statement, (For, Parallel, Rule)):
            for slot in outputs(statement):
                assert isinstance(slot, Slot)
                self.mapping[slot] = Slot(slot.name, slot.type)
            if isinstance(statement, For):
                changes["index"] = self.mapping[statement.index]
            elif isinstance(statement, Rule):
                changes["results"] = self.values(statement.results)
            else:
                changes["counters"] = self.values(statement.counters)
        return self.copy(statement, **changes)

    def reduction(self, reduction: Reduction) -> Reduction:
        slots: Any = {name: self.values(getattr(reduction, name)) for name in ("left", "right", "results")}
        return replace(super().reduction(reduction), **slots)


class BufferRenamer(Rewriter):
    """Makes accesses and calls use other buffers in place of some."""

    def __init__(self, buffers: Mapping[Buffer, Buffer]) -> None:
        super().__init__()
        self._buffers = buffers

    def statement(self, statement: Statement) -> None:
        if isinstance(statement, Access) and statement.buffer in self._buffers:
            self.emit(self.copy(statement, buffer=self._buffers[statement.buffer]))
        elif isinstance(statement, SubroutineCall):
            self.emit(self.copy(statement, buffers=tuple(self._buffers.get(x, x) for x in statement.buffers)))
        else:
            super().statement(statement)


class Promoter(Rewriter):
    """Turns the scalars of some buffers into variables, since each is only ever used at fixed places."""

    def __init__(self, buffers: Container[Buffer], mapping: Mapping[Value, Value] | None = None) -> None:
        super().__init__(mapping)
        self._buffers = buffers
        self.variables: dict[Hashable, Var] = {}

    def statement(self, statement: Statement) -> None:
        if not isinstance(statement, (Access, Fresh)) or statement.buffer not in self._buffers:
            super().statement(statement)
        elif isinstance(statement, (Load, Store)):
            # An iteration uses only its own element of a storage buffer, however it spells the index.
            place = (
                statement.buffer,
                statement.buffer.space == "storage" or statement.indices,
                statement.offset,
            )
            var = self.variables.setdefault(place, Var(statement.buffer.name, statement.storage.loaded))
            if isinstance(statement, Load):
                self.mapping[statement] = self.emit(Get(var))
            else:
                value = self.value(statement.value)
                self.emit(Set(var, value & 0xFF if statement.storage is U8 else value))


def changed(statement: S, **changes: Any) -> S:
    """As `dataclasses.replace`, but several times as fast. A value keeps its type."""
    made = object.__new__(type(statement))
    made.__dict__ = statement.__dict__ | changes
    return made


def substitute(values: Iterable[Value], mapping: Mapping[Value, Value]) -> tuple[Value, ...]:
    return Rewriter(mapping).values(values)
