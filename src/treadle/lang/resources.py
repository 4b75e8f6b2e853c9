"""The types of parameters that are structured resources, or that bring a count with them.

A count lives in a header of one word, which holds how many elements were asked for. Read as a `u32`, it is
cut down to the capacity, and anything beyond that means that some were dropped.

Several arguments may have one header. Only the first passes it, and the others name that one as `shares`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from treadle import ir
from treadle.errors import Span
from treadle.lang.types import ArrayType, NumberType, ValueType

_WORDS = (ir.I32, ir.U32, ir.F32)


@dataclass(frozen=True)
class CountedType(ArrayType):
    """An `Array[T]` whose argument has a count, which is then its length."""

    shares: str | None = None


@dataclass(frozen=True)
class ResourceType(ArrayType):
    ndim: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.element, TypeVar):
            self.require_element(self.element)

    def require_element(self, element: ValueType) -> None:
        if any(leaf not in _WORDS for _, leaf in element.leaves):
            raise TypeError(
                f"{self} is not possible; use i32, u32, f32, their vectors and matrices, an IntEnum, or a "
                "struct of those"
            )

    def __str__(self) -> str:
        name = type(self).__name__.removesuffix("Type")
        return f"td.{name}[{getattr(self.element, '__name__', self.element)}]"


class WorkspaceType(ResourceType):
    pass


class AtomicsType(ResourceType):
    def require_element(self, element: ValueType) -> None:
        if type(element) is not NumberType or element.scalar not in (ir.I32, ir.U32):
            raise TypeError(f"atomics hold i32 or u32, not {element}; use one of those")


@dataclass(frozen=True)
class AppendListType(ResourceType):
    shares: str | None = None


@dataclass(frozen=True)
class CountType:
    shares: str | None = None

    def __str__(self) -> str:
        return "td.Count"


@dataclass(frozen=True)
class CounterType:
    shares: str | None = None
    target: str | None = None
    """The parameter that is given its workspace. None if there is no such parameter, or no call yet."""

    def __str__(self) -> str:
        return "td.Counter"


def header_buffer(name: str) -> ir.Buffer:
    return ir.Buffer(f"{name}.count", (ir.ONE,), 4, ir.I32)


def header_load(header: ir.Buffer, span: Span | None = None) -> ir.Load:
    return ir.Load(header, (ir.ZERO,), ir.ZERO, ir.I32, span=span)


def header_reset(header: ir.Buffer, span: Span | None = None) -> ir.Store:
    return ir.Store(header, (ir.ZERO,), ir.ZERO, ir.I32, ir.ZERO, span=span)


def saturated(word: ir.Value, maximum: ir.Value) -> ir.Value:
    """Clamps a header word to the count that it stands for, in a form that the proof knows to be in range."""
    return ir.cast(ir.op("min", ir.cast(word, ir.U32), ir.cast(maximum, ir.U32)), ir.I32)


def exceeds(word: ir.Value, maximum: ir.Value) -> ir.Value:
    """Whether a header word says that more was asked for than fits."""
    return ir.cast(word, ir.U32) > ir.cast(maximum, ir.U32)
