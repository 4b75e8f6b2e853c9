"""Fits any number of workgroups into a dispatch, which has at most 65,535 along each axis."""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle import ir
from treadle.backends.gpu.geometry import Geometry
from treadle.backends.gpu.workgroups import EntryGeometry
from treadle.ir.counting import ceil_div, product
from treadle.target import Target

_MAX_GROUPS = Target().groups_per_axis
_SHORTEST_ROW = 256


def group_counts(geometry: Geometry | EntryGeometry, extents: Sequence[ir.Value]) -> tuple[ir.Value, ...]:
    """The workgroups along x, y and z that a loop with these extents needs."""
    if isinstance(geometry, EntryGeometry):
        z, y, x = extents[:3]
        return (*_folded(x * y * z, geometry.tile), ir.ONE) if geometry.folded_axes else (x, y, z)
    if geometry.layout == "rows":
        bands = ceil_div(product(extents[:-1]), geometry.items)
        return ceil_div(extents[-1], geometry.workgroup), *_folded(bands, geometry.tile)
    return *_folded(geometry.tiles(extents), geometry.tile), ir.ONE


def group_number(geometry: Geometry | EntryGeometry) -> ir.Value:
    """In a shader, the workgroup's number along the folded axes. It may wrap, so compare it as unsigned."""
    axis = int(isinstance(geometry, Geometry) and geometry.layout == "rows")
    return ir.builtin("group_id", axis + 1) * _row_length(geometry.tile) + ir.builtin("group_id", axis)


def _row_length(tile: int) -> int:
    """The workgroups in each row of a folded dispatch, if each takes `tile` of at most 2**31 iterations.

    It is a constant because a shader cannot ask: on Direct3D 12, `num_workgroups` reads 0 in an indirect
    dispatch. It is short because the last row is filled up with workgroups that have nothing to do.
    """
    return max(_SHORTEST_ROW, math.ceil(ir.I32.highest / (tile * _MAX_GROUPS)))


def _folded(count: ir.Value, tile: int) -> tuple[ir.Value, ir.Value]:
    """Two extents within `_MAX_GROUPS` that launch `count` workgroups, or up to one row more."""
    fits, length = count <= _MAX_GROUPS, _row_length(tile)
    return ir.select(fits, count, length), ir.select(fits, ir.ONE, ceil_div(count, length))
