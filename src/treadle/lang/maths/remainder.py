"""`%`, `//` and `fmod` on floats, with NumPy's bits."""

from __future__ import annotations

import numpy as np

from treadle.lang.intrinsics import approximate_divide
from treadle.lang.maths.blocks import is_regular, magnitude_bits, nearest, power_of_two, scale, unpack
from treadle.lang.maths.formats import Format, Real, Signed


def _shift_modulo(fmt: Format, value: Signed, count: Signed, divisor: Signed) -> Signed:
    """An integer smaller in size than the divisor and congruent to value * 2**count.

    The quotient must be short enough that its estimate is off by less than a half. The products wrap, but
    their difference fits.
    """
    estimate = approximate_divide(fmt.real(value), fmt.real(divisor)) * power_of_two(fmt, count)
    _, quotient = nearest(fmt, estimate)
    return (value << count) - quotient * divisor


def fmod(fmt: Format, x: Real, y: Real) -> Real:
    """The exact remainder of a division that truncates."""
    x_bits, y_bits = magnitude_bits(fmt, x), magnitude_bits(fmt, y)
    x_exponent, remainder = unpack(fmt, x_bits)
    y_exponent, divisor = unpack(fmt, y_bits)
    undefined = x_bits >= fmt.infinity_bits or not (is_regular(fmt, y_bits) or y_bits == fmt.infinity_bits)

    stride = fmt.signed(fmt.fraction_bits - 5)
    gap = fmt.signed(0) if undefined else max(x_exponent - y_exponent, 0)
    while gap > stride:
        remainder = _shift_modulo(fmt, remainder, stride, divisor)
        gap = gap - stride
    remainder = _shift_modulo(fmt, remainder, gap, divisor)
    remainder = remainder + divisor if remainder < 0 else remainder

    size = scale(fmt, fmt.real(remainder) * fmt.epsilon, y_exponent - fmt.bias)
    return fmt.nan if undefined else x if x_bits < y_bits else np.copysign(size, x)


def mod(fmt: Format, x: Real, y: Real) -> Real:
    remainder = fmod(fmt, x, y)
    floored = remainder + y if (remainder < 0.0) != (y < 0.0) else remainder
    return np.copysign(fmt.zero, y) if remainder == 0.0 else floored


def floordiv(fmt: Format, x: Real, y: Real) -> Real:
    remainder = fmod(fmt, x, y)
    quotient = (x if y == 0.0 else x - remainder) / y
    overshot = y != 0.0 and remainder != 0.0 and (remainder < 0.0) != (y < 0.0)
    quotient = quotient - 1.0 if overshot else quotient
    # The quotient is an integer but for its rounding errors.
    whole = np.floor(quotient)
    whole = whole + 1.0 if quotient - whole > 0.5 else whole
    return np.copysign(fmt.zero, x) * np.copysign(fmt.one, y) if quotient == 0.0 else whole
