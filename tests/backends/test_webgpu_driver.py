"""What the WebGPU driver promises the runtime."""

import sys

import pytest

import treadle as td
from benchmarks.memory import resident_bytes
from treadle import Array, f32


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
