"""The runtime's own small routines, which treat a Resident as a flat array of elements."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Literal

from treadle import ir
from treadle.graph.routines import Routine
from treadle.lang.types import ValueType

_Leaves = Sequence[tuple[int, ir.ScalarType]]

_OUT_OF_RANGE = ir.Site(0, IndexError, "the index is out of range for the Resident", None)


def _flat_buffer(name: str, element: ValueType) -> tuple[ir.Buffer, ir.Param]:
    length = ir.Param("length", ir.I32)
    return ir.Buffer(name, (length,), element.itemsize, element.unit), length


def _loads(buffer: ir.Buffer, index: ir.Value, leaves: _Leaves) -> list[ir.Load]:
    return [ir.Load(buffer, (index,), ir.const(ir.I32, offset), leaf) for offset, leaf in leaves]


def _stores(
    buffer: ir.Buffer, indices: Sequence[ir.Value], leaves: _Leaves, values: Sequence[ir.Value]
) -> ir.Block:
    return [
        ir.Store(buffer, tuple(indices), ir.const(ir.I32, offset), leaf, value)
        for (offset, leaf), value in zip(leaves, values, strict=True)
    ]


def _everywhere(
    shape: Sequence[ir.Value], indices: Sequence[ir.Slot], body: ir.Block, mode: ir.LoopMode = "parallel"
) -> ir.Block:
    for index, extent in reversed(list(zip(indices, shape, strict=True))):
        nest: Literal["none", "axis"] = "none" if index is indices[-1] else "axis"
        body = [ir.For(index, ir.ZERO, extent, ir.ONE, body, mode, nest=nest)]
    return body


@functools.lru_cache(maxsize=256)
def picker(element: ValueType) -> Routine:
    """Returns a routine that reads one element, given the array's length and an index."""
    buffer, length = _flat_buffer("resident", element)
    index = ir.Param("index", ir.I32)
    bound = ir.Bound(index, length, _OUT_OF_RANGE)
    loads = _loads(buffer, bound, element.leaves)
    return Routine.of(
        ir.Function("element", (buffer,), (length, index), [bound, *loads], tuple(loads)), is_scalar=True
    )


@functools.lru_cache(maxsize=256)
def setter(element: ValueType) -> Routine:
    """Returns a routine that writes one element, given the array's length, an index and the numbers."""
    buffer, length = _flat_buffer("resident", element)
    index = ir.Param("index", ir.I32)
    values = [ir.Param("value", leaf.loaded) for _, leaf in element.leaves]
    bound = ir.Bound(index, length, _OUT_OF_RANGE)
    body = [bound, *_stores(buffer, [bound], element.leaves, values)]
    return Routine.of(ir.Function("element", (buffer,), (length, index, *values), body), is_scalar=True)


@functools.lru_cache(maxsize=256)
def index_checker(type: ir.ScalarType, axis: int) -> Routine:
    """Returns a routine that checks an index against an axis's length, and gives its position."""
    index, length = ir.Param("index", type), ir.Param("length", ir.I32)
    site = ir.Site(0, IndexError, f"the index is out of range for the Resident, on axis {axis}", None)
    bound = ir.Bound(index, length, site)
    return Routine.of(ir.Function("element", (), (index, length), [bound], (bound,)), is_scalar=True)


@functools.lru_cache(maxsize=256)
def filler(element: ValueType, is_single: bool) -> Routine:
    """Returns a routine that sets every element, given the length and the numbers of one element."""
    buffer, length = _flat_buffer("resident", element)
    values = [ir.Param("value", leaf.loaded) for _, leaf in element.leaves]
    index = ir.Slot("index", ir.I32)
    # An array of one element needs no loop, so that its store can ride in a neighbouring dispatch.
    stores = _stores(buffer, [ir.ZERO if is_single else index], element.leaves, values)
    body = stores if is_single else _everywhere(buffer.shape, [index], stores)
    return Routine.of(ir.Function("fill", (buffer,), (length, *values), body), is_scalar=is_single)


@functools.lru_cache(maxsize=256)
def copier(element: ValueType) -> Routine:
    """Returns a routine that copies a source to a target, given the length of each."""
    (source, taken), (target, length) = (_flat_buffer(name, element) for name in ("source", "target"))
    index = ir.Slot("index", ir.I32)
    loads = _loads(source, index, element.leaves)
    body = _everywhere(target.shape, [index], [*loads, *_stores(target, [index], element.leaves, loads)])
    return Routine.of(ir.Function("copy", (source, target), (taken, length), body))


@functools.lru_cache(maxsize=256)
def strided_copier(element: ValueType, rank: int) -> Routine:
    """Returns a routine that copies between views.

    It takes the source's length, offset and strides, then the target's, and then the shape of both.
    """
    indices = [ir.Slot("index", ir.I32) for _ in range(rank)]
    shape = [ir.Param("extent", ir.I32) for _ in indices]
    buffers, places, params = [], [], []
    for name in ("source", "target"):
        buffer, length = _flat_buffer(name, element)
        offset, *strides = (ir.Param(part, ir.I32) for part in ("offset", *["stride"] * rank))
        buffers.append(buffer)
        places.append(functools.reduce(operator.add, map(operator.mul, indices, strides), offset))
        params += [length, offset, *strides]
    loads = _loads(buffers[0], places[0], element.leaves)
    body = [*loads, *_stores(buffers[1], places[1:], element.leaves, loads)]
    loops = _everywhere(shape, indices, body, "array")
    return Routine.of(ir.Function("copy", tuple(buffers), (*params, *shape), loops))


@functools.lru_cache(maxsize=256)
def zeroer(ndim: int, itemsize: int, unit: ir.ScalarType) -> Routine:
    """Returns a routine that zeroes an array. It takes the shape that another call sees, so the two fuse."""
    extents = tuple(ir.Param("extent", ir.I32) for _ in range(ndim))
    buffer = ir.Buffer("resident", extents, itemsize, unit)
    indices = [ir.Slot("index", ir.I32) for _ in extents]
    leaves = [(offset, unit) for offset in range(0, itemsize, unit.size)]
    stores = _stores(buffer, indices, leaves, [ir.const(unit.loaded, 0)] * len(leaves))
    return Routine.of(ir.Function("zeros", (buffer,), extents, _everywhere(buffer.shape, indices, stores)))
