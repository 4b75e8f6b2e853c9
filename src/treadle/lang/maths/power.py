"""pow, hypot, cube roots and powers of integers.

pow magnifies the error of its logarithm by as much as the largest exponent, so it carries values as a short
head, whose products are exact, plus a tail. A result that a float can hold comes out exactly.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.lang.intrinsics import bitcast
from treadle.lang.maths.blocks import clamp, head_of, horner, is_regular, magnitude_bits, nearest, scale
from treadle.lang.maths.formats import Format, Real
from treadle.lang.maths.logarithm import reduce


def wide_log2(fmt: Format, x: Real) -> tuple[Real, Real]:
    """log2(x) as a head and a tail, from log(1 + f) = 2 * atanh(s) with s = f / (2 + f)."""
    k, f = reduce(fmt, x)
    reciprocal = 1.0 / (2.0 + f)
    s = f * reciprocal
    s_head = bitcast((bitcast(s, fmt.signed) + fmt.third_rounding) & fmt.third_mask, fmt.real)
    f_head = head_of(fmt, f)
    s_tail = (((f - 2.0 * s_head) - s_head * f_head) - s_head * (f - f_head)) * reciprocal

    # 3 * atanh(s) = 3 * s + s**3 + ..., and both of those terms are exact for the head of s.
    square = s * s
    head_square = s_head * s_head
    linear = 3.0 * s_head
    cubic = head_square * s_head
    rest = s_tail * (3.0 + (square + s * s_head + head_square))
    rest = rest + square * square * s * horner(fmt.pow, square)
    series_head = head_of(fmt, linear + cubic + rest)
    series_tail = ((linear - series_head) + cubic) + rest

    exact = series_head * fmt.pow_factor.high
    inexact = series_head * fmt.pow_factor.low + series_tail * fmt.pow_factor.whole
    head = head_of(fmt, k + exact + inexact)
    return head, ((k - head) + exact) + inexact


def wide_exp2(fmt: Format, head: Real, tail: Real) -> Real:
    """2**(head + tail), with an error before the last rounding of less than half an ulp."""
    whole, k = nearest(fmt, head + tail)
    fraction = head - whole
    fraction_head = head_of(fmt, fraction + tail)
    fraction_tail = (fraction - fraction_head) + tail
    r_head = fraction_head * fmt.ln2_halves.high
    r_tail = fraction_head * fmt.ln2_halves.low + fraction_tail * fmt.ln2_halves.whole
    r = r_head + r_tail
    leading = 1.0 + r_head
    trailing = (((1.0 - leading) + r_head) + r_tail) + r * r * horner(fmt.exp, r)
    return scale(fmt, leading + trailing, k)


def _positive_pow(fmt: Format, x: Real, y: Real) -> Real:
    """x**y for a finite x above zero."""
    log_head, log_tail = wide_log2(fmt, x)
    y = clamp(y, -fmt.pow_saturation, fmt.pow_saturation)
    y_head = head_of(fmt, y)
    head = y_head * log_head
    tail = (y - y_head) * log_head + y * log_tail
    saturated = abs(head) > fmt.exp2_saturation
    head = np.copysign(fmt.exp2_saturation, head) if saturated else head
    return wide_exp2(fmt, head, fmt.zero if saturated else tail)


def pow(fmt: Format, x: Real, y: Real) -> Real:
    regular = is_regular(fmt, magnitude_bits(fmt, x))
    limit = fmt.infinity if (x == 0.0) == (y < 0.0) else fmt.zero
    size = _positive_pow(fmt, abs(x), y) if regular else limit

    integral = np.floor(y) == y
    odd = integral and np.floor(0.5 * y) != 0.5 * y
    undefined = np.isnan(x) or np.isnan(y) or (regular and x < 0.0 and not integral)
    value = fmt.nan if undefined else np.copysign(size, x) if odd else size
    return fmt.one if y == 0.0 or x == 1.0 else value


def hypot(fmt: Format, x: Real, y: Real) -> Real:
    # Scaling the larger side to about 1 keeps every square that matters normal and finite.
    x_bits, y_bits = magnitude_bits(fmt, x), magnitude_bits(fmt, y)
    exponent = max(x_bits, y_bits) & fmt.infinity_bits
    exponent = min(max(exponent, fmt.hidden_bit), 2 * fmt.one_bits - fmt.hidden_bit)
    shrink = bitcast(2 * fmt.one_bits - exponent, fmt.real)
    a, b = x * shrink, y * shrink
    length = np.sqrt(a * a + b * b) * bitcast(exponent, fmt.real)
    return fmt.infinity if x_bits == fmt.infinity_bits or y_bits == fmt.infinity_bits else length


def integer_power(base: Any, exponent: Any) -> Any:
    """Raises to a power by squaring. The exponent must not be negative."""
    result = base * 0 + 1
    while exponent != 0:
        if exponent & 1:
            result *= base
        base *= base
        exponent >>= 1
    return result


def cube_root(x: Any) -> Any:
    size = np.fabs(x)
    rough = size ** (1 / 3)
    # The exponent is rounded, and one step of Newton's method makes up for it.
    root = rough - (rough - size / (rough * rough)) / 3
    return np.copysign(np.where(np.isnan(root), size, root), x)
