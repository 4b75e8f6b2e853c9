"""Keeps an array in variables, where the array that a name holds depends on the path taken.

The variables hold whatever differs between the paths: the number of its buffer, where it starts along each
axis, and its extents. How a step along each axis moves through the buffer is best the same on all of them.
If it is not, the arrays are copied to row-major order. Where a store could tell such a copy from its
original, the variables hold an offset and strides instead, which serve any view but make for slower loops.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from operator import add, mul

from treadle import ir
from treadle.frontend.builder import Builder
from treadle.frontend.ndarrays import fusion, nests, storage
from treadle.frontend.sizes import Sizes, form_of, value_of
from treadle.frontend.values import AXES, ArrayView, ViewLayout, shown
from treadle.ir.counting import flat_index


def moves(index: ir.Value) -> bool:
    """Whether it depends on the position in a view."""
    return not set(ir.leaves([index])).isdisjoint(AXES)


def _split(view: ArrayView) -> tuple[tuple[ir.Value, ...], tuple[ir.Value, ...]]:
    """Gives the part of each index that depends on the position, and the rest."""
    steps, starts = [], []
    for index in view.indices:
        form = form_of(index)
        moving = {atom: times for atom, times in form.items() if moves(atom)}
        steps.append(value_of(moving))
        starts.append(value_of({atom: times for atom, times in form.items() if atom not in moving}))
    return tuple(steps), tuple(starts)


def _row_major(layout: ViewLayout) -> ViewLayout:
    rank = len(layout.shape)
    steps = AXES[:rank] or (ir.ZERO,)
    return layout._replace(buffer=None, steps=steps, starts=(ir.ZERO,) * len(steps))


def layout_of(view: ArrayView) -> ViewLayout:
    steps, starts = _split(view)
    fixed, shape = (tuple(x if x.static else None for x in each) for each in (starts, view.shape))
    buffer = view.buffer if type(view.buffer) is ir.Buffer else None
    layout = ViewLayout(view.element, buffer, steps, fixed, shape, view.is_dense)
    is_regular = all(leaf.static or leaf in AXES for leaf in ir.leaves(steps))
    return layout if is_regular and not is_part(view) else _row_major(layout)


def is_part(view: ArrayView) -> bool:
    buffer = view.buffer
    return view.element.itemsize != (
        buffer.itemsize if isinstance(buffer, ir.Buffer) else buffer.element.itemsize
    )


def joined(left: ViewLayout, right: ViewLayout) -> ViewLayout:
    if (left.element, len(left.shape)) != (right.element, len(right.shape)):
        return left
    shape = tuple(x and y and x for x, y in zip(left.shape, right.shape, strict=True))
    made = left._replace(shape=shape, is_dense=left.is_dense and right.is_dense)
    if left.steps != right.steps:
        return _row_major(made)
    starts = tuple(x and y and x for x, y in zip(left.starts, right.starts, strict=True))
    return made._replace(buffer=left.buffer if left.buffer is right.buffer else None, starts=starts)


def _settled(b: Builder, layout: ViewLayout, key: int) -> ViewLayout:
    """The layout with what earlier passes have found.

    One with no steps takes its buffer as flat. Its starts are the offset and the strides, or if there are
    none, it is row-major.
    """
    varying = b.arrays.varying
    starts = tuple(None if (key, "start", at) in varying else x for at, x in enumerate(layout.starts))
    shape = tuple(None if (key, "extent", at) in varying else x for at, x in enumerate(layout.shape))
    if (key, "strided", 0) in varying:
        numbers = (None,) * (1 + len(shape))
        return layout._replace(buffer=None, steps=(), starts=numbers, shape=shape, is_dense=False)
    if (key, "flat", 0) in varying:
        return layout._replace(buffer=None, steps=(), starts=(), shape=shape)
    return layout._replace(starts=starts, shape=shape)


def leaf_count(b: Builder, layout: ViewLayout, key: int) -> int:
    layout = _settled(b, layout, key)
    return [layout.buffer, *layout.starts, *layout.shape].count(None)


def _flat_indices(shape: Sequence[ir.Value]) -> tuple[ir.Value, ...]:
    return (flat_index(AXES[: len(shape)], shape),)


def index_in_memory(view: ArrayView) -> ir.Value:
    """Where the element at `AXES` lies, with the buffer taken as flat."""
    return flat_index(ir.joined_axes(view.indices, view.buffer.shape), view.buffer.shape)


def _flat_index(b: Builder, view: ArrayView) -> ir.Value:
    buffer = view.buffer
    if isinstance(buffer, storage.Reference) and buffer.is_variable and len(buffer.shape) > 1:
        # Only the buffer that it names has extents, so the next pass gives that variable strides too.
        b.inferred.varying.add((buffer.key, "strided", 0))
    return index_in_memory(view)


def is_affine(index: ir.Value) -> bool:
    """Whether each step along an axis moves an index by the same amount."""
    moving = [arg for arg in index.args if moves(arg)]
    linear = ("add", "sub", "neg", "mul") if len(moving) == 1 else ("add", "sub")
    return not moving or (getattr(index, "name", "") in linear and all(map(is_affine, moving)))


def steps_of(view: ArrayView) -> list[list[ir.Value]]:
    """For each axis, how far a step moves each of the buffer's indices, which must be affine."""
    rank, origin = len(view.shape), view.at([ir.ZERO] * len(view.shape))
    units = ([ir.ONE if each == axis else ir.ZERO for each in range(rank)] for axis in range(rank))
    return [[moved - start for moved, start in zip(view.at(unit), origin, strict=True)] for unit in units]


def flatten(b: Builder, view: ArrayView, layout: ViewLayout, key: int, subject: str) -> list[ir.Value]:
    if (view.element, len(view.shape)) != (layout.element, len(layout.shape)):
        raise b.error(
            f"{subject} is {shown(view)} here, but has another rank or dtype on another path",
            "Give it one rank and dtype wherever paths meet, as by starting it with `astype`.",
        )
    view, layout = fusion.stored(b, view), _settled(b, layout, key)
    is_strided = bool(layout.starts) and not layout.steps
    if is_strided:
        conforms = is_affine(_flat_index(b, view))
    else:
        conforms = (
            _split(view)[0] == layout.steps if layout.steps else view.indices == _flat_indices(view.shape)
        )
    if is_part(view) or not conforms:
        view = _rearranged(b, view, key, subject, is_flat=not layout.steps)
        if layout.steps and len(view.indices) != len(layout.steps):
            b.inferred.varying.add((key, "flat", 0))
    assert isinstance(view.buffer, ir.Buffer)
    b.arrays.sources.setdefault(key, set()).add(getattr(view.buffer, "key", view.buffer))
    leaves = [storage.pointer_to(b, view.buffer)] * (layout.buffer is None)
    starts = _split(view)[1] + (ir.ZERO,) * len(layout.starts)
    if is_strided:
        flat = replace(view, indices=(_flat_index(b, view),))
        starts = (*flat.at([ir.ZERO] * len(view.shape)), *(stride for (stride,) in steps_of(flat)))
    for name, fixed, given in (("start", layout.starts, starts), ("extent", layout.shape, view.shape)):
        for at, (number, own) in enumerate(zip(fixed, given, strict=False)):
            if number is None:
                leaves.append(own)
            elif not b.sizes.equal(number, own):
                b.inferred.varying.add((key, name, at))
    return leaves


def _rearranged(b: Builder, view: ArrayView, key: int, subject: str, *, is_flat: bool) -> ArrayView:
    """Gives a row-major copy. `check` makes sure that nothing can tell it from the original."""
    if isinstance(view.buffer, storage.Reference) and sorted(view.order) != list(view.order):
        b.inferred.row_major.add(view.buffer.key)
    made = storage.allocate(b, (nests.size_of(view.shape),) if is_flat else view.shape, view.element)
    made = replace(made, shape=view.shape, indices=_flat_indices(view.shape)) if is_flat else made
    nests.copy(b, made, view)
    error = b.error(
        f"{subject} is a reshaped view or a complex array's part here, and another array on other paths, and "
        "one of them changes",
        "Copy it with `.copy()`, or use each in a branch of its own.",
    )
    b.arrays.copies.append((view.buffer, made.buffer, key, b.clock, b.aliasing.regions, error))
    return made


def check(b: Builder) -> None:
    for original, copy, key, time, regions, error in b.arrays.copies:
        # A loop may come back to earlier stores, but an array that it makes anew is past their reach.
        start = min([time, *(region.start for region in regions if region.branch is None)])
        is_new = (
            isinstance(original, storage.Reference) and not original.is_variable and original.time > start
        )
        shows = fusion.is_written(b, [copy] if is_new else [original, copy], start, b.clock)
        if shows or fusion.is_written(b, [original], time, b.clock):
            if (key, "strided", 0) in b.arrays.varying:
                raise error
            # A view that the next pass lays out anew may then need no copy.
            if b.inferred.row_major <= b.arrays.row_major:
                b.inferred.varying.add((key, "strided", 0))


def rebuild(b: Builder, layout: ViewLayout, leaves: Iterator[ir.Value], key: int, subject: str) -> ArrayView:
    layout = _settled(b, layout, key)
    buffer, element = layout.buffer, layout.element
    if buffer is None:
        b.arrays.has_references, extents = True, (ir.ZERO,) * (len(layout.steps) or 1)
        buffer = storage.Reference(
            subject.strip("`"), extents, element.itemsize, element.unit, pointer=next(leaves), key=key
        )
    starts, shape = ([each or next(leaves) for each in numbers] for numbers in (layout.starts, layout.shape))
    if layout.steps:
        indices = tuple(Sizes.tidied(step + start) for step, start in zip(layout.steps, starts, strict=True))
    else:
        indices = (reduce(add, map(mul, AXES, starts[1:]), starts[0]),) if starts else _flat_indices(shape)
    return ArrayView(buffer, element, tuple(shape), indices, is_dense=layout.is_dense)
