"""What the examples have in common: their table, extras, checks of paths, progress and labels."""

import ast
import contextlib
import io
import re
import runpy
import sys
from unittest import mock

import labelling
import numpy as np
import pytest
import running
from packaging.utils import canonicalize_name
from PIL import Image

import treadle as td
from tests.processes import ROOT
from tests.project.test_dependencies import DISTRIBUTIONS, declared, imports_in

SOURCES = {path.stem: path.read_text("utf-8") for path in (ROOT / "examples").glob("*.py")}
ROW = re.compile(r"^\| `python examples/(\w+)\.py` \| `?([\w,]+)`? \| .+ \| (?:`(.+?)`)?.+ \|$", re.MULTILINE)
ROWS = ROW.findall((ROOT / "docs" / "examples.md").read_text("utf-8"))
EXTRAS = {name: [] if extra == "none" else extra.split(",") for name, extra, _ in ROWS}
PICTURES = {name: picture for name, _, picture in ROWS if picture}


def run_here(name, *args, cwd):
    """Runs an example without the cost of a new process, and returns what it printed."""
    script = str(ROOT / "examples" / f"{name}.py")
    with (
        mock.patch("sys.argv", [script, *map(str, args)]),
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        td.using(prefer=["cpu"]),
    ):
        runpy.run_path(script, run_name="__main__")
    return printed.getvalue()


def complaint_of(name, *args, cwd):
    """Returns the one line with which an example fails."""
    with contextlib.redirect_stderr(io.StringIO()) as stderr, pytest.raises(SystemExit) as ended:
        run_here(name, *args, cwd=cwd)
    assert ended.value.code
    (line,) = (stderr.getvalue() or ended.value.code).splitlines()
    return line


def optional_imports(name):
    """Maps the modules beyond Treadle's own dependencies that an example needs to their distributions."""
    found = {}
    for module in [
        *imports_in(ast.walk(ast.parse(SOURCES[name]))),
        *re.findall(r'find_spec\("(\w+)', SOURCES[name]),
    ]:
        top = module.partition(".")[0]
        if top in SOURCES:
            found |= optional_imports(top)
        elif top not in {"treadle", *sys.stdlib_module_names}:
            found[module] = canonicalize_name(DISTRIBUTIONS.get(top, top))
    return {module: each for module, each in found.items() if each not in declared()}


def test_the_table_lists_every_example_once():
    scripts = [name for name, source in SOURCES.items() if 'if __name__ == "__main__"' in source]
    assert sorted(name for name, _, _ in ROWS) == sorted(scripts)


@pytest.mark.parametrize("name", EXTRAS)
def test_the_tables_extra_covers_the_imports_and_is_needed(name):
    needed = set(optional_imports(name).values())
    assert needed <= declared(*EXTRAS[name])
    for extra in EXTRAS[name]:
        assert not needed <= declared(*set(EXTRAS[name]) - {extra})


@pytest.mark.parametrize("name", [name for name in EXTRAS if EXTRAS[name]])
def test_an_example_without_its_extra_says_how_to_install_it(name, tmp_path, monkeypatch):
    for module in optional_imports(name):
        monkeypatch.setitem(sys.modules, module, None)
    assert complaint_of(name, cwd=tmp_path).endswith(f'pip install ".[{",".join(EXTRAS[name])}]"')


@pytest.mark.parametrize("name", PICTURES)
def test_an_example_checks_the_tables_picture_before_it_computes(name, tmp_path):
    for module in optional_imports(name):
        pytest.importorskip(module)
    (tmp_path / PICTURES[name]).mkdir()
    with td.trace() as report:
        assert f"cannot write {PICTURES[name]}: it is a folder" in complaint_of(name, cwd=tmp_path)
    assert not report.groups


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["photo", "-o", "no/such.png"], "folder that exists"),
        (["photo", "--out", "a.txt"], "must end in one of .png"),
        (["photo", "-o", "a" * 300 + ".png"], "cannot write"),
        (["photo", "kept.png", "-o", "./kept.png"], "would replace kept.png"),
        (["photo", "kept.png", "-o", "new.png"], "Cannot read kept.png as a picture"),
        (["photo", "absent.jpg", "-o", "kept.png"], "Cannot read absent.jpg"),
        (["kmeans", "absent.npy", "-o", "kept.png"], "Cannot read absent.npy"),
        (["poisson", "absent.mtx", "-o", "kept.png"], "Cannot read absent.mtx"),
        (["digits", "--plot", "kept.png", "--save", "kept.png"], "would replace kept.png"),
        (["digits", "--save", "no/weights"], "folder that exists"),
        (["particles", "--particles", 0], "must be at least 1"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_no_file(args, cause, tmp_path):
    (kept := tmp_path / "kept.png").write_text("not a picture")
    assert cause in complaint_of(*args, cwd=tmp_path)
    assert list(tmp_path.iterdir()) == [kept] and kept.read_text() == "not a picture"


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    (kept := tmp_path / "kept.png").write_text("old")
    with pytest.raises(SystemExit, match=r"Cannot write .*: No space"), running.writing(kept) as draft:
        draft.write_text("half")
        raise OSError(28, "No space left on device")
    assert list(tmp_path.iterdir()) == [kept] and kept.read_text() == "old"


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_only_on_a_terminal_and_leaves_printed_text_alone(is_terminal, capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with running.phase("Counting", 3) as steps:
        print(*steps)
    printed, shown = capsys.readouterr()
    assert printed == "0 1 2\n"
    assert ("Counting" in shown and "3/3" in shown) if is_terminal else not shown


@pytest.mark.parametrize(
    ("start", "end", "first", "last"),
    [
        (0, 1, (0, "0"), (1, "1")),
        (250, 0, (1, "0"), (0, "250")),
        (1e7, 1e7 + 5, (0, "10000000"), (1, "10000005")),
    ],
)
def test_an_axis_has_round_ticks_in_their_places(start, end, first, last):
    ticks = list(labelling.Axis("x", start, end).ticks())
    assert (ticks[0], ticks[-1]) == (first, last)


def test_labels_surround_a_picture_and_cover_none_of_it(tmp_path):
    axis, red = labelling.Axis("x", 0, 1), np.full((30, 40, 3), (255, 0, 0), np.uint8)
    panel = labelling.Panel(red, "A caption", (axis, axis))
    labelling.save_picture(tmp_path / "a.png", "A title", panel, panel, panel, key={"blue": (0, 0, 1)})
    with Image.open(tmp_path / "a.png") as picture:
        sheet = np.asarray(picture)
    assert (sheet == (255, 0, 0)).all(axis=2).sum() == 3 * 30 * 40
    assert (sheet == (0, 0, 255)).all(axis=2).any() and sheet[:40].min() < 100
