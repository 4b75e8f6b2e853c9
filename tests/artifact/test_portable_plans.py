"""A plan can be recorded again for any WebGPU device, or for the CPU tier, whichever tier made it."""

import numpy as np
import pytest

import treadle as td
from treadle import Array, f32, f64, i32, ir
from treadle.backends.cpu.driver import HOST
from treadle.backends.webgpu.portable import PortableDriver
from treadle.programs.plans import Plan, planned_call


@td.compute(workgroup_size=64)
def lanes(out: Array[i32]) -> None:
    out[td.global_id().x] = td.subgroup_add(1)


@td.kernel
def halve(x: Array[f64]) -> None:
    for i in range(len(x)):
        x[i] *= 0.5


@td.program
def ranked(x: Array[f32], out: Array[i32]):
    lanes.dispatch(1, out)
    return td.sort_by(x)


@td.program
def wide(x):
    halve(x)


def for_webgpu(plan, **options):
    return Plan(planned_call(plan).on(PortableDriver(**options)))


def statements(plan):
    return [each for part in plan._call.replay.lowered.functions.values() for each in ir.walk_all(part)]


@pytest.mark.parametrize("first", ["webgpu", "cpu"])
def test_the_result_does_not_depend_on_the_first_tier(first):
    with td.using(prefer=[first, "cpu"]):
        plan = ranked.plan(np.zeros(3000, np.float32), np.zeros(64, np.int32))
    portable = for_webgpu(plan)
    launches = [each for each in statements(portable) if isinstance(each, ir.Workgroups)]
    assert len(launches) > 1
    assert {each.subgroup_size for each in launches} == {1}
    assert (portable.tier, planned_call(plan).on(HOST).replay.driver.name) == ("webgpu", "cpu")


def test_wide_numbers_are_refused_by_name_unless_asked_for():
    with td.using(prefer=["cpu"]):
        plan = wide.plan(np.zeros(8))
    with pytest.raises(td.TierError, match=r"(?s)kernel `halve` in program `wide`.*f64"):
        for_webgpu(plan)
    assert for_webgpu(plan, is_wide=True).tier == "webgpu"
