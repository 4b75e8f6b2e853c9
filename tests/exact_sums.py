"""The meaning of an exact scatter, in rational arithmetic."""

import math
from collections import defaultdict
from fractions import Fraction

import numpy as np


def exact_sum(numbers, dtype):
    numbers, info = [float(each) for each in numbers], np.finfo(dtype)
    if special := [each for each in numbers if not math.isfinite(each)]:
        return dtype(sum(special))
    total = sum(map(Fraction, numbers))
    if not total:
        return dtype(-0.0 if all(math.copysign(1, each) < 0 for each in numbers) else 0.0)
    exponent = max(total.numerator.bit_length() - total.denominator.bit_length(), info.minexp) - info.nmant
    with np.errstate(over="ignore"):
        size = np.ldexp(dtype(round(abs(total) / Fraction(2) ** exponent)), exponent)
    return -size if total < 0 else size


def exact_scatter(old, keys, terms):
    made, met = old.copy(), defaultdict(list)
    for key, term in zip(keys.tolist(), terms.tolist(), strict=True):
        met[key].append(term)
    for key, own in met.items():
        made[key] = exact_sum([old[key], *own], old.dtype.type)
    return made


def same_bits(ours, theirs):
    """But for those of a NaN."""
    np.testing.assert_array_equal(ours, theirs, strict=True)
    np.testing.assert_array_equal(np.signbit(ours) & (ours == 0), np.signbit(theirs) & (theirs == 0))
