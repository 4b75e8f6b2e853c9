"""Decides whether an `int` or `float` parameter is passed in 32 or 64 bits, when the call could do either."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from treadle import ir


def with_narrowest_parameters(function: ir.Function, offered: Sequence[ir.Param]) -> ir.Function:
    """Narrows the offered parameters whose 64 bits are unused, so that no 64-bit device is needed.

    An integer that is also used in 32 bits is passed in 32, so that a number that does not fit is refused.
    """
    if not offered:
        return function
    live, direct = _live_values(function)
    mapping: dict[ir.Value, ir.Value] = {}
    passed: dict[ir.Param, ir.Param] = {}
    for param in offered:
        narrow = ir.Param(param.name, ir.F32 if param.type.is_float else ir.I32)
        narrowed = ir.cast(param, narrow.type)
        takes_all = param in direct or any(param in x.args and x is not narrowed for x in live)
        if not takes_all or (param.type.is_int and narrowed in live):
            mapping |= {narrowed: narrow, param: ir.cast(narrow, param.type)}
            passed[param] = narrow
    params = tuple(passed.get(param, param) for param in function.params)
    return replace(ir.Rewriter(mapping).function(function), params=params) if passed else function


def _live_values(function: ir.Function) -> tuple[set[ir.Value], set[ir.Value]]:
    """Gives all the values that effects and results depend on, and those that a statement uses directly."""
    stored: dict[ir.Var | ir.Buffer, list[ir.Value]] = {}
    pending = list(function.results)
    for statement in ir.walk(function.body):
        if isinstance(statement, ir.Set):
            stored.setdefault(statement.var, []).append(statement.value)
        elif isinstance(statement, ir.Store) and statement.buffer.space == "local":
            stored.setdefault(statement.buffer, []).extend(ir.inputs(statement))
        else:
            pending += ir.inputs(statement)
    live: set[ir.Value] = set()
    direct: set[ir.Value] = set()
    while pending:
        direct.update(pending)
        found, pending = ir.postorder(pending, live), []
        live.update(found)
        for value in found:
            if isinstance(value, (ir.Get, ir.Load)):
                pending += stored.pop(value.var if isinstance(value, ir.Get) else value.buffer, ())
    return live, direct
