"""All-pairs loops, which a GPU runs in blocks through shared memory, against NumPy in the same order."""

import numpy as np
import pytest

import treadle as td
from treadle import Array, Array2D, Array3D, f32, f64, i32, vec2
from treadle.backends.gpu import blockings


def operands(m, n, k, dtype=np.float32):
    random = np.random.default_rng(m + n + k)
    return random.normal(size=(m, k)).astype(dtype), random.normal(size=(k, n)).astype(dtype)


def in_order(a, b, term=np.multiply, first=0):
    total = np.zeros((len(a), b.shape[1]), a.dtype) + first
    for k in range(len(b)):
        total = total + term(a[:, k, None], b[k])
    return total


def is_blocked(kernel, *args):
    return "workgroupBarrier" in kernel.source("webgpu", *args)


@td.kernel
def distances(a: Array2D[f32], b: Array2D[f32], out: Array2D[f32]) -> None:
    for i in range(len(a)):
        for j in range(len(b)):
            total = 0.0
            for k in range(a.shape[1]):
                total += (a[i, k] - b[j, k]) ** 2
            out[i, j] = np.sqrt(total)


@pytest.mark.parametrize(("m", "n", "k"), [(70, 45, 16), (33, 100, 75), (1, 300, 130), (1000, 900, 9)])
def test_distances(compute_tier, m, n, k):
    a, b = operands(m, n, k)
    distances(*(args := (a, b.T.copy(), out := np.zeros((m, n), np.float32))))
    assert out.tobytes() == np.sqrt(in_order(a, b, lambda x, y: (x - y) ** 2)).tobytes()
    assert compute_tier != "webgpu" or is_blocked(distances, *args)


@pytest.mark.parametrize("shape", blockings._SHAPES[1:5])
def test_every_shape_of_block(compute_tier, monkeypatch, shape):
    monkeypatch.setattr(blockings, "_SHAPES", [(min(shape[0], 64), *shape[1:-1], 0)])
    m, n, k = 150, 131, 41 + shape[0] + shape[2]

    @td.kernel
    def product(a: Array2D[f32], b: Array2D[f32], out: Array2D[f32]) -> None:
        for i, j in td.grid(m, n):
            for at in range(k):
                out[i, j] += a[i, at] * b[at, j]

    product(*(args := (*operands(m, n, k), out := np.ones((m, n), np.float32))))
    assert out.tobytes() == in_order(*operands(m, n, k), first=1).tobytes()
    assert compute_tier != "webgpu" or is_blocked(product, *args)


@td.kernel
def triangle(a: Array3D[f64], b: Array3D[f64], out: Array3D[f64], at: Array3D[i32]) -> None:
    for z, i, j in td.grid(*out.shape):
        if i < a.shape[1] and j <= i:
            out[z, i, j], best, where = 5.0, 9.0, -1
            for k in range(a.shape[2] - 1, 0, -2):
                term = a[z, i, k] * b[z, k, j]
                out[z, i, j] += term
                if term < best:
                    best, where = term, k
            at[z, i, j] = where


def test_conditions_steps_and_several_results(compute_tier):
    a, b = operands(40, 50, 38, np.float64)
    args = np.stack([a, -a]), np.stack([b, b]), np.zeros((2, 60, 50)), np.zeros((2, 60, 50), np.int32)
    expected = [each.copy() for each in args]
    triangle.py_func(*expected)
    triangle(*args)
    assert [x.tobytes() for x in args] == [x.tobytes() for x in expected]
    assert compute_tier != "webgpu" or is_blocked(triangle, *args)


@td.kernel
def looked_up(rows: Array[i32], a: Array2D[vec2], b: Array2D[f32], out: Array2D[f32]) -> None:
    for i, j in td.grid(*out.shape):
        total = b[0, rows[i]]
        for k in range(len(b)):
            total += a[i, k].x * b[k, j] - a[i, k].y
        for k in range(len(b)):
            total *= 1.0 if a[i, k].x < b[k, j] else -1.0
        out[i, j] = total


def test_a_check_before_the_loop_still_fails(compute_tier):
    a, b = operands(40, 50, 20)
    args = np.arange(40, dtype=np.int32), np.stack([a, a * a], 2), b, np.zeros((40, 50), np.float32)
    looked_up(*args)
    total = b[0, :40, None]
    for k in range(20):
        total = total + (a[:, k, None] * b[k] - (a * a)[:, k, None])
    assert args[3].tobytes() == (total * np.where(a[:, :, None] < b, 1, -1).prod(1)).astype("f").tobytes()
    args[0][[33, 37]] = 1 << 28, 77
    with pytest.raises(IndexError, match=str(1 << 28)):
        looked_up(*args)
