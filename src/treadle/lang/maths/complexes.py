"""Functions of complex numbers, each as a branch-free function of real and imaginary parts."""

import math
from typing import Any

import numpy as np

Pair = tuple[Any, Any]


def multiply(a: Any, b: Any, c: Any, d: Any) -> Pair:
    return a * c - b * d, a * d + b * c


def divide(a: Any, b: Any, c: Any, d: Any) -> Pair:
    """Smith's method, which divides by the larger part first so that nothing overflows on the way."""
    is_wide = abs(c) >= abs(d)
    large, small = (c, d) if is_wide else (d, c)
    ratio = small / large
    scale = large + small * ratio
    real, imaginary = (a + b * ratio, b - a * ratio) if is_wide else (a * ratio + b, b * ratio - a)
    if_zero = c == 0 and d == 0
    scale = abs(c) if if_zero else scale
    return (a if if_zero else real) / scale, (b if if_zero else imaginary) / scale


def reciprocal(a: Any, b: Any) -> Pair:
    return divide(a.dtype.type(1), a.dtype.type(0), a, b)


def square(a: Any, b: Any) -> Pair:
    return multiply(a, b, a, b)


def absolute(a: Any, b: Any) -> Any:
    return math.hypot(a, b)


def sign(a: Any, b: Any) -> Pair:
    size = math.hypot(a, b)
    return (a, b) if size == 0 else (a / size, b / size)


def sqrt(a: Any, b: Any) -> Pair:
    large = max(abs(a), abs(b))
    scale = a.dtype.type(0.25) if large > 1 else a.dtype.type(16)
    root = math.sqrt((abs(a) * scale + math.hypot(a * scale, b * scale)) * 0.5) / math.sqrt(scale)
    other = abs(b) if large == 0 else abs(b) / (2 * root)
    root, other = (abs(b), abs(b)) if math.isinf(b) else (root, other)
    return (root, math.copysign(other, b)) if a >= 0 else (other, math.copysign(root, b))


def exp(a: Any, b: Any) -> Pair:
    size = math.exp(a)
    return size * math.cos(b), (b if b == 0 else size * math.sin(b))


def expm1(a: Any, b: Any) -> Pair:
    half = math.sin(b * 0.5)
    return math.expm1(a) * math.cos(b) - 2 * half * half, math.exp(a) * math.sin(b)


def log(a: Any, b: Any) -> Pair:
    large, small = max(abs(a), abs(b)), min(abs(a), abs(b))
    size = math.hypot(a, b)
    near_one = 0.5 * math.log1p((large - 1) * (large + 1) + small * small)
    return (near_one if 0.71 < size < 1.73 else math.log(size)), math.atan2(b, a)


def log1p(a: Any, b: Any) -> Pair:
    return log(a + 1, b)


def log2(a: Any, b: Any) -> Pair:
    real, imaginary = log(a, b)
    return real * (1 / math.log(2)), imaginary * (1 / math.log(2))


def log10(a: Any, b: Any) -> Pair:
    real, imaginary = log(a, b)
    return real * (1 / math.log(10)), imaginary * (1 / math.log(10))


def exp2(a: Any, b: Any) -> Pair:
    return exp(a * math.log(2), b * math.log(2))


def power(a: Any, b: Any, c: Any, d: Any) -> Pair:
    real, imaginary = exp(*multiply(*log(a, b), c, d))
    zero = a.dtype.type(0)
    if_zero = zero if c > 0 else a.dtype.type(math.nan)
    real, imaginary = (if_zero, if_zero) if a == 0 and b == 0 else (real, imaginary)
    return (zero + 1, zero) if c == 0 and d == 0 else (real, imaginary)


def sinh(a: Any, b: Any) -> Pair:
    return math.sinh(a) * math.cos(b), (b if b == 0 else math.cosh(a) * math.sin(b))


def cosh(a: Any, b: Any) -> Pair:
    return math.cosh(a) * math.cos(b), (b if b == 0 else math.sinh(a) * math.sin(b))


def tanh(a: Any, b: Any) -> Pair:
    """Kahan's form, which does not cancel. Past 22 the real part is 1 to every digit."""
    tangent, s = math.tan(b), math.sinh(min(max(a, -22), 22))
    beta = 1 + tangent * tangent
    scale = 1 + beta * s * s
    far = 4 * math.sin(b) * math.cos(b) * math.exp(-2 * abs(a))
    return beta * math.sqrt(1 + s * s) * s / scale, (far if abs(a) > 22 else tangent / scale)


def sin(a: Any, b: Any) -> Pair:
    real, imaginary = sinh(-b, a)
    return imaginary, -real


def cos(a: Any, b: Any) -> Pair:
    return cosh(-b, a)


def tan(a: Any, b: Any) -> Pair:
    real, imaginary = tanh(-b, a)
    return imaginary, -real


def add(a: Any, b: Any, c: Any, d: Any) -> Pair:
    return a + c, b + d


def subtract(a: Any, b: Any, c: Any, d: Any) -> Pair:
    return a - c, b - d


def negative(a: Any, b: Any) -> Pair:
    return -a, -b


def positive(a: Any, b: Any) -> Pair:
    return a, b


def conjugate(a: Any, b: Any) -> Pair:
    return a, -b


def rint(a: Any, b: Any) -> Pair:
    return np.rint(a), np.rint(b)


def isnan(a: Any, b: Any) -> Any:
    return math.isnan(a) or math.isnan(b)


def isinf(a: Any, b: Any) -> Any:
    return math.isinf(a) or math.isinf(b)


def isfinite(a: Any, b: Any) -> Any:
    return math.isfinite(a) and math.isfinite(b)


def equal(a: Any, b: Any, c: Any, d: Any) -> Any:
    return a == c and b == d


def not_equal(a: Any, b: Any, c: Any, d: Any) -> Any:
    return a != c or b != d


def less(a: Any, b: Any, c: Any, d: Any) -> Any:
    """NumPy orders complex numbers by their real parts, and then by their imaginary ones."""
    return (a < c and not (math.isnan(b) or math.isnan(d))) or (a == c and b < d)


def less_equal(a: Any, b: Any, c: Any, d: Any) -> Any:
    return less(a, b, c, d) or equal(a, b, c, d)


def greater(a: Any, b: Any, c: Any, d: Any) -> Any:
    return less(c, d, a, b)


def greater_equal(a: Any, b: Any, c: Any, d: Any) -> Any:
    return less_equal(c, d, a, b)


def maximum(a: Any, b: Any, c: Any, d: Any) -> Pair:
    return (a, b) if isnan(a, b) or less_equal(c, d, a, b) else (c, d)


def minimum(a: Any, b: Any, c: Any, d: Any) -> Pair:
    return (a, b) if isnan(a, b) or less_equal(a, b, c, d) else (c, d)
