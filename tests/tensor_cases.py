"""Expressions that mean the same to `treadle.nn` and to PyTorch, each with its inputs."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from treadle import nn

OURS = SimpleNamespace(**{name: getattr(nn.functional, name) for name in nn.functional.__all__})
OURS.cat, OURS.stack, OURS.where = nn.cat, nn.stack, nn.where


class Case(NamedTuple):
    function: Callable
    """Takes the library's functions, then a tensor for each input."""
    inputs: tuple
    is_smooth: bool = True
    """Whether finite differences apply."""


def spread(*shape, low=-2.0, high=2.0):
    """Distinct values, none near 0, so that a small step crosses no tie and no kink."""
    size = int(np.prod(shape))
    values = np.linspace(low, high, 2 * (size // 2) + 2)[:size]
    return np.random.default_rng([size, *shape]).permutation(values).reshape(shape).astype(np.float32)


def positive(*shape):
    return spread(*shape, low=0.5, high=2.0)


def case(function, *inputs, is_smooth=True):
    arrays = tuple(spread(*each) if isinstance(each, tuple) else np.asarray(each) for each in inputs)
    return Case(function, arrays, is_smooth)


def each_of(names):
    """One result for several methods, which then compile as one kernel."""
    return lambda F, x: sum(getattr(x, name)() * (at + 1) for at, name in enumerate(names.split()))


TIES = np.float32([[1, 3, 3, 0], [2, 2, -1, 2]])
LABELS = np.array([2, 0, -100, 3, 3])

CASES = {
    "stack and split": case(
        lambda F, x: F.stack([*x.chunk(2, 1), *x.split([2, 2], -1)], -2) * x.split(2)[1].sum(), (3, 4)
    ),
    "gather": case(
        lambda F, x, at: x.gather(1, at) * x.T.gather(0, at.T).T, (3, 4), np.array([[3, 3], [0, 1]])
    ),
    "index_add": case(
        lambda F, x, at, y: x.index_add(1, at, y, alpha=2), (2, 3), np.array([2, 0, 2, 2]), (2, 4)
    ),
    "cumsum and tril": case(
        lambda F, x: x.cumsum(1).tril(1) * x.cumsum(0).tril(-1) + x.cumsum(-1), (2, 3, 4)
    ),
    "norms": case(
        lambda F, x: x.norm() + x.norm(1, 0) + x.norm(3, 1, True) + x.norm(np.inf) + x.norm(0), (3, 4)
    ),
    "constant padding": case(lambda F, x: F.pad(F.silu(x), (2, -1, 0, 1), value=0.5), (2, 3, 4)),
    "other paddings": case(
        lambda F, x: sum(F.pad(x, (2, 1, 0, 2), mode) for mode in ("reflect", "replicate", "circular")),
        (2, 3, 4),
    ),
    "arithmetic": case(
        lambda F, a, b: (a + b) * (a - b) / b - (2 - a) * 3 + 1 / b, (2, 3, 4), positive(3, 1)
    ),
    "one times many": case(lambda F, a, b: a * b, (1,), (5, 4)),
    "no axes": case(lambda F, a, b: (a * b).sum().exp().reshape(()).sum(0), (), (3,)),
    "the same twice": case(lambda F, a: a * a + a @ a.T + a.T, (3, 3)),
    "powers": case(lambda F, a, b: a**b + a**2 + a**3 + a**0.5 + a**-1 + a**1.7 + 2**b, positive(6), (6,)),
    "floors": case(
        lambda F, a: a % 0.7 + each_of("floor ceil trunc round sign")(F, a), (8,), is_smooth=False
    ),
    "exponentials": case(each_of("exp expm1 sinh cosh tanh sigmoid erf"), (9,)),
    "logarithms": case(each_of("log log1p log2 log10 sqrt rsqrt reciprocal"), positive(9)),
    "angles": case(each_of("sin cos tan asin acos atan"), spread(9, low=-0.7, high=0.7)),
    "kinks": case(lambda F, x: each_of("abs relu neg")(F, x) + x.clamp(-1, 1.2), (8,)),
    "pairs": case(
        lambda F, a, b: a.atan2(b) + a.hypot(b) + a.maximum(b) - 2 * a.minimum(b), (2, 4), positive(4)
    ),
    "ties": case(
        lambda F, x: x.maximum(x[0]) + x.amax(1, True) + x.max(1, True)[0] + x.min(), TIES, is_smooth=False
    ),
    "gelu": case(lambda F, x: F.gelu(x) + 2 * F.gelu(x, approximate="tanh"), (9,)),
    "where": case(
        lambda F, a, b: F.where((a > 0) & ~(b >= 1), a, b) + a.masked_fill(b < 0, 2.0), (3, 4), (4,)
    ),
    "comparisons": case(lambda F, x: ((x == 2) | (x <= 0) ^ (x != x[0])).sum(0), TIES, is_smooth=False),
    "integers": case(lambda F, k, x: (k // 2 + k % 3 - abs(k)) * x + k / 4, [-7, 0, 5], (3,)),
    "sums": case(
        lambda F, x: x.sum((0, 2), True) + x.mean(1, True) + x.sum() + x.var(-1, keepdim=True), (3, 4, 5)
    ),
    "long sums": case(lambda F, x: x.mean(0)[:, None] + x.T.mean(1) + x.mean(), (1100, 3), is_smooth=False),
    "extremes": case(lambda F, x: x.max(1).values + x.amin((1,)) + x.max(), (3, 4, 2)),
    "positions": case(
        lambda F, x: x.argmax(1) * 100 + x.argmin() + x.min(1).indices * 10, TIES, is_smooth=False
    ),
    "positions of NaN": case(
        lambda F, x: x.argmax(0) + x.argmin(0), np.float32([1, np.nan, 5, np.nan]), is_smooth=False
    ),
    "views": case(lambda F, x: x.permute(2, 0, 1).reshape(4, -1).transpose(0, 1).flatten()[None], (2, 3, 4)),
    "six axes": case(lambda F, x: x.permute(5, 0, 3, 1, 4, 2) * 2, (2, 1, 3, 2, 2, 2)),
    "slices": case(lambda F, x: x[1:, ::2, -1] + x[0, None, 1:3, 0] + x[..., 2][:2, :1], (3, 4, 5)),
    "lookups": case(
        lambda F, x, k: x[:, k].sum(1) + x[k, k].sum(0) + x[[0, 0, -1], :, k], (3, 3, 3), [2, -1, 0]
    ),
    "cat": case(lambda F, a, b: F.cat([a, b.T, a], 1), (2, 3), (4, 2)),
    "matmul": case(lambda F, a, b: a @ b, (7, 9), (9, 11)),
    "batched matmul": case(lambda F, a, b: a @ b.transpose(-1, -2), (2, 1, 3, 3, 4), (2, 1, 5, 4)),
    "vector products": case(lambda F, a, v: (a @ v) @ v + (v @ a).sum(1) + v @ v, (2, 3, 3), (3,)),
    "linear": case(lambda F, x, w, b: F.linear(x, w, b), (2, 3, 4), (5, 4), (5,)),
    "softmax": case(lambda F, x: F.softmax(x, 1) + F.log_softmax(x, -1), (2, 3, 4)),
    "large softmax": case(
        lambda F, x: F.softmax(x * 1e4, 1) + F.log_softmax(x + 1e4, 1), (2, 40), is_smooth=False
    ),
    "layer_norm": case(lambda F, x, w, b: F.layer_norm(x, (2, 4), w, b), (3, 2, 4), (2, 4), (2, 4)),
    "embedding": case(lambda F, k, w: F.embedding(k, w), [[1, 3, 1], [0, 1, 3]], (5, 3)),
    "padded embedding": case(
        lambda F, k, w: F.embedding(k, w, padding_idx=1), [1, 3, 1], (5, 3), is_smooth=False
    ),
    "conv2d": case(lambda F, x, w, b: F.conv2d(x, w, b, padding=1), (2, 2, 4, 5), (3, 2, 3, 3), (3,)),
    "strided conv2d": case(
        lambda F, x, w: F.conv2d(x, w, None, (2, 1), (0, 2), (1, 2), 2), (4, 5, 4), (2, 2, 2, 3)
    ),
    "max_pool2d": case(lambda F, x: F.max_pool2d(x, 3, 2, 1), (1, 2, 5, 4)),
    "tied max_pool2d": case(lambda F, x: F.max_pool2d(x, 2), TIES[None], is_smooth=False),
    "avg_pool2d": case(
        lambda F, x: F.avg_pool2d(x, 3, 2, 1) + F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), (2, 5, 4)
    ),
    "pools rounded up": case(
        lambda F, x: (
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True)
            + F.avg_pool2d(x, 3, 2, 1, True)
            + F.avg_pool2d(x, 3, 2, 1, True, False)
            + F.avg_pool2d(x, 3, 2, 1, True, divisor_override=5)
        ),
        (1, 6, 5),
    ),
    "keywords": case(
        lambda F, a, b: (
            (+a).add(b, alpha=2).sub(b.mT.t(), alpha=3).pow(exponent=2).copysign(b) + a.std(0, unbiased=False)
        ),
        (3, 2),
        spread(3, 2)[::-1].copy(),
    ),
    "rounded quotients": case(
        lambda F, k: sum(x.div(-2, rounding_mode=how) for how in ("floor", "trunc") for x in (k, k * 1.5)),
        [-7, -4, 0, 1, 5],
        is_smooth=False,
    ),
    "cross_entropy": case(lambda F, x, k: F.cross_entropy(x, k), (5, 4), LABELS),
    "weighted cross_entropy": case(
        lambda F, x, k, w: F.cross_entropy(x, k, w.detach(), label_smoothing=0.2),
        (5, 4),
        LABELS,
        positive(4),
        is_smooth=False,
    ),
    "cross_entropy of images": case(
        lambda F, x, k: F.cross_entropy(x, k, reduction="none"), (2, 3, 2), [[0, 2], [1, 1]]
    ),
    "soft cross_entropy": case(
        lambda F, x, p: F.cross_entropy(x, p, label_smoothing=0.1), (5, 4), positive(5, 4)
    ),
    "mse_loss": case(
        lambda F, a, b: F.mse_loss(a, b) + F.mse_loss(a, b, reduction="sum"), (3, 2), positive(3, 2)
    ),
    "empty batch": case(lambda F, x, w: F.softmax(F.linear(x, w).relu(), 1).sum(0), (0, 3), (4, 3)),
    "empty sum": case(lambda F, a, b: a @ b + F.cat([a, a[:, 5:]], 1).sum(), (2, 0), (0, 3)),
    "empty images": case(lambda F, x, w: F.max_pool2d(F.conv2d(x, w), 2), (0, 1, 4, 4), (2, 1, 3, 3)),
    "empty lookup": case(lambda F, k, w: F.layer_norm(F.embedding(k, w), (3,)), np.zeros(0, int), (5, 3)),
}


def weights_for(result):
    return positive(*result.shape)


def with_gradients(device, case):
    """The result, and the gradients of its weighted sum."""
    tensors = [device.tensor(each, requires_grad=each.dtype == np.float32) for each in case.inputs]
    result = case.function(OURS, *tensors)
    if result.requires_grad:
        result.backward(weights_for(result))
    return result.data(), [None if each.grad is None else each.grad.data() for each in tensors]
