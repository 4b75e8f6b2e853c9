"""A loop may scatter to some fields, components or columns of an array while it uses the others."""

import numpy as np
import pytest

import treadle as td
from treadle import Array, Array2D, f32, i32, ivec2, vec2, vec4


@td.struct
class Node:
    x: vec2
    f: vec2
    degree: i32
    highest: i32


def graph(nodes, edges):
    """Whole numbers, so that a float sum is exact in any order."""
    rng = np.random.default_rng(edges)
    made = np.zeros(nodes, Node.dtype)
    made["x"], made["f"] = rng.integers(-8, 8, (2, nodes, 2))
    return made, rng.integers(0, nodes, (edges, 2), np.int32)


@td.kernel
def springs(nodes: Array[Node], edges: Array[ivec2]) -> None:
    for e in td.unordered(len(edges)):
        a, b = edges[e]
        pull = nodes[b].x - nodes[a].x
        nodes[a].f += pull
        nodes[b].f -= pull


@td.kernel
def springs_from_copies(nodes: Array[Node], edges: Array[ivec2]) -> None:
    for e in td.unordered(len(edges)):
        a, b = edges[e]
        first, second = nodes[a], nodes[b]
        if a != b:
            nodes[a].f += second.x - first.x
            nodes[b].f -= second.x - first.x


@pytest.mark.parametrize("kernel", [springs, springs_from_copies])
def test_forces_are_scattered_while_positions_are_read(compute_tier, kernel):
    for size in ((5, 9), (300, 100_003)):
        nodes, edges = graph(*size)
        expected, (a, b) = nodes.copy(), edges.T
        np.add.at(expected["f"], a, nodes["x"][b] - nodes["x"][a])
        np.add.at(expected["f"], b, nodes["x"][a] - nodes["x"][b])
        kernel(nodes, edges)
        np.testing.assert_array_equal(nodes, expected)
    assert "atomic scatter into nodes" in kernel.explain()


@pytest.mark.parametrize("over", [range, td.parallel])
def test_each_field_has_its_own_role_and_operator(compute_tier, over):
    @td.kernel
    def survey(nodes: Array[Node], edges: Array[ivec2]) -> None:
        for i in over(len(nodes)):
            a, b = edges[i]
            nodes[a % 50].degree += 1
            nodes[a % 50].highest = max(nodes[a % 50].highest, int(nodes[b].x.y) - 3)
            nodes[i].f += nodes[b].x

    nodes, edges = graph(100_003, 100_003)
    expected, (a, b) = nodes.copy(), edges.T
    np.add.at(expected["degree"], a % 50, 1)
    np.maximum.at(expected["highest"], a % 50, nodes["x"][b, 1].astype(np.int32) - 3)
    expected["f"] += nodes["x"][b]
    survey(nodes, edges)
    np.testing.assert_array_equal(nodes, expected)


def test_components_and_columns(compute_tier):
    @td.kernel
    def spread(v: Array[vec4], m: Array2D[i32], edges: Array[ivec2]) -> None:
        for e in td.unordered(len(edges)):
            a, b = edges[e]
            v[a].zw += v[b].yx
            for column in range(2):
                m[a, column] += m[b, column + 2]

    _, edges = graph(40, 5000)
    m, (a, b) = np.arange(160, dtype=np.int32).reshape(40, 4), edges.T
    v = m.astype(np.float32)
    expected = [v.copy(), m.copy()]
    np.add.at(expected[0][:, 2:], a, v[b, 1::-1])
    np.add.at(expected[1][:, :2], a, m[b, 2:])
    spread(v, m, edges)
    np.testing.assert_equal([v, m], expected)


@pytest.mark.parametrize("read", [lambda node, _: node.f.y, lambda node, c: node.f[c]])
def test_reading_what_is_scattered_to_is_still_a_race(read):
    @td.kernel
    def feedback(nodes: Array[Node], edges: Array[ivec2], out: Array[f32]) -> None:
        for e in td.unordered(len(edges)):
            a, b = edges[e]
            out[e] = read(nodes[b], a % 2)
            nodes[a].f.y += 1.0

    with pytest.raises(td.RaceError, match=r"nodes\[a\]\.f\.y") as raised:
        feedback(*graph(5, 9), np.zeros(9, np.float32))
    assert "td.unordered" not in raised.value.remedy
