"""Textures against NumPy: every layout of an image, filtering, and the tiers that refuse them."""

import numpy as np
import pytest

import treadle as td
from treadle import Array, Array2D, vec2, vec4

RNG = np.random.default_rng(4)


def texel_at(tex, place):
    return tex.load(place)


@td.compute(workgroup_size=(8, 8))
def unpack(tex: td.Texture, out: Array2D[vec4]) -> None:
    x, y, _ = td.global_id()
    if x < tex.size.x and y < tex.size.y:
        out[y, x] = tex.load(x, y) if x % 2 else texel_at(tex, td.ivec2(x, y))


@td.compute
def look_up(tex: td.Texture, places: Array[vec2], out: Array[vec4]) -> None:
    i = td.global_id().x
    if i < len(out):
        out[i] = tex.sample(places[i])


def as_rgba(image):
    levels = np.atleast_3d(image).astype(np.float32) / np.float32(255 if image.dtype == np.uint8 else 1)
    colour = levels.repeat(3, 2) if levels.shape[2] == 1 else levels
    filler = np.broadcast_to(np.float32([0, 0, 0, 1]), (*image.shape[:2], 4))
    return np.dstack([colour, filler[..., colour.shape[2] :]])


def unpacked(texture, shape):
    out = np.zeros((*shape[:2], 4), np.float32)
    unpack.dispatch((-(-shape[1] // 8), -(-shape[0] // 8)), texture, out)
    return out


@pytest.fixture
def runtime(webgpu):
    made = td.Runtime()
    with td.using(runtime=made):
        yield made


@pytest.mark.parametrize("channels", [(), (1,), (2,), (3,), (4,)])
@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, ">f8"])
def test_every_layout_loads_exactly(compute_gpu, channels, dtype):
    image = np.resize(RNG.permutation(256), (25, 13, *channels)).astype(dtype).swapaxes(0, 1)[::-1]
    assert np.array_equal(unpacked(image, image.shape), as_rgba(image))


@pytest.mark.parametrize("shape", [(1, 1, 4), (1, 7), (5, 9, 3)])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_sampling_is_bilinear_and_repeats_the_edge(compute_gpu, shape, dtype):
    image = RNG.integers(0, 256, shape).astype(dtype)
    places = np.float32([*RNG.uniform(-0.3, 1.3, (200, 2)), (np.inf, -np.inf), (1e30, 0), (np.nan, 1)])
    out = np.zeros((len(places), 4), np.float32)
    look_up.dispatch(4, image, places, out)

    def weights(coordinates, extent):
        centres = (np.arange(extent) + 0.5) / extent
        return np.array([np.interp(np.nan_to_num(coordinates), centres, unit) for unit in np.eye(extent)])

    rows, columns = weights(places[:, 1], shape[0]), weights(places[:, 0], shape[1])
    expected = np.einsum("yn,xn,yxc->nc", rows, columns, as_rgba(image))
    assert np.allclose(out, expected, rtol=0, atol=1e-5 * max(expected.max(), 1))
    assert "every index is proved" in look_up.explain(4, image, places, out)


def test_a_runtimes_texture_is_bound_with_no_copy(runtime):
    images = [RNG.integers(0, 256, (3, 5, 4), np.uint8), RNG.random((3, 5), np.float32)] * 2
    textures = [runtime.texture(image) for image in images]
    outs = [td.zeros((3, 5), vec4) for _ in images]
    with td.trace() as report:
        for texture, out in zip(textures, outs, strict=True):
            unpack.dispatch((1, 1), texture, out)
    assert (report.uploads, report.readbacks, report.dispatches) == (0, 0, 4)
    assert textures[0].size == (5, 3)
    for image, out in zip(images, outs, strict=True):
        assert np.array_equal(out.read(), as_rgba(image))


def test_a_texture_keeps_the_image_as_it_was(runtime):
    image = np.full((2, 2, 4), 255, np.uint8)
    texture = runtime.texture(image)
    image[:] = 0
    assert (unpacked(texture, (2, 2)) == 1).all()


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float16])
@pytest.mark.parametrize("channels", [(), (1,), (2,), (3,), (4,)])
def test_a_resident_becomes_a_texture_on_the_device(runtime, dtype, channels):
    image = (RNG.random((3, 5, *channels)) * 255).astype(dtype)
    resident = td.jit(lambda x: x.copy())(td.resident(image))
    with td.trace() as report:
        texture = runtime.texture(resident)
    assert (report.uploads, report.readbacks) == (0, 0)
    resident.write(np.zeros_like(image))
    assert np.array_equal(unpacked(texture, (3, 5)), as_rgba(image))


@pytest.mark.parametrize("tier", ["webgpu", "cpu"])
def test_a_canvas_becomes_a_texture(runtime, tier):
    image = RNG.integers(0, 256, (4, 9, 4), np.uint8)
    stretch.draw(canvas := td.Canvas(9, 4, tier=tier), image)
    with td.trace() as report:
        texture = runtime.texture(canvas)
    assert tier == "cpu" or (report.uploads, report.readbacks) == (0, 0)
    canvas.clear()
    assert np.array_equal(unpacked(texture, (4, 9)), as_rgba(image))
    assert (unpacked(runtime.texture(canvas), (4, 9)) == [0, 0, 0, 1]).all()


@pytest.mark.parametrize("usage", ["TEXTURE_BINDING", "COPY_SRC"])
@pytest.mark.parametrize(
    ("format", "dtype", "channels"),
    [("rgba8unorm", "u1", 4), ("bgra8unorm", "u1", 4), ("r32float", "f4", 1), ("rg16float", "f2", 2)],
)
def test_a_gpu_texture_is_copied_on_its_device(runtime, usage, format, dtype, channels):
    image = (RNG.random((3, 5, channels)) * 255).astype(dtype)
    own = runtime.device.create_texture(size=(5, 3, 1), format=format, usage=f"{usage} | COPY_DST")
    stored = image[..., [2, 1, 0, 3]].copy() if format.startswith("b") else image
    runtime.device.queue.write_texture({"texture": own}, stored, {"bytes_per_row": image[0].nbytes}, own.size)
    with td.trace() as report:
        texture = runtime.texture(own)
    assert (report.uploads, report.readbacks) == (0, 0)
    assert np.array_equal(unpacked(texture, (3, 5)), as_rgba(image))


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"format": "r32uint"}, "r32uint"),
        ({"size": (2, 2, 3)}, "one layer"),
        ({"usage": "COPY_DST"}, "usage"),
    ],
)
def test_gpu_textures_that_cannot_be_read(runtime, changes, text):
    described = {"size": (2, 2, 1), "format": "rgba8unorm", "usage": "TEXTURE_BINDING"} | changes
    with pytest.raises(TypeError, match=text):
        runtime.texture(runtime.device.create_texture(**described))


def test_a_load_out_of_range_is_an_index_error(compute_gpu):
    @td.compute(workgroup_size=1)
    def beyond(tex: td.Texture, out: Array[vec4]) -> None:
        out[0] = tex.load(tex.size.x, 0)

    with pytest.raises(IndexError, match=r"(?s)`tex`.*tex.load\(tex.size.x, 0\)"):
        beyond.dispatch(1, np.zeros((4, 4), np.uint8), np.zeros((1, 4), np.float32))


@td.fragment
def stretch(pos: vec2, tex: td.Texture) -> vec4:
    return tex.sample(pos / vec2(tex.size))


def test_a_draw_takes_an_image_on_every_tier(canvas_on):
    image, canvas = RNG.integers(0, 256, (4, 8, 4), np.uint8), canvas_on(8, 4)
    stretch.draw(canvas, image)
    assert np.array_equal(canvas.read(), image)


def test_a_draw_takes_a_runtimes_texture_except_on_webgl2(webgl2, runtime):
    image = RNG.integers(0, 256, (4, 8, 4), np.uint8)
    texture = runtime.texture(image)
    for tier in ("webgpu", "cpu"):
        stretch.draw(canvas := td.Canvas(8, 4, tier=tier), texture)
        assert np.array_equal(canvas.read(), image)
    with pytest.raises(TypeError, match="WebGL2"):
        stretch.draw(td.Canvas(8, 4, tier="webgl2"), texture)


def test_other_tiers_decline_an_entry_with_a_texture():
    image = np.zeros((2, 2, 4), np.uint8)
    with td.using(prefer=["webgl2", "cpu"]), pytest.raises(TypeError, match="a texture, `tex`"):
        unpacked(image, (2, 2))
    with td.using(prefer=["webgl2"]), pytest.raises(td.TierError):
        unpacked(image, (2, 2))


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: td.zeros((2, 2, 4)), TypeError, "got a Resident"),
        (lambda: 3.0, TypeError, "NumPy image"),
        (lambda: np.zeros(4, np.uint8), TypeError, "shape"),
        (lambda: np.zeros((2, 2, 5), np.uint8), TypeError, "shape"),
        (lambda: np.zeros((2, 2), np.int64), TypeError, "uint8 or floats"),
        (lambda: np.zeros((0, 2), np.uint8), ValueError, "one texel"),
    ],
)
def test_what_is_no_image_is_refused(compute_gpu, make, error, text):
    with pytest.raises(error, match=f"`tex`.*{text}"):
        unpacked(make(), (2, 2))


@pytest.mark.parametrize(
    ("use", "text"),
    [
        (lambda tex: tex.width, "no `width`"),
        (lambda tex: tex.load(1), "a column and a row"),
        (lambda tex: tex.load(0.5, 0.5), "must be an integer"),
        (lambda tex: tex.sample(0.5), "takes a vec2"),
        (lambda tex: tex[0, 0], "cannot be indexed"),
    ],
)
def test_misuse_is_a_compile_error(compute_gpu, use, text):
    @td.compute
    def misuse(tex: td.Texture, out: Array[vec4]) -> None:
        out[0] = use(tex)

    with pytest.raises(td.CompileError, match=text):
        misuse.dispatch(1, np.zeros((2, 2), np.uint8), np.zeros((1, 4), np.float32))
