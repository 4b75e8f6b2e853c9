"""`spatial.grid` against the test of every pair."""

import itertools

import numpy as np
import pytest

import treadle as td
from treadle import Array, Array2D, i32, spatial


@td.kernel
def listed(grid: spatial.Grid, places, out: Array2D[i32]):
    for i in td.parallel(len(places)):
        for k, j in enumerate(grid.near(places[i])):
            out[i, k] = j


def lists_of(points, places, radius):
    out = np.full((len(places), len(points) + 1), -1, np.int32)
    listed(spatial.grid(points, radius), places, out)
    return out


def check(points, places, radius):
    found = lists_of(points, places, radius)
    with np.errstate(all="ignore"):
        d = places[:, None] - points
        is_near = sum(np.moveaxis(d * d, -1, 0)) <= points.dtype.type(radius) ** 2
    is_near &= np.isfinite(places).all(1)[:, None] & np.isfinite(points).all(1)
    for row, expected in zip(found, is_near, strict=True):
        assert sorted(row[row >= 0]) == list(np.flatnonzero(expected))
    with td.using(prefer=["cpu"]):
        np.testing.assert_array_equal(found, lists_of(points, places, radius))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("axes", [2, 3])
def test_near_gives_exactly_the_points_within_the_radius(axes, dtype, compute_tier):
    rng = np.random.default_rng(axes)
    centres = rng.standard_normal((30, axes)) * 10.0 ** rng.integers(-1, 12, (30, axes))
    clusters = centres[rng.integers(0, 30, 300)] + 0.2 * rng.standard_normal((300, axes))
    lattice = rng.integers(-4, 5, (150, axes)) * 0.1
    points = np.concatenate([clusters, lattice, np.full((4, axes), [[np.nan], [np.inf], [3e38], [-3e38]])])
    points = points.astype(dtype)
    places = np.concatenate([points, np.nextafter(points[::3], dtype(0))])
    for radius in (0.1, 0.3, 1e-12, 1e4, 1e25):
        check(points, places, radius)
    check(points[:0], places, 1)


def test_a_run_may_pass_the_end_of_the_table(compute_tier):
    points = np.float32([[x, 0.5] for x in np.arange(-2, 2, 0.25)])
    check(points, points, 1)


def test_the_rows_of_one_search_never_share_a_bucket():
    """Where a float's spacing nears the radius, a search spans up to ten cells along an axis."""
    for bits, shares in itertools.product(range(15, 29), spatial._SHARES.values()):
        strides = [round(share * 2**bits) for share in shares if share]
        steps = np.array([x for x in itertools.product(range(-10, 11), repeat=len(strides)) if any(x)])
        assert (steps @ strides % 2**bits).min() > 10


def test_a_program_builds_a_grid_with_no_readback(compute_tier):
    @td.kernel
    def crowding(grid, points: Array[td.vec3], out: Array[i32]):
        for k in td.parallel(len(points), assume_independent=True):
            out[grid.order[k]] += sum(1 for _ in grid.near(points[grid.order[k]]))

    @td.program
    def twice(points, radius: float, out):
        for _ in td.loop(max_iterations=2):
            crowding(spatial.grid(points, radius), points, out)

    points = np.random.default_rng(0).random((500, 3), np.float32)
    for radius in (0.1, 0.25):
        with td.trace() as report:
            twice(td.resident(points), radius, out := td.zeros(500, i32))
        assert report.readbacks == 0
        pairs = ((points[:, None] - points) ** 2).sum(2) <= np.float32(radius) ** 2
        np.testing.assert_array_equal(out.read(), 2 * pairs.sum(1))
    with pytest.raises(ValueError, match="must be positive"):
        twice(td.resident(points), -1.0, out := td.zeros(500, i32))
        out.read()


def test_numpy_code_searches_too(compute_tier):
    @td.jit
    def nearest_other(grid, points):
        out = np.empty(len(points))
        for i in td.parallel(len(points)):
            out[i] = min(
                (np.sum((points[j] - points[i]) ** 2) for j in grid.near(points[i]) if j != i), default=9.0
            )
        return out

    points = np.random.default_rng(0).random((300, 2))
    squares = ((points[:, None] - points) ** 2).sum(2) + 9 * np.eye(300)
    np.testing.assert_array_equal(
        np.asarray(nearest_other(spatial.grid(points, 0.3), points)), squares.min(1)
    )


def test_bad_input_is_refused(cpu):
    points = np.zeros((5, 3), np.float32)
    for radius in (0, -1.0, np.nan):
        with pytest.raises(ValueError, match="must be positive"):
            spatial.grid(points, radius)
    for shape in ((5,), (5, 4), (5, 3, 1)):
        with pytest.raises(ValueError, match=r"\(n, 2\) or \(n, 3\)"):
            spatial.grid(np.zeros(shape), 1)
    with pytest.raises(TypeError, match="f32 or f64"):
        spatial.grid(points.astype(int), 1)
    with pytest.raises(ValueError, match="as many components"):
        lists_of(points, points[:, :2].copy(), 1)


@pytest.mark.parametrize("axes", [2, 3])
def test_ranks_stand_for_the_same_points(axes, compute_tier):
    vector = (td.vec2, td.vec3)[axes - 2]

    @td.kernel
    def compare(points: td.Array[vector], grid: spatial.Grid, by_index, by_rank):
        for i in td.parallel(len(points)):
            by_index[i] = sum(points[j][-1] * td.f32(j) for j in grid.near(points[i]))
            by_rank[i] = sum(grid.position(k)[-1] * td.f32(grid.order[k]) for k in grid.ranks_near(points[i]))

    points = np.random.default_rng(0).random((200, axes), np.float32)
    compare(points, spatial.grid(points, 0.2), *(found := [np.zeros(200, np.float32) for _ in range(2)]))
    assert found[0].tobytes() == found[1].tobytes() and found[0][1:].all()
