"""Every constant is an `f32`, since Numba would otherwise compute in 64 bits."""

import math

import numpy as np
from numba import prange

from benchmarks.loops import constants

f32 = np.float32
RATE, VOLATILITY = f32(constants.RATE), f32(constants.VOLATILITY)
DIFFUSION, DT = f32(constants.DIFFUSION), f32(constants.DT)
MOST_ESCAPES = constants.MOST_ESCAPES
HALF, ROOT_HALF = f32(0.5), f32(0.70710678)


def saxpy(a, x, y):
    for i in prange(len(y)):
        y[i] += a * x[i]


def black_scholes(price, strike, years, call):
    for i in prange(len(call)):
        spread = VOLATILITY * math.sqrt(years[i])
        d1 = (math.log(price[i] / strike[i]) + (RATE + HALF * VOLATILITY * VOLATILITY) * years[i]) / spread
        first = HALF + HALF * math.erf(d1 * ROOT_HALF)
        second = HALF + HALF * math.erf((d1 - spread) * ROOT_HALF)
        call[i] = price[i] * first - strike[i] * math.exp(-RATE * years[i]) * second


def mandelbrot(escapes):
    h, w = escapes.shape
    for i in prange(h):
        for j in range(w):
            cx, cy = f32(3) * f32(j) / f32(w) - f32(2), f32(2) * f32(i) / f32(h) - f32(1)
            x, y, n = f32(0), f32(0), 0
            while n < MOST_ESCAPES and x * x + y * y <= f32(4):
                x, y = x * x - y * y + cx, f32(2) * x * y + cy
                n += 1
            escapes[i, j] = n


def heat(u, out):
    d, h, w = u.shape
    for i in prange(1, d - 1):
        for j in range(1, h - 1):
            for k in range(w - 2):
                around = u[i - 1, j, k + 1] + u[i + 1, j, k + 1] + u[i, j - 1, k + 1] + u[i, j + 1, k + 1]
                around += u[i, j, k] + u[i, j, k + 2]
                out[i, j, k + 1] = u[i, j, k + 1] + DIFFUSION * (around - f32(6) * u[i, j, k + 1])


def csr(starts, columns, values, x, out):
    for i in prange(len(out)):
        total = f32(0)
        for k in range(np.uint64(starts[i]), np.uint64(starts[i + 1])):
            total += values[k] * x[columns[k]]
        out[i] = total


def pairwise(points, out):
    n, dimensions = points.shape
    for i in prange(n):
        for j in range(n):
            total = f32(0)
            for k in range(dimensions):
                difference = points[i, k] - points[j, k]
                total += difference * difference
            out[i, j] = math.sqrt(total)


def particles(each):
    """On the same memory, as rows of floats: in a parallel loop Numba drops stores to a record's fields."""
    for i in prange(len(each)):
        pull = DT / each[i, 6]
        for axis in range(3):
            each[i, 3 + axis] -= each[i, axis] * pull
            each[i, axis] += each[i, 3 + axis] * DT
        each[i, 7] += DT


def scan(x, out):
    total = np.int32(0)
    for i in range(len(x)):
        total = np.int32(total + x[i])
        out[i] = total
    return out


def scan_in_parts(x, out, parts):
    size, starts = -(-len(x) // parts), np.zeros(parts + 1, np.int32)
    for part in prange(parts):
        total = np.int32(0)
        for value in x[part * size : part * size + size]:
            total = np.int32(total + value)
        starts[part + 1] = total
    for part in range(parts):
        starts[part + 1] += starts[part]
    for part in prange(parts):
        total, own, made = starts[part], x[part * size : part * size + size], out[part * size :]
        for i in range(len(own)):
            total = np.int32(total + own[i])
            made[i] = total
    return out


def histogram_in_parts(x, bins, parts):
    size, counts = -(-len(x) // parts), np.zeros((parts, bins), np.int32)
    for part in prange(parts):
        own = counts[part]
        for value in x[part * size : part * size + size]:
            own[np.uint32(value)] += 1
    return counts.sum(axis=0)


def compact(x, out):
    """Every value is stored, since a branch on random data is mispredicted half the time."""
    count = np.uint64(0)
    for value in x:
        out[count] = value
        count += np.uint64(value > 0)
    return out[:count]


def compact_in_parts(x, out, parts):
    size, starts = -(-len(x) // parts), np.zeros(parts + 1, np.uint64)
    for part in prange(parts):
        own, count = x[part * size : part * size + size], 0
        for i in range(len(own)):
            count += own[i] > 0
        starts[part + 1] = count
    for part in range(parts):
        starts[part + 1] += starts[part]
    for part in prange(parts):
        at, end, i = starts[part], starts[part + 1], np.uint64(part * size)
        while at < end:
            out[at] = x[i]
            at += np.uint64(x[i] > 0)
            i += np.uint64(1)
    return out[: starts[parts]]
