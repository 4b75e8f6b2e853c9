"""Following the remedy for a loop that is not parallel gives a parallel loop with the same result.

Each case has a loop, words from its remedy, and the code that those words describe. The oracle is the first
loop's own Python. A `SequentialWarning` is an error here, so the rewritten code is proved parallel.
"""

# ruff: noqa: E501 - the tables read best with one kernel to a line

import numpy as np
import pytest

import treadle as td
from tests.compiler.test_proof import expanded
from tests.fuzzing import load
from treadle import Array, f32, i32

N = 24


def function_with(body):
    """`a`, `x` and `p` have `n` elements below `n`, and `p` has each once. `t` is the remedy's to use."""
    header = "def sample(a: Array[i32], x: Array[i32], p: Array[i32], t: Array[i32], n: int):"
    return load("\n".join([header, *(f"    {line}" for line in expanded(body))]), globals())["sample"]


def arguments():
    rng = np.random.default_rng(1)
    a, x = rng.integers(0, N, (2, N), np.int32)
    return [a, x, rng.permutation(N).astype(np.int32), np.full(N, -1, np.int32), N]


def remedy_for(body):
    with pytest.warns(td.SequentialWarning) as caught:
        td.kernel(function_with(body))(*arguments())
    return str(caught[0].message).splitlines()[-1]


def assert_same_meaning(body, followed):
    given, expected = arguments(), arguments()
    assert followed(*given) == function_with(body)(*expected)
    np.testing.assert_equal(given[:3], expected[:3])


REWRITES = {
    "reads ahead": (
        "for i in range(n - 1): a[i] = a[i + 1] + a[i]",
        "Copy `a` to a second array before the loop, and read `a[i + 1]` from the copy",
        "for i in range(n): t[i] = a[i]\nfor i in range(n - 1): a[i] = t[i + 1] + a[i]",
    ),
    "falls, and reads below": (
        "for i in range(n - 1, 1, -1): a[i] += a[i - 1] * a[i - 2]",
        "read `a[i - 1]` and `a[i - 2]` from the copy",
        "for i in range(n): t[i] = a[i]\nfor i in range(n - 1, 1, -1): a[i] += t[i - 1] * t[i - 2]",
    ),
    "reads what was just made": (
        "for i in range(1, n):\n    a[i] = 2 * p[i]\n    x[i] = a[i] - a[i - 1]",
        "Split the loop in two: one that only writes `a`",
        "for i in range(1, n): a[i] = 2 * p[i]\nfor i in range(1, n): x[i] = a[i] - a[i - 1]",
    ),
    "the last store wins": (
        "for i in range(n): a[x[i]] = i",
        "`last[k] = max(last[k], i)`",
        "for i in range(n): t[x[i]] = max(t[x[i]], i)\nfor i in td.parallel(n, assume_independent=True): if t[x[i]] == i: a[x[i]] = i",
    ),
    "the last store of a falling loop": (
        "for i in range(n - 1, -1, -1): a[i // 2] = x[i]",
        "`last[k] = min(last[k], i)`",
        "for i in range(n): t[i] = n\nfor i in range(n): t[i // 2] = min(t[i // 2], i)\nfor i in td.parallel(n, assume_independent=True): if t[i // 2] == i: a[i // 2] = x[i]",
    ),
    "a permutation": (
        "for i in range(n): a[p[i]] *= 3",
        "If you know that no iteration uses an element that another writes",
        "for i in td.parallel(n, assume_independent=True): a[p[i]] *= 3",
    ),
    "mixed signs": (
        "for i in range(-5, n - 2): a[i] = i",
        "Split the loop in two, at the iteration where the index changes its sign",
        "for i in range(-5, 0): a[i] = i\nfor i in range(n - 2): a[i] = i",
    ),
    "ends early": (
        "for i in range(n):\n    if x[i] < 3: break\n    a[i] = 0",
        "`first = min(first, i)`",
        "first = n\nfor i in range(n): if x[i] < 3: first = min(first, i)\nfor i in range(first): a[i] = 0",
    ),
    "a counting while": (
        "i = 0\nwhile i < n:\n    a[i] = i\n    i += 1",
        "If the number of iterations is known before it starts, write a `for`",
        "for i in range(n): a[i] = i",
    ),
    "the last value": (
        "v = 0\nfor i in range(n): if x[i] > 15: v = a[i]\nreturn v",
        "`last = max(last, i)`",
        "last = -1\nfor i in range(n): if x[i] > 15: t[i], last = a[i], max(last, i)\nreturn t[last] if last >= 0 else 0",
    ),
    "the previous value": (
        "v = 7\nfor i in range(n):\n    a[i] = v\n    v = x[i] * 2",
        "let a second loop read the previous iteration's",
        "for i in range(n): t[i] = x[i] * 2\nfor i in range(n): a[i] = t[i - 1] if i else 7",
    ),
    "a temporary under two conditions": (
        "v = 0\nfor i in range(n):\n    if x[i] > 9: v = p[i]\n    if x[i] > 12: a[i] = v",
        "If no iteration is meant to see an earlier one's `v`",
        "for i in range(n):\n    v = 0\n    if x[i] > 9: v = p[i]\n    if x[i] > 12: a[i] = v",
    ),
    "the last of equals": (
        "b, at = 99, 0\nfor i in range(n): if x[i] // 8 <= b: at, b = i, x[i] // 8\nreturn b, at",
        "find the last iteration that has it with `last = max(last, i)`",
        "b, at = 99, 0\nfor i in range(n): if x[i] // 8 < b: b = x[i] // 8\nfor i in range(n): if x[i] // 8 == b: at = max(at, i)\nreturn b, at",
    ),
}


@pytest.mark.parametrize("name", REWRITES)
def test_a_rewritten_kernel_has_the_same_result(cpu, name):
    body, words, followed = REWRITES[name]
    assert words in remedy_for(body)
    assert_same_meaning(body, td.kernel(function_with(followed)))


def steps_from_python(a, x, p, t, n):
    step = td.kernel(function_with("s = 0.0\nfor i in range(n): s += a[i]\na[0] = int(s) % 7"))
    for _ in range(3):
        step(a, x, p, t, n)


OPERATIONS = {
    "in place": (
        "for i in range(1, n): a[i] += a[i - 1]",
        "td.inclusive_scan",
        function_with("a[:] = td.inclusive_scan(a)"),
    ),
    "in place, under a guard": (
        "for i in range(n):\n    if i > 0: a[i] += a[i - 1]",
        "td.inclusive_scan",
        function_with("a[:] = td.inclusive_scan(a)"),
    ),
    "in place, from the last element": (
        "for i in range(n): a[i] += a[i - 1]",
        "td.inclusive_scan, over the value that it starts from",
        function_with("a[:] = td.inclusive_scan(np.r_[a[-1], a])[1:]"),
    ),
    "offsets": (
        "for i in range(n - 1): a[i + 1] = a[i] + 2 * x[i]",
        "td.inclusive_scan, over the value that it starts from and then what each iteration adds",
        function_with("a[:] = td.inclusive_scan(np.r_[a[0], 2 * x[:-1]])"),
    ),
    "from the end": (
        "for i in range(n - 2, -1, -1): a[i] = a[i + 1] - x[i]",
        "td.inclusive_scan",
        function_with("a[::-1] = td.inclusive_scan(np.r_[a[-1], -x[-2::-1]])"),
    ),
    "a running total": (
        "v = 5\nfor i in range(n):\n    v += x[i]\n    a[i] = v * v",
        "take td.inclusive_scan or td.exclusive_scan of that, and add its element to the starting value",
        function_with("a[:] = (5 + td.inclusive_scan(x)) ** 2"),
    ),
    "a cursor": (
        "v = 0\nfor i in range(n):\n    if x[i] > 9:\n        a[v] = x[i]\n        v += 1",
        "td.compact",
        function_with("kept = td.compact(x, x > 9)\na[np.arange(len(kept))] = kept"),
    ),
    "steps in time": (
        "for _ in range(3):\n    s = 0.0\n    for i in range(n): s += a[i]\n    a[0] = int(s) % 7",
        "make its body a kernel, and call that from a Python loop",
        steps_from_python,
    ),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_remedy_outside_the_kernel_has_the_same_result(cpu, name):
    body, words, followed = OPERATIONS[name]
    remedy = remedy_for(body)
    assert words in remedy and "copy" not in remedy.lower() and "round" not in remedy
    assert_same_meaning(body, followed)


@pytest.mark.parametrize(
    "body",
    [
        "for i in range(1, n): a[i] = a[i - 1] * 3 % 7 + x[i]",
        "for i in range(2, n): a[i] += a[i - 2]",
        "for i in range(2, n): a[i] = (a[i - 1] + a[i - 2]) % 9",
        "for i in range(1, n): a[i] = x[i] - a[i - 1]",
        "for i in range(1, n - 1): a[i] = (a[i - 1] + a[i + 1]) // 2",
        "for i in range(n): a[i] -= a[0]",
        "for i in range(1, n):\n    a[i] = a[i - 1] + x[i - 1]\n    x[i] = a[i] % 5",
        "for i in range(1, n - 1):\n    a[i] = p[i]\n    x[i] = a[i - 1] + a[i + 1]",
        "v = 1\nfor i in range(n): v = v * 2 % 99 + x[i]\nreturn v",
        "v = 0\nfor i in range(n): if v < 50: v += x[i]\nreturn v",
        "v = 0\nfor i in range(n):\n    v += x[i]\n    if v > 50: break\nreturn v",
        "v = 0\nfor i in range(n):\n    if v > 50: continue\n    v += x[i]\nreturn v",
        "for i in range(n - 1):\n    if a[i] > 20: break\n    a[i + 1] = x[i]",
    ],
)
def test_a_true_dependence_is_advised_nothing_that_would_change_it(cpu, body):
    assert remedy_for(body).startswith("Treadle knows no parallel form with the same result.")


@pytest.mark.parametrize(
    "body",
    [
        "for i in range(n): a[i] = a[x[i]]",
        "for i in range(1, n): if x[i] > 9: a[i] += a[i - 1]",
        "for i in range(1, n - 1, x[0] % 1 + 1): a[i] = a[i + 1] * 2",
        "for i in range(n):\n    a[x[i]] += 1\n    a[p[i]] ^= 5",
    ],
)
def test_a_possible_dependence_is_advised_only_the_authors_word(cpu, body):
    remedy = remedy_for(body)
    assert (
        remedy.startswith("If you know that") and "where that is untrue, the result is unspecified" in remedy
    )
    assert not any(word in remedy.lower() for word in ("copy", "scan", "split"))


def test_a_remedy_says_when_floats_are_rounded_differently(cpu):
    @td.kernel
    def running(x: Array[f32]) -> None:
        for i in range(1, len(x)):
            x[i] += x[i - 1]

    @td.kernel
    def exchange(x: Array[f32], k: Array[i32]) -> None:
        for i in range(len(k)):
            x[k[i]] += 0.5
            x[k[i] // 2] -= 0.25

    with pytest.warns(td.SequentialWarning, match=r"td\.inclusive_scan.*rounded in another order"):
        running(np.ones(9, np.float32))
    with pytest.warns(td.SequentialWarning, match=r"td\.parallel.*rounded once.*may vary.*td\.unordered"):
        exchange(np.ones(9, np.float32), np.int32([3, 3, 4]))


@pytest.mark.parametrize("over", [range, td.unordered])
def test_an_unordered_loop_is_advised_only_where_it_would_be_accepted(cpu, over):
    @td.kernel
    def feedback(x: Array[f32], k: Array[i32]) -> None:
        for i in over(len(k)):
            x[k[i]] += x[i]

    with pytest.raises((td.RaceError, td.SequentialWarning)) as raised:
        feedback(np.ones(9, np.float32), np.int32([3, 3, 4]))
    assert "td.unordered" not in str(raised.value)


def test_the_remedies_for_a_workspace_that_is_gathered_and_written(cpu):
    @td.kernel
    def running(w: td.Workspace[i32]) -> None:
        for i in range(1, len(w)):
            w[i] += w[i - 1]

    @td.kernel
    def in_two_loops(w: td.Workspace[i32], gathered: Array[i32]) -> None:
        for i in range(1, len(w)):
            gathered[i] = w[i - 1]
        for i in range(1, len(w)):
            w[i] += gathered[i]

    w = td.workspace(i32, 4)
    w.clear(1)
    with pytest.raises(
        td.RaceError,
        match=r"as it was before the loop, use two loops.*changes the result.*td\.inclusive_scan",
    ):
        running(w)
    assert td.inclusive_scan(w).read().tolist() == [1, 2, 3, 4]
    in_two_loops(w, td.zeros(4, i32))
    assert w.read().tolist() == [1, 2, 2, 2]
