"""A runtime on the caller's own device, beside pipelines that are written directly with wgpu."""

import numpy as np
import pytest
import wgpu

import treadle as td
from treadle import Array, f32

ADD_ONE = """
@group(0) @binding(0) var<storage, read_write> x: array<f32>;
@compute @workgroup_size(1)
fn main(@builtin(global_invocation_id) id: vec3<u32>) { x[id.x] += 1.0; }
"""


@td.kernel
def scale(x: Array[f32], factor: f32) -> None:
    for i in range(len(x)):
        x[i] *= factor


@td.kernel
def total(x: Array[f32]) -> f32:
    s = 0.0
    for i in range(len(x)):
        s += x[i]
    return s


@pytest.fixture
def runtime(webgpu):
    device = wgpu.gpu.request_adapter_sync().request_device_sync()
    made = td.Runtime(device)
    assert made.device is device
    with td.using(prefer=None, runtime=made):
        yield made


def add_one(device, buffer, count):
    module = device.create_shader_module(code=ADD_ONE)
    pipeline = device.create_compute_pipeline(
        layout="auto", compute={"module": module, "entry_point": "main"}
    )
    entries = [{"binding": 0, "resource": {"buffer": buffer}}]
    encoder = device.create_command_encoder()
    compute = encoder.begin_compute_pass()
    compute.set_pipeline(pipeline)
    compute.set_bind_group(
        0, device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
    )
    compute.dispatch_workgroups(count)
    compute.end()
    device.queue.submit([encoder.finish()])


def contents(runtime, buffer, count):
    return list(np.frombuffer(runtime.device.queue.read_buffer(buffer), np.float32)[:count])


def test_a_foreign_pipeline_takes_its_turn_among_calls(runtime):
    x = td.resident(np.float32([0, 1, 2, 3, 4]))
    with td.trace() as report:
        for _ in range(3):
            scale(x, 2.0)
            add_one(runtime.device, runtime.buffer(x), 5)
    assert (report.tier, report.uploads, report.readbacks) == ("webgpu", 1, 0)
    assert list(x.read()) == contents(runtime, runtime.buffer(x), 5) == [7, 15, 23, 31, 39]


def test_the_buffer_stays_through_writes_of_the_same_size(runtime):
    x = td.zeros(3)
    buffer = runtime.buffer(x)
    with td.using(prefer=["cpu"]):
        elsewhere = td.full(3, 4.0)
        scale(elsewhere, 2.0)
    changes = [
        (lambda: x.write(np.float32([1, 2, 3])), [1, 2, 3]),
        (lambda: x.fill(5.0), [5] * 3),
        (lambda: x.write(elsewhere), [8] * 3),
    ]
    for change, expected in changes:
        change()
        assert runtime.buffer(x.reshape(1, 3)) is buffer
        assert contents(runtime, buffer, 3) == expected
    x.write(np.ones(9, np.float32))
    assert contents(runtime, runtime.buffer(x), 9) == [1] * 9


def test_foreign_writes_are_seen_after_calls_on_other_tiers(runtime):
    x = td.resident(np.float32([1, 2]))
    buffer = runtime.buffer(x)
    with td.using(prefer=["cpu"]):
        for expected in (3, 5, 7):
            assert float(total(x)) == expected
            add_one(runtime.device, buffer, 2)
        scale(x, 10.0)
        add_one(runtime.device, buffer, 2)
    assert float(x[1]) == 51
    assert list(x.read()) == [41, 51]


def test_a_buffer_that_was_given_out_serves_no_other_resident(runtime):
    x = td.full(4, 3.0)
    buffer = runtime.buffer(x)
    x.destroy()
    others = [td.full(4, 1.0) for _ in range(4)]
    assert [float(total(other)) for other in others] == [4] * 4
    assert contents(runtime, buffer, 4) == [3] * 4
    assert buffer.usage & wgpu.BufferUsage.VERTEX and buffer.usage & wgpu.BufferUsage.INDIRECT


def test_values_move_between_devices(runtime):
    x = td.full(4, 1.0)
    with td.using(prefer=["webgpu"], runtime=None):
        scale(x, 2.0)
        factor = total(x)
    scale(x, factor)
    assert td.Runtime(runtime.device).buffer(x) is runtime.buffer(x)
    assert contents(runtime, runtime.buffer(x), 4) == [16] * 4
    with pytest.raises(TypeError, match="another runtime"):
        td.Runtime().buffer(x)


def test_configure_sets_the_device_for_the_process(webgpu):
    made, x = td.Runtime(), td.full(2, 1.0)
    td.configure(runtime=made)
    try:
        scale(x, 3.0)
        with td.trace() as report:
            assert contents(made, made.buffer(x), 2) == [3, 3]
    finally:
        td.configure(runtime=None)
    assert (report.uploads, report.readbacks) == (0, 0)


def test_a_device_without_optional_features_runs_subgroup_entries(runtime):
    @td.compute(workgroup_size=32)
    def count(out: Array[td.i32]) -> None:
        lanes = td.subgroup_add(1)
        if td.subgroup_lane() == 0:
            td.atomic_add(out, 0, lanes)

    out = np.zeros(1, np.int32)
    with td.trace() as report:
        count.dispatch(3, out)
    assert (out[0], report.tier) == (96, "webgpu")


def test_bad_arguments(runtime):
    gone = td.zeros(1)
    gone.destroy()
    for call, text in [
        (lambda: td.Runtime("gpu"), "wgpu.GPUDevice"),
        (lambda: td.using(runtime=runtime.device), "td.Runtime"),
        (lambda: runtime.buffer(np.zeros(2)), "takes a Resident"),
        (lambda: runtime.buffer(gone), "destroyed"),
        (lambda: td.Texture(np.zeros((2, 2))), "Runtime"),
    ]:
        with pytest.raises(TypeError, match=text):
            call()
