"""What fusion needs to know of one call: its index space, and which elements each iteration touches."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from treadle import ir
from treadle.compiler.analysis.effects import Effects, holds
from treadle.compiler.proofs import Variant
from treadle.compiler.scatters.methods import is_sum
from treadle.ir.counting import flat_index

_COUNTERS = tuple(ir.Slot("counter", ir.I32) for _ in range(8))
"""In place of each loop's own, so that the indices of two calls can be compared."""


class View(NamedTuple):
    """How a call sees an array."""

    shape: tuple[int, ...]
    itemsize: int
    unit: ir.ScalarType | None


class Reach(NamedTuple):
    """How a call uses one of its arrays."""

    view: View
    is_used: bool = False
    writes: bool = False
    is_read_first: bool = False
    """Before the loop."""
    is_used_last: bool = False
    """After the loop."""
    owner: Hashable = None
    """Unless None, no two iterations touch one element, and calls that agree on this have the same owners."""
    element: Hashable = None
    """Unless None, the one element that an iteration touches, all at fixed offsets."""
    overwrites: bool = False
    """Whether it stores every byte and reads none."""


class Outline(NamedTuple):
    reaches: tuple[Reach, ...]
    obstacle: str | None
    """Why it shares a dispatch with nothing."""
    can_fail: bool
    extents: tuple[ir.Value, ...] = ()
    reduces: bool = False
    has_epilogue: bool = False


@functools.lru_cache(maxsize=4096)
def outline_of(variant: Variant, numbers: tuple[ir.Number | None, ...]) -> Outline:
    """`numbers` are those that the call was proved with."""
    function = variant.function
    pairs = zip(function.params, numbers, strict=False)
    constants = ir.Rewriter({param: ir.const(param.type, x) for param, x in pairs if x is not None})
    body = ir.without_attempts(function.body)
    effects = Effects(body)
    reaches = [
        Reach(
            View(
                tuple(int(ir.number_of(each) or 0) for each in constants.values(b.shape)), b.itemsize, b.unit
            ),
            b in effects.accesses,
            b in effects.written,
        )
        for b in function.buffers
    ]
    places = [position for position, statement in enumerate(body) if holds(statement, ir.Parallel)]
    obstacle = _obstacle(variant, body, places)
    if obstacle:
        return Outline(tuple(reaches), obstacle, effects.can_fail)
    loop = body[places[0]]
    assert isinstance(loop, ir.Parallel)
    before, inside, after = Effects(body[: places[0]]), Effects(loop.body), Effects(body[places[0] + 1 :])
    counters = _COUNTERS[: len(loop.counters)]
    constants.mapping.update(zip(loop.counters, counters, strict=True))
    extents = constants.values(loop.extents)
    for position, buffer in enumerate(function.buffers):
        accesses = inside.accesses.get(buffer, [])
        indices = {constants.values(access.indices) for access in accesses}
        owners = {_owner(each, counters, extents) for each in indices}
        is_plain = not any(isinstance(access, ir.Atomic) for access in accesses)
        owner = owners.pop() if len(owners) == 1 and is_plain else None
        is_fixed = owner and len(indices) == 1 and all(isinstance(each.offset, ir.Const) for each in accesses)
        element = indices.pop() if is_fixed else None
        if element and not all(leaf in counters or isinstance(leaf, ir.Const) for leaf in ir.leaves(element)):
            element = None
        reaches[position] = reaches[position]._replace(
            is_read_first=buffer in before.accesses,
            is_used_last=buffer in after.accesses,
            owner=owner,
            element=element,
            overwrites=_covers(element, counters, extents, constants.values(buffer.shape))
            and all(each.writes for each in effects.accesses[buffer])
            and _bytes_always_stored(loop, buffer) == buffer.itemsize,
        )
    has_epilogue = places[0] + 1 < len(body) or bool(function.results)
    # An exact scatter has reductions of its own.
    reduces = bool(loop.reductions) or any(map(is_sum, ir.walk(loop.body)))
    return Outline(tuple(reaches), None, effects.can_fail, extents, reduces, has_epilogue)


def _covers(
    element: Hashable, counters: Sequence[ir.Slot], extents: Sequence[ir.Value], shape: Sequence[ir.Value]
) -> bool:
    """Whether the iterations' elements are all that there are, as with `a[i, j]` or `a[i*w + j]`."""
    flat = (flat_index(counters, extents),), (functools.reduce(operator.mul, extents),)
    return (element, shape) in ((counters, extents), flat)


def _obstacle(variant: Variant, body: ir.Block, places: list[int]) -> str | None:
    if variant.conflicts:
        return "has a loop that runs in order"
    if len(places) != 1:
        return "has several loops" if places else "has no parallel loop"
    loop = body[places[0]]
    if type(loop) is not ir.Parallel:
        if isinstance(loop, (ir.For, ir.Loop)):
            return "has a time loop"
        return "is an entry" if isinstance(loop, ir.Parallel) else "has its loop under a condition"
    if loop.is_ordered:
        return "stores through an array of indices"
    before = Effects(body[: places[0]])
    if before.can_fail or before.written:
        return f"{'checks something' if before.can_fail else 'writes an array'} before its loop"
    if variant.scratch:
        return "shares a local array between its iterations"
    return "has too many axes" if len(loop.counters) > len(_COUNTERS) else None


def _owner(indices: Sequence[ir.Value], counters: Sequence[ir.Slot], extents: Sequence[ir.Value]) -> Hashable:
    """The indices, with their axes, from which the iteration follows."""
    flat = flat_index(counters, extents)
    if len(counters) > 1 and flat in indices:
        return ((indices.index(flat), flat),)
    found = [
        next(((axis, each) for axis, each in enumerate(indices) if _follows(each, counter)), None)
        for counter in counters
    ]
    return None if None in found else tuple(found)


def _follows(index: ir.Value, counter: ir.Slot) -> bool:
    """Whether an index differs for every two values of a counter, even where it wraps."""
    while isinstance(index, ir.Op) and index.name in ("add", "mul") and isinstance(index.args[1], ir.Const):
        if index.name == "mul" and int(index.args[1].value) % 2 == 0:
            return False
        index = index.args[0]
    return index is counter


def _bytes_always_stored(loop: ir.Parallel, buffer: ir.Buffer) -> int:
    """A failure does not count as a condition: what a failed call writes is unspecified."""
    stores = {
        each.offset: each.storage.size
        for each in ir.without_attempts(loop.body)
        if isinstance(each, ir.Store) and each.buffer is buffer
    }
    return sum(stores.values())
