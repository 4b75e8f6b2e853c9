"""Two jets of particles that collide in the air. A frame is one program, and reads nothing back.

python examples/particles.py [-o OUT.png] [--particles 1000000] [--frames 120]
python examples/particles.py --window      # Escape ends it
"""

import math

import treadle as td
from treadle import Array, f32, i32, vec2, vec3, vec4

WIDTH, HEIGHT = 960, 540
"""Positions are in pixels, with y up, and velocities in pixels a frame."""
CELL = 4
COLUMNS, ROWS = WIDTH // CELL, HEIGHT // CELL
PARTICLES = 1_000_000
LIFE = 110
"""In frames, on average."""
GRAVITY = 0.2
RESTITUTION = 0.9
CROSS_SECTION = 500.0
"""Of all particles together, so that the gas behaves alike for any number of them."""
COLD, WARM = vec3(0.15, 0.45, 1.0), vec3(1.0, 0.4, 0.12)


@td.struct
class Particle:
    position: vec2
    velocity: vec2
    life: f32
    warmth: f32
    """1 from the left jet, 0 from the right one, and between them after collisions."""


def heading(angle):
    return vec2(math.cos(angle), math.sin(angle))


def newborn(frame, number):
    warmth = f32(number % 2)
    sway = 0.1 * math.sin(0.06 * (frame % 1047) + 2.0 * warmth)
    aim = 0.9 + sway + 0.07 * td.random_normal(frame, number, 0)
    velocity = heading(aim) * (14.0 + 0.5 * td.random_normal(frame, number, 1))
    position = vec2(40.0, 20.0) + velocity * td.random(frame, number, 2)
    if warmth == 0.0:
        position.x, velocity.x = WIDTH - position.x, -velocity.x
    return Particle(position, velocity, LIFE * (0.7 + 0.6 * td.random(frame, number, 3)), warmth)


@td.kernel
def emit(pool: Array[Particle], used: i32, frame: i32) -> None:
    for i in range(max(used, 0), min(used + len(pool) // LIFE + 1, len(pool))):
        pool[i] = newborn(frame, i - used)


def is_alive(particle):
    return particle.life > 0.0


def cell_of(particle):
    column, row = td.ivec2(particle.position / CELL)
    return td.clamp(row, 0, ROWS - 1) * COLUMNS + td.clamp(column, 0, COLUMNS - 1)


def moved(particle):
    velocity = particle.velocity - vec2(0.0, GRAVITY)
    position = particle.position + velocity
    if position.y < 0.0:
        position.y, velocity.y = -position.y, -0.5 * velocity.y
    life = particle.life - 1.0 if 0.0 <= position.x < WIDTH else 0.0
    return Particle(position, velocity, life, particle.warmth)


@td.kernel
def collide(grouped: Array[Particle], offsets: Array[i32], frame: i32, pool: Array[Particle]) -> None:
    """A particle may hit the one opposite it in its cell. Both draw the same numbers, so momentum is kept."""
    for i in range(len(pool)):
        if i >= len(grouped):
            pool[i].life = 0.0
            continue
        cell = cell_of(grouped[i])
        first, end = offsets[cell], offsets[cell + 1]
        partner = first + end - 1 - i
        ours, theirs, pair = grouped[i], grouped[partner], min(i, partner)
        velocity, warmth = ours.velocity, ours.warmth
        closing = td.length(velocity - theirs.velocity)
        if td.random(frame, pair, 4) < CROSS_SECTION * closing * (end - first) / len(pool):
            away = heading(math.tau * td.random(frame, pair, 5)) * (1.0 if i == pair else -1.0)
            velocity = 0.5 * (velocity + theirs.velocity + RESTITUTION * closing * away)
            warmth = td.mix(warmth, theirs.warmth, 0.15)
        pool[i] = moved(Particle(ours.position, velocity, ours.life, warmth))


@td.vertex
def place(corner: vec2, instance: i32, pool: Array[Particle]) -> tuple[vec4, vec3]:
    particle = pool[instance]
    at = 2.0 * (particle.position + 0.75 * corner) / vec2(WIDTH, HEIGHT) - 1.0
    colour = td.mix(COLD, WARM, particle.warmth)
    brightness = min(0.04 * PARTICLES / len(pool), 1.0) * td.smoothstep(0.0, 20.0, particle.life)
    return vec4(at.x, at.y, 0.0, 1.0), brightness * colour


@td.fragment
def glow(light: vec3) -> vec4:
    return vec4(light.x, light.y, light.z, 0.0)


@td.program
def frame(canvas, pool: Array[Particle], used: Array[i32], clock: Array[i32]):
    """The first `used[0]` particles of the pool exist. The arrays hold all state, for replays to go on."""
    now = clock[0]
    emit(pool, used[0], now)
    alive = td.compact(pool, is_alive)
    grouped, offsets = td.group_by(alive, ROWS * COLUMNS, key=cell_of)
    collide(grouped, offsets, now, pool)
    used.fill(td.scalar(alive.count))
    clock.fill(now + 1)
    canvas.clear((0.01, 0.01, 0.03, 1.0))
    td.draw(canvas, place, glow, instances=alive.count, blend="add", args={"pool": pool})


def empty_state(particles):
    return td.zeros(particles, Particle), td.zeros(1, i32), td.zeros(1, i32)


def plan(particles=PARTICLES):
    """The plan of one frame, from an empty sky."""
    return frame.plan(td.Canvas(WIDTH, HEIGHT), *empty_state(particles))


def save(path, canvas, frames, pool, used, clock):
    from labelling import Axis, Panel, save_picture

    caption = f"{used.read()[0]:,} particles are alive after {frames} frames. Denser gas is brighter."
    panel = Panel(canvas, caption, (Axis("x, in pixels", 0, WIDTH), Axis("height, in pixels", 0, HEIGHT)))
    key = {"from the left jet": WARM, "from the right jet": COLD, "mixed by collisions": (WARM + COLD) / 2}
    save_picture(path, "Two jets of particles collide", panel, key=key)


if __name__ == "__main__":
    from showing import main

    size = WIDTH, HEIGHT
    main("particles", __doc__, frame, empty_state, size, save, points=PARTICLES, frames=120, noun="particles")
