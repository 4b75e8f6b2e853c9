"""Programs that between them use every kind of record in a `.trdl` file, each with a maker of arguments."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

import treadle as td
from tests.samples import inner, saxpy
from treadle import Array, Array2D, f32, i32, u32, vec2, vec4

N = 48


def floats(seed, *shape):
    return np.random.default_rng(seed).uniform(-1, 1, shape or N).astype(np.float32)


@td.kernel
def smooth(u: Array[f32], v: Array[f32]) -> None:
    for i in range(len(u)):
        v[i] = 0.25 * (u[i - 1] + u[(i + 1) % len(u)])


@td.kernel
def look_up(table: Array[f32], index: Array[i32], out: Array[f32]) -> None:
    for i in range(len(out)):
        out[i] = table[index[i]]


@td.program
def relax(x: Array[f32], limit: f32, gain: f32 = 0.5):
    u, v = td.copy(x), td.zeros_like(x)
    size, steps = inner(u, x), 0
    for _ in td.loop(lambda: size > limit, max_iterations=20, name="relax"):
        smooth(u, v)
        u, v = v, u
        size = inner(u, x)
        steps += 1
        if steps == 2:
            continue
        if steps > 10:
            break
    if size > 0.0:
        saxpy(gain, u, x)
    return u, size, steps


@td.struct
class Body:
    position: vec2
    mass: f32
    kind: i32


@td.kernel
def nudge(bodies: Array[Body], model: Body, turn: td.mat2, stride: i32) -> vec2:
    centre = vec2(0.0)
    for i in range(0, len(bodies), stride):
        near = td.local(f32, 20)
        k = 0
        while True:
            near[k] = math.sin(bodies[i].mass * k)
            k += 1
            if k > bodies[i].kind:
                break
        if k == 2:
            continue
        assert k < 20
        bodies[i].position[k % 2] += near[k // 2] * model.mass
        centre += turn @ bodies[i].position
    return centre


@td.program
def structs(bodies: Array[Body], model: Body, turn: td.mat2, stride: i32):
    return nudge(bodies, model, turn, stride), bodies[3]


def some_bodies(seed):
    bodies = np.zeros(N, Body.dtype)
    bodies["position"], bodies["mass"], bodies["kind"] = floats(seed, N, 2), floats(seed), np.arange(N) % 7
    return bodies, Body(vec2(1.0, 2.0), 0.5 + seed, 1), td.mat2(0.0, 1.0, -1.0, seed), 1 + seed


@td.kernel
def pick(x: Array[f32], picked: td.AppendList[u32], bins: td.Atomics[i32]) -> None:
    picked.reset()
    for i in td.unordered(len(x)):
        if x[i] > 0.0:
            picked.append(u32(i))
            bins.add(i % 4, 1)


@td.kernel
def total_of(values: Array[u32]) -> u32:
    total = u32(0)
    for i in range(len(values)):
        total += values[i]
    return total


@td.kernel
def claim_all(space: td.Workspace[i32], cursor: td.Counter) -> None:
    for _ in td.unordered(N):
        slot = space.claim(cursor)
        if slot.valid:
            space.store(slot, 7)


@td.program
def resources(x: Array[f32], bins, space, cursor):
    picked = td.append_list(u32, N)
    pick(x, picked, bins)
    cursor.reset()
    claim_all(space, cursor)
    return total_of(picked), picked.count, cursor.overflowed


def some_resources(seed):
    space = td.workspace(i32, 8)
    return td.resident(floats(seed)), td.atomics(i32, 4), space, td.counter(space)


@td.compute(workgroup_size=16)
def mirror(x: Array[f32], out: Array[f32]):
    tile = td.shared(f32, 16)
    lane, i = td.local_id().x, td.global_id().x
    tile[lane] = x[i]
    td.barrier()
    out[i] = tile[15 - lane]


@td.compute(workgroup_size=(4, 2))
def tally(x: Array[f32], seen: Array[i32]):
    i = td.global_id().x
    if i < len(x) and x[i] > 0.0:
        td.atomic_add(seen, td.local_id().y, 1)


@td.program
def entry(x: Array[f32]):
    seen = td.zeros(2, i32)
    tally.dispatch(N // 4, x, seen)
    return seen


@td.program
def mirrored(x: Array[f32]):
    out = td.zeros_like(x)
    mirror.dispatch(N // 16, x, out)
    return out


@td.program
def operations(x: Array[f32]):
    return td.compact(x, lambda value: value > 0.0), td.argmax(x)


@td.program
def halved(x: Array[f32]):
    slot = td.arena().allocate("sum", f32)
    saxpy(1.0, td.full(1, 2.0, f32), td.arena().view(slot))
    slot.assign(slot + inner(x, td.copy(x)))
    return slot / 2.0


@dataclasses.dataclass
class Pair:
    left: object
    right: object
    label: str = "pair"


class Answer(NamedTuple):
    dot: object
    more: object


@td.program
def nested(pair, options, *rest, scale: f32 = 2.0):
    saxpy(scale * options["gain"], rest[0], pair.right)
    return {
        "answer": Answer(inner(pair.left, pair.right), [halved(pair.left), None]),
        7: Pair(pair.left, 1.5),
    }


@td.vertex
def place(corner: vec2, instance: i32, centres: Array[vec2]) -> tuple[vec4, f32]:
    at = centres[instance] + 0.25 * corner
    return vec4(at.x, at.y, 0.0, 1.0), 0.25 * instance


@td.fragment
def tint(level: f32) -> vec4:
    return vec4(level, 0.5, 0.0, 1.0)


@td.fragment
def shade(pos: vec2, field: Array2D[f32], gain: f32) -> vec4:
    return vec4(gain * field[int(pos.y), int(pos.x)], 0.0, 0.0, 1.0)


@td.program
def picture(canvas, mesh, field: Array2D[f32], centres: Array[vec2], gain: f32):
    canvas.clear((0.0, 0.0, 1.0))
    if gain > 0.75:
        shade.draw(canvas, field, gain)
    td.draw(canvas, place, tint, mesh, instances=len(centres), args={"centres": centres})
    td.draw(canvas, place, tint, instances=1, blend="add", args={"centres": centres})


def some_scene(seed):
    mesh = td.Mesh(floats(seed, 4, 2), [0, 1, 2, 1, 2, 3])
    return td.Canvas(16, 12), mesh, floats(seed, 12, 16), floats(seed, 3, 2), 0.5 + seed / 2


WEIGHTS = floats(99)


@td.program
def weighed(x: Array[f32], index: Array[i32]):
    out = td.zeros_like(x)
    look_up(WEIGHTS, index, out)
    saxpy(-2.0, x, out)
    return out


CORPUS = {
    "relax": (relax, lambda seed: (floats(seed), 0.01)),
    "structs": (structs, some_bodies),
    "resources": (resources, some_resources),
    "entry": (entry, lambda seed: (floats(seed),)),
    "operations": (operations, lambda seed: (floats(seed),)),
    "nested": (nested, lambda seed: (Pair(floats(seed), floats(seed + 5)), {"gain": 3}, floats(7))),
    "picture": (picture, some_scene),
    "weighed": (weighed, lambda seed: (floats(seed), np.arange(N, dtype=np.int32)[::-1] - seed)),
}


def contents(value):
    """What a result or an argument holds, in a form that `==` compares bit for bit."""
    if hasattr(value, "read"):
        return contents(value.read())
    if isinstance(value, (np.ndarray, np.generic)) or hasattr(value, "__treadle_type__"):
        array = np.asarray(value)
        return array.dtype.str, array.shape, array.tobytes()
    if dataclasses.is_dataclass(value):
        return contents(vars(value))
    if isinstance(value, dict):
        return {key: contents(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return getattr(value, "_fields", type(value)), [contents(item) for item in value]
    return None if isinstance(value, td.Mesh) else value
