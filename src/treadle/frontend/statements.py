"""Translates statements. `_HANDLERS`, at the end, lists those that kernels may use."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from treadle import ir
from treadle.errors import CompileError
from treadle.frontend import assignments, calls, expressions, frames, host, loops, messages, source, variables
from treadle.frontend.arrays import aliasing, memory
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import convert, kind_of
from treadle.frontend.frames import RESULT, Scope
from treadle.frontend.refusals import unsupported
from treadle.frontend.scalars import casts
from treadle.frontend.signatures import PYTHON_NUMBERS
from treadle.frontend.values import BOOL, ArrayView, Data, shown


def block(b: Builder, nodes: Sequence[ast.stmt]) -> None:
    """Translates statements up to the first jump. An error is noted, and the next is still tried."""
    frame = b.frame
    for node in nodes:
        if not frame.is_live:
            return
        b.node, out, depth = node, b.out, len(frame.loops)
        try:
            handler = _HANDLERS.get(type(node))
            if handler is None:
                raise unsupported(b, node)
            handler(b, node)
        except CompileError as error:
            # After a check that always fails, the call raises that, and this code is never reached.
            is_reached = not any(isinstance(each, ir.Check) and each.condition is ir.FALSE for each in out)
            b.errors += [error] * is_reached
            b.frame, b.out, frame.is_live = frame, out, is_reached
            del frame.loops[depth:]


class _BranchArm(NamedTuple):
    block: ir.Block
    end: ir.Block
    """The block in which the paths that reach the arm's end continue."""
    scope: Scope
    is_live: bool
    returns: bool


def branch(b: Builder, test: ir.Value, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
    """Translates both arms of a branch, and then continues on the paths that do not jump."""
    if isinstance(test, ir.Const):
        (then if test.value else otherwise)()
        return
    frame, out, outer, node = b.frame, b.out, b.frame.scope, b.node
    statement = b.emit(ir.If(test, [], []))
    arms = []
    for body, fill in ((statement.then, then), (statement.otherwise, otherwise)):
        b.out, frame.scope, frame.is_live, returns = body, dict(outer), True, len(frame.returns)
        with b.nested(), aliasing.inside(b, aliasing.ControlRegion(b.clock, statement)) as region:
            fill()
        region.returns_from = frame if len(frame.returns) > returns and not frame.is_live else None
        arms.append(_BranchArm(body, b.out, frame.scope, frame.is_live, len(frame.returns) > returns))
    b.out, b.node = out, node
    live = [arm for arm in arms if arm.is_live]
    frame.is_live = bool(live)
    # Inside a loop a return is a jump. Elsewhere it falls off the end of its block.
    falls_through = [arm.returns and not frame.loops for arm in arms]
    if len(live) == 2:
        frame.scope = frames.merge(b, [arm.scope for arm in arms], outer, test)
        if any(falls_through):
            skip_if_returned(b)
    elif live:
        (arm,) = live
        frame.scope, b.out = arm.scope, arm.end
        if not falls_through[arm is arms[0]]:
            # The other arm jumps, so this one can follow the `If`, where its values stay in scope.
            out += arm.block
            b.out = out if arm.end is arm.block else arm.end
            if arm is arms[0]:
                statement.condition, statement.then = ~test, statement.otherwise
            statement.otherwise = []


def skip_if_returned(b: Builder) -> None:
    """Makes the paths that have already returned skip the code that follows."""
    frame = b.frame
    frame.tests_returned = True
    span = frame.returns[-1][1]
    returned = b.emit(ir.Get(frame.returned, span))
    if frame.loops:
        b.emit(ir.If(returned, loops.leave(frame.loops[-1], span)))
    else:
        b.out = b.emit(ir.If(~returned, [])).then


def _if(b: Builder, node: ast.If) -> None:
    test = expressions.condition(b, node.test)
    frame, outer, out, start = b.frame, b.frame.scope, b.out, len(b.out)
    is_fixed = test.static and not isinstance(test, ir.Const) and bool(frame.loops)

    def arm(taken: list[ast.stmt], skipped: list[ast.stmt]) -> None:
        if is_fixed:
            frame.scope = frames.without(frame, frame.scope, skipped)
        block(b, taken)

    branch(b, test, lambda: arm(node.body, node.orelse), lambda: arm(node.orelse, node.body))
    if is_fixed:
        out[start:start] = frames.cleared(b, outer, source.writes([node]).assigned)


def finish(b: Builder, value: Any) -> None:
    """Returns from the current frame."""
    frame, span = b.frame, b.span()
    frames.assign(b, RESULT, calls.checked_result(b, value))
    frame.returns.append((dict(frame.scope), span))
    frame.last_exit = b.out
    b.emit(ir.Set(frame.returned, ir.TRUE, span))
    if frame.loops:
        b.out += loops.leave(frame.loops[-1], span)
    frame.is_live = False


def _assign(b: Builder, node: ast.Assign) -> None:
    if _logical_update(b, node):
        return
    value = expressions.evaluate(b, node.value)
    for target in node.targets:
        assignments.assign(b, target, value)


def _logical_update(b: Builder, node: ast.Assign) -> bool:
    """Translates `t = t and a[i]` as `if t: t = a[i]`, which the proof recognises as a reduction."""
    target, value = node.targets[0], node.value
    if not (len(node.targets) == 1 and isinstance(target, ast.Name) and isinstance(value, ast.BoolOp)):
        return False
    first, *rest = value.values
    if not (isinstance(first, ast.Name) and first.id == target.id):
        return False
    if not any(isinstance(inner, (ast.Subscript, ast.Call)) for inner in source.own_nodes(rest)):
        return False
    held = expressions.evaluate(b, first)
    if not (isinstance(held, Data) and held.type == BOOL):
        return False
    right = rest[0] if len(rest) == 1 else _without_first(value)
    test = held.leaf if isinstance(value.op, ast.And) else ~held.leaf
    branch(b, test, lambda: assignments.assign(b, target, expressions.evaluate(b, right)), lambda: None)
    return True


@lru_cache(maxsize=1024)
def _without_first(node: ast.BoolOp) -> ast.expr:
    """Drops the first operand. It is cached because keys hold nodes, and must be equal in every pass."""
    return ast.copy_location(ast.BoolOp(node.op, node.values[1:]), node)


def _augmented(b: Builder, node: ast.AugAssign) -> None:
    b.node = node.target
    target = assignments.locate(b, node.target)
    held = memory.load(b, target.reference())
    b.node = node
    operand = expressions.evaluate(b, node.value)
    if isinstance(held, ArrayView):
        from treadle.frontend.ndarrays import stores

        is_elementwise = not isinstance(node.op, ast.MatMult)
        value = expressions.apply(
            b, node.op, held, stores.in_step(b, operand, held) if is_elementwise else operand
        )
        b.node = node.target
        stores.require_same_kind(b, value, held, "the operator's")
        assignments.LValue(target.root).store(b, value)
        return
    value = expressions.apply(b, node.op, held, operand)
    b.node = node.target
    if not isinstance(node.target, ast.Name):
        target.store(b, value)
        return
    before, after = kind_of(held), kind_of(value)
    if before and after and not b.numpy_rules and variables.is_float_into_integer(before, after):
        value = convert(b, value, before.type, f"`{node.target.id}`")
    frames.assign(b, node.target.id, value)


def _annotated(b: Builder, node: ast.AnnAssign) -> None:
    value = expressions.evaluate(b, node.value) if node.value else None
    is_ignored = b.numpy_rules and (b.frame.is_library or ast.unparse(node.annotation) in PYTHON_NUMBERS)
    if isinstance(node.target, ast.Name) and not (isinstance(value, ArrayView) or is_ignored):
        annotation = expressions.evaluate(b, node.annotation)
        if isinstance(annotation, str) and annotation.isidentifier():
            annotation = host.lookup(b, annotation)
        if annotation is not Any:
            b.node = node.annotation
            b.frame.declared[node.target.id] = casts.declaration(b, annotation, host.as_type(b, annotation))
    if node.value:
        assignments.assign(b, node.target, value)


def _assert(b: Builder, node: ast.Assert) -> None:
    holds = expressions.condition(b, node.test)
    if node.msg:
        messages.check(b, holds, AssertionError, node.msg)
    else:
        b.check(holds, AssertionError, "assertion failed")


def _raise(b: Builder, node: ast.Raise) -> None:
    raised = node.exc
    arguments = raised.args if isinstance(raised, ast.Call) else []
    error = raised and expressions.evaluate(b, raised.func if isinstance(raised, ast.Call) else raised)
    if not (isinstance(error, type) and issubclass(error, Exception)) or len(arguments) > 1:
        remedy = 'Give it one message, as in `raise ValueError(f"bad value at {i}")`.'
        raise b.error(f"a kernel cannot raise {shown(error)} in this way", remedy)
    if arguments:
        messages.check(b, ir.FALSE, error, arguments[0])
    else:
        b.check(ir.FALSE, error, f"{error.__name__} raised")
    b.frame.is_live = False


def _expression(b: Builder, node: ast.Expr) -> None:
    if not isinstance(node.value, (ast.Yield, ast.YieldFrom)):
        expressions.evaluate(b, node.value)
        return
    from treadle.frontend import generators

    generators.translate_yield(b, node.value)


def _define(b: Builder, node: ast.FunctionDef) -> None:
    function = expressions.closure(b, node)
    for decorator in reversed(node.decorator_list):
        function = calls.call(b, expressions.evaluate(b, decorator), [function], {})
    frames.assign(b, node.name, function)


def _with(b: Builder, node: ast.With) -> None:
    """Takes only `np.errstate`, which changes nothing unless it asks for errors: arithmetic never warns."""
    for item in node.items:
        call = item.context_expr
        is_named = (
            isinstance(call, ast.Call) and "errstate" in ast.unparse(call.func) and not item.optional_vars
        )
        if not (
            is_named and isinstance(call, ast.Call) and expressions.evaluate(b, call.func) is np.errstate
        ):
            b.node = node
            raise unsupported(b, node)
        if any(expressions.evaluate(b, each.value) not in ("ignore", "warn") for each in call.keywords):
            raise b.error("arithmetic in a kernel raises no errors", "Test the result with `np.isfinite`.")
    block(b, node.body)


def _import(b: Builder, node: ast.Import | ast.ImportFrom) -> None:
    """Takes only the libraries that kernels know, since importing any other could run any code."""
    for alias in node.names:
        module = _LIBRARIES.get(alias.name if isinstance(node, ast.Import) else node.module or "")
        if module is None or (isinstance(node, ast.ImportFrom) and node.level):
            raise unsupported(b, node)
        value = module if isinstance(node, ast.Import) else host.attribute(b, module, alias.name)
        frames.assign(b, alias.asname or alias.name, value)


_LIBRARIES = {"numpy": np, "math": math}
_HANDLERS: dict[type, Callable[[Builder, Any], object]] = {
    ast.Assign: _assign,
    ast.AugAssign: _augmented,
    ast.AnnAssign: _annotated,
    ast.Expr: _expression,
    ast.Pass: lambda b, node: None,
    ast.If: _if,
    ast.Return: lambda b, node: finish(b, node.value and expressions.evaluate(b, node.value)),
    ast.Assert: _assert,
    ast.Raise: _raise,
    ast.FunctionDef: _define,
    ast.With: _with,
    ast.Import: _import,
    ast.ImportFrom: _import,
    ast.For: lambda b, node: loops.for_loop(b, node),
    ast.While: lambda b, node: loops.while_loop(b, node),
    ast.Break: lambda b, node: loops.jump(b, node),
    ast.Continue: lambda b, node: loops.jump(b, node),
}
