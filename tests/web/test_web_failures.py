"""The numbers in the message of a check that fails in a web page."""

import numpy as np

import treadle as td
from tests.web.test_web import site  # noqa: F401
from treadle import Array, f32, i32


@td.kernel
def gather(x: Array[f32], keys: Array[i32], out: Array[f32]):
    for i in range(len(out)):
        out[i] = x[keys[i]] + keys[keys[i] + 4999]
        assert out[i] >= 0, f"{out[i]:.2f} or {out[i]} at {i:x}, {i > 3} <b>{{i}}"


@td.program
def gathered(x: Array[f32], keys: Array[i32]):
    gather(x, keys, out := td.zeros(len(keys), f32))
    return out


def test_a_page_gives_the_numbers_of_the_earliest_iteration(site):  # noqa: F811
    x = np.float32([1, 2, -0.25])
    site.load(gathered, x, np.zeros(5000, np.int32))
    for changes, text in [
        ({900: -7, 901: 8, 4000: 1}, "array `x` (index -7, length 3)\n"),
        ({900: -7, 20: 1}, "array `keys` (index 5000, length 5000)\n"),
        ({26: -1, 27: -1}, "`gathered`: -0.25 or -0.25 at 1a, True <b>{i}\n"),
    ]:
        run = f"plan.run({{keys: Int32Array.from({{length: 5000}}, (_, i) => ({changes})[i] ?? 0)}})"
        assert text in site.failure(run)["message"]


@td.kernel
def shifted(x: Array[f32], keys: Array[i32], shift: i32, out: Array[f32]):
    for i in range(len(out)):
        out[i] = x[keys[i] + shift]


@td.program
def shifted_often(x: Array[f32], keys: Array[i32]):
    for shift in range(1, 9):
        shifted(x, keys, shift, out := td.zeros_like(x))
        x = out
    return x


def test_calls_that_share_a_shader_keep_their_own_constants_and_sites(site):  # noqa: F811
    x, keys = np.arange(20, dtype=np.float32), np.arange(20, dtype=np.int32) // 2
    site.load(shifted_often, x, keys)
    for shift in range(1, 9):
        x = x[keys + shift]
    assert site.value("plan.run()") == x.tolist()
    assert "(index 20, length 20)" in site.failure("plan.run({keys: new Int32Array(20).fill(15)})")["message"]
