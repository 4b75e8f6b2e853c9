"""Weak numbers: 32 bits by default, and 64 from their sources on wherever they reach a 64-bit type."""

import math

import numpy as np
import pytest

import treadle as td
from tests.oracle import agrees, assert_same, floats
from treadle import Array, f32, f64, i32, i64, u8, u32, u64

N = 100_000
INDICES = np.arange(N)


def tabulated(function, dtype, *arrays, n=N):
    """`function(i, *elements)` for each index."""
    first, second = (*arrays, np.zeros(n, i32), np.zeros(n, i32))[:2]
    count, left, right = len(arrays), first.dtype, second.dtype

    @td.kernel
    def table(x: Array[left], y: Array[right], out: Array[dtype]) -> None:
        for i in range(len(out)):
            out[i] = function(i, *(x[i], y[i])[:count])

    out = np.zeros(len(first), dtype)
    table(first, second, out)
    return out


def in_python(function, dtype, *arrays, n=N):
    columns = [range(len(arrays[0]) if arrays else n), *(array.tolist() for array in arrays)]
    return np.array([function(*row) for row in zip(*columns, strict=True)], dtype)


def test_a_series_of_weak_terms_is_summed_in_the_width_of_its_result(compute_tier):
    @td.kernel
    def basel(n: i32) -> f64:
        s = 0.0
        for i in range(1, n + 1):
            s += 1.0 / (i * i)
        return s

    assert math.isclose(basel(N), math.fsum(1.0 / (i * i) for i in range(1, N + 1)), rel_tol=1e-15)


def _through_locals(i):
    square = i * i
    if i % 3:
        square += i * 100_000
    for _ in range(2):
        square *= 3
    return square


def _through_returns(i):
    if i % 2:
        return i * i, 0.1 * i
    return -i * i, 0.3


def _through_a_list(i):
    powers = [1, i, 0]
    powers[2] = powers[1] * i
    powers[i % 3] += 1
    return powers[2] + [i * i, 1][i % 2]


def _from_bounds(i):
    total = 0
    for j in range(i * i, i * i + 2):
        total += j
    return total


INTEGER_FORMS = [
    lambda i: i * i,
    lambda i: i * i * i // 7 % 10**12,
    lambda i: max(i * i, 5) if i % 2 else -abs(i * i),
    lambda i: i**3 - (i << 30 >> 3),
    lambda i: int(i * 123456.789) + round(i * 1e7 / 3) + math.floor(i * i / 7),
    lambda i: (i * 6364136223 + 2**40) >> 3,
    lambda i: _through_returns(i)[0],
    lambda i: sum((i * i, i, 1)) + len(range(i * i)),
    _through_locals,
    _through_a_list,
    _from_bounds,
]


@pytest.mark.parametrize("function", INTEGER_FORMS)
def test_a_weak_integer_that_reaches_i64_is_pythons(compute_tier, function):
    assert_same(tabulated(function, i64), in_python(function, i64))


@pytest.mark.parametrize(
    "function",
    [
        lambda i, x: x / math.sqrt(i + 1),
        lambda i, x: x * (i / N),
        lambda i, x: x + 1.0 / (i * i + 1),
        lambda i, x: x * float(i * i) - 0.1 * i,
        lambda i, x: x * _through_returns(i)[1],
        lambda i, x: x * (0.1 if i % 2 else i / 3),
        lambda i, x: float(x) * 0.1 + i * 1e300,
        lambda i, x: x - int(x * 1e12) * 0.1 + (i * 0.1) % 0.7,
    ],
)
def test_a_weak_float_that_reaches_f64_is_pythons(compute_tier, function):
    x = floats(N, dtype=f64)
    assert_same(tabulated(function, f64, x), in_python(function, f64, x))


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda i, k: k / 7, f64),
        (lambda i, k: math.sqrt(k) + 0.1 * k, f64),
        (lambda i, k: (1 << k) + 2**k + (i * i >> k), i64),
        (lambda i, k: int(k) * 2**30 * 4, i64),
        (lambda i, k: (1 << k) - 1 + i, u64),
    ],
)
def test_typed_integers_lend_no_width_to_a_quotient_or_as_a_count(compute_tier, function, dtype):
    k = (INDICES % 61).astype(i32)
    assert_same(tabulated(function, dtype, k), in_python(function, dtype, k))


def test_float_of_an_f32_is_weak(compute_tier):
    x = floats(100)
    assert_same(tabulated(lambda i, x: float(x) * 0.1, f64, x), x.astype(f64) * 0.1)
    assert_same(tabulated(lambda i, x: int(x * 1e10), i64, x), (x * 1e10).astype(i64))


def test_reaching_stops_at_a_typed_operand_and_at_a_cast(compute_tier):
    k, x, small = np.full(N, 3, i32), floats(N), INDICES.astype(i32)
    assert_same(tabulated(lambda i, k: i * i * k, i64, k), (small * small * k).astype(i64))
    assert_same(tabulated(lambda i: i32(i * i), i64), (small * small).astype(i64))
    assert_same(tabulated(lambda i, x: i * 0.1 * x, f64, x), (INDICES.astype(f32) * f32(0.1) * x).astype(f64))
    assert_same(tabulated(lambda i: f32(i * 0.1), f64), (INDICES.astype(f32) * f32(0.1)).astype(f64))
    assert_same(tabulated(lambda i: u32(i) * u32(i), u64), (small * small).view(u32).astype(u64))


def test_each_use_has_its_own_width(compute_tier):
    @td.kernel
    def both(dt: float, narrow: Array[f32], wide: Array[f64], low: Array[i32], all_of: Array[i64]) -> None:
        for i in range(len(wide)):
            t, square = i * dt + 0.3, i * i // 3
            narrow[i], wide[i], low[i], all_of[i] = t, t, square, square

    narrow, wide, low, all_of = (np.zeros(N, dtype) for dtype in (f32, f64, i32, i64))
    both(0.1, narrow, wide, low, all_of)
    assert_same(narrow, INDICES.astype(f32) * f32(0.1) + f32(0.3))
    assert_same(wide, INDICES * 0.1 + 0.3)
    assert_same(low, INDICES.astype(i32) ** 2 // 3)
    assert_same(all_of, INDICES**2 // 3)


def test_a_condition_and_an_index_follow_the_64_bit_computation_that_they_belong_to(compute_tier):
    @td.kernel
    def steps(out: Array[f64]) -> None:
        for i in range(len(out)):
            t = 0.0
            while t < 1.0:
                t += 0.1
            out[i] = t

    @td.kernel
    def interpolate(table: Array[f64], out: Array[f64]) -> None:
        for i in range(len(out)):
            t = i * 0.7
            k = int(t)
            out[i] = table[k] * (1 - (t - k)) + table[k + 1] * (t - k)

    agrees(steps, np.zeros(3))
    agrees(interpolate, floats(1000, dtype=f64), np.zeros(1000))


TO_FLOAT = [
    lambda i: i * i,
    lambda i: -i * i * i,
    lambda i: (i * 1103515245 + 12345) % 2147483647,
    lambda i: (i * i * i - 10**14) // (i * i + 1),
    lambda i: (i * i * 1000) % (-i * i - 7),
    lambda i: min(i * i, 3 * 10**9) ^ (i << i % 33) >> i % 40,
    _through_locals,
    _through_a_list,
]


@pytest.mark.parametrize("function", TO_FLOAT)
def test_a_weak_integer_that_becomes_a_float_has_64_bits_on_every_tier(webgl2, function):
    expected = in_python(function, i64).astype(f32)
    for tier, limits in (("webgl2", {}), ("webgpu", {"i64": False, "f64": False}), ("cpu", {})):
        with td.using(prefer=[tier], limits=limits):
            assert_same(tabulated(function, f32), expected)


def test_a_weak_float_stays_f32_inside_an_integer_that_becomes_an_f32(webgl2):
    whole = (INDICES.astype(f32) * f32(1e5)).astype(i64)
    assert_same(tabulated(lambda i: int(i * 1e5) + 1, f32), (whole + 1).astype(f32))


@td.kernel
def total_of(x: Array[i32]) -> i64:
    s = 0
    for i in range(len(x)):
        s += x[i]
    return s


@td.kernel
def mean_of(x: Array[u8]) -> f32:
    s = 0
    for i in range(len(x)):
        s = s + x[i]
    return s / len(x)


def test_a_counter_is_weak(compute_tier):
    assert total_of(np.full(4, 2**30, i32)) == 2**32
    assert mean_of(np.full(9_000_000, 255, u8)) == 255


def test_a_counter_needs_no_64_bit_device(compute_gpu):
    with td.using(limits={"i64": False, "f64": False}):
        assert mean_of(np.full(9_000_000, 255, u8)) == 255


def test_a_local_that_is_no_counter_wraps(cpu):
    def mixed(x):
        h = 0
        for v in x:
            h += v
            h *= 31
        return h

    def from_an_element(x):
        s = x[0]
        for v in x:
            s += v
        return s

    x = np.full(4, 2**30 + 1, i32)
    for function in (mixed, from_an_element):

        @td.kernel
        def wide(x: Array[i32], out: Array[i64]) -> None:
            for i in range(len(out)):
                out[i] = function(x)

        with np.errstate(over="ignore"):
            agrees(wide, x, np.zeros(1, i64))


def test_int_and_float_keep_64_bits_until_32_are_asked_for(compute_tier):
    t, k = np.array([1.7e12, -1.7e12, 2.5, math.nan]), np.array([2**40 + 1, -5, 7, 0])
    assert tabulated(lambda i, t: int(t), i64, t).tolist() == [1_700_000_000_000, -1_700_000_000_000, 2, 0]
    assert tabulated(lambda i, t: int(t), i32, t).tolist() == [2**31 - 1, -(2**31), 2, 0]
    assert tabulated(lambda i, t: round(t), i32, t).tolist() == [2**31 - 1, -(2**31), 2, 0]
    assert tabulated(lambda i, t: int(t) // 1000, i32, t).tolist() == [1_700_000_000, -1_700_000_000, 0, 0]
    assert tabulated(lambda i, k: int(k) // 1024 + i, i32, k).tolist() == [2**30, 0, 2, 3]
    assert tabulated(lambda i, k: float(k) - 2**40, f32, k)[0] == 1
    big = np.array([2**64 - 3, 5], u64)
    assert tabulated(lambda i, k: int(k) % 1000, i32, big).tolist() == [(2**64 - 3) % 1000, 5]
    assert tabulated(lambda i, k: int(k) - 7 < 0, bool, big)[1]


def test_a_hash_of_converted_floats_still_wraps(compute_tier):
    x = np.arange(100.0) * 7.5
    assert_same(
        tabulated(lambda i, x: int(x) * 73856093 ^ i, i32, x),
        x.astype(i32) * 73856093 ^ np.arange(100, dtype=i32),
    )


def test_a_negative_weak_integer_is_below_every_u64(compute_tier):
    k = np.full(6, 1, u64)
    assert tabulated(lambda i, k: i - 3 < k, bool, k).tolist() == [True] * 4 + [False] * 2


@td.kernel
def scale(dt: float, x: Array[f64]) -> None:
    for i in range(len(x)):
        x[i] *= dt


@pytest.mark.parametrize("given", [0.1, np.float64(0.1), 1e300, 3, np.float32(0.1)])
def test_a_float_parameter_is_unrounded(compute_tier, given):
    for make in (lambda value: value, lambda value: td.scalar(value, np.asarray(value).dtype)):
        x = td.resident(np.ones(3))
        for _ in range(2):
            x.fill(1.0)
            scale(make(given), x)
            assert x.read().tolist() == [float(given)] * 3


def test_parameters_that_stay_in_32_bits_need_no_64_bit_device(webgl2):
    @td.kernel
    def ramp(dt: float, first: int, x: Array[f32]) -> None:
        for i in range(len(x)):
            x[i] = (first + i) * dt

    x = np.zeros(5, f32)
    for tier, dt, first in (("webgl2", 0.1, 3), ("cpu", td.scalar(0.1, f64), td.scalar(3, i64))):
        with td.using(prefer=[tier]):
            ramp(dt, first, x)
        assert_same(x, np.arange(3, 8, dtype=f32) * f32(0.1))
    with pytest.raises(OverflowError, match=r"`dt`.*does not fit f32"):
        ramp(1e300, 0, x)


def test_an_int_parameter_may_be_large_where_nothing_cuts_it(compute_tier):
    @td.kernel
    def offset(base: int, x: Array[i64]) -> None:
        for i in range(len(x)):
            x[i] = base + i if base > 0 else base * base

    @td.kernel
    def cut(base: int, x: Array[i64], y: Array[i32]) -> None:
        x[0], y[0] = base, base

    for base in (5, 2**40, -100_000, 7, 2**41):
        agrees(offset, base, np.zeros(3, i64))
    with pytest.raises(OverflowError, match=r"`base`.*does not fit i32"):
        cut(2**40, np.zeros(1, i64), np.zeros(1, i32))


def test_annotations_of_locals_and_helpers_give_no_width(compute_tier):
    def halve(value: float) -> float:
        return value / 2

    @td.kernel
    def annotated(x: Array[f64], out: Array[f64]) -> None:
        for i in range(len(x)):
            total: float = 0.1
            count: int = 100_000
            total += x[i]
            out[i] = total + halve(count * count + i)

    agrees(annotated, floats(5, dtype=f64), np.zeros(5))


def test_a_number_in_args_is_weak(compute_tier):
    table = np.array([0.1, 0.100000001])
    for compact in (td.compact, td.reference.compact):
        kept = compact(np.arange(2, dtype=i32), lambda k, table, low: table[k] > low, args=(table, 0.1))
        assert kept.tolist() == [1]


def test_small_ranges_cost_no_64_bit_arithmetic():
    @td.kernel
    def picture(x: Array[f32], out: td.Array2D[f32], most: int) -> None:
        h, w = out.shape
        for i, j in td.grid(h, w):
            steps, inside = 0, 0
            while steps < most and x[j] * steps < 4:
                steps += 1
            for k in range(1, w - 1):
                inside += x[k] > 0
            cell = min(max(int(x[j]), 0), w - 1)
            out[i, j] = (i * w + j) / (h * w) + (j - w // 2) * 0.5 + steps / most + inside / w + cell

    assert "i64" not in picture.source("webgpu", floats(300), np.zeros((200, 300), f32), 50)


@pytest.mark.parametrize("n", [1, 5, 1000])
def test_reductions_of_weak_integers_stay_parallel_whatever_the_ranges(compute_tier, n):
    @td.kernel
    def folded(x: Array[f32]) -> tuple[i64, i64, i64, i64, i64]:
        total, least, best, where, mask = 1, 10**6, 10**6, 0, 2**40 - 1
        for i in range(len(x)):
            total += i * int(x[i])
            least = min(least, abs(int(x[i])) * i)
            if (i - 3) * (i - 3) * 10**5 < best:
                best, where = (i - 3) * (i - 3) * 10**5, i * i
            mask &= i | 64
        return total, least, best, where, mask

    agrees(folded, floats(n))


def _cell(i, n):
    return int(i / n * 300)


def test_a_rounded_weak_float_is_one_number_for_all_its_uses(compute_tier):
    @td.kernel
    def wrapped(table: Array[f64], n: i32, h: float, cells: Array[i32], out: Array[f64]) -> None:
        for i in range(len(out)):
            p = i * h
            cells[i] = k = math.floor(p)
            out[i] = table[k % n] + (p - k)

    @td.kernel
    def written_twice(table: Array[f64], out: Array[f64]) -> None:
        for i in range(len(out)):
            out[i] = table[_cell(i, len(out))] + (i / len(out) * 300 - _cell(i, len(out)))

    table = floats(1000, dtype=f64)
    agrees(wrapped, table, 1000, 0.7, np.zeros(1000, i32), np.zeros(1000))
    agrees(written_twice, table, np.zeros(1000))


def test_a_wide_use_of_a_parameter_leaves_other_loops_narrow(compute_tier):
    @td.kernel
    def two_loops(h: float, wide: Array[f64], cells: Array[i32]) -> None:
        for i in range(len(wide)):
            wide[i] = h if h > 0 else -1.0
        for i in range(len(cells)):
            cells[i] = int(i * h)

    wide, cells = np.zeros(1), np.zeros(1000, i32)
    two_loops(0.7, wide, cells)
    assert_same(cells, (np.arange(1000, dtype=f32) * f32(0.7)).astype(i32))
    two_loops(1e-50, wide, cells)
    assert wide[0] == 1e-50


def test_writing_an_expression_twice_is_like_naming_it(compute_tier):
    @td.kernel
    def thirds(x: Array[i32]) -> tuple[i64, i64]:
        total = 0
        count: int = 0
        for i in range(len(x)):
            count += x[i]
            if i * i % 3 == 0:
                total += i * i
        return total, count

    assert thirds(np.full(N, 2**30, i32)) == (sum(i * i for i in range(0, N, 3)), N * 2**30)


def test_comparing_a_weak_integer_with_a_float_needs_no_f64(webgl2):
    assert_same(tabulated(lambda i: i * i + 1 > 5e9, i32), (INDICES**2 + 1 > 5e9).astype(i32))


@pytest.mark.parametrize("dtype", [i64, u64])
def test_the_low_word_of_a_large_float(compute_tier, dtype):
    x = np.array([9.223371487098962e18, 2.0**32 + 512, 5], f32)
    assert_same(tabulated(lambda i, x: i32(dtype(x)), i32, x), x.astype(dtype).astype(i32))


@pytest.mark.parametrize("dtype", [f32, f64])
def test_floats_reach_both_halves_of_u64(compute_tier, dtype):
    edges = np.array([2.0**32, 2.0**63, 2.0**64], dtype)
    x = np.concatenate([edges, np.nextafter(edges, dtype(0)), np.nextafter(edges, dtype(np.inf)), -edges])
    expected = np.array([min(max(int(each), 0), 2**64 - 1) for each in x], u64)
    assert_same(tabulated(lambda i, x: u64(x), u64, x), expected)
