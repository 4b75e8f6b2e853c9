"""Gravity between all pairs of bodies, with the state kept on the device.

python examples/nbody.py [--bodies 4096] [--steps 20]
"""

import math

import numpy as np
from running import ExampleParser, at_least, phase

import treadle as td
from treadle import Array, f32, vec3

SOFTENING = 0.01
"""Added to each squared distance, so that close pairs stay finite and a body does not pull on itself."""
DT = 0.001
CHECKED = 256
"""How many bodies NumPy checks."""


def pull(offset, mass):
    squared = td.dot(offset, offset) + SOFTENING
    return offset * (mass / (squared * math.sqrt(squared)))


@td.kernel
def step(pos: Array[vec3], vel: Array[vec3], mass: Array[f32], dt: f32) -> None:
    for i in range(len(pos)):
        acceleration = vec3(0)
        for j in range(len(pos)):
            acceleration += pull(pos[j] - pos[i], mass[j])
        vel[i] += dt * acceleration
    # A second loop, since no body may move while another still reads its position.
    for i in range(len(pos)):
        pos[i] += dt * vel[i]


def numpy_accelerations(pos, mass):
    offsets = pos[None].astype(np.float64) - pos[:CHECKED, None]
    squared = (offsets**2).sum(axis=2) + SOFTENING
    return (offsets * (mass / squared**1.5)[..., None]).sum(axis=1)


def main():
    parser = ExampleParser(__doc__)
    parser.add_argument("--bodies", type=at_least(1), default=4096)
    parser.add_argument("--steps", type=at_least(1), default=20)
    options = parser.options()
    n = options.bodies

    rng = np.random.default_rng(0)
    start = rng.normal(size=(n, 3)).astype(np.float32)
    masses = (rng.uniform(0.5, 1.5, n) / n).astype(np.float32)
    pos, vel, mass = td.resident(start), td.zeros_like(start), td.resident(masses)

    with phase("Compiling"):
        step(pos, vel, mass, DT)
        # The bodies start from rest, so the first velocities show the accelerations.
        accelerations = vel.read()[:CHECKED] / DT
    np.testing.assert_allclose(accelerations, numpy_accelerations(start, masses), atol=1e-4)

    with phase("Simulating", options.steps, explain=options.explain) as steps:
        for _ in steps:
            step(pos, vel, mass, DT)
        velocities = vel.read()
    if options.explain:
        print(step.explain(pos, vel, mass, DT))

    seconds = steps.seconds / options.steps
    print(f"{n:,} bodies: {1e3 * seconds:.2f} ms a step, {n * n / seconds / 1e9:.2f} billion pairs a second")
    print(f"The first step matches NumPy. Momentum has drifted by {np.abs(masses @ velocities).max():.1e}.")


if __name__ == "__main__":
    main()
