"""A program's graph as the tree of nodes that `plan.nodes` and `plan.tree()` show."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from treadle import ir
from treadle.graph import nodes as recorded


class Predicate(NamedTuple):
    """The condition of a loop or a branch in a plan."""

    id: str
    """A name that is unique in the plan. For `td.loop(..., name="relax")` it is `"relax"`, and for further
    loops of that name `"relax#2"` and so on. Branches and unnamed loops have `"p0"`, `"p1"` and so on."""
    source: str
    """`"host"` if the condition follows from numbers that the caller passes, and otherwise `"device"`."""
    expression: str
    """The condition as it stands in the source."""


class _PlanNodeFields(NamedTuple):
    """Programs may unpack a node, so this tuple cannot grow. Further facts are attributes of `PlanNode`."""

    kind: str
    """`"call"`, `"loop"`, `"branch"` or `"program"`. An operation, a clear and a draw are calls too."""
    name: str
    """The name of the function, operation or loop. A branch is called `"if"`."""
    children: list[PlanNode]
    """A loop's or a program's body, both arms of a branch, or an operation's subpasses."""
    predicate: Predicate | None = None
    """The condition of a loop or a branch."""
    otherwise: int | None = None
    """For a branch, the position in `children` at which its `else` starts."""
    max_iterations: int | None = None
    """For a loop, the most iterations that it runs."""


class PlanNode(_PlanNodeFields):
    """One call, loop, branch or inner program in `plan.nodes`.

    It is a named tuple of all its attributes but `min_iterations` and `lowering`, which `==` ignores.
    """

    min_iterations: int | None = None
    """For a loop, how many iterations run before its predicate is first tested."""
    lowering: str | None = None
    """For a loop, `"auto"`, `"unroll"` or `"dynamic"`, as given to `td.loop`."""


def hierarchy(nodes: Sequence[recorded.Node], from_host: Collection[ir.Value]) -> list[PlanNode]:
    """`from_host` has the graph's inputs that the caller passes as plain numbers."""
    numbers, taken = itertools.count(), collections.Counter[str]()

    def predicate(node: recorded.LoopNode | recorded.Branch) -> Predicate:
        name = f"p{next(numbers)}"
        if isinstance(node, recorded.LoopNode) and node.name != "loop":
            name = node.name
        taken[name] += 1
        is_plain = all(isinstance(x, ir.Const) or x in from_host for x in ir.leaves([node.condition]))
        unique = name + f"#{taken[name]}" * (taken[name] > 1)
        return Predicate(unique, "host" if is_plain else "device", node.expression)

    def shown(block: Sequence[recorded.Node]) -> Iterator[PlanNode]:
        for node in block:
            if isinstance(node, recorded.LoopNode):
                test, body = predicate(node), [*shown(node.test + node.body)]
                loop = PlanNode("loop", node.name, body, test, None, node.most)
                loop.min_iterations, loop.lowering = node.fewest, node.lowering
                yield loop
            elif isinstance(node, recorded.Branch):
                test, then = predicate(node), [*shown(node.then)]
                yield PlanNode("branch", "if", [*then, *shown(node.otherwise)], test, len(then))
            elif isinstance(node, recorded.Section):
                yield PlanNode(node.kind, node.name, [*shown(node.body)])
            elif isinstance(node, recorded.Step) and not (
                isinstance(node, recorded.Call) and node.routine.is_scalar
            ):
                yield PlanNode("call", node.name, [])

    return [*shown(nodes)]


def tree_lines(nodes: Sequence[PlanNode], indent: str) -> Iterator[str]:
    for node in nodes:
        test = node.predicate
        if test is None:
            yield f"{indent}{node.kind} {node.name}"
        elif node.kind == "loop":
            bounds = f"at least {node.min_iterations:,} and at most {node.max_iterations:,} times"
            condition = f"while {test.expression or True} [{test.id}, {test.source}]"
            yield f"{indent}loop {node.name}: {condition}, {bounds}, lowering {node.lowering}"
        else:
            yield f"{indent}branch: if {test.expression} [{test.id}, {test.source}]"
        yield from tree_lines(node.children[: node.otherwise], indent + "  ")
        if node.otherwise is not None and node.children[node.otherwise :]:
            yield f"{indent}else"
            yield from tree_lines(node.children[node.otherwise :], indent + "  ")
