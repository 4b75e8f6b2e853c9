"""Tree order across chunks.

A run of 2**k elements that starts at a multiple of 2**k is a node of the whole array's tree. Any chunk splits
into a few such runs, so only their values leave its worker, and no element moves.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

Fold = Callable[[np.ndarray[Any, Any]], Any]
"""Combines one or more elements in tree order, with no initial value."""


class Subtree(NamedTuple):
    start: int
    length: int
    value: Any


def nodes_of(chunk: np.ndarray[Any, Any], offset: int, fold: Fold) -> list[Subtree]:
    """Returns the largest nodes of the tree within a chunk whose first element has the index `offset`."""
    nodes, done = [], 0
    while done < len(chunk):
        start, length = offset + done, 1 << (len(chunk) - done).bit_length() - 1
        length = min(length, start & -start or length)
        nodes.append(Subtree(start, length, fold(chunk[done : done + length])))
        done += length
    return nodes


def merged(nodes: Iterable[Subtree], fold: Fold) -> list[Subtree]:
    """Given neighbouring nodes in order, replaces siblings by their parent until no two are siblings."""
    stack: list[Subtree] = []
    for node in nodes:
        while stack and stack[-1].length == node.length and stack[-1].start % (2 * node.length) == 0:
            left = stack.pop()
            node = Subtree(left.start, 2 * node.length, fold(np.stack([left.value, node.value])))
        stack.append(node)
    return stack


def root_of(nodes: list[Subtree], fold: Fold) -> Any:
    """Combines the whole array's merged nodes. In tree order, the short ones at the end meet first."""
    values = [node.value for node in reversed(nodes)]
    return functools.reduce(lambda right, left: fold(np.stack([left, right])), values)
