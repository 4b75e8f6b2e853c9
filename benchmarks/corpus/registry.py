from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Sample(NamedTuple):
    function: Callable
    inputs: Callable
    small: int
    large: int
    """The sizes for a test and for a benchmark."""

    def arguments(self, size):
        return self.inputs(np.random.default_rng(0), size)


PROGRAMS = {}


def program(small, large, inputs):
    """Registers a function. `inputs` takes a random generator and a size, and gives its arguments."""

    def register(function):
        PROGRAMS[function.__name__] = Sample(function, inputs, small, large)
        return function

    return register


def singles(rng, *shape):
    return rng.random(shape, np.float32) - np.float32(0.5)


def dominant(rng, n):
    """A symmetric matrix whose diagonal outweighs the rest, so that it is positive definite."""
    a = rng.random((n, n))
    return a + a.T + 2 * n * np.eye(n)
