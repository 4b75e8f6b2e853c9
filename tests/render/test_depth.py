"""The depth test, against the nearest triangle of each pixel as NumPy finds it."""

import pickle

import numpy as np
import pytest

import treadle as td
from tests.rasters import distance, levels, near_edges, weights
from tests.render.test_draws import CORNERS, listed, paint, random_triangles, show
from treadle import f32, i32, vec2, vec4

RED, GREEN, BLUE = (vec4(*row, 1) for row in np.eye(3).tolist())


@td.vertex
def sheet(position: vec2, instance: i32, z: f32, colour: vec4, slope: f32 = 0.0):
    return vec4(position.x, position.y, z + slope * position.x, 1.0), colour


def lay(canvas, z, colour, slope=0.0, depth=True, **options):
    td.draw(canvas, sheet, paint, args={"z": z, "colour": colour, "slope": slope}, depth=depth, **options)


def row_of(canvas):
    """The first row, as letters for its colours."""
    return "".join("-rgb"[int(pixel[:3] @ [1, 2, 3]) // 255] for pixel in canvas.read()[0].astype(int))


@pytest.mark.parametrize("kind", ["near and far", "behind the eye"])
def test_the_nearest_triangle_shows(canvas_on, kind):
    triangles = random_triangles(kind, 9)
    triangles[..., 2] *= np.random.default_rng(1).uniform(0.4, 1, (9, 3))
    td.draw(canvas := canvas_on(90, 70), listed, show, CORNERS, 9, args={"corners": triangles}, depth=True)
    shares, inside = map(np.array, zip(*(weights(clip, 90, 70) for clip in triangles), strict=True))
    z, w = (np.einsum("tyxc,tc->tyx", shares, triangles[..., axis]) for axis in (2, 3))
    depths = np.where(inside, z / w, 2)
    nearest = np.take_along_axis(shares, depths.argmin(0)[None, ..., None], 0)[0]
    first, second = np.sort(depths, axis=0)[:2]
    is_clear = (first < 2) & (second - first > 2e-3) & ~np.any([near_edges(each) for each in inside], 0)
    assert (is_clear & (second < 2)).sum() > 100
    assert distance(canvas.read()[..., :3], levels(nearest))[is_clear].max() <= 1


def test_depths_last_from_draw_to_draw_until_a_clear(canvas_on):
    lay(canvas := canvas_on(4, 2), 0.5, RED)
    lay(canvas, 0.5, GREEN, slope=0.4)
    lay(canvas, 0.9, BLUE)
    assert row_of(canvas) == "ggrr"
    canvas.clear()
    lay(canvas, 1.0, BLUE)
    assert row_of(canvas) == "bbbb"


def test_the_later_of_equal_depths_shows(canvas_on):
    lay(canvas := canvas_on(4, 2), 0.25, RED)
    lay(canvas, 0.25, GREEN)
    assert row_of(canvas) == "gggg"


def test_a_draw_without_depth_neither_tests_nor_writes(canvas_on):
    lay(canvas := canvas_on(4, 2), 0.5, RED)
    lay(canvas, 0.9, GREEN, depth=False)
    assert row_of(canvas) == "gggg"
    lay(canvas, 0.1, GREEN, depth=False)
    lay(canvas, 0.5, BLUE, slope=-0.4)
    assert row_of(canvas) == "ggbb"


def test_hidden_fragments_are_not_blended(canvas_on):
    lay(canvas := canvas_on(4, 2), 0.5, RED)
    lay(canvas, 0.5, GREEN, slope=0.4, blend="add")
    assert canvas.read()[0, :, :2].tolist() == [[255, 255]] * 2 + [[255, 0]] * 2


@td.program
def two_sheets(canvas, z: f32, background: td.Array[vec4]):
    canvas.clear(background[0])
    lay(canvas, z, RED, slope=0.2)
    lay(canvas, z, GREEN, slope=-0.2)


def test_a_program_resets_the_depths_with_a_colour_from_the_device(canvas_on, tmp_path):
    canvas, background = canvas_on(4, 2), td.zeros(1, vec4)
    plan = two_sheets.plan(canvas, 0.3, background)
    plan.save(tmp_path / "sheets.trdl")
    for run in (two_sheets, td.load(tmp_path / "sheets.trdl")):
        for z in (0.3, 0.7):
            lay(canvas, 0.0, BLUE)
            run(canvas, z, background)
            assert row_of(canvas) == "rrgg"


def test_a_pickle_keeps_the_depths(canvas_on):
    lay(canvas := canvas_on(4, 2), 0.5, RED, slope=0.4)
    lay(copy := pickle.loads(pickle.dumps(canvas)), 0.5, GREEN)
    assert row_of(copy) == "rrgg"


def test_a_saved_program_keeps_the_depths_of_a_canvas_that_it_captured(tmp_path):
    lay(canvas := td.Canvas(4, 2), 0.375, RED)

    @td.program
    def over(z: f32):
        lay(canvas, z, GREEN)

    over.plan(0.5).save(tmp_path / "over.trdl")
    assert np.full(8, 0.375, np.float32).tobytes() in (tmp_path / "over.trdl").read_bytes()
    assert td.load(tmp_path / "over.trdl")(0.5) is None


def test_depth_is_a_flag():
    with pytest.raises(TypeError, match="`depth`: expected True or False"):
        lay(td.Canvas(2, 2), 0.5, RED, depth="less")
