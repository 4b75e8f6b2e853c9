"""One Resident may be passed for several parameters, as long as the call writes none of them."""

import numpy as np
import pytest

import treadle as td
from treadle import Array, Array2D, f32, i32, vec2, vec4

VALUES = np.arange(1200, dtype=np.float32) % 7


@td.kernel
def dot(x: Array[f32], y: Array[f32]) -> f32:
    total = 0.0
    for i in range(len(x)):
        total += x[i] * y[i]
    return total


@td.kernel
def multiply(x: Array[f32], y: Array[f32], out: Array[f32]) -> None:
    for i in range(len(out)):
        out[i] = x[i] * y[len(y) - 1 - i]


@td.kernel
def mix_views(flat: Array[f32], rows: Array2D[f32], quads: Array[vec4], out: Array[f32]) -> None:
    for i in range(len(out)):
        out[i] = flat[i] + 10 * rows[i, 1] + 100 * quads[i].w


@td.kernel
def double(x: Array[f32], out: Array[f32]) -> None:
    for i in range(len(out)):
        out[i] = 2 * x[i]


def mixed(values):
    return values[: len(values) // 4] + 10 * values[1::4] + 100 * values[3::4]


def test_the_product_of_a_resident_with_itself(compute_tier):
    r, other = td.resident(VALUES), td.full(len(VALUES), 2.0, f32)
    for _ in range(3):
        assert dot(r, r).read() == VALUES @ VALUES
        assert dot(r, other).read() == 2 * VALUES.sum()


def test_a_repeated_call_takes_it_and_still_refuses_to_write_it(tier):
    r, out = td.resident(VALUES), td.zeros(len(VALUES))
    for _ in range(3):
        multiply(r, r, out)
        np.testing.assert_array_equal(out.read(), VALUES * VALUES[::-1])
    for arguments in ((r, out, out), (out, r, out), (r, r, r.reshape(2, -1).ravel())):
        with pytest.raises(TypeError, match=r"same Resident.*writes `out`.*td\.copy"):
            multiply(*arguments)
    np.testing.assert_array_equal(r.read(), VALUES)


def test_views_may_differ_in_shape_and_element(tier):
    r, out = td.resident(VALUES), td.zeros(300)
    for _ in range(2):
        mix_views(r, r.reshape(-1, 4), r.reshape(-1, 4), out)
        np.testing.assert_array_equal(out.read(), mixed(VALUES))


def steps(source, r, products, out):
    double(source, r)
    multiply(r, r, products)
    mix_views(r, r.reshape(-1, 4), r.reshape(-1, 4), out)
    double(products, r)
    return dot(r, r)


def assert_steps(run):
    source, r, products, out = td.resident(VALUES / 2), td.zeros(1200), td.zeros(1200), td.zeros(300)
    for _ in range(2):
        total = run(source, r, products, out)
        np.testing.assert_array_equal(products.read(), VALUES * VALUES[::-1])
        np.testing.assert_array_equal(out.read(), mixed(VALUES))
        assert total.read() == ((2 * VALUES * VALUES[::-1]) ** 2).sum()


def test_in_a_fuse_scope(compute_tier):
    def fused(*arguments):
        with td.fuse():
            return steps(*arguments)

    assert_steps(fused)
    r = td.resident(VALUES)
    with td.fuse() as scope:
        doubled = scope.scratch(len(VALUES), f32)
        double(r, doubled)
        total = dot(doubled, doubled)
    assert total.read() == 4 * VALUES @ VALUES and len(scope.report.groups) == 1
    with pytest.raises(TypeError, match="same Resident"), td.fuse():
        double(r, r)


def test_in_a_program_and_a_saved_plan(compute_tier, tmp_path):
    program = td.program(steps)
    assert_steps(program)
    program.plan(*(td.zeros(n) for n in (1200, 1200, 1200, 300))).save(tmp_path / "steps.trdl")
    assert_steps(td.load(tmp_path / "steps.trdl"))


def test_a_program_is_given_one_array_twice(compute_tier):
    @td.program
    def product(x, y):
        return dot(x, y)

    @td.program
    def overwrite(x, y):
        double(x, y)

    r = td.resident(VALUES)
    assert product(r, r).read() == product(VALUES, VALUES) == VALUES @ VALUES
    with pytest.raises(TypeError, match="same Resident"):
        overwrite(r, r)


def test_code_outside_loops_reads_two_views(compute_tier):
    @td.kernel
    def corners(flat: Array[f32], rows: Array2D[f32], k: i32) -> f32:
        total = 0.0
        if flat[k] > 0:
            total = flat[k + 1] + 10 * rows[k, 1]
        return total

    def run(r):
        return corners(r, r.reshape(-1, 4), 1)

    for call in (run, td.program(run)):
        assert call(td.resident(VALUES)).read() == VALUES[2] + 10 * VALUES[5]


def test_in_an_entry(compute_tier):
    @td.compute(workgroup_size=64)
    def both(x: Array[f32], y: Array[f32], out: Array[f32]) -> None:
        i = td.global_id().x
        if i < len(out):
            out[i] = x[i] * y[i]

    r, out = td.resident(VALUES), td.zeros(len(VALUES))
    for _ in range(3):
        both.dispatch(19, r, r, out)
        np.testing.assert_array_equal(out.read(), VALUES * VALUES)
    with pytest.raises(TypeError, match="same Resident"):
        both.dispatch(19, r, out, out)


def test_atomics_that_are_only_loaded(compute_tier):
    def body(bins: td.Atomics[i32], plain: Array[i32], out: Array[i32]) -> None:
        for i in range(len(out)):
            out[i] = bins.load(i) + plain[3 - i]

    bins = td.atomics(i32, 4)
    bins.clear(3)
    td.kernel(body)(bins, bins, out := td.zeros(4, i32))
    assert out.read().tolist() == [6] * 4
    td.compute(workgroup_size=1)(body).dispatch(1, bins, bins, out := td.zeros(4, i32))
    assert out.read().tolist() == [6] * 4


def test_a_list_that_is_only_read(compute_tier):
    kept = td.compact(td.resident(VALUES), lambda value: value > 3)
    for _ in range(3):
        assert dot(kept, kept).read() == (VALUES[VALUES > 3] ** 2).sum()


def test_in_a_draw(canvas_on):
    @td.fragment
    def shade(pos: vec2, red: Array[f32], green: Array2D[f32]) -> vec4:
        return vec4(red[int(pos.x)], green[1, int(pos.x)], 0.0, 1.0)

    r, canvas = td.resident(np.float32([0, 1, 1, 0])), canvas_on(2, 1)
    for _ in range(2):
        shade.draw(canvas, r, r.reshape(2, 2))
        assert canvas.read()[0, :, :2].tolist() == [[0, 255], [255, 0]]
