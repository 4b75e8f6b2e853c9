"""Six ordinary loops in `math="fast"`, and in the default maths."""

import functools
from math import erf, prod

import numpy as np

import treadle as td
from benchmarks import sides
from benchmarks.contests import Contest, row, uniform
from benchmarks.loops import cuda_peers, ours

TIERS = ("cuda", "webgpu", "cpu")
CHECKED = 4096
SMALL_LOOP = 1 << 16
"""With more iterations, one thread is never Numba's best form."""
BLOCKS = {1: (256,), 2: (32, 8), 3: (128, 2, 1)}


@functools.cache
def cuda_module(math):
    import cupy

    return cupy.RawModule(code=cuda_peers.SOURCE, options=cuda_peers.OPTIONS[math])


def plain(array):
    """Structs as rows of floats."""
    return array.view(np.float32).reshape(len(array), -1) if array.dtype.names else array


def contests(machine, name, arrays, space, more=(), libraries=None, cpu_ratio=0.97, **fields):
    """The last array is the result. `space` is the index space, and CUDA's kernel takes `more` after it.

    `libraries` are more peers for `math="fast"` on a GPU.
    """
    fresh = machine.arrays(*arrays)

    def treadle(math):
        given = fresh()
        side = sides.on_treadle(td.kernel(getattr(ours, name), math=math), *given)
        side.result = lambda first: plain(np.asarray(given[-1]))
        return side

    def numba(parallel):
        from benchmarks.loops import numba_peers

        # An unsigned index spares Numba the test for a negative one.
        given = [x.view(np.uint32) if x.dtype == np.int32 else x for x in map(plain, fresh())]
        peer = sides.in_numba(getattr(numba_peers, name), parallel=parallel)
        return sides.on_host(peer, *given, output=given[-1])

    def cuda(math):
        import cupy

        given, block = [cupy.asarray(plain(each)) for each in arrays], BLOCKS[len(space)]
        grid = tuple(-(-extent // size) for extent, size in zip(space[::-1], block, strict=True))
        args = (*given, *map(np.int32, (*space, *more)))
        return sides.on_cupy(cuda_module(math).get_function(name), grid, block, args, output=given[-1])

    fields = {"tolerance": 1e-4, "sample": lambda result: result[:CHECKED]} | fields
    on_cpu = {"Numba, parallel": lambda: numba(True)}
    if prod(space) <= SMALL_LOOP:
        on_cpu["Numba"] = lambda: numba(False)
    yield Contest(
        ours=lambda: treadle("fast"),
        peers=machine.pick(gpu={"CUDA C through CuPy": lambda: cuda("fast")} | (libraries or {}), cpu=on_cpu),
        also={} if machine.is_gpu else {"Treadle, default maths": lambda: treadle("exact")},
        min_ratio=machine.pick(cuda=0.95, gpu=None, cpu=cpu_ratio),
        **fields,
    )
    if machine.is_gpu:
        yield Contest(
            ours=lambda: treadle("exact"),
            peers={"CUDA C, --fmad=false": lambda: cuda("exact")},
            min_ratio=machine.pick(cuda=0.9, gpu=0.6, cpu=None),
            **fields | {"work": f"{fields['work']}, in the default maths"},
        )


@row("black-scholes", tiers=TIERS)
def black_scholes_row(machine):
    n = machine.pick(gpu=1 << 24, cpu=1 << 22, small=CHECKED)
    price, strike, years = uniform(3, n) * np.float32([[25], [99], [9]]) + np.float32([[5], [1], [0.25]])
    s, k, t = (each[:CHECKED].astype(float) for each in (price, strike, years))
    spread, cdf = ours.VOLATILITY * np.sqrt(t), np.vectorize(lambda x: 0.5 + 0.5 * erf(x / 2**0.5))
    d1 = (np.log(s / k) + (ours.RATE + 0.5 * ours.VOLATILITY**2) * t) / spread
    expected = s * cdf(d1) - k * np.exp(-ours.RATE * t) * cdf(d1 - spread)
    arrays = price, strike, years, np.zeros(n, np.float32)
    yield from contests(
        machine, "black_scholes", arrays, (n,), work=f"{n:,} options", expected=expected, bytes=16 * n
    )


@row("mandelbrot", tiers=TIERS)
def mandelbrot_row(machine):
    n = machine.pick(gpu=4096, cpu=1024, small=64)
    every = np.arange(0, n, n // 64)
    c = (3 * every / n - 2) + 1j * (2 * every / n - 1)[:, np.newaxis]
    z, escapes = np.zeros_like(c), np.zeros(c.shape)
    for _ in range(ours.MOST_ESCAPES):
        escapes += (inside := abs(z) <= 2)
        z = np.where(inside, z * z + c, z)
    yield from contests(
        machine,
        "mandelbrot",
        [np.zeros((n, n), np.int32)],
        (n, n),
        work=f"{n} x {n}, up to {ours.MOST_ESCAPES} steps",
        # Rounding moves single points near the boundary, so bands of rows are compared.
        expected=escapes.reshape(8, -1).mean(axis=1),
        sample=lambda result: result[:: n // 64, :: n // 64].reshape(8, -1).mean(axis=1),
        tolerance=0.02,
    )


@row("heat", tiers=TIERS)
def heat_row(machine):
    return heat_contests(machine, machine.pick(gpu=(256, 512, 512), cpu=(128, 512, 512), small=(8, 16, 16)))


def heat_contests(machine, shape, **fields):
    u = uniform(*shape)
    middle = u[1, 1:-1, 1:-1]
    around = (
        u[0, 1:-1, 1:-1]
        + u[2, 1:-1, 1:-1]
        + u[1, :-2, 1:-1]
        + u[1, 2:, 1:-1]
        + u[1, 1:-1, :-2]
        + u[1, 1:-1, 2:]
    )
    yield from contests(
        machine,
        "heat",
        (u, np.zeros(shape, np.float32)),
        shape,
        work=f"7 points on {' x '.join(map(str, shape))} f32",
        expected=middle + ours.DIFFUSION * (around - 6 * middle),
        sample=lambda result: result[1, 1:-1, 1:-1],
        bytes=2 * u.nbytes,
        **fields,
    )


@row("csr", tiers=TIERS)
def csr_row(machine):
    return csr_contests(machine, machine.pick(gpu=1 << 21, cpu=1 << 20, small=CHECKED))


def csr_contests(machine, n, **fields):
    generator = np.random.default_rng(0)
    lengths = generator.integers(4, 13, n)
    starts = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    near = np.repeat(np.arange(n, dtype=np.int32), lengths) + generator.integers(
        -500, 500, starts[-1], np.int32
    )
    columns, values, x = near % n, uniform(len(near)), uniform(n, seed=1)
    end = starts[CHECKED]
    yield from contests(
        machine,
        "csr",
        (starts, columns, values, x, np.zeros(n, np.float32)),
        (n,),
        work=f"{n:,} rows of 4 to 12 entries, in a band",
        expected=np.add.reduceat(values[:end] * x[columns[:end]], starts[:CHECKED]),
        bytes=8 * len(values) + 12 * n,
        **fields,
    )


@row("small-loops", tiers=("cpu",))
def small_loops_row(machine):
    yield from heat_contests(machine, (25, 25, 25), cpu_ratio=0.9)
    yield from csr_contests(machine, CHECKED, cpu_ratio=0.9)


def torch_distances(points):
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    points = sides.torch_array(points)
    return sides.on_torch(torch.cdist, points, points)


def jax_distances(points, *, by_product):
    import jax
    import jax.numpy as jnp

    @jax.jit
    def distances(p):
        if not by_product:
            return jnp.sqrt(((p[:, None] - p) ** 2).sum(axis=2))
        squares, products = (p * p).sum(axis=1), jnp.matmul(p, p.T, precision="highest")
        return jnp.sqrt(jnp.maximum(squares[:, None] + squares - 2 * products, 0))

    return sides.on_jax(distances, sides.jax_array(points))


@row("pairwise", tiers=TIERS)
def pairwise_row(machine):
    n, dimensions = machine.pick(gpu=8192, cpu=2048, small=64), 16
    points = uniform(n, dimensions)
    yield from contests(
        machine,
        "pairwise",
        (points, np.zeros((n, n), np.float32)),
        (n, n),
        (dimensions,),
        libraries={
            "torch.cdist": lambda: torch_distances(points),
            "jax.jit": lambda: jax_distances(points, by_product=False),
            "jax.jit, by a product": lambda: jax_distances(points, by_product=True),
        },
        # A distance that comes from a product loses half its digits near 0.
        peer_tolerance=2e-3,
        work=f"{n:,} points of {dimensions} dimensions",
        expected=np.linalg.norm(points[:8, np.newaxis] - points, axis=2),
        sample=lambda result: result[:8],
        flops=3 * dimensions * n * n,
    )


@row("particles", tiers=TIERS)
def particles_row(machine):
    n = machine.pick(gpu=1 << 23, cpu=1 << 22, small=CHECKED)
    fields = uniform(n, 8) + np.float32(0.5)
    position, velocity, mass, age = np.split(fields[:CHECKED], [3, 6, 7], axis=1)
    velocity = velocity - position * (ours.DT / mass)
    yield from contests(
        machine,
        "particles",
        [fields.view(ours.Particle.dtype).reshape(n)],
        (n,),
        work=f"{n:,} structs of 32 bytes",
        expected=np.hstack([position + velocity * ours.DT, velocity, mass, age + ours.DT]),
        tolerance=1e-6,
        bytes=2 * fields.nbytes,
    )
