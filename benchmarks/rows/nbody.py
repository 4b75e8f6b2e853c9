"""`nbody`: all pairs of gravitating bodies, which arithmetic bounds."""

import math

import numpy as np

import treadle as td
from benchmarks import sides
from benchmarks.contests import Contest, row, uniform
from benchmarks.loops.cuda_peers import OPTIONS
from treadle import Array, vec3, vec4

SOFTENING = 0.01
FLOPS_PER_PAIR = 20
"""The customary count."""
CHECKED_BODIES = 32
CUDA_BLOCK = 128
INVERSE_ROOTS = {"fast": "rsqrtf(x)", "exact": "(1.0f / sqrtf(x))"}

CUDA_SOURCE = r"""
extern "C" __global__ void pull(
    const float4* __restrict__ bodies, float* __restrict__ out, int n, float softening
) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    float4 own = bodies[i];
    float ax = 0.0f, ay = 0.0f, az = 0.0f;
    for (int j = 0; j < n; j++) {
        float4 other = bodies[j];
        float dx = other.x - own.x, dy = other.y - own.y, dz = other.z - own.z;
        float inverse = INVERSE_ROOT(softening + dx * dx + dy * dy + dz * dz);
        float weight = other.w * inverse * inverse * inverse;
        ax += dx * weight; ay += dy * weight; az += dz * weight;
    }
    out[3 * i] = ax; out[3 * i + 1] = ay; out[3 * i + 2] = az;
}
"""


@td.kernel(math="fast")
def pull(bodies: Array[vec4], out: Array[vec3]) -> None:
    """A body is its position, then its mass."""
    for i in range(len(bodies)):
        own = bodies[i].xyz
        acceleration = vec3(0.0)
        for j in range(len(bodies)):
            other = bodies[j]
            d = other.xyz - own
            inverse = 1.0 / math.sqrt(SOFTENING + d.x * d.x + d.y * d.y + d.z * d.z)
            acceleration += d * (other.w * inverse * inverse * inverse)
        out[i] = acceleration


def our_pull(machine, bodies, kernel=pull):
    out = machine.array(np.zeros((len(bodies), 3), np.float32))
    return sides.on_treadle(kernel, machine.array(bodies), out, output=out)


def cuda_pull(bodies, maths):
    import cupy

    n = len(bodies)
    peer = cupy.RawKernel(
        f"#define INVERSE_ROOT(x) {INVERSE_ROOTS[maths]}{CUDA_SOURCE}", "pull", options=OPTIONS[maths]
    )
    out = cupy.zeros((n, 3), cupy.float32)
    args = (cupy.asarray(bodies), out, np.int32(n), np.float32(SOFTENING))
    return sides.on_cupy(peer, (math.ceil(n / CUDA_BLOCK),), (CUDA_BLOCK,), args, output=out)


def numba_pull(bodies):
    """With one array for each component, which is the layout that Numba vectorises best."""
    import numba

    @sides.in_numba
    def peer(x, y, z, mass, out):
        for i in numba.prange(len(x)):
            ax, ay, az = np.float32(0), np.float32(0), np.float32(0)
            for j in range(len(x)):
                dx, dy, dz = x[j] - x[i], y[j] - y[i], z[j] - z[i]
                inverse = np.float32(1) / np.sqrt(np.float32(SOFTENING) + dx * dx + dy * dy + dz * dz)
                weight = mass[j] * inverse * inverse * inverse
                ax += dx * weight
                ay += dy * weight
                az += dz * weight
            out[i, 0], out[i, 1], out[i, 2] = ax, ay, az

    out = np.zeros((len(bodies), 3), np.float32)
    return sides.on_host(peer, *bodies.T.copy(), out, output=out)


def nbody_contest(bodies, **fields):
    checked = np.linspace(0, len(bodies) - 1, CHECKED_BODIES).astype(int)
    d = bodies[:, :3].astype(np.float64) - bodies[checked, np.newaxis, :3]
    weights = bodies[:, 3] * (SOFTENING + (d * d).sum(axis=2)) ** -1.5
    return Contest(
        expected=np.einsum("ij,ijk->ik", weights, d),
        sample=lambda out: out[checked],
        tolerance=1e-3,
        flops=FLOPS_PER_PAIR * len(bodies) ** 2,
        **fields,
    )


def random_bodies(machine):
    return uniform(machine.pick(gpu=65536, cpu=4096, small=256), 4)


@row("nbody", tiers=("cuda", "webgpu", "cpu"))
def nbody_row(machine):
    bodies = random_bodies(machine)
    yield nbody_contest(
        bodies,
        work=f'{len(bodies):,} bodies, math="fast"',
        ours=lambda: our_pull(machine, bodies),
        peers=machine.pick(
            gpu={"CUDA C through CuPy": lambda: cuda_pull(bodies, "fast")},
            cpu={"Numba": lambda: numba_pull(bodies)},
        ),
        min_ratio=machine.pick(cuda=0.95, gpu=None, cpu=0.97),
    )
    if machine.is_gpu:
        yield nbody_contest(
            bodies,
            work=f"{len(bodies):,} bodies, in the default maths",
            ours=lambda: our_pull(machine, bodies, td.kernel(pull.py_func)),
            peers={"CUDA C, --fmad=false": lambda: cuda_pull(bodies, "exact")},
            min_ratio=machine.pick(cuda=0.9, gpu=0.6, cpu=None),
        )
