"""The kernel language: arithmetic, types, statements, reductions, resources and entries."""

import dataclasses
import enum
import functools
import math
import warnings
from typing import NamedTuple, TypeVar

import numpy as np

import treadle as td
from tests.released.making import Cases, N, floats, integers, magnitudes, raised, tabulated, with_edges, words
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

cases = Cases()
T = TypeVar("T")


def float_arithmetic(x, y, i, n):
    return (
        *(x + y, x - y, x * y, x / y, x * y + x, (x + y) - x, x / 3, td.fma(x, y, -x), -x, abs(x)),
        *(min(x, y), max(x, y), np.floor(x), np.ceil(x), np.trunc(x), np.rint(x), round(x, 2), np.sign(x)),
        *(td.clamp(x, -1.0, y), td.mix(x, y, 0.3), td.fract(x), td.smoothstep(-2.0, 3.0, x)),
        *(math.copysign(2.0, 1.0 if math.isnan(y) else y), math.radians(x), np.where(x < y, x, 0.5)),
        (x < y) + 2 * (x <= y) + 4 * (x == y) + 8 * (x != y) + 16 * math.isinf(x) + 32 * math.isfinite(y),
    )


def float_remainders(x, y, i, n):
    return x // y, x % y, math.fmod(x, y)


def integer_arithmetic(x, y, i, n):
    return (
        *(x + y, x - y, x * y, x // y, x % y, x // 7, x % 10, x // 16, x % 16, -x, abs(x), ~x),
        *(x & y, x | y, x ^ y, x << y, x >> y, x << (y & 31), x >> (y & 31), min(x, y), max(x, y)),
        *(td.popcount(x), x**3, x ** (y & 7), td.clamp(x, 3, 1000), x if x < y else 7 if x == y else y),
    )


def _add_arithmetic(expressions, count, dtype):
    def case(tier):
        if np.dtype(dtype).kind == "f":
            x, y = (magnitudes(seed, 500, low=-12, high=30, dtype=dtype) for seed in (1, 2))
            edges = [0.0, -0.0, 0.5, -1.5, 2.5, 3.0, math.inf, -math.inf, math.nan]
        else:
            x, y = words(1).astype(dtype), words(2).astype(dtype) >> integers(3, low=0, high=31, dtype=dtype)
            limits = np.iinfo(dtype)
            edges = [0, 1, 2, 31, 32, 64, limits.min, limits.max, -1 if limits.min else limits.max - 1]
        return tabulated(expressions, count, dtype, *with_edges(x, y, edges))

    cases[f"{expressions.__name__}_{dtype.__name__}"] = case


for _type in (f32, f64):
    _add_arithmetic(float_arithmetic, 26, _type)
    _add_arithmetic(float_remainders, 3, _type)
for _type in (i32, u32, i64, u64):
    _add_arithmetic(integer_arithmetic, 26, _type)


def _castable(dtype):
    edges = np.array([math.nan, math.inf, -math.inf, 2.0**31, -(2.0**31), 2.0**32, 2.0**63, -0.9], dtype)
    return np.concatenate([magnitudes(1, N - len(edges), low=-2, high=66, dtype=dtype), edges])


@cases
def narrow_casts(tier):
    def casts(x, k, i, n):
        as_floats = td.bitcast(f32(k), u32), td.bitcast(f32(u32(k)), u32)
        return u32(i32(x)), u32(x), u32(k), u32(bool(x)), u32(u8(k)), u32(k > 0), *as_floats

    return tabulated(casts, 8, u32, _castable(f32), words(2).astype(i32))


@cases
def wide_casts(tier):
    def casts(x, k, i, n):
        as_floats = td.bitcast(f64(k), u64), td.bitcast(f64(u64(k)), u64), td.bitcast(f64(f32(k)), u64)
        return u64(i64(x)), u64(x), u64(i32(x)), u64(i64(f32(x))), u64(i32(k)), u64(u32(k)), *as_floats

    return tabulated(casts, 9, u64, _castable(f64), words(2).astype(i64))


@cases
def vectors_and_matrices(tier):
    def expressions(x, y, i, n):
        a, b = vec3(x, y, 0.3), vec3(vec2(y, 1.5) * x, -y)
        m = td.outer(a, b) + td.eye(3) * 2.5
        turn = td.mat2(x, y, -y, 0.7)
        big = td.outer(vec4(a, 1.0), vec4(0.2, b)) - td.eye(4)
        a.zx = a.xy + 1
        cell = td.ivec3(b * 3) % 3
        return (
            *(td.dot(a, b), td.length(b), td.normalize(a).y, td.cross(a, b).z, td.cross(a.xy, b.yz)),
            *(td.det(m), td.inverse(m)[1, 2], (m @ a).x, (a @ m).y, (m @ m.T)[2, 0], (m * m)[0].y),
            *(td.det(big), td.inverse(big)[3, 1], td.inverse(turn)[0, 1], np.trace(m), np.linalg.norm(a)),
            *(a[i % 3], m[i % 3, cell.x], max(a, b).z, sum(abs(b)), any(a > b) + 2 * all(a < 3), cell.y),
        )

    return tabulated(expressions, 22, f32, floats(1), floats(2))


class Kind(enum.IntEnum):
    FREE, PINNED, HEAVY = 0, 1, 5


@td.struct
class Particle:
    position: vec3
    spin: td.mat2
    history: Fixed[f32, 3]
    kind: Kind
    age: u32

    def energy(self):
        return td.dot(self.position, self.position) * (3.0 if self.kind == Kind.HEAVY else 1.0)


def particles(seed, count=N):
    made = np.zeros(count, Particle.dtype)
    made["position"], made["spin"] = floats(seed, count, 3), floats(seed + 1, count, 2, 2)
    made["history"], made["age"] = floats(seed + 2, count, 3), words(seed, count).astype(u32)
    made["kind"] = np.array([0, 1, 5])[integers(seed, count, low=0, high=3)]
    return made


@td.kernel
def advance(items: Array[Particle], wind: vec3, weights: Fixed[f32, 3], twist: td.mat2) -> tuple[f32, vec3]:
    energy, centre = 0.0, vec3(0.0)
    for i in range(len(items)):
        p = items[i]
        if p.kind != Kind.PINNED:
            p = dataclasses.replace(p, position=p.position + wind * weights[i % 3], age=p.age + 1)
        p.history[i % 3] = p.energy()
        p.spin = twist @ p.spin
        items[i] = p
        energy += p.energy()
        centre += p.position
    return energy, centre


@cases
def structs(tier):
    items = particles(1)
    return advance(items, vec3(0.1, -0.2, 0.3), [0.5, 0.7, 1.1], td.mat2(0.6, -0.8, 0.8, 0.6)), items


class Interval(NamedTuple):
    low: f32
    high: f32


def first_above(row, limit):
    for j, value in enumerate(row):
        if value > limit:
            return j
    return -1


def twice(function):
    return lambda x: function(function(x))


def affine(gain, x, offset=0.25):
    return gain * x + offset


DAMPED = functools.partial(affine, 0.9)


@td.kernel
def statements(rows: Array2D[f32], steps: Array[i32], out: Array[f32]) -> None:
    for i in range(len(out)):
        k, total = abs(steps[i]) + 1, 0.0
        while k != 1:
            k = k // 2 if k % 2 == 0 else 3 * k + 1
            if k in (5, 10):
                continue
            if (total := total + 0.125) > 6.0:
                break
        else:
            total = -total
        for j in range(rows.shape[1] - 1, -1, -2):
            total = total * 0.5 + rows[i, j] - rows[i, -1 - j]
        for j in range(steps[i], 40, steps[i] % 7 + 5):
            total += j * 0.01
        for a, b in zip(rows[i], reversed(rows[i - 1]), strict=True):
            total += a * b if -1.0 < a <= b or not (b > 2.0 and a > 0.0) else 0.0
        near, table = td.local(f32, 24), [0.5, 1.5, total]
        for j in range(rows.shape[1]):
            near[(j * 5 + i) % 24] += rows[i, j]
        head, *rest = table
        span = Interval(min(rest), max(head, near[i % 24]))
        for function in (twice(DAMPED), abs, lambda v: v - table[i % 2]):
            total = function(total)
        whole, part = divmod(steps[i], 7)
        out[i] = total + span.high - span.low + first_above(rows[i], 2.0) + whole * part


@cases
def control_flow(tier):
    statements(floats(1, N, 9), integers(2), out := np.zeros(N, f32))
    return out


@td.kernel
def stencils(u: Array2D[f32], v: Array2D[f32], volume: Array3D[f32], batch: Array4D[f32], flat: Array[f32]):
    h, w = u.shape
    for i, j in td.grid(range(1, h - 1), range(1, w - 1)):
        v[i, j] = 0.2 * (u[i, j] + u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[td.ivec2(i, j + 1)])
    for i in range(h):
        for j in range(w):
            flat[i * w + j] = v[i, j] - u[-1 - i, j]
    for i, j, c in np.ndindex(volume.shape):
        volume[i, j, c] *= v[i, j] + c
    for b, i, j, c in td.parallel(2, h, w, 3):
        batch[b, i, j, c] = volume[i, j, c] / (b + 3)
    for i in range(len(flat) - 1, 0, -3):
        flat[i] += 1.0


@cases
def index_spaces(tier):
    arrays = (
        floats(1, 13, 11),
        floats(2, 13, 11),
        floats(3, 13, 11, 3),
        floats(4, 2, 13, 11, 3),
        floats(5, 143),
    )
    stencils(*arrays)
    return arrays


@td.kernel
def threshold(image: Array[u8], mask: Array[bool], level: i32, invert: bool) -> None:
    for i in range(len(image)):
        mask[i] = (image[i] > level) != invert and not mask[i]
        image[i] = u8(image[i] * 3 // 2)


@cases
def bytes_and_bools(tier):
    threshold(image := words(1).astype(u8), mask := integers(2) > 0, 100, True)
    return image, mask


@td.kernel
def folds(x: Array[T], y: Array[T]) -> tuple[T, T, T, T, T, i32]:
    dot, product, low, high, best, at = y[0], T(1), x[0], x[0], y[0], 0
    for i in range(len(x)):
        dot += x[i] * y[i]
        dot -= y[i]
        product *= 1 + x[i] // 1 * y[i] * 2 if i % 4096 == 7 else 1
        low, high = min(low, x[i]), max(high, x[i])
        if y[i] < best:
            best, at = y[i], i
    return dot, product, low, high, best, at


def _add_folds(dtype):
    def case(tier):
        make = floats if np.dtype(dtype).kind == "f" else integers
        return [folds(make(1, n, dtype=dtype), make(2, n, dtype=dtype)) for n in (1, 1001, 140_003)]

    cases[f"reductions_{dtype.__name__}"] = case


for _type in (f32, f64, i32, i64):
    _add_folds(_type)


@td.kernel
def bit_folds(h: Array[u32]) -> tuple[u32, u32, u32, bool, bool]:
    both, either, parity, every, some = u32(0xFFFF_FFFF), u32(0), u32(0), True, False
    for value in h:
        both &= value | 0xFF00_FF00
        either |= value & 0x0F0F
        parity ^= value
        every = every and value > 1000
        some = some or value % 1000 == 3
    return both, either, parity, every, some


@td.kernel
def standardise(x: Array2D[f32], rows: Array[f32]) -> f32:
    total, spread, by_rows = 0.0, 0.0, 0.0
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            total += x[i, j]
    mean = total / x.size
    for i in range(x.shape[0]):
        rows[i] = 0.0
        for j in range(x.shape[1]):
            spread += (x[i, j] - mean) ** 2
            rows[i] += x[i, j]
    if spread > 0.0:
        for i in range(len(rows)):
            rows[i] /= math.sqrt(spread)
            by_rows += rows[i]
    return by_rows


@cases
def reductions_of_bits_and_in_stages(tier):
    return bit_folds(words(1, 3000).astype(u32)), standardise(floats(1, 67, 45), rows := floats(2, 67)), rows


@td.kernel
def scatters(keys: Array[i32], sums: Array[i32], least: Array[i32], flags: Array[u32]) -> None:
    for i in range(len(keys)):
        sums[keys[i] % 17] += keys[i]
        least[keys[i] % 5] = min(least[keys[i] % 5], keys[i] * i)
        flags[i % 3] ^= u32(keys[i])


@cases
def integer_scatters(tier):
    scatters(integers(1, 20_000), *(arrays := (np.zeros(17, i32), np.zeros(5, i32), np.zeros(3, u32))))
    return arrays


@td.kernel
def recurrence(x: Array[f32]) -> tuple[f32, i32]:
    total, last = 0.0, -1
    for i in range(1, len(x)):
        x[i] += 0.5 * x[i - 1]
        total += x[i]
        if x[i] > 6.0:
            last = i
    return total, last


@cases
def a_loop_in_order(tier):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", td.SequentialWarning)
        return recurrence(x := floats(1, 1000)), x


@td.kernel
def fragile(table: Array[f32], index: Array[i32], out: Array[f32]) -> None:
    for i in range(len(out)):
        assert index[i] != 1000
        if index[i] == 2000:
            raise ValueError("a reserved index")
        out[i] = table[index[i]]


@cases
def failures(tier):
    table, out = floats(1, 8), np.zeros(3, f32)
    indices = ([0, 8, 1], [-9, 0, 0], [9, 2000, 1000], [9, 2000, 0], [-8, 7, -1])
    return [raised(fragile, table, np.array(index, i32), out) for index in indices], out


@td.kernel
def gather_up(x: Array[f32], picked: td.AppendList[i32], bins: td.Atomics[u32], field: td.Workspace[vec2]):
    picked.reset()
    for i in td.unordered(len(x)):
        if x[i] > 1.0:
            picked.append(i)
    for i in range(len(x)):
        bins.add(int(x[i] + 4.0), 3)
    for i in range(len(field)):
        field[i].yx = vec2(x[i], picked.count)


@cases
def resources(tier):
    picked, bins, field = td.append_list(i32, 4096), td.atomics(u32, 9), td.workspace(vec2, 50)
    gather_up(floats(1, 3000), picked, bins, field)
    return np.sort(picked.read()), picked.overflowed, bins, field


@td.compute(workgroup_size=(8, 4))
def shade_cells(x: Array2D[f32], counts: Array[i32]) -> None:
    column, row, _ = td.global_id()
    if row < x.shape[0] and column < x.shape[1]:
        x[row, column] = x[row, column] * td.local_id().x + td.group_id().y / td.num_groups().x
        td.atomic_add(counts, td.local_id().y, column)


@td.compute(workgroup_size=64)
def block_sums(x: Array[f32], sums: Array[f32]) -> None:
    tile = td.shared(f32, 64)
    i, t = td.global_id().x, td.local_id().x
    if i < len(x):
        tile[t] = x[i]
    stride = 32
    while stride > 0:
        td.barrier()
        if t < stride:
            tile[t] += tile[t + stride]
        stride //= 2
    if t == 0:
        sums[td.group_id().x] = tile[0]


@cases
def an_entry(tier):
    shade_cells.dispatch((3, 4), x := floats(1, 13, 21), counts := np.zeros(4, i32))
    return x, counts


@cases
def an_entry_with_barriers(tier):
    block_sums.dispatch(4, floats(1), sums := np.zeros(4, f32))
    return sums
