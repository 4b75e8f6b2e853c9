"""Functions that make an array from a rule."""

import math
from typing import Any

import numpy as np

from treadle.lang.arrays.support import AXES, constant, replaced, tabulate, unsupported


def _stepped(at: Any, start: Any, step: Any) -> Any:
    return start + at[0] * step


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    if step == 0:
        raise ZeroDivisionError("the step of `arange` must not be 0")
    is_whole = np.result_type(start, stop, step).kind != "f"
    if is_whole:
        count = -((int(start) - int(stop)) // int(step))
    else:
        count = math.ceil((float(stop) - float(start)) / float(step))
    dtype = np.dtype((int if is_whole else float) if dtype is None else dtype)
    first = dtype.type(start)
    return tabulate(max(count, 0), _stepped, first, dtype.type(start + step) - first)


def _spaced(at: Any, start: Any, stop: Any, step: Any, last: Any) -> Any:
    return stop if at[0] == last else at[0] * step + start


def linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: Any = True, retstep: Any = False, dtype: Any = None
) -> Any:
    if np.ndim(start) or np.ndim(stop):
        unsupported("`np.linspace` between arrays", "Scale `np.linspace(0, 1, n)` by them instead.")
    if num < 0:
        raise ValueError(f"Number of samples, {num}, must be non-negative.")
    wide = np.result_type(start, stop, 1.0)
    start, stop, parts = wide.type(start), wide.type(stop), num - 1 if endpoint else num
    step = (stop - start) / max(parts, 1)
    made = tabulate(num, _spaced, start, stop, step, num - 1 if endpoint and num > 1 else -1)
    if dtype is None:
        made = made if np.dtype(float) == np.float64 or wide.kind == "c" else made.astype(float)
    else:
        made = (np.floor(made) if np.dtype(dtype).kind in ("i", "u") else made).astype(dtype)
    return (made, step if parts > 0 else wide.type(math.nan)) if constant(retstep) else made


def logspace(
    start: Any, stop: Any, num: Any = 50, endpoint: Any = True, base: Any = 10.0, dtype: Any = None
) -> Any:
    made = np.power(base, np.linspace(start, stop, num, endpoint))
    return made if dtype is None else made.astype(dtype)


def _is_on_diagonal(at: Any, k: Any) -> Any:
    return at[1] - at[0] == k


def _is_below(at: Any, k: Any) -> Any:
    return at[1] - at[0] <= k


def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return tabulate((N, N if M is None else M), _is_on_diagonal, k).astype(dtype)


def identity(n: Any, dtype: Any = float) -> Any:
    return np.eye(n, dtype=dtype)


def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return tabulate((N, N if M is None else M), _is_below, k).astype(dtype)


def _lower(m: Any, k: Any) -> Any:
    return tabulate((m.shape[-min(m.ndim, 2)], m.shape[-1]), _is_below, k)


def tril(m: Any, k: Any = 0) -> Any:
    m = np.asarray(m)
    return np.where(_lower(m, k), m, m.dtype.type(0))


def triu(m: Any, k: Any = 0) -> Any:
    m = np.asarray(m)
    return np.where(_lower(m, k - 1), m.dtype.type(0), m)


def _on_diagonal(at: Any, v: Any, k: Any) -> Any:
    return v[min(at[0], at[1])] if at[1] - at[0] == k else v.dtype.type(0)


def diag(v: Any, k: Any = 0) -> Any:
    v = np.asarray(v)
    if v.ndim > 2:
        raise ValueError("Input must be 1- or 2-d.")
    if v.ndim == 2:
        return np.diagonal(v, k)
    return tabulate((len(v) + abs(k),) * 2, _on_diagonal, v, k)


def _along(a: Any, axis: int, shape: Any, sparse: bool) -> Any:
    line = a.reshape(replaced((1,) * len(shape), axis, shape[axis]))
    return line.copy() if sparse else np.broadcast_to(line, shape).copy()


def meshgrid(*xi: Any, indexing: str = "xy", sparse: Any = False, copy: Any = True) -> Any:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    axes = (1, 0, *AXES[2 : len(xi)]) if indexing == "xy" and len(xi) > 1 else AXES[: len(xi)]
    shape: Any = ()
    grids: Any = ()
    for axis in axes:
        shape += (np.size(xi[axis]),)
    for axis, x in zip(axes, xi, strict=True):
        grids += (_along(np.asarray(x), axis, shape, constant(sparse)),)
    return grids


def _grid_line(start: Any, stop: Any, step: Any) -> Any:
    start, step = 0 if start is None else start, 1 if step is None else step
    if np.result_type(step).kind == "c":
        return np.linspace(start, stop, int(abs(step)))
    return np.arange(len(np.arange(start, stop, step))) * step + start


def grid_of(sparse: bool, *cuts: Any) -> Any:
    """`np.mgrid` and `np.ogrid`, given the start, stop and step of each slice."""
    lines: Any = ()
    for cut in cuts:
        lines += (_grid_line(*cut),)
    if len(lines) == 1:
        return lines[0]
    alike: Any = ()
    for line in lines:
        alike += (line.astype(np.result_type(*lines)),)
    grids = np.meshgrid(*alike, indexing="ij", sparse=sparse)
    return grids if sparse else np.stack(grids)


def _index_grids(shape: Any, dtype: Any) -> Any:
    lines: Any = ()
    for extent in tuple(shape):
        lines += (np.arange(extent, dtype=dtype),)
    return np.meshgrid(*lines, indexing="ij")


def indices(dimensions: Any, dtype: Any = int) -> Any:
    return np.stack(_index_grids(dimensions, dtype))


def fromfunction(function: Any, shape: Any, *, dtype: Any = float) -> Any:
    return function(*_index_grids(shape, dtype))
