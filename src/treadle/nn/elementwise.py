"""Kernels that compute each element by itself, reading their operands through any layout.

They run over the rows and columns of the result, so all those of one shape can share a dispatch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NamedTuple, TypeVar

import numpy as np

import treadle as td
from treadle import Array, i32, ivec4, vec4
from treadle.nn.graph import BOOL, F32, I32, DType, Evaluation, LazyNode, NodeView, Recipe, deferred, zeros
from treadle.nn.layouts import Layout, Shape, broadcast, merged

Function = Callable[..., Any]
Operand = NodeView | Layout | float
"""A tensor's value, a number, or a `Layout`, which stands for the position that it gives each element."""

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
R = TypeVar("R")

_SHORT_ROW, _LONG_ARRAY = 8, 4096
CASTS: dict[DType, Any] = {F32: td.f32, I32: td.i32, BOOL: bool}


class _Addressing(NamedTuple):
    """The part of a layout that is compiled into a kernel. The offset and the first extent are arguments."""

    has_offset: bool
    rows: tuple[tuple[int, int, int], ...] | None = None
    """For each outer axis: the row number's divisor, its extent or 0, and its stride. None if dense."""
    column_stride: int = 1


class _OperandSource(NamedTuple):
    """Where a kernel finds an operand."""

    array: int | None = None
    path: _Addressing | None = None
    is_float: bool = False


@functools.lru_cache(maxsize=2048)
def _path_of(layout: Layout) -> _Addressing:
    if layout.is_dense:
        return _Addressing(bool(layout.offset))
    axes = [pair for pair in zip(layout.shape, layout.strides, strict=True) if pair[0] != 1]
    runs = merged(*zip(*axes[:-1], strict=True)) if axes[:-1] else []
    rows = tuple(
        (math.prod(extent for extent, _ in runs[at + 1 :]), extent if at else 0, stride)
        for at, (extent, stride) in enumerate(runs)
        if stride
    )
    return _Addressing(bool(layout.offset), rows, axes[-1][1])


def _position(path: _Addressing) -> Function:
    has_offset, rows, column_stride = path

    def position(i: int, j: int, columns: int, offset: int) -> int:
        if rows is None:
            found = i * columns + j
        else:
            found = 0
            for divisor, extent, stride in rows:
                found += (i // divisor % extent if extent else i // divisor) * stride
            found += j * column_stride
        return offset + found if has_offset else found

    return position


def _reader(slot: int, source: _OperandSource) -> Function:
    array, is_float = source.array, source.is_float
    if source.path is None:
        return lambda i, j, columns, arrays, floats, integers: floats[slot] if is_float else integers[slot]
    position = _position(source.path)
    if array is None:
        return lambda i, j, columns, arrays, floats, integers: position(i, j, columns, integers[slot])
    return lambda i, j, columns, arrays, floats, integers: arrays[array][
        position(i, j, columns, integers[slot])
    ]


@functools.lru_cache(maxsize=2048)
def _kernel(function: Function, sources: tuple[_OperandSource, ...], dtype: DType, name: str) -> td.Kernel:
    readers, cast = tuple(_reader(*each) for each in enumerate(sources)), CASTS[dtype]

    def loop(out: Any, rows: int, columns: int, floats: Any, integers: Any, arrays: Any) -> None:
        for i, j in td.grid(rows, columns):
            operands: Any = ()
            for read in readers:
                operands = (*operands, read(i, j, columns, arrays, floats, integers))
            out[i * columns + j] = cast(function(*operands))

    def of_0(out: Array[R], m: i32, n: i32, x: vec4, k: ivec4) -> None:
        loop(out, m, n, x, k, ())

    def of_1(out: Array[R], m: i32, n: i32, x: vec4, k: ivec4, a: Array[A]) -> None:
        loop(out, m, n, x, k, (a,))

    def of_2(out: Array[R], m: i32, n: i32, x: vec4, k: ivec4, a: Array[A], b: Array[B]) -> None:
        loop(out, m, n, x, k, (a, b))

    def of_3(out: Array[R], m: i32, n: i32, x: vec4, k: ivec4, a: Array[A], b: Array[B], c: Array[C]) -> None:
        loop(out, m, n, x, k, (a, b, c))

    def of_4(
        out: Array[R], m: i32, n: i32, x: vec4, k: ivec4, a: Array[A], b: Array[B], c: Array[C], d: Array[D]
    ) -> None:
        loop(out, m, n, x, k, (a, b, c, d))

    choices: tuple[Any, ...] = (of_0, of_1, of_2, of_3, of_4)
    chosen = choices[len({source.array for source in sources} - {None})]
    chosen.__name__ = name
    return td.kernel(chosen)


_functions: dict[CodeType, Function] = {}
"""The first function seen for each code object. A lambda is a new object each time that its line runs."""


def _space(shape: Shape, layouts: Sequence[Layout]) -> tuple[int, int]:
    size = math.prod(shape)
    columns = next((extent for extent in reversed(shape) if extent != 1), 1)
    # Short rows would leave most of a vector idle, which costs a long array more than fusion could gain.
    if columns < _SHORT_ROW and size >= _LONG_ARRAY and all(layout.is_dense for layout in layouts):
        return 1, size
    return size // columns, columns


@functools.lru_cache(maxsize=4096)
def _spelling(
    function: Function, dtype: DType, name: str | None, *operands: Any
) -> tuple[Shape, tuple[Any, ...] | None]:
    """Gives the result's shape and, unless that is empty, the constants of `_run`.

    An operand is whether a number is a float, or else a shape, strides, whether there is an offset, and
    which array it is, if any.
    """
    name = name or function.__name__.strip("_<>")
    shape = broadcast([each[0] for each in operands if type(each) is tuple], name)
    if 0 in shape:
        return shape, None
    sources, layouts = [], []
    for each in operands:
        if type(each) is tuple:
            layouts.append(layout := Layout(*each[:3]).expanded(shape))
            sources.append(_OperandSource(each[3], _path_of(layout)))
        else:
            sources.append(_OperandSource(is_float=each))
    return shape, (_kernel(function, tuple(sources), dtype, name), *_space(shape, layouts))


def _run(
    work: Evaluation, kernel: td.Kernel, m: int, n: int, numbers: list[Any], out: td.Resident, *arrays: Any
) -> None:
    floats, integers = np.zeros(4, F32), np.zeros(4, I32)
    for slot, each in enumerate(numbers):
        with np.errstate(over="ignore"):
            (floats if type(each) is str else integers)[slot] = (
                float.fromhex(each) if type(each) is str else each
            )
    kernel(out, m, n, floats, integers, *arrays)


def apply(function: Function, *operands: Operand, dtype: DType = F32, name: str | None = None) -> NodeView:
    """Defers `function` of up to four operands, which broadcast. It may capture nothing but globals."""
    inputs: dict[LazyNode, int] = {}
    views, described, numbers = list[NodeView](), list[Any](), list[Any]()
    for each in operands:
        if isinstance(each, NodeView):
            if each.node not in inputs:
                inputs[each.node] = len(views)
                views.append(each)
            (shape, strides, number), array = each.layout, inputs[each.node]
            described.append((shape, strides, number != 0, array))
            numbers.append(number)
        elif isinstance(each, Layout):
            described.append((each.shape, each.strides, each.offset != 0, None))
            numbers.append(each.offset)
        else:
            described.append(isinstance(each, float))
            # As text, the two zeros differ and a NaN equals itself.
            numbers.append(each.hex() if isinstance(each, float) else int(np.int32(each)))
    shape, constants = _spelling(_functions.setdefault(function.__code__, function), dtype, name, *described)
    if constants is None:
        return zeros(shape, dtype)
    return deferred(shape, dtype, Recipe(_run, constants, (numbers,)), *views)


def copied(value: NodeView, dtype: DType | None = None) -> NodeView:
    return apply(lambda x: x, value, dtype=dtype or value.dtype, name="copy")


def converted(value: NodeView, dtype: DType) -> NodeView:
    return value if value.dtype == dtype else copied(value, dtype)


def whole(value: NodeView) -> NodeView:
    """Gives the value as all of a node, in order, which takes a copy if it is a slice or a transpose."""
    return value if value.is_whole else copied(value)


def reshaped(value: NodeView, shape: Shape) -> NodeView:
    layout = value.layout.reshaped(shape)
    return reshaped(copied(value), shape) if layout is None else value.seen_as(layout)


def full(shape: Shape, number: float, dtype: DType = F32) -> NodeView:
    return apply(lambda _, x: x, Layout(shape, (0,) * len(shape)), number, dtype=dtype, name="full")


@functools.lru_cache(maxsize=512)
def _placer(source: _Addressing, target: _Addressing) -> td.Kernel:
    old, new = _position(source), _position(target)

    @td.kernel
    def place(part: Array[A], out: Array[A], rows: i32, columns: i32, start: i32, offset: i32) -> None:
        # A slice never has an element twice.
        for i, j in td.grid(rows, columns, assume_independent=True):
            out[new(i, j, columns, offset)] = part[old(i, j, columns, start)]

    return place


def place(part: td.Resident, source: Layout, out: td.Resident, target: Layout) -> None:
    """Copies a view of `part` into a slice of `out` that has the same shape, and repeats no element."""
    rows, columns = _space(source.shape, (source, target))
    _placer(_path_of(source), _path_of(target))(part, out, rows, columns, source.offset, target.offset)


def _place_all(work: Evaluation, frames: Any, offsets: Any, out: td.Resident, *parts: td.Resident) -> None:
    for part, (source, target), (start, offset) in zip(parts, frames, offsets, strict=True):
        place(part, source._replace(offset=start), out, target._replace(offset=offset))


def placing(moves: Sequence[tuple[Layout, Layout]]) -> Recipe:
    """The recipe that copies a view of each input into a slice of the array that it writes."""
    frames = tuple([tuple([x._replace(offset=int(x.offset != 0)) for x in move]) for move in moves])
    offsets = [(source.offset, target.offset) for source, target in moves]
    return Recipe(_place_all, (frames,), (offsets,), needs_zeros=True)


def assembled(shape: Shape, dtype: DType, parts: Sequence[tuple[NodeView, Layout]]) -> NodeView:
    """Makes an array of zeros, with each part copied into its slice of it."""
    parts = [(converted(part, dtype), slot) for part, slot in parts if slot.size]
    recipe = placing([(part.layout, slot) for part, slot in parts])
    return deferred(shape, dtype, recipe, *(part for part, _ in parts))
