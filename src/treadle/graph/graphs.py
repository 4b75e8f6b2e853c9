"""`Graph`: nodes, with the arrays and numbers that go in and come out."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from treadle import cache, ir
from treadle.graph.nodes import (
    Action,
    ArrayName,
    Command,
    Held,
    Input,
    Node,
    Step,
    Unproved,
    walk,
)
from treadle.graph.pipelines import RenderPipeline
from treadle.graph.routines import Routine
from treadle.symbolic import hint
from treadle.target import Target


@dataclass(eq=False, repr=False)
class Graph:
    """A kernel call, a fused group, an operation or a whole program. It runs on one tier."""

    name: str
    nodes: list[Node]
    inputs: list[Input]
    results: list[ir.Value]
    arguments: list[Any]
    """The names of the arrays that each run is given."""
    outputs: list[Any] = field(default_factory=list)
    """The names of the arrays that each run makes and returns."""
    is_program: bool = False
    """A program fails as one call, and its sizes are constants. Other graphs' calls fail one by one."""
    kept: list[Any] = field(default_factory=list)
    """The arrays that a program allocated, and that the host still holds."""
    aliases: Mapping[Any, Any] = field(default_factory=dict)
    """Maps each argument that is an array which the program also captured to that array."""
    slots: dict[Any, int] = field(default_factory=dict)
    """The arrays of one number that lie in a program's arena, with their offsets."""
    arena_bytes: int = 0

    @functools.cached_property
    def arrays(self) -> list[Any]:
        """Every array that it names, the arguments and outputs first. A schedule refers to these places."""
        mentioned = (array for node in walk(self.nodes) for array in node.mentions())
        return list(dict.fromkeys([*self.arguments, *self.outputs, *mentioned]))

    @functools.cached_property
    def commands(self) -> list[Command]:
        return [node for node in walk(self.nodes) if isinstance(node, Command)]

    def plain_numbers(self, numbers: Sequence[Any]) -> dict[ir.Value, Any]:
        """Returns the inputs' values that the compiler may rely on. None in `numbers` is an unknown one."""
        pairs = () if self.is_program else zip(self.inputs, numbers, strict=True)
        return {each: number for each, number in pairs if each.is_plain and number is not None}


def numbers_of(call: Step, plain: Mapping[ir.Value, Any]) -> list[Any]:
    """Returns the call's numbers as far as the host has them, with None for the others."""
    given = (None if type(each) is Unproved else hint(each) for each in call.numbers)
    return [plain.get(each) if isinstance(each, ir.Value) else each for each in given]


def graph_of(node: Step, types: Sequence[ir.ScalarType], result_types: Sequence[ir.ScalarType] = ()) -> Graph:
    """Returns the graph of one step like this one, whose arrays and numbers are given at each run."""
    inputs = [Input("number", type, is_plain=True) for type in types]
    arrays, results = [ArrayName() for _ in node.writes], tuple(Held("result", x) for x in result_types)
    own = replace(node, arrays=arrays, numbers=[*inputs], results=results, sources=frozenset(), settings=None)
    return Graph(node.name, [own], inputs, [*results], arrays)


def digest_of(graph: Graph, target: Target | None) -> str:
    """Names the graph in the disk cache. It covers every field that the compiler reads."""
    return cache.digest(_Description(target).of(graph))


class _Description:
    """Turns a graph into plain data. Arrays, values and routines are numbered as they first appear."""

    _IGNORED = ("sources", "settings", "expand")

    def __init__(self, target: Target | None) -> None:
        self._target = target
        self._numbers: dict[Any, int] = {}

    def of(self, thing: Any) -> Any:
        if thing is None or isinstance(thing, (int, float, str, ir.ScalarType)):
            return thing
        if isinstance(thing, (ArrayName, ir.Value, Routine)):
            return ("again", self._numbers[thing]) if thing in self._numbers else self._first(thing)
        if isinstance(thing, Action):
            return thing.gate
        if isinstance(thing, RenderPipeline):
            return thing.description()
        if isinstance(thing, (Graph, Node)):
            names = [each.name for each in fields(thing) if each.name not in self._IGNORED]  # type: ignore[arg-type]
            held = vars(thing)
            return type(thing).__name__, [(repr if n == "parameters" else self.of)(held[n]) for n in names]
        if isinstance(thing, frozenset):
            return sorted(self._numbers[each] for each in thing)
        items: Iterable[Any] = thing.items() if isinstance(thing, Mapping) else thing
        return [self.of(each) for each in items]

    def _first(self, thing: ArrayName | ir.Value | Routine) -> Any:
        if isinstance(thing, ir.Value):
            # In this order an operation's arguments are numbered before it, however deep the expression.
            return [self._value(value) for value in ir.postorder([thing], self._numbers)]
        self._numbers[thing] = len(self._numbers)
        if isinstance(thing, Routine):
            return thing.for_target(self._target).digest
        return thing.nbytes, thing.itemsize, thing.is_blank

    def _value(self, value: ir.Value) -> Any:
        self._numbers[value] = len(self._numbers)
        if isinstance(value, ir.Op):
            return value.name, value.type.name, [self._numbers[arg] for arg in value.args]
        detail = value.value if isinstance(value, ir.Const) else getattr(value, "is_plain", None)
        return type(value).__name__, value.type.name, detail
