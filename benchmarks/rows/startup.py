"""Rows that time a first call, each in a new process that runs one of the scripts in `scripts/`."""

import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import treadle as td
from benchmarks.contests import Contest, Side, row
from benchmarks.measure import WrongResult

SCRIPTS = Path(__file__).parent.parent / "scripts"
TIERS = ("cuda", "webgpu", "cpu")


@functools.cache
def scratch():
    """A folder that is removed when this process ends."""
    return tempfile.TemporaryDirectory()


class Process(Side):
    """Each step runs a script, which times itself.

    The first run is only checked. It writes every module's bytecode, and fills the cache if that is kept.
    """

    def __init__(self, machine, script, *arguments, keeps_cache=False):
        if any(str(each).endswith("numba") for each in arguments) and not importlib.util.find_spec("numba"):
            raise ModuleNotFoundError(name="numba")
        super().__init__(self._run, result=lambda report: report["result"], is_process=True)
        self._tier = machine.tier
        self._command = [sys.executable, SCRIPTS / script, *map(str, arguments)]
        self._cache = tempfile.mkdtemp(dir=scratch().name) if keeps_cache else None
        self._results = []

    def _run(self):
        search_path = [str(Path(td.__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        cache = self._cache or tempfile.mkdtemp(dir=scratch().name)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(search_path),
            # Bytecode is kept there even if the installation is read-only.
            "PYTHONPYCACHEPREFIX": os.path.join(scratch().name, "bytecode"),
            "PYTHONDONTWRITEBYTECODE": "",
            "TREADLE_PREFER": self._tier,
            # The drivers of GPUs keep compiled shaders too.
            **dict.fromkeys(
                ["MESA_SHADER_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH", "CUDA_CACHE_PATH"], cache
            ),
            **dict.fromkeys(["TREADLE_CACHE_DIR", "NUMBA_CACHE_DIR"], cache),
        }
        done = subprocess.run(self._command, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr[-300:])
        report = json.loads(done.stdout)
        self._results.append(report["result"])
        if report["result"] != self._results[0]:
            raise WrongResult(f"a later run gave {report['result']}, and the first {self._results[0]}")
        return report

    def seconds(self, repetitions):
        return sum(self._run()["seconds"] for _ in range(repetitions)) / repetitions


@row("first-frame", tiers=TIERS)
def first_frame_row(machine):
    particles = machine.pick(gpu=1_000_000, cpu=1_000_000, small=11_000)
    for is_cached, most in [(True, 0.5), (False, machine.pick(gpu=2.8, cpu=2.75))]:
        yield Contest(
            work=f"examples/particles.py, {'cached' if is_cached else 'with an empty cache'}",
            ours=lambda: Process(machine, "first_frame.py", particles, keeps_cache=is_cached),
            # The particles that one frame emits, the clock, and whether any of them was drawn.
            expected=[particles // 110 + 1, 1, 1],
            max_seconds=most,
        )


@row("first-sort", tiers=TIERS)
def first_sort_row(machine):
    for is_cached, most in [(True, 0.1), (False, 3)]:
        yield Contest(
            work=f"sort, scan and compact in a td.loop, {'cached' if is_cached else 'with an empty cache'}",
            ours=lambda: Process(machine, "first_sort.py", keeps_cache=is_cached),
            expected=0,
            max_seconds=machine.pick(gpu=None, cpu=most),
        )


@row("cached", tiers=("cpu",))
def cached_row(machine):
    def side(library):
        return lambda: Process(machine, "seven_kernels.py", library, keeps_cache=True)

    yield Contest(
        work="import, and the first calls of seven cached kernels",
        ours=side("treadle"),
        peers={"Numba": side("numba"), "Numba, not parallel": side("serial-numba")},
        expected=side("python")().step()["result"],
        tolerance=1e-3,
        min_ratio=2,
    )


@row("cold", tiers=("cpu",))
def cold_row(machine):
    yield Contest(
        work="import to first result, with an empty cache",
        ours=lambda: Process(machine, "first_result.py", "treadle"),
        peers={"Numba": lambda: Process(machine, "first_result.py", "numba")},
        also={"Numba, not parallel": lambda: Process(machine, "first_result.py", "serial-numba")},
        expected=3000.0,
        min_ratio=4,
    )


@row("unrolled", tiers=TIERS)
def unrolled_row(machine):
    substeps = machine.pick(gpu=25, cpu=25, small=3)
    yield Contest(
        work=f"first call of a program with range({substeps}) over substeps",
        ours=lambda: Process(machine, "substeps.py", "range", substeps),
        peers={"Treadle, td.loop": lambda: Process(machine, "substeps.py", "td.loop", substeps)},
        expected=0,
        min_ratio=1 / 1.5,
    )


@row("growth", tiers=TIERS)
def growth_row(machine):
    size = machine.pick(gpu=1000, cpu=1000, small=20)
    yield Contest(
        work=f"first call of a kernel with {size:,} ifs",
        ours=lambda: Process(machine, "many_ifs.py", size),
        peers={f"Treadle, {size // 10} ifs": lambda: Process(machine, "many_ifs.py", size // 10)},
        expected=0,
        min_ratio=1 / 12,
    )
    yield Contest(
        work=f"first call of a program with {size:,} calls of two kernels",
        ours=lambda: Process(machine, "many_calls.py", size),
        expected=0,
        max_seconds=2,
    )
