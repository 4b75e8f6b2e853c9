"""Stencils and time steppers."""

import numpy as np

from benchmarks.corpus.registry import program


@program(20, 600, lambda r, n: (r.random((n, n + 3)), r.random((n, n + 3)), 21))
def relax(u, source, steps):
    v = u.copy()
    for _ in range(steps):
        v[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - source[1:-1, 1:-1])
        u, v = v, u
    return u, np.abs(u - v).max()


@program(50, 20_000, lambda r, n: (r.random(n), 0.2, 200))
def diffuse_rod(u, rate, steps):
    for _ in range(steps):
        u[1:-1] += rate * (u[2:] - 2 * u[1:-1] + u[:-2])


@program(8, 64, lambda r, n: (r.random((n, n, n)), r.random((n, n, n)), 8))
def heat_cube(a, b, steps):
    for _ in range(steps):
        core = a[1:-1, 1:-1, 1:-1]
        b[1:-1, 1:-1, 1:-1] = core + 0.1 * (
            a[2:, 1:-1, 1:-1]
            + a[:-2, 1:-1, 1:-1]
            + a[1:-1, 2:, 1:-1]
            + a[1:-1, :-2, 1:-1]
            + a[1:-1, 1:-1, 2:]
            + a[1:-1, 1:-1, :-2]
            - 6.0 * core
        )
        a[:] = b


@program(16, 400, lambda r, n: (*r.random((3, n, n + 2)), r.random(20)))
def maxwell(ex, ey, hz, source):
    for t in range(len(source)):
        ey[0, :] = source[t]
        ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])


@program(40, 50_000, lambda r, n: (r.random(n), 0.5, 50))
def string_wave(start, courant, steps):
    before, now, after = start.copy(), start.copy(), np.zeros_like(start)
    for _ in range(steps):
        after[1:-1] = 2 * now[1:-1] - before[1:-1] + courant**2 * np.diff(now, 2)
        before, now, after = now, after, before
    return now


def _laplacian(z):
    return np.roll(z, 1, 0) + np.roll(z, -1, 0) + np.roll(z, 1, 1) + np.roll(z, -1, 1) - 4 * z


@program(12, 256, lambda r, n: (r.random((n, n)), 0.25 * r.random((n, n)), 0.04, 0.06, 20))
def gray_scott(u, v, feed, kill, steps):
    for _ in range(steps):
        reaction = u * v * v
        u = u + 0.16 * _laplacian(u) - reaction + feed * (1 - u)
        v = v + 0.08 * _laplacian(v) + reaction - (feed + kill) * v
    return u, v


@program(12, 200, lambda r, n: (np.zeros((n, n)), r.random((n, n)), 0.1, 0.2, 2e-2))
def pressure(p, b, dx, dy, tolerance):
    change, sweeps = 1.0, 0
    while change > tolerance:
        old = p.copy()
        p[1:-1, 1:-1] = (
            (old[1:-1, 2:] + old[1:-1, :-2]) * dy**2 + (old[2:, 1:-1] + old[:-2, 1:-1]) * dx**2
        ) / (2 * (dx**2 + dy**2)) - dx**2 * dy**2 / (2 * (dx**2 + dy**2)) * b[1:-1, 1:-1]
        p[:, -1] = p[:, -2]
        p[0, :] = p[1, :]
        p[-1, :] = 0
        change = np.sum(np.abs(p - old)) / np.sum(np.abs(p))
        sweeps += 1
    return sweeps


@program(10, 150, lambda r, n: (r.random((n, n)), 4))
def gauss_seidel(a, sweeps):
    n = a.shape[0]
    for _ in range(sweeps):
        for i in range(1, n - 1):
            a[i, 1:-1] += a[i - 1, 1:-1] + a[i + 1, 1:-1] + a[i, 2:]
            for j in range(1, n - 1):
                a[i, j] = (a[i, j] + a[i, j - 1]) / 5.0


@program(8, 96, lambda r, n: (r.random((n + 4, n + 4, n // 2)), r.random((n, n, n // 2))))
def limited_diffusion(field, weight):
    lap = 4.0 * field[1:-1, 1:-1] - (field[2:, 1:-1] + field[:-2, 1:-1] + field[1:-1, 2:] + field[1:-1, :-2])
    across = lap[1:, 1:-1] - lap[:-1, 1:-1]
    across = np.where(across * (field[2:-1, 2:-2] - field[1:-2, 2:-2]) > 0, 0, across)
    along = lap[1:-1, 1:] - lap[1:-1, :-1]
    along = np.where(along * (field[2:-2, 2:-1] - field[2:-2, 1:-2]) > 0, 0, along)
    return field[2:-2, 2:-2] - weight * (across[1:] - across[:-1] + along[:, 1:] - along[:, :-1])


@program(12, 512, lambda r, n: ((r.random((n, n)) < 0.4).astype(np.uint8), 10))
def life(board, steps):
    for _ in range(steps):
        wide = np.pad(board, 1)
        near = np.zeros_like(board)
        for i in (0, 1, 2):
            for j in (0, 1, 2):
                near += wide[i : i + board.shape[0], j : j + board.shape[1]]
        board = ((near == 3) | ((near == 4) & (board == 1))).astype(np.uint8)
    return board


@program(40, 100_000, lambda r, n: (r.random(n), 0.3, 30))
def burgers(u, ratio, steps):
    for _ in range(steps):
        flux = 0.5 * u**2
        faces = 0.5 * (flux[1:] + flux[:-1]) - 0.5 * np.maximum(abs(u[1:]), abs(u[:-1])) * (u[1:] - u[:-1])
        u[1:-1] -= ratio * (faces[1:] - faces[:-1])
    return u


@program(12, 300, lambda r, n: (n + 3, n, 30))
def escape_times(width, height, most):
    c = np.linspace(-2.0, 0.6, width) + np.linspace(-1.2, 1.2, height)[:, None] * 1j
    z, times = np.zeros(c.shape, dtype=np.complex128), np.zeros(c.shape, dtype=np.int64)
    for step in range(most):
        alive = np.abs(z) < 2.0
        times[alive] = step
        z[alive] = z[alive] ** 2 + c[alive]
    return times
