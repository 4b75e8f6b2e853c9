"""Makes weak numbers, in each version that the width inference has asked for. See `widths`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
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
from treadle.frontend.values import COMPUTED, Data, Leaves, Versions, is_number, number
from treadle.frontend.widths import Role, Width
from treadle.lang.types import FixedType, ValueType


def weak_number(leaf: ir.Value) -> Data:
    """A length or a loop's index. Only a 64-bit bound makes one that has 64 bits, and then it is typed."""
    made: Data = loosened(number(leaf))
    return made


def loosened(value: Any) -> Any:
    """A typed 32-bit number as a weak one of the same value. Anything else as it is."""
    is_typed = isinstance(value, Data) and value.weak is None
    return replace(value, weak=COMPUTED) if is_typed and value.leaf.type.size == 4 else value


def _scalar(kind: Kind) -> ir.ScalarType:
    scalar = scalar_of(kind.type)
    assert scalar is not None
    return scalar


def type_at(kind: Kind, width: Width | None) -> ValueType:
    """The type of one version. Here and below, None stands for the version that always exists."""
    scalar = _scalar(kind) if width else None
    if scalar is None or scalar.size == 8:
        return kind.type
    return with_scalar(kind.type, ir.F64 if scalar.is_float else ir.I64)


def _has_versions(kind: Kind) -> bool:
    return kind.weak is not None and natural_width(kind) is not Width.WIDE


def further_widths(b: Builder, kind: Kind, key: int) -> list[Width]:
    """The versions that a value needs, besides the one that always exists."""
    asked = b.plan.widths.get(key) if kind.weak else None
    if not asked:
        return []
    own = Width.LONG if _scalar(kind) is ir.F32 else natural_width(kind)
    return sorted(width for width in asked if width > own)


def leaves_of(b: Builder, value: Any, kind: Kind, width: Width | None, subject: str = "an operand") -> Leaves:
    """A value as an operand of one version of something of this kind."""
    if width is None:
        return convert(b, value, kind.type, subject, natural_width(kind) if kind.weak else None).leaves
    scalar = scalar_of(type_at(kind, width))
    assert scalar is not None
    leaves = tuple(leaf for item in _items(value) for leaf in leaves_at(b, item, scalar, width))
    return leaves * kind.type.count if is_number(value) else leaves


def _items(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for item in value:
            yield from _items(item)
    else:
        yield value


def note_sources(b: Builder, key: int, kind: Kind, values: Sequence[Any], role: Role = "integer") -> None:
    if _has_versions(kind):
        scalar = _scalar(kind)
        origins = [origin_of(item, scalar) for item in _items(tuple(values))]
        b.widths.define(key, "float" if scalar.is_float else role, origins)


def assembled(b: Builder, kind: Kind, key: int, make: Callable[[Width | None], Leaves]) -> Data:
    """The value under a key. `make` gives the leaves of each version, in order of width."""
    leaves = make(None)
    if not _has_versions(kind):
        return Data(kind.type, leaves, kind.weak, is_byte=kind.is_byte)
    note_sources(b, key, kind, (), "choice")
    made = {width: make(width) for width in further_widths(b, kind, key)}
    return Data(kind.type, leaves, kind.weak, Versions(key, made.get(Width.LONG), made.get(Width.WIDE)))


def derived(b: Builder, kind: Kind, sources: Sequence[Any], make: Callable[[Width | None], Leaves]) -> Data:
    """A value that is computed from others."""
    if not _has_versions(kind):
        return Data(kind.type, make(None), kind.weak)
    key = b.fresh_key("weak")
    note_sources(b, key, kind, sources)
    return assembled(b, kind, key, make)


def width_of_use(b: Builder, role: Role, kind: Kind, values: Sequence[Any]) -> Width | None:
    """The version for a comparison or a subscript, which has no width of its own."""
    if not _has_versions(kind):
        return None
    origins = [origin_of(value, _scalar(kind)) for value in values]
    if all(origin is None for origin in origins):
        return None
    key = b.fresh_key(role)
    b.widths.define(key, role, origins)
    return max(further_widths(b, kind, key), default=None)


def leaf_for(b: Builder, role: Role, value: Data) -> ir.Value:
    """A number as a condition or a subscript."""
    kind = Kind(value.type, value.weak)
    width = width_of_use(b, role, kind, [value])
    return leaves_of(b, value, kind, width)[0] if width else value.leaf


def make_fixed(b: Builder, items: Sequence[Any]) -> Data:
    """`[a, b, c]`."""
    items = [make_fixed(b, item) if isinstance(item, tuple) else item for item in items]
    kinds = [kind for item in items if (kind := kind_of(item))]
    if not items or len(kinds) < len(items):
        raise b.error(
            "a list, or a tuple that is indexed at run time, needs one or more values of one type",
            "Use numbers, vectors or structs, or `td.local(T, n)` for a zeroed array.",
        )
    kind = common(b, kinds)
    return derived(
        b,
        Kind(FixedType(kind.type, len(items)), kind.weak),
        items,
        lambda width: tuple(leaf for item in items for leaf in leaves_of(b, item, kind, width, "an element")),
    )
