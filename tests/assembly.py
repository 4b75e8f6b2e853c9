"""Checks the CUDA tier's code on a machine with no GPU, with the `ptxas` of NVIDIA's own wheel."""

import contextlib
import functools
import importlib.metadata
import os
import subprocess
import tempfile
from pathlib import Path

from treadle import cache
from treadle.backends.cuda.portable import UnopenedDriver
from treadle.backends.webgpu.portable import WgslDriver
from treadle.compiler import pipeline
from treadle.compiler.schedule import LaunchStep, all_steps
from treadle.graph.nodes import Draw, walk
from treadle.runtime import queue

DRIVERS = [UnopenedDriver(capability=capability) for capability in (70, 90)]


@functools.cache
def ptxas():
    try:
        files = importlib.metadata.files("nvidia-cuda-nvcc-cu12")
    except importlib.metadata.PackageNotFoundError:
        return None
    return next(file.locate() for file in files if file.stem == "ptxas")


def is_possible():
    return bool(ptxas())


def assemble(ptx, capability, *options):
    """Returns what `ptxas` prints."""
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "kernel.ptx")).write_text(ptx, encoding="ascii")
        command = [ptxas(), f"-arch=sm_{capability}", *options, source, "-o", os.devnull]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert not done.returncode, done.stderr
    return done.stderr


@contextlib.contextmanager
def graphs_for_webgpu():
    """Gives a list of all but the draws that WebGPU accepts in the block, as `compile_graph`'s arguments."""

    def noting(graph, tier, *rest):
        guards, schedule = original(graph, tier, *rest)
        is_draw = any(isinstance(node, Draw) for node in walk(graph.nodes))
        if isinstance(tier, WgslDriver) and not (is_draw or isinstance(schedule, str)):
            found.append((graph, rest))
        return guards, schedule

    found, original = [], pipeline.compile_graph
    pipeline.compile_graph = noting
    try:
        yield found
    finally:
        pipeline.compile_graph = original


def assemble_all(compiled):
    """The oldest architecture and a recent one take turns, since their code hardly differs."""
    for turn, (graph, rest) in enumerate(compiled):
        driver = DRIVERS[(turn + len(graph.name)) % 2]
        with queue.LOCK:
            _, schedule = pipeline.compile_graph(graph, driver, *rest)
        assert not isinstance(schedule, str), f"CUDA declines what WebGPU takes: {schedule}"
        launches = (step for step in all_steps(schedule.steps) if isinstance(step, LaunchStep))
        for ptx in {module for step in launches for module in step.code.modules}:
            if not cache.load(key := f"assembled\n{ptx}"):
                assemble(ptx, driver.architecture, "-O0")
                cache.store(key, b"yes")
