"""Allocates a function's own arrays. `references.py` later decides which buffer each of them is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from treadle import ir
from treadle.errors import CapacityError
from treadle.frontend.builder import Builder
from treadle.frontend.ndarrays import nests
from treadle.frontend.ndarrays.failures import Shape, require
from treadle.frontend.values import AXES, UNNAMED, ArrayView
from treadle.ir.counting import flat_index
from treadle.lang.types import ValueType

_LARGEST_LOCAL = 64
"""In a loop, each iteration has its own copy of an array whose size is a constant up to this."""
_LARGEST_BOUND = 1 << 26
"""A bound above this may be far from what is needed, as that of a loop which ends early is."""


@dataclass(eq=False, repr=False)
class NewBuffer(ir.Statement, ir.Value):
    """Gives the number of a buffer like `model` that nothing else refers to."""

    model: ir.Buffer
    type = ir.I32


@dataclass(eq=False, repr=False)
class Reference(ir.Buffer):
    """Stands for the buffer whose number is `pointer`."""

    pointer: ir.Value = field(kw_only=True)
    key: int = field(kw_only=True)
    """The key of the allocation, or of the web of variables that the pointer was read from."""
    time: int = field(default=0, kw_only=True)

    @property
    def is_variable(self) -> bool:
        return not isinstance(self.pointer, NewBuffer)


def pointer_to(b: Builder, buffer: ir.Buffer) -> ir.Value:
    if isinstance(buffer, Reference):
        return buffer.pointer
    numbers = b.arrays.numbers
    return ir.const(ir.I32, numbers.setdefault(buffer, len(numbers) + 1))


def laid_out(b: Builder, key: int, shape: Shape, order: Sequence[int] | None) -> tuple[Shape, Shape]:
    """Gives an array's extents in the order of memory, and the axes that they belong to."""
    order = range(len(shape)) if order is None or key in b.inferred.row_major else order
    return tuple(shape[axis] for axis in order), tuple(AXES[axis] for axis in order)


def allocate(
    b: Builder,
    shape: Shape,
    element: ValueType,
    order: Sequence[int] | None = None,
    key: int | None = None,
    *,
    may_be_local: bool = True,
) -> ArrayView:
    """Gives a new array with unspecified contents. `order` is as in `ArrayView`."""
    key = b.fresh_key("allocation") if key is None else key
    extents, indices = laid_out(b, key, shape, order) if shape else ((ir.ONE,), (ir.ZERO,))
    bounds = [_bound(b, extent) for extent in extents]
    if bounds.count(None) > 1:
        # The greatest extents seldom come together, so room for each of them would be far too much.
        indices, bounds = (flat_index(indices, extents),), [None]
        extents = (nests.size_of([ir.cast(extent, ir.I64) for extent in extents]),)
    room = tuple(bound or _capacity(b, extent) for bound, extent in zip(bounds, extents, strict=True))
    is_small = 0 < nests.constant_size(room) <= _LARGEST_LOCAL
    is_local = may_be_local and is_small and (b.is_in_loop or not b.arrays.can_allocate)
    if not (is_local or b.arrays.can_allocate):
        raise b.error(
            "only a function with `@td.kernel` or `@td.jit` can make an array of this size",
            f"Give it a constant shape of at most {_LARGEST_LOCAL} elements, or pass an array to work in.",
        )
    model = ir.Buffer(UNNAMED, room, element.itemsize, element.unit, "local" if is_local else "storage")
    b.arrays.has_references = True
    reference = Reference(**vars(model), pointer=b.emit(NewBuffer(model)), key=key, time=b.clock + 1)
    return ArrayView(reference, element, shape, indices)


def _bound(b: Builder, extent: ir.Value) -> ir.Value | None:
    """The most that an extent can be, as an `i32` that the host computes."""
    if b.sizes.is_on_host(extent):
        return extent
    limit = b.sizes.limit(extent)
    if limit is None or (b.sizes.hint(limit) or 0) > _LARGEST_BOUND:
        return None
    return ir.cast(ir.op("min", ir.op("max", limit, 0), ir.MAX_ELEMENTS), ir.I32)


def _capacity(b: Builder, extent: ir.Value) -> ir.Value:
    """Room that the host chooses. If it is too little, the call fails and the host repeats it with more."""
    capacities = b.arrays.capacities
    capacities.append(capacity := ir.Param("capacity", ir.I32))
    fits = extent <= ir.cast(capacity, extent.type)
    require(b, fits, CapacityError, f"array {len(capacities) - 1} needs room for ", extent)
    return capacity
