"""Translates expressions. `_HANDLERS`, at the end, lists the syntax that kernels may use."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import and_
from types import ModuleType
from typing import Any

import numpy as np

from treadle import ir
from treadle.frontend import calls, frames, host, variables
from treadle.frontend.arrays import access, aliasing, iterables, linalg, memory
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import items_of, kind_of
from treadle.frontend.refusals import unsupported
from treadle.frontend.scalars import accumulators, arithmetic, promotion
from treadle.frontend.scalars.weak import make_fixed
from treadle.frontend.values import (
    BOOL,
    ArrayView,
    Closure,
    Data,
    Keywords,
    ListItems,
    NamedItems,
    identical,
    is_number,
    is_scalar,
    number,
    shown,
)
from treadle.lang.bundles import compares_all_fields
from treadle.lang.types import EnumType, ValueType, resolve

_BINARY = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.LShift: "shl",
    ast.RShift: "shr",
}
_UNARY = {ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"}
_COMPARISONS = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}

Thunk = Callable[[], Any]


def reference(b: Builder, node: ast.expr) -> Any:
    """Evaluates an expression, but gives a `Place` and does not load it if it lies in memory."""
    outer, b.node = b.node, node
    handler = _HANDLERS.get(type(node))
    if handler is None:
        raise unsupported(b, node)
    value = handler(b, node)
    b.node = outer
    return value


def evaluate(b: Builder, node: ast.expr) -> Any:
    outer, b.node = b.node, node
    value = memory.load(b, reference(b, node))
    if (
        b.numpy_rules
        and isinstance(value, Data)
        and value.weak
        and not value.weak.is_python
        and is_number(value)
    ):
        # Lengths, indices and locals that start from a literal are Python's numbers, and so have 64 bits.
        value = _dtypes().as_python(b, value)
    b.node = outer
    return value


def _dtypes() -> ModuleType:
    """A kernel that uses none of NumPy's rules starts sooner without them."""
    from treadle.frontend.scalars import dtypes

    return dtypes


def condition(b: Builder, node: ast.expr) -> ir.Value:
    """Evaluates an expression's truth. Here the operands of `and` and `or` need no common type."""
    outer, b.node = b.node, node
    if isinstance(node, ast.BoolOp):
        tests = [lambda test=test: number(condition(b, test)) for test in node.values]
        value = _short_circuit(b, isinstance(node.op, ast.And), tests)
    else:
        value = evaluate(b, node)
    holds = arithmetic.truth(b, value)
    b.node = outer
    return holds


def _boolean(leaf: ir.Value) -> Any:
    return bool(leaf.value) if isinstance(leaf, ir.Const) else number(leaf)


def choose(b: Builder, test: ir.Value, if_true: Thunk, if_false: Thunk) -> Any:
    """Evaluates one of two expressions: by `select` if neither has an effect, and otherwise by a branch."""
    if isinstance(test, ir.Const):
        return if_true() if test.value else if_false()
    branch, scope = ir.If(test, [], []), dict(b.frame.scope)
    with b.nested():
        values = [b.within(branch.then, if_true), b.within(branch.otherwise, if_false)]
    if scope != b.frame.scope:
        raise b.error("`:=` cannot stand where it may be skipped", "Assign in an `if` statement instead.")
    key, subject = b.fresh_key(), "this expression"
    layout = variables.shared_layout(values, promote=True, widen=b.numpy_rules)
    arms = zip((branch.then, branch.otherwise), values, strict=True)
    sides = [b.within(arm, partial(variables.flatten, b, value, layout, key, subject)) for arm, value in arms]
    pairs = list(zip(*sides, strict=True))
    if all(isinstance(statement, ir.Get) for statement in (*branch.then, *branch.otherwise)):
        b.out += branch.then + branch.otherwise
        leaves = [ir.select(test, *pair) for pair in pairs]
    else:
        b.emit(branch)
        leaves = [_through_variable(b, branch, *pair) for pair in pairs]
    chosen = variables.rebuild(b, layout, iter(leaves), key, values, subject)
    shared = tuple(each for value in values for each in aliasing.objects(value))
    return replace(chosen, shared=shared) if shared else chosen


def _through_variable(b: Builder, branch: ir.If, if_true: ir.Value, if_false: ir.Value) -> ir.Value:
    span = b.span()
    variable = ir.Var(span.text, if_true.type)
    branch.then.append(ir.Set(variable, if_true, span))
    branch.otherwise.append(ir.Set(variable, if_false, span))
    chosen = b.emit(ir.Get(variable, span))
    # Repeating the left side of an `and` or `or` lets the proofs see it in what follows.
    if if_false is ir.FALSE:
        return branch.condition & chosen
    return branch.condition | chosen if if_true is ir.TRUE else chosen


def _short_circuit(b: Builder, is_and: bool, operands: Sequence[Thunk]) -> Any:
    first = operands[0]()
    if len(operands) == 1:
        return first
    test = arithmetic.truth(b, first)
    decided = (not is_and) if isinstance(first, Data) and first.type == BOOL else first
    sides = (lambda: _short_circuit(b, is_and, operands[1:]), lambda: decided)
    return choose(b, test, *(sides if is_and else sides[::-1]))


def _bool_op(b: Builder, node: ast.BoolOp) -> Any:
    operands = [lambda item=item: evaluate(b, item) for item in node.values]
    return _short_circuit(b, isinstance(node.op, ast.And), operands)


def _if_expression(b: Builder, node: ast.IfExp) -> Any:
    return choose(
        b, condition(b, node.test), lambda: evaluate(b, node.body), lambda: evaluate(b, node.orelse)
    )


def _compare(b: Builder, node: ast.Compare) -> Any:
    seen = [evaluate(b, node.left)]

    def link(operator: ast.cmpop, right: ast.expr) -> Any:
        is_membership = isinstance(operator, (ast.In, ast.NotIn))
        if is_membership and isinstance(right, (ast.List, ast.Set)):
            seen.append(spread(b, right.elts))
        else:
            seen.append(evaluate(b, right))
        if is_membership:
            found = _contains(b, seen[-1], seen[-2])
            return _boolean(found if isinstance(operator, ast.In) else ~found)
        return _comparison(b, operator, seen[-2], seen[-1])

    links = [lambda pair=pair: link(*pair) for pair in zip(node.ops, node.comparators, strict=True)]
    return _short_circuit(b, True, links)


def _contains(b: Builder, items: Any, value: Any) -> ir.Value:
    if isinstance(items, (range, iterables.IterationSpace)):
        return iterables.contains(b, items, value)
    found: ir.Value = ir.FALSE
    for item in items_of(b, iterables.members(b, items)):
        found |= arithmetic.truth(b, _comparison(b, ast.Eq(), value, item))
    return found


def _comparison(b: Builder, operator: ast.cmpop, left: Any, right: Any) -> Any:
    is_identity = isinstance(operator, (ast.Is, ast.IsNot))
    wants_equal = isinstance(operator, (ast.Is, ast.Eq))
    if is_identity or isinstance(operator, (ast.Eq, ast.NotEq)):
        if isinstance(left, tuple) and isinstance(right, tuple) and not is_identity:
            if not all(compares_all_fields(x.cls) for x in (left, right) if isinstance(x, NamedItems)):
                raise b.error(
                    "this class has its own meaning of `==`, which is not compiled", "Compare the fields."
                )
            pairs = zip(left, right, strict=False)
            equal = [arithmetic.truth(b, _comparison(b, ast.Eq(), *pair)) for pair in pairs]
            same = reduce(and_, equal, ir.const(ir.BOOL, len(left) == len(right)))
            return _boolean(same if wants_equal else ~same)
        is_runtime = [kind_of(side) is not None or isinstance(side, ArrayView) for side in (left, right)]
        is_option = any(side is None or isinstance(side, str) for side in (left, right))
        if not any(is_runtime) or is_option or (is_identity and not all(is_runtime)):
            return _same_object(b, left, right, is_identity) == wants_equal
    if is_identity:
        kinds = [kind_of(side) for side in (left, right)]
        if not all(kind and (kind.type == BOOL or isinstance(kind.type, EnumType)) for kind in kinds):
            raise b.error(f"`is` cannot compare {shown(left)} and {shown(right)}", "Use `==` for numbers.")
        return arithmetic.compare(b, "eq" if wants_equal else "ne", left, right)
    return arithmetic.compare(b, _COMPARISONS[type(operator)], left, right)


def _same_object(b: Builder, left: Any, right: Any, is_identity: bool) -> bool:
    if isinstance(left, (ValueType, np.dtype)) or isinstance(right, (ValueType, np.dtype)):
        try:
            return resolve(host.defaulted(b, left)) == resolve(host.defaulted(b, right))
        except TypeError:
            return False
    return identical(left, right) or (not is_identity and b.captures.equal(left, right))


def apply(b: Builder, operator: ast.operator, left: Any, right: Any) -> Any:
    if isinstance(operator, ast.MatMult):
        if isinstance(left, ArrayView) or isinstance(right, ArrayView):
            return calls.call(b, np.matmul, [left, right], {})
        return linalg.matmul(b, left, right)
    return arithmetic.binary(b, _BINARY[type(operator)], *accumulators.operands(b, left, right))


def _binary(b: Builder, node: ast.BinOp) -> Any:
    # A long sum leans left. Walking it in a loop keeps it within Python's recursion limit.
    chain = [node]
    while isinstance(chain[-1].left, ast.BinOp):
        chain.append(chain[-1].left)
    value = evaluate(b, chain[-1].left)
    for link in reversed(chain):
        b.node = link
        value = apply(b, link.op, value, evaluate(b, link.right))
    return value


def _unary(b: Builder, node: ast.UnaryOp) -> Any:
    if isinstance(node.op, ast.Not):
        return _boolean(~condition(b, node.operand))
    return arithmetic.unary(b, _UNARY[type(node.op)], evaluate(b, node.operand))


def _constant(b: Builder, node: ast.Constant) -> Any:
    return host.capture(b, node.value, "the literal") if isinstance(node.value, complex) else node.value


def _subscript(b: Builder, node: ast.Subscript) -> Any:
    return access.subscript(reference(b, node.value), b, evaluate(b, node.slice))


def _slice(b: Builder, node: ast.Slice) -> slice:
    return slice(*(part and evaluate(b, part) for part in (node.lower, node.upper, node.step)))


def _list(b: Builder, node: ast.List) -> Any:
    items = spread(b, node.elts)
    return make_fixed(b, items) if _fits_a_fixed(b, items) else ListItems(items)


def _fits_a_fixed(b: Builder, items: tuple[Any, ...]) -> bool:
    """It must hold no array. Under NumPy's rules, its numbers must not lose a dtype by being made alike."""

    def is_plain(value: Any) -> bool:
        is_nested = isinstance(value, tuple) and not isinstance(value, ListItems)
        return all(map(is_plain, value)) if is_nested else not isinstance(value, (ArrayView, ListItems))

    if not b.numpy_rules:
        return is_plain(items)
    types = {promotion.type_of(item) for item in items if is_scalar(item)}
    has_dtypes = any(isinstance(each, np.dtype) and each != promotion.BOOL for each in types)
    return (
        bool(items) and is_plain(items) and not (has_dtypes and (len(types) > 1 or promotion.UINT8 in types))
    )


def _attribute(b: Builder, node: ast.Attribute) -> Any:
    return access.attribute(reference(b, node.value), b, node.attr)


def spread(b: Builder, nodes: Sequence[ast.expr], get: Callable[..., Any] = evaluate) -> tuple[Any, ...]:
    """Evaluates the items of a tuple or the arguments of a call, with each `*items` taken apart."""
    items: list[Any] = []
    for node in nodes:
        items += items_of(b, evaluate(b, node.value)) if isinstance(node, ast.Starred) else [get(b, node)]
    return tuple(items)


def _call(b: Builder, node: ast.Call) -> Any:
    function = evaluate(b, node.func)
    if function is print:
        from treadle.frontend import printing

        printing.translate(b, node)
        return None
    arguments = spread(b, node.args, reference if calls.takes_places(function) else evaluate)
    keywords: dict[str, Any] = {}
    for keyword in node.keywords:
        value = evaluate(b, keyword.value)
        if keyword.arg is None and not isinstance(value, Keywords):
            raise b.error(f"`**` cannot spread {shown(value)}", "Pass each keyword by name.", keyword)
        keywords.update({keyword.arg: value} if keyword.arg else value)
    return calls.call(b, function, arguments, keywords)


def closure(b: Builder, node: ast.Lambda | ast.FunctionDef) -> Closure:
    listed = node.args
    positional = [*listed.posonlyargs, *listed.args]
    pairs = [
        *zip(positional[len(positional) - len(listed.defaults) :], listed.defaults, strict=True),
        *zip(listed.kwonlyargs, listed.kw_defaults, strict=True),
    ]
    defaults = {parameter.arg: evaluate(b, default) for parameter, default in pairs if default}
    return Closure(b.frame.definition.inner(node), b.frame, defaults)


def _generator(b: Builder, node: ast.GeneratorExp) -> Any:
    from treadle.frontend import generators

    return generators.of_expression(b, node)


def _named(b: Builder, node: ast.NamedExpr) -> Any:
    value = evaluate(b, node.value)
    frames.assign(b, node.target.id, value)
    return value


_HANDLERS: dict[type, Callable[[Builder, Any], Any]] = {
    ast.Constant: _constant,
    ast.Name: lambda b, node: host.lookup(b, node.id),
    ast.Attribute: _attribute,
    ast.Subscript: _subscript,
    ast.Tuple: lambda b, node: spread(b, node.elts),
    ast.List: _list,
    ast.Slice: _slice,
    ast.BinOp: _binary,
    ast.UnaryOp: _unary,
    ast.BoolOp: _bool_op,
    ast.Compare: _compare,
    ast.IfExp: _if_expression,
    ast.Call: _call,
    ast.Lambda: closure,
    ast.GeneratorExp: _generator,
    ast.NamedExpr: _named,
}
