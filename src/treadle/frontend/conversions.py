"""The typing rules: the common type of two operands or assignments, and which conversions need a cast."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from treadle import ir
from treadle.frontend.builder import Builder
from treadle.frontend.scalars import promotion
from treadle.frontend.scalars.widths import Width
from treadle.frontend.values import (
    BOOL,
    U8,
    ArrayView,
    Data,
    Leaves,
    Weak,
    elements,
    is_encoded,
    is_literal,
    is_number,
    is_scalar,
    shown,
)
from treadle.lang.types import (
    F32_OVERFLOW,
    EncodedType,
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
    resolve_value,
    scalar_type,
)


class Kind(NamedTuple):
    """The type of a value, with whether it is weak and so may still take another."""

    type: ValueType
    weak: Weak | None = None
    is_byte: bool = False
    """As in `Data`. It lets an unchanged u8 be stored as one again with no cast."""


def kind_of(value: Any) -> Kind | None:
    """Gives the kind of a value, or None if the value exists only at compile time."""
    if isinstance(value, Data):
        return Kind(value.type, value.weak, value.is_byte)
    if type(value) is bool:
        return Kind(BOOL)
    if type(value) is float:
        return Kind(scalar_type(ir.F64 if F32_OVERFLOW <= abs(value) < math.inf else ir.F32), Weak())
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


def natural_width(kind: Kind) -> Width:
    """The width that a weak value of this kind asks of its operands. A large literal needs 64 bits."""
    scalar = scalar_of(kind.type)
    if isinstance(kind.type, EncodedType):
        return Width.WIDE
    if scalar is None or scalar.size < 8:
        return Width.NARROW
    return Width.LONG if scalar.is_int and kind.weak and not kind.weak.keeps_width else Width.WIDE


def holding_literal(a: Kind, b: Kind) -> Kind | None:
    """Under NumPy's rules, the kind for a literal beside an integer type that cannot hold it."""
    for literal, other in ((a, b), (b, a)):
        dtype = promotion.promotable(*other)
        if (
            literal.weak
            and promotion.promotable(*literal) is int
            and isinstance(dtype, np.dtype)
            and dtype.kind in "iu"
        ):
            limits = np.iinfo(dtype)
            if dtype.itemsize < 8 and not limits.min <= literal.weak.low <= literal.weak.high <= limits.max:
                return Kind(scalar_type(ir.I64))
    return None


def join(a: Kind, b: Kind) -> Kind | None:
    """The least kind that holds both, or None. A number beside a vector stands for each of its components."""
    if any(isinstance(x.type, EncodedType) or (x.weak and x.weak.is_python) for x in (a, b)):
        types = [each for x in (a, b) if (each := promotion.promotable(*x)) is not None]
        if len(types) == 2:
            is_weak = all(x.weak or (x.type == BOOL and not x.is_byte) for x in (a, b))
            return Kind(*promotion.kind_for(promotion.result_type(*types), is_weak))
    if a.type == b.type:
        is_byte = (a.is_byte or b.is_byte) and all(
            x.is_byte or x.type == BOOL or (x.weak and _fits_byte(x.weak)) for x in (a, b)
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
        return _join_weak(a, weak_a, b, weak_b)
    if weak_a:
        a, weak_a, b, weak_b = b, weak_b, a, weak_a
    if weak_b:
        if b.is_float and a.is_int:
            # The float still has no width, so `dx * (a[i] + 0.5)` is exact to the precision of `dx`.
            return (ir.F64, None) if a.size == 8 else (b, weak_b)
        if not (a.is_float or _takes_type(b, weak_b, a.loaded)):
            return None, None
        return (a if _fits_byte(weak_b) else a.loaded), None
    if a is b:
        return a, None
    a, b = sorted((a.loaded, b.loaded), key=lambda scalar: (scalar.is_float, scalar.size))
    holds_both = b.is_float or a.is_signed == b.is_signed or (b.is_signed and a.size < b.size)
    return b if holds_both else None, None


def _join_weak(
    a: ir.ScalarType, weak_a: Weak, b: ir.ScalarType, weak_b: Weak
) -> tuple[ir.ScalarType | None, Weak]:
    weak, pairs = weak_a.union(weak_b), ((a, weak_a), (b, weak_b))
    if a.is_float or b.is_float:
        weak = weak._replace(is_literal=all(each.is_literal for scalar, each in pairs if scalar.is_float))
        return ir.F64 if weak.keeps_width or ir.F64 in (a, b) else ir.F32, weak
    if weak.is_literal:
        return max((_holding(weak), a, b), key=lambda scalar: scalar.size), weak
    scalars = {scalar for scalar, each in pairs if not each.is_literal}
    if scalars == {ir.I32, ir.U32}:
        return None, weak
    scalar = max(scalars, key=lambda scalar: scalar.highest)
    is_outgrown = weak.high > scalar.highest or weak.low < ir.I32.lowest
    return _holding(weak) if is_outgrown and scalar is not ir.U64 else scalar, weak


def _takes_type(scalar: ir.ScalarType, weak: Weak, target: ir.ScalarType) -> bool:
    """Whether a weak integer converts with no cast. One that is computed needs a cast to change sign."""
    return weak.is_literal or target.size == 8 or target.is_signed == (scalar is not ir.U32)


def _fits_byte(weak: Weak) -> bool:
    return not weak.computed and weak.low >= 0 and weak.high <= 255


def common(b: Builder, kinds: Sequence[Kind]) -> Kind:
    """Joins several kinds, and raises an error that suggests a cast if they have nothing in common."""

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


def _source(value: Data, scalar: ir.ScalarType) -> Data:
    return value.whole if value.whole is not None and scalar.is_float else value


def origin_of(value: Any, scalar: ir.ScalarType) -> int | None:
    """The key of the weak number that is read when a value is converted to this type, if there is one."""
    return _source(value, scalar).origin if isinstance(value, Data) else None


def cast_leaves(b: Builder, value: Any, scalar: ir.ScalarType, width: Width | None = None) -> Leaves:
    """Casts a literal, or a value made of numbers, as an explicit cast does, and gives the leaves.

    This is where a use chooses the narrow or the wide version of a weak value: by `width`, or else by the
    type.
    """
    width = width or (Width.WIDE if scalar.size == 8 else Width.LONG if scalar.is_float else Width.NARROW)
    b.widths.use(origin_of(value, scalar), width)
    return leaves_at(b, value, scalar, width)


def leaves_at(b: Builder, value: Any, scalar: ir.ScalarType, width: Width) -> Leaves:
    """Casts one version of a value. The narrow one stands in until a later pass computes the wide one."""
    if is_literal(value):
        if isinstance(value, float) and scalar.is_int:
            return (_converted(ir.const(ir.F64, value), scalar),)
        return (literal(b, value, scalar),)
    value = _source(value, scalar)
    is_wide = width is Width.WIDE or (width is Width.LONG and value.leaf.type.is_int)
    leaves = value.wide if is_wide and value.wide else value.leaves
    is_rounded = value.whole is not None or (value.weak and value.weak.keeps_width and not value.weak.wraps)
    if is_rounded and value.leaf.type is ir.I64 and scalar.is_int and scalar.size < 8:
        highest = scalar.loaded.highest
        leaves = tuple(ir.op("min", ir.op("max", leaf, ir.I32.lowest), highest) for leaf in leaves)
    target = scalar.loaded if scalar_of(value.type) is ir.U8 else scalar
    return tuple(_converted(leaf, target) for leaf in leaves)


def _converted(leaf: ir.Value, scalar: ir.ScalarType) -> ir.Value:
    if scalar is not ir.U8:
        return _cast(leaf, scalar)
    whole = ir.cast(leaf, ir.I32)
    return ir.op("min", ir.op("max", whole, 0), 255) if leaf.type.is_float else whole & 255


def _cast(leaf: ir.Value, scalar: ir.ScalarType) -> ir.Value:
    """Casts a choice of constants by casting each, so that `0xEDB88320 if c else 0` needs no i64."""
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
        if not _takes_type(source, kind.weak, target.loaded):
            return False
        # What is computed from run-time numbers may have any sign, and what was 64 bits has its own rule.
        if kind.weak.is_literal or (source.size > target.size >= 4 and not kind.weak.keeps_width):
            for end in kind.weak[:2]:
                literal(b, end, target)
        return target is not ir.U8 or _fits_byte(kind.weak)
    if target is ir.U8:
        return kind.is_byte
    return source.loaded.is_signed == target.is_signed or (target.is_signed and source.size < target.size)


def convert(b: Builder, value: Any, type: ValueType, subject: str, width: Width | None = None) -> Data:
    """Converts a value implicitly, to store it in something of this type, which errors call `subject`."""
    if isinstance(value, Data) and value.type == type and value.weak is None:
        return value
    is_numpys = is_encoded(value) or isinstance(type, EncodedType) or (b.numpy_rules and width is None)
    if is_numpys and is_scalar(value) and isinstance(promotion.promotable(type), np.dtype):
        from treadle.frontend.scalars import dtypes

        if promotion.type_of(value) is complex and type.dtype.kind not in "cb":
            remedy = "Take its `.real` or its `abs`, or store it in a complex array."
            raise b.error(f"{subject} is {type}, which cannot hold a complex number", remedy)
        dtypes.require_fit(b, value, type.dtype)
        return Data(type, dtypes.cast(b, value, type.dtype).leaves)
    if isinstance(value, Data) and value.type == type and type.alignment < 8:
        return Data(type, value.leaves)
    if isinstance(value, Data) and value.any_true is not None and type == BOOL:
        return value.any_true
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
            return Data(type, cast_leaves(b, value, target, width) * (type.count if repeats else 1))
    remedy = f"Give it a value of type {type}."
    if isinstance(value, ArrayView):
        remedy += " To add arrays up, start from `np.zeros_like(a)` and not from 0, in a call of `sum` too."
    raise b.error(f"{subject} is {type}, so it cannot hold {shown(value)}", remedy)


def materialise(b: Builder, value: Any, subject: str, *, as_result: bool = False) -> Data:
    """Makes run-time `Data` of a literal or a tuple, in the type that it has when nothing else says."""
    if as_result and b.numpy_rules and is_scalar(value):
        return convert(b, value, resolve_value(promotion.result_type(promotion.type_of(value))), subject)
    if isinstance(value, tuple) and value:
        items = [materialise(b, item, subject, as_result=as_result) for item in value]
        return Data(TupleType([item.type for item in items]), tuple(x for item in items for x in item.leaves))
    kind = kind_of(value)
    if kind is None:
        raise b.error(
            f"{subject} cannot be {shown(value)}",
            "Use a number, a vector, a matrix, a struct or a tuple of them.",
        )
    return convert(b, value, kind.type, subject, natural_width(kind))


def unpacked(value: Data) -> Any:
    """Gives stored data as expressions see it: a tuple becomes a Python tuple, and a u8 an i32."""
    if not isinstance(value.type, TupleType):
        return Data(scalar_type(ir.I32), value.leaves, is_byte=True) if value.type == U8 else value
    return tuple(map(unpacked, elements(value)))


def items_of(b: Builder, value: Any) -> Sequence[Any]:
    """Takes apart a tuple, vector, matrix or `Fixed`, whose length is known at compile time."""
    if isinstance(value, tuple):
        return value
    if isinstance(value, Data) and isinstance(value.type, SequenceType):
        return [unpacked(item) for item in elements(value)]
    raise b.error(
        f"{shown(value)} cannot be taken apart into items",
        "Use a tuple, a vector or a Fixed here. For an array, write a `for` loop.",
    )
