"""The derivative of each float primitive. One that is not here is constant between its steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from treadle.ir.statements import Var
from treadle.ir.values import Const, Op, Value, cast, const, op, select

ZERO = -0.0
"""No cotangent. Adding it is simplified away, as adding 0.0 cannot be."""


def nothing(like: Value | Var) -> Value:
    return const(like.type, ZERO)


def _over(numerator: float, x: Value) -> Value:
    return op("div", numerator, x)


def _one_less_square(x: Value) -> Value:
    return op("sub", 1.0, x) * (x + 1.0)


def _unless_zero(x: Value, value: Value) -> Value:
    return select(op("eq", x, 0), 0.0, value)


def _over_squares(numerator: Value, x: Value, y: Value) -> Value:
    length = op("hypot", x, y)
    return _unless_zero(length, op("div", op("div", numerator, length), length))


PARTIALS: dict[str, Callable[..., Sequence[Value | float]]] = {
    "add": lambda result, x, y: (1, 1),
    "sub": lambda result, x, y: (1, -1),
    "neg": lambda result, x: (-1,),
    "mul": lambda result, x, y: (y, x),
    "fma": lambda result, x, y, z: (y, x, 1),
    "div": lambda result, x, y: (_over(1, y), -(result * _over(1, y))),
    "abs": lambda result, x: (cast(x > 0, x.type) - cast(x < 0, x.type),),
    "sqrt": lambda result, x: (_over(0.5, result),),
    "exp": lambda result, x: (result,),
    "expm1": lambda result, x: (op("exp", x),),
    "log": lambda result, x: (_over(1, x),),
    "log1p": lambda result, x: (_over(1, x + 1.0),),
    "log2": lambda result, x: (_over(1 / math.log(2), x),),
    "log10": lambda result, x: (_over(1 / math.log(10), x),),
    "erf": lambda result, x: (op("exp", -(x * x)) * (2 / math.sqrt(math.pi)),),
    "sin": lambda result, x: (op("cos", x),),
    "cos": lambda result, x: (-op("sin", x),),
    "tan": lambda result, x: (result * result + 1.0,),
    "asin": lambda result, x: (_over(1, op("sqrt", _one_less_square(x))),),
    "acos": lambda result, x: (_over(-1, op("sqrt", _one_less_square(x))),),
    "atan": lambda result, x: (_over(1, x * x + 1.0),),
    "sinh": lambda result, x: (op("cosh", x),),
    "cosh": lambda result, x: (op("sinh", x),),
    "tanh": lambda result, x: (_one_less_square(result),),
    "atan2": lambda result, y, x: (_over_squares(x, x, y), _over_squares(-y, x, y)),
    "hypot": lambda result, x, y: [_unless_zero(result, op("div", each, result)) for each in (x, y)],
    "pow": lambda result, x, y: (
        _unless_zero(y, y * op("pow", x, y - 1.0)),
        _unless_zero(result, result * op("log", x)),
    ),
}
"""From a result and its operands, to its derivative in each of those."""


def _second_wins(name: str, first: Value, second: Value) -> Value:
    return (second < first if name == "min" else second > first) | op("ne", second, second)


CHOICES: dict[str, Callable[..., Sequence[Value | None]]] = {
    "min": lambda x, y: (~_second_wins("min", x, y), _second_wins("min", x, y)),
    "max": lambda x, y: (~_second_wins("max", x, y), _second_wins("max", x, y)),
    "select": lambda condition, x, y: (None, condition, ~condition),
    "pick": lambda index, *choices: (None, *(op("eq", index, at) for at in range(len(choices)))),
}
"""For the primitives that give one of their operands: when it is each."""


def carriers(operation: Op) -> Sequence[Value]:
    """The operands from which a gradient may reach it. An integer counts, as it may be a float's bits."""
    name, source = operation.name, operation.args[-1].type
    if name in ("select", "pick"):
        return operation.args[1:]
    is_smooth = (
        name in PARTIALS
        or name in CHOICES
        or name == "bitcast"
        or (name == "cast" and operation.type.is_float)
    )
    return operation.args if operation.type.dtype.kind != "b" and (is_smooth or not source.is_float) else ()


def pulled_back(name: str, cotangent: Value, result: Value, args: Sequence[Value]) -> Iterator[Value | None]:
    """Yields each operand's share of a result's cotangent.

    A cotangent of zero gives zero, whatever the derivative, so that a value which was not used adds no NaN.
    """
    if name == "cast":
        yield cast(cotangent, args[0].type)
    elif name in CHOICES:
        yield from (taken and select(taken, cotangent, ZERO) for taken in CHOICES[name](*args))
    else:
        for partial in PARTIALS[name](result, *args):
            factor = partial if isinstance(partial, Value) else const(result.type, partial)
            if isinstance(factor, Const) and math.isfinite(factor.value):
                yield -cotangent if factor.value == -1 else cotangent * factor
            elif name == "mul" and args[0] is args[1]:
                # The root of a sum of squares has an infinite slope at zero, and a length has none.
                yield select(op("eq", cotangent, 0) | op("eq", factor, 0), ZERO, cotangent * factor)
            else:
                yield select(op("eq", cotangent, 0), cotangent, cotangent * factor)
