"""Dense and sparse linear algebra, by rows and slices."""

import numpy as np

from benchmarks.corpus.registry import dominant, program


@program(
    20, 700, lambda r, n: (1.5, 1.2, r.random((n, n + 1)), r.random((n, n + 2)), r.random((n + 2, n + 1)))
)
def scaled_product(alpha, beta, c, a, b):
    c[:] = alpha * a @ b + beta * c


@program(30, 2500, lambda r, n: (r.random((n, n + 5)), r.random(n + 5)))
def normal_product(a, x):
    return (a @ x) @ a


@program(20, 1500, lambda r, n: (r.random((n, n)), *r.random((4, n))))
def rank_two_update(a, u, v, x, y):
    a += np.outer(u, v) + np.outer(v, u)
    x += 0.5 * y @ a
    return a @ x


@program(12, 300, lambda r, n: (dominant(r, n),))
def lu_in_place(a):
    for k in range(a.shape[0] - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])


@program(12, 250, lambda r, n: (dominant(r, n),))
def cholesky_by_rows(a):
    for i in range(len(a)):
        for j in range(i):
            a[i, j] = (a[i, j] - np.dot(a[i, :j], a[j, :j])) / a[j, j]
        a[i, i] = np.sqrt(a[i, i] - np.dot(a[i, :i], a[i, :i]))


@program(25, 2500, lambda r, n: (dominant(r, n), r.random(n)))
def forward_substitution(lower, b):
    x = np.empty_like(b)
    for i in range(b.size):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
    return x


@program(8, 150, lambda r, n: (r.random((n + 10, n)),))
def gram_schmidt(a):
    q, r = np.zeros_like(a), np.zeros((a.shape[1], a.shape[1]), dtype=a.dtype)
    for k in range(a.shape[1]):
        r[k, k] = np.linalg.norm(a[:, k])
        q[:, k] = a[:, k] / r[k, k]
        for j in range(k + 1, a.shape[1]):
            r[k, j] = np.dot(q[:, k], a[:, j])
            a[:, j] -= q[:, k] * r[k, j]
    return q, r


@program(10, 150, lambda r, n: (r.random((n, n)), r.random((n, n + 4))))
def symmetric_update(c, a):
    for i in range(len(a)):
        c[i, : i + 1] *= 1.2
        for k in range(a.shape[1]):
            c[i, : i + 1] += 1.5 * a[i, k] * a[: i + 1, k]


@program(12, 3000, lambda r, n: (0.5 ** np.arange(1.0, n + 1) + 1e-4 * r.random(n),))
def levinson(r):
    y = np.empty_like(r)
    alpha, beta, y[0] = -r[0], 1.0, -r[0]
    for k in range(1, len(r)):
        beta *= 1.0 - alpha * alpha
        alpha = -(r[k] + np.dot(np.flip(r[:k]), y[:k])) / beta
        y[:k] += alpha * np.flip(y[:k])
        y[k] = alpha
    return y


@program(15, 700, lambda r, n: (dominant(r, n), r.random(n), 6))
def conjugate_gradient(a, b, steps):
    x, r = np.zeros_like(b), b.copy()
    p, rr = r.copy(), r @ r
    for _ in range(steps):
        q = a @ p
        alpha = rr / (p @ q)
        x = x + alpha * p
        r = r - alpha * q
        rr, old = r @ r, rr
        p = r + rr / old * p
    return x


@program(12, 600, lambda r, n: (r.random((n, n)), 1e-10))
def power_method(a, tolerance):
    v = np.ones(len(a))
    while True:
        w = a @ v
        w /= np.linalg.norm(w)
        if np.linalg.norm(w - v) < tolerance:
            return w @ a @ w, w
        v = w


@program(5, 100, lambda r, n: (r.random((n, n + 1, n + 2)), r.random((n + 2, n + 2))))
def mode_product(a, c):
    rows, columns, depth = a.shape
    a[:] = np.reshape(np.reshape(a, (rows, columns, 1, depth)) @ c, (rows, columns, depth))


@program(8, 200, lambda r, n: (r.random((4 * n, n)), r.random(4 * n), 0.1))
def ridge(x, y, penalty):
    return np.linalg.solve(x.T @ x + penalty * np.eye(x.shape[1]), x.T @ y)


@program(6, 60, lambda r, n: (r.random((n, n)) + 1j * r.random((n, n)), np.exp(1j * np.arange(8.0))))
def resolvent_sum(h, points):
    total = np.zeros_like(h)
    for z in points:
        total += z * np.linalg.inv(3 * len(h) * z * np.eye(len(h)) - h)
    return total


def _sparse(rng, n):
    starts = np.concatenate([[0], np.cumsum(rng.integers(0, 24, n))]).astype(np.uint32)
    return starts, rng.integers(0, n, starts[-1]).astype(np.uint32), rng.random(starts[-1]), rng.random(n)


@program(30, 50_000, _sparse)
def sparse_rows(starts, columns, values, x):
    y = np.empty(starts.size - 1, values.dtype)
    for i in range(starts.size - 1):
        y[i] = values[starts[i] : starts[i + 1]] @ x[columns[starts[i] : starts[i + 1]]]
    return y


@program(8, 400, lambda r, n: (*r.random((2, n, n)), 4 + r.random((n, n)), r.random((n, n))))
def tridiagonal_columns(below, above, diagonal, d):
    c, d = np.empty_like(d), d.copy()
    c[0], d[0] = above[0] / diagonal[0], d[0] / diagonal[0]
    for k in range(1, len(d)):
        scale = 1.0 / (diagonal[k] - below[k] * c[k - 1])
        c[k] = above[k] * scale
        d[k] = (d[k] - below[k] * d[k - 1]) * scale
    for k in range(len(d) - 2, -1, -1):
        d[k] -= c[k] * d[k + 1]
    return d
