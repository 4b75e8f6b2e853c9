"""`exactness`: what the same bits on every tier cost. The peer is the same kernel with `math="fast"`."""

import treadle as td
from benchmarks import sides
from benchmarks.contests import Contest, row, uniform
from benchmarks.rows import nbody, streaming
from treadle import Array, f32

FAST = 'Treadle, math="fast"'
TERMS = 256


@td.kernel
def series(x: Array[f32], out: Array[f32]) -> None:
    for i in range(len(out)):
        value = 1.0
        for _ in range(TERMS):
            value = value * x[i] + 0.5
        out[i] = value


def fast(kernel):
    return td.kernel(kernel.py_func, math="fast")


def memory_bound(machine):
    n = streaming.stream_length(machine)
    rivals = {FAST: lambda x, y: streaming.our_saxpy(x, y, fast(streaming.saxpy))}
    return streaming.saxpy_contest(machine, n, work=f"memory-bound: saxpy on {n:,} f32", rivals=rivals)


def multiplications(machine):
    x = uniform(machine.pick(gpu=1 << 24, cpu=1 << 18, small=1 << 10))
    checked = slice(None, None, len(x) // 256)
    expected = 1.0
    for _ in range(TERMS):
        expected = expected * x[checked] + 0.5

    def side(kernel):
        out = machine.array(x)
        return sides.on_treadle(kernel, machine.array(x), out, output=out)

    return Contest(
        work=f"compute-bound: {TERMS} multiplications and additions for each of {len(x):,} f32",
        ours=lambda: side(series),
        peers={FAST: lambda: side(fast(series))},
        expected=expected,
        sample=lambda out: out[checked],
        is_exact=True,
        tolerance=1e-4,
        flops=2 * TERMS * len(x),
    )


def roots_and_divisions(machine):
    bodies = nbody.random_bodies(machine)
    return nbody.nbody_contest(
        bodies,
        work=f"compute-bound: {len(bodies):,} bodies, with a root and a division for each pair",
        ours=lambda: nbody.our_pull(machine, bodies, td.kernel(nbody.pull.py_func)),
        peers={FAST: lambda: nbody.our_pull(machine, bodies)},
    )


@row("exactness", tiers=("cuda", "webgpu", "cpu"))
def exactness_row(machine):
    yield memory_bound(machine)
    yield multiplications(machine)
    yield roots_and_divisions(machine)
