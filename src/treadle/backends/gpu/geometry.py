"""How a parallel loop's iterations are dealt out to invocations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from treadle import ir
from treadle.backends.gpu.blockings import Blocking, choose_blocking
from treadle.backends.gpu.collecting import Collected, HostNumber, choose_collected
from treadle.backends.gpu.teams import shared_folds
from treadle.backends.gpu.trees import Tree
from treadle.compiler.analysis.contention import appends
from treadle.compiler.analysis.effects import Effects
from treadle.errors import Declined
from treadle.ir.counting import ceil_div, product
from treadle.ir.primitives import MATHS
from treadle.target import Target

_LARGE = 1 << 19
"""Below this many iterations a device has invocations to spare, so each should do as little as it can."""
_WORTH_COLLECTING = 1 << 14
_ENOUGH_GROUPS = 1024
_ALIGNMENT_SLACK = 64
_MOST_ITEMS = 64
_LIGHT, _VERY_LIGHT = 600, 48
"""Weights up to which memory, not arithmetic, bounds a loop, so that an invocation should take more."""
_SHORTEST_SHARED, _ITERATIONS_PER_TERM = 128, 64
"""A workgroup shares an iteration's folds if they have this many terms, unless iterations are plentiful."""
_WIDEST_HELD = 32
"""The largest element, in bytes, of which an invocation holds several in registers."""


class Geometry(NamedTuple):
    """In the `neighbours` layout an invocation takes `items` consecutive iterations, as reductions and wide
    accesses need. In `strided` they lie a workgroup apart, and in `rows` down one column. In `team` a
    workgroup takes one iteration together, and in `blocks` some rows and columns of an all-pairs loop."""

    layout: Literal["neighbours", "strided", "rows", "team", "blocks"]
    workgroup: int
    items: int
    held: frozenset[ir.Buffer] = frozenset()
    """Arrays that each iteration uses only at its own flat index, and that are moved 16 bytes at a time."""
    rounds: int = 1
    """A workgroup takes its iterations in this many turns, each laid out as if it were a workgroup."""
    collected: tuple[Collected, ...] = ()
    lanes: int = 1
    """If more than 1, reductions are folded by shuffles within subgroups of this size."""
    blocking: Blocking | None = None

    @property
    def tile(self) -> int:
        """How many iterations one workgroup takes."""
        return 1 if self.layout == "team" else self.workgroup * self.items

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.workgroup, 1, 1

    def tiles(self, extents: Sequence[ir.Value]) -> ir.Value:
        return (
            product(self.blocking.grid(extents)) if self.blocking else ceil_div(product(extents), self.tile)
        )


def _weight(body: ir.Block) -> int:
    """Estimates the instructions of one iteration that has no loop."""
    operations = [value for value in ir.postorder(ir.roots(body)) if isinstance(value, ir.Op)]
    dear = [each for each in operations if each.name in (*MATHS, "div", "sqrt", "fma") and not each.fast]
    return len(operations) + 50 * len(dear) + sum(1 for _ in ir.walk(body))


def tree_bytes(loop: ir.Parallel, workgroup: int) -> int:
    return 4 * Tree(loop.reductions).width * (workgroup + workgroup // 8 + 2)


def choose_geometry(loop: ir.Parallel, target: Target, known: HostNumber, most: int) -> Geometry:
    """Chooses for a loop of at `most` so many iterations. Raises `Declined`."""
    geometry, tree = _fastest_geometry(loop, target, known, most), Tree(loop.reductions)
    # Tiles grow until what the reductions leave for each of them fits in one binding.
    while (
        geometry.items < _MOST_ITEMS and tree.partial_bytes(most // geometry.tile + 1) > target.binding_bytes
    ):
        geometry = geometry._replace(items=2 * geometry.items)
    return geometry


def team_geometry(
    loop: ir.Parallel, target: Target, most: int, bound: Callable[[ir.Value], int]
) -> Geometry | None:
    """`bound` gives the most that a value can be."""
    folds = shared_folds(loop).values()
    terms = max((bound(fold.size) for fold in folds), default=0)
    if not _SHORTEST_SHARED <= terms < ir.I32.highest or most > min(_ITERATIONS_PER_TERM * terms, _LARGE):
        return None
    workgroup = 32 if terms <= 512 else 64 if terms <= 2048 else 256
    room = sum(8 * Tree(fold.reductions).width * workgroup for fold in folds)
    return (
        Geometry("team", workgroup, 1)
        if workgroup <= target.workgroup_size and room <= target.shared_bytes
        else None
    )


def block_geometry(
    loop: ir.Parallel, target: Target, known: HostNumber, bound: Callable[[ir.Value], int]
) -> Geometry | None:
    blocking = choose_blocking(loop, target, known, bound)
    return blocking and Geometry("blocks", blocking.workgroup, blocking.items, blocking=blocking)


def _fastest_geometry(loop: ir.Parallel, target: Target, known: HostNumber, most: int) -> Geometry:
    # A loop of which nothing is known is taken to be small, but worth collecting for.
    size = most if most < ir.I32.highest else _WORTH_COLLECTING
    plain = _plain_geometry(loop, target, known, size >= _LARGE)
    if size < _WORTH_COLLECTING:
        return plain
    room = target.shared_bytes - tree_bytes(loop, plain.workgroup) - _ALIGNMENT_SLACK
    tile = plain.tile
    if not (loop.reductions or Effects(loop.body).loops or appends(loop.body)):
        # Handing a scatter over costs the same for any number of iterations, so a workgroup takes many.
        rounds = next((each for each in (32, 8) if size >= each * tile * _ENOUGH_GROUPS), 2)
        if collected := choose_collected(loop, rounds * tile, room, known):
            layout = "strided" if plain.layout == "rows" else plain.layout
            return Geometry(layout, plain.workgroup, rounds * plain.items, plain.held, rounds, collected)
    return plain._replace(collected=choose_collected(loop, tile, room, known))


def _plain_geometry(loop: ir.Parallel, target: Target, known: HostNumber, is_large: bool) -> Geometry:
    effects = Effects(loop.body)
    weight = math.inf if effects.loops else _weight(loop.body)
    extents = [known(extent) for extent in loop.extents]
    workgroup = min(256, 1 << target.workgroup_size.bit_length() - 1)
    while tree_bytes(loop, workgroup) > target.shared_bytes:
        workgroup //= 2
        if workgroup < 2:
            raise Declined("its reductions need more shared memory than the device has")

    def is_held(buffer: ir.Buffer) -> bool:
        inner = [known(extent) for extent in buffer.shape[1:]]
        is_own = all(
            not isinstance(x, ir.Atomic) and x.indices == loop.counters and isinstance(x.offset, ir.Const)
            for x in arrays[buffer]
        )
        is_plain = buffer.itemsize <= _WIDEST_HELD and not buffer.strides
        return is_own and is_plain and None not in inner and inner == extents[1:]

    arrays = {buffer: accesses for buffer, accesses in effects.accesses.items() if buffer.space == "storage"}
    held = frozenset(filter(is_held, arrays))
    stored = {
        x.buffer for each in arrays.values() for x in each if isinstance(x, ir.Store) and not x.reserved
    }
    if weight <= _LIGHT and stored <= held and any(buffer.itemsize % 16 for buffer in held):
        narrow = sum(buffer.itemsize for buffer in held) <= 16
        streams = loop.reductions and is_large and narrow and not stored and weight <= _VERY_LIGHT
        return Geometry("neighbours", workgroup, 16 if streams else 4, held)
    if loop.reductions or not is_large:
        is_uneven = effects.loops and not loop.reductions
        return Geometry("neighbours", min(workgroup, 64) if is_uneven else workgroup, 1)
    # Several iterations in a row pay by overlapping their loads, which cannot pass a store to the same array.
    is_in_place = any(isinstance(each, ir.Load) for buffer in stored for each in effects.accesses[buffer])
    is_wide = any(buffer.itemsize > 16 for buffer in stored)
    items = 4 if weight <= _LIGHT and not (is_in_place and is_wide) else 1
    width = min(workgroup, 128)
    if len(extents) > 1 and 2 * width <= (extents[-1] or 0) <= width * target.groups_per_axis:
        return Geometry("rows", width, items)
    return Geometry("strided", workgroup, items)
