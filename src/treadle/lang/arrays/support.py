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


def is_differentiated() -> bool:
    """Whether the function is being translated for a gradient."""
    _translated()


def in_reverse() -> bool:
    """The condition of a branch that is the gradient of its other arm. It must end with `pair_up`."""
    _translated()


def pair_up(*arrays: Any) -> None:
    """Names a result and its cotangent, and then each operand and its gradient. All come from `blank`."""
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


def _own(a: Any) -> Any:
    made = blank(a.shape, a.dtype)
    made[...] = a
    return made


def with_gradient(forward: Any, backward: Any, shape: Any, *operands: Any) -> Any:
    """Gives `forward(*operands)`, of this shape. `backward(d, result, *operands)` gives their gradients."""
    if not is_differentiated() or operands[0].dtype.kind != "f" or operands[0].dtype == np.float16:
        return forward(*operands)
    copies: Any = ()
    for operand in operands:
        copies += (_own(operand),)
    made = blank(shape, operands[0].dtype)
    if in_reverse():
        pairs = made, blank(shape, made.dtype)
        for copy, gradient in zip(copies, backward(pairs[1], made, *copies), strict=True):
            pairs += (copy, _own(gradient))  # type: ignore[assignment]
        pair_up(*pairs)
    else:
        made[...] = forward(*copies)
    return made


def root(squares: Any) -> Any:
    """The root of a sum of squares, whose derivative at zero is zero."""
    return np.where(squares == 0, 0, np.sqrt(squares))[()] if is_differentiated() else np.sqrt(squares)
