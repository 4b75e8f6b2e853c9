"""Values: a graph of pure operations over constants, parameters and the results of statements.

An operation belongs to no block. Equal operations are one object, so common subexpressions and dead
code need no pass, and `ir.schedule` gives each a place just before code is emitted.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar
from weakref import ref

import numpy as np

from treadle.ir.primitives import PRIMITIVES, fold
from treadle.ir.types import BOOL, F32, I32, I64, QUAD, U32, U64, Number, ScalarType


class Value:
    """Compared by identity. The operators build exact operations, and take Python numbers too."""

    type: ScalarType
    args: tuple[Value, ...] = ()
    """The operands of an `Op`. Every other value is a leaf."""
    static = False
    """Whether it depends on constants and parameters alone, and so is available everywhere."""

    def __add__(self, other: Operand) -> Value:
        return op("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return op("sub", self, other)

    def __mul__(self, other: Operand) -> Value:
        return op("mul", self, other)

    def __and__(self, other: Operand) -> Value:
        return op("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return op("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return op("xor", self, other)

    def __lshift__(self, other: Operand) -> Value:
        return op("shl", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return op("shr", self, other)

    def __lt__(self, other: Operand) -> Value:
        return op("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return op("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return op("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return op("le", other, self)

    def __invert__(self) -> Value:
        return op("not", self)

    def __neg__(self) -> Value:
        return op("neg", self)


Operand = Value | Number


class Const(Value):
    """Made by `const`."""

    static = True

    def __init__(self, type: ScalarType, value: Number) -> None:
        self.type = type
        self.value = value

    def __repr__(self) -> str:
        return f"{self.type}({self.value})"


class Param(Value):
    """A number that the host passes: a scalar argument, one component of an argument, or an extent."""

    static = True

    def __init__(self, name: str, type: ScalarType) -> None:
        self.name = name
        self.type = type

    def __repr__(self) -> str:
        return f"Param({self.name}: {self.type})"


class Slot(Value):
    """A value that its owner gives a meaning: a loop's index, or an operand or result of a reduction."""

    def __init__(self, name: str, type: ScalarType) -> None:
        self.name = name
        self.type = type

    def __repr__(self) -> str:
        return f"Slot({self.name}: {self.type})"


class Builtin(Value):
    """Where an invocation of a shader is. Made by `builtin`."""

    def __init__(self, name: str, axis: int, type: ScalarType) -> None:
        self.name = name
        self.axis = axis
        self.type = type


class Op(Value):
    """Made by `op`. A `fast` float operation may be contracted, reordered or approximated."""

    def __init__(self, name: str, type: ScalarType, args: tuple[Value, ...], fast: bool) -> None:
        self.name = name
        self.type = type
        self.args = args
        self.fast = fast
        self.static = args[0].static and args[-1].static and all(arg.static for arg in args[1:-1])

    def __repr__(self) -> str:
        return f"Op({self.name}: {self.type})"


V = TypeVar("V", bound=Value)


class _Interned(dict[Hashable, "ref[Any]"]):
    """Weak references to values, by what makes them equal.

    Dead entries are removed in batches, which costs far less than the callbacks of a `WeakValueDictionary`.
    """

    _capacity = 0

    def add(self, key: Hashable, value: V) -> V:
        if len(self) > self._capacity:
            for old, entry in self.copy().items():
                if entry() is None and self.get(old) is entry:
                    self.pop(old, None)
            self._capacity = 2 * len(self) + 4096
        self[key] = ref(value)
        return value


_interned = _Interned()


def _absent() -> Any:
    """Stands in for a dead reference."""


def const(type: ScalarType, number: Number) -> Const:
    """Integers wrap and floats round."""
    if type.is_int:
        key: Hashable = (type, number := type.wrap(int(number)))
    elif type is BOOL:
        key = (type, number := bool(number))
    else:
        with np.errstate(over="ignore"):
            number = float(np.float32(number) if type is F32 else number)
        key = (type, struct.pack("d", number))
    return _interned.get(key, _absent)() or _interned.add(key, Const(type, number))


TRUE: Value = const(BOOL, True)
FALSE: Value = const(BOOL, False)
ZERO: Value = const(I32, 0)
ONE: Value = const(I32, 1)


def builtin(name: str, axis: int = 0, type: ScalarType = I32) -> Value:
    """`global_id`, `local_id`, `group_id`, or another that the shader's stage has."""
    return _interned.get((name, axis), _absent)() or _interned.add((name, axis), Builtin(name, axis, type))


def number_of(value: Value) -> Number | None:
    return value.value if isinstance(value, Const) else None


def op(name: str, *operands: Operand, type: ScalarType | None = None, fast: bool = False) -> Value:
    """An operation, simplified in ways that change no bit. Only conversions need `type`."""
    primitive = PRIMITIVES[name]
    first = 1 if name in ("select", "pick") else 0
    # Plain loops, since this is the compiler's busiest function.
    for operand in operands[first:]:
        if isinstance(operand, Value):
            source = operand.type
            break
    args: Any = operands
    for operand in operands:
        if not isinstance(operand, Value):
            args = tuple([each if isinstance(each, Value) else const(source, each) for each in operands])
            break
    type = type or (BOOL if primitive.compares else _RESULTS.get(name, source))
    fast = fast and source.is_float
    # Identities, not the operands themselves: a key that held them would free a long chain recursively.
    key = (name, type, fast, *map(id, args))
    found: Value | None = _interned.get(key, _absent)()
    if found:
        return found
    assert source.dtype.kind in primitive.kinds and primitive.arity in (0, len(args)), (name, args)
    for arg in args[first:]:
        assert arg.type is source or name == "lane", (name, args)
    if isinstance(args[0], Const):
        if all(isinstance(arg, Const) for arg in args) and (folded := _folded(name, type, source, args)):
            return folded
        if name in _COMMUTATIVE and not source.is_float:
            return op(name, *args[::-1], type=type)
    return _simplify(name, type, args) or _interned.add(key, Op(name, type, args, fast))


@functools.lru_cache(maxsize=1024)
def _folded(name: str, type: ScalarType, source: ScalarType, args: tuple[Const, ...]) -> Const | None:
    number = fold(name, type, source, [arg.value for arg in args])
    return None if number is None else const(type, number)


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    return op("select", condition, if_true, if_false)


def cast(value: Value, type: ScalarType) -> Value:
    return op("ne", value, 0) if type is BOOL and value.type is not BOOL else op("cast", value, type=type)


def bitcast(value: Value, type: ScalarType) -> Value:
    return op("bitcast", value, type=type)


def is_op(value: Value, name: str) -> bool:
    return isinstance(value, Op) and value.name == name


def joined_axes(indices: Sequence[Value], shape: Sequence[Value]) -> tuple[Value, ...]:
    """Turns `a[k // n, k % n]` into `a[0, k]`, which has the same address if the rows are `n` long.

    No analysis of overlaps may see the result, since its last index runs past the end of a row.
    """
    made = list(indices)
    for axis in range(1, len(made)):
        if is_op(made[axis], "mod"):
            flat = made[axis].args[0]
            if made[axis - 1 : axis + 1] == [op(name, flat, shape[axis]) for name in ("floordiv", "mod")]:
                made[axis - 1 : axis + 1] = const(I32, 0), flat
    return tuple(made)


_RESULTS = {"quad": QUAD, "lane": U32}
_COMMUTATIVE = frozenset(["add", "mul", "and", "or", "xor", "min", "max", "eq", "ne"])
_RIGHT_IDENTITY = {
    **dict.fromkeys(["add", "sub", "or", "xor", "shl", "shr", "lsh", "rsh"], 0),
    **dict.fromkeys(["mul", "floordiv", "quot"], 1),
}


def _simplify(name: str, type: ScalarType, args: tuple[Value, ...]) -> Value | None:
    first = args[0]
    if name == "select":
        return _simplify_select(*args)
    if name == "pick":
        if isinstance(first, Const):
            return args[1 + min(max(int(first.value), 0), len(args) - 2)]
        return args[1] if all(arg is args[1] for arg in args[2:]) else None
    if name in ("cast", "bitcast") and first.type is type:
        return first
    if name == "cast" and is_op(first, "cast") and _holds_all(first.type, first.args[0].type):
        return cast(first.args[0], type)
    if name == "bitcast" and is_op(first, "bitcast"):
        return bitcast(first.args[0], type)
    if name == "not" and is_op(first, "not"):
        return first.args[0]
    if name == "lane" and is_op(first, "quad"):
        return first.args[int(number_of(args[1]) or 0)]
    if len(args) != 2 or name == "lane":
        return None
    if not first.type.is_float:
        return _simplify_integers(name, first, args[1])
    # The identities that start a reduction.
    for kept, other in (args, args[::-1]):
        number = number_of(other)
        if name == "add" and number == 0 and math.copysign(1, number) < 0:
            return kept
        if (name, number) in (("mul", 1), ("min", math.inf), ("max", -math.inf)):
            return kept
    return None


def _holds_all(type: ScalarType, source: ScalarType) -> bool:
    """Whether converting an integer to this 64-bit type keeps its value."""
    return source.is_int and source.size == 4 and (type is I64 or (type is U64 and source is U32))


def _as_i32(value: Value) -> Value | None:
    """Returns the `i32` that equals an `i64`, if its form shows one."""
    if value.type is not I64:
        return None
    if isinstance(value, Const):
        return const(I32, value.value) if I32.lowest <= value.value <= I32.highest else None
    return value.args[0] if is_op(value, "cast") and value.args[0].type is I32 else None


def _simplify_select(condition: Value, if_true: Value, if_false: Value) -> Value | None:
    if condition is TRUE or if_true is if_false:
        return if_true
    if condition is FALSE:
        return if_false
    if if_false is FALSE:
        return condition & if_true
    return condition | if_false if if_true is TRUE else None


def _simplify_integers(name: str, left: Value, right: Value) -> Value | None:
    if left is right:
        if name in ("and", "or", "min", "max"):
            return left
        if name in ("eq", "le", "ne", "lt"):
            return const(BOOL, name in ("eq", "le"))
        if name in ("sub", "xor"):
            return const(left.type, 0)
    if name in ("eq", "le", "ne", "lt") and (small := _as_i32(left)) and (other := _as_i32(right)):
        # This is cheaper, and Mesa gets the wide comparison with the greatest `i32` wrong.
        return op(name, small, other)
    if not isinstance(right, Const):
        return None
    if right.value == _RIGHT_IDENTITY.get(name):
        return left
    if right.value == 0 and name in ("mul", "and"):
        return right
    if name in ("and", "or") and right is const(left.type, -1):
        return left if name == "and" else right
    if name == "sub":
        return left + -right.value
    if name == "add" and is_op(left, "add") and isinstance(left.args[1], Const):
        return left.args[0] + (left.args[1].value + right.value)
    return None
