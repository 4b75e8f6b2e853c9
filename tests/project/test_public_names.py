"""Every public name is kept for ever, and public_names.txt pins each with its signature. A change that fails
here either adds to that list or breaks somebody's code."""

import ast
import builtins
import inspect
import re
from pathlib import Path

import pytest

import treadle as td
from tests.processes import run_script
from tools.docstrings import MODULES, OPTIONAL, exports, members, module_for, parameters, resolve

LINES = Path(__file__).with_name("public_names.txt").read_text("utf-8").splitlines()
PINS = [line for line in LINES if not line.startswith("#")]
SIGNATURES = dict(re.fullmatch(r"([\w.]+)(.*)", pin).groups() for pin in PINS if " < " not in pin)


def pinned_under(owner):
    return {path for path in SIGNATURES if path.rpartition(".")[0] == owner}


@pytest.mark.parametrize("prefix", MODULES)
def test_a_module_exports_just_the_pinned_names(prefix):
    assert exports(prefix, module_for(prefix)) == pinned_under(prefix)


def test_classes_keep_their_members():
    classes = {path.rpartition(".")[0] for path in SIGNATURES} - {"", *MODULES}
    found = {f"{path}.{name}" for path in classes for name in members(resolve(path))}
    assert set().union(*map(pinned_under, classes)) - found == set()


def test_signatures_are_the_pinned_ones():
    pinned = {path: text for path, text in SIGNATURES.items() if text or inspect.isfunction(resolve(path))}
    found = {x: parameters(resolve(x), is_method=x.rpartition(".")[0] not in MODULES) for x in pinned}
    assert found == pinned


def test_classes_keep_their_bases():
    for path, base in (pin.split(" < ") for pin in PINS if " < " in pin):
        assert issubclass(resolve(path), getattr(builtins, base, None) or resolve(base)), path


@pytest.mark.parametrize("prefix", OPTIONAL)
def test_a_module_that_is_read_from_its_source_has_what_was_read(prefix):
    module = pytest.importorskip(prefix, exc_type=ModuleNotFoundError)
    found = {x: parameters(getattr(module, x.rpartition(".")[2])) for x in exports(prefix, module)}
    assert found == {path: SIGNATURES[path] for path in pinned_under(prefix)}


def test_a_star_import_leaves_the_builtins_that_kernels_use():
    names = {}
    exec("from treadle import *", names)
    assert "kernel" in names and not set(names) & set(vars(builtins))


def test_importing_treadle_loads_none_of_the_modules_that_can_wait(tmp_path):
    script = "import sys, treadle\nprint(sorted(treadle._LATER.keys() & sys.modules.keys()))"
    assert run_script(tmp_path, script).stdout.strip() == "[]"


def test_type_checkers_see_the_names_that_load_later_as_python_finds_them():
    imports = [x for x in ast.walk(ast.parse(inspect.getsource(td))) if isinstance(x, ast.ImportFrom)]
    seen = {(each.module, x.name, x.asname or x.name) for each in imports for x in each.names}
    later = {
        (module, td._DEFINED_AS.get(x, x), x) for module, names in td._LATER.items() for x in names.split()
    }
    assert later <= seen


@td.kernel
def total(x: td.Array[td.f32]) -> td.f32:
    result = 0.0
    for i in range(len(x)):
        result += x[i]
    return result


@td.program
def halved(x: td.Array[td.f32]):
    assert isinstance(td.arena().allocate("slot", td.f32), td.ArenaSlot)
    size = total(x)
    for _ in td.loop(lambda: size > 1, max_iterations=4):
        size = size / 2
    return size


def shade(position: td.vec2) -> td.vec4:
    return td.vec4(1.0)


def test_what_users_hold_has_the_exported_types(tmp_path):
    x = td.resident([1.0, 2.0])
    with td.using(prefer=["cpu"]):
        with td.trace() as report, td.fuse() as scope:
            total(x)
        (plan := halved.plan(x)).save(tmp_path / "halved.trdl")
        (loop,) = (node for node in plan.nodes if node.kind == "loop")
        held = {
            td.Adapter: td.adapters()[0],
            td.Arena: plan.arena,
            td.CountedArray: td.compact(x, lambda v: v > 1),
            td.Entry: td.compute(shade),
            td.FragmentFunction: td.fragment(shade),
            td.FuseScope: scope,
            td.Gradient: td.vjp(total),
            td.Group: report.groups[0],
            td.LoadedPlan: td.load(tmp_path / "halved.trdl"),
            td.Memory: td.memory(),
            td.Plan: plan,
            td.PlanNode: loop,
            td.Predicate: loop.predicate,
            td.Program: halved,
            td.Pullback: td.vjp(total)(x)[1],
            td.Report: report,
        }
    assert [cls for cls, value in held.items() if type(value) is not cls] == []
