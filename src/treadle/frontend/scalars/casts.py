"""Translates `int()`, `float()` and `bool()`, and annotations of those names. They give a number no width."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from treadle import ir
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import Kind, convert, kind_of, with_scalar
from treadle.frontend.scalars import arithmetic, weak
from treadle.frontend.signatures import is_weak
from treadle.frontend.values import COMPUTED, I32, Data, Leaves, Weak, is_literal, is_number, number
from treadle.lang.types import ValueType, scalar_type

_KEPT = Weak(computed=True, is_literal=False, keeps_width=True)


def _as_data(b: Builder, value: Any) -> Any:
    """Promotes a cast's argument. The only literals left by now are infinities and NaN, which become data."""
    return number(ir.const(ir.F32, value)) if is_literal(value) else arithmetic.operand(b, value)


def _to_integer(b: Builder, value: Data, as_float: Callable[[], Data]) -> Data:
    """Truncates a float. Both widths of the integer come from one float, so they differ only by overflow."""
    leaves = weak.tested_leaves(b, value)
    is_wide = value.leaf.type.size == 8
    kind = Kind(with_scalar(value.type, ir.I64 if is_wide else ir.I32), _KEPT if is_wide else COMPUTED)

    def make(wide: bool) -> Leaves:
        return tuple(ir.cast(leaf, ir.I64 if wide or is_wide else ir.I32) for leaf in leaves)

    made = weak.derived(b, kind, [value], make, "rounded")
    return replace(made, whole=as_float()) if is_number(value) and leaves is value.leaves else made


def from_whole(b: Builder, whole: Any) -> Data:
    """Makes the integer that `round` or `math.floor` gives. That of a typed `f64` is a typed `i64`."""
    whole = _as_data(b, whole)
    # An integer has no -0, and adding 0 takes it away.
    made = _to_integer(b, whole, lambda: arithmetic.binary(b, "add", whole, 0.0))
    return replace(made, weak=None) if whole.weak is None and whole.leaf.type is ir.F64 else made


def _truncated(x: ir.Value) -> ir.Value:
    """Gives `float(i64(x))` without leaving floats: it saturates, and is neither NaN nor -0."""
    whole, limit = ir.op("trunc", x) + 0.0, -float(ir.I64.lowest)
    beyond = ir.select(x > 0, ir.const(x.type, limit), ir.select(x < 0, ir.const(x.type, -limit), 0))
    return ir.select(ir.op("abs", x) < limit, whole, beyond)


def _int(b: Builder, given: Any) -> Any:
    value = _as_data(b, given)
    if is_literal(value):
        return value
    if value.leaf.type.is_float:
        return _to_integer(b, value, lambda: arithmetic.componentwise(b, _truncated, [value]))
    if value.leaf.type.size == 8:
        return value if value.weak else replace(value, weak=_KEPT._replace(wraps=True))
    if value.leaf.type is ir.I32:
        return replace(value, weak=COMPUTED)
    kind = Kind(I32, COMPUTED)
    narrow = (ir.cast(value.leaf, ir.I32),)
    return weak.derived(
        b, kind, [value], lambda wide: weak.leaves_of(b, value, kind, True) if wide else narrow
    )


def _float(b: Builder, given: Any) -> Any:
    value = _as_data(b, given)
    if is_literal(value):
        return float(value)
    is_wide = value.leaf.type is ir.F64 or (value.leaf.type.size == 8 and (value.weak or _KEPT).keeps_width)
    if value.leaf.type.is_float:
        return replace(value, weak=_KEPT if is_wide else COMPUTED)
    kind = Kind(scalar_type(ir.F64), _KEPT) if is_wide else Kind(scalar_type(ir.F32), COMPUTED)
    return weak.derived(b, kind, [value], lambda wide: weak.leaves_of(b, value, kind, wide))


BUILTINS: dict[type, Callable[[Builder, Any], Any]] = {
    int: _int,
    float: _float,
    bool: lambda b, value: number(arithmetic.truth(b, value)),
}


def as_float(b: Builder, value: Any) -> Any:
    """Converts a number that is annotated `float`. A float stays as it is, whatever its width."""
    if is_literal(value):
        return float(value)
    return value if value.leaf.type.is_float else _float(b, value)


def declaration(b: Builder, annotation: Any, type: ValueType) -> Callable[[Any, str], Any]:
    """Gives the function that converts each value assigned to a local with this annotation."""

    def converted(value: Any, subject: str) -> Any:
        kind = kind_of(value)
        if not (kind and is_weak(annotation) and is_number(value)):
            return convert(b, value, type, subject)
        if is_literal(value) and kind.type.itemsize < 8:
            # As data, so that its arithmetic is not Python's, which has more digits than the local.
            own = Kind(type, COMPUTED)
            return weak.derived(b, own, [], lambda wide: weak.leaves_of(b, value, own, wide, subject))
        if type.dtype.kind == "f":
            return as_float(b, value)
        is_signed = kind.type.dtype.kind == "i"
        return arithmetic.operand(b, value) if is_signed else convert(b, value, type, subject)

    return converted
