"""Checks that a function keeps the IR's rules of scope and type."""

from __future__ import annotations

from treadle.ir.statements import (
    Access,
    Atomic,
    Attempt,
    Block,
    Break,
    Check,
    Continue,
    For,
    Function,
    If,
    Loop,
    Parallel,
    Set,
    Statement,
    Store,
)
from treadle.ir.traversal import blocks, inputs, outputs, postorder
from treadle.ir.types import BOOL, I32
from treadle.ir.values import Builtin, Const, Value


class MalformedError(Exception):
    """A bug in the pass that made the function."""


def verify(function: Function) -> None:
    seen: set[Statement] = set()

    def available(values: list[Value], scope: set[Value]) -> None:
        for value in postorder(values, scope):
            _require(bool(value.args) or isinstance(value, (Const, Builtin)), f"{value!r} is out of scope")
            scope.add(value)

    def visit(block: Block, scope: set[Value], in_loop: bool) -> None:
        for statement in block:
            _require(statement not in seen, f"{statement!r} stands in two places")
            seen.add(statement)
            available(inputs(statement), scope)
            _require(_well_typed(statement), f"{statement!r} has operands of the wrong type")
            _require(in_loop or not isinstance(statement, (Break, Continue)), "a jump has no loop")
            if isinstance(statement, Access) and statement.buffer.space == "storage":
                _require(statement.buffer in function.buffers, f"{statement.buffer.name} is not passed")
            looping = isinstance(statement, (For, Loop)) or (
                in_loop and not isinstance(statement, (Parallel, Attempt))
            )
            for inner in blocks(statement):
                visit(inner, scope | set(outputs(statement)), looping)
            if isinstance(statement, Parallel):
                scope.update(slot for reduction in statement.reductions for slot in reduction.results)
            elif isinstance(statement, Value):
                scope.add(statement)

    top: set[Value] = set(function.params)
    visit(function.body, top, False)
    available(list(function.results), top)


def _well_typed(statement: Statement) -> bool:
    if isinstance(statement, (If, Check)):
        return statement.condition.type is BOOL
    if isinstance(statement, Set):
        return statement.value.type is statement.var.type
    if isinstance(statement, For):
        return all(value.type is statement.index.type for value in inputs(statement))
    if isinstance(statement, Parallel):
        return all(value.type is I32 for value in (*statement.extents, *statement.counters))
    if isinstance(statement, Access):
        stored = (statement.value,) if isinstance(statement, Store) else ()
        stored_all = statement.operands if isinstance(statement, Atomic) else stored
        return (
            len(statement.indices) == len(statement.buffer.shape)
            and all(value.type is I32 for value in (*statement.indices, statement.offset))
            and all(value.type is statement.storage.loaded for value in stored_all)
        )
    return True


def _require(holds: bool, complaint: str) -> None:
    if not holds:
        raise MalformedError(complaint)
