"""`cold`: from the first import to the first result, in a new process with no compiled kernel on disk."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import treadle as td
from benchmarks.contests import Contest, Side, row

SCRIPT = """
import time

start = time.perf_counter()
import numpy as np
{definition}
        y[i] += a * x[i]

x, y = np.ones(1000, np.float32), np.ones(1000, np.float32)
saxpy(np.float32(2), x, y)
print(time.perf_counter() - start, y.sum())
"""

TREADLE = """
import treadle as td

@td.kernel
def saxpy(a: td.f32, x: td.Array[td.f32], y: td.Array[td.f32]) -> None:
    for i in range(len(y)):"""

NUMBA = """
import numba

@numba.njit(parallel={parallel}, fastmath=True)
def saxpy(a, x, y):
    for i in numba.prange(len(y)):"""


class Process(Side):
    """The process times itself, which leaves the interpreter's own start and exit out."""

    def __init__(self, folder, library, definition):
        if not importlib.util.find_spec(library):
            raise ModuleNotFoundError(name=library)
        super().__init__(self._run, result=lambda printed: printed[1])
        self._folder = folder
        self._script = Path(tempfile.mkdtemp(dir=folder), "first_result.py")
        self._script.write_text(SCRIPT.format(definition=definition))

    def _run(self):
        search_path = [str(Path(td.__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(search_path),
            # The run that is checked writes every module's .pyc there, even for a read-only installation.
            "PYTHONPYCACHEPREFIX": os.path.join(self._folder, "bytecode"),
            "PYTHONDONTWRITEBYTECODE": "",
            "TREADLE_CACHE_DIR": tempfile.mkdtemp(dir=self._folder),
            "TREADLE_PREFER": "cpu",
        }
        done = subprocess.run([sys.executable, self._script], env=environment, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr[-300:])
        return [float(word) for word in done.stdout.split()]

    def seconds(self, repetitions):
        return sum(self._run()[0] for _ in range(repetitions)) / repetitions


@row("cold", tiers=("cpu",))
def cold_row(machine):
    with tempfile.TemporaryDirectory() as folder:
        yield Contest(
            work="import to first result, with an empty cache",
            ours=lambda: Process(folder, "treadle", TREADLE),
            peers={"Numba": lambda: Process(folder, "numba", NUMBA.format(parallel=True))},
            also={"Numba, not parallel": lambda: Process(folder, "numba", NUMBA.format(parallel=False))},
            expected=3000.0,
            min_ratio=3.5,
        )
