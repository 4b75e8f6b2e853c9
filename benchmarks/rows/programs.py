"""Rows that fusion and programs are for: `chain`, `cg-small` and `cg-large`."""

import numpy as np

import treadle as td
from benchmarks import sides
from benchmarks.contests import Contest, row, uniform
from benchmarks.rows.streaming import stream_length
from treadle import Array, f32, linalg

TIERS = ("cuda", "webgpu", "cpu")


@td.kernel
def add(a: Array[f32], b: Array[f32], out: Array[f32]) -> None:
    for i in range(len(out)):
        out[i] = a[i] + b[i]


@td.kernel
def multiply(a: Array[f32], b: Array[f32], out: Array[f32]) -> None:
    for i in range(len(out)):
        out[i] = a[i] * b[i]


@td.kernel
def relu(a: Array[f32], out: Array[f32]) -> None:
    for i in range(len(out)):
        out[i] = max(a[i], 0.0)


def fused_chain(a, b, c, out):
    with td.fuse() as scope:
        total, product = scope.scratch(len(out), f32), scope.scratch(len(out), f32)
        add(a, b, total)
        multiply(total, c, product)
        relu(product, out)


def numpy_chain(a, b, c, out):
    np.add(a, b, out=out)
    np.multiply(out, c, out=out)
    return np.maximum(out, 0, out=out)


@row("chain", tiers=TIERS)
def chain_row(machine):
    n = stream_length(machine)
    inputs = uniform(n), uniform(n, seed=1), uniform(n)[::-1] - f32(0.5)

    def ours():
        out = td.zeros(n)
        return sides.on_treadle(fused_chain, *map(td.resident, inputs), out, output=out)

    def with_torch():
        return sides.on_torch(lambda a, b, c: (a + b).mul_(c).relu_(), *map(sides.torch_array, inputs))

    def with_jax():
        import jax

        compiled = jax.jit(lambda a, b, c: jax.numpy.maximum((a + b) * c, 0))
        return sides.on_jax(compiled, *map(sides.jax_array, inputs))

    def with_numpy():
        return sides.on_host(numpy_chain, *inputs, np.empty(n, f32))

    expected = numpy_chain(*inputs, np.empty(n, f32))
    for name, peer, ratio in machine.pick(
        cuda=[("PyTorch", with_torch, 1.8), ("jax.jit", with_jax, 0.98)],
        gpu=[("PyTorch", with_torch, 1.8), ("jax.jit", with_jax, 0.95)],
        cpu=[("NumPy", with_numpy, 3)],
    ):
        yield Contest(
            work=f"relu((a+b)*c) on {n:,} f32, as three calls",
            ours=ours,
            peers={name: peer},
            expected=expected,
            is_exact=True,
            bytes=16 * n,
            min_ratio=ratio,
        )


def poisson(side):
    from scipy import sparse

    line = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return sparse.csr_matrix(sparse.kronsum(line, line), dtype=f32)


def scipy_cg(a, b, iterations):
    from scipy.sparse.linalg import cg

    return cg(a, b, rtol=0, maxiter=iterations)[0]


def cupy_cg(a, b, iterations):
    import inspect

    import cupy
    from cupyx.scipy.sparse import csr_matrix
    from cupyx.scipy.sparse.linalg import cg

    # CuPy 14 renamed `tol`.
    options = {"rtol" if "rtol" in inspect.signature(cg).parameters else "tol": 0.0, "atol": 0.0}
    return sides.on_cupy(
        lambda a, b: cg(a, b, maxiter=iterations, **options)[0], csr_matrix(a), cupy.asarray(b)
    )


def jax_cg(a, b, iterations, *, cusparse):
    """JAX multiplies by a CSR matrix either with cuSPARSE or with a gather and a segment sum of its own."""
    import jax
    from jax.experimental import sparse
    from jax.scipy.sparse.linalg import cg

    def by_cusparse(data, indices, indptr, x):
        return sparse.csr_matvec(sparse.CSR((data, indices, indptr), shape=a.shape), x)

    def by_segments(data, indices, rows, x):
        return jax.ops.segment_sum(data * x[indices], rows, len(x), indices_are_sorted=True)

    @jax.jit
    def solve(b, *matrix):
        product = by_cusparse if cusparse else by_segments
        return cg(lambda x: product(*matrix, x), b, tol=0.0, maxiter=iterations)[0]

    rows = a.indptr if cusparse else a.tocoo().row
    return sides.on_jax(solve, *map(sides.jax_array, (b, a.data, a.indices, rows)))


def cg_contest(machine, side, *, cuda_ratio, gpu_ratio):
    # The CPU takes fewer iterations of the largest problem, of which SciPy needs seconds for 200.
    iterations = machine.pick(gpu=200, cpu=200 if side < 1024 else 40, small=10)
    a, b = poisson(side), uniform(side * side).copy()

    def ours():
        return sides.on_treadle(
            lambda a, b: linalg.cg(a, b, rtol=0, maxiter=iterations).x, linalg.csr(a), td.resident(b)
        )

    on_gpu = {
        "jax.jit": lambda: jax_cg(a, b, iterations, cusparse=False),
        "jax.jit, cuSPARSE": lambda: jax_cg(a, b, iterations, cusparse=True),
        "CuPy": lambda: cupy_cg(a, b, iterations),
    }
    return Contest(
        work=f"one of {iterations} iterations, f32 CSR Poisson on {side} x {side}",
        ours=ours,
        peers=machine.pick(gpu=on_gpu, cpu={"SciPy": lambda: sides.on_host(scipy_cg, a, b, iterations)}),
        expected=scipy_cg(a, b, iterations),
        tolerance=1e-2,
        units=iterations,
        min_ratio=machine.pick(cuda=cuda_ratio, gpu=gpu_ratio, cpu=2),
    )


@row("cg-small", tiers=TIERS)
def cg_small_row(machine):
    for side, on_cuda, on_gpu in [(16, 3, 2)] if machine.is_small else [(128, 3, 2), (512, 4.5, 3)]:
        yield cg_contest(machine, side, cuda_ratio=on_cuda, gpu_ratio=on_gpu)


@row("cg-large", tiers=TIERS)
def cg_large_row(machine):
    yield cg_contest(machine, machine.pick(gpu=2048, cpu=2048, small=64), cuda_ratio=1.2, gpu_ratio=2)
