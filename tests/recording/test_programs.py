"""Programs against their own eager form and against NumPy, under both lowerings."""

import dataclasses
import functools
import gc
import types

import numpy as np
import pytest

import treadle as td
from tests.samples import inner, norm2, saxpy, shift, xpby
from treadle import Array, Array2D, f32, f64, i32

N = 300
LOWERINGS = pytest.mark.parametrize("lowering", ["unroll", "dynamic"])


@td.kernel
def total_of(x: Array[f32]) -> f32:
    total = 0.0
    for i in range(len(x)):
        total += x[i]
    return total


@td.kernel
def stiffness(x: Array[f32], out: Array[f32]) -> None:
    for i in range(len(x)):
        out[i] = 2.5 * x[i] - (x[i - 1] if i > 0 else 0.0) - (x[i + 1] if i + 1 < len(x) else 0.0)


@td.kernel
def roll(x: Array[f32], out: Array[f32]) -> None:
    for i in range(len(x)):
        out[i] = x[i - 1] + 1


@td.kernel
def add(x: Array[f32], k: f32) -> None:
    for i in range(len(x)):
        x[i] += k


@td.kernel
def poke(x: Array[f32], at: i32) -> None:
    for i in range(1):
        x[at + i] += 1


def values(n=N, seed=0):
    return np.random.default_rng(seed).standard_normal(n).astype(f32)


def read(result):
    if isinstance(result, (tuple, list)):
        return [read(each) for each in result]
    found = np.asarray(result.read() if hasattr(result, "read") else result)
    return found.dtype.name, found.tolist()


def both(program, *args):
    """Replays twice and runs eagerly, each on fresh copies, and gives the one outcome."""
    outcomes = []
    for run in (program, program, program.py_func):
        given = [td.resident(each) if isinstance(each, np.ndarray) else each for each in args]
        outcomes.append(read(run(*given)))
    assert outcomes[0] == outcomes[1] == outcomes[2]
    return [each[1] for each in outcomes[0]] if isinstance(outcomes[0], list) else outcomes[0][1]


def make_cg(lowering, most=256):
    @td.program
    def cg(b: Array[f32], x: Array[f32], tol: f32):
        r, p, q = td.copy(b), td.copy(b), td.zeros_like(b)
        rr = inner(r, td.copy(r))
        steps = 0
        for _ in td.loop(lambda: rr > tol * tol, max_iterations=most, lowering=lowering, name="cg"):
            stiffness(p, q)
            alpha = rr / inner(p, q)
            saxpy(alpha, p, x)
            saxpy(-alpha, q, r)
            new_rr = norm2(r)
            xpby(r, new_rr / rr, p)
            rr = new_rr
            steps += 1
        return rr, steps, x

    return cg


@LOWERINGS
def test_conjugate_gradient(compute_tier, lowering):
    b, cg = values(), make_cg(lowering, 40)
    rr, steps, x = both(cg, b, np.zeros(N, f32), 1e-3)
    matrix = 2.5 * np.eye(N) - np.eye(N, k=1) - np.eye(N, k=-1)
    np.testing.assert_allclose(x, np.linalg.solve(matrix, b), atol=2e-3)
    assert rr <= 1e-6 and 5 < steps < 40
    rb, rx = td.resident(b), td.zeros(N)
    with td.trace() as report:
        cg(rb, rx, 1e-3)
    assert (report.readbacks, report.peeks, report.tier) == (0, 0, compute_tier)
    assert [group.calls for group in report.groups][1:4] == [
        ["stiffness", "inner"],
        ["saxpy", "saxpy", "norm2"],
        ["xpby"],
    ]
    if compute_tier == "webgpu":
        assert report.dispatches == cg.plan(rb, rx, 1e-3).max_dispatches <= 40 * 5 + 5
        assert report.groups[2].indirect == (lowering == "dynamic")


def test_a_plan_shows_the_meaning(compute_tier):
    plans = [
        make_cg(*each).plan(td.zeros(N), td.zeros(N), 1.0)
        for each in [("unroll", 8), ("dynamic", 8), ("unroll", 64)]
    ]
    assert plans[0].nodes == plans[1].nodes
    (loop,) = (node for node in plans[0].nodes if node.kind == "loop")
    assert (loop.name, loop.predicate.source, loop.predicate.expression) == ("cg", "device", "rr > tol * tol")
    assert [node.name for node in loop.children] == ["stiffness", "inner", "saxpy", "saxpy", "norm2", "xpby"]
    assert "loop cg" in plans[0].tree() and "    call xpby" in plans[0].tree()
    assert 0 < plans[0].arena.byte_length == plans[2].arena.byte_length
    assert plans[2].max_dispatches - plans[0].max_dispatches == 56 * 3
    assert all(
        words in plans[1].explain()
        for words in ("saxpy + saxpy + norm2", "gathers from", "retained", "indirect")
    )


def test_host_arguments_wait_and_give_numpy_values(compute_tier):
    cg = make_cg("auto", 40)
    outcomes = []
    for run in (cg, cg.py_func):
        x = np.zeros(2 * N, f32)[::2]
        rr, steps, copied = run(values(), x, tol=1e-3)
        assert (type(rr), type(steps)) == (np.float32, np.int32)
        np.testing.assert_array_equal(copied, x)
        outcomes.append(x.tolist())
    assert outcomes[0] == outcomes[1] and any(outcomes[0])


@LOWERINGS
@pytest.mark.parametrize("limit", [0, 1, 4, 5, 99])
def test_swapped_arrays(compute_tier, lowering, limit):
    @td.program
    def relax(u, v, limit: i32):
        steps = 0
        for _ in td.loop(lambda: steps < limit, max_iterations=7, lowering=lowering):
            roll(u, v)
            u, v = v, u
            steps += 1
        add(u, 0.5)
        return u, steps

    u, trips = np.arange(N, dtype=f32), min(limit, 7)
    assert both(relax, u, np.zeros(N, f32), limit) == [(np.roll(u, trips) + trips + 0.5).tolist(), trips]


@pytest.mark.parametrize("trips", [0, 1, 2, 7, 8])
def test_a_counted_swap_costs_one_dispatch_an_iteration(compute_tier, trips):
    @td.program
    def rotate(u, v, w):
        for _ in td.loop(max_iterations=trips):
            roll(u, v)
            u, v, w = v, w, u
        return u

    u = np.arange(N, dtype=f32)
    assert both(rotate, u, 0 * u, 0 * u) == (np.roll(u, trips) + trips).tolist()
    assert rotate.plan(td.zeros(N), td.zeros(N), td.zeros(N)).max_dispatches == trips + 1


@LOWERINGS
def test_arrays_born_in_a_loop_and_rebound_in_a_branch(compute_tier, lowering):
    @td.program
    def evolve(u):
        first = best = u
        for i in td.loop(max_iterations=6, lowering=lowering):
            new = td.zeros_like(u)
            roll(u, new)
            u = new
            if i % 4 == 3:
                best = u
        return u, best, total_of(first)

    u = np.arange(N, dtype=f32)
    assert both(evolve, u) == [(np.roll(u, 6) + 6).tolist(), (np.roll(u, 4) + 4).tolist(), u.sum()]


@LOWERINGS
def test_break_continue_and_nesting(compute_tier, lowering):
    def text(x, short, loop, add):
        count = 0
        for i in loop(9):
            if i == 2:
                continue
            for j in loop(4):
                if j > i or (j == 2 and not i % 2):
                    break
                add(short, 1.0)
                count += j
            if 20 < count + i * i < 100:
                break
            elif i > 0:
                add(x, 2.0)
            else:
                add(x, 0.25)
        return count, x, short

    @td.program
    def program(x, short):
        count = 0
        for i in td.loop(max_iterations=9, lowering=lowering):
            if i == 2:
                continue
            for j in td.loop(max_iterations=4, lowering=lowering):
                if j > i or (j == 2 and not i % 2):
                    break
                add(short, 1.0)
                count += j
            if 20 < count + i * i < 100:
                break
            elif i > 0:
                add(x, 2.0)
            else:
                add(x, 0.25)
        return count, x, short

    count, x, short = text(np.zeros(N, f32), np.zeros(3, f32), range, np.ndarray.__iadd__)
    assert both(program, np.zeros(N, f32), np.zeros(3, f32)) == [count, x.tolist(), short.tolist()]


def test_the_predicate_is_tested_only_when_due(compute_tier):
    def tested(calls):
        add(calls, 1.0)
        return total_of(calls) < 3

    @td.program
    def program(calls, most):
        steps = 0
        for _ in td.loop(lambda: tested(calls), min_iterations=2, max_iterations=most):
            steps += 1
        return steps, calls

    assert both(program, np.zeros(1, f32), 9) == [4, [3]]
    assert both(program, np.zeros(1, f32), 3) == [3, [1]]


def test_carried_numbers_are_typed_as_a_kernels_locals(cpu):
    @td.program
    def program(wide: f64, x):
        whole, narrow, double, done = 0, 0, 0.1, False
        for i in td.loop(max_iterations=3):
            narrow = narrow * 2 + 0.1
            double = double * 1.1 + wide
            whole += i
            done = done or total_of(x) > 0
            last = max(i, 1) if i else 7
        return whole, narrow, double, done, last

    narrow, double = f32(0), 0.1
    for _ in range(3):
        narrow, double = narrow * 2 + f32(0.1), double * 1.1 + 0.3
    assert both(program, 0.3, np.ones(2, f32)) == [3, narrow, double, True, 2]


@LOWERINGS
def test_a_failure_ends_the_loop_and_marks_what_is_written(compute_tier, lowering):
    @td.program
    def program(x, y, untouched):
        for i in td.loop(max_iterations=10**9, lowering=lowering):
            poke(y, i)
            poke(x, i)
        return total_of(untouched)

    x, y, untouched = td.zeros(3), td.zeros(4), td.zeros(2)
    result = program(x, y, untouched)
    for marked in (x, y, result):
        with pytest.raises(IndexError, match=r"(?s)`poke` of program `program`.*x\[at \+ i\]"):
            marked.read()
    assert untouched.read().tolist() == [0, 0]


def test_peeks_stop_a_long_loop(webgpu):
    @td.program
    def program(x):
        for _ in td.loop(lambda: total_of(x) < 10, max_iterations=3000):
            add(x, 1.0)

    for peek in (True, False):
        with td.using(peek=peek), td.trace() as report:
            program(x := td.zeros(1))
        assert (x.read().tolist(), report.readbacks) == ([10], 0)
        assert (report.peeks > 0, report.dispatches < 3000) == (peek, peek)


def test_a_loop_with_nothing_to_dispatch(compute_tier):
    @td.program
    def twice(x):
        for _ in td.loop(max_iterations=2):
            add(x, 1.0)
        return x

    assert twice(td.zeros(0)).read().shape == (0,)


def test_programs_inside_programs(compute_tier):
    @td.program
    def normalise(x: Array[f32], to: f32):
        if (norm := td.sqrt(norm2(x))) > 0:
            xpby(td.zeros_like(x), to / norm, x)
        return norm

    @td.program
    def program(x):
        return normalise(x, 10), normalise(x, to=1.0), x

    assert both(program, np.array([3, 4], f32)) == [5, 10, [f32(6) * f32(0.1), f32(8) * f32(0.1)]]
    nodes = program.plan(td.zeros(2)).nodes
    assert [(node.kind, node.name) for node in nodes[:2]] == [("program", "normalise")] * 2
    assert nodes[0].children[1].kind == "branch"


def test_what_records_anew(compute_tier):
    @dataclasses.dataclass
    class Options:
        step: float

    recordings, options = [], Options(1.0)

    @td.program
    def program(x, y, k: f32, repeats):
        recordings.append(1)
        for _ in range(repeats):
            add(x, k * options.step)
        add(y, 1.0)

    def recorded(*args):
        before = len(recordings)
        program(*args)
        return len(recordings) - before

    x, y = td.zeros(4), td.zeros(4)
    assert [recorded(x, y, 1.0, 1), recorded(y, x, 2.0, 1), recorded(x, y, 3, 1)] == [1, 0, 0]
    assert [recorded(x, y, 1.0, 2), recorded(x, x, 1.0, 1), recorded(td.zeros(5), y, 1.0, 1)] == [1, 1, 1]
    options.step = 10.0
    assert [recorded(x, y, 1.0, 1), recorded(x, y, 1.0, 1)] == [1, 0]
    assert (x.read()[0], y.read()[0]) == (29, 8)


def test_host_state_that_a_program_reads_and_changes(cpu):
    state, generator = {"t": 0}, np.random.default_rng(0)

    @td.program
    def program(x):
        state["t"] += 1
        add(x, state["t"] + int(generator.integers(100)))

    x = td.zeros(1)
    with pytest.warns(td.RecordingWarning, match="`generator`"):
        for _ in range(3):
            program(x)
    oracle = np.random.default_rng(0)
    assert x.read()[0] == 6 + sum(oracle.integers(100) for _ in range(3))


def test_an_argument_may_also_be_captured(compute_tier):
    captured = td.resident(np.arange(4, dtype=f32))

    @td.program
    def program(x):
        add(captured, 1.0)
        out = td.zeros(4)
        roll(x, out)
        return out

    assert program(td.zeros(4)).read().tolist() == [1] * 4
    assert program(captured).read().tolist() == [6, 3, 4, 5]
    captured.destroy()
    with pytest.raises(TypeError, match="destroyed"):
        program(td.zeros(4))


def test_annotated_integers_that_shapes_and_proofs_need(compute_tier):
    @td.kernel
    def number(out: Array[f32], h: i32, w: i32) -> None:
        for i in range(h):
            for j in range(w):
                out[i * w + j] = i

    @td.program
    def program(h: i32, w: i32):
        number(out := td.zeros(h * w), h, w)
        return out

    assert program(2, 3).tolist() == [0, 0, 0, 1, 1, 1]
    assert program(3, 1).tolist() == [0, 1, 2]


def test_results_are_fresh_and_replays_create_nothing_else(compute_tier):
    @td.program
    def program(x):
        for _ in range(6):
            roll(x, x := td.zeros_like(x))
        return x

    x = td.zeros(1 << 16)
    gc.collect()
    before = td.memory().bytes
    first = program(x)
    assert td.memory().bytes - before == 3 * x.nbytes
    x.fill(1.0)
    second = program(x)
    assert td.memory().bytes - before == 4 * x.nbytes
    assert (first.read()[0], second.read()[0]) == (6, 7)
    assert "shared" in program.plan(x).explain()


def test_structures_views_and_constants(compute_tier):
    @dataclasses.dataclass(frozen=True)
    class State:
        x: td.Resident
        label: str

    @td.kernel
    def row_sums(a: Array2D[f32], out: Array[f32]) -> None:
        for i in range(len(out)):
            out[i] += a[i, 0] + a[i, 1]

    @td.program
    def program(state, pair):
        start = td.resident([10.0, 20.0])
        add(state.x, pair[0])
        row_sums(state.x.reshape(2, 2), start)
        pair[1].fill(start[1])
        return {"sums": start, "state": state}

    for k in (1.0, 2.0):
        other = td.zeros(2)
        result = program(State(td.zeros(4), "a"), (td.scalar(k), other))
        assert result["sums"].read().tolist() == [10 + 2 * k, 20 + 2 * k]
        assert (other.read()[0], result["state"].label, result["state"].x.read()[0]) == (20 + 2 * k, "a", k)


@LOWERINGS
def test_counts_and_entries_inside_a_loop(compute_tier, lowering):
    @td.kernel
    def pick(x: Array[f32], above: f32, picked: td.AppendList[f32]) -> None:
        picked.reset()
        for i in td.unordered(len(x)):
            if x[i] > above:
                picked.append(1.0)

    @td.compute(workgroup_size=8)
    def count_calls(calls: Array[i32]) -> None:
        td.atomic_add(calls, 0, 1)

    @td.program
    def program(x, calls):
        picked, total = td.append_list(f32, N), 0.0
        for i in td.loop(max_iterations=9, lowering=lowering):
            pick(x, i * 100, picked)
            if not picked.count:
                break
            total += total_of(picked)
            count_calls.dispatch(2, calls)
        return total, calls

    assert both(program, np.arange(N, dtype=f32), np.zeros(1, i32)) == [299 + 199 + 99, [48]]


def test_a_change_is_seen_after_many_replays(cpu):
    options, steps, x = types.SimpleNamespace(scale=2.0), [1.0, 2.0], td.zeros(2)

    @td.program
    def advance(x):
        for step in steps:
            shift(x, step * options.scale)

    expected = 0
    for change in (lambda: steps.append(4.0), lambda: setattr(options, "scale", 3.0), steps.pop, tuple):
        for _ in range(8):
            advance(x)
            expected += sum(steps) * options.scale
        change()
    assert x.read().tolist() == [expected] * 2
    del options.scale
    with pytest.raises(AttributeError):
        advance(x)


@pytest.mark.parametrize("compute_tier", ["webgpu", "cpu"], indirect=True)
def test_draws_inside_loops_and_branches(compute_tier):
    @td.fragment
    def shade(pos: td.vec2, x: Array[f32], green: f32) -> td.vec4:
        return td.vec4(x[0] / 255, green, 0.0, 1.0)

    @td.program
    def program(canvas, x, stop: i32, green: f32):
        canvas.clear((0.0, 0.0, 1.0))
        for i in td.loop(lambda: total_of(x) < stop, max_iterations=6):
            add(x, 1.0)
            if i != 3:
                shade.draw(canvas, td.copy(x), green)
        return total_of(x)

    canvas = td.Canvas(2, 2, tier=compute_tier)
    for stop, red in [(0, None), (2, 2), (4, 3), (9, 6)]:
        with td.trace() as report:
            total = program(canvas, td.zeros(1), stop, 1.0)
        assert (report.readbacks, total.read()) == (0, min(stop, 6))
        assert canvas.read()[0, 0].tolist() == ([0, 0, 255, 255] if red is None else [red, 255, 0, 255])


def test_a_program_inside_a_fuse_scope(compute_tier):
    @td.program
    def program(x):
        add(x, 1.0)
        return total_of(x), x

    x = td.zeros(3)
    with td.fuse():
        add(x, 1.0)
        total, copied = program(x)
        add(x, total)
    assert read([total, copied, x]) == read([f32(6), np.full(3, 2, f32), np.full(3, 8, f32)])


def test_it_runs_whole_on_the_first_tier_that_accepts_all_of_it(webgpu):
    @td.kernel
    def running_sum(a: Array[f32]) -> None:
        for i in range(1, len(a)):
            a[i] += a[i - 1]

    @td.program
    def program(x):
        add(x, 1.0)
        running_sum(x)

    with pytest.warns(td.SequentialWarning), pytest.raises(td.TierError, match="in order"):
        program(td.zeros(3))
    with td.using(prefer=["webgpu", "cpu"]), td.trace() as report:
        program(x := td.zeros(3))
    assert ({group.tier for group in report.groups}, x.read().tolist()) == ({"cpu"}, [1, 2, 3])


def test_webgl2_runs_a_straight_program(webgl2):
    @td.program
    def program(x, k: f32):
        add(x, k)
        roll(x, out := td.zeros_like(x))
        return out

    assert both(program, np.arange(3, dtype=f32), 2.0) == [5, 3, 4]


def test_the_arena(compute_tier):
    @td.kernel
    def accumulate(x: Array[f32], into: Array[f32]) -> None:
        total = 0.0
        for i in range(len(x)):
            total += x[i]
        into[0] += total

    offsets = []

    @td.program
    def program(x):
        arena = td.arena()
        total, wide, steps = (
            arena.allocate(*each) for each in [("total", f32), ("wide", f64), ("steps", i32)]
        )
        offsets.append([total.offset, wide.offset, steps.offset, arena.byte_length])
        before = total + 0
        for _ in td.loop(lambda: total < 10, max_iterations=9):
            accumulate(x, arena.view(total))
            steps.assign(steps + 1)
        add(x, total)
        return before, total, steps, x

    assert both(program, np.ones(3, f32)) == [0, 12, 4, [13] * 3]
    assert offsets == [[0, 8, 16, 20]] * 2
    arena = program.plan(td.zeros(3)).arena
    assert arena.byte_length + arena.available_byte_length == arena.capacity_byte_length == 16384


def test_many_scalars_cost_one_binding(compute_gpu):
    @td.program
    def program(x):
        slots = [td.arena().allocate(f"s{k}", f32) for k in range(300)]
        for k, slot in enumerate(slots):
            slot.assign(k)
        add(x, sum(slots))
        return x

    with td.using(limits={"storage_buffers": 2}):
        assert both(program, np.zeros(2, f32)) == [sum(range(300))] * 2


@pytest.mark.parametrize(
    ("names", "dtype", "error"),
    [
        (["a", "a"], f32, ValueError),
        (list(map(str, range(4097))), f32, ValueError),
        (["a"], bool, TypeError),
        (["a"], td.vec2, TypeError),
    ],
)
def test_the_arena_refuses(cpu, names, dtype, error):
    @td.program
    def program():
        for name in names:
            td.arena().allocate(name, dtype)

    for run in (program, program.py_func):
        with pytest.raises(error):
            run()


def test_arrays_that_are_rebound_in_very_many_ways(compute_tier):
    def text(a, b, c, d, e, loop, roll, zeros_like):
        for i in loop:
            if i % 2:
                a, b = b, a
            if i % 3 == 1:
                a, b, c, d, e = b, c, d, e, a
            if i == 4:
                c = zeros_like(c)
            roll(a, b)
        return a, b, c, d, e

    arrays = [values(7, seed) for seed in range(5)]
    program, given = td.program(text), [td.resident(each) for each in arrays]
    results = program(*given, td.loop(max_iterations=9), roll, td.zeros_like)
    expected = text(*arrays, range(9), lambda x, out: np.copyto(out, np.roll(x, 1) + 1), np.zeros_like)
    assert read([*results, *given]) == read([*expected, *arrays])


@LOWERINGS
def test_a_number_that_a_branch_of_arithmetic_alone_changes(compute_tier, lowering):
    @td.program
    def program(x):
        above = 0
        for _ in td.loop(max_iterations=4, lowering=lowering):
            if total_of(x) > 4:
                above += 1
            add(x, 1.0)
        return above

    assert program(td.zeros(3)).read() == 2


def test_a_program_under_wraps_of_another_runs_its_own_body():
    @td.program
    def first(x):
        x.fill(1.0)

    first(x := td.zeros(3))

    @td.program
    @functools.wraps(first)
    def second(x):
        x.fill(2.0)

    second(x)
    assert x.read().tolist() == [2.0, 2.0, 2.0]
