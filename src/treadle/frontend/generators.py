"""Translates `yield`, generator expressions, and the builtins that take a generator.

Each is rewritten as a small function inside the present one, so it has that function's rules and lines.
"""

from __future__ import annotations

import ast
import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from treadle import ir
from treadle.frontend import calls, expressions, statements, variables
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import Kind, join, kind_of
from treadle.frontend.registry import intrinsic
from treadle.frontend.source import DELEGATED
from treadle.frontend.values import Generator, Partial, shown

_ITEMS = ".items"
"""Names that start with a dot hide none of the author's."""

_EXTREME = """
def extreme(items, start, pick, noted, default):
    best, is_empty = start, True
    for item in items:
        best = pick(best, noted(item))
        is_empty = False
    if default is not None:
        return default if is_empty else best
    if is_empty:
        raise ValueError("a generator that gives nothing has no least or greatest item")
    return best
"""
_SOURCES: dict[Any, str] = {
    min: _EXTREME,
    max: _EXTREME,
    sum: """
def sum(items, start=0):
    total = start
    for item in items:
        total = total + item
    return total
""",
    any: """
def any(items):
    for item in items:
        if item:
            return True
    return False
""",
    all: """
def all(items):
    for item in items:
        if not item:
            return False
    return True
""",
    enumerate: """
def enumerate(items, start=0):
    count = start
    for item in items:
        yield count, item
        count += 1
""",
}


def _located(tree: ast.AST, model: ast.AST) -> Any:
    """Puts the nodes that have no place in the author's text at that of `model`."""
    for node in ast.walk(tree):
        if not hasattr(node, "lineno"):
            ast.copy_location(node, model)
    return tree


@functools.lru_cache(maxsize=1024)
def _function_at(model: ast.AST, source: str) -> ast.FunctionDef:
    """These are cached because keys hold nodes, and must be equal in every pass."""
    (tree,) = ast.parse(source).body
    for node in ast.walk(tree):
        ast.copy_location(node, model)
    assert isinstance(tree, ast.FunctionDef)
    return tree


def _name(name: str, stores: bool = False) -> ast.Name:
    return ast.Name(name, ast.Store() if stores else ast.Load())


def _function(body: list[Any], model: ast.AST) -> ast.FunctionDef:
    arguments = ast.arguments([], [ast.arg(_ITEMS)], None, [], [], None, [])
    made: ast.FunctionDef = _located(ast.FunctionDef("<genexpr>", arguments, body, []), model)  # type: ignore[call-overload, unused-ignore]
    return made


@functools.lru_cache(maxsize=1024)
def _as_function(node: ast.GeneratorExp) -> ast.FunctionDef:
    body: list[Any] = [ast.Expr(ast.Yield(node.elt))]
    for clause in reversed(node.generators):
        for test in reversed(clause.ifs):
            body = [ast.If(test, body, [])]
        body = [
            ast.For(clause.target, _name(_ITEMS) if clause is node.generators[0] else clause.iter, body, [])
        ]
    return _function(body, node)


@functools.lru_cache(maxsize=1024)
def _as_reduction(node: ast.GeneratorExp, is_any: bool) -> ast.FunctionDef:
    """Writes `any` or `all` as `found = found or test`, which unlike an early exit can run in parallel."""
    first, *rest = node.generators
    operator = ast.Or() if is_any else ast.And()

    def truth(value: ast.expr) -> ast.expr:
        return ast.UnaryOp(ast.Not(), ast.UnaryOp(ast.Not(), value))

    test = truth(node.elt)
    if rest:
        inner = copy.copy(node)
        inner.generators = rest
        test = ast.Call(ast.Constant(any if is_any else all), [inner], [])  # type: ignore[arg-type]
    for condition in reversed(first.ifs):
        test = ast.IfExp(condition, test, ast.Constant(not is_any))
    update = ast.Assign([_name(".found", True)], ast.BoolOp(operator, [_name(".found"), test]))
    start = ast.Assign([_name(".found", True)], ast.Constant(not is_any))
    return _function(
        [start, ast.For(first.target, _name(_ITEMS), [update], []), ast.Return(_name(".found"))], node
    )


def of_expression(b: Builder, node: ast.GeneratorExp) -> Generator:
    for part in ast.walk(node):
        if isinstance(part, ast.NamedExpr) or getattr(part, "is_async", False):
            raise b.error(
                "a generator expression takes no `:=` and no `async`", "Write a helper that yields."
            )
    made: Generator = calls.call(
        b, expressions.closure(b, _as_function(node)), [expressions.evaluate(b, node.generators[0].iter)], {}
    )
    made.expression = node
    return made


def translate_yield(b: Builder, node: ast.Yield | ast.YieldFrom) -> None:
    frame = b.frame
    if frame.consumer is None:
        raise b.error(
            "only a helper can `yield`, and not the function that the host calls",
            "Store the values in an array.",
        )
    if isinstance(node, ast.Yield):
        frame.consumer(node.value and expressions.evaluate(b, node.value))
    else:
        statements.block(b, [_as_loop(node)])


@functools.lru_cache(maxsize=1024)
def _as_loop(node: ast.YieldFrom) -> ast.For:
    made: ast.For = _located(
        ast.For(_name(DELEGATED, True), node.value, [ast.Expr(ast.Yield(_name(DELEGATED)))], []), node
    )
    return made


def call_builtin(b: Builder, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    generator: Generator = arguments[0]
    items = generator.arguments.get(_ITEMS)
    is_own = generator.frame.owner is b.frame and not (generator.is_used or isinstance(items, Generator))
    may_be_parallel = (
        is_own and function in (any, all) and len(arguments) == 1 and not (keywords or b.is_in_loop)
    )
    if generator.expression and may_be_parallel:
        generator.is_used = True
        return calls.call(
            b, expressions.closure(b, _as_reduction(generator.expression, function is any)), [items], {}
        )
    helper = expressions.closure(b, _function_at(b.node, _SOURCES[function]))
    if function not in (min, max):
        return calls.call(b, helper, arguments, keywords)
    if len(arguments) > 1 or keywords.keys() - {"default"} or keywords.get("default", 0) is None:
        raise b.error(
            f"`{function.__name__}` of a generator takes only a number as its `default`",
            "For a `key`, write the loop, with `if value < best`.",
        )
    key, kinds = b.fresh_key("items"), list[Kind]()
    start = _identity(b, key, function is min)
    result = calls.call(
        b, helper, [generator, start, function, Partial(_noted, (kinds.append,)), keywords.get("default")], {}
    )
    if kinds and (kind := functools.reduce(lambda x, y: join(x, y) or x, kinds)):
        b.inferred.items[key] = kind._replace(
            weak=kind.weak and kind.weak._replace(low=0, high=0, computed=True)
        )
    return result


def _identity(b: Builder, key: int, is_min: bool) -> Any:
    """The number that no item loses to. Until a pass has seen the items, any number will do."""
    if (kind := b.inferred.items.get(key)) is None:
        return 0
    limits = (
        (float("inf") if is_min else float("-inf"))
        if type.is_float
        else type.highest
        if is_min
        else type.lowest
        for type in variables.leaf_types(b, kind, key)
    )
    leaves = map(ir.const, variables.leaf_types(b, kind, key), limits)
    return variables.rebuild(b, kind, leaves, key, [], "the result")


def _noted() -> None:
    """Stands for its handler."""


@intrinsic(_noted)
def _note(b: Builder, keep: Any, item: Any, /) -> Any:
    kind = kind_of(item)
    if (
        kind is None
        or kind.type.shape
        or kind.type.unit is None
        or kind.type.dtype.kind not in "biuf"
        or kind.type.count > 1
    ):
        raise b.error(f"`min` and `max` of a generator take numbers, not {shown(item)}", "Write the loop.")
    keep(kind)
    return item
