"""What is recorded. A node says what is meant, and nothing of how a tier does it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from treadle import ir
from treadle.backends.base import Known
from treadle.errors import Span
from treadle.lang.types import ValueType
from treadle.runtime.deferral import Command
from treadle.runtime.routines import Routine, Variant
from treadle.runtime.settings import Settings
from treadle.runtime.storage import Storage


class Held(ir.Slot):
    """A number that the graph computes: a call's result, or a name that a loop or branch carries."""

    def __init__(self, name: str, type: ir.ScalarType) -> None:
        super().__init__(name, type)
        self.var = ir.Var(name, type)


class Input(ir.Param):
    """A number from outside the graph."""

    def __init__(self, name: str, type: ir.ScalarType, number: Any, *, is_plain: bool = False) -> None:
        super().__init__(name, type)
        self.number = number
        """As it is while recording: a number or a `DeviceNumber`."""
        self.is_plain = is_plain
        """Whether the host has it at every call."""


class Node:
    def blocks(self) -> tuple[list[Node], ...]:
        return ()

    def mentions(self) -> list[Storage]:
        return []


@dataclass(eq=False)
class Step(Node):
    name: str
    storages: list[Storage]
    numbers: list[Any]
    """Python numbers and IR values."""
    result: ValueType | None
    results: tuple[Held, ...]
    sources: frozenset[Any]
    """Of its Scalars' marks."""

    def mentions(self) -> list[Storage]:
        return self.storages


@dataclass(eq=False)
class Call(Step):
    routine: Routine
    variant: Variant
    known: Known
    settings: Settings
    clears: bool
    """It replaces all of what it writes, and with that its mark."""

    @classmethod
    def own(
        cls,
        name: str,
        routine: Routine,
        storages: list[Storage],
        numbers: list[Any],
        settings: Settings,
        *,
        clears: bool,
    ) -> Call:
        """A call that the compiler adds, of a routine with no result."""
        known = routine.known(numbers)
        return cls(
            name,
            storages,
            numbers,
            None,
            (),
            frozenset(),
            routine,
            routine.variant(known),
            known,
            settings,
            clears,
        )


@dataclass(eq=False)
class Opaque(Step):
    command: Command
    span: Span | None = None
    """The line that gave it, in a program."""


@dataclass(eq=False)
class Allocate(Node):
    """A new array, each time that this is reached. It is zero unless its storage `is_blank`."""

    storage: Storage

    def mentions(self) -> list[Storage]:
        return [self.storage]


@dataclass(eq=False)
class Carry(Node):
    """Gives carried names their values, all at once. An array's name is a storage that stands for another."""

    numbers: list[tuple[Held, ir.Value]] = field(default_factory=list)
    arrays: list[tuple[Storage, Storage]] = field(default_factory=list)

    def mentions(self) -> list[Storage]:
        return [storage for pair in self.arrays for storage in pair]


@dataclass(eq=False)
class Jump(Node):
    """It ends the innermost loop's iteration."""

    kind: Literal["break", "continue"]


@dataclass(eq=False)
class Branch(Node):
    expression: str
    condition: ir.Value
    then: list[Node]
    otherwise: list[Node]

    def blocks(self) -> tuple[list[Node], ...]:
        return self.then, self.otherwise


@dataclass(eq=False)
class Loop(Node):
    name: str
    expression: str
    most: int
    fewest: int
    lowering: str
    counter: Held
    test: list[Node] = field(default_factory=list)
    """What `condition` is computed from, before each iteration."""
    condition: ir.Value = ir.TRUE
    body: list[Node] = field(default_factory=list)

    def blocks(self) -> tuple[list[Node], ...]:
        return self.test, self.body


@dataclass(eq=False)
class Section(Node):
    """An inner program, or an operation with its subpasses."""

    kind: Literal["program", "call"]
    name: str
    body: list[Node] = field(default_factory=list)

    def blocks(self) -> tuple[list[Node], ...]:
        return (self.body,)


def walk(nodes: list[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for block in node.blocks():
            yield from walk(block)


def jumps(nodes: list[Node]) -> Iterator[Jump]:
    """Those that belong to the loop around the nodes."""
    for node in nodes:
        if isinstance(node, Jump):
            yield node
        elif isinstance(node, Branch):
            yield from jumps(node.then + node.otherwise)


def substitute(nodes: list[Node], rewriter: ir.Rewriter) -> None:
    """Rewrites, in place, every value that the nodes use."""
    for node in walk(nodes):
        if isinstance(node, Step):
            node.numbers = [rewriter.value(x) if isinstance(x, ir.Value) else x for x in node.numbers]
        elif isinstance(node, Carry):
            node.numbers = [(held, rewriter.value(value)) for held, value in node.numbers]
        elif isinstance(node, (Branch, Loop)):
            node.condition = rewriter.value(node.condition)
