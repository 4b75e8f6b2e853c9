"""Reductions in tree order, integer scatters, and the sizes at which a loop is dealt out differently."""

import functools
import operator
from typing import TypeVar

import numpy as np
import pytest

import treadle as td
from tests.fuzzing.oracle import tree
from treadle import Array, Array2D, f32, i32, u32

T = TypeVar("T")

SIZES = sorted(
    {(1 << power) + step for power in (0, 1, 2, 3, 4, 6, 8, 10, 12, 14, 16) for step in (-1, 0, 1)}
)
LARGE = [(1 << 19) - 1, 1 << 19, (1 << 19) + 4097, (1 << 20) + 257, 3 * (1 << 20) - 5]


def floats(*shape, dtype=np.float32):
    """Of such different sizes that another order of adding gives other bits."""
    rng = np.random.default_rng(shape)
    return (rng.standard_normal(shape) * 2.0 ** rng.integers(-8, 9, shape)).astype(dtype)


def integers(n, dtype=np.int32):
    return np.random.default_rng(n).integers(0, 1 << 64, n, np.uint64).astype(dtype)


def assert_same_bits(found, expected):
    found, expected = np.asarray(found), np.asarray(expected)
    assert found.dtype == expected.dtype
    np.testing.assert_array_equal(found.view(f"u{found.itemsize}"), expected.view(f"u{found.itemsize}"))


@td.kernel
def total(x: Array[T], start: T) -> T:
    result = start
    for i in range(len(x)):
        result += x[i]
    return result


@td.kernel
def reversed_total(x: Array[f32], start: f32) -> f32:
    result = start
    for i in range(len(x) - 1, -1, -1):
        result += x[i]
    return result


@td.kernel
def squares(x: Array[f32], out: Array[f32]) -> f32:
    result = 0.0
    for i in range(len(x)):
        out[i] = x[i] * x[i]
        result += out[i]
    return result


@pytest.mark.parametrize("sizes", [SIZES[1:], LARGE], ids=["small", "large"])
def test_a_sum_is_in_tree_order_at_every_size(compute_tier, sizes):
    start = np.float32(0.3)
    for n in sizes:
        x, out = floats(n), np.zeros(n + 3, np.float32)
        assert_same_bits(total(x, start), start + tree(x))
        assert_same_bits(reversed_total(x, start), start + tree(x[::-1]))
        assert_same_bits(squares(x, out), tree(x * x))
        assert_same_bits(out, np.concatenate([x * x, np.zeros(3, np.float32)]))


@pytest.mark.parametrize("limits", [{"workgroup_size": 32}, {"workgroup_size": 100}, {"shared_bytes": 64}])
def test_the_workgroups_size_changes_no_bit(compute_gpu, limits):
    with td.using(limits=limits):
        for n in (1, 33, 5000, 140_001):
            assert_same_bits(reversed_total(floats(n), -0.0), tree(floats(n)[::-1]))


def test_vectors_and_f64_are_in_tree_order(compute_tier):
    @td.kernel
    def moments(p: Array[td.vec3], weights: Array[td.f64]):
        centre, high, mass = td.vec3(1.0), td.vec3(-1e30), td.f64(0)
        for i in range(len(p)):
            centre += p[i]
            high = max(high, p[i])
            mass -= weights[i]
        return centre, high, mass

    for n in (1, 255, 1027, 70_001):
        p, weights = floats(n, 3), floats(n, dtype=np.float64)
        for found, expected in zip(moments(p, weights), (1 + tree(p), p.max(0), tree(-weights)), strict=True):
            assert_same_bits(found, expected)


def test_the_identity_is_negative_zero_and_an_empty_loop_changes_nothing(compute_tier):
    for x, start, expected in [
        ([-0.0] * 5, -0.0, -0.0),
        ([-0.0, 0.0], -0.0, 0.0),
        ([], -0.0, -0.0),
        ([], 7, 7),
    ]:
        assert_same_bits(total(np.float32(x), np.float32(start)), np.float32(expected))


def test_an_iteration_gives_its_own_updates_in_order(compute_tier):
    @td.kernel
    def uneven(x: Array2D[f32]):
        result, product = 1e3, 2.0
        for i in range(len(x)):
            if x[i, 0] < 0:
                continue
            for j in range(x.shape[1]):
                result += x[i, j]
            result = result - x[i, 1] + 0.1
            product *= 1 + x[i, 2] * 1e-4
        return result, product

    x = floats(1500, 9)
    own = functools.reduce(operator.add, x.T) - x[:, 1] + np.float32(0.1)
    result, product = uneven(x)
    assert_same_bits(result, 1e3 + tree(np.where(x[:, 0] < 0, np.float32(-0.0), own)))
    assert_same_bits(
        product, 2 * tree(np.where(x[:, 0] < 0, 1, 1 + x[:, 2] * np.float32(1e-4)), operator.mul)
    )


@pytest.mark.parametrize("shape", [(1, 1), (7, 13), (300, 3), (3, 1030), (700, 801)])
def test_a_nest_is_numbered_row_by_row_as_far_as_it_is_parallel(compute_tier, shape):
    @td.kernel
    def nests(x: Array2D[f32], last: Array[f32]):
        h, w = x.shape
        whole, inside, by_rows = -0.0, -0.0, -0.0
        for i in range(h):
            for j in range(w):
                whole += x[i, j]
        for i, j in td.grid(range(1, h), range(0, w, 2)):
            inside += x[i, j]
        for i in range(h):
            for j in range(w):
                by_rows += x[i, j]
                last[i] = x[i, j]
        return whole, inside, by_rows

    x = floats(*shape)
    whole, inside, by_rows = nests(x, np.zeros(len(x), np.float32))
    assert_same_bits(whole, tree(x.ravel()))
    assert_same_bits(inside, tree(np.append(x[1:, ::2], np.float32(-0.0))))
    assert_same_bits(by_rows, tree(np.cumsum(x, 1)[:, -1]))


def test_a_loop_that_runs_in_order_adds_left_to_right(cpu):
    @td.kernel
    def running(x: Array[f32], out: Array[f32]) -> f32:
        result = 0.0
        for i in range(len(x)):
            result += x[i]
            out[i] = result
        return result

    x = floats(3000)
    with pytest.warns(td.SequentialWarning):
        assert_same_bits(running(x, np.empty_like(x)), np.cumsum(x)[-1])


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_every_integer_operator(compute_tier, dtype):
    @td.kernel
    def folds(x: Array[T]):
        plus = times = both = either = differ = low = high = x[0]
        for i in range(1, len(x)):
            plus += x[i]
            times *= x[i] | 1
        for i in range(1, len(x)):
            both &= x[i] | 0x0F0F
            either |= x[i] & 0x0F0F
            differ ^= x[i]
        for i in range(1, len(x)):
            low = min(x[i], low)
            high = max(high, x[i])
        return plus, times, both, either, differ, low, high

    for n in (1, 2, 1025, 70_001):
        x = integers(n, dtype)
        operands = [x, x | 1, x | 0x0F0F, x & 0x0F0F, x, x, x]
        functions = [
            np.add,
            np.multiply,
            np.bitwise_and,
            np.bitwise_or,
            np.bitwise_xor,
            np.minimum,
            np.maximum,
        ]
        expected = [
            f.reduce(v[1:], initial=x[0], dtype=dtype) for f, v in zip(functions, operands, strict=True)
        ]
        assert list(folds(x)) == expected


def test_a_sum_of_64_bit_integers_carries_between_the_halves(compute_tier):
    x = integers(70_001, np.int64)
    assert total(x, x[0]) == x.sum(initial=x[0])


def test_counts_and_truths(compute_tier):
    @td.kernel
    def survey(x: Array[f32], limit: f32):
        count, every, some = 1, True, False
        for i in range(len(x)):
            if x[i] > limit:
                count += 1
            every = every and x[i] > limit
            some = x[i] > limit or some
        return count, every, some

    for n in (0, 1, 300, 100_003):
        x = floats(n)
        for limit in (-1e9, 0.0, 1e9):
            assert survey(x, limit) == (1 + (x > limit).sum(), (x > limit).all(), (x > limit).any())


def test_float_extremes_keep_nan_and_the_first_zero(compute_tier):
    @td.kernel
    def extremes(x: Array[f32]):
        low, high = np.inf, -np.inf
        for i in range(len(x)):
            low, high = min(low, x[i]), max(high, x[i])
        return low, high

    assert extremes(np.float32([-3, -1, -2])) == (-3, -1)
    for first in np.float32([0.0, -0.0]):
        assert_same_bits(extremes(np.float32([first] + [-first] * 5000)), [first, first])
    for position in (0, 1, 1023, 4999):
        x = floats(5000)
        x[position] = np.nan
        assert np.isnan(extremes(x)).all()


@td.kernel
def arg_extremes(x: Array[T], low: T, high: T):
    at_low, at_high = -1, -1
    for i in range(len(x)):
        if x[i] < low:
            low, at_low = x[i], i
        if x[i] > high:
            high = x[i]
            at_high = i
    return low, at_low, high, at_high


@pytest.mark.parametrize("dtype", [np.float32, np.uint32])
def test_the_first_of_equals_wins(compute_tier, dtype):
    for n in (1, 5, 257, 4097, 70_001):
        x = np.random.default_rng(n).integers(1, 400, n).astype(dtype)
        assert arg_extremes(x, dtype(999), dtype(0)) == (x.min(), x.argmin(), x.max(), x.argmax())
        assert arg_extremes(x, x.min(), x.max()) == (x.min(), -1, x.max(), -1)


def test_nan_never_wins_and_is_never_beaten(compute_tier):
    x, inf, nan = np.float32([np.nan, 2, np.nan, 1, 3, np.nan]), np.float32(np.inf), np.float32(np.nan)
    assert arg_extremes(x, inf, -inf) == (1, 3, 3, 4)
    assert arg_extremes(x, nan, nan)[1::2] == (-1, -1)
    assert arg_extremes(np.full(9, inf), inf, -inf) == (inf, -1, inf, 0)


def test_the_closest_pair(compute_tier):
    @td.kernel
    def closest(p: Array[td.ivec2]):
        best, pair = 1 << 30, td.ivec2(-1)
        for i in range(len(p)):
            for j in range(i):
                d = td.dot(p[i] - p[j], p[i] - p[j])
                if d < best:
                    best, pair = d, td.ivec2(i, j)
        return best, pair

    p = np.random.default_rng(0).integers(0, 90, (300, 2), np.int32)
    distances = np.where(np.tri(300, k=-1), ((p[:, None] - p) ** 2).sum(2), 1 << 30)
    best, pair = closest(p)
    assert (best, *pair) == (distances.min(), *divmod(distances.argmin(), 300))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_every_integer_scatter(compute_tier, dtype):
    @td.kernel
    def scatter(
        keys: Array[i32], x: Array[T], a: Array[T], b: Array[T], c: Array2D[T], d: Array[T], e: Array[T]
    ):
        for i in range(len(x)):
            k = keys[i]
            a[k] += x[i]
            a[k // 2] -= 3
            b[k] ^= x[i]
            c[k, 0] |= x[i] & x[i] >> 9 & x[i] >> 18
            d[k] = min(d[k], x[i])
            e[keys[i]] = max(x[i], e[keys[i]])
        for i in range(len(x)):
            c[keys[i], 1] &= x[i] | 0x7FFF

    for n, bins in ((40, 50), (100_003, 50), (30_000, 70_001)):
        keys, x = integers(n + 1)[1:] % (2 * bins) - bins, integers(n, dtype)
        start = integers(bins, dtype)
        found, expected = (
            [start.copy(), start.copy(), np.c_[start, start], start.copy(), start.copy()] for _ in "12"
        )
        scatter(keys, x, *found)
        a, b, c, d, e = expected
        np.add.at(a, keys, x)
        np.subtract.at(a, keys // 2, 3)
        np.bitwise_xor.at(b, keys, x)
        np.bitwise_or.at(c[:, 0], keys, x & x >> 9 & x >> 18)
        np.bitwise_and.at(c[:, 1], keys, x | 0x7FFF)
        np.minimum.at(d, keys, x)
        np.maximum.at(e, keys, x)
        np.testing.assert_equal(found, expected)


def test_scatters_into_vectors_and_local_arrays(compute_tier):
    @td.kernel
    def tally(x: Array[u32], bins: Array[td.uvec2]):
        counts = td.local(i32, 4)
        for i in range(len(x)):
            bins[x[i]] += td.uvec2(1, x[i])
            counts[x[i] % 4] += 1
        return counts[0], counts[3]

    x, bins = np.arange(65536, dtype=np.uint32)[::-1].copy(), np.zeros((65536, 2), np.uint32)
    assert tally(x, bins) == tally(x, bins) == (16384, 16384)
    np.testing.assert_array_equal(bins, 2 * np.c_[np.ones(65536), np.arange(65536)])


def test_later_loops_use_earlier_reductions_on_the_device(compute_tier):
    @td.kernel
    def standardise(x: Array[f32], marks: Array[i32], limit: f32):
        mean, positive = 0.0, 0
        for i in range(len(x)):
            mean += x[i]
            positive += x[i] > 0
        mean /= len(x)
        spread = 0.0
        for i in range(len(x)):
            spread += (x[i] - mean) * (x[i] - mean)
        if spread > limit:
            for i in range(len(x)):
                x[i] = (x[i] - mean) / td.sqrt(spread)
        head = td.vec4(0.0)
        other = td.vec4(1.0)
        for i in range(positive):
            marks[i] = 1
            head += x[i]
            other = max(other, x[i])
        return head, other

    for n, limit in ((3, 0.0), (5001, 0.0), (5001, 1e30)):
        values = floats(n)
        x, marks = td.resident(values), td.zeros(n, i32)
        with td.trace() as report:
            head, other = standardise(x, marks, limit)
        assert report.readbacks == 0
        centred = values - tree(values) / np.float32(n)
        expected, positive = (
            values if limit else centred / np.sqrt(tree(centred * centred)),
            (values > 0).sum(),
        )
        assert_same_bits(x.read(), expected)
        np.testing.assert_array_equal(marks.read(), np.arange(n) < positive)
        assert_same_bits(head.read()[3], tree(np.append(expected[:positive], np.float32(-0.0))))
        assert other.read()[0] == expected[:positive].max(initial=1)


def test_an_element_read_before_a_loop_that_streams_its_array(tier):
    @td.kernel
    def relative(x: Array[f32], k: int, out: Array[f32]):
        first, other = x[0], x[k]
        for i in range(len(x)):
            out[i] = x[i] - first + other

    x, out = floats(1001), np.zeros(1001, np.float32)
    relative(x, 7, out)
    assert_same_bits(out, x - x[0] + x[7])


def test_more_elements_than_one_axis_of_a_dispatch_holds(compute_tier):
    @td.kernel
    def mark(x: Array[i32], size: Array[i32]):
        for i in range(len(x)):
            x[len(x) - 1 - i] += 1
        count, last = 0, -1
        for i in range(size[0]):
            count += x[len(x) - 1 - i]
            last = max(last, i)
        for i in range(count):
            x[len(x) - 1 - i] += i
        return count, last

    n = 65535 * 256 + 1
    x = np.zeros(n, np.int32)
    assert mark(x, np.int32([n])) == (n, n - 1)
    assert (x == np.arange(n, 0, -1, np.int32)).all()


@td.kernel
def differences(x: Array2D[f32], out: Array2D[f32]):
    for i, j in td.grid(range(1, x.shape[0]), range(1, x.shape[1])):
        out[i, j] += x[i, j] - x[i - 1, j - 1]


@pytest.mark.parametrize("shape", [(2, 2), (3, 300_001), (1027, 513), (2050, 258), (2100, 256), (270_002, 3)])
def test_every_element_of_a_large_grid_is_visited_once(tier, shape):
    x, out, expected = floats(*shape), np.ones(shape, np.float32), np.ones(shape, np.float32)
    differences(x, out)
    expected[1:, 1:] += x[1:, 1:] - x[:-1, :-1]
    assert_same_bits(out, expected)


@pytest.mark.parametrize("sizes", [SIZES, LARGE[:3]], ids=["small", "large"])
def test_wide_accesses_leave_the_rest_of_an_array_alone(compute_tier, sizes):
    @td.kernel
    def paint(n: int, x: Array[f32], small: Array[td.u8], flags: Array[bool], points: Array[td.vec3]):
        for i in range(n):
            small[i] = td.u8(i)
            if x[i] > 0:
                flags[i] = not flags[i]
            points[i].y = x[i]

    for n in sizes:
        x = floats(n + 7)
        small, flags, points = (
            np.full(n + 7, 9, np.uint8),
            np.arange(n + 7) % 3 == 0,
            np.ones((n + 7, 3), np.float32),
        )
        expected = [small.copy(), flags.copy(), points.copy()]
        expected[0][:n] = np.arange(n)
        expected[1][:n] ^= x[:n] > 0
        expected[2][:n, 1] = x[:n]
        paint(n, x, small, flags, points)
        np.testing.assert_equal([small, flags, points], expected)


def test_a_quotient_of_reductions_is_computed_once_before_the_loop_that_uses_it(webgpu):
    @td.kernel
    def normalise(x: Array[f32]) -> None:
        total = 0.0
        for i in range(len(x)):
            total += x[i]
        for i in range(len(x)):
            x[i] *= 3.0 / total

    x = np.arange(300, dtype=f32)
    normalise(scaled := x.copy())
    np.testing.assert_array_equal(scaled, x * (f32(3) / x.sum()))
    *_, folding, scaling = normalise.source("webgpu", x).split("@compute")
    assert " / " in folding and " / " not in scaling
