"""The examples that simulate: material points and smoothed particles."""

import functools

import mpm
import numpy as np
import pytest
import sph
from PIL import Image

import treadle as td
from tests.project.test_program_examples import run_example


@functools.cache
def after_1000_steps(example, tier):
    state = [each for each in example.start(300) if isinstance(each, td.Resident)]
    with td.using(prefer=[tier]), td.trace() as report:
        example.advance(*state, 1000)
    assert (report.tier, report.readbacks) == (tier, 0)
    return [each.read() for each in state]


@pytest.mark.parametrize("example", [mpm, sph], ids=["mpm", "sph"])
def test_every_tier_has_the_same_bits_after_1000_steps(example, compute_gpu):
    for found, expected in zip(
        after_1000_steps(example, compute_gpu), after_1000_steps(example, "cpu"), strict=True
    ):
        assert found.tobytes() == expected.tobytes()


def test_material_points_fall_freely_until_they_land():
    (before,), (after,) = (each.read() for each in mpm.start(300)), after_1000_steps(mpm, "cpu")
    is_snow, seconds = before["material"] == mpm.SNOW, 1000 * mpm.DT
    drop = before["position"] - after["position"]
    np.testing.assert_allclose(drop[is_snow].mean(axis=0), (0, mpm.GRAVITY * seconds**2 / 2), atol=2e-3)
    assert after["position"][:, 1].min() > 1.5 / mpm.CELLS


def test_the_water_spreads_over_the_floor_of_its_tank():
    x, v = after_1000_steps(sph, "cpu")
    assert (x > -0.1).all() and (x < np.array(sph.TANK) + 0.1).all()
    assert abs(x[:, 0].mean() - sph.TANK.x / 2) < 0.25 and x[:, 1].mean() < 0.2
    assert np.linalg.norm(v, axis=1).mean() < 1


@pytest.mark.parametrize("name", ["mpm", "sph"])
def test_a_simulation_saves_its_picture(name, tmp_path):
    assert "after 2 frames" in run_example(name, "--points", 900, "--frames", 2, cwd=tmp_path).stdout
    with Image.open(tmp_path / f"{name}.png") as picture:
        assert (np.asarray(picture)[..., 2] > 150).sum() > 1000
    assert "folder that exists" in run_example(name, "-o", "no/such.png", cwd=tmp_path, status=2).stderr
