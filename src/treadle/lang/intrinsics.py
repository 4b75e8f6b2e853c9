"""The functions that the compiler knows by identity. The bodies are their meanings in plain Python."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable
from typing import Any, TypeVar, overload

import numpy as np

from treadle.lang.markers import f32
from treadle.lang.types import NumberType, fixed_type, resolve_value, type_of
from treadle.lang.vectors import Shaped, as_shaped, dvec2

V = TypeVar("V")


def shaped(value: Any, *sources: Any) -> Any:
    return as_shaped(np.asarray(value), *sources)


def _typed(value: Any) -> Any:
    """A Python number as the NumPy scalar that a kernel would make of it."""
    return value if isinstance(value, (np.generic, np.ndarray)) else type_of(value).dtype.type(value)


def sqrt(x: Any) -> Any:
    """Gives the correctly rounded square root of a number, of each component of a vector, or of a Scalar."""
    return x.__treadle_sqrt__() if hasattr(x, "__treadle_sqrt__") else np.sqrt(x)


def dot(a: Any, b: Any) -> Any:
    """Gives the dot product of two vectors. The components' products are added from left to right."""
    first, *rest = (left * right for left, right in zip(a, b, strict=True))
    return sum(rest, first)


def cross(a: Any, b: Any) -> Any:
    """Gives the cross product of two vectors of three components, or its z alone for two components."""
    if len(a) == len(b) == 2:
        return a[0] * b[1] - a[1] * b[0]
    return shaped(np.cross(a, b), a, b)


def length(v: Any) -> Any:
    """Gives the Euclidean length of a vector, `sqrt(dot(v, v))`."""
    return np.sqrt(dot(v, v))


def normalize(v: V) -> V:
    """Scales a vector to a length of 1, as `v / length(v)`."""
    unit: V = shaped(np.asarray(v) / length(v), v)
    return unit


def clamp(x: Any, low: Any, high: Any) -> Any:
    """Limits a number, or each component of a vector, to a range: `min(max(x, low), high)`."""
    if all(type(number) in (int, float) for number in (x, low, high)):
        return min(max(x, low), high)
    return np.minimum(np.maximum(x, low), high)


def mix(a: Any, b: Any, t: Any) -> Any:
    """Interpolates linearly between two numbers or vectors: `a * (1 - t) + b * t`."""
    return a * (1 - t) + b * t


def fract(x: Any) -> Any:
    """Gives the fractional part of a number, or of each component of a vector: `x - floor(x)`."""
    return x - np.floor(x)


def smoothstep(low: Any, high: Any, x: Any) -> Any:
    """Rises smoothly from 0 to 1 as `x` goes from `low` to `high`.

    The result is `t * t * (3 - 2 * t)`, where `t` is `(x - low) / (high - low)` clamped to [0, 1].
    """
    t = clamp((x - low) / (high - low), 0.0, 1.0)
    return t * t * (3 - 2 * t)


def fma(a: Any, b: Any, c: Any) -> Any:
    """Gives `a * b + c`, rounded only once: a fused multiply-add."""
    if np.result_type(a, b, c, 1.0) != np.float32:
        with np.errstate(all="ignore"):
            return shaped(np.vectorize(_fma_double, otypes=[np.float64])(a, b, c))
    with np.errstate(all="ignore"):
        wide_a, wide_b, addend = (np.asarray(x, np.float32).astype(np.float64) for x in (a, b, c))
        product = wide_a * wide_b
        total = np.asarray(product + addend)
        moved = total - product
        lost = (product - (total - moved)) + (addend - moved)
        # Rounding the wide sum to odd keeps the second rounding from being a double one.
        nudge = np.isfinite(total) & (lost != 0) & (total.view(np.int64) & 1 == 0)
        odd = np.where(nudge, np.nextafter(total, np.copysign(np.inf, lost)), total)
        return shaped(odd.astype(np.float32))


def _fma_double(*operands: Any) -> float:
    from fractions import Fraction

    a, b, c = map(float, operands)
    if not (math.isfinite(a) and math.isfinite(b)) or a == 0 or b == 0:
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def bitcast(x: Any, type: Any) -> Any:
    """Reads the bits of `x` as another type of the same size, as in `td.bitcast(x, td.u32)`."""
    target = resolve_value(type).dtype
    if not isinstance(x, (np.generic, np.ndarray)):
        x = np.dtype(f"{'f' if isinstance(x, float) else 'i' if x < 0 else 'u'}{target.itemsize}").type(x)
    if x.dtype.itemsize != target.itemsize:
        raise TypeError(f"bitcast needs types of one size, not {x.dtype} and {target}; cast first")
    bits = np.asarray(x).view(target)
    return shaped(bits) if isinstance(x, Shaped) else bits[()]


def popcount(x: Any) -> Any:
    """Counts the bits that are set in an integer. The result has the type of `x`."""
    x = _typed(x)
    return np.bitwise_count(x.astype(f"u{x.dtype.itemsize}")).astype(x.dtype)


def clz(x: Any) -> Any:
    """The number of zeros above the highest set bit, in the type of `x`."""
    x = _typed(x)
    smeared = x.astype(f"u{x.dtype.itemsize}")
    for shift in (1, 2, 4, 8, 16, 32):
        smeared = smeared | (smeared >> shift)
    return np.bitwise_count(~smeared).astype(x.dtype)


def approximate_divide(a: Any, b: Any) -> Any:
    """The hardware's own division, which may be a few ulp off."""
    return a / b


def approximate_sqrt(a: Any) -> Any:
    """The hardware's own square root, which may be a few ulp off."""
    return np.sqrt(a)


def eye(n: int, dtype: Any = f32) -> Any:
    """Gives the identity matrix of size 2, 3 or 4. `dtype` is `f32` or `f64`."""
    if n not in (2, 3, 4):
        raise ValueError(f"a matrix has size 2, 3 or 4, not {n!r}")
    if dtype not in (np.float32, np.float64):
        raise TypeError(f"a matrix holds f32 or f64, not {dtype!r}")
    return shaped(np.eye(n, dtype=dtype), dvec2 if dtype == np.float64 else None)


def outer(a: Any, b: Any) -> Any:
    """Gives the outer product of two vectors: the matrix whose element `[r, c]` is `a[r] * b[c]`."""
    return shaped(np.outer(a, b), a, b)


def det(m: Any) -> Any:
    """Gives the determinant of a matrix of size 2, 3 or 4."""
    return np.linalg.det(np.asarray(m))


def inverse(m: V) -> V:
    """Gives the inverse of a matrix of size 2, 3 or 4.

    In a kernel, the inverse of a singular matrix holds infinities or NaN.
    """
    inverted: V = shaped(np.linalg.inv(np.asarray(m)), m)
    return inverted


def diag(v: Any) -> Any:
    """Gives the matrix that has the vector `v` on its diagonal. Given a matrix, it gives the diagonal."""
    return shaped(np.diag(np.asarray(v)), v)


def local(type: Any, n: int) -> Any:
    """Makes a small zeroed array inside a kernel, of the type `Fixed[type, n]`. `n` must be a constant."""
    element = fixed_type(resolve_value(type), n).element
    if isinstance(element, NumberType):
        return np.zeros(n, element.dtype)
    return [element.build([0] * element.count) for _ in range(n)]


def _indices(axes: tuple[Any, ...]) -> Iterable[Any]:
    if not 1 <= len(axes) <= 4:
        raise TypeError(f"a loop takes one to four axes, not {len(axes)}")
    ranges = [axis if isinstance(axis, range) else range(operator.index(axis)) for axis in axes]
    return ranges[0] if len(ranges) == 1 else itertools.product(*ranges)


@overload
def parallel(axis: Any, /, *, assume_independent: bool = False) -> Iterable[int]: ...
@overload
def parallel(*axes: Any, assume_independent: bool = False) -> Iterable[tuple[int, ...]]: ...  # type: ignore[overload-overlap, unused-ignore]
def parallel(*axes: Any, assume_independent: bool = False) -> Iterable[Any]:
    """Gives the indices for a loop that must run in parallel. `td.parallel` and `td.grid` are one function.

        for i, j in td.grid(height, range(1, width - 1)):
            out[i, j] = u[i, j + 1] - u[i, j - 1]

    There are one to four axes, each an integer or a `range`. If Treadle cannot prove the loop free of races,
    the call raises `td.RaceError`, whereas a loop over `range` would warn and run in order. With
    `assume_independent=True`, Treadle takes your word that the iterations do not conflict.
    """
    return _indices(axes)


grid = parallel


def unordered(*axes: Any) -> Iterable[Any]:
    """Gives the indices for a parallel loop whose results may depend on the order of its iterations.

    The axes are those of `td.parallel`. The loop may also append to lists, claim slots, use the old value of
    an atomic, and add floats to an array in any order, so its results may differ from run to run. It must be
    the outermost loop, and everything else in it is proved free of races as usual.
    """
    return _indices(axes)
