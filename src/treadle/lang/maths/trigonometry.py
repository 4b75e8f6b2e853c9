"""Circular functions and their inverses.

An angle is reduced by multiples of pi/2 in floats up to 1e5 for `f32` and 6e9 for `f64`, and beyond that in
integers, by Payne and Hanek's method. The compiler puts the second way under a branch.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.lang.intrinsics import bitcast
from treadle.lang.maths.blocks import head_of, horner, magnitude_bits, nearest, odd_series
from treadle.lang.maths.formats import Format, Real, Signed, Word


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


def _high_product(fmt: Format, a: Word, b: Word) -> Word:
    """The upper word of a product."""
    half = fmt.width // 2
    mask = (1 << half) - 1
    middle = (a >> half) * (b & mask) + ((a & mask) * (b & mask) >> half)
    crossed = (a & mask) * (b >> half) + (middle & mask)
    return (a >> half) * (b >> half) + (middle >> half) + (crossed >> half)


def _word_of_two_over_pi(fmt: Format, start: Signed, ahead: int) -> Word:
    """The word that begins `ahead` words after a bit."""
    index, shift = start >> (6 if fmt.is_double else 5), fmt.word(start & fmt.width - 1)
    first, second = fmt.word(0), fmt.word(0)
    for at, word in enumerate(fmt.two_over_pi_words):
        first, second = word if index == at - ahead else first, word if index == at - ahead - 1 else second
    return first << shift | second >> 1 >> fmt.width - 1 - shift


def _reduce_far(fmt: Format, x: Real) -> tuple[Signed, Real]:
    """As `_reduce`, for a huge x. Of 2/pi it takes only the bits that leave less than a turn."""
    bits, half = magnitude_bits(fmt, x), fmt.width // 2
    significand = fmt.word(bits & fmt.fraction_mask | fmt.hidden_bit)
    start = (bits >> fmt.fraction_bits) + (fmt.width - 2 - fmt.bias - fmt.fraction_bits)
    middle = _word_of_two_over_pi(fmt, start, 1)
    carried = _high_product(fmt, significand, _word_of_two_over_pi(fmt, start, 2))
    low = significand * middle + carried
    high = significand * _word_of_two_over_pi(fmt, start, 0) + _high_product(fmt, significand, middle)
    high += fmt.word(low < carried)
    # The top two bits count quarter turns. A fraction above a half is measured back from the next one.
    is_past = high >> fmt.width - 3 & 1
    k, flip = fmt.signed((high >> fmt.width - 2) + is_past), fmt.word(0) - is_past
    high, low = (high << 2 | low >> fmt.width - 2) ^ flip, low << 2 ^ flip
    mask, unit = (1 << half) - 1, 2.0**-half
    a, b = fmt.real(np.uint32(high >> half)) * unit, fmt.real(np.uint32(high & mask)) * unit**2
    c, d = fmt.real(np.uint32(low >> half)) * unit**3, fmt.real(np.uint32(low & mask)) * unit**4
    top, quarter = head_of(fmt, a + b + c + d), fmt.half_pi_halves
    r = top * quarter.high + (top * quarter.low + (a - top + b + c + d) * quarter.whole)
    return -k if x < 0.0 else k, (-r if (is_past != 0) != (x < 0.0) else r) + (x - x)


def _sine_and_cosine(fmt: Format, r: Real) -> tuple[Real, Real]:
    # With `math="fast"` a huge argument may reduce to more than 1. Its results must still be bounded.
    r = fmt.one if abs(r) > 1.0 else r
    square = r * r
    return odd_series(fmt.sin, r), 1.0 + square * horner(fmt.cos, square)


def _sine_in_quadrant(fmt: Format, k: Signed, r: Real) -> Real:
    sine, cosine = _sine_and_cosine(fmt, r)
    value = sine if (k & 1) == 0 else cosine
    return bitcast(bitcast(value, fmt.signed) ^ ((k & 2) << (fmt.width - 2)), fmt.real)


def _sine(fmt: Format, x: Real, reduce: Any) -> Real:
    k, r = reduce(fmt, x)
    return x if x == 0.0 else _sine_in_quadrant(fmt, k, r)


def _cosine(fmt: Format, x: Real, reduce: Any) -> Real:
    k, r = reduce(fmt, x)
    return _sine_in_quadrant(fmt, k + 1, r)


def _tangent(fmt: Format, x: Real, reduce: Any) -> Real:
    k, r = reduce(fmt, x)
    sine, cosine = _sine_and_cosine(fmt, r)
    even = (k & 1) == 0
    return x if x == 0.0 else (sine if even else -cosine) / (cosine if even else sine)


def sin(fmt: Format, x: Real) -> Real:
    return _sine(fmt, x, _reduce_far) if abs(x) > fmt.far_angle else _sine(fmt, x, _reduce)


def cos(fmt: Format, x: Real) -> Real:
    return _cosine(fmt, x, _reduce_far) if abs(x) > fmt.far_angle else _cosine(fmt, x, _reduce)


def tan(fmt: Format, x: Real) -> Real:
    return _tangent(fmt, x, _reduce_far) if abs(x) > fmt.far_angle else _tangent(fmt, x, _reduce_closely)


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
