"""Computes 64-bit integers as pairs of `u32` words, for a device that has no wider ones.

It runs after `legalise`, so division is unsigned and by no zero, and shifts are by less than the width.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from treadle import ir
from treadle.backends.gpu import words
from treadle.backends.gpu.words import word
from treadle.compiler.analysis.effects import types_used
from treadle.compiler.passes.legalise import legalise
from treadle.target import Target

_WIDE = (ir.I64, ir.U64)
_HALF = 2.0**32


class Pair(NamedTuple):
    low: ir.Value
    high: ir.Value


def takes_wide_data(function: ir.Function) -> bool:
    """Whether 64-bit numbers come from outside, or are an `f64`'s bits. No pair can stand for those."""
    return any(
        value.type.size == 8 and (isinstance(value, ir.Param) or ir.is_op(value, "bitcast"))
        for value in ir.postorder(ir.roots(function.body))
        if not (ir.is_op(value, "bitcast") and value.type in _WIDE and value.args[0].type in _WIDE)
    ) or any(
        isinstance(each, ir.Access) and each.storage in _WIDE and not _is_private(each)
        for each in ir.walk(function.body)
    )


def _is_private(access: ir.Access) -> bool:
    return access.buffer.space != "storage" and not isinstance(access, ir.Atomic)


def split_integers(function: ir.Function, target: Target) -> ir.Function:
    """For a legal function whose memory is flat words. It stays as it is if that is not enough for it."""
    if target.i64 or types_used(function).isdisjoint(_WIDE) or takes_wide_data(function):
        return function
    return legalise(_WordSplitter().function(function), target)


def _bit(condition: ir.Value) -> ir.Value:
    return ir.cast(condition, ir.U32)


def _is_negative(a: Pair) -> ir.Value:
    return ir.cast(a.high, ir.I32) < 0


def _choose(condition: ir.Value, a: Pair, b: Pair) -> Pair:
    return Pair(ir.select(condition, a.low, b.low), ir.select(condition, a.high, b.high))


def _add(a: Pair, b: Pair) -> Pair:
    low = a.low + b.low
    return Pair(low, a.high + b.high + _bit(low < a.low))


def _subtract(a: Pair, b: Pair) -> Pair:
    return Pair(a.low - b.low, a.high - b.high - _bit(a.low < b.low))


def _negate(a: Pair) -> Pair:
    return _subtract(Pair(word(0), word(0)), a)


def _multiply(a: Pair, b: Pair) -> Pair:
    (a0, a1), (b0, b1) = ((x & 0xFFFF, x >> 16) for x in (a.low, b.low))
    middle = a1 * b0 + (a0 * b0 >> 16)
    carried = a1 * b1 + (middle >> 16) + (a0 * b1 + (middle & 0xFFFF) >> 16)
    return Pair(a.low * b.low, carried + a.low * b.high + a.high * b.low)


def _is_less(a: Pair, b: Pair, signed: bool) -> ir.Value:
    left, right = (ir.cast(each.high, ir.I32 if signed else ir.U32) for each in (a, b))
    return (left < right) | (ir.op("eq", left, right) & (a.low < b.low))


def _shift_left(a: Pair, count: ir.Value) -> Pair:
    """A word shifted by 32 or more is 0, and so is one whose count has wrapped below 0."""
    return Pair(a.low << count, a.high << count | a.low >> (word(32) - count) | a.low << (count - 32))


def _shift_right(a: Pair, count: ir.Value, signed: bool = False) -> Pair:
    sign = -_bit(_is_negative(a)) if signed else word(0)
    low, high = a.low ^ sign, a.high ^ sign
    return Pair(
        (low >> count | high << (word(32) - count) | high >> (count - 32)) ^ sign, high >> count ^ sign
    )


def _divide_to_word(dividend: Pair, divisor: ir.Value) -> ir.Value:
    """Long division in two 16-bit digits (Knuth's algorithm D), where the quotient fits one word."""
    shift = ir.op("clz", divisor)
    divisor <<= shift
    low, rest = _shift_left(dividend, shift)
    top, bottom, quotient = divisor >> 16, divisor & 0xFFFF, word(0)
    for next_digit in (low >> 16, low & 0xFFFF):
        digit = ir.op("quot", rest, top)
        spare = rest - digit * top
        # An estimate from the divisor's top half is at most 2 too high.
        for _ in range(2):
            is_high = (spare <= 0xFFFF) & ((digit > 0xFFFF) | (digit * bottom > (spare << 16 | next_digit)))
            digit, spare = digit - _bit(is_high), spare + ir.select(is_high, top, 0)
        rest, quotient = (rest << 16 | next_digit) - digit * divisor, quotient << 16 | digit
    return quotient


def _divide(a: Pair, b: Pair) -> Pair:
    """A divisor of two words is cut to its leading 32 bits, so that the quotient is off by 1 at most."""
    is_short = ir.op("eq", b.high, 0)
    zeros = ir.op("clz", b.high | 1)
    divisor = ir.select(is_short, b.low, _shift_left(b, zeros).high)
    upper = ir.select(is_short, ir.op("quot", a.high, divisor), 0)
    halved = _shift_right(a, word(1))
    rough = _divide_to_word(_choose(is_short, Pair(a.low, a.high - upper * divisor), halved), divisor)
    estimate = ir.op("max", rough >> (word(31) - zeros), 1) - 1
    is_exact = _is_less(_subtract(a, _multiply(Pair(estimate, word(0)), b)), b, False)
    return Pair(ir.select(is_short, rough, estimate + _bit(~is_exact)), upper)


def _to_float(a: Pair, signed: bool, type: ir.ScalarType) -> ir.Value:
    is_negative = _is_negative(a) & signed
    size = _choose(is_negative, _negate(a), a)
    if type is ir.F64:
        made = ir.cast(size.high, type) * _HALF + ir.cast(size.low, type)
    else:
        # The leading 32 bits, with the lowest set if any further bit is, round as the whole number does.
        shift = word(32) - ir.op("clz", size.high)
        leading = _shift_right(size, shift).low | _bit(ir.op("ne", size.low << (word(32) - shift), 0))
        made = ir.cast(leading, type) * ir.bitcast(shift + 127 << 23, type)
    return ir.select(is_negative, -made, made)


def _from_float(x: ir.Value, type: ir.ScalarType) -> Pair:
    size = ir.op("abs", x)
    high = ir.op("floor", size * (1 / _HALF))
    made = Pair(ir.cast(size - high * _HALF, ir.U32), ir.cast(high, ir.U32))
    lowest, highest = (Pair(word(end), word(end >> 32)) for end in (type.lowest, type.highest))
    made = _choose(x < 0, _negate(made), made)
    return _choose(x <= type.lowest, lowest, _choose(x >= type.highest + 1, highest, made))


def _wordwise(name: str) -> Callable[..., Pair]:
    return lambda *pairs: Pair(*(ir.op(name, *each) for each in zip(*pairs, strict=True)))


_PLAIN: dict[str, Callable[..., Pair]] = {
    "add": _add,
    "sub": _subtract,
    "mul": _multiply,
    "neg": _negate,
    "quot": _divide,
    "rem": lambda a, b: _subtract(a, _multiply(_divide(a, b), b)),
    "lsh": lambda a, count: _shift_left(a, count.low),
    "popcount": lambda a: Pair(ir.op("popcount", a.low) + ir.op("popcount", a.high), word(0)),
    "clz": lambda a: Pair(
        ir.op("clz", a.high) + ir.select(ir.op("eq", a.high, 0), ir.op("clz", a.low), 0), word(0)
    ),
    **{name: _wordwise(name) for name in ("and", "or", "xor", "not")},
}
"""The operations that are the same for both signs."""


class _WordSplitter(ir.Rewriter):
    """A 64-bit value is mapped to itself, and its words are kept beside the mapping."""

    def __init__(self) -> None:
        super().__init__()
        self._pairs: dict[ir.Value, Pair] = {}
        self._variables: dict[ir.Var, tuple[ir.Var, ir.Var]] = {}
        self._buffers: dict[ir.Buffer, ir.Buffer] = {}

    def _pair(self, value: ir.Value) -> Pair:
        self.value(value)
        if isinstance(value, ir.Const):
            return Pair(word(int(value.value)), word(int(value.value) >> 32))
        return self._pairs[value]

    def _halves(self, var: ir.Var) -> tuple[ir.Var, ir.Var]:
        return self._variables.setdefault(var, (ir.Var(var.name, ir.U32), ir.Var(var.name, ir.U32)))

    def _get(self, var: ir.Var) -> Pair:
        return Pair(*(self.emit(ir.Get(half)) for half in self._halves(var)))

    def _set(self, var: ir.Var, pair: Pair) -> None:
        self.out += map(ir.Set, self._halves(var), pair)

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Get) and statement.type in _WIDE:
            self._pairs[statement] = self._get(statement.var)
        elif isinstance(statement, ir.Set) and statement.var.type in _WIDE:
            self._set(statement.var, self._pair(statement.value))
        elif isinstance(statement, (ir.Load, ir.Store)) and statement.storage in _WIDE:
            self._access(statement)
        elif isinstance(statement, ir.For) and statement.index.type in _WIDE:
            self._loop(statement)
        else:
            super().statement(statement)

    def _access(self, access: ir.Load | ir.Store) -> None:
        old = access.buffer
        buffer = self._buffers.setdefault(old, ir.Buffer(old.name, (old.shape[0] * 2,), 4, ir.U32, old.space))
        places = [self.value(access.indices[0]) * 2 + half for half in (0, 1)]
        if isinstance(access, ir.Load):
            self._pairs[access] = Pair(*(self.emit(words.load(buffer, place)) for place in places))
        else:
            self.out += map(words.store, (buffer, buffer), places, self._pair(access.value))

    def _loop(self, loop: ir.For) -> None:
        """The index is advanced before the body, so that a `continue` cannot skip that."""
        upcoming, stop = ir.Var(loop.index.name, loop.index.type), self._pair(loop.stop)
        self._set(upcoming, self._pair(loop.start))

        def fill() -> None:
            index = self._pairs[loop.index] = self._get(upcoming)
            self.emit(ir.If(~_is_less(index, stop, loop.index.type.is_signed), [ir.Break()]))
            self._set(upcoming, _add(index, Pair(word(1), word(0))))
            self.extend(loop.body)

        self.emit(ir.Loop(self.collect(fill)))

    def operation(self, old: ir.Op, args: tuple[ir.Value, ...]) -> ir.Value:
        if old.type in _WIDE:
            self._pairs[old] = self._wide_result(old, args)
            return old
        if args[0].type not in _WIDE:
            return super().operation(old, args)
        a, b, signed = self._pair(args[0]), self._pair(args[-1]), args[0].type.is_signed
        if old.name == "cast":
            return _to_float(a, signed, old.type) if old.type.is_float else ir.cast(a.low, old.type)
        if old.name in ("lt", "le"):
            return _is_less(a, b, signed) if old.name == "lt" else ~_is_less(b, a, signed)
        return ir.op(old.name, (a.low ^ b.low) | (a.high ^ b.high), 0)

    def _wide_result(self, old: ir.Op, args: tuple[ir.Value, ...]) -> Pair:
        name, first, signed = old.name, args[0], old.type.is_signed
        if name in ("cast", "bitcast", "convert"):
            if first.type in _WIDE:
                return self._pair(first)
            if first.type.is_float:
                return _from_float(first, old.type)
            return Pair(ir.cast(first, ir.U32), -_bit(first < 0) if first.type.is_signed else word(0))
        pairs = [self._pair(arg) for arg in args if arg.type in _WIDE]
        if name in ("select", "pick"):
            return Pair(*(ir.op(name, first, *each) for each in zip(*pairs, strict=True)))
        if name in ("min", "max"):
            return _choose(_is_less(pairs[0], pairs[1], signed), *pairs[:: 1 if name == "min" else -1])
        if name == "abs":
            return _choose(_is_negative(pairs[0]) & signed, _negate(pairs[0]), pairs[0])
        if name == "rsh":
            return _shift_right(pairs[0], pairs[1].low, signed)
        return _PLAIN[name](*pairs)
