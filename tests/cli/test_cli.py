"""The `treadle` command, in a process of its own."""

import re
import tomllib

import numpy as np
import pytest
from typer.testing import CliRunner

import treadle as td
from tests.processes import PREAMBLE, ROOT, run_python
from treadle.cli.commands import app

APP = """
@td.kernel
def pick(x: Array[f32], picked: td.AppendList[f32]) -> None:
    for i in td.unordered(len(x)):
        if x[i] > 0.0:
            picked.append(x[i])

class Sums:
    @staticmethod
    @td.kernel
    def total(values: Array[f32]) -> f32:
        total = 0.0
        for i in range(len(values)):
            total += values[i]
        return total

@td.program
def positive(x: Array[f32]):
    picked = td.append_list(f32, len(x))
    pick(x, picked)
    return Sums.total(picked)

@td.fragment
def shade(pos: td.vec2) -> td.vec4:
    return td.vec4(1.0)

def plan():
    return positive.plan(np.zeros(4, np.float32))

if __name__ == "__main__":
    import sys
    x = np.float32([1, -2, 3, -4])
    print("sum", positive(x), sys.argv[1:])
    for _ in range(3):
        Sums.total(x)
    shade.draw(td.Canvas(4, 4, sys.argv[-1].replace("cuda", "cpu")))
"""

BROKEN = """
@td.kernel
def fine(x: Array[f32]) -> None:
    for i in range(len(x)):
        x[i] = x[i + 1 - 1] + x[i]

@td.kernel
def wrong(x: Array[f32]) -> None:
    x[0] = missing

@td.kernel
def stray(x: Array[f32]) -> None:
    x[9] = 1.0

if __name__ == "__main__":
    stray(td.zeros(2))
"""


@pytest.fixture
def treadle(tmp_path):
    (tmp_path / "app.py").write_text(PREAMBLE + APP)
    (tmp_path / "broken.py").write_text(PREAMBLE + BROKEN)
    (tmp_path / "typo.py").write_text("def f(:\n")
    (tmp_path / "fails.py").write_text("x = 1\nprint(x / 0)\n")
    (tmp_path / "exits.py").write_text("raise SystemExit(3)\n")

    def run(line, status=0, **variables):
        variables = {"TREADLE_PREFER": "cpu"} | variables
        done = run_python("-m", "treadle", *line.split(), cwd=tmp_path, status=status, **variables)
        assert "Traceback" not in done.stderr
        assert "\x1b" not in done.stdout
        return done

    return run


def test_the_installed_command_is_the_same():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["scripts"] == {"treadle": "treadle.cli:main"}


def test_doctor_lists_and_checks_every_tier(treadle):
    output = treadle("doctor").stdout
    for adapter in td.adapters():
        section = output.split(f"\n{adapter.tier}\n")[1].split("\n\n")[0]
        expected = [adapter.name, "limits", "ok: float arithmetic"] if adapter.available else ["absent"]
        assert all(text in section for text in expected)


def test_explain_covers_every_kernel_and_runs_no_main(treadle):
    output = treadle("explain app.py").stdout
    assert re.search(r"(?s)pick.*unordered.*total.*sum", output)
    assert "sum 4" not in output


def test_explain_goes_on_past_a_kernel_that_does_not_compile(treadle):
    done = treadle("explain broken.py", status=1)
    assert re.search(r"(?s)fine.*`wrong` does not compile.*x\[0\] = missing.*stray", done.stdout)
    assert done.stderr == "error: 1 of the 3 kernels in broken.py cannot be compiled\n"


def test_build_writes_a_file_and_a_page(treadle, tmp_path):
    output = treadle("build app.py:plan -o a.trdl --web site --explain-passes").stdout
    assert "Fusion groups" in output
    assert (tmp_path / "site" / "index.html").exists()
    assert td.load(tmp_path / "a.trdl")(np.float32([5, -1, 2, -1])) == 7


def test_run_times_each_pass(treadle, compute_tier):
    output = treadle(f"run app.py --trace-passes -n {compute_tier}", TREADLE_PREFER=compute_tier).stdout
    assert output.startswith(f"sum 4.0 ['-n', '{compute_tier}']\n")
    rows = {cells[0]: cells[1:] for line in output.splitlines()[2:] if (cells := re.split(r"  +", line))}
    assert rows["pass"] == ["tier", "workgroup", "launch", "runs", "time", "total", "clock"]
    tier, workgroup, launch, runs, _, total, clock = rows["total"]
    assert (tier, launch, runs) == (compute_tier, "direct", "3")
    assert float(total.removesuffix(" ms").replace(",", "")) > 0
    assert rows["shade"][0] == compute_tier.replace("cuda", "cpu")
    if compute_tier == "webgpu":
        has_timestamps = "timestamp-query" in td.Runtime().device.features
        assert clock == rows["shade"][-1] == ("device" if has_timestamps else "host")
        assert workgroup.isdigit()
        assert rows["positive: total"][2] == "indirect"
    elif compute_tier == "cuda":
        assert (clock, workgroup.isdigit(), rows["positive: total"][2]) == ("device", True, "indirect")
    else:
        assert (clock, workgroup) == ("host", "-")


GREEK = """
@td.kernel
def θ(λ: Array[f32]) -> None:
    for i in range(len(λ)):
        λ[i] = 1.0

@td.program
def φ(x: Array[f32]):
    θ(x)

plan = φ.plan(td.zeros(2))
if __name__ == "__main__":
    import sys
    print(sys.stdout.encoding)
    θ(td.zeros(2))
"""


@pytest.mark.parametrize(
    ("line", "status", "expected"),
    [
        ("explain app.py", 0, "θ"),
        ("build app.py:plan --explain-passes", 0, "φ"),
        ("build app.py:φ -o a.trdl", 1, "`φ` is a program"),
        ("run app.py --trace-passes", 0, r"(?s)^cp1252.*\\u03b8"),
    ],
)
def test_any_name_is_printed_into_a_pipe_with_a_legacy_encoding(treadle, tmp_path, line, status, expected):
    (tmp_path / "app.py").write_text(PREAMBLE + GREEK, "utf-8")
    done = treadle(line, status, PYTHONIOENCODING="cp1252")
    assert re.search(expected, done.stdout + done.stderr)


@pytest.mark.parametrize("command", ["", "doctor", "explain", "build", "run"])
def test_every_command_has_help(command):
    done = CliRunner().invoke(app, [*command.split(), "--help"])
    assert (done.exit_code, "Usage" in done.output) == (0, True)


def test_run_keeps_the_exit_status(treadle):
    assert treadle("run exits.py", status=3).stderr == ""


CHAINED = """
def inner():
    try:
        {}["key"]
    except KeyError as error:
        raise ValueError("no key") from error
print("before")
inner()
"""


@pytest.mark.parametrize("script", [CHAINED, "def f(:\n", "import sys\nsys.exit('why')"], ids=range(3))
def test_run_fails_as_python_does(tmp_path, script):
    (path := tmp_path.resolve() / "script.py").write_text(script)
    ours, theirs = (run_python(*start, path, status=1) for start in (["-m", "treadle", "run"], []))
    assert (ours.stdout, ours.stderr) == (theirs.stdout, theirs.stderr)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run absent.py --trace-passes", "there is no file absent.py"),
        ("explain fails.py", r'ZeroDivisionError: .*\n  File ".*fails.py", line 2\n    print\(x / 0\)'),
        ("run broken.py", r"(?s)IndexError: .*x\[9\] = 1.0"),
        ("explain typo.py", r"(?s)SyntaxError: .*def f\(:"),
        ("explain exits.py", "exits as it is imported"),
        ("build app.py -o a.trdl", "as in app.py:plan"),
        ("build app.py:plan", "say what to build"),
        ("build app.py:other -o a.trdl", "app.py has no `other`"),
        ("build app.py:positive -o a.trdl", r"add `plan = positive.plan\(...\)`"),
        ("build app.py:pick -o a.trdl", "`pick` is no plan or program"),
    ],
)
def test_a_mistake_is_one_message(treadle, line, message):
    complaint = treadle(line, status=1).stderr
    assert complaint.startswith("error: ")
    assert re.search(message, complaint)
