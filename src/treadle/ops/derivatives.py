"""The operations on floats while a gradient is being recorded. Each gives the bits that it always does."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from treadle import ir
from treadle.graph.routines import Routine
from treadle.lang import Array, Array2D, i32, parallel
from treadle.lang.gradients import custom_gradient, differentiator
from treadle.lang.types import ValueType
from treadle.ops.elements import element_of, folded_type
from treadle.ops.inputs import OperationInput, with_count
from treadle.ops.kernels import kernel, take_rows
from treadle.runtime import calls
from treadle.runtime.creation import allocated, arange, full, zeros_like
from treadle.runtime.operands import Operands
from treadle.runtime.residents import Resident, storage_of
from treadle.runtime.scalars import mark_of, raw_numbers, scalars_of
from treadle.runtime.settings import current
from treadle.structured.counts import Count, is_resident, parts

T = TypeVar("T")


def is_differentiated(values: Any) -> bool:
    if not (differentiator.get() and is_resident(values)):
        return False
    return any(type.is_float for _, type in element_of(parts(values)[0].dtype).leaves)


def _rows(elements: Resident, count: Count | None = None) -> Any:
    return with_count(elements.reshape(len(elements), math.prod(elements.shape[1:])), count)


def _flip(values: Array2D[T], out: Array2D[T]) -> None:
    for i in range(len(values)):
        for j in range(out.shape[1]):
            out[i, j] = values[len(values) - 1 - i, j]


def _flipped(elements: Resident, count: Count | None) -> Resident:
    kernel(_flip)(_rows(elements, count), _rows(made := zeros_like(elements)))
    return made


def scanned(scan: Callable[[Any], Any], values: Any) -> Any:
    """A scan's gradient is the same scan from the other end."""
    elements, count = parts(values)

    def backward(d: Any, _: Resident) -> Resident:
        return _flipped(parts(scan(with_count(_flipped(parts(d)[0], count), count)))[0], count)

    return custom_gradient(lambda x: scan(with_count(x, count)), backward)(elements)


def _put_back(moved: Array2D[T], origins: Array[i32], out: Array2D[T]) -> None:
    for i in parallel(len(moved), assume_independent=True):
        for j in range(out.shape[1]):
            out[origins[i], j] = moved[i, j]


def moved(name: str, by_key: Callable[..., Any], values: Any, key: Any, args: Any) -> Any:
    """`by_key` does the operation. Each cotangent goes back to where its element was."""
    elements, count = parts(values)

    def backward(d: Any, x: Resident, key: Any, args: Any) -> Any:
        d, length = parts(d[0] if name == "group_by" else d)
        if name != "compact":
            origins = by_key("argsort", with_count(x, count), key, args)
        elif callable(key):
            origins = by_key("argsort", with_count(x, count), _negation(key), args)
        else:
            origins = by_key(name, with_count(arange(len(x), dtype=np.int32), count), key, args)
        kernel(_put_back)(_rows(d, length), parts(origins)[0], _rows(made := zeros_like(x)))
        return made, None, None

    return custom_gradient(lambda x, *rest: by_key(name, with_count(x, count), *rest), backward)(
        elements, key, args
    )


@functools.lru_cache(maxsize=256)
def _negation(keep: Callable[..., Any]) -> Callable[..., Any]:
    def is_dropped(value: Any, *args: Any) -> bool:
        return not keep(value, *args)

    return is_dropped


def _add(terms: Array[T], out: Array[T]) -> None:
    for i in range(len(out)):
        out[i] += terms[i]  # type: ignore[operator]


def scatter(scatter_add: Callable[..., None], out: Resident, index: Any, values: Any) -> None:
    elements, count = parts(values)

    def forward(x: Resident) -> Resident:
        # Adding this changes no bit, not even that of another zero.
        scatter_add(sums := full(out.shape, -0.0, out.dtype), index, with_count(x, count))
        return sums

    def backward(d: Resident, x: Resident) -> Resident:
        positions, length = parts(index)
        kernel(take_rows)(_rows(d), with_count(positions, length), _rows(made := zeros_like(x)))
        return made

    kernel(_add)(custom_gradient(forward, backward)(elements).ravel(), out.ravel())


def _loaded(buffer: ir.Buffer, index: ir.Value, element: ValueType) -> list[Any]:
    return [ir.Load(buffer, (index,), ir.const(ir.I32, offset), type) for offset, type in element.leaves]


def _combining(combine: ir.Function, operands: Sequence[ir.Value], results: Sequence[ir.Var]) -> ir.Block:
    inlined = ir.Cloner(dict(zip(combine.params[-len(operands) :], operands, strict=True)))
    return [*inlined.block(combine.body), *map(ir.Set, results, inlined.values(combine.results))]


@functools.lru_cache(maxsize=256)
def _folding(routine: Routine, element: ValueType) -> tuple[Routine, Routine]:
    """Gives routines that combine a level's neighbours, and the initial value with the root."""
    combine, count, length = routine.function, element.count, ir.Param("length", ir.I32)
    below, above = (
        ir.Buffer(x, (ir.Param("capacity", ir.I32),), element.itemsize, element.unit)
        for x in ("below", "above")
    )
    sizes: Any = (*below.shape, *above.shape)
    own, results = combine.params[: -2 * count], [ir.Var("combined", x.loaded) for _, x in element.leaves]
    gets, pair = [*map(ir.Get, results)], ir.Slot("pair", ir.I32)
    left, right = (_loaded(below, pair * 2 + side, element) for side in (0, 1))
    stores = [ir.Store(above, (pair,), x.offset, x.storage, y) for x, y in zip(left, gets, strict=True)]
    paired = ir.If(
        pair * 2 + 1 < length,
        [*right, *_combining(combine, left + right, results)],
        [*map(ir.Set, results, left)],
    )
    loop = ir.For(
        pair, ir.ZERO, sizes[1], ir.ONE, [ir.If(pair * 2 < length, [*left, paired, *gets, *stores])], "array"
    )
    level = ir.Function("reduce", (*combine.buffers, below, above), (*own, *sizes, length), [loop])

    initial, root, gets = (
        combine.params[-2 * count : -count],
        _loaded(below, ir.ZERO, element),
        [*map(ir.Get, results)],
    )
    ending = ir.If(
        length > 0,
        [*root, *_combining(combine, [*initial, *root], results)],
        [*map(ir.Set, results, initial)],
    )
    last = ir.Function(
        "reduce", (*combine.buffers, below), (*own, *initial, sizes[0], length), [ending, *gets], (*gets,)
    )
    return Routine.of(level), Routine.of(last)


def reduced(given: OperationInput) -> Any:
    """Folds level by level, in calls whose gradients follow from that of `combine`."""
    assert given.function
    level, capacity, operands = given.values, given.capacity, given.function.operands
    element = folded_type(level.dtype, level.shape[1:])
    halving, ending = _folding(given.function.routine, element)
    length: Any = capacity if given.count is None else given.count + 0

    def call(routine: Routine, numbers: Sequence[Any], *levels: Resident) -> Any:
        made = Operands(
            [*operands.arrays, *map(storage_of, levels)], [*numbers, *map(len, levels)], operands.marks
        )
        made.extend(
            Operands([], [length])
            if isinstance(length, int)
            else Operands([], raw_numbers(length), [mark_of(length)])
        )
        return calls.submit(routine, made, current())

    while capacity > 1:
        above = allocated((capacity := -(-capacity // 2), *level.shape[1:]), level.dtype, is_blank=True)
        call(halving, operands.numbers[: -element.count], level, above)
        level, length = above, length - length // 2
    return scalars_of(element, *call(ending, operands.numbers, level))
