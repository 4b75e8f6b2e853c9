"""The examples that are programs: particles, k-means and Poisson."""

import kmeans
import numpy as np
import particles
import pytest
from PIL import Image
from scipy import io, sparse

import treadle as td
from tests.project.test_all_examples import complaint_of, run_here


def run_frames(tier, count):
    canvas = td.Canvas(particles.WIDTH, particles.HEIGHT, tier=tier)
    pool, used, clock = particles.empty_state(3000)
    with td.using(prefer=[tier]), td.trace() as report:
        for _ in range(count):
            particles.frame(canvas, pool, used, clock)
    return report, pool.read()[: used.read()[0]], canvas.read()


def test_a_frame_of_particles_reads_nothing_back(webgpu):
    report, alive, pixels = run_frames("webgpu", 100)
    assert (report.tier, report.readbacks, report.peeks) == ("webgpu", 0, 0)
    assert {group.indirect for group in report.groups if group.calls == ["place + glow"]} == {True}
    emitted = 100 * (3000 // particles.LIFE + 1)
    assert emitted // 2 < len(alive) < emitted
    assert ((alive["warmth"] > 0) & (alive["warmth"] < 1)).any()
    assert (pixels[..., :3] > 100).any(axis=2).sum() > 1000
    assert alive.tobytes() == run_frames("cpu", 100)[1].tobytes()


def test_the_particles_give_a_plan_and_a_picture(cpu, tmp_path):
    assert {"emit", "compact", "group_by", "collide"} <= {node.name for node in particles.plan(3000).nodes}
    printed = run_here("particles", "--particles", 3000, "--frames", 9, "--explain", cwd=tmp_path)
    assert "readbacks=0" in printed and "3,000 particles after 9 frames" in printed
    assert (tmp_path / "particles.png").exists()


def test_kmeans_ends_at_a_fixed_point_with_no_readback(compute_tier):
    points = kmeans.blobs(500)
    with td.trace() as report:
        results = kmeans.kmeans(td.resident(points), 5)
    centres, labels, inertia, steps, converged = (each.read() for each in results)
    assert report.readbacks == 0 and converged and 0 < steps < 100
    distances = ((points[:, None] - centres) ** 2).sum(axis=2)
    np.testing.assert_array_equal(labels, distances.argmin(axis=1))
    np.testing.assert_allclose(centres, [points[labels == c].mean(axis=0) for c in range(5)], atol=1e-4)
    assert inertia == pytest.approx(distances.min(axis=1).sum(), rel=1e-5)


def test_kmeans_takes_a_file(tmp_path):
    np.savetxt(tmp_path / "points.csv", [1, 2, 10, 11])
    assert "inertia of 1\n" in run_here("kmeans", "points.csv", "-k", 2, cwd=tmp_path)


def test_poisson_prints_its_plan_and_plots(tmp_path):
    printed = run_here("poisson", "--size", 24, "--explain", cwd=tmp_path)
    assert "loop cg" in printed and "readbacks=0" in printed
    with Image.open(tmp_path / "poisson.png") as picture:
        red, _, blue = picture.getpixel((280, 272))
        assert red > 2 * blue


def test_poisson_takes_a_matrix_market_file(tmp_path):
    io.mmwrite(tmp_path / "a.mtx", sparse.diags_array([-1.0, 3.0, -1.0], offsets=[-1, 0, 1], shape=(9, 9)))
    io.mmwrite(tmp_path / "skew.mtx", sparse.eye_array(3, k=1))
    assert "9 unknowns, 5 iterations" in run_here("poisson", "a.mtx", cwd=tmp_path)
    assert "symmetric" in complaint_of("poisson", "skew.mtx", cwd=tmp_path)


@pytest.mark.parametrize("prefer", ["webgpu", "cpu"])
def test_frames_that_a_busy_gpu_draws_read_nothing_back(webgpu, prefer, monkeypatch):
    """The device reports nothing until it is waited for. It draws, whichever tier moves the particles."""
    canvas, state = td.Canvas(particles.WIDTH, particles.HEIGHT, tier="webgpu"), particles.empty_state(3000)
    with monkeypatch.context() as patch, td.using(prefer=[prefer]), td.trace() as report:
        patch.setattr("treadle.backends.webgpu.stream.Stream._note_faults", lambda stream: None)
        for _ in range(4):
            particles.frame(canvas, *state)
    assert report.readbacks == 0
    assert state[1].read()[0] == 4 * (3000 // particles.LIFE + 1)
