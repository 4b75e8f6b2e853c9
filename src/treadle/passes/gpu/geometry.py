"""How a parallel loop's iterations are dealt out to invocations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from treadle import ir
from treadle.analysis.effects import Effects
from treadle.errors import Declined
from treadle.ir.primitives import MATHS
from treadle.passes.counting import ceil_div, product
from treadle.passes.gpu.words import word_count
from treadle.target import Target

MAX_GROUPS = 65535
"""Along one axis of a dispatch."""

_LARGE = 1 << 19
"""Below this many iterations a device has invocations to spare, so each should do as little as it can."""
_LIGHT = 600
_VERY_LIGHT = 48
_WIDEST_HELD = 32
"""The largest element, in bytes, of which an invocation holds several in registers."""


class Geometry(NamedTuple):
    """`neighbours`: an invocation takes `items` consecutive iterations, as reductions and wide accesses need.
    `strided`: it takes iterations a workgroup apart. `rows`: it takes one column of consecutive rows.
    """

    layout: Literal["neighbours", "strided", "rows"]
    workgroup: int
    items: int
    held: frozenset[ir.Buffer] = frozenset()
    """Arrays that each iteration uses only at its own flat index, and that are moved 16 bytes at a time."""

    def groups(self, extents: Sequence[ir.Value]) -> tuple[ir.Value, ir.Value, ir.Value]:
        if self.layout == "rows":
            bands = ceil_div(product(extents[:-1]), self.items)
            return ceil_div(extents[-1], self.workgroup), *folded(bands)
        return *folded(self.tiles(extents)), ir.ONE

    def tiles(self, extents: Sequence[ir.Value]) -> ir.Value:
        return ceil_div(product(extents), self.workgroup * self.items)


def folded(count: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Two factors within `MAX_GROUPS`, whose product is `count` or a little more."""
    outer = ir.op("max", ceil_div(count, MAX_GROUPS), 1)
    return ceil_div(count, outer), outer


def _weight(body: ir.Block) -> int:
    """Roughly, instructions for one iteration that has no loop."""
    operations = [value for value in ir.postorder(ir.roots(body)) if isinstance(value, ir.Op)]
    dear = [each for each in operations if each.name in (*MATHS, "div", "sqrt", "fma") and not each.fast]
    return len(operations) + 50 * len(dear) + sum(1 for _ in ir.walk(body))


def reduction_words(loop: ir.Parallel) -> int:
    return sum(word_count(var.type) for reduction in loop.reductions for var in reduction.partials)


def choose_geometry(loop: ir.Parallel, target: Target, known: Callable[[ir.Value], int | None]) -> Geometry:
    """`known` gives a value's number, if the host has it."""
    effects = Effects(loop.body)
    weight = math.inf if effects.loops else _weight(loop.body)
    extents = [known(extent) for extent in loop.extents]
    is_large = math.prod(extent or 0 for extent in extents) >= _LARGE
    workgroup = min(256, 1 << target.workgroup_size.bit_length() - 1)
    while 4 * reduction_words(loop) * (workgroup + workgroup // 8 + 2) > target.shared_bytes:
        workgroup //= 2
        if workgroup < 2:
            raise Declined("its reductions need more shared memory than the device has")

    def is_held(buffer: ir.Buffer) -> bool:
        inner = [known(extent) for extent in buffer.shape[1:]]
        return (
            buffer.space == "storage"
            and buffer.itemsize <= _WIDEST_HELD
            and inner == extents[1:]
            and None not in inner
            and all(
                not isinstance(access, ir.Atomic)
                and access.indices == loop.counters
                and isinstance(access.offset, ir.Const)
                for access in effects.accesses[buffer]
            )
        )

    held = frozenset(filter(is_held, effects.accesses))
    stored = {
        buffer
        for buffer, accesses in effects.accesses.items()
        if buffer.space == "storage" and any(isinstance(access, ir.Store) for access in accesses)
    }
    if weight <= _LIGHT and stored <= held and any(buffer.itemsize % 16 for buffer in held):
        narrow = sum(buffer.itemsize for buffer in held) <= 16
        streams = loop.reductions and is_large and narrow and not stored and weight <= _VERY_LIGHT
        return Geometry("neighbours", workgroup, 16 if streams else 4, held)
    if loop.reductions or not is_large:
        return Geometry(
            "neighbours", workgroup if loop.reductions or not effects.loops else min(workgroup, 64), 1
        )
    items = 4 if weight <= _LIGHT else 1
    width = min(workgroup, 128)
    if len(extents) > 1 and 2 * width <= (extents[-1] or 0) <= width * MAX_GROUPS:
        return Geometry("rows", width, items)
    return Geometry("strided", workgroup, items)
