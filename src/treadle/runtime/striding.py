"""Where the elements of a strided array lie in its memory, and copies between two such arrays."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from treadle.frontend.values import is_cut
from treadle.graph import own_routines
from treadle.lang.types import resolve_value
from treadle.runtime import calls, host_arrays
from treadle.runtime.operands import Operands
from treadle.runtime.settings import current

_BYTE = np.empty(1, np.uint8)
"""Views of it let NumPy do arithmetic on strides. Their memory is never touched."""


class Strided(NamedTuple):
    """Where an array's elements lie. The numbers count elements."""

    memory: Any
    """A Resident's storage, or None for the host's memory."""
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def span(self) -> range:
        reaches = [stride * (extent - 1) for extent, stride in zip(self.shape, self.strides, strict=True)]
        return range(
            self.start + sum(min(x, 0) for x in reaches), self.start + sum(max(x, 0) for x in reaches) + 1
        )

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from the longest stride to the shortest. Those with no step keep their places."""
        moving = [axis for axis, extent in enumerate(self.shape) if extent > 1 and self.strides[axis]]
        by_stride = iter(sorted(moving, key=lambda axis: -abs(self.strides[axis])))
        return tuple(next(by_stride) if axis in moving else axis for axis in range(len(self.shape)))

    @property
    def is_dense(self) -> bool:
        step = 1
        for axis in reversed(self.order):
            if self.shape[axis] > 1 and self.strides[axis] != step:
                return False
            step *= self.shape[axis]
        return True

    @property
    def is_row_major(self) -> bool:
        pairs = zip(self.shape, self.strides, _row_major_strides(self.shape), strict=True)
        return all(extent <= 1 or ours == dense for extent, ours, dense in pairs)

    def reshaped(self, shape: tuple[int, ...]) -> Strided | None:
        """Gives None if no strides can give the elements that shape."""
        made = self._model()
        try:
            made.shape = shape
        except AttributeError:
            return None
        return self._replace(shape=made.shape or (1,), strides=made.strides or (1,))

    def cut(self, index: Any) -> Strided:
        """Applies integers and slices."""
        if index is ...:
            return self
        given = index if isinstance(index, tuple) else (index,)
        try:
            items = tuple(x if is_cut(x) else operator.index(x) for x in given)
        except TypeError:
            raise TypeError(
                "a Resident takes integers and slices; select with arrays in a function that has @td.jit"
            ) from None
        model = self._model()
        made = model[items if ... in items else (*items, ...)]
        start = self.start + made.ctypes.data - model.ctypes.data if made.size else 0
        return Strided(self.memory, start, made.shape or (1,), made.strides or (1,))

    def stretched(self, shape: tuple[int, ...]) -> Strided:
        """Broadcasts it to a shape, as the right side of a store."""
        if shape == self.shape:
            return self
        try:
            extra = tuple(range(len(self.shape) - len(shape)))
            made = np.broadcast_to(self._model().squeeze(extra), shape)
        except ValueError:
            message = f"could not broadcast input array from shape {self.shape} into shape {shape}"
            raise ValueError(message) from None
        return self._replace(shape=shape, strides=made.strides)

    def meets(self, other: Strided) -> bool:
        """Whether the two share an element of a storage."""
        if self.memory is not other.memory:
            return False
        models = (host_arrays.view_at(_BYTE, x.start, x.shape, x.strides) for x in (self, other))
        return host_arrays.overlap(*models)

    def _model(self) -> np.ndarray[Any, Any]:
        return as_strided(_BYTE, self.shape, self.strides, writeable=False)


@functools.lru_cache(maxsize=256)
def _row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def row_major(memory: Any, shape: tuple[int, ...]) -> Strided:
    return Strided(memory, 0, shape, _row_major_strides(shape))


def copy(target: Strided, source: Strided, dtype: np.dtype[Any]) -> None:
    """Queues a copy between two storages' elements, which have one shape."""
    if 0 in target.shape:
        return
    order, numbers = target.order, []
    for each in (source, target):
        numbers += [each.memory.nbytes // dtype.itemsize, each.start, *(each.strides[x] for x in order)]
    operands = Operands([source.memory, target.memory], [*numbers, *(target.shape[x] for x in order)])
    calls.submit(own_routines.strided_copier(resolve_value(dtype), len(order)), operands, current())


class WriteBack(NamedTuple):
    """Stores the dense copy of a slice in that slice."""

    target: Strided
    dtype: np.dtype[Any]

    def __call__(self, dense: Any) -> None:
        copy(self.target, row_major(dense, self.target.shape), self.dtype)


def slices_overlap(storages: Sequence[Any], writes: Sequence[bool]) -> bool:
    """Whether a call's operand is the copy of a slice that meets another, where either is written."""
    origins = [getattr(each, "write_back", None) for each in storages]
    return any(
        ours.target.meets(theirs.target) if theirs else ours.target.memory is storages[other]
        for at, ours in enumerate(origins)
        for other, theirs in enumerate(origins)
        if ours and at != other and (writes[at] or writes[other])
    )
