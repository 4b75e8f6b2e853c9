"""The rules of type: what two operands or two assignments have in common, and what converts to what."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from treadle import ir
from treadle.frontend.builder import Builder
from treadle.frontend.values import BOOL, U8, Data, Weak, elements, is_literal, is_number, shown
from treadle.lang.types import (
    EnumType,
    FixedType,
    MatrixType,
    NumberType,
    SequenceType,
    ShapedType,
    StructType,
    TupleType,
    ValueType,
    VectorType,
    scalar_type,
)


class Kind(NamedTuple):
    """A type, and whether it is still open to change."""

    type: ValueType
    weak: Weak | None = None
    is_byte: bool = False
    """Of an i32: whether it is an unchanged u8, which may be stored as one again."""


def kind_of(value: Any) -> Kind | None:
    """None for a value that exists only at compile time."""
    if isinstance(value, Data):
        return Kind(value.type, value.weak, value.is_byte)
    if type(value) is bool:
        return Kind(BOOL)
    if type(value) is float:
        return Kind(scalar_type(ir.F32), Weak())
    if type(value) is int:
        return Kind(scalar_type(_holding(Weak(value, value))), Weak(value, value))
    return None


def _holding(weak: Weak) -> ir.ScalarType:
    if ir.I32.lowest <= weak.low and weak.high <= ir.I32.highest:
        return ir.I32
    return ir.I64 if weak.high <= ir.I64.highest else ir.U64


def scalar_of(type: ValueType) -> ir.ScalarType | None:
    """The scalar of a number, or of a vector, matrix or `Fixed` of numbers."""
    while isinstance(type, SequenceType):
        type = type.element
    return type.scalar if isinstance(type, NumberType) else None


def with_scalar(type: ValueType, scalar: ir.ScalarType) -> ValueType:
    if isinstance(type, FixedType):
        return FixedType(with_scalar(type.element, scalar), type.length)
    if isinstance(type, (VectorType, MatrixType)):
        return type if type.scalar is scalar else type.__class__(scalar, type.length)
    return scalar_type(scalar)


def widened(kind: Kind) -> Kind:
    scalar = scalar_of(kind.type)
    if kind.weak is None or scalar is None or scalar.size == 8:
        return kind
    return Kind(with_scalar(kind.type, ir.F64 if scalar.is_float else ir.I64), kind.weak)


def join(a: Kind, b: Kind) -> Kind | None:
    """The kind that holds both. A number goes with a vector or matrix as each of its components."""
    if a.type == b.type:
        is_byte = (a.is_byte or b.is_byte) and all(
            x.is_byte or (x.weak and _fits_byte(x.weak)) for x in (a, b)
        )
        return Kind(a.type, a.weak.union(b.weak) if a.weak and b.weak else None, is_byte)
    if isinstance(a.type, StructType) and a.type.dtype == b.type.dtype:
        return a
    left, right = scalar_of(a.type), scalar_of(b.type)
    if left is None or right is None:
        return None
    outline = a.type if isinstance(a.type, ShapedType) or not b.type.shape else b.type
    if a.type.shape != b.type.shape and (
        not isinstance(outline, ShapedType) or (a.type.shape and b.type.shape)
    ):
        return None
    scalar, weak = _join_scalars(left, a.weak, right, b.weak)
    return Kind(with_scalar(outline, scalar), weak) if scalar else None


def _join_scalars(
    a: ir.ScalarType, weak_a: Weak | None, b: ir.ScalarType, weak_b: Weak | None
) -> tuple[ir.ScalarType | None, Weak | None]:
    if ir.BOOL in (a, b):
        return (b, weak_b) if a is ir.BOOL else (a, weak_a)
    if weak_a and weak_b:
        weak = weak_a.union(weak_b)
        floats = [scalar for scalar in (a, b) if scalar.is_float]
        return max(floats or (_holding(weak), a, b), key=lambda scalar: scalar.size), weak
    if weak_a:
        a, weak_a, b, weak_b = b, weak_b, a, weak_a
    if weak_b:
        if b.is_float and a.is_int:
            # The float is still a literal's, so `dx * (i + 0.5)` is exact to the precision of `dx`.
            return (ir.F64, None) if a.size == 8 else (b, weak_b)
        return (a if _fits_byte(weak_b) else a.loaded), None
    if a is b:
        return a, None
    a, b = sorted((a.loaded, b.loaded), key=lambda scalar: (scalar.is_float, scalar.size))
    return (
        b if b.is_float or a.is_signed == b.is_signed or (b.is_signed and a.size < b.size) else None
    ), None


def _fits_byte(weak: Weak) -> bool:
    return not weak.computed and weak.low >= 0 and weak.high <= 255


def common(b: Builder, kinds: Sequence[Kind]) -> Kind:
    """The join of several kinds, or an error."""

    def both(left: Kind, right: Kind) -> Kind:
        joined = join(left, right)
        if joined is not None:
            return joined
        if left.type.shape == right.type.shape and scalar_of(left.type) and scalar_of(right.type):
            remedy = f"Cast one of them, as in `{_caster(left.type)}(x)` or `{_caster(right.type)}(x)`."
            raise b.error(f"mixing {left.type} and {right.type} needs a cast", remedy)
        raise b.error(f"{left.type} and {right.type} do not go together", "Give both the same type and size.")

    return reduce(both, kinds)


def _caster(type: ValueType) -> str:
    return str(type) if type == BOOL or isinstance(type, EnumType) else f"td.{type}"


def settle(b: Builder, kind: Kind) -> tuple[Kind, frozenset[int]]:
    """For a weak value that is made here: its kind, in 64 bits if a later use needs them, and its origin."""
    if kind.weak is None:
        return kind, frozenset()
    key = b.fresh_key("weak")
    return widened(kind) if key in b.plan.wide else kind, frozenset([key])


def literal(b: Builder, value: ir.Number, scalar: ir.ScalarType) -> ir.Value:
    if scalar.is_float:
        try:
            made = ir.const(scalar, value)
            if math.isfinite(made.value) or not math.isfinite(value):
                return made
        except OverflowError:
            pass
    elif scalar is ir.BOOL or scalar.lowest <= value <= scalar.highest:
        return ir.const(scalar.loaded, value)
    raise b.error(
        f"the literal {shown(value)} does not fit {scalar}", "Cast the other operand to a type that holds it."
    )


def cast_leaves(b: Builder, value: Any, scalar: ir.ScalarType) -> tuple[ir.Value, ...]:
    """The leaves of a literal, or of a value made of numbers, as an explicit cast gives them."""
    if is_literal(value):
        if isinstance(value, float) and scalar.is_int:
            return cast_leaves(b, Data(scalar_type(ir.F64), (ir.const(ir.F64, value),)), scalar)
        return (literal(b, value, scalar),)
    source = value.leaf.type
    if value.weak and scalar.size == 8 and source.is_float == scalar.is_float:
        b.plan.wide |= value.origins
    if value.whole is not None and scalar.is_float:
        return (ir.cast(value.whole, scalar),)
    if value.whole is not None and scalar.size == 8:
        return (ir.cast(value.whole, scalar),) if scalar.is_signed else (ir.cast(value.leaf, scalar),)
    if scalar is not ir.U8 or scalar_of(value.type) is ir.U8:
        return tuple(_cast(leaf, scalar.loaded) for leaf in value.leaves)
    whole = [ir.cast(leaf, ir.I32) for leaf in value.leaves]
    return tuple(
        ir.op("min", ir.op("max", leaf, 0), 255) if source.is_float else leaf & 255 for leaf in whole
    )


def _cast(leaf: ir.Value, scalar: ir.ScalarType) -> ir.Value:
    """A choice of constants is made in the new type, so that `0xEDB88320 if c else 0` needs no i64."""
    if ir.is_op(leaf, "select") and all(isinstance(arg, ir.Const) for arg in leaf.args[1:]):
        return ir.select(leaf.args[0], *(ir.cast(arg, scalar) for arg in leaf.args[1:]))
    return ir.cast(leaf, scalar)


def _is_implicit(b: Builder, value: Any, kind: Kind, source: ir.ScalarType, target: ir.ScalarType) -> bool:
    if source is target or source is ir.BOOL or target.is_float:
        return True
    if source.is_float:
        return False
    if target is ir.BOOL:
        return is_literal(value) and value in (0, 1)
    if kind.weak:
        for end in kind.weak[:2]:
            literal(b, end, target)
        return target is not ir.U8 or _fits_byte(kind.weak)
    if target is ir.U8:
        return kind.is_byte
    return source.loaded.is_signed == target.is_signed or (target.is_signed and source.size < target.size)


def convert(b: Builder, value: Any, type: ValueType, subject: str) -> Data:
    """A value as it is stored in `subject`, which has this type."""
    if isinstance(value, Data) and value.type == type:
        return value if value.weak is None else Data(type, value.leaves)
    kind = kind_of(value)
    if kind is None:
        parts = type.parts()
        if isinstance(value, tuple) and len(value) == len(parts) > 0 and not isinstance(type, StructType):
            items = (convert(b, item, part, subject) for item, (_, part) in zip(value, parts, strict=True))
            return Data(type, tuple(leaf for item in items for leaf in item.leaves))
    elif kind.type.dtype.names:
        if (kind.type.dtype, kind.type.shape) == (type.dtype, type.shape):
            return Data(type, value.leaves)
    else:
        source, target = scalar_of(kind.type), scalar_of(type)
        repeats = is_number(value) and isinstance(type, ShapedType)
        if source and target and (repeats or kind.type.shape == type.shape):
            if not _is_implicit(b, value, kind, source, target):
                raise b.error(
                    f"storing {shown(value)} in {subject}, which is {type}, needs a cast",
                    f"Write `{_caster(type)}(...)` around the value, or change the type of {subject}.",
                )
            return Data(type, cast_leaves(b, value, target) * (type.count if repeats else 1))
    raise b.error(
        f"{subject} is {type}, so it cannot hold {shown(value)}", f"Give it a value of type {type}."
    )


def materialise(b: Builder, value: Any, subject: str) -> Data:
    """A value as run-time data, in its own type."""
    if isinstance(value, tuple) and value:
        items = [materialise(b, item, subject) for item in value]
        return Data(TupleType([item.type for item in items]), tuple(x for item in items for x in item.leaves))
    kind = kind_of(value)
    if kind is None:
        raise b.error(
            f"{subject} cannot be {shown(value)}",
            "Use a number, a vector, a matrix, a struct or a tuple of them.",
        )
    return convert(b, value, kind.type, subject)


def unpacked(value: Data) -> Any:
    """A value as expressions see it: a tuple is a Python tuple, and u8 loads as i32."""
    if not isinstance(value.type, TupleType):
        return Data(scalar_type(ir.I32), value.leaves, is_byte=True) if value.type == U8 else value
    items, start = [], 0
    for item in value.type.items:
        items.append(unpacked(Data(item, value.leaves[start : start + item.count])))
        start += item.count
    return tuple(items)


def make_fixed(b: Builder, items: Sequence[Any]) -> Data:
    """`[a, b, c]`."""
    items = [make_fixed(b, item) if isinstance(item, tuple) else item for item in items]
    kinds = [kind for item in items if (kind := kind_of(item))]
    if not items or len(kinds) < len(items):
        raise b.error(
            "a list, or a tuple that is indexed at run time, needs one or more values of one type",
            "Use numbers, vectors or structs, or `td.local(T, n)` for a zeroed array.",
        )
    kind, origins = settle(b, common(b, kinds))
    leaves = tuple(leaf for item in items for leaf in convert(b, item, kind.type, "an element").leaves)
    return Data(FixedType(kind.type, len(items)), leaves, kind.weak, origins)


def items_of(b: Builder, value: Any) -> Sequence[Any]:
    """The items of something whose length is known at compile time."""
    if isinstance(value, tuple):
        return value
    if isinstance(value, Data) and isinstance(value.type, SequenceType):
        return [unpacked(item) for item in elements(value)]
    raise b.error(
        f"{shown(value)} cannot be taken apart into items",
        "Use a tuple, a vector or a Fixed here. For an array, write a `for` loop.",
    )
