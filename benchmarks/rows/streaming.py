"""Rows that memory bandwidth bounds: `saxpy`, `sum` and `stencil`."""

import functools

import numpy as np

import treadle as td
from benchmarks import sides
from benchmarks.contests import Contest, row, uniform
from benchmarks.loops import ours as loops
from treadle import Array, Array2D, f32

FACTOR = 1.7


saxpy = td.kernel(loops.saxpy)


@td.kernel
def total(x: Array[f32]) -> f32:
    result = 0.0
    for i in range(len(x)):
        result += x[i]
    return result


@td.kernel
def stencil(u: Array2D[f32], out: Array2D[f32]) -> None:
    h, w = u.shape
    for i in range(1, h - 1):
        for j in range(1, w - 1):
            out[i, j] = 0.2 * (u[i, j] + u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])


def stream_length(machine):
    return machine.pick(gpu=1 << 26, cpu=1 << 25, small=1 << 16)


def our_saxpy(x, y, kernel=saxpy):
    return sides.on_treadle(kernel, FACTOR, x, y, output=y)


def torch_saxpy(x, y):
    y = sides.torch_array(y)
    return sides.on_torch(functools.partial(y.add_, alpha=FACTOR), sides.torch_array(x))


def numba_saxpy(x, y, *, parallel=True):
    from benchmarks.loops.numba_peers import saxpy as peer

    return sides.on_host(sides.in_numba(peer, parallel=parallel), np.float32(FACTOR), x, y, output=y)


def saxpy_contest(machine, n, *, rivals=None, **rest):
    """`rivals` take the place of the usual peers, and are given the arrays."""
    x, y = uniform(n), uniform(n, seed=1)
    arrays = machine.arrays(x, y)
    if machine.is_gpu and not rivals:
        peers = {"PyTorch": lambda: torch_saxpy(x, y)}
    else:
        makers = rivals or {"Numba": numba_saxpy}
        peers = {name: lambda make=make: make(*arrays()) for name, make in makers.items()}
    fields = {"work": f"y += a*x on {n:,} f32", "peers": peers, "bytes": 12 * n} | rest
    return Contest(ours=lambda: our_saxpy(*arrays()), expected=y + FACTOR * x, is_exact=True, **fields)


@row("saxpy")
def saxpy_row(machine):
    yield saxpy_contest(
        machine, stream_length(machine), min_ratio=machine.pick(cuda=0.98, gpu=0.95, cpu=0.97)
    )


def tree_sum(values):
    """For a length that is a power of two."""
    while len(values) > 1:
        values = values[0::2] + values[1::2]
    return values[0]


@row("sum", tiers=("cuda", "webgpu", "cpu"))
def sum_row(machine):
    x = uniform(stream_length(machine))
    arrays = machine.arrays(x)

    def with_cupy():
        import cupy

        return sides.on_cupy(cupy.asarray(x).sum)

    def with_numba():
        import numba

        @sides.in_numba
        def peer(x):
            result = np.float32(0)
            for i in numba.prange(len(x)):
                result += x[i]
            return result

        return sides.on_host(peer, *arrays())

    yield Contest(
        work=f"{len(x):,} f32, ours in tree order",
        ours=lambda: sides.on_treadle(total, *arrays()),
        peers=machine.pick(
            gpu={"CuPy": with_cupy, "PyTorch": lambda: sides.on_torch(sides.torch_array(x).sum)},
            cpu={"Numba": with_numba},
        ),
        expected=tree_sum(x),
        is_exact=True,
        tolerance=1e-2,
        bytes=x.nbytes,
        min_ratio=machine.pick(cuda=0.98, gpu=0.95, cpu=0.97),
    )


def sliced_stencil(u):
    """The interior alone, for NumPy and JAX."""
    return 0.2 * (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


@row("stencil")
def stencil_row(machine):
    u = uniform(*machine.pick(gpu=(8192, 8192), cpu=(4096, 8192), small=(256, 256)))
    yield stencil_contest(machine, u, "", machine.pick(cuda=0.98, gpu=0.95, cpu=0.97))
    if not machine.is_gpu:
        yield stencil_contest(machine, u.T, ", in Fortran order", 0.9)


def stencil_contest(machine, u, layout, min_ratio):
    arrays = machine.arrays(u, np.zeros_like(u))

    def ours():
        given, out = arrays()
        return sides.on_treadle(stencil, given, out, output=out)

    def with_jax():
        import jax

        return sides.on_jax(jax.jit(sliced_stencil), sides.jax_array(u))

    def with_numba():
        import numba

        @sides.in_numba
        def peer(u, out):
            h, w = u.shape
            for i in numba.prange(1, h - 1):
                # Counting from 0 shows Numba that no index is negative, so that it vectorises.
                for j in range(w - 2):
                    out[i, j + 1] = np.float32(0.2) * (
                        u[i, j + 1] + u[i - 1, j + 1] + u[i + 1, j + 1] + u[i, j] + u[i, j + 2]
                    )

        given, out = arrays()
        # The stencil is symmetric, so Numba can follow a Fortran-order array's memory in its transpose.
        views = (given.T, out.T) if np.isfortran(given) else (given, out)
        return sides.on_host(peer, *views, output=out)

    return Contest(
        work=f"5 points on {u.shape[0]} x {u.shape[1]} f32{layout}",
        ours=ours,
        peers=machine.pick(gpu={"jax.jit": with_jax}, cpu={"Numba": with_numba}),
        expected=sliced_stencil(u),
        sample=lambda out: out[1:-1, 1:-1] if out.shape == u.shape else out,
        is_exact=True,
        bytes=2 * u.nbytes,
        min_ratio=min_ratio,
    )
