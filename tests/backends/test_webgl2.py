"""The WebGL2 tier: what it takes, what it declines, and that its bits are NumPy's."""

import math
import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle as td
from tests.processes import needs_fork
from treadle import Array, Array2D, Array4D, f32, i32, u32

# ARM has no wheels of the libraries that this imports.
launch = pytest.importorskip("treadle.backends.webgl2.launch", exc_type=ModuleNotFoundError)

ROW = 16384

pytestmark = pytest.mark.usefixtures("webgl2")


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def integers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-100, 100, shape, np.int32)


def assert_same_bits(found, expected):
    assert found.dtype == expected.dtype
    if found.dtype.kind == "f":
        found, expected = (np.where(np.isnan(each), np.float32("nan"), each) for each in (found, expected))
    np.testing.assert_array_equal(found.view(np.uint32), expected.view(np.uint32))


def assert_as_python(kernel, *args):
    expected = [each.copy() if isinstance(each, np.ndarray) else each for each in args]
    assert kernel(*args) == kernel.py_func(*expected)
    for found, wanted in zip(args, expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


def line_of(kernel, offset):
    """Counted from the `def`."""
    return f"line {kernel.py_func.__code__.co_firstlineno + 1 + offset}\\b"


def run_script(tmp_path, text, **environment):
    script = tmp_path / "script.py"
    prelude = """
        import numpy as np
        import treadle as td

        @td.kernel
        def double(x: td.Array[td.f32]) -> None:
            for i in range(len(x)):
                x[i] *= 2.0
    """
    script.write_text(textwrap.dedent(prelude) + textwrap.dedent(text))
    environment = {**os.environ, "TREADLE_PREFER": "webgl2", **environment}
    return subprocess.run(
        [sys.executable, script], capture_output=True, text=True, timeout=120, env=environment
    )


@td.kernel
def saxpy(a: f32, x: Array[f32], y: Array[f32]) -> None:
    for i in range(len(y)):
        y[i] = a * x[i] + y[i]


@pytest.mark.parametrize("n", [0, 1, 7, ROW - 1, ROW, ROW + 1, 70 * ROW + 3])
def test_every_size_is_one_draw(n):
    x, y = floats(n), floats(n, seed=1)
    expected = np.float32(1.7) * x + y
    with td.trace() as report:
        saxpy(1.7, x, y)
    assert_same_bits(y, expected)
    assert (report.tier, report.dispatches) == ("webgl2", min(n, 1))


def test_skipped_elements_survive_and_copies_keep_every_bit():
    @td.kernel
    def some(keep: Array[bool], x: Array[f32], y: Array[f32]) -> None:
        for i in range(3, len(y) - 2):
            if not keep[i]:
                continue
            y[i] = x[i]

    x, y = np.random.default_rng(0).integers(0, 2**32, (2, 40_001), np.uint32)
    x[3:7] = 1, 0x7F800001, 0xFFC12345, 0x80000000
    keep = np.arange(len(x)) % 7 != 0
    expected = y.copy()
    expected[3:-2] = np.where(keep, x, y)[3:-2]
    some(keep, x.view(np.float32), y.view(np.float32))
    np.testing.assert_array_equal(y, expected)


def test_stencil_interior():
    @td.kernel
    def smooth(u: Array2D[f32], out: Array2D[f32]) -> None:
        h, w = u.shape
        for i, j in td.grid(range(1, h - 1), range(1, w - 1)):
            out[i, j] = 0.3 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])

    u, out = floats(190, 211), floats(190, 211, seed=1)
    expected = out.copy()
    expected[1:-1, 1:-1] = np.float32(0.3) * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    smooth(u, out)
    assert_same_bits(out, expected)


@td.kernel
def four_axes(a: Array4D[i32]) -> None:
    for i, j, k, m in td.grid(range(1, 3), range(3, -1, -2), 5, range(0, 6, 4)):
        a[i, j, k, m] += 1000 * i + 100 * j + 10 * k + m


@td.kernel
def transposed(a: Array2D[i32]) -> None:
    for i in range(a.shape[1]):
        for j in range(a.shape[0]):
            a[j, i] = 100 * i + j


@td.kernel
def edges(a: Array2D[i32]) -> None:
    for i in range(len(a)):
        a[i, i] = i
    for i in range(len(a)):
        a[i, -1] += a[i, 0]
    for j in range(1, 4):
        a[0, -j] = j


@td.kernel
def respelled(a: Array[i32]) -> None:
    for i, j in td.grid(4, 5):
        if a[i * 5 + j] > 0:
            a[j + 5 * i] = i
        else:
            a[(i + 1) * 5 + j - 5] = j


@td.kernel
def red_black(a: Array2D[i32]) -> None:
    for i, k in td.grid(range(1, 6), 3, assume_independent=True):
        j = 1 + 2 * k + i % 2
        a[i, j] = a[i - 1, j] + a[i + 1, j] + a[i, j - 1] + a[i, j + 1]


@td.kernel
def accumulating(a: Array[i32]) -> None:
    for i in range(len(a)):
        if i % 3 == 0:
            a[i] = 1
        for k in range(i % 5):
            a[i] = 2 * a[i] + k
        while a[i] > 10:
            a[i] -= 7


@pytest.mark.parametrize(
    ("kernel", "shape"),
    [
        (four_axes, (3, 4, 5, 6)),
        (transposed, (5, 7)),
        (transposed, (0, 7)),
        (edges, (6, 8)),
        (respelled, (23,)),
        (red_black, (7, 8)),
        (accumulating, (50,)),
    ],
)
def test_index_forms(kernel, shape):
    assert_as_python(kernel, integers(*shape))


def test_each_element_finds_its_iteration_whatever_the_strides():
    @td.kernel
    def flat(a: Array[i32], base: i32, s: i32, t: i32, h: i32, w: i32) -> None:
        for i, j in td.grid(h, w):
            a[base + s * i + t * j] = 1000 + 10 * i + j

    @td.kernel
    def stepped(a: Array[i32], start: i32, stop: i32, step: i32) -> None:
        for i in range(start, stop, step):
            a[i] = 1000 + i

    rng = np.random.default_rng(0)
    for _ in range(60):
        h, w, short, gap = map(int, rng.integers([0, 0, 1, 1], [6, 6, 4, 4]))
        s, t = (short * w + gap, short) if rng.random() < 0.5 else (short, short * h + gap)
        s, t = s * int(rng.choice([-1, 1])), t * int(rng.choice([-1, 1]))
        assert_as_python(flat, integers(250), 120, s, t, h, w)
        start, stop = map(int, rng.integers(0, 40, 2))
        assert_as_python(stepped, integers(40), start, stop, t)


@td.struct
class Body:
    position: td.vec3
    kind: i32
    spin: td.vec4


def test_reads_of_every_element_type():
    @td.kernel
    def mixed(
        bodies: Array[Body],
        v: Array[td.vec3],
        m: Array[td.mat2],
        small: Array[td.u8],
        by: td.vec2,
        on: bool,
        out: Array[f32],
    ) -> None:
        for i in range(len(out)):
            body = bodies[len(out) - 1 - i]
            whole = body.kind + small[i] if on else 0
            out[i] = body.position.y * by.x + body.spin.w + v[i][i % 3] * by.y + m[i][1, 0] + f32(whole)

    n = ROW // 2 + 1
    bodies = np.zeros(n, Body.dtype)
    bodies["position"], bodies["kind"], bodies["spin"] = floats(n, 3), integers(n), floats(n, 4)
    v, m, small, out = floats(n, 3, seed=1), floats(n, 2, 2, seed=2), integers(n).astype(np.uint8), floats(n)
    mixed(bodies, v, m, small, (2.0, 3.0), True, out)
    back, i = bodies[::-1], np.arange(n)
    expected = back["position"][:, 1] * 2 + back["spin"][:, 3] + v[i, i % 3] * 3 + m[:, 1, 0]
    assert_same_bits(out, expected + (back["kind"] + small).astype(np.float32))


def test_top_level_statements_see_each_other():
    @td.kernel
    def staged(k: Array[i32], a: Array[i32], b: Array[i32], flags: Array[td.u8]) -> tuple[i32, bool]:
        n = k[0]
        a[0] = 7
        a[k[1]] = 9
        a[n] = a[0] + 1
        flags[n] = td.u8(200)
        flags[1] = td.u8(n)
        for i in range(1, n):
            a[i] += a[0] * k[i]
        if a[1] > k[2]:
            shift = a[1]
            for i in range(len(b)):
                b[i] = a[i] + shift
        else:
            shift = 3
            b[-1] = 5
        for i in range(len(a)):
            a[i] -= b[i] * shift
        return a[0] + shift, n > 2

    for k in ([4, 0, -1000, 3], [4, 4, 1000, 3], [0, 5, 0, 0], [1, 1, 0, 0]):
        assert_as_python(
            staged, np.array(k, np.int32), integers(9), integers(9, seed=1), np.ones(7, np.uint8)
        )


def test_local_arrays():
    @td.kernel
    def tables(k: Array[i32], out: Array[i32]) -> None:
        shared = td.local(i32, 100)
        shared[k[0]] = 5
        for i in range(len(out)):
            own = [1, 2, 3]
            own[i % 3] = shared[i]
            out[i] = own[k[i] % 3]

    k = abs(integers(99))
    assert_as_python(tables, k, integers(99))


def test_a_scalar_and_residents_from_other_tiers():
    x, y = td.resident(floats(ROW + 5)), td.full(ROW + 5, 0.5, f32)
    expected = np.full(ROW + 5, 0.5, np.float32)
    for tier in ("webgl2", "webgpu", "webgl2", "webgl2", "cpu", "webgl2"):
        with td.using(prefer=[tier, "cpu"]):
            saxpy(td.scalar(1.5, f32), x, y)
        expected = np.float32(1.5) * floats(ROW + 5) + expected
    copied = td.copy(y)
    y.fill(3.0)
    saxpy(1.0, copied, y)
    assert_same_bits(copied.read(), expected)
    assert_same_bits(y.read(), expected + 3)


def test_a_resident_stays_on_the_device():
    x, y = td.resident(floats(100)), td.zeros(100)
    with td.trace() as report:
        for _ in range(5):
            saxpy(1.0, x, y)
    assert (report.uploads, report.readbacks, report.dispatches) == (1, 0, 5)


def pairs(values, dtype):
    return [each.ravel().copy() for each in np.meshgrid(np.array(values, dtype), np.array(values, dtype))]


def apply(function, x, y, dtype):
    element, result = x.dtype, np.dtype(dtype)

    @td.kernel
    def each(x: Array[element], y: Array[element], out: Array[result]) -> None:
        for i in range(len(out)):
            out[i] = function(x[i], y[i])

    out = np.zeros(len(x), dtype)
    each(x, y, out)
    return out


FLOAT_EDGES = [0.0, -0.0, 1.0, -1.0, 0.1, 2.5, -3.5, 1e-12, 1e15, 3e9, -3e9, 5e9, np.inf, -np.inf, np.nan]
ARITHMETIC = {
    "contraction": lambda a, b: a * b + a,
    "reassociation": lambda a, b: (a + b) - a,
    "division": lambda a, b: a / b,
    "root": lambda a, b: np.sqrt(a) + b,
    "rounding": lambda a, b: np.floor(a) * np.ceil(b) + np.trunc(a),
}
INTEGER_ARITHMETIC = {
    "floor_divide": lambda a, b: a // b,
    "remainder": lambda a, b: a % b,
    "constant_divisor": lambda a, b: a // 7 + b % 10,
    "left": lambda a, b: a << b,
    "right": lambda a, b: a >> b,
    "wrapping": lambda a, b: a * b + abs(a) - ~b,
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_float_arithmetic_is_numpys(name):
    edge_x, edge_y = pairs(FLOAT_EDGES, np.float32)
    x, y = np.concatenate([edge_x, floats(5000)]), np.concatenate([edge_y, floats(5000, seed=1)])
    with np.errstate(all="ignore"):
        assert_same_bits(apply(ARITHMETIC[name], x, y, np.float32), ARITHMETIC[name](x, y))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
@pytest.mark.parametrize("name", INTEGER_ARITHMETIC)
def test_integer_arithmetic_is_numpys(name, dtype):
    values = np.array([0, 1, -1, 2, -2, 3, 7, -7, 31, 32, 33, 2**31 - 1, -(2**31), 123456789], np.int32)
    x, y = pairs(values.view(dtype), dtype)
    with np.errstate(all="ignore"):
        assert_same_bits(apply(INTEGER_ARITHMETIC[name], x, y, dtype), INTEGER_ARITHMETIC[name](x, y))


def test_conversions_and_bit_counts():
    x = np.array(FLOAT_EDGES, np.float32)
    wide = np.nan_to_num(x.astype(np.float64))
    assert_same_bits(
        apply(lambda a, b: i32(a), x, x, np.int32), wide.clip(-(2**31), 2**31 - 1).astype(np.int32)
    )
    assert_same_bits(apply(lambda a, b: u32(a), x, x, np.uint32), wide.clip(0, 2**32 - 1).astype(np.uint32))
    words = np.random.default_rng(0).integers(0, 2**32, 5000, np.uint32)
    assert_same_bits(apply(lambda a, b: f32(a), words, words, np.float32), words.astype(np.float32))
    counts = apply(lambda a, b: u32(td.popcount(a)), words, words, np.uint32)
    assert_same_bits(counts, np.bitwise_count(words).astype(np.uint32))


MATHS = {
    "exponential": lambda a, b: math.exp(a) + math.tanh(b) + math.erf(a),
    "logarithm": lambda a, b: math.log(abs(a)) + abs(a) ** b,
    "trigonometry": lambda a, b: math.sin(1000.0 * a) + math.atan2(a, b),
    "fma": lambda a, b: td.fma(a, b, -(a * b)),
    "others": lambda a, b: min(a, b) + a % b + f32(round(4.0 * a)) + td.random(7, i32(1000.0 * a)),
}


@pytest.mark.parametrize("name", MATHS)
def test_maths_has_the_cpu_tiers_bits(name):
    x, y = floats(5000), floats(5000, seed=1)
    with td.using(prefer=["cpu"]):
        expected = apply(MATHS[name], x, y, np.float32)
    assert_same_bits(apply(MATHS[name], x, y, np.float32), expected)


def test_fast_maths_is_close():
    @td.kernel(math="fast")
    def wave(x: Array[f32]) -> None:
        for i in range(len(x)):
            x[i] = td.fma(math.sin(x[i]), 3.0, math.exp(x[i]) / math.sqrt(2.0 + abs(x[i])))

    x = floats(1000)
    expected = 3 * np.sin(x) + np.exp(x) / np.sqrt(2 + abs(x))
    wave(x)
    np.testing.assert_allclose(x, expected, rtol=1e-3, atol=1e-3)


@td.kernel
def fallible(index: Array[i32], x: Array[f32], out: Array[f32], n: i32) -> None:
    first = index[n]
    for i in range(len(index)):
        assert index[i] != 13, "unlucky"
        out[i] = x[index[i]]
    for i in range(first):
        out[i] += x[i]


@pytest.mark.parametrize(
    ("index", "room", "n", "error", "offset", "name"),
    [
        ([0, 1, 2], 3, 3, IndexError, 1, "`index`"),
        ([0, 99, 13], 3, 0, AssertionError, 3, "unlucky"),
        ([0, 1, -6], 3, 0, IndexError, 4, "`x`"),
        ([0, 1, 2], 2, 0, IndexError, 4, "`out`"),
        ([0, 1, 2], 0, 0, IndexError, 4, "`out`"),
        ([4, 1, 2], 3, 0, IndexError, 6, "`out`"),
        ([4, 1, 99], 3, 0, IndexError, 4, "`x`"),
    ],
)
def test_the_earliest_failure_is_raised(index, room, n, error, offset, name):
    with pytest.raises(error, match=line_of(fallible, offset)) as caught:
        fallible(np.array(index, np.int32), floats(5), floats(room), n)
    assert name in str(caught.value)
    assert_as_python(fallible, np.array([2, -1, 0], np.int32), floats(5), floats(3), 0)


def test_a_failure_far_into_a_loop_that_stores_nothing():
    @td.kernel
    def search(n: i32, bad: Array[i32]) -> None:
        for i in range(n):
            assert i != bad[0]

    n = 5_000_000
    search(n, np.array([n], np.int32))
    with pytest.raises(AssertionError):
        search(n, np.array([n - 1], np.int32))


def test_a_failure_marks_a_resident():
    out = td.zeros(3)
    fallible(td.resident(np.array([0, 1, 7], np.int32)), floats(5), out, 0)
    with pytest.raises(IndexError):
        out.read()


def test_a_call_on_residents_does_not_wait_for_its_draws_or_its_error(monkeypatch):
    index, x, out = td.resident(np.array([0, 1, 7], np.int32)), td.resident(floats(5)), td.zeros(3)
    fallible(index, x, out, 0)
    with pytest.raises(IndexError):
        td.wait()
    returned, waited_out, run = threading.Event(), [], launch._RunningCall.run
    monkeypatch.setattr(
        launch._RunningCall, "run", lambda *args: waited_out.append(not returned.wait(10)) or run(*args)
    )
    fallible(index, x, out, 0)
    returned.set()
    with pytest.raises(IndexError):
        out.read()
    assert waited_out == [False]


def test_a_queued_call_that_runs_out_of_memory_marks_what_it_writes(monkeypatch):
    def exhausted(*args):
        raise MemoryError("no room")

    x, y = td.resident(floats(5)), td.zeros(5)
    monkeypatch.setattr(launch._RunningCall, "run", exhausted)
    saxpy(1.0, x, y)
    with pytest.raises(MemoryError, match=r"saxpy.*no room"):
        y.read()
    assert_same_bits(x.read(), floats(5))


def test_a_long_loop_is_right_or_refused():
    @td.kernel
    def spin(x: Array[u32], trips: Array[i32]) -> None:
        for i in range(len(x)):
            for _ in range(trips[i]):
                x[i] = x[i] * 5 + 1

    x, trips = np.zeros(40, np.uint32), np.full(40, 3, np.int32)
    trips[33] = 100_000
    if any(each.tier == "webgl2" and "llvmpipe" in each.name for each in td.adapters()):
        with pytest.raises(td.DeviceError, match="cut a loop short"):
            spin(x, trips)
        trips[33] = 60_000
    spin(x, trips)
    assert x.tolist() == [(pow(5, int(count), 2**34) - 1) // 4 for count in trips]


@td.kernel
def reduces(x: Array[f32], y: Array[f32]) -> f32:
    total = 0.0
    for i in range(len(x)):
        total += x[i] * y[i]
    return total


@td.kernel
def scatters(x: Array[i32], y: Array[i32]) -> None:
    for i in range(len(x)):
        y[x[i] & 3] += 1


@td.kernel
def two_arrays(x: Array[f32], y: Array[f32]) -> None:
    for i in range(len(x)):
        x[i], y[i] = y[i], x[i]


@td.kernel
def two_elements(x: Array[f32], y: Array[f32]) -> None:
    for i in range(len(x) // 2):
        y[2 * i] = x[i]
        y[2 * i + 1] = x[i]


@td.kernel
def whole_rows(x: Array[f32], y: Array2D[f32]) -> None:
    for i in range(len(x)):
        for j in range(i):
            y[i, j] = x[j]


@td.kernel
def vectors(x: Array[f32], y: Array[td.vec2]) -> None:
    for i in range(len(x)):
        y[i].x = x[i]


@td.kernel
def doubles(x: Array[td.f64], y: Array[f32]) -> None:
    for i in range(len(x)):
        y[i] = f32(x[i])


@td.kernel
def by_value(x: td.mat2, y: Array[f32]) -> None:
    for i in range(len(y)):
        y[i] = x[0, 1]


@td.kernel
def large_table(x: Array[i32], y: Array[i32]) -> None:
    table = td.local(i32, 1000)
    table[x[0]] = 1
    for i in range(len(y)):
        y[i] = table[i]


@td.kernel
def long_result(x: Array[f32], y: Array[f32]) -> td.i64:
    return int(x[0])


@pytest.mark.parametrize(
    ("kernel", "x", "y", "reason"),
    [
        (large_table, integers(8), integers(8), "outside its parallel loops"),
        (reduces, floats(8), floats(8), "reduces into `total`"),
        (scatters, integers(8), integers(8), "scatters into `y`"),
        (two_arrays, floats(8), floats(8), "both `x` and `y`"),
        (two_elements, floats(8), floats(8), "both `y[2 * i]` and `y[2 * i + 1]`"),
        (whole_rows, floats(8), floats(8, 8), "stores to `y[i, j]`"),
        (vectors, floats(8), floats(8, 2), "whose elements are of another type"),
        (doubles, np.ones(8), floats(8), "64-bit"),
        (long_result, floats(8), floats(8), "returns a 64-bit number"),
        (by_value, floats(2, 2), floats(8), "`x` is passed by value"),
    ],
)
def test_the_rest_is_declined_with_a_reason(kernel, x, y, reason):
    with pytest.raises(td.TierError) as caught:
        kernel(x, y)
    assert reason in caught.value.reasons["webgl2"]
    assert reason in kernel.explain()
    with td.using(prefer=["webgl2", "cpu"]), td.trace() as report:
        kernel(x, y)
    assert report.tier == "cpu"


@pytest.mark.parametrize(
    ("limits", "reason"), [({"storage_buffers": 1}, "reads 2"), ({"binding_bytes": 64}, "400")]
)
def test_limits_decline(limits, reason):
    with td.using(limits=limits), pytest.raises(td.TierError, match=reason):
        saxpy(1.0, floats(100), floats(100))


def test_threads_share_the_context():
    def work(seed):
        x, y = floats(1000, seed=seed), np.zeros(1000, np.float32)
        with td.using(prefer=["webgl2"]):
            for _ in range(8):
                saxpy(1.0, x, y)
        return y

    with ThreadPoolExecutor(4) as pool:
        for seed, y in enumerate(pool.map(work, range(8))):
            np.testing.assert_allclose(y, 8 * floats(1000, seed=seed), rtol=1e-6)


def test_shaders_are_desktop_glsl_too():
    from treadle.backends.webgl2.driver import WebGl2Driver
    from treadle.backends.webgl2.textures import Textures

    context = WebGl2Driver().context
    context.version = "#version 330 core"
    context.call(lambda: Textures(context))
    shaders = fallible.source("webgl2").split("#version")[1:]
    programs = [
        context.call(lambda shader=shader: context.program(f"#version{shader}")) for shader in shaders
    ]
    assert len(programs) > 2


@needs_fork
def test_a_process_is_quiet_and_its_forked_child_does_not_hang(tmp_path):
    done = run_script(
        tmp_path,
        """
        import os, sys, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        x = td.resident(np.ones(4, np.float32))
        double(x)
        if os.fork() == 0:
            try:
                x.read()
            except td.DeviceError as error:
                print("fork" in str(error))
            with td.using(prefer=["webgl2", "cpu"]):
                double(y := np.ones(5, np.float32))
            print(y[0])
            sys.exit()
        os.wait()
        print(x.read()[0])
        """,
    )
    assert (done.stdout.split(), done.stderr) == (["True", "2.0", "2.0"], "")


@pytest.mark.skipif(sys.platform != "linux", reason="it hides EGL's drivers")
def test_with_no_device_there_is_a_reason_and_still_source(tmp_path):
    done = run_script(
        tmp_path,
        """
        print(double.source("webgl2").splitlines()[0])
        try:
            double(np.ones(4, np.float32))
        except td.TierError as error:
            print(error.reasons["webgl2"])
        """,
        __EGL_VENDOR_LIBRARY_FILENAMES=str(tmp_path / "absent.json"),
    )
    assert done.stdout.startswith("#version 300 es\nno OpenGL 3.3 context could be made; install")
    assert done.stderr == ""
