"""Bodies that act on one another."""

import numpy as np

from benchmarks.corpus.registry import program


def _pull(position, mass, softening):
    x, y, z = position[:, 0:1], position[:, 1:2], position[:, 2:3]
    dx, dy, dz = x.T - x, y.T - y, z.T - z
    inverse = dx**2 + dy**2 + dz**2 + softening**2
    inverse[inverse > 0] = inverse[inverse > 0] ** -1.5
    return np.hstack(((dx * inverse) @ mass, (dy * inverse) @ mass, (dz * inverse) @ mass))


@program(10, 400, lambda r, n: (r.random((n, 3)), r.random((n, 3)), r.random((n, 1)) / n, 0.01, 5))
def leapfrog(position, velocity, mass, dt, steps):
    pull, energy = _pull(position, mass, 0.1), np.ndarray(steps, dtype=np.float64)
    for step in range(steps):
        velocity += pull * dt / 2
        position += velocity * dt
        pull = _pull(position, mass, 0.1)
        velocity += pull * dt / 2
        energy[step] = 0.5 * np.sum(mass * velocity**2)
    return energy


@program(10, 300, lambda r, n: (10 * r.random((n, 3)),))
def lennard_jones(x):
    forces = np.zeros_like(x)
    for i in range(len(x)):
        for j in range(len(x)):
            if i != j:
                d = x[i] - x[j]
                r2 = np.dot(d, d)
                forces[i] += (48 / r2**7 - 24 / r2**4) * d
    return forces


@program(15, 1000, lambda r, n: (r.random((n, 3)),))
def distances(x):
    return np.sqrt(((x[:, None] - x[None]) ** 2).sum(-1))


@program(20, 200_000, lambda r, n: (r.random((n, 3)), r.integers(0, n, (2 * n, 3))))
def mesh_area(vertices, faces):
    a, b, c = vertices[faces[:, 0]], vertices[faces[:, 1]], vertices[faces[:, 2]]
    return 0.5 * np.linalg.norm(np.cross(b - a, c - a), axis=1).sum()


def _lorenz(s):
    return np.array([10 * (s[1] - s[0]), s[0] * (28 - s[2]) - s[1], s[0] * s[1] - 8 / 3 * s[2]])


@program(20, 5000, lambda r, n: (r.random(3), 1e-3, n))
def runge_kutta(state, dt, steps):
    path = np.empty((steps, 3))
    for step in range(steps):
        k1 = _lorenz(state)
        k2 = _lorenz(state + dt / 2 * k1)
        k3 = _lorenz(state + dt / 2 * k2)
        state = state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + _lorenz(state + dt * k3))
        path[step] = state
    return path
