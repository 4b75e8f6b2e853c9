"""Makes every step name its memory itself. Where that depends on the path, a number says which it is."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from treadle import ir
from treadle.compiler.gradients.tapes import clearing
from treadle.errors import CompileError
from treadle.graph.nodes import (
    Allocate,
    ArrayName,
    Branch,
    Carry,
    CustomNode,
    Held,
    Jump,
    LoopNode,
    Node,
    Step,
    walk,
)

_MOST_STATES = 64
_Names = set[ArrayName]
_Bindings = frozenset[tuple[ArrayName, ArrayName]]
"""Pairs each live name that is not its own memory with the memory that it stands for."""
_States = list[_Bindings]


def mapped(
    nodes: Iterable[Node],
    arrays: Mapping[Any, Any],
    number: Callable[[ir.Value], ir.Value] = lambda value: value,
) -> list[Node]:
    """Returns a copy in which some arrays have other names, and each number that is used is rewritten."""

    def new(thing: Any) -> Any:
        return number(thing) if isinstance(thing, ir.Value) else arrays.get(thing, thing)

    made: list[Node] = []
    for node in nodes:
        changes: dict[str, Any] = {
            name: mapped(getattr(node, name), arrays, number) for name in node.block_fields
        }
        if isinstance(node, Step):
            changes |= {"arrays": [*map(new, node.arrays)], "numbers": [*map(new, node.numbers)]}
        elif isinstance(node, Allocate):
            changes["array"] = new(node.array)
        elif isinstance(node, Carry):
            changes["numbers"] = [(held, new(value)) for held, value in node.numbers]
            changes["arrays"] = [(new(name), new(array)) for name, array in node.arrays]
        elif isinstance(node, (Branch, LoopNode)):
            changes["condition"] = new(node.condition)
        elif isinstance(node, CustomNode):
            changes |= {
                key: [(new(x), new(y)) for x, y in getattr(node, key)] for key in ("inputs", "outputs")
            }
            changes["strays"] = [*map(new, node.strays)]
        made.append(replace(node, **changes))  # type: ignore[type-var]
    return made


def without_rebinding(nodes: list[Node]) -> list[Node]:
    """The nodes have no sections."""
    nodes = _Rebinder(nodes).nodes
    for node in walk(nodes):
        if isinstance(node, CustomNode):
            node.forward, node.backward = (_Rebinder(each).nodes for each in node.blocks())
    return nodes


class _Rebinder:
    def __init__(self, nodes: list[Node]) -> None:
        self._instances: dict[ArrayName, list[ArrayName]] = {}
        """The memories that a name may be allocated in. Names that pass arrays to each other share them."""
        inner = {x for node in walk(nodes) if isinstance(node, CustomNode) for x in walk([node])}
        for pair in (
            pair
            for node in walk(nodes)
            if isinstance(node, Carry) and node not in inner
            for pair in node.arrays
        ):
            first, second = (self._instances.setdefault(name, []) for name in pair)
            self._instances |= {name: first for name, own in self._instances.items() if own is second}
        self._outermost = {node.array for node in nodes if isinstance(node, Allocate)}
        self._state, self._numbers = Held("alias state", ir.I32), {_Bindings(): 0}
        self._live: dict[Node, _Names] = {}
        """The names that are needed after each node."""
        self._jumped: dict[str, _States] = {}
        self.nodes = nodes
        if self._instances:
            self._needed(nodes, set(), {})
            body, _ = self._block(nodes, [_Bindings()])
            memories = dict.fromkeys(itertools.chain(*self._instances.values()))
            self.nodes = [*map(Allocate, memories), Carry([(self._state, ir.ZERO)]), *body]

    def _needed(self, nodes: list[Node], live: _Names, targets: Mapping[str, _Names]) -> _Names:
        for node in reversed(nodes):
            self._live[node] = live = targets[node.kind] if isinstance(node, Jump) else live
            if isinstance(node, Allocate):
                live = live - {node.array}
            elif isinstance(node, Carry):
                live = live.difference(dict(node.arrays)) | {
                    array for name, array in node.arrays if name in live
                }
            elif isinstance(node, Branch):
                live = self._needed(node.then, live, targets) | self._needed(node.otherwise, live, targets)
            elif isinstance(node, LoopNode):
                after, head = live, None
                while head != live:
                    head = live
                    entry = self._needed(node.body, head, {"break": after, "continue": head})
                    live = head | self._needed(node.test, entry | after, {})
            else:
                live = live.union(array for each in walk([node]) for array in each.mentions())
        return live

    def _is(self, state: _Bindings) -> ir.Value:
        return ir.op("eq", self._state, self._numbers.setdefault(state, len(self._numbers)))

    def _move(self, made: list[Node], moves: Mapping[_Bindings, Iterable[Any]], node: Node) -> _States:
        """Emits the change from each state to its counterpart, less the names that the node leaves dead."""
        number: ir.Value = self._state
        states = [frozenset(x for x in each if x[0] in self._live[node]) for each in moves.values()]
        for before, after in zip(moves, states, strict=True):
            if before != after:
                number = ir.select(
                    self._is(before), self._numbers.setdefault(after, len(self._numbers)), number
                )
        made += [Carry([(self._state, number)])] * (number is not self._state)
        return [*dict.fromkeys(states)]

    def _block(self, nodes: list[Node], states: _States) -> tuple[list[Node], _States]:
        made: list[Node] = []
        for _, alike in itertools.groupby(nodes, lambda node: isinstance(node, (Allocate, Step)) or node):
            *_, node = run = list(alike)
            if not states:
                break
            if isinstance(node, Jump):
                self._jumped[node.kind] += self._move(made, {each: each for each in states}, node)
                return [*made, node], []
            if isinstance(node, Branch):
                (then, first), (otherwise, second) = (self._block(arm, states) for arm in node.blocks())
                made.append(replace(node, then=then, otherwise=otherwise))
                states = self._move(made, {each: each for each in first + second}, node)
            elif isinstance(node, LoopNode):
                states = self._move(made, {each: each for each in self._loop(made, node, states)}, node)
            else:
                states = self._move(made, self._run(made, run, states), node)
        return made, states

    def _loop(self, made: list[Node], loop: LoopNode, states: _States) -> _States:
        outer = self._jumped
        while True:
            self._jumped = jumped = {"break": _States(), "continue": _States()}
            test, tested = self._block(loop.test, states)
            tested = [*dict.fromkeys([*tested, *(states if loop.fewest else ())])]
            body, ends = self._block(loop.body, tested)
            known, states = len(states), [*dict.fromkeys(states + ends + jumped["continue"])]
            if len(states) == known:
                self._jumped = outer
                made.append(replace(loop, test=test, body=body))
                return states + tested + jumped["break"]
            if len(states) > _MOST_STATES:
                raise CompileError(
                    f"the names in the loop `{loop.name}` hold their arrays in too many ways for a gradient",
                    None,
                    "Change some of the arrays in place, and do not rebind their names.",
                )

    def _allocated(self, array: ArrayName, names: Mapping[ArrayName, ArrayName], live: _Names) -> ArrayName:
        instances, taken = (
            self._instances[array],
            {y for x, y in names.items() if x in live and x is not array},
        )
        if taken.issuperset(instances):
            instances.append(ArrayName.blank(array.nbytes, array.itemsize))
        return next(each for each in instances if each not in taken)

    def _run(self, made: list[Node], run: list[Node], states: _States) -> dict[_Bindings, Iterable[Any]]:
        moves: dict[_Bindings, Iterable[Any]] = {}
        cases: dict[tuple[Any, ...], tuple[list[Node], _States]] = {}
        for state in states:
            names, version = dict(state), list[Node]()
            for node in run:
                if isinstance(node, Allocate) and node.array in self._instances.keys() - self._outermost:
                    names[node.array] = memory = self._allocated(node.array, names, self._live[node])
                    version += [] if node.array.is_blank else [clearing(memory)]
                elif isinstance(node, Carry):
                    names |= {name: names.get(array, array) for name, array in node.arrays}
                    version.append(Carry(node.numbers))
                else:
                    version += mapped([node], names)
            used = tuple(array for node in walk(version) for array in node.mentions())
            cases.setdefault(used, (version, []))[1].append(state)
            moves[state] = names.items()
        *others, (chain, _) = cases.values()
        for version, alike in others:
            applies = ir.FALSE
            for state in alike:
                applies |= self._is(state)
            chain = [Branch("", applies, version, chain)]
        made += chain
        return moves
