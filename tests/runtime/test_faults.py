"""Lost devices, memory that runs out, limits, and Residents that go while calls are queued."""

import asyncio
import gc
import sys

import numpy as np
import pytest

import treadle as td
from tests.conftest import require
from tests.processes import EMULATOR, run_with_samples
from tests.samples import add, gather, placed, ramp, same, saxpy, shift, total
from treadle import Array, f32
from treadle.runtime.settings import current
from treadle.runtime.tiers import driver_for


def lose(tier):
    """WebGPU's device is really destroyed. GL has no such command, so it is made to report an error."""
    driver = driver_for(tier, current())
    if tier == "webgpu":
        driver.device.destroy()
    else:
        driver.context.thread.call(lambda: driver.context.gl.enable_direct(0xDEAD))


@pytest.fixture(params=["webgpu", "webgl2"])
def gpu(request):
    require(request.param)
    with td.using(prefer=[request.param]):
        yield request.param


@td.fragment
def red(uv) -> td.vec4:
    return td.vec4(1.0, 0.0, 0.0, 1.0)


@td.program
def add_ramp(x: Array[f32]):
    saxpy(1.0, td.resident(ramp(8)), x)


def fused(x):
    with td.fuse():
        shift(x, 1.0)
        shift(x, 1.0)


def call_a_new_kernel(x):
    @td.kernel
    def clear(x: Array[f32]) -> None:
        for i in range(len(x)):
            x[i] = 0.0

    clear(x)


USES = {
    "read": lambda x: x.read(),
    "read_async": lambda x: asyncio.run(x.read_async()),
    "call": lambda x: shift(x, 1.0),
    "new kernel": call_a_new_kernel,
    "host arrays": lambda x: shift(ramp(8), 1.0),
    "allocate": lambda x: shift(td.zeros(12345), 1.0),
    "copy": td.copy,
    "fill": lambda x: x.fill(0.0),
    "fuse": fused,
    "program": add_ramp,
    "draw": lambda x: red.draw(td.Canvas(4, 4, x._storage.home.name)),
}


@pytest.mark.parametrize("use", USES)
def test_whatever_meets_a_lost_device_raises_and_later_calls_work(gpu, use):
    x = placed(ramp(8))
    add_ramp(x)
    td.wait()
    lose(gpu)
    with pytest.raises(td.DeviceError, match="lost"):
        USES[use](x)
        td.wait()
    with pytest.raises(td.DeviceError, match="contents are gone"):
        x.read()
    x.write(ramp(8))
    with td.trace() as report:
        add_ramp(x)
    same(x, 2 * ramp(8))
    assert report.tier == gpu


def test_a_loss_marks_what_only_that_device_held(gpu):
    gone, unused, canvas = placed(ramp(8)), td.resident(ramp(8)), td.Canvas(4, 4, gpu)
    red.draw(canvas)
    with td.using(prefer=["cpu"]):
        shift(both := placed(ramp(8)), 1.0)
    gather(both, td.zeros(8, np.int32), queued := td.zeros(8))
    lose(gpu)
    with pytest.raises(td.DeviceError):
        gone.read()
    add(gone, unused, derived := td.zeros(8))
    for each in (queued, derived, canvas, gone[0]):
        with pytest.raises(td.DeviceError):
            each.read()
    same(unused, ramp(8))
    canvas.clear()
    red.draw(canvas)
    assert canvas.read()[0, 0].tolist() == [255, 0, 0, 255]


@pytest.mark.parametrize("is_submitted", [False, True])
def test_scalars_and_reads_that_were_under_way(webgpu, is_submitted):
    x = placed(ramp(8))
    number = total(x)
    reading = x.read_async() if is_submitted else None
    lose("webgpu")
    for use in (float, lambda each: (each + 1).read(), lambda each: shift(ramp(2), each)):
        with pytest.raises(td.DeviceError):
            use(number)
    if reading:
        with pytest.raises(td.DeviceError):
            asyncio.run(reading)


def test_a_lost_runtime_declines_and_is_not_replaced(webgpu):
    runtime = td.Runtime()
    with td.using(runtime=runtime):
        x = placed(ramp(8))
        runtime.device.destroy()
        with pytest.raises(td.DeviceError):
            x.read()
        with pytest.raises(td.TierError, match="lost"):
            total(ramp(8))
        with td.using(prefer=["webgpu", "cpu"]):
            assert total(ramp(8)) == 28
    with pytest.raises(td.DeviceError):
        td.Runtime(runtime.device)


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
@pytest.mark.skipif(EMULATOR == "qemu", reason="QEMU ignores a limit on the address space")
@pytest.mark.parametrize("source", ["td.zeros(len(big))", "td.resident(big)"])
def test_running_out_of_memory(tier, source, tmp_path):
    if tier != "cpu" and not driver_for(tier, current()).is_software:
        pytest.skip("a GPU has its own memory, and its driver reserves address space in bulk")
    script = f"""
        import resource

        small, big, held = placed(ramp(4)), np.ones(1 << 23, np.float32), []
        placed(big).read()
        with open("/proc/self/statm") as sizes:
            size = int(sizes.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (400 << 20), -1))
        try:
            for _ in range(64):
                held.append({source})
                shift(held[-1], 1.0)
                td.wait()
        except MemoryError:
            del held[1:]
            td.wait()
            print("MemoryError")
        shift(small, 1.0)
        shift(held[0], -1.0)
        print(small.read().tolist(), set(held[0].read()[::4096].tolist()) <= {{0, 1}})
    """
    done = run_with_samples(tmp_path, script, TREADLE_PREFER=tier)
    assert (done.stdout, done.stderr) == ("MemoryError\n[1.0, 2.0, 3.0, 4.0] True\n", "")


def test_the_device_refuses_a_buffer_that_it_cannot_make(webgpu):
    x = placed(ramp(4))
    with pytest.raises(MemoryError, match="cannot allocate"):
        driver_for("webgpu", current()).allocate(1 << 46, 4)
    same(x, ramp(4))


def test_an_array_past_the_binding_limit_goes_down_the_list(gpu):
    limit = driver_for(gpu, current()).target.binding_bytes
    huge = td.zeros(limit // 4 + 4)
    with pytest.raises(td.TierError) as raised:
        shift(huge, 1.0)
    assert f"{huge.nbytes:,} bytes" in raised.value.reasons[gpu]
    with td.using(prefer=[gpu, "cpu"]), td.trace() as report:
        if limit < 1 << 30:
            shift(huge, 1.0)
            assert (float(huge[-1]), report.tier) == (1, "cpu")


def test_more_elements_than_an_index_reaches(tier):
    with pytest.raises(ValueError, match="2,147,483,647"):
        td.zeros((1 << 16, 1 << 15), np.uint8)
    with pytest.raises(ValueError, match="2,147,483,647"):
        total(np.broadcast_to(np.float32(1), 1 << 31))


@pytest.mark.parametrize("free", ["destroy", "drop", "collect"])
def test_inputs_that_go_while_their_calls_are_queued(tier, free):
    """Each new Resident may take the buffer of one that a queued call has yet to read."""
    gc.collect()
    before, sums = td.memory(), td.zeros(1000)
    for step in range(200):
        circle = [td.full(1000, float(step)) if step % 2 else td.resident(np.full(1000, step, np.float32))]
        saxpy(1.0, circle[0], sums)
        if free == "destroy":
            circle[0].destroy()
        elif free == "collect":
            circle.append(circle)
        del circle
        gc.collect(0)
    same(sums, np.full(1000, 19900, np.float32))
    del sums
    gc.collect()
    assert td.memory() == before


def test_a_loss_after_results_have_arrived_does_not_abort(webgpu):
    """wgpu frees the buffers of a lost device at its next poll, though they are mapped."""
    x = placed(ramp(1 << 22))
    reading = placed(ramp(8)).read_async()
    td.wait()
    lose("webgpu")
    with pytest.raises(td.DeviceError):
        asyncio.run(reading)
    x.write(ramp(1 << 22))
    shift(x, 0.0)
    td.wait()
    lose("webgpu")
    driver_for("webgpu", current()).poll()
    with pytest.raises(td.DeviceError):
        x.write(ramp(1 << 22))
