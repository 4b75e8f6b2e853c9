"""Reductions that guard code: what Python would skip cannot be noticed, and what it reaches still fails.

In this suite a `SequentialWarning` is an error, so every quiet call here ran in parallel.
"""

# ruff: noqa: E501 - the tables read best with one kernel to a line

import re

import numpy as np
import pytest

import treadle as td
from tests.compiler.test_proof import expanded
from tests.fuzzing import load
from tests.oracle import assert_same
from treadle import Array, f32, i32, vec2


def kernel_with(parameters, body):
    lines = [f"def sample({parameters}):", *(f"    {line}" for line in expanded(body))]
    return td.kernel(load("\n".join(lines), globals())["sample"])


def cases(name, table, on_webgpu):
    """All on the CPU tier, and some on WebGPU, where a software driver takes seconds to compile each."""
    pairs = [("cpu", each) for each in table] + [("webgpu", each) for each in on_webgpu]
    return pytest.mark.parametrize(("compute_tier", name), pairs, indirect=["compute_tier"])


def outcome(function, arguments):
    """The result and the arrays afterwards, or else the error's type, with its index and length."""
    copies = [each.copy() for each in arguments]
    try:
        return function(*copies), copies
    except IndexError as error:
        return IndexError, re.search(r"index (-?\d+)\b.*(?:size|length) (\d+)", str(error)).groups()
    except (AssertionError, ValueError) as error:
        return type(error), None


def assert_like_python(kernel, *arguments):
    expected = outcome(kernel.py_func, arguments)
    np.testing.assert_equal(outcome(kernel, arguments), expected, f"for {arguments}")
    return expected[0]


@td.kernel
def equal(a: Array[i32], b: Array[i32]) -> bool:
    same = len(a) == len(b)
    for i in range(len(a)):
        same = same and a[i] == b[i]
    return same


@td.kernel
def cheapest(cost: Array[f32], labels: Array[i32]):
    best, label = 100.0, -1
    for i in range(len(cost)):
        if cost[i] < best:
            best, label = cost[i], labels[i]
    return best, label


@pytest.mark.parametrize("n", [5, 100_003])
def test_a_shorter_array_is_not_indexed_once_the_flag_is_down(compute_tier, n):
    a = np.arange(n, dtype=np.int32)
    assert [equal(a, a[:length].copy()) for length in (0, 3, n - 1, n)] == [False, False, False, True]


@pytest.mark.parametrize("n", [5, 100_003])
def test_only_a_new_best_reads_its_label(compute_tier, n):
    cost, labels = np.arange(n, dtype=np.float32) % 50 + 3, np.int32([10, 20, 30])
    cost[1] = 2
    assert cheapest(cost, labels) == (2, 20)
    cost[-1] = 2
    assert cheapest(cost, labels) == (2, 20)
    assert cheapest(cost + 200, labels[:0]) == (100, -1)
    cost[-1] = 1
    assert assert_like_python(cheapest, cost, labels) is IndexError
    assert assert_like_python(cheapest, -np.arange(n, dtype=np.float32), labels) is IndexError


def test_a_best_that_is_beaten_later_still_fails(cpu):
    kernel = kernel_with(
        "x: Array[i32], k: Array[i32], b: Array[i32]",
        "best, label = 9, 0\nfor i in range(len(x)): if x[i] < best: best, label = x[i], b[k[i]]\nreturn label",
    )
    assert assert_like_python(kernel, *map(np.int32, ([5, 3, 1], [0, 7, 1], [4, 5]))) is IndexError


def test_indices_that_are_proved_in_range_cost_nothing(compute_tier):
    a, cost = np.arange(9, dtype=np.int32), np.ones(9, np.float32)
    for text in (equal.explain(a, a), cheapest.explain(cost, a)):
        assert "parallel over i" in text and "every index is proved in range" in text


def positive(b, index):
    assert b[index] != 3
    if b[index] == 2:
        raise ValueError("two")
    return b[index] > 0


def row_sum(b, start, stop):
    total = 0
    for k in range(start, stop):
        total += b[k]
    return total


FLAGS = {
    "and": "f = True\nfor i in range(len(x)): f = f and b[k[i]] < x[i]",
    "or": "f = False\nfor i in range(len(x)): f = f or b[k[i]] > x[i]",
    "decided before": "f = x[0] > 5\nfor i in range(len(x)): f = f and b[i] < 9",
    "if not found": "f = False\nfor i in range(len(x)): if not f: f = b[k[i]] > x[i]",
    "if, then a constant": "f = True\nfor i in range(len(x)): if f: if b[k[i]] > x[i]: f = False",
    "assert and raise in a helper": "f = True\nfor i in range(len(x)): f = f and positive(x, k[i] + 2)",
    "twice": "f = True\nfor i in range(len(x)):\n    f = f and b[k[i]] < 8\n    f = f and k[x[i]] != 1",
    "around an inner loop": "f = True\nfor i in range(len(x)): f = f and row_sum(b, k[i], x[i] // 2 + 2) < 22",
    "in an inner loop": "f = True\nfor i in range(len(x)): for j in range(i): f = f and b[k[j] + j] < x[i] + 3",
    "in a grid": "f = True\nfor i, j in td.grid(len(x), 2): f = f and b[k[i] + j] < x[i] + 3",
    "after continue": "f = True\nfor i in range(len(x)):\n    if x[i] < 3: continue\n    f = f and b[k[i]] < 7",
    "beside a store and a sum": "f, s = True, 0\nfor i in range(len(x)):\n    x[i] += 1\n    f = f and b[k[i]] < x[i]\n    k[i] = 9\n    s += x[i]\nx[0] = s",
    "an index of a vector": "f = True\nfor i in range(len(x)): f = f and (b[0], b[1], 7)[k[i] % 3] < x[i] + 2 and b[k[i]] < 9",
}
CONTESTS = {
    "least": "for i in range(len(x)): if x[i] < best: best, label = x[i], b[k[i]]",
    "greatest": "for i in range(len(x)): if x[i] > best: best, label = x[i], b[k[i]]",
    "two lookups": "for i in range(len(x)): if x[i] < best: best, label = x[i], b[b[k[i]] // 2]",
    "a mask after it": "for i in range(len(x)): if x[i] < best and b[k[i]] > 3: best, label = x[i], i",
    "in an inner loop": "for i in range(len(x)): for j in range(i): if x[i] - x[j] < best: best, label = x[i] - x[j], b[k[j]]",
    "falling": "for i in range(len(x) - 1, -1, -1): if x[i] > best: best, label = x[i], b[i]",
}


def random_arguments(count, longest=24):
    rng = np.random.default_rng(0)
    for _ in range(count):
        n = rng.integers(1, longest)
        yield tuple(rng.integers(0, top, size, np.int32) for top, size in ((12, n), (6, n), (10, 5)))


@cases(
    "name", FLAGS, ["or", "assert and raise in a helper", "around an inner loop", "beside a store and a sum"]
)
def test_a_flag_skips_what_python_skips(compute_tier, name):
    kernel = kernel_with("x: Array[i32], k: Array[i32], b: Array[i32]", FLAGS[name] + "\nreturn f")
    seen = {assert_like_python(kernel, *each) for each in random_arguments(60)}
    assert IndexError in seen and not seen.isdisjoint([True, False])


@pytest.mark.parametrize("update", ["b[k[i]] < x[i] if f else False", "x[i] > 1 and f and b[k[i]] < 8"])
def test_a_flag_that_is_not_seen_as_a_reduction_skips_the_same(cpu, update):
    body = f"f = True\nfor i in range(len(x)): f = {update}\nreturn f"
    kernel = kernel_with("x: Array[i32], k: Array[i32], b: Array[i32]", body)
    with pytest.warns(td.SequentialWarning):
        assert {assert_like_python(kernel, *each) for each in random_arguments(60)} >= {IndexError, False}


@cases("name", CONTESTS, ["greatest", "in an inner loop"])
def test_a_contest_skips_what_python_skips(compute_tier, name):
    body = f"best, label = 6, -1\n{CONTESTS[name]}\nreturn best, label"
    kernel = kernel_with("x: Array[i32], k: Array[i32], b: Array[i32]", body)
    seen = {assert_like_python(kernel, *each) for each in random_arguments(60, 9)}
    assert IndexError in seen and len(seen) > 3


def test_the_earliest_line_fails_whether_or_not_it_is_guarded(compute_tier):
    @td.kernel
    def three(k: Array[i32], first: Array[i32], second: Array[i32], third: Array[i32]):
        total, ok = 0, True
        for i in range(len(k)):
            total += first[k[i]]
            ok = ok and second[k[i]] > 0
            total += third[k[i]]
        return total, ok

    k, long, short = np.int32([0, 1, 4, 1]), np.ones(5, np.int32), np.ones(2, np.int32)
    for name, arrays in {
        "first": (short, short, short),
        "second": (long, short, short),
        "third": (long, 0 * short, short),
    }.items():
        with pytest.raises(IndexError, match=f"`{name}`"):
            three(k, *arrays)
    assert three(k, long, 0 * short, long) == (8, False)


def test_in_fuse_scopes_programs_and_saved_plans(compute_tier, tmp_path):
    @td.kernel
    def negate(x: Array[f32]) -> None:
        for i in range(len(x)):
            x[i] = -x[i]

    def search(gain, labels):
        negate(gain)
        return cheapest(gain, labels)[1]

    def fused(gain, labels):
        with td.fuse():
            return search(gain, labels)

    program, labels = td.program(search), td.resident(np.int32([10, 20]))
    program.plan(td.zeros(4), labels).save(tmp_path / "search.trdl")
    for run in (fused, program, td.load(tmp_path / "search.trdl")):
        assert run(td.resident(np.float32([1, 5, 2, 3])), labels).read() == 20
        with pytest.raises(IndexError, match="`labels`"):
            run(td.resident(np.float32([1, 5, 2, 6])), td.copy(labels)).read()


def test_a_flag_that_goes_with_the_best_is_raised_only_by_a_winner(compute_tier):
    @td.kernel
    def improve(x: Array[f32], best: f32):
        improved, unchanged = False, True
        for i in range(len(x)):
            if x[i] < best:
                best, improved, unchanged = x[i], True, False
        return best, improved, unchanged

    assert improve(np.float32([3, 2, 4]), 1.0) == (1, False, True)
    assert improve(np.float32([3, 2, 4]), 2.5) == (2, True, False)


def collatz(n):
    steps = 0
    while n != 1:
        n = 3 * n + 1 if n % 2 else n // 2
        steps += 1
    return steps


def triangle(n):
    total = 0
    for k in range(n):
        total = total * 3 % 7 + k
    return total


def countdown(n):
    total = 0
    while n > 0:
        total, n = total * 3 % 7 + n, n - 1
    return total


def digits(n):
    count = 0
    while n > 0:
        count, n = count + 1, n // 10
    return count


def escape(c):
    z, steps = 0, 0
    while z < 1000 and steps < 20:
        z, steps = z * z + c % 3, steps + 1
    return steps


def find(x, value):
    at = 0
    while x[at] != value:
        at += 1
    return at


LONG = np.int32([4, 27, 0, 2**31 - 1])


@pytest.mark.parametrize("over", ["range", "td.parallel"])
@pytest.mark.parametrize("helper", ["collatz", "triangle", "countdown"])
def test_an_inner_loop_that_might_not_end_runs_only_where_python_runs_it(cpu, helper, over):
    body = f"ok = True\nfor i in {over}(len(x)): ok = ok and {helper}(x[i]) == 0\nreturn ok"
    kernel = kernel_with("x: Array[i32]", body)
    with pytest.warns(td.SequentialWarning, match=r"(?s)skips the inner loop.*`ok`.*`ok = test\(i\) and ok`"):
        assert not kernel(LONG)


def test_such_a_loop_may_still_append(cpu):
    body = "ok = True\nfor i in td.unordered(len(x)):\n    kept.append(x[i])\n    ok = ok and collatz(x[i]) == 0\nreturn ok"
    kernel, kept = kernel_with("x: Array[i32], kept: td.AppendList[i32]", body), td.append_list(i32, 4)
    with pytest.warns(td.SequentialWarning):
        assert not kernel(LONG, kept)
    assert kept.read().tolist() == LONG.tolist()


def bounded_collatz(n, limit):
    steps = 0
    for _ in range(limit):
        if n == 1:
            break
        n = 3 * n + 1 if n % 2 else n // 2
        steps += 1
    return steps


@pytest.mark.parametrize(
    ("test", "x"),
    [
        ("collatz(x[i]) < 20 and ok", LONG[:2]),
        ("ok and bounded_collatz(x[i], 50 * len(x)) < 20", LONG),
        ("ok and triangle(x[i] % 100) < 20", LONG),
        ("ok and digits(x[i]) < 2", LONG),
        ("ok and escape(x[i]) < 20", LONG),
        ("ok and find(x, x[i] % 100) < 1", LONG),
        ("ok and row_sum(x, 0, x[i] - 2) < 0", LONG),
    ],
)
def test_an_inner_loop_that_must_end_stays_parallel(compute_tier, test, x):
    kernel = kernel_with("x: Array[i32]", f"ok = True\nfor i in range(len(x)): ok = {test}\nreturn ok")
    assert assert_like_python(kernel, x) in (True, False)


def test_a_check_under_two_flags_runs_in_order(cpu):
    body = "p = q = True\nfor i in range(len(x)):\n    if p and q: assert x[i] != 0\n    p &= x[i] != 4\n    q &= x[i] != 5\nreturn p, q"
    with pytest.warns(td.SequentialWarning, match="both undecided"):
        assert kernel_with("x: Array[i32]", body)(LONG) == (False, True)


ORDERS = [
    "r = max(x[i], r)",
    "r = min(x[i], r)",
    "r = max(y[i], r, x[i])",
    "r = min(min(x[i], r), y[i])",
    "r = max(r, x[i])\n    r = max(y[i], r)",
    "r = max(x[i], r) if i % 3 else max(r, y[i])",
    "if i % 2: r = min(r, x[i])\n    else: r = min(y[i], r)",
    "for j in range(i % 3): r = max(x[i - j], r, y[j])",
    "r = larger(x[i], r, i % 2 == 0)",
    "r = x[i] if x[i] > r else r",
    "if r > x[i]: r = x[i]",
]


def larger(value, best, wins_ties):
    if wins_ties:
        return max(value, best)
    return max(best, value)


def zeros_and_losers(n, loser, seed):
    return np.random.default_rng(seed).choice(np.float32([0.0, -0.0, loser, loser]), (2, n))


@cases("update", ORDERS, ORDERS[1:6:2])
def test_the_order_of_the_operands_decides_between_the_zeros(compute_tier, update):
    kernel = kernel_with(
        "x: Array[f32], y: Array[f32], r: f32", f"for i in range(len(x)):\n    {update}\nreturn r"
    )
    loser = np.float32(1 if "min" in update or "r > x" in update else -1)
    for n in (0, 1, 2, 3, 1500):
        for seed in range(12 if n else 1):
            x, y = zeros_and_losers(n, loser, seed)
            for start in np.float32([0.0, -0.0, loser]):
                assert_same(kernel(x, y, start), kernel.py_func(x, y, start))


def test_the_last_zero_of_a_long_array_and_of_each_component(compute_tier):
    @td.kernel
    def extremes(x: Array[f32], p: Array[vec2]):
        high, low, corner = x[0], x[0], p[0]
        for i in range(len(x)):
            high, low, corner = max(x[i], high), np.minimum(x[i], low), np.maximum(p[i], corner)
        return high, low, corner

    for n in (2, 100_003):
        x = np.float32([0.0] * (n - 1) + [-0.0])
        for found, expected in zip(extremes(x, np.c_[x, -x]), (-0.0, -0.0, [-0.0, 0.0]), strict=True):
            assert_same(found, np.float32(expected))
        x[n // 2] = np.nan
        assert np.isnan(np.hstack(extremes(x, np.c_[x, x]))).all()


@pytest.mark.parametrize("update", ["if x[i] >= r: r = x[i]", "r = r if r > x[i] else x[i]"])
def test_a_comparison_that_keeps_the_last_of_equals_runs_in_order(cpu, update):
    kernel = kernel_with("x: Array[f32], r: f32", f"for i in range(len(x)):\n    {update}\nreturn r")
    with pytest.warns(td.SequentialWarning):
        assert_same(kernel(np.float32([0.0, -0.0]), -1.0), np.float32(-0.0))
