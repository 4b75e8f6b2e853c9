"""Finds out what a device does where WebGPU leaves it a choice, without the compiler."""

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
_TEMPTING = (
    "sub(add(a, b), a)",
    "add(mul(a, b), c)",
    "add(add(a, u), v)",
    "add(add(u, a), add(b, v))",
    "add(mul(u, v), a)",
    "add(mul(a, b), u)",
    "sub(u, mul(a, b))",
    "mul(mul(a, u), v)",
    "mul(mul(a, 0.3), 0.7)",
    "add(add(a, 0.3), 0.7)",
    "mul(add(a, 0.3), 0.7)",
    "add(mul(a, b), mul(a, c))",
    "sub(mul(a, b), mul(b, a))",
    "add(add(add(a, b), c), a)",
    "mul(sub(a, a), b)",
    "mul(add(mul(a, 2.0), mul(b, -1.0)), -1.0)",
)
"""What a compiler would reorder or contract, if it took `fma` apart. All invocations share `u` and `v`."""
_FMA_TEST = """
@group(0) @binding(0) var<storage, read_write> x: array<T>;
@group(0) @binding(1) var<uniform> k: array<vec4<T>, 4>;
fn add(a: T, b: T) -> T { return fma(a, k[0].x, b); }
fn sub(a: T, b: T) -> T { return fma(b, k[0].y, a); }
fn mul(a: T, b: T) -> T { return fma(a, b, k[1].x); }
@compute @workgroup_size(128) fn main(@builtin(local_invocation_index) i: u32) {
  let u = k[2].x; let v = k[2].y; let a = x[i]; let b = x[i + 128u]; let c = x[i + 256u];
  %s
}
"""


def _dispatched(device: Any, code: str, data: np.ndarray[Any, Any], uniforms: bytes = b"") -> Any:
    """Runs one workgroup on a copy of the data, and gives that."""
    buffers = [device.create_buffer_with_data(data=data.tobytes(), usage="STORAGE | COPY_SRC")]
    buffers += [device.create_buffer_with_data(data=uniforms, usage="UNIFORM")] if uniforms else []
    stage = {"module": device.create_shader_module(code=code), "entry_point": "main"}
    pipeline = device.create_compute_pipeline(layout="auto", compute=stage)
    entries = [{"binding": at, "resource": {"buffer": buffer}} for at, buffer in enumerate(buffers)]
    compute = (encoder := device.create_command_encoder()).begin_compute_pass()
    compute.set_pipeline(pipeline)
    compute.set_bind_group(
        0, device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
    )
    compute.dispatch_workgroups(1)
    compute.end()
    device.queue.submit([encoder.finish()])
    return np.frombuffer(device.queue.read_buffer(buffers[0]), data.dtype).reshape(data.shape)


def _keeps_fma(device: Any, type: str) -> bool:
    """Whether sums and products that are written as `fma` give NumPy's bits."""
    dtype = np.dtype(f"float{type[1:]}")
    data = np.sin(np.arange(128.0 * len(_TEMPTING))).astype(dtype).reshape(-1, 128)
    uniforms = np.array([[1, -1, 0, 0], [-0.0, 0, 0, 0], [0.1, 3.3, 0, 0], [0, 0, 0, 0]], dtype)
    names = dict(zip("abcuv", (*data[:3], *uniforms[2, :2]), strict=True))
    names |= {"add": np.add, "sub": np.subtract, "mul": np.multiply}
    stores = "".join(f"x[i + {128 * at}u] = {each};" for at, each in enumerate(_TEMPTING))
    found = _dispatched(device, f"alias T = {type};{_FMA_TEST % stores}", data, uniforms.tobytes())
    return bool(found.tobytes() == np.array([eval(each, names) for each in _TEMPTING]).tobytes())


def run_self_tests(device: Any, target: Target) -> tuple[int, frozenset[str], bool]:
    """Returns `Target.subgroup_size`, `Target.fused_fma` and `Target.keeps_fma`."""
    info, is_wide = device.adapter.info, target.f64 and target.i64
    parts = {"wide": "f64" if is_wide else "f32", "size": "", "lanes": "1u"}
    # AMD's and Intel's compilers choose a subgroup size for each shader, so one test would prove nothing.
    is_fixed = info["vendor_id"] == _NVIDIA or info["adapter_type"] == "CPU" or "Apple" in info["device"]
    if is_fixed and not {"subgroup", "subgroups"}.isdisjoint(device.features):
        parts |= {"size": ", @builtin(subgroup_size) n: u32", "lanes": "select(1u, n, subgroupAdd(1u) == n)"}
    # WGSL lets `fma` round twice, and then (1 + e)(1 - e) - 1 is 0.
    operands = [(1 + e, 1 - e, -1) for e in (2.0**-23, 2.0**-52)]
    data = np.array([(0, *operands)], "u4, 3f4, 3f8")
    lanes, single, double = _dispatched(device, _TEST % parts, data)[0]
    fuses = {"f32": single[0] == -(2.0**-46), "f64": is_wide and double[0] == -(2.0**-104)}
    fused = frozenset(filter(fuses.get, fuses))
    # Mesa's compilers split an `fma` and join it again as they see fit, so there a test would prove nothing.
    keeps = bool(fused) and "Mesa" not in info["description"] and all(_keeps_fma(device, x) for x in fused)
    return int(lanes) if 1 <= lanes <= _MOST_LANES else 1, fused, keeps
