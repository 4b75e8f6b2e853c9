"""Gradients of programs: their loops, branches, operations, solves and neighbour searches."""

import numpy as np
import pytest
import scipy.sparse

import treadle as td
from tests.gradients.differences import check
from treadle import Array, dvec2, f64, linalg, spatial

X, Y = np.random.default_rng(0).uniform(0.3, 1.3, (2, 37))
AT = np.random.default_rng(1).integers(-37, 37, 37).astype(np.int32)
CASES = {}


def case(*arguments):
    return lambda function: CASES.setdefault(function.__name__, (function, *arguments))[0]


@td.kernel
def swing(x: Array[f64], v: Array[f64], dt: f64):
    for i in range(len(x)):
        v[i] -= dt * np.sin(x[i])
        x[i] += dt * v[i]


@td.kernel
def blur(x: Array[f64], out: Array[f64]):
    for i in range(len(x)):
        out[i] = 0.3 * np.sin(x[i - 1] * x[i]) + np.cos(x[(i + 2) % len(x)])


@case(X, Y, np.float64(0.03))
def a_long_loop(x, v, dt: f64):
    for step in td.loop(max_iterations=103):
        swing(x, v, dt * (1 + step % 2))
    return td.sum(x)


@case(X, Y)
def nested_loops_with_an_interval(x, v):
    for _ in td.loop(max_iterations=7, checkpoint=3):
        for _ in td.loop(max_iterations=3):
            swing(x, v, 0.1)
        swing(v, x, td.sum(x) / 400)
    return x, td.max(v)


@case(X, Y)
def rebound_names(a, b):
    for _ in td.loop(max_iterations=5):
        blur(a, b)
        a, b = b, a
    for _ in td.loop(max_iterations=18):
        blur(a, c := td.zeros_like(a))
        a = c
    return a


@case(X, Y, np.float64(0.5))
def predicates_and_jumps(x, v, s: f64):
    total = td.sum(x)
    for step in td.loop(lambda: total > 5, max_iterations=50):
        swing(x, v, 0.1)
        total = td.sum(x)
        if step % 3 == 0:
            continue
        s = s * 0.9 + td.sqrt(total) / 10 if total > 30 else s * s
        if step > 40:
            break
    return s, total


@case(X, Y)
def scans_and_sorts(x, y):
    groups, _ = td.group_by(x, 3, lambda value: int(value * 2))
    return td.inclusive_scan(x), td.exclusive_scan(y), td.sort_by(x), td.sort_by(x, y), groups


@case(X, Y)
def counted_arrays(x, y):
    kept = td.compact(x, lambda value, least: value > least, args=(0.7,))
    return td.sum(td.inclusive_scan(td.sort_by(kept))), td.reduce(kept, 1.0, lambda a, b: a * b)


@case(X, Y, AT)
def gathers_and_scatters(x, y, at):
    td.scatter_add(y, at, x)
    return td.take(y, at), td.sum(td.compact(x, at)), td.min(y), x[3]


@case(X, np.float64(0.3), np.float64(0.4))
def a_reduction(x, initial: f64, k: f64):
    return td.reduce(x, initial, lambda a, b, k: np.sin(a) * b + k, args=(k,))


@td.kernel
def crowding(points: Array[dvec2], grid: spatial.Grid, out: Array[f64]):
    for i in range(len(points)):
        for j in grid.near(points[i]):
            out[i] += (0.3 - td.length(points[i] - points[j])) ** 3


@case(np.stack([X, Y], 1))
def neighbours(points):
    crowding(points, spatial.grid(points, 0.3), out := td.zeros(len(points), f64))
    return out


@pytest.mark.parametrize("name", CASES)
def test_a_program_has_the_slopes_of_its_forward_run(name, compute_tier):
    function, *arguments = CASES[name]
    with td.using(prefer=["cpu"]):
        forward = td.program(function)

    def oracle(*given):
        with td.using(prefer=["cpu"]):
            return forward(*given)

    check(function, *arguments, decorator=td.program, oracle=oracle)


@pytest.mark.parametrize("preconditioner", [None, "jacobi"])
@pytest.mark.parametrize(("solver", "upper"), [(linalg.cg, -1), (linalg.bicgstab, -0.3)])
def test_a_solve_has_the_gradient_of_the_inverse(solver, upper, preconditioner, cpu):
    matrix = scipy.sparse.diags_array([-1, 2 + Y, upper], offsets=[-1, 0, 1], shape=(37, 37)).tocsr()

    @td.program
    def solved(a, b):
        return solver(a, b, rtol=1e-13, preconditioner=preconditioner).x

    x, pullback = td.vjp(solved, ("a", "b"))(linalg.csr(matrix), td.resident(X))
    d_a, d_b = pullback(Y)
    back, (rows, columns) = np.linalg.solve(matrix.toarray().T, Y), matrix.nonzero()
    np.testing.assert_allclose(d_b.read(), back, rtol=1e-9)
    np.testing.assert_allclose(d_a.data.read(), -back[rows] * x.read()[columns], rtol=1e-9)


def test_a_second_solve_that_does_not_converge_is_an_error(cpu):
    matrix = linalg.csr(scipy.sparse.diags_array(1 + np.arange(37.0)))

    @td.program
    def total(b):
        return td.sum(linalg.cg(matrix, b, maxiter=2).x)

    with pytest.raises(RuntimeError, match="second solve"):
        td.grad(total)(np.eye(37)[0])
