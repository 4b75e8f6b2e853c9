"""What some of a graph's nodes write, assign and use."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from treadle import ir
from treadle.graph.nodes import Branch, Carry, LoopNode, Node, Step, walk
from treadle.graph.symbols import leaves_among


def written_by(nodes: Iterable[Node]) -> set[Any]:
    """An array that is allocated counts too, since that may happen again, or only on some paths."""
    found: set[Any] = set()
    for node in walk(nodes):
        found.update(node.written() if isinstance(node, Step) else node.mentions())
    return found


def assigned_by(nodes: Iterable[Node]) -> set[ir.Value]:
    found: set[ir.Value] = set()
    for node in walk(nodes):
        if isinstance(node, Step):
            found.update(node.results)
        elif isinstance(node, Carry):
            found.update(held for held, _ in node.numbers)
        elif isinstance(node, LoopNode):
            found.add(node.counter)
    return found


def numbers_used(nodes: Iterable[Node]) -> list[ir.Value]:
    values: list[Any] = []
    for node in walk(nodes):
        if isinstance(node, Step):
            values += node.numbers
        elif isinstance(node, Carry):
            values += (value for _, value in node.numbers)
        elif isinstance(node, (Branch, LoopNode)):
            values.append(node.condition)
    return [each for each in leaves_among(values) if not isinstance(each, ir.Const)]
