"""Corners in which it is easy to differ from NumPy without a sign."""

import copy

import numpy as np
import pytest

import treadle as td
from tests.ndarrays.comparing import check

BYTES, LINE, TABLE = np.array([100, 255], np.uint8), np.arange(1.0, 4), np.arange(8.0).reshape(2, 4)


def greatest(v):
    best = -1
    for value in v:
        if value > best:
            best = value
    return int(best)


def least(v):
    best = 10**9
    for value in v:
        best = min(best, value)
    return int(best)


def permuted(a, b, n):
    """The loop is emitted for each array that `b` may be, and is parallel for only one of them."""
    if n % 2:
        b = (b[0:2] > 1).astype(b.dtype) + np.ones_like(b)
    for i in range(3):
        a[[0, -1, 0]] += a[[-1, 1, 1]]
        b[i:2:-1] = 1


def bump(view):
    view += 1


def bump_in_place(d):
    d += 1
    d[...] = d * 2


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (greatest, [np.array([1, 7], np.uint32)]),
        (permuted, [np.arange(95.0).reshape(19, 5), np.arange(2), 2]),
        (least, [np.array([5, 9], np.int16)]),
        (lambda v, k: (int(min(v[1], 300)), int(max(v[0], k)), max(v[0], 3)), [BYTES, -2]),
        (lambda t: bump(t[:, 1:].reshape(2, -1)), [np.zeros((2, 3, 2))]),
        (lambda t: bump(t[:, 1:].reshape(-1)), [np.zeros((2, 3, 2))]),
        (lambda a: bump(a.reshape(2, 2, 2)[0]), [np.asfortranarray(TABLE)]),
        (lambda a: (bump(a[:, :4].ravel()), bump(a[:1, :3].ravel()), bump(a[:, :3].ravel()), 0), [TABLE]),
        (lambda a: (bump(a[:, ::2].reshape(-1)), bump(a[:, ::2].ravel()), 0), [TABLE]),
        (bump_in_place, [np.array(2.5)]),
        (lambda x, d: (np.sum(x, out=d), x[2, ...])[1], [LINE, np.array(0.0)]),
        (lambda d: np.zeros(d) + d[...], [np.array(2)]),
        (lambda v, n: (np.array([v[0], n]), np.array([v[0], v[1]]) * 2, np.array([2**63])), [BYTES, 300]),
        (lambda v: (np.array([v[0], 0.1]), np.array([]), v[[]]), [np.ones(1, np.float32)]),
        (lambda a, k: a[[k[0], 0]], [TABLE, np.ones(1, np.int32)]),
        (lambda v: (np.round(v // 2, -1), np.round(v > 100)), [BYTES]),
        (lambda x, y, n: np.sum(x if n > 2 else y), [LINE, LINE + 1, 3]),
        (lambda x, n: (x * 2**-n, 2**n, x[: n << 40]), [LINE, 3]),
        (lambda t: np.median(t, (0, 2)), [np.arange(24.0).reshape(2, 3, 4) ** 2]),
        (lambda v: np.histogram(v, 2)[0], [np.array([1, 2], np.float16)]),
    ],
)
def test_it_gives_what_numpy_does(function, arguments, compute_tier):
    check(function, *arguments, exact=True)


def store(a, value):
    a[0] = value


def add_a_row(x):
    x += x[None]


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (lambda v, n: v % n, [BYTES, 256]),
        (lambda v: np.minimum(v, 300), [BYTES]),
        (lambda: np.full(2, -1, np.uint32), []),
        (store, [BYTES, 300]),
        (lambda x, out: np.sum(x, out=out), [LINE, TABLE]),
        (lambda m, out: np.dot(m[0], m, out=out), [np.eye(4), TABLE]),
        (lambda x, out: np.copyto(out, x), [LINE, np.zeros(3, int)]),
        (lambda x: np.concatenate((x, x), dtype=int), [LINE]),
        (lambda m: store(np.diagonal(m), 5), [np.eye(2)]),
        (add_a_row, [LINE]),
    ],
)
def test_it_raises_what_numpy_does(function, arguments):
    with pytest.raises((ValueError, TypeError, OverflowError)) as expected:
        function(*copy.deepcopy(arguments))
    with pytest.raises(next(x for x in (ValueError, TypeError, OverflowError) if expected.errisinstance(x))):
        td.jit(function)(*copy.deepcopy(arguments))


def test_the_array_that_a_loop_ends_with_is_the_argument_if_it_is_in_numpy(compute_tier):
    @td.jit
    def swapped(u, steps):
        v = u + 1
        for _ in range(steps):
            v[:] = v + 0
            u, v = v, u
        return u, v[1:]

    for steps in (0, 1, 2, 2, 3):
        assert (swapped(LINE, steps)[0] is LINE) == (steps % 2 == 0)


def test_a_program_sees_changes_to_an_array_that_its_function_captures(compute_tier):
    weights = np.ones(3)
    scaled = td.jit(lambda x: x * weights)

    @td.program
    def program(x):
        return scaled(x)

    for value in (1, 1, 5):
        weights[:] = value
        np.testing.assert_array_equal(program(LINE), LINE * value)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "float16", "complex64"])
def test_every_dtype_can_be_saved_stored_and_printed(dtype, compute_tier, tmp_path, capsys):
    doubled, x = (
        td.jit(lambda x: x + x),
        (np.array([1.1, 0, -3]) * (1 + 0.5j * (dtype[0] == "c"))).astype("c16"),
    )
    x = (x if dtype[0] == "c" else x.real if dtype[0] == "f" else np.abs(x)).astype(dtype)

    @td.program
    def program(x):
        return doubled(x)

    program.plan(x).save(tmp_path / "doubled.trdl")
    np.testing.assert_array_equal(td.load(tmp_path / "doubled.trdl")(x), x + x, strict=True)
    (resident := td.resident(x))[1:2] = x[0].item()
    assert resident.read()[1] == x[0]

    def show(x):
        for value in x:
            print(value, f"{value:.2f}", x.dtype)

    show(x)
    expected = capsys.readouterr().out
    td.jit(show)(x)
    assert capsys.readouterr().out == expected


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_matrix_is_refused_since_its_operators_differ():
    with pytest.raises(TypeError, match="asarray"):
        td.jit(lambda m: m * m)(np.matrix(TABLE))
