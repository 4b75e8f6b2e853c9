"""Which loops run in parallel. In this suite a `SequentialWarning` is an error, so a quiet call is a proof."""

# ruff: noqa: E501 - the tables read best with one kernel to a line

import itertools
import warnings

import numpy as np
import pytest

import treadle as td
from tests.fuzzing import load
from treadle import Array, Array2D, f32, i32
from treadle.compiler.analysis.systems import is_unsolvable

H, W = 6, 8


def put(array, index, value):
    array[index] = value


def add_one(array):
    for i in range(len(array)):
        array[i] += 1


def is_small(array, index):
    total = 0
    for k in range(index % 3):
        total += array[k]
    return total + array[index] < 40


def kernel_with(body):
    """Line 2 is the first of `body`. `a` and `x` have `h * w` elements, and `k` is 2."""
    header = "def sample(a: Array[i32], x: Array[i32], m: Array2D[i32], t: td.Array3D[i32], h: int, w: int, k: int):"
    return td.kernel(
        load("\n".join([header, *(f"    {line}" for line in expanded(body))]), globals())["sample"]
    )


def expanded(body):
    """Gives each `for ...: if ...: s` as the nested lines that Python needs."""
    for line in body.splitlines():
        indent = line.removesuffix(line.lstrip())
        *headers, last = line.lstrip().split(": ")
        for depth, text in enumerate([*(f"{header}:" for header in headers), last]):
            yield indent + "    " * depth + text


def arguments():
    rng = np.random.default_rng(0)
    return [
        *(rng.integers(0, H * W, shape, np.int32) for shape in (H * W, H * W, (W, W), (H, W, 3))),
        H,
        W,
        2,
    ]


def assert_means_what_python_means(kernel):
    given, expected = arguments(), arguments()
    np.testing.assert_equal(kernel(*given), kernel.py_func(*expected))
    np.testing.assert_equal(given, expected)


PARALLEL = {
    "own element": "for i in range(len(a)): a[i] = a[i] * 2 + x[x[i]]",
    "offset": "for i in range(len(a) - 3): a[i + 3] = i",
    "interleaved": "for i in range(len(a) // 2): a[2 * i], a[2 * i + 1] = a[2 * i + 1], a[2 * i]",
    "factor from an argument": "for i in range(w): a[k * i + h] += i",
    "backwards": "for i in range(len(a)): a[len(a) - 1 - i] = x[i]",
    "from the end": "for i in range(len(a)): a[-1 - i] = x[i]",
    "negative range": "for i in range(-w, 0): a[i] = i",
    "falling step": "for i in range(len(a) - 1, 0, -k): a[i] = a[i - 1]",
    "step from data": "for i in range(0, len(a), x[0] % 3 + 1): a[i] = i",
    "bound from data": "for i in range(x[0]): a[i] = i",
    "reversal in place": "for i in range(len(a) // 2): a[i], a[len(a) - 1 - i] = a[len(a) - 1 - i], a[i]",
    "halves": "for i in range(len(a) // 2): a[i] += a[i + len(a) // 2]",
    "an element outside the range": "for i in range(1, len(a)): a[i] -= a[0]",
    "two axes": "for i in range(h): for j in range(w): m[i, j] += i - j",
    "transposed": "for i in range(h): for j in range(w): m[j, i] = x[i * w + j]",
    "rows as views": "for i in range(h):\n    row = m[i]\n    for j in range(w): row[j] += j",
    "a scan along each row": "for i in range(h): for j in range(1, w): m[i, j] += m[i, j - 1]",
    "anywhere in its own row": "for i in range(h): for j in range(w): m[i, x[j] % w] = j",
    "diagonal": "for i in range(w): m[i, i] = 0",
    "one row from another": "for j in range(w): m[k, j] = m[k - 1, (j + 1) % w]",
    "elimination": "for i in range(k + 1, w): for j in range(k + 1, w): m[i, j] -= m[i, k] * m[k, j]",
    "every row but the pivot's": "for i in range(w): if i != k: for j in range(w): m[i, j] -= m[k, j]",
    "shortest paths": "for i, j in td.grid(w, w): if i != k and j != k: m[i, j] = min(m[i, j], m[i, k] + m[k, j])",
    "offset from data": "for i in range(w): a[x[0] % 5 + i] = i",
    "even shares": "for c in range(5): for i in range(c * len(a) // 5, (c + 1) * len(a) // 5): a[i] = c",
    "maximum as an expression": "b = 0\nfor i in range(h): b = x[i] if x[i] > b else b\nreturn b",
    "components of a sum": "v = td.ivec3(0)\nfor i in range(h): for c in range(3): v[c] += t[i, 0, c]\nreturn v.x, v.y, v.z",
    "triangle": "for i in range(w): for j in range(i): m[i, j] = 0",
    "symmetric": "for i in range(w): for j in range(i, w): m[i, j] = m[j, i] = x[i] - x[j]",
    "transposition in place": "for i, j in td.grid(w, w): if i < j: m[i, j], m[j, i] = m[j, i], m[i, j]",
    "channels": "for i, j in td.grid(h, w): for c in range(3): t[i, j, c] = t[i, j, 2 - c] + c",
    "row-major": "for i in range(h): for j in range(w): a[i * w + j] = i - j",
    "column-major": "for i in range(h): for j in range(w): a[j * h + i] = i - j",
    "flat interior": "for i, j in td.grid(range(1, h - 1), range(1, w - 1)): a[i * w + j] = x[(i - 1) * w + j + 1]",
    "flat over three axes": "for i, j, c in td.grid(h, w // k, k): a[(i * (w // k) + j) * k + c] = c",
    "flat after a local": "for i in range(h):\n    base = i * w\n    for j in range(w): a[base + j] = j",
    "flat with a while": "for i in range(h):\n    j = 0\n    while j < w:\n        a[i * w + j] = j\n        j += 1",
    "quotient and remainder": "for i in range(h * w): m[i // w, i % w] = i",
    "shift and mask": "for i in range(h * w): m[i >> 3, i & 7] = i",
    "divmod": "for i in range(h * w):\n    r, c = divmod(i, w)\n    a[c * h + r] = x[i]",
    "rotation": "for i in range(len(a)): a[(i + h) % len(a)] = x[i]",
    "butterfly": "for i in range(len(a) // 2):\n    j = i // k * 2 * k + i % k\n    a[j], a[j + k] = a[j] + a[j + k], a[j] - a[j + k]",
    "chunks": "for c in range(7): for i in range(c * 7, min(c * 7 + 7, len(a))): a[i] = c",
    "tiles": "for r in range(0, w, 3): for i in range(r, min(r + 3, w)): for j in range(w): m[i, j] = r",
    "guarded shift": "for i in range(len(a)): if i >= k: a[i - k] = x[i]",
    "guarded by continue": "for i in range(len(a)):\n    if i < 1: continue\n    a[i - 1] = i",
    "guarded after a load": "for i in range(len(a)): if x[i] > 9 and x[0] >= 0 and i >= k: a[i - k] = i",
    "guarded width": "for i, j in td.grid(h, 16): if j < w: a[i * w + j] = j",
    "one iteration alone": "for i in range(len(a)): if i == k: a[0] = x[i]",
    "unsigned index": "for i in range(td.u32(len(a))): a[i] = 1",
    "wide index": "for i in range(len(a)): a[td.i64(i)] = i",
    "enumerate": "for i, v in enumerate(x): a[i] = v",
    "store in a helper": "for i in range(len(a)): put(a, i, x[i])",
    "loop in a helper": "add_one(a)\nadd_one(x)",
    "loop under an if": "if x[0] > 3:\n    add_one(a)\nelse:\n    add_one(x)\nif x[1] < 0: add_one(x)",
    "loop after a return": "if x[0] < 0: return\nadd_one(a)",
    "statements between loops": "add_one(a)\na[0] = a[5] + 1\nfor i in range(len(x)): x[i] = a[0] + a[i]",
    "temporary declared before": "v = 0\nfor i in range(len(a)):\n    v = x[i] * 2\n    a[i] = v",
    "name used again": "for i in range(h):\n    v = x[i]\n    a[i] = v\nv = 3\nfor i in range(v): x[i] = v",
    "inner break": "for i in range(h): for j in range(w):\n        if m[i, j] > 30: break\n        m[i, j] = 0",
    "local array": "for i in range(h):\n    s = td.local(i32, 4)\n    s[x[i] % 4] = 1\n    a[i] = s[0] + s[1]",
    "table made before": "s = td.local(i32, 4)\ns[x[0] % 4] = 5\nfor i in range(h): a[i] = s[i % 4]",
    "grid inside a parallel body": "for i in td.parallel(h): for j in td.parallel(w): a[i] = a[i] * 3 % 7 + j",
    "four axes": "for i, j, c, d in td.unordered(2, range(1, 7, 2), 2, 4): a[i * 24 + j // 2 * 8 + c * 4 + d] = j",
    "start from a reduction": "s = len(x)\nfor i in range(len(x)): if x[i] > 30: s = min(s, i)\nfor i in range(s, len(a)): a[i] = s",
    "start from a count": "n = 0\nfor i in range(len(x)): if x[i] > 30: n += 1\nfor i in range(len(a) - n): a[n + i] = i",
    "masked argmin": "b, p = 99, -1\nfor i in range(len(x)): if a[i] > 9 and x[i] < b: b, p = x[i], i\nreturn b, p",
    "argmin, then a mask": "b, p = 99, -1\nfor i in range(h): if x[i] < b and a[i] > 9: b, p = x[i], i\nreturn b, p",
    "all, through a helper": "ok = True\nfor i in range(len(x)): ok = ok and is_small(x, i)\nreturn ok",
    "a product with a constant zero": "p = 3\nfor i in range(h): p *= 0 if x[i] == 8 else 3\nfor i in range(h): if x[i] > 40: p *= 0\nreturn p",
    "a flag that is only lowered": "ok = True\nfor i in range(len(x)): ok = False if x[i] == 8 else ok\nreturn ok",
    "a flag that is only raised": "seen = False\nfor i in range(len(x)): if x[i] == 8: seen = True\nreturn seen",
}

IN_ORDER = {
    "reads its neighbour": ("for i in range(1, len(a)): a[i] += a[i - 1]", "a[i - 1]"),
    "reads ahead": ("for i in range(len(a) - 1): a[i] = a[i + 1]", "a[i + 1]"),
    "reads an element in the range": ("for i in range(len(a)): a[i] -= a[0]", "a[0]"),
    "reads the last element": ("for i in range(len(a)): a[i] -= a[-1]", "a[-1]"),
    "gathers from what it writes": ("for i in range(len(a)): a[i] = a[x[i]]", "a[x[i]]"),
    "one element": ("for i in range(len(a)): a[0] = i", "a[0]"),
    "index from data": ("for i in range(len(a)): a[x[i]] = i", "a[x[i]]"),
    "halved index": ("for i in range(len(a)): a[i // 2] = i", "a[i // 2]"),
    "remainder": ("for i in range(len(a)): a[i % w] = i", "a[i % w]"),
    "factor of zero": ("for i in range(w): a[(k - 2) * i] = i", "a[(k - 2) * i]"),
    "wraps": ("for i in range(w): a[i * 65536 * 65536] = i", "65536"),
    "mixes signs": ("for i in range(-w, len(a)): a[i] = i", "negative"),
    "start from a sum of data": (
        "n = 0\nfor i in range(h): n += x[i] % 5 - 2\nfor i in range(n, h): a[i] = i",
        "negative",
    ),
    "rows overlap": ("for i in range(h - 1): for j in range(w + 1): a[i * w + j] = i", "a[i * w + j]"),
    "the pivot's row too": ("for i in range(w): if i != h: m[i, 0] -= m[k, 0]", "m[k, 0]"),
    "offset that it changes": ("for i in range(w): a[a[0] % 5 + i] = i", "`a"),
    "skewed": ("for i in range(h): for j in range(w): a[i + j] = i", "a[i + j]"),
    "whole transposition": ("for i in range(w): for j in range(w): m[i, j] = m[j, i]", "m[j, i]"),
    "through a helper": ("for i in range(len(a)): put(a, x[i], i)", "array[index]"),
    "break": ("for i in range(len(a)):\n    if x[i] < 3: break\n    a[i] = 0", "end early"),
    "return": ("for i in range(len(a)): if x[i] < 9: return i\nreturn -1", "end early"),
    "return from a nest": (
        "for i in range(h): for j in range(w): if m[i, j] < 9: return j\nreturn -1",
        "end early",
    ),
    "while": ("while k < w:\n    a[k] = k\n    k += 1", "`while`"),
    "read afterwards": ("v = 0\nfor i in range(h): v = x[i]\nreturn v", "`v`"),
    "index read afterwards": ("i = 0\nfor i in range(h): a[i] = 0\nreturn i", "`i`"),
    "carried": ("v = 0\nfor i in range(h):\n    a[i] = v\n    v = x[i]", "`v`"),
    "running sum": ("v = 0\nfor i in range(h):\n    v += x[i]\n    a[i] = v", "`v`"),
    "cursor": ("n = 0\nfor i in range(len(x)):\n    if x[i] > 9:\n        a[n] = i\n        n += 1", "`n`"),
    "two operators": ("v = 1\nfor i in range(h): v = v * 2 + x[i]\nreturn v", "`v`"),
    "subtracted from": ("v = 1\nfor i in range(h): v = x[i] - v\nreturn v", "`v`"),
    "sum that is tested": ("v = 0\nfor i in range(h): if v < 50: v += x[i]\nreturn v", "`v`"),
    "last of equals": ("b, p = 99, 0\nfor i in range(len(x)): if x[i] <= b: b, p = x[i], i\nreturn p", "`b`"),
    "counts its records": (
        "b, n = 99, 0\nfor i in range(len(x)): if x[i] < b: b, n = x[i], n + 1\nreturn n",
        "`b`",
    ),
    "stale best": (
        "b = 99\nfor i in range(h):\n    old = b\n    for j in range(w): if m[i, j] < old: b = m[i, j]\nreturn b",
        "`b`",
    ),
    "flag guards a count": (
        "ok, n = True, 0\nfor i in range(len(x)):\n    if ok:\n        ok = x[i] > 2\n        if a[i] > 5: n += 1\nreturn n",
        "`ok`",
    ),
    "scatter that is also read": ("for i in range(h):\n    a[x[i]] += 1\n    m[i, 0] = a[0]", "`a"),
    "scatter with two operators": ("for i in range(h):\n    a[x[i]] += 1\n    a[x[i + 1]] ^= 5", "`a"),
    "scatter of a product": ("for i in range(h): a[x[i] % 2] *= 2", "`a"),
    "shared local array": ("s = td.local(i32, 4)\nfor i in range(h): s[x[i] % 4] = i\nreturn s[0]", "`s"),
}


@pytest.mark.parametrize("name", PARALLEL)
def test_a_safe_loop_runs_in_parallel(tier, name):
    kernel = kernel_with(PARALLEL[name])
    assert_means_what_python_means(kernel)
    assert "parallel over" in kernel.explain()


@pytest.mark.parametrize("name", IN_ORDER)
def test_any_other_loop_warns_once_and_runs_in_order(name):
    body, cause = IN_ORDER[name]
    kernel = kernel_with(body)
    with pytest.warns(td.SequentialWarning) as caught, td.trace() as report:
        kernel(*arguments())
    (warning,) = caught
    line = 2 + max(n for n, text in enumerate(expanded(body)) if text.startswith(("for", "while")))
    message, *_, remedy = str(warning.message).splitlines()
    assert f"line {line} " in message and "`sample`" in message and cause in message
    assert warning.lineno == line and remedy.endswith(".") and report.tier == "cpu"
    if name != "wraps":
        assert_means_what_python_means(kernel)


@pytest.mark.parametrize("form", ["td.parallel", "td.grid", "td.unordered"])
@pytest.mark.parametrize("body", ["a[i + 1] = a[i]", "a[x[i]] = i", "if x[i] > 3: break", "k = k * 2 + i"])
def test_a_declared_loop_raises_with_the_text_of_the_warning(form, body):
    with pytest.raises(td.SequentialWarning) as warned:
        kernel_with(f"for i in range(h):\n    x[i] += 1\n    {body}\nreturn k")(*arguments())
    given = arguments()
    with pytest.raises(td.RaceError) as raised:
        kernel_with(f"for i in {form}(h):\n    x[i] += 1\n    {body}\nreturn k")(*given)
    assert isinstance(raised.value, td.CompileError) and "^" in str(raised.value)
    assert raised.value.message.partition(": ")[2] in str(warned.value)
    assert raised.value.remedy in str(warned.value)
    np.testing.assert_equal(given, arguments())


def test_every_axis_of_a_grid_must_be_proved():
    with pytest.raises(td.RaceError):
        kernel_with("for i, j in td.grid(h, range(1, w)): m[i, j] = m[i, j - 1]")(*arguments())


def test_only_the_cpu_tier_takes_a_loop_that_runs_in_order():
    kernel = kernel_with("add_one(x)\nfor i in range(1, len(a)): a[i] += a[i - 1]")
    with warnings.catch_warnings(action="ignore"):
        with td.using(prefer=["webgpu", "webgl2"]), pytest.raises(td.TierError) as raised:
            kernel(*arguments())
        assert raised.value.reasons.keys() == {"webgpu", "webgl2"}
        with td.using(prefer=["webgpu", "cpu"]):
            assert_means_what_python_means(kernel)
    assert "parallel over i" in kernel.explain() and "sequential" in kernel.explain()


def test_each_loop_has_its_own_warning_and_new_sizes_bring_no_other():
    @td.kernel
    def twice(a: Array[i32]):
        for i in range(1, len(a)):
            a[i] += a[i - 1]
        for i in range(1, len(a)):
            a[i] ^= a[i - 1]

    with pytest.warns(td.SequentialWarning) as caught:
        for n in (5, 6, 1, 700):
            twice(np.ones(n, np.int32))
    assert [(each.filename, each.lineno - caught[0].lineno) for each in caught] == [
        (__file__, 0),
        (__file__, 2),
    ]


@td.kernel
def strided(a: Array[i32], n: int, k: int, c: int):
    for i in td.parallel(n):
        a[k * i + c] = i + 1


@pytest.mark.parametrize("convert", [int, lambda k: td.scalar(k, i32) + 0], ids=["number", "Scalar"])
def test_what_depends_on_arguments_is_checked_at_each_call(compute_tier, convert):
    for k, c, is_safe in [
        (2, 1, 1),
        (0, 1, 0),
        (2, 0, 1),
        (-2, 3, 0),
        (-2, -1, 1),
        (1 << 30, 0, 0),
        (1, 0, 1),
    ]:
        a, expected = np.zeros(12, np.int32), np.zeros(12, np.int32)
        if is_safe:
            strided(a, 5, convert(k), c)
            expected[k * np.arange(5) + c] = np.arange(1, 6)
        else:
            with pytest.raises(td.RaceError):
                strided(a, 5, convert(k), c)
        np.testing.assert_array_equal(a, expected)


def test_a_range_loop_falls_back_only_for_the_arguments_that_need_it(webgpu):
    @td.kernel
    def rows(a: Array[i32], h: int, w: int, pitch: int):
        for i in range(h):
            for j in range(w):
                a[i * pitch + j] += a[i * pitch]

    def tier_for(pitch):
        a, expected = np.arange(40, dtype=np.int32), np.arange(40, dtype=np.int32)
        with td.using(prefer=["webgpu", "cpu"]), td.trace() as report:
            rows(a, 4, 5, pitch)
        rows.py_func(expected, 4, 5, pitch)
        np.testing.assert_array_equal(a, expected)
        return report.tier

    assert tier_for(5) == "webgpu"
    with pytest.warns(td.SequentialWarning):
        assert tier_for(4) == "cpu"
    assert [tier_for(9), tier_for(0)] == ["webgpu", "cpu"]


@pytest.mark.parametrize(
    ("body", "indices"),
    [
        ("for i in range(h): for j in range(w): for c in range(3): t[i, j, c] = c", "i, j, c"),
        ("for i in range(h): for j in range(w): for c in range(3): m[i, j] = c", "i, j"),
        ("for i in range(h): for j in range(x[0] % w): m[i, j] = 0", "i, j"),
        ("for i in range(h): for j in range(i): m[i, j] = 0", "i"),
        ("for i in range(h):\n    a[i] = 0\n    for j in range(w): m[i, j] = 0", "i"),
        ("for i in range(h): for j in range(1, w): m[i, j] = m[i, j - 1]", "i"),
    ],
)
def test_a_nest_is_one_index_space_as_far_as_the_proof_holds(body, indices):
    assert f"parallel over {indices}\n" in kernel_with(body).explain(*arguments())


@td.struct
class Body:
    pos: td.vec3
    force: td.vec3


def test_fields_and_components_are_told_apart(compute_tier):
    @td.kernel
    def pull(p: Array[Body], v: Array[td.vec2]):
        for i in range(len(p)):
            for j in range(len(p)):
                p[i].force += p[j].pos - p[i].pos
            v[i].x = v[len(v) - 1 - i].y

    p, v = np.zeros(37, Body.dtype), np.arange(74, dtype=np.float32).reshape(37, 2)
    p["pos"] = np.arange(111).reshape(37, 3)
    pull(p, v)
    np.testing.assert_array_equal(p["force"], p["pos"].sum(0) - 37 * p["pos"])
    np.testing.assert_array_equal(v[:, 0], v[::-1, 1])


def test_a_field_that_is_read_elsewhere_is_a_race():
    @td.kernel
    def drift(p: Array[Body]):
        for i in td.parallel(len(p)):
            p[i].pos.y = p[0].pos.x + p[0].pos[i % 2]

    with pytest.raises(td.RaceError, match=r"p\[i\]\.pos\.y"):
        drift(np.zeros(4, Body.dtype))


def test_red_black_runs_on_the_authors_word(compute_tier):
    def relaxation(assumed):
        @td.kernel
        def relax(u: Array2D[f32], colour: int):
            for i, j in td.grid(range(1, 19), range(1, 22), assume_independent=assumed):
                if (i + j) % 2 == colour:
                    u[i, j] = (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]) * 0.25

        return relax

    u = np.random.default_rng(0).random((20, 23), np.float32)
    expected, relax = u.copy(), relaxation(True)
    for colour in (0, 1):
        relax(u, colour)
        relax.py_func(expected, colour)
    np.testing.assert_array_equal(u, expected)
    with pytest.raises(td.RaceError):
        relaxation(False)(u, 0)


def test_a_float_scatter_runs_in_a_parallel_or_an_unordered_loop(compute_tier):
    def spreading(over):
        @td.kernel
        def spread(bins: Array[f32], keys: Array[i32]):
            for i in over(len(keys)):
                bins[keys[i]] += 0.5

        return spread

    bins, keys = np.zeros(7, np.float32), np.arange(3000, dtype=np.int32) ** 2 % 7
    for over in (td.parallel, td.unordered):
        spreading(over)(bins, keys)
    np.testing.assert_array_equal(bins, np.bincount(keys, minlength=7))


def test_an_index_space_has_a_limit(compute_tier):
    @td.kernel
    def count(sizes: Array[i32], n: int) -> int:
        total = 0
        for _, _, _ in td.grid(sizes[0], n, n):
            total += 1
        return total

    assert count(np.int32([3]), 5) == 75
    assert count(np.int32([0]), 1 << 20) == 0
    with pytest.raises(ValueError, match="index space"):
        count(np.int32([1 << 12]), 1 << 10)


def test_a_system_that_is_called_unsolvable_has_no_solution():
    rng = np.random.default_rng(0)
    points = np.array([(*point, 1) for point in itertools.product(range(-4, 5), repeat=3)])
    box = [{axis: sign, None: 4} for axis in range(3) for sign in (1, -1)]
    refuted = 0
    for _ in range(1000):
        zero, not_negative = (rng.integers(-6, 7, (rng.integers(most), 4)) for most in (3, 5))
        rows = [
            [dict(zip((0, 1, 2, None), row, strict=True)) for row in m.tolist()] for m in (zero, not_negative)
        ]
        if is_unsolvable(rows[0], rows[1] + box):
            refuted += 1
            assert not ((points @ zero.T == 0).all(1) & (points @ not_negative.T >= 0).all(1)).any()
    assert refuted > 200
