"""The operations against NumPy and `td.reference`, for every kind of element, at awkward sizes."""

import numpy as np
import pytest

import treadle as td
from treadle import f32, i32, reference, vec3
from treadle.ops.algorithms import lookback, passes
from treadle.runtime import executor

EDGES = (4, 16, 32, 256, 512, 1024, 2048, 4096, 8192, 16384)
SIZES = (0, 1, 2, *(edge + step for edge in EDGES for step in (-1, 0, 1)), 70_001)
FEW_SIZES = (0, 1, 17, 4095, 4096, 20_011)
MILLIONS = 3_000_017


@td.struct
class Particle:
    position: vec3
    mass: f32
    cell: i32


def numbers(dtype, n, seed=0):
    """With duplicates, both extremes, and for floats every special value."""
    rng, dtype = np.random.default_rng([seed, n]), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(n) < 0.5
    if dtype.kind == "f":
        values = (rng.standard_normal(n) * 10.0 ** rng.integers(-3, 4, n)).astype(dtype)
        odd = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, np.finfo(dtype).smallest_subnormal, 1.5]
    else:
        limits = np.iinfo(dtype)
        values, odd = (
            rng.integers(limits.min, limits.max, n, dtype, endpoint=True),
            [limits.min, limits.max, 0, 7],
        )
    chosen = rng.random(n) < 0.1
    values[chosen] = rng.choice(np.array(odd, dtype), chosen.sum())
    return values


def finite(shape, dtype=np.float32):
    rng = np.random.default_rng(shape)
    return (rng.standard_normal(shape) * 10.0 ** rng.integers(-3, 4, shape)).astype(dtype)


def skewed(n, bins):
    return (np.random.default_rng(n).random(n) ** 8 * bins).astype(np.int32)


def particles(n):
    made = np.zeros(n, Particle.dtype)
    made["position"], made["mass"], made["cell"] = finite((n, 3)), finite(n), skewed(n, 300)
    return made


def assert_same(got, expected):
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if got.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(got, expected)
        pytest.fail("the values are equal, but their bits are not")


def stable_order(keys):
    return np.argsort(keys, kind="stable").astype(np.int32)


def check_integers(n):
    x, keys = numbers(np.int32, n), skewed(n, 256)
    sums = np.cumsum(x, dtype=np.int32)
    assert_same(td.inclusive_scan(x), sums)
    assert_same(td.exclusive_scan(x), sums - x)
    assert_same(td.histogram(keys, 256), np.bincount(keys, minlength=256).astype(np.uint32))
    assert_same(td.compact(x, lambda v: v > 0), x[x > 0])


def test_scans_histograms_and_compaction_round_every_boundary(compute_tier):
    for n in (*SIZES, MILLIONS):
        check_integers(n)


def test_sorting_round_every_boundary(compute_tier):
    for n in (0, 1, 2, 33, 2047, 2048, 2049, 4095, 4096, 4097, 16384, 16385, 70_001):
        x = numbers(np.int32, n)
        assert_same(td.sort_by(x), np.sort(x))


def test_sorting_millions(compute_tier):
    x = numbers(np.int32, MILLIONS)
    assert_same(td.sort_by(x), np.sort(x))


def test_rare_zeros_and_nans_keep_their_order(compute_tier):
    x = finite(70_001)
    x[::5001], x[1::5001], x[2::20_004], x[3::20_004] = 0.0, -0.0, -np.nan, np.nan
    assert_same(td.sort_by(x), x[stable_order(x)])


def test_a_device_with_no_subgroups_and_the_default_limits(compute_gpu):
    limits = {"subgroup_size": 1, "shared_bytes": 16384, "workgroup_size": 256, "storage_buffers": 8}
    with td.using(limits=limits):
        for n in (5, 70_001):
            check_integers(n)
        x = numbers(np.float32, 70_001)
        assert_same(td.argsort(x), stable_order(x))


def test_sorting_only_moves_bits_and_so_needs_no_f64(compute_gpu):
    x = numbers(np.float64, 5000)
    with td.using(limits={"f64": False}):
        assert_same(td.sort_by(x), x[stable_order(x)])


def test_tiles_that_never_report_are_summed_by_those_that_wait(compute_gpu, monkeypatch, tmp_path):
    """As on a GPU that runs no other workgroup while one spins."""
    monkeypatch.setattr(lookback, "_publish", lambda chain, tile, flag, value: None)
    # No cache expects Treadle's own functions to change, so each one is set aside.
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(executor, "_operations", {})
    monkeypatch.setattr(passes, "_entry", passes._entry.__wrapped__)
    check_integers(70_001)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.uint8, np.bool_])
def test_sorts_are_stable_and_keep_every_bit(compute_tier, dtype):
    x = numbers(dtype, 20_011)
    assert_same(td.sort_by(x), x[stable_order(x)])


def test_argsort_of_zeros_and_nans(compute_tier):
    assert list(td.argsort(np.array([0.0, -0.0], np.float32))) == [0, 1]
    assert list(td.argsort(np.array([-np.nan, np.inf, -np.inf], np.float32))) == [2, 1, 0]
    for n in FEW_SIZES:
        x = numbers(np.float32, n)
        assert_same(td.argsort(x), stable_order(x))
        assert_same(reference.argsort(x), stable_order(x))


def test_a_scan_of_ones_always_ends_at_their_number(compute_tier):
    ones = td.full(524_288, 1, i32)
    assert {int(td.inclusive_scan(ones)[-1]) for _ in range(30)} == {524_288}


def test_histograms_of_any_size_and_key(compute_tier):
    assert_same(td.histogram(np.arange(65_536, dtype=np.int32), 65_536), np.ones(65_536, np.uint32))
    for dtype, bins in ((np.uint8, 256), (np.int64, 3000), (np.bool_, 2)):
        keys = skewed(5001, bins).astype(dtype)
        assert_same(td.histogram(keys, bins), np.bincount(keys, minlength=bins).astype(np.uint32))
    x, key = finite(5001), lambda v, scale, top: min(int(abs(v) * scale), top)
    assert_same(td.histogram(x, 10, key, args=(0.5, 9)), reference.histogram(x, 10, key, args=(0.5, 9)))


def test_float_scans_have_the_reference_order(compute_tier):
    for n in (0, 1, 15, 16, 17, 255, 256, 257, 4096, 4097):
        x = finite(n)
        x[:1] = -0.0
        assert_same(td.inclusive_scan(x), reference.inclusive_scan(x))
        assert_same(td.exclusive_scan(x), reference.exclusive_scan(x))


def test_the_reference_scan_splits_a_prefix_by_its_binary_digits():
    a, b, c, d, e, f, g = x = finite(7)
    assert_same(reference.inclusive_scan(x)[-1], (((a + b) + (c + d)) + (e + f)) + g)


@pytest.mark.parametrize("x", [finite((300, 3), np.float64), numbers(np.int64, 300), numbers(np.bool_, 5003)])
def test_scans_of_other_elements(compute_tier, x):
    assert_same(td.inclusive_scan(x), reference.inclusive_scan(x))


@pytest.mark.parametrize(
    "x", [particles(5003), finite((5003, 40)), numbers(np.uint8, 5003), numbers(np.float64, 5003)]
)
def test_compaction_of_other_elements_by_an_array(compute_tier, x):
    keep = numbers(np.bool_, len(x), seed=1)
    assert_same(td.compact(x, keep), x[keep])
    assert len(td.compact(x, keep & False)) == 0
    assert_same(td.compact(x, keep | True), x)


def test_grouping_structs(compute_tier):
    for n in (0, 5003):
        x = particles(n)
        grouped, offsets = td.group_by(x, 300, lambda p: p.cell)
        assert_same(grouped, x[stable_order(x["cell"])])
        assert_same(offsets, np.searchsorted(grouped["cell"], np.arange(301)).astype(np.int32))
        assert_same(offsets, reference.group_by(x, 300, lambda p: p.cell)[1])


def test_sorting_vectors_and_long_rows_by_a_function(compute_tier):
    points, rows = finite((5003, 3)), finite((301, 40))
    assert_same(td.sort_by(points, lambda p: -p.z), points[stable_order(-points[:, 2])])
    assert_same(td.sort_by(rows, lambda row: row[39]), rows[stable_order(rows[:, 39])])


def test_reduce_has_tree_order(compute_tier):
    for n in (0, 1, 31, 32, 33, 1023, 1025, 33_001):
        x, combine = finite(n), lambda a, b: a - 0.5 * b
        assert_same(td.reduce(x, 1.5, combine), reference.reduce(x, 1.5, combine, order="tree"))


def test_reduce_of_an_associative_function_is_the_left_fold(compute_tier):
    def compose(f, g):
        return td.ivec2(f.x * g.x, f.y * g.x + g.y)

    maps = numbers(np.int32, 2 * 1501).reshape(-1, 2) | 1
    assert_same(td.reduce(maps, (1, 0), compose), reference.reduce(maps, (1, 0), compose))


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint64, np.uint8, np.bool_])
def test_whole_array_reductions_are_numpys(compute_tier, dtype):
    x = numbers(dtype, 3003).reshape(-1, 3)
    for each in (x, np.nan_to_num(x, posinf=9, neginf=-9)):
        for name in ("min", "max", "argmin", "argmax"):
            for ours in (td, reference):
                np.testing.assert_equal(getattr(ours, name)(each), getattr(np, name)(each))
    assert_same(td.sum(each), reference.sum(each) if dtype == np.float32 else np.sum(each))


def test_take_is_numpys(compute_tier):
    index = np.random.default_rng(0).integers(-50, 50, (7, 3))
    for x in (finite(50), finite((50, 3)), finite((50, 40)), particles(50), numbers(np.uint8, 50)):
        for axis in (None, 0):
            assert_same(td.take(x, index, axis=axis), np.take(x, index, axis))
            assert_same(reference.take(x, index, axis=axis), np.take(x, index, axis))
    assert td.take([5, 6, 7], -1) == 7


@pytest.mark.parametrize(("dtype", "row"), [(np.float32, ()), (np.float32, (3,)), (np.int32, (2,))])
def test_scatter_add_sums_each_row_in_tree_order(compute_tier, dtype, row):
    for n in (0, 1, 20_011):
        index, values = skewed(n, 200) - 3, finite((n, *row), dtype)
        out, expected = finite((400, *row), dtype)[::2], finite((400, *row), dtype)[::2]
        td.scatter_add(out, index, values)
        reference.scatter_add(expected, index, values)
        assert_same(out, expected)


def test_float_sums_give_one_result_in_twenty_runs_and_it_is_the_cpus(compute_gpu):
    x, index = td.resident(finite(100_003)), td.resident(skewed(100_003, 200))

    def results():
        td.scatter_add(out := td.zeros(200), index, x)
        return out.read().tobytes(), td.inclusive_scan(x).read().tobytes()

    found = {results() for _ in range(20)}
    with td.using(prefer=["cpu"]):
        assert found == {results()}
