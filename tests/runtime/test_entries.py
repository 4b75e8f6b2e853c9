"""Entries against NumPy: ids, shared memory, subgroups, atomics, failures, and the rules of the tiers."""

import re
from typing import TypeVar

import numpy as np
import pytest

import treadle as td
from tests.conftest import COMPUTE_GPUS
from treadle import Array, Array2D, Array3D, f32, i32, u32

T = TypeVar("T")
RNG = np.random.default_rng(3)


@td.compute(workgroup_size=64)
def double(src: Array[f32], dst: Array[f32]) -> None:
    i = td.global_id().x
    if i < len(dst):
        dst[i] = 2.0 * src[i]


@td.compute(workgroup_size=64)
def block_sums(x: Array[i32], sums: Array[i32]) -> None:
    tile = td.shared(i32, 64)
    i, t = td.global_id().x, td.local_id().x
    tile[t] = x[i] if i < len(x) else 0
    td.barrier()
    stride = 32
    while stride > 0:
        if t < stride:
            tile[t] += tile[t + stride]
        td.barrier()
        stride //= 2
    if t == 0:
        sums[td.group_id().x] = tile[0]


def is_checked(entry, *args):
    return "every index is proved" not in entry.explain(*args)


@pytest.mark.parametrize("n", [0, 1, 64, 1000])
def test_an_entry_runs_on_host_arrays(compute_tier, n):
    x, y = RNG.random(n, np.float32), np.zeros(n, np.float32)
    with td.trace() as report:
        assert double.dispatch(-(-n // 64), x, dst=y) is None
    assert np.array_equal(y, 2 * x)
    assert report.tier == compute_tier


def test_with_residents_a_dispatch_only_queues(compute_gpu):
    a, b = td.resident(np.ones(100, np.float32)), td.zeros(100)
    with td.trace() as report:
        for _ in range(5):
            double.dispatch(2, a, b)
            double.dispatch(2, b, a)
    assert (report.dispatches, report.readbacks) == (10, 0)
    assert np.array_equal(a.read(), np.full(100, 1024))


@pytest.mark.parametrize("size", [(1, 1, 1), (4, 3, 2), (1, 5, 1), (2, 1, 80)])
@pytest.mark.parametrize("indirect", [False, True])
def test_ids_on_three_axes(compute_tier, size, indirect):
    @td.compute(workgroup_size=size)
    def ids(out: td.Array4D[td.ivec3]) -> None:
        g = td.global_id()
        out[g.z, g.y, g.x, 0] = g
        out[g.z, g.y, g.x, 1] = td.local_id()
        out[g.z, g.y, g.x, 2] = td.group_id()
        out[g.z, g.y, g.x, 3] = td.num_groups()

    groups = (3, 2, 4)
    shape = tuple(np.multiply(size, groups)[::-1])
    out = np.full((*shape, 4, 3), -1, np.int32)
    ids.dispatch((3, td.resident(np.int32(1))[0] + 1, 4) if indirect else groups, out)
    g = np.moveaxis(np.indices(shape)[::-1], 0, -1)
    assert np.array_equal(out, np.stack([g, g % size, g // size, g * 0 + groups], axis=3))


@td.compute(workgroup_size=2)
def count_visits(visits: Array2D[i32]) -> None:
    g = td.group_id()
    td.atomic_add(visits, (g.y, g.x), td.num_groups().x)


@td.kernel
def total(x: Array[i32]) -> i32:
    s = 0
    for i in range(len(x)):
        s += x[i]
    return s


@pytest.mark.parametrize("groups", [(65_537, 1), (70_001, 2), (2, 65_537)])
def test_more_groups_than_one_axis_of_a_dispatch_holds(compute_tier, groups):
    visits = np.zeros(groups[::-1], np.int32)
    count_visits.dispatch(groups, visits)
    assert (visits == 2 * groups[0]).all()


@pytest.mark.parametrize("count", [0, 3, 65_537])
@pytest.mark.parametrize("dtype", [i32, u32])
def test_a_scalar_gives_the_groups_with_no_readback(compute_tier, count, dtype):
    visits = td.zeros((1, 65_540), i32)
    with td.trace() as report:
        count_visits.dispatch(total(td.resident(np.int32([count, 0]))).astype(dtype), visits)
    assert report.readbacks == 0
    assert report.groups[-1].indirect == (compute_tier in COMPUTE_GPUS)
    assert np.array_equal(visits.read()[0], np.where(np.arange(65_540) < count, 2 * count, 0))


@pytest.mark.parametrize("count", [-1, 2**30])
def test_a_scalar_that_is_no_count_of_groups_marks_the_result(compute_tier, count):
    visits = td.zeros((1, 4), i32)
    count_visits.dispatch(total(td.resident(np.int32([count, 0]))), visits)
    with pytest.raises(ValueError, match="group counts"):
        visits.read()


def test_a_tree_in_shared_memory(compute_gpu):
    x = RNG.integers(-99, 99, 1000, np.int32)
    sums = np.zeros(16, np.int32)
    block_sums.dispatch(16, x, sums)
    assert np.array_equal(sums, np.add.reduceat(x, np.arange(0, 1000, 64)))
    assert not is_checked(block_sums, 16, x, sums)


@td.compute(workgroup_size=(8, 8), math="fast")
def matmul(a: Array2D[f32], b: Array2D[td.vec4], c: Array2D[td.vec4]) -> None:
    left, right = td.shared(f32, (32, 8)), td.shared(td.vec4, (8, 8), zeroed=False)
    x, y, _ = td.local_id()
    row, column = td.group_id().y * 32 + y * 4, td.global_id().x
    sums = td.local(td.vec4, 4)
    for start in range(0, a.shape[1], 8):
        for r in range(4):
            left[y * 4 + r, x] = a[row + r, start + x]
        right[y, x] = b[start + y, column]
        td.barrier()
        for k in range(8):
            for r in range(4):
                sums[r] += left[y * 4 + r, k] * right[k, x]
        td.barrier()
    for r in range(4):
        c[row + r, column] = sums[r]


def test_a_tiled_product_is_right_and_reads_as_if_written_by_hand(compute_gpu):
    a, b = (RNG.integers(-4, 5, shape).astype(np.float32) for shape in [(64, 24), (24, 96)])
    c = np.zeros((64, 96), np.float32)
    args = ((3, 2), a, b.reshape(24, 24, 4), c.reshape(64, 24, 4))
    matmul.dispatch(*args)
    assert np.array_equal(c, a @ b)
    text = matmul.source("webgpu", *args)
    assert not is_checked(matmul, *args)
    assert not re.search(r"var \w+: array", text)
    assert len(re.findall(r"_(b|c|right): array<vec4", text)) == 3
    assert len(re.findall(r"= \w+_right\[", text)) == 1
    assert "storageBarrier" not in text


def test_a_barrier_orders_writes_to_an_array(compute_gpu):
    @td.compute(workgroup_size=128)
    def reverse(x: Array[i32], y: Array[i32]) -> None:
        t = td.local_id().x
        x[t] = t * t
        td.barrier()
        y[t] = x[127 - t]

    x, y = np.zeros((2, 128), np.int32)
    reverse.dispatch(1, x, y)
    assert np.array_equal(y, np.arange(128)[::-1] ** 2)
    assert "storageBarrier" in reverse.source("webgpu")


def test_shared_memory_starts_at_zero_in_every_workgroup(compute_tier):
    @td.compute(workgroup_size=(8, 4))
    def tickets(out: Array2D[i32]) -> None:
        counter = td.shared(i32, 2)
        t = td.local_id()
        out[td.group_id().x, t.y * 8 + t.x] = td.atomic_add(counter, 1, 1)

    out = np.zeros((300, 32), np.int32)
    tickets.dispatch(300, out)
    assert (np.sort(out) == np.arange(32)).all()


def test_loops_unroll_with_their_jumps(compute_tier):
    @td.compute(workgroup_size=16)
    def search(x: Array2D[i32], out: Array2D[i32]) -> None:
        i = td.global_id().x
        held = td.local(i32, 20)
        for k in range(19, -1, -1):
            if x[i, k] < 0:
                continue
            held[k] = x[i, k]
        first = -1
        for k in range(20):
            if held[k] > 80:
                first = k
                break
        k, s = 0, 0
        while k < 20:
            s += held[k]
            k += 3
        out[i, 0], out[i, 1] = first, s

    x, out = RNG.integers(-50, 90, (64, 20), np.int32), np.zeros((64, 2), np.int32)
    search.dispatch(4, x, out)
    assert np.array_equal(out[:, 0], np.where((x > 80).any(1), (x > 80).argmax(1), -1))
    assert np.array_equal(out[:, 1], x.clip(0)[:, ::3].sum(1))
    assert not re.search(r"var \w+: array", search.source("webgpu"))


@td.compute(workgroup_size=(16, 4))
def across_lanes(x: Array[T], out: Array2D[T], facts: Array2D[u32]) -> None:
    i = td.group_id().x * 64 + td.local_id().y * 16 + td.local_id().x
    v = x[i]
    results = (
        td.subgroup_add(v),
        td.subgroup_min(v),
        td.subgroup_max(v),
        td.subgroup_inclusive_add(v),
        td.subgroup_exclusive_add(v),
        td.subgroup_broadcast(v, td.subgroup_size() - 1),
        td.subgroup_shuffle(v, td.subgroup_lane() * 3),
        td.subgroup_shuffle_xor(v, 5),
        td.subgroup_shuffle_up(v, 2),
        td.subgroup_shuffle_down(v, 3),
    )
    for k, result in enumerate(results):
        out[k, i] = result
    facts[0, i], facts[1, i] = u32(td.subgroup_size()), u32(td.subgroup_lane())
    facts[2, i], facts[3, i] = u32(td.subgroup_id()), td.subgroup_ballot(v > 40)
    facts[4, i], facts[5, i] = td.subgroup_any(v > 95), td.subgroup_all(v > 5)
    facts[6, i], facts[7, i] = td.subgroup_and(u32(v) | 9), td.subgroup_or(u32(v) & 73)
    facts[8, i] = td.subgroup_xor(u32(v))


@pytest.mark.parametrize("limits", [None, {"subgroup_size": 1}])
@pytest.mark.parametrize("dtype", [i32, u32, f32])
def test_subgroup_operations(compute_tier, dtype, limits):
    x = RNG.integers(0, 100, 256).astype(dtype)
    out, facts = np.zeros((10, 256), dtype), np.zeros((9, 256), np.uint32)
    with td.using(limits=limits):
        across_lanes.dispatch(4, x, out, facts)
    lanes = int(facts[0, 0])
    assert lanes == 1 if limits or compute_tier == "cpu" else lanes in (1, 4, 8, 16, 32)
    v, lane = x.reshape(-1, lanes), np.arange(lanes)
    bits = v.astype(np.uint32)
    expected = [
        *(fold.reduce(v, 1, keepdims=True) for fold in (np.add, np.minimum, np.maximum)),
        v.cumsum(1),
        v.cumsum(1) - v,
        v[:, -1:],
        v[:, lane * 3 % lanes],
        v[:, (lane ^ 5) % lanes],
        v[:, np.where(lane >= 2, lane - 2, lane)],
        v[:, np.where(lane + 3 < lanes, lane + 3, lane)],
        lanes,
        lane,
        np.arange(256).reshape(v.shape) % 64 // lanes,
        ((v > 40).astype(np.int64) << lane).sum(1, keepdims=True),
        (v > 95).any(1, keepdims=True),
        (v > 5).all(1, keepdims=True),
        np.bitwise_and.reduce(bits | 9, 1, keepdims=True),
        np.bitwise_or.reduce(bits & 73, 1, keepdims=True),
        np.bitwise_xor.reduce(bits, 1, keepdims=True),
    ]
    for k, (row, wanted) in enumerate(zip([*out, *facts], expected, strict=True)):
        assert (row.reshape(v.shape) == wanted).all(), k


def test_a_scan_over_subgroups_sized_by_the_device(compute_gpu):
    @td.compute(workgroup_size=64)
    def scan(x: Array[td.ivec2]) -> None:
        totals = td.shared(td.ivec2, 64 // td.subgroup_size())
        i = td.global_id().x
        prefix = td.subgroup_inclusive_add(x[i])
        if td.subgroup_lane() == td.subgroup_size() - 1:
            totals[td.subgroup_id()] = prefix
        td.barrier()
        for k in range(td.subgroup_id()):
            prefix += td.subgroup_broadcast(totals[k], 0)
        x[i] = prefix

    x = RNG.integers(-9, 9, (192, 2), np.int32)
    expected = x.reshape(3, 64, 2).cumsum(1).reshape(192, 2)
    scan.dispatch(3, x)
    assert np.array_equal(x, expected)
    assert not is_checked(scan, 3, x)


def test_an_entry_is_translated_again_for_the_tier_that_takes_it(webgpu):
    @td.compute(workgroup_size=32)
    def ask(out: Array[i32]) -> None:
        if td.subgroup_size() > 1:
            out[0] = td.subgroup_add(1)
        else:
            out[0] = -td.shared_bytes()

    out = np.zeros(1, np.int32)
    with td.using(prefer=["webgpu", "cpu"], limits={"workgroup_size": 16, "shared_bytes": 512}):
        ask.dispatch(1, out)
    assert out[0] == -512


@pytest.mark.parametrize("dtype", [i32, u32])
def test_atomics(compute_tier, dtype):
    @td.compute
    def update(x: Array[T], cells: Array[T], olds: Array2D[T]) -> None:
        i = td.global_id().x
        v = x[i]
        olds[0, i] = td.atomic_add(cells, 0, 1)
        td.atomic_sub(cells, 1, v)
        td.atomic_min(cells, 2, v)
        td.atomic_max(cells, 3, v)
        td.atomic_and(cells, 4, v | 6)
        td.atomic_or(cells, 5, v & 0x505)
        td.atomic_xor(cells, 6, v)
        olds[1, i] = td.atomic_exchange(cells, 7, v)
        olds[2, i] = td.atomic_compare_exchange(cells, 8, 77, 78)
        td.atomic_store(cells, -1, td.atomic_load(cells, 9))

    x = RNG.integers(0, 2**32, 64 * 500).astype(dtype)
    cells, olds = np.array([0, *[77] * 8, 5, 0], dtype), np.zeros((3, len(x)), dtype)
    update.dispatch(500, x, cells, olds)
    folds = [(np.subtract, x), (np.minimum, x), (np.maximum, x), (np.bitwise_and, x | 6)]
    folds += [(np.bitwise_or, x & 0x505), (np.bitwise_xor, x)]
    assert list(cells[1:7]) == [fold.reduce(values, initial=77, dtype=dtype) for fold, values in folds]
    assert np.array_equal(np.sort(olds[0]), np.arange(len(x)))
    assert sorted([*olds[1], cells[7]]) == sorted([*x, 77])
    assert ((olds[2] == 77).sum(), cells[8], cells[10]) == (1, 78, 5)


def test_a_histogram_in_shared_memory(compute_gpu):
    @td.compute(workgroup_size=128)
    def histogram(x: Array[u32], bins: Array[u32]) -> None:
        mine = td.shared(u32, 128)
        for i in range(td.global_id().x, len(x), td.num_groups().x * 128):
            td.atomic_add(mine, x[i] >> 25, 1)
        td.barrier()
        td.atomic_add(bins, td.local_id().x, mine[td.local_id().x])

    x, bins = RNG.integers(0, 2**32, 9999, np.uint32), np.zeros(128, np.uint32)
    histogram.dispatch(3, x, bins)
    assert np.array_equal(bins, np.bincount(x >> 25))
    assert not is_checked(histogram, 3, x, bins)


def test_an_index_out_of_range_is_an_error_and_touches_nothing_else(compute_tier):
    @td.compute(workgroup_size=64)
    def unguarded(out: Array[f32]) -> None:
        out[td.global_id().x] = 1.0

    whole = np.zeros(128, np.float32)
    unguarded.dispatch(1, whole[:64])
    with pytest.raises(IndexError, match=r"(?s)unguarded.*`out`.*out\[td.global_id"):
        unguarded.dispatch(2, whole[:100])
    assert not whole[100:].any()


def test_a_failure_neither_splits_a_workgroup_nor_spins_it(compute_gpu):
    @td.compute(workgroup_size=64)
    def chase(where: Array[i32], rounds: Array[i32], out: Array[i32]) -> None:
        tile, done = td.shared(i32, 64), td.shared(i32, 1)
        t = td.local_id().x
        tile[where[t]] = t
        steps = 0
        while (1 << steps) < rounds[1]:
            steps += 1
        for _ in range(steps):
            td.barrier()
        while True:
            td.barrier()
            if t == 0 and tile[0] == 63:
                done[0] = 1
            td.barrier()
            if done[0] == 1:
                break
        out[t] = tile[t] + steps

    where, rounds, out = np.arange(64, dtype=np.int32)[::-1].copy(), np.int32([0, 8]), np.zeros(64, np.int32)
    chase.dispatch(1, where, rounds, out)
    assert np.array_equal(out, where + 3)
    where[63] = 10**9
    with pytest.raises(IndexError, match="`tile`"):
        chase.dispatch(1, where, rounds, out)


def waits():
    td.barrier()


def in_a_branch(x: Array[i32]) -> None:
    if td.local_id().x < 5:
        td.barrier()


def after_a_return(x: Array[i32]) -> None:
    if td.global_id().x >= len(x):
        return
    waits()


def in_an_uneven_loop(x: Array[i32]) -> None:
    for _ in range(x[td.local_id().x]):
        td.barrier()


def before_an_uneven_break(x: Array[i32]) -> None:
    for k in range(len(x)):
        td.barrier()
        if k == td.local_id().x:
            break


def through_a_local(x: Array[i32]) -> None:
    n = 0
    for _ in range(len(x)):
        if n > 2:
            td.barrier()
        if td.local_id().x == 0:
            n += 1


def on_an_atomic(x: Array[i32]) -> None:
    if td.atomic_add(x, 0, 1) == 0:
        td.barrier()


@pytest.mark.parametrize(
    "function",
    [in_a_branch, after_a_return, in_an_uneven_loop, before_an_uneven_break, through_a_local, on_an_atomic],
)
def test_a_barrier_that_only_some_reach_is_refused_at_its_line(compute_tier, function):
    with pytest.raises(td.CompileError, match="non-uniform control flow") as caught:
        td.compute(function).dispatch(1, np.zeros(64, np.int32))
    assert caught.value.span.text == "td.barrier()"


def test_uniform_control_flow_may_hold_a_barrier(compute_gpu):
    @td.compute(workgroup_size=8)
    def rotate(turns: Array[i32], limit: i32, out: Array2D[i32]) -> None:
        g, t = td.group_id().x, td.local_id().x
        if g >= limit:
            return
        tile, v = td.shared(i32, 8), t
        for _ in range(turns[g]):
            tile[t] = v
            td.barrier()
            v = tile[(t + 1) % 8]
            td.barrier()
        out[g, t] = v

    out = np.zeros((3, 8), np.int32)
    rotate.dispatch(5, np.int32([0, 3, 9]), 3, out)
    assert np.array_equal(out, (np.arange(8) + np.c_[[0, 3, 9]]) % 8)


def test_a_subgroup_operation_that_only_some_lanes_reach_is_refused(compute_gpu):
    @td.compute
    def lanes(out: Array[i32]) -> None:
        out[0] = td.subgroup_size()

    @td.compute
    def partial(out: Array[i32]) -> None:
        if td.local_id().x < 3:
            out[0] = td.subgroup_add(1)

    out = np.zeros(1, np.int32)
    lanes.dispatch(1, out)
    if out[0] == 1:
        pytest.skip("the device has no subgroups of a fixed size")
    with pytest.raises(td.CompileError, match="subgroup operation is under non-uniform"):
        partial.dispatch(1, out)


@pytest.mark.parametrize(
    "helper", [waits, lambda: td.shared(f32, 4), lambda: td.subgroup_add(1), lambda: td.global_id()]
)
def test_a_kernel_cannot_reach_what_belongs_to_entries(helper):
    @td.kernel
    def plain(x: Array[f32]) -> None:
        for i in range(len(x)):
            helper()
            x[i] = 0.0

    with pytest.raises(td.CompileError, match="belongs to entries"):
        plain(np.zeros(4, np.float32))


def test_which_error_it_is_when_every_tier_declines():
    x, sums = np.ones(64, np.int32), np.zeros(1, np.int32)
    for prefer in (["cpu"], ["webgl2", "cpu"]):
        with td.using(prefer=prefer), pytest.raises(TypeError, match="barrier"):
            block_sums.dispatch(1, x, sums)
    with td.using(prefer=["webgl2"]), pytest.raises(td.TierError) as caught:
        double.dispatch(1, np.ones(4, np.float32), np.ones(4, np.float32))
    assert list(caught.value.reasons) == ["webgl2"]


@pytest.mark.parametrize(
    ("limits", "cause"), [({"workgroup_size": 32}, "64 invocations"), ({"shared_bytes": 128}, "256 bytes")]
)
def test_a_limit_makes_webgpu_decline(webgpu, limits, cause):
    with td.using(limits=limits), pytest.raises(td.TierError, match=cause):
        block_sums.dispatch(1, np.ones(64, np.int32), np.zeros(1, np.int32))


def test_a_barrier_goes_past_the_cpu_tier(webgpu):
    sums = np.zeros(1, np.int32)
    with td.using(prefer=["cpu", "webgpu"]), td.trace() as report:
        block_sums.dispatch(1, np.ones(64, np.int32), sums)
    assert (sums[0], report.tier) == (64, "webgpu")


def test_bad_calls_are_refused_before_anything_is_queued(compute_tier):
    @td.compute
    def by_value(gain: f32, taps: td.Fixed[f32, 4], out: Array3D[f32]) -> None:
        out[0, 0, 0] = gain * taps[0]

    a, b, out = td.zeros(4), td.zeros(4), td.zeros((1, 1, 1))
    cases = [
        (TypeError, "dispatch", lambda: double(a, b)),
        (TypeError, "number of workgroups", lambda: double.dispatch(1.5, a, b)),
        (TypeError, "missing", lambda: double.dispatch(a, b)),
        (ValueError, "negative", lambda: double.dispatch(-1, a, b)),
        (ValueError, "one to three", lambda: double.dispatch((1, 1, 1, 1), a, b)),
        (ValueError, "invocations", lambda: double.dispatch((2**20, 2**10), a, b)),
        (TypeError, "same Resident", lambda: double.dispatch(1, a, a)),
        (TypeError, "`gain`.*by value", lambda: by_value.dispatch(1, a, [0] * 4, out)),
        (TypeError, "`taps`.*by value", lambda: by_value.dispatch(1, 1.0, a, out)),
        (ValueError, "workgroup_size", lambda: td.compute(workgroup_size=(8, 0))),
        (TypeError, "workgroup_size", lambda: td.compute(workgroup_size=8.0)),
        (RuntimeError, "only inside", td.barrier),
    ]
    with td.trace() as report:
        for error, text, call in cases:
            with pytest.raises(error, match=text):
                call()
    assert not report.groups


def returns(x: Array[f32]) -> f32:
    return x[0]


def sized_at_run_time(x: Array[f32]) -> None:
    td.shared(f32, len(x))


def float_minimum(x: Array[f32]) -> None:
    td.atomic_min(x, 0, 1.0)


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (returns, "nowhere to return"),
        (sized_at_run_time, "positive constant"),
        (float_minimum, "one integer"),
    ],
)
def test_bad_entries_are_compile_errors(cpu, function, text):
    with pytest.raises(td.CompileError, match=text):
        td.compute(function).dispatch(1, np.zeros(4, np.float32))


def test_explain_and_source_follow_each_tier(webgpu):
    text = block_sums.explain()
    assert "workgroups of 64 x 1 x 1 with 256 bytes" in text
    assert "webgpu: yes" in text and "cpu: no: it uses a barrier" in text
    assert "cpu: yes" in across_lanes.explain()
    assert "define" in across_lanes.source("cpu")
    with pytest.raises(td.TierError, match="no entries"):
        double.source("webgl2")


def test_a_local_that_a_branch_chooses_keeps_its_range(compute_gpu):
    @td.compute
    def digits(keys: Array[u32], shift: u32, counts: Array[u32]) -> None:
        i, digit = td.global_id().x, 15
        if i < len(keys):
            digit = int(keys[i] >> shift & 15)
        td.atomic_add(counts, digit, 1)

    keys, counts = RNG.integers(0, 2**32, 100, np.uint32), np.zeros(16, np.uint32)
    digits.dispatch(2, keys, 8, counts)
    assert np.array_equal(counts, np.bincount([*(keys >> 8 & 15), *[15] * 28]))
    assert not is_checked(digits, 2, keys, 8, counts)
    assert is_checked(digits, 2, keys, 8, counts[:15])


@pytest.mark.parametrize("limit", [-3, 0, 5, 99])
def test_a_guard_by_early_return(compute_tier, limit):
    @td.compute(workgroup_size=(4, 2))
    def corner(limit: i32, out: Array2D[i32]) -> None:
        x, y, _ = td.global_id()
        if x >= out.shape[1] or y >= len(out) or x >= limit or x == y:
            return
        out[y, x] = 1

    out = np.zeros((5, 7), np.int32)
    corner.dispatch((2, 3), limit, out)
    y, x = np.indices(out.shape)
    assert np.array_equal(out, (x < limit) & (x != y))


@pytest.mark.parametrize("limits", [None, {"workgroup_size": 16}])
def test_entries_keep_their_order_in_a_fuse_scope(compute_gpu, limits):
    @td.compute(workgroup_size=32)
    def tally(count: Array[i32]) -> None:
        lanes = td.subgroup_add(1)
        if td.subgroup_lane() == 0:
            td.atomic_add(count, 0, lanes)

    count = td.full(1, 2, i32)
    with td.using(prefer=[compute_gpu, "cpu"], limits=limits), td.fuse():
        tally.dispatch(1, count)
        tally.dispatch(total(count), count)
    assert count.read()[0] == 34 * 33


def test_a_count_gives_the_groups(compute_tier):
    @td.kernel
    def pick(picked: td.AppendList[i32]) -> None:
        for i in td.unordered(5):
            picked.append(i)

    picked, visits = td.append_list(i32, 8), td.zeros((1, 8), i32)
    with td.trace() as report:
        pick(picked)
        count_visits.dispatch(picked.count, visits)
    assert report.readbacks == 0
    assert list(visits.read()[0]) == [10] * 5 + [0] * 3


def test_a_changed_capture_is_seen(compute_tier):
    step = 1

    @td.compute(workgroup_size=1)
    def bump(x: Array[i32]) -> None:
        x[0] += step

    x = td.zeros(1, i32)
    for step in (1, 1, 1, 10):  # noqa: B007 - the entry reads it
        bump.dispatch(1, x)
    assert x.read()[0] == 13


def test_new_counts_of_workgroups_are_checked_after_calls_with_other_counts(compute_tier):
    @td.compute(workgroup_size=64)
    def count(total: Array[i32]) -> None:
        if td.global_id().x == 0:
            total[0] += td.num_groups().x

    total = td.zeros(1, i32)
    for groups in (5, 6, 7, (8, 1)):
        count.dispatch(groups, total)
    for groups, cause in ((-1, "negative"), (2**25, "invocations"), ((2**13, 2**12), "invocations")):
        with pytest.raises(ValueError, match=cause):
            count.dispatch(groups, total)
    assert total.read()[0] == 26
