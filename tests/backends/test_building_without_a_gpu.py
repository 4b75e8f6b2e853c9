"""A plan that only WebGPU can run is saved, and built into a page, on a machine that has no GPU driver."""

import json
import sys

import numpy as np
import pytest

import treadle as td
from tests.processes import PREAMBLE, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it hides Vulkan's and EGL's drivers")

APP = """
@td.compute(workgroup_size=4)
def mirror(x: Array[f32], texture: td.Texture) -> None:
    tile, at = td.shared(f32, 4), td.local_id().x
    tile[at] = x[at] + texture.load(0, 0).x
    td.barrier()
    x[at] = tile[3 - at]

white = np.full((1, 1, 4), 255, np.uint8)

@td.program
def mirrored(x: Array[f32]):
    mirror.dispatch(1, x, white)
    return td.sum(x)

plan = mirrored.plan(np.zeros(4, np.float32))
try:
    mirrored(np.zeros(4, np.float32))
except TypeError as error:
    print(error)
"""


@pytest.mark.parametrize("prefer", ["", "cpu"])
def test_an_entry_with_a_barrier_is_built_and_saved(webgpu, prefer, tmp_path):
    (tmp_path / "app.py").write_text(PREAMBLE + APP)
    loaders = ["VK_ICD_FILENAMES", "VK_DRIVER_FILES", "__EGL_VENDOR_LIBRARY_FILENAMES"]
    hidden = dict.fromkeys(loaders, tmp_path / "absent.json") | {"CUDA_VISIBLE_DEVICES": ""}
    command = ["-m", "treadle", "build", "app.py:plan", "--web", "site", "-o", "a.trdl", "--explain-passes"]
    printed = run_python(*command, cwd=tmp_path, TREADLE_PREFER=prefer, **hidden).stdout
    assert "which needs WebGPU" in printed
    shaders = json.loads((tmp_path / "site" / "plan.json").read_text("utf-8"))["shaders"]
    assert any("workgroupBarrier" in code for code in shaders)
    assert td.load(tmp_path / "a.trdl")(x := np.float32([1, 2, 3, 4])) == 14
    assert x.tolist() == [5, 4, 3, 2]
