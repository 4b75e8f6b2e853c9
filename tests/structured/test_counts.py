"""Counts size later work on the device, with no readback."""

import numpy as np
import pytest

import treadle as td
from tests.conftest import COMPUTE_GPUS
from treadle import Array, Array2D, f32, i32
from treadle.structured.counts import Counted, counted_like, parts


@td.kernel
def fill(n: i32, items: td.AppendList[i32]) -> None:
    items.reset()
    for i in td.unordered(n):
        items.append(i)


@td.kernel
def stamp(n: td.Count, out: Array[i32]) -> None:
    for i in range(n):
        out[i] += 1


@td.kernel
def visit(items: td.AppendList[i32], out: Array[i32]) -> None:
    for i in range(items.count):
        out[items[i]] += 1


@td.kernel
def total(values: Array[f32]) -> f32:
    found = 0.0
    for value in values:
        found += value
    return found


def counted(values, count):
    return Counted(td.resident(values), td.resident([count]))


def tree(v):
    while len(v) > 1:
        even = len(v) & ~1
        v = np.concatenate([v[0:even:2] + v[1:even:2], v[even:]])
    return v[0] if len(v) else 0


@pytest.mark.parametrize("n", [0, 1, 3, 255, 256, 257, 1024, 1025, 4999, 5000, 7000])
def test_a_count_bounds_later_loops_without_a_readback(compute_tier, n):
    items, outs = td.append_list(i32, 5000), [td.zeros(7000, i32) for _ in range(2)]
    with td.trace() as report:
        fill(n, items)
        stamp(items.count, outs[0])
        visit(items, outs[1])
    assert report.readbacks == 0
    assert [group.indirect for group in report.groups] == [False, *[compute_tier in COMPUTE_GPUS] * 2]
    np.testing.assert_array_equal(outs[0].read(), np.arange(7000) < min(n, 5000))
    assert outs[1].read().sum() == min(n, 5000) and outs[1].read().max() <= 1


def test_a_count_past_65535_workgroups(compute_tier):
    @td.kernel
    def touch(n: td.Count, out: Array[td.u8]) -> i32:
        seen = 0
        for i in range(n):
            for _ in range(1 + i // n):
                seen += 1
            if i >= n - 2:
                out[i - n + 2] = td.u8(1)
        return seen

    n = 65_535 * 256 + 1
    out = td.zeros(2, td.u8)
    with td.using(prefer=[compute_tier]), td.trace() as report:
        seen = touch(Counted(td.zeros(n + 999, i32), td.resident([n])).count, out)
    assert (int(seen), list(out.read()), report.readbacks) == (n, [1, 1], 0)


@pytest.mark.parametrize("count", [0, 1, 5, 4097, 600_001, 1 << 20])
def test_a_counted_reduction_is_in_tree_order(compute_tier, count):
    values = np.random.default_rng(count).normal(size=1 << 20).astype(np.float32)
    assert float(total(counted(values, count))) == tree(values[:count])


def test_a_count_is_live_and_its_arithmetic_is_a_snapshot(compute_tier):
    items = td.append_list(i32, 10)
    count = items.count
    fill(4, items)
    with td.trace() as report:
        made = [count + 1, 2 * count, count // 3, count > 3, count == count, -count, count / 8, 9 - count]
        made += [td.minimum(count, 2), td.scalar(count), td.scalar(1.5) * count, td.where(count, 1, 0)]
    fill(50, items)
    assert report.readbacks == 0 and all(isinstance(each, td.Scalar) for each in made)
    assert [each.read() for each in made] == [5, 8, 1, True, True, -4, 0.5, 5, 2, 4, 6.0, 1]
    assert isinstance(count, td.Count) and (count.read(), int(count), count.maximum) == (10, 10, 10)


def test_a_count_passes_for_a_number(compute_tier):
    items, other = td.append_list(i32, 10), td.append_list(i32, 10)
    fill(3, items)
    fill(items.count, other)
    assert sorted(other.read()) == [0, 1, 2]


def test_a_loop_reads_its_bound_once(compute_tier):
    @td.kernel
    def grow(n: td.Count, items: td.AppendList[i32]) -> tuple[i32, i32]:
        for _ in td.unordered(items.count):
            items.append(-1)
        for _ in td.unordered(n):
            items.append(-2)
        return n, n.maximum

    items = td.append_list(i32, 5000)
    fill(700, items)
    assert [int(each) for each in grow(items.count, items)] == [2800, 5000]
    assert [(items.read() == value).sum() for value in (-1, -2)] == [700, 1400]


def test_one_kernel_fills_a_list_and_then_loops_over_it(compute_tier):
    @td.kernel
    def sum_multiples(n: i32, items: td.AppendList[i32]) -> i32:
        items.reset()
        for i in td.unordered(n):
            if i % 3 == 0:
                items.append(i)
        found = 0
        for item in items:
            found += item
        return found

    items = td.append_list(i32, 1000)
    assert [int(sum_multiples(n, items)) for n in (1000, 0, 4)] == [sum(range(0, 1000, 3)), 0, 3]


def test_counts_as_axes_of_a_grid_and_of_a_nest(compute_tier):
    @td.kernel
    def cross(rows: td.Count, columns: td.Count, out: Array2D[i32]) -> None:
        for i, j in td.grid(rows, range(1, columns)):
            out[i, j] += 1
        for i in range(rows):
            for j in range(columns):
                out[i, j] += 10

    a, b, out = td.append_list(i32, 40), td.append_list(i32, 30), td.zeros((40, 30), i32)
    fill(17, a)
    fill(9, b)
    cross(a.count, b.count, out)
    expected = np.zeros((40, 30), np.int32)
    expected[:17, :9] = [10, *[11] * 8]
    np.testing.assert_array_equal(out.read(), expected)


def test_a_counted_array_has_its_count_as_its_length(compute_tier):
    @td.kernel
    def double(rows: Array2D[f32]) -> f32:
        height, width = rows.shape
        for i, j in td.grid(height, width):
            rows[i, j] *= 2.0
        return rows[-1, 0]

    rows = counted(np.arange(15, dtype=np.float32).reshape(5, 3), 2)
    assert float(double(rows)) == 6.0
    assert rows.read().tolist() == [[0, 2, 4], [6, 8, 10]]
    elements, count = parts(rows)
    assert (elements.read()[2].tolist(), count.read(), count.maximum) == ([6, 7, 8], 2, 5)
    assert parts(elements) == (elements, None)


def test_a_result_keeps_the_count_that_its_input_had(compute_tier):
    items = td.append_list(i32, 6)
    fill(9, items)
    result = counted_like(td.arange(6), items.count)
    fill(2, items)
    assert result.read().tolist() == [0, 1, 2, 3, 4, 5]


def test_a_loop_over_a_count_needs_no_checks():
    @td.kernel
    def scale(values: Array[f32], n: td.Count, out: Array[f32]) -> None:
        for i in range(n):
            out[i] = 2.0 * values[i]

    values = counted(np.ones(100, np.float32), 3)
    assert "every index is proved in range" in scale.explain(values, values.count, td.zeros(100))
    assert "out[i]" in scale.explain(values, values.count, td.zeros(99))


def test_a_count_beyond_an_array_is_an_index_error(compute_tier):
    items, out = td.append_list(i32, 10), td.zeros(4, i32)
    fill(5, items)
    stamp(items.count, out)
    with pytest.raises(IndexError, match="`out`"):
        out.read()


def test_repeated_calls_tell_producers_apart(compute_tier):
    @td.kernel
    def both(items: Array[i32], n: td.Count) -> i32:
        return 100 * len(items) + n

    lists = [td.append_list(i32, capacity) for capacity in (8, 8, 4)]
    for count, each in zip((2, 7, 9), lists, strict=True):
        fill(count, each)
    for first, second in [(0, 0), (0, 0), (0, 1), (0, 1), (1, 1), (0, 2), (2, 2), (2, 0), (0, 0)]:
        assert int(both(lists[first], lists[second].count)) == 100 * len(lists[first]) + len(lists[second])


def test_a_launch_is_prepared_for_the_maximum(compute_gpu):
    values = counted(np.ones(5000, np.float32), 3)
    with td.using(limits={"binding_bytes": 1 << 15}), td.trace() as report:
        assert float(total(values)) == 3.0
    assert report.groups[0].indirect


def test_a_count_cannot_be_forged():
    for value in (3, td.atomics(i32, 1), td.scalar(3)):
        with pytest.raises(TypeError, match=r"cannot be made.*`\.count`"):
            td.Count(value)
        with pytest.raises(TypeError, match=r"parameter `n`: expected td\.Count.*`\.count`"):
            stamp(value, td.zeros(4, i32))


def test_a_count_serves_wherever_a_scalar_does(compute_tier):
    count = td.compact(td.arange(9), lambda v: v < 4).count
    with td.trace() as report:
        found = [
            count.astype(td.f32),
            td.sqrt(count),
            td.arange(9)[count],
            td.full(1, count),
            td.resident(count),
        ]
    assert report.readbacks == 0
    assert [each.read().item() for each in found] == [4, 2, 4, 4, 4]
