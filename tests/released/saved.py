"""The `.trdl` files in `plans/`: the programs that they were saved from, and a case that runs each file.

Only `freeze.py` calls these programs. The tests call what the files hold.
"""

import math
from pathlib import Path

import numpy as np

import treadle as td
from tests.released import kernels, programs
from tests.released.making import Cases, N, floats, integers, raised, words
from tests.released.programs import called, inner, saxpy
from treadle import Array, Array2D, Fixed, f32, f64, i32, i64, nn, u8, u32, u64, vec2, vec3, vec4

FOLDER = Path(__file__).with_name("plans")
cases = Cases()
SOURCES = {}
"""For each file, a function that gives the plan to save in it."""


def _add(name, plan, make, run=called):
    SOURCES[name] = plan
    cases[name] = lambda tier: run(td.load(FOLDER / f"{name}.trdl"), make(tier))


def saved_for(make, run=called):
    def add(function):
        _add(function.__name__, lambda: td.program(function).plan(*make("cpu")), make, run)

    return add


for _name, (_program, _make) in programs.PROGRAMS.items():
    _add(_name, lambda program=_program, make=_make: program.plan(*make("cpu")), _make)


@td.kernel
def functions(x: Array[f32], out: Array2D[f32]) -> None:
    for row, i in td.grid(*out.shape):
        v, w = x[i], abs(x[i - 1]) + 0.1
        values = (
            *(math.exp(v), math.expm1(v), math.log(w), math.log1p(w), math.log2(w), math.log10(w)),
            *(math.erf(v), math.sin(v), math.cos(v), math.tan(v), math.asin(v / 4), math.acos(v / 4)),
            *(math.atan(v), math.sinh(v), math.cosh(v), math.tanh(v), math.atan2(v, w), math.hypot(v, w)),
            *(w**v, math.sqrt(w), td.fma(v, w, -v), np.floor(v), np.ceil(v), np.trunc(v), np.rint(v)),
        )
        for k, value in enumerate(values):
            if row == k:
                out[row, i] = value


@saved_for(lambda tier: (floats(1), np.zeros((25, N), f32)))
def maths(x, out):
    functions(x, out)


@td.kernel(math="fast")
def whole_numbers(k: Array[i32], x: Array[f32]) -> None:
    """Small whole numbers are exact however a tier computes them."""
    for i in range(len(x)):
        x[i] = f32(k[i]) * f32(k[i - 1]) + 3.0


@td.kernel
def every_type(
    k: Array[i32], w: Array[i64], h: Array[u64], d: Array[f64], image: Array[u8], mask: Array[bool]
):
    for i in range(len(k)):
        a, b = k[i], k[i] % 9 - 4
        k[i] = (a // b + (a << b) - (a >> 3) * min(a, b)) ^ (~a & max(a, 5) | td.popcount(a))
        h[i] = h[i] * 0xFFFF_FFFF_FFFF_FFC5 + td.bitcast(d[i], u64)
        d[i] = -0.0 if w[i] <= -(2**62) else math.inf if a == 3 else d[i] / f64(w[i])
        w[i] = w[i] // -1000
        mask[i], image[i] = mask[i] != (image[i] < 99), u8(image[i] + a)


def _typed_arrays(tier):
    wide = words(2).astype(i64), words(3), floats(4, dtype=f64)
    return floats(7), integers(1), *wide, words(5).astype(u8), integers(6) > 0


@saved_for(_typed_arrays)
def types(x, k, w, h, d, image, mask):
    whole_numbers(k, x)
    every_type(k, w, h, d, image, mask)


def _leading_zeros():
    """The format has a tag for this operation, though only Treadle's own library can spell it."""
    from treadle.lang.intrinsics import clz

    @td.kernel
    def count(h: Array[u32]) -> None:
        for i in range(len(h)):
            h[i] = clz(h[i] >> u32(i % 33))

    @td.program
    def leading_zeros(h):
        count(h)

    return leading_zeros.plan(words(1).astype(u32))


_add("leading_zeros", _leading_zeros, lambda tier: (words(1).astype(u32),))


def _by_value(tier):
    model = kernels.Particle(
        vec3(0.1, 0.2, 0.3), td.mat2(0.6, -0.8, 0.8, 0.6), [1, 2, 3], kernels.Kind.FREE, 3
    )
    return kernels.particles(1), model, [0.5, 0.7, 1.1], td.mat2(0.6, -0.8, 0.8, 0.6), vec3(0.1, -0.2, 0.3)


@td.kernel
def plant(items: Array[kernels.Particle], model: kernels.Particle) -> None:
    items[0] = model


@saved_for(_by_value)
def structs(items, model: kernels.Particle, weights: Fixed[f32, 3], twist: td.mat2, wind: vec3):
    plant(items, model)
    return kernels.advance(items, wind, weights, twist), items[3]


@saved_for(lambda tier: (floats(1, N, 9), integers(2), np.zeros(N, f32)))
def statements(rows, steps, out):
    kernels.statements(rows, steps, out)


@td.kernel
def chequers(u: Array2D[f32]) -> f32:
    h, w = u.shape
    for i, j in td.grid(range(1, h - 1), range(1, w - 1), assume_independent=True):
        if (i + j) % 2 == 0:
            u[i, j] = 0.3 * (u[i - 1, j] + u[i, j + 1])
    total = 0.0
    for i in range(h):
        for j in range(w):
            total += u[i, j]
    return total


@saved_for(lambda tier: (floats(1, 13, 11),))
def nests(u):
    return chequers(u)


def gain_for(code, table):
    if code != 105:
        gain = table[code]
    return gain


@td.kernel
def failing(codes: Array[i32], table: Array[f32], out: Array[f32]) -> None:
    for i in range(len(out)):
        code = codes[i]
        assert code != 101, "a message"
        if code == 102:
            raise ValueError("a value")
        if code == 103:
            raise OverflowError("too much")
        if code == 104:
            raise TypeError("a type")
        out[i] = gain_for(code, table)


def _each_failure(loaded, args):
    return [raised(loaded, np.array([0, code], i32), *args[1:]) for code in (*range(100, 106), -1)], args[2]


@saved_for(lambda tier: (np.zeros(2, i32), floats(1, 4), np.zeros(2, f32)), _each_failure)
def failures(codes, table, out):
    failing(codes, table, out)


@td.compute(workgroup_size=(4, 2))
def update(keys: Array[i32], cells: Array2D[i32], sums: Array[f32]) -> None:
    i = td.global_id().x * 2 + td.local_id().y
    key = keys[i]
    td.atomic_add(cells, (0, key % 3), key)
    td.atomic_sub(cells, (1, key % 3), key)
    td.atomic_min(cells, (2, key % 3), key)
    td.atomic_max(cells, (3, key % 3), key)
    td.atomic_and(cells, (4, key % 3), key | 15)
    td.atomic_or(cells, (5, key % 3), key & 21)
    td.atomic_xor(cells, (6, key % 3), key)
    before = td.atomic_exchange(cells, (7, i), key) + td.atomic_load(cells, (8, i))
    td.atomic_compare_exchange(cells, (8, i), before - key if i % 2 else cells[9, i], before)
    td.atomic_add(sums, key % 3, f32(key))


@saved_for(lambda tier: (integers(1, 48), integers(2, 10, 48, low=-2, high=2), np.zeros(3, f32)))
def atomics(keys, cells, sums):
    update.dispatch(6, keys, cells, sums)


@td.compute(workgroup_size=16)
def mirror(x: Array[f32], image: td.Texture) -> None:
    tile = td.shared(f32, 16, zeroed=False)
    lane, i = td.local_id().x, td.global_id().x
    tile[lane] = x[i] + image.load(lane % 4, 1).y + image.sample(vec2(lane / 16, 0.3)).x
    td.barrier()
    x[i] = tile[15 - lane]


def _barriers():
    @td.program
    def barriers(x, sums, image: td.Texture):
        mirror.dispatch(12, x, image)
        kernels.block_sums.dispatch(4, x, sums)

    with td.using(prefer=["webgpu"]):
        return barriers.plan(*_tiles("webgpu"))


def _tiles(tier):
    return floats(1), np.zeros(4, f32), words(2, 4, 4, 4).astype(u8)


_add("barriers", _barriers, _tiles)


@saved_for(lambda tier: (floats(1),))
def in_order(x):
    return kernels.recurrence(x), td.inclusive_scan(x)


@td.fragment
def stripes(pos: vec2, level: i32) -> vec4:
    return vec4((int(pos.x) * level % 256) / 255, 0.0, 1.0, 1.0)


def _captures():
    table, state, ones = floats(2), td.resident(floats(3)), td.full(N, 1.5)
    canvas = td.Canvas(8, 4)
    with td.using(prefer=["webgpu"]):
        # A Scalar that is on the host would be saved as a constant.
        gain = inner(state, ones)

    @td.program
    def captures(x: Array[f32], level: i32):
        saxpy(gain / 100, table, state)
        if level > 0:
            saxpy(0.1, ones, x)
        stripes.draw(canvas, level)
        return inner(state, x)

    return captures.plan(floats(1), 30)


def _twice(loaded, args):
    """A loaded plan keeps what it captured from one call to the next."""
    return loaded(*args), called(loaded, args), list(loaded.canvases)


_add("captures", _captures, lambda tier: (floats(1), 40), _twice)


def _training():
    device = nn.Device("cpu")
    weights = device.tensor(floats(3, 6, 3) / 8, requires_grad=True)
    optimiser = nn.optim.Adam([weights], 0.01)

    @td.program
    def training(x, y):
        optimiser.zero_grad()
        loss = nn.functional.mse_loss((device.tensor(x) @ weights).tanh(), device.tensor(y))
        loss.backward()
        optimiser.step()
        return loss

    return training.plan(*_batch("cpu"))


def _batch(tier):
    return td.resident(floats(1, 10, 6)), td.resident(floats(2, 10, 3))


_add("training", _training, _batch, _twice)
