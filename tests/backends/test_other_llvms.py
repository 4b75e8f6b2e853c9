"""Libraries that bring an LLVM of their own can be imported after Mesa, which has another, was opened."""

import importlib.util
import sys

import pytest

from tests.processes import run_with_samples

SCRIPT = """
    import ctypes

    with td.using(prefer=["webgl2"]):
        shift(x := np.ones(4, np.float32), 1.0)
    td.adapters()
    print(hasattr(ctypes.CDLL(None), "LLVMContextCreate"))
    for name in NAMES:
        __import__(name)
    with td.using(prefer=["webgl2"]):
        shift(x, 1.0)
    print(td.sum(x))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Mesa is opened through EGL only there")
def test_mesas_llvm_stays_out_of_the_global_symbols(webgl2, tmp_path):
    names = [
        name for name in ("torch", "triton", "numba", "llvmlite.binding") if importlib.util.find_spec(name)
    ]
    assert run_with_samples(tmp_path, SCRIPT.replace("NAMES", repr(names))).stdout == "False\n12.0\n"
