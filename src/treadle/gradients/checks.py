"""`td.check_grad`: a gradient against central differences."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from treadle.gradients.functions import Wrt, value_and_grad
from treadle.lang.types import type_of
from treadle.recording.structures import leaves_of, mapped, with_leaves
from treadle.runtime.creation import resident
from treadle.runtime.residents import Resident
from treadle.runtime.scalars import Scalar, scalar, value_type

_MOST_ELEMENTS = 1000
"""Of an array with more, it checks this many: those at both ends, and others at random."""
_ENDS = 50
_UNKNOWN = 1 + 1e-9
"""The excess of an element that cannot be checked, which any wrong one outranks."""
_MOST_NOISE = 0.2
"""A difference of which rounding may be a larger share says nothing."""
_TOLERANCES = {4: 1e-2, 8: 1e-6}
"""By the size of the narrowest float: how far an element may be off, as a share of its size."""


class _Scales(NamedTuple):
    eps: float
    tolerance: float
    argument: float
    gradient: float


def _as_array(leaf: Any) -> Any:
    """Gives a copy of an array or a number, or None for anything else."""
    leaf = leaf.read() if isinstance(leaf, (Resident, Scalar)) else leaf
    is_numeric = isinstance(leaf, (float, np.ndarray, np.generic)) or hasattr(type(leaf), "__treadle_type__")
    return np.array(leaf) if is_numeric else None


def _like(leaf: Any, array: Any) -> Any:
    if isinstance(leaf, Resident):
        return resident(array)
    if isinstance(leaf, Scalar):
        return scalar(array, value_type(leaf))
    if type(leaf) is np.ndarray:
        return array.copy()
    return float(array) if type(leaf) is float else type_of(leaf).build(type_of(leaf).flatten(array))


def _fields(array: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yields views of its floats."""
    for field in array.dtype.names or ():
        yield from _fields(array[field], f"{name}[{field!r}]")
    if array.dtype.kind == "f":
        yield name, array


def _chosen(size: int) -> Any:
    if size <= _MOST_ELEMENTS:
        return range(size)
    middle = np.random.default_rng(0).choice(size - 2 * _ENDS, _MOST_ELEMENTS - 2 * _ENDS, replace=False)
    return [*range(_ENDS), *middle + _ENDS, *range(size - _ENDS, size)]


def _difference(
    evaluate: Callable[[float], tuple[float, float]], at: float, found: float, scales: _Scales
) -> tuple[float, float]:
    """Gives a central difference's distance from the gradient, as a share of what is allowed, and its slope.

    The slope is NaN if rounding hides it at every step, or the function is not finite nearby.
    `evaluate` gives the number that it could use in place of one, and the function's value there.
    """
    usual, tried = scales.eps ** (1 / 3) * max(abs(at), scales.argument), []
    # A long step is wrong at a bend, a kink or the end of a domain, and a short one by rounding.
    for step in (
        usual,
        usual / 10,
        usual / 100,
        scales.eps ** (1 / 3) * abs(at) or usual,
        10 * usual,
        100 * usual,
    ):
        (x0, y0), (x1, y1) = evaluate(at - step), evaluate(at + step)
        slope = (y1 - y0) / (x1 - x0) if x1 != x0 else math.nan
        size, noise = abs(slope) + 0.1 * scales.gradient, scales.eps * max(abs(y0), abs(y1)) / step
        if not math.isfinite(slope) or 0 < size < noise / _MOST_NOISE:
            continue
        room = scales.tolerance * size + noise
        excess = 0.0 if slope == found else abs(slope - found) / room if room else math.inf
        tried.append((math.inf if math.isnan(excess) else excess, slope))
        if excess <= 1:
            break
    return min(tried, default=(0.0, math.nan))


def _complaints(
    value_with: Callable[[Any], Any], array: Any, gradient: Any, label: str, result: Any
) -> Iterator[tuple[float, str]]:
    """Yields, for each element that it tries, how far off the gradient is, and what to say of that."""
    for (name, field), (_, ours) in zip(_fields(array, label), _fields(gradient, label), strict=True):
        real = min(result, ours.dtype, key=lambda each: each.itemsize)
        typical = float(np.abs(field).mean()) if field.any() else 1.0
        largest = float(np.abs(ours[np.isfinite(ours)]).max(initial=0))
        scales = _Scales(float(np.finfo(real).eps), _TOLERANCES[real.itemsize], typical, largest)
        for index in (np.unravel_index(each, field.shape) for each in _chosen(field.size)):
            before, found = float(field[index]), float(ours[index])

            def evaluate(number: float) -> tuple[float, float]:
                field[index] = reached = float(real.type(number))
                return reached, float(value_with(array))

            excess, slope = _difference(evaluate, before, found, scales)
            field[index], element = before, f"{name}[{', '.join(map(str, index))}]" if index else name
            if math.isnan(slope):
                yield (
                    _UNKNOWN,
                    f"cannot be checked at {element}, where no step gives a finite difference above "
                    "rounding; use f64, or another point",
                )
            yield (
                excess,
                f"differs from finite differences: at {element} it is {found:.7g}, and they give {slope:.7g}",
            )


def check_grad(f: Any, *args: Any, wrt: Wrt = 0) -> None:
    """Compares the gradient of `f` at `args` with finite differences, as a test would.

    If they differ, it raises `AssertionError` with the worst element. It allows an error of 1% in `f32`, and
    of a millionth in `f64`. Of a large array it tries 1,000 elements. `f` and `wrt` are as for `td.grad`, and
    the arguments are left as they are.
    """

    def fresh(given: Any) -> Any:
        return mapped(given, lambda x: _like(x, _as_array(x)) if isinstance(x, (Resident, np.ndarray)) else x)

    function = value_and_grad(f, wrt if isinstance(wrt, (tuple, list)) else (wrt,))
    args, names = function.ordered(args, {}), function.names
    value, gradients = function(*fresh(args))
    complaints, real = (
        [(1.0, "")],
        np.dtype(np.float32) if function.uses_f32(fresh(args)) else np.asarray(value).dtype,
    )
    for at, gradient in zip(function.positions, gradients, strict=True):
        given = args[at]
        # An integer or a list may have been given for a parameter that is a float or a vector.
        if isinstance(given, (int, list, tuple)) and _as_array(gradient) is not None:
            given = float(given) if isinstance(given, int) else np.asarray(given, float)
        leaves = leaves_of(given)
        for place, (leaf, found) in enumerate(zip(leaves, leaves_of(gradient), strict=True)):

            def value_with(array: Any) -> Any:
                changed = with_leaves(
                    given, iter([*leaves[:place], _like(leaf, array), *leaves[place + 1 :]])
                )
                bound = function.bound(fresh((*args[:at], changed, *args[at + 1 :])))
                return f(*bound.args, **bound.kwargs)

            if (array := _as_array(leaf)) is not None:
                label = names[at] if len(leaves) == 1 else f"part {place} of {names[at]}"
                complaints += _complaints(value_with, array, _as_array(found), label, real)
    if worst := max(complaints, key=lambda pair: pair[0])[1]:
        raise AssertionError(f"the gradient of `{function.__wrapped__.__name__}` {worst}")
