"""What the library asks of the translator. These have no meaning outside a compiled function."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

AXES = tuple(range(32))
"""A loop over `AXES[: a.ndim]` is unrolled, so that each axis is a constant."""


def _translated() -> NoReturn:
    raise TypeError("this function exists only in compiled code")


def tabulate(shape: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """The array of `function(position, *arguments)`. It takes no memory unless that pays."""
    _translated()


def blank(shape: Any, dtype: Any) -> Any:
    """A new array with unspecified contents."""
    _translated()


def regrouped(a: Any, shape: Any) -> Any:
    """As `reshape`, but always a view, and with no check of the size."""
    _translated()


def constant(value: Any) -> Any:
    """An option as a constant, for each of whose values the caller is compiled apart."""
    _translated()


def axis_index(axis: Any, rank: int) -> int:
    """An axis as a constant that is not negative. One that is out of range is NumPy's `AxisError`."""
    _translated()


def axis_tuple(axis: Any, rank: int) -> tuple[int, ...]:
    """The same for one axis or several. None stands for all."""
    _translated()


def is_surely_below(number: Any, limit: int) -> bool:
    """Whether it is known, while compiling, that the number is less than the limit."""
    _translated()


def fastest_axis(a: Any) -> int:
    """The axis along which an array's elements lie closest together, as a constant."""
    _translated()


def is_in_loop() -> bool:
    """Whether the caller is in a loop, which a temporary array would keep from running in parallel."""
    _translated()


def unsupported(what: str, remedy: str) -> NoReturn:
    """Raises a `CompileError`."""
    _translated()


def replaced(items: tuple[Any, ...], at: int, item: Any) -> tuple[Any, ...]:
    return (*items[:at], item, *items[at + 1 :])


def product(numbers: tuple[Any, ...]) -> Any:
    total = 1
    for number in numbers:
        total *= number
    return total


def inexact(a: Any) -> Any:
    """An array of floats or complex numbers, as NumPy makes of integers before it divides."""
    a = np.asarray(a)
    return a if a.dtype.kind in ("f", "c") else a.astype(float)
