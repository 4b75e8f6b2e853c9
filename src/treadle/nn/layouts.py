"""Where a tensor's elements lie in flat storage. Transposing, slicing and broadcasting change only this."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]

MOST_ELEMENTS = 2**31 - 1


class Layout(NamedTuple):
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        """Whether its elements follow one another, row by row."""
        return _is_dense(self.shape, self.strides)

    @property
    def repeats(self) -> bool:
        """Whether it visits some element more than once, as a broadcast does."""
        return any(extent > 1 and not stride for extent, stride in zip(self.shape, self.strides, strict=True))

    def expanded(self, shape: Shape) -> Layout:
        if shape == self.shape:
            return self
        own = (stride if extent > 1 else 0 for extent, stride in zip(self.shape, self.strides, strict=True))
        return Layout(shape, (0,) * (len(shape) - len(self.shape)) + tuple(own), self.offset)

    def sliced(self, axis: int, picks: range) -> Layout:
        stride = self.strides[axis]
        return Layout(
            replaced(self.shape, axis, len(picks)),
            replaced(self.strides, axis, stride * picks.step if len(picks) > 1 else stride),
            self.offset + (stride * picks.start if picks else 0),
        )

    def reshaped(self, shape: Shape) -> Layout | None:
        """Gives the same elements another shape, or gives None if that would take a copy."""
        strides = _restrided(self.shape, self.strides, shape)
        return None if strides is None else Layout(shape, strides, self.offset)


# A training step asks the same few hundred questions again at every step.
@functools.lru_cache(maxsize=4096)
def _is_dense(shape: Shape, strides: Shape) -> bool:
    return 0 in shape or [stride for _, stride in merged(shape, strides)] in ([], [1])


@functools.lru_cache(maxsize=4096)
def _restrided(old: Shape, old_strides: Shape, shape: Shape) -> Shape | None:
    if _is_dense(old, old_strides):
        return dense(shape).strides
    runs, strides = merged(old, old_strides), []
    left, stride = 1, 0
    for extent in reversed(shape):
        if left == 1 and runs:
            left, stride = runs.pop()
        if left % extent:
            return None
        strides.append(stride)
        left, stride = left // extent, stride * extent
    return tuple(reversed(strides))


@functools.lru_cache(maxsize=4096)
def permuted(shape: Shape, strides: Shape, order: Shape) -> tuple[Shape, Shape]:
    return tuple(shape[axis] for axis in order), tuple(strides[axis] for axis in order)


@functools.lru_cache(maxsize=1024)
def dense(shape: Shape, offset: int = 0) -> Layout:
    return Layout(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), offset)


def along(shape: Shape, axis: int) -> Layout:
    """The layout in which an element's position is its index on one axis."""
    return Layout(shape, replaced((0,) * len(shape), axis, 1))


def replaced(items: Shape, axis: int, *new: int) -> Shape:
    return (*items[:axis], *new, *items[axis + 1 :])


def merged(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    """The fewest pairs of extent and stride that visit the same positions in the same order."""
    runs: list[tuple[int, int]] = []
    for extent, stride in zip(shape, strides, strict=True):
        if runs and runs[-1][1] == extent * stride:
            runs[-1] = (runs[-1][0] * extent, stride)
        elif extent != 1:
            runs.append((extent, stride))
    return runs


def overlap(first: Layout, second: Layout, size: int) -> bool:
    """Whether two views of an array of `size` elements have one in common."""
    untouched = np.empty(size, np.uint8)

    def view(layout: Layout) -> Any:
        return np.ndarray(layout.shape, np.uint8, untouched, layout.offset, layout.strides)

    return bool(first.size and second.size and np.shares_memory(view(first), view(second)))


def ceil_div(length: int, size: int) -> int:
    return -(-length // size)


_broadcast_shapes = functools.lru_cache(maxsize=4096)(np.broadcast_shapes)


def broadcast(shapes: Sequence[Shape], action: str) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        return _broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"{action}: the shapes {' and '.join(map(str, shapes))} do not broadcast; counting from the "
            "last axis, extents must be equal or 1"
        ) from None


def integers(given: Any, what: str) -> Shape:
    """Reads one integer or a sequence of them, which may itself be the only item of a sequence."""
    while isinstance(given, (tuple, list)) and len(given) == 1:
        given = given[0]
    try:
        return tuple(map(operator.index, given if isinstance(given, (tuple, list)) else (given,)))
    except TypeError:
        raise TypeError(f"{what} must be an integer or a tuple of integers, not {given!r}") from None


def resolved(given: Any, old: Shape) -> Shape:
    """Reads a new shape for as many elements as `old` has, and works out its -1."""
    shape, size = integers(given, "a shape"), math.prod(old)
    known = math.prod(extent for extent in shape if extent != -1)
    full = replaced(shape, shape.index(-1), size // known) if -1 in shape and known else shape
    if min(full, default=0) < 0 or math.prod(full) != size:
        raise ValueError(f"cannot give the shape {shape} to the {size} elements of shape {old}")
    return full


def _refuse_bool(dim: Any) -> None:
    if isinstance(dim, bool):
        raise TypeError(f"`dim` must be an integer, not {dim}; give options such as `keepdim` by name")


def axis_of(dim: Any, shape: Shape, extra: int = 0) -> int:
    """Checks a dimension and makes it positive. As in PyTorch, a tensor with no axes counts as having one."""
    _refuse_bool(dim)
    count = max(len(shape) + extra, 1)
    if not -count <= operator.index(dim) < count:
        raise np.exceptions.AxisError(f"dimension {dim} is out of range for a tensor of shape {shape}")
    return operator.index(dim) % count


def axes_of(dims: Any, shape: Shape) -> Shape:
    """Checks some dimensions, and gives them positive and sorted. None and () mean all."""
    _refuse_bool(dims)
    axes = [] if dims is None else sorted(axis_of(dim, shape) for dim in integers(dims, "`dim`"))
    if len(set(axes)) < len(axes):
        raise ValueError(f"the dimensions {dims} name an axis of shape {shape} twice")
    return tuple(axes if axes and shape else range(len(shape)))
