"""Lowers a program's nodes to one block of IR, with its loops and branches as the IR's own.

Code is lowered for the list of alias states in which it may start, and gives those in which it may end. Where
there are several, a variable holds the number of the one that applies, and calls are emitted for each.
A loop that only passes its arrays around is unrolled until they are back, so it needs no such test.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from treadle import ir
from treadle.compiler.programs import aliases
from treadle.compiler.programs.aliases import AliasState, Memory
from treadle.compiler.programs.runs import Resolved, RunLowering, current_values
from treadle.graph.graphs import Graph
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

PEEKS_PAST = 256
"""The host looks whether a loop has ended only if it may have more iterations than this."""
_MOST_STATES = 24
_MOST_COPIES = 5
_WORTH_GATING = 1 << 21
"""Iterations in a loop's body, beyond which launching them only to test the predicate costs too much."""

States = list[AliasState]


class TooManyAliasStates(Exception):
    """The program's arrays must be pooled, since there are too many states to emit its calls for each."""


@dataclass
class _Iteration:
    """An iteration that is being lowered, with the states in which its jumps leave it."""

    loop: LoopNode
    running: ir.Var
    """Whether the loop goes on."""
    is_active: ir.Var = field(default_factory=lambda: ir.Var("active", ir.BOOL))
    """Whether no jump has ended this iteration."""
    continued: States = field(default_factory=list)
    broken: States = field(default_factory=list)


class ControlFlowLowering:
    """Leaves the code in `out`. Raises `TooManyAliasStates`."""

    def __init__(self, graph: Graph, nodes: list[Node], runs: RunLowering, peek: bool) -> None:
        self._runs = runs
        self._lasting = {*graph.outputs, *graph.kept}
        self._same = graph.aliases
        self._peek = peek
        aliases.drop_unused_names(nodes)
        self._live = aliases.LiveNames(nodes)
        self._state = ir.Var("alias_state", ir.I32)
        self._numbers: dict[AliasState, int] = {frozenset(): 0}
        self._iterations: list[_Iteration] = []
        self._depth = 0
        self._only_states = False
        """Whether only the states are wanted, so that calls need not be lowered."""
        self._why: str | None = None
        """Why the next call cannot fuse with the one before it."""
        self.dynamic: dict[LoopNode, bool] = {}
        """For each loop, whether a device launches its body indirectly."""
        self.out: ir.Block = [ir.Set(self._state, ir.ZERO)]
        self._block(nodes, [frozenset()])

    def _nested(self, fill: Callable[[], States], why: str = "") -> tuple[ir.Block, States]:
        """Returns what `fill` emits as a block of its own, with the states that it gives."""
        outer, self.out, self._why = self.out, [], why
        self._depth += 1
        states = fill()
        self._depth -= 1
        made, self.out = self.out, outer
        return made, states

    def _when(self, condition: ir.Value, fill: Callable[[], States], why: str = "") -> States:
        block, states = self._nested(fill, why)
        self.out.append(ir.If(condition, block))
        return states

    def _get(self, var: ir.Var) -> ir.Value:
        self.out.append(read := ir.Get(var))
        return read

    def _number(self, state: AliasState) -> ir.Value:
        return ir.const(ir.I32, self._numbers.setdefault(state, len(self._numbers)))

    def _move(self, before: Sequence[AliasState], after: Sequence[AliasState]) -> States:
        """Emits the change from each state to its counterpart."""
        if list(before) != list(after):
            state, number = self._get(self._state), self._number(after[0])
            for old, new in zip(before[1:], after[1:], strict=True):
                number = ir.select(ir.op("eq", state, self._number(old)), self._number(new), number)
            self.out.append(ir.Set(self._state, number))
        return _within_limit(after)

    def _prune(self, node: Node, states: States, *, leaves_loop: bool = False) -> States:
        return self._move(states, [self._live.after(node, each, leaves_loop=leaves_loop) for each in states])

    def _memory(self, names: Mapping[ArrayName, Memory], array: ArrayName) -> Memory:
        return names.get(array) or self._same.get(array, array)

    def _block(self, block: list[Node], states: States) -> States:
        nodes, done = list(flattened(block)), 0
        for _, alike in groupby(nodes, lambda node: isinstance(node, (Allocate, Step)) or node):
            node, *_ = run = list(alike)
            done += len(run)
            if not states:
                break
            if isinstance(node, Carry):
                states = self._carry(node, states)
            elif isinstance(node, Jump):
                states = self._jump(node, states)
            elif isinstance(node, LoopNode):
                states = self._prune(node, self._loop(node, states), leaves_loop=True)
                self._why = f"it follows the loop `{node.name}`"
            elif isinstance(node, Branch):
                states, self._why = self._branch(node, states), "it follows a branch"
                if any(jumps([node])):
                    is_active = self._get(self._iterations[-1].is_active)
                    return self._when(is_active, lambda: self._block(nodes[done:], states), self._why)
            else:
                states = self._run(run, states)
        return states

    def _run(self, nodes: list[Node], states: States) -> States:
        """States that agree on the memory of every array in the run share one copy of it."""
        cases: dict[tuple[Resolved, ...], dict[AliasState, AliasState]] = {}
        for state in states:
            names, resolved = dict(state), []
            for node in nodes:
                if isinstance(node, Allocate) and node.array not in self._lasting:
                    names[node.array] = aliases.allocated(node.array, state)
                resolved.append((node, tuple(self._memory(names, array) for array in node.mentions())))
            cases.setdefault(tuple(resolved), {})[state] = self._live.after(
                nodes[-1], frozenset(names.items())
            )
        for run, moves in () if self._only_states else cases.items():
            outliving = {memory for after in moves.values() for _, memory in after}
            block = self._runs.lower(
                run, outliving, self._why, always_runs=not self._depth and len(cases) == 1
            )
            current, applies = self._get(self._state), ir.FALSE
            for state in moves:
                applies |= ir.op("eq", current, self._number(state))
            self.out += [ir.If(applies, block)] if len(cases) > 1 else block
        return self._move(*zip(*(pair for moves in cases.values() for pair in moves.items()), strict=True))

    def _carry(self, carry: Carry, states: States) -> States:
        values = current_values(self.out, [value for _, value in carry.numbers])
        self.out += map(ir.Set, (held.var for held, _ in carry.numbers), values)
        rebound = (
            x | {name: self._memory(x, array) for name, array in carry.arrays} for x in map(dict, states)
        )
        return self._move(states, [self._live.after(carry, frozenset(names.items())) for names in rebound])

    def _jump(self, jump: Jump, states: States) -> States:
        iteration = self._iterations[-1]
        self.out.append(ir.Set(iteration.is_active, ir.FALSE))
        if jump.kind == "break":
            self.out.append(ir.Set(iteration.running, ir.FALSE))
        ends = iteration.broken if jump.kind == "break" else iteration.continued
        ends += self._prune(iteration.loop, states)
        return []

    def _branch(self, branch: Branch, states: States) -> States:
        (condition,) = current_values(self.out, [branch.condition])
        (then, first), (otherwise, second) = (
            self._nested(lambda: self._prune(branch, self._block(arm, states)), "it starts a branch")
            for arm in branch.blocks()
        )
        self.out.append(ir.If(condition, then, otherwise))
        return _unique(first + second)

    def _test(self, loop: LoopNode, running: ir.Var, states: States) -> None:
        """Decides whether the loop goes on. The states do not change, since a predicate rebinds nothing."""

        def test() -> States:
            self._block(loop.test, states)
            (holds,) = current_values(self.out, [loop.condition])
            self.out.append(ir.Set(running, holds))
            return states

        done = self._get(loop.counter.var)
        is_open = self._get(running) & (done < loop.most)
        is_due = done >= loop.fewest if loop.fewest else ir.TRUE
        if loop.test:
            self.out.append(ir.Set(running, is_open))
            self._when(is_open & is_due, test, f"it is the predicate of the loop `{loop.name}`")
        else:
            (holds,) = current_values(self.out, [loop.condition])
            self.out.append(ir.Set(running, is_open & (~is_due | holds)))

    def _iterate(self, loop: LoopNode, running: ir.Var, states: States, exits: States) -> States:
        """Emits one iteration and the test for the next. `exits` gains the states in which it may end."""
        self._iterations.append(iteration := _Iteration(loop, running))
        self._why = f"it starts an iteration of the loop `{loop.name}`"
        self.out.append(ir.Set(iteration.is_active, ir.TRUE))
        following = _unique(self._block(loop.body, states) + iteration.continued)
        self._iterations.pop()
        self.out.append(ir.Set(loop.counter.var, self._get(loop.counter.var) + 1))
        if _may_end_early(loop) and following:
            self._test(loop, running, following)
        exits += following + iteration.broken
        return following

    def _unrolled(self, loop: LoopNode, states: States) -> tuple[list[States], list[States]]:
        """Returns the starting states of the body's copies: of those that run once, and that repeat."""
        if not any(isinstance(node, Carry) and node.arrays for node in walk([loop])):
            return [], [states]

        def step(start: States) -> States:
            return self._nested(lambda: self._iterate(loop, ir.Var("unused", ir.BOOL), start, []))[1]

        outer, self._only_states = self._only_states, True
        every = states
        while len(grown := _within_limit(every + step(every))) > len(every):
            every = grown
        starts, following = [states], step(states)
        while set(following) not in map(set, starts) and len(starts) <= _MOST_COPIES:
            starts.append(following)
            following = step(following)
        self._only_states = outer
        if len(starts) > _MOST_COPIES or not all(0 < len(start) < len(every) for start in starts):
            return [], [every]
        repeated = list(map(set, starts)).index(set(following))
        return starts[:repeated], starts[repeated:]

    def _loop(self, loop: LoopNode, states: States) -> States:
        if not loop.most:
            return states
        running, may_end = ir.Var("running", ir.BOOL), _may_end_early(loop)
        self.out += [ir.Set(loop.counter.var, ir.ZERO), ir.Set(running, ir.TRUE)]
        self._test(loop, running, states)
        peeled, cycle = self._unrolled(loop, states)
        exits = list(states) if loop.condition is not ir.TRUE and not loop.fewest else []

        def copies(starts: list[States]) -> States:
            last: States = []
            for start in starts:
                # The IR's loop itself decides whether the first copy of the cycle runs.
                goes_on = self._get(running) if may_end and start is not cycle[0] else ir.TRUE
                last = self._when(goes_on, lambda: self._iterate(loop, running, start, exits))
            return last

        last, left = copies(peeled[: loop.most]), loop.most - len(peeled)
        rounds = -(-left // len(cycle)) if may_end else left // len(cycle)
        if rounds > 0:
            first_tick = self._runs.clock + 1
            body, last = self._nested(lambda: copies(cycle))
            carried = {memory for start in cycle for state in start for _, memory in state}
            if not self._only_states:
                self._runs.keep_alive(carried.intersection(self._runs.lifetimes), first_tick)
            if may_end:
                body += [still := ir.Get(running), ir.If(~still, [ir.Break()])]
            self.out.append(
                ir.If(self._get(running) if may_end else ir.TRUE, [self._device_loop(loop, rounds, body)])
            )
        if not may_end and left > 0 and left % len(cycle):
            last = copies(cycle[: left % len(cycle)])
        return _unique(exits) if may_end else last

    def _device_loop(self, loop: LoopNode, rounds: int, body: ir.Block) -> ir.DeviceLoop:
        work = sum(_iterations(each) for each in ir.walk(body) if isinstance(each, ir.SubroutineCall))
        is_worth_it = loop.lowering == "auto" and _may_end_early(loop) and work >= _WORTH_GATING
        indirect = self.dynamic[loop] = loop.lowering == "dynamic" or is_worth_it
        index, stop, peeks = ir.Slot("round", ir.I32), ir.const(ir.I32, rounds), loop.most > PEEKS_PAST
        return ir.DeviceLoop(
            index, ir.ZERO, stop, ir.ONE, body, indirect=indirect, may_peek=self._peek and peeks
        )


def _unique(states: Iterable[AliasState]) -> States:
    return list(dict.fromkeys(states))


def _within_limit(states: Iterable[AliasState]) -> States:
    if len(unique := _unique(states)) > _MOST_STATES:
        raise TooManyAliasStates
    return unique


def _iterations(call: ir.SubroutineCall) -> int:
    """Counts the iterations of a call's parallel loops, as far as their extents are constants."""
    given = ir.Rewriter(dict(zip(call.function.params, call.arguments, strict=True)))
    loops = (each for each in ir.walk(call.function.body) if isinstance(each, ir.Parallel))
    return sum(math.prod(int(ir.number_of(x) or 1) for x in given.values(loop.extents)) for loop in loops)


def _may_end_early(loop: LoopNode) -> bool:
    has_break = any(jump.kind == "break" for jump in jumps(loop.body))
    return has_break or loop.condition is not ir.TRUE or bool(loop.test)
