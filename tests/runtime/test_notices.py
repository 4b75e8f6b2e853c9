"""The notice that a long compile prints on a terminal."""

import io
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from rich.console import Console
from rich.progress import Progress

import treadle as td
from tests.processes import PREAMBLE, environment, needs_fork
from treadle import Array, f32
from treadle.compiler import pipeline
from treadle.runtime import notices
from treadle.runtime.notices import CompileWait, Preparation


class Terminal(io.StringIO):
    def isatty(self):
        return True


def notice(subject):
    return f"Treadle is compiling {subject}. Later calls will reuse the result.\n"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(notices, "PATIENCE", 0.2)
    notices.stop_sampling()
    yield
    notices.stop_sampling()


@pytest.fixture
def held_until(monkeypatch, impatient):
    """Makes the compiler wait until a stream has the notice, which must therefore come while it runs."""

    def hold(stream):
        compile_graph, deadline = pipeline.compile_graph, time.monotonic() + 30

        def slow(*args):
            while "Treadle" not in stream.getvalue():
                assert time.monotonic() < deadline
                time.sleep(0.01)
            return compile_graph(*args)

        monkeypatch.setattr(pipeline, "compile_graph", slow)
        return stream

    return hold


def new_kernel():
    @td.kernel
    def squares(x: Array[f32]) -> f32:
        total = 0.0
        for i in range(len(x)):
            total += x[i] * x[i]
        return total

    return squares


def new_program(seconds=0.0):
    squares = new_kernel()

    @td.program
    def twice(x):
        time.sleep(seconds)
        return squares(x) * 2

    return twice


@pytest.mark.parametrize(
    ("make", "subject"),
    [
        (new_kernel, "`squares`"),
        (new_program, "`twice`"),
        (lambda: td.grad(new_kernel()), "the gradient of `squares`"),
    ],
    ids=["kernel", "program", "gradient"],
)
def test_a_long_compile_is_announced_once_while_it_runs(cpu, held_until, monkeypatch, make, subject):
    monkeypatch.setattr(sys, "stderr", terminal := held_until(Terminal()))
    function = make()
    for _ in range(3):
        function(np.ones(4, np.float32))
    assert terminal.getvalue() == notice(subject)


def test_a_pipe_gets_no_notice_and_no_thread(impatient, monkeypatch):
    monkeypatch.setattr(sys, "stderr", pipe := io.StringIO())
    before = set(threading.enumerate())
    with notices.preparing("`f`"):
        time.sleep(0.3)
        assert set(threading.enumerate()) <= before
    assert pipe.getvalue() == ""


def test_a_cache_hit_gets_no_notice_however_long_it_records(cpu, impatient, monkeypatch):
    new_program()(np.ones(4, np.float32))
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    assert new_program(0.4)(np.ones(4, np.float32)) == 8
    assert terminal.getvalue() == ""


def test_the_notice_stands_on_a_line_of_its_own_above_a_progress_bar(cpu, held_until, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := held_until(Terminal()))
    with Progress(console=Console(stderr=True, width=100, force_interactive=True)) as progress:
        progress.add_task("steps")
        new_kernel()(np.ones(4, np.float32))
    assert f"\x1b[2K{notice('`squares`')}" in terminal.getvalue()


def test_ctrl_c_leaves_nothing_to_announce_and_the_thread_ends(impatient, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt), notices.preparing("`f`"):
        started = set(threading.enumerate()) - before
        raise KeyboardInterrupt
    (thread,) = started
    thread.join(10)
    assert (thread.is_alive(), terminal.getvalue()) == (False, "")


def notices_of(samples, kind="compile"):
    wait = CompileWait()
    wait.has_missed_cache = kind == "compile"
    said = (wait.add(seconds, [Preparation(name, kind)] if name else []) for name, seconds in samples)
    return [each for each in said if each]


def test_compiles_add_up_only_if_they_are_most_of_the_wait():
    assert notices_of([("a", 0.5), ("b", 1.0), ("c", 0.5), ("d", 0.5)]) == [notice("b and other functions")]
    assert notices_of([("a", 0.1), (None, 0.1)] * 100) == []
    assert notices_of([("a", 1.0)] * 5 + [("b", 1.0)] * 5) == [notice("a"), notice("b")]
    assert notices_of([("a", 1.0)] * 5, "driver") == [notice("a")]
    assert notices_of([("a", 1.0)] * 5, "other") == []


FORKING = """
import os, time
from treadle.runtime import notices
notices.PATIENCE = 0.1
with notices.preparing("`parent`"):
    pass
if not (child := os.fork()):
    with notices.preparing("`child`"):
        time.sleep(1)
    raise SystemExit
assert os.waitpid(child, 0)[1] == 0
with notices.preparing("`last`"):
    notices.PATIENCE = 100
"""


@needs_fork
def test_a_real_terminal_hears_from_a_forked_child_and_both_exit_cleanly():
    ours, theirs = os.openpty()
    command = [sys.executable, "-W", "ignore", "-c", PREAMBLE + FORKING]
    done = subprocess.run(command, stderr=theirs, env=environment(), timeout=100)
    os.write(theirs, b"end")
    said = b""
    while not said.endswith(b"end"):
        said += os.read(ours, 4096)
    os.close(ours), os.close(theirs)
    assert (done.returncode, said.decode().replace("\r", "")) == (0, notice("`child`") + "end")
