"""`mpm`: substeps of a material-point fluid in 2-D. Each repetition starts from the same points."""

import functools

import numpy as np

import treadle as td
from benchmarks import sides
from benchmarks.contests import Contest, row
from treadle import Array, Array2D, f32, mat2, vec2, vec3

STIFFNESS, GRAVITY, WALL, COURANT = 400.0, 9.8, 3, 0.0256
CUDA_BLOCK = 128
CUDA_SOURCE = f"""
#define STIFFNESS {STIFFNESS}f
#define GRAVITY {GRAVITY}f
#define WALL {WALL}
"""
CUDA_SOURCE += r"""
struct __align__(16) Point { float x, y, u, v, c[4]; };

struct Stencil {
    int bx, by;
    float fx, fy, wx[3], wy[3];
    __device__ Stencil(const Point& q, int n) : bx(q.x * n - 0.5f), by(q.y * n - 0.5f) {
        weigh(wx, fx = q.x * n - bx);
        weigh(wy, fy = q.y * n - by);
    }
    __device__ static void weigh(float* w, float f) {
        w[0] = 0.5f * (1.5f - f) * (1.5f - f);
        w[1] = 0.75f - (f - 1) * (f - 1);
        w[2] = 0.5f * (f - 0.5f) * (f - 0.5f);
    }
};

extern "C" __global__ void to_grid(
    const Point* __restrict__ points, const float* __restrict__ volumes, float* grid, int count, int n,
    float dt
) {
    int p = blockIdx.x * blockDim.x + threadIdx.x;
    if (p >= count) return;
    Point q = points[p];
    Stencil s(q, n);
    float stress = -dt * 4 * STIFFNESS * (volumes[p] - 1) * n * n, dx = 1.0f / n;
    for (int i = 0; i < 3; i++) for (int j = 0; j < 3; j++) {
        float w = s.wx[i] * s.wy[j], x = (i - s.fx) * dx, y = (j - s.fy) * dx;
        float* cell = grid + 3 * ((s.bx + i) * n + s.by + j);
        atomicAdd(cell, w * (q.u + (q.c[0] + stress) * x + q.c[1] * y));
        atomicAdd(cell + 1, w * (q.v + q.c[2] * x + (q.c[3] + stress) * y));
        atomicAdd(cell + 2, w);
    }
}

extern "C" __global__ void on_grid(float* grid, float2* flow, int n, float dt) {
    int at = blockIdx.x * blockDim.x + threadIdx.x, i = at / n, j = at % n;
    if (i >= n) return;
    float *cell = grid + 3 * at, mass = cell[2], u = 0, v = 0;
    if (mass > 0) { u = cell[0] / mass; v = cell[1] / mass - dt * GRAVITY; }
    if ((i < WALL && u < 0) || (i > n - WALL && u > 0)) u = 0;
    if ((j < WALL && v < 0) || (j > n - WALL && v > 0)) v = 0;
    flow[at] = make_float2(u, v);
    cell[0] = cell[1] = cell[2] = 0;
}

extern "C" __global__ void to_points(
    Point* points, float* volumes, const float2* __restrict__ flow, int count, int n, float dt
) {
    int p = blockIdx.x * blockDim.x + threadIdx.x;
    if (p >= count) return;
    Point q = points[p], r = {};
    Stencil s(q, n);
    for (int i = 0; i < 3; i++) for (int j = 0; j < 3; j++) {
        float2 g = flow[(s.bx + i) * n + s.by + j];
        float w = s.wx[i] * s.wy[j], x = 4 * n * w * (i - s.fx), y = 4 * n * w * (j - s.fy);
        r.u += w * g.x; r.v += w * g.y;
        r.c[0] += g.x * x; r.c[1] += g.x * y; r.c[2] += g.y * x; r.c[3] += g.y * y;
    }
    r.x = q.x + dt * r.u; r.y = q.y + dt * r.v;
    points[p] = r;
    volumes[p] *= 1 + dt * (r.c[0] + r.c[3]);
}
"""


@td.struct
class Point:
    position: vec2
    velocity: vec2
    affine: mat2


def stencil(position, n):
    """The first of the nine cells around a point, its place from there, and the weights along each axis."""
    base = td.ivec2(position * n - 0.5)
    f = position * n - vec2(base)
    return base, f, (0.5 * (1.5 - f) * (1.5 - f), 0.75 - (f - 1.0) * (f - 1.0), 0.5 * (f - 0.5) * (f - 0.5))


@td.kernel
def to_grid(points: Array[Point], volumes: Array[f32], grid: Array2D[vec3], dt: f32) -> None:
    n = len(grid)
    for p in td.parallel(len(points)):
        q = points[p]
        base, f, w = stencil(q.position, n)
        stress = -dt * 4 * STIFFNESS * (volumes[p] - 1) * n * n
        affine = q.affine + mat2(stress, 0.0, 0.0, stress)
        for i in (0, 1, 2):
            for j in (0, 1, 2):
                momentum = q.velocity + affine @ ((vec2(i, j) - f) * (1 / n))
                grid[base.x + i, base.y + j] += w[i].x * w[j].y * vec3(momentum, 1.0)


@td.kernel
def on_grid(grid: Array2D[vec3], flow: Array2D[vec2], dt: f32) -> None:
    n = len(grid)
    for i, j in td.grid(n, n):
        cell = grid[i, j]
        v = cell.xy / cell.z - vec2(0.0, dt * GRAVITY) if cell.z > 0 else vec2(0.0)
        if (i < WALL and v.x < 0) or (i > n - WALL and v.x > 0):
            v.x = 0.0
        if (j < WALL and v.y < 0) or (j > n - WALL and v.y > 0):
            v.y = 0.0
        flow[i, j], grid[i, j] = v, vec3(0.0)


@td.kernel
def to_points(points: Array[Point], volumes: Array[f32], flow: Array2D[vec2], dt: f32) -> None:
    n = len(flow)
    for p in td.parallel(len(points)):
        position = points[p].position
        base, f, w = stencil(position, n)
        velocity, affine = vec2(0.0), mat2(0.0, 0.0, 0.0, 0.0)
        for i in (0, 1, 2):
            for j in (0, 1, 2):
                share = w[i].x * w[j].y * flow[base.x + i, base.y + j]
                velocity += share
                affine += td.outer(share, 4 * n * (vec2(i, j) - f))
        points[p] = Point(position + dt * velocity, velocity, affine)
        volumes[p] *= 1 + dt * (affine[0, 0] + affine[1, 1])


@td.kernel
def restart(points: Array[Point], volumes: Array[f32], start: Array[Point]) -> None:
    for p in td.parallel(len(points)):
        points[p], volumes[p] = start[p], 1.0


def our_side(start, n, steps):
    @td.program
    def run(start, points, volumes, grid, flow):
        restart(points, volumes, start)
        for _ in td.loop(max_iterations=steps):
            to_grid(points, volumes, grid, COURANT / n)
            on_grid(grid, flow, COURANT / n)
            to_points(points, volumes, flow, COURANT / n)

    start = start.view(Point.dtype)[:, 0]
    fields = (np.zeros(shape, np.float32) for shape in (len(start), (n, n, 3), (n, n, 2)))
    arrays = list(map(td.resident, (start, start, *fields)))
    side = sides.on_treadle(run, *arrays, output=arrays[1])
    side.result = lambda first: arrays[1].read()["velocity"]
    return side


def cuda_side(start, n, steps):
    import cupy

    module, count, dt = cupy.RawModule(code=CUDA_SOURCE), len(start), np.float32(COURANT / n)
    start, points = cupy.asarray(start), cupy.asarray(start)
    volumes, grid, flow = (cupy.zeros(shape, np.float32) for shape in (count, (n, n, 3), (n, n, 2)))
    sizes = np.int32(count), np.int32(n), dt
    launches = [
        (module.get_function(name), (-(-size // CUDA_BLOCK),), (CUDA_BLOCK,), arguments)
        for name, size, arguments in (
            ("to_grid", count, (points, volumes, grid, *sizes)),
            ("on_grid", n * n, (grid, flow, *sizes[1:])),
            ("to_points", count, (points, volumes, flow, *sizes)),
        )
    ] * steps

    def run():
        points[...], volumes[...] = start, 1
        for kernel, blocks, block, arguments in launches:
            kernel(blocks, block, arguments)

    return sides.on_cupy(run, output=points[:, 2:4])


def in_order(points, volumes, grid, flow, start, dt, steps):
    """The same substeps for Numba."""
    n, half = len(grid), np.float32(0.5)
    size, one, w = np.float32(n), np.float32(1), np.empty((2, 3), np.float32)
    points[:], volumes[:] = start, 1
    for _ in range(steps):
        for is_gathering in (False, True):
            for p in range(len(points)):
                x, y, u, v = points[p, 0], points[p, 1], points[p, 2], points[p, 3]
                a, b, c, d = points[p, 4], points[p, 5], points[p, 6], points[p, 7]
                bx, by = np.uint32(x * size - half), np.uint32(y * size - half)
                fx, fy = x * size - np.float32(bx), y * size - np.float32(by)
                for axis, f in enumerate((fx, fy)):
                    w[axis, 0], w[axis, 2] = half * (one + half - f) ** 2, half * (f - half) ** 2
                    w[axis, 1] = np.float32(0.75) - (f - one) ** 2
                if is_gathering:
                    u = v = a = b = c = d = np.float32(0)
                    for i in range(3):
                        for j in range(3):
                            gu, gv = (
                                w[0, i] * w[1, j] * flow[bx + i, by + j, 0],
                                w[0, i] * w[1, j] * flow[bx + i, by + j, 1],
                            )
                            sx, sy = (
                                np.float32(4 * n) * (np.float32(i) - fx),
                                np.float32(4 * n) * (np.float32(j) - fy),
                            )
                            u, v, a, b, c, d = (
                                u + gu,
                                v + gv,
                                a + gu * sx,
                                b + gu * sy,
                                c + gv * sx,
                                d + gv * sy,
                            )
                    for k, each in enumerate((x + dt * u, y + dt * v, u, v, a, b, c, d)):
                        points[p, k] = each
                    volumes[p] *= one + dt * (a + d)
                    continue
                stress = -dt * np.float32(4 * STIFFNESS) * (volumes[p] - one) * size * size
                for i in range(3):
                    for j in range(3):
                        share, sx, sy = (
                            w[0, i] * w[1, j],
                            (np.float32(i) - fx) / size,
                            (np.float32(j) - fy) / size,
                        )
                        grid[bx + i, by + j, 0] += share * (u + (a + stress) * sx + b * sy)
                        grid[bx + i, by + j, 1] += share * (v + c * sx + (d + stress) * sy)
                        grid[bx + i, by + j, 2] += share
            for i in range(0 if is_gathering else n):
                for j in range(n):
                    u, v, mass = np.float32(0), np.float32(0), grid[i, j, 2]
                    if mass > 0:
                        u, v = grid[i, j, 0] / mass, grid[i, j, 1] / mass - dt * np.float32(GRAVITY)
                    flow[i, j, 0] = 0 if (i < WALL and u < 0) or (i > n - WALL and u > 0) else u
                    flow[i, j, 1] = 0 if (j < WALL and v < 0) or (j > n - WALL and v > 0) else v
                    grid[i, j, 0] = grid[i, j, 1] = grid[i, j, 2] = 0


def numba_side(start, n, steps):
    import numba

    fields = [np.zeros(shape, np.float32) for shape in (start.shape, len(start), (n, n, 3), (n, n, 2))]
    peer = numba.njit(fastmath=True, error_model="numpy")(in_order)
    return sides.on_host(peer, *fields, start, np.float32(COURANT / n), steps, output=fields[0][:, 2:4])


def velocities_after(start, n, steps):
    """In `f64`, for points that stay clear of the walls."""
    x, v, affine = start[:, :2].astype(float), start[:, 2:4].astype(float), np.zeros((len(start), 2, 2))
    volumes, dt = np.ones(len(start)), COURANT / n
    for _ in range(steps):
        base = (x * n - 0.5).astype(int)
        f = x * n - base
        w = 0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2
        cells = [((base + at) @ (n, 1), w[at[0]][:, 0] * w[at[1]][:, 1], at - f) for at in np.ndindex(3, 3)]
        stress = (-dt * 4 * STIFFNESS * (volumes - 1) * n * n)[:, None]
        grid = np.zeros((3, n * n))
        for cell, share, away in cells:
            momentum = v + (np.einsum("pij,pj->pi", affine, away) + stress * away) / n
            grid += [np.bincount(cell, share * each, n * n) for each in (*momentum.T, 1)]
        flow = grid[:2].T / np.maximum(grid[2, :, None], 1e-300) - (0, dt * GRAVITY)
        shares = [share[:, None] * flow[cell] for cell, share, _ in cells]
        v = sum(shares)
        affine = 4 * n * sum(g[:, :, None] * cell[2][:, None] for g, cell in zip(shares, cells, strict=True))
        x, volumes = x + dt * v, volumes * (1 + dt * (affine[:, 0, 0] + affine[:, 1, 1]))
    return v


@row("mpm", tiers=("cuda", "webgpu", "cpu"))
def mpm_row(machine):
    large = (2**20, 1024, 4, machine.pick(cuda=0.85, gpu=0.45, cpu=0.7))
    small = (8192, 128, 50, machine.pick(cuda=1.7, gpu=0.7, cpu=0.7))
    for count, n, steps, target in [(256, 32, 3, None)] if machine.is_small else [large, small]:
        start = np.zeros((count, 8), np.float32)
        start[:, :2] = np.random.default_rng(0).uniform(0.2, 0.6, (count, 2))
        start[:, 2:4] = np.sin(9 * start[:, 1::-1]) + np.cos(7 * start[:, :2]) - (0, 1)
        yield Contest(
            work=f"a substep of {count:,} points on {n}², exact",
            ours=functools.partial(our_side, start, n, steps),
            peers=machine.pick(
                gpu={"CUDA C through CuPy": functools.partial(cuda_side, start, n, steps)},
                cpu={"Numba, in order": functools.partial(numba_side, start, n, steps)},
            ),
            expected=velocities_after(start, n, steps),
            tolerance=1e-3,
            units=steps,
            min_ratio=target,
        )
