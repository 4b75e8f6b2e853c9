"""Tracks which memory each of a program's arrays is, at each point of the program.

A loop or branch may rebind a name to another array, and an array that is allocated in a loop may outlive its
iteration. So a recorded array is only a name, and an `AliasState` says what the names mean on one path.
"""

from __future__ import annotations

from typing import NamedTuple

from treadle.graph.nodes import ArrayName, Carry, LoopNode, Node, walk


class Temporary(NamedTuple):
    """The memory that an `Allocate` makes. It has several instances only if they are alive at once."""

    array: ArrayName
    instance: int = 0


Memory = ArrayName | Temporary
"""An array is its own memory if it comes from outside the program, or stays after it."""
AliasState = frozenset[tuple[ArrayName, Memory]]
"""Pairs each live name that is not its own memory with the memory that it stands for."""


def allocated(array: ArrayName, state: AliasState) -> Temporary:
    """Returns the first instance of an array that no other name still holds."""
    taken = {memory for name, memory in state if name is not array}
    return next(each for number in range(len(taken) + 1) if (each := Temporary(array, number)) not in taken)


def drop_unused_names(nodes: list[Node]) -> None:
    """Carrying a name that nothing reads would keep its array alive, and multiply the alias states."""
    carries = [node for node in walk(nodes) if isinstance(node, Carry)]
    used = {array for node in walk(nodes) if not isinstance(node, Carry) for array in node.mentions()}
    while more := {array for carry in carries for name, array in carry.arrays if name in used} - used:
        used |= more
    for carry in carries:
        carry.arrays = [pair for pair in carry.arrays if pair[0] in used]


class LiveNames:
    """Knows where each name is last needed, so that states which differ only in dead names become one."""

    def __init__(self, nodes: list[Node]) -> None:
        order = list(walk(nodes))
        self._ends = {node: at + sum(1 for _ in walk([node])) - 1 for at, node in enumerate(order)}
        uses = [(array, at) for at, node in enumerate(order) for array in node.mentions()]
        first = dict(reversed(uses))
        self._last: dict[ArrayName, float] = dict(uses)
        for at, loop in enumerate(order):
            inside = walk([loop]) if isinstance(loop, LoopNode) else ()
            for array in {array for node in inside for array in node.mentions() if first[array] < at}:
                # The next iteration needs it too, so it lives half a step past the loop's last node.
                self._last[array] = max(self._last[array], self._ends[loop] + 0.5)

    def after(self, node: Node, state: AliasState, *, leaves_loop: bool = False) -> AliasState:
        """Drops the dead names. For a loop, that is after one iteration, unless the path `leaves_loop`."""
        end = self._ends[node] + 0.5 * leaves_loop
        return frozenset(pair for pair in state if self._last[pair[0]] > end)
