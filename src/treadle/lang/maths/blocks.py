"""Small steps that the maths functions share."""

from __future__ import annotations

from treadle.lang.intrinsics import bitcast
from treadle.lang.maths.formats import Format, Polynomial, Real, Signed, Truth


def horner(polynomial: Polynomial, x: Real) -> Real:
    total = polynomial[0]
    for coefficient in polynomial[1:]:
        total = total * x + coefficient
    return total


def odd_series(polynomial: Polynomial, x: Real) -> Real:
    """x + x**3 * P(x**2)."""
    square = x * x
    return x + x * (square * horner(polynomial, square))


def at_most(x: Real, limit: Real) -> Real:
    """Cheaper than `min`, since only `x` can be NaN."""
    return limit if x > limit else x


def clamp(x: Real, low: Real, high: Real) -> Real:
    return at_most(low if x < low else x, high)


def head_of(fmt: Format, x: Real) -> Real:
    """Its leading half, whose product with another such is exact."""
    return bitcast(bitcast(x, fmt.signed) & fmt.half_mask, fmt.real)


def nearest(fmt: Format, x: Real) -> tuple[Real, Signed]:
    """The integer nearest to x, as a float and as an integer, for |x| < 2**(fraction_bits - 1)."""
    shifted = x + fmt.rounder
    return shifted - fmt.rounder, bitcast(shifted, fmt.signed) - fmt.rounder_bits


def power_of_two(fmt: Format, exponent: Signed) -> Real:
    """2**exponent, which must be normal."""
    return bitcast((exponent + fmt.bias) << fmt.fraction_bits, fmt.real)


def scale(fmt: Format, x: Real, exponent: Signed) -> Real:
    """x * 2**exponent for x near 1, in two steps so that the result may overflow or be subnormal."""
    half = exponent >> 1
    return x * power_of_two(fmt, half) * power_of_two(fmt, exponent - half)


def magnitude_bits(fmt: Format, x: Real) -> Signed:
    return bitcast(x, fmt.signed) & fmt.magnitude_mask


def normalised(fmt: Format, magnitude: Signed) -> Signed:
    """The bits of a positive float, with a subnormal given a hidden bit and an exponent field below 1."""
    widened = bitcast(fmt.real(magnitude), fmt.signed) - fmt.subnormal_offset
    return widened if magnitude < fmt.hidden_bit else magnitude


def unpack(fmt: Format, magnitude: Signed) -> tuple[Signed, Signed]:
    """The biased exponent and the significand, hidden bit included, of a positive float's bits."""
    bits = normalised(fmt, magnitude)
    return bits >> fmt.fraction_bits, (bits & fmt.fraction_mask) | fmt.hidden_bit


def is_regular(fmt: Format, magnitude: Signed) -> Truth:
    """Whether these are the bits of a positive float other than zero, infinity and NaN."""
    return fmt.word(magnitude - 1) < fmt.word(fmt.infinity_bits - 1)
