"""`chain`: three calls that a fuse scope makes one."""

import numpy as np

import treadle as td
from benchmarks import sides
from benchmarks.contests import Contest, row, uniform
from benchmarks.rows.streaming import stream_length
from treadle import Array, f32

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

    on_gpu = {"jax.jit": with_jax, "PyTorch": with_torch}
    yield Contest(
        work=f"relu((a+b)*c) on {n:,} f32, as three calls",
        ours=ours,
        peers=machine.pick(gpu=on_gpu, cpu={"NumPy": with_numpy}),
        expected=numpy_chain(*inputs, np.empty(n, f32)),
        is_exact=True,
        bytes=16 * n,
        min_ratio=machine.pick(cuda=0.98, gpu=0.95, cpu=None),
    )
