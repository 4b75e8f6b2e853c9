"""Every type of the kernel language, as an element, a parameter, a local and a result."""

import dataclasses
import enum
import math
from typing import TypeVar

import numpy as np
import pytest

import treadle as td
from tests.oracle import agrees, assert_same, floats, integers
from treadle import (
    Array,
    Array2D,
    Array3D,
    Array4D,
    Fixed,
    f32,
    f64,
    i32,
    i64,
    u8,
    u32,
    u64,
    vec2,
    vec3,
    vec4,
)

T = TypeVar("T")


@td.kernel
def scale(a: T, x: Array[T], out: Array[T]) -> None:
    for i in range(len(x)):
        out[i] = a * x[i] + 1


@pytest.mark.parametrize("dtype", [f32, f64, i32, u32, i64, u64])
def test_a_type_variable_is_fixed_for_each_call(tier, dtype):
    x = integers(37, low=0, dtype=dtype)
    agrees(scale, 3, x, np.zeros_like(x))


def test_a_type_variable_casts_and_types_locals(tier):
    @td.kernel
    def total(x: Array[T]) -> T:
        held: T = T(0)
        for i in range(len(x)):
            held += x[i]
        return held

    assert_same(total(i32([1, 2, 3])), i32(6))
    assert_same(total(f32([1, 2, 3.5])), f32(6.5))


def test_a_type_variable_in_a_fixed(tier):
    @td.kernel
    def weigh(weights: Fixed[T, 2], x: Array[T]) -> None:
        for i in range(len(x)):
            x[i] *= weights[i % 2]

    @td.kernel
    def second(items: Fixed[T, 2]) -> T:
        return items[1]

    assert "parallel" in weigh.explain()
    for weights, x in (([2, 3], integers(5)), ([2, 0.5], floats(5)), ([4, 5], floats(5))):
        agrees(weigh, weights, x)
    assert_same(second(u32([1, 2])), u32(2))
    with pytest.raises(TypeError, match="`weights`"):
        weigh([1, 2, 3], floats(5))


def test_builtin_types_and_dtypes_are_annotations(tier):
    @td.kernel
    def mixed(a: float, n: int, on: bool, x: Array[np.dtype("f4")], out: Array[np.float32]) -> None:
        for i in range(len(x)):
            out[i] = a * x[i] + n if on else x[i]

    for on in (True, False):
        agrees(mixed, 0.1, 3, on, floats(9), np.zeros(9, f32))


@pytest.mark.parametrize(
    "value",
    [f32(0.1), f64(0.1), i32(-7), u32(2**32 - 1), i64(-(2**62)), u64(2**64 - 1), np.True_],
    ids=lambda value: value.dtype.name,
)
def test_a_scalar_returns_as_it_came(tier, value):
    dtype = value.dtype

    @td.kernel
    def same(x: dtype) -> dtype:
        return x

    assert_same(same(value.item()), value)


@pytest.mark.parametrize("n", [1, 3, 4, 1027])
def test_bytes_load_as_integers(tier, n):
    @td.kernel
    def brighten(x: Array[u8], wide: Array[i32]) -> None:
        for i in range(len(x)):
            wide[i] = x[i] * 3 - 300
            if i % 3 != 1:
                x[i] = td.u8(x[i] + 100)

    x, wide = integers(n, low=0, high=256, dtype=u8), np.zeros(n, i32)
    before = x.copy()
    brighten(x, wide)
    assert_same(wide, before.astype(i32) * 3 - 300)
    assert_same(x, np.where(np.arange(n) % 3 != 1, before + 100, before))


def test_an_image_of_bytes(tier):
    @td.kernel
    def swap(image: Array3D[u8], grey: Array2D[u8]) -> None:
        for i, j in td.grid(image.shape[0], image.shape[1]):
            image[i, j, 0], image[i, j, 2] = td.u8(image[i, j, 2]), td.u8(image[i, j, 0])
            grey[i, j] = td.u8(image[i, j, 1] * 0.5)

    agrees(swap, integers(7, 5, 3, low=0, high=256, dtype=u8), np.zeros((7, 5), u8))


def test_arrays_of_bool(tier):
    @td.kernel
    def mark(x: Array[f32], old: Array[bool], new: Array[bool]) -> None:
        for i in range(len(x)):
            new[i] = (x[i] > 0) != old[i] or (not old[i] and x[i] < -3)

    agrees(mark, floats(131), floats(131, seed=1) > 0, np.zeros(131, bool))


def test_ranks_shapes_and_rows(tier):
    @td.kernel
    def gather(a: Array2D[i32], b: Array3D[i32], out: Array4D[i32]) -> None:
        p, q, r, s = out.shape
        for i, j, k, m in td.grid(p, q, r, s):
            row = a[i]
            out[i, j, k, m] = row[j] + b[i][j, k] * m + len(b) + b.shape[-1] + a.size + len(row) + b.ndim

    agrees(gather, integers(2, 3), integers(2, 3, 4), np.zeros((2, 3, 4, 5), i32))


def test_a_vector_indexes_an_array(tier):
    @td.kernel
    def sample(grid: Array2D[f32], at: Array[vec2], out: Array[f32]) -> None:
        for i in range(len(at)):
            out[i] = grid[td.ivec2(at[i]) + td.ivec2(1, 0)]

    grid, at, out = floats(6, 5), abs(floats(20, 2)), np.zeros(20, f32)
    sample(grid, at, out)
    assert_same(out, grid[at[:, 0].astype(int) + 1, at[:, 1].astype(int)])


def test_writing_through_one_column(tier):
    matrix = floats(9, 4)
    expected = matrix.copy()
    expected[:, 2] = 2 * np.arange(9) + 1
    scale(2.0, np.arange(9, dtype=f32), matrix[:, 2])
    assert_same(matrix, expected)


@pytest.mark.parametrize("vector", [vec2, vec3, vec4, td.ivec2, td.ivec3, td.ivec4, td.uvec2, td.uvec4])
def test_vectors_go_componentwise(tier, vector):
    @td.kernel
    def blend(shift: vector, x: Array[vector], out: Array[vector]) -> None:
        for i in range(len(x)):
            v = x[i] * x[i] - shift
            v += 2 * abs(x[i]) // vector(3)
            out[i] = max(v, x[i]) % 7

    shift = vector(*range(len(vector())))
    x = integers(33, len(shift), dtype=shift.dtype)
    out = np.zeros_like(x)
    blend(shift, x, out)
    assert_same(out, np.maximum(x * x - shift + 2 * abs(x) // 3, x) % 7)


def test_swizzles_read_and_write(tier):
    @td.kernel
    def shuffle(x: Array[vec3], out: Array[vec4]) -> None:
        for i in range(len(x)):
            v = x[i].zyx
            v.xy = v.yx
            v.z += 1
            v[i % 3] *= 2
            out[i] = vec4(v.xx, v.yz)
            out[i].wx = vec2(x[i][i % 3], v[-1])
            x[i].y = 5

    x, out = floats(10, 3), np.zeros((10, 4), f32)
    before, rows = x.copy(), np.arange(10)
    shuffle(x, out)
    v = before[:, [1, 2, 0]] + f32([0, 0, 1])
    v[rows, rows % 3] *= 2
    assert_same(out, np.stack([v[:, 2], v[:, 0], v[:, 1], before[rows, rows % 3]], 1))
    assert_same(x, np.where([0, 1, 0], f32(5), before))


def test_a_packed_array_passes_both_ways(tier):
    @td.kernel
    def as_vectors(x: Array[vec3], out: Array[f32]) -> None:
        for i in range(len(x)):
            a, b, c = x[i]
            out[i] = a + b * c

    @td.kernel
    def as_rows(x: Array2D[f32], out: Array[f32]) -> None:
        for i in range(len(x)):
            a, b, c = x[i]
            out[i] = a + b * c

    for kernel in (as_vectors, as_rows):
        agrees(kernel, floats(11, 3), np.zeros(11, f32))


def test_a_row_is_made_a_vector_and_stored_whole(tier):
    @td.kernel
    def turn(m: Array3D[f32], x: Array2D[f32]) -> None:
        for i in range(len(x)):
            x[i] = td.mat2(m[i])[1] * vec2(x[i]).yx * (2, 0.5) - [1, 3]
            m[i] = ((1, 2), (3, x[i, 0]))

    agrees(turn, floats(5, 2, 2), floats(5, 2))
    with pytest.raises(ValueError, match="must have 2 elements"):
        turn(floats(5, 2, 2), floats(5, 3))


def test_geometry(tier):
    @td.kernel
    def measure(x: Array[vec3], y: Array[vec3], out: Array2D[vec3]) -> None:
        for i in range(len(x)):
            a, b = x[i], y[i]
            out[i, 0] = td.cross(a, b)
            out[i, 1] = td.normalize(a)
            out[i, 2] = vec3(td.dot(a, b), td.length(a), a @ b)
            out[i, 3] = np.sin(a) + td.sqrt(abs(b)) + td.clamp(a, 0, 1) + np.floor(b)

    a, b, out = floats(20, 3), floats(20, 3, seed=1), np.zeros((20, 4, 3), f32)
    measure(a, b, out)
    norm, dots = np.linalg.norm(a, axis=1), (a * b).sum(1)
    expected = [np.cross(a, b), a / norm[:, None], np.stack([dots, norm, dots], 1)]
    expected.append(np.sin(a) + np.sqrt(abs(b)) + a.clip(0, 1) + np.floor(b))
    np.testing.assert_allclose(out, np.stack(expected, 1), atol=1e-5)


@pytest.mark.parametrize(("matrix", "vector"), [(td.mat2, vec2), (td.mat3, vec3), (td.mat4, vec4)])
def test_matrices_are_row_major(tier, matrix, vector):
    n = len(vector())

    @td.kernel
    def algebra(m: Array[matrix], v: Array[vector], ms: Array2D[matrix], vs: Array2D[vector]) -> None:
        for i in range(len(m)):
            a = m[i].copy()
            ms[i, 0] = a @ (a.T + 1)
            ms[i, 1] = a * a - 2 * td.eye(n)
            ms[i, 2] = td.inverse(a) * td.det(a)
            a[i % n, 0] = a.trace()
            ms[i, 3] = a + td.outer(v[i], a[1])
            vs[i, 0] = m[i] @ v[i]
            vs[i, 1] = v[i] @ m[i]

    m, v = floats(7, n, n), floats(7, n)
    ms, vs = np.zeros((7, 4, n, n), f32), np.zeros((7, 2, n), f32)
    algebra(m, v, ms, vs)
    for i, a in enumerate(m.astype(f64)):
        changed = a.copy()
        changed[i % n, 0] = a.trace()
        expected = [a @ (a.T + 1), a * a - 2 * np.eye(n), np.linalg.inv(a) * np.linalg.det(a)]
        np.testing.assert_allclose(ms[i], [*expected, changed + np.outer(v[i], changed[1])], atol=1e-4)
        np.testing.assert_allclose(vs[i], [a @ v[i], v[i] @ a], atol=1e-5)


def test_vectors_and_matrices_as_arguments_and_results(tier):
    @td.kernel
    def turn(m: td.mat2, v: vec2) -> tuple[vec2, td.mat2, i32]:
        return m @ v, td.mat2(1, 2, 3, v.x), 7

    v, m, n = turn([[0, -1], [1, 0]], (3, 4))
    assert (v.tolist(), v.y, m.tolist(), n) == ([-4, 3], 3, [[1, 2], [3, 3]], 7)


class Phase(enum.IntEnum):
    SOLID = 0
    LIQUID = 1
    GAS = 5


def test_enums(tier):
    @td.kernel
    def melt(to: Phase, phases: Array[Phase]) -> None:
        for i in range(len(phases)):
            if phases[i] == Phase.SOLID:
                phases[i] = to
            elif phases[i] in (Phase.LIQUID, to):
                phases[i] = Phase(phases[i] % 5 - phases[i] % 5)

    @td.kernel
    def first(phases: Array[Phase]) -> Phase:
        return phases[0]

    agrees(melt, Phase.GAS, i32([0, 1, 5, 0]))
    assert first(i32([5])) is Phase.GAS


@td.struct
class Particle:
    pos: vec3
    vel: vec3


@td.struct
class Body:
    motion: Particle
    phase: Phase = Phase.LIQUID
    alive: bool = True
    history: Fixed[f32, 3] = (0, 0, 0)
    mass: f32 = 1.0

    def momentum(self):
        return self.mass * self.motion.vel

    @property
    def speed(self):
        return td.length(self.motion.vel)


def test_a_struct_of_two_vec3_is_written_and_read_back(tier):
    @td.kernel
    def fill(x: Array[vec3], out: Array[Particle]) -> None:
        for i in range(len(x)):
            out[i] = Particle(x[i], vel=-x[i])

    x, out = floats(19, 3), np.zeros(19, Particle.dtype)
    fill(x, out)
    assert_same(out["pos"], x)
    assert_same(out["vel"], -x)


def test_nested_structs_with_defaults_and_methods(tier):
    @td.kernel
    def build(seed: Particle, bodies: Array[Body]) -> None:
        for i in range(len(bodies)):
            body = dataclasses.replace(Body(seed), mass=f32(i))
            body.history[i % 3] = body.speed
            body.motion.pos = body.momentum()
            bodies[i] = body
            bodies[i].motion.vel.z -= 1
            bodies[i].alive = i % 2 == 0

    bodies = np.zeros(5, Body.dtype)
    build(Particle(vec3(0), vec3(3, 4, 0)), bodies)
    assert bodies["motion"]["pos"].tolist() == [[3 * i, 4 * i, 0] for i in range(5)]
    assert bodies["motion"]["vel"].tolist() == [[3, 4, -1]] * 5
    assert_same(bodies["history"], 5 * np.eye(3, dtype=f32)[np.arange(5) % 3])
    assert (bodies["phase"].tolist(), bodies["alive"].tolist()) == ([1] * 5, [True, False, True, False, True])


def test_a_struct_of_mixed_widths(tier):
    @td.struct
    class Sample:
        tag: u8
        when: f64
        count: i32

    @td.kernel
    def age(samples: Array[Sample]) -> None:
        for i in range(len(samples)):
            samples[i]["when"] += 0.1 * samples[i]["count"] if i else 0.5
            samples[i]["tag"] = td.u8(i)

    samples = np.zeros(6, Sample.dtype)
    samples["when"] = math.pi
    agrees(age, samples)


def test_structs_compare_by_field_and_run_as_plain_python(tier):
    @td.kernel
    def drift(bodies: Array[Body]) -> None:
        for i in range(len(bodies)):
            bodies[i].alive = bodies[i].motion != bodies[0].motion
            bodies[i].mass += bodies[i].motion.vel[1]

    bodies = np.zeros(3, Body.dtype)
    bodies["motion"]["vel"][2] = 4
    agrees(drift, bodies)


def test_a_struct_is_a_result(tier):
    @td.kernel
    def last(particles: Array[Particle]) -> Particle:
        return particles[-1]

    particles = np.zeros(2, Particle.dtype)
    particles[1] = np.asarray(Particle(vec3(1, 2, 3), vec3(4)))
    assert last(particles) == Particle(vec3(1, 2, 3), vec3(4))


def test_fixed_arrays(tier):
    @td.kernel
    def medians(weights: Fixed[f32, 3], x: Array2D[f32], out: Array[f32]) -> None:
        for i in range(len(x)):
            window = td.local(f32, 9)
            for j in range(x.shape[1]):
                k = j
                while k > 0 and window[k - 1] > x[i, j]:
                    window[k] = window[k - 1]
                    k -= 1
                window[k] = x[i, j]
            picks = [window[0], window[len(window) // 2], window[-1]]
            out[i] = picks[i % 3] * weights[i % 3] + [1, 10][i % 2]

    agrees(medians, f32([2, 3, 5]), floats(40, 7), np.zeros(40, f32))


def test_a_local_array_is_zeroed_each_time(tier):
    @td.kernel
    def modes(x: Array2D[i32], out: Array[i32]) -> None:
        for i in range(len(x)):
            counts = td.local(i32, 40)
            sums = [0] * 4
            for value in x[i]:
                counts[value] += 1
                sums[value % 4] += value
            out[i] = max(counts) * 1000 + sum(sums)

    agrees(modes, integers(70, 30, low=0, high=40), np.zeros(70, i32))


def test_a_list_of_literals_takes_the_type_of_its_use(tier):
    @td.kernel
    def weigh(bits: Array[u32], x: Array[f64]) -> None:
        for i in range(len(x)):
            weights, masks = [0.1] * 3, [0, 1]
            for k in range(2):
                weights[k] += k * 0.7
                masks[k] ^= bits[i]
            x[i] *= weights[i % 3]
            bits[i] = masks[i % 2] >> 1

    agrees(weigh, integers(7, dtype=u32), floats(7, dtype=f64))


def test_a_fixed_is_passed_by_value(tier):
    def bumped(items: Fixed[i32, 2]):
        items[0] += 1
        return items[0]

    @td.kernel
    def keep(x: Array[i32]) -> None:
        for i in range(len(x)):
            items = [x[i], 2]
            x[i] = bumped(items) * 100 + items[0]

    x = i32([3, 4])
    keep(x)
    assert x.tolist() == [403, 504]


@pytest.mark.parametrize(("dtype", "feature"), [(f64, "f64"), (i64, "i64")])
def test_a_device_without_a_64_bit_feature_declines(tier, dtype, feature):
    x = np.ones(3, dtype)
    with td.using(limits={feature: False}):
        if tier in ("cuda", "cpu"):
            agrees(scale, 2, x, x.copy())
        else:
            with pytest.raises(td.TierError, match="64" if tier == "webgpu" else "f32"):
                scale(2, x, x.copy())
