"""As a user would write them. They are plain functions, so that each can be compiled in both maths modes."""

import math

import treadle as td
from benchmarks.loops.constants import DIFFUSION, DT, MOST_ESCAPES, RATE, VOLATILITY
from treadle import Array, Array2D, Array3D, f32, i32, vec3


def saxpy(a: f32, x: Array[f32], y: Array[f32]) -> None:
    for i in range(len(y)):
        y[i] += a * x[i]


def normal_cdf(x):
    return 0.5 + 0.5 * math.erf(x * 0.70710678)


def black_scholes(price: Array[f32], strike: Array[f32], years: Array[f32], call: Array[f32]) -> None:
    for i in range(len(call)):
        spread = VOLATILITY * math.sqrt(years[i])
        d1 = (math.log(price[i] / strike[i]) + (RATE + 0.5 * VOLATILITY**2) * years[i]) / spread
        call[i] = price[i] * normal_cdf(d1) - strike[i] * math.exp(-RATE * years[i]) * normal_cdf(d1 - spread)


def mandelbrot(escapes: Array2D[i32]) -> None:
    h, w = escapes.shape
    for i in range(h):
        for j in range(w):
            cx, cy = 3.0 * j / w - 2.0, 2.0 * i / h - 1.0
            x, y, n = 0.0, 0.0, 0
            while n < MOST_ESCAPES and x * x + y * y <= 4.0:
                x, y = x * x - y * y + cx, 2.0 * x * y + cy
                n += 1
            escapes[i, j] = n


def heat(u: Array3D[f32], out: Array3D[f32]) -> None:
    d, h, w = u.shape
    for i in range(1, d - 1):
        for j in range(1, h - 1):
            for k in range(1, w - 1):
                around = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k]
                around += u[i, j, k - 1] + u[i, j, k + 1]
                out[i, j, k] = u[i, j, k] + DIFFUSION * (around - 6.0 * u[i, j, k])


def csr(starts: Array[i32], columns: Array[i32], values: Array[f32], x: Array[f32], out: Array[f32]) -> None:
    for i in range(len(out)):
        total = 0.0
        for k in range(starts[i], starts[i + 1]):
            total += values[k] * x[columns[k]]
        out[i] = total


def pairwise(points: Array2D[f32], out: Array2D[f32]) -> None:
    n, dimensions = points.shape
    for i in range(n):
        for j in range(n):
            total = 0.0
            for k in range(dimensions):
                total += (points[i, k] - points[j, k]) ** 2
            out[i, j] = math.sqrt(total)


@td.struct
class Particle:
    position: vec3
    velocity: vec3
    mass: f32
    age: f32


def particles(each: Array[Particle]) -> None:
    for i in range(len(each)):
        p = each[i]
        p.velocity -= p.position * (DT / p.mass)
        p.position += p.velocity * DT
        p.age += DT
        each[i] = p
