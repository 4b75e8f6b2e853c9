"""Describes a function's results to the host, where some of them are arrays."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import reduce
from operator import and_
from typing import Any

from treadle import ir
from treadle.frontend.builder import Builder
from treadle.frontend.conversions import materialise
from treadle.frontend.ndarrays import carried, fusion, nests, storage
from treadle.frontend.values import AXES, ArrayView


@dataclass
class Results:
    """A function's result, taken apart into the arrays and the other values that it holds."""

    values: list[Any] = field(default_factory=list)
    arrays: list[ArrayView] = field(default_factory=list)
    origins: dict[ArrayView, list[tuple[ArrayView, ir.Value]]] = field(default_factory=dict)
    """For a copy, the arguments that its original may be, each with the condition for that."""
    tree: Any = None
    """None, an `ArrayView`, a list for a tuple, or a position among the `values`."""


def taken_apart(b: Builder, value: Any) -> Results:
    made = Results()
    exported: dict[ArrayView, ArrayView] = {}

    def visit(item: Any) -> Any:
        if isinstance(item, tuple):
            return [visit(each) for each in item]
        if isinstance(item, ArrayView) and item.shape:
            if item not in exported:
                exported[item] = _exported(b, item)
                made.origins[exported[item]] = _origins(b, item)
            return exported[item]
        if item is not None:
            item = nests.element(b, item, ())
            made.values.append(materialise(b, item, "a kernel's result", as_result=True))
        return None if item is None else len(made.values) - 1

    made.tree = visit(value)
    made.arrays = list(exported.values())
    return made


def _origins(b: Builder, view: ArrayView) -> list[tuple[ArrayView, ir.Value]]:
    buffer, found = view.buffer, []
    if not (isinstance(buffer, storage.Reference) and buffer.is_variable):
        return []
    for source in filter(fusion.memories(b, buffer).__contains__, b.arrays.arguments):
        for argument in b.arrays.arguments[source]:
            outlines = [(x.element, len(x.shape), len(x.indices)) for x in (view, argument)]
            if outlines[0] == outlines[1] and all(map(carried.is_affine, view.indices)):
                pairs = zip(_numbers(view), _numbers(argument), strict=True)
                is_it = ir.op("eq", buffer.pointer, storage.pointer_to(b, source))
                found.append((argument, reduce(and_, (ir.op("eq", *pair) for pair in pairs), is_it)))
    return found


def _numbers(view: ArrayView) -> list[ir.Value]:
    steps = (step for row in carried.steps_of(view) for step in row)
    return [*view.shape, *view.at([ir.ZERO] * len(view.shape)), *steps]


def _exported(b: Builder, view: ArrayView) -> ArrayView:
    """Gives a view whose buffer and strides the host can name, which may need a copy."""
    buffer = view.buffer
    if not b.arrays.can_allocate:
        raise b.error(
            "this function cannot return an array", "Write to an array in place, and return nothing."
        )
    is_own = isinstance(buffer, storage.Reference) and not buffer.is_variable and buffer.space == "storage"
    joined = replace(view, indices=ir.joined_axes(view.indices, buffer.shape))
    if not carried.is_part(view) and all(map(carried.is_affine, joined.indices)):
        if is_own or buffer in b.arrays.arguments:
            return joined
        if isinstance(buffer, fusion.Computed) and _is_all_of_it(b, view):
            return _exported(b, fusion.stored(b, view))
    made = storage.allocate(b, view.shape, view.element, view.order, may_be_local=False)
    nests.copy(b, made, view)
    return replace(made, is_read_only=view.is_read_only)


def _is_all_of_it(b: Builder, view: ArrayView) -> bool:
    """Whether a view is its buffer with the axes in some order, but for room to spare at the far ends."""
    if sorted(map(id, view.indices)) != sorted(map(id, AXES[: len(view.shape)])):
        return False
    pairs = zip(view.buffer.shape, (view.shape[AXES.index(x)] for x in view.indices), strict=True)
    return all(room is extent or not b.sizes.is_on_host(extent) for room, extent in pairs)
