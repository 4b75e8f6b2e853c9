"""The nodes of a graph, and the arrays and numbers that they pass to one another."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from treadle import ir
from treadle.errors import CompileError, Span
from treadle.graph.pipelines import RenderPipeline
from treadle.graph.routines import Routine
from treadle.target import Target

_serials = itertools.count()


def next_serial() -> int:
    """Returns a serial number that is less than that of every array which is made from now on."""
    return next(_serials)


class ArrayName:
    """An array as a graph knows it. A Resident's storage is one, so a graph can name it directly."""

    is_blank = False
    """Whether a new array's contents do not matter. Otherwise it starts as zeros."""

    def __init__(self, nbytes: int = 0, itemsize: int = 0) -> None:
        self.nbytes = nbytes
        self.itemsize = itemsize
        self.serial = next(_serials)

    @classmethod
    def blank(cls, nbytes: int, itemsize: int = 0) -> ArrayName:
        made = cls(nbytes, itemsize)
        made.is_blank = True
        return made


class Held(ir.Slot):
    """A number that the graph computes: a call's result, or a name that a loop or branch carries."""

    def __init__(self, name: str, type: ir.ScalarType) -> None:
        super().__init__(name, type)
        self.var = ir.Var(name, type)


class Input(ir.Param):
    """A number from outside the graph."""

    def __init__(self, name: str, type: ir.ScalarType, number: Any = None, *, is_plain: bool = False) -> None:
        super().__init__(name, type)
        self.number = number
        """Its value while the graph was recorded, which may lie on a device."""
        self.is_plain = is_plain
        """Whether the caller gives it as a plain number, as opposed to an earlier call's result."""


class Unproved(NamedTuple):
    """Wraps a `SymInt` among a call's numbers to hide it from the proof, which then assumes nothing of it."""

    number: Any


def as_value(number: Any, type: ir.ScalarType) -> ir.Value:
    return number if isinstance(number, ir.Value) else ir.const(type, number)


class Node:
    block_fields: tuple[str, ...] = ()
    """The fields that hold its children."""

    def blocks(self) -> tuple[list[Node], ...]:
        return tuple([getattr(self, name) for name in self.block_fields])

    def mentions(self) -> list[Any]:
        return []


@dataclass(eq=False, repr=False)
class Step(Node):
    """A node that does work: it takes arrays and numbers, writes some of the arrays, and gives numbers."""

    name: str
    arrays: list[Any]
    writes: Sequence[bool]
    """For each of the arrays, whether the step may write it."""
    numbers: list[Any]
    """Python numbers, and IR values over the graph's `Input`s and `Held`s."""
    results: tuple[Held, ...] = field(default=(), kw_only=True)
    sources: frozenset[Any] = field(default=frozenset(), kw_only=True)
    """In a fuse scope, the earlier steps and the marks whose failures its numbers would inherit."""
    settings: Any = field(default=None, kw_only=True)
    """The settings under which it was recorded. The runtime reads them, and the compiler does not."""

    def mentions(self) -> list[ArrayName]:
        return self.arrays

    def written(self) -> list[Any]:
        return list(itertools.compress(self.arrays, self.writes))


@dataclass(eq=False, repr=False)
class Call(Step):
    routine: Routine
    clears: bool = False
    """Whether it overwrites its outputs entirely, which removes their marks of earlier failures."""

    @classmethod
    def of(cls, routine: Routine, arrays: list[Any], numbers: list[Any], **options: Any) -> Call:
        return cls(routine.name, arrays, routine.writes, numbers, routine, **options)


@dataclass(eq=False, repr=False)
class Operation(Step):
    """A sort, a scan or the like. It stays whole until the compiler knows the device."""

    parameters: Hashable
    """The options that decide its expansion. Their `repr` must show them all, as it keys the disk cache."""
    functions: tuple[Routine, ...]
    """The user's functions that it applies, such as a sort's key."""
    number_types: Sequence[ir.ScalarType]
    lengths: int
    """How many of its numbers, from the first on, are lengths, which the host always has."""
    expand: Callable[[Operation, Sequence[int], Target | None], list[Node]]
    """Gives its calls and allocations, for lengths that may be `SymInt`s. Raises `Declined`."""
    clears: bool = False
    """Whether it gives new arrays their first contents."""
    work: int = 0
    """For placement, an estimate of the simple operations for each element of its first length."""


@dataclass(eq=False, repr=False)
class Draw(Step):
    """Shades the canvas that is its first array. In a larger graph it is the action of a `Command`."""

    pipeline: RenderPipeline


class Action(NamedTuple):
    """Work that chooses its own tier when its turn comes: a draw, or a program inside a fuse scope."""

    run: Callable[[Any], Any]
    """Takes the command's operands, and gives its results as `Executable.run` does."""
    gate: int = 0
    """The position of an i32 among the numbers which, if it is 0, makes the action do nothing."""


@dataclass(eq=False, repr=False)
class Command(Step):
    action: Action
    span: Span | None = None
    """The line of the program that recorded it."""


@dataclass(eq=False, repr=False)
class Fused(Node):
    """Calls that fusion has found to be able to share one loop. Each can still fail alone."""

    calls: list[Node]
    registers: frozenset[ArrayName]
    """The arrays that need no memory, because each iteration can keep its own element."""
    overwritten: frozenset[ArrayName]
    """The arrays whose earlier contents are replaced without being read."""
    block_fields = ("calls",)


@dataclass(eq=False, repr=False)
class Allocate(Node):
    """Makes a new array each time that it is reached."""

    array: Any
    nbytes: ir.Value | None = None
    """The size as a value over the graph's inputs, in place of the array's own. A program's are constant."""

    def mentions(self) -> list[ArrayName]:
        return [self.array]


@dataclass(eq=False, repr=False)
class Carry(Node):
    """Assigns the names that a loop or branch carries, all at once. Each pair is a name and its new value."""

    numbers: list[tuple[Held, ir.Value]] = field(default_factory=list)
    arrays: list[tuple[Any, Any]] = field(default_factory=list)

    def mentions(self) -> list[ArrayName]:
        return [array for pair in self.arrays for array in pair]


@dataclass(eq=False, repr=False)
class Jump(Node):
    """Ends the innermost loop's iteration."""

    kind: Literal["break", "continue"]


@dataclass(eq=False, repr=False)
class Branch(Node):
    expression: str
    condition: ir.Value
    then: list[Node]
    otherwise: list[Node]
    block_fields = ("then", "otherwise")


@dataclass(eq=False, repr=False)
class LoopNode(Node):
    name: str
    expression: str
    most: int
    fewest: int
    lowering: str
    counter: Held
    test: list[Node] = field(default_factory=list)
    """The nodes that compute `condition` before each iteration."""
    condition: ir.Value = ir.TRUE
    body: list[Node] = field(default_factory=list)
    checkpoint: int | None = None
    """After how many iterations a gradient saves the loop's state, if its author has said."""
    block_fields = ("test", "body")


@dataclass(eq=False, repr=False)
class CustomNode(Node):
    """Work whose gradient is given. Only a graph that is being differentiated has any.

    In each pair, the first is an array or a number, and the second is its cotangent in `backward`.
    """

    forward: list[Node]
    backward: list[Node]
    outputs: list[tuple[Any, Any]]
    inputs: list[tuple[Any, Any]]
    elements: list[Any]
    """For each input that is an array, the size of an element, and the offsets and types of its floats."""
    strays: list[Any] = field(default_factory=list)
    """The arrays and numbers that `forward` also reads, and to which no gradient can be passed."""
    refusal: CompileError | None = None
    """What to raise if one of those needs a gradient."""
    block_fields = ("forward", "backward")


@dataclass(eq=False, repr=False)
class Section(Node):
    """An inner program, or an operation that has been expanded."""

    kind: Literal["program", "call"]
    name: str
    body: list[Node] = field(default_factory=list)
    block_fields = ("body",)


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yields every node, each before its children."""
    for node in nodes:
        yield node
        for block in node.blocks():
            yield from walk(block)


def flattened(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yields the nodes, with each section replaced by its body."""
    for node in nodes:
        yield from flattened(node.body) if isinstance(node, Section) else [node]


def transformed(nodes: Iterable[Node], change: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """Returns a copy in which `change` has replaced each node that has no children."""
    made: list[Node] = []
    for node in nodes:
        blocks = {name: transformed(getattr(node, name), change) for name in node.block_fields}
        made += [replace(node, **blocks)] if blocks else change(node)  # type: ignore[type-var]
    return made


def jumps(nodes: list[Node]) -> Iterator[Jump]:
    """Yields the jumps that belong to the loop around the nodes."""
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
        elif isinstance(node, (Branch, LoopNode)):
            node.condition = rewriter.value(node.condition)


def with_blocks(node: Any, change: Callable[[list[Node]], list[Node]]) -> Any:
    """Returns a copy of a node, in which `change` has replaced each list of its children."""
    return replace(node, **{name: change(getattr(node, name)) for name in node.block_fields})
