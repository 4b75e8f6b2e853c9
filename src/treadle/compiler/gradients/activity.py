"""Finds what is active: it depends on what a gradient is taken in, and the result depends on it.

The analysis ignores the order of statements. It follows integers too, so that a float which passes through
its bits is noticed.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from treadle import ir
from treadle.graph.nodes import ArrayName, Call, Carry, CustomNode, Node, Operation
from treadle.graph.routines import Routine
from treadle.ir.derivatives import carriers

Flow = tuple[Hashable, Hashable]
"""Its second item may be computed from its first."""
_COUNTING = ("argsort", "histogram")


class Bits(NamedTuple):
    """The integers in a buffer or an array, which itself stands for its floats."""

    memory: Hashable


def memory_of(access: ir.Access) -> Hashable:
    return access.buffer if access.storage.is_float else Bits(access.buffer)


def _among(values: Iterable[ir.Value]) -> Iterator[Flow]:
    operations = (each for each in ir.postorder(values) if isinstance(each, ir.Op))
    return ((arg, each) for each in operations for arg in carriers(each))


def flows_in(block: ir.Block, results: Iterable[ir.Value] = ()) -> list[Flow]:
    found = list(_among([*ir.roots(block), *results]))
    for each in ir.walk(block):
        if isinstance(each, ir.Get):
            found.append((each.var, each))
        elif isinstance(each, ir.Set):
            found.append((each.value, each.var))
        elif isinstance(each, ir.Store):
            found.append((each.value, memory_of(each)))
        elif isinstance(each, ir.Access):
            found += [(memory_of(each), each), *((x, memory_of(each)) for x in getattr(each, "operands", ()))]
        elif isinstance(each, ir.Subgroup):
            found += ((operand, each) for operand in each.operands)
        elif isinstance(each, ir.Rule):
            results = [y for y in each.results if y.type.is_float or each.refusal]
            found += ((x, y) for x in each.arguments if x.type.is_float for y in results)
    return found


def _successors(flows: Iterable[Flow]) -> dict[Hashable, list[Hashable]]:
    made: dict[Hashable, list[Hashable]] = {}
    for source, target in flows:
        made.setdefault(source, []).append(target)
    return made


def _reached(successors: dict[Hashable, list[Hashable]], starts: Iterable[Hashable]) -> set[Hashable]:
    found = set(waiting := list(starts))
    while waiting:
        new = set(successors.get(waiting.pop(), ())) - found
        found |= new
        waiting += new
    return found


def between(flows: list[Flow], sources: Iterable[Hashable], sinks: Iterable[Hashable]) -> set[Hashable]:
    """Returns all that lies on a way from a source to a sink."""
    return _reached(_successors(flows), sources) & _reached(_successors((b, a) for a, b in flows), sinks)


def _summary(routine: Routine) -> list[tuple[int, int]]:
    """Which of a routine's operands reach which, as positions in `operands_of` a call."""
    function = routine.function
    successors = _successors(flows_in(function.body, function.results))
    places = [*function.buffers, *map(Bits, function.buffers), *function.params, *function.results]
    ends = [*range(2 * len(function.buffers)), *range(len(places) - len(function.results), len(places))]
    return [
        (at, end)
        for at, source in enumerate(places[: len(places) - len(function.results)])
        for reached in [_reached(successors, [source])]
        for end in ends
        if places[end] in reached and end != at
    ]


def operands_of(call: Call) -> list[list[Hashable]]:
    """What each of its buffers' floats, their integers, its parameters and its results are in the graph."""
    buffers = zip(call.routine.function.buffers, call.arrays, strict=True)
    bits = [[Bits(array), *[array] * bool(x.unit and not x.unit.is_float)] for x, array in buffers]
    numbers = [[each] if isinstance(each, ir.Value) else [] for each in (*call.numbers, *call.results)]
    return [*([array] for array in call.arrays), *bits, *numbers]


def whole(things: Iterable[Any]) -> list[Hashable]:
    return [x for each in things for x in ([each, Bits(each)] if isinstance(each, ArrayName) else [each])]


def flows_among(nodes: Iterable[Node]) -> Iterator[Flow]:
    for node in nodes:
        taken: list[Any] = []
        if isinstance(node, Call):
            operands, taken = operands_of(node), node.numbers
            pairs = node.routine.derived(_summary)
            yield from (
                (x, y) for source, target in pairs for x in operands[source] for y in operands[target]
            )
        elif isinstance(node, Carry):
            taken = [value for _, value in node.numbers]
            yield from ((value, held) for held, value in node.numbers)
        elif isinstance(node, Operation) and node.name not in _COUNTING:
            taken = [node.arrays[0]]
            yield from (
                (x, y)
                for x in whole(taken)
                for y in whole([node.written()[:1], node.results][not node.written()])
            )
        elif isinstance(node, CustomNode):
            taken = [*(each for each, _ in node.inputs), *node.strays]
            yield from ((x, y) for x in taken for y, _ in node.outputs)
        else:
            yield from (flow for block in node.blocks() for flow in flows_among(block))
        yield from _among(each for each in taken if isinstance(each, ir.Value))


def is_active(node: Node, active: Container[Hashable]) -> bool:
    """Whether it gives something that is active a value, and so has a part in the backward run."""
    if isinstance(node, CustomNode):
        return any(each in active for each, _ in node.outputs)
    if isinstance(node, Carry):
        return any(held in active for held, _ in node.numbers)
    if isinstance(node, (Call, Operation)):
        return any(each in active for each in whole([*node.written(), *node.results]))
    return any(each in active for each in node.mentions()) or any(
        is_active(each, active) for block in node.blocks() for each in block
    )
