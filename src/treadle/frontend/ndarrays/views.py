"""Views that select or rearrange an array's elements: slices, transposes, reshapes and broadcasts."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any

from numpy.exceptions import AxisError

from treadle import ir
from treadle.frontend.arrays import access
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import items_of
from treadle.frontend.ndarrays import carried, fusion, nests
from treadle.frontend.ndarrays.failures import Piece, Shape, refuse, require
from treadle.frontend.scalars import dtypes, promotion
from treadle.frontend.values import AXES, ArrayView, Data, is_cut, is_number, is_scalar, shown
from treadle.ir.counting import flat_index


def reindexed(
    view: ArrayView, shape: Sequence[ir.Value], position: Sequence[ir.Value], **flags: Any
) -> ArrayView:
    """The view whose element at `AXES` is the one that `view` has at `position`."""
    return replace(view, shape=tuple(shape), indices=view.at(position), **flags)


def integer(b: Builder, value: Any) -> ir.Value:
    """Gives a length or a slice's bound as an `i32`. One that is too large for that saturates."""
    is_python = b.numpy_rules and is_number(value) and promotion.type_of(value) is int
    leaf = access.index_of(b, dtypes.as_python(b, value) if is_python else value)
    if leaf.type is ir.I32:
        return leaf
    leaf = ir.op("min", leaf, ir.I32.highest)
    return ir.cast(ir.op("max", leaf, -ir.I32.highest) if leaf.type.is_signed else leaf, ir.I32)


def integers(b: Builder, value: Any) -> Shape:
    """Takes a shape, which may be one integer, a tuple or a list."""
    return tuple(integer(b, item) for item in ([value] if is_number(value) else items_of(b, value)))


def constant_of(b: Builder, value: Any, subject: str) -> Any:
    """Gives an option as a Python value. If it is an argument, each of its values is compiled apart."""
    if isinstance(value, tuple) or (isinstance(value, Data) and not is_number(value)):
        return tuple(constant_of(b, item, subject) for item in items_of(b, value))
    if not isinstance(value, Data):
        return value
    number = b.sizes.pin(value.leaf)
    if number is None:
        raise b.error(f"{subject} must not depend on data or on a loop", "Use a constant or an argument.")
    return number


def axis_of(b: Builder, axis: Any, rank: int) -> int:
    number = constant_of(b, axis, "an axis")
    if not isinstance(number, int):
        raise b.error(f"an axis must be an integer, not {shown(axis)}", "Give one axis, such as 0 or -1.")
    if not -rank <= number < rank:
        raise refuse(b, AxisError, f"axis {number} is out of bounds for array of dimension {rank}")
    return number % rank


def axes_of(b: Builder, axis: Any, rank: int) -> tuple[int, ...]:
    """Takes one axis or several. None means all."""
    given = range(rank) if axis is None else constant_of(b, axis, "an axis")
    axes = tuple(axis_of(b, each, rank) for each in (given if isinstance(given, (tuple, range)) else [given]))
    if len(set(axes)) < len(axes):
        raise refuse(b, ValueError, "duplicate value in 'axis'")
    return axes


def only_element(b: Builder, view: ArrayView, error: type[Exception], message: str) -> Any:
    require(b, ir.op("eq", nests.size_of(view.shape), 1), error, message)
    return nests.element(b, view, [ir.ZERO] * len(view.shape))


def unwrapped(b: Builder, view: ArrayView) -> Any:
    """NumPy's functions give a number where an array would have no axes."""
    return view if view.shape else nests.element(b, view, ())


def sliced(b: Builder, cut: slice, extent: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Gives the first index, the step and the count of a slice."""
    sizes = b.sizes
    step = ir.ONE if cut.step is None else integer(b, cut.step)
    require(b, ir.op("ne", step, 0), ValueError, "slice step cannot be zero")
    falls = ir.FALSE if sizes.at_most(1, step) else ir.TRUE if sizes.at_most(step, -1) else step < 0
    low = -ir.cast(falls, ir.I32)
    high = extent + low

    def end(given: Any, default: ir.Value) -> ir.Value:
        if given is None:
            return default
        index = integer(b, given)
        # The caller may pass any number next, which should not need another translation.
        is_passed = index.static and not b.arrays.extents.issuperset(_parameters(index))
        if is_passed or not sizes.at_most(0, index):
            is_negative = not is_passed and sizes.at_most(index, -1)
            index = index + extent if is_negative else ir.select(index < 0, index + extent, index)
            index = index if not is_passed and sizes.at_most(low, index) else ir.op("max", index, low)
        return index if not is_passed and sizes.at_most(index, high) else ir.op("min", index, high)

    start, stop = end(cut.start, ir.select(falls, high, low)), end(cut.stop, ir.select(falls, low, high))
    gap = b.sizes.tidied(ir.select(falls, start - stop, stop - start))
    is_passed = gap.static and not b.arrays.extents.issuperset(_parameters(gap))
    gap = gap if not is_passed and sizes.at_most(0, gap) else ir.op("max", gap, 0)
    return start, step, ir.op("floordiv", gap - 1, ir.op("abs", step)) + 1


def _parameters(value: ir.Value) -> list[ir.Value]:
    return [leaf for leaf in ir.leaves([value]) if isinstance(leaf, ir.Param)]


def without_ellipsis(b: Builder, items: Sequence[Any], rank: int, taken: int) -> list[Any]:
    """Gives a subscript that names every axis. Its items take `taken` axes between them."""
    places = [at for at, item in enumerate(items) if item is ...]
    if len(places) > 1:
        raise refuse(b, IndexError, "an index can only have a single ellipsis ('...')")
    if taken > rank:
        message = f"too many indices for array: array is {rank}-dimensional, but {taken} were indexed"
        raise refuse(b, IndexError, message)
    at = places[0] if places else len(items)
    return [*items[:at], *[slice(None)] * (rank - taken), *items[at + 1 :]]


def subscript(b: Builder, view: ArrayView, items: Sequence[Any]) -> ArrayView:
    """Applies integers, slices, `None` and `...`."""
    items = without_ellipsis(b, items, len(view.shape), sum(x is not None and x is not ... for x in items))
    shape: list[ir.Value] = []
    position: list[ir.Value] = []
    cuts: list[tuple[bool, bool, bool]] = []
    for item in items:
        axis = len(position)
        if item is None:
            shape.append(ir.ONE)
        elif isinstance(item, slice):
            start, step, count = sliced(b, item, view.shape[axis])
            position.append(start if count is ir.ONE else AXES[len(shape)] * step + start)
            shape.append(count)
            cuts.append((count is ir.ONE, step is ir.ONE, count is view.shape[axis]))
        else:
            position.append(access.bounded(b, view, axis, item, is_trusted=b.frame.is_array_library))
            cuts.append((True, True, view.shape[axis] is ir.ONE))
    # A block is dense if single indices are followed by one run, and then only by whole axes.
    in_memory = [cuts[axis] for axis in view.order]
    while in_memory and in_memory[0][0]:
        del in_memory[0]
    is_dense = all(is_run and (is_whole or not at) for at, (_, is_run, is_whole) in enumerate(in_memory))
    return reindexed(view, shape, position, is_dense=view.is_dense and is_dense)


def transposed(view: ArrayView, axes: Sequence[int]) -> ArrayView:
    position = [AXES[axes.index(axis)] for axis in range(len(axes))]
    return reindexed(view, [view.shape[axis] for axis in axes], position)


def moving_axes(view: ArrayView) -> list[int]:
    """The axes that may have several elements, in the order of memory. If there is none, it gives one."""
    return [axis for axis in view.order if view.shape[axis] is not ir.ONE] or [0]


def is_row_major(view: ArrayView) -> bool:
    return view.is_dense and (moving := moving_axes(view)) == sorted(moving)


def _strides(b: Builder, view: ArrayView) -> list[tuple[ir.Value, ir.Value]] | None:
    """The extent and the stride of each axis of several elements, if the host knows them all."""
    buffer, flat = view.buffer, replace(view, indices=(carried.index_in_memory(view),))
    has_unknown_rows = getattr(buffer, "is_variable", False) and len(buffer.shape) > 1
    if has_unknown_rows or not carried.is_affine(*flat.indices):
        return None
    axes = [(extent, stride) for extent, (stride,) in zip(view.shape, carried.steps_of(flat), strict=True)]
    strides = [(extent, b.sizes.tidied(stride)) for extent, stride in axes]
    if not all(b.sizes.is_on_host(x) for pair in strides for x in pair):
        return None
    return [pair for pair in strides if b.sizes.pin(pair[0] > 1)]


def can_view(b: Builder, view: ArrayView, shape: Shape) -> bool:
    """Whether NumPy would give a view: two neighbouring axes must stay apart, or be evenly spaced."""
    if is_row_major(view) or not all(map(b.sizes.is_on_host, shape)) or (axes := _strides(b, view)) is None:
        return is_row_major(view)
    holds, before = ir.TRUE, ir.ONE
    for (extent, stride), (following, step) in itertools.pairwise(axes):
        before *= extent
        stays_apart = (ir.op("eq", before, nests.size_of(shape[:end])) for end in range(1, len(shape)))
        holds &= reduce(or_, stays_apart, ir.op("eq", stride, following * step))
    return bool(b.sizes.pin(holds))


def is_contiguous(b: Builder, view: ArrayView) -> bool:
    """Whether its elements lie side by side in row-major order, which may depend on the sizes."""
    if is_row_major(view) or carried.is_part(view) or (axes := _strides(b, view)) is None:
        return is_row_major(view)
    is_whole = can_view(b, view, (nests.size_of(view.shape),))
    return is_whole and all(b.sizes.pin(ir.op("eq", stride, 1)) for _, stride in axes[-1:])


def reshaped(b: Builder, view: ArrayView, shape: Shape) -> ArrayView:
    """Gives a view where NumPy would, and otherwise a copy. The sizes must be equal."""
    made, merges = regrouped(b, view, shape)
    if merges and not can_view(b, view, shape):
        made = regrouped(b, view := fusion.copied(b, view), shape)[0]
    # Computing the elements of joined axes where they are read would take a division for each.
    if merges and b.arrays.can_allocate and not b.is_in_loop and isinstance(view.buffer, fusion.Computed):
        fusion.require_stored(b, view.buffer)
    return made


def regrouped(b: Builder, view: ArrayView, shape: Shape) -> tuple[ArrayView, bool]:
    """Gives the view with another shape, and whether that joins several of its axes into one."""
    old = [extent for extent in view.shape if extent is not ir.ONE]
    new = [(axis, extent) for axis, extent in zip(AXES, shape, strict=False) if extent is not ir.ONE]
    first: list[ir.Value] = []
    last: list[ir.Value] = []
    # The axes at either end that stay as they are need no arithmetic.
    for end, kept in ((0, first), (-1, last)):
        while old and new and old[end] is new[end][1]:
            del old[end]
            kept.append(new.pop(end)[0])
    flat = flat_index([axis for axis, _ in new], [extent for _, extent in new])
    position, merges = [*first, *nests.unravelled(flat, old), *last[::-1]], len(old) > 1
    spread = iter(position)
    return reindexed(view, shape, [ir.ZERO if x is ir.ONE else next(spread) for x in view.shape]), merges


def flattened(b: Builder, view: ArrayView) -> ArrayView:
    return reshaped(b, view, (nests.size_of(view.shape),))


def broadcast_shape(
    b: Builder,
    shapes: Sequence[Shape],
    problem: str = "operands could not be broadcast together with shapes",
    error: type[Exception] = ValueError,
) -> Shape:
    rank = max(map(len, shapes), default=0)
    message: tuple[Piece, ...] = (problem, *(piece for shape in shapes for piece in (" ", shape)))
    result = [ir.ONE] * rank
    for shape in shapes:
        for axis, extent in enumerate(shape, rank - len(shape)):
            held = result[axis]
            if held is ir.ONE or extent is ir.ONE:
                result[axis] = extent if held is ir.ONE else held
            elif b.sizes.equal(held, extent):
                result[axis] = extent if isinstance(extent, ir.Const) else held
            elif b.sizes.equal(held, 1):
                result[axis] = extent
            elif not b.sizes.equal(extent, 1):
                is_one = ir.op("eq", held, 1)
                require(b, ir.op("eq", held, extent) | is_one | ir.op("eq", extent, 1), error, *message)
                result[axis] = ir.select(is_one, extent, held)
    return tuple(result)


def broadcast(b: Builder, view: ArrayView, shape: Shape, *message: Piece) -> ArrayView:
    """Stretches a view to a shape. With a message, it checks that the view fits."""
    position = []
    for axis, extent in enumerate(view.shape, len(shape) - len(view.shape)):
        wanted = shape[axis] if axis >= 0 else ir.ONE
        if extent is not ir.ONE and axis >= 0 and b.sizes.equal(extent, wanted):
            position.append(AXES[axis])
        elif b.sizes.equal(extent, 1):
            position.append(ir.ZERO)
        else:
            if message:
                require(b, ir.op("eq", extent, wanted) | ir.op("eq", extent, 1), ValueError, *message)
            position.append(ir.op("min", AXES[axis], extent - 1) if axis >= 0 else ir.ZERO)
    return reindexed(view, shape, position, is_dense=False)


def common_order(views: Sequence[ArrayView]) -> tuple[int, ...] | None:
    """The layout that NumPy gives a result of these broadcast operands. None is row-major."""

    def has_all_axes(view: ArrayView) -> bool:
        used = ir.leaves(view.indices)
        return all(axis in used or extent is ir.ONE for axis, extent in zip(AXES, view.shape, strict=False))

    orders = {view.order for view in views if has_all_axes(view)}
    return orders.pop() if len(orders) == 1 else None


def is_basic(item: Any) -> bool:
    return is_cut(item) or is_scalar(item)
