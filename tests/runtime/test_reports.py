"""`trace`, `memory`, `adapters`, `explain` and `source`."""

import gc
from collections.abc import Callable

import numpy as np
import pytest

import treadle as td
from tests.conftest import COMPUTE_GPUS, TIERS
from tests.samples import failed, gather, placed, ramp, saxpy, shift, total
from treadle import Array, f32, i32


def counts(report):
    return report.dispatches, report.submissions, report.uploads, report.readbacks, report.peeks


def test_an_empty_trace():
    with td.trace() as report:
        pass
    assert (report.tier, report.groups, counts(report)) == (None, [], (0, 0, 0, 0, 0))


def test_a_trace_lists_the_calls_in_its_block(tier):
    x, y = placed(ramp(100)), placed(ramp(100))
    with td.trace() as report:
        for _ in range(2):
            saxpy(1.0, x, y)
            shift(y, 1.0)
        y.read()
    before = counts(report)
    shift(y, 1.0)
    y.read()
    assert counts(report) == before
    assert report.tier == tier and tier in repr(report)
    assert [group.calls for group in report.groups] == [["saxpy"], ["shift"]] * 2
    assert [bool(group.why) for group in report.groups] == [False, True, True, True]
    for group in report.groups:
        assert (group.tier, group.indirect, bool(group.workgroup)) == (tier, False, tier in COMPUTE_GPUS)
    if tier == "cpu":
        assert before == (0, 0, 0, 0, 0)
    else:
        assert (report.dispatches, report.uploads, report.readbacks) == (4, 0, 1)
        assert report.submissions >= 1


def test_calls_are_batched_into_submissions(webgpu):
    r = placed(ramp(10))
    with td.trace() as report:
        for _ in range(200):
            shift(r, 1.0)
    assert report.dispatches == 200 and 1 <= report.submissions <= 4


def test_host_arrays_and_scalars_count_as_transfers(compute_gpu):
    with td.trace() as report:
        saxpy(1.0, ramp(4), ramp(4))
    assert (report.uploads, report.readbacks) == (2, 1)
    r = placed(ramp(4))
    with td.trace() as report:
        result = total(r)
        assert float(result) == float(result) == 6
    assert (report.uploads, report.readbacks) == (0, 1)


def test_the_best_tier_and_a_move_between_tiers(webgpu):
    r = td.resident(ramp(4))
    with td.trace() as outer:
        for name in ("cpu", "webgpu", "cpu"):
            with td.using(prefer=[name]), td.trace() as inner:
                shift(r, 1.0)
    assert (outer.tier, outer.uploads, outer.readbacks, len(outer.groups)) == ("webgpu", 1, 1, 3)
    assert (inner.tier, inner.uploads, inner.readbacks, len(inner.groups)) == ("cpu", 0, 1, 1)


def test_a_trace_neither_raises_nor_swallows_an_error(tier):
    with td.trace():
        r = failed()
    with pytest.raises(IndexError), td.trace() as report:
        r.read()
    shift(td.zeros(1), 1.0)
    assert not report.groups


def test_memory_follows_residents(tier):
    gc.collect()
    start = td.memory()

    def growth():
        now = td.memory()
        return now.buffers - start.buffers, now.bytes - start.bytes

    a, b = placed(ramp(1000)), td.zeros(500)
    view = a.reshape(10, 100)
    assert growth() == (2, 6000)
    for _ in range(10):
        saxpy(1.0, ramp(500), b)
    assert growth() == (2, 6000)
    del a
    b.destroy()
    assert growth() == (1, 4000)
    del view
    assert growth() == (0, 0)


def test_adapters_say_what_was_found_or_why_not():
    adapters = td.adapters()
    assert tuple(each.tier for each in adapters) == TIERS
    assert adapters[-1].available and not adapters[-1].software
    for each in adapters:
        assert (bool(each.name), bool(each.reason)) == (each.available, not each.available)
        assert (each.name or each.reason) in str(each)


def test_explain_gives_loops_roles_checks_and_tiers():
    text = td.kernel(gather.py_func).explain()
    for part in (
        "for i in range(len(out))",
        "parallel over i",
        "values: read",
        "out: written",
        "values[index[i]]",
    ):
        assert part in text
    assert all(f"{name}: yes" in text for name in TIERS)
    text = total.explain(ramp(4))
    assert "reduction into result: sum, in tree order" in text and "webgl2: no: " in text
    assert "y: read and written" in saxpy.explain()


def test_explain_uses_the_arguments_and_runs_nothing():
    @td.kernel
    def stamp(x: Array[f32], stride: i32) -> None:
        for i in range(4):
            x[stride * i] = 1.0

    x = np.zeros(8, np.float32)
    assert "parallel over i" in stamp.explain(x, 2)
    text = stamp.explain(x, stride=0)
    assert "sequential" in text and "webgpu: no" in text and "cpu: yes" in text
    assert not x.any()


def test_explain_needs_a_function_argument():
    @td.kernel
    def apply(function: Callable[[f32], f32], x: Array[f32]) -> None:
        for i in range(len(x)):
            x[i] = function(x[i])

    with pytest.raises(TypeError, match="pass it the arguments"):
        apply.explain()
    assert "parallel" in apply.explain(abs, ramp(3))


@pytest.mark.parametrize(
    ("name", "sign"), [("webgpu", "@compute"), ("webgl2", "#version 300 es"), ("cpu", "define ")]
)
def test_source_needs_neither_a_call_nor_a_device(name, sign):
    assert sign in td.kernel(saxpy.py_func).source(name)
    assert sign in saxpy.source(name, 1.0, ramp(4), ramp(4))


def test_source_of_a_tier_that_declines_or_does_not_exist():
    with pytest.raises(td.TierError) as caught:
        total.source("webgl2")
    assert list(caught.value.reasons) == ["webgl2"]
    with pytest.raises(ValueError, match="webgpu, webgl2, cpu"):
        total.source("metal")
