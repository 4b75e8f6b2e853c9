"""The factorisations of small matrices, against LAPACK."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import treadle as td
from treadle import Array

TYPES = {2: (td.mat2, td.dmat2), 3: (td.mat3, td.dmat3), 4: (td.mat4, td.dmat4)}


def samples(size, dtype):
    """Random matrices of every scale, with zero, repeated, nearly repeated and opposite singular values."""
    rng, count = np.random.default_rng(size), 1500
    u, v = (np.linalg.qr(rng.standard_normal((count, size, size)))[0] for _ in range(2))
    values = rng.choice([0, 1, 1, -1, 1 + 1e-6, 1e-4, 1e-9, 0.3, 2], (count, 1, size))
    made = [
        rng.standard_normal((count, size, size)),
        u * values @ v,
        u * values @ u.mT,
        np.eye(size) * values,
    ]
    made.append(rng.integers(-1, 2, (count, size, size)))
    return (np.concatenate(made) * 10.0 ** rng.integers(-15, 16, (5 * count, 1, 1))).astype(dtype)


@functools.cache
def applying(function, matrix):
    @td.kernel
    def apply(m: Array[matrix], outs):
        for i in td.parallel(len(m)):
            for out, part in zip(outs, function(m[i]), strict=True):
                out[i] = part

    return apply


def factorised(function, m, *ranks):
    """In `f64`, after a check that the CPU gives the same bits."""
    kernel, size = applying(function, TYPES[m.shape[1]][m.dtype == np.float64]), m.shape[1]
    ours, on_cpu = (tuple(np.zeros((len(m), *[size] * rank), m.dtype) for rank in ranks) for _ in range(2))
    kernel(m, ours)
    with td.using(prefer=["cpu"]):
        kernel(m, on_cpu)
    for found, expected in zip(ours, on_cpu, strict=True):
        # The differences of the smallest samples' entries are subnormal, and a GPU may flush those.
        is_flushed = (found == 0) & (abs(expected) < np.finfo(m.dtype).eps ** 2)
        assert_array_equal(found[~is_flushed], expected[~is_flushed])
    return [each.astype(float) for each in ours]


def assert_near(ours, theirs, m, scaled=True):
    size = np.abs(m).max((1, 2)).astype(float) if scaled else np.ones(len(m))
    errors = np.abs(ours - theirs).reshape(len(m), -1).max(1)
    assert (errors <= 30 * np.finfo(m.dtype).eps * size).all()


def assert_rotation(r, m):
    assert_near(r @ r.mT, np.eye(r.shape[1]), m, scaled=False)
    assert_allclose(np.linalg.det(r), 1, atol=1e-4)


each_type = pytest.mark.parametrize(
    ("size", "dtype"), [(n, x) for n in (2, 3) for x in (np.float32, np.float64)]
)


@each_type
def test_svd(size, dtype, compute_tier):
    u, s, v = factorised(td.svd, m := samples(size, dtype), 2, 1, 2)
    assert_near(u * s[:, None] @ v.mT, m, m)
    assert_near(abs(s), np.linalg.svd(m.astype(float), compute_uv=False), m)
    assert (s[:, :-1] >= abs(s[:, 1:])).all()
    assert_rotation(u, m)
    assert_rotation(v, m)


@each_type
def test_eigh(size, dtype, compute_tier):
    m = samples(size, dtype)
    w, v = factorised(td.eigh, m, 1, 2)
    m = np.tril(m) + np.tril(m, -1).mT
    assert_near(w, np.linalg.eigvalsh(m.astype(float)), m)
    assert_near(v * w[:, None] @ v.mT, m, m)
    assert (np.diff(w) >= 0).all()
    assert_rotation(v, m)


@each_type
def test_polar(size, dtype, compute_tier):
    r, s = factorised(td.polar, m := samples(size, dtype), 2, 2)
    assert_near(r @ s, m, m)
    assert_array_equal(s, s.mT)
    assert_rotation(r, m)
    values = np.linalg.svd(m.astype(float), compute_uv=False)
    values[:, -1] *= np.sign(np.linalg.det(m.astype(float)))
    assert_near(np.trace(s, axis1=1, axis2=2) / size, values.mean(1), m)


def _solve_for_first_column(m):
    return (td.solve(m, m[:, 0] + m[:, 1]),)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_solve(size, dtype, compute_tier):
    (x,) = factorised(_solve_for_first_column, m := samples(size, dtype), 1)
    assert np.isfinite(x).all()
    sizes = np.maximum(abs(x).max(1, keepdims=True), 1)
    assert_near((m @ x[..., None])[..., 0] / sizes, (m[:, :, 0] + m[:, :, 1]) / sizes, m)


@pytest.mark.parametrize("matrix", [td.mat3, td.dmat3])
def test_plain_python_gives_the_same(matrix, cpu):
    def parts(m):
        u, s, v = td.svd(m)
        return u, td.diag(s), v[:, 2], *td.polar(m), *td.eigh(m), td.solve(m, td.diag(m))

    m = matrix(1, 2, 3, -4, 5, 6, 7, 8, 0.5)
    for ours, theirs in zip(td.kernel(parts)(m), parts(m), strict=True):
        assert type(ours) is type(theirs)
        assert_array_equal(ours, theirs, strict=True)


def test_columns_are_read_and_stored(compute_tier):
    @td.kernel
    def shuffle(m: Array[td.dmat3], out: Array[td.dvec3]):
        for i in td.parallel(len(m)):
            own = m[i].copy()
            own[:, i % 3] = own[:, 1] * 0.1 + own[2, :]
            m[i][:, (i + 1) % 3] += own[:, i % 3]
            m[i][:, -1] = td.cross(m[i][:, i % 2], own[:, 0])
            out[i] = own[:, 2] + m[i][:, i % 3][1]

    m = np.random.default_rng(0).random((7, 3, 3))
    ours, theirs = (m.copy(), np.zeros((7, 3))), (m.copy(), np.zeros((7, 3)))
    shuffle(*ours)
    shuffle.py_func(*theirs)
    for pair in zip(ours, theirs, strict=True):
        assert_array_equal(*pair)


def test_only_a_wide_operand_makes_a_wide_vector_on_the_host():
    assert type(td.vec2(1, 2) * np.float64(2)) is td.vec2
    assert type(td.vec2(1, 2) * td.dvec2(0.1)) is type(td.mat2(1) @ td.dvec2(0.1)) is td.dvec2


def test_other_sizes_are_refused(cpu):
    @td.kernel
    def large(m: td.mat4):
        return td.svd(m)

    with pytest.raises(td.CompileError, match="size 2 or 3"):
        large(td.mat4(1))
    with pytest.raises(ValueError, match="size 2 to 3"):
        td.eigh(np.eye(4))


def test_an_identity_of_64_bits(cpu):
    def third():
        return td.eye(2, td.f64) / 3

    assert td.kernel(third)()[0, 0] == third()[0, 0] == 1 / 3
