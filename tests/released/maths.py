"""Treadle's own maths functions and random numbers."""

import math

import numpy as np

import treadle as td
from tests.released.making import Cases, floats, magnitudes, tabulated, with_edges, words
from treadle import f32, f64, u32

cases = Cases()


def exponentials(x, y, i, n):
    return math.exp(x), math.expm1(x), math.sinh(x), math.cosh(x), math.tanh(x), math.erf(x)


def logarithms(x, y, i, n):
    return (
        math.log(abs(x)),
        math.log1p(x),
        math.log2(abs(x)),
        math.log10(x),
        math.sqrt(x),
        math.log(abs(y), 3),
    )


def angles(x, y, i, n):
    return math.sin(x), math.cos(x), math.tan(x), math.asin(y), math.acos(y), math.atan(x), math.atan2(x, y)


def powers(x, y, i, n):
    return x**y, math.hypot(x, y), x**2, x**-3, abs(x) ** 0.5, abs(x) ** -1.5, math.cbrt(x), math.exp2(y)


def _add(expressions, count, lowest, highest):
    """The exponents keep every result, and what it is computed from, clear of the subnormal numbers."""
    for dtype in (f32, f64):

        def case(tier, dtype=dtype):
            wide = magnitudes(1, 1500, low=lowest, high=highest, dtype=dtype)
            x = np.concatenate([wide, floats(2, 500, dtype=dtype)])
            edges = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -3.0, math.inf, -math.inf, math.nan]
            y = floats(3, 2000, low=-1.5, high=1.5, dtype=dtype)
            return tabulated(expressions, count, dtype, *with_edges(x, y, edges))

        cases[f"{expressions.__name__}_{dtype.__name__}"] = case


_add(exponentials, 6, -20, 6)
_add(logarithms, 6, -30, 100)
_add(angles, 7, -20, 16)
_add(powers, 8, -20, 20)


@cases
def random_numbers(tier):
    def draws(seed, index, i, n):
        uniform, normal = td.random(seed, index, 3), td.random_normal(7, i)
        bits = td.bitcast(uniform, u32), td.bitcast(normal, u32)
        return td.random_u32(seed, index), td.random_u32(-5, i, seed), bits[0], bits[1]

    return tabulated(draws, 4, u32, words(1, 2000).astype(u32), words(2, 2000).astype(np.int32))
