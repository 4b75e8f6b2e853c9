"""Parameters that are made of several others, and the functions that Treadle's own kernels take."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from treadle.lang.types import ValueType

T = TypeVar("T")


class BundleType(NamedTuple):
    """A tuple whose items may be of any kind of parameter."""

    items: tuple[Any, ...] = ()
    cls: Any = None
    """The class of a named tuple or a dataclass."""

    def names(self, name: str) -> list[str]:
        """What messages call the items of a parameter. Those of Treadle's own bundles stand alone."""
        if self.cls is None:
            return [f"{name}[{position}]" for position in range(len(self.items))]
        prefix = "" if hasattr(self.cls, "__treadle_parameter__") else f"{name}."
        return [prefix + field for field in fields_of(self.cls)]


def is_record(cls: Any) -> bool:
    """Whether it is a named tuple or a dataclass, and no `@td.struct`."""
    if not isinstance(cls, type) or hasattr(cls, "__treadle_type__"):
        return False
    return dataclasses.is_dataclass(cls) or (issubclass(cls, tuple) and hasattr(cls, "_fields"))


def is_handwritten(cls: Any, method: str) -> bool:
    """Whether a dataclass has this method from its author, and not from `dataclasses` or `object`."""
    code = getattr(getattr(cls, method), "__code__", None)
    return code is not None and code.co_filename != "<string>"


def compares_all_fields(cls: Any) -> bool:
    """Whether `==` on a named tuple or a dataclass means that all its fields are equal."""
    is_plain = issubclass(cls, tuple) or (
        cls.__dataclass_params__.eq and all(each.compare for each in dataclasses.fields(cls))
    )
    return is_plain and not is_handwritten(cls, "__eq__")


def fields_of(cls: Any) -> tuple[str, ...]:
    return tuple(cls._fields if issubclass(cls, tuple) else (each.name for each in dataclasses.fields(cls)))


def bundle(cls: type[T]) -> type[T]:
    """Makes a named tuple usable as the annotation of a parameter, whose type each call decides."""
    cls.__treadle_parameter__ = BundleType  # type: ignore[attr-defined]
    return cls


if TYPE_CHECKING:
    AnyType = Any
else:

    @bundle
    class AnyType:
        """The annotation of any other parameter whose type each call decides."""


def as_element(value: T) -> T:
    """Says that a parameter was loaded from an array, so that booleans add as NumPy's do, not as Python's."""
    return value


class InlinedType(NamedTuple):
    """A function that is IR already, whose first operands are given with it, as to `functools.partial`."""

    routine: Any
    """It has the IR as its `function`."""
    buffers: int
    params: int
    """How many of its buffers, and how many of its numbers, are given with it."""
    result: ValueType
