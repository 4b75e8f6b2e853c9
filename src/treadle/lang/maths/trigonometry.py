"""Circular functions and their inverses.

The reduction by multiples of pi/2 is accurate up to 1e5 for `f32` and 6e9 for `f64`. Beyond that, its error
is about the spacing of floats at the argument.
"""

from __future__ import annotations

import numpy as np

from treadle.lang.intrinsics import bitcast
from treadle.lang.maths.blocks import horner, nearest, odd_series
from treadle.lang.maths.formats import Format, Real, Signed


def _reduce(fmt: Format, x: Real) -> tuple[Signed, Real]:
    """k and r such that x = k * pi/2 + r and |r| is at most about pi/4."""
    multiple, k = nearest(fmt, x * fmt.two_over_pi)
    r = x
    for piece in fmt.half_pi_pieces:
        r = r - multiple * piece
    return k, r


def _reduce_closely(fmt: Format, x: Real) -> tuple[Signed, Real]:
    """As `_reduce`, but r is rounded once, not three times. The tangent magnifies its error."""
    multiple, k = nearest(fmt, x * fmt.two_over_pi)
    r = x
    for piece in fmt.half_pi_leading:
        r = r - multiple * piece
    excess = multiple * fmt.half_pi_last
    for piece in fmt.half_pi_middle:
        step = multiple * piece
        rounded = r - step
        excess = excess + (step - (r - rounded))
        r = rounded
    return k, r - excess


def _sine_and_cosine(fmt: Format, r: Real) -> tuple[Real, Real]:
    # Only a huge argument reduces to more than 1. Its results must still be bounded.
    r = fmt.one if abs(r) > 1.0 else r
    square = r * r
    return odd_series(fmt.sin, r), 1.0 + square * horner(fmt.cos, square)


def _sine_in_quadrant(fmt: Format, k: Signed, r: Real) -> Real:
    sine, cosine = _sine_and_cosine(fmt, r)
    value = sine if (k & 1) == 0 else cosine
    return bitcast(bitcast(value, fmt.signed) ^ ((k & 2) << (fmt.width - 2)), fmt.real)


def sin(fmt: Format, x: Real) -> Real:
    k, r = _reduce(fmt, x)
    return x if x == 0.0 else _sine_in_quadrant(fmt, k, r)


def cos(fmt: Format, x: Real) -> Real:
    k, r = _reduce(fmt, x)
    return _sine_in_quadrant(fmt, k + 1, r)


def tan(fmt: Format, x: Real) -> Real:
    k, r = _reduce_closely(fmt, x)
    sine, cosine = _sine_and_cosine(fmt, r)
    even = (k & 1) == 0
    return x if x == 0.0 else (sine if even else -cosine) / (cosine if even else sine)


def _complement(fmt: Format, angle: Real) -> Real:
    """pi/2 - angle."""
    return fmt.half_pi.high - (angle - fmt.half_pi.low)


def _supplement(fmt: Format, angle: Real) -> Real:
    """pi - angle."""
    return 2.0 * fmt.half_pi.high - (angle - 2.0 * fmt.half_pi.low)


def _small_arc(fmt: Format, size: Real) -> Real:
    """asin(size) up to 1/2, and above that acos(size) / 2, which is asin(sqrt((1 - size) / 2))."""
    square = 0.5 - 0.5 * size if size > 0.5 else size * size
    sine = np.sqrt(square) if size > 0.5 else size
    return sine + sine * (square * horner(fmt.asin, square))


def asin(fmt: Format, x: Real) -> Real:
    arc = _small_arc(fmt, abs(x))
    return np.copysign(_complement(fmt, arc + arc) if abs(x) > 0.5 else arc, x)


def acos(fmt: Format, x: Real) -> Real:
    arc = _small_arc(fmt, abs(x))
    outer = _supplement(fmt, arc + arc) if x < 0.0 else arc + arc
    return outer if abs(x) > 0.5 else _complement(fmt, np.copysign(arc, x))


def atan(fmt: Format, x: Real) -> Real:
    size = abs(x)
    steep = size > 1.0
    arc = odd_series(fmt.atan, 1.0 / size if steep else size)
    return np.copysign(_complement(fmt, arc) if steep else arc, x)


def atan2(fmt: Format, y: Real, x: Real) -> Real:
    steep = abs(y) > abs(x)
    small = abs(x) if steep else abs(y)
    large = abs(y) if steep else abs(x)
    # Two zeros or two infinities have an angle, though they have no quotient.
    slope = (fmt.zero if large == 0.0 else fmt.one) if small == large else small / large
    arc = odd_series(fmt.atan, slope)
    leftward = bitcast(x, fmt.signed) < 0
    near_vertical = _complement(fmt, -arc if leftward else arc)
    near_horizontal = _supplement(fmt, arc) if leftward else arc
    return np.copysign(near_vertical if steep else near_horizontal, y)
