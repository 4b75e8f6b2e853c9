"""Which memory each of a program's arrays is, at each point of it.

A loop or branch may rebind a name to another array, and an array that is born in a loop may outlive its
iteration. So a recorded storage is only a name, and a `AliasState` says what the names mean on one path.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from treadle.graph.nodes import Carry, Loop, Node, Section, walk
from treadle.runtime.storage import Storage


class Temporary(NamedTuple):
    """One of the arrays that a storage stands for. There are several only if they are alive at once."""

    storage: Storage
    instance: int


Memory = Storage | Temporary
"""A storage stands for itself if it comes from outside the program, or stays after it."""
AliasState = tuple[tuple[Storage, Memory], ...]


def scene_of(names: Mapping[Storage, Memory]) -> AliasState:
    return tuple(sorted(names.items(), key=lambda pair: pair[0].serial))


def born(storage: Storage, names: Mapping[Storage, Memory]) -> Temporary:
    taken = {memory for name, memory in names.items() if name is not storage}
    return next(each for number in itertools.count() if (each := Temporary(storage, number)) not in taken)


def unique(scenes: Iterable[AliasState]) -> list[AliasState]:
    return list(dict.fromkeys(scenes))


def flattened(nodes: list[Node]) -> Iterator[Node]:
    for node in nodes:
        yield from flattened(node.body) if isinstance(node, Section) else [node]


def drop_unused_names(nodes: list[Node]) -> None:
    """Carrying a name that nothing reads would keep its array alive, and multiply the scenes."""
    carries = [node for node in walk(nodes) if isinstance(node, Carry)]
    used = {storage for node in walk(nodes) if not isinstance(node, Carry) for storage in node.mentions()}
    while more := {storage for carry in carries for name, storage in carry.arrays if name in used} - used:
        used |= more
    for carry in carries:
        carry.arrays = [pair for pair in carry.arrays if pair[0] in used]


class Lifetimes:
    """When each name is last needed, so that scenes which differ only in dead names become one."""

    def __init__(self, nodes: list[Node]) -> None:
        order = list(walk(nodes))
        self._ends = {node: at + sum(1 for _ in walk([node])) - 1 for at, node in enumerate(order)}
        first: dict[Storage, int] = {}
        self._last: dict[Storage, float] = {}
        for at, node in enumerate(order):
            for storage in node.mentions():
                first.setdefault(storage, at)
                self._last[storage] = at
        for at, loop in enumerate(order):
            for storage in (
                {storage for node in walk([loop]) for storage in node.mentions()}
                if isinstance(loop, Loop)
                else ()
            ):
                if first[storage] < at:
                    self._last[storage] = max(self._last[storage], self._ends[loop] + 0.5)

    def after(self, node: Node, scene: AliasState, *, for_good: bool = False) -> AliasState:
        """After a loop, what it needs for another iteration stays, unless it is left `for_good`."""
        end = self._ends[node] + 0.5 * for_good
        return tuple(pair for pair in scene if self._last[pair[0]] > end)


class Span(NamedTuple):
    first: int
    last: int


def share(spans: Mapping[Temporary, Span], apart: Collection[Temporary]) -> list[list[Temporary]]:
    """Sets of temporaries that can take turns in one allocation."""
    allocations: list[list[Temporary]] = []
    sizes: list[int] = []
    for each in sorted(spans, key=lambda each: spans[each].first):
        need = each.storage.nbytes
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
