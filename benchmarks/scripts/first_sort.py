"""The first call of a program that sorts, scans and compacts in a loop which rebinds its array."""

import numpy as np
from stopwatch import Stopwatch

import treadle as td
from treadle import Array, i32

SIZE, ROUNDS = 100_000, 3


@td.kernel
def scramble(sums: Array[i32], out: Array[i32]) -> None:
    for i in range(len(out)):
        out[i] = sums[i] % 1009


@td.program
def shuffle(x: Array[i32]):
    odd = 0
    for _ in td.loop(max_iterations=ROUNDS):
        sums = td.inclusive_scan(td.sort_by(x))
        odd += td.compact(sums, lambda value: value % 2 == 1).count
        x = td.zeros_like(x)
        scramble(sums, x)
    return x, odd


def wrong_values():
    x, odd = values, 0
    for _ in range(ROUNDS):
        sums = np.cumsum(np.sort(x))
        x, odd = sums % 1009, odd + np.count_nonzero(sums % 2)
    return int(np.count_nonzero(shuffled.read() != x) + (count.read() != odd))


values = np.random.default_rng(0).integers(0, 1009, SIZE, np.int32)
watch = Stopwatch()
shuffled, count = shuffle(td.resident(values))
td.wait()
watch.report(wrong_values)
