"""Brings a recorded graph to a plain form, with no sections, jumps, loop tests or rebound arrays."""

from __future__ import annotations

from dataclasses import replace

from treadle import ir
from treadle.compiler.gradients.rebinding import without_rebinding
from treadle.graph.nodes import (
    Allocate,
    Branch,
    Carry,
    CustomNode,
    Held,
    Jump,
    LoopNode,
    Node,
    flattened,
    jumps,
    with_blocks,
)


def plain(nodes: list[Node]) -> list[Node]:
    return _without_jumps(without_rebinding(_without_sections(nodes)))


def _without_sections(nodes: list[Node]) -> list[Node]:
    made: list[Node] = []
    for node in (with_blocks(each, _without_sections) for each in flattened(nodes)):
        if isinstance(node, CustomNode):
            # Names outside it may come to hold its results.
            made += (each for each in node.forward if isinstance(each, Allocate))
            node.forward = [each for each in node.forward if not isinstance(each, Allocate)]
        made.append(node)
    return made


def _without_jumps(nodes: list[Node], running: Held | None = None, goes_on: Held | None = None) -> list[Node]:
    """`running` says whether their loop has another iteration, and `goes_on` whether this one continues."""
    made: list[Node] = []
    for at, node in enumerate(nodes):
        if isinstance(node, Jump):
            assert running and goes_on
            return [*made, Carry([(goes_on, ir.FALSE), *[(running, ir.FALSE)] * (node.kind == "break")])]
        if isinstance(node, LoopNode):
            made += _plain_loop(node) if node.most else []
            continue
        made.append(with_blocks(node, lambda block: _without_jumps(block, running, goes_on)))
        if goes_on and any(jumps([node])):
            return [*made, Branch("", goes_on, _without_jumps(nodes[at + 1 :], running, goes_on), [])]
    return made


def _plain_loop(loop: LoopNode) -> list[Node]:
    running, goes_on = Held("running", ir.BOOL), Held("goes on", ir.BOOL)
    is_due = loop.counter >= loop.fewest if loop.fewest else ir.TRUE
    body, condition = loop.body, ~is_due | loop.condition
    if loop.test:
        test = [*loop.test, Branch(loop.expression, ~loop.condition, [Jump("break")], [])]
        body, condition = [Branch("", is_due, test, []), *body], ir.TRUE
    kinds = {jump.kind for jump in jumps(body)}
    body = [*[Carry([(goes_on, ir.TRUE)])] * bool(kinds), *_without_jumps(body, running, goes_on)]
    condition &= running if "break" in kinds else ir.TRUE
    return [Carry([(running, ir.TRUE)]), replace(loop, fewest=0, test=[], condition=condition, body=body)]
