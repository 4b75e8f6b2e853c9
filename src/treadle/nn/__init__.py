"""Tensors with gradients, modules and optimisers, with PyTorch's names, on any tier.

From the bottom up: `graph` defers kernel calls on flat arrays, which tensors see through `layouts`. A rule,
as in `pointwise` and `rules`, adds an operation's nodes and says how to differentiate it, and `autograd`
joins those into a backward pass. `hazards` keeps the deferred work in order with changes in place. `Tensor`
is built in three steps: `variables`, `program_hooks` and `tensors`.
"""

from treadle.nn import functional, optim
from treadle.nn.autograd import no_grad
from treadle.nn.custom import op
from treadle.nn.devices import manual_seed
from treadle.nn.files import load, save
from treadle.nn.layers import (
    GELU,
    AvgPool2d,
    BatchNorm2d,
    Conv2d,
    CrossEntropyLoss,
    Dropout,
    Embedding,
    Flatten,
    LayerNorm,
    Linear,
    LogSoftmax,
    MaxPool2d,
    MSELoss,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Tanh,
)
from treadle.nn.modules import Module, ModuleList, Parameter, Sequential
from treadle.nn.tensors import Device, Tensor, cat, ones, randn, stack, where, zeros

split, chunk, gather, index_add = Tensor.split, Tensor.chunk, Tensor.gather, Tensor.index_add
"""These are the tensor's methods of the same names, as functions that take the tensor first."""
cumsum, tril, norm = Tensor.cumsum, Tensor.tril, Tensor.norm
"""These are the tensor's methods of the same names, as functions that take the tensor first."""

__all__ = [
    "GELU",
    "AvgPool2d",
    "BatchNorm2d",
    "Conv2d",
    "CrossEntropyLoss",
    "Device",
    "Dropout",
    "Embedding",
    "Flatten",
    "LayerNorm",
    "Linear",
    "LogSoftmax",
    "MSELoss",
    "MaxPool2d",
    "Module",
    "ModuleList",
    "Parameter",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "Tensor",
    "cat",
    "chunk",
    "cumsum",
    "functional",
    "gather",
    "index_add",
    "load",
    "manual_seed",
    "no_grad",
    "norm",
    "ones",
    "op",
    "optim",
    "randn",
    "save",
    "split",
    "stack",
    "tril",
    "where",
    "zeros",
]
