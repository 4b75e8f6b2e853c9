"""The types of parameters that Treadle's own kernels take: tuples of arguments, and translated functions.

A bundle lets one kernel serve inputs with and without a count, a key array or a user's further arguments.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from treadle.lang.types import ValueType

T = TypeVar("T")


class BundleType(NamedTuple):
    """A tuple whose items may be of any kind of parameter."""

    items: tuple[Any, ...] = ()
    cls: Any = None
    """The class of a named tuple."""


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
