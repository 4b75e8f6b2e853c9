"""Floats as long fixed-point numbers, and back, in integer arithmetic alone.

A number's unit is its type's least subnormal, and digit `p` counts units of `2 ** (p * digit_bits)`. Digits
are signed and may grow past their width, so that terms can be added in any order.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from treadle import ir

PLUS_INFINITY, MINUS_INFINITY = 1, 2
"""Flags of a number. A NaN sets both, as do two opposite infinities."""


class FixedPoint(NamedTuple):
    type: ir.ScalarType
    digit_bits: int

    @property
    def precision(self) -> int:
        return int(np.finfo(self.type.dtype).nmant) + 1

    @property
    def _highest_exponent(self) -> int:
        return (1 << self.type.bits - self.precision) - 1

    @property
    def places(self) -> int:
        """How many digits can hold a finite number's lowest bit."""
        return (self._highest_exponent - 2) // self.digit_bits + 1

    def constant(self, bits: int) -> ir.Value:
        return ir.const(self.word, bits)

    @property
    def word(self) -> ir.ScalarType:
        return ir.U32 if self.type is ir.F32 else ir.U64

    @property
    def minus_zero(self) -> int:
        return 1 << self.type.bits - 1

    @property
    def infinity(self) -> int:
        return self._highest_exponent << self.precision - 1


class Parts:
    """A float that is taken apart. One that is not finite has flags, and the mantissa 0."""

    def __init__(self, format: FixedPoint, value: ir.Value) -> None:
        self._format = format
        self.bits = bits = ir.bitcast(value, format.word)
        size, fraction_bits = bits & format.minus_zero - 1, format.precision - 1
        self._is_negative, is_finite = bits >= format.minus_zero, size < format.infinity
        self.is_nan = size > format.infinity
        signed = ir.select(self._is_negative, ir.const(ir.I32, MINUS_INFINITY), PLUS_INFINITY)
        self.flags = ir.select(is_finite, 0, ir.select(self.is_nan, PLUS_INFINITY | MINUS_INFINITY, signed))
        position = ir.op("max", ir.cast(size >> fraction_bits, ir.I32) - 1, 0)
        # Of a normal number this leaves 1 in the exponent's field, which is the hidden bit.
        self._mantissa = size - (ir.cast(position, format.word) << fraction_bits)
        self.is_term = is_finite & ir.op("ne", size, 0)
        self.place = position >> format.digit_bits.bit_length() - 1
        self.last_place = self.place + int(format.type is ir.F64)
        """That of the last of its `wide_pieces`."""
        self._shift = ir.cast(position & format.digit_bits - 1, ir.I64)

    def _signed(self, size: ir.Value) -> ir.Value:
        return ir.select(self._is_negative, -size, size)

    def pieces(self, count: int) -> list[ir.Value]:
        """Returns the `i64`s that it adds to so many digits, from its `place` on. The last takes the rest."""
        width, mantissa = self._format.digit_bits, ir.cast(self._mantissa, ir.I64)
        if count == 1:
            signed = self._signed(ir.bitcast(self._mantissa, ir.I32))
            return [ir.op("lsh", ir.cast(signed, ir.I64), self._shift)]
        sizes = [
            ir.op("lsh", mantissa, self._shift),
            ir.op("rsh", mantissa, ir.op("sub", width, self._shift)),
        ]
        sizes += [sizes[1] >> width] * (count - 2)
        return [self._signed(x) for x in (*(size & (1 << width) - 1 for size in sizes[:-1]), sizes[-1])]

    def wide_pieces(self) -> list[ir.Value]:
        """The same, in as few pieces as fit."""
        return self.pieces(1 if self._format.type is ir.F32 else 2)


class Rounder:
    """Takes a number's digits from the lowest up, and rounds it to a float.

    Carries make each digit at most half the base in size. The highest that is not 0 then has the number's
    sign, and it is enough to keep the next two, and the sign of all that lies below those.
    """

    def __init__(self, format: FixedPoint) -> None:
        self._format = format
        self._carry = ir.Var("carry", ir.I64)
        self._recent = [ir.Var("digit", ir.I32) for _ in range(3)]
        self._leading = [ir.Var("leading", ir.I32) for _ in range(5)]

    def start(self) -> ir.Block:
        return [ir.Set(var, ir.const(var.type, 0)) for var in (self._carry, *self._recent, *self._leading)]

    def take(self, place: ir.Value, low: ir.Value, high: ir.Value) -> ir.Block:
        """Takes an `i64` in units of this digit, and one in units of the next."""
        width = self._format.digit_bits
        gets = [ir.Get(var) for var in (self._carry, *self._recent, *self._leading)]
        carry, second, third, tail, *leading = gets
        total = carry + low
        over = total + (1 << width - 1) >> width
        digit = ir.cast(total - (over << width), ir.I32)
        now = (digit, second, third, tail, place)
        kept = (ir.select(ir.op("ne", digit, 0), *pair) for pair in zip(now, leading, strict=True))
        values = (over + high, digit, second, ir.select(ir.op("ne", third, 0), third, tail), *kept)
        return [*gets, *map(ir.Set, (self._carry, *self._recent, *self._leading), values)]

    def take_carry(self, first: ir.Value) -> ir.Block:
        """Takes the digits that the carry makes, from this place on."""
        place, nothing, carry = ir.Slot("place", ir.I32), ir.const(ir.I64, 0), ir.Get(self._carry)
        body = [carry, ir.If(ir.op("eq", carry, 0), [ir.Break()]), *self.take(place, nothing, nothing)]
        return [ir.For(place, first, first + (64 // self._format.digit_bits + 1), ir.ONE, body)]

    def rounded(self, out: ir.Block) -> ir.Value:
        """Returns the bits of the nearest float, with ties to even. A sum of zero is 0.0."""
        out += (gets := [ir.Get(var) for var in self._leading])
        (format, width), place = (self._format, self._format.digit_bits), gets[4]
        wide = [ir.cast(each, ir.I64) for each in (*gets[:3], ir.op("max", ir.op("min", gets[3], 1), -1))]
        first, second, third, tail = (ir.select(gets[0] < 0, -each, each) for each in wide)
        # The lowest bit stands for whatever lies below the third digit.
        low = third * 2 + tail
        high, low = ir.cast((first << width) + second + (low >> 63), ir.U64), ir.cast(low, ir.U64)
        zeros = ir.op("clz", high)
        low <<= 63 - width
        full = high << zeros | low >> ir.op("sub", 64, zeros) | ir.cast(ir.op("ne", low << zeros, 0), ir.U64)
        last_of_full = (place - 1) * width - ir.cast(zeros, ir.I32)
        last = ir.op("max", last_of_full + (64 - format.precision), 0)
        dropped = ir.cast(last - last_of_full, ir.U64)
        kept, rest = full >> dropped, full << ir.op("sub", 64, dropped)
        kept += ir.cast((rest | kept & 1) > 1 << 63, ir.U64)
        size = ir.op("min", (ir.cast(last, ir.U64) << format.precision - 1) + kept, format.infinity)
        sign = ir.select(gets[0] < 0, format.constant(format.minus_zero), 0)
        return ir.select(ir.op("eq", gets[0], 0), 0, ir.cast(size, format.word) | sign)


def flagged_bits(format: FixedPoint, flags: ir.Value) -> ir.Value:
    """Returns the bits of the infinity or the NaN that a number's flags stand for."""
    infinity = (
        ir.select(ir.op("eq", flags, PLUS_INFINITY), format.constant(0), format.minus_zero) | format.infinity
    )
    nan = format.infinity | 1 << format.precision - 2
    return ir.select(ir.op("eq", flags, PLUS_INFINITY | MINUS_INFINITY), nan, infinity)
