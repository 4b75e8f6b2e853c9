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

    `evaluate` gives the number that it could use in place of one, and the function's value there.
    """
    best = math.inf, math.nan
    # A long step is wrong at a bend or a kink, and a short one by rounding.
    for shrink in (1, 0.1, 0.01):
        step = scales.eps ** (1 / 3) * max(abs(at), scales.argument) * shrink
        (x0, y0), (x1, y1) = evaluate(at - step), evaluate(at + step)
        slope = (y1 - y0) / (x1 - x0)
        noise = 2 * scales.eps * max(abs(y0), abs(y1)) / step if shrink == 1 else 0.0
        room = scales.tolerance * (abs(slope) + 0.1 * scales.gradient) + noise
        excess = 0.0 if slope == found else abs(slope - found) / room if room > 0 else math.inf
        best = (excess, slope) if excess < best[0] or shrink == 1 else best
        if best[0] <= 1:
            break
    return (math.inf, best[1]) if math.isnan(best[0]) else best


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
            yield excess, f"at {element} it is {found:.7g}, and they give {slope:.7g}"


def check_grad(f: Any, *args: Any, wrt: Wrt = 0) -> None:
    """Raises `AssertionError`, with the worst element, if the gradient differs from finite differences.

    The arguments are left as they are.
    """

    def fresh(given: Any) -> Any:
        return mapped(given, lambda x: _like(x, _as_array(x)) if isinstance(x, (Resident, np.ndarray)) else x)

    function = value_and_grad(f, wrt if isinstance(wrt, (tuple, list)) else (wrt,))
    args, names = function.ordered(args, {}), function.names
    value, gradients = function(*fresh(args))
    complaints = [(1.0, "")]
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
                complaints += _complaints(value_with, array, _as_array(found), label, np.asarray(value).dtype)
    if worst := max(complaints, key=lambda pair: pair[0])[1]:
        raise AssertionError(
            f"the gradient of `{function.__wrapped__.__name__}` differs from finite differences: {worst}"
        )
