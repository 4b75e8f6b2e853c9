"""Spells the IR's primitives in those that a target has, with the same meaning."""

from __future__ import annotations

import functools
import math

from treadle import frontend, ir
from treadle.compiler.passes.rarities import under_branches
from treadle.compiler.passes.trees import is_tree
from treadle.ir.counting import trip_count
from treadle.ir.primitives import MATHS
from treadle.target import Target

_LARGEST_COEFFICIENT = 1024
"""A larger constant is added to round a number."""


def legalise(function: ir.Function, target: Target) -> ir.Function:
    legaliser = _Legaliser(target)
    made = legaliser.function(function)
    return under_branches(made, legaliser.rare) if legaliser.rare else made


@functools.cache
def library(name: str, type: ir.ScalarType, arity: int) -> tuple[tuple[ir.Param, ...], ir.Value]:
    """Treadle's own definition of a primitive in simpler ones: its parameters and its result."""
    from treadle.lang import maths

    params, (result,) = frontend.template(maths.function(name, type.dtype.type), [type] * arity)
    return tuple(params), result


class _Hastener(ir.Rewriter):
    """For `math="fast"`: the steps of a polynomial fuse, and a quotient is the hardware's.

    The rest of a maths function stays as it is, since its range reduction counts on each rounding.
    """

    def operation(self, old: ir.Op, args: tuple[ir.Value, ...]) -> ir.Value:
        if old.name == "add" and old.type.is_float and ir.is_op(args[0], "mul"):
            coefficient = ir.number_of(args[1])
            if coefficient is not None and abs(coefficient) < _LARGEST_COEFFICIENT:
                return ir.op("fma", *args[0].args, args[1], fast=True)
        return ir.op("div", *args, fast=True) if old.name == "div" else super().operation(old, args)


class _Legaliser(ir.Rewriter):
    def __init__(self, target: Target, mapping: dict[ir.Value, ir.Value] | None = None) -> None:
        super().__init__(mapping)
        self._target = target
        self.rare: dict[ir.Value, None] = {}
        """The choices whose first side is long, and serves only huge angles or doubtful roundings."""

    def statement(self, statement: ir.Statement) -> None:
        assert not is_tree(statement), "an emitter would fold it from left to right"
        if isinstance(statement, ir.For) and ir.number_of(statement.step) != 1:
            # Counting the trips first is the only way that is safe when the last step would wrap.
            count = trip_count(statement.start, statement.stop, statement.step)
            trip = ir.Slot("trip", count.type)
            index = statement.start + ir.cast(trip, statement.index.type) * statement.step
            self.mapping[statement.index] = self.value(index)
            statement = ir.For(trip, ir.const(trip.type, 0), count, ir.const(trip.type, 1), statement.body)
        if isinstance(statement, ir.Access) and statement.indices != (
            indices := ir.joined_axes(statement.indices, statement.buffer.shape)
        ):
            self.emit(self.copy(statement, indices=self.values(indices)))
        else:
            super().statement(statement)

    def operation(self, old: ir.Op, args: tuple[ir.Value, ...]) -> ir.Value:
        made = super().operation(old, args)
        if not isinstance(made, ir.Op) or made.args != args:
            # Simplification gives only constants, parts of the operands, and operations that are legal.
            return made
        if self._needs_library(made):
            # NVIDIA's compiler loses a NaN in the rare branch of a corrected f64 division.
            is_corrected = made.name in ("div", "sqrt") and made.type is ir.F32
            is_corrected &= made.type.name in self._target.fused_fma
            params, result = library("corrected_" * is_corrected + made.name, made.type, len(args))
            is_circular = made.name in ("sin", "cos", "tan")
            result = result.args[2] if made.fast and is_circular else result
            (result,) = _Hastener().values([result]) if made.fast else (result,)
            inner = _Legaliser(self._target, dict(zip(params, args, strict=True)))
            inner.rare = self.rare
            result = inner.value(result)
            if (is_corrected or (is_circular and not made.fast)) and ir.is_op(result, "select"):
                self.rare[result] = None
            return result
        if made.name in ("floordiv", "mod"):
            return _floor_division(made.name, *args)
        if made.name in ("shl", "shr"):
            return _shift(made.name, *args)
        if made.name == "div" and (reciprocal := _exact_reciprocal(args[1])):
            return ir.op("mul", args[0], reciprocal, fast=made.fast)
        if made.name in ("popcount", "clz") and made.type.size not in self._target.bit_counts:
            return _count_bits(made.name, args[0])
        return made

    def _needs_library(self, operation: ir.Op) -> bool:
        name, target = operation.name, self._target
        if name in MATHS:
            native = operation.fast and name in target.fast_maths and operation.type is ir.F32
            return not native or all(isinstance(arg, ir.Const) for arg in operation.args)
        if name == "rint":
            # Mesa's own rounds some halves of f64 towards zero.
            return operation.type is ir.F64 and not target.ieee
        if operation.fast:
            return False
        if name == "fma":
            return operation.type.name not in target.fused_fma
        return not target.ieee and (
            name == "sqrt" or (name == "div" and not _exact_reciprocal(operation.args[1]))
        )


def _exact_reciprocal(divisor: ir.Value) -> float | None:
    number = ir.number_of(divisor)
    if number is None or not math.isfinite(number):
        return None
    fraction, exponent = math.frexp(number)
    return 1 / number if abs(fraction) == 0.5 and abs(exponent) < 120 else None


def _floor_division(name: str, a: ir.Value, b: ir.Value) -> ir.Value:
    type, divisor = a.type, ir.number_of(b)
    if isinstance(divisor, int) and divisor > 0:
        if divisor.bit_count() == 1:
            return a & (divisor - 1) if name == "mod" else ir.op("rsh", a, divisor.bit_length() - 1)
        # For a negative a, a // b is ~(~a // b), and ~a is not negative.
        sign = ir.op("rsh", a, type.bits - 1) if type.is_signed else ir.const(type, 0)
        quotient = ir.cast(ir.op("quot", ir.cast(a ^ sign, type.unsigned), divisor), type) ^ sign
        return a - quotient * b if name == "mod" else quotient
    by_zero = ir.op("eq", b, 0)
    if not type.is_signed:
        safe = ir.select(by_zero, 1, b)
        return ir.op("rem", a, safe) if name == "mod" else ir.select(by_zero, 0, ir.op("quot", a, safe))
    # Magnitudes divide alike everywhere, while drivers differ on negative operands.
    magnitudes = [ir.cast(ir.op("abs", value), type.unsigned) for value in (a, ir.select(by_zero, 1, b))]
    whole = ir.cast(ir.op("quot", *magnitudes), type)
    truncated = ir.select((a ^ b) < 0, -whole, whole)
    quotient = truncated - ir.cast(((a ^ b) < 0) & ir.op("ne", a, truncated * b), type)
    return ir.select(by_zero, 0, a - quotient * b if name == "mod" else quotient)


def _shift(name: str, value: ir.Value, count: ir.Value) -> ir.Value:
    last = value.type.bits - 1
    within = ir.cast(count, value.type.unsigned) <= last
    masked = count.args[0] if ir.is_op(count, "cast") else count
    if ir.is_op(masked, "and") and 0 <= (ir.number_of(masked.args[1]) or -1) <= last:
        within = ir.TRUE
    if name == "shr" and value.type.is_signed:
        return ir.op("rsh", value, ir.select(within, count, last))
    return ir.select(within, ir.op("lsh" if name == "shl" else "rsh", value, count & last), 0)


def _count_bits(name: str, value: ir.Value) -> ir.Value:
    width = value.type.bits
    bits = ir.cast(value, value.type.unsigned)
    if name == "clz":
        for power in range(width.bit_length() - 1):
            bits |= ir.op("rsh", bits, 1 << power)
        bits = ~bits
    everywhere = (1 << width) // 255
    bits -= ir.op("rsh", bits, 1) & 0x55 * everywhere
    bits = (bits & 0x33 * everywhere) + (ir.op("rsh", bits, 2) & 0x33 * everywhere)
    bits = (bits + ir.op("rsh", bits, 4)) & 0x0F * everywhere
    return ir.cast(ir.op("rsh", bits * everywhere, width - 8), value.type)
