"""The IR's scalar types. Vectors, matrices and structs are taken apart by the front end."""

from __future__ import annotations

from typing import Any

import numpy as np

Number = int | float | bool


class ScalarType:
    """One of the singletons below, compared by identity."""

    __slots__ = ("bits", "dtype", "highest", "is_float", "is_int", "is_signed", "lowest", "name", "size")

    def __init__(self, name: str, dtype: str) -> None:
        self.name = name
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.size: int = self.dtype.itemsize
        self.bits = 8 * self.size
        self.is_float = self.dtype.kind == "f"
        self.is_int = self.dtype.kind in "iu"
        self.is_signed = self.dtype.kind == "i"
        # The range of an integer type.
        self.lowest = -(1 << self.bits - 1) if self.is_signed else 0
        self.highest = self.lowest + (1 << self.bits) - 1

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()

    def wrap(self, number: int) -> int:
        return (number - self.lowest) % (1 << self.bits) + self.lowest

    @property
    def loaded(self) -> ScalarType:
        """The type of a value loaded from storage of this type."""
        return I32 if self is U8 else self

    @property
    def unsigned(self) -> ScalarType:
        return U64 if self.size == 8 else U32

    @property
    def signed(self) -> ScalarType:
        return I64 if self.size == 8 else I32


BOOL = ScalarType("bool", "?")
I32 = ScalarType("i32", "i4")
U32 = ScalarType("u32", "u4")
I64 = ScalarType("i64", "i8")
U64 = ScalarType("u64", "u8")
F32 = ScalarType("f32", "f4")
F64 = ScalarType("f64", "f8")
U8 = ScalarType("u8", "u1")
"""For storage only: no value has this type."""
QUAD = ScalarType("quad", "V16")
"""Four u32 words that a GPU moves in one access. Only the memory lowering makes these."""

MAX_ELEMENTS = I32.highest
"""The most elements in an array, and the most iterations in a parallel loop."""

BY_DTYPE = {scalar.dtype: scalar for scalar in (BOOL, I32, U32, I64, U64, F32, F64, U8)}
