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


WORKING_SPACE = (
    WorkingArray((3,), ir.I32),
    WorkingArray((_GROUPS, 11, 3 * GROUP), ir.F32),
    WorkingArray((_GROUPS, 4, GROUP), ir.I32),
    WorkingArray((_GROUPS, BANDS), ir.U32),
)
"""The rasteriser's first four arrays. `raster.rasterise` says what they hold."""


class RasterCode(NamedTuple):
    function: native.NativeCode
    arrays: int
    """How many arrays the draw has, with its canvas."""
    corners: Expr
    uses: tuple[int, ...]


@functools.cache
def _working_space(allocate: Callable[[int, int], Any]) -> list[Any]:
    """Allocates the rasteriser's arrays, once. The queue's lock lets all draws share them."""
    return [allocate(4 * int(np.prod(each.shape)), 4) for each in WORKING_SPACE]


def load(code: RasterCode, numbers: Sequence[Any], allocate: Callable[[int, int], Any]) -> Launch:
    rasterise, triangles = native.load(code.function).run, evaluate(code.corners, numbers) // 3
    space = _working_space(allocate)
    batch, handles = space[0].data.view(np.int32), [each.handle for each in space]

    def run(*passed: Any) -> tuple[int]:
        # A failure ends only its own batch, because a later batch may fail on an earlier line.
        total, fault = passed[code.arrays] * triangles, 0
        for first in range(0, total, _BATCH):
            batch[:] = first // triangles, first % triangles * 3, min(total - first, _BATCH)
            fault = max(fault, rasterise(*handles, *passed)[0])
        return (fault,)

    return Launch(run)
