"""Varyings of several parts, and meshes with attributes or with indices on a device."""

import dataclasses
import pickle
from typing import NamedTuple

import numpy as np
import pytest

import treadle as td
from tests.rasters import distance, levels, near_edges, weights
from tests.render.test_draws import flat, paint, random_triangles
from treadle import f32, i32, u8, vec2, vec3, vec4

CLIP = random_triangles("perspective", 4)[3]
SHARES, INSIDE = weights(CLIP, 60, 40)
WELL_INSIDE = INSIDE & ~near_edges(INSIDE)
TINTS, GLOWS = np.random.default_rng(2).random((3, 3), np.float32), np.float32([0.2, 0.9, 0.5])
HALVES = np.float32([[-1, -1], [-1, 3], [0, -1], [0, 3], [1, -1], [1, 3]])
LEFT, RIGHT = [0, 1, 2, 1, 2, 3], [2, 3, 4, 3, 4, 5]


@td.struct
@dataclasses.dataclass
class Surface:
    kind: i32
    tint: vec3
    is_lit: bool
    glow: f32
    turn: td.mat2


@td.vertex
def as_tuple(position: vec4, instance: i32, tint: vec3, gain: f32, glow: f32):
    return position, (tint * gain, (glow, vec2(1.0)))


@td.fragment
def from_tuple(varying) -> vec4:
    tint, (glow, ones) = varying
    return vec4(tint.x, tint.y, tint.z, glow * ones.y)


@td.vertex
def as_struct(position: vec4, instance: i32, glow: f32, gain: f32, tint: vec3):
    return position, Surface(-(2**31) + 1, tint * gain, True, glow, td.mat2(vec2(0.0), vec2(0.0, 1.0)))


@td.fragment
def from_struct(it: Surface) -> vec4:
    is_intact = it.is_lit and it.kind == -(2**31) + 1
    return vec4(it.tint.x, it.tint.y, it.tint.z, it.glow * it.turn[1, 1]) if is_intact else vec4(0.0)


def assert_shaded(canvas, tints=TINTS):
    assert WELL_INSIDE.sum() > 50
    expected = levels(SHARES @ np.column_stack([tints / 2, GLOWS]))
    assert distance(canvas.read(), expected)[WELL_INSIDE].max() <= 1


@pytest.mark.parametrize("functions", [(as_tuple, from_tuple), (as_struct, from_struct)])
def test_attributes_reach_the_fragments(canvas_on, functions):
    attributes = {"glow": GLOWS[::-1].tolist(), "unused": np.arange(3), "tint": TINTS[::-1]}
    mesh = td.Mesh(CLIP[::-1], [2, 1, 0], attributes=attributes)
    td.draw(canvas := canvas_on(60, 40), *functions, pickle.loads(pickle.dumps(mesh)), args={"gain": 0.5})
    assert_shaded(canvas)


@td.program
def shaded(canvas, mesh):
    td.draw(canvas, as_struct, from_struct, mesh, args={"gain": 0.5}, depth=True)


def test_a_saved_program_draws_a_mesh_of_residents(canvas_on, tmp_path):
    tints = td.resident(TINTS)
    mesh = td.Mesh(td.resident(CLIP), td.resident(np.arange(3)), {"tint": tints, "glow": GLOWS})
    shaded.plan(canvas := canvas_on(60, 40), mesh).save(tmp_path / "shaded.trdl")
    shaded(canvas, mesh)
    assert_shaded(canvas)
    tints.write(1 - TINTS)
    td.load(tmp_path / "shaded.trdl")(canvas, mesh)
    assert_shaded(canvas, 1 - TINTS)


def test_an_integer_comes_from_the_first_corner(canvas_on):
    @td.vertex
    def numbered(position: vec2, instance: i32, number: u8):
        return vec4(position.x, position.y, 0.0, 1.0), (number, 1.0)

    @td.fragment
    def grey(varying) -> vec4:
        return vec4(f32(varying[0]) / 255)

    mesh = td.Mesh(HALVES, [1, 0, 2, 4, 3, 2], {"number": np.uint8([10, 20, 30, 40, 250, 60])})
    td.draw(canvas := canvas_on(4, 4), numbered, grey, mesh)
    assert canvas.read()[-1, :, 0].tolist() == [20, 20, 250, 250]


@td.kernel
def shift(indices, by):
    for i in td.parallel(len(indices)):
        indices[i] += indices.dtype.type(by)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint16])
def test_indices_that_a_kernel_writes(canvas_on, dtype):
    indices = td.resident(np.array(LEFT, dtype))
    mesh, canvas = td.Mesh(HALVES, indices), canvas_on(4, 2)
    for by, expected in ((0, [255, 255, 0, 0]), (2, [0, 0, 255, 255])):
        shift(indices, by)
        canvas.clear()
        td.draw(canvas, flat, paint, mesh, args={"colour": vec4(1.0)})
        assert canvas.read()[0, :, 0].tolist() == expected
    shift(indices, 1)
    with pytest.raises(IndexError, match="the index 6 is out of range for a mesh of 6 positions"):
        td.draw(canvas, flat, paint, mesh, args={"colour": vec4(1.0)})
        canvas.read()


@pytest.mark.parametrize(
    ("attributes", "error", "text"),
    [
        ({"tint": TINTS[:2]}, ValueError, "'tint' has 2 elements, but the mesh has 3 positions"),
        ({"tint": td.zeros(4, vec3)}, ValueError, "'tint' has 4 elements"),
        ({"tint": 1.0}, TypeError, "tint"),
        ({"tint": ["a", "b", "c"]}, TypeError, "tint"),
        ({3: TINTS}, TypeError, "name"),
        ([TINTS], TypeError, "dict"),
        ({"tint": GLOWS, "glow": GLOWS}, TypeError, "takes `tint` as vec3, but the mesh's attribute has f32"),
        ({"tint": TINTS}, TypeError, "glow"),
        ({"tint": TINTS, "glow": GLOWS, "gain": GLOWS}, TypeError, "'gain' is both in `args` and among"),
    ],
)
def test_bad_attributes(attributes, error, text):
    with pytest.raises(error, match=text):
        td.draw(td.Canvas(2, 2), as_tuple, from_tuple, td.Mesh(CLIP, None, attributes), args={"gain": 1.0})


def test_the_longest_varying(canvas_on):
    @td.vertex
    def longest(position: vec4, instance: i32, m: td.mat4):
        return position, (m, m * 2.0, m * 4.0)

    @td.vertex
    def too_long(position: vec4, instance: i32, m: td.mat4):
        return position, (m, m, m, 1.0)

    @td.fragment
    def last(varying) -> vec4:
        return varying[2][3] - varying[1][3] - varying[0][3]

    args = {"m": np.arange(16, dtype=np.float32).reshape(4, 4) / 255}
    td.draw(canvas := canvas_on(2, 2), longest, last, args=args)
    assert (canvas.read() == [12, 13, 14, 15]).all()
    with pytest.raises(td.CompileError, match="at most 48 numbers"):
        td.draw(canvas, too_long, last, args=args)


def test_a_named_tuple_is_a_varying(canvas_on):
    class Tinted(NamedTuple):
        tint: vec3
        glow: f32

    @td.vertex
    def named(position: vec4, instance: i32, tint: vec3, glow: f32):
        return position, Tinted(tint / 2, glow)

    @td.fragment
    def by_name(it: Tinted) -> vec4:
        return vec4(it.tint, it.glow)

    td.draw(canvas := canvas_on(60, 40), named, by_name, td.Mesh(CLIP, None, {"tint": TINTS, "glow": GLOWS}))
    assert_shaded(canvas)
