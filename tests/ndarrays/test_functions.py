"""Every function of the table, against NumPy."""

import math
import re
from pathlib import Path

import numpy as np
import pytest

from tests.ndarrays.comparing import check, in_numpy
from treadle.frontend.ndarrays import table
from treadle.lang.maths import complexes

RNG = np.random.default_rng(3)
VECTOR, INTEGERS = RNG.uniform(-1, 1, 7), np.array([3, 1, -2, 0, 1, 2, -1])
ARGUMENTS = (
    VECTOR,
    INTEGERS,
    VECTOR + 1j * RNG.uniform(-1, 1, 7),
    *(RNG.uniform(-1, 1, x) for x in ((3, 4), (2, 3, 4))),
)
DTYPES = [
    np.dtype(name)
    for name in ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
]

CASES = [
    lambda v, k, z, m, t: (
        np.gradient(v),
        np.gradient(k, 0.3, edge_order=2),
        np.gradient(m.astype(np.float32), 0.1, np.float64(0.7)),
        np.gradient(t, 2, axis=(2, 0)),
    ),
    lambda v, k, z, m, t: (
        np.trapezoid(k),
        np.trapezoid(v, k),
        np.trapezoid(m, dx=0.25, axis=0),
        np.trapezoid(t, m),
    ),
    lambda v, k, z, m, t: (
        np.empty((2, 3)).shape,
        np.zeros((2, 3), int),
    ),
    lambda v, k, z, m, t: (
        np.ndarray((2, len(v))).shape,
        np.empty_like(m).dtype == np.float64,
        np.empty([len(v), 2]).ndim,
    ),
    lambda v, k, z, m, t: (
        np.zeros(len(v), dtype="f4"),
        np.ones([2, len(v)], bool),
        np.full((2, 3), 7),
        np.full(m.shape, m[0]),
    ),
    lambda v, k, z, m, t: (
        np.zeros_like(m, dtype=np.int8),
        np.ones_like(k),
        np.full_like(k, 2.7),
        np.zeros_like(m, shape=(2,)),
    ),
    lambda v, k, z, m, t: (
        np.array([[1, 2], [3, len(v)]]),
        np.array([v[0], 2]),
        np.array((v, v)),
        np.array([True, False]),
    ),
    lambda v, k, z, m, t: (
        np.array(range(3, 9)),
        np.asarray(k, float),
        np.ascontiguousarray(m.T),
        np.copy(m.T),
        m.T.copy(),
    ),
    lambda v, k, z, m, t: (np.array([0.5] * 40) + np.arange(40),),
    lambda v, k, z, m, t: (
        np.arange(5),
        np.arange(2, 11, 3),
        np.arange(5, 0, -2),
        np.arange(0.1, 1, 0.25),
        np.arange(3, dtype=np.float32),
        np.arange(0),
    ),
    lambda v, k, z, m, t: (
        np.linspace(0, 1, len(v)),
        np.linspace(v[0], 2, 4, endpoint=False),
        np.linspace(0, 9, 4, dtype=int),
        np.linspace(1, 2, 1),
    ),
    lambda v, k, z, m, t: (
        np.linspace(0, 1, 5, retstep=True),
        np.logspace(0, 2, 3),
    ),
    lambda v, k, z, m, t: (
        np.eye(3),
        np.eye(2, len(v), k=1, dtype=int),
        np.identity(2),
        np.tri(3, k=-1),
    ),
    lambda v, k, z, m, t: (
        np.tril(m),
        np.triu(m, 1),
        np.tril(t, -1),
        np.diag(v),
        np.diag(m, 1),
        np.diag(k, -2),
    ),
    lambda v, k, z, m, t: (
        np.meshgrid(v, k),
        np.meshgrid(v, k, v, indexing="ij"),
        np.meshgrid(v, k, sparse=True),
    ),
    lambda v, k, z, m, t: (
        np.mgrid[0:3, 1 : len(v)],
        np.mgrid[0:1:5j],
        np.ogrid[0:2, 0:1:0.25],
        np.indices((2, 3)),
    ),
    lambda v, k, z, m, t: (np.fromfunction(lambda i, j: i * 10 + j, (2, len(v))),),
    lambda v, k, z, m, t: (
        np.concatenate((v, k)),
        np.concatenate([m, m], axis=1),
        np.concatenate((m, v), axis=None),
        np.concatenate(([0], k)),
    ),
    lambda v, k, z, m, t: (
        np.stack((v, v), axis=-1),
        np.hstack((v, 1.0)),
        np.hstack([m, m]),
        np.vstack((m, m[0])),
        np.dstack((m, m)),
        np.column_stack((v, v)),
    ),
    lambda v, k, z, m, t: (
        np.append(v, 3),
        np.append(m, m, 0),
    ),
    lambda v, k, z, m, t: (
        np.repeat(v, 2),
        m.repeat(3, axis=0),
        np.repeat(k, np.abs(k)),
    ),
    lambda v, k, z, m, t: (
        np.tile(v, 2),
        np.tile(m, (2, 1, 3)),
        np.tile(v, [2, 2]),
    ),
    lambda v, k, z, m, t: (
        np.roll(v, 2),
        np.roll(m, -7),
        np.roll(m, 1, axis=0),
        np.roll(t, (1, -2), (0, 2)),
        np.roll(v[:0], 1),
    ),
    lambda v, k, z, m, t: (
        np.pad(v, 2),
        np.pad(m, ((1, 0), (2, 3)), constant_values=9),
        np.pad(m, (1, 2), "edge"),
    ),
    lambda v, k, z, m, t: (
        np.pad(v, 9, mode="wrap"),
        np.pad(m, 5, mode="reflect"),
        np.pad(v, (8, 1), mode="symmetric"),
    ),
    lambda v, k, z, m, t: (
        np.diff(v),
        np.diff(m, 2, axis=0),
        np.diff(k > 0),
        np.diff(v, prepend=0),
    ),
    lambda v, k, z, m, t: (
        m.reshape(-1),
        m.reshape(2, -1),
        np.reshape(t, (4, 6)),
        m.T.reshape(3, 4),
        m.reshape((4, 3), order="F"),
        t.reshape(2, -1, 2),
    ),
    lambda v, k, z, m, t: (
        m.ravel(),
        m.T.ravel(),
        np.ravel(m, "F"),
        m[:, ::2].flatten(),
        t[:, 1:].reshape(-1, 4),
    ),
    lambda v, k, z, m, t: (
        m.T,
        t.transpose(1, 2, 0),
        np.transpose(t, (2, 0, 1)),
        t.swapaxes(0, -1),
        np.moveaxis(t, 0, -1),
    ),
    lambda v, k, z, m, t: (
        m[:1].squeeze(),
        np.squeeze(m[:, None], axis=1),
        np.expand_dims(m, (0, 2)),
        np.broadcast_to(v, (2, len(v))),
    ),
    lambda v, k, z, m, t: (
        m.diagonal(),
        np.diagonal(t, 1, 1, 2),
        np.flip(m),
        np.flip(t, (0, 2)),
        np.fliplr(m),
        np.flipud(m),
    ),
    lambda v, k, z, m, t: (
        np.atleast_1d(v[0]),
        np.atleast_2d(v),
        z.real,
        z.imag,
        np.real(v),
        np.imag(v),
        (z * 2).imag[1:],
    ),
    lambda v, k, z, m, t: (
        v[::-1],
        v[5:1:-2],
        v[-100:100],
        v[3:1],
        m[1:, ::-3],
        t[..., 1],
        t[1, None, ..., None],
        m[k[1] :, : k[2]],
        v[:: k[0]],
    ),
    lambda v, k, z, m, t: (
        np.shape(m),
        np.ndim(t),
        np.size(m, 1),
        t.size,
        m.nbytes,
        k.itemsize,
        np.iscomplexobj(z),
        np.broadcast_shapes(m.shape, (2, 1, 1)),
    ),
    lambda v, k, z, m, t: (
        np.zeros(2, np.result_type(k, np.float32)),
        np.zeros(2, np.dtype("u2")),
        np.ones(1, dtype=m.dtype),
    ),
    lambda v, k, z, m, t: (
        np.where(m > 0, m, 0),
        np.where(k, 1, 2.5),
        np.where(v[0] > 0, k, k * 2),
        np.where(m > 0),
        np.where(k > 0, np.float32(1), 0),
    ),
    lambda v, k, z, m, t: (
        m.astype(np.float32),
        (m * 50).astype(int),
        k.astype(bool),
        np.astype(k, np.uint8),
        z.astype(np.complex64),
        np.float32(k),
    ),
    lambda v, k, z, m, t: (
        np.round(m, 2),
        np.around(m * 10),
        m.round(1),
        np.round(k * 7, -1),
        np.round(z, 1),
    ),
    lambda v, k, z, m, t: (
        np.clip(m, -0.2, 0.3),
        m.clip(max=0),
        np.clip(k, None, 1.5),
        np.clip(k.astype(np.uint8), -5, 300),
        np.clip(m, m[0], 1),
    ),
    lambda v, k, z, m, t: (
        np.isclose(v, v + 1e-6),
        np.isclose(v / 0, np.inf),
        np.allclose(m, m * (1 + 1e-7)),
        np.array_equal(v, v),
        np.array_equal(v, v[1:]),
    ),
    lambda v, k, z, m, t: (
        np.angle(z),
        np.sinc(v),
        np.nan_to_num(k / (k - 1.0) * 0 / k),
        np.polyval(k[:3], m),
    ),
    lambda v, k, z, m, t: (
        np.nonzero(k),
        m.nonzero(),
        np.flatnonzero(m > 0),
        np.argwhere(m < 0),
    ),
    lambda v, k, z, m, t: (
        np.take(v, k),
        m.take([2, 0], axis=1),
        np.take(m, 5),
        np.take_along_axis(m, np.argsort(m, 1), 1),
    ),
    lambda v, k, z, m, t: (
        v[k],
        m[[0, 2]],
        m[:, [1, -1]],
        m[[0, 1], [1, 2]],
        m[k[:, None] % 3, k % 4],
        t[[0, 1], :, [1, 2]],
        t[:, [0, 2], 1],
        t[0, :, [1, 3]],
    ),
    lambda v, k, z, m, t: (
        m[m > 0],
        m[m[:, 0] > 0],
        m[:, m[0] > 0],
        t[t[:, :, 0] > 0],
        v[v > 9],
        (m[m > 0] * 2).sum(),
        len(v[v > 0]),
    ),
    lambda v, k, z, m, t: (
        m.sum(),
        np.sum(t, 1),
        t.sum(axis=(0, 2), keepdims=True),
        k.sum(),
        (k > 0).sum(),
        np.sum(k, dtype=np.float32),
        z.sum(),
        v[:0].sum(),
    ),
    lambda v, k, z, m, t: (
        np.prod(k[k != 0]),
        m.prod(0),
        z.prod(),
        np.sum(m, initial=2),
        np.sum([1, 2.5]),
        np.sum(v[0]),
    ),
    lambda v, k, z, m, t: (
        m.min(),
        np.max(t, axis=-1),
        np.amin(k),
        np.amax(m, (0, 1)),
        (k > 0).max(),
        z.max(),
        np.max(v[:0], initial=3),
        np.ptp(m, 0),
    ),
    lambda v, k, z, m, t: (
        np.any(k),
        (m > 0).all(axis=0),
        np.all(m < 9),
        np.any(v[:0]),
        m.any(1, keepdims=True),
    ),
    lambda v, k, z, m, t: (
        m.argmin(),
        np.argmax(t, 1),
        k.argmax(),
        np.argmin(k / k),
        (k > 0).argmin(),
        m.T.argmax(),
        np.argmax(m, 0, keepdims=True),
    ),
    lambda v, k, z, m, t: (
        m.mean(),
        np.mean(k),
        t.mean(axis=(1, 2)),
        z.mean(),
        np.var(m, 0),
        m.std(ddof=1),
        z.var(),
        np.std(k),
        np.mean(m.astype(np.float16)),
    ),
    lambda v, k, z, m, t: (
        np.average(v, weights=v * v),
        np.average(m, 1, m[0] + 2),
        np.average(k),
        np.median(v),
        np.median(m, 0),
        np.median(m),
    ),
    lambda v, k, z, m, t: (
        np.count_nonzero(k),
        np.count_nonzero(m > 0, axis=1),
        np.trace(m),
        t.trace(0, 1, 2),
    ),
    lambda v, k, z, m, t: (
        np.linalg.norm(m),
        np.linalg.norm(m, axis=1),
        np.linalg.norm(v, 1),
        np.linalg.norm(v, np.inf),
        np.linalg.norm(z),
        np.linalg.norm(m, 1),
        np.linalg.norm(v, 3),
    ),
    lambda v, k, z, m, t: (
        np.cumsum(k),
        m.cumsum(),
        np.cumsum(t, 1),
        np.cumprod(v),
        (k > 0).cumsum(),
        np.cumsum(np.arange(700.0)),
    ),
    lambda v, k, z, m, t: (
        m @ m.T,
        m @ m[0],
        m[:, 0] @ m,
        v @ v,
        t @ m.T,
        t @ t.transpose(0, 2, 1),
        m[:, 0] @ t,
    ),
    lambda v, k, z, m, t: (
        np.dot(k, k),
        np.dot(m, 2),
        m.dot(m.T),
        np.dot(m.T, t),
        np.matmul(k[None], k[:, None]),
        (m > 0) @ (m.T > 0),
    ),
    lambda v, k, z, m, t: (
        z @ z,
        np.vdot(z, z),
        np.outer(z, v) @ np.outer(v, z),
        np.inner(m, m),
        np.outer(m, k),
    ),
    lambda v, k, z, m, t: (
        np.cross(m[:, :3], m[0, 1:]),
        np.cross(v[:3], v[3:6]),
        np.cross(m, m[::-1], axis=0),
    ),
    lambda v, k, z, m, t: (
        np.convolve(v, v[:3]),
        np.convolve(v, v[:4], "same"),
        np.convolve(k[:2], k, "valid"),
    ),
    lambda v, k, z, m, t: (
        np.sort(v),
        np.sort(m, 0),
        np.argsort(k, kind="stable"),
        m.argsort(),
        np.sort(t, None),
        np.sort(k / k),
        np.unique(k),
        np.sort(z),
    ),
    lambda v, k, z, m, t: (
        np.searchsorted(np.sort(v), m),
        np.sort(k).searchsorted(1, side="right"),
        np.digitize(v, [-0.5, 0, 0.5]),
    ),
    lambda v, k, z, m, t: (
        np.interp(m, np.sort(v), v),
        np.interp(0.1, [0, 1], [2, 5]),
        np.interp(v, [-0.1, 0.1], [1, 2], left=7, right=9),
    ),
    lambda v, k, z, m, t: (
        np.histogram(m),
        np.histogram(v, 3, (-0.5, 0.5)),
        np.histogram(k, [-3, 0, 2, 3]),
        np.histogram(v, 4, weights=v),
        np.histogram(k, 2, density=True),
    ),
    lambda v, k, z, m, t: (
        np.bincount(np.abs(k)),
        np.bincount(np.abs(k), v, 9),
        np.bincount(k[:0]),
    ),
    lambda v, k, z, m, t: (
        np.cov(m),
        np.cov(v, k),
        np.cov(m, rowvar=False, bias=True),
        np.cov(v),
        np.corrcoef(m),
    ),
    lambda v, k, z, m, t: (
        np.linalg.solve(m[:, :3], v[:3]),
        np.linalg.inv(t[:, :, 1:]),
        np.linalg.det(m[:, 1:]),
        np.linalg.solve(m[:, :3] + 1j * m[:, 1:], m),
    ),
    lambda v, k, z, m, t: (
        np.linalg.cholesky(m @ m.T + np.eye(3)),
        np.linalg.cholesky(np.outer(z, z.conj()) + np.eye(len(z))),
    ),
    lambda v, k, z, m, t: (
        np.add.reduce(m),
        np.maximum.reduce(m, axis=1),
        np.add.accumulate(v),
        np.subtract.outer(v, k),
        np.minimum.outer(m, v),
    ),
    lambda v, k, z, m, t: (
        sum(v),
        sum(m),
        min(v),
        max(k),
        any(k),
        all(k),
        abs(m),
        divmod(k, 2),
        pow(v, 2),
    ),
    lambda v, k, z, m, t: (
        np.add(k, 1, dtype=np.float32),
        np.multiply(m, 2, out=np.zeros(m.shape)),
        np.sqrt(m, out=np.zeros(m.shape), where=m > 0),
        np.dot(m, m[0], out=np.zeros(3)),
    ),
    lambda v, k, z, m, t: (
        z * z,
        z / z[::-1],
        z**2,
        z**-3,
        z**z,
        2**z,
        abs(z),
        np.conj(z),
        -z,
        z == z[0],
        z + k,
        1j * v.astype(np.float32),
        complex(v[0], 2) * z[1],
    ),
    lambda v, k, z, m, t: (
        v[0].item(),
        float(k[0]),
        int(v[0] * 9),
        bool(k[:1]),
        round(v[0] * 9),
        round(v[0], 2),
        math.sqrt(abs(k[0])),
        z[0].real,
        v[0].astype(np.float32),
    ),
    lambda v, k, z, m, t: (
        v.astype(np.float32) * 0.1,
        v.astype(np.float32) / np.sqrt(2.0),
        v.astype(np.float32) * math.sqrt(len(v)),
        k.astype(np.int8) * 100,
        k / 2,
    ),
]


@pytest.mark.parametrize("number", range(len(CASES)))
def test_a_call_gives_what_numpy_does(number, compute_tier):
    check(CASES[number], *ARGUMENTS)


def test_every_function_of_the_table_has_a_case():
    text = Path(__file__).read_text(encoding="utf-8")
    names = [name.split(".")[-1] for group in table.GROUPS.values() for name in group]
    assert not [name for name in names if not re.search(rf"\.{name}\b", text)]


def test_functions_that_store(compute_tier):
    def stores(m, v, k):
        np.fill_diagonal(m, 5)
        np.copyto(m[1], v[:4])
        v[:2].fill(3)
        np.add.at(v, k, v[::-1])
        np.maximum.at(k, [0, 0, 3], 2)
        m[2].sort()

    check(stores, ARGUMENTS[3], VECTOR, INTEGERS)


def samples(dtype):
    if dtype.kind in "fc":
        real = np.array([0.0, -0.0, 1, -1, 0.5, -2.5, 3, 0.1, 7.25, -0.75, 20, np.inf, np.nan])
        return (real if dtype.kind == "f" else real[:-2] + 1j * np.roll(real[:-2], 3)).astype(dtype)
    return np.array([0, 1, 2, 3, 5, -1, -2, -7, 100, 127, 9, 1, 6]).astype(dtype)


def applied(function, arrays):
    made = ()
    for operands in arrays:
        made += (function(*operands),)
    return made


@pytest.mark.parametrize("name", table.UFUNCS)
def test_each_ufunc_has_numpys_types_and_values(name):
    ufunc, operands = getattr(np, name), []
    for dtype in DTYPES:
        x = samples(dtype) % 100 if name in ("sin", "cos", "tan") and dtype.kind == "u" else samples(dtype)
        given = (x, np.abs(x[::-1]) % 9 if "power" in name and dtype.kind == "i" else x[::-1].copy())[
            : ufunc.nin
        ]
        is_lacking = dtype.kind == "c" and not hasattr(complexes, name) and "logical" not in name
        try:
            in_numpy(ufunc, *given)
        except TypeError:
            continue
        operands += [] if is_lacking or (name == "reciprocal" and dtype.kind in "biu") else [given]
    check(applied, ufunc, tuple(operands))


@pytest.mark.parametrize("left", DTYPES, ids=str)
def test_every_pair_of_dtypes_promotes_and_converts_as_in_numpy(left):
    def mixed(x, others):
        made = (x * 2, x * 0.5, x * 1j, x < 3)
        for y in others:
            made += (x + y, x == y, np.abs(x[2:5] * x[2]).clip(max=100).astype(y.dtype))
        return made

    check(mixed, samples(left)[:11], tuple(samples(right)[:11][::-1].copy() for right in DTYPES), exact=True)


def test_every_float16_converts_and_rounds_as_in_numpy(compute_tier):
    halves = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    between = np.sort(halves[np.isfinite(halves)]).astype(float)
    ties = (between[1:] + between[:-1]) / 2
    doubles = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9), [65519.9, 65520, 1e9]])

    def convert(h, d):
        return (
            h.astype(np.float32),
            d.astype(np.float16),
            d.astype(np.float32).astype(np.float16),
            h * h[::-1],
        )

    check(convert, halves, doubles, exact=True)
