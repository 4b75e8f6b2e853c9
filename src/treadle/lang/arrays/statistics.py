"""Means, spreads, norms and histograms."""

import math
from typing import Any

import numpy as np

from treadle.lang.arrays.support import (
    AXES,
    axis_tuple,
    constant,
    inexact,
    is_differentiated,
    product,
    root,
    unsupported,
)
from treadle.lang.intrinsics import unordered


def _count(a: Any, axis: Any) -> Any:
    count = 1
    for each in axis_tuple(axis, a.ndim):
        count *= a.shape[each]
    return count


def _squares(a: Any) -> Any:
    return a.real * a.real + a.imag * a.imag if a.dtype.kind == "c" else a * a


def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
    a = inexact(a) if dtype is None else np.asarray(a).astype(dtype)
    wide = np.float32 if a.dtype == np.float16 else a.dtype
    return (np.sum(a, axis, wide, keepdims=keepdims) / _count(a, axis)).astype(a.dtype)


def var(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    a = inexact(a) if dtype is None else np.asarray(a).astype(dtype)
    squares = _squares(a - np.mean(a, axis, keepdims=True))
    return np.sum(squares, axis, keepdims=keepdims) / max(_count(a, axis) - ddof, 0)


def std(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    return root(np.var(a, axis, dtype, ddof=ddof, keepdims=keepdims))


def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: Any = False) -> Any:
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    a, weights = inexact(a), np.asarray(weights)
    if weights.ndim != a.ndim:
        weights = np.moveaxis(weights[(..., *(None,) * (a.ndim - 1))], 0, axis)
    total = np.sum(weights, axis, np.result_type(a, weights), keepdims=keepdims)
    if np.any(total == 0):
        raise ZeroDivisionError("Weights sum to zero, can't be normalized")
    return np.sum(a * weights, axis, keepdims=keepdims) / total


def ptp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


def median(a: Any, axis: Any = None) -> Any:
    a = inexact(a)
    axes = axis_tuple(axis, a.ndim)
    kept = a.ndim - len(axes)
    a = np.moveaxis(a, axes, AXES[kept : a.ndim])
    ordered = np.sort(a.reshape((*a.shape[:kept], product(a.shape[kept:]))))
    count = ordered.shape[-1]
    middle = np.mean(ordered[..., (count - 1) // 2 : count // 2 + 1], -1)
    return np.where(np.any(np.isnan(ordered[..., -1:]), -1), math.nan, middle)


def count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.sum(np.asarray(a).astype(bool), axis, int, keepdims=keepdims)


def trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None) -> Any:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1, dtype)


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    x, ord = inexact(x), constant(ord)
    axes = axis_tuple(axis, x.ndim)
    if ord is None or ord == "fro" or (ord == 2 and len(axes) == 1):
        return root(np.sum(_squares(x), axes, keepdims=keepdims))
    sizes = np.abs(x)
    if len(axes) == 2 and ord in (1, -1, math.inf, -math.inf):
        sums = np.sum(sizes, axes[0 if abs(ord) == 1 else 1], keepdims=True)
        return (np.max if ord > 0 else np.min)(sums, axes, keepdims=keepdims)
    if len(axes) != 1:
        unsupported("this norm of a matrix", "Use the Frobenius norm, or an `ord` of 1 or `np.inf`.")
    if abs(ord) == math.inf:
        return (np.max if ord > 0 else np.min)(sizes, axes, keepdims=keepdims)
    if ord == 0:
        return np.sum(sizes != 0, axes, sizes.dtype, keepdims=keepdims)
    total = np.sum(sizes**ord, axes, keepdims=keepdims)
    return (
        np.where(total == 0, 0, total ** (1 / ord))[()]
        if is_differentiated() and ord > 0
        else total ** (1 / ord)
    )


def _variables(m: Any, rowvar: Any) -> Any:
    m = np.asarray(m)
    return m[None] if m.ndim == 1 else m if constant(rowvar) else m.T


def cov(
    m: Any, y: Any = None, rowvar: Any = True, bias: Any = False, ddof: Any = None, *, dtype: Any = None
) -> Any:
    x = _variables(m, rowvar)
    x = x if y is None else np.concatenate((x, _variables(y, rowvar)))
    x = x.astype(np.result_type(x, float) if dtype is None else dtype)
    x = x - np.mean(x, 1, keepdims=True)
    freedom = max(x.shape[1] - ((0 if bias else 1) if ddof is None else ddof), 0)
    return np.squeeze(x @ np.conj(x).T / freedom)


def corrcoef(x: Any, y: Any = None, rowvar: Any = True) -> Any:
    c = np.cov(x, y, rowvar)
    if np.ndim(c) == 0:
        return c / c
    spread = np.sqrt(np.diagonal(c).real)
    c = c / spread[:, None] / spread
    return c if c.dtype.kind == "c" else np.clip(c, -1, 1)


def _counted(bins: Any, length: Any, weights: Any) -> Any:
    """How many of `bins` are each number below the length, or the sum of their weights."""
    if weights is None:
        counts = np.zeros(length, np.int32)
        for i in unordered(len(bins)):
            chosen = np.int32(bins[i])
            if chosen >= 0:
                counts[chosen] += 1
        return counts.astype(int)
    if len(weights) != len(bins):
        raise ValueError("The weights and list don't have the same length.")
    sums = np.zeros(length, weights.dtype)
    for i in unordered(len(bins)):
        chosen = np.int32(bins[i])
        if chosen >= 0:
            sums[chosen] += weights[i]
    return sums


def bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    x = np.asarray(x)
    if x.ndim != 1:
        raise ValueError("`bincount` takes an array of one axis")
    if x.dtype.kind not in ("b", "i", "u"):
        raise TypeError("`bincount` takes integers")
    if (x.dtype.kind == "i" and np.any(x < 0)) or minlength < 0:
        raise ValueError("'list' argument must have no negative elements")
    length = max(int(np.max(x.astype(np.int64), initial=-1)) + 1, minlength)
    return _counted(x, length, None if weights is None else np.asarray(weights).astype(float))


def _even_edges(a: Any, bins: Any, range: Any) -> Any:
    if bins < 1:
        raise ValueError("`bins` must be positive, when an integer")
    if range is None:
        real = inexact(a)
        low = np.min(real, initial=math.inf) if a.size else real.dtype.type(0)
        high = np.max(real, initial=-math.inf) if a.size else real.dtype.type(1)
    else:
        low, high = range[0] * 1.0, range[1] * 1.0
    if low > high:
        raise ValueError("max must be larger than min in range parameter.")
    if not (math.isfinite(low) and math.isfinite(high)):
        raise ValueError(f"range of [{low}, {high}] is not finite")
    spare = 0.5 if low == high else 0.0
    dtype = np.result_type(low, high, a)
    return np.linspace(low - spare, high + spare, bins + 1, dtype=dtype if dtype.kind == "f" else float)


def histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    a = np.ravel(a)
    edges = np.asarray(bins) if np.ndim(bins) else _even_edges(a, bins, range)
    last = len(edges) - 2
    if np.ndim(bins):
        if np.any(edges[:-1] > edges[1:]):
            raise ValueError("`bins` must increase monotonically, when an array")
        found = np.searchsorted(edges[:-1], a, side="right") - 1
    else:
        # Rounding may put the estimate one bin off.
        found = np.clip(((a - edges[0]) * (bins / (edges[bins] - edges[0]))).astype(np.int32), 0, last)
        found = found - (a < edges[found]) + ((a >= edges[found + 1]) & (found < last))
    found = np.where((a >= edges[0]) & (a <= edges[last + 1]), found, -1)
    counts = _counted(found, last + 1, None if weights is None else np.ravel(weights))
    return (counts / np.diff(edges).astype(float) / counts.sum() if constant(density) else counts), edges


def builtin_sum(items: Any, start: Any = 0) -> Any:
    """Python's `sum` of an array, which adds its items from left to right."""
    total = start + np.zeros(items.shape[1:], items.dtype)
    for item in items:
        total = total + item
    return total
