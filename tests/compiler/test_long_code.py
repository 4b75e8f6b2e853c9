"""Generated code: long sums compile, and long chains of branches compile up to a stated limit."""

import itertools
import runpy
import sys
import time

import numpy as np
import pytest

import treadle as td
from tests.oracle import agrees, floats

HEADER = "import treadle as td\nfrom treadle import Array, f32, i32\n"


def defined(tmp_path, lines, decorator="kernel"):
    body = "".join(f"        {line}\n" for line in lines)
    loop = "for i in range(len(out))" if decorator == "kernel" else "for i in td.loop(max_iterations=3)"
    path = tmp_path / "generated.py"
    path.write_text(
        f"{HEADER}@td.{decorator}\ndef f(c: Array[i32], x: Array[f32], out: Array[f32]):\n    {loop}:\n{body}"
    )
    return runpy.run_path(str(path))["f"]


def arguments():
    return np.array([0, 1, 5, 99, 198, 199, 500], np.int32), floats(7), np.zeros(7, np.float32)


CHAINS = {
    "elif": lambda n: [
        *(line for k in range(n) for line in (f"{'el' * bool(k)}if c[i] == {k}:", f"    v = {k}.5")),
        "else:",
        "    v = 0.0",
        "out[i] = v",
    ],
    "or": lambda n: ["v = c[i]", "out[i] = " + " or ".join(f"v == {2 * k}" for k in range(n))],
    "conditional": lambda n: [
        "v = c[i]",
        "out[i] = " + "".join(f"{k}.0 if v == {k} else " for k in range(n)) + "7.0",
    ],
    "continue": lambda n: [
        *(line for k in range(n) for line in (f"if c[i] == {2 * k}:", "    continue")),
        "out[i] = x[i]",
    ],
    "return": lambda n: [
        "def look_up(v):",
        *(line for k in range(n) for line in (f"    if v == {k}:", f"        return {k}.5")),
        "    return 0.0",
        "out[i] = look_up(c[i])",
    ],
}


def test_a_sum_of_a_thousand_terms_compiles(tier, tmp_path):
    agrees(
        defined(tmp_path, ["out[i] = " + " + ".join(f"x[i] * {k % 7}" for k in range(1000))]), *arguments()
    )


@pytest.mark.parametrize("chain", CHAINS)
def test_a_chain_within_the_limit_compiles(tier, tmp_path, chain):
    agrees(defined(tmp_path, CHAINS[chain](250)), *arguments())


@pytest.mark.parametrize("chain", CHAINS)
def test_a_chain_past_the_limit_is_refused_at_once(tmp_path, chain):
    kernel, start = defined(tmp_path, CHAINS[chain](1000)), time.process_time()
    with pytest.raises(td.CompileError, match="the limit is 256 levels"):
        kernel(*arguments())
    assert time.process_time() - start < 10


def test_a_program_has_the_same_limit(cpu, tmp_path):
    c, x, out = arguments()
    defined(tmp_path, ["out.fill(" + " + ".join(["i"] * 240) + ")"], "program")(c, x, out)
    assert out[0] == 480
    with pytest.raises(td.CompileError, match="the limit is 256 levels"):
        defined(tmp_path, CHAINS["elif"](1000), "program")(c, x, out)


SHAPES = {
    "ifs": lambda n: [
        "t = 0.0",
        *(line for k in range(n) for line in (f"if x[i] > {k}.5:", f"    t += x[(i + {k}) % 7]")),
        "out[i] = t",
    ],
    "inner loops": lambda n: [
        "t = 0.0",
        *(line for k in range(n // 4) for line in ("for j in range(c[i] % 3):", f"    t += x[i] * {k}")),
        "out[i] = t",
    ],
}


def calls_made_by(function, *args):
    """Counts the calls of Python functions and built-ins, which unlike a time is the same in every run."""
    events = itertools.count()
    sys.setprofile(lambda *event: next(events))
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return next(events)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_compilers_work_grows_in_line_with_a_kernel(cpu, tmp_path, shape):
    _, short, long = (
        calls_made_by(defined(tmp_path, SHAPES[shape](n)).source, "cpu", *arguments()) for n in (4, 40, 320)
    )
    assert 4 * short < long < 9 * short
