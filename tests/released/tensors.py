"""Tensors: results, gradients, and steps of the optimisers."""

import numpy as np

import treadle as td
from tests.released.making import Cases, floats, integers
from treadle import nn
from treadle.nn import functional as F

cases = Cases()


def _add(name, function, *inputs):
    """A tuple among the inputs is the shape of a tensor whose gradient is wanted."""

    def case(tier):
        device = nn.Device(tier)
        tensors = [
            device.tensor(floats(seed, *each, low=-2.0, high=2.0), requires_grad=True)
            if isinstance(each, tuple)
            else device.tensor(each)
            for seed, each in enumerate(inputs)
        ]
        result = function(*tensors)
        result.backward(floats(99, *result.shape or [1]).reshape(result.shape))
        return {"result": result, "gradients": [each.grad for each in tensors]}

    cases[name] = case


def _each(x, names):
    return sum(getattr(x, name)() * (at + 0.1) for at, name in enumerate(names.split()))


LABELS = integers(1, 12, low=0, high=7)

_add("arithmetic", lambda a, b: (a + b) * (a - 0.1) / (b * b + 1) - 1 / 3 + a**2 + b % 0.7, (5, 7), (7,))
_add("exponentials", lambda x: _each(x, "exp expm1 sinh cosh tanh sigmoid erf"), (40,))
_add("logarithms", lambda x: _each(x.abs() + 0.1, "log log1p log2 log10 sqrt rsqrt reciprocal"), (40,))
_add(
    "angles", lambda x, y: _each(x / 3, "sin cos tan asin acos atan") + x.atan2(y) + x.hypot(y), (40,), (40,)
)
_add(
    "kinks", lambda a, b: nn.where(a > b, a.relu(), b.clamp(-1, 0.3)) + a.maximum(b) * a.floor(), (40,), (40,)
)
_add("gelu", lambda x: F.gelu(x) + F.gelu(x, approximate="tanh"), (40,))
_add("sums", lambda x: x.sum(0) + x.mean((0, 1)) + x.mean(), (70, 3, 5))
_add("spreads", lambda x: x.var(1) + x.std(dim=1, unbiased=False) + x.amax(1) + x.min(1).values, (6, 50))
_add("views", lambda a, b: nn.cat([a.permute(2, 0, 1)[1:, ::2].flatten(1), b.T], 0) * 0.3, (3, 4, 5), (8, 2))
_add("matmul", lambda a, b: a @ b, (37, 45), (45, 19))
_add("long_matmul", lambda a, b: a @ b, (2, 3, 1000), (1000, 5))
_add("softmax", lambda x: F.softmax(x, 1) + F.log_softmax(x, 0), (6, 50))
_add("layer_norm", lambda x, w, b: F.layer_norm(x, (40,), w, b), (6, 40), (40,), (40,))
_add("embedding", lambda k, w: F.embedding(k, w), LABELS, (7, 5))
_add("conv2d", lambda x, w, b: F.conv2d(x, w, b, (2, 1), 1), (2, 3, 7, 6), (4, 3, 3, 3), (4,))
_add("pools", lambda x: F.max_pool2d(x, 3, 2, 1) + F.avg_pool2d(x, 3, 2, 1), (2, 2, 7, 6))
_add("cross_entropy", lambda x, k: F.cross_entropy(x, k, label_smoothing=0.1), (12, 7), LABELS)


@cases
def seeded_layers(tier):
    nn.manual_seed(5)
    layers = nn.Sequential(nn.Linear(5, 4), nn.Conv2d(2, 3, 3), nn.Embedding(6, 4), nn.LayerNorm(4))
    x = nn.Device(tier).tensor(floats(1))
    return layers.to(x.device).state_dict(), F.dropout(x, 0.3), F.dropout(x, 0.3)


def _add_training(name, make_optimiser, *, is_recorded=False):
    def case(tier):
        device = nn.Device(tier)
        model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).to(device)
        shapes = {key: each.shape for key, each in model.state_dict().items()}
        model.load_state_dict({key: floats(at, *shapes[key]) / 8 for at, key in enumerate(sorted(shapes))})
        optimiser = make_optimiser(model.parameters())

        def step(x, y):
            optimiser.zero_grad()
            loss = F.mse_loss(model(x), y)
            loss.backward()
            optimiser.step()
            return loss

        run = td.program(step) if is_recorded else step
        batches = [[device.tensor(floats(seed, 10, size)) for size in (6, 3)] for seed in range(10, 14)]
        return {"losses": np.array([run(*batch).data() for batch in batches]), **model.state_dict()}

    cases[name] = case


_add_training("sgd", lambda params: nn.optim.SGD(params, 0.03, 0.9, weight_decay=0.01, nesterov=True))
_add_training("adam", lambda params: nn.optim.Adam(params, 0.01, weight_decay=0.1))
_add_training("recorded_adamw", lambda params: nn.optim.AdamW(params, 0.01, (0.8, 0.99)), is_recorded=True)
