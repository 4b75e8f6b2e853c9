"""What the host must do around a call of a function that has arrays of its own. All of it is plain data."""

from __future__ import annotations

from typing import Any, NamedTuple

from treadle.ir import Site

LOG_WORDS = 1 << 18
"""The size of the log of what one call prints."""


class Print(NamedTuple):
    """One `print` in a function. A time says where something stands in the source, with helpers inlined."""

    text: Site
    loops: tuple[tuple[int, int], ...]
    """For each loop around it, the time of its start and the number of its axes."""
    time: int


class OwnArray(NamedTuple):
    """An array that the host allocates for each call. The function takes these after its arguments."""

    extents: tuple[int, ...]
    """The places of its extents among the prologue's results."""
    itemsize: int


class ReturnedArray(NamedTuple):
    """An array among the results, as a view of one of the function's buffers.

    Each number is a place among the prologue's results, or if it is negative, among the function's own.
    """

    buffer: int
    dtype: str | int
    """NumPy's name for it, or the position of an argument's buffer that has the same structs."""
    extents: tuple[int, ...]
    """Those of the buffer."""
    shape: tuple[int, ...]
    starts: tuple[int, ...]
    steps: tuple[tuple[int, ...], ...]
    """For each axis of the view, how far one step along it moves along each axis of the buffer."""
    element_shape: tuple[int, ...]
    argument: int | None
    """If it is an argument itself, which of those that lie in the buffer."""
    is_read_only: bool
    chooser: int | None = None
    """If it is a copy of whichever array a name held, the place of the chooser that says which."""
    choices: tuple[tuple[int, int], ...] = ()
    """The arguments that it may be a copy of, each as a `buffer` and an `argument`."""


class Interface(NamedTuple):
    prologue: bytes
    """An encoded function of the arguments' numbers, then the capacities. The host computes its results.

    The first result says whether the translation holds for these numbers.
    """
    inputs: tuple[int, ...]
    """The positions of the numbers that the prologue reads."""
    capacities: int
    """How many of its arrays have a size that only the running function finds out."""
    passed: tuple[int, ...]
    """The positions of the arguments' numbers that the function takes."""
    derived: tuple[int, ...]
    """The places of the prologue's results that the function takes after those."""
    param_types: tuple[Any, ...]
    """The type in which each of the arguments' numbers is taken."""
    arrays: tuple[OwnArray, ...]
    choosers: int
    """How many numbers follow the function's result. Each is a place among an array's `choices`, or -1."""
    prints: tuple[Print, ...]
    """If there are any, the function takes their log after its own arrays."""
    result: Any
    """None, a `ReturnedArray`, a list for a tuple, or the position of an item in the result's type.

    It is 0 if the result holds no array, and so is all of that type.
    """
