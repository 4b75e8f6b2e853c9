"""`nn.op(f)`: an operation whose gradient the compiler derives."""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import treadle as td
from treadle.gradients.adapters import AdaptedCall, TensorAdapter, TensorArgument
from treadle.nn import autograd, graph
from treadle.nn.autograd import GradFn
from treadle.nn.conversion import resident_as, tensor_type
from treadle.nn.elementwise import assembled, whole
from treadle.nn.graph import F32, DType, NodeView
from treadle.nn.layouts import Layout, dense
from treadle.nn.tensors import Tensor
from treadle.nn.variables import common_device


def _array_of(tier: str, value: NodeView) -> td.Resident:
    graph.evaluate(tier, [(value := whole(value)).node])
    return value.storage.reshape(value.shape)


def _as(array: td.Resident, dtype: DType) -> td.Resident:
    return array if array.dtype == dtype else resident_as(array, dtype).reshape(array.shape)


def _with_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    if type(value) is dict:
        return {key: _with_tensors(each, change) for key, each in value.items()}
    if isinstance(value, (tuple, list)):
        return getattr(value, "_make", type(value))([_with_tensors(each, change) for each in value])
    return change(value) if isinstance(value, Tensor) else value


class DerivedOperation:
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._adapter = TensorAdapter(function, "nn.op")
        self._name = f"the operation `{getattr(function, '__name__', 'op')}`"

    def __treadle_watch__(self) -> tuple[Any, ...]:
        return (self._adapter.function,)

    def __call__(self, *args: Any, **options: Any) -> Any:
        tensors: list[Tensor] = []
        _with_tensors((args, options), tensors.append)
        if not tensors:
            raise TypeError(f"{self._name} takes at least one tensor")
        device = common_device(list(tensors))
        tier, is_enabled = (device or tensors[0].device).tier, autograd.is_enabled.get()
        sources = [each._grad_fn for each in tensors if is_enabled and each._grad_fn]
        takes_numbers = hasattr(self._adapter.function, "py_func")

        def argument(x: Tensor) -> TensorArgument:
            array, is_needed = _array_of(tier, x._value), is_enabled and bool(x._grad_fn)
            return TensorArgument(array, is_number=takes_numbers and not x.shape, needs_gradient=is_needed)

        given, token = _with_tensors((args, options), argument), autograd.is_in_operation.set(True)
        try:
            with td.using(prefer=graph.PREFERENCES[tier]), graph.lasting():
                call = self._adapter(*given)
                arrays = [_as(each, tensor_type(each.dtype)) for each in call.arrays]
        finally:
            autograd.is_in_operation.reset(token)
        # A Resident has at least one axis, and a plain function can give nothing else.
        is_bare = not (takes_numbers or any(each.shape for each in tensors))
        shapes = [() if is_bare and each == (1,) else each for each in call.shapes]
        grad_fns = _linked(tier, call, shapes, sources)
        made = zip(map(graph.stored, arrays, shapes), grad_fns, strict=True)
        return call.result(
            [Tensor(value, device, grad_fn if value.dtype == F32 else None) for value, grad_fn in made]
        )


def _linked(
    tier: str, call: AdaptedCall, shapes: Sequence[Any], sources: Sequence[GradFn]
) -> list[GradFn | None]:
    """One pullback serves all the results, so their cotangents meet side by side in one node."""
    *starts, size = itertools.accumulate(map(math.prod, shapes), initial=0)
    slots, forms, pullback = (
        [*map(dense, shapes, starts)],
        [(x.shape, x.dtype) for x in call.arrays],
        call.pullback,
    )
    made: weakref.WeakKeyDictionary[NodeView, Sequence[td.Resident]] = weakref.WeakKeyDictionary()

    def cotangent(g: NodeView, shape: Any, dtype: DType) -> td.Resident | None:
        return _as(_array_of(tier, g).reshape(shape), dtype) if dtype.kind == "f" else None

    def to_source(at: int, g: NodeView) -> NodeView:
        if g not in made:
            parts = zip(slots, forms, strict=True)
            with td.using(prefer=graph.PREFERENCES[tier]), graph.lasting():
                made[g] = pullback([cotangent(whole(g).seen_as(slot), *form) for slot, form in parts])
        return graph.stored(made[g][at], sources[at].shape)

    def to_all(slot: Layout, g: NodeView) -> NodeView:
        return assembled((size,), F32, [(g, slot)])

    joint = autograd.linked(
        (size,), [(each, functools.partial(to_source, at)) for at, each in enumerate(sources)]
    )
    return [joint and autograd.linked(x.shape, [(joint, functools.partial(to_all, x))]) for x in slots]
