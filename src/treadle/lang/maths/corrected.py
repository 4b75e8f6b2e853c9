"""Correctly rounded division and square root from the hardware's estimates, where `fma` rounds once.

The estimate's remainder says how far off it is, but for an error of a few units in that distance's own last
place. So the true result lies between the estimate moved a little less and moved a little more. If those two
round alike, that is the answer, whichever estimate the hardware gave. They do for all but a few operands in
a million. For those, and for operands of an extreme size, `soft` decides.
"""

from __future__ import annotations

from treadle.lang.intrinsics import approximate_divide, approximate_sqrt, bitcast, fma
from treadle.lang.maths import soft
from treadle.lang.maths.formats import Format, Real, Truth

_MARGIN = 32
"""In units of the last place. WGSL allows a quotient an error of 2.5, and an inverse root one of 2."""


def _is_extreme(fmt: Format, x: Real, power: int) -> Truth:
    """Whether its size is outside `2**-power` to `2**power`."""
    lowest = fmt.word(fmt.bias - power << fmt.fraction_bits + 1)
    return (bitcast(x, fmt.word) << 1) - lowest >= fmt.word(2 * power << fmt.fraction_bits + 1)


def _moved(fmt: Format, estimate: Real, distance: Real, share: float) -> tuple[Real, Truth]:
    """Gives the estimate plus a share of the distance, and whether its rounding is in doubt."""
    less = fma(distance, share * (1 - _MARGIN * fmt.epsilon), estimate)
    more = fma(distance, share * (1 + _MARGIN * fmt.epsilon), estimate)
    return less, bitcast(less, fmt.word) != bitcast(more, fmt.word)


def corrected_div(fmt: Format, x: Real, y: Real) -> Real:
    reciprocal = approximate_divide(fmt.one, y)
    estimate = x * reciprocal
    quotient, is_doubtful = _moved(fmt, estimate, fma(estimate, y, -x) * reciprocal, -1.0)
    # Within these sizes nothing overflows, and what underflows is too small to matter.
    power = fmt.bias // 2 - fmt.fraction_bits
    is_doubtful |= _is_extreme(fmt, x, power) | _is_extreme(fmt, y, power)
    return soft.div(fmt, x, y) if is_doubtful else quotient


def corrected_sqrt(fmt: Format, x: Real) -> Real:
    inverse = approximate_divide(fmt.one, approximate_sqrt(x))
    estimate = x * inverse
    root, is_doubtful = _moved(fmt, estimate, fma(estimate, estimate, -x) * inverse, -0.5)
    lowest = fmt.word(2 * fmt.fraction_bits << fmt.fraction_bits)
    is_doubtful |= bitcast(x, fmt.word) - lowest >= fmt.word(fmt.infinity_bits - fmt.hidden_bit) - lowest
    return soft.sqrt(fmt, x) if is_doubtful else root
