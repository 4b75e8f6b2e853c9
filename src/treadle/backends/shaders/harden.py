"""Keeps a shader compiler from changing what float operations mean.

Shader compilers contract `a*b + c`, turn `(a + b) - a` into `b`, and assume that NaN, infinities and -0.0
never occur. They cannot see through an integer operation with `OPAQUE_ZERO`, which they learn only at run
time, so one of those stands wherever they could. It runs after `legalise`, for targets that are not `ieee`.

Such a fence costs more than the operation that it guards. Where the compiler leaves `fma` alone, a sum is
`fma(a, 1, b)` and a product `fma(a, b, -0.0)`, with constants that it cannot see. Those need no fence between
them, and cost nothing.
"""

from __future__ import annotations

import math
from collections.abc import Container

import numpy as np

from treadle import ir
from treadle.compiler.analysis.effects import is_loaded
from treadle.target import Target

OPAQUE_ZERO = ir.Param("zero", ir.U32)
"""The host passes 0 for it."""


def harden(function: ir.Function, target: Target) -> ir.Function:
    values = ir.postorder(ir.roots(function.body))
    divides = any(x.type.size == 8 and (ir.is_op(x, "quot") or ir.is_op(x, "rem")) for x in values)
    return _Hardener(function.body, target.fused_fma if target.keeps_fma else (), divides).function(function)


def _bits(value: ir.Value) -> ir.Value:
    return ir.bitcast(value, value.type.unsigned)


def _zero(type: ir.ScalarType) -> ir.Value:
    if type.size == 4:
        return OPAQUE_ZERO
    # With the high half known to be zero, a compiler could still see the sign and the exponent.
    return ir.cast(OPAQUE_ZERO, ir.U64) | ir.op("lsh", ir.cast(OPAQUE_ZERO, ir.U64), 32)


def _sign(type: ir.ScalarType) -> int:
    return 1 << type.bits - 1


def _fenced(value: ir.Value) -> ir.Value:
    """Hides where a value came from. This uses `|`, since two fences of `^` would cancel."""
    return ir.bitcast(_bits(value) | _zero(value.type), value.type)


def _flipped(value: ir.Value, mask: int) -> ir.Value:
    """Flips the bits of a mask, which may be 0, so that the result has no visible relation to the value."""
    return ir.bitcast(_bits(value) ^ (_zero(value.type) | mask), value.type)


def _hidden(type: ir.ScalarType, number: float) -> ir.Value:
    return ir.bitcast(_zero(type) ^ _bits(ir.const(type, number)), type)


def _is_nan(value: ir.Value) -> ir.Value:
    infinity = int(np.array(np.inf, value.type.dtype).view(value.type.unsigned.dtype))
    return (_bits(value) & (_sign(value.type) - 1)) > infinity


def _compare(name: str, left: ir.Value, right: ir.Value) -> ir.Value:
    if name == "ne":
        return ~_compare("eq", left, right)
    if name != "lt" and not isinstance(left, ir.Const) and not isinstance(right, ir.Const):
        right = _flipped(right, 0)
    # Unfenced, `not a < b` would become `a >= b`, and `a if a < b else b` the hardware's minimum.
    return ir.op("ne", ir.op(name, left, right), ir.op("ne", OPAQUE_ZERO, 0))


def _whole(value: ir.Value, type: ir.ScalarType) -> ir.Value:
    """Returns the integer part of a float that is in the type's range."""
    if type is ir.U64:
        # NVIDIA's compiler takes the low word of this conversion from one to u32, which saturates.
        # A fence does not stop it, but the signed conversion is right.
        is_high = value >= 2.0**63
        low = _bits(_whole(ir.select(is_high, value - 2.0**63, value), ir.I64))
        return ir.select(is_high, low | _sign(type), low)
    whole = ir.op("convert", value, type=type)
    return _fenced(whole) if type is ir.I64 else whole


def _saturate(value: ir.Value, type: ir.ScalarType) -> ir.Value:
    inside = ir.select(value <= type.lowest, type.lowest, _whole(value, type))
    return ir.select(_is_nan(value), 0, ir.select(value >= type.highest + 1, type.highest, inside))


def _negates_integer(operation: ir.Op) -> bool:
    if operation.type not in (ir.I32, ir.U32):
        return False
    first, last = (ir.number_of(operation.args[at]) for at in (0, -1))
    is_scaled = (
        operation.name == "mul"
        and last is not None
        and ir.I32.wrap(int(last)) < 0
        and (-int(last) % 2**32).bit_count() == 1
    )
    return operation.name == "neg" or (operation.name == "sub" and first == 0) or is_scaled


def _plausible(index: ir.Value, extent: ir.Value) -> ir.Value:
    """A constant index out of range stands in code that cannot run, but a shader compiler would refuse it."""
    number, length = ir.number_of(index), ir.number_of(extent) or math.inf
    return index if number is None or 0 <= number < length else ir.ZERO


class _Hardener(ir.Rewriter):
    """A sum that goes from one `fma` to the next needs no fence, which would halve a matrix product's speed.

    So the variables that hold such `sums` are fenced where they are read, and only for other uses.
    """

    def __init__(self, body: ir.Block, by_fma: Container[str], divides_64_bits: bool) -> None:
        """`by_fma` names the types whose arithmetic is written as `fma`."""
        super().__init__()
        self._by_fma, self._divides_64_bits = by_fma, divides_64_bits
        self._sums = {x.var for x in ir.walk(body) if isinstance(x, ir.Set) and self._becomes_fma(x.value)}
        self._bare: dict[ir.Value, ir.Value] = {}

    def _becomes_fma(self, value: ir.Value) -> bool:
        if not isinstance(value, ir.Op) or value.fast:
            return False
        return value.name == "fma" or (
            value.name in ("add", "sub", "mul") and value.type.name in self._by_fma
        )

    def _as_fma(self, name: str, args: tuple[ir.Value, ...]) -> ir.Value:
        type, first, last = args[0].type, args[0], args[-1]
        if name == "mul":
            args = first, last, _hidden(type, -0.0)
        elif name == "sub" and not last.static:
            args = last, _hidden(type, -1.0), first
        elif name != "fma":
            # A product that is the same for all invocations might be split off, to be computed only once.
            last = _flipped(last, _sign(type)) if name == "sub" else last
            args = (last, _hidden(type, 1.0), first) if first.static else (first, _hidden(type, 1.0), last)
        bare = [self._bare.get(each, each) for each in args]
        return self._sum(ir.op("fma", *(bare if type.name in self._by_fma else args)[:2], bare[2]))

    def _sum(self, bare: ir.Value) -> ir.Value:
        self._bare[fenced := _fenced(bare)] = bare
        return fenced

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Get) and statement.var in self._sums:
            self.mapping[statement] = self._sum(self.emit(self.copy(statement)))
        elif isinstance(statement, ir.Set) and statement.var in self._sums:
            value = self.value(statement.value)
            # A compiler that writes a loop's first trip out would find a zero in its arithmetic.
            is_visible = isinstance(value, ir.Const) and value.type.name in self._by_fma
            self.emit(
                self.copy(statement, value=_fenced(value) if is_visible else self._bare.get(value, value))
            )
        elif isinstance(statement, ir.Access):
            indices = map(_plausible, self.values(statement.indices), statement.buffer.shape)
            if statement.buffer.space == "local" and (self._divides_64_bits or is_loaded(statement.indices)):
                # NVIDIA's compiler can read garbage there at an index that it can bound. A fence on every
                # index would keep arrays out of registers.
                indices = map(_fenced, indices)
            self.emit(self.copy(statement, indices=tuple(indices)))
        else:
            super().statement(statement)

    def leaf(self, value: ir.Value) -> ir.Value:
        if isinstance(value, ir.Const) and value.type.is_float:
            number = value.value
            is_normal = np.finfo(value.type.dtype).tiny <= abs(number) < math.inf
            if not is_normal and value is not ir.const(value.type, 0.0):
                return _fenced(value)
        return value

    def operation(self, old: ir.Op, args: tuple[ir.Value, ...]) -> ir.Value:
        name, type = old.name, old.type
        source = args[-1].type
        if name == "cast" and source.is_float and type.is_int:
            return _saturate(args[0], type)
        if name == "cast" and type.is_float:
            return _fenced(super().operation(old, args))
        if _negates_integer(old):
            # NVIDIA's compiler can lose the sign where a negation meets two `min`s or `max`s.
            return _fenced(super().operation(old, args))
        if name == "bitcast" and source.name in self._by_fma and args[0] in self._bare:
            self._bare[ir.bitcast(args[0], type)] = ir.bitcast(self._bare[args[0]], type)
        if source.is_int and name in ("add", "sub", "lsh", "eq", "ne"):
            # A mask needs the fence. NVIDIA's compiler would make it an `abs`, which keeps the sign of a NaN.
            args = tuple(self._bare.get(each, each) for each in args)
        if not source.is_float or name in ("select", "pick", "bitcast", "convert"):
            return super().operation(old, args)
        if name == "sub" and not old.fast and old.args[1] is ir.const(type, -0.0):
            # Flipping the sign of a fenced -0.0 would cancel its fence.
            name, args = "add", (args[0], ir.const(type, 0.0))
        if name in ("div", "fma") or not (old.fast or type is ir.BOOL):
            # `x + 0.0` and `x * 0.0` are not `x` and 0.0. And WGSL refuses constants that overflow.
            overflows = all(isinstance(arg, ir.Const) for arg in args)
            args = tuple(_fenced(arg) if overflows or ir.number_of(arg) == 0 else arg for arg in args)
        if old.fast:
            return super().operation(old, args)
        # A fast operand would lend this operation its freedom.
        args = tuple(_fenced(arg) if getattr(arg, "fast", False) else arg for arg in args)
        return self._as_fma(name, args) if self._becomes_fma(old) else _exact(name, args)


def _rounded(name: str, value: ir.Value) -> ir.Value:
    """The result's sign may be wrong. llvmpipe's `trunc` and `round` leave an f64 beyond 2**24 as it is."""
    if value.type is ir.F32 or name in ("floor", "ceil"):
        return ir.op(name, value)
    size = _exact("abs", (value,))
    if name == "trunc":
        return ir.op("floor", size)
    # From 2**52 on every f64 is whole, so the sum itself rounds.
    return ir.select(size < 2.0**52, _fenced(size + 2.0**52) - 2.0**52, size)


def _exact(name: str, args: tuple[ir.Value, ...]) -> ir.Value:
    """Returns a float operation in a form that keeps IEEE 754's meaning."""
    first, last = args[0], args[-1]
    sign = _sign(first.type)
    if name in ("eq", "ne", "lt", "le"):
        return _compare(name, first, last)
    if name in ("min", "max"):
        beats = _compare("lt", last, first) if name == "min" else _compare("lt", first, last)
        return ir.select(beats | _is_nan(last), last, first)
    if name == "neg":
        return _flipped(first, sign)
    if name == "abs":
        return ir.bitcast(_bits(first) & (sign - 1), first.type)
    if name in ("floor", "ceil", "trunc", "rint"):
        # Rounding keeps the sign, also where the result is zero.
        return ir.bitcast(_bits(_rounded(name, first)) | (_bits(first) & sign), first.type)
    if name == "sub" and not isinstance(first, ir.Const) and not isinstance(last, ir.Const):
        # `x - x` is not 0.0 for an infinity.
        return _fenced(first + _flipped(last, sign))
    return _fenced(ir.op(name, *args))
