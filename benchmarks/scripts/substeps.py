"""The first call of a program of many substeps. Its arguments: `range` or `td.loop`, and how many."""

import math
import sys

import numpy as np
from stopwatch import Stopwatch

import treadle as td
from treadle import Array, f32

SIZE, DT = 4096, 0.01
SUBSTEPS = int(sys.argv[2])


@td.kernel
def pull(angle: Array[f32], force: Array[f32]) -> None:
    n = len(angle)
    for i in range(n):
        springs = angle[max(i - 1, 0)] + angle[min(i + 1, n - 1)] - 2.0 * angle[i]
        force[i] = springs - math.sin(angle[i])


@td.kernel
def kick(force: Array[f32], speed: Array[f32]) -> None:
    n = len(speed)
    for i in range(n):
        smoothed = 0.5 * force[i] + 0.25 * (force[max(i - 1, 0)] + force[min(i + 1, n - 1)])
        speed[i] = speed[i] * math.exp(-DT * abs(speed[i])) + DT * smoothed


@td.kernel
def drift(speed: Array[f32], angle: Array[f32]) -> None:
    for i in range(len(angle)):
        angle[i] += DT * speed[i]


def substep(angle, speed):
    force = td.zeros_like(angle)
    pull(angle, force)
    kick(force, speed)
    drift(speed, angle)


@td.program
def unrolled(angle: Array[f32], speed: Array[f32]):
    for _ in range(SUBSTEPS):
        substep(angle, speed)


@td.program
def looped(angle: Array[f32], speed: Array[f32]):
    for _ in td.loop(max_iterations=SUBSTEPS):
        substep(angle, speed)


def wrong_values():
    x, v = start.astype(float), np.zeros(SIZE)
    for _ in range(SUBSTEPS):
        force = np.convolve(np.pad(x, 1, "edge"), [1, -2, 1], "valid") - np.sin(x)
        smoothed = np.convolve(np.pad(force, 1, "edge"), [0.25, 0.5, 0.25], "valid")
        v = v * np.exp(-DT * abs(v)) + DT * smoothed
        x += DT * v
    return int(np.count_nonzero(~np.isclose(angle.read(), x, atol=1e-4)))


start = np.random.default_rng(0).random(SIZE, f32)
angle, speed = td.resident(start), td.zeros(SIZE)
drift(speed, angle)  # This opens the device and loads the compiler, which are not what is compared.
watch = Stopwatch()
{"range": unrolled, "td.loop": looped}[sys.argv[1]](angle, speed)
td.wait()
watch.report(wrong_values)
