"""Runs the rasteriser, which takes a batch of triangles at a time. It uses no part of the compiler."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle import ir
from treadle.backends.base import Launch
from treadle.backends.cpu import native
from treadle.symbolic import Expr, evaluate

BANDS = 64
"""The canvas is cut into this many bands of rows, which the cores share."""
GROUP = 32
"""The triangles that share one word of a band's list."""
_BATCH = 1 << 14
"""The triangles in a batch, few enough for their working space to stay in a processor's caches."""
_GROUPS = _BATCH // GROUP


class WorkingArray(NamedTuple):
    shape: tuple[int, ...]
    type: ir.ScalarType


VARYING_FIELD = 7
"""How many numbers the rasteriser keeps of a corner before those of its varying."""


def working_space(varying: int) -> tuple[WorkingArray, ...]:
    """The rasteriser's first four arrays, for a varying of so many numbers. See `raster.rasterise`."""
    return (
        WorkingArray((3,), ir.I32),
        WorkingArray((_GROUPS, VARYING_FIELD + varying, 3 * GROUP), ir.F32),
        WorkingArray((_GROUPS, 4, GROUP), ir.I32),
        WorkingArray((_GROUPS, BANDS), ir.U32),
    )


class RasterCode(NamedTuple):
    function: native.NativeCode
    arrays: int
    """How many arrays the draw has, with its canvas."""
    corners: Expr
    varying: int
    uses: tuple[int, ...]


@functools.cache
def _allocated(array: WorkingArray, allocate: Callable[[int, int], Any]) -> Any:
    """Allocates one of the rasteriser's arrays, once. The queue's lock lets all draws share it."""
    return allocate(4 * int(np.prod(array.shape)), 4)


def load(code: RasterCode, numbers: Sequence[Any], allocate: Callable[[int, int], Any]) -> Launch:
    rasterise, triangles = native.load(code.function).run, evaluate(code.corners, numbers) // 3
    space = [_allocated(each, allocate) for each in working_space(code.varying)]
    batch, handles = space[0].data.view(np.int32), [each.handle for each in space]

    def run(*passed: Any) -> tuple[int]:
        # A failure ends only its own batch, because a later batch may fail on an earlier line.
        total, fault = passed[code.arrays] * triangles, 0
        for first in range(0, total, _BATCH):
            batch[:] = first // triangles, first % triangles * 3, min(total - first, _BATCH)
            fault = max(fault, rasterise(*handles, *passed)[0])
        return (fault,)

    return Launch(run)
