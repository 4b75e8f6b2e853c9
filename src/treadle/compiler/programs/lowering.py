"""A program's nodes as one block of IR, with its loops and branches as the IR's own.

Where paths disagree on which memory a name is, a variable says which scene holds, and calls are emitted once
for each. A loop that only passes its arrays around is unrolled until they are back, so it needs no such test.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from treadle import ir
from treadle.compiler.programs import places
from treadle.compiler.programs.bodies import Bodies, Resolved
from treadle.compiler.programs.places import AliasState, Memory, scene_of, unique
from treadle.graph.nodes import (
    Allocate,
    ArrayName,
    Branch,
    Carry,
    Jump,
    LoopNode,
    Node,
    Step,
    flattened,
    jumps,
    walk,
)

_MOST_SCENES = 24
_MOST_COPIES = 5
PEEKS_PAST = 256
_WORTH_GATING = 1 << 21
"""Iterations in a loop's body, beyond which launching them only to test the predicate costs too much."""


class TooManyScenes(Exception):
    """Then `pools` finds another way."""


@dataclass
class _Iteration:
    loop: LoopNode
    goes_on: ir.Var
    is_active: ir.Var = field(default_factory=lambda: ir.Var("active", ir.BOOL))
    continued: list[AliasState] = field(default_factory=list)
    broken: list[AliasState] = field(default_factory=list)


class Lowering:
    """`lasting` arrays are born in the program and stay. `same` are arguments that it also captured."""

    def __init__(
        self,
        nodes: list[Node],
        bodies: Bodies,
        lasting: Collection[ArrayName],
        same: Mapping[ArrayName, ArrayName],
        peek: bool,
    ) -> None:
        self._bodies = bodies
        self._lasting = lasting
        self._same = same
        self._peek = peek
        places.drop_unused_names(nodes)
        self._lifetimes = places.Lifetimes(nodes)
        self._state = ir.Var("scene", ir.I32)
        self._numbers: dict[AliasState, int] = {(): 0}
        self._iterations: list[_Iteration] = []
        self._depth = 0
        self._is_dry = False
        self._why: str | None = None
        self.dynamic: dict[LoopNode, bool] = {}
        self.out: ir.Block = [ir.Set(self._state, ir.ZERO)]
        self._block(list(flattened(nodes)), [()])

    def _collect(self, fill: Callable[[], list[AliasState]], why: str) -> tuple[ir.Block, list[AliasState]]:
        outer, self.out, self._why = self.out, [], why
        self._depth += 1
        scenes = fill()
        self._depth -= 1
        made, self.out = self.out, outer
        return made, scenes

    def _get(self, var: ir.Var) -> ir.Value:
        self.out.append(read := ir.Get(var))
        return read

    def _value(self, value: ir.Value) -> ir.Value:
        return self._bodies.values(self.out, [value])[0]

    def _when(self, condition: ir.Value, fill: Callable[[], list[AliasState]], why: str) -> list[AliasState]:
        block, scenes = self._collect(fill, why)
        self.out.append(ir.If(condition, block))
        return scenes

    def _number(self, scene: AliasState) -> ir.Value:
        return ir.const(ir.I32, self._numbers.setdefault(scene, len(self._numbers)))

    def _move(self, before: Sequence[AliasState], after: Sequence[AliasState]) -> list[AliasState]:
        if len(unique(after)) > _MOST_SCENES:
            raise TooManyScenes
        if list(before) != list(after):
            state, number = self._get(self._state), self._number(after[0])
            for old, new in zip(before[1:], after[1:], strict=True):
                number = ir.select(ir.op("eq", state, self._number(old)), self._number(new), number)
            self.out.append(ir.Set(self._state, number))
        return unique(after)

    def _prune(self, node: Node, scenes: list[AliasState], *, for_good: bool = False) -> list[AliasState]:
        return self._move(scenes, [self._lifetimes.after(node, scene, for_good=for_good) for scene in scenes])

    def _memory(self, names: Mapping[ArrayName, Memory], array: ArrayName) -> Memory:
        return names.get(array) or self._same.get(array, array)

    def _block(self, nodes: list[Node], scenes: list[AliasState]) -> list[AliasState]:
        at = 0
        while at < len(nodes) and scenes:
            run = list(itertools.takewhile(lambda node: isinstance(node, (Allocate, Step)), nodes[at:]))
            node, at = nodes[at], at + max(len(run), 1)
            if run:
                scenes = self._run(run, scenes)
            elif isinstance(node, Carry):
                scenes = self._carry(node, scenes)
            elif isinstance(node, Jump):
                scenes = self._jump(node, scenes)
            elif isinstance(node, LoopNode):
                scenes = self._prune(node, self._loop(node, scenes), for_good=True)
                self._why = f"it follows the loop `{node.name}`"
            else:
                assert isinstance(node, Branch)
                scenes, self._why = self._branch(node, scenes), "it follows a branch"
                if any(jumps([node])):
                    is_active = self._get(self._iterations[-1].is_active)
                    return self._when(is_active, lambda: self._block(nodes[at:], scenes), self._why)
        return scenes

    def _run(self, nodes: list[Node], scenes: list[AliasState]) -> list[AliasState]:
        cases: dict[tuple[Resolved, ...], list[tuple[AliasState, AliasState]]] = {}
        for scene in scenes:
            names, resolved = dict(scene), []
            for node in nodes:
                assert isinstance(node, (Allocate, Step))
                if isinstance(node, Allocate) and node.array not in self._lasting:
                    names[node.array] = places.born(node.array, names)
                resolved.append((node, tuple(self._memory(names, array) for array in node.mentions())))
            cases.setdefault(tuple(resolved), []).append(
                (scene, self._lifetimes.after(nodes[-1], scene_of(names)))
            )
        for case, pairs in () if self._is_dry else cases.items():
            outliving = {memory for _, after in pairs for _, memory in after}
            block = self._bodies.run(case, outliving, self._why, is_sure=not self._depth and len(cases) == 1)
            state, applies = self._get(self._state), ir.FALSE
            for before, _ in pairs:
                applies |= ir.op("eq", state, self._number(before))
            self.out += [ir.If(applies, block)] if len(cases) > 1 else block
        return self._move(*zip(*(pair for pairs in cases.values() for pair in pairs), strict=True))

    def _carry(self, carry: Carry, scenes: list[AliasState]) -> list[AliasState]:
        values = self._bodies.values(self.out, [value for _, value in carry.numbers])
        self.out += (ir.Set(held.var, value) for (held, _), value in zip(carry.numbers, values, strict=True))
        after = [
            scene_of(dict(scene) | {name: self._memory(dict(scene), array) for name, array in carry.arrays})
            for scene in scenes
        ]
        return self._move(scenes, [self._lifetimes.after(carry, scene) for scene in after])

    def _jump(self, jump: Jump, scenes: list[AliasState]) -> list[AliasState]:
        iteration = self._iterations[-1]
        self.out.append(ir.Set(iteration.is_active, ir.FALSE))
        if jump.kind == "break":
            self.out.append(ir.Set(iteration.goes_on, ir.FALSE))
        (iteration.broken if jump.kind == "break" else iteration.continued).extend(
            self._prune(iteration.loop, scenes)
        )
        return []

    def _branch(self, branch: Branch, scenes: list[AliasState]) -> list[AliasState]:
        condition = self._value(branch.condition)
        (then, first), (otherwise, second) = (
            self._collect(
                lambda: self._prune(branch, self._block(list(flattened(arm)), scenes)), "it starts a branch"
            )
            for arm in branch.blocks()
        )
        self.out.append(ir.If(condition, then, otherwise))
        return unique(first + second)

    def _test(self, loop: LoopNode, goes_on: ir.Var, scenes: list[AliasState]) -> None:
        """It leaves the scenes as they are, since a predicate rebinds nothing."""

        def test() -> list[AliasState]:
            self._block(list(flattened(loop.test)), scenes)
            self.out.append(ir.Set(goes_on, self._value(loop.condition)))
            return scenes

        done = self._get(loop.counter.var)
        is_open = self._get(goes_on) & (done < loop.most)
        is_due = done >= loop.fewest if loop.fewest else ir.TRUE
        if loop.test:
            self.out.append(ir.Set(goes_on, is_open))
            self._when(is_open & is_due, test, f"it is the predicate of the loop `{loop.name}`")
        else:
            self.out.append(ir.Set(goes_on, is_open & (~is_due | self._value(loop.condition))))

    def _iterate(
        self, loop: LoopNode, goes_on: ir.Var, scenes: list[AliasState]
    ) -> tuple[list[AliasState], list[AliasState]]:
        """One iteration and the test for the next. Gives the scenes of that, and those after a `break`."""
        self._iterations.append(iteration := _Iteration(loop, goes_on))
        self._why = f"it starts an iteration of the loop `{loop.name}`"
        self.out.append(ir.Set(iteration.is_active, ir.TRUE))
        ended = self._block(list(flattened(loop.body)), scenes)
        self._iterations.pop()
        following = unique(ended + iteration.continued)
        self.out.append(ir.Set(loop.counter.var, self._get(loop.counter.var) + 1))
        if _may_end_early(loop) and following:
            self._test(loop, goes_on, following)
        return following, iteration.broken

    def _heads(self, loop: LoopNode, scenes: list[AliasState]) -> tuple[list[list[AliasState]], int]:
        """The scenes in which each copy of the body starts, and the copy that follows the last."""
        if not any(isinstance(node, Carry) and node.arrays for node in walk([loop])):
            return [scenes], 0

        def step(head: list[AliasState]) -> list[AliasState]:
            return self._collect(lambda: self._iterate(loop, ir.Var("unused", ir.BOOL), head)[0], "")[1]

        was_dry, self._is_dry = self._is_dry, True
        every = scenes
        while len(grown := self._move(*[unique(every + step(every))] * 2)) > len(every):
            every = grown
        heads, following = [scenes], step(scenes)
        while set(following) not in map(set, heads) and len(heads) <= _MOST_COPIES:
            heads.append(following)
            following = step(following)
        self._is_dry = was_dry
        if len(heads) > _MOST_COPIES or not all(0 < len(head) < len(every) for head in heads):
            return [every], 0
        return heads, list(map(set, heads)).index(set(following))

    def _loop(self, loop: LoopNode, scenes: list[AliasState]) -> list[AliasState]:
        if not loop.most:
            return scenes
        goes_on, may_end = ir.Var("running", ir.BOOL), _may_end_early(loop)
        self.out += [ir.Set(loop.counter.var, ir.ZERO), ir.Set(goes_on, ir.TRUE)]
        self._test(loop, goes_on, scenes)
        heads, back = self._heads(loop, scenes)
        exits = list(scenes) if loop.condition is not ir.TRUE and not loop.fewest else []

        def copies(chosen: list[list[AliasState]]) -> list[AliasState]:
            def one(head: list[AliasState]) -> list[AliasState]:
                following, broken = self._iterate(loop, goes_on, head)
                exits.extend(following + broken)
                return following

            last: list[AliasState] = []
            for head in chosen:
                # The guard of a round's first copy is decided by the loop itself.
                is_first = head is heads[back]
                last = self._when(
                    self._get(goes_on) if may_end and not is_first else ir.TRUE, lambda: one(head), ""
                )
            return last

        last = copies(heads[: min(back, loop.most)])
        period, left = len(heads) - back, loop.most - back
        count = -(-left // period) if may_end else left // period
        if count > 0:
            start = self._bodies.clock + 1
            body, last = self._collect(lambda: copies(heads[back:]), "")
            carried = {memory for head in heads[back:] for scene in head for _, memory in scene}
            self._bodies.touch(carried.intersection(self._bodies.spans) if not self._is_dry else (), start)
            self.out.append(
                ir.If(self._get(goes_on) if may_end else ir.TRUE, [self._rounds(loop, count, body, goes_on)])
            )
        if not may_end and left > 0 and left % period:
            last = copies(heads[back:][: left % period])
        return unique(exits) if may_end else last

    def _rounds(self, loop: LoopNode, count: int, body: ir.Block, goes_on: ir.Var) -> ir.DeviceLoop:
        may_end = _may_end_early(loop)
        if may_end:
            body += [still := ir.Get(goes_on), ir.If(~still, [ir.Break()])]
        work = sum(_iterations(each) for each in ir.walk(body) if isinstance(each, ir.SubroutineCall))
        is_dynamic = loop.lowering == "dynamic" or (
            loop.lowering == "auto" and may_end and work >= _WORTH_GATING
        )
        self.dynamic[loop] = is_dynamic
        peeks = self._peek and loop.most > PEEKS_PAST
        stop = ir.const(ir.I32, count)
        return ir.DeviceLoop(
            ir.Slot("round", ir.I32), ir.ZERO, stop, ir.ONE, body, indirect=is_dynamic, may_peek=peeks
        )


def _iterations(call: ir.SubroutineCall) -> int:
    """Counts the iterations of a call's parallel loops, as far as their extents are constants."""
    given = ir.Rewriter(dict(zip(call.function.params, call.arguments, strict=True)))
    loops = (each for each in ir.walk(call.function.body) if isinstance(each, ir.Parallel))
    return sum(math.prod(int(ir.number_of(x) or 1) for x in given.values(loop.extents)) for loop in loops)


def _may_end_early(loop: LoopNode) -> bool:
    return (
        loop.condition is not ir.TRUE
        or bool(loop.test)
        or any(jump.kind == "break" for jump in jumps(loop.body))
    )
