"""The module for each function. Parameters start as PyTorch's do, from `nn.manual_seed`'s numbers."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from treadle.nn import functional, rules
from treadle.nn.conversion import value_of
from treadle.nn.devices import Seeds
from treadle.nn.layouts import Shape, integers
from treadle.nn.modules import Module, Parameter
from treadle.nn.tensors import Tensor, require_tensor
from treadle.nn.unfolding import pair, sweeps_of


def _require_sizes(shape: Shape) -> None:
    if min(integers(shape, "a layer's sizes")) < 0:
        raise ValueError(f"a layer's sizes cannot be negative, but its weight would have the shape {shape}")


def _weight_and_bias(shape: Shape, has_bias: bool) -> tuple[Parameter, Parameter | None]:
    """Draws both uniformly between plus and minus 1 / sqrt(fan-in), as PyTorch does."""
    _require_sizes(shape)
    bound = 1 / math.sqrt(max(math.prod(shape[1:]), 1))

    def drawn(shape: Shape) -> Parameter:
        return Parameter((2 * Seeds.host.random(shape, np.float32) - 1) * bound)

    return drawn(shape), drawn(shape[:1]) if has_bias else None


class Linear(Module):
    """A fully connected layer, which computes `input @ weight.T + bias`.

    Its parameter `weight` has the shape `(out_features, in_features)`. With `bias=False` it has no `bias`.
    """

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight, self.bias = _weight_and_bias((out_features, in_features), bias)

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight, self.bias)


class Conv2d(Module):
    """A layer that applies `nn.functional.conv2d`, with its own parameters `weight` and `bias`."""

    _lacking: ClassVar = {"padding_mode": "zeros"}

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"`groups`, {groups}, must divide the channels, {in_channels} and {out_channels}"
            )
        sweeps_of(kernel_size, stride, padding, dilation)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = pair(kernel_size, "kernel_size")
        self.stride, self.dilation, self.groups = pair(stride, "stride"), pair(dilation, "dilation"), groups
        self.padding = padding if isinstance(padding, str) else pair(padding, "padding", 0)
        shape = out_channels, in_channels // groups, *self.kernel_size
        self.weight, self.bias = _weight_and_bias(shape, bias)

    def forward(self, input: Tensor) -> Tensor:
        geometry = self.stride, self.padding, self.dilation, self.groups
        return functional.conv2d(input, self.weight, self.bias, *geometry)


class Embedding(Module):
    """A layer that looks integer indices up in its parameter `weight`, a table of vectors.

    The table has the shape `(num_embeddings, embedding_dim)`. The row `padding_idx` starts as zeros, and gets
    no gradient.
    """

    _lacking: ClassVar = {"max_norm": None, "scale_grad_by_freq": False, "sparse": False}

    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        _require_sizes((num_embeddings, embedding_dim))
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"`padding_idx` {padding_idx} is none of the {num_embeddings} rows")
        rows = Seeds.host.standard_normal((num_embeddings, embedding_dim), np.float32)
        if padding_idx is not None:
            self.padding_idx = padding_idx % num_embeddings
            rows[padding_idx] = 0
        self.weight = Parameter(rows)

    def forward(self, input: Tensor) -> Tensor:
        return functional.embedding(input, self.weight, self.padding_idx)


class LayerNorm(Module):
    """A layer that applies `nn.functional.layer_norm`, with its own parameters `weight` and `bias`.

    With `elementwise_affine=False` it has neither.
    """

    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, elementwise_affine: bool = True, bias: bool = True
    ) -> None:
        self.normalized_shape, self.eps = integers(normalized_shape, "`normalized_shape`"), eps
        self.elementwise_affine = elementwise_affine
        self.weight = Parameter(np.ones(self.normalized_shape)) if elementwise_affine else None
        self.bias = Parameter(np.zeros(self.normalized_shape)) if elementwise_affine and bias else None

    def forward(self, input: Tensor) -> Tensor:
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class BatchNorm2d(Module):
    """A layer that normalises each channel of an input of the shape `(batch, channels, height, width)`.

    In training mode it uses the batch's mean and variance, and moves its buffers `running_mean` and
    `running_var` towards them by the share `momentum`. In evaluation mode it uses those buffers. With
    `affine` it then scales and shifts by its parameters `weight` and `bias`.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        _require_sizes((num_features,))
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.weight = Parameter(np.ones(num_features)) if affine else None
        self.bias = Parameter(np.zeros(num_features)) if affine else None
        self.running_mean: Any
        self.running_var: Any
        self.num_batches_tracked: Any
        starts = {
            "running_mean": np.zeros(num_features),
            "running_var": np.ones(num_features),
            "num_batches_tracked": 0,
        }
        for name, start in starts.items():
            self.register_buffer(name, Tensor(value_of(start), None) if track_running_stats else None)

    def forward(self, input: Tensor) -> Tensor:
        if require_tensor(input, "the input").ndim != 4 or input.shape[1] != self.num_features:
            raise ValueError(
                f"BatchNorm2d: the input's shape must be (batch, {self.num_features}, height, width), "
                f"not {input.shape}"
            )
        if self.training or self.running_mean is None:
            if input.numel() <= self.num_features:
                raise ValueError(
                    f"BatchNorm2d needs several values for each channel to train, not the shape {input.shape}"
                )
            y = input._then(rules.standardise, (0, 2, 3), float(self.eps))
            if self.training and self.track_running_stats:
                self._track(input.detach())
        else:
            y = (input - self.running_mean[:, None, None]) * (
                self.running_var[:, None, None] + self.eps
            ).rsqrt()
        y = y if self.weight is None else y * self.weight[:, None, None]
        return y if self.bias is None else y + self.bias[:, None, None]

    def _track(self, x: Tensor) -> None:
        self.num_batches_tracked.add_(1)
        share = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
        for running, now in ((self.running_mean, x.mean((0, 2, 3))), (self.running_var, x.var((0, 2, 3)))):
            running.copy_((1 - share) * running + share * now)


class Dropout(Module):
    """A layer that applies `nn.functional.dropout` in training mode, and otherwise changes nothing."""

    _lacking: ClassVar = {"inplace": False}

    def __init__(self, p: float = 0.5) -> None:
        self.p = p

    def forward(self, input: Tensor) -> Tensor:
        return functional.dropout(input, self.p, self.training)


class Flatten(Module):
    """A layer that merges the axes from `start_dim` to `end_dim`. By default the batch axis stays."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return require_tensor(input, "the input").flatten(self.start_dim, self.end_dim)


class _FunctionalModule(Module):
    """A module that calls a function of `functional`, and keeps that function's options as attributes."""

    _function: ClassVar[Callable[..., Tensor]]
    _inputs: ClassVar[int]

    def __init_subclass__(cls, function: Callable[..., Tensor] | None = None, inputs: int = 1) -> None:
        if function:
            cls._function, cls._inputs = staticmethod(function), inputs

    def __init__(self, *args: Any, **options: Any) -> None:
        try:
            bound = inspect.signature(type(self)._function).bind(*[None] * self._inputs, *args, **options)
        except TypeError as error:
            raise TypeError(f"{type(self).__name__}: {error}") from None
        bound.apply_defaults()
        if bound.arguments.get("stride", 1) is None:
            bound.arguments["stride"] = bound.arguments["kernel_size"]
        self._options = tuple(bound.arguments)[self._inputs :]
        vars(self).update((name, bound.arguments[name]) for name in self._options)

    def forward(self, *inputs: Tensor, **named: Tensor) -> Tensor:
        return type(self)._function(*inputs, **named, **{name: getattr(self, name) for name in self._options})


class ReLU(_FunctionalModule, function=functional.relu):
    """A layer that applies `nn.functional.relu`, and is made with that function's option `inplace`."""


class GELU(_FunctionalModule, function=functional.gelu):
    """A layer that applies `nn.functional.gelu`, and is made with that function's option `approximate`."""


class SiLU(_FunctionalModule, function=functional.silu):
    """A layer that applies `nn.functional.silu`, and is made with that function's option `inplace`."""


class Sigmoid(_FunctionalModule, function=functional.sigmoid):
    """A layer that applies `nn.functional.sigmoid`. It has no options."""


class Tanh(_FunctionalModule, function=functional.tanh):
    """A layer that applies `nn.functional.tanh`. It has no options."""


class Softmax(_FunctionalModule, function=functional.softmax):
    """A layer that applies `nn.functional.softmax`, and is made with that function's option `dim`."""


class LogSoftmax(_FunctionalModule, function=functional.log_softmax):
    """A layer that applies `nn.functional.log_softmax`, and is made with that function's option `dim`."""


class MaxPool2d(_FunctionalModule, function=functional.max_pool2d):
    """A layer that applies `nn.functional.max_pool2d`, and is made with the arguments that follow `input`."""

    _lacking: ClassVar = {"return_indices": False}


class AvgPool2d(_FunctionalModule, function=functional.avg_pool2d):
    """A layer that applies `nn.functional.avg_pool2d`, and is made with the arguments that follow `input`."""


class CrossEntropyLoss(_FunctionalModule, function=functional.cross_entropy, inputs=2):
    """A module that applies `nn.functional.cross_entropy` when it is called with `(input, target)`.

    It is made with that function's other arguments.
    """


class MSELoss(_FunctionalModule, function=functional.mse_loss, inputs=2):
    """A module that applies `nn.functional.mse_loss` when it is called with `(input, target)`.

    It is made with that function's option `reduction`.
    """
