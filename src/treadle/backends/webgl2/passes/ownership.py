"""Which loops store only to their own element, and which iteration owns a given element.

A fragment knows its texel and must find its iteration, so the index of the loop's store is inverted.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from treadle import ir
from treadle.backends.webgl2.passes.polynomials import Polynomials
from treadle.compiler.analysis.conflicts import quoted
from treadle.errors import Declined, Span
from treadle.ir.counting import product, unflatten

Numbers = Callable[[ir.Value], int | None]
"""Gives a value's number, if the host has it."""


class Axis(NamedTuple):
    """The index along one axis of the array: `base`, plus each counter times its stride."""

    position: int
    base: ir.Value
    strides: tuple[tuple[ir.Value, ir.Value], ...]
    """The counters that earlier `Axis`es have not settled, from the longest stride to the shortest."""


Inverse = tuple[Axis, ...]


def _line(span: Span | None) -> str:
    return f" on line {span.line}" if span else ""


def _refuse(loop: ir.Parallel, cause: str, remedy: str) -> Declined:
    return Declined(
        f"the loop{_line(loop.span)} {cause}, and here a loop stores only to its own element "
        f"of a single f32, i32 or u32 array; {remedy}"
    )


def own_store(loop: ir.Parallel) -> ir.Store | None:
    """Returns one of the loop's stores, if any, which must all go to one element. Raises `Declined`."""
    for reduction in loop.reductions:
        raise _refuse(loop, f"reduces into `{reduction.partials[0].name}`", "reductions need another tier")
    accesses = (each for each in ir.walk(loop.body) if isinstance(each, ir.Access))
    stores: list[ir.Store] = []
    for update in (each for each in accesses if each.buffer.space == "storage" and each.writes):
        if not isinstance(update, ir.Store):
            raise _refuse(loop, f"scatters into `{update.buffer.name}`", "scatters need another tier")
        stores.append(update)
    if not stores:
        return None
    first, name = stores[0], stores[0].buffer.name
    forms = Polynomials(index for store in stores for index in store.indices)
    for store in stores:
        if store.buffer is not first.buffer:
            cause = f"stores to both `{name}` and `{store.buffer.name}`"
            raise _refuse(loop, cause, "give each array a loop of its own")
        if store.buffer.itemsize != 4 or store.storage.size != 4:
            remedy = "pass vectors as an Array2D, and loop over both axes"
            remedy = "use one of those types" if store.buffer.itemsize == store.storage.size else remedy
            raise _refuse(loop, f"stores to `{name}`, whose elements are of another type", remedy)
        if not all(map(forms.are_equal, store.indices, first.indices)):
            cause = f"stores to both {quoted(first)} and {quoted(store)}"
            raise _refuse(loop, cause, "give each store a loop of its own")
    return first


def invert(loop: ir.Parallel, store: ir.Store, number: Numbers) -> Inverse:
    """Solves the store's indices for the loop's counters, at one call's sizes. Raises `Declined`."""
    refusal = _refuse(
        loop,
        f"stores to {quoted(store)}{_line(store.span)}, which does not follow from its indices alone",
        "index the store as `a[i]`, `a[i, j]` or `a[i*w + j]`, with a nest that is only loops",
    )
    inside = {value for statement in ir.walk(loop.body) for value in ir.outputs(statement)}
    if not inside.isdisjoint(ir.leaves(store.indices)):
        raise refusal
    forms = Polynomials(store.indices)
    most = {
        counter: _at_most(extent, number) for counter, extent in zip(loop.counters, loop.extents, strict=True)
    }
    unknowns: set[ir.Value] = set(loop.counters)
    waiting = dict(enumerate(store.indices))
    axes: list[Axis] = []

    def solve(position: int) -> Axis | None:
        form = forms.affine(waiting[position], unknowns)
        if form is None:
            return None
        base, strides = form
        if len(strides) < 2:
            return Axis(position, base, tuple(strides.items()))
        moving = [counter for counter in loop.counters if counter in strides and most[counter] not in (0, 1)]
        lengths = {counter: abs(number(strides[counter]) or 0) for counter in moving}
        moving.sort(key=lengths.__getitem__, reverse=True)
        # Division finds the counters only if each stride is longer than all that the shorter ones cover.
        covered = 0
        for outer, inner in reversed(list(pairwise(moving))):
            covered += lengths[inner] * ((most[inner] or ir.I32.highest) - 1)
            if not lengths[inner] or lengths[outer] <= covered:
                return None
        return Axis(position, base, tuple((counter, strides[counter]) for counter in moving))

    while waiting:
        axis = next(filter(None, map(solve, waiting)), None)
        if axis is None:
            raise refusal
        axes.append(axis)
        unknowns -= {counter for counter, _ in axis.strides}
        del waiting[axis.position]
    if any(most[counter] not in (0, 1) for counter in loop.counters if counter in unknowns):
        raise refusal
    return tuple(axes)


def _at_most(extent: ir.Value, number: Numbers) -> int | None:
    """Returns an upper bound on an extent, which a condition or an earlier failure can only make 0."""
    while (found := number(extent)) is None and ir.is_op(extent, "select") and extent.args[2] is ir.ZERO:
        extent = extent.args[1]
    return found


def owner_of(
    element: ir.Value, buffer: ir.Buffer, loop: ir.Parallel, inverse: Inverse
) -> tuple[ir.Value, dict[ir.Value, ir.Value]]:
    """Whether an iteration owns the element with this flat index, and that iteration's counters."""
    indices = unflatten(element, buffer.shape)
    extents: dict[ir.Value, ir.Value] = dict(zip(loop.counters, loop.extents, strict=True))
    counters: dict[ir.Value, ir.Value] = dict.fromkeys(loop.counters, ir.ZERO)
    owned = element < product(buffer.shape)
    for axis in inverse:
        base, *strides = ir.substitute([axis.base, *(stride for _, stride in axis.strides)], counters)
        distance = indices[axis.position] - base
        # Measured the way that the longest stride runs. Those that run against it count from their ends.
        falls = strides[0] < 0 if strides else ir.FALSE
        distance = ir.select(falls, -distance, distance)
        steps = []
        for (counter, _), stride in zip(axis.strides, strides, strict=True):
            length, last = ir.op("abs", stride), extents[counter] - 1
            is_against = (stride < 0) ^ falls
            distance += ir.select(is_against, length * last, 0)
            steps.append((counter, ir.op("max", ir.cast(length, ir.U32), 1), last, is_against))
        for counter, length, last, is_against in steps:
            count = ir.cast(ir.op("quot", ir.cast(distance, ir.U32), length), ir.I32)
            distance -= count * ir.cast(length, ir.I32)
            counters[counter] = ir.select(is_against, last - count, count)
        owned &= ir.op("eq", distance, 0)
    for counter, found in counters.items():
        owned &= ir.cast(found, ir.U32) < ir.cast(extents[counter], ir.U32)
    return owned, counters
