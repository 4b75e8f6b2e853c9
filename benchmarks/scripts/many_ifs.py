"""The first call of a generated kernel with many `if`s, each with two loads. Its argument: how many."""

import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np
from stopwatch import Stopwatch

import treadle as td

SIZE, IFS = 256, int(sys.argv[1])
HEAD = """
import treadle as td

@td.kernel
def rules(x: td.Array[td.f32], out: td.Array[td.f32]) -> None:
    for i in range(len(out)):
        total = 0.0
"""
RULE = """
        if x[i + {k}] > 0.5:
            total += x[i + {k} + 1]
"""


def kernel_of(ifs, folder):
    file = Path(folder, f"rules_{ifs}.py")
    file.write_text(HEAD + "".join(RULE.format(k=k) for k in range(ifs)) + "        out[i] = total\n")
    return runpy.run_path(str(file))["rules"]


def wrong_values():
    total = np.zeros(SIZE, np.float32)
    for k in range(IFS):
        total += np.where(x[k:][:SIZE] > 0.5, x[k + 1 :][:SIZE], 0)
    return int(np.count_nonzero(out != total))


x, out = np.random.default_rng(0).random(SIZE + IFS, np.float32), np.zeros(SIZE, np.float32)
with tempfile.TemporaryDirectory() as folder:
    kernel_of(1, folder)(x, out)  # A fixed cost of the first kernel would hide how the rest grows.
    rules = kernel_of(IFS, folder)
    watch = Stopwatch()
    rules(x, out)
    td.wait()
    watch.report(wrong_values)
