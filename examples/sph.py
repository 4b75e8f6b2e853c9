"""A column of water that collapses in a tank, by smoothed-particle hydrodynamics in 3-D.

python examples/sph.py [-o OUT.png] [--points 16000] [--frames 60]
python examples/sph.py --window      # Escape ends it
"""

import numpy as np

import treadle as td
from treadle import Array, f32, i32, spatial, vec3, vec4

SIZE = 960, 540
POINTS = 16_000
TANK = vec3(1.6, 1.2, 0.6)
COLUMN = np.array([0.5, 0.8, 0.6])
GRAVITY, SOUND, VISCOSITY = 9.8, 16.0, 0.04
"""The speed of sound is low, so that steps can be long. The water then gives by a few per cent."""
SUBSTEPS = 12
SLOW, FAST = 0.5, 4.0
BLUE, FOAM = vec3(0.05, 0.35, 0.85), vec3(0.9, 0.97, 1.0)
"""The colours of water at those two speeds."""


def spacing_of(count):
    """The distance between points at rest. They feel one another within twice that."""
    return (float(COLUMN.prod()) / count) ** (1 / 3)


@td.kernel
def weigh(x: Array[vec3], grid: spatial.Grid, radius: f32, density: Array[f32]) -> None:
    """The density is 1 at rest. Each point stands for an eighth of the radius cubed."""
    for i in td.parallel(len(x)):
        total = sum(max(1.0 - td.length(x[i] - x[j]) / radius, 0.0) ** 3 for j in grid.near(x[i]))
        density[i] = max(total / 1.9, 1.0)


@td.kernel
def accelerate(
    x: Array[vec3], v: Array[vec3], density: Array[f32], grid: spatial.Grid, radius: f32, out: Array[vec3]
) -> None:
    for i in td.parallel(len(x)):
        total = vec3(0.0, -GRAVITY, 0.0)
        for j in grid.near(x[i]):
            distance = td.length(x[i] - x[j])
            if distance > 0.0:
                away, slope = (x[i] - x[j]) / distance, 1.6 * (1.0 - distance / radius) ** 2 / radius
                pressure = SOUND * SOUND * (density[i] + density[j] - 2.0) / (density[i] * density[j])
                closing = max(td.dot(v[j] - v[i], away), 0.0)
                total += (pressure + 4.0 * VISCOSITY * SOUND * closing) * slope * away
        out[i] = total


@td.kernel
def move(x: Array[vec3], v: Array[vec3], acceleration: Array[vec3], radius: f32) -> None:
    dt = 0.25 * radius / SOUND
    for i in td.parallel(len(x)):
        # The walls are stiff springs.
        outside = x[i] - td.clamp(x[i], vec3(0.0), TANK)
        v[i] += dt * acceleration[i] - 0.1 * outside / dt
        x[i] += dt * v[i]


@td.program
def advance(x: Array[vec3], v: Array[vec3], steps: int):
    radius, density, acceleration = 2 * spacing_of(len(x)), td.zeros(len(x)), td.zeros_like(v)
    for _ in td.loop(max_iterations=steps):
        grid = spatial.grid(x, radius)
        weigh(x, grid, radius, density)
        accelerate(x, v, density, grid, radius, acceleration)
        move(x, v, acceleration, radius)


def sphere(radius, rings=5, sectors=8):
    """A mesh whose vertices have normals."""
    down, around = np.meshgrid(np.linspace(0, np.pi, rings + 1), np.linspace(0, 2 * np.pi, sectors + 1))
    normals = np.stack([np.sin(down) * np.cos(around), np.cos(down), np.sin(down) * np.sin(around)], -1)
    first = np.arange(down.size).reshape(down.shape)[:-1, :-1].reshape(-1, 1)
    indices = first + np.array([0, 1, rings + 1, 1, rings + 1, rings + 2])
    return td.Mesh(radius * normals.reshape(-1, 3), indices.ravel(), {"normal": normals.reshape(-1, 3)})


def seen(point):
    """Where a point lies in clip space, from in front of the tank and above it."""
    eye = vec3(1.35, 1.05, 2.3)
    forward = td.normalize(vec3(0.8, 0.3, 0.3) - eye)
    right = td.normalize(td.cross(forward, vec3(0.0, 1.0, 0.0)))
    across, up = td.dot(point - eye, right), td.dot(point - eye, td.cross(right, forward))
    distance = td.dot(point - eye, forward)
    return vec4(3.4 * across * SIZE[1] / SIZE[0], 3.4 * up, distance - 0.5, distance)


@td.vertex
def place(offset: vec3, instance: i32, normal: vec3, x: Array[vec3], v: Array[vec3]):
    colour = td.mix(BLUE, FOAM, td.smoothstep(SLOW, FAST, td.length(v[instance])))
    return seen(x[instance] + offset), (normal, colour)


@td.fragment
def light(surface: tuple[vec3, vec3]) -> vec4:
    normal, colour = surface
    facing = max(td.dot(td.normalize(normal), td.normalize(vec3(0.4, 0.8, 0.6))), 0.0)
    return vec4(colour * (0.25 + 0.75 * facing) + 0.3 * facing**16, 1.0)


@td.program
def frame(canvas, x: Array[vec3], v: Array[vec3], ball):
    advance(x, v, SUBSTEPS)
    canvas.clear((0.05, 0.06, 0.09))
    td.draw(canvas, place, light, ball, len(x), args={"x": x, "v": v}, depth=True)


def start(count=POINTS):
    """The points fill the column layer by layer, a little out of line."""
    spacing = spacing_of(count)
    wide, _, deep = (COLUMN / spacing).astype(int) + 1
    layer, row, place = np.unravel_index(np.arange(count), (count, wide, deep))
    x = spacing * (np.stack([row, layer, place], 1) + np.random.default_rng(0).uniform(0, 0.05, (count, 3)))
    return td.resident(x, f32), td.zeros(count, vec3), sphere(0.6 * spacing)


def plan(count=POINTS):
    """The plan of one frame, for `treadle build examples/sph.py:plan --web site`."""
    return frame.plan(td.Canvas(*SIZE), *start(count))


def save(path, canvas, frames, x, v, ball):
    from labelling import Panel, save_picture

    caption = f"{len(x):,} points after {frames} frames. The tank is {TANK.x:.1f} m long, and is not drawn."
    key = {f"{SLOW:g} m/s or slower": BLUE, f"{FAST:g} m/s or faster": FOAM}
    save_picture(path, "A column of water collapses", Panel(canvas, caption), key=key)


if __name__ == "__main__":
    from showing import main

    main("sph", __doc__, frame, start, SIZE, save, points=POINTS, frames=60)
