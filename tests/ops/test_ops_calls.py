"""How operations are called: counts, chaining, fuse scopes, tiers, memory and bad input."""

import tracemalloc

import numpy as np
import pytest

import treadle as td
from treadle import reference
from treadle.backends.host import forget_spare_blocks

X = np.random.default_rng(0).integers(-200, 200, 9001, np.int32)


def positive(v):
    return v > 0


def chain(x):
    kept = td.compact(x, positive)
    order = td.argsort(kept)
    td.scatter_add(totals := td.zeros(200, td.i32), kept, kept)
    return (
        kept,
        td.sort_by(kept),
        td.take(kept, order),
        td.exclusive_scan(kept),
        td.histogram(kept, 200),
        *td.group_by(kept, 200),
        td.compact(kept, order),
        td.reduce(kept, 5, max),
        td.sum(kept),
        totals,
    )


def expected_chain(x):
    kept = x[x > 0]
    counts, ordered = np.bincount(kept, minlength=200), np.sort(kept)
    return (
        *(kept, ordered, ordered, np.cumsum(kept) - kept, counts, ordered, np.cumsum([0, *counts])),
        kept[np.argsort(kept, kind="stable") != 0],
        *(kept.max(initial=5), kept.sum(), counts * np.arange(200)),
    )


def assert_results(results, expected):
    for got, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(got.read(), wanted)


def test_counted_results_chain_with_no_readback(compute_tier):
    for x in (X, -abs(X), abs(X) % 199 + 1):
        with td.trace() as report:
            results = chain(td.resident(x))
        assert (report.readbacks, report.tier) == (0, compute_tier)
        assert results[1].count.read() == (x > 0).sum()
        assert_results(results, expected_chain(x))


def test_operations_in_a_fuse_scope(compute_tier):
    x = td.resident(X)
    with td.fuse():
        results = chain(x)
    assert_results(results, expected_chain(X))


def test_operations_in_a_program_follow_each_calls_counts(compute_tier):
    program = td.program(chain)
    for x in (X, -abs(X), X[::-1] // 2):
        assert_results(program(td.resident(x)), expected_chain(x))


def test_a_result_keeps_its_count_when_the_list_changes(compute_tier):
    @td.kernel
    def fill(picked: td.AppendList[td.vec2], n: int) -> None:
        for _ in td.unordered(n):
            picked.append(td.vec2(1.0, -2.0))

    picked = td.append_list(td.vec2, 100)
    fill(picked, 40)
    sums, total = td.inclusive_scan(picked), td.sum(picked)
    picked.reset()
    np.testing.assert_array_equal(sums.read(), np.arange(1, 41)[:, None] * [1, -2])
    assert total.read() == -40


def test_a_function_is_not_called_past_the_count(compute_tier):
    kept, table = td.compact(td.resident(X), positive), np.arange(200, dtype=np.int32) % 3

    def key(v, table):
        assert v > 0
        return table[v]

    expected = reference.histogram(kept, 3, key, args=(table,))
    np.testing.assert_array_equal(td.histogram(kept, 3, key, args=(table,)), expected)
    np.testing.assert_array_equal(td.compact(kept, key, args=(table,)), X[(X > 0) & (X % 3 > 0)])


def test_arguments_and_captures_may_change_between_calls(compute_tier):
    x, floor = td.resident(X), [0]

    def above(v, limit):
        return v > limit + floor[0]

    for floor[0], limit in ((0, 5), (0, 50), (100, 50), (100, td.scalar(7, td.i32)), (100, td.min(x))):
        assert td.compact(x, above, args=(limit,)).count.read() == (int(limit) + floor[0] < X).sum()


def test_one_resident_may_be_given_twice(compute_tier):
    x = td.resident(abs(X))
    np.testing.assert_array_equal(td.compact(x, x), abs(X[X != 0]))
    np.testing.assert_array_equal(td.take(x, x), abs(X)[abs(X)])

    @td.program
    def twice(x):
        x = td.copy(x)
        return td.compact(x, x), td.take(x, x)

    assert_results(twice(x), (abs(X[X != 0]), abs(X)[abs(X)]))


def test_host_arrays_of_any_layout_give_arrays_of_their_own(compute_tier):
    for x in (X[::-3], X.astype(">i4"), X.tolist(), np.frombuffer(X.tobytes(), np.int32)):
        sums = td.inclusive_scan(x)
        assert type(sums) is np.ndarray and sums.flags.writeable
        td.inclusive_scan(np.zeros(len(x), np.int32))
        np.testing.assert_array_equal(sums, np.cumsum(x))


@pytest.mark.parametrize("bad", [-1, 200, 2**31 - 1])
def test_a_key_out_of_range_is_an_index_error(compute_tier, bad):
    keys = abs(X) % 200
    keys[-1] = bad
    with pytest.raises(IndexError, match="outside the range"):
        td.histogram(keys, 200)
    with pytest.raises(IndexError, match="outside the range"):
        td.group_by(keys, 200)
    for result in td.group_by(td.resident(keys), 200):
        with pytest.raises(IndexError, match="outside the range"):
            result.read()
    keys[-1] = -201 if bad < 0 else bad
    with pytest.raises(IndexError):
        td.take(np.zeros(200, np.int32), keys)
    for dtype in (np.int32, np.float32):
        with pytest.raises(IndexError, match="outside the range"):
            td.scatter_add(np.zeros(200, dtype), keys, 1)


def test_failures_that_only_the_device_can_see(compute_tier):
    x = td.resident(X)
    with pytest.raises(ValueError, match="empty"):
        td.min(td.compact(td.zeros(9001, td.i32), positive)).read()
    with pytest.raises(ValueError, match="differ in their counts"):
        td.compact(x, td.compact(x, positive)).read()


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: td.sort_by(5), TypeError, "must be an array"),
        (lambda: td.sort_by(X.astype(np.int16)), TypeError, "astype"),
        (lambda: td.sort_by(np.zeros((4, 3), np.float32)), TypeError, "one number"),
        (lambda: td.sort_by(X, X[1:]), ValueError, "one for each"),
        (lambda: td.sort_by(X, args=(1,)), TypeError, "go to a function"),
        (lambda: td.compact(X, positive, args=1), TypeError, "tuple"),
        (lambda: td.compact(X, None), TypeError, "`keep` must be"),
        (lambda: td.compact(X, lambda v: str(v)), td.CompileError, "str"),
        (lambda: td.histogram(np.zeros(3, np.float32), 4), TypeError, "an integer"),
        (lambda: td.histogram(X, 2.5), TypeError, "`bins`"),
        (lambda: td.group_by(X, -1), ValueError, "`groups`"),
        (lambda: td.reduce(X, 0.5, max), TypeError, "`initial`"),
        (lambda: td.reduce(X, 0, "add"), TypeError, "`combine`"),
        (lambda: td.max(X[:0]), ValueError, "at least one"),
        (lambda: td.take(X, X > 0), TypeError, "td.compact"),
        (lambda: td.scatter_add([0], [0], [1]), TypeError, "in place"),
        (lambda: td.scatter_add(np.zeros((4, 2)), [0], np.ones((1, 3))), ValueError, "rows"),
        (lambda: td.scatter_add(np.zeros(4, np.int32), [0], [0.5]), TypeError, "astype"),
    ],
)
def test_bad_input(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_webgl2_alone_declines(webgl2):
    for operation in (td.sort_by, td.exclusive_scan, td.sum):
        with pytest.raises(td.TierError) as caught:
            operation(X)
        assert list(caught.value.reasons) == ["webgl2"]


def test_what_a_device_declines_goes_down_the_list(webgpu):
    with td.using(prefer=["webgpu", "cpu"], limits={"f64": False}), td.trace() as report:
        counts = td.histogram(X, 2, lambda v: td.f64(v) > 0.5)
    assert (report.tier, list(counts)) == ("cpu", [(X <= 0).sum(), (X > 0).sum()])


@pytest.mark.parametrize("sort", [td.sort_by, td.argsort])
def test_a_sort_needs_at_most_two_and_a_half_times_its_input(cpu, sort):
    x = np.resize(X, 5_000_000)
    sort(x)
    forget_spare_blocks()
    tracemalloc.start()
    sort(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x.nbytes <= peak <= 2.5 * x.nbytes


@pytest.mark.parametrize(
    ("limits", "dtype"),
    [
        ({"f64": False}, "f8"),
        ({"i64": False}, "i8"),
        ({"binding_bytes": 4096}, "i4"),
        ({"workgroup_size": 64}, "i4"),
    ],
)
def test_what_is_past_a_devices_limits_goes_down_the_list(webgpu, limits, dtype):
    x = X.astype(dtype)
    with td.using(prefer=["webgpu", "cpu"], limits=limits), td.trace() as report:
        np.testing.assert_array_equal(td.inclusive_scan(x), np.cumsum(x))
    assert report.tier == "cpu"
