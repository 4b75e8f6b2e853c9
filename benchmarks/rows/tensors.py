"""`matmul` and `mlp`: tensors, against BLAS and PyTorch."""

import numpy as np

import treadle as td
from benchmarks import sides
from benchmarks.contests import Contest, row, uniform
from treadle import nn

CHECKED_ROWS = 8
BATCH, CLASSES = 128, 10


@td.jit
def multiplied(a, b):
    return a @ b


def our_product(machine, a, b):
    """Tensors have only `f32`, so the other types go through NumPy code."""
    if a.dtype != np.float32:
        return sides.on_treadle(multiplied, machine.array(a), machine.array(b))
    device = nn.Device(machine.tier)
    x, y = (device.tensor(each.T).T if np.isfortran(each) else device.tensor(each) for each in (a, b))

    @td.program
    def product():
        return x @ y

    return sides.on_treadle(product)


def cublas_product(a, b):
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    return sides.on_torch(torch.matmul, sides.torch_array(a), sides.torch_array(b))


def product_contest(machine, work, a, b, min_ratio=None):
    checked = np.linspace(0, len(a) - 1, CHECKED_ROWS).astype(int)
    return Contest(
        work=work,
        ours=lambda: our_product(machine, a, b),
        peers=machine.pick(
            gpu={"cuBLAS": lambda: cublas_product(a, b)},
            cpu={"NumPy": lambda: sides.on_host(np.matmul, a, b)},
        ),
        expected=a[checked].astype(np.result_type(a, np.float64)) @ b,
        sample=lambda out: out[checked],
        flops=(8 if a.dtype.kind == "c" else 2) * a.size * (b.size // len(b)),
        min_ratio=min_ratio,
    )


@row("matmul", tiers=("cuda", "webgpu", "cpu"))
def matmul_row(machine):
    n = machine.pick(gpu=4096, cpu=1024, small=64)
    a, b = np.array(uniform(n, n)), np.array(uniform(n, n, seed=1))
    yield product_contest(machine, f"{n}³ f32", a, b, machine.pick(cuda=0.85, gpu=0.6, cpu=0.85))
    yield product_contest(machine, f"{n}³, a @ b.T", a, b.T)
    yield product_contest(machine, f"{n}³, a.T @ b", a.T, b)
    small = np.array(uniform(n // 8, n // 8))
    yield product_contest(
        machine, f"{n // 8}³", small, small.copy(), machine.pick(cuda=0.6, gpu=None, cpu=0.6)
    )
    if machine.tier != "webgpu":
        for x, y, target in ((a, b, 0.85), (small, small, 0.6)):
            wide = x.astype(np.float64), y.astype(np.float64)
            yield product_contest(machine, f"{len(x)}³ f64", *wide, machine.pick(gpu=None, cpu=target))
        yield product_contest(machine, f"{n}³ complex128", a + 1j * b.astype(float), b - 1j * a.astype(float))
        tall = np.array(uniform(4 * n, 4 * n), np.float64)
        yield product_contest(machine, f"{4 * n}² f64 by a vector", tall, tall[0].copy())


def network(library, weights):
    (hidden, inputs), classes = weights["0.weight"].shape, len(weights["2.bias"])
    return library.Sequential(library.Linear(inputs, hidden), library.ReLU(), library.Linear(hidden, classes))


def training_step(model, optimiser, functional):
    def step(x, labels):
        optimiser.zero_grad()
        loss = functional.cross_entropy(model(x), labels)
        loss.backward()
        optimiser.step()
        return loss

    return step


def our_training(machine, weights, x, labels):
    device = nn.Device(machine.tier)
    model = network(nn, weights).to(device)
    model.load_state_dict(weights)
    step = training_step(model, nn.optim.Adam(model.parameters()), nn.functional)
    return sides.on_treadle(td.program(step), device.tensor(x), device.tensor(labels))


def torch_training(machine, weights, x, labels):
    import torch

    place = "cuda" if machine.is_gpu else "cpu"
    model = network(torch.nn, weights).to(place)
    model.load_state_dict({name: torch.tensor(each) for name, each in weights.items()})
    step = training_step(model, torch.optim.Adam(model.parameters()), torch.nn.functional)
    return sides.on_torch(step, torch.tensor(x, device=place), torch.tensor(labels, device=place))


def loss_of(library, weights, x, labels):
    hidden = library.maximum(x @ weights["0.weight"].T + weights["0.bias"], 0)
    scores = hidden @ weights["2.weight"].T + weights["2.bias"]
    scores -= scores.max(axis=1, keepdims=True)
    return (library.log(library.exp(scores).sum(axis=1)) - scores[np.arange(len(x)), labels]).mean()


def jax_training(weights, x, labels):
    import jax

    @jax.jit
    def update(state, x, labels):
        weights, first, second, count = state
        with jax.default_matmul_precision("highest"):
            loss, gradients = jax.value_and_grad(lambda w: loss_of(jax.numpy, w, x, labels))(weights)
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, gradients)
        second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, gradients)
        rate, scale = 1e-3 / (1 - 0.9**count), 1 - 0.999**count
        weights = jax.tree.map(
            lambda w, m, v: w - rate * m / ((v / scale) ** 0.5 + 1e-8), weights, first, second
        )
        return (weights, first, second, count + 1), loss

    zeros = jax.tree.map(np.zeros_like, weights)
    state, x, labels = sides.jax_array(((weights, zeros, zeros, np.float32(1)), x, labels))

    def step():
        nonlocal state
        state, loss = update(state, x, labels)
        return loss

    return sides.on_jax(step)


@row("mlp", tiers=("cuda", "webgpu", "cpu"))
def mlp_row(machine):
    inputs, hidden = machine.pick(gpu=(784, 256), cpu=(784, 256), small=(20, 16))
    random = np.random.default_rng(0)
    shapes = {
        "0.weight": (hidden, inputs),
        "0.bias": (hidden,),
        "2.weight": (CLASSES, hidden),
        "2.bias": (CLASSES,),
    }
    weights = {name: np.float32(random.uniform(-0.05, 0.05, shape)) for name, shape in shapes.items()}
    data = weights, uniform(BATCH, inputs), random.integers(CLASSES, size=BATCH)
    eager = {"PyTorch eager": lambda: torch_training(machine, *data)}
    compiled = {"jax.jit": lambda: jax_training(*data)}
    yield Contest(
        work=f"{inputs}-{hidden}-{CLASSES}, batch {BATCH}, Adam",
        ours=lambda: our_training(machine, *data),
        peers=machine.pick(cuda=eager | compiled, gpu=eager, cpu=eager),
        also=machine.pick(cuda={}, gpu=compiled, cpu={}),
        expected=loss_of(np, *data),
        min_ratio=machine.pick(cuda=1.2, gpu=4, cpu=1.0),
    )
