"""Small kernels for the tests of the runtime. All that return nothing run on every tier."""

import numpy as np

import treadle as td
from treadle import Array, Array2D, f32, i32


def ramp(n, dtype=np.float32):
    return np.arange(n).astype(dtype)


def same(actual, expected):
    """In shape, dtype and values."""
    np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)


def placed(values):
    """A Resident that a call has already taken to the present tier."""
    made = td.resident(values)
    shift(made.ravel(), 0.0)
    return made


@td.kernel
def shift(x: Array[f32], by: f32) -> None:
    for i in range(len(x)):
        x[i] += by


@td.kernel
def saxpy(a: f32, x: Array[f32], y: Array[f32]) -> None:
    for i in range(len(y)):
        y[i] = a * x[i] + y[i]


@td.kernel
def xpby(x: Array[f32], b: f32, y: Array[f32]) -> None:
    for i in range(len(y)):
        y[i] = x[i] + b * y[i]


@td.kernel
def add(a: Array[f32], b: Array[f32], out: Array[f32]) -> None:
    for i in range(len(out)):
        out[i] = a[i] + b[i]


@td.kernel
def add_2d(x: Array2D[f32], y: Array2D[f32]) -> None:
    for i in range(y.shape[0]):
        for j in range(y.shape[1]):
            y[i, j] += x[i, j]


@td.kernel
def gather(values: Array[f32], index: Array[i32], out: Array[f32]) -> None:
    for i in range(len(out)):
        out[i] = values[index[i]]


@td.kernel
def stir(x: Array[i32], by: i32) -> None:
    """Calls of it do not commute."""
    for i in range(len(x)):
        x[i] = 31 * x[i] + by


@td.kernel
def total(x: Array[f32]) -> f32:
    result = 0.0
    for i in range(len(x)):
        result += x[i]
    return result


@td.kernel
def inner(x: Array[f32], y: Array[f32]) -> f32:
    total = 0.0
    for i in range(len(x)):
        total += x[i] * y[i]
    return total


@td.kernel
def norm2(x: Array[f32]) -> f32:
    total = 0.0
    for i in range(len(x)):
        total += x[i] * x[i]
    return total


@td.kernel
def extremes(x: Array[f32]) -> tuple[f32, f32]:
    low, high = x[0], x[0]
    for i in range(len(x)):
        low, high = min(low, x[i]), max(high, x[i])
    return low, high


def failed(n=4):
    """A Resident that a failed call has marked with an `IndexError` from `gather`."""
    out = td.zeros(n)
    gather(td.zeros(2), td.full(n, 7), out)
    return out
