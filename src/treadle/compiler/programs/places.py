"""Which memory each of a program's arrays is, at each point of it.

A loop or branch may rebind a name to another array, and an array that is born in a loop may outlive its
iteration. So a recorded array is only a name, and a `AliasState` says what the names mean on one path.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from treadle.graph.nodes import ArrayName, Carry, LoopNode, Node, walk


class Temporary(NamedTuple):
    """One of the arrays that a array stands for. There are several only if they are alive at once."""

    array: ArrayName
    instance: int


Memory = ArrayName | Temporary
"""A array stands for itself if it comes from outside the program, or stays after it."""
AliasState = tuple[tuple[ArrayName, Memory], ...]


def scene_of(names: Mapping[ArrayName, Memory]) -> AliasState:
    return tuple(sorted(names.items(), key=lambda pair: pair[0].serial))


def born(array: ArrayName, names: Mapping[ArrayName, Memory]) -> Temporary:
    taken = {memory for name, memory in names.items() if name is not array}
    return next(each for number in itertools.count() if (each := Temporary(array, number)) not in taken)


def unique(scenes: Iterable[AliasState]) -> list[AliasState]:
    return list(dict.fromkeys(scenes))


def drop_unused_names(nodes: list[Node]) -> None:
    """Carrying a name that nothing reads would keep its array alive, and multiply the scenes."""
    carries = [node for node in walk(nodes) if isinstance(node, Carry)]
    used = {array for node in walk(nodes) if not isinstance(node, Carry) for array in node.mentions()}
    while more := {array for carry in carries for name, array in carry.arrays if name in used} - used:
        used |= more
    for carry in carries:
        carry.arrays = [pair for pair in carry.arrays if pair[0] in used]


class Lifetimes:
    """When each name is last needed, so that scenes which differ only in dead names become one."""

    def __init__(self, nodes: list[Node]) -> None:
        order = list(walk(nodes))
        self._ends = {node: at + sum(1 for _ in walk([node])) - 1 for at, node in enumerate(order)}
        first: dict[ArrayName, int] = {}
        self._last: dict[ArrayName, float] = {}
        for at, node in enumerate(order):
            for array in node.mentions():
                first.setdefault(array, at)
                self._last[array] = at
        for at, loop in enumerate(order):
            for array in (
                {array for node in walk([loop]) for array in node.mentions()}
                if isinstance(loop, LoopNode)
                else ()
            ):
                if first[array] < at:
                    self._last[array] = max(self._last[array], self._ends[loop] + 0.5)

    def after(self, node: Node, scene: AliasState, *, for_good: bool = False) -> AliasState:
        """After a loop, what it needs for another iteration stays, unless it is left `for_good`."""
        end = self._ends[node] + 0.5 * for_good
        return tuple(pair for pair in scene if self._last[pair[0]] > end)


class Lifetime(NamedTuple):
    first: int
    last: int


def share(spans: Mapping[Temporary, Lifetime], apart: Collection[Temporary]) -> list[list[Temporary]]:
    """Sets of temporaries that can take turns in one allocation."""
    allocations: list[list[Temporary]] = []
    sizes: list[int] = []
    for each in sorted(spans, key=lambda each: spans[each].first):
        need = each.array.nbytes
        free = [
            at
            for at, users in enumerate(allocations)
            if spans[users[-1]].last < spans[each].first and each not in apart and users[0] not in apart
        ]
        # The smallest that is large enough, or else the one that must grow least.
        best = min(free, key=lambda at: (sizes[at] < need, abs(sizes[at] - need)), default=len(allocations))
        if not free:
            allocations.append([])
            sizes.append(0)
        allocations[best].append(each)
        sizes[best] = max(sizes[best], need)
    return allocations
