"""Water, jelly and snow by the material-point method. Every run gives the same bits, on every tier.

python examples/mpm.py [-o OUT.png] [--points 18000] [--frames 120]
python examples/mpm.py --window      # Escape ends it
"""

import math

import numpy as np

import treadle as td
from treadle import Array, Array2D, f32, i32, mat2, vec2, vec3, vec4

SIZE = 640, 640
POINTS = 18_000
CELLS, WALL = 128, 3
"""The world is the unit square. The walls are so many cells thick."""
DT, SUBSTEPS, GRAVITY = 1e-4, 25, 40.0
SHEAR, BULK = 2000.0, 1400.0
"""Lamé's parameters, over the density."""
WATER, JELLY, SNOW = 0, 1, 2
COLOURS = np.array([[0.1, 0.5, 0.9, 1], [0.95, 0.3, 0.25, 1], [0.95, 0.95, 1, 1]], np.float32)


@td.struct
class Point:
    position: vec2
    velocity: vec2
    affine: mat2
    """The gradient of the velocity around it."""
    strain: mat2
    """The elastic part of its deformation."""
    packing: f32
    """The share of its volume that snow has kept."""
    material: i32


def cells_near(position):
    """Yields nine cells, each with its weight in a quadratic spline, and the way to it in cells."""
    first = td.ivec2(position * CELLS - 0.5)
    f = position * CELLS - vec2(first)
    weights = 0.5 * (1.5 - f) * (1.5 - f), 0.75 - (f - 1.0) * (f - 1.0), 0.5 * (f - 0.5) * (f - 0.5)
    for i in (0, 1, 2):
        for j in (0, 1, 2):
            yield first.x + i, first.y + j, weights[i].x * weights[j].y, vec2(i, j) - f


def deformed(point):
    """Returns the point with its new strain, and the stress in it."""
    identity = td.diag(vec2(1.0))
    strain, packing = (identity + DT * point.affine) @ point.strain, point.packing
    u, s, v = td.svd(strain)
    shear, hardness = SHEAR, 0.15
    if point.material == WATER:
        # Water forgets its shape, and keeps only how far it is compressed.
        s = vec2(math.sqrt(td.clamp(s.x * s.y, 0.5, 1.0)))
        strain, shear, hardness = td.diag(s), 0.0, 1.0
    elif point.material == SNOW:
        # Snow gives way beyond a small strain, and grows harder as it is packed.
        elastic = td.clamp(s, 0.975, 1.0045)
        packing = td.clamp(packing * (s.x * s.y) / (elastic.x * elastic.y), 0.85, 3.0)
        s, hardness = elastic, math.exp(10.0 * (1.0 - packing))
        strain = u @ td.diag(s) @ v.T
    volume = s.x * s.y
    stress = 2.0 * shear * (strain - u @ v.T) @ strain.T + BULK * volume * (volume - 1.0) * identity
    moved = Point(point.position, point.velocity, point.affine, strain, packing, point.material)
    return moved, hardness * stress


@td.kernel
def to_grid(points: Array[Point], grid: Array2D[vec3]) -> None:
    """A cell gets momentum and mass from many points. Its sums are exact, so their order does not matter."""
    for p in td.parallel(len(points)):
        point, stress = deformed(points[p])
        points[p] = point
        affine = point.affine * (1 / CELLS) - 4.0 * DT * CELLS * stress
        for i, j, weight, away in cells_near(point.position):
            grid[i, j] += weight * vec3(point.velocity + affine @ away, 1.0)


@td.kernel
def on_grid(grid: Array2D[vec3], flow: Array2D[vec2]) -> None:
    for i, j in td.grid(CELLS, CELLS):
        cell = grid[i, j]
        velocity = cell.xy / cell.z - vec2(0.0, DT * GRAVITY) if cell.z > 0.0 else vec2(0.0)
        if (i < WALL and velocity.x < 0.0) or (i >= CELLS - WALL and velocity.x > 0.0):
            velocity.x = 0.0
        if (j < WALL and velocity.y < 0.0) or (j >= CELLS - WALL and velocity.y > 0.0):
            velocity.y = 0.0
        flow[i, j], grid[i, j] = velocity, vec3(0.0)


@td.kernel
def to_points(points: Array[Point], flow: Array2D[vec2]) -> None:
    for p in td.parallel(len(points)):
        position, velocity, affine = points[p].position, vec2(0.0), td.diag(vec2(0.0))
        for i, j, weight, away in cells_near(position):
            velocity += weight * flow[i, j]
            affine += td.outer(weight * flow[i, j], 4.0 * CELLS * away)
        points[p].position = td.clamp(position + DT * velocity, 1 / CELLS, 1 - 2 / CELLS)
        points[p].velocity, points[p].affine = velocity, affine


@td.program
def advance(points: Array[Point], steps: int):
    grid, flow = td.zeros((CELLS, CELLS), vec3), td.zeros((CELLS, CELLS), vec2)
    for _ in td.loop(max_iterations=steps):
        to_grid(points, grid)
        on_grid(grid, flow)
        to_points(points, flow)


@td.vertex
def place(corner: vec2, instance: i32, points: Array[Point], colours: Array[vec4]) -> tuple[vec4, vec4]:
    point = points[instance]
    return vec4(2.0 * point.position - 1.0 + 0.004 * corner, 0.0, 1.0), colours[point.material]


@td.fragment
def paint(colour: vec4) -> vec4:
    return colour


@td.program
def frame(canvas, points: Array[Point]):
    advance(points, SUBSTEPS)
    canvas.clear((0.05, 0.08, 0.13))
    td.draw(canvas, place, paint, instances=len(points), args={"points": points, "colours": COLOURS})


def start(count=POINTS):
    """A block of each material, about to fall."""
    points = np.zeros(count, Point.dtype)
    points["material"] = material = 3 * np.arange(count) // count
    corners = np.array([[0.28, 0.05], [0.38, 0.36], [0.48, 0.67]])
    points["position"] = corners[material] + np.random.default_rng(0).uniform(0, 0.25, (count, 2))
    points["strain"], points["packing"] = np.eye(2), 1
    return (td.resident(points),)


def plan(count=POINTS):
    """The plan of one frame, for `treadle build examples/mpm.py:plan --web site`."""
    return frame.plan(td.Canvas(*SIZE), *start(count))


def save(path, canvas, frames, points):
    from labelling import Axis, Panel, save_picture

    caption = f"{len(points):,} points after {frames * SUBSTEPS * DT:.3g} s"
    panel = Panel(canvas, caption, (Axis("x", 0, 1), Axis("height", 0, 1)))
    key = {"water": COLOURS[WATER], "jelly": COLOURS[JELLY], "snow": COLOURS[SNOW]}
    save_picture(path, "Water, jelly and snow by the material-point method", panel, key=key)


if __name__ == "__main__":
    from showing import main

    main("mpm", __doc__, frame, start, SIZE, save, points=POINTS, frames=120)
