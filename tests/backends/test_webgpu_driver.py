"""What the WebGPU driver promises the runtime."""

import gc
import sys

import numpy as np
import pytest

import treadle as td
from benchmarks.memory import resident_bytes
from treadle import Array, f32, i32
from treadle.backends.webgpu import driver as drivers
from treadle.backends.webgpu.pipelines import Pipelines
from treadle.backends.webgpu.routes import Route


@td.kernel
def churn(values: Array[f32]) -> None:
    for i in range(len(values)):
        for _ in range(2000):
            values[i] = values[i] * 0.5 + 1


def test_waiting_lasts_until_the_device_has_finished(webgpu):
    churn(values := td.zeros(1 << 15))
    download = values._storage.begin_read()
    td.wait()
    assert download.ready()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the process's size from /proc")
def test_asking_after_the_device_leaks_nothing(webgpu):
    """A long wait asks hundreds of times a second."""
    churn(values := td.zeros(4))
    td.wait()
    [driver] = values._storage.valid
    before = resident_bytes()
    for _ in range(20_000):
        driver.stream.require_device()
    assert resident_bytes() - before < 4 << 20


def fresh_gather():
    @td.kernel
    def gather(x: Array[i32], keys: Array[i32], shift: td.i64, out: Array[i32]) -> None:
        for i in range(len(out)):
            out[i] = x[keys[i]] + i32(shift >> 32)

    return gather


@pytest.fixture
def runtime(webgpu):
    """A device of its own, which has built no pipeline yet."""
    return lambda: td.using(runtime=td.Runtime())


@pytest.fixture
def built(monkeypatch):
    texts, build = [], Pipelines._build
    monkeypatch.setattr(Pipelines, "_build", lambda self, x: (texts.append(x.text), build(self, x))[1])
    return texts


def test_equal_shaders_share_a_pipeline(runtime, built):
    x, keys, out = np.arange(8, dtype=np.int32), np.zeros(8, np.int32), np.zeros(8, np.int32)
    first, second = fresh_gather(), fresh_gather()
    with runtime():
        first(x, keys, 1 << 32, out)
        count = len(built)
        second(x[:7], keys[:5], 2 << 32, out[:5])
    assert 0 < count == len(built) and out.tolist() == [2] * 5 + [1] * 3


def test_many_calls_of_a_kernel_that_can_fail_take_one_shader(runtime, built):
    @td.kernel
    def gather(x: Array[i32], keys: Array[i32], step: i32, out: Array[i32]) -> None:
        for i in range(len(out)):
            out[i] = x[keys[i]] + step

    @td.program
    def chain(a: Array[i32], b: Array[i32], keys: Array[i32]):
        for step in range(2, 42, 2):
            gather(a, keys, step, b)
            gather(b, keys, step + 1, a)

    with runtime():
        chain(a := td.zeros(8, i32), td.zeros(8, i32), td.zeros(8, i32))
        assert a.read().tolist() == [sum(range(2, 42))] * 8
    assert len(built) == 1


def test_many_reductions_share_their_shaders_and_keep_their_own_results(runtime, built):
    @td.kernel
    def total(x: Array[i32], start: i32) -> i32:
        for i in range(len(x)):
            start += x[i]
        return start

    @td.program
    def totals(x: Array[i32]):
        return [total(x, 7 * step) for step in range(1, 21)]

    with runtime():
        found = totals(td.resident(np.arange(3000, dtype=np.int32)))
        assert list(map(int, found)) == [7 * step + sum(range(3000)) for step in range(1, 21)]
    assert len(built) <= 4


def test_calls_that_differ_in_a_wide_constant_need_no_64_bit_numbers(webgpu):
    gather = fresh_gather()

    @td.program
    def chain(a: Array[i32], b: Array[i32], keys: Array[i32]):
        for step in range(8):
            gather(a, keys, step << 32, b)
            gather(b, keys, 0, a)

    with td.using(limits={"i64": False}):
        chain(a := td.zeros(8, i32), td.zeros(8, i32), td.zeros(8, i32))
        assert a.read().tolist() == [28] * 8


def test_the_self_tests_run_once_and_find_what_is_known_of_the_device(webgpu, monkeypatch):
    driver = drivers.WebGpuDriver(drivers.open_device())
    found = drivers.run_self_tests(driver.device, driver.target)
    assert found == (driver.target.subgroup_size, driver.target.fused_fma, driver.target.keeps_fma)
    if "NVIDIA" in driver.description:
        assert found == (32, {"f32", "f64"}, True)
    monkeypatch.delattr(drivers, "run_self_tests")
    assert drivers.WebGpuDriver(driver.device).identity == driver.identity


def test_wgpus_public_classes_can_do_all_the_work(runtime, monkeypatch):
    monkeypatch.setattr(drivers, "_route_for", Route)
    gather, x = fresh_gather(), np.arange(8, dtype=np.int32)
    with runtime():
        gather(x, x[::-1].copy(), 0, out := td.zeros(8, i32))
        assert out.read().tolist() == x[::-1].tolist()
        with pytest.raises(IndexError, match="index 8"):
            gather(x, x + 1, 0, x.copy())


def test_bind_groups_keep_no_pipeline_alive(runtime):
    @td.program
    def twice(values):
        churn(values)
        churn(values)

    with runtime():
        twice(values := td.zeros(4))
        pipelines = next(iter(values._storage.valid)).pipelines._by_text
        assert pipelines
        del twice
        gc.collect()
        assert not pipelines
        assert values.read().tolist() == [2] * 4
