"""How many lanes a device's subgroups have, in every shader that it will ever compile."""

from __future__ import annotations

from typing import Any

import wgpu

_NVIDIA = 0x10DE
_MOST_LANES = 32
"""A ballot is one `u32`."""
_PROBE = """
@group(0) @binding(0) var<storage, read_write> found: u32;
@compute @workgroup_size(128)
fn main(@builtin(subgroup_size) size: u32, @builtin(local_invocation_index) index: u32) {
  let lanes = subgroupAdd(1u);
  if (index == 0u) { found = select(1u, size, lanes == size); }
}
"""


def subgroup_size(device: Any) -> int:
    """1 unless the size is fixed. AMD's and Intel's compilers choose one for each shader."""
    info = device.adapter.info
    is_fixed = info["vendor_id"] == _NVIDIA or info["adapter_type"] == "CPU" or "Apple" in info["device"]
    if not is_fixed or {"subgroup", "subgroups"}.isdisjoint(device.features):
        return 1
    found = device.create_buffer(size=4, usage=wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC)
    pipeline = device.create_compute_pipeline(
        layout="auto", compute={"module": device.create_shader_module(code=_PROBE), "entry_point": "main"}
    )
    entries = [{"binding": 0, "resource": {"buffer": found}}]
    encoder = device.create_command_encoder()
    compute = encoder.begin_compute_pass()
    compute.set_pipeline(pipeline)
    compute.set_bind_group(
        0, device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
    )
    compute.dispatch_workgroups(1)
    compute.end()
    device.queue.submit([encoder.finish()])
    lanes = int.from_bytes(device.queue.read_buffer(found), "little")
    return lanes if 1 <= lanes <= _MOST_LANES else 1
