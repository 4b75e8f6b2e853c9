"""The exponential, and the functions that are built on it."""

from __future__ import annotations

import numpy as np

from treadle.lang.maths.blocks import at_most, clamp, horner, nearest, odd_series, power_of_two, scale
from treadle.lang.maths.formats import Format, Real, Signed


def _reduce(fmt: Format, x: Real) -> tuple[Signed, Real]:
    """k and r such that x = k * ln(2) + r and |r| <= ln(2) / 2."""
    multiple, k = nearest(fmt, x * fmt.log2_e)
    return k, (x - multiple * fmt.ln2.high) - multiple * fmt.ln2.low


def _reduced_expm1(fmt: Format, r: Real) -> Real:
    return r + r * r * horner(fmt.exp, r)


def exp(fmt: Format, x: Real) -> Real:
    k, r = _reduce(fmt, clamp(x, fmt.exp_underflow, fmt.exp_overflow))
    return scale(fmt, 1.0 + _reduced_expm1(fmt, r), k)


def expm1(fmt: Format, x: Real) -> Real:
    k, r = _reduce(fmt, clamp(x, fmt.expm1_saturation, fmt.exp_overflow))
    # Half the result comes first, because 2**k can overflow when the result does not.
    half_power = power_of_two(fmt, k - 1)
    half = half_power * _reduced_expm1(fmt, r) + (half_power - 0.5)
    return x if abs(x) < 0.25 * fmt.epsilon else half + half


def _hyperbolic_parts(fmt: Format, x: Real) -> tuple[Real, Real, Real, Real]:
    """With |x| = a + r and a = k * ln(2): sinh(a) / 2, cosh(a) / 2, sinh(r) and cosh(r) - 1.

    The addition formulas then need no division. The halving postpones overflow to the last step.
    """
    k, r = _reduce(fmt, at_most(abs(x), fmt.cosh_overflow))
    rising = power_of_two(fmt, k - 2)
    falling = power_of_two(fmt, -2 - min(k, fmt.fraction_bits))
    square = r * r
    return rising - falling, rising + falling, odd_series(fmt.sinh, r), square * horner(fmt.cosh, square)


def sinh(fmt: Format, x: Real) -> Real:
    sinh_a, cosh_a, sinh_r, cosh_r_tail = _hyperbolic_parts(fmt, x)
    half = sinh_a + (cosh_a * sinh_r + sinh_a * cosh_r_tail)
    return x if abs(x) < fmt.epsilon else np.copysign(half + half, x)


def cosh(fmt: Format, x: Real) -> Real:
    sinh_a, cosh_a, sinh_r, cosh_r_tail = _hyperbolic_parts(fmt, x)
    half = cosh_a + (sinh_a * sinh_r + cosh_a * cosh_r_tail)
    return half + half


def tanh(fmt: Format, x: Real) -> Real:
    k, r = _reduce(fmt, at_most(2.0 * abs(x), -fmt.expm1_saturation))
    power = power_of_two(fmt, k)
    growth = power * _reduced_expm1(fmt, r) + (power - 1.0)
    return np.copysign(growth / (growth + 2.0), x)


def erf(fmt: Format, x: Real) -> Real:
    size = at_most(abs(x), fmt.erf_saturation)
    near = size * horner(fmt.erf_near, size * size)
    log2_erfc = horner(fmt.erf_far, size - 1.0)
    whole, k = nearest(fmt, log2_erfc)
    r = log2_erfc - whole
    far = 1.0 - (1.0 + r * horner(fmt.exp2, r)) * power_of_two(fmt, k)
    return np.copysign(near if size < 1.0 else far, x)
