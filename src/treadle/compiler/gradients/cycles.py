"""Unrolls a loop that passes its arrays around until they are back, so that no branch has to pick them.

A GPU would launch both arms of such a branch, and a gradient would save which was taken.
"""

from __future__ import annotations

from dataclasses import replace

from treadle import ir
from treadle.compiler.gradients.rebinding import mapped
from treadle.compiler.gradients.uses import assigned_by
from treadle.graph.nodes import Branch, Carry, Held, LoopNode, Node, walk

_MOST_COPIES = 4
_Constants = dict[ir.Value, ir.Value]


def without_cycles(nodes: list[Node]) -> list[Node]:
    steering = set(ir.leaves(node.condition for node in walk(nodes) if isinstance(node, Branch)))
    pairs = [pair for node in walk(nodes) if isinstance(node, Carry) for pair in node.numbers]
    while more := set(ir.leaves(value for held, value in pairs if held in steering)) - steering:
        steering |= more
    return _BranchFolder({each for each in steering if not each.type.is_float}).block(nodes, {})[0]


class _BranchFolder:
    def __init__(self, steering: set[ir.Value]) -> None:
        self._steering = steering
        """The numbers that branches depend on. Only their values are followed."""

    def block(self, nodes: list[Node], known: _Constants) -> tuple[list[Node], _Constants]:
        made: list[Node] = []
        for node in nodes:
            part, known = self._node(node, known)
            made += part
        return made, known

    def _node(self, node: Node, known: _Constants) -> tuple[list[Node], _Constants]:
        if isinstance(node, Branch):
            if isinstance(condition := ir.substitute([node.condition], known)[0], ir.Const):
                return self.block(node.then if condition.value else node.otherwise, known)
            (then, first), (otherwise, second) = (self.block(arm, known) for arm in node.blocks())
            return [replace(node, then=then, otherwise=otherwise)], dict(first.items() & second.items())
        changed = assigned_by([node])
        steady = {held: value for held, value in known.items() if held not in changed}
        if isinstance(node, LoopNode):
            unrolled = steady != known and node.condition is ir.TRUE and self._unrolled(node, known, changed)
            return unrolled or ([replace(node, body=self.block(node.body, steady)[0])], steady)
        for held, value in node.numbers if isinstance(node, Carry) else ():
            if held in self._steering and isinstance(now := ir.substitute([value], known)[0], ir.Const):
                steady[held] = now
        return [node], steady

    def _unrolled(
        self, loop: LoopNode, known: _Constants, changed: set[ir.Value]
    ) -> tuple[list[Node], _Constants] | None:
        starts, bodies = [known], list[list[Node]]()
        while starts[-1] not in starts[:-1]:
            body, end = self.block(loop.body, starts[-1])
            if len(bodies) == _MOST_COPIES or changed.isdisjoint(end):
                return None
            starts.append(end)
            bodies.append(body)
        peeled = min(starts.index(starts[-1]), loop.most)
        cycle = bodies[starts.index(starts[-1]) :]
        rounds, left = divmod(loop.most - peeled, len(cycle))
        made, first = list[Node](), 0
        # What runs once stays in a loop, since only there may a number be assigned more than once.
        for copies, times in ((bodies[:peeled], 1), (cycle, rounds), (cycle[:left], 1)):
            counter, body = Held("round", ir.I32), []
            for at, copy in enumerate(copies):
                body += mapped(
                    copy, {}, ir.Rewriter({loop.counter: counter * len(copies) + (first + at)}).value
                )
            interval = loop.checkpoint and -(-loop.checkpoint // len(cycle))
            made += [replace(loop, most=times, counter=counter, body=body, checkpoint=interval)] * bool(
                body and times
            )
            first += len(copies) * times
        return [*made, Carry([(loop.counter, ir.const(ir.I32, loop.most))])], starts[peeled + left]
