"""What `explain`, `build` and `doctor` accept and refuse. They run in this process, which is quicker."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import treadle as td
from tests.processes import PREAMBLE
from treadle.cli import doctor
from treadle.cli.commands import app
from treadle.cli.targets import NamedFile

APP = """
import sys
from treadle import vec2, vec4

SIZE = 6

@td.jit
def loss(u, gain):
    return (gain * u * u).sum()

slope = td.grad(loss)

@td.kernel
def scale(x: Array[f32], gain: f32) -> None:
    for i in range(len(x)):
        x[i] *= gain

@td.program
def twice(x: Array[f32], gain: f32):
    for _ in td.loop(max_iterations=2, name="both"):
        scale(x, gain)

@td.vertex
def place(at: vec2, instance: i32, offsets: Array[vec2]) -> tuple[vec4, f32]:
    moved = at + offsets[instance]
    return vec4(moved.x, moved.y, 0.0, 1.0), 1.0

@td.fragment
def shade(level: f32, tints: Array[f32]) -> vec4:
    return vec4(level * tints[3])

def make(size, gain=2.0):
    return twice.plan(np.ones(size, np.float32), gain)

if __name__ == "__main__":
    slope(np.ones(int(sys.argv[1])), 2.0)
    sys.exit(0)
"""


@pytest.fixture
def treadle(tmp_path, monkeypatch, cpu):
    """Gives a command's output. Running a file changes the interpreter's state, which is then put back."""
    (tmp_path / "tool.py").write_text(PREAMBLE + APP)
    (tmp_path / "loud.py").write_text("raise RuntimeError('the work began')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])

    def run(line, status=0):
        done = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done.output

    yield run
    for name in ("tool", "loud", "__treadle_app__"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("tool.py:scale", r"^kernel scale, for typical sizes"),
        ("tool.py:loss -a np.zeros(SIZE) --arg gain=-1.0", r"^kernel loss\n.*this call would run on cpu"),
        ("tool.py:twice", r"^For typical arguments: x=f32\[4096\], gain=1.0\n.*loop both.*x: owned in scale"),
        ("tool.py:make -a 5", r"^program twice\n.*x: 20 bytes"),
        ("tool.py:slope -a np.ones(3) -a 1.0", r"gradient of loss.*u: 24 bytes"),
        ("tool.py:slope --run 7", r"gradient of loss.*u: 56 bytes"),
        ("tool.py:place", r"^vertex function place.*line \d+: offsets\[instance\].*cuda: no.*cpu: yes"),
        ("tool.py:shade", r"^fragment function shade.*every index is proved.*cpu: yes"),
        ("tool.py:shade -a td.zeros(2)", r"line \d+: tints\[3\]"),
        ("tool.py", r"tool.py:loss --run.*tool.py:slope --run.*kernel scale.*program twice.*place.*shade"),
    ],
)
def test_explain_takes_whatever_has_a_name(treadle, line, expected):
    assert re.search(expected, treadle(f"explain {line}"), re.DOTALL)


def test_build_passes_arguments_and_explain_reads_the_file(treadle):
    treadle("build tool.py:make --arg SIZE//2 -a gain=3.0 -o new/site/a.trdl --web new/site")
    td.load("new/site/a.trdl")(x := np.ones(3, np.float32), 2.0)
    assert x.tolist() == [4, 4, 4]
    numbers = json.loads(Path("new/site/plan.json").read_text())["numbers"]
    assert np.uint32(numbers).view(np.float32).tolist() == [3.0]
    assert re.search(r"(?s)loop both.*x: owned in scale.*x: 12 bytes", treadle("explain new/site/a.trdl"))
    assert "x: 8 bytes" in treadle("build tool.py:twice -a td.zeros(2) -a 1.0 --explain-passes")


def test_a_file_may_have_a_bom_and_windows_line_ends(treadle):
    plain = treadle("explain tool.py:place")
    Path("windows.py").write_bytes((PREAMBLE + APP).replace("\n", "\r\n").encode("utf-8-sig"))
    assert treadle("explain windows.py:place") == plain
    del sys.modules["windows"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain tol.py", "there is no file tol.py; did you mean tool.py?"),
        ("explain tool:scale", "did you mean tool.py?"),
        ("explain .", "is a folder"),
        ("explain tool.py:scal", "did you mean `scale`?"),
        ("explain tool.py:make(3)", "pass arguments with --arg"),
        ("explain tool.py:SIZE", "`SIZE` is a value of type int"),
        ("explain tool.py:loss", 'treadle explain tool.py:loss --arg "u=..." --arg "gain=..."'),
        ("explain tool.py:slope", "name that function instead"),
        ("explain tool.py scale", "name a function as tool.py:name"),
        ("explain tool.py -a 1", "--arg needs the name of one function"),
        ("explain damaged.trdl", "damaged.trdl cannot be loaded"),
        ("explain wide.py", "save it as UTF-8"),
        ("build loud.py:plan --web=", "the path to write is empty"),
        ("run damaged.trdl", "is a saved plan"),
        ("build tool.py:make -o a.trdl", "`make` takes (size, gain): missing a required argument: 'size'"),
        ("build tool.py:make -a size=large -o a.trdl", "a string needs quotes of its own"),
        ("build tool.py:make -a size=1 -a size=2 -o a.trdl", "--arg gives `size` twice"),
    ],
)
def test_a_mistake_names_its_remedy(treadle, line, message):
    Path("damaged.trdl").write_text("nothing")
    Path("wide.py").write_text("x = 1", "utf-16")
    complaint = treadle(line, 1)
    assert complaint.startswith("error: ")
    assert message in complaint


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("-o absent/a.trdl", "there is no folder absent"),
        ("-o tool.py/a.trdl", "tool.py is a file, not a folder"),
        ("-o site", "it is a folder"),
        ("-o new/", "it is a folder"),
        ("-o new --web new", "it is a folder"),
        ("-o loud.py", "it is the Python file"),
        ("--web tool.py", "tool.py is a file, not a folder"),
        ("--web tool.py/deeper/site", "tool.py is a file, not a folder"),
        ("--web site", "plan.json: it is not a regular file"),
    ],
)
def test_a_bad_output_path_is_one_line_before_any_work(treadle, option, message):
    Path("site/plan.json").mkdir(parents=True)
    before = sorted(Path().rglob("*"))
    (line,) = treadle(f"build loud.py:plan {option}", 1).splitlines()
    assert line.startswith("error: cannot write ")
    assert message in line
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize(
    ("text", "path", "name"),
    [
        (r"C:\my work\app.py:plan", r"C:\my work\app.py", "plan"),
        (r"C:\work\app.py", r"C:\work\app.py", None),
        ("C:/code/app.py:Sim.step", "C:/code/app.py", "Sim.step"),
        ("C:app.py", "C:app.py", None),
        (r"\\host\share\app.py:θ", r"\\host\share\app.py", "θ"),
        ("12:30/app.py", "12:30/app.py", None),
    ],
)
def test_a_colon_in_a_path_is_not_taken_for_a_name(text, path, name):
    assert NamedFile.of(text) == (Path(path), name)


@pytest.mark.parametrize("prefer", [["cpu"], None])
def test_doctor_does_not_recommend_a_tier_that_failed(treadle, monkeypatch, prefer):
    def trials(driver):
        yield "float arithmetic", np.float32(driver.name == "cpu"), np.float32(0)

    monkeypatch.setattr(doctor, "_trials", trials)
    with td.using(prefer=prefer):
        advice = treadle("doctor", 1).split("\n\n")[-1]
    assert "Do not rely on cpu, which failed the check.\n" in advice
    assert advice.count("cpu") == 1
    others = {each.tier for each in td.adapters() if each.available} - {"cpu"}
    assert set(",".join(re.findall(r"TREADLE_PREFER=(.*)", advice)).split(",")) - {""} == others
