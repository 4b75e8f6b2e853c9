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
from treadle.nn.elementwise import assembled, whole
from treadle.nn.graph import BOOL, F32, I32, NodeView
from treadle.nn.layouts import Layout, dense
from treadle.nn.tensors import Tensor
from treadle.nn.variables import common_device


def _array_of(tier: str, value: NodeView) -> td.Resident:
    graph.evaluate(tier, [(value := whole(value)).node])
    return value.storage.reshape(value.shape)


class DerivedOperation:
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._adapter = TensorAdapter(function, "nn.op")
        self._name = f"the operation `{getattr(function, '__name__', 'op')}`"

    def __treadle_watch__(self) -> tuple[Any, ...]:
        return (self._adapter.function,)

    def __call__(self, *args: Any, **options: Any) -> Any:
        if not (tensors := [each for each in (*args, *options.values()) if isinstance(each, Tensor)]):
            raise TypeError(f"{self._name} takes at least one tensor")
        device = common_device(list(tensors))
        tier, is_enabled = (device or tensors[0].device).tier, autograd.is_enabled.get()
        sources = [each._grad_fn for each in tensors if is_enabled and each._grad_fn]
        takes_numbers = hasattr(self._adapter.function, "py_func")

        def argument(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            array, is_needed = _array_of(tier, x._value), is_enabled and bool(x._grad_fn)
            return TensorArgument(array, is_number=takes_numbers and not x.shape, needs_gradient=is_needed)

        given = tuple(map(argument, args)), {name: argument(each) for name, each in options.items()}
        with td.using(prefer=graph.PREFERENCES[tier]), graph.lasting():
            call = self._adapter(*given)
        for each in call.arrays:
            if each.dtype not in (F32, I32, BOOL):
                raise TypeError(
                    f"{self._name} must return f32, i32 or bool, not {each.dtype}; convert its result"
                )
        # A Resident has at least one axis, and a plain function can give nothing else.
        is_bare = not (takes_numbers or any(each.shape for each in tensors))
        shapes = [() if is_bare and each == (1,) else each for each in call.shapes]
        grad_fns = _linked(tier, call, shapes, sources)
        made = zip(map(graph.stored, call.arrays, shapes), grad_fns, strict=True)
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

    def to_source(at: int, g: NodeView) -> NodeView:
        if g not in made:
            parts = zip(slots, forms, strict=True)
            given = [
                _array_of(tier, whole(g).seen_as(x)).reshape(shape) if dtype == F32 else None
                for x, (shape, dtype) in parts
            ]
            with td.using(prefer=graph.PREFERENCES[tier]), graph.lasting():
                made[g] = pullback(given)
        return graph.stored(made[g][at], sources[at].shape)

    def to_all(slot: Layout, g: NodeView) -> NodeView:
        return assembled((size,), F32, [(g, slot)])

    joint = autograd.linked(
        (size,), [(each, functools.partial(to_source, at)) for at, each in enumerate(sources)]
    )
    return [joint and autograd.linked(x.shape, [(joint, functools.partial(to_all, x))]) for x in slots]
