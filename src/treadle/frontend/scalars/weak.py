"""Makes weak numbers, with a 64-bit version where the width inference in `widths.py` has asked for one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from treadle import ir
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import (
    Kind,
    common,
    convert,
    kind_of,
    leaves_at,
    natural_width,
    origin_of,
    scalar_of,
    with_scalar,
)
from treadle.frontend.scalars.widths import Role, Width
from treadle.frontend.values import COMPUTED, Data, Leaves, is_number
from treadle.lang.types import FixedType, ValueType, scalar_type


def weak_number(leaf: ir.Value) -> Data:
    """Makes a length or a loop's index. It is weak, unless a 64-bit bound has given it that type."""
    return Data(scalar_type(leaf.type), (leaf,), COMPUTED if leaf.type.size == 4 else None)


def loosened(value: Any) -> Any:
    """Makes a typed 32-bit number weak, and leaves anything else as it is."""
    is_typed = isinstance(value, Data) and value.weak is None
    return replace(value, weak=COMPUTED) if is_typed and value.leaf.type.size == 4 else value


def _scalar(kind: Kind) -> ir.ScalarType:
    scalar = scalar_of(kind.type)
    assert scalar is not None
    return scalar


def wide_type(kind: Kind) -> ValueType:
    return with_scalar(kind.type, ir.F64 if _scalar(kind).is_float else ir.I64)


def _has_origin(kind: Kind) -> bool:
    return kind.weak is not None and natural_width(kind) is not Width.WIDE


def is_widened(b: Builder, kind: Kind, key: int) -> bool:
    return kind.weak is not None and key in b.inferred.widened and _scalar(kind).size == 4


def leaves_of(b: Builder, value: Any, kind: Kind, wide: bool, subject: str = "an operand") -> Leaves:
    """Converts a value to this kind, or to the kind's 64-bit version, and gives its leaves."""
    if not wide:
        return convert(b, value, kind.type, subject, natural_width(kind) if kind.weak else None).leaves
    scalar = ir.F64 if _scalar(kind).is_float else ir.I64
    leaves = tuple(leaf for item in _items(value) for leaf in leaves_at(b, item, scalar, Width.WIDE))
    return leaves * kind.type.count if is_number(value) else leaves


def _items(value: Any) -> list[Any]:
    return [item for part in value for item in _items(part)] if isinstance(value, tuple) else [value]


def note_sources(b: Builder, key: int, kind: Kind, values: Sequence[Any], role: Role) -> None:
    """Tells the width inference that `key` is computed from the values. `role` applies to integers only."""
    if _has_origin(kind):
        scalar = _scalar(kind)
        origins = [origin_of(item, scalar) for item in _items(tuple(values))]
        b.widths.define(key, "float" if scalar.is_float else role, origins)


def assembled(b: Builder, kind: Kind, key: int, make: Callable[[bool], Leaves]) -> Data:
    """Makes the weak value for a key. `make(False)` gives its leaves, and `make(True)` the wide ones."""
    leaves = make(False)
    if not _has_origin(kind):
        return Data(kind.type, leaves, kind.weak, is_byte=kind.is_byte)
    note_sources(b, key, kind, (), "choice")
    return Data(kind.type, leaves, kind.weak, key, make(True) if is_widened(b, kind, key) else None)


def derived(
    b: Builder, kind: Kind, sources: Sequence[Any], make: Callable[[bool], Leaves], role: Role = "integer"
) -> Data:
    """Makes a value that is computed from `sources`, with a new key if it is weak."""
    if not _has_origin(kind):
        return Data(kind.type, make(False), kind.weak)
    key = b.fresh_key("weak")
    note_sources(b, key, kind, sources, role)
    made = assembled(b, kind, key, make)
    if made.leaf.args and not ir.is_op(made.leaf, "cast"):
        b.widths.identify(key, made.leaves)
    return made


def tests_wide(b: Builder, kind: Kind, values: Sequence[Any]) -> bool:
    """Whether a comparison or a rounding of values of this kind takes their wide versions."""
    origins = [origin_of(value, _scalar(kind)) for value in values] if _has_origin(kind) else []
    if all(origin is None for origin in origins):
        return False
    b.widths.define(key := b.fresh_key("test"), "float test" if _scalar(kind).is_float else "test", origins)
    return is_widened(b, kind, key)


def tested_leaves(b: Builder, value: Data) -> Leaves:
    """Gives the version of a value to use when its truth is tested or it is rounded to an integer."""
    kind = Kind(value.type, value.weak)
    return leaves_of(b, value, kind, True) if tests_wide(b, kind, [value]) else value.leaves


def make_fixed(b: Builder, items: Sequence[Any]) -> Data:
    """Makes the `Fixed` array for a list such as `[a, b, c]`."""
    items = [make_fixed(b, item) if isinstance(item, tuple) else item for item in items]
    kinds = [kind for item in items if (kind := kind_of(item))]
    if not items or len(kinds) < len(items):
        raise b.error(
            "a list, or a tuple that is indexed at run time, needs one or more values of one type",
            "Use numbers, vectors or structs, or `td.local(T, n)` for a zeroed array.",
        )
    kind = common(b, kinds)

    def make(wide: bool) -> Leaves:
        return tuple(leaf for item in items for leaf in leaves_of(b, item, kind, wide, "an element"))

    return derived(b, Kind(FixedType(kind.type, len(items)), kind.weak), items, make)
