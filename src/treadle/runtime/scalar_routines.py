"""The routines behind arithmetic on Scalars. Each is a tiny kernel, so it means what it would in one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from treadle import frontend, ir, lang
from treadle.errors import CompileError
from treadle.graph.routines import Routine
from treadle.lang.types import F32_OVERFLOW, ValueType
from treadle.runtime.translations import translated

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "floor_divide": lambda a, b: a // b,
    "remainder": lambda a, b: a % b,
    "power": lambda a, b: a**b,
    "square": lambda a: a**2,
    "bitwise_and": lambda a, b: a & b,
    "bitwise_or": lambda a, b: a | b,
    "bitwise_xor": lambda a, b: a ^ b,
    "left_shift": lambda a, b: a << b,
    "right_shift": lambda a, b: a >> b,
    "less": lambda a, b: a < b,
    "less_equal": lambda a, b: a <= b,
    "equal": lambda a, b: a == b,
    "not_equal": lambda a, b: a != b,
    "negative": lambda a: -a,
    "absolute": lambda a: abs(a),
    "invert": lambda a: ~a,
    "logical_not": lambda a: not a,
    "square_root": lambda a: lang.sqrt(a),
    "minimum": lambda a, b: min(a, b),
    "maximum": lambda a, b: max(a, b),
    "where": lambda condition, a, b: a if condition else b,
}


@functools.lru_cache(maxsize=1024)
def operation(name: str, types: tuple[ValueType, ...]) -> tuple[Routine, ValueType]:
    routine, result, *_ = translated(
        _OPERATIONS[name], types, ("scalar", name), lambda: _translate(name, types)
    )
    assert result
    routine.is_scalar = True
    return routine, result


def _translate(name: str, types: tuple[ValueType, ...]) -> frontend.Translation:
    from treadle.compiler.passes.simplify import simplify

    try:
        made = frontend.translate_helper(_OPERATIONS[name], types)
    except CompileError as error:
        shown = " and ".join(map(str, types))
        raise TypeError(
            f"`{name}` does not apply to Scalars of {shown}: {error.message}. Convert one with astype()"
        ) from None
    return made._replace(function=simplify(replace(made.function, name=name), forward_stores=False))


def _conditions_to_fit(number: ir.Value, target: ir.ScalarType) -> Iterator[ir.Value]:
    source = number.type
    if source.is_int and not target.is_float:
        if source.highest > target.highest:
            yield number <= target.highest
        if source.lowest < target.lowest:
            yield number >= target.lowest
    elif source is ir.F64 and target is ir.F32:
        yield ~((number >= F32_OVERFLOW) & (number < math.inf))
        yield ~((number <= -F32_OVERFLOW) & (number > -math.inf))


@functools.lru_cache(maxsize=1024)
def conversion(source: ir.ScalarType, target: ir.ScalarType, count: int, complaint: str = "") -> Routine:
    """Returns a routine that casts. Given a `complaint`, it raises that for a number that does not fit."""
    params = tuple(ir.Param("value", source.loaded) for _ in range(count))
    results = [ir.cast(param, target.loaded) for param in params]
    results = [result & 0xFF for result in results] if target is ir.U8 else results
    site = ir.Site(0, OverflowError, complaint, None)
    checks: ir.Block = [
        ir.Check(condition, site)
        for param in (params if complaint else ())
        for condition in _conditions_to_fit(param, target)
    ]
    return Routine.of(ir.Function("astype", (), params, checks, tuple(results)), is_scalar=True)
