"""Chooses the blocks in which workgroups take an all-pairs loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from treadle import ir
from treadle.backends.gpu.words import word_count
from treadle.compiler.analysis.contractions import AllPairs, Contraction, all_pairs
from treadle.ir.counting import ceil_div, product
from treadle.ir.primitives import MATHS
from treadle.target import Target

_SHAPES = (
    (128, (16, 16), 8, 2, 384),
    (128, (8, 16), 8, 2, 192),
    (64, (16, 16), 16, 1, 192),
    (16, (16, 16), 16, 1, 192),
    (16, (8, 16), 16, 2, 80),
    (16, (8, 8), 32, 2, 0),
)
"""The words that an invocation carries, the invocations down and across, the depth, the stages, and the
fewest such blocks that fill a large GPU."""
_MOST_GROUPS = 1 << 23
_FEWEST_TRIPS, _MANY_TRIPS, _MOST_TRIPS = 8, 128, 1 << 30
_UNCUT_TRIPS = 1 << 15
"""A driver that cuts long loops must not be brought to do so by the few trips that slices add."""
_NARROW = 16
_LEAST_WORK = 1 << 14
"""With fewer trips in all, the longer code would only be slow to compile."""
_MOST_INNER, _MOST_OUTER = 1200, 8000
"""The weights of all an invocation's copies of the inner loops' bodies, and of the whole body."""
_MOST_PREFETCHED = 48
"""The words that an invocation holds of the next slice."""


class Side(NamedTuple):
    """The rows or the columns of a block."""

    axes: tuple[int, ...]
    threads: int
    items: int
    """How many of them each invocation takes."""

    @property
    def extent(self) -> int:
        return self.threads * self.items

    @property
    def lanes(self) -> int:
        """How many are read from shared memory at once."""
        return min(self.items, 4)

    def length(self, extents: Sequence[ir.Value]) -> ir.Value:
        return product(extents[axis] for axis in self.axes)


class Blocking(NamedTuple):
    sides: tuple[Side, Side]
    depth: int
    """The trips of an inner loop whose operands are in shared memory at once: a slice."""
    stages: int
    """With room for two slices, the next is shared while the present one is read, which saves a barrier."""

    @property
    def workgroup(self) -> int:
        return self.sides[0].threads * self.sides[1].threads

    @property
    def items(self) -> int:
        return self.sides[0].items * self.sides[1].items

    def table_axes(self, rank: int) -> list[int]:
        return [axis for axis in range(rank) if all(axis not in side.axes for side in self.sides)]

    def grid(self, extents: Sequence[ir.Value]) -> list[ir.Value]:
        """The extents that number the tables, and then the blocks down and across each."""
        tables = [extents[axis] for axis in self.table_axes(len(extents))]
        return tables + [ceil_div(side.length(extents), side.extent) for side in self.sides]


def choose_blocking(
    loop: ir.Parallel,
    target: Target,
    number: Callable[[ir.Value], int | None],
    bound: Callable[[ir.Value], int],
) -> Blocking | None:
    """Gives the largest blocks that fill the device. `bound` gives the most that a value can be."""
    if not (pairs := all_pairs(loop)) or None in (extents := list(map(number, loop.extents))):
        return None
    sizes = [extent or 0 for extent in extents]
    height, width = (math.prod(sizes[axis] for axis in axes) for axes in pairs[:2])
    tables = math.prod(size for axis, size in enumerate(sizes) if axis not in pairs.rows + pairs.columns)
    trips = sum(_most_trips(each.loop, bound) for each in pairs.contractions)
    if not _FEWEST_TRIPS <= trips <= (_UNCUT_TRIPS if target.cuts_loops else _MOST_TRIPS):
        return None
    if tables * height * width * trips < _LEAST_WORK or (
        min(height, width) < _NARROW and trips < _MANY_TRIPS
    ):
        return None
    inner = [x for each in pairs.contractions for x in ir.walk(each.loop.body)]
    staged = {load for each in pairs.contractions for side in each.sides for load in side}
    most = min(
        _MOST_INNER // _weight([each for each in inner if each not in staged], target),
        _MOST_OUTER // _weight(list(set(ir.walk(loop.body)).difference(inner)), target),
    )
    for words, threads, depth, stages, fewest in _SHAPES:
        if 2 * words > target.registers + 1 or (words > 64 and trips < _MANY_TRIPS):
            continue
        blocking = _fitted(pairs, Blocking(_sides(pairs, threads, words, most), depth, stages), target)
        if not blocking or blocking.workgroup > target.workgroup_size:
            continue
        down, across = (side.extent for side in blocking.sides)
        groups = tables * ((height + down - 1) // down) * ((width + across - 1) // across)
        if not fewest or (groups >= fewest and 2 * height > down and 2 * width > across):
            return blocking if groups <= _MOST_GROUPS else None
    return None


def _weight(statements: list[ir.Statement], target: Target) -> int:
    """Estimates the instructions of some statements, without those in their blocks."""
    values = ir.postorder(value for each in statements for value in ir.inputs(each))
    operations = [each for each in values if isinstance(each, ir.Op) and not each.static]
    dear = (
        each
        for each in operations
        if not each.fast and each.name in (*MATHS, "div", "sqrt", "fma")
        if each.name != "fma" or each.type.name not in target.fused_fma
    )
    return 1 + len(statements) + len(operations) + 30 * len(list(dear))


def _most_trips(loop: ir.For, bound: Callable[[ir.Value], int]) -> int:
    step = int(ir.number_of(loop.step) or 1)
    return bound(loop.stop - loop.start if step > 0 else loop.start - loop.stop) // abs(step)


def _words(loads: Sequence[ir.Value]) -> int:
    return sum(word_count(load.type) for load in loads)


def _sides(pairs: AllPairs, threads: tuple[int, int], words: int, most: int) -> tuple[Side, Side]:
    """Doubles the side whose loads then serve more arithmetic, while the registers and `most` allow it."""
    carried = max(sum(_words([*each.initial.values()]) for each in pairs.contractions), 1)
    loads = [sum(_words(each.sides[at]) for each in pairs.contractions) for at in range(2)]
    counts = [1, 1]
    while 2 * math.prod(counts) <= min((words if words > 16 else 3 * words // 2) // carried, most):
        counts[counts[1] * loads[1] < counts[0] * loads[0]] *= 2
    return Side(pairs.rows, threads[0], counts[0]), Side(pairs.columns, threads[1], counts[1])


def _fitted(pairs: AllPairs, blocking: Blocking, target: Target) -> Blocking | None:
    """Makes the slices so thin that they fit shared memory, and an invocation's share its registers."""

    def row(each: Contraction) -> int:
        return sum(_words(x) * (y.extent + y.lanes) for x, y in zip(each.sides, blocking.sides, strict=True))

    rows = list(map(row, pairs.contractions))
    while (
        4 * blocking.stages * blocking.depth * sum(rows) + 256 > target.shared_bytes
        or blocking.depth * max(rows) > _MOST_PREFETCHED * blocking.workgroup
    ):
        if blocking.depth == 4:
            return None
        blocking = blocking._replace(depth=blocking.depth // 2)
    return blocking
