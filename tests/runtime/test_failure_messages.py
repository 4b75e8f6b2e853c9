"""The numbers in the message of a failed check: an index and its length, and those of an f-string."""

import re
import warnings

import numpy as np
import pytest

import treadle as td
from treadle import Array, Array2D, f32, f64, i32, i64, u32, u64, vec2, vec4

N = 3000
LIMIT, UNIT = 12, "{metres} %s"


def zeros(n=N, dtype=np.int32):
    return np.zeros(n, dtype)


def keys_with(changes, n=N, dtype=np.int32):
    keys = zeros(n, dtype)
    keys[list(changes)] = list(changes.values())
    return keys


def shows(index, length):
    return pytest.raises(IndexError, match=re.escape(f"(index {index}, length {length})"))


@td.kernel
def gather(table: Array[i32], keys: Array[i32], out: Array[i32]):
    for i in range(len(out)):
        out[i] = table[keys[i]]


@pytest.mark.parametrize("index", [5, -6, 2**31 - 1, -(2**31)])
def test_the_index_is_as_its_author_computed_it(tier, index):
    with shows(index, 5) as raised:
        gather(zeros(5), keys_with({1027: index, 1028: 77, 2999: -99}), zeros())
    assert "in kernel `gather`: index out of range for array `table`" in str(raised.value)


@pytest.mark.parametrize("first", [0, 70_001, 299_999])
def test_the_earliest_of_many_failing_iterations_is_reported(tier, first):
    keys = np.random.default_rng(first).integers(5, 2**31, 300_000, np.int32)
    keys[:first] = 0
    with shows(keys[first], 5):
        gather(zeros(5), keys, zeros(len(keys)))


@pytest.mark.parametrize(("dtype", "index"), [(u32, 2**32 - 1), (i64, -(2**40) - 3), (u64, 2**64 - 2)])
def test_an_index_of_another_type(compute_tier, dtype, index):
    @td.kernel
    def wide(table: Array[i32], keys: Array[dtype], out: Array[i32]):
        for i in range(len(out)):
            out[i] = table[keys[i]]

    with shows(index, 7):
        wide(zeros(7), keys_with({5: index, 6: 9}, dtype=dtype), zeros())


@td.kernel
def two_lines(a: Array[i32], b: Array[i32], c: Array[i32], grid: Array2D[i32], out: Array[i32]):
    for i in range(len(out)):
        found = grid[a[i], b[i]]
        out[i] = found + a[c[i]]


def test_the_earliest_line_decides_and_then_the_earliest_iteration(tier):
    grid = np.zeros((4, 9), np.int32)
    for a, b, c, index, length in [
        ({900: 4}, {800: 11}, {3: N}, 11, 9),
        ({700: -5}, {800: 11}, {3: N}, -5, 4),
        ({800: 6}, {800: 11}, {}, 6, 4),
        ({}, {}, {30: N + 1, 31: N}, N + 1, N),
    ]:
        with shows(index, length):
            two_lines(keys_with(a), keys_with(b), keys_with(c), grid, zeros())


def test_a_grid_counts_row_by_row_and_an_inner_loop_in_order(tier):
    @td.kernel
    def window(table: Array[i32], keys: Array2D[i32], out: Array2D[i32]):
        for i, j in td.grid(out.shape[0], out.shape[1]):
            total = 0
            for k in range(3):
                total += table[keys[i, j + k]]
            out[i, j] = total

    keys = np.zeros((40, 72), np.int32)
    keys[7, 60], keys[7, 61], keys[8, 0] = 21, 22, 23
    with shows(21, 2):
        window(zeros(2), keys, np.zeros((40, 70), np.int32))


def test_code_before_between_and_after_loops(tier):
    @td.kernel
    def steps(keys: Array[i32], x: Array[i32], out: Array[i32]):
        first = x[keys[0]]
        for i in range(len(out)):
            out[i] = first + x[keys[i + 3]]
        second = td.ivec3(1, 2, 3)[keys[1]]
        for i in range(len(out)):
            out[i] += second + x[keys[i + 50]]
        out[keys[2]] = 1

    for changes, index, length in [
        ({0: 8, 4: 9}, 8, 6),
        ({9: 17, 1: 4, 50: 1000}, 17, 6),
        ({1: -4, 50: 1000}, -4, 3),
        ({55: 1000, 2: 77}, 1000, 6),
        ({2: 77}, 77, 20),
    ]:
        with shows(index, length):
            steps(keys_with(changes), zeros(6), zeros(20))


def test_large_reductions_and_scatters(compute_tier):
    @td.kernel
    def total(keys: Array[i32], bins: Array[i32], scatters: bool):
        found = 0
        if scatters:
            for i in range(len(keys)):
                bins[keys[i]] += 1
        else:
            for i in range(len(keys)):
                found += bins[keys[i]]
        return found

    keys = keys_with({500_003: 11, 500_004: 12, 500_300: 13, 599_999: 14}, 600_000)
    for scatters in (False, True):
        with shows(11, 9):
            total(keys, zeros(9), scatters)


def test_checks_that_webgl2_draws_in_parts(webgl2, monkeypatch):
    monkeypatch.setattr("treadle.backends.webgl2.launch._CHECKS_AT_ONCE", 512)
    with shows(11, 9):
        two_lines(zeros(), keys_with({1500: 11, 2900: 12}), keys_with({3: N}), zeros((4, 9)), zeros())


def test_more_reports_than_one_submission_has_room_for(webgpu, monkeypatch):
    @td.kernel
    def look_up(table: Array[i32], key: i32, out: Array[i32]):
        out[0] = table[key]

    monkeypatch.setattr("treadle.backends.webgpu.launch.LAUNCH_FAULT_WORDS", 300)
    table, outs = td.zeros(3, i32), [td.zeros(1, i32) for _ in range(12)]
    with td.trace() as report:
        for key, out in enumerate(outs, 3):
            look_up(table, key, out)
    assert report.submissions >= 2
    for key, out in enumerate(outs, 3):
        with shows(key, 3):
            out.read()


def test_a_loop_that_runs_in_order(cpu):
    @td.kernel
    def running(x: Array[i32]):
        for i in range(1, len(x)):
            x[i] += x[i - 1] + x[i * 7]

    with warnings.catch_warnings(action="ignore"), shows(21, 20):
        running(zeros(20))


def test_queued_calls_keep_their_own_numbers_after_the_arrays_change(tier):
    table, keys, outs = td.zeros(5, i32), td.zeros(9, i32), [td.zeros(9, i32) for _ in range(20)]
    for number, out in enumerate(outs):
        keys.fill(number)
        gather(table, keys, out)
    keys.fill(0)
    for number in range(5, 20):
        with shows(number, 5):
            outs[number].read()
    assert not outs[4].read().any()


def test_each_call_of_a_fused_group_has_its_own_numbers(tier):
    first, second = td.zeros(N, i32), td.zeros(N, i32)
    tables = td.zeros(5, i32), td.zeros(6, i32)
    keys = td.resident(keys_with({2000: 50})), td.resident(keys_with({10: -60}))
    with td.fuse():
        gather(tables[0], keys[0], first)
        gather(tables[1], keys[1], second)
    with shows(50, 5):
        first.read()
    with shows(-60, 6):
        second.read()


@td.kernel
def advance(keys: Array[i32]):
    for i in range(len(keys)):
        keys[i] += i
        assert keys[i] != 1001, f"reached {keys[i]:>6} at {i}"


@td.program
def walk(table: Array[i32], keys: Array[i32], out: Array[i32]):
    for _ in td.loop(max_iterations=300):
        advance(keys)
        gather(table, keys, out)


def test_a_program_and_its_saved_plan_report_the_first_round_that_fails(compute_tier, tmp_path):
    walk.plan(zeros(100), zeros(8), zeros(8)).save(tmp_path / "walk.trdl")
    for run in (walk, td.load(tmp_path / "walk.trdl")):
        with shows(105, 100):
            run(zeros(100), zeros(8), zeros(8))
        with pytest.raises(AssertionError, match="reached   1001 at 2\n"):
            run(zeros(100), keys_with({2: 999, 3: 998}, 8), zeros(8))


@pytest.mark.parametrize("shares", [False, True])
def test_an_entry_reports_its_least_global_id(compute_tier, shares):
    @td.compute(workgroup_size=(4, 4))
    def look_up(table: Array[i32], keys: Array2D[i32], out: Array2D[i32]):
        at = td.global_id()
        if shares:
            td.atomic_add(td.shared(i32, 1), 0, 1)
        out[at.y, at.x] = table[keys[at.y, at.x]]

    keys = np.zeros((8, 8), np.int32)
    keys[1, 6], keys[2, 0] = 31, 32
    with shows(31, 3):
        look_up.dispatch((2, 2), zeros(3), keys, np.zeros_like(keys))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_operations(compute_tier, dtype):
    keys = keys_with({20_011: -201, 20_012: 300, 20_100: 400, 50_000: 500}, 60_001, dtype)
    for operation in (
        lambda: td.take(zeros(200), keys),
        lambda: td.histogram(keys, 200),
        lambda: td.group_by(keys, 200),
        lambda: td.scatter_add(zeros(200), keys, 1),
        lambda: td.scatter_add(zeros(200, np.float32), keys, 1),
    ):
        with shows(-201, 200):
            operation()


def test_a_draw_reports_its_first_pixel(canvas_on):
    @td.fragment
    def shade(pos: vec2, keys: Array2D[i32], levels: Array[f32]) -> vec4:
        return vec4(levels[keys[int(pos.y), int(pos.x)]])

    canvas, keys = canvas_on(40, 30), np.zeros((30, 40), np.int32)
    keys[11, 38], keys[12, 1] = -9, 10
    shade.draw(canvas, keys, zeros(4, np.float32))
    with shows(-9, 4):
        canvas.read()


def test_overlapping_triangles_report_the_numbers_of_one_of_them(canvas_on):
    @td.vertex
    def place(position: vec2, instance: i32, keys: Array[f32]) -> tuple[vec4, f32]:
        return vec4(position.x, position.y, 0.0, 1.0), keys[instance]

    @td.fragment
    def shade(key: f32, levels: Array[f32]) -> vec4:
        return vec4(levels[int(key)])

    arguments = {"keys": np.float32([16.5, 32.5, 64.5, 0.5]), "levels": zeros(4, np.float32)}
    td.draw(canvas := canvas_on(8, 8), place, shade, instances=4, args=arguments)
    with pytest.raises(IndexError, match=r"\(index (16|32|64), length 4\)"):
        canvas.read()
    td.draw(canvas := canvas_on(8, 8), place, shade, instances=6, args=arguments)
    with shows(4, 4):
        canvas.read()


def fails_as_python_does(kernel, *arguments):
    with pytest.raises((ValueError, AssertionError)) as expected:
        kernel.py_func(*arguments)
    with pytest.raises(expected.type) as raised:
        kernel(*arguments)
    # pytest adds lines of its own to a failed `assert`.
    assert f"`{kernel.__name__}`: {str(expected.value).splitlines()[0]}\n" in str(raised.value)


MESSAGES = {
    "one number": lambda i, v, x: _raise(i),
    "several": lambda i, v, x: _several(i, v, x),
    "formats": lambda i, v, x: _formats(i, v),
    "constants": lambda i, v, x: _constants(i, x),
    "percent": lambda i, v, x: _percent(i, v),
    "braces": lambda i, v, x: _braces(i, v),
    "sum": lambda i, v, x: _sum(i, v),
}


def _raise(i):
    raise ValueError(i)


def _several(i, v, x):
    raise ValueError(f"at {i}: {v} after {x[i - 1]}, {v > 0} {i % 2 == 0}, {(i, i + 1)} of {x.shape}")


def _formats(i, v):
    raise ValueError(f"{i:#06x} {i:,} {v:.3f} {v:+10.2e} {v!s:>8} {i=} {v:.{LIMIT}f} {v > 0:d} {{i}}")


def _constants(i, x):
    raise ValueError(f"{LIMIT:03} {UNIT} {UNIT!r} {0.1} {None} %d {len(x)} é{i}")


def _percent(i, v):
    raise ValueError("100%% at %d, %5d|%-5d|%05d %x %s %.2f %g %s" % (i, i, i, -i, i, i, v, v, UNIT))  # noqa: UP031


def _braces(i, v):
    raise ValueError("{1:.1f} {0} {{}} {unit} {0!r:>6}".format(i, v, unit=UNIT))  # noqa: UP032


def _sum(i, v):
    raise ValueError("at " + str(i) + ": " + format(v, ".2f") + " " + repr(i + 1))


@pytest.mark.parametrize("name", MESSAGES)
def test_a_message_is_the_one_that_python_gives(tier, name):
    complain = MESSAGES[name]

    @td.kernel
    def check(x: Array[f32], out: Array[f32]):
        for i in range(len(out)):
            if x[i] < 0:
                complain(i, x[i], x)
            out[i] = x[i]

    x = np.full(N, 0.25, np.float32)
    x[1234], x[1235:] = -0.1, -7
    fails_as_python_does(check, x, np.zeros_like(x))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [(u32, 2**32 - 1), (i64, -(2**62) - 1), (u64, 2**64 - 1), (f64, -0.1), (f32, np.nan), (bool, True)],
)
def test_each_type_of_number(compute_tier, dtype, value):
    @td.kernel
    def check(x: Array[dtype], scale: i32):
        for i in range(len(x)):
            assert not x[i], f"{i} holds {x[i]} of {scale}"

    fails_as_python_does(check, keys_with({77: value, 78: 1}, dtype=dtype), 3)


def test_a_message_is_evaluated_only_if_its_check_fails(tier):
    @td.kernel
    def check(x: Array[i32], names: Array[i32], out: Array[i32]):
        for i in range(len(out)):
            assert x[i] == 0, f"named {names[i]}"
            out[i] = 1

    check(zeros(), zeros(0), out := zeros())
    assert out.all()
    with pytest.raises(AssertionError, match="named 42\n"):
        check(keys_with({1: 1}), np.int32([41, 42]), out)
    with shows(2, 2):
        check(keys_with({2: 1}), np.int32([41, 42]), out)


def test_a_number_with_no_width_is_shown_as_wide_as_it_is_computed(compute_tier):
    @td.kernel
    def check(out: Array[i64], scale: Array[f64]):
        for i in range(len(out)):
            square, share = i * i, i / 3
            out[i] = square
            scale[i] *= share
            assert i < 99_998, f"{square} and {share}"

    fails_as_python_does(check, zeros(100_000, np.int64), zeros(100_000, np.float64))


@td.struct
class Body:
    mass: f32
    cell: td.ivec2


def test_vectors_and_structs(compute_tier):
    @td.kernel
    def check(bodies: Array[Body]):
        for i in range(len(bodies)):
            assert bodies[i].mass >= 0, f"{bodies[i]} in {bodies[i].cell}"

    bodies = np.array([(1, (0, 0)), (-0.1, (3, -4))], Body.dtype)
    with pytest.raises(AssertionError, match=re.escape("Body(mass=-0.1, cell=[3, -4]) in [3, -4]")):
        check(bodies)


def _two_arguments(x):
    raise ValueError("at", x[0])


def _whole_array(x):
    raise ValueError(f"{x}")


def _wrong_format(x):
    raise ValueError(f"{x[0]:d}")


def _varying_format(x):
    raise ValueError(f"{x[0]:{len(x)}}")


def _too_few(x):
    raise ValueError("%f %f" % x[0])  # noqa: UP031


def _repeated(x):
    raise ValueError("x" + x[0])


def _shouted(x):
    raise ValueError(f"{x[0]}".upper())


@pytest.mark.parametrize(
    ("complain", "cause"),
    [
        (_two_arguments, "one message"),
        (_whole_array, "cannot show"),
        (_wrong_format, "cannot be formatted"),
        (_varying_format, "known at compile time"),
        (_too_few, "takes 2 values"),
        (_repeated, "put together"),
        (_shouted, "f-string"),
    ],
)
def test_a_message_that_cannot_be_built_is_refused(cpu, complain, cause):
    @td.kernel
    def check(x: Array[f32]):
        complain(x)

    with pytest.raises(td.CompileError, match=cause):
        check(zeros(1, np.float32))
