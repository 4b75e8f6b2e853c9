"""Statistics and clustering."""

import numpy as np

from benchmarks.corpus.registry import program


@program(40, 2000, lambda r, n: (r.random((n, n // 4)),))
def standardise(x):
    spread = np.std(x, axis=0)
    spread[spread <= 0.1] = 1.0
    return (x - np.mean(x, axis=0)) / spread


@program(10, 400, lambda r, n: (r.random((n + 50, n)),))
def covariance_by_rows(x):
    x -= x.mean(axis=0)
    c = np.zeros((x.shape[1], x.shape[1]))
    for i in range(x.shape[1]):
        c[i:, i] = c[i, i:] = x[:, i] @ x[:, i:] / (len(x) - 1.0)
    return c


@program(60, 30_000, lambda r, n: (r.random((n, 8)), r.random((5, 8)), 4))
def k_means(points, centres, steps):
    labels = np.zeros(len(points), np.int64)
    for _ in range(steps):
        labels = ((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=2).argmin(axis=1)
        for k in range(len(centres)):
            members = labels == k
            centres[k] = (points * members[:, None]).sum(axis=0) / max(members.sum(), 1)
    return labels


@program(30, 600, lambda r, n: (r.random((n, 3)), r.random((2 * n, 3))))
def nearest_neighbour(queries, points):
    found = np.empty(len(queries), np.int64)
    for i in range(len(queries)):
        found[i] = np.argmin(np.sum((points - queries[i]) ** 2, axis=1))
    return found


@program(200, 500_000, lambda r, n: (r.random(n), r.random(n), 12))
def ring_means(values, radius, rings):
    means, edge = np.zeros(rings), radius.max()
    for i in range(rings):
        inside = np.logical_and(edge * i / rings <= radius, radius < edge * (i + 1) / rings)
        means[i] = values[inside].mean()
    return means


@program(200, 1_000_000, lambda r, n: (r.random(n), r.random(n), 20))
def binned_means(values, radius, bins):
    return np.histogram(radius, bins, weights=values)[0] / np.histogram(radius, bins)[0]


@program(50, 20_000, lambda r, n: (r.normal(size=(n, 20)), 1.0 * (r.random(n) < 0.5), 10))
def logistic_regression(x, y, steps):
    w = np.zeros(x.shape[1])
    for _ in range(steps):
        w -= 0.5 * x.T @ (1.0 / (1.0 + np.exp(-x @ w)) - y) / len(y)
    return w


@program(100, 1_000_000, lambda r, n: (r.normal(0, 1e-3, n),))
def drawdown(returns):
    wealth = np.exp(np.cumsum(returns))
    peak, worst = wealth[0], 0.0
    for value in wealth:
        peak = max(peak, value)
        worst = max(worst, 1 - value / peak)
    return worst


@program(100, 200_000, lambda r, n: (r.random(n), r.random(n)))
def rank_correlation(x, y):
    first, second = np.empty(len(x)), np.empty(len(y))
    first[np.argsort(x)] = np.arange(len(x))
    second[np.argsort(y)] = np.arange(len(y))
    return 1 - 6 * np.sum((first - second) ** 2) / (len(x) * (len(x) ** 2 - 1.0))


@program(20, 1500, lambda r, n: (r.integers(0, 1000, (n, n)), r.integers(0, 1000, (n, n)), 4, 3, 9))
def clipped_blend(first, second, a, b, c):
    return np.clip(first, 2, 10) * a + second * b + c


@program(100, 1_000_000, lambda r, n: tuple(r.random((4, n))))
def great_circle(lat, lon, other_lat, other_lon):
    h = (
        np.sin((other_lat - lat) / 2) ** 2
        + np.cos(lat) * np.cos(other_lat) * np.sin((other_lon - lon) / 2) ** 2
    )
    return 2 * np.arctan2(np.sqrt(h), np.sqrt(1 - h))
