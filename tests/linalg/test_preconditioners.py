"""`bicgstab`, multigrid and other preconditioners, and `cg` on negative definite systems."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.sparse import linalg as theirs

import treadle as td
from treadle import linalg

pyamg = pytest.importorskip("pyamg")


def poisson(n):
    return pyamg.gallery.poisson((n, n), format="csr")


def convection(n):
    return (poisson(n) + sparse.diags([0.4, -0.4], [1, -1], shape=(n * n, n * n))).tocsr()


def right_side(a):
    return np.random.default_rng(0).standard_normal(a.shape[0])


def assert_solves(solution, a, b, rtol):
    assert solution.converged and not solution.breakdown
    assert np.linalg.norm(b - a @ solution.x) <= 2 * rtol * np.linalg.norm(b)


def iterations_of(solver, *arguments, **options):
    steps = []
    solver(*arguments, callback=steps.append, **options)
    return len(steps)


@pytest.mark.parametrize("preconditioner", [None, "jacobi"])
def test_bicgstab_takes_about_scipys_iterations_with_the_same_bits_everywhere(preconditioner, compute_tier):
    a = convection(20)
    solution = linalg.bicgstab(a, b := right_side(a), rtol=1e-9, preconditioner=preconditioner)
    assert_solves(solution, a, b, 1e-9)
    assert abs(solution.iterations - iterations_of(theirs.bicgstab, a, b, rtol=1e-9)) <= 6
    with td.using(prefer=["cpu"]):
        assert_array_equal(solution.x, linalg.bicgstab(a, b, rtol=1e-9, preconditioner=preconditioner).x)


def test_bicgstab_reports_a_breakdown_and_ends_at_an_exact_solution(cpu):
    broken = linalg.bicgstab(np.array([[0.0, 1], [-1, 0]]), np.array([1.0, 0]))
    assert broken.breakdown and not broken.converged and not broken.x.any()
    exact = linalg.bicgstab(2 * np.eye(2), np.array([1.0, 3]), rtol=0, miniter=3)
    assert exact.converged and list(exact.x) == [0.5, 1.5]
    with pytest.raises(ValueError, match="`b` of bicgstab"):
        linalg.bicgstab(np.eye(2), np.ones(3))


@pytest.mark.parametrize("preconditioner", [None, "jacobi"])
def test_cg_mirrors_a_negative_definite_system(preconditioner, cpu):
    a = poisson(12)
    plus, minus = (linalg.cg(x, right_side(a), preconditioner=preconditioner) for x in (a, -a))
    assert minus.converged and minus.iterations == plus.iterations
    assert_array_equal(minus.x, -plus.x)


@pytest.mark.parametrize("solver", [linalg.cg, linalg.bicgstab])
def test_a_preconditioner_may_be_a_matrix(solver, cpu):
    a = poisson(8)
    inverse = sparse.csr_array(np.linalg.inv(a.toarray()))
    for given in (inverse, linalg.csr(inverse)):
        assert solver(a, right_side(a), preconditioner=given).iterations == 1


@pytest.mark.parametrize("name", ["airfoil", "bar", "knot", "local_disc_galerkin_diffusion", "unit_cube"])
def test_multigrid_needs_few_more_iterations_than_pyamgs_own_cycle(name, cpu):
    example = pyamg.gallery.load_example(name)
    a, b = example["A"].tocsr(), right_side(example["A"])
    hierarchy = pyamg.smoothed_aggregation_solver(a, example["B"])
    solution = linalg.cg(a, b, rtol=1e-8, preconditioner=hierarchy)
    assert_solves(solution, a, b, 1e-8)
    assert solution.iterations <= 2 * iterations_of(
        theirs.cg, a, b, rtol=1e-8, M=hierarchy.aspreconditioner()
    )


def test_a_cycle_has_the_same_bits_everywhere_and_reads_nothing_back(compute_tier):
    a = -poisson(24).astype(np.float32)
    hierarchy, b = pyamg.ruge_stuben_solver(a, max_levels=3), right_side(a).astype(np.float32)
    with td.using(prefer=["cpu"]):
        expected = linalg.cg(a, b, preconditioner=hierarchy)
    assert_solves(expected, a, b, 1e-4)
    assert expected.iterations <= 7
    with td.trace() as report:
        solution = linalg.cg(a, td.resident(b), preconditioner=hierarchy)
    assert report.readbacks == 0
    assert_array_equal(solution.x.read(), expected.x)


@pytest.mark.parametrize("levels", [1, 3])
def test_multigrid_serves_an_unsymmetric_system_however_large_its_last_level(levels, cpu):
    a = convection(50)
    hierarchy = pyamg.smoothed_aggregation_solver(a, symmetry="nonsymmetric", max_levels=levels)
    solution = linalg.bicgstab(a, b := right_side(a), rtol=1e-8, preconditioner=hierarchy)
    assert_solves(solution, a, b, 1e-8)
    assert solution.iterations <= (12 if levels > 1 else 100)


def test_a_hierarchy_for_another_matrix_is_refused(cpu):
    hierarchy = pyamg.ruge_stuben_solver(poisson(8))
    with pytest.raises(ValueError, match=r"shape \(64, 64\).*81 unknowns"):
        linalg.cg(poisson(9), np.ones(81), preconditioner=hierarchy)
    with pytest.raises(TypeError, match="hierarchy itself"):
        linalg.cg(poisson(8), np.ones(64), preconditioner=hierarchy.aspreconditioner())


def test_a_csr_multiplies_a_vector(compute_tier):
    a = sparse.random(30, 20, 0.3, dtype=np.float32, random_state=0)
    x = np.arange(20)
    assert_allclose(linalg.csr(a) @ x, a @ x, strict=True)
    assert_allclose((linalg.csr(a) @ td.resident(x, td.f32)).read(), a @ x, rtol=1e-6)
    with pytest.raises(ValueError, match="30 x 20"):
        linalg.csr(a) @ np.ones(30)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bicgstab_converges_truly_after_its_residual_has_grown(dtype, cpu):
    upwind = sparse.diags([-11.0, 12.0, -1.0], [-1, 0, 1], shape=(60, 60))
    a, b = sparse.kronsum(upwind, upwind).tocsr().astype(dtype), np.ones(3600, dtype)
    assert_solves(linalg.bicgstab(a, b), a, b, 1e-5)
