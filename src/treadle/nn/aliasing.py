"""Finds the pending nodes of a recording that may read an array under another name than the one written.

A program's arguments and carried names are stand-ins. At a replay each may be the same array as another
stand-in, or as a captured tensor, although the graph has a separate node for each.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence

from treadle.nn.graph import LazyNode

captured: weakref.WeakSet[LazyNode] = weakref.WeakSet()
stand_ins: weakref.WeakSet[LazyNode] = weakref.WeakSet()
block_start = 0
"""The serial number at which a program, or one of its device loops or branches, last began or ended.

An earlier node must not be computed after that, since the device may skip or repeat what follows.
"""


def move(old: LazyNode, new: LazyNode) -> None:
    """Notes that the new node has taken over the storage of the old one."""
    for group in (captured, stand_ins):
        if old in group:
            group.remove(old)
            group.add(new)


def exposed_by(written: Sequence[LazyNode]) -> Iterator[LazyNode]:
    """Yields the pending nodes that may read one of the written nodes through an alias."""
    for node in written:
        others = [*stand_ins, *captured] if node in stand_ins else [*stand_ins] if node.is_captured else []
        for other in others:
            if other is not node and (other.size, other.dtype) == (node.size, node.dtype):
                yield from (
                    each for each in other.live_readers() if each.is_recorded and each.serial > block_start
                )
