"""`gradient`: of a cloth's 1,000 steps, of a wave's steps, and of one pass of a stencil."""

import functools

import numpy as np

import treadle as td
from benchmarks import sides
from benchmarks.contests import Contest, row, uniform
from treadle import Array, f32, ivec2, vec2

DT, STIFFNESS, KEPT, GRAVITY = 0.01, 200.0, 0.998, 0.1


@td.kernel
def pull(x: Array[vec2], ends: Array[ivec2], rest: Array[f32], force: Array[vec2]) -> None:
    for s in td.parallel(len(ends)):
        way = x[ends[s].y] - x[ends[s].x]
        tension = STIFFNESS * (1.0 - rest[s] / td.length(way)) * way
        force[ends[s].x] += tension
        force[ends[s].y] -= tension


@td.kernel
def move(force: Array[vec2], x: Array[vec2], v: Array[vec2]) -> None:
    for i in range(len(x)):
        v[i] = KEPT * v[i] + DT * (force[i] - vec2(0.0, GRAVITY))
        x[i] += DT * v[i]
        force[i] = vec2(0.0)


@td.kernel
def displacement(x: Array[vec2], start: Array[vec2]) -> f32:
    total = 0.0
    for i in range(len(x)):
        total += td.dot(x[i] - start[i], x[i] - start[i])
    return total


@td.program
def cloth(rest, start, ends, steps, checkpoint=None):
    x, v, force = td.copy(start), td.zeros_like(start), td.zeros_like(start)
    for _ in td.loop(max_iterations=steps, checkpoint=checkpoint):
        pull(x, ends, rest, force)
        move(force, x, v)
    return displacement(x, start)


def cloth_data(side):
    """A square of masses, each tied to the next along both axes and along one diagonal."""
    at = np.arange(side * side, dtype=np.int32).reshape(side, side)
    pairs = [(at[1:], at[:-1]), (at[:, 1:], at[:, :-1]), (at[1:, 1:], at[:-1, :-1])]
    ends = np.concatenate([np.stack(pair, -1).reshape(-1, 2) for pair in pairs])
    start = np.stack(np.divmod(at.ravel(), side), 1).astype(np.float32) - f32(side / 2)
    lengths = np.linalg.norm(start[ends[:, 1]] - start[ends[:, 0]], axis=1)
    return lengths * (0.95 + 0.1 * uniform(len(ends))), start, ends


def torch_cloth(rest, start, ends, steps):
    import torch

    (first, second), down = ends.long().T.contiguous(), start.new_tensor([0, GRAVITY])
    x, v = start, torch.zeros_like(start)
    for _ in range(steps):
        way = x.index_select(0, second) - x.index_select(0, first)
        tension = (STIFFNESS * (1 - rest / torch.linalg.vector_norm(way, dim=1)))[:, None] * way
        force = torch.zeros_like(x).index_add_(0, first, tension).index_add_(0, second, tension, alpha=-1)
        v = torch.add(KEPT * v, force - down, alpha=DT)
        x = torch.add(x, v, alpha=DT)
    return (x - start).square().sum()


def jax_cloth(rest, start, ends, steps):
    import jax
    import jax.numpy as jnp

    def step(state, _):
        x, v = state
        way = x[ends[:, 1]] - x[ends[:, 0]]
        tension = (STIFFNESS * (1 - rest / jnp.linalg.norm(way, axis=1)))[:, None] * way
        force = jnp.zeros_like(x).at[ends[:, 0]].add(tension).at[ends[:, 1]].add(-tension)
        v = KEPT * v + DT * (force - jnp.array([0, GRAVITY]))
        return (x + DT * v, v), None

    (x, _), _ = jax.lax.scan(step, (start, jnp.zeros_like(start)), length=steps)
    return jnp.square(x - start).sum()


def _advanced(speed, now, before):
    middle = now[1:-1, 1:-1]
    around = now[:-2, 1:-1] + now[2:, 1:-1] + now[1:-1, :-2] + now[1:-1, 2:]
    return 2 * middle - before[1:-1, 1:-1] + speed[1:-1, 1:-1] * (around - 4 * middle)


@td.jit
def wave(speed, start, steps):
    now, before = start.copy(), start.copy()
    for _ in range(steps):
        before[1:-1, 1:-1] = _advanced(speed, now, before)
        now, before = before, now
    return np.sum(now * now)


def wave_data(side):
    return 0.2 + 0.2 * uniform(side, side), np.pad(uniform(side - 2, side - 2, seed=1) - f32(0.5), 1)


def torch_wave(speed, start, steps):
    import torch

    now = before = start
    for _ in range(steps):
        now, before = torch.nn.functional.pad(_advanced(speed, now, before), (1, 1, 1, 1)), now
    return now.square().sum()


def jax_wave(speed, start, steps):
    import jax
    import jax.numpy as jnp

    def step(state, _):
        return (jnp.pad(_advanced(speed, *state), 1), state[0]), None

    return jnp.square(jax.lax.scan(step, (start, start), length=steps)[0][0]).sum()


def _roughness(xp, image, noisy, weight):
    middle = image[1:-1, 1:-1]
    down, across = image[2:, 1:-1] - middle, image[1:-1, 2:] - middle
    return xp.sum(xp.sqrt(down * down + across * across + 1e-3) + weight * (middle - noisy[1:-1, 1:-1]) ** 2)


@td.jit
def roughness(image, noisy, weight):
    """The total variation of an image and its distance from another, which denoising lowers."""
    return _roughness(np, image, noisy, weight)


def torch_roughness(image, noisy, weight):
    import torch

    return _roughness(torch, image, noisy, weight)


def jax_roughness(image, noisy, weight):
    import jax.numpy as jnp

    return _roughness(jnp, image, noisy, weight)


def torch_side(function, arrays, constant, device, dtype=None):
    import torch

    first, *rest = (torch.tensor(x, device=device, dtype=dtype if x.dtype == f32 else None) for x in arrays)
    first.requires_grad_()
    return sides.on_torch(lambda: torch.autograd.grad(function(first, *rest, constant), first)[0])


def jax_side(function, arrays, constant):
    import jax

    return sides.on_jax(
        jax.jit(jax.grad(lambda *given: function(*given, constant))), *sides.jax_array(arrays)
    )


def contests(machine, work, arrays, constant, ours, with_torch, with_jax):
    import torch

    def our_side(function):
        return sides.on_treadle(function, *map(td.resident, arrays), constant)

    exact = torch_side(
        with_torch, arrays, constant, "cuda" if machine.tier == "cuda" else "cpu", torch.float64
    )
    yield Contest(
        work=work,
        ours=lambda: our_side(td.grad(ours)),
        peers=machine.pick(
            gpu={"jax.jit": lambda: jax_side(with_jax, arrays, constant)},
            cpu={"PyTorch": lambda: torch_side(with_torch, arrays, constant, "cpu")},
        ),
        # The peers keep every step, and so repeat none.
        also={
            "Treadle, no checkpoints": lambda: our_side(functools.partial(td.grad(ours), checkpoint=constant))
        }
        if ours is cloth
        else {},
        expected=exact.result(exact.step()),
        tolerance=2e-2,
        min_ratio=machine.pick(gpu=1.2, cpu=10),
    )
    both = td.value_and_grad(ours)
    yield Contest(
        work=f"{work}, against the forward run",
        ours=lambda: our_side(lambda *given: both(*given)[0]),
        peers={"Treadle, forward": lambda: our_side(ours)},
        expected=float(our_side(ours).step()),
        min_ratio=0.25,
    )


@row("gradient", tiers=("cuda", "cpu"))
def gradient_row(machine):
    side, steps = machine.pick(gpu=(128, 1000), cpu=(64, 1000), small=(4, 20))
    work = f"cloth of {side} x {side}, {steps:,} steps"
    yield from contests(machine, work, cloth_data(side), steps, cloth, torch_cloth, jax_cloth)
    side, steps = machine.pick(gpu=(2048, 100), cpu=(512, 100), small=(12, 5))
    work = f"wave on {side} x {side}, {steps} steps"
    yield from contests(machine, work, wave_data(side), steps, wave, torch_wave, jax_wave)
    side = machine.pick(gpu=4096, cpu=2048, small=12)
    work, images = f"total variation of {side} x {side}", (uniform(side, side), uniform(side, side, seed=1))
    yield from contests(machine, work, images, 3, roughness, torch_roughness, jax_roughness)
