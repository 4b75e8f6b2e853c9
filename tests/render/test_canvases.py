"""Canvases, and full-canvas draws."""

import asyncio
import copy
import gc
import io
import math
from collections.abc import Callable

import numpy as np
import pytest
from PIL import Image

import treadle as td
from tests.conftest import DRAWING_TIERS, missing_tiers, require
from tests.rasters import centres, distance, levels
from treadle import Array, Array2D, f32, i32, vec2, vec3, vec4


@td.fragment
def shade(pos: vec2, field: Array2D[f32], gain: f32 = 1.0) -> vec4:
    v = gain * field[int(pos.y), int(pos.x)]
    return vec4(v, v, v, 1.0)


@td.fragment
def solid(pos: vec2, colour: vec4) -> vec4:
    return colour


@td.fragment
def rings(pos: vec2, centre: vec2, waves: i32) -> vec4:
    total = 0.0
    for k in range(waves):
        total += math.sin(td.length(pos - centre) / (2 + k)) / waves
    return vec4(0.5 + 0.5 * total, pos.x / 50, pos.y / 40, 1.0 if total > 0.3 else 0.5)


@td.kernel
def brighten(field: Array2D[f32], step: f32) -> None:
    for i, j in td.grid(*field.shape):
        field[i, j] += step


@td.kernel
def largest(field: Array2D[f32]) -> f32:
    best = 0.0
    for i, j in td.grid(*field.shape):
        best = max(best, field[i, j])
    return best


def field_of(height, width):
    return np.random.default_rng(1).random((height, width), np.float32)


def grey(field):
    return levels(np.stack([field, field, field, np.ones_like(field)], axis=-1))


@pytest.mark.parametrize("size", [(1, 1), (64, 3), (67, 45), (3, 130)])
def test_a_field_is_shown_with_row_0_on_top(canvas_on, size):
    canvas, field = canvas_on(*size), field_of(*size[::-1])
    shade.draw(canvas, field, 0.5)
    picture = canvas.read()
    assert picture.dtype == np.uint8
    np.testing.assert_array_equal(picture, grey(field * np.float32(0.5)))


def test_tiers_give_the_same_bytes_and_agree_with_numpy():
    x, y = centres(50, 40)
    total = sum(np.sin(np.hypot(x - 20, y - 10) / (2 + k)) / 3 for k in range(3))
    expected = levels(np.stack([0.5 + 0.5 * total, x / 50, y / 40, np.where(total > 0.3, 1, 0.5)], axis=-1))
    pictures = []
    for tier in set(DRAWING_TIERS) - set(missing_tiers()):
        rings.draw(canvas := td.Canvas(50, 40, tier=tier), vec2(20, 10), waves=3)
        pictures.append(canvas.read())
        assert distance(pictures[-1], expected).max() <= 1
        np.testing.assert_array_equal(pictures[-1], pictures[0])


def test_colours_saturate_and_nan_is_zero(canvas_on):
    solid.draw(canvas := canvas_on(2, 2), (-3.0, math.inf, math.nan, 7.0))
    assert canvas.read()[1, 1].tolist() == [0, 255, 0, 255]


def test_clear(canvas_on):
    canvas = canvas_on(5, 3)
    assert (canvas.read() == [0, 0, 0, 255]).all()
    for colour, expected in (((1, 0.2, 0, 0), [255, 51, 0, 0]), (vec3(0, 2, 0.4), [0, 255, 102, 255])):
        canvas.clear(colour)
        assert (canvas.read() == expected).all()
        solid.draw(canvas, vec4(1.0))
    canvas.clear()
    assert (canvas.read() == [0, 0, 0, 255]).all()
    with pytest.raises(TypeError, match="color"):
        canvas.clear("red")


def test_clear_takes_a_colour_from_the_device(canvas_on, compute_tier):
    canvas = canvas_on(5, 3)
    colours = td.resident(np.zeros((2, 4), np.float32))
    brighten(colours, 0.2)
    canvas.clear(colours[1])
    assert (canvas.read() == 51).all()


def test_a_clear_in_a_program_draws_nothing_but_takes_its_mark(compute_tier):
    @td.kernel
    def poke(field: Array2D[f32], row: td.i32) -> None:
        field[row, 0] = 1.0

    @td.program
    def frame(canvas, field, row: td.i32):
        poke(field, row)
        canvas.clear((0.2, 0.2, 0.2, 0.2))

    canvas = td.Canvas(2, 2)
    frame(canvas, td.zeros((2, 2)), 2)
    with pytest.raises(IndexError, match="field"):
        canvas.read()
    frame(canvas, td.zeros((2, 2)), 1)
    assert (canvas.read() == 51).all() and canvas.tier is None


def test_the_first_draw_fixes_the_tier_whatever_is_preferred():
    canvas = td.Canvas(4, 4)
    canvas.clear()
    assert canvas.tier is None
    hardware = [each.tier for each in td.adapters() if each.available and not each.software]
    hardware = [tier for tier in hardware if tier != "cuda"]
    with td.using(prefer=["webgl2"]), td.trace() as report:
        solid.draw(canvas, vec4(1.0))
    assert canvas.tier == report.tier == hardware[0]
    assert report.groups[0].calls == ["solid"]


def test_a_canvas_keeps_its_tier_though_it_declines():
    @td.fragment
    def precise(pos: vec2, scale: td.f64) -> vec4:
        return vec4(f32(scale * pos.x))

    require("webgl2")
    canvas = td.Canvas(4, 4, tier="webgl2")
    with pytest.raises(td.TierError, match="64-bit") as caught:
        precise.draw(canvas, 0.1)
    assert list(caught.value.reasons) == ["webgl2"]
    precise.draw(elsewhere := td.Canvas(4, 4), 0.4)
    assert elsewhere.read()[0, 0, 0] == 51


def test_a_draw_takes_its_turn_in_the_queue(canvas_on, tier):
    field = td.zeros((6, 8))
    first, second = canvas_on(8, 6), canvas_on(8, 6)
    brighten(field, 0.2)
    shade.draw(first, field)
    brighten(field, 0.2)
    shade.draw(second, field)
    field.fill(1.0)
    assert (first.read()[..., 0] == 51).all()
    assert (second.read()[..., 0] == 102).all()


def test_a_host_array_is_taken_as_it_was(canvas_on):
    field = field_of(8, 6).T
    expected = grey(field)
    shade.draw(canvas := canvas_on(8, 6), field)
    field[:] = 0
    np.testing.assert_array_equal(canvas.read(), expected)


def test_a_frame_stays_on_the_device(webgpu):
    canvas, field = td.Canvas(32, 16, tier="webgpu"), td.resident(start := field_of(16, 32))

    def frame():
        brighten(field, 0.25)
        canvas.clear()
        shade.draw(canvas, field, 1 / largest(field))

    frame()
    with td.trace() as report:
        frame()
    assert (report.tier, report.readbacks, report.uploads, report.submissions) == ("webgpu", 0, 0, 1)
    assert distance(canvas.read(), grey((start + 0.5) / (start.max() + 0.5))).max() <= 1


def test_pipelines_and_bind_groups_are_kept(webgpu, monkeypatch):
    import wgpu

    canvas, field = td.Canvas(8, 8, tier="webgpu"), td.zeros((8, 8))
    shade.draw(canvas, field)
    for name in ("create_render_pipeline", "create_bind_group", "create_buffer", "create_texture"):
        monkeypatch.delattr(wgpu.backends.wgpu_native.GPUDevice, name)
    for step in range(1200):
        field.fill(0.0)
        shade.draw(canvas, field, step)
    monkeypatch.undo()
    assert (canvas.read() == [0, 0, 0, 255]).all()


def test_scalars_from_another_tier(canvas_on, compute_tier):
    field = td.resident(start := field_of(6, 8))
    shade.draw(canvas := canvas_on(8, 6), field, 1 / largest(field))
    np.testing.assert_array_equal(canvas.read(), grey(start * (1 / start.max())))


def test_parameters_of_every_kind(canvas_on):
    @td.struct
    class Light:
        colour: vec3
        on: bool

    @td.fragment
    def lit(
        pos, photo: td.Array3D[td.u8], light: Light, turn: td.mat2, tone: Callable, *, lights: Array[Light]
    ):
        x, y = td.ivec2(turn @ pos)
        own = light.colour if light.on else vec3(0.0)
        return vec4(tone(photo[y, x, 0] / 255), own.y, lights[-1].colour.z, 1.0)

    photo = np.random.default_rng(2).integers(0, 256, (5, 5, 3), np.uint8)
    lights = np.array([((0, 0, 0.4), True)], Light.dtype)
    canvas = canvas_on(5, 5)
    lit.draw(canvas, photo, Light(vec3(0.2), True), td.mat2(0, 1, 1, 0), lambda v: 1 - v, lights=lights)
    np.testing.assert_array_equal(canvas.read()[..., 0], 255 - photo[..., 0].T)
    assert (canvas.read()[..., 1:] == [51, 102, 255]).all()


@td.fragment
def copied(pos: vec2, image: td.Texture) -> vec4:
    return image.load(int(pos.x), int(pos.y))


IMAGE = np.random.default_rng(3).integers(0, 256, (6, 7, 4), np.uint8)


@pytest.mark.parametrize("image", [IMAGE, IMAGE / 255], ids=["bytes", "floats"])
def test_a_numpy_image_is_a_texture(canvas_on, image):
    copied.draw(canvas := canvas_on(7, 6), image)
    np.testing.assert_array_equal(canvas.read(), IMAGE)


def test_a_runtime_and_its_textures(webgpu):
    runtime = td.Runtime()
    texture = runtime.texture(IMAGE[:3])
    with td.using(runtime=runtime):
        small = td.Canvas(7, 3, tier="webgpu")
        with td.trace() as report:
            copied.draw(small, texture)
        assert (report.uploads, report.readbacks) == (0, 0)
        np.testing.assert_array_equal(small.read(), IMAGE[:3])
        require("webgl2")
        with pytest.raises(TypeError, match="WebGL2"):
            copied.draw(td.Canvas(7, 3, tier="webgl2"), texture)


def test_a_changed_capture_is_seen(canvas_on):
    @td.fragment
    def captured(pos: vec2) -> vec4:
        return vec4(level)

    canvas = canvas_on(2, 2)
    for level in (0.2, 0.4):
        captured.draw(canvas)
        assert (canvas.read() == round(255 * level)).all()


def test_an_index_error_marks_the_canvas_until_it_is_cleared(canvas_on):
    canvas, field = canvas_on(9, 7), td.resident(field_of(7, 8))
    shade.draw(canvas, field)
    solid.draw(canvas, vec4(1.0))
    for _ in range(2):
        with pytest.raises(IndexError, match=r"(?s)shade.*`field`.*field\[int\(pos.y\), int\(pos.x\)\]"):
            canvas.read()
    assert field.read().shape == (7, 8)
    canvas.clear()
    assert (canvas.read() == [0, 0, 0, 255]).all()


def test_the_earliest_line_is_raised(canvas_on):
    @td.fragment
    def picky(pos: vec2, a: Array[f32]) -> vec4:
        assert pos.x < 8 or pos.y < 6, "the last pixel"
        return vec4(a[int(pos.x)])

    picky.draw(canvas := canvas_on(9, 7), np.zeros(0, np.float32))
    with pytest.raises(AssertionError, match="the last pixel"):
        canvas.read()


def test_a_marked_resident_marks_the_canvas(canvas_on, compute_tier):
    @td.kernel
    def overrun(field: Array2D[f32]) -> None:
        for i in range(5):
            field[i, 0] = 1.0

    overrun(field := td.zeros((4, 4)))
    shade.draw(canvas := canvas_on(4, 4), field)
    with pytest.raises(IndexError, match="overrun"):
        canvas.read()


def test_a_long_loop_is_right_or_an_error(canvas_on):
    @td.fragment
    def slow(pos: vec2, trips: i32) -> vec4:
        state = td.u32(pos.x)
        for _ in range(trips):
            state = (state * 5 + 1) % 251
        return vec4(f32(state) / 255)

    slow.draw(canvas := canvas_on(1, 1), 70_001)
    expected = 0
    for _ in range(70_001):
        expected = (expected * 5 + 1) % 251
    try:
        assert canvas.read()[0, 0, 0] == expected
    except td.DeviceError as error:
        assert "cut a loop short" in str(error)


def test_reading_saving_and_showing(canvas_on, tmp_path):
    rings.draw(canvas := canvas_on(13, 9), vec2(3.0), 2)
    later, picture = canvas.read_async(), canvas.read()
    canvas.save(tmp_path / "a.png")
    canvas.save(str(tmp_path / "a.jpg"))
    for same in (Image.open(tmp_path / "a.png"), Image.open(io.BytesIO(canvas._repr_png_())), canvas):
        np.testing.assert_array_equal(np.asarray(same), picture)
    assert Image.open(tmp_path / "a.jpg").size == (13, 9)
    canvas.clear()
    np.testing.assert_array_equal(asyncio.run(later), picture)


def test_a_copy_has_its_own_pixels(canvas_on):
    solid.draw(canvas := canvas_on(3, 2), vec4(0.2))
    twin = copy.deepcopy(canvas)
    solid.draw(canvas, vec4(1.0))
    assert twin.tier == canvas.tier and (twin.read() == 51).all()


def test_a_dropped_canvas_frees_its_memory(canvas_on):
    gc.collect()
    before = td.memory()
    solid.draw(canvas := canvas_on(16, 16), vec4(1.0))
    assert td.memory().bytes == before.bytes + 1024
    del canvas
    assert td.memory() == before


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ((0, 4), ValueError, "width"),
        ((4, 10**6), ValueError, "height"),
        ((4.0, 4), TypeError, "width"),
        ((4, 4, "metal"), ValueError, "metal"),
        ((4, 4, "cuda"), td.TierError, "cannot draw"),
    ],
)
def test_bad_canvases(arguments, error, text):
    with pytest.raises(error, match=text):
        td.Canvas(*arguments)


def test_bad_arguments_queue_nothing():
    canvas, field, gone = td.Canvas(4, 4), td.zeros((4, 4)), td.zeros((4, 4))
    gone.destroy()
    with td.trace() as report:
        for arguments, text in (
            ((canvas, field, td.resident(1.0)), "`gain`.*Resident"),
            ((canvas, np.zeros((4, 4))), "`field`.*float64"),
            ((canvas, gone), "destroyed"),
            ((canvas,), "field"),
            ((canvas, field, 1.0, 2.0), "too many"),
            ((field, 1.0), "td.Canvas"),
        ):
            with pytest.raises(TypeError, match=text):
                shade.draw(*arguments)
        with pytest.raises(TypeError, match="only in a draw"):
            shade(vec2(0.5), field)
    assert not report.groups and canvas.tier is None


def test_bad_fragment_functions():
    def writes(pos: vec2, a: Array[f32]) -> vec4:
        a[0] = 1.0
        return vec4(1.0)

    def no_alpha(pos: vec2, a: Array[f32]) -> vec3:
        return vec3(1.0)

    def no_centre(a: Array[f32]) -> vec4:
        return vec4(1.0)

    def waits(pos: vec2, a: Array[f32]) -> vec4:
        td.barrier()
        return vec4(1.0)

    for function, text in (
        (writes, "writes `a`"),
        (no_alpha, "returns vec3"),
        (no_centre, "pixel's centre"),
        (waits, "barrier"),
    ):
        with pytest.raises(td.CompileError, match=text):
            td.fragment(function).draw(td.Canvas(2, 2), td.zeros(1))
