"""`neighbours`: indexing points in 3-D, and one pass that sums the density of each, as SPH does."""

import functools
import math

import numpy as np

import treadle as td
from benchmarks import sides
from benchmarks.contests import Contest, row, uniform
from treadle import Array, f32, spatial, vec3

NEIGHBOURS = 32
"""On average."""
CHECKED_POINTS = 64
CUDA_BLOCK = 128
CUDA_SOURCE = r"""
__device__ int along(float x, int side) { return min(max(int(x * side), 0), side - 1); }

extern "C" __global__ void choose_cells(const float* __restrict__ points, unsigned* cells, int n, int side) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    const float* p = points + 3 * i;
    cells[i] = (along(p[2], side) * side + along(p[1], side)) * side + along(p[0], side);
}

extern "C" __global__ void arrange(
    const float* __restrict__ points, const unsigned* __restrict__ cells, const long long* __restrict__ order,
    float4* sorted, int* starts, int n, int side
) {
    int k = blockIdx.x * blockDim.x + threadIdx.x;
    if (k > n) return;
    int last = k < n ? cells[order[k]] : side * side * side;
    for (int cell = k ? cells[order[k - 1]] + 1 : 0; cell <= last; cell++) starts[cell] = k;
    if (k == n) return;
    int i = order[k];
    sorted[k] = make_float4(points[3 * i], points[3 * i + 1], points[3 * i + 2], __int_as_float(i));
}

extern "C" __global__ void sum_densities(
    const float4* __restrict__ sorted, const int* __restrict__ starts, float* out, int n, int side,
    float limit
) {
    int k = blockIdx.x * blockDim.x + threadIdx.x;
    if (k >= n) return;
    float4 p = sorted[k];
    int x = along(p.x, side), y = along(p.y, side), z = along(p.z, side);
    float density = 0;
    for (int layer = max(z - 1, 0); layer <= min(z + 1, side - 1); layer++)
        for (int row = max(y - 1, 0); row <= min(y + 1, side - 1); row++) {
            const int* run = starts + (layer * side + row) * side;
            for (int j = run[max(x - 1, 0)], stop = run[min(x + 2, side)]; j < stop; j++) {
                float4 q = sorted[j];
                float dx = p.x - q.x, dy = p.y - q.y, dz = p.z - q.z;
                float gap = limit - (dx * dx + dy * dy + dz * dz);
                if (gap >= 0) density += gap * gap * gap;
            }
        }
    out[__float_as_int(p.w)] = density;
}
"""


@td.kernel
def sum_densities(points: Array[vec3], grid: spatial.Grid, limit: f32, out: Array[f32]) -> None:
    for k in td.parallel(len(points), assume_independent=True):
        i = grid.order[k]
        own, density = points[i], f32(0)
        for j in grid.near(own):
            d = own - points[j]
            gap = limit - td.dot(d, d)
            density += gap * gap * gap
        out[i] = density


@td.kernel
def sum_by_rank(points: Array[vec3], grid: spatial.Grid, limit: f32, out: Array[f32]) -> None:
    for k in td.parallel(len(points), assume_independent=True):
        own, density = grid.position(k), f32(0)
        for j in grid.ranks_near(own):
            d = own - grid.position(j)
            gap = limit - td.dot(d, d)
            density += gap * gap * gap
        out[grid.order[k]] = density


def our_side(points, radius, kernel):
    @td.program
    def run(points, out):
        kernel(points, spatial.grid(points, radius), radius * radius, out)

    return sides.on_treadle(run, td.resident(points), out := td.zeros(len(points)), output=out)


def cuda_side(points, radius):
    """It knows that the points lie in the unit cube, and so needs no hashing."""
    import cupy

    module, n, side = cupy.RawModule(code=CUDA_SOURCE), len(points), int(1 / radius)
    choose, arrange, total = map(module.get_function, ("choose_cells", "arrange", "sum_densities"))
    points, cells, out = cupy.asarray(points), cupy.empty(n, np.uint32), cupy.empty(n, np.float32)
    arranged, starts = cupy.empty((n, 4), np.float32), cupy.empty(side**3 + 1, np.int32)
    launch, sizes = ((n // CUDA_BLOCK + 1,), (CUDA_BLOCK,)), (np.int32(n), np.int32(side))

    def run():
        choose(*launch, (points, cells, *sizes))
        arrange(*launch, (points, cells, cupy.argsort(cells), arranged, starts, *sizes))
        total(*launch, (arranged, starts, out, *sizes, np.float32(radius * radius)))

    return sides.on_cupy(run, output=out)


def scipy_side(points, radius):
    from scipy.spatial import KDTree

    def run():
        i, j = KDTree(points).query_pairs(radius, output_type="ndarray").T
        shares = (radius * radius - ((points[i] - points[j]) ** 2).sum(axis=1)) ** 3
        return radius**6 + np.bincount(i, shares, len(points)) + np.bincount(j, shares, len(points))

    return sides.on_host(run)


@row("neighbours", tiers=("cuda", "webgpu", "cpu"))
def neighbours_row(machine):
    points = uniform(n := machine.pick(gpu=2**20, cpu=2**17, small=2**10), 3)
    radius = (NEIGHBOURS / n * 3 / (4 * math.pi)) ** (1 / 3)
    gaps = (radius**2 - ((points.astype(float) - each) ** 2).sum(axis=1) for each in points[:CHECKED_POINTS])
    expected = np.array([(each[each >= 0] ** 3).sum() for each in gaps])
    for method, kernel in (("`near`", sum_densities), ("`ranks_near`", sum_by_rank)):
        yield Contest(
            work=f"a grid of {n:,} points, and their densities by {method}",
            ours=functools.partial(our_side, points, radius, kernel),
            peers=machine.pick(
                gpu={"CUDA C, sorted by CuPy": functools.partial(cuda_side, points, radius)},
                cpu={"SciPy's k-d tree": functools.partial(scipy_side, points, radius)},
            ),
            expected=expected,
            sample=lambda out: out[:CHECKED_POINTS],
            tolerance=1e-4,
            min_ratio=machine.pick(cuda=0.9, gpu=None, cpu=None),
        )
