"""The examples that simulate: material points and smoothed particles."""

import functools

import learn_jelly
import mpm
import numpy as np
import pytest
import sph
from PIL import Image

import treadle as td
from tests.project.test_all_examples import run_here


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
    printed = run_here(name, "--points", 900, "--frames", 2, cwd=tmp_path)
    assert "after 2 frames" in printed and "cpu" not in printed
    with Image.open(tmp_path / f"{name}.png") as picture:
        red, _, blue = np.asarray(picture).transpose(2, 0, 1)
        assert ((blue > 150) & (red < 100)).sum() > 1000


@functools.cache
def jelly_throws(tier):
    with td.using(prefer=[tier]):
        return [(tuple(velocity), loss) for velocity, loss, _ in learn_jelly.learn(100, 3)]


def test_the_jelly_learns_its_throw(cpu):
    assert jelly_throws("cpu")[-1][1] < jelly_throws("cpu")[0][1] / 4
    td.check_grad(learn_jelly.throw, td.vec2(1, -3), learn_jelly.block(100))


def test_every_tier_learns_the_same_throws(compute_gpu):
    assert jelly_throws(compute_gpu) == jelly_throws("cpu")


def test_a_network_learns_to_drive_the_crane_with_the_same_bits(compute_tier):
    pytest.importorskip("torch")
    import crane

    losses = [loss for loss, _ in crane.learn(8)]
    with td.using(prefer=["cpu"]):
        assert losses == [loss for loss, _ in crane.learn(8)]
    assert losses[-1] < losses[0] / 10


def test_the_jellys_example_saves_its_plot(tmp_path):
    assert "round  2" in run_here("learn_jelly", "--points", 100, "--rounds", 2, cwd=tmp_path)
    with Image.open(tmp_path / "learn_jelly.png") as picture:
        assert picture.size == (1000, 400)
