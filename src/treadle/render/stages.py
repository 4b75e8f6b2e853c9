"""What surrounds a user's shaders on a GPU, and the steps that the CPU tier shares, in the kernel language.

`positions` is None for `td.quad`, `indices` for a mesh without them, and `vertex` for a full-canvas draw.
Every stage takes all that the draw is given, so that they have one layout.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.lang import parallel, vec4
from treadle.render.recipes import QUAD_CORNERS
from treadle.render.splicing import centre_of, give, invocation, keep, pixel, varying

_QUAD_RIGHT, _QUAD_TOP = 0b010110, 0b110100
"""A bit for each corner."""


def corner_count(positions: Any, indices: Any) -> Any:
    if positions is None:
        return QUAD_CORNERS
    return len(positions) if indices is None else len(indices)


def position_of(corner: Any, positions: Any, indices: Any) -> Any:
    """As a `vec4`. The host has checked the indices, and clamping them tells the proof so."""
    if positions is None:
        return vec4(
            1.0 if _QUAD_RIGHT >> corner & 1 else -1.0, 1.0 if _QUAD_TOP >> corner & 1 else -1.0, 0.0, 1.0
        )
    number = corner if indices is None else indices[min(max(corner, 0), len(indices) - 1)]
    given = positions[min(max(number, 0), len(positions) - 1)]
    return vec4(given[0], given[1], given[2] if len(given) > 2 else 0.0, given[3] if len(given) > 3 else 1.0)


def unrounded_levels(colour: Any, blend: Any) -> Any:
    """From 0 to 255, where NaN is 0, and premultiplied for blending by alpha."""
    positive = np.where(colour > 0.0, colour, 0.0)
    within: Any = np.where(positive < 1.0, positive, 1.0)
    if blend == "alpha":
        return vec4(within.x, within.y, within.z, 1.0) * np.rint(within.w * 255.0)
    return within * 255.0


def vertex_stage(
    instances: Any,
    height: Any,
    width: Any,
    positions: Any,
    indices: Any,
    vertex: Any,
    fragment: Any,
    is_looked_up: Any,
) -> None:
    """With `is_looked_up`, the device has turned the corner into its index already."""
    corner, instance = invocation()
    if vertex is None:
        give(vec4(3.0 if corner == 1 else -1.0, 3.0 if corner == 2 else -1.0, 0.0, 1.0))
    elif 0 <= instance < instances:
        give(vertex(position_of(corner, positions, None if is_looked_up else indices), instance))


def vertex_checks(
    instances: Any,
    height: Any,
    width: Any,
    positions: Any,
    indices: Any,
    vertex: Any,
    fragment: Any,
    may_be_cut: Any,
) -> None:
    """A kernel that fails where the vertex stage does. Little is left of it but the indices."""
    for instance, corner in parallel(instances, corner_count(positions, indices)):
        outputs = vertex(position_of(corner, positions, indices), instance)
        if may_be_cut:
            keep(outputs)


def fragment_stage(
    instances: Any,
    height: Any,
    width: Any,
    positions: Any,
    indices: Any,
    vertex: Any,
    fragment: Any,
    blend: Any,
) -> None:
    column, row = pixel()
    # A device also runs the stage beside a triangle, perhaps outside the canvas, and drops the result.
    if 0 <= column < width and 0 <= row < height:
        colour = fragment(centre_of(column, row) if vertex is None else varying())
        # Devices differ in how they round, but not where the colour is on a level already.
        give(np.rint(unrounded_levels(colour, blend)) * (1 / 255))
