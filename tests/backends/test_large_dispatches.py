"""Dispatches of over 65,535 workgroups, where a shader cannot learn how many were launched.

On Direct3D 12, `num_workgroups` reads 0 in an indirect dispatch. So no shader may ask.
"""

import json

import numpy as np
import pytest

import treadle as td
from treadle import Array, Array2D, f32, i32
from treadle.backends.webgpu.driver import WebGpuDriver
from treadle.web import build

GROUPS = 65_535


@pytest.fixture
def blind(webgpu, monkeypatch):
    """Workgroups have four invocations, so that many of them are little work."""

    def noting(driver, code, numbers):
        shaders.extend(each.module.text for each in code.dispatches())
        return load(driver, code, numbers)

    shaders, load = [], WebGpuDriver.load
    monkeypatch.setattr(WebGpuDriver, "load", noting)
    with td.using(limits={"workgroup_size": 4}):
        yield
    assert shaders and not any("num_workgroups" in text for text in shaders)


def on_device(number):
    return td.sum(td.resident(np.int32([number, 0])))


def test_every_layout_runs_each_iteration_once(blind):
    @td.kernel
    def neighbours(n: i32, out: Array[i32]) -> None:
        for i in range(n):
            out[i] += 1

    @td.kernel
    def strided(n: i32, out: Array[i32]) -> None:
        for i in range(n):
            out[len(out) - 1 - i] += 1

    @td.kernel
    def rows(n: i32, out: Array2D[i32]) -> None:
        for i, j in td.grid(n, 8):
            out[i, j + 1] += 1

    for n in (5, 16 * GROUPS, 16 * GROUPS + 1, 33 * GROUPS):
        expected = np.arange(n + 99) < n
        neighbours(on_device(n), out := td.zeros(n + 99, i32))
        np.testing.assert_array_equal(out.read(), expected)
        strided(on_device(n), out := td.zeros(n + 99, i32))
        np.testing.assert_array_equal(out.read(), expected[::-1])
    n = 4 * GROUPS + 1
    rows(on_device(n), out := td.zeros((n + 9, 9), i32))
    np.testing.assert_array_equal(out.read(), np.outer(np.arange(n + 9) < n, np.arange(9) > 0))


def test_reductions_and_scatters_see_each_iteration_once(blind):
    @td.kernel
    def total(n: i32, keys: Array[i32]) -> i32:
        found = 0
        for i in range(n):
            found += keys[i]
        return found

    @td.kernel
    def count(n: i32, keys: Array[i32], bins: Array[i32]) -> None:
        for i in range(n):
            bins[keys[i]] += 1

    n = 64 * GROUPS + 7
    keys = np.random.default_rng(0).integers(0, 5, n + 99, np.int32)
    there, bins = td.resident(keys), td.zeros(5, i32)
    assert int(total(on_device(n), there)) == keys[:n].sum()
    count(on_device(n), there, bins)
    np.testing.assert_array_equal(bins.read(), np.bincount(keys[:n]))


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("counts", [(3, 2), (GROUPS + 1, 1), (300, 400)])
def test_an_entry_knows_its_groups(blind, size, counts):
    @td.compute(workgroup_size=size)
    def stamp(out: Array2D[i32]) -> None:
        group, groups = td.group_id(), td.num_groups()
        td.atomic_add(out, (group.y, group.x), groups.x + 7 * groups.y)

    x, y = counts
    stamp.dispatch((on_device(x), on_device(y)), out := td.zeros((y + 1, x + 1), i32))
    np.testing.assert_array_equal(out.read(), np.pad(np.full((y, x), size * (x + 7 * y)), (0, 1)))


def test_no_shader_of_a_page_asks_for_the_count(tmp_path):
    @td.compute
    def stamp(x: Array[f32]) -> None:
        x[td.global_id().x] = td.num_groups().x

    @td.program
    def both(x: Array[f32], k: Array[i32]):
        stamp.dispatch(k[0], x)
        return td.sum(td.compact(x, lambda v: v > 0.0))

    build(both.plan(td.zeros(64), td.zeros(1, i32)), tmp_path)
    shaders = json.loads((tmp_path / "plan.json").read_text("utf-8"))["shaders"]
    assert shaders and not any("num_workgroups" in code for code in shaders)
