"""Finds out what a device does where WebGPU leaves it a choice. The shaders are constants, so that no test
needs the compiler."""

from __future__ import annotations

from typing import Any

import numpy as np
import wgpu

from treadle import ir

_NVIDIA = 0x10DE
_MOST_LANES = 32
"""A ballot is one `u32`."""
_COUNT_LANES = """
@group(0) @binding(0) var<storage, read_write> found: u32;
@compute @workgroup_size(128)
fn main(@builtin(subgroup_size) size: u32, @builtin(local_invocation_index) index: u32) {
  let lanes = subgroupAdd(1u);
  if (index == 0u) { found = select(1u, size, lanes == size); }
}
"""
_FMA = """
@group(0) @binding(0) var<storage, read_write> x: array<%s, 3>;
@compute @workgroup_size(1) fn main() { x[0] = fma(x[0], x[1], x[2]); }
"""


def subgroup_size(device: Any) -> int:
    """Returns 1 unless every shader has the same size. AMD's and Intel's compilers choose one for each."""
    info = device.adapter.info
    is_fixed = info["vendor_id"] == _NVIDIA or info["adapter_type"] == "CPU" or "Apple" in info["device"]
    if not is_fixed or {"subgroup", "subgroups"}.isdisjoint(device.features):
        return 1
    lanes = int(_first_result(device, _COUNT_LANES, np.zeros(1, np.uint32)))
    return lanes if 1 <= lanes <= _MOST_LANES else 1


def fma_is_fused(device: Any, type: ir.ScalarType) -> bool:
    """WGSL lets `fma` round twice, and then (1 + e)(1 - e) - 1 is 0."""
    step = float(np.finfo(type.dtype).eps)
    operands = np.array([1 + step, 1 - step, -1], type.dtype)
    return bool(_first_result(device, _FMA % type.name, operands) == -step * step)


def _first_result(device: Any, text: str, data: np.ndarray[Any, Any]) -> Any:
    """Runs one workgroup on a buffer that holds the data, and returns the buffer's first element."""
    buffer = device.create_buffer_with_data(
        data=data, usage=wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC
    )
    pipeline = device.create_compute_pipeline(
        layout="auto", compute={"module": device.create_shader_module(code=text), "entry_point": "main"}
    )
    entries = [{"binding": 0, "resource": {"buffer": buffer}}]
    encoder = device.create_command_encoder()
    compute = encoder.begin_compute_pass()
    compute.set_pipeline(pipeline)
    compute.set_bind_group(
        0, device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
    )
    compute.dispatch_workgroups(1)
    compute.end()
    device.queue.submit([encoder.finish()])
    return np.frombuffer(device.queue.read_buffer(buffer), data.dtype)[0]
