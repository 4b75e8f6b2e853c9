"""Converts numbers among all of NumPy's types, and decodes those that the IR has no scalar for.

Narrow integers are computed in `i32` and `float16` in `f32`, and each result is wrapped or rounded.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle import ir
from treadle.frontend import calls, conversions, host
from treadle.frontend.builder import Builder
from treadle.frontend.scalars import promotion
from treadle.frontend.scalars.promotion import Dtype
from treadle.frontend.values import Data, Leaves, is_encoded, is_literal, number, shown
from treadle.lang.maths import halves
from treadle.lang.types import ValueType

_ROUNDED_ONCE = ("add", "sub", "mul", "div", "sqrt", "abs", "neg", "min", "max")
"""On `f32` operands, doing one of these in `f64` and rounding gives the bits of doing it in `f32`."""


def scalar_for(dtype: Dtype) -> ir.ScalarType:
    """The type in which a number of this dtype, or each part of a complex one, is computed."""
    if dtype.kind in "fc":
        return ir.F64 if np.finfo(dtype).bits == 64 else ir.F32
    return ir.BY_DTYPE[dtype] if dtype.itemsize >= 4 or dtype.kind == "b" else ir.I32


def decoded(b: Builder, value: Data) -> Leaves:
    """Gives a number as one leaf to compute with, or a complex one as two."""
    dtype = value.type.dtype
    if not is_encoded(value) or dtype.kind == "c":
        return value.leaves
    bits = value.leaf if dtype.itemsize == 1 else value.leaf | value.leaves[1] << 8
    if dtype.kind == "f":
        return (_library(b, halves.widened, bits),)
    spare = 32 - 8 * dtype.itemsize
    return (bits << spare >> spare if dtype.kind == "i" else bits,)


def encoded(b: Builder, dtype: Dtype, *leaves: ir.Value, is_weak: bool = False) -> Data:
    """The inverse of `decoded`, which wraps an integer and rounds a float."""
    type, weak, is_byte = promotion.kind_for(dtype, is_weak)
    if dtype.itemsize < 4 and dtype.kind != "b":
        bits = _library(b, halves.rounded, *leaves) if dtype.kind == "f" else leaves[0]
        leaves = tuple(bits >> 8 * at & 255 for at in range(dtype.itemsize))
    return Data(type, leaves, weak, is_byte=is_byte)


def _library(b: Builder, function: Any, leaf: ir.Value) -> ir.Value:
    made: Data = calls.call(b, function, [number(leaf)], {})
    return made.leaf


def _source(b: Builder, value: Any, target: ir.ScalarType) -> Leaves:
    """Gives the leaves from which a number is converted, with all the digits that Python would have."""
    if type(value) is int:
        holder = ir.I64 if value <= ir.I64.highest else ir.U64
        return (conversions.literal(b, value, ir.F64 if target.is_float else holder),)
    if is_literal(value):
        return (ir.const(ir.BOOL if type(value) is bool else ir.F64, value),)
    if value.weak and not (value.weak.keeps_width or is_encoded(value) or value.leaf.type is ir.U64):
        # A kernel's weak number stays in 32 bits if it is only asked for as many.
        is_float = value.leaf.type.is_float
        if is_float == target.is_float and target is not ir.BOOL:
            return conversions.cast_leaves(b, value, target)
        return conversions.cast_leaves(b, value, ir.F64 if is_float else ir.I64)
    return decoded(b, value)


def _converted(leaf: ir.Value, target: ir.ScalarType) -> ir.Value:
    """As `ir.cast`, but spares an `f32` the way through `f64` where no bit depends on it."""
    if target is ir.F32 and leaf.type is ir.F64 and isinstance(leaf, ir.Op):
        narrow = [_widened_from(arg) for arg in ([leaf] if leaf.name == "cast" else leaf.args)]
        if None not in narrow and leaf.name in ("cast", *_ROUNDED_ONCE):
            first, *rest = filter(None, narrow)
            return first if leaf.name == "cast" else ir.op(leaf.name, first, *rest, fast=leaf.fast)
    return ir.cast(leaf, target)


def _widened_from(leaf: ir.Value) -> ir.Value | None:
    if isinstance(leaf, ir.Const):
        narrow = ir.const(ir.F32, leaf.value)
        return narrow if narrow.value == leaf.value else None
    return leaf.args[0] if ir.is_op(leaf, "cast") and leaf.args[0].type is ir.F32 else None


def working(b: Builder, value: Any, dtype: Dtype) -> Leaves:
    """Converts a number to a dtype, and gives it as `decoded` would."""
    is_ready = isinstance(value, Data) and promotion.type_of(value) is dtype
    return decoded(b, value if is_ready else cast(b, value, dtype))


def cast(b: Builder, value: Any, dtype: Dtype, *, is_weak: bool = False) -> Data:
    """Converts as `astype` does, but a float saturates in an integer type, and NaN gives 0 there."""
    if (
        isinstance(value, Data)
        and not value.weak
        and promotion.result_type(promotion.type_of(value)) == dtype
    ):
        type, weak, is_byte = promotion.kind_for(dtype, is_weak)
        return Data(type, value.leaves, weak, is_byte=is_byte)
    target = scalar_for(dtype)
    real, *imaginary = _source(b, value, target)
    if dtype.kind == "c":
        leaves = [_converted(leaf, target) for leaf in (real, *(imaginary or [ir.const(target, 0)]))]
    elif dtype.kind == "b":
        leaves = [ir.cast(real, ir.BOOL) | (ir.cast(imaginary[0], ir.BOOL) if imaginary else ir.FALSE)]
    elif dtype == np.float16 and real.type is ir.F64:
        leaves = [_library(b, halves.rounded_to_odd, real)]
    elif dtype.kind in "iu" and dtype.itemsize < 4 and real.type.is_float:
        limits = np.iinfo(dtype)
        leaves = [ir.op("min", ir.op("max", ir.cast(real, target), limits.min), limits.max)]
    else:
        leaves = [_converted(real, target)]
    return encoded(b, dtype, *leaves, is_weak=is_weak)


def require_fit(b: Builder, value: Any, dtype: Dtype) -> None:
    """As NumPy, refuses a Python integer that the dtype cannot hold. One that depends on data wraps."""
    if dtype.kind not in "iu" or b.frame.is_library or promotion.type_of(value) is not int:
        return
    from treadle.frontend.ndarrays.failures import require

    limits, leaf = np.iinfo(dtype), _source(b, value, ir.I64)[0]
    if b.sizes.is_on_host(leaf):
        low, high = max(limits.min, leaf.type.lowest), min(limits.max, leaf.type.highest)
        fits = (ir.TRUE if low == leaf.type.lowest else leaf >= low) & (
            ir.TRUE if high == leaf.type.highest else leaf <= high
        )
        require(b, fits, OverflowError, "Python integer ", leaf, f" out of bounds for {dtype}")


def surely_fits(b: Builder, value: Any, dtype: Dtype) -> bool:
    """Whether converting one of Python's integers to an integer dtype is known to keep its value."""
    limits, leaf = np.iinfo(dtype), _source(b, value, ir.I64)[0]
    is_high = limits.max >= leaf.type.highest or b.sizes.at_most(leaf, limits.max)
    return is_high and (limits.min <= leaf.type.lowest or b.sizes.at_most(limits.min, leaf))


def as_python(b: Builder, value: Any) -> Any:
    """Gives the `bool`, `int`, `float` or `complex` that a number's `item()` would be."""
    if is_literal(value):
        return value
    dtype = value.type.dtype
    wide = {"b": dtype, "f": np.float64, "c": np.complex128}.get(dtype.kind, np.int64)
    return cast(b, value, np.dtype(dtype if dtype == np.uint64 else wide), is_weak=True)


def as_numpy(b: Builder, value: Any) -> Data:
    """Gives a number the dtype that it would have in an array."""
    return cast(b, value, promotion.result_type(promotion.type_of(value)))


def element_type(b: Builder, dtype: Any) -> ValueType:
    """Gives the type that a `dtype` argument names."""
    if isinstance(dtype, str):
        try:
            dtype = np.dtype(dtype)
        except TypeError:
            raise b.error(f"{dtype!r} is no dtype", "Name a type such as `np.float64`.") from None
    if isinstance(dtype, Data):
        raise b.error(f"{shown(dtype)} is a number, not a dtype", "Name a type such as `np.float64`.")
    return host.as_type(b, float if dtype is None else dtype)
