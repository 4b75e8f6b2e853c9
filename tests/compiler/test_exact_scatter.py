"""An exact scatter gives each number the exact sum of its old value and its terms, rounded once."""

from collections import defaultdict
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import treadle as td
from tests.exact_sums import exact_scatter, same_bits
from treadle import Array, f32, f64, i32, vec2
from treadle.runtime import zeroed

FLOATS = [np.float32, np.float64]


@td.kernel
def scatter(out, keys: Array[i32], terms):
    for i in td.parallel(len(keys)):
        out[keys[i]] += terms[i]


@td.kernel
def scatter_rows(out, keys: Array[i32], terms, starts: Array[i32]):
    """Nothing bounds the number of terms beforehand."""
    for row in td.parallel(len(starts) - 1):
        i = starts[row]
        while i < starts[row + 1]:
            out[keys[i]] -= -terms[i]
            i += 1


def in_rows(out, keys, terms):
    scatter_rows(out, keys, terms, np.int32([*range(0, len(keys), 5), len(keys)]))


def any_bits(rng, dtype, count):
    made = rng.integers(0, 256, count * np.dtype(dtype).itemsize, np.uint8).view(dtype)
    return np.where(np.isfinite(made), made, dtype(1))


def check(run, old, keys, terms):
    keys, out = np.asarray(keys, np.int32), old.copy()
    run(out, keys, terms)
    same_bits(out, exact_scatter(old, keys, terms))


@pytest.mark.parametrize("run", [scatter, in_rows])
@pytest.mark.parametrize("dtype", FLOATS)
def test_terms_of_every_size_cancel_exactly(run, dtype, compute_tier):
    rng = np.random.default_rng(1)
    large, small = any_bits(rng, dtype, 1500), rng.standard_normal(1000).astype(dtype)
    keys = rng.integers(0, 300, 1500)
    order = rng.permutation(4000)
    old = np.where(rng.random(310) < 0.5, any_bits(rng, dtype, 310), dtype(0))
    check(run, old, np.r_[keys, keys, rng.integers(0, 300, 1000)][order], np.r_[large, -large, small][order])
    check(run, old, keys, large)


@pytest.mark.parametrize("run", [scatter, in_rows])
@pytest.mark.parametrize("dtype", FLOATS)
def test_ties_subnormals_overflow_and_signs(run, dtype, compute_tier):
    info = np.finfo(dtype)
    half, tiny, top, inf = info.eps / 2, info.smallest_subnormal, info.max, np.inf
    beyond = dtype(2.0 ** (info.maxexp - info.nmant - 2))
    cases = [
        *([1, half], [1, half, tiny], [1, half, -tiny], [1 + info.eps, half], [1, -half / 2, -tiny]),
        *([tiny, tiny], [info.tiny, -tiny], [0, tiny, -tiny], [top, top, -top], [top, top], [top, beyond]),
        *([top, beyond, -tiny], [0.0, -0.0], [-0.0, -0.0, -0.0], [-0.0, 0.0], [-0.0, 1, -1], [-0.0], [1, -1]),
        *([1, inf], [inf, -inf], [1, inf, -inf], [inf, 1, inf], [1, np.nan], [np.nan, 1], [inf, top, top]),
    ]
    cases += [[-x for x in case] for case in cases]
    old = np.array([case[0] for case in cases], dtype)
    keys = [at for at, case in enumerate(cases) for _ in case[1:]]
    check(run, old, keys, np.array([x for case in cases for x in case[1:]], dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_position_of_a_tie_rounds_to_even(dtype, compute_tier):
    rng, info = np.random.default_rng(2), np.finfo(dtype)
    old = np.ldexp(1 + rng.random(2000), rng.integers(info.minexp, info.maxexp - 1, 2000)).astype(dtype)
    nudges = np.ldexp(np.spacing(old), -rng.integers(2, 200, 2000)) * rng.integers(-1, 2, 2000)
    terms = np.r_[np.spacing(old) / 2 * rng.choice([-1, 1], 2000), nudges].astype(dtype)
    check(scatter, old, np.tile(np.arange(2000), 2), terms)


def test_a_number_with_no_terms_keeps_its_bits(compute_tier):
    old = np.uint32([0x7FA00001, 0xFFC12345, 0x80000000, 1, 0]).view(np.float32)
    out = old.copy()
    scatter(out, np.int32([4, 4]), np.float32([1, np.inf]))
    assert_array_equal(out.view(np.uint32)[:4], old.view(np.uint32)[:4])


def test_more_terms_on_one_number_than_a_word_has_room_for(compute_tier):
    @td.kernel
    def heap(out: Array[f32], term: f32, n: int):
        for i in td.parallel(n):
            for _ in range(5):
                out[i % 2 * 0] += term

    term, out = np.nextafter(np.float32(4), np.float32(0)), np.zeros(2, np.float32)
    heap(out, term, 7_000_000)
    assert out[0] == np.float32(Fraction(float(term)) * 35_000_000)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("numbers", "count"), [(3, 100_000), (200_000, 300), (0, 0), (5, 0)])
def test_crowded_sparse_and_empty_scatters_leave_nothing_behind(dtype, numbers, count, compute_tier):
    rng = np.random.default_rng(3)
    for _ in range(2):
        old = np.where(rng.random(numbers) < 0.5, rng.standard_normal(numbers), -0.0).astype(dtype)
        terms = (rng.standard_normal(count) * 10.0 ** rng.integers(-9, 9, count)).astype(dtype)
        terms[::7] = 0
        check(scatter, old, rng.integers(0, max(min(numbers, 200), 1), count) * max(numbers // 200, 1), terms)


@td.struct
class Cell:
    push: vec2
    hits: i32
    mass: f32
    own: f32


@td.kernel
def deposit(cells: Array[Cell], wide: Array[f64], keys: Array[i32], terms: Array[f32]) -> f32:
    total = 0.0
    for i in td.parallel(len(keys)):
        terms[i] *= 2.0
        cells[keys[i]].push += vec2(terms[i], -terms[i])
        cells[keys[i]].hits += 1
        cells[keys[i]].mass += f64(terms[i]) / 3.0
        wide[keys[i]] += terms[i]
        if i < len(cells):
            cells[i].own += 1e8
            cells[i].own -= 1e8
        total += terms[i]
    return total


@pytest.mark.parametrize("limits", [{}, {"binding_bytes": 100_000}])
def test_fields_beside_other_effects_in_one_pass_or_several(limits, compute_tier):
    rng = np.random.default_rng(4)
    keys, terms = rng.integers(0, 900, 5000, np.int32), rng.standard_normal(5000, np.float32)
    cells, wide, doubled = np.zeros(900, Cell.dtype), np.ones(900), terms * 2
    cells["own"], zeros = 1, np.zeros(900, np.float32)
    with td.using(limits=limits):
        total = deposit(cells, wide, keys, terms)
    assert_array_equal(terms, doubled)
    assert total == td.sum(doubled)
    same_bits(cells["push"][:, 1], exact_scatter(zeros, keys, -doubled))
    same_bits(cells["mass"], exact_scatter(zeros, keys, (doubled.astype(float) / 3).astype(np.float32)))
    same_bits(wide, exact_scatter(np.ones(900), keys, doubled.astype(float)))
    assert_array_equal(cells["hits"], np.bincount(keys, minlength=900))
    # An owned number still adds in order, which loses its 1.
    assert not cells["own"].any()


def test_a_failure_does_not_spoil_the_next_scatter(compute_tier):
    terms = np.float32([1, 2, 3])
    with pytest.raises(IndexError):
        scatter(np.zeros(4, np.float32), np.int32([0, 9, 1]), terms)
    check(scatter, np.zeros(4, np.float32), [0, 1, 1], terms)


def test_each_call_of_a_program_rounds_for_itself(compute_tier):
    @td.program
    def repeated(out, other, keys, terms):
        scatter(out, keys, terms)
        scatter(out, keys, terms)
        for _ in td.loop(max_iterations=3):
            scatter(other, keys, terms)

    rng = np.random.default_rng(5)
    keys, terms = rng.integers(0, 50, 999, np.int32), rng.standard_normal(999, np.float32)
    expected = [np.full(50, 1e4, np.float32)]
    for _ in range(3):
        expected.append(exact_scatter(expected[-1], keys, terms))
    out, other = td.resident(expected[0]), td.resident(expected[0])
    repeated(out, other, td.resident(keys), td.resident(terms))
    same_bits(out.read(), expected[2])
    same_bits(other.read(), expected[3])


@pytest.mark.parametrize("loop", [td.parallel, td.unordered])
@pytest.mark.parametrize("dtype", FLOATS)
def test_extremes_put_minus_zero_first_and_let_nan_win(loop, dtype, compute_tier):
    @td.kernel
    def extremes(low, high, keys: Array[i32], terms):
        for i in loop(len(keys)):
            low[keys[i]] = min(low[keys[i]], terms[i])
            high[keys[i]] = max(terms[i], high[keys[i]])

    rng = np.random.default_rng(6)
    values = np.array([-np.inf, -2, -1, -0.0, 0.0, 1, 2, np.inf, np.nan], dtype)
    old, keys, chosen = rng.integers(0, 9, 300), rng.integers(0, 300, 500, np.int32), rng.integers(0, 9, 500)
    met = defaultdict(list, {at: [each] for at, each in enumerate(old)})
    for key, each in zip(keys, chosen, strict=True):
        met[key].append(each)
    extremes(low := values[old], high := values[old], keys, values[chosen])
    same_bits(low, values[[8 if 8 in each else min(each) for each in met.values()]])
    same_bits(high, values[[max(each) for each in met.values()]])


def test_a_range_loop_runs_in_order_and_names_the_remedy(cpu):
    @td.kernel
    def in_order(out: Array[f32], keys: Array[i32], terms: Array[f32]):
        for i in range(len(keys)):
            out[keys[i]] += terms[i]

    out = np.zeros(1, np.float32)
    with pytest.warns(td.SequentialWarning, match="td.parallel"):
        in_order(out, np.zeros(3, np.int32), np.float32([1e8, 1, -1e8]))
    assert out[0] == 0


def test_numpys_scatters_are_exact(compute_tier):
    @td.jit
    def sums(rows, keys, terms):
        for row in range(len(rows)):
            np.add.at(rows[row], keys, terms)
        return np.bincount(keys, terms, 40), np.histogram(keys, np.arange(41), weights=terms)[0]

    rng = np.random.default_rng(7)
    keys, terms = rng.integers(0, 40, 3000), rng.standard_normal(3000) * 10.0 ** rng.integers(-9, 9, 3000)
    rows = np.zeros((2, 40))
    for made in (*sums(rows, keys, terms), *rows):
        same_bits(made, exact_scatter(np.zeros(40), keys, terms))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.complex64])
def test_the_last_of_equal_indices_wins_in_parallel(dtype, compute_tier):
    @td.jit
    def put(out, keys, values):
        out[keys] = values

    rng = np.random.default_rng(8)
    for _ in range(2):
        keys, values = rng.integers(-500, 500, 50_000), rng.integers(0, 200, 50_000).astype(dtype)
        put(ours := np.zeros(2000, dtype), keys, values)
        put.py_func(theirs := np.zeros(2000, dtype), keys, values)
        assert_array_equal(ours, theirs)


def test_a_large_array_needs_at_most_eight_times_its_memory(cpu):
    rng = np.random.default_rng(9)
    out, keys = np.zeros(20_000_000, np.float32), rng.integers(0, 20_000_000, 2_000_000, np.int32)
    terms = rng.integers(-1000, 1000, len(keys)).astype(np.float32)
    with mock.patch.object(zeroed, "take", wraps=zeroed.take) as take:
        scatter(out, keys, terms)
    assert 0 < take.call_args.args[1] <= 8 * out.nbytes
    assert_array_equal(out, np.bincount(keys, terms, len(out)))


def test_slices_at_places_from_the_data(compute_tier):
    @td.jit
    def stamp(image, corners, patches):
        for p in td.parallel(len(corners)):
            i, j = corners[p]
            image[i : i + 2, j : j + 2] += patches[p]

    patches = np.float32([1e8, 1, -1e8])[:, None, None] * np.ones((2, 2), np.float32)
    stamp(image := np.zeros((2, 3), np.float32), np.int32([[0, 1]] * 3), patches)
    assert image.tolist() == [[0, 1, 1]] * 2
    with pytest.raises(ValueError, match="broadcast"):
        stamp(image, np.int32([[1, 1]] * 3), patches)


@pytest.mark.parametrize("steps", [1, 2])
def test_a_time_loop_of_any_length_keeps_its_scatter_exact(steps, compute_tier):
    @td.jit
    def run(a, keys, terms, steps):
        for _ in range(steps):
            a[:] = 0
            for i in td.parallel(len(keys)):
                a[keys[i]] += terms[i]

    run(a := np.zeros(2, np.float32), np.zeros(3, np.int32), np.float32([1e8, 1, -1e8]), steps)
    assert a.tolist() == [1, 0]
