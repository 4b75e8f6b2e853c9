"""What an expression evaluates to.

Literals, tuples, functions, types and modules stay the Python objects that they are. The classes here
stand for everything else.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle import ir
from treadle.lang.types import ArrayType, NumberType, SequenceType, ValueType, scalar_type

if TYPE_CHECKING:
    from treadle.frontend.arrays.aliasing import Mention
    from treadle.frontend.builder import Builder
    from treadle.frontend.frames import Frame
    from treadle.frontend.source import Definition

BOOL, I32, U8 = scalar_type(ir.BOOL), scalar_type(ir.I32), scalar_type(ir.U8)


Leaves = tuple[ir.Value, ...]


class Weak(NamedTuple):
    """Marks a number whose author gave it no width."""

    low: int = 0
    high: int = 0
    """The range of the integer literals that it is made of."""
    computed: bool = False
    """Whether arithmetic may have taken it out of that range."""
    is_literal: bool = True
    """Whether only literals gave it its type, so that it takes any type that it meets, `u32` for one."""
    keeps_width: bool = False
    """Whether it was made from a 64-bit value by `int()` or `float()`, and so always has 64 bits."""
    wraps: bool = False
    """Of an integer that keeps its width: whether it wraps into 32 bits, as a hash must, or saturates."""

    def union(self, other: Weak) -> Weak:
        return Weak(
            min(self.low, other.low),
            max(self.high, other.high),
            self.computed or other.computed,
            self.is_literal and other.is_literal,
            self.keeps_width or other.keeps_width,
            self.wraps or other.wraps,
        )


COMPUTED = Weak(computed=True, is_literal=False)


@dataclass(frozen=True, slots=True)
class Data:
    """A run-time value, as one IR value for each leaf of its type."""

    type: ValueType
    leaves: Leaves
    weak: Weak | None = None
    origin: int | None = field(default=None, compare=False)
    """Of a weak value: its key in the width inference. None if casting it to 64 bits loses nothing."""
    wide: Leaves | None = None
    """Of a weak value: its leaves as computed in 64 bits, if the inference has asked for them."""
    whole: Data | None = field(default=None, compare=False)
    """Of an integer made by rounding: the same number as a float, which spares two conversions."""
    shared: tuple[Mention, ...] = field(default=(), compare=False)
    """The locals or elements that Python would share it with."""
    is_byte: bool = field(default=False, compare=False)
    """Of an i32: whether it is an unchanged u8. Of a bool: whether it comes from an array, as NumPy's do."""
    any_true: Data | None = field(default=None, compare=False)
    """Of a count of true comparisons, `(a < b) + (c < d)`: the bool that NumPy makes of that sum."""

    @property
    def leaf(self) -> ir.Value:
        return self.leaves[0]

    def part(self, type: ValueType, select: Callable[[Leaves], Leaves]) -> Data:
        """Another value that is made of this one's leaves, in both widths."""
        return Data(type, select(self.leaves), self.weak, self.origin, self.wide and select(self.wide))


def number(leaf: ir.Value) -> Data:
    return Data(scalar_type(leaf.type), (leaf,))


def zero(type: ValueType) -> Data:
    zeros = {storage: ir.const(storage.loaded, 0) for storage in ir.BY_DTYPE.values()}
    return Data(type, tuple(zeros[storage] for _, storage in type.leaves))


@dataclass(frozen=True, slots=True)
class ArrayView:
    """An array, or what is left of it after its first indices."""

    buffer: ir.Buffer
    element: ValueType
    indices: tuple[ir.Value, ...] = ()
    length: ir.Value | None = None
    """Of a counted array: how much of the first axis exists."""

    @property
    def shape(self) -> tuple[ir.Value, ...]:
        return (self.length or self.buffer.shape[0], *self.buffer.shape[1:])[len(self.indices) :]


class Volatile(ABC):
    """A number that is read from memory each time that it is evaluated."""

    @abstractmethod
    def load(self, b: Builder) -> Data: ...


class Guarded(ABC):
    """A structured resource or a slot, which has rules for the names that it is given."""

    @abstractmethod
    def bound_to(self, b: Builder, name: str, role: str) -> Guarded:
        """What the name stands for. Its role is `local`, `parameter` or `result`, or `item` in a tuple."""

    def replaced(self, b: Builder) -> None:
        """Its name is about to be given another value."""
        return None

    def as_array(self, b: Builder) -> ArrayView:
        raise b.error(f"{self} has no elements", "Index a workspace, an append list or an array.")

    def length(self, b: Builder) -> ir.Value:
        raise b.error(f"{self} has no length", "For the slots that a counter has handed out, use `.count`.")


@dataclass(frozen=True, slots=True)
class Place:
    """A value in memory that has not been loaded. With no `indices`, a whole local buffer."""

    buffer: ir.Buffer
    indices: tuple[ir.Value, ...]
    type: ValueType
    offset: ir.Value = ir.ZERO
    scattered: tuple[int, ...] | None = None
    """Of a swizzle: each component's distance from `offset`."""
    shared: tuple[Mention, ...] = field(default=(), compare=False)
    """The locals or elements that Python would share it with."""


@dataclass(eq=False)
class Closure:
    """A `def` or `lambda` inside a kernel."""

    definition: Definition
    frame: Frame
    defaults: dict[str, Any]


@dataclass(frozen=True)
class Partial:
    """A function with its first arguments given: a bound method, for one."""

    function: Any
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any] = field(default_factory=dict)


class NamedItems(tuple[Any, ...]):
    """A named tuple of the class `cls`."""

    cls: Any

    @staticmethod
    def of(cls: type, items: Iterable[Any]) -> NamedItems:
        made = NamedItems(items)
        made.cls = cls
        return made


class Keywords(dict[str, Any]):
    """A helper's `**keywords`."""


def is_literal(value: object) -> bool:
    return type(value) in (int, float, bool)


def is_number(value: object) -> bool:
    return is_literal(value) or (isinstance(value, Data) and isinstance(value.type, NumberType))


def constant(value: object) -> ir.Number | None:
    """The number that a value is known to be."""
    if isinstance(value, Data):
        return ir.number_of(value.leaf) if isinstance(value.type, NumberType) else None
    return value if isinstance(value, (int, float)) else None


def elements(value: Data) -> list[Data]:
    """The components, rows or elements of a vector, matrix or `Fixed`."""
    assert isinstance(value.type, SequenceType)
    type, size = value.type.element, value.type.element.count
    starts = range(0, len(value.leaves), size)
    return [value.part(type, itemgetter(slice(start, start + size))) for start in starts]


def is_portable(value: object) -> bool:
    """Whether a value may be used outside the block that made it."""
    if isinstance(value, Data):
        return all(leaf.static for leaf in value.leaves)
    if isinstance(value, (ArrayView, Place)):
        return not value.indices
    if isinstance(value, Partial):
        return is_portable((*value.arguments, *value.keywords.values()))
    if isinstance(value, (tuple, Keywords)):
        return all(map(is_portable, value.values() if isinstance(value, Keywords) else value))
    return getattr(type(value), "portable", True)


def identical(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(identical, a, b))
    if isinstance(a, Data) and (a.origin is None) != (b.origin is None):
        return False
    return a == b if isinstance(a, (Data, ArrayView, Place, str)) else is_literal(a) and repr(a) == repr(b)


def shown(value: Any) -> str:
    """A value's type, for messages."""
    if isinstance(value, (Data, Place)):
        return str(value.type)
    if isinstance(value, Guarded):
        return str(value)
    if isinstance(value, ArrayView):
        return f"the {ArrayType(value.element, len(value.shape))} `{value.buffer.name}`"
    if is_literal(value) or value is None:
        return repr(value) if not isinstance(value, int) or value.bit_length() < 200 else "a huge integer"
    if isinstance(value, (ValueType, ArrayType)):
        return f"the type {value}"
    if isinstance(value, tuple):
        return f"a tuple of {len(value)}"
    if isinstance(value, (type, ModuleType)):
        return f"`{value.__name__}`"
    if isinstance(value, (Closure, Partial)) or callable(value):
        return "a function"
    return f"a value of type {type(value).__name__}"
