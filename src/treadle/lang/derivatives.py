"""The derivatives of the library's functions whose own steps would give a wrong or a poor one.

Each takes the result's cotangent, the result and the arguments, and is written in the kernel language.
"""

import math
from typing import Any

import numpy as np

from treadle.lang import small_matrices
from treadle.lang.intrinsics import diag, outer

_FAR = 8
"""From here on the digamma function's series is exact to the last place or two."""
_SERIES = (-1 / 12, 691 / 32760, -1 / 132, 1 / 240, -1 / 252, 1 / 120, -1 / 12)


def _digamma(x: Any) -> Any:
    y = 1 - x if x < 0.5 else x
    total = -math.pi / np.tan(math.pi * (x - np.floor(x))) if x < 0.5 else y - y
    for _ in (0,) * _FAR:
        total, y = total - 1 / y, y + 1
    series = y - y
    for coefficient in _SERIES:
        series = (series + coefficient) / (y * y)
    return total + np.log(y) - 0.5 / y + series


def _remainder(d: Any, result: Any, x: Any, y: Any) -> Any:
    return d, -d * np.rint((x - result) / y)


def _logaddexp(d: Any, result: Any, x: Any, y: Any) -> Any:
    return d * np.exp(x - result), d * np.exp(y - result)


def _logaddexp2(d: Any, result: Any, x: Any, y: Any) -> Any:
    return d * np.exp2(x - result), d * np.exp2(y - result)


def _noise(m: Any) -> Any:
    return 4 * np.finfo(m.dtype).eps * np.sum(abs(m))


def _across(v: Any) -> Any:
    """The matrix in which every row is `v`."""
    return outer(v * 0 + 1, v)


def _over(numerators: Any, gaps: Any, noise: Any) -> Any:
    """Where two values are equal, a result that does not depend on their vectors has only rounding errors."""
    return np.where((abs(numerators) <= noise) | (gaps == 0), 0, numerators / gaps)


def _svd(d: Any, result: Any, m: Any) -> Any:
    u, s, v = result
    left, right = u.T @ d[0], v.T @ d[2]
    a, b, noise = left - left.T, right - right.T, _noise(left) + _noise(right)
    # `s` may have been moved, which a rotation's gradient need not suffer from.
    unmoved = _across((u * (m @ v)).T @ (s * 0 + 1))
    sums, exact = _across(s) + _across(s).T, unmoved + unmoved.T
    sums = np.where(abs(sums - exact) < 0.01 * abs(exact), exact, sums)
    turning = _over(a + b, _across(s) - _across(s).T, noise) + _over(a - b, sums, 0)
    return u @ (diag(d[1]) + 0.5 * turning) @ v.T


def _polar(d: Any, result: Any, m: Any) -> Any:
    u, s, v = small_matrices.svd(m)
    turn = u.T @ (d[0] + m @ d[1].T) @ v
    return result[0] @ d[1] + u @ _over(turn - turn.T, _across(s) + _across(s).T, 0) @ v.T


def _eigh(d: Any, result: Any, m: Any) -> Any:
    w, v = result
    turn = v.T @ d[1]
    whole = v @ (diag(d[0]) + 0.5 * _over(turn - turn.T, _across(w) - _across(w).T, _noise(turn))) @ v.T
    # Only the lower triangle is read, and each of its elements stands for two.
    for row in (0, 1, 2)[: len(w)]:
        for column in (0, 1, 2)[:row]:
            whole[row, column], whole[column, row] = whole[row, column] + whole[column, row], 0
    return whole


def _solve(d: Any, x: Any, m: Any, v: Any) -> Any:
    back = small_matrices.solve(m.T, d)
    return -outer(back, x), back


DERIVATIVES = {
    "fmod": _remainder,
    "mod": _remainder,
    "floordiv": lambda d, result, x, y: (None, None),
    "cube_root": lambda d, result, x: d / (3 * result * result),
    "erfc": lambda d, result, x: d * np.exp(-x * x) * (-2 / math.sqrt(math.pi)),
    "gamma": lambda d, result, x: d * result * _digamma(x),
    "lgamma": lambda d, result, x: d * _digamma(x),
    "arcsinh": lambda d, result, x: d / np.hypot(x, 1),
    "arccosh": lambda d, result, x: d / (np.sqrt(x - 1) * np.sqrt(x + 1)),
    "arctanh": lambda d, result, x: d / ((1 - x) * (1 + x)),
    "logaddexp": _logaddexp,
    "logaddexp2": _logaddexp2,
    "svd": _svd,
    "polar": _polar,
    "eigh": _eigh,
    "solve": _solve,
}


def _least_gap(values: Any) -> Any:
    """It balances the rounding of a divided difference against the distance from the point itself."""
    size = max(abs(values[0]), abs(values[-1]))
    return 0.5 * math.sqrt(np.finfo(size.dtype).eps) * (size if size > 0 else 1)


def _singular_values_apart(result: Any) -> Any:
    u, s, v = result
    apart, gap = s * 1, _least_gap(s)
    if len(s) == 3:
        # Two small values need a smaller gap, unless they are only rounding errors.
        narrow = gap * math.sqrt(s[1] / s[0]) if s[1] > 16 * np.finfo(gap.dtype).eps * s[0] else gap
        apart[1] = max(s[1], narrow)
        apart[-1] = math.copysign(min(abs(s[-1]), apart[1] - narrow), s[-1])
    apart[0] = max(s[0], abs(apart[1]) + gap)
    return u, apart, v


def _eigenvalues_apart(result: Any) -> Any:
    w, v = result
    apart, gap = w * 1, _least_gap(w)
    apart[0] = min(w[0], w[1] - gap)
    if len(w) == 3:
        apart[-1] = max(w[-1], w[1] + gap)
    return apart, v


NEARBY = {"svd": _singular_values_apart, "eigh": _eigenvalues_apart}
"""The gradient of `u @ diag(f(s)) @ v.T` has divided differences of `f`, which equal values would lose. So
the backward run moves those a little apart."""
