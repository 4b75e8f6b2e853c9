"""`nn.op`: a differentiable operation from a user's own kernels."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import treadle as td
from treadle.nn import autograd, graph
from treadle.nn.autograd import Outcome
from treadle.nn.elementwise import place, whole
from treadle.nn.graph import BOOL, F32, I32, Evaluation, NodeView
from treadle.nn.layouts import Layout, Shape, dense
from treadle.nn.snapshots import Snapshot, is_constant
from treadle.nn.tensors import Tensor
from treadle.nn.variables import common_device


class _Rehearsed(Exception):
    """Raised to leave a fuse scope, so that none of its calls runs."""


class _CustomOperation:
    def __init__(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
        functools.update_wrapper(self, forward, updated=())
        self._forward, self._backward = forward, backward
        self._name = f"the operation `{getattr(forward, '__name__', 'op')}`"

    def __call__(self, *args: Any, **options: Any) -> Tensor:
        tensors = [each for each in args if isinstance(each, Tensor)]
        if not tensors or any(isinstance(each, Tensor) for each in options.values()):
            raise TypeError(f"{self._name} takes at least one tensor, and all its tensors by position")
        autograd.refuse_in_gradient(f"{self._name}, which has a backward function,")
        tier = (common_device(list(tensors)) or tensors[0].device).tier
        has_backward = autograd.is_enabled.get() and any(each.requires_grad for each in tensors)
        rule = functools.partial(_CustomCall(self, args, options).rule, tier, has_backward)
        return tensors[0]._then(rule, *tensors[1:])

    def __treadle_watch__(self) -> tuple[Any, ...]:
        return self._forward, self._backward


class _CustomCall:
    """One call of an operation. Its nodes hold it, so it keeps only the shape of each tensor."""

    def __init__(self, operation: _CustomOperation, args: Sequence[Any], options: dict[str, Any]) -> None:
        self._forward, self._backward, self._name = operation._forward, operation._backward, operation._name
        self._shapes = {at: each.shape for at, each in enumerate(args) if isinstance(each, Tensor)}
        self._others = [None if at in self._shapes else each for at, each in enumerate(args)]
        self._options = options
        self._snapshot: Snapshot | None = None
        """The state that `backward` can reach, as `forward` left it. None if it cannot change."""

    def rule(self, tier: str, has_backward: bool, *tensors: NodeView) -> Outcome:
        inputs = list(map(whole, tensors))
        reached = self._backward, *self._others, *self._options.values()
        # Only functions that reach nothing that can change do the same whenever they run.
        can_wait = is_constant((self._forward, *reached))
        result = self._later(inputs) if can_wait else self._now(tier, inputs)
        if result.shape == (1,) and not any(self._shapes.values()):
            result = result.seen_as(dense(()))
        if has_backward and not can_wait:
            self._snapshot = Snapshot(reached)
        # All the gradients come from one call, so they lie side by side in one node.
        *starts, size = itertools.accumulate((each.size for each in inputs), initial=0)
        slots = dict(zip(self._shapes, map(dense, self._shapes.values(), starts), strict=True))
        compute = functools.partial(self._all_gradients, result.shape, slots)
        recipe = graph.Recipe(compute, needs_zeros=True, is_opaque=True)
        made: weakref.WeakKeyDictionary[NodeView, NodeView] = weakref.WeakKeyDictionary()

        def pullback(slot: Layout, g: NodeView) -> NodeView:
            if g not in made:
                made[g] = graph.deferred((size,), F32, recipe, whole(g), *inputs)
                if not can_wait:
                    graph.evaluate(tier, [made[g].node])
            return made[g].seen_as(slot)

        return result, [functools.partial(pullback, slot) for slot in slots.values()]

    def _arguments(self, arrays: Iterable[td.Resident]) -> list[Any]:
        shaped = {at: x.reshape(shape) for (at, shape), x in zip(self._shapes.items(), arrays, strict=True)}
        return [shaped.get(at, each) for at, each in enumerate(self._others)]

    def _result(self, arrays: Iterable[td.Resident]) -> td.Resident:
        result = self._forward(*self._arguments(arrays), **self._options)
        if not isinstance(result, td.Resident) or result.dtype not in (F32, I32, BOOL):
            raise TypeError(
                f"{self._name} must return a Resident of f32, i32 or bool, not {result!r}; make one with "
                "td.zeros, pass it to your kernel, and return it"
            )
        return result

    def _later(self, inputs: Sequence[NodeView]) -> NodeView:
        """Finds the result's shape and dtype by running `forward` and discarding its calls, and defers it."""
        with contextlib.suppress(_Rehearsed), td.fuse() as scope:
            result = self._result([scope.scratch(each.size, each.dtype) for each in inputs])
            raise _Rehearsed

        # Tensors and gradients share their arrays, so the user's functions get copies.
        def recipe(work: Evaluation, out: td.Resident, *arrays: td.Resident) -> None:
            graph.copy(self._result(map(work.copy_of, arrays)).ravel(), out)

        return graph.deferred(result.shape, result.dtype, graph.Recipe(recipe, is_opaque=True), *inputs)

    def _now(self, tier: str, inputs: Sequence[NodeView]) -> NodeView:
        made, nodes = [], [each.node for each in inputs]

        def forward(work: Evaluation, *arrays: td.Resident) -> None:
            made.append(td.copy(self._result(list(map(work.copy_of, arrays)))))

        graph.evaluate(tier, nodes, sequel=graph.Sequel(graph.Recipe(forward, is_opaque=True), nodes))
        return graph.stored(made[0], made[0].shape)

    def _all_gradients(
        self, shape: Shape, slots: dict[int, Layout], work: Evaluation, out: td.Resident, *arrays: td.Resident
    ) -> None:
        def differentiate() -> None:
            g, *own = map(work.copy_of, arrays)
            for at, gradient in self._gradients(g.reshape(shape), self._arguments(own)).items():
                if gradient.size:
                    place(gradient.ravel(), dense(slots[at].shape), out, slots[at])

        if self._snapshot:
            self._snapshot.run_as_before(differentiate)
        else:
            differentiate()

    def _gradients(self, g: td.Resident, inputs: Sequence[Any]) -> dict[int, td.Resident]:
        returned = self._backward(g, *inputs, **self._options)
        found = list(returned) if isinstance(returned, (tuple, list)) else [returned]
        if len(found) not in (len(inputs), len(self._shapes)):
            raise TypeError(
                f"the backward function of {self._name} gave {len(found)} gradients for {len(self._shapes)} "
                "tensors; return a Resident or None for each"
            )
        places = range(len(inputs)) if len(found) == len(inputs) else self._shapes
        gradients = {at: each for at, each in zip(places, found, strict=True) if each is not None}
        for at, each in gradients.items():
            subject = f"{self._name}: gradient {at}"
            if at not in self._shapes or not isinstance(each, td.Resident) or each.dtype != F32:
                raise TypeError(f"{subject} must be None, or for a tensor a Resident of f32")
            if each.shape != inputs[at].shape:
                raise ValueError(f"{subject} has the shape {each.shape}, not {inputs[at].shape}")
        return gradients


def op(forward: Callable[..., Any], backward: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Makes a differentiable operation on tensors from your own kernels.

    With no `backward`, the gradient is derived. `forward` is then a kernel, a `td.jit` function, a program,
    or a function that calls kernels.

    Otherwise both are functions that call kernels, and that get a Resident for each tensor.
    `forward(*inputs)` returns the result. `backward(grad, *inputs)` returns each tensor's gradient, or None
    for zeros. Both get copies of the tensors, which they may overwrite, and the other arguments as they were
    at the call. Neither may wait for the device.
    """
    if backward is None:
        from treadle.nn.derived import DerivedOperation

        return DerivedOperation(forward)
    if not (callable(forward) and callable(backward)):
        raise TypeError("nn.op takes two functions: forward(*inputs) and backward(grad, *inputs)")
    return _CustomOperation(forward, backward)
