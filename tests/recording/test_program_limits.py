"""Programs that rebind many arrays, take many counts or fill the arena give what their Python gives."""

import numpy as np
import pytest

import treadle as td
from tests.recording.test_programs import both, total_of
from treadle import Array, Array2D, f32, i32, vec2, vec4


@td.kernel
def transpose(a: Array2D[f32], out: Array2D[f32]) -> None:
    for i, j in td.grid(*out.shape):
        out[i, j] += a[j, i] + 1


@td.kernel
def exchange(a: Array2D[f32], b: Array[f32], c: Array2D[f32]) -> None:
    for i in range(len(a)):
        for j in range(a.shape[1]):
            a[i, j] += 2 * c[j, i]
    for i in range(len(b)):
        b[i] -= a[i // a.shape[1], 0]


def rebinds(a, b, c, d, e, loop, transpose, exchange):
    for i in loop:
        if i % 2:
            a, b = b, a
        if i % 3 == 1:
            a, b, c, d, e = b, c, d, e, a
        transpose(a.reshape((2, 3)), b.reshape((3, 2)))
    exchange(c.reshape((3, 2)), d, e.reshape((2, 3)))
    return a, b, c, d, e


def test_many_rebound_arrays_with_different_shapes(compute_tier):
    arrays = list(np.arange(30, dtype=f32).reshape(5, 6))
    given = [td.resident(each) for each in arrays]
    found = td.program(rebinds)(*given, td.loop(max_iterations=9), transpose, exchange)
    expected = rebinds(*arrays, range(9), transpose.py_func, exchange.py_func)
    assert np.array_equal([each.read() for each in (*found, *given)], [*expected, *arrays])


def test_one_of_many_rebound_arrays_is_not_passed_twice(cpu):
    @td.program
    def program(a, b, c, d, e):
        for i in td.loop(max_iterations=9):
            if i % 2:
                a, b = b, a
            if i % 3 == 1:
                a, b, c, d, e = b, c, d, e, a
            if i == 5:
                a = b
            transpose(a.reshape((2, 3)), b.reshape((3, 2)))

    with pytest.raises(TypeError, match="passed twice"):
        program(*np.zeros((5, 6), f32))


def test_a_draw_of_the_arena_is_refused_at_its_line(cpu):
    @td.fragment
    def shade(centre: vec2, level: Array[f32]) -> vec4:
        return vec4(level[0], 0.0, 0.0, 1.0)

    @td.program
    def program(canvas):
        shade.draw(canvas, td.arena().view(td.arena().allocate("level", f32)))

    with pytest.raises(td.CompileError, match="view of the arena") as caught:
        program(td.Canvas(2, 2, "cpu"))
    assert "shade.draw" in caught.value.span.source


def test_a_full_arena_and_a_reduction(tier):
    @td.program
    def program(x):
        slots = [td.arena().allocate(str(k), f32) for k in range(4096)]
        slots[-1].assign(2.0)
        slots[0].assign(total_of(x))
        return slots[0] * slots[-1] + slots[1] + total_of(x)

    assert both(program, np.arange(5, dtype=f32)) == 30


C = td.Count


@td.kernel
def weighs(a: C, b: C, c: C, d: C, e: C, f: C, g: C, h: C, out: Array[i32]) -> None:
    for i in range(len(out)):
        out[i] += i + a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g + 8 * h


@td.kernel
def bounds_a_loop(a: C, b: C, c: C, d: C, e: C, f: C, g: C, h: C, out: Array[i32]) -> i32:
    total = 0
    for i in range(a + b + c + d + e + f + g + h):
        total += out[i] * h
    return total


@td.kernel
def computes_once(a: C, b: C, c: C, d: C, e: C, f: C, g: C, h: C, out: Array[i32]) -> i32:
    if a < b:
        out[0] = a + b + c + d + e + f + g + h
    return a * b * c * d * e * f * g * h


@pytest.mark.parametrize("kernel", [weighs, bounds_a_loop, computes_once])
def test_eight_counts_need_no_eight_bindings(compute_tier, kernel):
    def text(counts, out, loop, kernel):
        for _ in loop:
            result = kernel(*counts, out)
        return result

    counts = [td.compact(td.arange(8), td.resident(np.arange(8) <= k)).count for k in range(8)]
    expected = np.arange(40, dtype=np.int32)
    result = text(range(1, 9), expected, range(2), kernel.py_func)
    for run, loop in [
        (td.program(text), td.loop(max_iterations=2)),
        (td.program(text), range(2)),
        (text, range(2)),
    ]:
        with td.using(limits={"storage_buffers": 8}):
            found = run(counts, out := td.arange(40), loop, kernel)
        assert (found if found is None else found.read(), out.read().tolist()) == (result, expected.tolist())
