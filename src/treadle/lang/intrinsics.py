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
    """The correctly rounded square root of a number, of each component, or of a `Scalar`."""
    return x.__treadle_sqrt__() if hasattr(x, "__treadle_sqrt__") else np.sqrt(x)


def dot(a: Any, b: Any) -> Any:
    """The products of two vectors' components, added from left to right."""
    first, *rest = (left * right for left, right in zip(a, b, strict=True))
    return sum(rest, first)


def cross(a: Any, b: Any) -> Any:
    """The cross product of two vectors of three components. For two components, its z alone."""
    if len(a) == len(b) == 2:
        return a[0] * b[1] - a[1] * b[0]
    return shaped(np.cross(a, b), a, b)


def length(v: Any) -> Any:
    """`sqrt(dot(v, v))`."""
    return np.sqrt(dot(v, v))


def normalize(v: V) -> V:
    """`v / length(v)`."""
    unit: V = shaped(np.asarray(v) / length(v), v)
    return unit


def clamp(x: Any, low: Any, high: Any) -> Any:
    """`min(max(x, low), high)`, componentwise."""
    if all(type(number) in (int, float) for number in (x, low, high)):
        return min(max(x, low), high)
    return np.minimum(np.maximum(x, low), high)


def mix(a: Any, b: Any, t: Any) -> Any:
    """`a * (1 - t) + b * t`, componentwise."""
    return a * (1 - t) + b * t


def fract(x: Any) -> Any:
    """`x - floor(x)`, componentwise."""
    return x - np.floor(x)


def smoothstep(low: Any, high: Any, x: Any) -> Any:
    """`t * t * (3 - 2 * t)`, where `t` is `(x - low) / (high - low)` clamped to [0, 1]."""
    t = clamp((x - low) / (high - low), 0.0, 1.0)
    return t * t * (3 - 2 * t)


def fma(a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once."""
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
    """The bits of `x`, read as another type of the same size."""
    target = resolve_value(type).dtype
    if not isinstance(x, (np.generic, np.ndarray)):
        x = np.dtype(f"{'f' if isinstance(x, float) else 'i' if x < 0 else 'u'}{target.itemsize}").type(x)
    if x.dtype.itemsize != target.itemsize:
        raise TypeError(f"bitcast needs types of one size, not {x.dtype} and {target}; cast first")
    bits = np.asarray(x).view(target)
    return shaped(bits) if isinstance(x, Shaped) else bits[()]


def popcount(x: Any) -> Any:
    """The number of bits that are set, in the type of `x`."""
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
    """The identity matrix of size 2, 3 or 4, of `f32` or `f64`."""
    if n not in (2, 3, 4):
        raise ValueError(f"a matrix has size 2, 3 or 4, not {n!r}")
    if dtype not in (np.float32, np.float64):
        raise TypeError(f"a matrix holds f32 or f64, not {dtype!r}")
    return shaped(np.eye(n, dtype=dtype), dvec2 if dtype == np.float64 else None)


def outer(a: Any, b: Any) -> Any:
    """The matrix whose element `[r, c]` is `a[r] * b[c]`."""
    return shaped(np.outer(a, b), a, b)


def det(m: Any) -> Any:
    """A matrix's determinant."""
    return np.linalg.det(np.asarray(m))


def inverse(m: V) -> V:
    """A matrix's inverse. In a kernel, that of a singular matrix holds infinities or NaN."""
    inverted: V = shaped(np.linalg.inv(np.asarray(m)), m)
    return inverted


def diag(v: Any) -> Any:
    """The matrix with a vector on its diagonal. Of a matrix, its diagonal."""
    return shaped(np.diag(np.asarray(v)), v)


def local(type: Any, n: int) -> Any:
    """A zeroed `Fixed[type, n]`."""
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
    """A loop over one to four axes that must run in parallel. Each is an integer or a `range`.

    If it cannot be proved free of races, that is a `RaceError`, unless `assume_independent` is set.
    """
    return _indices(axes)


grid = parallel


def unordered(*axes: Any) -> Iterable[Any]:
    """As `parallel`, but the loop may use operations whose results show the order of its iterations."""
    return _indices(axes)
