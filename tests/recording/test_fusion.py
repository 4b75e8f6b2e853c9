"""Fuse scopes: what shares a dispatch, why the rest does not, and that nothing else changes."""

import numpy as np
import pytest

import treadle as td
from tests.conftest import COMPUTE_GPUS
from treadle import Array, Array2D, f32, i32

N = 1000


@td.kernel
def add(a: Array[f32], b: Array[f32], out: Array[f32]) -> None:
    for i in range(len(out)):
        out[i] = a[i] + b[i]


@td.kernel
def scale(a: Array[f32], k: f32, out: Array[f32]) -> None:
    for i in range(len(out)):
        out[i] = a[i] * k


@td.kernel
def divide(a: Array[f32], k: f32) -> None:
    for i in range(len(a)):
        a[i] /= k


@td.kernel
def largest(a: Array[f32]) -> f32:
    best = -np.inf
    for i in range(len(a)):
        best = max(best, a[i])
    return best


@td.kernel
def shift(a: Array[f32], out: Array[f32]) -> None:
    for i in range(len(out)):
        out[i] = a[i - 1]


@td.kernel
def gather(a: Array[f32], index: Array[i32], out: Array[f32]) -> None:
    for i in range(len(out)):
        out[i] = a[index[i]]


@td.kernel
def running_sum(a: Array[f32]) -> None:
    for i in range(1, len(a)):
        a[i] += a[i - 1]


def data(count, n=N):
    arrays = np.random.default_rng(count).standard_normal((count, n)).astype(f32)
    return list(arrays), [td.resident(each) for each in arrays]


def calls_of(report):
    return [group.calls for group in report.groups]


def test_a_chain_is_one_group_and_its_scratch_takes_no_memory(compute_tier):
    (a, b), (ra, rb) = data(2)
    out = td.zeros(N)
    with td.fuse() as scope:
        t, u = scope.scratch(N, f32), scope.scratch(N)
        add(ra, rb, t)
        scale(t, 0.3, u)
        add(u, t, out)
    assert calls_of(scope.report) == [["add", "scale", "add"]]
    assert scope.report.tier == compute_tier
    assert (scope.report.dispatches, scope.report.submissions) == (compute_tier in COMPUTE_GPUS,) * 2
    assert not t._storage.allocations
    np.testing.assert_array_equal(out.read(), (a + b) * f32(0.3) + (a + b))
    with pytest.raises(TypeError, match="scratch"):
        t.read()


def test_scratch_starts_as_zeros_and_may_span_groups(tier):
    (a,), (ra,) = data(1)
    out = td.zeros(N)
    with td.fuse() as scope:
        zero, t = scope.scratch(N), scope.scratch(N)
        add(ra, zero, t)
        shift(t, out)
    np.testing.assert_array_equal(out.read(), np.roll(a, 1))
    assert calls_of(scope.report) == [["add"], ["shift"]]
    assert ("singly" if tier == "webgl2" else "gathers from `a`") in scope.report.groups[1].why


def test_writing_what_the_group_gathers_from_opens_the_next(compute_tier):
    (a, b), (ra, rb) = data(2)
    out = td.zeros(N)
    with td.fuse() as scope:
        shift(ra, out)
        scale(rb, 2.0, ra)
    assert "gathers from" in scope.report.groups[1].why
    np.testing.assert_array_equal(out.read(), np.roll(a, 1))
    np.testing.assert_array_equal(ra.read(), 2 * b)


def test_a_reduction_closes_its_group(compute_tier):
    source, values = td.resident([0, 0.75, 1.5]), td.zeros(3)
    with td.fuse() as scope:
        scale(source, 2.0, values)
        top = largest(values)
        divide(values, top)
        twice = top * 2
        divide(source, twice / 4)
    assert calls_of(scope.report)[:2] == [["scale", "largest"], ["divide", "divide"]]
    assert "reduction" in scope.report.groups[1].why
    assert scope.report.readbacks == 0
    assert (values.read().tolist(), source.read().tolist()) == ([0, 0.5, 1], [0, 0.5, 1])
    assert (top.read(), twice.read()) == (3, 6)


def test_the_binding_limit_splits_a_chain(compute_gpu):
    hosts, residents = data(12)
    out = td.zeros(N)
    with td.using(limits={"storage_buffers": 8}), td.fuse() as scope:
        total = residents[0]
        for each in residents[1:]:
            add(total, each, total := out if each is residents[-1] else scope.scratch(N))
    assert len(scope.report.groups) == 2
    assert "bindings" in scope.report.groups[1].why
    np.testing.assert_array_equal(out.read(), sum(hosts[1:], hosts[0]))


def test_fusion_can_be_switched_off(compute_tier):
    (a, b), (ra, rb) = data(2)
    with td.using(fusion=False), td.fuse() as scope:
        add(ra, rb, t := scope.scratch(N))
        scale(t, 2.0, ra)
    assert calls_of(scope.report) == [["add"], ["scale"]]
    np.testing.assert_array_equal(ra.read(), (a + b) * 2)


def test_other_index_spaces_and_views_do_not_fuse(compute_tier):
    @td.kernel
    def transpose(a: Array2D[f32], out: Array2D[f32]) -> None:
        for i, j in td.grid(out.shape[0], out.shape[1]):
            out[i, j] = a[j, i]

    (a,), (ra,) = data(1, 36)
    t, out, short = td.zeros(36), td.zeros((6, 6)), td.zeros(5)
    with td.fuse() as scope:
        scale(ra, 2.0, t)
        transpose(t.reshape(6, 6), out)
        scale(ra, 3.0, short)
    assert len(scope.report.groups) == 3
    assert "index space" in scope.report.groups[2].why
    np.testing.assert_array_equal(out.read(), 2 * a.reshape(6, 6).T)


def test_a_failure_marks_just_what_it_would_unfused(tier):
    (a,), (ra,) = data(1)
    index = td.resident(np.r_[np.arange(N - 1), N].astype(i32))
    before, after, beside = td.zeros(N), td.zeros(N), td.zeros(N)
    with td.fuse() as scope:
        scale(ra, 2.0, before)
        gather(ra, index, t := scope.scratch(N))
        scale(t, 2.0, after)
        scale(ra, 3.0, beside)
    assert len(scope.report.groups) == (4 if tier == "webgl2" else 1)
    np.testing.assert_array_equal(before.read(), 2 * a)
    np.testing.assert_array_equal(beside.read(), 3 * a)
    with pytest.raises(IndexError, match="gather"):
        after.read()
    with td.fuse():
        after.fill(1.0)
    assert after.read().sum() == N


def test_nothing_runs_if_the_block_raises(compute_tier):
    (a,), (ra,) = data(1)
    with pytest.raises(ZeroDivisionError), td.fuse():
        divide(ra, 2.0)
        top = largest(ra)
        raise ZeroDivisionError
    np.testing.assert_array_equal(ra.read(), a)
    with pytest.raises(TypeError, match="did not run"):
        top.read()


def test_scopes_nest(compute_tier):
    (a,), (ra,) = data(1)
    with td.fuse() as outer:
        divide(ra, 2.0)
        with td.fuse() as inner:
            divide(ra, 4.0)
        with pytest.raises(KeyError), td.fuse():
            divide(ra, 8.0)
            raise KeyError
    assert calls_of(outer.report) == calls_of(inner.report) == [["divide", "divide"]]
    np.testing.assert_array_equal(ra.read(), a / 8)


@pytest.mark.parametrize(
    "action",
    [
        lambda r: r.read(),
        lambda r: np.asarray(r),
        lambda r: r.write(np.zeros(N, f32)),
        lambda r: r.destroy(),
        lambda r: td.wait(),
        lambda r: float(largest(r)),
        lambda r: bool(r[0] > 0),
        lambda r: scale(r, 1.0, np.zeros(N, f32)),
        lambda r: largest(np.zeros(N, f32)),
    ],
)
def test_what_cannot_be_put_off_is_refused(compute_tier, action):
    with pytest.raises(TypeError, match=r"inside td\.fuse"), td.fuse():
        action(td.zeros(N))


def test_a_host_array_is_taken_as_it_was_at_the_call(compute_tier):
    host, out = np.ones(N, f32), td.zeros(N)
    with td.fuse():
        scale(host, 2.0, out)
        host[:] = 5
    assert out.read().sum() == 2 * N


def test_copies_fills_and_elements_take_their_turn(compute_tier):
    (a,), (ra,) = data(1)
    with td.fuse():
        divide(ra, 2.0)
        kept, first = td.copy(ra), ra[0]
        ra.fill(first + 1)
    np.testing.assert_array_equal(kept.read(), a / 2)
    np.testing.assert_array_equal(ra.read(), np.full(N, a[0] / 2 + 1))


@pytest.mark.filterwarnings("ignore::treadle.SequentialWarning")
def test_a_call_that_the_tier_declines_goes_down_the_list(webgpu):
    values = td.full(N, 2.0)
    with pytest.raises(td.TierError), td.fuse():
        divide(values, 2.0)
        running_sum(values)
    with td.using(prefer=["webgpu", "cpu"]), td.fuse() as scope:
        divide(values, 2.0)
        running_sum(values)
        divide(values, 0.5)
    assert [group.tier for group in scope.report.groups] == ["webgpu", "cpu", "webgpu"]
    np.testing.assert_array_equal(values.read(), 2 * np.arange(1, N + 1))


def test_what_a_block_that_raises_was_to_make_cannot_be_read(compute_tier):
    x = td.arange(4.0)
    with pytest.raises(KeyError), td.fuse():
        made = [td.copy(x), td.full(4, 2.0), td.inclusive_scan(x), td.histogram(td.arange(4), 4)]
        raise KeyError
    for each in made:
        with pytest.raises(TypeError, match="did not run"):
            each.read()
    assert x.read().tolist() == [0, 1, 2, 3]


def test_committed_calls_run_although_a_scope_around_them_raises(compute_tier):
    a, kept, dropped = td.full(4, 1.0), td.zeros(4), td.zeros(4)
    with pytest.raises(KeyError), td.fuse():
        with td.fuse() as inner:
            scale(a, 2.0, between := inner.scratch(4))
            add(between, a, kept)
            inner.commit()
            scale(a, 5.0, dropped)
        raise KeyError
    assert (kept.read().tolist(), dropped.read().tolist()) == ([3] * 4, [0] * 4)


def test_a_declined_scope_raises_its_tier_error_and_leaves_its_scalars_failed(webgl2):
    @td.kernel
    def summed(x: td.Array[td.f32]) -> td.f32:
        found = 0.0
        for i in range(len(x)):
            found += x[i]
        return found

    with pytest.raises(td.TierError, match="reductions"), td.fuse():
        result = summed(td.zeros(4))
    with pytest.raises(TypeError, match="did not run"):
        result.read()
