"""What the maths functions know about a float type. All of it is constant when a kernel compiles."""

from __future__ import annotations

import functools
import json
import math
from importlib.resources import files
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

# Kernel values: a float, a signed and an unsigned integer of the format's width, and a condition.
Real: TypeAlias = Any
Signed: TypeAlias = Any
Word: TypeAlias = Any
Truth: TypeAlias = Any
Polynomial: TypeAlias = tuple[Real, ...]
"""Coefficients in the order of Horner's rule."""


class Split:
    """A constant as `high + low`, and `whole`, the nearest single float."""

    def __init__(self, values: tuple[Real, ...]) -> None:
        self.high, self.low = values
        self.whole = self.high + self.low


class Format:
    """The constants of one float type. Each polynomial or split constant is an attribute too, by its name."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.is_double = dtype == np.float64
        self.real: Any = dtype.type
        self.signed: Any = np.int64 if self.is_double else np.int32
        self.word: Any = np.uint64 if self.is_double else np.uint32
        self._describe_bits(8 * dtype.itemsize, int(np.finfo(dtype).nmant))
        self._describe_ranges()
        self._load_coefficients(dtype.name)

    def _describe_bits(self, width: int, fraction_bits: int) -> None:
        self.width = width
        self.fraction_bits = fraction_bits
        self.bias = (1 << (width - fraction_bits - 2)) - 1
        self.hidden_bit = self.signed(1 << fraction_bits)
        self.fraction_mask = self.hidden_bit - 1
        self.magnitude_mask = self.signed((1 << (width - 1)) - 1)
        self.sign_bit = ~self.magnitude_mask
        self.one_bits = self.signed(self.bias << fraction_bits)
        self.infinity_bits = self.signed((2 * self.bias + 1) << fraction_bits)
        self.nan_bits = self.infinity_bits | (self.hidden_bit >> 1)
        self.sqrt_half_bits = self.real(math.sqrt(0.5)).view(self.signed)
        # A subnormal is its bits times 2**(1 - bias - fraction_bits).
        self.subnormal_offset = self.signed((self.bias + fraction_bits - 1) << fraction_bits)
        # Two floats cut to half the precision have an exact product. So have three cut to a third.
        precision = fraction_bits + 1
        self.half_mask = self.signed(-1 << (precision - precision // 2))
        self.third_mask = self.signed(-1 << (precision - precision // 3))
        self.third_rounding = -self.third_mask >> 1
        # Adding this leaves no bits for a fraction, so the sum's low bits are the nearest integer.
        self.rounder = self.real(1.5 * 2.0**fraction_bits)
        self.rounder_bits = self.rounder.view(self.signed)

    def _describe_ranges(self) -> None:
        real = self.real
        self.zero, self.one, self.infinity, self.nan = real(0), real(1), real(math.inf), real(math.nan)
        self.epsilon = real(2.0**-self.fraction_bits)
        # Past each of these a function has reached its limit, so its argument can be clamped.
        self.exp_overflow = real((self.bias + 1.25) * math.log(2))
        self.exp_underflow = real(-(self.bias + self.fraction_bits + 2) * math.log(2))
        self.expm1_saturation = real(-(self.fraction_bits + 4) * math.log(2))
        self.cosh_overflow = real((self.bias + 2.25) * math.log(2))
        self.erf_saturation = real(6 if self.is_double else 4)
        self.erfc_centre, self.erfc_saturation = map(real, (4, 27.5) if self.is_double else (2, 10.2))
        self.gamma_saturation = real(200 if self.is_double else 48)
        # Below this, the short pieces of pi/2 have exact products with their count.
        self.far_angle = real(6.7e9 if self.is_double else 1.029e5)
        self.exp2_saturation = real(self.bias + self.fraction_bits + 8)
        self.pow_saturation = real(2.0 ** (self.fraction_bits + 13))

    def _load_coefficients(self, dtype: str) -> None:
        """Reads what `tools/coefficients.py` has fitted. Highest powers and largest pieces come first."""
        tables = json.loads(files(__package__).joinpath("coefficients.json").read_bytes())[dtype]
        for name, values in (tables["polynomials"] | tables["splits"]).items():
            typed = tuple(map(self.real, values))
            setattr(self, name, Split(typed) if name in tables["splits"] and len(typed) == 2 else typed)
        finer = self.half_pi_finer
        self.half_pi_leading, self.half_pi_middle, self.half_pi_last = finer[:2], finer[2:-1], finer[-1]
        self.log2_e = self.real(math.log2(math.e))
        self.log10_e = self.real(math.log10(math.e))
        self.two_over_pi_words = tuple(map(self.word, tables["two_over_pi_words"]))
        self.two_over_pi = self.real(2 / math.pi)


@functools.cache
def format_of(dtype: np.dtype[Any]) -> Format:
    if dtype not in (np.float32, np.float64):
        raise TypeError(f"maths functions take f32 or f64, not {dtype}; cast the argument")
    return Format(dtype)
