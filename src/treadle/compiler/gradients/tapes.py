"""The small routines that save values for the backward run, fetch them again, and add up cotangents."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from treadle import ir
from treadle.compiler.fusion.outlines import View
from treadle.compiler.programs.pooling import Relocator, word_of
from treadle.graph import own_routines
from treadle.graph.nodes import ArrayName, Call, as_value
from treadle.graph.routines import Routine

Leaves = tuple[tuple[int, ir.ScalarType], ...]
"""The offset and the type of some numbers in an element."""
_WIDEST = 64


def nest(shape: Sequence[ir.Value], indices: Sequence[ir.Slot], body: ir.Block) -> ir.Block:
    """Loops whose iterations are known to be independent."""
    for index, extent in reversed(list(zip(indices, shape, strict=True))):
        body = [
            ir.For(
                index, ir.ZERO, extent, ir.ONE, body, "array", nest="none" if index is indices[-1] else "axis"
            )
        ]
    return body


def views_of(call: Call) -> list[View]:
    """A program's arrays have constant shapes."""
    function = call.routine.function
    given = ir.Rewriter({x: as_value(y, x.type) for x, y in zip(function.params, call.numbers, strict=True)})
    shapes = (tuple(int(ir.number_of(x) or 0) for x in given.values(each.shape)) for each in function.buffers)
    return [
        View(shape, each.itemsize, each.unit) for shape, each in zip(shapes, function.buffers, strict=True)
    ]


def size_of(view: View) -> int:
    return math.prod(view.shape) * view.itemsize


def in_words(array: ArrayName) -> View:
    word = word_of(array)
    return View((array.nbytes // word.size,), word.size, word)


class ZeroingCall(Call):
    """Zeroes an array as words, whatever it holds."""


def clearing(array: ArrayName) -> Call:
    shape, itemsize, word = in_words(array)
    return ZeroingCall.of(own_routines.zeroer(1, itemsize, word), [array], [*shape], clears=True)


@functools.lru_cache(maxsize=256)
def _mover(rank: int, itemsize: int, unit: ir.ScalarType | None, leaves: Leaves, adds: bool) -> Routine:
    extents, indices = (
        [ir.Param("extent", ir.I32) for _ in range(rank)],
        [ir.Slot("index", ir.I32) for _ in range(rank)],
    )
    source, target = (ir.Buffer(name, (*extents,), itemsize, unit) for name in ("source", "target"))
    body: ir.Block = []
    for offset, type in leaves:
        place = (*indices,), ir.const(ir.I32, offset), type
        loads = [ir.Load(each, *place) for each in [target, source][not adds :]]
        body += [*loads, ir.Store(target, *place, loads[0] + loads[1] if adds else loads[0])]
    name = "accumulate" if adds else "save"
    return Routine.of(ir.Function(name, (source, target), (*extents,), nest(extents, indices, body)))


def copying(source: ArrayName, target: ArrayName, view: View) -> Call:
    """With the view that a neighbouring call has, the two may fuse."""
    word = view.unit or ir.U32
    if view.itemsize > _WIDEST:
        view = View((size_of(view) // word.size,), word.size, word)
    leaves = tuple((offset, word) for offset in range(0, view.itemsize, word.size))
    return Call.of(
        _mover(len(view.shape), view.itemsize, word, leaves, False), [source, target], [*view.shape]
    )


def adding(source: ArrayName, target: ArrayName, itemsize: int, leaves: Leaves) -> Call:
    """Adds these floats of each element."""
    unit = leaves[0][1]
    if leaves == tuple((offset, unit) for offset in range(0, itemsize, unit.size)):
        routine, itemsize = _mover(1, unit.size, unit, ((0, unit),), True), unit.size
    else:
        routine = _mover(1, itemsize, None, leaves, True)
    return Call.of(routine, [source, target], [target.nbytes // itemsize])


@functools.lru_cache(maxsize=1024)
def _over_rows(routine: Routine, places: tuple[int, ...]) -> Routine:
    function, rows, row = routine.function, ir.Param("rows", ir.I32), ir.Param("row", ir.I32)
    buffers = [
        replace(x, shape=(rows, *x.shape)) if at in places else x for at, x in enumerate(function.buffers)
    ]
    body = Relocator({function.buffers[at]: (buffers[at], row, 0) for at in places})
    made = replace(
        function,
        buffers=(*buffers,),
        params=(*function.params, rows, row),
        body=body.block(function.body),
        results=body.values(function.results),
    )
    return Routine.of(made)


def in_row(call: Call, places: Sequence[int], rows: int, row: ir.Value) -> Call:
    """Makes a call use one row of each of the arrays at these places."""
    if rows == 1 or not places:
        return call
    return replace(call, routine=_over_rows(call.routine, (*places,)), numbers=[*call.numbers, rows, row])


def stored_as(type: ir.ScalarType) -> ir.ScalarType:
    return ir.U32 if type is ir.BOOL else type


@functools.lru_cache(maxsize=1024)
def _number_mover(types: tuple[ir.ScalarType, ...], saves: bool) -> Routine:
    length, first = ir.Param("length", ir.I32), ir.Param("first", ir.I32)
    buffer, values = ir.Buffer("saved", (length,), 8, None), [ir.Param("number", type) for type in types]
    places = [(buffer, (first + at,), ir.ZERO, stored_as(type)) for at, type in enumerate(types)]
    if saves:
        stores: ir.Block = [
            ir.Store(*at, value=ir.cast(x, at[-1])) for at, x in zip(places, values, strict=True)
        ]
        return Routine.of(ir.Function("save", (buffer,), (length, first, *values), stores), is_scalar=True)
    loads = [ir.Load(*place) for place in places]
    function = ir.Function("fetch", (buffer,), (length, first), [*loads], (*map(ir.cast, loads, types),))
    return Routine.of(function, is_scalar=True)


def moving_numbers(array: ArrayName, first: ir.Value, numbers: Sequence[Any], *, saves: bool) -> Call:
    """Stores numbers in an array's slots of 8 bytes, or loads them into `Held`s."""
    routine, given = _number_mover(tuple(each.type for each in numbers), saves), [array.nbytes // 8, first]
    return (
        Call.of(routine, [array], [*given, *numbers])
        if saves
        else Call.of(routine, [array], given, results=(*numbers,))
    )
