"""The symbolic values that an expression in a kernel evaluates to while it is translated.

Literals, tuples, functions, types and modules stay the Python objects that they are. The classes here stand
for everything else. A *leaf* is one scalar of a value: a `vec3` has three, and a struct has all its fields'.
"""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import itemgetter
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeGuard

import numpy as np

from treadle import ir
from treadle.lang.types import (
    ArrayType,
    EncodedType,
    NumberType,
    SequenceType,
    StructType,
    ValueType,
    scalar_type,
)

if TYPE_CHECKING:
    from treadle.frontend.arrays.aliasing import Mention
    from treadle.frontend.builder import Builder
    from treadle.frontend.frames import Frame
    from treadle.frontend.ndarrays.fusion import Computed
    from treadle.frontend.source import Definition

BOOL, I32, U8 = scalar_type(ir.BOOL), scalar_type(ir.I32), scalar_type(ir.U8)


Leaves = tuple[ir.Value, ...]


class Weak(NamedTuple):
    """Marks a number whose author gave it no width, such as a literal, a length or an `int` parameter."""

    low: int = 0
    high: int = 0
    """`low` and `high` bound the integer literals that the number was made from."""
    computed: bool = False
    """Whether arithmetic may have taken it out of that range."""
    is_literal: bool = True
    """Whether only literals gave it its type, so that it takes any type that it meets, `u32` for one."""
    keeps_width: bool = False
    """Whether it was made from a 64-bit value by `int()` or `float()`, and so always has 64 bits."""
    wraps: bool = False
    """If an integer keeps its width, whether it wraps into 32 bits, as a hash must, or saturates."""

    is_python: bool = False
    """Whether it is one of Python's 64-bit numbers under NumPy's rules, which then decide what it joins."""

    def union(self, other: Weak) -> Weak:
        return Weak(
            min(self.low, other.low),
            max(self.high, other.high),
            self.computed or other.computed,
            self.is_literal and other.is_literal,
            self.keeps_width or other.keeps_width,
            self.wraps or other.wraps,
            self.is_python or other.is_python,
        )


COMPUTED = Weak(computed=True, is_literal=False)
PYTHON = Weak(computed=True, keeps_width=True, wraps=True, is_python=True)


@dataclass(frozen=True, slots=True)
class Data:
    """A run-time value, as one IR value for each leaf of its type."""

    type: ValueType
    leaves: Leaves
    weak: Weak | None = None
    origin: int | None = field(default=None, compare=False)
    """If it is weak, its key in the width inference. None if casting it to 64 bits loses nothing."""
    wide: Leaves | None = None
    """If it is weak, its leaves as computed in 64 bits, once the inference has asked for them."""
    whole: Data | None = field(default=None, compare=False)
    """If it is an integer made by rounding, the same number as a float, which spares two conversions."""
    shared: tuple[Mention, ...] = field(default=(), compare=False)
    """The locals or elements that would be the same object in Python. See `arrays/aliasing.py`."""
    is_byte: bool = field(default=False, compare=False)
    """For an i32, whether it is an unchanged u8. For a bool, whether it is from an array, and so NumPy's."""
    any_true: Data | None = field(default=None, compare=False)
    """If it counts true comparisons, as `(a < b) + (c < d)` does, the bool that NumPy makes of that sum."""

    @property
    def leaf(self) -> ir.Value:
        return self.leaves[0]

    def part(self, type: ValueType, select: Callable[[Leaves], Leaves]) -> Data:
        """Makes a value of another type from some of this one's leaves, and from the same wide leaves."""
        return Data(type, select(self.leaves), self.weak, self.origin, self.wide and select(self.wide))


def number(leaf: ir.Value) -> Data:
    return Data(scalar_type(leaf.type), (leaf,))


def zero(type: ValueType) -> Data:
    zeros = {storage: ir.const(storage.loaded, 0) for storage in ir.BY_DTYPE.values()}
    return Data(type, tuple(zeros[storage] for _, storage in type.leaves))


class ListItems(tuple[Any, ...]):
    """A list whose items have no one type, as arrays have not. It cannot be changed."""


UNNAMED = "(temporary)"
"""The name of an array until it is assigned to a local."""
AXES: tuple[ir.Value, ...] = tuple(ir.Slot("axis", ir.I32) for _ in range(32))
"""They stand for a position in a view, in the indices that say where its elements lie."""


@dataclass(frozen=True, slots=True)
class ArrayView:
    """An array, or any view of one: a row, a slice, a transpose, a broadcast."""

    buffer: ir.Buffer | Computed
    element: ValueType
    shape: tuple[ir.Value, ...]
    indices: tuple[ir.Value, ...]
    """For each axis of the buffer, the index of the element at the position `AXES`."""
    is_dense: bool = field(default=True, compare=False)
    """Whether NumPy would have its elements side by side, in some order of the axes."""
    is_read_only: bool = field(default=False, compare=False)
    offset: int = 0
    """Where its element lies in the buffer's, in bytes, if it is the imaginary part of that."""

    @staticmethod
    def whole(buffer: ir.Buffer, element: ValueType) -> ArrayView:
        return ArrayView(buffer, element, buffer.shape, AXES[: len(buffer.shape)])

    def at(self, position: Sequence[ir.Value]) -> tuple[ir.Value, ...]:
        """The buffer's indices for a position, which may itself be in terms of `AXES`."""
        return ir.substitute(self.indices, dict(zip(AXES, position, strict=False)))

    def place(self, position: Sequence[ir.Value]) -> Place:
        return Place(self.buffer, self.at(position), self.element, ir.const(ir.I32, self.offset))

    @property
    def fixed(self) -> tuple[ir.Value, ...]:
        """The first indices of the buffer, if this is a row such as `a[i]`."""
        count = len(self.indices) - len(self.shape)
        return self.indices[:count] if count > 0 and self.indices[count:] == AXES[: len(self.shape)] else ()

    @property
    def order(self) -> tuple[int, ...]:
        """Its axes, from the longest stride to the shortest. Broadcast ones keep their places."""
        found = [AXES.index(leaf) for leaf in ir.leaves(self.indices) if leaf in AXES]
        moving = iter(found)
        return tuple(next(moving) if axis in found else axis for axis in range(len(self.shape)))


class ViewLayout(NamedTuple):
    """What the arrays that a name may hold have in common. A number that is None is kept in a variable."""

    element: ValueType
    buffer: ir.Buffer | None
    steps: tuple[ir.Value, ...]
    starts: tuple[ir.Value | None, ...]
    """Each of the buffer's indices is a step, which depends on `AXES`, plus a start."""
    shape: tuple[ir.Value | None, ...]
    is_dense: bool


class Volatile(ABC):
    """A number or a selection that is read from memory each time that it is evaluated."""

    @abstractmethod
    def load(self, b: Builder) -> Any: ...


class Selection(Volatile):
    """The elements of an array that a mask or integer arrays pick."""

    @abstractmethod
    def store(self, b: Builder, value: Any) -> None: ...


class Restricted(ABC):
    """A structured resource or a slot, which restricts the names that it may be bound to."""

    @abstractmethod
    def bound_to(self, b: Builder, name: str, role: str) -> Restricted:
        """Gives what the name stands for. `role` is `local`, `parameter`, `result` or a tuple's `item`."""

    def replaced(self, b: Builder) -> None:
        """Is called before the name that holds it is given another value, and may refuse that."""
        return None

    def as_array(self, b: Builder) -> ArrayView:
        raise b.error(f"{self} has no elements", "Index a workspace, an append list or an array.")

    def length(self, b: Builder) -> ir.Value:
        raise b.error(f"{self} has no length", "For the slots that a counter has handed out, use `.count`.")


@dataclass(frozen=True, slots=True)
class Place:
    """A value in memory that has not been loaded. With no `indices`, a whole local buffer."""

    buffer: Any
    """An `ir.Buffer`, or a `Computed` array."""
    indices: tuple[ir.Value, ...]
    type: ValueType
    offset: ir.Value = ir.ZERO
    scattered: tuple[int, ...] | None = None
    """If it is a swizzle such as `v.zx`, each component's distance in bytes from `offset`."""
    shared: tuple[Mention, ...] = field(default=(), compare=False)
    """The locals or array elements that would be the same object in plain Python."""


@dataclass(eq=False)
class Closure:
    """A `def` or `lambda` inside a kernel, with the frame whose locals it can read."""

    definition: Definition
    frame: Frame
    defaults: dict[str, Any]


@dataclass(eq=False)
class Generator:
    """A call of a function that yields. Its body is translated where a loop takes its items."""

    outlives_block: ClassVar[bool] = False

    frame: Frame
    arguments: Mapping[str, Any]
    regions: tuple[object, ...]
    """The branches and loops in which it was made."""
    expression: ast.GeneratorExp | None = None
    is_used: bool = False


@dataclass(frozen=True)
class Partial:
    """A function whose first arguments are already given, such as a bound method."""

    function: Any
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any] = field(default_factory=dict)


class NamedItems(tuple[Any, ...]):
    """The items of a named tuple or a dataclass of the class `cls`."""

    cls: Any

    @staticmethod
    def of(cls: type, items: Iterable[Any]) -> NamedItems:
        made = NamedItems(items)
        made.cls = cls
        return made


class Keywords(dict[str, Any]):
    """The `**keywords` of a helper function, which unlike a captured dict may hold run-time values."""


def is_literal(value: object) -> bool:
    return type(value) in (int, float, bool)


def is_of(value: object, types: type[ValueType]) -> TypeGuard[Data]:
    """Whether a value is run-time data of one class of types, such as `VectorType`."""
    return isinstance(value, Data) and isinstance(value.type, types)


def is_number(value: object) -> bool:
    return is_literal(value) or (isinstance(value, Data) and isinstance(value.type, NumberType))


def is_encoded(value: object) -> bool:
    """Whether a value is a complex number, or one of NumPy's narrow ones."""
    return isinstance(value, Data) and isinstance(value.type, EncodedType)


def is_scalar(value: object) -> bool:
    """Whether a value is a single number of any of NumPy's types."""
    return is_number(value) or is_encoded(value)


def is_sequence(value: object) -> bool:
    """Whether a value is a tuple, a list, a vector, a matrix or a `Fixed`."""
    return isinstance(value, tuple) or is_of(value, SequenceType)


def is_cut(item: object) -> bool:
    """Whether an item of a subscript makes it a view."""
    return item is None or item is ... or isinstance(item, slice)


def is_float(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, Data) and value.leaf.type.is_float)


def struct_class(value: object) -> type[Any] | None:
    """The `@td.struct` class of a run-time value, or None if it is no struct."""
    return value.type.cls if isinstance(value, Data) and isinstance(value.type, StructType) else None


def class_of(value: object) -> Any:
    """The author's class of a struct or a bundle, or else None."""
    return value.cls if isinstance(value, NamedItems) else struct_class(value)


def constant(value: object) -> ir.Number | None:
    """Gives the number that a value is known to be at compile time, or else None."""
    if isinstance(value, Data):
        return ir.number_of(value.leaf) if isinstance(value.type, NumberType) else None
    return value if isinstance(value, (int, float)) else None


def elements(value: Data) -> list[Data]:
    """The components, rows, elements or fields of a value, in order."""
    types = [type for _, type in value.type.parts()]
    starts = accumulate((type.count for type in types), initial=0)
    return [
        value.part(type, itemgetter(slice(at, at + type.count)))
        for type, at in zip(types, starts, strict=False)
    ]


def outlives_block(value: object) -> bool:
    """Whether a value may be used outside the IR block that made it, as constants and parameters may."""
    if isinstance(value, Data):
        return all(leaf.static for leaf in value.leaves)
    if isinstance(value, ArrayView):
        leaves = ir.leaves([*value.shape, *value.indices])
        return type(value.buffer) is ir.Buffer and all(leaf.static or leaf in AXES for leaf in leaves)
    if isinstance(value, Place):
        return not value.indices
    if isinstance(value, slice):
        return outlives_block((value.start, value.stop, value.step))
    if isinstance(value, Partial):
        return outlives_block((*value.arguments, *value.keywords.values()))
    if isinstance(value, (tuple, Keywords)):
        return all(map(outlives_block, value.values() if isinstance(value, Keywords) else value))
    return getattr(type(value), "outlives_block", True)


def identical(a: Any, b: Any) -> bool:
    """Whether two values are certain to be the same at run time."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(identical, a, b))
    if isinstance(a, Data) and (a.origin is None) != (b.origin is None):
        return False
    return (
        a == b
        if isinstance(a, (Data, ArrayView, Place, str, np.dtype))
        else is_literal(a) and repr(a) == repr(b)
    )


def shown(value: Any) -> str:
    """Describes a value for an error message, mostly by its type."""
    if isinstance(value, (Data, Place)):
        return str(value.type)
    if isinstance(value, Restricted):
        return str(value)
    if isinstance(value, ArrayView):
        kind, name = ArrayType(value.element, len(value.shape)), value.buffer.name
        return f"the {kind} `{name}`" if name.isidentifier() else f"an {kind}"
    if is_literal(value) or value is None:
        return repr(value) if not isinstance(value, int) or value.bit_length() < 200 else "a huge integer"
    if isinstance(value, (ValueType, ArrayType)):
        return f"the type {value}"
    if isinstance(value, Generator):
        return "a generator"
    if isinstance(value, NamedItems):
        return f"a {value.cls.__name__}"
    if isinstance(value, tuple):
        return f"a tuple of {len(value)}"
    if isinstance(value, (type, ModuleType)):
        return f"`{value.__name__}`"
    if isinstance(value, (Closure, Partial)) or callable(value):
        return "a function"
    return f"a value of type {type(value).__name__}"
