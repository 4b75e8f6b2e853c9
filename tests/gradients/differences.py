"""Checks gradients against central differences of undecorated functions, in 64 bits."""

import copy
import inspect

import numpy as np

import treadle as td
from tests.ndarrays.comparing import assert_alike, in_numpy


def is_real(value):
    return isinstance(value, (float, np.floating, np.ndarray)) and np.asarray(value).dtype.kind == "f"


def random_like(rng, value):
    if isinstance(value, tuple):
        return tuple(random_like(rng, each) for each in value)
    if not is_real(value):
        return None
    return rng.uniform(-1, 1, np.shape(value)).astype(np.asarray(value).dtype)[()]


def inner(weights, values):
    if isinstance(weights, (tuple, list)):
        return sum(map(inner, weights, values))
    return 0.0 if weights is None else float(np.sum(np.float64(weights) * values))


def pulled_back(compiled, arguments, wrt):
    """Gives the result, the arguments afterwards, random cotangents for both, and the gradients."""
    rng, after = np.random.default_rng(1), copy.deepcopy(arguments)
    result, pullback = td.vjp(compiled, wrt)(*after)
    changed = (
        isinstance(x, np.ndarray) and x.tobytes() != y.tobytes()
        for x, y in zip(after, arguments, strict=True)
    )
    weights = random_like(rng, (result, tuple(x if y else None for x, y in zip(after, changed, strict=True))))
    named = zip(inspect.signature(compiled).parameters, weights[1], strict=False)
    return result, after, weights, pullback(weights[0], **{x: y for x, y in named if y is not None})


def check(function, *arguments, wrt=None, decorator=td.jit, oracle=None, tolerance=1e-6):
    """Checks the gradient in each float, the value and the effects, and that a GPU gives the CPU's bits."""
    wrt = wrt or tuple(at for at, each in enumerate(arguments) if is_real(each))
    compiled, rng = decorator(function), np.random.default_rng(2)
    result, after, weights, gradients = found = pulled_back(compiled, arguments, wrt)
    with td.using(prefer=["cpu"]):
        assert_alike(found, pulled_back(compiled, arguments, wrt), exact=True)
        assert_alike((result, after), (compiled(*(given := copy.deepcopy(arguments))), given), exact=True)

    def moved(at, step):
        given = [
            np.array(x, float) if isinstance(x, np.ndarray) and is_real(x) else copy.deepcopy(x)
            for x in arguments
        ]
        given[at] = given[at] + step
        return inner(weights, (in_numpy(oracle or function, *given), given))

    for at, gradient in zip(wrt, gradients, strict=True):
        assert np.shape(gradient) == np.shape(arguments[at])
        way = rng.uniform(-1, 1, np.shape(gradient))[()] * (min(np.abs(arguments[at]).max(initial=0), 1) or 1)
        slopes = [(moved(at, step * way) - moved(at, -step * way)) / (2 * step) for step in (1e-5, 1e-7)]
        room = tolerance * (np.linalg.norm(gradient * way) + 1e-2)
        assert min(abs(inner(way, gradient) - each) for each in slopes) <= room, (
            at,
            inner(way, gradient),
            slopes,
        )
    return gradients
