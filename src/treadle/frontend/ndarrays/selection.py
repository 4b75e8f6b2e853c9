"""Reads and stores the elements that boolean masks and integer arrays select."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from treadle import ir
from treadle.frontend import calls
from treadle.frontend.arrays import access, memory
from treadle.frontend.builder import Builder
from treadle.frontend.ndarrays import elementwise, fusion, nests, reductions, stores, views
from treadle.frontend.ndarrays.failures import Shape, refuse, require
from treadle.frontend.ndarrays.nests import Position
from treadle.frontend.scalars.weak import weak_number
from treadle.frontend.values import AXES, BOOL, I32, ArrayView, Selection, is_cut, is_scalar
from treadle.lang.arrays import searching

_MISMATCH = "shape mismatch: indexing arrays could not be broadcast together with shapes"


@dataclass(eq=False)
class Mask:
    """A boolean array as it was at one time, with its count of true elements."""

    truths: ArrayView
    count: ir.Value
    key: int
    positions: ArrayView | None
    """The flat positions of the true elements. They are found only if an earlier pass has needed them."""
    time: int
    block: ir.Block


def mask_of(b: Builder, view: ArrayView) -> Mask:
    """Selections by one unchanged mask share it, so that `a[m] = f(a[m], b[m])` needs no positions."""
    known: Mask | None = b.arrays.masks.get(view)
    read = [view.buffer, *getattr(view.buffer, "buffers", ())]
    if known and known.block is b.out and not fusion.is_written(b, read, known.time, b.clock):
        return known
    key, truths = b.fresh_key("mask"), fusion.copied(b, view, view.order)
    count = reductions.count(b, truths)
    positions = None
    if key in b.inferred.materialised:
        arguments = [views.flattened(b, truths), weak_number(count)]
        positions = calls.call(b, searching.positions_of, arguments, {})
    b.arrays.masks[view] = made = Mask(truths, count, key, positions, b.clock, b.out)
    return made


def masked(b: Builder, mask: Mask, whole: ArrayView) -> ArrayView:
    """The elements of an unchanging array where a mask of its shape is true."""

    def selected(at: Position) -> Any:
        flat = nests.element(b, mask.positions, at).leaf if mask.positions else at[0]
        return nests.element(b, whole, nests.unravelled(flat, whole.shape))

    made = fusion.computed(b, (mask.count,), selected, element=whole.element)
    if isinstance(made.buffer, fusion.Computed):
        made.buffer.needs, made.buffer.masked = mask.key, (mask, whole)
    return made


def common_mask(arrays: Sequence[ArrayView]) -> Mask | None:
    """The mask that selected all these arrays, if there is one."""
    masks: set[Mask | None] = set()
    for view in arrays:
        mask, _ = getattr(view.buffer, "masked", None) or (None, None)
        masks.add(mask if mask and (view.shape, view.indices) == ((mask.count,), AXES[:1]) else None)
    return masks.pop() if len(masks) == 1 else None


def unmasked(view: ArrayView) -> ArrayView:
    assert isinstance(view.buffer, fusion.Computed)
    whole: ArrayView = view.buffer.masked[1]
    return whole


def nonzero(b: Builder, view: ArrayView) -> tuple[ArrayView, ...]:
    mask = mask_of(b, view if view.element == BOOL else elementwise.converted(b, view, BOOL))
    element = reductions.index_type(b)

    def coordinates(axis: int) -> ArrayView:
        return fusion.computed(b, view.shape, lambda at: weak_number(at[axis]), element=element)

    return tuple(masked(b, mask, coordinates(axis)) for axis in range(len(view.shape)))


def select(b: Builder, view: ArrayView, items: Sequence[Any]) -> Selection:
    items = [item if views.is_basic(item) else elementwise.as_array(b, item) for item in items]
    for at, item in enumerate(items):
        if isinstance(item, ArrayView) and item.element.dtype.kind not in "biu":
            if nests.constant_size(item.shape):
                raise refuse(b, IndexError, "arrays used as indices must be of integer (or boolean) type")
            items[at] = elementwise.converted(b, item, I32)
    is_one_mask = len(items) == 1 and _is_mask(items[0]) and len(items[0].shape) == len(view.shape)
    if is_one_mask and all(map(b.sizes.equal, view.shape, items[0].shape)):
        return _ByMask(view, mask_of(b, items[0]))
    return ByIndices.of(b, view, items)


def _is_mask(item: Any) -> bool:
    return isinstance(item, ArrayView) and item.element == BOOL


def _require_same_shape(b: Builder, shape: Shape, mask: Shape, first: int) -> None:
    for axis, (extent, given) in enumerate(zip(shape[first:], mask, strict=False), first):
        message = (
            f"boolean index did not match indexed array along axis {axis}; size of axis is ",
            *(extent, " but size of corresponding boolean axis is ", given),
        )
        # NumPy lets an empty axis of a mask stand for any.
        require(b, ir.op("eq", extent, given) | ir.op("eq", given, 0), IndexError, *message)


@dataclass
class _ByMask(Selection):
    view: ArrayView
    mask: Mask

    def load(self, b: Builder) -> ArrayView:
        return masked(b, self.mask, fusion.copied(b, self.view, self.view.order))

    def store(self, b: Builder, value: Any) -> None:
        if isinstance(value, ArrayView) and common_mask([value]) is self.mask:
            value = unmasked(value)
        elif not (is_scalar(value) or self.view.element.shape or self.view.element.dtype.names):
            replace(ByIndices.of(b, self.view, nonzero(b, self.mask.truths)), is_distinct=True).store(
                b, value
            )
            return
        stores.store(b, self.view, value, self.mask.truths)


@dataclass
class ByIndices(Selection):
    view: ArrayView
    """The array, with its slices applied, and with the axes that arrays index first."""
    arrays: list[ArrayView]
    shape: Shape
    first: int
    """Where the axes of the index arrays stand among those of the selection."""
    owner: ArrayView
    axes: list[int]
    """The array as it was written, and its axis for each index array, which errors name."""
    is_distinct: bool
    """Whether it is sure to select no element twice."""

    @classmethod
    def of(cls, b: Builder, owner: ArrayView, items: Sequence[Any]) -> ByIndices:
        taken = sum(len(x.shape) if _is_mask(x) else x is not None and x is not ... for x in items)
        basic: list[Any] = []
        arrays: list[ArrayView] = []
        places, axes = [], []
        for item in views.without_ellipsis(b, items, len(owner.shape), taken):
            if item is None or isinstance(item, slice):
                basic.append(item)
                continue
            if _is_mask(item):
                _require_same_shape(b, owner.shape, item.shape, len(basic) - basic.count(None))
            for array in nonzero(b, item) if _is_mask(item) else [elementwise.as_array(b, item)]:
                axes.append(len(basic) - basic.count(None))
                places.append(len(basic))
                basic.append(slice(None))
                arrays.append(array)
        rest = [axis for axis in range(len(basic)) if axis not in places]
        view = views.transposed(views.subscript(b, owner, basic), [*places, *rest])
        inner = views.broadcast_shape(b, [each.shape for each in arrays], _MISMATCH, error=IndexError)
        advanced = [at for at, x in enumerate(items) if not is_cut(x)]
        first = places[0] if advanced[-1] - advanced[0] < len(advanced) else 0
        kept = view.shape[len(places) :]
        arrays = [views.broadcast(b, each, inner) for each in arrays]
        is_distinct = [_is_mask(x) for x in items if isinstance(x, ArrayView)] == [True]
        return cls(view, arrays, (*kept[:first], *inner, *kept[first:]), first, owner, axes, is_distinct)

    def position(self, b: Builder, at: Position, arrays: Sequence[ArrayView]) -> Position:
        """Where in `view` the selection's element at a position is."""
        end = self.first + len(arrays[0].shape)
        pairs = zip(self.axes, arrays, strict=True)
        chosen = [
            access.bounded(b, self.owner, x, nests.element(b, y, at[self.first : end])) for x, y in pairs
        ]
        return (*chosen, *at[: self.first], *at[end:])

    def load(self, b: Builder) -> Any:
        def gathered(at: Position) -> Any:
            return nests.element(b, self.view, self.position(b, at, self.arrays))

        return views.unwrapped(b, fusion.computed(b, self.shape, gathered, element=self.view.element))

    def store(self, b: Builder, value: Any) -> None:
        self.update(b, value, None)

    def update(self, b: Builder, value: Any, ufunc: np.ufunc | None) -> None:
        """Stores each value, or combines it with the element as `ufunc.at` does."""
        stores.require_writable(b, self.view)
        target = fusion.stored(b, self.view)
        value = stores.fitted(b, value, target, self.shape)
        # The last of equal indices wins, which needs no order if they all store one number.
        is_parallel = self.is_distinct or (ufunc is None and not isinstance(value, ArrayView))
        mode: ir.LoopMode = "array" if is_parallel else "scatter" if ufunc else "ordered"

        def body(at: Position, value: Any, *arrays: ArrayView) -> None:
            place, given = target.place(self.position(b, at, arrays)), nests.element(b, value, at)
            if ufunc:
                held = memory.load(b, place)
                b.arrays.updated.update(ir.leaves(held.leaves))
                given = elementwise.cast(b, calls.call(b, ufunc, [held, given], {}), place.type)
            memory.initialise(b, place, given)

        def emit(*sources: Any) -> None:
            nests.for_each(b, self.shape, lambda at: body(at, *sources), mode=mode)

        sources = [value, *self.arrays]
        stores.without_overlap(b, target, sources, emit, is_elementwise=False)
