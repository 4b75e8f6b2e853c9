"""Prunes a gradient's graph, so that nothing is saved or repeated that no derivative reads."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from treadle import ir
from treadle.compiler.analysis.effects import effects_of
from treadle.compiler.fusion.outlines import outline_of
from treadle.compiler.gradients.dead_code import trimmed
from treadle.compiler.gradients.tapes import moving_numbers
from treadle.compiler.proofs import proved
from treadle.graph.nodes import (
    Allocate,
    ArrayName,
    Branch,
    Call,
    Carry,
    Held,
    LoopNode,
    Node,
    Step,
    transformed,
    walk,
)
from treadle.graph.symbols import leaves_among

Live = set[Hashable]


@dataclass(eq=False)
class SavedNumbers:
    """Some numbers that one place in a loop saves at each iteration."""

    numbers: list[Held]
    rows: int
    row: ir.Value
    fetched: dict[Held, None] = field(default_factory=dict)
    """Those that have turned out to be needed."""

    @functools.cached_property
    def array(self) -> ArrayName:
        return ArrayName.blank(8 * self.rows * len(self.fetched), 8)


@dataclass(eq=False, repr=False)
class NumberStep(Node):
    """Allocates, saves or fetches them. It becomes a call once it is known which are needed."""

    action: str
    saved: SavedNumbers


@dataclass(eq=False, repr=False)
class SavingStep(Node):
    """A step that only saves something, among steps that run whether or not they are needed."""

    step: Step


def _numbers_in(numbers: Iterable[Any]) -> list[ir.Value]:
    return [each for each in leaves_among(numbers) if not isinstance(each, ir.Const)]


def _uses(step: Step) -> tuple[list[Any], list[Any]]:
    """The arrays that it may read, and those that it replaces whole."""
    if not isinstance(step, Call) or step.routine.kind == "entry":
        return step.arrays, []
    function, call = step.routine.function, proved(Call.of(step.routine, step.arrays, step.numbers))
    accesses = effects_of(function).accesses
    read = [
        x
        for x, y in zip(step.arrays, function.buffers, strict=True)
        if not all(isinstance(each, ir.Store) for each in accesses.get(y, ()))
    ]
    reaches = outline_of(call.variant, call.relevant_numbers).reaches
    return read, [x for x, reach in zip(step.arrays, reaches, strict=False) if reach.overwrites]


def pruned(nodes: list[Node], live: Live, *, keeps_steps: bool = False) -> tuple[list[Node], Live]:
    """Takes what is needed after the nodes, and gives what is before them."""
    made, live = list[Node](), set(live)
    for node in reversed(nodes):
        kept: Node | None = node
        if isinstance(node, Allocate):
            live.discard(node.array)
        elif isinstance(node, NumberStep):
            saved = node.saved
            if node.action == "fetch":
                saved.fetched |= dict.fromkeys(wanted := [each for each in saved.numbers if each in live])
                live = live.difference(wanted).union(_numbers_in([saved.row] * bool(wanted)))
            elif node.action == "save" and saved.fetched:
                live.update(saved.fetched, _numbers_in([saved.row]))
        elif isinstance(node, Carry):
            pairs = [pair for pair in node.numbers if pair[0] in live and pair[0] is not pair[1]]
            live = live.difference(held for held, _ in pairs).union(_numbers_in(value for _, value in pairs))
            kept = Carry(pairs) if pairs else None
        elif isinstance(node, Branch):
            (then, first), (otherwise, second) = (
                pruned(arm, live, keeps_steps=keeps_steps) for arm in node.blocks()
            )
            kept = (
                replace(node, then=then, otherwise=otherwise) if _does_something(then + otherwise) else None
            )
            live = first.union(second, _numbers_in([node.condition])) if kept else live
        elif isinstance(node, LoopNode):
            kept, live = _loop(node, live, keeps_steps)
        else:
            is_needed = keeps_steps and not isinstance(node, SavingStep) and not _is_in_vain(node, live)
            kept = _step(node.step if isinstance(node, SavingStep) else node, live, is_needed)  # type: ignore[arg-type]
        made += [kept] if kept else []
    return made[::-1], live


def _is_in_vain(node: Node, live: Live) -> bool:
    """Whether it is a call that only gives numbers which nothing needs, and is proved not to fail."""
    if (
        not isinstance(node, Call)
        or node.routine.kind == "entry"
        or any(node.writes)
        or not live.isdisjoint(node.results)
    ):
        return False
    return tuple(proved(node).variant.sites) == (ir.CUT_SHORT,)


def _does_something(nodes: list[Node]) -> bool:
    return any(
        x.saved.fetched and x.action != "allocate"
        if isinstance(x, NumberStep)
        else not isinstance(x, Allocate)
        for x in nodes
    )


def _step(step: Step, live: Live, is_needed: bool) -> Step | None:
    if not is_needed:
        if live.isdisjoint([*step.written(), *step.results]):
            return None
        step = trimmed(step, live.__contains__) if isinstance(step, Call) else step
    read, replaced = _uses(step)
    live.difference_update(replaced, step.results)
    live.update(read, _numbers_in(step.numbers))
    return step


def _loop(loop: LoopNode, live: Live, keeps_steps: bool) -> tuple[LoopNode | None, Live]:
    if not (loop.counter in live or _does_something(pruned(loop.body, live, keeps_steps=keeps_steps)[0])):
        return None, live
    head = live.union(_numbers_in([loop.condition]))
    while not (found := pruned(loop.body, head, keeps_steps=keeps_steps))[1] <= head:
        head |= found[1]
    return replace(loop, body=found[0]), head - {loop.counter}


def finished(nodes: list[Node], kept: Iterable[Any]) -> list[Node]:
    """Makes calls of the steps on numbers, and drops the arrays that nothing uses but for those `kept`."""

    def made(node: Node) -> list[Node]:
        if not isinstance(node, NumberStep):
            return [node]
        saved = node.saved
        if not saved.fetched or node.action == "allocate":
            return [Allocate(saved.array)] * bool(saved.fetched)
        return [
            moving_numbers(
                saved.array, saved.row * len(saved.fetched), [*saved.fetched], saves=node.action == "save"
            )
        ]

    nodes = transformed(nodes, made)
    used = {
        array for node in walk(nodes) if not isinstance(node, Allocate) for array in node.mentions()
    }.union(kept)
    return transformed(
        nodes, lambda node: [] if isinstance(node, Allocate) and node.array not in used else [node]
    )
