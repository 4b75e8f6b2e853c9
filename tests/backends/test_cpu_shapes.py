"""The CPU tier's forms for short rows, edges and wraps give what plain Python does."""

import numpy as np
import pytest

import treadle as td
from treadle import Array, Array2D, Array3D, f32, i32, reference, u8


def values(*shape, dtype=np.float32):
    return np.random.default_rng(len(shape)).integers(0, 100, shape).astype(dtype)


def assert_as_python(kernel, *arguments):
    copies = [np.copy(each) if isinstance(each, np.ndarray) else each for each in arguments]
    assert kernel(*arguments) == kernel.py_func(*copies)
    for found, expected in zip(arguments, copies, strict=True):
        np.testing.assert_array_equal(found, expected)


@td.kernel
def drift(p: Array2D[f32], v: Array2D[f32]) -> f32:
    total = 0.0
    for i in range(1, len(p)):
        for k in range(p.shape[1]):
            p[i, k] += v[i - 1, k]
            total += v[i, k]
    return total


@td.kernel
def weigh(p: Array2D[f32], v: Array2D[f32]) -> None:
    for i in range(len(p)):
        for k in range(p.shape[1]):
            if v[i, k] > 20.0:
                p[i, k] = v[i, 0] * f32(k) + v[i, -1]


@td.kernel
def centre(p: Array2D[f32], v: Array2D[f32]) -> None:
    for i in range(len(p)):
        total = 0.0
        for k in range(v.shape[1]):
            total += v[i, k]
        for k in range(p.shape[1]):
            p[i, k] = total - v[i, k]


@pytest.mark.parametrize("kernel", [drift, weigh, centre], ids=lambda each: each.py_func.__name__)
def test_one_kernel_serves_rows_of_every_length_in_turn(cpu, kernel):
    for rows, ours, theirs in [(1031, 3, 3), (1031, 3, 4), (1100, 1, 1), (5, 3, 3), (600, 2, 9), (300, 5, 5)]:
        assert_as_python(kernel, values(rows, ours), values(rows, theirs))


def test_pixels_of_three_bytes(cpu):
    @td.kernel
    def swap(image: Array3D[u8], out: Array3D[u8]) -> None:
        for i, j, c in td.grid(*out.shape):
            out[i, j, c] = image[i, j - 1, 2 - c]

    assert_as_python(swap, values(19, 37, 3, dtype=np.uint8), np.zeros((19, 37, 3), np.uint8))


def test_the_earliest_failure_in_short_rows_is_raised(cpu):
    @td.kernel
    def take(x: Array[f32], index: Array2D[i32], out: Array2D[f32]) -> None:
        for i, k in td.grid(*out.shape):
            out[i, k] = x[index[i, k]] + f32(k)

    index = np.zeros((1024, 3), np.int32)
    index[34, 0], index[33, 2] = 71, 72
    with pytest.raises(IndexError, match="72"):
        take(values(4), index, np.zeros((1024, 3), np.float32))


@td.kernel
def wrapped(u: Array2D[f32], out: Array2D[f32], shift: i32) -> None:
    h, w = u.shape
    for i, j in td.grid(h, w):
        out[i, j] = u[i - 1, (j + shift) % w] + u[(i + 1) % h, j - 1] * u[max(i - 1, 0), min(j + 2, w - 1)]


@td.kernel
def padded(u: Array2D[f32], out: Array2D[f32], reach: i32) -> None:
    h, w = u.shape
    for i, j in td.grid(h, w):
        total = 0.0
        for b in range(-reach, reach + 1):
            if 0 <= j - b < w and i != h - 1:
                total += u[i, j - b] + u[i, (j + b) % w]
            elif j + b == 20:
                total -= 1.0
        out[i, j] = total


@pytest.mark.parametrize("kernel", [wrapped, padded], ids=lambda each: each.py_func.__name__)
@pytest.mark.parametrize("number", [-140, -1, 0, 2, 40, 140])
def test_the_interior_agrees_with_the_edges(cpu, kernel, number):
    for shape in [(4, 131), (1, 1), (3, 17)]:
        assert_as_python(kernel, values(*shape), np.zeros(shape, np.float32), number)


def test_a_sum_that_wraps_inside_an_inner_loop_is_no_interior(cpu):
    @td.kernel
    def count(out: Array[i32], start: i32, limit: i32) -> None:
        for j in range(len(out)):
            for b in range(8):
                if j + start + b < limit + 9000:
                    out[j] += 1

    out, top = np.zeros(256, np.int32), 2**31 - 1
    count(out, top - 66, top - 9001)
    sums = (np.arange(256)[:, None] + np.arange(8) + top - 66).astype(np.int32)
    np.testing.assert_array_equal(out, (sums < top - 1).sum(1))


@pytest.mark.parametrize("width", range(2, 11))
@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_whole_rows_are_taken_apart_and_woven_together(cpu, width, dtype):
    @td.jit
    def mirror(x, out):
        for i in range(len(x)):
            first = x[i, 0]
            for k in range(x.shape[1]):
                out[i, k] = x[i, -1 - k] + first

    x = values(531, width, dtype=dtype)
    mirror(x, out := np.zeros_like(x))
    np.testing.assert_array_equal(out, x[:, ::-1] + x[:, :1])


def test_a_short_loop_inside_an_ordered_one_fails_as_in_python(cpu):
    @td.jit
    def gather(p, labels, sums):
        for i in range(len(p)):
            for k in range(p.shape[1]):
                sums[labels[i], k] = sums[labels[i], k] * 0.5 + p[i, k]

    labels = values(500, dtype=np.int32)
    assert_as_python(gather, values(500, 3), labels, np.zeros((100, 3), np.float32))
    labels[[7, 9]] = 171, 172
    with pytest.raises(IndexError, match="171"):
        gather(values(500, 3), labels, np.zeros((100, 3), np.float32))


def test_a_sum_over_short_rows_keeps_its_tree_order(cpu):
    @td.kernel
    def moment(v: Array2D[f32], m: Array[f32]) -> f32:
        total = 0.0
        for i, k in td.grid(*v.shape):
            total += m[i] * v[i, k]
        return total

    v, m = values(777, 3) / f32(7), values(777) / f32(3)
    assert moment(v, m) == reference.sum((v * m[:, None]).ravel())


@td.kernel
def heavy_then_light(x: Array[i32], y: Array[i32], last: Array[i32]) -> i32:
    for i in range(len(x)):
        for k in range(200):
            x[i] = (x[i] * 3 + k) % 1009
    for i in range(1, len(x)):
        y[i] = x[i - 1]
    total = 0
    for i in range(len(x)):
        total += y[i]
    for i in range(len(x)):
        last[i % 2] = x[i]
    return total


@pytest.mark.filterwarnings("ignore::treadle.SequentialWarning")
def test_light_loops_that_follow_a_shared_one_keep_their_meaning(monkeypatch):
    monkeypatch.setenv("TREADLE_NUM_THREADS", "5")
    x = values(3001, dtype=np.int32)
    with td.using(prefer=["cpu"]):
        assert_as_python(heavy_then_light, x, np.zeros_like(x), np.zeros(2, np.int32))
