"""The functions of neural networks, with the names, arguments and conventions of `torch.nn.functional`."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np

from treadle.nn import indexing, pointwise, rules, unfolding
from treadle.nn.elementwise import apply, full
from treadle.nn.graph import F32, I32
from treadle.nn.layouts import integers, replaced
from treadle.nn.tensors import Tensor, cat, require_tensor, where

__all__ = [
    "avg_pool2d",
    "conv2d",
    "cross_entropy",
    "dropout",
    "embedding",
    "gelu",
    "layer_norm",
    "linear",
    "log_softmax",
    "max_pool2d",
    "mse_loss",
    "pad",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "tanh",
]


def _input(given: Any) -> Tensor:
    return require_tensor(given, "the input")


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """Gives `max(x, 0)` for each element. With `inplace`, the input itself changes."""
    result = _input(input).relu()
    return input._become(result) if inplace else result


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """Gives each element times the standard normal distribution function of it.

    `approximate="tanh"` uses the usual approximation of that function by `tanh`.
    """
    if approximate not in ("none", "tanh"):
        raise ValueError(f'`approximate` must be "none" or "tanh", not {approximate!r}')
    return _input(input)._then(pointwise.gelu if approximate == "none" else pointwise.tanh_gelu)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """Gives `x * sigmoid(x)` for each element. With `inplace`, the input itself changes."""
    result = _input(input)._then(pointwise.silu)
    return input._become(result) if inplace else result


def sigmoid(input: Tensor) -> Tensor:
    """Gives `1 / (1 + exp(-x))` for each element."""
    return _input(input).sigmoid()


def tanh(input: Tensor) -> Tensor:
    """Gives the hyperbolic tangent of each element."""
    return _input(input).tanh()


class _Default(int):
    """Marks an integer as the default value, so that it can be told from one that the caller gave."""


_LAST = _Default(-1)


def _softmax_axis(input: Tensor, dim: int | None) -> int:
    """The default is the last axis, which is PyTorch's deprecated choice only for up to two axes."""
    implicit = 0 if _input(input).ndim in (0, 1, 3) else 1
    if isinstance(dim, _Default) and input.ndim > 2:
        warnings.warn(
            f"with no `dim`, a softmax of the shape {input.shape} is over the last axis here, but over axis "
            f"{implicit} in PyTorch; say which with dim=",
            stacklevel=3,
        )
    return implicit if dim is None else dim


def softmax(input: Tensor, dim: int | None = _LAST) -> Tensor:
    """Turns the scores along the axis `dim` into probabilities that add up to 1.

    The default is the last axis. For three axes or more that is not PyTorch's default, so it warns.
    """
    return _input(input).softmax(_softmax_axis(input, dim))


def log_softmax(input: Tensor, dim: int | None = _LAST) -> Tensor:
    """Gives the logarithm of `nn.functional.softmax`, computed so that it does not underflow."""
    return _input(input).log_softmax(_softmax_axis(input, dim))


def _require_shape(given: Tensor, shape: tuple[int, ...], what: str) -> Tensor:
    if require_tensor(given, what).shape != shape:
        raise ValueError(f"{what} must have the shape {shape}, but has {given.shape}")
    return given


def layer_norm(
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Gives the trailing axes a mean of 0 and a variance of 1, then scales by `weight` and adds `bias`.

    `normalized_shape` is the shape of those axes, and `eps` is added to the variance.
    """
    shape = integers(normalized_shape, "`normalized_shape`")
    first = _input(input).ndim - len(shape)
    if not shape or first < 0 or input.shape[first:] != shape:
        raise ValueError(f"layer_norm: the input's shape {input.shape} does not end in {shape}")
    y = input._then(rules.standardise, tuple(range(first, input.ndim)), float(eps))
    y = y if weight is None else y * _require_shape(weight, shape, "the weight of layer_norm")
    return y if bias is None else y + _require_shape(bias, shape, "the bias of layer_norm")


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Gives `input @ weight.T + bias`, where `weight` has the shape `(out_features, in_features)`."""
    if require_tensor(weight, "the weight").ndim > 2 or _input(input).shape[-1:] != weight.shape[-1:]:
        raise ValueError(
            f"linear: an input of shape {input.shape} does not fit a weight of shape {weight.shape}, "
            "which is (out_features, in_features)"
        )
    y = input @ weight.T
    return y if bias is None else y + bias


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """Gives the rows of `weight` at the integers in `input`. The row `padding_idx` gets no gradient."""
    if require_tensor(weight, "the weight").ndim != 2:
        raise ValueError(f"embedding: the weight must have two axes, but its shape is {weight.shape}")
    if padding_idx is not None and not -len(weight) <= padding_idx < len(weight):
        raise ValueError(f"`padding_idx` {padding_idx} is no row of a weight of shape {weight.shape}")
    index = _input(input)._derived(indexing.checked(input._value, len(weight)))
    rows = weight._then(indexing.take, index, None if padding_idx is None else int(padding_idx) % len(weight))
    return rows.reshape(*input.shape, weight.shape[1])


_PADDINGS = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def pad(input: Tensor, pad: Any, mode: str = "constant", value: float | None = None) -> Tensor:
    """Adds elements before and after the last axes.

    `pad` says how many to add before and after the last axis, then the axis before it, and so on. A negative
    number removes elements. The mode `"constant"` adds `value`, or zeros. The other modes are `"reflect"`,
    `"replicate"` and `"circular"`.
    """
    made, widths = _input(input), integers(pad, "`pad`")
    if len(widths) % 2 or len(widths) > 2 * input.ndim:
        raise ValueError(
            f"`pad` must have two numbers for each of some axes of the shape {input.shape}, not {pad}"
        )
    if mode not in _PADDINGS or (value and mode != "constant"):
        raise ValueError(f"`mode` must be one of {', '.join(_PADDINGS)}, and only the first takes a `value`")
    for axis, before, after in zip(reversed(range(input.ndim)), widths[::2], widths[1::2], strict=False):
        extent, outer = input.shape[axis], [slice(None)] * axis
        most = {"reflect": extent - 1, "circular": extent}.get(mode, math.inf)
        if max(before, after) > most or extent + min(before, 0) + min(after, 0) < (mode != "constant"):
            raise ValueError(f"an axis of {extent} is too short for the {mode} padding {before, after}")
        added, cut = (max(before, 0), max(after, 0)), (max(-before, 0), max(-after, 0))
        if mode == "constant":
            filling = input._derived(
                full((), float(value or 0) if input.dtype == F32 else int(value or 0), input.dtype)
            )
            first, last = (filling.expand(replaced(made.shape, axis, each)) for each in added)
            made = cat([first, made[(*outer, slice(cut[0], extent - cut[1]))], last], axis)
        else:
            places = np.pad(np.arange(extent), added, _PADDINGS[mode])  # type: ignore[call-overload]
            made = made[(*outer, places[cut[0] : len(places) - cut[1]])]
    return made if widths else made.clone()


def _images(input: Tensor, name: str) -> Tensor:
    if _input(input).ndim not in (3, 4):
        raise ValueError(
            f"{name}: the input's shape must be ([batch,] channels, height, width), not {input.shape}"
        )
    return input if input.ndim == 4 else input.unsqueeze(0)


def _like(input: Tensor, channels_first: Tensor) -> Tensor:
    """Turns a result of shape (channels, batch, height, width) to the order of the input's axes."""
    result = channels_first.transpose(0, 1) if input.ndim == 4 else channels_first.squeeze(1)
    result._base, result._may_be_strided = None, True
    return result


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """Convolves images of the shape `([batch,] in_channels, height, width)` with the filters in `weight`.

    `weight` has the shape `(out_channels, in_channels / groups, height, width)`. Each of `stride`, `padding`
    and `dilation` is one integer or a pair, and `padding` may also be "same" or "valid".
    """
    images, filters = _images(input, "conv2d"), require_tensor(weight, "the weight").shape
    if len(filters) != 4 or groups < 1 or filters[0] % groups or filters[1] * groups != images.shape[1]:
        raise ValueError(
            f"conv2d: an input of shape {input.shape} does not fit a weight of shape {filters} with "
            f"groups={groups}; the weight is (out_channels, in_channels / groups, height, width)"
        )
    columns = images._then(unfolding.unfold, unfolding.sweeps_of(filters[2:], stride, padding, dilation), 0.0)
    places, depth = columns.shape[2:], math.prod(filters[1:])
    matrices = weight.reshape(groups, filters[0] // groups, depth)
    y = matrices @ columns.reshape(groups, depth, math.prod(places))
    if bias is not None:
        y = y + _require_shape(bias, filters[:1], "the bias of conv2d").reshape(*y.shape[:2], 1)
    return _like(input, y.reshape(filters[0], *places))


def _pool_sweeps(size: Any, stride: Any, padding: Any, dilation: Any) -> tuple[unfolding.Sweep, ...]:
    sweeps = unfolding.sweeps_of(size, size if stride in (None, (), []) else stride, padding, dilation)
    if any(2 * sweep.before > sweep.size for sweep in sweeps):
        raise ValueError(f"a pool's padding, {padding}, may be at most half of its kernel_size, {size}")
    return sweeps


def _rounded_up(sweeps: tuple[unfolding.Sweep, ...], images: Tensor) -> tuple[unfolding.Sweep, ...]:
    return tuple(map(unfolding.Sweep.rounded_up, sweeps, images.shape[2:]))


def max_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    *,
    ceil_mode: bool = False,
) -> Tensor:
    """Gives the greatest value of each window, in images of the shape `([batch,] channels, height, width)`.

    Each size is one integer or a pair, and `stride` is `kernel_size` by default. With `ceil_mode`, a last
    window that does not fit wholly counts too.
    """
    images, sweeps = _images(input, "max_pool2d"), _pool_sweeps(kernel_size, stride, padding, dilation)
    columns = images._then(unfolding.unfold, _rounded_up(sweeps, images) if ceil_mode else sweeps, -math.inf)
    return _like(input, columns._then(rules.first_extreme, max, 1).squeeze(1))


def avg_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Gives the mean of each window, in images of the shape `([batch,] channels, height, width)`.

    The windows are those of `nn.functional.max_pool2d`. A window's sum is divided by `divisor_override` if
    that is given, and otherwise by its size, which includes the padding if `count_include_pad` is true.
    """
    images, plain = _images(input, "avg_pool2d"), _pool_sweeps(kernel_size, stride, padding, 1)
    if divisor_override == 0:
        raise ValueError("`divisor_override` cannot be 0; leave it out to divide by the window's size")
    sweeps = _rounded_up(plain, images) if ceil_mode else plain
    if input.dtype == I32:
        options = ceil_mode, count_include_pad, divisor_override
        return avg_pool2d(input.float(), kernel_size, stride, padding, *options).int()
    columns = images._then(unfolding.unfold, sweeps, 0.0)
    if divisor_override or (count_include_pad and sweeps == plain):
        return _like(input, columns.sum(1) / (divisor_override or columns.shape[1]))
    extents = list(images.shape[2:])
    if count_include_pad:
        # The padding counts, but not what a last window has beyond it.
        extents = [each.before + extent + each.after for each, extent in zip(plain, extents, strict=True)]
        sweeps = tuple(
            each._replace(before=0, after=each.after - old.after)
            for each, old in zip(sweeps, plain, strict=True)
        )
    ones = input._derived(full((1, 1, *extents), 1.0))
    return _like(input, columns.sum(1) / ones._then(unfolding.unfold, sweeps, 0.0).sum(1))


def dropout(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """Zeroes each element with probability `p`, and scales the others by `1 / (1 - p)`.

    With `training=False` it gives the input unchanged. The random numbers follow `nn.manual_seed`.
    """
    if not 0 <= p <= 1:
        raise ValueError(f"dropout's probability must be between 0 and 1, not {p}")
    if not training or p == 0:
        return _input(input)
    survivors = _input(input)._derived(input.device._survivors(input.shape, float(p)))
    return where(survivors, input * (1 / (1 - p) if p < 1 else 0.0), 0.0)


def _reduced(losses: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'`reduction` must be "mean", "sum" or "none", not {reduction!r}')
    if reduction == "mean":
        return losses.mean() if weights is None else losses.sum() / weights.sum()
    return losses.sum() if reduction == "sum" else losses


def _label(label: int, classes: int, ignored: int) -> int:
    if label != ignored and not 0 <= label < classes:
        raise IndexError(
            "cross_entropy: a label is not one of the input's classes, nor `ignore_index` "
            f"(index {label}, length {classes})"
        )
    return -1 if label == ignored else label


def cross_entropy(
    input: Tensor,
    target: Any,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Gives the cross-entropy loss between unnormalised scores and a target.

    The classes lie along axis 1 of `input`, or along its only axis. `target` has integer labels, without that
    axis, or probabilities of the input's shape. `weight` has a factor for each class, and a label that equals
    `ignore_index` does not count. `label_smoothing` is the share of the target that is spread evenly over all
    classes. `reduction` is "mean", "sum" or "none".
    """
    target, axis = _input(input)._lifted(target), min(input.ndim - 1, 1)
    has_labels = target.dtype != F32
    if not input.shape or target.shape != (replaced(input.shape, axis) if has_labels else input.shape):
        raise ValueError(
            f"cross_entropy: an input of shape {input.shape} does not fit a {target.dtype} target of shape "
            f"{target.shape}; integer labels lack the axis of classes, and probabilities have it"
        )
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"`label_smoothing` must be between 0 and 1, not {label_smoothing}")
    classes, scores = input.shape[axis], input.log_softmax(axis)
    if weight is not None:
        weight = _require_shape(weight, (classes,), "the weight of cross_entropy")
        weight = weight.reshape(classes, *[1] * (input.ndim - axis - 1)).expand(input.shape)
        scores = scores * weight
    if not has_labels:
        smoothed = target * (1 - label_smoothing) + label_smoothing / max(classes, 1)
        return _reduced(-(scores * smoothed).sum(axis), reduction)
    indexing.require_integers(target._value, "labels")
    checked = apply(_label, target._value, classes, int(ignore_index), dtype=I32)
    labels = target._derived(checked).unsqueeze(axis)
    is_counted = labels >= 0
    losses = -scores._then(rules.pick, labels, axis)
    if label_smoothing:
        kept = losses * (1 - label_smoothing)
        losses = kept - where(is_counted, scores.mean(axis, True), 0) * label_smoothing
    weights = is_counted if weight is None else weight._then(rules.pick, labels, axis)
    return _reduced(losses.squeeze(axis), reduction, weights)


def mse_loss(input: Tensor, target: Any, *, reduction: str = "mean") -> Tensor:
    """Gives the squared error between two tensors. `reduction` is "mean", "sum" or "none".

    Unlike in PyTorch, different shapes are a `ValueError`, since broadcasting a column against a row is a
    mistake that trains badly.
    """
    target = _require_shape(_input(input)._lifted(target), input.shape, "the target of mse_loss")
    return _reduced((input - target).square(), reduction)
