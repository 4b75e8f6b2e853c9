"""Emits loads and stores, one for each leaf, and gives buffers to the `Fixed` locals that are changed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from treadle import ir
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import Kind, convert, join, kind_of, scalar_of, unpacked, with_scalar
from treadle.frontend.scalars import weak
from treadle.frontend.values import BOOL, Data, Leaves, Place, Volatile, elements
from treadle.lang.types import FixedType, ValueType, scalar_type

_UNROLLED_FILL = 16


def _addresses(place: Place) -> Iterator[tuple[tuple[ir.Value, ...], ir.Value, ir.ScalarType]]:
    if not place.indices:
        assert isinstance(place.type, FixedType)
        for position in range(place.type.length):
            yield from _addresses(Place(place.buffer, (ir.const(ir.I32, position),), place.type.element))
        return
    for position, (offset, storage) in enumerate(place.type.leaves):
        distance = place.scattered[position] if place.scattered else offset
        yield place.indices, place.offset + distance, storage


def load(b: Builder, value: Any) -> Any:
    """Loads the contents of a `Place` or a `Volatile`, and leaves any other value as it is."""
    if not isinstance(value, Place):
        return value.load(b) if isinstance(value, Volatile) else value
    if not isinstance(value.buffer, ir.Buffer):
        from treadle.frontend.ndarrays import fusion

        return fusion.load(b, value)
    if value.buffer not in b.weak_buffers:
        leaves = _load_leaves(b, value)
        return unpacked(Data(value.type, leaves, shared=value.shared, is_byte=value.type == BOOL))
    key, kind, places = _versions(b, value)
    loaded = weak.assembled(b, kind, key, lambda wide: _load_leaves(b, places[wide]))
    return unpacked(replace(loaded, shared=value.shared))


def _load_leaves(b: Builder, place: Place) -> Leaves:
    span = b.span()
    return tuple(b.emit(ir.Load(place.buffer, *address, span=span)) for address in _addresses(place))


def _versions(b: Builder, place: Place) -> tuple[int, Kind, dict[bool, Place]]:
    """For a place in a local array of weak numbers, gives its key, its kind, and its place in each width."""
    key, wide = b.weak_buffers[place.buffer]
    kind = Kind(place.type, b.inferred.elements[key].weak)
    places = {False: place}
    if wide and kind.weak:
        scattered = place.scattered and tuple(2 * offset for offset in place.scattered)
        places[True] = Place(wide, place.indices, weak.wide_type(kind), place.offset * 2, scattered)
    return key, kind, places


def store(b: Builder, place: Place, value: Any) -> None:
    note_store(b, place.buffer)
    if isinstance(place.buffer, ir.Buffer):
        initialise(b, place, value)
    else:
        b.inferred.materialised.add(place.buffer.key)


def note_store(b: Builder, buffer: Any) -> None:
    """Notes when a buffer changes, since an array expression that reads it must be computed before that."""
    b.clock += 1
    b.arrays.stores.append((b.clock, buffer))


def initialise(b: Builder, place: Place, value: Any) -> None:
    """Stores without a note, in a new array or for a statement that makes one note for all its elements."""
    subject = f"an element of `{place.buffer.name}`"
    if place.buffer not in b.weak_buffers:
        _store_leaves(b, place, convert(b, value, place.type, subject).leaves)
        return
    # A list of literals takes the type of what is later stored in it, as any local does.
    if (stored := kind_of(value)) and (scalar := scalar_of(stored.type)):
        _learn(b, b.weak_buffers[place.buffer][0], Kind(scalar_type(scalar), stored.weak))
    key, kind, places = _versions(b, place)
    for wide, version in places.items():
        _store_leaves(b, version, weak.leaves_of(b, value, kind, wide, subject))
    weak.note_sources(b, key, kind, [value], "choice")


def _store_leaves(b: Builder, place: Place, leaves: Leaves) -> None:
    span = b.span()
    for address, leaf in zip(_addresses(place), leaves, strict=True):
        b.emit(ir.Store(place.buffer, *address, leaf, span=span))


def _learn(b: Builder, key: int, kind: Kind) -> Kind:
    held = b.inferred.elements.get(key, kind)
    b.inferred.elements[key] = held = join(held, kind) or held
    return held


def _buffer(name: str, type: ValueType) -> ir.Buffer:
    assert isinstance(type, FixedType)
    return ir.Buffer(name, (ir.const(ir.I32, type.length),), type.element.itemsize, type.unit, "local")


def spill(b: Builder, name: str, value: Data) -> Place:
    """Copies a `Fixed` into a buffer, for a local whose elements are assigned."""
    type, scalar = value.type, scalar_of(value.type) if value.weak else None
    key = b.inferred.key(b.frame.key, name, type.shape, scalar and scalar.is_float)
    if scalar:
        learned = _learn(b, key, Kind(scalar_type(scalar), value.weak))
        type = with_scalar(type, scalar_of(learned.type) or scalar)
    assert isinstance(type, FixedType)
    buffer = b.frame.buffers.setdefault((name, type), _buffer(name, type))
    if scalar and buffer not in b.weak_buffers:
        kind = Kind(type, learned.weak)
        wide = _buffer(name, weak.wide_type(kind)) if weak.is_widened(b, kind, key) else None
        b.weak_buffers[buffer] = key, wide
    _, wide = b.weak_buffers.get(buffer, (key, None))
    b.out += (ir.Fresh(each) for each in (buffer, wide) if each)
    whole, size = Place(buffer, (), type), type.element.count
    all_leaves = (value.leaves, value.wide or value.leaves)
    if type.length > _UNROLLED_FILL and all(each == each[:size] * type.length for each in all_leaves):
        loop = b.emit(ir.For(ir.Slot(name, ir.I32), ir.ZERO, buffer.shape[0], ir.ONE, []))
        b.within(loop.body, lambda: store(b, Place(buffer, (loop.index,), type.element), elements(value)[0]))
    else:
        store(b, whole, value)
    return whole
