"""The first call of a program that takes turns at two kernels that cannot fuse. Its argument: the calls."""

import sys

import numpy as np
from stopwatch import Stopwatch

import treadle as td
from treadle import Array, i32

SIZE, CALLS = 1024, int(sys.argv[1])


@td.kernel
def from_left(x: Array[i32], out: Array[i32]) -> None:
    for i in range(len(out)):
        out[i] = (x[i] + x[max(i - 1, 0)]) % 1009


@td.kernel
def from_right(x: Array[i32], out: Array[i32]) -> None:
    for i in range(len(out)):
        out[i] = 3 * x[i] + x[min(i + 1, len(x) - 1)]


@td.program
def turns(a: Array[i32], b: Array[i32]):
    for _ in range(CALLS // 2):
        from_left(a, b)
        from_right(b, a)


def wrong_values():
    x = start
    for _ in range(CALLS // 2):
        x = (x + np.append(x[0], x[:-1])) % 1009
        x = 3 * x + np.append(x[1:], x[-1])
    return int(np.count_nonzero(a.read() != x))


start = np.random.default_rng(0).integers(0, 1009, SIZE, np.int32)
a, b = td.resident(start), td.zeros(SIZE, i32)
watch = Stopwatch()
turns(a, b)
td.wait()
watch.report(wrong_values)
