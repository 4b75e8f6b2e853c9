"""`mlp` and `training`: a step of Adam. A recorded one meets the peers' compiled forms, if they have any."""

import functools

import numpy as np

import treadle as td
from benchmarks import sides
from benchmarks.contests import Contest, row, uniform
from treadle import nn

CLASSES = 10


def perceptron(library, inputs, hidden):
    return library.Sequential(library.Linear(inputs, hidden), library.ReLU(), library.Linear(hidden, CLASSES))


def convolutional(library, side, channels):
    return library.Sequential(
        library.Conv2d(1, channels, 3, padding=1),
        library.ReLU(),
        library.MaxPool2d(2),
        library.Conv2d(channels, 2 * channels, 3, padding=1),
        library.ReLU(),
        library.MaxPool2d(2),
        library.Flatten(),
        library.Linear(2 * channels * (side // 4) ** 2, CLASSES),
    )


def transformer(library, width, heads):
    """One block, and a classifier of its mean token. PyTorch has its fused attention."""
    functional = library.functional

    def attention(q, k, v):
        if library is not nn:
            return functional.scaled_dot_product_attention(q, k, v)
        return functional.softmax(q @ k.transpose(2, 3) * (width // heads) ** -0.5, -1) @ v

    class Block(library.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = library.LayerNorm(width), library.LayerNorm(width)
            self.qkv, self.mix = library.Linear(width, 3 * width), library.Linear(width, width)
            self.up, self.down = library.Linear(width, 4 * width), library.Linear(4 * width, width)
            self.head = library.Linear(width, CLASSES)

        def forward(self, x):
            batch, tokens, _ = x.shape
            parts = self.qkv(self.first(x)).reshape(batch, tokens, 3, heads, -1).permute(2, 0, 3, 1, 4)
            x = x + self.mix(attention(parts[0], parts[1], parts[2]).transpose(1, 2).reshape(x.shape))
            x = x + self.down(functional.gelu(self.up(self.second(x))))
            return self.head(x.mean(1))

    return Block()


def training_step(model, optimiser, functional):
    def step(x, labels):
        optimiser.zero_grad()
        loss = functional.cross_entropy(model(x), labels)
        loss.backward()
        optimiser.step()
        return loss

    return step


def our_training(machine, network, weights, x, labels, *, is_recorded):
    device = nn.Device(machine.tier)
    model = network(nn).to(device)
    model.load_state_dict(weights)
    step = training_step(model, nn.optim.Adam(model.parameters()), nn.functional)
    return sides.on_treadle(
        td.program(step) if is_recorded else step, device.tensor(x), device.tensor(labels)
    )


def torch_model(network, weights):
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    model = network(torch.nn)
    model.load_state_dict({name: torch.tensor(each) for name, each in weights.items()})
    return model


def torch_training(machine, network, weights, x, labels, *, is_graph=False):
    import torch

    place = "cuda" if machine.is_gpu else "cpu"
    model = torch_model(network, weights).to(place)
    optimiser = torch.optim.Adam(model.parameters(), fused=True, capturable=is_graph)
    step = training_step(model, optimiser, torch.nn.functional)
    side = sides.as_cuda_graph if is_graph else sides.on_torch
    return side(step, torch.tensor(x, device=place), torch.tensor(labels, device=place))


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


def first_loss(network, weights, x, labels):
    import torch

    scores = torch_model(network, weights)(torch.tensor(x))
    return torch.nn.functional.cross_entropy(scores, torch.tensor(labels)).item()


def step_contests(machine, work, network, shape, *, targets, with_jax=False):
    """`targets` are those of the eager step and of the recorded one."""
    random = np.random.default_rng(0)
    named = network(nn).state_dict().items()
    weights = {name: np.float32(random.uniform(-0.05, 0.05, each.shape)) for name, each in named}
    data = weights, uniform(*shape), random.integers(CLASSES, size=shape[0])
    eager = {"PyTorch eager": lambda: torch_training(machine, network, *data)}
    compiled = {"PyTorch, as a CUDA graph": lambda: torch_training(machine, network, *data, is_graph=True)}
    if with_jax:
        compiled["jax.jit"] = lambda: jax_training(*data)
    for is_recorded, target in zip((False, True), targets, strict=True):
        yield Contest(
            work=f"{work}, {'recorded' if is_recorded else 'eager'}",
            ours=functools.partial(our_training, machine, network, *data, is_recorded=is_recorded),
            peers=compiled if is_recorded and machine.is_gpu else eager,
            expected=loss_of(np, *data) if with_jax else first_loss(network, *data),
            min_ratio=target,
        )


@row("mlp", tiers=("cuda", "webgpu", "cpu"))
def mlp_row(machine):
    batch, inputs, hidden = machine.pick(gpu=(128, 784, 256), cpu=(128, 784, 256), small=(128, 20, 16))
    return step_contests(
        machine,
        f"{inputs}-{hidden}-{CLASSES}, batch {batch}",
        lambda library: perceptron(library, inputs, hidden),
        (batch, inputs),
        targets=(None, machine.pick(cuda=1.2, gpu=0.6, cpu=None)),
        with_jax=True,
    )


@row("training", tiers=("cuda", "cpu"))
def training_row(machine):
    targets = machine.pick(gpu=(None, None), cpu=(0.5, 1.2))
    batch, side, channels = (2, 8, 2) if machine.is_small else (32, 28, 8)
    yield from step_contests(
        machine,
        f"a CNN of {channels} and {2 * channels} channels, {batch} images of {side} x {side}",
        lambda library: convolutional(library, side, channels),
        (batch, 1, side, side),
        targets=targets,
    )
    batch, tokens, width = (2, 4, 8) if machine.is_small else (8, 32, 64)
    yield from step_contests(
        machine,
        f"a transformer block of width {width}, {batch} sequences of {tokens}",
        lambda library: transformer(library, width, 4),
        (batch, tokens, width),
        targets=targets,
    )
