"""Kernels that are nested more deeply, or hold more, than a shader compiler accepts as they are written."""

import random
import runpy

import numpy as np
import pytest

import treadle as td
from tests.browsers import page_on
from tests.conftest import require
from tests.processes import PREAMBLE
from tests.web.test_web import Site
from treadle import Array, f32, i32
from treadle.backends.shaders import clike
from treadle.web import build

KERNEL = """
@td.kernel
def deep(x: Array[i32], quads: Array[td.ivec4], out: Array[i32]) -> None:
    for i in range(len(out)):
        v, total = x[i], 0
{}
        out[i] = total
"""
ENTRY = """
@td.compute(workgroup_size=4)
def deep(x: Array[i32], quads: Array[td.ivec4], out: Array[i32]) -> None:
        tile, lane, i = td.shared(i32, 4), td.local_id().x, td.global_id().x
        arm = td.shared(i32, 1)
        if lane == 0:
            arm[0] = td.group_id().x
        td.barrier()
        v, total = arm[0], 0
{}
        out[i] = total
"""


def defined(folder, template, lines):
    (folder / "deep.py").write_text(PREAMBLE + template.format("\n".join(" " * 8 + line for line in lines)))
    return runpy.run_path(str(folder / "deep.py"))["deep"]


def chain(arms):
    for arm in range(arms):
        yield from (f"{'el' * bool(arm)}if v == {arm}:", f" total = x[{arm * 7 % 64}] + {arm}")
    yield from ("else:", " total = -1")


def staircase(depth):
    """Each level loads a vector before the next level, and uses it afterwards."""
    for level in range(depth):
        yield from (" " * level + line for line in (f"if v > {level}:", f" q{level} = quads[{level % 8}]"))
    for level in reversed(range(depth)):
        yield " " * (level + 1) + f"total = 3 * total % 1009 + q{level}[{level % 4}]"


def skips(count):
    yield "for trip in range(v % 3 + 1):"
    for k in range(count):
        yield from (f" total += x[{k}]", f" if v + trip == {k}:", "  total += x[trip]", "  continue")


def tangle(rng, depth, loops=0):
    """Random branches, with loops and jumps among them."""
    for _ in range(rng.randint(1, 2)):
        yield f"held{depth} = x[(total + {rng.randrange(64)}) % 64]"
        kind, test = rng.randrange(5) if depth else None, f"(v + total) % {rng.randint(2, 5)} > 0"
        if kind == 0 and loops < 2:
            yield f"for _ in range(v % {rng.randint(2, 4)}):"
            yield from (" " + line for line in tangle(rng, depth - 1, loops + 1))
        elif kind is not None:
            for opening in (f"if {test}:", "else:")[: 1 + (kind > 3)]:
                yield from (opening, *(" " + line for line in tangle(rng, depth - 1, loops)))
        elif loops:
            yield from (f"if {test}:", " " + rng.choice(["break", "continue"]))
        yield f"total = (5 * total + held{depth}) % 1009"


def arguments(count=128):
    rng = np.random.default_rng(0)
    x = rng.permutation(count).astype(np.int32)
    return x, rng.integers(0, 99, (8, 4), np.int32), np.zeros(count, np.int32)


def in_python(kernel, count=128):
    kernel.py_func(*(args := arguments(count)))
    return args[-1].tolist()


def program_of(call):
    @td.program
    def run(x, quads, out):
        call(x, quads, out)

    return run


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    with page_on(folder) as page:
        yield Site(folder, page)


def in_browser(site, program, *args):
    site.load(program, *args)
    site.value("plan.run()")
    return site.value("plan.read('out')")


SHAPES = {"63 arms": chain(63), "90 levels": staircase(90), "100 continues": skips(100)}
SHAPES = {name: list(lines) for name, lines in SHAPES.items()}


@pytest.mark.parametrize("shape", SHAPES)
def test_deep_branches_run_on_every_tier(tier, shape, tmp_path):
    kernel = defined(tmp_path, KERNEL, SHAPES[shape])
    kernel(*(args := arguments()))
    assert args[-1].tolist() == in_python(kernel)


@pytest.mark.parametrize("shape", SHAPES)
def test_deep_branches_run_in_a_browser(site, shape, tmp_path):
    kernel = defined(tmp_path, KERNEL, SHAPES[shape])
    assert in_browser(site, program_of(kernel), *arguments()) == in_python(kernel)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["webgpu", "webgl2"])
def test_flattening_keeps_the_meaning(name, seed, tmp_path, monkeypatch):
    require(name)
    monkeypatch.setattr(clike, "_MOST_LEVELS", 6)
    kernel = defined(tmp_path, KERNEL, tangle(random.Random(seed), 5))
    with td.using(prefer=[name]):
        kernel(*(args := arguments()))
    assert args[-1].tolist() == in_python(kernel)


def test_a_browser_takes_barriers_in_flattened_arms(site, tmp_path):
    lines = []
    for arm in range(64):
        exchange = [" tile[lane] = x[i]", " td.barrier()", " total = tile[3 - lane]"]
        lines += [f"{'el' * bool(arm)}if v == {arm}:", *([f" total = {arm}"] if arm % 31 else exchange)]
    entry = defined(tmp_path, ENTRY, lines)
    x, quads, out = arguments(256)
    arms = np.arange(256, dtype=np.int32) // 4
    expected = np.where(arms % 31, arms, x.reshape(-1, 4)[:, ::-1].ravel())
    program = program_of(lambda *args: entry.dispatch(64, *args))
    assert in_browser(site, program, x, quads, out) == expected.tolist()


def test_loops_that_leave_no_room_fail_the_build(tmp_path, monkeypatch):
    monkeypatch.setattr(clike, "_MOST_LEVELS", 3)
    lines = [" " * level + "for _ in range(v):" for level in range(4)]
    kernel = defined(tmp_path, KERNEL, [*lines, "    total = total * 3 + 1"])
    with td.using(prefer=["cpu"]), pytest.raises(td.TierError, match="loops are nested too deeply"):
        build(program_of(kernel).plan(*arguments()), tmp_path / "site")


@pytest.mark.parametrize(("element", "length"), [(f32, 65536), (f32, 16385), (td.vec4, 4097)])
def test_a_local_array_that_a_browser_refuses_fails_the_build(element, length, tmp_path):
    @td.kernel
    def hoard(x: Array[i32], out: Array[element]) -> None:
        for i in range(len(out)):
            scratch = td.local(element, length)
            scratch[x[i]] = out[i]
            out[i] = scratch[i]

    @td.program
    def run(x, out):
        hoard(x, out)

    with td.using(prefer=["cpu"]), pytest.raises(td.TierError, match=r"`scratch` .* allows 65,536; make it"):
        build(run.plan(td.zeros(4, i32), td.zeros(4, element)), tmp_path / "site")
    assert not (tmp_path / "site").exists()
