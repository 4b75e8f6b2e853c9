"""`scatter`: floats added at random places, exactly and in any order."""

import functools

import numpy as np

import treadle as td
from benchmarks import sides
from benchmarks.contests import Contest, row
from treadle import Array, f32, i32

CUDA_BLOCK = 256
CUDA_SOURCE = r"""
extern "C" __global__ void scatter(
    float* out, const int* __restrict__ keys, const float* __restrict__ terms, int n
) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) atomicAdd(&out[keys[i]], terms[i]);
}
"""


@td.kernel
def exactly(out: Array[f32], keys: Array[i32], terms: Array[f32]) -> None:
    for i in td.parallel(len(keys)):
        out[keys[i]] += terms[i]


@td.kernel
def in_any_order(out: Array[f32], keys: Array[i32], terms: Array[f32]) -> None:
    for i in td.unordered(len(keys)):
        out[keys[i]] += terms[i]


def our_side(machine, kernel, *arrays):
    out, keys, terms = map(machine.array, arrays)
    return sides.on_treadle(kernel, out, keys, terms, output=out)


def cuda_side(*arrays):
    import cupy

    out, keys, terms = map(cupy.asarray, arrays)
    peer, blocks = cupy.RawKernel(CUDA_SOURCE, "scatter"), -(-len(keys) // CUDA_BLOCK)
    return sides.on_cupy(peer, (blocks,), (CUDA_BLOCK,), (out, keys, terms, np.int32(len(keys))), output=out)


def numba_side(out, keys, terms):
    """With unsigned keys, which spare it the test for a negative index."""
    import numba

    @numba.njit
    def peer(out, keys, terms):
        for i in range(len(keys)):
            out[keys[i]] += terms[i]

    return sides.on_host(peer, out := out.copy(), keys.view(np.uint32), terms, output=out)


@row("scatter", tiers=("cuda", "webgpu", "cpu"))
def scatter_row(machine):
    rng, n = np.random.default_rng(0), machine.pick(gpu=2**24, cpu=2**24, small=2**12)
    terms = rng.standard_normal(n, np.float32)
    kernels = {"exact": (exactly, machine.pick(cuda=0.7, gpu=0.35, cpu=0.7))}
    kernels |= (
        {"unordered": (in_any_order, machine.pick(cuda=0.95, gpu=0.6, cpu=None))} if machine.is_gpu else {}
    )
    for size in (n >> 10, n >> 3):
        arrays = np.zeros(size, np.float32), rng.integers(0, size, n, np.int32), terms
        for name, (kernel, target) in kernels.items():
            yield Contest(
                work=f"{n:,} f32 into {size:,}, {name}",
                ours=functools.partial(our_side, machine, kernel, *arrays),
                peers=machine.pick(
                    gpu={"CUDA C through CuPy": functools.partial(cuda_side, *arrays)},
                    cpu={"Numba, in order": functools.partial(numba_side, *arrays)},
                ),
                expected=np.bincount(arrays[1], terms, size),
                min_ratio=target,
            )
