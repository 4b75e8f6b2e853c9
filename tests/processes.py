"""Runs Python in a process of its own, with the Treadle that is under test."""

import locale
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import treadle as td

ROOT = Path(__file__).parent.parent

PREAMBLE = "import numpy as np\nimport treadle as td\nfrom treadle import Array, f32, i32\n"

EMULATOR = os.environ.get("TREADLE_TEST_EMULATOR")
"""The scripts of tools/ports set it to `qemu` or `wine`."""
needs_fork = pytest.mark.skipif(
    not hasattr(os, "fork") or EMULATOR == "qemu",
    reason="QEMU aborts when a forked child starts a thread"
    if EMULATOR == "qemu"
    else "this system has no fork",
)


def environment(**variables):
    search_path = [str(Path(td.__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"PYTHONPATH": os.pathsep.join(search_path)} | variables
    return os.environ | {name: str(value) for name, value in variables.items()}


def decoded(output):
    """On Windows, Python writes to a pipe in the system's code page, but the `treadle` command in UTF-8."""
    try:
        text = output.decode()
    except UnicodeDecodeError:
        text = output.decode(locale.getencoding())
    return text.replace("\r\n", "\n")


def run_python(*args, cwd=None, status=0, stdin=None, timeout=500, **variables):
    """Checks the exit status, and gives the finished process."""
    command, variables = [sys.executable, *map(str, args)], environment(**variables)
    done = subprocess.run(command, cwd=cwd, stdin=stdin, env=variables, capture_output=True, timeout=timeout)
    done.stdout, done.stderr = decoded(done.stdout), decoded(done.stderr)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def run_script(folder, text, **options):
    """The script starts with the usual imports."""
    script = folder / "script.py"
    script.write_text(PREAMBLE + textwrap.dedent(text), encoding="utf-8")
    return run_python(script, cwd=folder, **options)


def run_with_samples(folder, text, **options):
    """As `run_script`, with the kernels of `tests.samples` too."""
    start = f"import sys\nsys.path.append({str(ROOT)!r})\nfrom tests.samples import *\n"
    return run_script(folder, start + textwrap.dedent(text), **options)
