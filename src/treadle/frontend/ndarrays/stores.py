"""Stores an array or a number in a view, as if the right side had been evaluated first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle import ir
from treadle.frontend.arrays import memory
from treadle.frontend.builder import Builder
from treadle.frontend.ndarrays import elementwise, fusion, nests, storage, views
from treadle.frontend.ndarrays.carried import moves
from treadle.frontend.ndarrays.failures import Shape, refuse, require
from treadle.frontend.ndarrays.nests import Position
from treadle.frontend.sizes import form_of
from treadle.frontend.values import AXES, ArrayView, is_sequence


def fitted(b: Builder, value: Any, target: ArrayView, shape: Shape) -> Any:
    """Broadcasts the right side of a store to a shape."""
    value = memory.load(b, value)
    is_list = isinstance(value, range) or is_sequence(value)
    if is_list and not target.element.shape:
        value = elementwise.as_array(b, value, target.element)
    if not isinstance(value, ArrayView):
        return value
    message = ("could not broadcast input array from shape ", value.shape, " into shape ", shape)
    return views.broadcast(b, value, shape, *message)


def in_step(b: Builder, operand: Any, target: ArrayView) -> Any:
    """Broadcasts the right side of an update, so that each element is seen to depend only on itself."""
    if not isinstance(operand, ArrayView) or len(operand.shape) > len(target.shape):
        return operand
    message = ("operands could not be broadcast together with shapes ", target.shape, " ", operand.shape)
    return views.broadcast(b, operand, target.shape, *message)


def require_writable(b: Builder, target: ArrayView) -> None:
    if target.is_read_only:
        raise refuse(b, ValueError, "assignment destination is read-only")


def require_same_kind(b: Builder, value: Any, target: ArrayView, what: str) -> None:
    """As NumPy, refuses to put the result of an operation in an array of a lesser kind or rank."""
    if isinstance(value, ArrayView) and len(value.shape) > len(target.shape):
        message = ("non-broadcastable output operand with shape ", target.shape, " doesn't match the shape ")
        require(b, ir.FALSE, ValueError, *message, value.shape)
    source = elementwise.common_element(b, [value]).dtype
    if b.numpy_rules and not np.can_cast(source, target.element.dtype, "same_kind"):
        problem = f"Cannot cast {what} output from {source!r} to {target.element.dtype!r}"
        raise refuse(b, TypeError, f"{problem} with casting rule 'same_kind'")


def store(b: Builder, target: ArrayView, value: Any, where: Any = None) -> None:
    """Stores at every position, or at those where the mask `where` is true."""
    require_writable(b, target)
    target = fusion.stored(b, target)
    sources = [fitted(b, each, target, target.shape) for each in (value, where) if each is not None]
    if sources == [target]:
        return

    def body(at: Position, value: Any, where: Any = None) -> None:
        block = b.out if where is None else b.emit(ir.If(nests.element(b, where, at).leaf, [])).then
        b.within(block, lambda: memory.initialise(b, target.place(at), nests.element(b, value, at)))

    def emit(*sources: Any) -> None:
        nests.for_each(b, target.shape, lambda at: body(at, *sources), target.order)

    without_overlap(b, target, sources, emit, is_elementwise=True)


def without_overlap(
    b: Builder, target: ArrayView, sources: Sequence[Any], emit: Callable[..., None], *, is_elementwise: bool
) -> None:
    """Emits a store with its sources, or with copies of them if it may change what it has yet to read."""
    direct: ir.Block = []
    b.within(direct, lambda: emit(*sources))
    overlaps = _overlaps(b, target, direct, is_elementwise)
    if overlaps is not ir.FALSE:
        staged: ir.Block = []
        with fusion.unlogged(b):
            b.within(staged, lambda: emit(*[_snapshot(b, each) for each in sources]))
        direct = staged if overlaps is ir.TRUE else [ir.If(overlaps, staged, direct)]
    b.out += direct
    memory.note_store(b, target.buffer)


def _snapshot(b: Builder, value: Any) -> Any:
    if not isinstance(value, ArrayView):
        return value
    made = storage.allocate(b, value.shape, value.element, value.order)
    nests.copy(b, made, value)
    return made


def _overlaps(b: Builder, target: ArrayView, block: ir.Block, is_elementwise: bool) -> ir.Value:
    """The condition under which the block may read an element that another of its iterations stores."""
    accesses = [each for each in ir.walk(block) if isinstance(each, ir.Access)]
    store = next(each for each in accesses if each.writes and each.buffer is target.buffer)
    found = ir.FALSE
    for load in accesses:
        is_source = not load.writes and load not in b.arrays.updated
        is_same = _is_same_buffer(b, load.buffer, store.buffer) if is_source else ir.FALSE
        if is_same is not ir.FALSE and (
            len(load.indices) != len(store.indices)
            or not (
                _are_apart(b, load, store) or (is_elementwise and _is_own_element(b, target, load, store))
            )
        ):
            found |= is_same
    return found


def _is_same_buffer(b: Builder, left: ir.Buffer, right: ir.Buffer) -> ir.Value:
    if left is right:
        return ir.TRUE
    is_variable = any(isinstance(each, storage.Reference) and each.is_variable for each in (left, right))
    if not is_variable or left.itemsize != right.itemsize:
        return ir.FALSE
    return ir.op("eq", storage.pointer_to(b, left), storage.pointer_to(b, right))


def _are_apart(b: Builder, load: ir.Access, store: ir.Access) -> bool:
    """Whether, along some axis, all that is read lies on one side of all that is stored."""
    for read, written in zip(load.indices, store.indices, strict=True):
        # The two may come from different iterations, so the store gets indices of its own.
        twins = {leaf: b.sizes.twin(leaf) for leaf in filter(nests.is_own_index, ir.leaves([written]))}
        (other,) = ir.substitute([written], twins)
        if b.sizes.at_most(read + 1, other) or b.sizes.at_most(other + 1, read):
            return True
    return False


def _is_own_element(b: Builder, target: ArrayView, load: ir.Access, store: ir.Access) -> bool:
    """Whether the two can be at one element only in one iteration."""
    pairs = zip(load.indices, store.indices, target.indices, strict=True)
    alike = [b.sizes.equal(read, written) for read, written, _ in pairs]
    decided = set()
    for index, is_alike in zip(target.indices, alike, strict=True):
        moving = [atom for atom in form_of(index) if moves(atom)]
        if is_alike and len(moving) == 1:
            decided.add(moving[0])
    axes = [axis for axis, extent in zip(AXES, target.shape, strict=False) if extent is not ir.ONE]
    return all(alike) or decided.issuperset(axes)
