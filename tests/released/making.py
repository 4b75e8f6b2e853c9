"""What cases are made with. Inputs come from integer arithmetic, so no library's version changes them."""

import math

import numpy as np

import treadle as td
from treadle import Array, Array2D

N = 203
"""Not a multiple of any vector's or workgroup's width."""


class Cases(dict):
    def __call__(self, case):
        """As a decorator, adds a case under its own name."""
        assert case.__name__ not in self
        self[case.__name__] = case
        return case


def words(seed, *shape):
    """SplitMix64."""
    z = (np.arange(math.prod(shape or [N]), dtype=np.uint64) + (seed << 32) + 1) * 0x9E3779B97F4A7C15
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    return (z ^ z >> 31).reshape(shape or N)


def integers(seed, *shape, low=-100, high=100, dtype=np.int32):
    return ((words(seed, *shape) % (high - low)).astype(np.int64) + low).astype(dtype)


def floats(seed, *shape, low=-4.0, high=4.0, dtype=np.float32):
    return ((words(seed, *shape) >> 11).astype(np.float64) / 2**53 * (high - low) + low).astype(dtype)


def magnitudes(seed, *shape, low, high, dtype):
    """Floats of either sign, whose binary exponents are spread evenly over `range(low, high)`."""
    signs = 2 * integers(seed + 1000, *shape, low=0, high=2) - 1
    exponents = integers(seed + 2000, *shape, low=low, high=high)
    return np.ldexp(signs * floats(seed, *shape, low=1.0, high=2.0, dtype=np.float64), exponents).astype(
        dtype
    )


def with_edges(x, y, edges):
    """The two arrays, continued so that they hold every pair of the edge cases."""
    edges = np.array(edges, x.dtype)
    return np.concatenate([x, edges.repeat(len(edges))]), np.concatenate([y, np.tile(edges, len(edges))])


def raised(call, *args):
    """The name of the failure that a call must end in."""
    try:
        call(*args)
    except (IndexError, AssertionError, ValueError, OverflowError, UnboundLocalError, TypeError) as error:
        return type(error).__name__
    return "nothing"


def tabulated(expressions, count, result, x, y):
    """For each of the `count` items of `expressions(x[i], y[i], i, len(x))`, an array of its values.

    Each iteration stores one element, so that one kernel serves every tier.
    """
    first, second = x.dtype.type, y.dtype.type

    def table(x, y, out):
        for row, i in td.grid(count, len(x)):
            for k, value in enumerate(expressions(x[i], y[i], i, len(x))):
                assert k < count
                if row == k:
                    out[row, i] = value

    table.__annotations__ = {"x": Array[first], "y": Array[second], "out": Array2D[result]}
    td.kernel(table)(x, y, out := np.zeros((count, len(x)), result))
    assert out[-1].any(), "there are fewer expressions than rows"
    return list(out)
