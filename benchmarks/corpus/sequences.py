"""Dynamic programming, and other loops that run in order."""

import numpy as np

from benchmarks.corpus.registry import program


@program(12, 250, lambda r, n: (r.integers(1, 99, (n, n), np.int32),))
def shortest_paths(d):
    for k in range(len(d)):
        d[:] = np.minimum(d, np.add.outer(d[:, k], d[k, :]))


@program(15, 400, lambda r, n: (r.integers(0, 4, n, np.uint8), r.integers(0, 4, n + 7, np.uint8)))
def edit_distance(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1), dtype=np.int32)
    table[0], table[:, 0] = np.arange(len(b) + 1), np.arange(len(a) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            swap = table[i - 1, j - 1] + (a[i - 1] != b[j - 1])
            table[i, j] = min(table[i - 1, j] + 1, table[i, j - 1] + 1, swap)
    return table[-1, -1]


@program(10, 300, lambda r, n: (r.integers(1, 30, n), r.random(n), 10 * n))
def knapsack(weights, worths, capacity):
    best = np.zeros(capacity + 1)
    for weight, worth in zip(weights, worths):  # noqa: B905 - as it is usually written
        best[weight:] = np.maximum(best[weight:], best[:-weight] + worth)
    return best[-1]


@program(12, 1000, lambda r, n: (r.random((24, 24)), r.random((24, 5)), r.integers(0, 5, n)))
def viterbi(moves, emissions, seen):
    score, back = emissions[:, seen[0]].copy(), np.zeros((len(seen), len(moves)), np.int64)
    for t in range(1, len(seen)):
        options = score[:, None] + moves
        back[t] = options.argmax(axis=0)
        score = options.max(axis=0) + emissions[:, seen[t]]
    path = np.zeros(len(seen), np.int64)
    path[-1] = score.argmax()
    for t in range(len(seen) - 1, 0, -1):
        path[t - 1] = back[t, path[t]]
    return path


@program(100, 2_000_000, lambda r, n: (n,))
def primes_below(n):
    is_prime = np.ones(n, dtype=np.bool_)
    is_prime[:2] = False
    for k in range(2, int(n**0.5) + 1):
        if is_prime[k]:
            is_prime[k * k :: k] = False
    return np.nonzero(is_prime)[0]


@program(40, 20_000, lambda r, n: (r.integers(0, 256, n, np.uint8), 0x8408))
def checksum(data, polynomial):
    crc = 0xFFFF
    for byte in data:
        crc ^= int(byte)
        for _ in range(8):
            crc = (crc >> 1) ^ polynomial if crc & 1 else crc >> 1
    return ~crc & 0xFFFF


@program(20, 2000, lambda r, n: (100.0, 95.0, 1.01, n))
def binomial_option(spot, strike, up, steps):
    values = np.maximum(strike - spot * up ** np.arange(-steps, steps + 1, 2.0), 0)
    for _ in range(steps):
        values = 0.4999 * (values[1:] + values[:-1])
    return values[0]
