"""Translates Python's own functions of numbers, and calls of number types, under NumPy's rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from treadle.frontend import calls, host
from treadle.frontend.builder import Builder
from treadle.frontend.scalars import arithmetic, dtypes, promotion
from treadle.frontend.values import ArrayView, is_literal, is_scalar, number, shown
from treadle.lang.types import EnumType, ValueType

_EXACT = ("floor", "ceil", "trunc", "round", "isnan", "isinf", "isfinite", "fabs", "gcd", "lcm")
"""These give the same for a number in any type that holds it, so an `f32` needs no `f64`."""


def call(
    b: Builder, name: str, handler: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    """Translates `round` or a function of `math`. They compute in 64 bits, and give Python's numbers."""
    if name == "round" and len(arguments) + len(keywords) == 2 and not all(map(is_literal, arguments)):
        made = calls.call(b, np.round, [*arguments, *keywords.values()], {})
        return dtypes.as_python(b, made) if promotion.is_python(arguments[0]) else made

    def operand(value: Any) -> Any:
        if is_literal(value) or not is_scalar(value):
            return value
        _require_real(b, value, f"`{name}`")
        return number(
            dtypes.decoded(b, value if name in _EXACT else dtypes.cast(b, value, np.dtype(float)))[0]
        )

    operands = list(map(operand, arguments))
    with b.under_rules(numpy=False):
        made = handler(b, *operands, **keywords)
    return dtypes.as_python(b, made)


def _require_real(b: Builder, value: Any, taker: str) -> None:
    if np.dtype(promotion.type_of(value)).kind == "c":
        raise b.error(f"{taker} cannot take {shown(value)}", "Give it `z.real` or `abs(z)`, or use NumPy's.")


def construct(b: Builder, callee: Any, arguments: Sequence[Any]) -> Any:
    """Translates a call of a number type. Gives NotImplemented for any other."""
    is_python = any(callee is each for each in (bool, int, float, complex))
    if not (
        is_python
        or isinstance(callee, (ValueType, np.dtype))
        or (isinstance(callee, type) and issubclass(callee, np.generic))
    ):
        return NotImplemented
    type_ = host.as_type(b, callee)
    if promotion.promotable(type_) is None or isinstance(type_, EnumType):
        return NotImplemented
    if len(arguments) == 1 and isinstance(arguments[0], ArrayView):
        from treadle.frontend.ndarrays import elementwise, views

        if not is_python:
            return elementwise.converted(b, arguments[0], type_)
        message = "only length-1 arrays can be converted to Python scalars"
        return calls.call(b, callee, [views.only_element(b, arguments[0], TypeError, message)], {})
    if not all(map(is_scalar, arguments)) or len(arguments) > 1 + (callee is complex):
        return NotImplemented
    first, *rest = arguments or [0]
    if callee is bool:
        return number(arithmetic.truth(b, first))
    if not is_python:
        return dtypes.cast(b, first, type_.dtype)
    for value in arguments if rest or callee is not complex else ():
        _require_real(b, value, f"`{callee.__name__}`")
    if rest:
        parts = [dtypes.cast(b, value, np.dtype(float)).leaf for value in arguments]
        return dtypes.encoded(b, np.dtype(complex), *parts, is_weak=True)
    is_unsigned = callee is int and promotion.type_of(first) == np.uint64
    return dtypes.cast(b, first, np.dtype(np.uint64 if is_unsigned else callee), is_weak=True)
