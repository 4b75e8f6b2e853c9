"""Finds out what a device does where WebGPU leaves it a choice. It takes one dispatch, and no compiler."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.target import Target

_NVIDIA = 0x10DE
_MOST_LANES = 32
"""A ballot is one `u32`."""
_TEST = """
struct Found { lanes: u32, single: array<f32, 3>, double: array<%(wide)s, 3> }
@group(0) @binding(0) var<storage, read_write> x: Found;
@compute @workgroup_size(128) fn main(@builtin(local_invocation_index) index: u32%(size)s) {
  let lanes = %(lanes)s;
  if (index == 0u) {
    x.lanes = lanes;
    x.single[0] = fma(x.single[0], x.single[1], x.single[2]);
    x.double[0] = fma(x.double[0], x.double[1], x.double[2]);
  }
}
"""


def run_self_tests(device: Any, target: Target) -> tuple[int, frozenset[str]]:
    """Returns `Target.subgroup_size` and `Target.fused_fma`."""
    info, is_wide = device.adapter.info, target.f64 and target.i64
    parts = {"wide": "f64" if is_wide else "f32", "size": "", "lanes": "1u"}
    # AMD's and Intel's compilers choose a subgroup size for each shader, so one test would prove nothing.
    is_fixed = info["vendor_id"] == _NVIDIA or info["adapter_type"] == "CPU" or "Apple" in info["device"]
    if is_fixed and not {"subgroup", "subgroups"}.isdisjoint(device.features):
        parts |= {"size": ", @builtin(subgroup_size) n: u32", "lanes": "select(1u, n, subgroupAdd(1u) == n)"}
    # WGSL lets `fma` round twice, and then (1 + e)(1 - e) - 1 is 0.
    operands = [(1 + e, 1 - e, -1) for e in (2.0**-23, 2.0**-52)]
    data = np.array([(0, *operands)], "u4, 3f4, 3f8")
    buffer = device.create_buffer_with_data(data=data.tobytes(), usage="STORAGE | COPY_SRC")
    stage = {"module": device.create_shader_module(code=_TEST % parts), "entry_point": "main"}
    pipeline = device.create_compute_pipeline(layout="auto", compute=stage)
    layout, entries = pipeline.get_bind_group_layout(0), [{"binding": 0, "resource": {"buffer": buffer}}]
    compute = (encoder := device.create_command_encoder()).begin_compute_pass()
    compute.set_pipeline(pipeline)
    compute.set_bind_group(0, device.create_bind_group(layout=layout, entries=entries))
    compute.dispatch_workgroups(1)
    compute.end()
    device.queue.submit([encoder.finish()])
    lanes, single, double = np.frombuffer(device.queue.read_buffer(buffer), data.dtype)[0]
    fuses = {"f32": single[0] == -(2.0**-46), "f64": is_wide and double[0] == -(2.0**-104)}
    return int(lanes) if 1 <= lanes <= _MOST_LANES else 1, frozenset(filter(fuses.get, fuses))
