"""Scans, sorts and the other operations, and the arithmetic of Scalars."""

import math

import numpy as np

import treadle as td
from tests.released.making import Cases, floats, integers, words
from treadle import f32, f64, i32, i64, u32, vec2

cases = Cases()
LONG = 70_001
"""Enough for several tiles on every tier."""


@cases
def sums(tier):
    x = floats(1, LONG)
    return td.sum(x), td.sum(x[:1000]), td.sum(floats(2, LONG, dtype=f64)), td.sum(words(3, LONG).astype(i32))


@cases
def extremes(tier):
    x = np.rint(floats(1, LONG) * 50)
    return td.min(x), td.max(x), td.argmin(x), td.argmax(x)


@cases
def scans(tier):
    return td.inclusive_scan(floats(1, LONG)), td.exclusive_scan(words(2, LONG).astype(u32))


@cases
def wide_scans(tier):
    return td.exclusive_scan(floats(1, LONG, dtype=f64)), td.inclusive_scan(words(2, 5000).astype(i64))


@cases
def reduce(tier):
    def compose(a, b):
        return vec2(a.x * b.x, a.y * b.x + b.y)

    return td.reduce(floats(1, 5001, 2, low=0.99, high=1.01), vec2(1.0, 0.0), compose)


@cases
def histogram_and_take(tier):
    x = floats(1, LONG)
    counts = td.histogram(x, 81, lambda value, scale: int((value + 4.0) * scale), args=(10.0,))
    return counts, td.take(x, integers(2, 500, low=-LONG, high=LONG))


@cases
def compact(tier):
    return td.compact(floats(1, LONG), lambda value: value > 0.1)


@cases
def sorts(tier):
    x = np.rint(floats(1, 9001) * 100) / 8
    x[[5, 50, 500, 5000]] = math.nan, -math.inf, math.inf, -0.0
    return td.argsort(x), td.sort_by(x, lambda value: -abs(value))


@cases
def group_by(tier):
    return td.group_by(integers(1, 9001), 13, lambda value: value % 13)


@cases
def scatter_add(tier):
    td.scatter_add(out := floats(1, 40), integers(2, 9001, low=0, high=40), floats(3, 9001))
    return out


@cases
def residents(tier):
    return td.arange(0.1, 7.0, 0.3), td.arange(5, -40, -3), td.full(5, 0.1), td.copy(td.resident([0.1, 2]))


@cases
def scalars(tier):
    a, k, h = td.sum(td.resident(floats(1))), td.scalar(2_000_000_011), td.scalar(4_000_000_007, u32)
    return (
        (a * 0.1 + 1 / 3) / td.sqrt(abs(a)),
        td.where((a > 0.1) & ~(k < 0), td.minimum(a, 0.7), td.maximum(-a, k)),
        (k * 3 // 7 % 1000, k / 3, h * h + 1, (a * 1e9).astype(i32), k.astype(f32), td.scalar(0.1) * 3),
    )
