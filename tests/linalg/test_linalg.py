"""Sparse products and conjugate gradient, against SciPy."""

import math

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse import linalg as scipy_linalg

import treadle as td
from treadle import Array, f32, f64, linalg
from treadle.linalg import krylov

SIDE = 12
N = SIDE * SIDE
REALS = pytest.mark.parametrize("real", [f32, f64])


def poisson(real=f32):
    line = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(SIDE, SIDE))
    return sparse.csr_array(sparse.kronsum(line, line), dtype=real)


def values(n=N, real=f32, seed=0):
    return np.random.default_rng(seed).standard_normal(n).astype(real)


def with_rows(lengths, columns, real):
    rng = np.random.default_rng(0)
    indices = np.concatenate([rng.choice(columns, length, replace=False) for length in lengths])
    indptr = np.cumsum([0, *lengths])
    return sparse.csr_array((values(len(indices), real), indices, indptr), (len(lengths), columns))


def by_scipy(a, b, **options):
    steps = []
    x, _ = scipy_linalg.cg(a, b, callback=steps.append, **options)
    return x, len(steps)


def product(a, x):
    linalg.spmv(a, x, out := np.full(a.shape[0], np.nan, x.dtype))
    return out


@td.kernel
def laplacian(x: Array[f32], out: Array[f32]) -> None:
    for i in range(len(out)):
        across = (x[i - 1] if i % SIDE else 0.0) + (x[i + 1] if (i + 1) % SIDE else 0.0)
        down = (x[i - SIDE] if i >= SIDE else 0.0) + (x[i + SIDE] if i + SIDE < len(x) else 0.0)
        out[i] = 4.0 * x[i] - across - down


@td.kernel
def weigh(weights: Array[f32], x: Array[f32], out: Array[f32]) -> None:
    for i in range(len(out)):
        out[i] = weights[i] * x[i]


@REALS
def test_short_rows_are_added_left_to_right(compute_tier, real):
    a, x = with_rows([0, 1, 128, 5, 0, 77], 300, real).sorted_indices(), values(300, real, 1)
    sums = [np.cumsum(row * x)[-1] for row in a.toarray()]
    np.testing.assert_array_equal(product(a, x), sums, strict=True)


def test_skewed_rows_give_the_same_bits_on_every_tier(compute_gpu):
    a = with_rows([3, 129, 0, 1024, 1025, 128, 70_000, 8192, 8193, 1], 70_000, f32)
    x = values(70_000, seed=1)
    with td.using(prefer=["cpu"]):
        on_cpu = product(a, x)
    np.testing.assert_array_equal(product(a, x), on_cpu)
    np.testing.assert_allclose(on_cpu, a.astype(f64) @ x, atol=2e-4)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
@pytest.mark.parametrize("kind", [sparse.coo_array, sparse.coo_matrix])
def test_every_format(cpu, form, kind):
    dense = np.array([[1, 0, 2], [0, 0, -3]])
    a = linalg.csr(kind(dense).asformat(form))
    assert (a.shape, a.dtype, a.nnz) == ((2, 3), f64, 3)
    assert product(a, np.array([1.0, 10, 100])).tolist() == [201, -300]


def test_unsorted_and_duplicate_entries_leave_the_callers_matrix_alone(cpu):
    a = sparse.csr_array((f32([-1, 1, 3, 1, -1, 1]), [1, 0, 0, 1, 0, 1], [0, 3, 6]), (2, 2))
    result = linalg.cg(a, f32([3, 1]), preconditioner="jacobi")
    np.testing.assert_allclose(result.x, [1, 1], rtol=1e-5)
    assert (a.indices.tolist(), a.data.tolist()) == ([1, 0, 0, 1, 0, 1], [-1, 1, 3, 1, -1, 1])


@pytest.mark.parametrize("shape", [(0, 0), (3, 0), (0, 3), (3, 3)])
def test_matrices_with_no_entries(compute_tier, shape):
    assert product(sparse.csr_array(shape, dtype=f32), np.ones(shape[1], f32)).tolist() == [0] * shape[0]


@REALS
def test_iterations_and_residuals_are_scipys(compute_tier, real):
    a, b = poisson(real), values(real=real)
    for options in {}, {"rtol": 1e-2}, {"rtol": 0, "atol": 1e-3}, {"rtol": 1.0}, {"atol": 1e9}:
        result, (x, steps) = linalg.cg(a, b, **options), by_scipy(a, b, **options)
        assert (result.iterations, result.converged, result.breakdown) == (steps, True, False)
        np.testing.assert_allclose(result.x, x, atol=100 * np.finfo(real).eps, strict=True)
        assert result.residual == pytest.approx(np.linalg.norm(b - a @ x), rel=0.02)


def test_preconditioners_and_a_first_guess(cpu):
    weights = sparse.diags_array(np.geomspace(1, 30, N, dtype=f32))
    a, b, x0 = weights @ poisson() @ weights, values(), values(seed=1) / 100
    inverse = 1 / a.diagonal()
    x, steps = by_scipy(a, b, x0=x0, M=sparse.diags_array(inverse))
    named = linalg.cg(a, b, x0, preconditioner="jacobi")
    own = linalg.cg(a, b, x0, preconditioner=lambda r, out: weigh(inverse, r, out))
    assert named.iterations == own.iterations == steps < by_scipy(a, b, x0=x0)[1] / 2
    np.testing.assert_allclose(named.x, x, atol=1e-5)
    np.testing.assert_array_equal(named.x, own.x)
    np.testing.assert_array_equal(x0, values(seed=1) / 100)


def test_a_function_for_the_matrix(compute_tier):
    result, (x, steps) = linalg.cg(laplacian, values()), by_scipy(poisson(), values())
    assert result.iterations == steps
    np.testing.assert_allclose(result.x, x, atol=2e-5)


def test_the_same_bits_on_every_tier_with_a_dense_row(compute_gpu):
    a = poisson().tolil()
    a[0, 1:] = a[1:, 0] = 0.01
    result = linalg.cg(a, values(), preconditioner="jacobi")
    with td.using(prefer=["cpu"]):
        np.testing.assert_array_equal(result.x, linalg.cg(a, values(), preconditioner="jacobi").x)
    np.testing.assert_allclose(result.x, np.linalg.solve(a.toarray(), values()), atol=1e-3)


@pytest.mark.parametrize("layout", ["diagonals", "padded"])
def test_each_layout_gives_the_bits_of_spmv(compute_tier, layout):
    order = np.arange(N) if layout == "diagonals" else np.random.default_rng(0).permutation(N)
    a = linalg.csr(poisson()[order][:, order])
    with td.trace() as report:
        result = linalg.cg(a, values())
    assert [f"multiply_{layout}", "inner"] in [group.calls for group in report.groups]
    with td.using(prefer=["cpu"]):
        np.testing.assert_array_equal(result.x, linalg.cg(lambda x, out: linalg.spmv(a, x, out), values()).x)


@pytest.mark.parametrize(("real", "powers"), [(f32, (-105, 120)), (f64, (-1000, 1015))])
def test_zero_tiny_and_huge_right_hand_sides(compute_tier, real, powers):
    a, b = linalg.csr(poisson(real)), values(real=real)
    plain = linalg.cg(a, b)
    for power in powers:
        scaled = linalg.cg(a, np.ldexp(b, power))
        assert (scaled.iterations, scaled.converged) == (plain.iterations, True)
        np.testing.assert_array_equal(scaled.x, np.ldexp(plain.x, power))
    zero = linalg.cg(a, 0 * b)
    assert (zero.x.any(), zero.iterations, zero.residual, zero.converged) == (False, 0, 0, True)


def test_a_zero_right_hand_side_ignores_the_guess(cpu):
    assert not linalg.cg(poisson(), np.zeros(N, f32), values()).x.any()


def test_more_iterations_than_it_needs(compute_tier):
    for b in values(), 0 * values():
        result = linalg.cg(sparse.eye_array(N, dtype=f32), b, miniter=5)
        assert (result.iterations, result.converged, result.breakdown) == (5, True, False)
        np.testing.assert_array_equal(result.x, b)
    result = linalg.cg(poisson(), values(), rtol=0)
    assert result.converged and np.isfinite(result.x).all()


@pytest.mark.parametrize("maxiter", [0, 3])
def test_running_out_of_iterations(cpu, maxiter):
    result = linalg.cg(poisson(), values(), maxiter=maxiter)
    assert (result.iterations, result.converged, result.breakdown) == (maxiter, False, False)
    np.testing.assert_allclose(result.x, by_scipy(poisson(), values(), maxiter=maxiter)[0], atol=1e-5)


@pytest.mark.parametrize("diagonal", [[1, -1], [0, 0], [4, -1], [1e-30, 1e-30]])
def test_breakdown(compute_tier, diagonal):
    result = linalg.cg(np.diag(f32(diagonal)), f32([1e20, 1e20]))
    assert result.breakdown and not result.converged
    assert np.isfinite(result.x).all() or min(diagonal) > 0


@pytest.mark.parametrize("weight", [-1.0, 0.0, math.nan])
def test_a_bad_preconditioner_is_a_breakdown(cpu, weight):
    weights = td.full(N, weight)
    result = linalg.cg(poisson(), values(), preconditioner=lambda r, out: weigh(weights, r, out))
    assert (result.breakdown, result.iterations, result.x.any()) == (True, 0, False)


def test_jacobi_needs_a_positive_diagonal(cpu):
    assert linalg.cg(f32([[0, 1], [1, 2]]), f32([1, 1]), preconditioner="jacobi").breakdown


def test_types_are_promoted_as_in_scipy(cpu):
    for a, b in (poisson(), values(real=f64)), (poisson(int), td.resident(values())), (poisson(), [1] * N):
        result = linalg.cg(a, b, rtol=1e-12)
        np.testing.assert_allclose(a @ np.asarray(result.x), np.asarray(b), atol=1e-10)


def test_no_unknowns(compute_tier):
    result = linalg.cg(sparse.csr_array((0, 0), dtype=f32), np.zeros(0, f32))
    assert (result.x.shape, result.converged) == ((0,), True)


def test_repeated_solves_record_once_and_read_nothing_back(compute_tier, monkeypatch):
    a, b = linalg.csr(poisson()), td.resident(values())
    first = linalg.cg(a, b, maxiter=60)
    monkeypatch.setattr(krylov.conjugate_gradient, "_recording", None)
    a.data.write(2 * poisson().data)
    with td.trace() as report:
        second = linalg.cg(a, b, maxiter=60)
    linalg.cg(3 * poisson(), td.resident(values(seed=1)), maxiter=60, rtol=0.1)
    assert report.readbacks == 0 and report.dispatches <= 5 * 60 + 10
    assert ["multiply_diagonals", "inner"] in [group.calls for group in report.groups]
    np.testing.assert_array_equal(2 * second.x.read(), first.x.read())


def test_inside_a_program(compute_tier):
    @td.program
    def implicit_steps(a, u: Array[f32], rtol: f32):
        total = 0
        for _ in td.loop(max_iterations=2):
            result = linalg.cg(a, u, x0=u, rtol=rtol, maxiter=20)
            u, total = result.x, total + result.iterations
        return u, total

    a, expected, steps = sparse.eye_array(N, dtype=f32) + poisson() * f32(0.125), values(), 0
    for _ in range(2):
        expected, taken = by_scipy(a, expected, x0=expected, rtol=1e-4)
        steps += taken
    for run in implicit_steps, implicit_steps.py_func:
        u, total = run(linalg.csr(a), td.resident(values()), 1e-4)
        assert total.read() == steps
        np.testing.assert_allclose(u.read(), expected, atol=1e-5)


def test_a_program_may_capture_the_matrix(cpu):
    for a in poisson(), linalg.csr(poisson()):

        @td.program
        def solve(b):
            return linalg.cg(a, b)

        np.testing.assert_array_equal(solve(values()).x, linalg.cg(a, values()).x)


def test_a_resident_that_is_not_finite_marks_the_result(compute_tier):
    b = values()
    b[7] = math.inf
    result = linalg.cg(poisson(), td.resident(b))
    with pytest.raises(AssertionError, match="`b` of cg must be finite"):
        result.x.read()


EYE, ONES = np.eye(3, dtype=f32), np.ones(3, f32)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: linalg.cg(EYE[:2], ONES), ValueError, "square"),
        (lambda: linalg.cg(EYE, ONES[:2]), ValueError, r"shape \(2,\), but must have \(3,\)"),
        (lambda: linalg.cg(EYE, ONES, ONES[:2]), ValueError, "`x0`"),
        (lambda: linalg.cg(laplacian, EYE), ValueError, "one axis"),
        (lambda: linalg.cg(EYE, ONES * math.nan), ValueError, "`b` of cg must be finite"),
        (lambda: linalg.cg(EYE, ONES, ONES * math.inf), ValueError, "`x0` of cg must be finite"),
        (lambda: linalg.cg(EYE, ONES, [1e300] * 3), ValueError, "`x0` of cg must be finite"),
        (lambda: linalg.cg(EYE, ONES * 1j), TypeError, "real numbers"),
        (lambda: linalg.cg(EYE, ONES, rtol=math.nan), ValueError, "rtol"),
        (lambda: linalg.cg(EYE, ONES, atol=None), TypeError, "atol"),
        (lambda: linalg.cg(EYE, ONES, maxiter=1.5), TypeError, "maxiter"),
        (lambda: linalg.cg(EYE, ONES, maxiter=1, miniter=2), ValueError, "exceeds"),
        (lambda: linalg.cg(EYE, ONES, preconditioner="ilu"), ValueError, "jacobi"),
        (lambda: linalg.cg(laplacian, ONES, preconditioner="jacobi"), ValueError, "needs a matrix"),
        (lambda: linalg.cg(scipy_linalg.aslinearoperator(EYE), ONES), TypeError, "LinearOperator"),
        (lambda: linalg.cg(lambda x, out: td.copy(x), ONES), TypeError, "store its result"),
        (lambda: linalg.csr(np.diag([1, math.inf])), ValueError, r"entry \[1, 1\] is inf"),
        (lambda: linalg.csr(sparse.csr_array(([1.0], [5], [0, 1]), (1, 2))), ValueError, "ind(ex|ices)"),
        (lambda: linalg.csr(EYE * 1j), TypeError, "real numbers"),
        (lambda: linalg.csr("a.mtx"), TypeError, "SciPy sparse matrix"),
        (lambda: linalg.spmv(EYE, ONES[:2], ONES.copy()), ValueError, "`x` of spmv"),
        (lambda: linalg.spmv(EYE, ONES, td.zeros(4)), ValueError, "`out` of spmv"),
        (lambda: linalg.spmv(EYE, ONES, ONES), TypeError, "in place"),
        (lambda: linalg.spmv(f64(EYE), ONES, ONES.copy()), TypeError, "one type"),
    ],
)
def test_bad_input(cpu, call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_each_solve_sees_what_its_function_has_captured(cpu):
    def solve(weight):
        weights = td.full(3, weight)
        return linalg.cg(lambda x, out: weigh(weights, x, out), ONES).x.tolist()

    assert [solve(2.0), solve(4.0)] == [[0.5] * 3, [0.25] * 3]
