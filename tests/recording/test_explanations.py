"""What a plan says of its resources, draws and loops, before it is saved and after it is loaded."""

import numpy as np
import pytest

import treadle as td
from treadle import Array, f32, i32, vec2, vec4


@td.kernel
def spread(
    table: td.Workspace[f32],
    own: td.Workspace[f32],
    hits: td.Atomics[i32],
    kept: td.AppendList[f32],
    pool: td.Workspace[f32],
    free: td.Counter,
) -> None:
    for i in td.unordered(len(own)):
        own[i] += table[i // 2]
        hits.add(i % 2, 1)
        kept.append(1.0)
        slot = pool.claim(free)
        if slot.valid:
            pool.store(slot, 2.0)


@td.kernel
def binned(x: Array[f32], bins: Array[f32]) -> None:
    for i in td.parallel(len(x)):
        bins[i % 2] += x[i]


@td.vertex
def place(at: vec2, instance: i32, offsets: Array[vec2]) -> tuple[vec4, f32]:
    moved = at + offsets[instance]
    return vec4(moved.x, moved.y, 0.0, 1.0), 1.0


@td.fragment
def shade(level: f32, tints: Array[f32]) -> vec4:
    return vec4(level * tints[0])


@td.program
def scene(table, own, hits, kept, pool, free, bins, canvas, offsets, mesh, rounds: i32):
    for _ in td.loop(lambda: bins[0] < 5, max_iterations=9, min_iterations=2, lowering="unroll", name="fill"):
        spread(table, own, hits, kept, pool, free)
    for _ in td.loop(lambda: rounds > 0, max_iterations=3, name="fill"):
        binned(own, bins)
    for _ in td.loop(max_iterations=2):
        pass
    canvas.clear()
    td.draw(canvas, place, shade, mesh, 2, "add", {"offsets": offsets, "tints": bins}, depth=True)


@pytest.fixture(scope="module", params=["recorded", "loaded"])
def plan(request, tmp_path_factory):
    table, own, pool = (td.workspace(f32, 8) for _ in range(3))
    resources = table, own, td.atomics(i32, 2), td.append_list(f32, 8), pool, td.counter(pool)
    mesh = td.Mesh(np.float32([[0, 0], [1, 0], [0, 1]]), np.int32([0, 1, 2]))
    with td.using(prefer=["cpu"]):
        made = scene.plan(*resources, td.zeros(2), td.Canvas(4, 4), td.zeros(2, vec2), mesh, 1)
        if request.param == "loaded":
            made.save(path := tmp_path_factory.mktemp("plan") / "scene.trdl")
            made = td.load(path)
        yield made


def test_each_resource_and_each_array_of_a_draw_has_its_role(plan):
    text = plan.explain()
    section = text.split("Roles of arrays and resources\n")[1].split("\n  Subpasses")[0]
    roles = dict(line.strip().split(": ") for line in section.splitlines())
    draw = "draw place + shade"
    assert roles == {
        "table": "gathered in spread",
        "own": "owned in spread; gathered in binned (as x)",
        "hits": "atomic in spread",
        "kept": "appended in spread",
        "kept.count": "atomic in spread",
        "pool": "slots in spread",
        "free.count": "atomic in spread",
        "bins": f"scattered in binned; gathered by the fragment function in {draw}",
        "canvas": f"cleared in clear; blended target with a depth test in {draw}",
        "offsets": f"gathered by the vertex function in {draw}",
        "mesh[0]": f"positions in {draw}",
        "mesh[1]": f"indices in {draw}",
    }
    assert f"{draw}: writes canvas, reads mesh[0], reads mesh[1], reads offsets, reads bins" in text


def test_a_loop_shows_its_bounds_and_lowering_and_names_its_predicate(plan):
    loops = [node for node in plan.nodes if node.kind == "loop"]
    assert loops[0]._fields == ("kind", "name", "children", "predicate", "otherwise", "max_iterations")
    assert [(x.min_iterations, x.max_iterations, x.lowering, x.predicate.id) for x in loops] == [
        (2, 9, "unroll", "fill"),
        (0, 3, "auto", "fill#2"),
        (0, 2, "auto", "p2"),
    ]
    assert [each.predicate.source for each in loops[:2]] == ["device", "host"]
    assert (
        "loop fill: while bins[0] < 5 [fill, device], at least 2 and at most 9 times, lowering unroll"
        in plan.tree()
    )


def test_arrays_that_a_loop_swaps_show_the_roles_of_both_turns():
    @td.kernel
    def step(a: td.Array[td.f32], b: td.Array[td.f32]) -> None:
        for i in range(len(a)):
            b[i] = a[i - 1] + 1

    @td.program
    def swapping(u, v):
        for _ in td.loop(max_iterations=4):
            step(u, v)
            u, v = v, u

    assert (
        "u: gathered in step (as a); owned in step (as b)"
        in swapping.plan(td.zeros(2), td.zeros(2)).explain()
    )
