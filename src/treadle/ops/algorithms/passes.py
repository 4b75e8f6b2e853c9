"""`Passes`, which collects the kernel calls and temporaries that an algorithm asks for, as a graph's nodes.

Lengths may be `SymInt`s. An algorithm therefore compares them only where it must choose, so that what it
gives holds for a range of lengths.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from treadle.graph.nodes import Allocate, ArrayName, Call, Held, Node, Unproved
from treadle.graph.routines import Routine
from treadle.lang.bundles import BundleType
from treadle.lang.callables import Constant
from treadle.lang.resources import CountedType
from treadle.lang.types import ArrayType, ValueType, fixed_type
from treadle.ops.elements import element_of
from treadle.ops.kernels import gatherer, kernel, take
from treadle.runtime.entries import entry_for
from treadle.runtime.kernels import instance_of
from treadle.symbolic import SymInt, maximum
from treadle.target import Target

THREADS = 256
"""The size of a workgroup, which is the most that every GPU takes."""
_SHORTEST_SPAN = 1 << 14
_MOST_SPANS = 256
_USUAL_REGISTERS, _FEWEST_FOR_LARGE_TILES = Target().registers, 1 << 23


def ceil_div(length: int, size: int) -> int:
    return (length + size - 1) // size


def takes_large_tiles(length: int, target: Target) -> bool:
    """Whether a GPU has the registers for tiles of twice the usual size, and those would fill it."""
    return target.registers > _USUAL_REGISTERS and length >= _FEWEST_FOR_LARGE_TILES


def spans_for(length: int) -> tuple[int, int]:
    """Returns into how many spans an array is cut for a device with few threads, and how long each is."""
    span = maximum(_SHORTEST_SPAN, ceil_div(length, _MOST_SPANS))
    return ceil_div(length, span), span


class Argument(NamedTuple):
    """What a kernel is given at run time for one parameter. All other arguments are compiled in."""

    type: Any
    arrays: Any
    numbers: Any


def passed(number: Any, dtype: Any = np.int32) -> Argument:
    return Argument(element_of(np.dtype(dtype)), (), (number,))


def unproved(length: int) -> Argument:
    """Passes a length but hides it from the proof, where unrolled comparisons would pin its low bits."""
    return passed(Unproved(length) if isinstance(length, SymInt) else length)


def view(name: ArrayName, element: ValueType, extents: Sequence[int], width: int = 1) -> Argument:
    """Views an array's memory as elements of any type, or along one axis as chunks of `width` of them.

    The last chunk may reach into the padding that brings a GPU's buffer to a multiple of 16 bytes.
    """
    if width > 1:
        element, extents = fixed_type(element, width), (ceil_div(extents[0], width),)
    return Argument(ArrayType(element, len(extents)), (name,), extents)


class Dense(NamedTuple):
    """An array of the graph, with its shape. As an argument it is flat."""

    name: ArrayName
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def flat(self, width: int = 1) -> Argument:
        return view(self.name, element_of(self.dtype), (self.size,), width)

    def rows(self, width: int = 1) -> Argument:
        """Views the array with each row as one element, such as a vector."""
        return view(self.name, element_of(self.dtype, self.shape[1:]), self.shape[:1], width)

    def matrix(self) -> Argument:
        return view(self.name, element_of(self.dtype), (self.shape[0], math.prod(self.shape[1:])))


_constant = functools.lru_cache(maxsize=1024, typed=True)(Constant)


def _bound(value: Any) -> Argument:
    if type(value) is Argument:
        return value
    if type(value) is Dense:
        return value.flat()
    if not isinstance(value, tuple):
        return Argument(_constant(value), (), ())
    types, arrays, numbers = zip(*map(_bound, value), strict=True)
    return Argument(BundleType(types, type(value)), [*chain(*arrays)], [*chain(*numbers)])


@functools.lru_cache(maxsize=1024)
def _entry(function: Callable[..., None], types: tuple[Any, ...], threads: int, target: Target) -> Routine:
    return entry_for(target, function, types, (threads, 1, 1)).routine


class Passes:
    def __init__(self, target: Target, results: tuple[Held, ...]) -> None:
        self.target = target
        self.nodes: list[Node] = []
        self._results = results

    def blank(self, shape: tuple[int, ...], dtype: Any) -> Dense:
        """Allocates a temporary with unspecified contents."""
        made = self.zeros(shape, dtype)
        made.name.is_blank = True
        return made

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Dense:
        row = np.dtype(dtype).itemsize * math.prod(shape[1:])
        self.nodes.append(Allocate(name := ArrayName(shape[0] * row, row)))
        return Dense(name, shape, np.dtype(dtype))

    def dispatch(self, entry: Callable[..., None], threads: int, groups: int, *args: Any) -> None:
        """Runs a function as an entry, in `groups` workgroups of `threads` invocations."""
        types, arrays, numbers = _bound(args)
        routine = _entry(entry, types.items, threads, self.target)
        self.nodes.append(Call.of(routine, arrays, [*numbers, groups, 1, 1]))

    def call(self, function: Callable[..., Any], *args: Any, gives_result: bool = False) -> None:
        """Runs a function as a kernel. With `gives_result`, what it returns is the operation's result."""
        types, arrays, numbers = _bound(args)
        routine = instance_of(kernel(function), types.items).routine
        self.nodes.append(Call.of(routine, arrays, numbers, results=self._results if gives_result else ()))

    def gather(self, values: Dense, index: Dense, header: Dense | None, out: Dense) -> None:
        """Stores the rows of `values` that `index` names, or only as many as `header` counts."""
        function, indices = gatherer(values.dtype, values.shape[1:]), index.flat()
        seen = Dense.rows if function is take else Dense.matrix
        if header:
            indices = Argument(CountedType(indices.type.element, 1), (index.name, header.name), index.shape)
        self.call(function, seen(values), indices, seen(out))
