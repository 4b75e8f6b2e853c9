"""What the WebGPU driver promises the runtime."""

import treadle as td
from treadle import Array, f32


@td.kernel
def churn(values: Array[f32]) -> None:
    for i in range(len(values)):
        for _ in range(2000):
            values[i] = values[i] * 0.5 + 1


def test_waiting_lasts_until_the_device_has_finished(webgpu):
    churn(values := td.zeros(1 << 15))
    download = values._cell.begin_read()
    td.wait()
    assert download.ready()
