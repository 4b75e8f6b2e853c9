"""The derivatives of maths functions and small matrices against PyTorch in 64 bits, and those at kinks."""

import math

import numpy as np
import pytest

import treadle as td
from treadle import Array, f32, f64

torch = pytest.importorskip("torch")

X, Y = np.random.default_rng(0).uniform(0.1, 0.9, (2, 20))
UNARY = (
    "sqrt exp expm1 exp2 log log1p log2 log10 sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arctanh"
)
BINARY = "arctan2 hypot fmod remainder copysign logaddexp maximum minimum divide float_power"
OURS = [getattr(np, name) for name in UNARY.split()], [getattr(np, name) for name in BINARY.split()]


def by_torch(function, *arrays):
    inputs = [torch.tensor(each, requires_grad=True) for each in arrays]
    return torch.autograd.grad(function(*inputs).sum(), inputs, materialize_grads=True)


def test_maths_functions(cpu):
    unary, binary = map(tuple, OURS)

    @td.jit
    def ours(x, y):
        total, weight = np.arccosh(1 + x) + np.cbrt(y), 1
        for function in unary:
            total, weight = total + weight * function(x), weight + 1
        for function in binary:
            total, weight = total + weight * function(x, y), weight + 1
        for i in range(len(x)):
            total[i] += math.erf(x[i]) + 2 * math.erfc(y[i]) + math.lgamma(x[i] - 3) + math.gamma(9 * y[i])
        return total.sum()

    def theirs(x, y):
        terms = [getattr(torch, name)(x) for name in UNARY.split()]
        terms += (getattr(torch, name)(x, y) for name in BINARY.split())
        special = x.erf() + 2 * y.erfc() + (x - 3).lgamma() + (9 * y).lgamma().exp()
        return sum(at * each for at, each in enumerate(terms, 1)) + (1 + x).acosh() + y ** (1 / 3) + special

    np.testing.assert_allclose(td.grad(ours, (0, 1))(X, Y), by_torch(theirs, X, Y), rtol=1e-11)


def factor_losses(svd, eigh, solve, diag, m, w):
    """None of these depends on the signs of the vectors."""
    u, s, v = svd(m)
    values, vectors = eigh(m + m.T)
    stretched = u @ diag(s * s * s) @ v.T + vectors @ diag(values * values * values) @ vectors.T
    return stretched @ solve(m, w[0]) + w @ (s * s)


@pytest.mark.parametrize("size", [2, 3])
def test_small_matrices(size, compute_tier):
    matrix, (m, w) = getattr(td, f"dmat{size}"), np.random.default_rng(size).normal(size=(2, 9, size, size))
    m *= np.sign(np.linalg.det(m))[:, None, None] if size == 3 else 1
    m[np.linalg.det(m) < 0, 0] *= -1

    @td.kernel
    def ours(m: Array[matrix], w: Array[matrix]) -> f64:
        total = 0.0
        for i in range(len(m)):
            r, s = td.polar(m[i])
            inverse = td.inverse(m[i]) * td.det(m[i])
            total += np.sum(factor_losses(td.svd, td.eigh, td.solve, td.diag, m[i], w[i]))
            total += np.sum(w[i] * (r + s @ s @ s + inverse))
        return total

    def svd(m):
        u, s, v = torch.linalg.svd(m)
        return u, s, v.T

    def theirs(m, w):
        u, s, v = svd(m)
        whole = u @ v.T + v @ torch.diag(s**3) @ v.T + m.inverse() * m.det()
        return (
            factor_losses(svd, torch.linalg.eigh, torch.linalg.solve, torch.diag, m, w).sum()
            + (w * whole).sum()
        )

    expected = by_torch(lambda m, w: sum(map(theirs, m, w)), m, w)
    np.testing.assert_allclose(td.grad(ours, (0, 1))(m, w), expected, rtol=1e-8, atol=1e-9)


def test_a_rotation_has_a_gradient_at_repeated_singular_values(compute_tier):
    @td.kernel
    def turned(m: Array[td.mat3]) -> f32:
        total = 0.0
        for i in range(len(m)):
            u, _, v = td.svd(m[i])
            total += (u @ v.T)[0, 1] + td.polar(m[i])[0][0, 1]
        return total

    found = td.grad(turned)(np.float32([np.eye(3), 2 * np.eye(3)]))
    skew = np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 0]])
    np.testing.assert_allclose(found, [skew, skew / 2], atol=1e-6)


def test_at_a_kink_the_derivative_is_that_of_the_path_taken(compute_tier):
    @td.jit
    def kinks(x, y):
        total = np.linalg.norm(x) + np.sqrt(np.sum(x * x)) + np.sum(np.where(x > 0, np.log(x), 0) + np.abs(x))
        for i in range(len(x)):
            total += max(x[i], y[i]) + 10 * min(y[i], x[i]) + td.length(td.vec2(x[i], y[i]))
        return total + 100 * x.max()

    zeros = np.zeros(20, np.float32)
    d_x, d_y = td.grad(kinks, (0, 1))(zeros, zeros.copy())
    assert (d_x.tolist(), d_y.tolist()) == ([101] + [1] * 19, [10] * 20)


@pytest.mark.parametrize(("matrix", "tolerance"), [(td.mat2, 2e-3), (td.mat3, 2e-3), (td.dmat3, 1e-6)])
def test_a_function_of_repeated_singular_values_or_eigenvalues_has_its_gradient(matrix, tolerance, cpu):
    @td.kernel
    def cubes(m: Array[matrix]):
        total = 0.0
        for i in range(len(m)):
            u, s, v = td.svd(m[i])
            w, q = td.eigh(m[i] + m[i].T)
            total += (u @ td.diag(s * s * s) @ v.T + q @ td.diag(w * w) @ q.T)[0, 1]
        return total

    size, dtype = len(matrix()), np.asarray(matrix()).dtype
    turn = np.eye(size)[[1, 0, 2][:size]]
    m = np.array([np.eye(size), np.eye(size) + 1e-6 * turn, turn, 0 * turn], dtype)
    (expected,) = by_torch(lambda m: (m @ m.mT @ m + (m + m.mT) @ (m + m.mT))[:, 0, 1], np.float64(m))
    np.testing.assert_allclose(td.grad(cubes)(m), expected, atol=5 * tolerance)


def test_special_values_take_no_short_cut_past_a_derivative(cpu):
    line, eye, singular = np.arange(4.0), np.eye(3), np.arange(9.0).reshape(3, 3) % 5 * [1, 1, 0]
    assert td.grad(td.jit(lambda x: np.interp(x, line, 2 * line).sum()))(line).tolist() == [2] * 4
    assert td.grad(td.jit(lambda x: np.linalg.norm(x, 3)))(0 * line).tolist() == [0] * 4
    for m in (eye, singular, eye[::-1], np.triu(eye + 1)):
        np.testing.assert_allclose(
            td.grad(td.jit(lambda m: np.linalg.det(m)))(m), np.cross(m[[1, 2, 0]], m[[2, 0, 1]]), atol=1e-12
        )
    factor = td.grad(td.jit(lambda m: np.linalg.cholesky(m + m.T).sum()))(eye)
    np.testing.assert_allclose(factor, by_torch(lambda m: torch.linalg.cholesky(m + m.T), eye)[0])


def test_a_nan_that_is_not_selected_passes_no_product_or_solve(cpu):
    x, stack = np.array([[1, 2], [np.nan, 3]]), np.array([np.eye(2), [[np.nan, 1], [1, 1]]])
    assert td.grad(td.jit(lambda w, x: (x @ w)[0].sum()))(np.eye(2), x).tolist() == [[1, 1], [2, 2]]
    found = td.grad(td.jit(lambda a: np.linalg.inv(a)[0].sum()))(stack)
    assert found.tolist() == [[[-1, -1], [-1, -1]], [[0, 0], [0, 0]]]
