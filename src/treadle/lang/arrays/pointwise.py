"""Functions that apply to each element, and are no ufuncs."""

import math
from typing import Any

import numpy as np

from treadle.lang.arrays.support import tabulate


def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    a = np.copy(a) if low is None else np.maximum(a, _within(low, a))
    return a if high is None else np.minimum(a, _within(high, a))


def _within(bound: Any, a: Any) -> Any:
    """A Python integer that the array's type cannot hold clips nothing, so it must not wrap."""
    dtype = np.asarray(a).dtype
    is_narrow = dtype.kind in ("i", "u") and dtype.itemsize < 8
    if is_narrow and np.ndim(bound) == 0 and np.result_type(bound, a) == dtype:
        return dtype.type(min(max(int(bound), np.iinfo(dtype).min), np.iinfo(dtype).max))
    return bound


def isclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: Any = False) -> Any:
    b = np.multiply(b, 1.0) if np.ndim(b) else b * 1.0
    is_near = (np.abs(np.subtract(a, b)) <= atol + rtol * abs(b)) & np.isfinite(b)
    return is_near | np.equal(a, b) | (np.isnan(a) & np.isnan(b) & bool(equal_nan))


def allclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: Any = False) -> Any:
    return bool(np.all(np.isclose(a, b, rtol, atol, equal_nan)))


def array_equal(a1: Any, a2: Any) -> Any:
    if np.ndim(a1) != np.ndim(a2):
        return False
    return np.shape(a1) == np.shape(a2) and bool(np.all(np.equal(a1, a2)))


def angle(z: Any, deg: Any = False) -> Any:
    return np.arctan2(np.imag(z), np.real(z)) * (180 / math.pi if deg else 1.0)


def sinc(x: Any) -> Any:
    y = math.pi * np.where(np.equal(x, 0), 1e-20, x)
    return np.sin(y) / y


def nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    x = np.asarray(x)
    if x.dtype.kind == "c":
        made = np.empty((1, *x.shape), x.dtype)
        made.real[...] = _made_finite(x.real, nan, posinf, neginf)
        made.imag[...] = _made_finite(x.imag, nan, posinf, neginf)
        return made[0]
    return _made_finite(x, nan, posinf, neginf) if x.dtype.kind == "f" else np.copy(x)


def _made_finite(x: Any, nan: Any, posinf: Any, neginf: Any) -> Any:
    largest = np.finfo(x.dtype).max
    x = np.where(x == math.inf, largest if posinf is None else posinf, x)
    return np.where(np.isnan(x), nan, np.where(x == -math.inf, -largest if neginf is None else neginf, x))


def _by_horner(at: Any, p: Any, x: Any) -> Any:
    total = np.result_type(p, x).type(0)
    for k in range(len(p)):
        total = total * x[at] + p[k]
    return total


def polyval(p: Any, x: Any) -> Any:
    return tabulate(np.shape(x), _by_horner, np.asarray(p), np.asarray(x))
