"""Recognises accumulators: integer locals that start from a literal, and are only added to or subtracted
from.

An accumulator stays weak although its terms are typed, so that a sum of `i32` can reach an `i64` without
overflow. A local that is changed in any other way, as a hash is, takes the type of its terms and wraps.
"""

from __future__ import annotations

import ast
from functools import lru_cache
from typing import Any, NamedTuple

from treadle import ir
from treadle.frontend import source
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import kind_of
from treadle.frontend.scalars.weak import loosened
from treadle.frontend.values import I32, Data, is_literal

_SIGNS = (ast.Add, ast.Sub)


class _Sums(NamedTuple):
    """The statements of a function that have the form `s += e` or `s = s + e - f`."""

    steps: dict[ast.AST, tuple[str, int]]
    """For each addition or subtraction, the local and which operand holds its running value."""
    targets: set[ast.AST]


def _is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _steps(name: str, value: ast.expr) -> dict[ast.AST, tuple[str, int]]:
    """Gives the operators that lead from the local to this sum, or none if it is not one of its terms."""
    steps: dict[ast.AST, tuple[str, int]] = {}
    while isinstance(value, ast.BinOp) and isinstance(value.op, _SIGNS):
        if isinstance(value.op, ast.Add) and _is_name(value.right, name):
            return steps | {value: (name, 1)}
        steps[value], value = (name, 0), value.left
    return steps if _is_name(value, name) else {}


@lru_cache(maxsize=1024)
def _sums(definition: source.Definition) -> _Sums:
    found = _Sums({}, set())
    pairs: list[tuple[ast.expr, ast.expr]] = []
    for node in source.own_nodes(definition.body):
        match node:
            case ast.Assign():
                pairs += ((target, node.value) for target in node.targets)
            case ast.AugAssign(target=ast.Name(id=name), op=ast.Add() | ast.Sub()):
                found.steps[node] = (name, 0)
                found.targets.add(node.target)
    for target, value in pairs:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            pairs += zip(target.elts, value.elts, strict=False)
        elif isinstance(target, ast.Name) and (steps := _steps(target.id, value)):
            found.steps.update(steps)
            found.targets.add(target)
    return found


def operands(b: Builder, left: Any, right: Any) -> tuple[Any, Any]:
    """Gives the operands of the current operator, with a typed term of an accumulator made weak."""
    step = _sums(b.frame.definition).steps.get(b.node)
    if step is None:
        return left, right
    name, side = step
    local, held, term = (b.frame.key, name), kind_of((left, right)[side]), (right, left)[side]
    is_weak_integer = held and held.weak and held.type.unit in (ir.I32, ir.I64) and not held.type.shape
    if not (is_weak_integer and isinstance(term, Data) and term.type == I32 and term.weak is None):
        return left, right
    if local in b.inferred.not_counters or local in b.reassigned:
        return left, right
    b.counted.add(local)
    return (loosened(term), right) if side else (left, loosened(term))


def note_assignment(b: Builder, name: str, value: Any) -> None:
    weak = value.weak if isinstance(value, Data) else None
    restarts = is_literal(value) or (weak is not None and weak.is_literal and not weak.computed)
    if not restarts and b.node not in _sums(b.frame.definition).targets:
        b.reassigned.add((b.frame.key, name))
