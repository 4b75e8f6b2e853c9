"""Generators are inlined, and mean what they do in Python."""

import numpy as np
import pytest

import treadle as td
from treadle import Array, Array2D, f32, f64, i32, vec2

RNG = np.random.default_rng(0)


def around(i, n):
    """Yields from straight code, from a loop and under a condition, and ends early."""
    yield i
    for j in range(max(i - 2, 0), n):
        if j > i + 2:
            return
        if j != i:
            yield j
        if j % 3 == 0:
            yield 0


def twice(items):
    for item in items:
        yield from (item, item + 1)


def chained(i, n):
    yield from around(i, n)
    yield from range(i % 3)


def first_above(x, i, limit):
    for j in around(i, len(x)):
        for k in around(j, len(x)):
            if x[k] > limit:
                return k
    return -1


@td.kernel
def jumps(x: Array[i32], out: Array2D[i32]):
    for i in td.parallel(len(x)):
        total, last = 0, -1
        for j in chained(i, len(x)):
            if x[j] % 4 == 0:
                continue
            total = total * 3 + x[j]
            if x[j] % 7 == 0:
                break
            last = j
        else:
            total = -total
        out[i, 0], out[i, 1], out[i, 2] = total, last, first_above(x, i, 90)
        for place, j in enumerate(twice(around(i, len(x))), 1):
            out[i, 3] += place * j


@td.kernel
def builtins(x: Array[i32], out: Array2D[i32]):
    for i in td.parallel(len(x)):
        j = i + 1
        out[i, 0] = sum(x[j] * k for j in around(i, len(x)) if j % 2 for k in range(j % 4)) + j
        out[i, 1] = min(x[j] for j in around(i, len(x))) + 1000 * max(around(i, len(x)))
        out[i, 2] = max((x[j] for j in range(i % 3) if x[j] > 20), default=-5) + sum(around(i, 9), 7)
        out[i, 3] = any(x[j] > 95 for j in around(i, len(x))) + 2 * all(x[j] for j in around(i, len(x)))


@pytest.mark.parametrize("kernel", [jumps, builtins])
def test_loops_and_builtins_take_generators(kernel, compute_tier):
    x, ours, theirs = RNG.integers(0, 100, 200, np.int32), *np.zeros((2, 200, 4), np.int32)
    kernel(x, ours)
    kernel.py_func(x, theirs)
    np.testing.assert_array_equal(ours, theirs)


def evens(n):
    for i in range(n):
        if i % 2 == 0:
            yield i


def test_an_outermost_generator_is_as_parallel_as_its_loop(compute_tier):
    @td.kernel
    def totals(x: Array[f32], out: Array[f32]):
        for i in evens(len(x)):
            if x[i] < 0:
                continue
            out[i] = 2 * x[i]
        return (
            sum(x[i] for i in range(len(x))),
            max(x[i] for i in evens(len(x))),
            sum(vec2(x[i], 1.0) for i in range(len(x))).y,
            any(x[i] * x[j] > 9 for i in range(len(x)) if x[i] > 0 for j in range(i)),
            all(x[i + 1] > 0 for i in range(len(x))),
        )

    x, out = RNG.standard_normal(3000, np.float32), np.zeros(3000, np.float32)
    assert totals(x, out) == (td.sum(x), x[::2].max(), 3000, np.sort(x)[-2:].prod() > 9, False)
    np.testing.assert_array_equal(out[::2], 2 * np.maximum(x[::2], 0))
    assert not out[1::2].any()


def test_a_generator_costs_what_its_loops_do(cpu):
    @td.kernel
    def inlined(x: Array[f32], out: Array[f32]):
        for i in range(len(out)):
            total = 0.0
            for j in evens(len(x)):
                total += x[j] * i
            out[i] = total

    @td.kernel
    def written(x: Array[f32], out: Array[f32]):
        for i in range(len(out)):
            total = 0.0
            for j in range(len(x)):
                if j % 2 == 0:
                    total += x[j] * i
            out[i] = total

    assert inlined.source("cpu") == written.source("cpu")


def test_extremes_keep_wide_numbers_and_refuse_nothing(compute_tier):
    @td.kernel
    def extremes(x: Array[f64], n: int) -> tuple[f64, td.i64]:
        return min(x[i] for i in range(n)), min((i + 1) * 5_000_000_000 for i in range(n))

    assert extremes(np.array([1e300, 1e200]), 2) == (1e200, 5_000_000_000)
    with pytest.raises(ValueError, match="gives nothing"):
        extremes(np.ones(2), 0)


def test_numpy_code_has_generators_too(cpu):
    def rows(a):
        for row in a:
            yield row - row.mean()

    def spread(a):
        return (
            sum(np.abs(row).max() for row in rows(a)),
            max(a[i, i] for i in range(3)),
            sum(rows(a), a[0] * 0),
        )

    a = RNG.random((3, 50))
    for ours, theirs in zip(td.jit(spread)(a), spread(a), strict=True):
        np.testing.assert_allclose(ours, theirs, strict=True)


def used_twice(x: Array[f32]) -> f32:
    items = evens(len(x))
    return sum(items) + sum(items)


def used_in_a_loop(x: Array[f32]):
    items = evens(len(x))
    for i in range(len(x)):
        x[i] = sum(items)


def yields_itself(x: Array[f32]):
    yield x[0]


def receives(x: Array[f32]) -> f32:
    def echo():
        got = yield 1
        yield got

    return sum(echo())


def keyed(x: Array[f32]) -> i32:
    return min(evens(len(x)), key=lambda i: x[i])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (used_twice, "used already"),
        (used_in_a_loop, "used already"),
        (yields_itself, "only a helper"),
        (receives, "value of a `yield`"),
        (keyed, "`key`"),
    ],
)
def test_what_cannot_be_inlined_is_refused(function, message, cpu):
    with pytest.raises(td.CompileError, match=message):
        td.kernel(function)(np.ones(4, np.float32))
