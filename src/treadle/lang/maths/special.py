"""erfc, gamma and lgamma. As in `power.py`, what goes into an exponent is carried as a head and a tail."""

from __future__ import annotations

import numpy as np

from treadle.lang.maths.blocks import at_most, head_of, horner, odd_series, power_of_two
from treadle.lang.maths.formats import Format, Real
from treadle.lang.maths.logarithm import log
from treadle.lang.maths.power import wide_exp2, wide_log2


def _times_log2_e(fmt: Format, x: Real) -> tuple[Real, Real]:
    head, factor = head_of(fmt, x), fmt.log2_e_halves
    return head * factor.high, head * factor.low + (x - head) * factor.whole


def _sum(a: Real, b: Real) -> tuple[Real, Real]:
    """The rounded sum, and exactly what the rounding lost."""
    total = a + b
    moved = total - a
    return total, (a - (total - moved)) + (b - moved)


def erfc(fmt: Format, x: Real) -> Real:
    size = at_most(abs(x), fmt.erfc_saturation)
    top = head_of(fmt, size)
    head, tail = _times_log2_e(fmt, top * top)
    decay = wide_exp2(fmt, -head, -(tail + (size - top) * (size + top) * fmt.log2_e))
    excess = horner(fmt.erfc, (size - fmt.erfc_centre) / (size + fmt.erfc_centre))
    divisor, lost = _sum(fmt.one, 2.0 * size)
    value = decay * ((1.0 + (excess - lost / divisor)) / divisor)
    return 2.0 - value if x < 0.0 else fmt.one if x == 0.0 else value


def _stirling(fmt: Format, x: Real, shift: Real) -> tuple[Real, Real]:
    """log2(gamma(x) * x**(shift + 0.5)), for an x of at least 1."""
    log_head, log_tail = wide_log2(fmt, x)
    top = head_of(fmt, x + shift)
    linear, linear_tail = _times_log2_e(fmt, x)
    head, lost = _sum(top * log_head, -linear)
    head, lost_again = _sum(head, fmt.log2_root_two_pi.high)
    tail = ((x - top) + shift) * log_head + (x + shift) * log_tail - linear_tail
    small = (lost + lost_again) + fmt.log2_root_two_pi.low
    return head, tail + (small + horner(fmt.stirling, 1.0 / x) / x)


def _sine_over_pi(fmt: Format, x: Real) -> Real:
    """sin(pi * x) / pi."""
    whole = np.rint(x)
    sine = odd_series(fmt.sin_pi, x - whole)
    return sine if np.floor(0.5 * whole) == 0.5 * whole else -sine


def gamma(fmt: Format, x: Real) -> Real:
    """Below zero, gamma(x) is pi / (sin(pi * x) * gamma(1 - x))."""
    size, is_negative = at_most(abs(x), fmt.gamma_saturation), x < 0.0
    head, tail = _stirling(fmt, max(size, fmt.one), fmt.real(0.5 if is_negative else -0.5))
    # A small sine may lift into the normal range what would have underflowed before the division.
    lift = fmt.width if is_negative and size > 20.0 else 0
    is_huge = head > fmt.exp2_saturation + fmt.real(lift)
    head = fmt.exp2_saturation + fmt.real(lift) if is_huge else head
    head, tail = (fmt.real(lift) - head, -tail) if is_negative else (head, tail)
    large = wide_exp2(fmt, head, fmt.zero if is_huge else tail)
    inverse, sine = 1.0 + size * horner(fmt.gamma, size), _sine_over_pi(fmt, x)
    reflected = (inverse if size < 1.0 else large) / sine * power_of_two(fmt, fmt.signed(-lift))
    direct = 1.0 / (x * inverse) if size < 1.0 else large
    return (fmt.nan if x == np.floor(x) else reflected) if is_negative else x if x != x else direct


def lgamma(fmt: Format, x: Real) -> Real:
    size = abs(x)
    near_one = size if size < 0.5 else size - 1.0
    low = near_one * horner(fmt.lgamma_one, near_one)
    middle = (size - 2.0) * horner(fmt.lgamma_two, size - 2.0)
    head, tail = _stirling(fmt, max(size, fmt.one), fmt.real(-0.5))
    logarithm = log(fmt, size)
    high = size * (logarithm - 1.0) if size * fmt.epsilon > 1.0 else (head + tail) * fmt.ln2.whole
    value = (low if size < 1.5 else middle if size < 3.0 else high) - (logarithm if size < 0.5 else fmt.zero)
    # The logarithm of the size cancels where it is small, which spares a product that would underflow.
    reflected = -log(fmt, abs(_sine_over_pi(fmt, x))) - (low if size < 0.5 else value + logarithm)
    return (fmt.infinity if x == np.floor(x) else reflected) if x < 0.0 else value + 0.0
