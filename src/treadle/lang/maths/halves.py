"""Converts between `f32` and the bits of a `float16`, which are held in an `i32`."""

from typing import Any

from treadle.lang.intrinsics import bitcast
from treadle.lang.markers import f32, f64, i32

_SIZE, _INFINITY = 0x7FFF_FFFF, 0x7F80_0000
_REBIAS = (127 - 15) << 23
_LEAST_NORMAL, _OVERFLOW = 0x3880_0000, 0x4780_0000
"""The bits of 2**-14 and 2**16 as `f32`."""


def widened(bits: int) -> Any:
    size = bits & 0x7FFF
    normal = (size << 13) + (_REBIAS if size < 0x7C00 else 2 * _REBIAS)
    subnormal = bitcast(f32(size) * 2.0**-24, i32)
    return bitcast((subnormal if size < 0x400 else normal) | (bits & 0x8000) << 16, f32)


def rounded(x: f32) -> Any:
    bits = bitcast(x, i32)
    size = bits & _SIZE
    normal = (size - _REBIAS + 0xFFF + (size >> 13 & 1)) >> 13
    # Beside one half, the last digit of an `f32` is worth the least subnormal.
    subnormal = bitcast(bitcast(size, f32) + 0.5, i32) - 0x3F00_0000
    large = 0x7E00 if size > _INFINITY else 0x7C00
    return (
        subnormal if size < _LEAST_NORMAL else normal if size < _OVERFLOW else large
    ) | bits >> 16 & 0x8000


def rounded_to_odd(x: f64) -> Any:
    """Keeps in its last bit whether digits were lost, so that rounding it further equals rounding once."""
    near = f32(x)
    bits = bitcast(near, i32)
    towards_zero = bits - 1 if abs(f64(near)) > abs(x) else bits
    return bitcast(bits if f64(near) == x else towards_zero | 1, f32)
