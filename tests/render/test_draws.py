"""Meshes: coverage, interpolation, clipping, order, blending and instances."""

import numpy as np
import pytest

import treadle as td
from tests.rasters import clip_of, covered, distance, levels, near_edges, weights
from treadle import Array, f32, i32, vec2, vec3, vec4


@td.vertex
def flat(position: vec4, instance: i32, colour: vec4) -> tuple[vec4, vec4]:
    return position, colour


@td.vertex
def listed(weights: vec3, instance: i32, corners: Array[td.Fixed[vec4, 3]]) -> tuple[vec4, vec3]:
    """With `CORNERS` as the mesh, each instance is any triangle, and the varying its barycentric weights."""
    return corners[instance][0 if weights.x > 0 else 1 if weights.y > 0 else 2], weights


@td.vertex
def sprite(position: vec2, instance: i32, centres: Array[vec2], colours: Array[vec4], size: f32):
    place = centres[instance] + size * position
    return vec4(place.x, place.y, 0.0, 1.0), colours[instance]


@td.fragment
def paint(colour: vec4) -> vec4:
    return colour


@td.fragment
def show(weights: vec3) -> vec4:
    return vec4(weights.x, weights.y, weights.z, 1.0)


CORNERS = td.Mesh(np.eye(3))
ONE_LEVEL = {"colour": vec4(1 / 255, 0, 0, 0)}


def layers(canvas, mesh):
    """How many triangles cover each pixel."""
    canvas.clear()
    td.draw(canvas, flat, paint, mesh, blend="add", args=ONE_LEVEL)
    return canvas.read()[..., 0]


def test_clip_y_is_up(canvas_on):
    @td.vertex
    def plain(position, instance: i32) -> (vec4, vec2):
        return vec4(position.x, position.y, 0.0, 1.0), position * 0.5 + 0.5

    @td.fragment
    def gradient(uv: vec2) -> vec4:
        return vec4(uv.x, uv.y, 0.0, 1.0)

    td.draw(canvas := canvas_on(4, 4), plain, gradient)
    assert canvas.read()[0, :, 0].tolist() == canvas.read()[::-1, 0, 1].tolist() == [32, 96, 159, 223]


@pytest.mark.parametrize("grid", [2, 16])
def test_the_fill_rule(canvas_on, grid):
    """On half pixels, many centres lie exactly on an edge. Both windings are drawn."""
    points = np.random.default_rng(grid).integers(0, [64 * grid, 32 * grid], (60, 3, 2)) / grid
    points[:20, 1, 0], points[10:30, 2, 1] = points[:20, 0, 0], points[10:30, 0, 1]
    expected = sum(covered(each, 64, 32).astype(int) for each in points)
    mesh = td.Mesh(clip_of(points, 64, 32))
    found = layers(canvas := canvas_on(64, 32), mesh)
    # OpenGL leaves it to the driver whether a top or a bottom edge owns its pixels.
    mirrored = sum(covered(each * [1, -1] + [0, 32], 64, 32).astype(int) for each in points)[::-1]
    assert (found == expected).all() or (canvas.tier == "webgl2" and (found == mirrored).all())


def test_corners_snap_to_the_nearest_256th(canvas_on):
    for left, first_column in ((2.5 + 0.3 / 256, 2), (2.5 + 0.7 / 256, 3)):
        mesh = td.Mesh(clip_of([(left, -8), (left, 16), (40, 4)], 8, 8))
        assert layers(canvas_on(8, 8), mesh)[4].argmax() == first_column


def test_an_indexed_surface_has_no_gap_and_no_overlap(canvas_on):
    """Its triangles, most of them smaller than a pixel, take several of the CPU tier's batches."""
    side, rng = 120, np.random.default_rng(3)
    points = np.stack(np.meshgrid(*[np.linspace(-1.1, 1.1, side)] * 2), axis=-1).reshape(-1, 2)
    points += rng.uniform(-0.003, 0.003, points.shape)
    first = np.arange(side * side).reshape(side, side)[:-1, :-1].reshape(-1, 1)
    indices = (first + np.array([0, 1, side, 1, side, side + 1])).reshape(-1, 3)
    assert (
        layers(canvas_on(101, 77), td.Mesh(points, rng.permutation(indices).astype(np.uint16))) == 1
    ).all()


def random_triangles(kind, count):
    rng = np.random.default_rng(4)
    w = rng.uniform(0.3, 3, (count, 3, 1))
    clip = np.concatenate([rng.uniform(-1.3, 1.3, (count, 3, 2)) * w, 0.5 * w, w], axis=-1)
    if kind == "near and far":
        clip[..., 2:3] = rng.uniform(-0.7, 1.7, w.shape) * w
    elif kind == "behind the eye":
        clip[:, 0, 3] *= -1
        clip[::3, 1, 3] *= -1
        clip[..., 2] = clip[..., 3] - 0.2
    elif kind == "far outside":
        clip[:, 0, :2] *= 5000
    return clip.astype(np.float32)


@pytest.mark.parametrize("kind", ["perspective", "near and far", "behind the eye", "far outside"])
def test_varyings_and_clipping(canvas_on, kind):
    canvas, seen = canvas_on(70, 50), 0
    for clip in random_triangles(kind, 12):
        canvas.clear((0, 0, 0, 0))
        td.draw(canvas, listed, show, CORNERS, args={"corners": clip[None]})
        shares, inside = weights(clip, 70, 50)
        expected = levels(np.dstack([shares, np.ones((50, 70))])) * inside[..., None]
        assert distance(canvas.read(), expected)[~near_edges(inside)].max() <= 1
        seen += (inside & ~near_edges(inside)).sum()
    assert seen > 500


def test_degenerate_and_hidden_triangles_draw_nothing(canvas_on):
    clip = np.tile(np.float32([[-1, -1, 0.5, 1], [1, -1, 0.5, 1], [0, 1, 0.5, 1]]), (6, 1, 1))
    clip[0, 2], clip[1, :, 2], clip[2, :, 2], clip[4] = clip[0, 1], -0.1, 1.1, 0
    clip[3] *= -1
    clip[5, :, 0] += 1e9
    assert not layers(canvas_on(16, 16), td.Mesh(clip.reshape(-1, 4))).any()


def test_corners_that_are_not_numbers_harm_nothing(canvas_on):
    clip = np.random.default_rng(5).choice(np.float32([np.nan, np.inf, -np.inf, 3e38, 1e-40, 0, 1]), (600, 4))
    canvas = canvas_on(33, 17)
    layers(canvas, td.Mesh(clip))
    assert (layers(canvas, td.quad) == 1).all()


def on_pixels(columns, rows, side):
    return clip_of(np.stack([columns, rows], axis=-1) + 0.5, side, side)


def test_later_instances_are_on_top(canvas_on):
    rng, count = np.random.default_rng(6), 30_000
    columns, rows = rng.integers(0, 128, (2, count))
    colours = rng.integers(0, 256, (count, 4))
    args = {"centres": on_pixels(columns, rows, 128), "colours": np.float32(colours / 255), "size": 3 / 128}
    td.draw(canvas := canvas_on(128, 128), sprite, paint, instances=count, args=args)
    expected = np.full((130, 130, 4), [0, 0, 0, 255])
    for column, row, colour in zip(columns, rows, colours, strict=True):
        expected[row : row + 3, column : column + 3] = colour
    np.testing.assert_array_equal(canvas.read(), expected[1:-1, 1:-1])


@pytest.mark.parametrize("blend", ["alpha", "add"])
def test_blending(canvas_on, blend):
    canvas, (rows, columns) = canvas_on(32, 32), np.divmod(np.arange(1024), 32)
    below, above = np.random.default_rng(7).uniform(-0.1, 1.1, (2, 1024, 4)).astype(np.float32)
    args = {"centres": on_pixels(columns, rows, 32), "size": 1 / 32}
    td.draw(canvas, sprite, paint, instances=1024, args={**args, "colours": below})
    td.draw(canvas, sprite, paint, instances=1024, blend=blend, args={**args, "colours": above})
    below, above = levels(below) / 255, above.clip(0, 1)
    alpha = above[:, 3:]
    over = np.hstack([above[:, :3] * alpha, alpha]) + below * (1 - alpha)
    assert (
        distance(canvas.read().reshape(-1, 4), levels(over if blend == "alpha" else above + below)).max() <= 1
    )


def test_a_varying_that_all_corners_share_is_an_index(canvas_on):
    @td.vertex
    def column(position: vec2, instance: i32, palette: Array[vec4]) -> tuple[vec4, f32]:
        return vec4((position.x + 2 * instance + 1) / len(palette) - 1, position.y, 0.0, 1.0), instance + 0.5

    @td.fragment
    def looked_up(number: f32, palette: Array[vec4], gain: f32 = 1.0) -> vec4:
        return gain * palette[int(number)]

    palette = np.random.default_rng(8).random((37, 4), np.float32)
    td.draw(canvas := canvas_on(111, 9), column, looked_up, instances=37, args={"palette": palette})
    assert (canvas.read() == levels(palette).repeat(3, axis=0)).all()


@td.kernel
def pick(values: Array[f32], picked: td.AppendList[vec2]) -> None:
    picked.reset()
    for i in td.unordered(len(values)):
        if values[i] > 0.0:
            picked.append(vec2((i + 0.5) / len(values) * 2 - 1, 0.0))


@td.vertex
def marker(position: vec2, instance: i32, places: Array[vec2]) -> tuple[vec4, vec4]:
    return vec4(places[instance].x + position.x / 64, position.y, 0.0, 1.0), vec4(1 / 255)


INDEXED_QUAD = td.Mesh([(-1, -1), (1, -1), (1, 1), (-1, 1)], [0, 1, 2, 0, 2, 3])


@pytest.mark.parametrize("mesh", [td.quad, INDEXED_QUAD], ids=["quad", "indexed"])
@pytest.mark.parametrize("share", [0, 0.4])
def test_a_count_of_instances(canvas_on, compute_tier, mesh, share):
    values = np.random.default_rng(9).random(64, np.float32) - np.float32(1 - share)
    canvas, picked = canvas_on(64, 2), td.append_list(vec2, 64)
    with td.trace() as report:
        pick(td.resident(values), picked)
        td.draw(canvas, marker, paint, mesh, instances=picked.count, blend="add", args={"places": picked})
    assert (canvas.read()[..., 0] == (values > 0)).all()
    if canvas.tier == compute_tier == "webgpu":
        assert report.readbacks == 0 and report.groups[-1].indirect


@td.kernel
def total(numbers: Array[i32]) -> i32:
    found = 0
    for number in numbers:
        found += number
    return found


@pytest.mark.parametrize("count", [-3, 0, 5])
def test_a_scalar_of_instances(canvas_on, compute_tier, count):
    canvas = canvas_on(3, 3)
    td.draw(canvas, flat, paint, instances=total(td.resident([count - 1, 1])), blend="add", args=ONE_LEVEL)
    td.draw(canvas, flat, paint, instances=td.scalar(2, td.u32), blend="add", args=ONE_LEVEL)
    td.draw(canvas, flat, paint, instances=0, blend="add", args=ONE_LEVEL)
    assert (canvas.read()[..., 0] == max(count, 0) + 2).all()


def test_draws_take_their_turns_in_a_fuse_scope(canvas_on, compute_tier):
    canvas, numbers = canvas_on(3, 3), td.resident([1, 2])
    with td.fuse():
        canvas.clear((0.2, 0, 0, 1))
        td.draw(canvas, flat, paint, instances=total(numbers) * 2, blend="add", args=ONE_LEVEL)
        numbers.fill(5)
        td.draw(canvas, flat, paint, instances=total(numbers), blend="add", args=ONE_LEVEL)
        with pytest.raises(TypeError, match="reading a canvas"):
            canvas.read()
    with pytest.raises(KeyError), td.fuse():
        canvas.clear()
        raise KeyError
    assert (canvas.read()[..., 0] == 51 + 6 + 10).all()


def test_a_texture_in_both_functions(canvas_on):
    @td.vertex
    def fitted(position: vec2, instance: i32, image: td.Texture) -> tuple[vec4, vec2]:
        return vec4(position.x * image.size.x / 8, position.y, 0.0, 1.0), position * vec2(0.5, -0.5) + 0.5

    @td.fragment
    def sampled(uv: vec2, image: td.Texture) -> vec4:
        return image.sample(uv)

    image = np.random.default_rng(10).integers(0, 256, (8, 4, 4), np.uint8)
    td.draw(canvas := canvas_on(8, 8), fitted, sampled, args={"image": image})
    np.testing.assert_array_equal(canvas.read()[:, 2:6], image)


def test_a_workspace_passes_as_an_array(canvas_on):
    places = td.workspace(vec2, 1)
    places.clear(vec2(1 / 64, 0))
    td.draw(canvas := canvas_on(64, 1), marker, paint, args={"places": places})
    assert canvas.read()[0, :, 0].nonzero()[0].tolist() == [32]


def test_a_canvas_moves_to_a_runtime_with_its_picture(webgpu):
    layers(canvas := td.Canvas(5, 3, tier="webgpu"), td.quad)
    with td.using(runtime=td.Runtime()):
        td.draw(canvas, flat, paint, blend="add", args=ONE_LEVEL)
    assert (canvas.read() == [2, 0, 0, 255]).all()


def test_a_mesh_follows_its_resident(canvas_on):
    positions = td.resident(np.float32([(-1, -1), (3, -1), (-1, 3)]))
    canvas, mesh = canvas_on(4, 4), td.Mesh(positions, [0, 1, 2])
    assert layers(canvas, mesh).all()
    positions.fill(0.0)
    assert not layers(canvas, mesh).any()
    positions.write(np.zeros((2, 2), np.float32))
    with pytest.raises(ValueError, match="index 2"):
        layers(canvas, mesh)


def test_empty_meshes(canvas_on):
    for mesh in (td.Mesh(np.zeros((0, 2))), td.Mesh(np.zeros((0, 3)), []), td.Mesh(np.eye(3), [])):
        assert not layers(canvas_on(4, 4), mesh).any()


@pytest.mark.parametrize("mesh", [td.quad, INDEXED_QUAD], ids=["quad", "indexed"])
@pytest.mark.parametrize("on_device", [False, True])
def test_an_index_error_in_a_vertex_function(canvas_on, compute_tier, mesh, on_device):
    """Though nothing of the failed instance would have been seen."""
    canvas, places = canvas_on(8, 8), td.full(4, vec2(9.0))
    for count, fails in ((4, False), (5, True)):
        instances = total(td.resident([count])) if on_device else count
        td.draw(canvas, marker, paint, mesh, instances, args={"places": places})
        if not fails:
            assert (canvas.read() == [0, 0, 0, 255]).all()
    with pytest.raises(IndexError, match=r"(?s)marker.*`places`.*places\[instance\]"):
        canvas.read()


def test_the_earliest_line_wins_however_late_its_instance(canvas_on):
    """On the CPU tier the two failures lie in different batches."""

    @td.vertex
    def picky(position: vec2, instance: i32) -> tuple[vec4, vec4]:
        assert instance != 9000, "late"
        assert instance != 3, "early"
        return vec4(0.0), vec4(0.0)

    td.draw(canvas := canvas_on(2, 2), picky, paint, instances=9001)
    with pytest.raises(AssertionError, match="late"):
        canvas.read()


def test_the_vertex_checks_are_reported_with_their_draw(canvas_on):
    canvas, reports = canvas_on(8, 8), []
    for count in (4, 5):
        with td.trace() as report:
            td.draw(canvas, marker, paint, instances=count, args={"places": td.full(4, vec2(9.0))})
        reports.append(report)
    with pytest.raises(IndexError):
        canvas.read()
    assert [group.calls for each in reports for group in each.groups] == [["marker + paint"]] * 2
    assert reports[1].dispatches - reports[0].dispatches == (canvas.tier != "cpu")


def test_other_counts_and_sizes_compile_nothing(canvas_on, monkeypatch):
    def draw(side, count):
        places = td.full(count + 1, vec2(1 / 64, 0))
        td.draw(
            canvas := canvas_on(64, side),
            marker,
            paint,
            instances=count,
            blend="add",
            args={"places": places},
        )
        return canvas.read()[:, 32, 0].tolist()

    assert draw(3, 20) == [20] * 3
    monkeypatch.delattr("treadle.compiler.pipeline.compile_graph")
    assert draw(5, 31) == [31] * 5


def test_an_index_error_that_a_later_triangle_covers(canvas_on):
    @td.vertex
    def backwards(position: vec4, instance: i32) -> tuple[vec4, f32]:
        return position, 2.5 - instance

    @td.fragment
    def twice(number: f32, short: Array[f32], long: Array[f32]) -> vec4:
        return vec4(long[int(number)] + short[int(number)])

    args = {"short": td.zeros(1), "long": td.zeros(2)}
    td.draw(canvas := canvas_on(5, 5), backwards, twice, instances=3, args=args)
    with pytest.raises(IndexError, match="`long`"):
        canvas.read()


def test_a_long_loop_in_a_vertex_function_is_right_or_an_error(canvas_on):
    @td.vertex
    def slow(position: vec4, instance: i32, trips: i32) -> tuple[vec4, vec4]:
        state = instance
        for _ in range(trips):
            state = (state * 5 + 1) % 251
        return position, vec4(state / 255)

    td.draw(canvas := canvas_on(2, 2), slow, paint, args={"trips": 70_001})
    try:
        assert (canvas.read() == (pow(5, 70_001, 4 * 251) - 1) // 4).all()
    except td.DeviceError as error:
        assert "cut a loop short" in str(error)


@pytest.mark.parametrize("lanes", [1, 4, 16])
def test_the_rasteriser_on_other_processors(monkeypatch, lanes):
    from treadle.backends.cpu import jit
    from treadle.backends.cpu.layouts import Machine

    points = np.random.default_rng(lanes).integers(-40, 300, (50, 3, 2)) / 4
    host = jit.host()._replace(machine=Machine(lanes, avx512=lanes == 16))
    monkeypatch.setattr(jit, "host", lambda: host)
    monkeypatch.setattr(jit, "identity", jit.identity.__wrapped__)
    canvas, fresh = td.Canvas(67, 32, tier="cpu"), td.vertex(flat.py_func)
    td.draw(canvas, fresh, paint, td.Mesh(clip_of(points, 67, 32)), blend="add", args=ONE_LEVEL)
    assert (canvas.read()[..., 0] == sum(covered(each, 67, 32).astype(int) for each in points)).all()


def test_pixels_beside_a_triangle_raise_nothing(canvas_on):
    """A GPU shades them too, with weights beyond 0 and 1."""

    @td.fragment
    def strict(weights: vec3) -> vec4:
        assert min(weights) > -0.01
        return vec4(1.0)

    clip = np.float32([[(-0.7, -0.7, 0, 1), (0.7, -0.5, 0, 1), (0, 0.7, 0, 1)]])
    td.draw(canvas := canvas_on(9, 9), listed, strict, CORNERS, args={"corners": clip})
    assert canvas.read()[4, 4, 0] == 255


@pytest.mark.parametrize(
    ("changes", "error", "text"),
    [
        ({"vertex": paint}, TypeError, "@td.vertex"),
        ({"fragment": paint.py_func}, TypeError, "@td.fragment"),
        ({"fragment": show}, TypeError, "vec4.*vec3"),
        ({"mesh": np.eye(3)}, TypeError, "td.Mesh"),
        ({"vertex": marker, "mesh": CORNERS}, TypeError, "vec2.*vec3"),
        ({"blend": "multiply"}, ValueError, "multiply"),
        ({"instances": -1}, ValueError, "negative"),
        ({"instances": 2**30}, ValueError, "corners"),
        ({"instances": 2**40}, OverflowError, "instances"),
        ({"instances": 2.0}, TypeError, "instances"),
        ({"instances": td.scalar(2.0)}, TypeError, "instances"),
        ({"args": None}, TypeError, "colour"),
        ({"args": [1]}, TypeError, "dict"),
        ({"args": {**ONE_LEVEL, "color": 1}}, TypeError, "'color'"),
        ({"args": {"colour": td.zeros(1, vec4)}}, TypeError, "Resident"),
    ],
)
def test_bad_draws_queue_nothing(changes, error, text):
    canvas = td.Canvas(4, 4)
    with td.trace() as report, pytest.raises(error, match=text):
        td.draw(canvas, **{"vertex": flat, "fragment": paint, "args": ONE_LEVEL, **changes})
    assert not report.groups and canvas.tier is None


@pytest.mark.parametrize(
    ("positions", "indices", "error", "text"),
    [
        (np.zeros((4, 2)), None, ValueError, "whole triangles"),
        (np.zeros(6), None, ValueError, "shape"),
        (np.zeros((3, 5)), None, ValueError, "shape"),
        (np.eye(3), [0, 1], ValueError, "threes"),
        (np.eye(3), [0, 1, 3], ValueError, "index 3"),
        (np.eye(3), [0, 1, 2**40], ValueError, "out of range"),
        (np.eye(3), [0, 1, -1], ValueError, "negative"),
        (np.eye(3), [0.0, 1.0, 2.0], TypeError, "integers"),
        (td.zeros((3, 2), i32), None, TypeError, "f32"),
        (td.append_list(vec2, 3), None, TypeError, "count"),
    ],
)
def test_bad_meshes(positions, indices, error, text):
    with pytest.raises(error, match=text):
        td.Mesh(positions, indices)


def test_bad_vertex_functions():
    def no_varying(position: vec2, instance: i32) -> vec4:
        return vec4(1.0)

    def whole_varying(position: vec2, instance: i32):
        return vec4(1.0), instance

    def no_instance(position: vec2):
        return vec4(1.0), 1.0

    for function, text in ((no_varying, "returns vec4"), (whole_varying, "i32"), (no_instance, "instance")):
        with pytest.raises(td.CompileError, match=text):
            td.draw(td.Canvas(2, 2), td.vertex(function), paint)
