"""Treadle's functions in PyTorch's autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from treadle.gradients.adapters import TensorAdapter, TensorArgument
from treadle.recording.structures import leaves_of, with_leaves
from treadle.runtime.residents import Resident, array_view
from treadle.runtime.sharing import share

__all__ = ["function"]


def _as_array(tensor: torch.Tensor) -> Any:
    tensor = tensor.detach().resolve_neg()
    if (array := array_view(tensor if tensor.ndim else tensor[None])) is None:
        raise TypeError(f"a tensor of {tensor.dtype} on {tensor.device} cannot be passed; convert it first")
    return array


def _as_tensor(array: Any, shape: Any, device: torch.device) -> torch.Tensor:
    made = (
        torch.from_dlpack(share(array))
        if isinstance(array, Resident)
        else torch.from_numpy(np.asarray(array))
    )
    # A view that a `Function` returns could not be changed in place.
    return made.to(device).reshape(shape).detach()


class _TreadleFunction(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        call = run()
        ctx.set_materialize_grads(False)
        ctx.pullback, ctx.shapes = call.pullback, [each.shape for each in call.arrays]
        ctx.inputs = [(each.shape, each.device) for each in tensors]
        device = next((each.device for each in tensors if each.is_cuda), tensors[0].device)
        return tuple(_as_tensor(*pair, device) for pair in zip(call.arrays, call.shapes, strict=True))

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a Treadle function has no gradient of a gradient; leave create_graph=True out"
            )
        pairs = zip(cotangents, ctx.shapes, strict=True)
        gradients = iter(
            ctx.pullback([x if x is None else _as_array(x.reshape(y).contiguous()) for x, y in pairs])
        )
        needs = zip(ctx.needs_input_grad[1:], ctx.inputs, strict=True)
        return None, *(_as_tensor(next(gradients), *form) if is_needed else None for is_needed, form in needs)


def function(f: Any) -> Callable[..., Any]:
    """Wraps a kernel, a `td.jit` function or a program as a function that PyTorch's autograd differentiates.

    The new function takes the arguments of `f`, with PyTorch's tensors for arrays, and gives the results of
    `f` as tensors. A tensor with no axes serves for a number. A tensor that `f` writes is copied first, so
    return it from `f` if you need its new contents.
    """
    adapter = TensorAdapter(f, "treadle.torch.function")

    @functools.wraps(f, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, is_enabled = leaves_of((args, kwargs)), torch.is_grad_enabled()
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if not tensors:
            raise TypeError(
                "this function takes at least one tensor; for other arrays, call the one inside it"
            )
        results = []

        def argument(x: torch.Tensor) -> TensorArgument:
            if is_enabled and x.requires_grad and x.dtype not in (torch.float32, torch.float64):
                raise TypeError(f"a tensor of {x.dtype} cannot be given a gradient; pass its float()")
            return TensorArgument(
                _as_array(x), is_number=not x.ndim, needs_gradient=is_enabled and x.requires_grad
            )

        def run() -> Any:
            given = (argument(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves)
            made = adapter(*with_leaves((args, kwargs), given))
            results.append(made.result)
            return made

        made = _TreadleFunction.apply(run, *tensors)
        return results[0](made)

    return call
