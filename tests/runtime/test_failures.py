"""An index out of range, a failed assertion, and a loop that a driver cuts short."""

import inspect
import warnings

import numpy as np
import pytest

import treadle as td
from treadle import Array, Array2D, f32, i32

N = 3000
WILD = [N, -N - 1, N + 1, 1 << 20, 2**31 - 1, -(2**31)]


def line_with(function, text):
    lines, first = inspect.getsourcelines(getattr(function, "py_func", function))
    (found,) = (first + number for number, line in enumerate(lines) if text in line)
    return rf"line {found}\b"


def keys_with(*changes, dtype=np.int32):
    """Every index in order, but for the given pairs of a position and an index."""
    keys = np.arange(N, dtype=dtype)
    for position, index in changes:
        keys[position] = index
    return keys


def zeros(n=N):
    return np.zeros(n, np.int32)


@td.kernel
def gather(table: Array[i32], keys: Array[i32], out: Array[i32]):
    for i in range(len(out)):
        out[i] = table[keys[i]]


def test_a_negative_index_counts_from_the_end(tier):
    table, keys, out = keys_with() * 3, np.arange(-N, N, 2, np.int32), zeros()
    gather(table, keys, out)
    np.testing.assert_array_equal(out, table[keys])


@pytest.mark.parametrize("position", [0, 1027, N - 1])
def test_an_index_error_names_the_kernel_the_line_and_the_array(tier, position):
    for index in WILD:
        with pytest.raises(IndexError, match=line_with(gather, "table[keys")) as raised:
            gather(zeros(), keys_with((position, index)), zeros())
        assert "`gather`" in str(raised.value) and "`table`" in str(raised.value)
    gather(zeros(), keys_with(), zeros())


def test_an_array_that_is_too_short_or_empty(tier):
    for length in (N - 1, N - 4, 1, 0):
        with pytest.raises(IndexError, match="`keys`"):
            gather(zeros(), zeros(length), zeros())
    with pytest.raises(IndexError, match="`table`"):
        gather(zeros(0), zeros(), zeros())


@pytest.mark.parametrize(
    ("dtype", "index"), [(np.uint32, 2**32 - 1), (np.int64, 2**32), (np.uint64, 2**64 - 1)]
)
def test_an_index_of_another_type_does_not_wrap_into_range(compute_tier, dtype, index):
    @td.kernel
    def wide(table: Array[i32], keys: Array[dtype], out: Array[i32]):
        for i in range(len(out)):
            out[i] = table[keys[i]]

    with pytest.raises(IndexError, match="`table`"):
        wide(zeros(), keys_with((5, index), dtype=dtype), zeros())


def test_each_axis_is_checked_by_itself(tier):
    @td.kernel
    def shifted(x: Array2D[f32], down: int, right: int, out: Array2D[f32]):
        for i, j in td.grid(4, 4):
            out[i, j] = x[i + down, j + right]

    x, out = np.ones((6, 6), np.float32), np.zeros((4, 4), np.float32)
    for down, right, axis in ((0, 3, 1), (3, 0, 0), (1, -7, 1)):
        with pytest.raises(IndexError, match=f"axis {axis} of array `x`"):
            shifted(x, down, right, out)
    shifted(x, 2, -6, out)
    assert out.all()


@pytest.mark.parametrize("which", range(3))
def test_vectors_and_local_arrays_are_checked_too(tier, which):
    @td.kernel
    def parts(keys: Array[i32], which: int, out: Array[i32]):
        for i in range(len(out)):
            vector, fixed, scratch = td.ivec3(i), [i, 2, 3], td.local(i32, 3)
            scratch[keys[i] if which == 0 else 0] = 1
            out[i] = vector[keys[i] if which == 1 else 0] + fixed[keys[i] if which == 2 else 0] + scratch[1]

    parts(np.int32([2, -3]), which, zeros(2))
    for index in (3, -4, 1 << 28):
        with pytest.raises(IndexError, match=["`scratch`", "`vector`", "`fixed`"][which]):
            parts(np.int32([0, index]), which, zeros(2))


@td.kernel
def wreck(keys: Array[i32], form: int, out: Array[i32], small: Array[td.u8]):
    if form == 0:
        for i in td.parallel(len(keys), assume_independent=True):
            out[keys[i]] = -1
    elif form == 1:
        for i in range(len(keys)):
            out[keys[i]] += 1
    elif form == 2:
        for i in range(len(keys) + 9):
            out[i] = -1
    elif form == 3:
        for i in range(len(keys) + 9):
            small[i] = td.u8(1)
    else:
        out[keys[7]] = -1


@pytest.mark.parametrize("form", range(5))
def test_no_other_memory_is_touched(compute_tier, form):
    for index in WILD:
        memory, small = np.full(3 * N, 77, np.int32), np.full(3 * N, 77, np.uint8)
        before, out, after = (td.full(N, 77, i32) for _ in range(3))
        keys = td.resident(keys_with((7, index)))
        with pytest.raises(IndexError):
            wreck(keys_with((7, index)), form, memory[N:-N], small[N:-N])
        wreck(keys, form, out, td.zeros(N, td.u8))
        with pytest.raises(IndexError):
            out.read()
        for untouched in (memory[:N], memory[-N:], small[:N], small[-N:], before.read(), after.read()):
            assert (untouched == 77).all()
        np.testing.assert_array_equal(keys.read(), keys_with((7, index)))


def test_code_that_does_not_run_cannot_fail(tier):
    @td.kernel
    def guarded(x: Array[i32], nothing: Array[i32], out: Array[i32]):
        for i in range(len(nothing)):
            for _ in range(nothing[0]):
                out[i] = 5
        for i in range(len(out)):
            out[i] = x[i - 1] if i < len(x) and x[i] > 0 else -1
            for _ in range(len(nothing)):
                out[i] += x[1 << 20]
            if i >= len(x) or x[i] == 0:
                continue
            out[i] += x[i]

    out = zeros(6)
    guarded(np.int32([0, 2, 3]), zeros(0), out)
    assert out.tolist() == [-1, 2, 5, -1, -1, -1]


def test_a_constant_index_out_of_range_matters_only_where_it_runs(tier):
    @td.kernel
    def constants(x: Array[i32], out: Array[i32]):
        for i in range(len(out)):
            scratch = td.local(i32, 3)
            scratch[x[i] % 3] = 1
            if i > len(out):
                scratch[0] = x[-1]
            if x[i] > 5:
                assert x[i] > 6
                scratch[x[i] - x[i] + 7] = 2
            out[i] = scratch[x[0]]

    out = zeros(2)
    constants(np.int32([1, 2]), out)
    assert out.tolist() == [1, 0]
    with pytest.raises(IndexError):
        constants(np.int32([1, 9]), out)


def test_a_local_array_that_is_never_read_is_still_checked(tier):
    @td.kernel
    def unread(x: Array[i32], out: Array[i32]):
        for i in range(len(out)):
            scratch = td.local(i32, 3)
            scratch[x[i]] = 1
            out[i] = i

    unread(zeros(), zeros())
    with pytest.raises(IndexError, match=line_with(unread, "scratch[x")):
        unread(keys_with(), zeros())


def test_an_index_whose_value_is_not_used_is_still_checked(compute_tier):
    @td.kernel
    def idle(x: Array[i32]):
        for i in range(len(x)):
            _ = x[i + 1]

    with pytest.raises(IndexError):
        idle(zeros())


def checked(value):
    assert value >= 0, "it must not be negative"
    return value


def test_an_assertion_gives_its_message_and_its_lines(tier):
    @td.kernel
    def copy(x: Array[i32], out: Array[i32]):
        for i in range(len(out)):
            out[i] = checked(x[i])

    copy(keys_with(), zeros())
    with pytest.raises(AssertionError, match=r"`copy`.*must not be negative") as raised:
        copy(keys_with((2999, -1)), zeros())
    assert raised.match(line_with(checked, "assert")) and raised.match(line_with(copy, "checked("))


@td.kernel
def stages(first: Array[i32], second: Array[i32], third: Array[i32], out: Array[i32]):
    for i in range(len(out)):
        assert first[i] < N
        out[i] = first[second[i]]
    for i in range(len(out)):
        out[i] += second[third[i]]


def test_the_earliest_loop_then_the_earliest_line_is_raised(tier):
    good, early, late = keys_with(), keys_with((0, N)), keys_with((N - 1, N))
    with pytest.raises(AssertionError, match=line_with(stages, "assert")):
        stages(late, early, early, zeros())
    with pytest.raises(IndexError, match=line_with(stages, "first[second")):
        stages(good, late, early, zeros())
    with pytest.raises(IndexError, match=line_with(stages, "second[third")):
        stages(good, good, early, zeros())


def test_lines_count_as_they_are_written(tier):
    @td.kernel
    def arms(x: Array[i32], out: Array[i32]):
        for i in range(len(out)):
            if i % 2:
                out[i] = x[i + 1]
            else:
                assert i > 0
                continue

    with pytest.raises(IndexError):
        arms(zeros(), zeros())


def test_a_failure_ends_its_iteration(tier):
    @td.kernel
    def chase(links: Array[i32], out: Array[i32]):
        for i in range(len(out)):
            at = i
            while at != -1:
                assert at != 1
                at = links[at]
            out[i] = at

    # Were the iteration to go on from element 0 or with a zero, it would fail the assertion or never end.
    with pytest.raises(IndexError):
        chase(np.int32([2, 1, 9]), zeros(1))


def test_a_failure_outside_the_loops_ends_the_call(compute_tier):
    @td.kernel
    def prefix(x: Array[i32], out: Array[i32]):
        count = 0
        for i in range(len(x)):
            count += x[i]
        assert count <= len(out), "too many"
        for i in range(count):
            out[i] = 1

    memory = zeros()
    prefix(np.int32([2, 3]), memory[:5])
    with pytest.raises(AssertionError, match="too many"):
        prefix(np.int32([2000, 3]), memory[:5])
    assert memory.sum() == 5


def test_the_earliest_call_is_raised_and_marks_only_what_it_writes(tier):
    table, first, second, sound = (td.resident(zeros()) for _ in range(4))
    gather(table, td.resident(zeros(1)), first)
    gather(table, td.resident(keys_with((0, N))), second)
    gather(table, td.resident(keys_with()), sound)
    for array in ("`keys`", "`table`"):
        with pytest.raises(IndexError, match=array):
            td.wait()
    with pytest.raises(IndexError, match="`table`"):
        second.read()
    assert not sound.read().any() and not table.read().any()


def test_a_loop_that_runs_in_order_fails_where_python_does(cpu):
    @td.kernel
    def running(x: Array[i32]):
        for i in range(1, len(x)):
            assert i < 9
            x[i] += x[i - 1] + x[i * 1000]

    with warnings.catch_warnings(action="ignore"), pytest.raises(IndexError):
        running(zeros())


@td.kernel
def spin(trips: Array[i32], repeats: int, out: Array[i32]):
    for i in range(len(out)):
        state = 0
        for _ in range(repeats):
            k = 0
            while k < trips[i]:
                state = (state ^ k) * 3 + 1
                k += 1
        out[i] = state


@pytest.mark.parametrize(("trips", "repeats"), [(1000, 3), (65_500, 1), (65_534, 1), (70_000, 1), (300, 300)])
def test_a_long_loop_is_right_or_a_device_error(tier, trips, repeats):
    state = 0
    for k in list(range(trips)) * repeats:
        state = ((state ^ k) * 3 + 1) % 2**32
    lengths, out = zeros(70), zeros(70)
    lengths[33] = trips
    try:
        spin(lengths, repeats, out)
    except td.DeviceError as error:
        (adapter,) = (each for each in td.adapters() if each.tier == tier)
        assert adapter.software and trips * repeats > 60_000 and "cut a loop short" in str(error)
        spin(zeros(70), 1, out)
    else:
        assert out.view(np.uint32).tolist() == [0] * 33 + [state] + [0] * 36


def test_a_long_loop_beside_a_reduction_is_right_or_a_device_error(compute_tier):
    @td.kernel
    def count(trips: Array[i32]):
        total = 0
        for i in range(len(trips)):
            for k in range(trips[i]):
                total += (k * k) & 1
        return total

    try:
        assert count(np.int32([4, 200_000, 6] * 100)) == 100 * 100_005
    except td.DeviceError:
        assert next(each for each in td.adapters() if each.tier == compute_tier).software


@pytest.mark.parametrize(
    ("start", "stop"), [(0, 5), (1, 5), (1, 6), (1, 7), (-2, 3), (-6, -4), (4, 2), (7, 7)]
)
def test_checks_that_are_made_before_an_inner_loop_miss_nothing(tier, start, stop):
    @td.kernel
    def window(ends: td.Array[td.i32], a: td.Array[td.i32], out: td.Array[td.i32]) -> None:
        for i in range(len(out)):
            total = 0
            for k in range(ends[0], ends[1] - i):
                total = 3 * total + a[k - 1]
            out[i] = total

    arguments = np.array([start, stop], np.int32), np.arange(1, 6, dtype=np.int32)
    expected, out = np.zeros((2, 20), np.int32)
    try:
        window.py_func(*arguments, expected)
    except IndexError:
        with pytest.raises(IndexError, match=r"a\[k - 1\]"):
            window(*arguments, out)
    else:
        window(*arguments, out)
        np.testing.assert_array_equal(out, expected)
