"""A real browser takes the emitted shaders. Its compilers are stricter than the native drivers'."""

import math
import re

import numpy as np
import pytest

import treadle as td
from tests.browsers import page_on
from tests.samples import inner
from treadle import Array, Array2D, f32, i32, u32

LINK_GLSL = """fragment => {
  const gl = window.gl ??= document.createElement("canvas").getContext("webgl2");
  const vertex = "#version 300 es\\nvoid main() { gl_Position = vec4(0.0); }";
  const program = gl.createProgram();
  for (const [stage, source] of [[gl.VERTEX_SHADER, vertex], [gl.FRAGMENT_SHADER, fragment]]) {
    const shader = gl.createShader(stage);
    gl.shaderSource(shader, source);
    gl.compileShader(shader);
    if (!gl.getShaderParameter(shader, gl.COMPILE_STATUS)) return gl.getShaderInfoLog(shader) || "failed";
    gl.attachShader(program, shader);
  }
  gl.linkProgram(program);
  return gl.getProgramParameter(program, gl.LINK_STATUS) ? null : gl.getProgramInfoLog(program) || "failed";
}"""

BUILD_WGSL = """async code => {
  const device = window.device ??= await (await navigator.gpu.requestAdapter()).requestDevice();
  device.pushErrorScope("validation");
  const module = device.createShaderModule({code});
  device.createComputePipeline({layout: "auto", compute: {module}});
  return (await device.popErrorScope())?.message ?? null;
}"""


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with page_on(tmp_path_factory.mktemp("served")) as opened:
        yield opened


@td.struct
class Body:
    position: td.vec3
    kind: i32
    spin: td.vec4


@td.kernel
def awkward_names(storage: f32, packed: Array[f32], main: Array[f32], gl_x: td.vec2, größe: bool) -> None:
    for sample in range(len(main)):
        main[sample] = storage * packed[sample] + (gl_x.x if größe else gl_x.y)


@td.kernel
def stencil(u: Array2D[f32], out: Array2D[f32]) -> None:
    h, w = u.shape
    for i, j in td.grid(range(1, h - 1), range(1, w - 1)):
        out[i, j] = 0.3 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])


@td.kernel
def maths(x: Array[f32]) -> None:
    for i in range(len(x)):
        v = x[i]
        x[i] = math.exp(v) + math.log(v) + math.sin(v) + math.atan2(v, 2.0) + math.erf(v) + v**1.7


@td.kernel(math="fast")
def fast_maths(x: Array[f32]) -> None:
    for i in range(len(x)):
        x[i] = td.fma(math.exp(x[i]), math.cos(x[i]), 1.0 / math.sqrt(x[i])) + math.log2(x[i])


@td.kernel
def soft_arithmetic(x: Array[f32], y: Array[f32]) -> None:
    for i in range(len(x)):
        y[i] = td.fma(x[i] / y[i], math.sqrt(x[i]), x[i] % y[i])


@td.kernel
def extreme_floats(x: Array[f32]) -> None:
    for i in range(len(x)):
        bounded = min(max(x[i], -3.4028234e38), math.inf) * 1e-45 + 1.1754944e-38
        x[i] = math.nan if math.isinf(bounded) else math.copysign(f32(round(bounded)), -0.0)


@td.kernel
def integers(a: Array[i32], b: Array[u32]) -> None:
    for i in range(len(a)):
        k = a[i]
        wide = (b[i] * 4000000000 >> u32(k)) % b[i] + u32(f32(k)) + u32(td.popcount(b[i]))
        a[i] = (k // i + k % -7 + (k << i) + abs(-k) + i32(wide)) ^ -2147483648


@td.kernel
def control(index: Array[i32], x: Array[f32], out: Array[f32]) -> f32:
    n = index[0]
    out[n] = 1.0
    if n > 2:
        for i in range(n):
            assert x[i] >= 0.0 or (i < 3) != (n > 9)
            table = [1.0, 2.0, 3.0]
            for k in range(index[i], 0, -2):
                if k == 5:
                    continue
                table[k % 3] += x[k]
            while table[0] > 1.0:
                table[0] *= 0.5
            out[i] = table[index[i]] + td.random(1, i)
    return out[0]


@td.kernel
def elements(
    bodies: Array[Body], v: Array[td.vec4], small: Array[td.u8], on: Array[bool], out: Array[f32]
) -> None:
    for i in range(len(out)):
        if on[i]:
            out[i] = td.length(bodies[i].position) + bodies[i].spin[small[i]] + v[i].w + f32(bodies[i].kind)


@td.kernel
def reductions(x: Array[f32], k: Array[i32]) -> tuple[f32, i32, bool, i32]:
    total, most, found, best, where = 0.0, 0, False, math.inf, -1
    for i in range(len(x)):
        total += x[i] * x[i]
        most = max(most, k[i])
        found = found or k[i] == 7
        if x[i] < best:
            best, where = x[i], i
    return total, most, found, where


@td.kernel
def normalise(x: Array[f32]) -> None:
    peak = 0.0
    for i in range(len(x)):
        peak = max(peak, abs(x[i]))
    for i in range(len(x)):
        x[i] /= peak


@td.kernel
def scatters(k: Array[i32], counts: Array[u32], least: Array[i32]) -> None:
    for i in range(len(k)):
        counts[k[i]] += 1
        least[k[i] & 3] = min(least[k[i] & 3], i)


@td.kernel
def wide_and_narrow_stores(m: td.mat2, bodies: Array[Body], v: Array[td.vec4], small: Array[td.u8]) -> None:
    for i in range(len(v)):
        bodies[i].position = td.cross(bodies[i].position, v[i].xyz)
        turned = m @ v[i].xy
        v[i] = td.vec4(turned.x, turned.y, 0.0, 1.0)
        small[i] = td.u8(i)


FOR_BOTH = [
    awkward_names,
    stencil,
    maths,
    fast_maths,
    soft_arithmetic,
    extreme_floats,
    integers,
    control,
    elements,
]
FOR_WEBGPU = [reductions, normalise, scatters, wide_and_narrow_stores, inner]


def assert_accepted(page, script, source, start):
    shaders = re.split(f"(?m)^(?={start})", source)[1:]
    assert shaders
    for shader in shaders:
        assert page.evaluate(script, shader) is None, shader


def name_of(kernel):
    return kernel.py_func.__name__


@pytest.mark.parametrize("kernel", FOR_BOTH, ids=name_of)
def test_webgl2_compiles_the_glsl(page, kernel):
    assert_accepted(page, LINK_GLSL, kernel.source("webgl2"), "#version 300 es")


@pytest.mark.parametrize("kernel", FOR_BOTH + FOR_WEBGPU, ids=name_of)
def test_webgpu_accepts_the_wgsl(page, kernel):
    assert_accepted(page, BUILD_WGSL, kernel.source("webgpu"), "// dispatch")


def test_webgpu_accepts_the_wgsl_for_large_arrays(page):
    line, square = np.zeros(1 << 22, np.float32), np.zeros((2, 2048, 2048), np.float32)
    assert_accepted(page, BUILD_WGSL, inner.source("webgpu", line, line), "// dispatch")
    assert_accepted(page, BUILD_WGSL, stencil.source("webgpu", *square), "// dispatch")


def test_the_browser_refuses_a_wrong_shader(page):
    glsl = "#version 300 es\nout highp uint texel;\nvoid main() { texel = 1; }"
    assert "cannot convert" in page.evaluate(LINK_GLSL, glsl)
    assert "u32" in page.evaluate(BUILD_WGSL, "@compute @workgroup_size(1) fn main() { let a: u32 = 1i; }")
