"""Logarithms."""

from __future__ import annotations

import numpy as np

from treadle.lang.intrinsics import bitcast
from treadle.lang.maths.blocks import horner, is_regular, normalised, power_of_two
from treadle.lang.maths.formats import Format, Real, Signed


def _reduce_bits(fmt: Format, bits: Signed) -> tuple[Signed, Real]:
    """k and f such that these are the bits of 2**k * (1 + f), with sqrt(1/2) <= 1 + f < sqrt(2)."""
    # This sum carries into the exponent exactly when the significand is at least sqrt(2).
    carried = bits + (fmt.one_bits - fmt.sqrt_half_bits)
    significand = bitcast((carried & fmt.fraction_mask) + fmt.sqrt_half_bits, fmt.real)
    return (carried >> fmt.fraction_bits) - fmt.bias, significand - 1.0


def _as_real(fmt: Format, exponent: Signed) -> Real:
    # Most vector units convert only 32-bit integers.
    return fmt.real(np.int32(exponent))


def reduce(fmt: Format, x: Real) -> tuple[Real, Real]:
    """k and f such that a positive x is 2**k * (1 + f), with sqrt(1/2) <= 1 + f < sqrt(2)."""
    k, f = _reduce_bits(fmt, normalised(fmt, bitcast(x, fmt.signed)))
    return _as_real(fmt, k), f


def _tail(fmt: Format, f: Real) -> Real:
    """log(1 + f) - f."""
    if fmt.is_double:
        # A polynomial in f would need 21 terms. log(1 + f) = 2 * atanh(s), and 2 * s = f - s * f.
        s = f / (2.0 + f)
        square = s * s
        return s * (2.0 * square * horner(fmt.log, square) - f)
    return f * f * horner(fmt.log, f)


def _with_limits(fmt: Format, x: Real, logarithm: Real) -> Real:
    limit = -fmt.infinity if x == 0.0 else fmt.nan if x < 0.0 else x
    return logarithm if is_regular(fmt, bitcast(x, fmt.signed)) else limit


def log(fmt: Format, x: Real) -> Real:
    k, f = reduce(fmt, x)
    return _with_limits(fmt, x, k * fmt.ln2.whole + (f + _tail(fmt, f)))


def log2(fmt: Format, x: Real) -> Real:
    k, f = reduce(fmt, x)
    return _with_limits(fmt, x, k + (f + _tail(fmt, f)) * fmt.log2_e)


def log10(fmt: Format, x: Real) -> Real:
    k, f = reduce(fmt, x)
    small = k * fmt.log10_2.low + (f + _tail(fmt, f)) * fmt.log10_e
    return _with_limits(fmt, x, k * fmt.log10_2.high + small)


def log1p(fmt: Format, x: Real) -> Real:
    total = 1.0 + x
    k, f = _reduce_bits(fmt, bitcast(total, fmt.signed))
    # What the sum rounded away goes back into f. It is zero long before 2**-k could be subnormal.
    lost = x - (total - 1.0)
    f = f + lost * power_of_two(fmt, -min(k, fmt.width))
    logarithm = _as_real(fmt, k) * fmt.ln2.whole + (f + _tail(fmt, f))
    return x if x == 0.0 else _with_limits(fmt, total, logarithm)
