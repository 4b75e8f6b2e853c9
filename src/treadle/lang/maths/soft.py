"""Correctly rounded division, square root and fused multiply-add, for hardware that lacks them.

Division and square root start from the hardware's estimate. Its remainder is small, so the low word of the
integer product gives it exactly, and the result does not depend on which estimate the hardware gave.
"""

from __future__ import annotations

import numpy as np

from treadle.lang.intrinsics import approximate_divide, approximate_sqrt, bitcast, clz
from treadle.lang.maths.blocks import is_regular, magnitude_bits, nearest, unpack
from treadle.lang.maths.formats import Format, Real, Signed, Truth, Word


def _shift_sticky(fmt: Format, value: Word, count: Word) -> Word:
    """A right shift that sets the lowest bit if it drops anything."""
    kept = value >> count
    return kept | fmt.word((kept << count) != value)


def _round(fmt: Format, exponent: Signed, significand: Word) -> Signed:
    """The bits nearest to a significand that ends in a guard bit and a sticky bit. Ties go to even."""
    field = max(exponent, 1)
    aligned = _shift_sticky(fmt, significand, fmt.word(min(field - exponent, fmt.width - 1)))
    rounded = (aligned + 1 + ((aligned >> 2) & 1)) >> 2
    # The hidden bit adds one to the exponent field, and so does a carry out of the rounding.
    bits = ((field - 1) << fmt.fraction_bits) + fmt.signed(rounded)
    return fmt.infinity_bits if exponent > 2 * fmt.bias else bits


def _as_real(fmt: Format, significand: Signed) -> Real:
    """The float in [1, 2) with this significand."""
    return bitcast(significand + (fmt.one_bits - fmt.hidden_bit), fmt.real)


def _as_significand(fmt: Format, estimate: Real) -> Signed:
    """The inverse of `_as_real`, and close to it just outside [1, 2)."""
    return bitcast(estimate, fmt.signed) - (fmt.one_bits - fmt.hidden_bit)


def div(fmt: Format, x: Real, y: Real) -> Real:
    x_bits, y_bits = magnitude_bits(fmt, x), magnitude_bits(fmt, y)
    x_exponent, dividend = unpack(fmt, x_bits)
    y_exponent, divisor = unpack(fmt, y_bits)
    doubling = fmt.signed(dividend < divisor)

    # The quotient is dividend * 2**(doubling + fraction_bits + 1) / divisor, which ends in a guard bit.
    reciprocal = approximate_divide(fmt.one, fmt.real(divisor))
    estimate = _as_significand(fmt, fmt.real(dividend) * reciprocal) + (doubling << fmt.fraction_bits)
    quotient = estimate << 1
    remainder = ((dividend << doubling) << (fmt.fraction_bits + 1)) - quotient * divisor
    _, correction = nearest(fmt, fmt.real(remainder) * reciprocal)
    remainder = remainder - correction * divisor
    quotient = quotient + correction + (remainder >> (fmt.width - 1))

    exponent = x_exponent - y_exponent - doubling + fmt.bias
    bits = _round(fmt, exponent, fmt.word(quotient << 1) | fmt.word(remainder != 0))

    undefined = x_bits == y_bits or max(x_bits, y_bits) > fmt.infinity_bits
    limit = fmt.nan_bits if undefined else fmt.infinity_bits if x_bits > y_bits else fmt.signed(0)
    bits = bits if is_regular(fmt, x_bits) and is_regular(fmt, y_bits) else limit
    sign = (bitcast(x, fmt.signed) ^ bitcast(y, fmt.signed)) & fmt.sign_bit
    return bitcast(bits | sign, fmt.real)


def sqrt(fmt: Format, x: Real) -> Real:
    x_bits = bitcast(x, fmt.signed)
    exponent, significand = unpack(fmt, x_bits)
    doubling = ~exponent & 1
    radicand = significand << doubling
    estimate = approximate_sqrt(_as_real(fmt, significand + (doubling << fmt.fraction_bits)))

    # One Newton step, rounded down, leaves the answer at root or root + 1.
    root = _as_significand(fmt, estimate)
    square = radicand << fmt.fraction_bits
    step = approximate_divide(fmt.real(square - root * root), estimate) * (0.5 * fmt.epsilon)
    _, correction = nearest(fmt, step - 0.5)
    root = root + correction
    root = root + fmt.signed(square - root * root > root)

    bits = (((exponent + (fmt.bias - 2)) >> 1) << fmt.fraction_bits) + root
    limit = fmt.nan if x_bits < 0 and x_bits != fmt.sign_bit else x
    return bitcast(bits, fmt.real) if is_regular(fmt, x_bits) else limit


def _wide_product(fmt: Format, a: Word, b: Word) -> tuple[Word, Word]:
    """The high and low words of a product. Neither factor may have its top bit set."""
    half = fmt.word(fmt.width // 2)
    mask = (fmt.word(1) << half) - 1
    lowest = (a & mask) * (b & mask)
    middle = (a >> half) * (b & mask) + (a & mask) * (b >> half)
    low = lowest + (middle << half)
    return (a >> half) * (b >> half) + (middle >> half) + fmt.word(low < lowest), low


def _wide_shift_sticky(fmt: Format, high: Word, low: Word, count: Word) -> tuple[Word, Word]:
    far = count >= fmt.width
    low = high | fmt.word(low != 0) if far else low
    high = fmt.word(0) if far else high
    count = min(count, 2 * fmt.width - 1) & (fmt.width - 1)
    return high >> count, (high << (fmt.width - count)) | _shift_sticky(fmt, low, count)


def _wide_negate_if(fmt: Format, negate: Truth, high: Word, low: Word) -> tuple[Word, Word]:
    return (~high + fmt.word(low == 0) if negate else high), (~low + 1 if negate else low)


def _wide_round(fmt: Format, exponent: Signed, high: Word, low: Word) -> Signed:
    """The bits nearest to a double word other than zero, whose top bit stands for this biased exponent."""
    short = high == 0
    exponent = exponent - fmt.width if short else exponent
    high, low = (low if short else high), (fmt.word(0) if short else low)
    zeros = fmt.word(clz(high | 1))
    top = (high << zeros) | (low >> (fmt.width - zeros)) | fmt.word((low << zeros) != 0)
    significand = _shift_sticky(fmt, top, fmt.word(fmt.width - fmt.fraction_bits - 3))
    return _round(fmt, exponent - fmt.signed(zeros), significand)


def _regular_fma(fmt: Format, x: Real, y: Real, z: Real) -> Real:
    x_exponent, x_significand = unpack(fmt, magnitude_bits(fmt, x))
    y_exponent, y_significand = unpack(fmt, magnitude_bits(fmt, y))
    z_exponent, z_significand = unpack(fmt, magnitude_bits(fmt, z))
    product_sign = (bitcast(x, fmt.signed) ^ bitcast(y, fmt.signed)) & fmt.sign_bit
    z_sign = bitcast(z, fmt.signed) & fmt.sign_bit

    # Both terms become double words in which 1.0 is the fourth bit from the top. That leaves room above
    # for the sum and its sign, and enough zeros below that terms which nearly cancel align exactly.
    product_high, product_low = _wide_product(
        fmt,
        fmt.word(x_significand << (fmt.width - fmt.fraction_bits - 2)),
        fmt.word(y_significand << (fmt.width - fmt.fraction_bits - 2)),
    )
    z_high = fmt.word(z_significand << (fmt.width - fmt.fraction_bits - 4))
    product_exponent = x_exponent + y_exponent - fmt.bias

    product_leads = product_exponent >= z_exponent
    lead_high = product_high if product_leads else z_high
    lead_low = product_low if product_leads else fmt.word(0)
    high, low = _wide_shift_sticky(
        fmt,
        z_high if product_leads else product_high,
        fmt.word(0) if product_leads else product_low,
        fmt.word(abs(product_exponent - z_exponent)),
    )
    high, low = _wide_negate_if(fmt, product_sign != z_sign, high, low)
    low = low + lead_low
    high = high + lead_high + fmt.word(low < lead_low)

    sign = (product_sign if product_leads else z_sign) ^ (fmt.signed(high) & fmt.sign_bit)
    high, low = _wide_negate_if(fmt, fmt.signed(high) < 0, high, low)
    bits = _wide_round(fmt, max(product_exponent, z_exponent) + 3, high, low)
    return fmt.zero if (high | low) == 0 else bitcast(bits | sign, fmt.real)


def fma(fmt: Format, x: Real, y: Real, z: Real) -> Real:
    z_bits = magnitude_bits(fmt, z)
    regular_product = is_regular(fmt, magnitude_bits(fmt, x)) and is_regular(fmt, magnitude_bits(fmt, y))
    # A regular product is finite and not zero, whatever it rounds to. Any other product is exact.
    value = _regular_fma(fmt, x, y, z) if is_regular(fmt, z_bits) else x * y if z_bits == 0 else z
    return value if regular_product else x * y + z


def rint(fmt: Format, x: Real) -> Real:
    """The nearest integer, and the even one of two."""
    whole = np.trunc(x)
    rest = abs(x - whole)
    is_odd = 2.0 * np.trunc(0.5 * whole) != whole
    return whole + (fmt.one if x > 0.0 else -fmt.one) if rest > 0.5 or (rest == 0.5 and is_odd) else whole
