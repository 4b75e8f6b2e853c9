"""Finds the points near a place. It is written with Treadle's public names alone.

Space is cut into rows along x, as wide and as high as the radius, and those into short cells. The points are
sorted by their cells' buckets in a table. A row's cells have consecutive buckets, so a search reads one run
of points from each row, where that meets the ball around the place.
"""

import dataclasses
import math
import numbers
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

import treadle as td
from treadle import Array, i32, ivec2, u32

__all__ = ["Grid", "grid"]

if TYPE_CHECKING:
    _Point = Any
    _Padded = Any
    _Real = Any
else:
    _Point, _Padded, _Real = TypeVar("_Point"), TypeVar("_Padded"), TypeVar("_Real")

_FEWEST_BUCKETS, _MOST_BUCKETS = 1 << 15, 1 << 28
_SHARES = {2: (0.6180339887498949, 0.0), 3: (0.7548776662466927, 0.5698402909980532)}
"""How far round the table a step along y and along z moves. These are the golden and the plastic number's
ratios, whose multiples spread most evenly. So the rows of one search never share a bucket."""
_SLICES = 4
"""How many cells a row has for each radius of its length."""
_LEAST_REACH = 2.0**-62
"""The square of a shorter `f32` may become zero, and is then within any radius."""


def _reach(radius: Any) -> Any:
    """No coordinate of a neighbour is further off, whatever the test of its distance rounds."""
    least = _LEAST_REACH if radius.dtype == np.float32 else _LEAST_REACH**8
    return max(radius * 1.001, least) if radius * radius < math.inf else radius * math.inf


def _cell(coordinate: Any, cells_per_unit: Any) -> Any:
    """It never falls as the coordinate rises. The furthest cells take in all that lies beyond them."""
    steps = cells_per_unit.dtype.type(coordinate) * cells_per_unit
    if cells_per_unit.dtype == np.float32:
        return i32(math.floor(td.clamp(steps, -(2.0**30), 2.0**30)))
    return td.i64(np.floor(td.clamp(steps, -(2.0**62), 2.0**62)))


def _gap(steps: Any, cell: Any) -> Any:
    """No point of a cell is nearer than this to a place so many cells from the origin."""
    middle, slack = steps.dtype.type(cell) + 0.5, (abs(steps) + 2) * 2.0**-20
    return max(abs(steps - middle) - 0.5 - slack, 0) if abs(steps) < 2.0**20 else steps.dtype.type(0)


def _bucket(x: Any, y: Any, z: Any, strides: Any, buckets: Any) -> Any:
    return i32(u32(x) + u32(y) * strides.x + u32(z) * strides.y & u32(buckets - 1))


def _is_finite(point: Any) -> Any:
    return math.isfinite(point[0]) & math.isfinite(point[1]) & math.isfinite(point[-1])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Grid:
    """An index of points for finding neighbours, as `spatial.grid` builds it.

    Pass it to a kernel, and loop there over `grid.near(x)`. Its methods work only in compiled code.
    """

    order: Array[i32]
    """An `i32` array with every point's index, cell by cell. A loop that takes the points in this order makes
    the best use of the caches. A point's position in this array is called its rank."""
    _positions: Array[_Padded]
    """The points in that order. Those of three components have a fourth, so that one load fetches them."""
    _starts: Array[i32]
    _strides: td.uvec2
    _radius: Any

    def near(self, x: Any) -> Iterator[int]:
        """Yields the index of each point within the radius of `x`, once and in a fixed order."""
        for k in self.ranks_near(x):
            yield self.order[k]

    def ranks_near(self, x: Any) -> Iterator[int]:
        """Yields the same points as `near`, but each as its rank: its position in `order`.

        Use the ranks with `position`, and with arrays that you have copied into that order.
        """
        is_flat = len(self._positions.dtype()) == 2  # type: ignore[operator]
        if len(x) != (2 if is_flat else 3):
            raise ValueError("`near` takes a point with as many components as those of the grid")
        radius, buckets = self._radius, len(self._starts) - 1
        reach, limit, at = _reach(radius), radius * radius, (x[0], x[1], x[-1])
        scale = 1 / reach
        low = _cell(at[1] - reach, scale), _cell(at[2] - reach, scale)
        high = _cell(at[1] + reach, scale), _cell(at[2] + reach, scale)
        steps = scale.dtype.type(at[1]) * scale, scale.dtype.type(at[2]) * scale
        layers = i32(1) if is_flat else i32(high[1] - low[1]) + 1
        for layer in range(layers if _is_finite(at) else i32(0)):
            for row in range(i32(high[0] - low[0]) + 1):
                y, z = low[0] + row, low[1] + layer
                off = _gap(steps[0], y) ** 2 + (0 if is_flat else _gap(steps[1], z) ** 2)
                if off > 1:
                    continue
                # This is at least the root of `1 - off`, and costs less.
                half = reach * (1 - off * (0.5 + off * (0.125 + off * 0.0625)))
                left, right = _cell(at[0] - half, _SLICES * scale), _cell(at[0] + half, _SLICES * scale)
                first = _bucket(left, y, z, self._strides, buckets)
                last = first + i32(right - left) + 1
                # A run that passes the table's end goes on at its start.
                for lap in range(1 + i32(last > buckets)):
                    start = self._starts[td.clamp(first - lap * buckets, 0, buckets)]
                    stop = self._starts[td.clamp(last - lap * buckets, 0, buckets)]
                    for k in range(max(start, 0), min(stop, len(self._positions), len(self.order))):
                        other = self._positions[k]
                        dx, dy, dz = at[0] - other[0], at[1] - other[1], 0 if is_flat else at[2] - other[2]
                        if (dx * dx + dy * dy if is_flat else dx * dx + dy * dy + dz * dz) <= limit:
                            yield k

    def position(self, rank: Any) -> Any:
        """Gives where the point `order[rank]` was when the grid was built, or NaN if it was not finite."""
        padded = self._positions[rank]
        return padded if len(padded) == 2 else padded.xyz

    def __repr__(self) -> str:
        return f"<treadle grid of {len(self.order)} points>"


@td.kernel
def _choose_buckets(
    points: Array[_Point], radius: _Real, strides: td.uvec2, buckets: i32, pairs: Array[ivec2]
) -> None:
    scale = 1 / _reach(radius)
    for i in td.parallel(len(points)):
        point = points[i]
        bucket = _bucket(
            _cell(point[0], _SLICES * scale),
            _cell(point[1], scale),
            _cell(point[-1], scale),
            strides,
            buckets,
        )
        # The others are nobody's neighbours, and are spread out so as to slow no search much.
        pairs[i] = ivec2(bucket if _is_finite(point) else i & buckets - 1, i)


@td.kernel
def _gather(points: Array[_Point], pairs: Array[ivec2], order: Array[i32], positions: Array[_Padded]) -> None:
    for k in td.parallel(len(order)):
        order[k] = pairs[k].y
        point = points[pairs[k].y]
        kept = point if _is_finite(point) else point * 0 + math.nan
        positions[k] = kept if len(point) == 2 else kept.xyzz


@td.kernel
def _checked(radius: Any, kind: Any) -> Any:
    if not radius > 0:
        raise ValueError(f"the radius of a grid must be positive, not {radius}")
    return kind(radius)


def _first(pair: Any) -> Any:
    return pair.x


def grid(points: Any, radius: Any) -> Grid:
    """Builds a `spatial.Grid` over a copy of `points`, for finding those within `radius` of any place.

    `points` has the shape `(n, 2)` or `(n, 3)`, holds `f32` or `f64`, and may lie anywhere. `radius` is a
    positive number or Scalar. Nothing is read back from the device, so a program can build a grid at every
    step.
    """
    points = points if isinstance(points, td.Resident) else td.resident(points)
    if points.ndim != 2 or points.shape[1] not in _SHARES:
        raise ValueError(f"the points of a grid must have the shape (n, 2) or (n, 3), not {points.shape}")
    if points.dtype not in (np.float32, np.float64):
        raise TypeError(
            f"the points of a grid must be of f32 or f64, not {points.dtype}; convert them with astype"
        )
    (count, axes), real = points.shape, points.dtype.type
    if isinstance(radius, td.Scalar):
        radius = _checked(radius, real)
    elif not isinstance(radius, numbers.Real):
        raise TypeError(f"the radius of a grid must be a number or a Scalar, not {radius!r}")
    elif not float(radius) > 0:
        raise ValueError(f"the radius of a grid must be positive, not {radius}")
    else:
        radius = td.scalar(min(float(radius), float(np.finfo(real).max)), real)

    buckets = min(max(2 << (count - 1).bit_length(), _FEWEST_BUCKETS), _MOST_BUCKETS)
    strides = td.uvec2(*(round(share * buckets) for share in _SHARES[axes]))
    _choose_buckets(points, radius, strides, buckets, pairs := td.zeros(count, ivec2))
    pairs, starts = td.group_by(pairs, buckets, _first)
    order, positions = td.zeros(count, i32), td.zeros((count, 2 * axes - 2), real)
    _gather(points, pairs, order, positions)
    return Grid(order, positions, starts, strides, radius)  # type: ignore[arg-type]
