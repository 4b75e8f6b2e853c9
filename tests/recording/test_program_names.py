"""Python's names and expressions mean in a replay what they mean in the eager run, and in plain Python."""

import itertools

import numpy as np
import pytest

import treadle as td
from tests.recording.test_programs import add, total_of
from treadle import Array, f32, f64, i32, u32


@td.kernel
def pick(x: Array[f32], picked: td.AppendList[u32]) -> None:
    picked.reset()
    for i in td.unordered(len(x)):
        if x[i] > 2.0:
            picked.append(td.u32(i))


def predicate_is_a_def(x):
    total = total_of(x)

    def goes_on():
        return total < 10

    for _ in td.loop(goes_on, max_iterations=9):
        add(x, 1.0)
        total = total_of(x)
    return total


def carries_a_slot(x):
    slot, last = td.arena().allocate("slot", f32), 0.0
    for _ in td.loop(max_iterations=3):
        slot.assign(slot + 1)
        last = slot
    slot.assign(9.0)
    return last


def carries_a_count(x):
    picked, last, total = td.append_list(u32, 3), 0, 0
    for _ in td.loop(max_iterations=3):
        add(x, 1.0)
        pick(x, picked)
        total += last
        last = picked.count
    return total


def names_an_array_before_the_swap(x):
    other = td.full(3, 7.0)
    for _ in td.loop(max_iterations=3):
        old = x
        x, other = other, x
    return total_of(old)


def keeps_the_index(x):
    i = j = -1
    for i in td.loop(lambda: total_of(x) < 8, max_iterations=5):  # noqa: B007
        add(x, 1.0)
    for j in td.loop(lambda: total_of(x) < 8, max_iterations=5):  # noqa: B007
        add(x, 1.0)
    return 10 * i + j


@td.program
def with_a_slot(k: f32):
    slot = td.arena().allocate("slot", f32)
    slot.assign(slot + k)
    return slot


def calls_a_program_with_a_slot(x):
    total = 0.0
    for _ in td.loop(max_iterations=3):
        total += with_a_slot(2.0)
    return total


def looks_in_a_tuple(x):
    n = 0
    for i in td.loop(max_iterations=5):
        if i in (1, 2) and i not in [2]:
            n += 1
    return n


def converts_and_compares(x):
    return td.f64(max([td.i32(total_of(x) + 0.5), 2]))


def stores_only_on_a_path_not_taken(x):
    best = 1
    if total_of(x) < 0:
        best = total_of(x)
    return best


def computes_before_the_type_shows(x):
    total = 0.1
    for _ in td.loop(max_iterations=1):
        total = total * 0.3 + total_of(x).astype(f64)
    return total


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (predicate_is_a_def, f32(12)),
        (carries_a_slot, f32(3)),
        (carries_a_count, i32(3)),
        (names_an_array_before_the_swap, f32(3)),
        (keeps_the_index, i32(9)),
        (calls_a_program_with_a_slot, f32(6)),
        (looks_in_a_tuple, i32(1)),
        (converts_and_compares, f64(3)),
        (stores_only_on_a_path_not_taken, f32(1)),
        (computes_before_the_type_shows, f64(0.1 * 0.3 + 3)),
    ],
)
def test_eager_first_and_then_replayed(compute_tier, function, expected):
    program = td.program(function)
    for run in (program.py_func, program):
        found = run(td.arange(3.0)).read()
        assert (found, found.dtype) == (expected, expected.dtype)


def test_an_eager_run_has_its_side_effects_once(cpu, capsys):
    log, count = [], 0

    def counts(x):
        nonlocal count
        count += 1

    def prints(x):
        print("once")

    def logs(x):
        log.append(1)

    for function in (counts, prints, logs):
        td.program(function).py_func(td.zeros(1))
    assert (count, capsys.readouterr().out, log) == (1, "once\n", [1])


@pytest.mark.parametrize(
    "make", [lambda: (k % 2 + 1.0 for k in range(9)), lambda: itertools.cycle([1.0, 2.0])]
)
def test_an_iterator_that_moves_records_anew(cpu, make):
    numbers, x = make(), td.zeros(1)

    @td.program
    def program():
        add(x, next(numbers))

    with pytest.warns(td.RecordingWarning, match="`numbers`"):
        for _ in range(8):
            program()
    assert x.read() == [12]


def test_assert_on_the_device(compute_tier):
    @td.program
    def program(x):
        for _ in td.loop(max_iterations=3):
            assert total_of(x) < 7, "too large"
            add(x, 1.0)

    program(x := td.zeros(3))
    assert x.read().tolist() == [3, 3, 3]
    with pytest.raises(AssertionError, match="too large"):
        program(np.ones(3, np.float32))


def test_an_annotated_number_may_end_the_program_early(cpu):
    @td.program
    def program(x, k: f32):
        if k < 0:
            raise ValueError("negative")
        if k == 0:
            return -1.0
        return total_of(x) * k

    x = np.ones(3, np.float32)
    assert [program(x, k) for k in (0.0, 2.0, 3.0, 0.0)] == [-1, 6, 9, -1]
    with pytest.raises(ValueError, match="negative"):
        program(x, -1.0)


def test_annotated_structs_tuples_and_vectors_have_their_parts(compute_tier):
    @td.struct
    class Look:
        at: td.vec3
        gain: f32

    @td.program
    def program(x, look: Look, pair: tuple[i32, f32]):
        _, last = pair
        add(x, look.gain * look.at.y + last)
        return look.at.zx

    for gain in (2.0, 3.0):
        found = program(x := td.zeros(1), Look(td.vec3(1, 2, 3), gain), (1, 0.5))
        assert (x.read()[0], found.read().tolist()) == (2 * gain + 0.5, [3, 1])


def test_writing_a_swapped_array_back(compute_tier):
    @td.program
    def program(x, n: i32):
        u, v = x, td.zeros(3)
        for _ in td.loop(lambda: n > 0, max_iterations=9):
            v.write(u)
            add(v, 1.0)
            u, v, n = v, u, n - 1
        x.write(u)

    for n in (2, 3):
        program(x := td.zeros(3), n)
        assert x.read().tolist() == [n] * 3


def test_images_and_textures_may_change_from_call_to_call(webgpu):
    @td.compute(workgroup_size=1)
    def red(image: td.Texture, out: Array[f32]) -> None:
        out[0] += image.load(1, 0).x

    recordings = []

    @td.program
    def program(image: td.Texture, out):
        recordings.append(None)
        for _ in td.loop(max_iterations=2):
            red.dispatch(1, image, out)

    rt, out = td.Runtime(), td.zeros(1)
    with td.using(runtime=rt):
        for level in (1.0, 2.0):
            image = np.full((1, 2, 3), level)
            program(image, out)
            program(rt.texture(image), out)
        assert len(recordings) == 2
        program.py_func(image, out)
        assert out.read() == [16]


def test_a_loop_stores_to_the_element_that_its_counter_names(compute_tier):
    @td.program
    def history(x, start: int):
        found = td.zeros((2, 3))
        for i in td.loop(max_iterations=3):
            found[0, start + i], found[-1, -1 - i] = td.sum(x) * i, 7
        return found

    x = td.resident(np.float32([1, 2]))
    for run in (history, history.py_func):
        assert run(x, 0).read().tolist() == [[0, 3, 6], [7, 7, 7]]
        with pytest.raises(IndexError, match="axis 1"):
            run(x, 1).read()
