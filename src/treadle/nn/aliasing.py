"""Finds the pending nodes of a recording that may read an array under another name than the one written.

A program's arguments and carried names are stand-ins. At a replay each may be the same array as another
stand-in, or as a captured tensor, although the graph has a node for each.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence

from treadle.nn.graph import Node

captured: weakref.WeakSet[Node] = weakref.WeakSet()
stand_ins: weakref.WeakSet[Node] = weakref.WeakSet()
block_start = 0
"""The serial at which a program, or one of its device loops or branches, last began or ended.

An earlier node must not be computed after that, since the device may skip or repeat what follows.
"""


def move(old: Node, new: Node) -> None:
    """The new node has taken over the storage of the old one."""
    for group in (captured, stand_ins):
        if old in group:
            group.remove(old)
            group.add(new)


def exposed_by(written: Sequence[Node]) -> Iterator[Node]:
    for node in written:
        others = [*stand_ins, *captured] if node in stand_ins else [*stand_ins] if node.is_captured else []
        for other in others:
            if other is not node and (other.size, other.dtype) == (node.size, node.dtype):
                yield from (
                    each for each in other.live_readers() if each.is_recorded and each.serial > block_start
                )
