"""Loads and stores, one for each leaf, and the buffers of `Fixed` locals."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from treadle import ir
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import (
    Kind,
    convert,
    join,
    kind_of,
    scalar_of,
    unpacked,
    widened,
    with_scalar,
)
from treadle.frontend.values import Data, Live, Place, elements
from treadle.lang.types import FixedType, scalar_type

_UNROLLED_FILL = 16


def _addresses(place: Place) -> Iterator[tuple[tuple[ir.Value, ...], ir.Value, ir.ScalarType]]:
    if not place.indices:
        assert isinstance(place.type, FixedType)
        for position in range(place.type.length):
            yield from _addresses(Place(place.buffer, (ir.const(ir.I32, position),), place.type.element))
        return
    for position, (offset, storage) in enumerate(place.type.leaves):
        yield (
            place.indices,
            place.offset + (place.scattered[position] if place.scattered else offset),
            storage,
        )


def load(b: Builder, value: Any) -> Any:
    """The contents of a place. Any other value is already loaded."""
    if not isinstance(value, Place):
        return value.load(b) if isinstance(value, Live) else value
    span = b.span()
    leaves = tuple(b.emit(ir.Load(value.buffer, *address, span=span)) for address in _addresses(value))
    key = b.weak_buffers.get(value.buffer)
    if key is not None and (weak := b.plan.elements[key].weak):
        return Data(value.type, leaves, weak, frozenset([key]), shared=value.shared)
    return unpacked(Data(value.type, leaves, shared=value.shared))


def store(b: Builder, place: Place, value: Any) -> None:
    if place.buffer in b.weak_buffers:
        _learn_element(b, place, value)
    _store_leaves(b, place, convert(b, value, place.type, f"an element of `{place.buffer.name}`"))


def _store_leaves(b: Builder, place: Place, value: Data) -> None:
    span = b.span()
    for address, leaf in zip(_addresses(place), value.leaves, strict=True):
        b.emit(ir.Store(place.buffer, *address, leaf, span=span))


def _learn_element(b: Builder, place: Place, value: Any) -> None:
    """A list of literals takes the type of what is later stored in it, as any local does."""
    key, stored = b.weak_buffers[place.buffer], kind_of(value)
    scalar = scalar_of(stored.type) if stored else None
    if stored and scalar:
        _learn(b, key, Kind(scalar_type(scalar), stored.weak))


def _learn(b: Builder, key: int, kind: Kind) -> Kind:
    held = b.plan.elements.get(key, kind)
    b.plan.elements[key] = held = join(held, kind) or held
    return held


def spill(b: Builder, name: str, value: Data) -> Place:
    """Copies a `Fixed` to the buffer of a local that is stored through."""
    scalar = scalar_of(value.type) if value.weak else None
    key = b.plan.key(b.frame.key, name, value.type.shape, scalar and scalar.is_float)
    if scalar:
        kind = _learn(b, key, Kind(scalar_type(scalar), value.weak))
        scalar = scalar_of((widened(kind) if key in b.plan.wide else kind).type)
        assert scalar is not None
        value = convert(b, value, with_scalar(value.type, scalar), f"`{name}`")
    type = value.type
    assert isinstance(type, FixedType)
    extent = ir.const(ir.I32, type.length)
    buffer = b.frame.buffers.setdefault(
        (name, type), ir.Buffer(name, (extent,), type.element.itemsize, type.unit, "local")
    )
    if scalar:
        b.weak_buffers[buffer] = key
    elif buffer in b.weak_buffers:
        _learn_element(b, Place(buffer, (), type), value)
    b.emit(ir.Fresh(buffer))
    whole = Place(buffer, (), type)
    if type.length > _UNROLLED_FILL and value.leaves == value.leaves[: type.element.count] * type.length:
        loop = b.emit(ir.For(ir.Slot(name, ir.I32), ir.ZERO, extent, ir.ONE, []))
        b.within(
            loop.body,
            lambda: _store_leaves(b, Place(buffer, (loop.index,), type.element), elements(value)[0]),
        )
    else:
        _store_leaves(b, whole, value)
    return whole
