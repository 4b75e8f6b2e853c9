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
"""Gives one or more elements in tree order, with no initial value."""


class Node(NamedTuple):
    start: int
    length: int
    value: Any


def nodes_of(chunk: np.ndarray[Any, Any], offset: int, fold: Fold) -> list[Node]:
    """The largest nodes within a chunk whose first element has the index `offset`."""
    nodes, done = [], 0
    while done < len(chunk):
        start, length = offset + done, 1 << (len(chunk) - done).bit_length() - 1
        length = min(length, start & -start or length)
        nodes.append(Node(start, length, fold(chunk[done : done + length])))
        done += length
    return nodes


def merged(nodes: Iterable[Node], fold: Fold) -> list[Node]:
    """Of neighbours, in order: siblings are replaced by their parent for as long as there are any."""
    stack: list[Node] = []
    for node in nodes:
        while stack and stack[-1].length == node.length and stack[-1].start % (2 * node.length) == 0:
            left = stack.pop()
            node = Node(left.start, 2 * node.length, fold(np.stack([left.value, node.value])))
        stack.append(node)
    return stack


def root_of(nodes: list[Node], fold: Fold) -> Any:
    """Of the whole array's merged nodes. An odd value moves up unchanged, so the short ones meet first."""
    values = [node.value for node in reversed(nodes)]
    return functools.reduce(lambda right, left: fold(np.stack([left, right])), values)
