"""Programs and fuse scopes. `saved.py` saves these programs too."""

import dataclasses
from typing import NamedTuple

import numpy as np

import treadle as td
from tests.released.making import Cases, N, floats, integers
from treadle import Array, Array2D, f32, f64, i32, u32, vec2, vec4

cases = Cases()
PROGRAMS = {}
"""Each program, with a function of the tier that makes its arguments."""


def with_arguments(make):
    def add(function):
        program = td.program(function)
        PROGRAMS[function.__name__] = program, make
        cases[function.__name__] = lambda tier: called(program, make(tier))
        return program

    return add


def called(program, args):
    return {"result": program(*args), "arguments": [each for each in args if _may_be_written(each)]}


def _may_be_written(argument):
    return isinstance(argument, (np.ndarray, td.Resident, td.Canvas, td.Atomics, td.Workspace))


@td.kernel
def saxpy(a: f32, x: Array[f32], y: Array[f32]) -> None:
    for i in range(len(y)):
        y[i] = a * x[i] + y[i]


@td.kernel
def inner(x: Array[f32], y: Array[f32]) -> f32:
    total = 0.0
    for i in range(len(x)):
        total += x[i] * y[i]
    return total


@td.kernel
def smooth(u: Array[f32], v: Array[f32], rate: float) -> None:
    for i in range(len(u)):
        v[i] = rate * (u[i - 1] + u[i] + u[(i + 1) % len(u)])


@cases
def a_fuse_scope(tier):
    x, out = td.resident(floats(1)), td.resident(floats(2))
    with td.fuse() as scope:
        scratch = scope.scratch(N, f32)
        saxpy(0.1, x, scratch)
        saxpy(inner(scratch, x) / 7, scratch, out)
    return out


@with_arguments(lambda tier: (floats(1), 0.1, 3))
def straight(x: Array[f32], dt: float, times: int):
    y = td.zeros_like(x)
    for k in range(times):
        smooth(x, y, dt * 3 + 0.01 * k)
        saxpy(1 / 3, y, x)
    return y


@with_arguments(lambda tier: (floats(1), 2.0))
def relax(x: Array[f32], limit: f32):
    u, v = td.copy(x), td.zeros_like(x)
    size, steps, weight = inner(x, u), 0, 1.0
    for k in td.loop(lambda: size > limit, max_iterations=30, min_iterations=2, name="relax"):
        smooth(u, v, 0.3)
        u, v = v, u
        size = inner(u, x)
        if k == 2:
            continue
        steps += 1
        weight = weight * 0.9 + 0.1 * k
        if steps > 10 and size < 1e6:
            break
    if size > 0.0:
        saxpy(weight, u, x)
    else:
        saxpy(-1.0, u, x)
    assert steps > 0, "it took no step"
    return u, size, steps, weight


@td.program
def tally(x: Array[f32]):
    slot = td.arena().allocate("sum", f32)
    saxpy(0.1, td.full(1, 2.0, f32), td.arena().view(slot))
    slot.assign(slot + inner(x, td.copy(x)))
    return slot / 3.0


@with_arguments(lambda tier: (td.resident(floats(1)),))
def nested_loops(x: Array[f32]):
    y = td.zeros_like(x)
    for i in td.loop(max_iterations=3, lowering="unroll"):
        for _ in td.loop(lambda: inner(y, x) < 900.0 * (i + 1), max_iterations=4, lowering="dynamic"):
            saxpy(0.3, x, y)
    return y, tally(y)


@dataclasses.dataclass
class Pair:
    left: object
    right: object


class Answer(NamedTuple):
    dot: object
    more: object


class Box:
    def __init__(self, array):
        self.array = array

    def __treadle_parts__(self):
        return (self.array,)

    def __treadle_rebuild__(self, parts):
        return Box(*parts)


def _containers(tier):
    options = {"gain": 0.7, "times": 2, "on": True, "label": "a", 3: None, "tilt": np.float32(0.1)}
    return Pair(floats(1), floats(2)), options, Answer(floats(3), [Box(floats(4))]), saxpy, floats(5)


@with_arguments(_containers)
def containers(pair, options, /, answer, kernel, *rest, scale: f32 = 2.5, **more):
    for array in (answer.dot, answer.more[0].array, *rest):
        kernel(scale * options["gain"] * options["times"] + options["tilt"], array, pair.right)
    return {"answer": Answer(inner(pair.left, pair.right), [None, 1.5, "text"]), 7: Pair(pair.right, True)}


@with_arguments(lambda tier: (floats(1, 3000), integers(2, 3000, low=0, high=9)))
def operations(x: Array[f32], keys: Array[i32]):
    kept = td.compact(td.inclusive_scan(x), lambda value: value > 0.0)
    return kept, kept.count, td.argmax(x), td.histogram(keys, 9)


@with_arguments(lambda tier: (floats(1, 3000, dtype=f64), 0.1))
def wide_operations(x: Array[f64], scale: f64):
    return td.inclusive_scan(x), td.sum(x) * scale + 1e-300


@td.kernel
def pick(x: Array[f32], picked: td.AppendList[u32], space: td.Workspace[i32], cursor: td.Counter) -> None:
    picked.reset()
    cursor.reset()
    for i in td.unordered(len(x)):
        if x[i] > 0.0:
            picked.append(u32(i))
        slot = space.claim(cursor)
        if slot.valid:
            space.store(slot, 7)


@td.kernel
def count_up(values: Array[u32], n: td.Count, bins: td.Atomics[i32]) -> None:
    for value in values:
        bins.add(i32(value % 4), n)


def _resources(tier):
    space, earlier = td.workspace(i32, 8), td.append_list(u32, 5)
    return floats(1), td.append_list(u32, N), td.atomics(i32, 4), space, td.counter(space), earlier.count


@with_arguments(_resources)
def resources(x: Array[f32], picked, bins, space, cursor, count):
    pick(x, picked, space, cursor)
    count_up(picked, cursor.count, bins)
    return picked.count + count, cursor.overflowed


# Rasterisation and blending may differ between devices. These draws cover whole pixels with colours that a
# byte holds exactly, so every device must give the same picture.


@td.vertex
def place(corner: vec2, instance: i32, centres: Array[vec2]) -> tuple[vec4, vec2]:
    return vec4(centres[instance] + 0.25 * corner, 0.0, 1.0), vec2(instance + 1, instance % 2)


@td.fragment
def tint(varying: vec2) -> vec4:
    return vec4(round(varying.x) * 20 / 255, 51 / 255, 0.0, round(varying.y))


@td.fragment
def shade(pos: vec2, field: Array2D[i32]) -> vec4:
    return vec4(field[int(pos.y), int(pos.x)] / 255, 0.0, int(pos.x) / 255, 1.0)


def _scene(tier):
    corners = np.array([[-1, -1], [1, -1], [-1, 1], [1, 1]], f32)
    meshes = td.Mesh(corners * 2, [0, 1, 2, 1, 2, 3]), td.Mesh(corners[[0, 1, 2, 1, 2, 3]] / 2)
    centres = np.array([[-0.5, -0.5], [0.25, 0.5], [0.5, -0.25]], f32)
    tier = tier.replace("cuda", "webgpu")
    canvases = td.Canvas(16, 16, tier), td.Canvas(16, 16, tier)
    return *canvases, *meshes, integers(1, 16, 16, low=0, high=100), centres


@with_arguments(_scene)
def picture(canvas, plain, indexed, listed, field: Array2D[i32], centres: Array[vec2]):
    plain.clear((0.0, 0.2, 1.0))
    shade.draw(canvas, field)
    td.draw(plain, place, tint, indexed, instances=3, args={"centres": centres})
    td.draw(canvas, place, tint, instances=3, blend="add", args={"centres": centres})
    td.draw(canvas, place, tint, listed, instances=2, blend="alpha", args={"centres": centres})
