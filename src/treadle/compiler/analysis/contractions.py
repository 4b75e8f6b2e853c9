"""Finds the inner loops of an all-pairs loop, such as a matrix product's or a table of distances'.

There the iterations form rows and columns, and a whole row loads the same numbers, as does a whole column. A
tier can then run such a loop for a block of iterations together, ahead of the rest of their bodies.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from treadle import ir
from treadle.compiler.analysis.effects import Effects
from treadle.ir.counting import trip_count

_STRAIGHT = (ir.Get, ir.Set, ir.Load, ir.Store, ir.If)


class Contraction(NamedTuple):
    """An inner loop that depends on nothing that its iteration does but loads and arithmetic."""

    loop: ir.For
    trips: ir.Value
    """A `u32` or `u64` that a block of iterations agrees on. It is 0 if none of them reaches the loop."""
    sides: tuple[list[ir.Load], list[ir.Load]]
    """The loads that a row shares, and those that a column does."""
    before: list[ir.Load]
    """The iteration's earlier loads that it needs, in order."""
    initial: dict[Hashable, ir.Value]
    """The first value of each variable that it uses, and of each element that it updates, by `place_of`."""
    is_speculative: bool
    """Whether an iteration may not reach it or one of its loads, whose indices may then be out of range."""


class AllPairs(NamedTuple):
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    """The axes of the parallel loop that number its rows, and its columns. Any others number its tables."""
    contractions: list[Contraction]


def place_of(statement: ir.Statement) -> Hashable:
    """Names the variable or the scalar of an array that a statement uses."""
    if isinstance(statement, ir.Access):
        return statement.buffer, statement.indices, statement.offset, statement.storage
    return getattr(statement, "var", None)


def all_pairs(loop: ir.Parallel) -> AllPairs | None:
    if type(loop) is not ir.Parallel or len(loop.counters) < 2 or loop.reductions or loop.is_ordered:
        return None
    found: AllPairs | None = None
    for inner, earlier, conditions in _inner_loops(loop.body, [], []):
        pairs = _PairLoop(loop, inner, earlier).all_pairs(conditions)
        if pairs and found and pairs[:2] == found[:2]:
            found.contractions.extend(pairs.contractions)
        found = found or pairs
    return found


def _inner_loops(
    block: ir.Block, earlier: ir.Block, conditions: list[ir.Value]
) -> Iterator[tuple[ir.For, ir.Block, list[ir.Value]]]:
    """Yields each loop that is in no other, with the statements before it and the conditions around it."""
    for at, each in enumerate(block):
        if isinstance(each, ir.For):
            if each.mode != "tree" and all(isinstance(x, _STRAIGHT) for x in ir.walk(each.body)):
                yield each, earlier + block[:at], conditions
        elif isinstance(each, ir.Attempt):
            yield from _inner_loops(each.body, earlier + block[:at], conditions)
        elif isinstance(each, ir.If):
            yield from _inner_loops(each.then, earlier + block[:at], [*conditions, each.condition])
            yield from _inner_loops(each.otherwise, earlier + block[:at], [*conditions, ~each.condition])


class _PairLoop:
    def __init__(self, outer: ir.Parallel, loop: ir.For, earlier: ir.Block) -> None:
        self._outer, self._loop, self._earlier = outer, loop, earlier
        self._effects, self._written = Effects(loop.body), {x.memory for x in Effects(outer.body).written}
        self._inside = {value for each in ir.walk(outer.body) for value in ir.outputs(each)}
        self._own = {value for each in ir.walk([loop]) for value in ir.outputs(each)}

    def _axes(self, values: Sequence[ir.Value]) -> set[int] | None:
        """The axes on which the values depend, unless they also need something that the iteration makes."""
        leaves = set(ir.leaves(values))
        if not self._inside.isdisjoint(leaves - {self._loop.index}):
            return None
        return {axis for axis, counter in enumerate(self._outer.counters) if counter in leaves}

    def all_pairs(self, conditions: list[ir.Value]) -> AllPairs | None:
        loop, last = self._loop, len(self._outer.counters) - 1
        if (fixed := self._axes(ir.inputs(loop))) is None or not all(map(_is_plain, self._accesses())):
            return None
        shared = {
            load: axes
            for load in self._accesses()
            if isinstance(load, ir.Load) and load.buffer.memory not in self._written
            if load.type is not ir.BOOL and loop.index in ir.leaves(load.indices)
            if (axes := self._axes(load.indices))
        }
        across = set[int]().union(*(axes for axes in shared.values() if last in axes))
        down = set[int]().union(*(axes for axes in shared.values() if last not in axes))
        rows, columns = down - across - fixed, across - down - fixed
        initial = self._initial()
        if not rows or last not in columns or initial is None:
            return None
        if (before := self._needed([*ir.free_values([loop]), *initial.values()])) is None:
            return None
        trips = trip_count(loop.start, loop.stop, loop.step)
        is_speculative = Effects(self._earlier).can_fail
        for condition in conditions:
            if (axes := self._axes([condition])) is None or axes & (rows | columns):
                is_speculative = True
            else:
                trips = ir.select(condition, trips, 0)
        first, second = ([x for x, axes in shared.items() if axes & side] for side in (rows, columns))
        is_speculative |= not all(load in loop.body for load in first + second)
        contraction = Contraction(loop, trips, (first, second), before, initial, is_speculative)
        return AllPairs(tuple(sorted(rows)), tuple(sorted(columns)), [contraction])

    def _accesses(self) -> list[ir.Access]:
        return [access for each in self._effects.accesses.values() for access in each]

    def _initial(self) -> dict[Hashable, ir.Value] | None:
        """Gives None if a first value is not known, or the loop stores anything but one element each time."""
        effects, initial = self._effects, dict[Hashable, ir.Value]()
        for var in {**effects.read, **effects.assigned}:
            last = next((x for x in reversed(self._earlier) if var in Effects([x]).assigned), None)
            if last and not isinstance(last, ir.Set):
                return None
            initial[var] = last.value if isinstance(last, ir.Set) else ir.const(var.type, 0)
        for access in self._accesses():
            if access.buffer.memory not in self._written or (place := place_of(access)) in initial:
                continue
            stores = (each for each in self._loop.body if isinstance(each, ir.Store))
            if place not in map(place_of, stores) or not self._own.isdisjoint(ir.leaves(access.indices)):
                return None
            # Other indices may name the same element.
            if access.storage.size < 4 or any(
                each.indices != access.indices or each.buffer is not access.buffer
                for each in self._accesses()
                if each.buffer.memory is access.buffer.memory
            ):
                return None
            if (last := self._last_write(access.buffer, self._earlier)) is None:
                initial[place] = ir.Load(access.buffer, access.indices, access.offset, access.storage)
                self._inside.add(initial[place])
            elif isinstance(last, ir.Store) and place_of(last) == place:
                initial[place] = last.value
            else:
                return None
        return initial

    def _last_write(self, buffer: ir.Buffer, block: ir.Block) -> ir.Statement | None:
        writers = (x for x in block if any(y.memory is buffer.memory for y in Effects([x]).written))
        return next(reversed(list(writers)), None)

    def _needed(self, values: list[ir.Value]) -> list[ir.Load] | None:
        """Gives the loads from which the values come, unless they come from anything else of the body's."""
        needed: list[ir.Load] = []
        for leaf in ir.leaves(values):
            if leaf not in self._inside:
                continue
            if not isinstance(leaf, ir.Load) or not _is_plain(leaf):
                return None
            if self._last_write(leaf.buffer, self._earlier):
                return None
            if (deeper := self._needed(list(leaf.indices))) is None:
                return None
            needed += (*deeper, leaf)
        return list(dict.fromkeys(needed))


def _is_plain(access: ir.Access) -> bool:
    return access.buffer.space == "storage" and isinstance(access.offset, ir.Const)
