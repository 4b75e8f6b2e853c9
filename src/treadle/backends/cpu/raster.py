"""The CPU tier's rasteriser, in the kernel language.

It takes a batch of triangles at a time. Each band of rows then draws its own triangles in order, a vector of
neighbouring pixels at once. Corners snap to 1/256 of a pixel, as on a GPU, which makes the edge functions
exact in f64. No triangle is cut up: a corner behind the eye or far outside keeps its homogeneous coordinates,
for which the same edge functions hold, and the near and far planes are tested at each pixel.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from treadle.backends.cpu.batches import BANDS, GROUP, VARYING_FIELD
from treadle.backends.drawing.shading import (
    centre_of,
    checked_vertex_of,
    corner_count,
    each,
    joined,
    placed,
    split,
    unrounded_levels,
)
from treadle.lang import bitcast, f32, f64, i32, ivec4, parallel, popcount, struct, u32

_PIXEL = 256
"""A pixel's side in the units of snapped coordinates, which count from the middle of the canvas."""
_REACH = 2.0**24
"""The greatest snapped coordinate. Sums of products of two stay below 2**53."""
_JUST_BELOW_ZERO = -1e-300
_EXPONENT = 0x4B000000
"""The bits of 2.0**23."""
_PAIR, _PAIR_OF_ONES = 0x00FF00FF, 0x00010001


@struct
class Corner:
    x: f32
    y: f32
    w: f32
    """The homogeneous coordinate, which is 1 for a corner that is snapped."""
    scale: f32
    """What the clip position was multiplied by to give `x`, `y` and `w`."""
    near: f32
    far: f32
    """With `near`, the corner's distances from the two planes."""


def _corner(fields: Any, at: Any) -> Any:
    x, y, w, scale = fields[1, at], fields[2, at], fields[3, at], fields[4, at]
    return Corner(x, y, w, scale, fields[5, at], fields[6, at])


def _varying(fields: Any, at: Any, positions: Any) -> Any:
    return each(lambda position: fields[VARYING_FIELD + position, at], positions)


def _packed(colour: Any, blend: Any) -> Any:
    """A colour as one word. Adding 2**23 rounds each channel and leaves it in the float's lowest byte."""
    bits = bitcast(unrounded_levels(colour, blend) + 2.0**23, u32)
    return (bits.x - _EXPONENT) | bits.y << 8 | bits.z << 16 | bits.w << 24


def cover(instances: Any, targets: Any, draw: Any) -> None:
    """A full-canvas draw, which needs no triangle."""
    pixels, depths = targets
    if instances > 0:
        for row, column in parallel(pixels.shape[0], pixels.shape[1]):
            pixels[row, column] = _packed(draw.fragment(centre_of(column, row)), None)
            if depths is not None:
                depths[row, column] = 1.0


def _saturated(pairs: Any) -> Any:
    return (pairs | (pairs >> 8 & _PAIR_OF_ONES) * 255) & _PAIR


def _faded(pairs: Any, level: Any) -> Any:
    """Multiplies two channels by `level / 255`, and rounds each to the nearest level."""
    product = pairs * level + 128 * _PAIR_OF_ONES
    return (product + (product >> 8 & _PAIR)) >> 8 & _PAIR


def _blended(source: Any, below: Any, blend: Any) -> Any:
    """Blends two pixels. It works on two channels at a time, each in sixteen bits of one word."""
    even, odd = below & _PAIR, below >> 8 & _PAIR
    if blend == "add":
        return _saturated(even + (source & _PAIR)) | _saturated(odd + (source >> 8 & _PAIR)) << 8
    rest = 255 - (source >> 24)
    return source + (_faded(even, rest) | _faded(odd, rest) << 8)


def _projected(clip: Any, width: Any, height: Any) -> Any:
    """Returns a corner's outcode, and then its fields up to the varying.

    The outcode has bit 0 set if the corner is snapped, and a further bit for each plane that it lies beyond.
    """
    scale, across, down = 1.0 / clip.w, 0.5 * f32(width), 0.5 * f32(height)
    x = np.rint((clip.x * scale * across + across) * _PIXEL) - across * _PIXEL
    y = np.rint((down - clip.y * scale * down) * _PIXEL) - down * _PIXEL
    snaps = clip.w > 0.0 and abs(x) <= _REACH and abs(y) <= _REACH
    across, down = across * _PIXEL, down * _PIXEL
    x, y, w = x if snaps else clip.x * across, y if snaps else clip.y * -down, 1.0 if snaps else clip.w
    near, far, outcode = clip.z, clip.w - clip.z, i32(snaps)
    for plane, distance in enumerate((near, far, w * across - x, w * across + x, w * down - y, w * down + y)):
        outcode |= 2 << plane if distance < 0.0 else 0
    return bitcast(outcode, f32), x, y, w, scale if snaps else 1.0, near, far


def _extent(coordinates: Any, first: Any, pixels: Any) -> Any:
    """The pixels whose centres lie between three snapped coordinates, as a start and a stop."""
    a, b, c = coordinates[first], coordinates[first + 1], coordinates[first + 2]
    first_centre = _PIXEL // 2 * (1 - pixels)
    low, high = i32(min(a, b, c)) - first_centre, i32(max(a, b, c)) - first_centre
    return max((low + _PIXEL - 1) // _PIXEL, 0), min(high // _PIXEL + 1, pixels)


def _bounds(fields: Any, first: Any, width: Any, height: Any) -> Any:
    """The left, right, top and bottom of the pixels that a triangle may cover. All 0 if there are none."""
    outcode = bitcast(fields[0, first], i32)
    outcode &= bitcast(fields[0, first + 1], i32) & bitcast(fields[0, first + 2], i32)
    box = ivec4(*_extent(fields[1], first, width), *_extent(fields[2], first, height))
    box = box if outcode & 1 else ivec4(0, width, 0, height)
    return ivec4(0) if (outcode > 1) | (box.x >= box.y) | (box.z >= box.w) else box


def _edge(p: Any, q: Any) -> Any:
    """The line through two corners. Exchanging them negates it exactly, so neighbours leave no gap."""
    px, py, pw, qx, qy, qw = f64(p.x), f64(p.y), f64(p.w), f64(q.x), f64(q.y), f64(q.w)
    return py * qw - pw * qy, pw * qx - px * qw, px * qy - py * qx


def _inward(edge: Any, sign: Any) -> Any:
    """The edge function, positive inside, and the value to exceed: top and left edges own their pixels."""
    a, b, c = edge[0] * sign, edge[1] * sign, edge[2] * sign
    return a, b, c, f64(_JUST_BELOW_ZERO) if (a > 0.0) | ((a == 0.0) & (b > 0.0)) else f64(0.0)


def _narrowed(edge: Any, y: Any, width: Any, left: Any, right: Any) -> Any:
    """Narrows a row's range of columns to those that may be inside an edge, with one column to spare."""
    a, b, c, _ = edge
    crossing = i32(min(max((b * y + c) / (a * -_PIXEL) + 0.5 * f64(width - 1), -2.0), f64(width)))
    return max(left, crossing - 1) if a > 0.0 else left, min(right, crossing + 2) if a < 0.0 else right


def _centre(pixel: Any, pixels: Any) -> Any:
    return f64(_PIXEL * i32(pixel) + _PIXEL // 2 * (1 - pixels))


def _interpolated(start: Any, to_b: Any, to_c: Any, of_b: Any, of_c: Any) -> Any:
    """Interpolating from one corner lets a number that all three share arrive unchanged."""
    return each(lambda a, b, c: a + b * of_b + c * of_c, start, to_b, to_c)


def _depth_plane(a: Any, b: Any, c: Any, unit: Any) -> Any:
    """A depth to start from, and what each edge function adds. A depth that all corners share is kept."""
    start = f64(a.near * a.scale) if a.w == 1.0 else f64(0.0)
    return start, each(lambda p: (f64(p.near * p.scale) - start * f64(p.w)) * unit, (a, b, c))


def _fill(targets: Any, box: Any, fields: Any, first: Any, lane: Any, lanes: Any, draw: Any) -> None:
    """Shades one lane's pixels, within a box, of the triangle whose corners start at `first`."""
    pixels, depths = targets
    height, width = i32(pixels.shape[0]), i32(pixels.shape[1])
    a, b, c = _corner(fields, first), _corner(fields, first + 1), _corner(fields, first + 2)
    facing_a = _edge(b, c)
    volume = facing_a[0] * f64(a.x) + facing_a[1] * f64(a.y) + facing_a[2] * f64(a.w)
    if not 0.0 < abs(volume) < math.inf:
        return
    sign = f64(1.0) if volume > 0.0 else f64(-1.0)
    edges = _inward(facing_a, sign), _inward(_edge(c, a), sign), _inward(_edge(a, b), sign)
    unit = sign / volume
    scales = f64(a.scale) * unit, f64(b.scale) * unit, f64(c.scale) * unit
    is_whole = min(a.near, b.near, c.near, a.far, b.far, c.far) >= 0.0
    start, flat = _varying(fields, first, draw.smooth), _varying(fields, first, draw.flat)
    to_b = each(operator.sub, _varying(fields, first + 1, draw.smooth), start)
    to_c = each(operator.sub, _varying(fields, first + 2, draw.smooth), start)
    level, slopes = _depth_plane(a, b, c, unit)

    for row in range(max(box.z, 0), min(box.w, height)):
        y, left, right = _centre(row, height), box.x, box.y
        if right - left > 2 * lanes:
            left, right = _narrowed(edges[0], y, width, left, right)
            left, right = _narrowed(edges[1], y, width, left, right)
            left, right = _narrowed(edges[2], y, width, left, right)
        for block in range(max(left, 0) // lanes, (min(right, width) + lanes - 1) // lanes):
            column = block * lanes + lane
            x = _centre(block * lanes, width) + f64(_PIXEL * i32(lane))
            side_a = edges[0][0] * x + (edges[0][1] * y + edges[0][2])
            side_b = edges[1][0] * x + (edges[1][1] * y + edges[1][2])
            side_c = edges[2][0] * x + (edges[2][1] * y + edges[2][2])
            if (side_a > edges[0][3]) & (side_b > edges[1][3]) & (side_c > edges[2][3]) & (column < width):
                of_a = f32(side_a * scales[0])
                of_b = f32(side_b * scales[1])
                of_c = f32(side_c * scales[2])
                is_seen = True
                if not is_whole:
                    near = of_a * a.near + of_b * b.near + of_c * c.near
                    is_seen = (near >= 0.0) & (of_a * a.far + of_b * b.far + of_c * c.far >= 0.0)
                depth = f32(level + (side_a * slopes[0] + side_b * slopes[1] + side_c * slopes[2]))
                is_nearest = depths is None or min(depth, 1.0) <= depths[row, column]
                # A GPU reports the failure of a hidden fragment too.
                if is_seen & (is_nearest | draw.fragment_can_fail):
                    share = 1.0 / (of_a + of_b + of_c)
                    smooth = _interpolated(start, to_b, to_c, of_b * share, of_c * share)
                    word = _packed(draw.fragment(joined(draw.varying, smooth, flat)), draw.blend)
                    if is_nearest:
                        pixels[row, column] = (
                            _blended(word, pixels[row, column], draw.blend) if draw.blend else word
                        )
                        if depths is not None:
                            depths[row, column] = min(depth, 1.0)


def rasterise(
    batch: Any, corners: Any, boxes: Any, lists: Any, instances: Any, targets: Any, lanes: Any, draw: Any
) -> None:
    """Draws one batch, given as its first instance, its first corner, and its number of triangles.

    For each group of triangles it fills three arrays. `corners` has a row for the outcodes and one for each
    number of a `Corner` and of its varying, so that whole vectors are stored. `boxes` has the triangles'
    bounds. `lists` has a word for each band, with a bit for each triangle that meets it.
    """
    height, width = i32(targets[0].shape[0]), i32(targets[0].shape[1])
    band_rows = (height + BANDS - 1) // BANDS
    first_instance, first_corner, triangles = batch[0], u32(batch[1]), batch[2]
    groups = min(max(triangles + GROUP - 1, 0) // GROUP, len(lists))

    for group, place in parallel(groups, 3 * GROUP):
        number = u32(min(3 * GROUP * group + place, 3 * triangles - 1))
        instance, corner = divmod(first_corner + number, u32(corner_count(draw)))
        clip, varying = placed(checked_vertex_of(i32(corner), draw), first_instance + i32(instance), draw)
        for field, value in enumerate((*_projected(clip, width, height), *split(varying))):
            corners[group, field, place] = value

    for group, member in parallel(groups, GROUP):
        box = _bounds(corners[group], 3 * member, width, height)
        boxes[group, 0, member], boxes[group, 1, member], boxes[group, 2, member] = box.xyz
        boxes[group, 3, member] = box.w if group * GROUP + member < triangles else 0

    for group, band in parallel(groups, BANDS):
        top, members = band * band_rows, u32(0)
        for member in range(GROUP):
            meets = (boxes[group, 2, member] < top + band_rows) & (boxes[group, 3, member] > top)
            members |= u32(1) << u32(member) if meets else u32(0)
        lists[group, band] = members

    # A lane owns the pixels of its band whose column is its own number, modulo the lanes.
    for band, lane in parallel(BANDS, lanes, assume_independent=True):
        top = band * band_rows
        for group in range(groups):
            waiting = lists[group, band]
            while waiting != 0:
                member = i32(popcount(~waiting & (waiting - 1))) & (GROUP - 1)
                waiting &= waiting - 1
                rows = max(boxes[group, 2, member], top), min(boxes[group, 3, member], top + band_rows)
                box = ivec4(boxes[group, 0, member], boxes[group, 1, member], *rows)
                _fill(targets, box, corners[group], 3 * member, lane, lanes, draw)
