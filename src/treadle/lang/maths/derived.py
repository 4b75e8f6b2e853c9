"""NumPy's elementwise functions that are a few steps of the others."""

import math
from typing import Any

import numpy as np

_HUGE = 2.0**28
"""Past this, adding 1 to a square changes no digit of its root."""


def reciprocal(x: Any) -> Any:
    one = x.dtype.type(1)
    return one / x if x.dtype.kind == "f" else (x if abs(x) == one else x - x)


def fmax(x: Any, y: Any) -> Any:
    return x if x >= y or y != y else y


def fmin(x: Any, y: Any) -> Any:
    return x if x <= y or y != y else y


def signbit(x: Any) -> Any:
    return math.copysign(1.0, x) < 0


def heaviside(x: Any, at_zero: Any) -> Any:
    return at_zero if x == 0 else x if x != x else x.dtype.type(x > 0)


def logaddexp(x: Any, y: Any) -> Any:
    return x + math.log(2) if x == y else max(x, y) + math.log1p(math.exp(-abs(x - y)))


def logaddexp2(x: Any, y: Any) -> Any:
    return x + 1 if x == y else max(x, y) + math.log1p(math.exp2(-abs(x - y))) * (1 / math.log(2))


def arcsinh(x: Any) -> Any:
    size = np.fabs(x)
    is_huge, square = size > _HUGE, size * size
    grown = size - 1 if is_huge else size + square / (1 + np.sqrt(1 + square))
    return np.copysign(np.log1p(grown) + math.log(2) * size.dtype.type(is_huge), x)


def arccosh(x: Any) -> Any:
    excess = np.fabs(x) - 1
    is_huge = excess > _HUGE
    grown = excess if is_huge else excess + np.sqrt(excess * (excess + 2))
    return np.log1p(grown) + math.log(2) * excess.dtype.type(is_huge) if x >= 1 else excess * math.nan


def arctanh(x: Any) -> Any:
    size = np.fabs(x)
    twice = size + size
    return np.copysign(
        0.5 * np.log1p(twice + twice * size / (1 - size) if size < 0.5 else twice / (1 - size)), x
    )


def gcd(x: Any, y: Any) -> Any:
    x, y = abs(x), abs(y)
    while y != 0:
        x, y = y, x % y
    return abs(x)


def lcm(x: Any, y: Any) -> Any:
    return abs(x) // gcd(x, y) * abs(y)


_UFUNCS = (reciprocal, fmax, fmin, signbit, heaviside, logaddexp, logaddexp2, gcd, lcm)
DEFINITIONS = {
    **{getattr(np, each.__name__): each for each in (*_UFUNCS, arcsinh, arccosh, arctanh)},
    math.gcd: gcd,
    math.lcm: lcm,
    math.asinh: arcsinh,
    math.acosh: arccosh,
    math.atanh: arctanh,
}
OF_FLOATS = {key for key, each in DEFINITIONS.items() if each not in (reciprocal, fmax, fmin, gcd, lcm)}
"""The functions that first make floats of integers."""
