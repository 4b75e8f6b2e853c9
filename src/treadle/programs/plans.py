"""`Plan`: a recorded program, for people and tools to look into."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from treadle import ir
from treadle.backends.webgpu.portable import webgpu_cost
from treadle.compiler.schedule import LaunchStep, RepeatStep
from treadle.graph import nodes as recorded
from treadle.programs.explanations import explain
from treadle.recording.arenas import Arena, reserve
from treadle.recording.portable import PlannedCall
from treadle.runtime import queue


class Predicate(NamedTuple):
    id: str
    source: str
    """`"host"` if it follows from numbers that the host passes, else `"device"`."""
    expression: str


class PlanNode(NamedTuple):
    kind: str
    """`"call"`, `"loop"`, `"branch"` or `"program"`."""
    name: str
    children: list[PlanNode]
    """A loop's body, both arms of a branch, or an operation's subpasses."""
    predicate: Predicate | None = None
    otherwise: int | None = None
    """For a branch, the position in `children` at which its `else` starts."""
    max_iterations: int | None = None


def _nodes(nodes: Sequence[recorded.Node], numbers: Iterator[int]) -> list[PlanNode]:
    def predicate(node: recorded.LoopNode | recorded.Branch) -> Predicate:
        leaves = ir.leaves([node.condition])
        is_plain = all(isinstance(leaf, ir.Const) or getattr(leaf, "is_plain", False) for leaf in leaves)
        return Predicate(f"p{next(numbers)}", "host" if is_plain else "device", node.expression)

    made = []
    for node in nodes:
        if isinstance(node, recorded.LoopNode):
            test = predicate(node)
            made.append(
                PlanNode("loop", node.name, _nodes(node.test + node.body, numbers), test, None, node.most)
            )
        elif isinstance(node, recorded.Branch):
            test, then = predicate(node), _nodes(node.then, numbers)
            made.append(PlanNode("branch", "if", then + _nodes(node.otherwise, numbers), test, len(then)))
        elif isinstance(node, recorded.Section):
            made.append(PlanNode(node.kind, node.name, _nodes(node.body, numbers)))
        elif isinstance(node, recorded.Step) and not (
            isinstance(node, recorded.Call) and node.routine.is_scalar
        ):
            made.append(PlanNode("call", node.name, []))
    return made


def _lines(nodes: Sequence[PlanNode], indent: str) -> Iterator[str]:
    for node in nodes:
        test = node.predicate
        if test is None:
            yield f"{indent}{node.kind} {node.name}"
        elif node.kind == "loop":
            bound = f"at most {node.max_iterations:,} times"
            yield f"{indent}loop {node.name}: while {test.expression} [{test.id}, {test.source}], {bound}"
        else:
            yield f"{indent}branch: if {test.expression} [{test.id}, {test.source}]"
        yield from _lines(node.children[: node.otherwise], indent + "  ")
        if node.otherwise is not None and node.children[node.otherwise :]:
            yield f"{indent}else"
            yield from _lines(node.children[node.otherwise :], indent + "  ")


class Plan:
    """What `program.plan(*args)` gives."""

    def __init__(self, call: PlannedCall) -> None:
        self._call, self._recording, self._replay = call, call.recording, call.replay
        self.name = call.recording.graph.name
        self.tier = call.replay.driver.name
        """The name of the tier that runs the plan."""

    @functools.cached_property
    def nodes(self) -> list[PlanNode]:
        with queue.LOCK:
            return _nodes(self._replay.nodes, itertools.count())

    def __repr__(self) -> str:
        return f"Plan({self.name!r}, tier={self.tier!r})"

    def __reduce__(self) -> str:
        raise TypeError(
            f"the plan of `{self.name}` is compiled for this process and cannot be pickled; pickle the "
            "program, or save() the plan and pickle what td.load gives"
        )

    @functools.cached_property
    def _webgpu_costs(self) -> list[tuple[int, int]]:
        return [webgpu_cost(each, self._replay.driver) for each in self._replay.lowered.functions.values()]

    @property
    def arena(self) -> Arena:
        words = max((words for _, words in self._webgpu_costs), default=0)
        reserve(self._recording.arena, 4 * words)
        return self._recording.arena

    @property
    def max_dispatches(self) -> int:
        """The most dispatches that one replay encodes on WebGPU."""

        runner = self._replay.runner
        if runner.driver.loops_natively:
            dispatches = (count for count, _ in self._webgpu_costs)
        else:
            dispatches = (each.launch.dispatches for each in runner.launches.values())

        def count(step: Any) -> int:
            if isinstance(step, RepeatStep):
                return step.trips * sum(map(count, step.body))
            return next(dispatches) if isinstance(step, LaunchStep) else _PER_DRAW

        return sum(map(count, runner.schedule.steps))

    def tree(self) -> str:
        """The hierarchy of nodes, as text."""
        return "\n".join([f"program {self.name}", *_lines(self.nodes, "  ")])

    def explain(self) -> str:
        """Access roles, operations' subpasses, fusion groups, buffers and indirect plans, as text."""
        return explain(self._call, self.arena, self.max_dispatches)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file that `td.load` runs on any tier, with what the program has captured as it is now."""
        from treadle.artifact.writing import save

        save(self._call, os.fspath(path))


def planned_call(plan: Plan) -> PlannedCall:
    return plan._call


_PER_DRAW = 4
"""A draw's dispatches: its gate, its vertex checks, its indirect arguments and the draw itself."""
