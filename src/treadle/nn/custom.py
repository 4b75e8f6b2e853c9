"""`nn.op`: a differentiable operation from a user's own kernels."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import treadle as td
from treadle.nn import autograd
from treadle.nn.autograd import Outcome, Pullback
from treadle.nn.elementwise import whole
from treadle.nn.graph import (
    BOOL,
    F32,
    I32,
    DType,
    Evaluation,
    NodeView,
    copy,
    deferred,
    evaluate,
    evaluating,
    stored,
)
from treadle.nn.layouts import Shape, dense
from treadle.nn.purity import is_constant
from treadle.nn.snapshots import Snapshot
from treadle.nn.tensors import Tensor
from treadle.nn.variables import common_device


class _Rehearsed(Exception):
    """Raised to leave a fuse scope, so that none of its calls runs."""


@td.kernel
def _append(part: td.Array[td.f32], out: td.Array[td.f32], start: td.i32) -> None:
    for i in range(len(part)):
        out[start + i] = part[i]


class _Arguments:
    """The arguments of one call of an operation, with only the shape kept of each tensor."""

    def __init__(self, given: Sequence[Any], options: dict[str, Any]) -> None:
        self.shapes = {at: each.shape for at, each in enumerate(given) if isinstance(each, NodeView)}
        self.others = [None if isinstance(each, NodeView) else each for each in given]
        self.options = options
        self.snapshot: Snapshot | None = None
        """The state that they and `backward` can reach, as `forward` left it. None if it cannot change."""

    def around(self, arrays: Sequence[td.Resident]) -> list[Any]:
        shaped = {
            at: each.reshape(shape) for (at, shape), each in zip(self.shapes.items(), arrays, strict=True)
        }
        return [shaped.get(at, each) for at, each in enumerate(self.others)]


class _CustomOperation:
    def __init__(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
        functools.update_wrapper(self, forward, updated=())
        self._forward = forward
        self._backward = backward
        self._name = f"the operation `{getattr(forward, '__name__', 'op')}`"

    def __call__(self, *args: Any, **options: Any) -> Tensor:
        tensors = [each for each in args if isinstance(each, Tensor)]
        if not tensors or any(isinstance(each, Tensor) for each in options.values()):
            raise TypeError(f"{self._name} takes at least one tensor, and all its tensors by position")
        tier = (common_device(list(tensors)) or tensors[0].device).tier
        has_backward = autograd.is_enabled.get() and any(each.requires_grad for each in tensors)
        result: Tensor = tensors[0]._call(functools.partial(self._rule, tier, has_backward, options), *args)
        return result

    def __treadle_watch__(self) -> tuple[Any, ...]:
        return self._forward, self._backward

    def _result(self, arguments: _Arguments, arrays: Sequence[td.Resident]) -> td.Resident:
        result = self._forward(*arguments.around(arrays), **arguments.options)
        if not isinstance(result, td.Resident) or result.dtype not in (F32, I32, BOOL):
            raise TypeError(
                f"{self._name} must return a Resident of f32, i32 or bool, not {result!r}; make one with "
                "td.zeros, pass it to your kernel, and return it"
            )
        return result

    def _rehearse(self, arguments: _Arguments, inputs: Sequence[NodeView]) -> tuple[Shape, DType]:
        """Finds the result's shape and dtype, by running `forward` and discarding its calls."""
        with contextlib.suppress(_Rehearsed), td.fuse() as scope:
            result = self._result(arguments, [scope.scratch(each.size, each.dtype) for each in inputs])
            raise _Rehearsed
        return result.shape, result.dtype

    def _later(self, arguments: _Arguments, inputs: Sequence[NodeView]) -> NodeView:
        # Tensors and gradients share their arrays, so the user's functions get copies.
        def recipe(work: Evaluation, out: td.Resident, *arrays: td.Resident) -> None:
            copy(self._result(arguments, list(map(work.copy_of, arrays))).ravel(), out)

        return deferred(*self._rehearse(arguments, inputs), recipe, *inputs)

    def _now(self, tier: str, arguments: _Arguments, inputs: Sequence[NodeView]) -> NodeView:
        with evaluating(tier, [each.node for each in inputs]) as work:
            result = self._result(arguments, [work.copy_of(work.storage_of(each.node)) for each in inputs])
            out = td.copy(result)
        return stored(out, result.shape)

    def _rule(self, tier: str, has_backward: bool, options: dict[str, Any], *given: Any) -> Outcome:
        arguments = _Arguments(given, options)
        inputs = [whole(each) for each in given if isinstance(each, NodeView)]
        # Only functions that reach nothing that can change do the same whenever they run.
        can_wait = is_constant((self._forward, self._backward, *arguments.others, *options.values()))
        result = self._later(arguments, inputs) if can_wait else self._now(tier, arguments, inputs)
        if result.shape == (1,) and not any(arguments.shapes.values()):
            result = result.seen_as(dense(()))
        if has_backward and not can_wait:
            arguments.snapshot = Snapshot([self._backward, *arguments.others, *options.values()])
        return result, self._pullbacks(
            None if can_wait else tier, arguments, inputs, result.shape, len(given)
        )

    def _pullbacks(
        self,
        at_once_on: str | None,
        arguments: _Arguments,
        inputs: Sequence[NodeView],
        shape: Shape,
        count: int,
    ) -> list[Pullback | None]:
        # All the gradients come from one call, so they lie side by side in one node.
        *starts, size = itertools.accumulate((each.size for each in inputs), initial=0)
        slots = {
            at: dense(each, start) for (at, each), start in zip(arguments.shapes.items(), starts, strict=True)
        }
        made: weakref.WeakKeyDictionary[NodeView, NodeView] = weakref.WeakKeyDictionary()

        def all_gradients(work: Evaluation, out: td.Resident, *arrays: td.Resident) -> None:
            def differentiate() -> None:
                g, *own = map(work.copy_of, arrays)
                for at, gradient in self._gradients(arguments, g.reshape(shape), own).items():
                    _append(gradient.ravel(), out, slots[at].offset)

            if arguments.snapshot:
                arguments.snapshot.run_as_before(differentiate)
            else:
                differentiate()

        def pullback(at: int) -> Pullback:
            def part(g: NodeView) -> NodeView:
                if g not in made:
                    made[g] = deferred((size,), F32, all_gradients, whole(g), *inputs)
                    if at_once_on:
                        evaluate(at_once_on, [made[g].node])
                return made[g].seen_as(slots[at])

            return part

        return [pullback(at) if at in slots else None for at in range(count)]

    def _gradients(
        self, arguments: _Arguments, g: td.Resident, arrays: Sequence[td.Resident]
    ) -> dict[int, Any]:
        inputs = arguments.around(arrays)
        returned = self._backward(g, *inputs, **arguments.options)
        found = list(returned) if isinstance(returned, (tuple, list)) else [returned]
        if len(found) not in (len(inputs), len(arrays)):
            raise TypeError(
                f"the backward function of {self._name} gave {len(found)} gradients for {len(arrays)} "
                "tensors; return a Resident or None for each"
            )
        places = range(len(inputs)) if len(found) == len(inputs) else arguments.shapes
        gradients = {at: each for at, each in zip(places, found, strict=True) if each is not None}
        for at, each in gradients.items():
            if at not in arguments.shapes or not isinstance(each, td.Resident) or each.dtype != F32:
                raise TypeError(
                    f"{self._name}: gradient {at} must be None, or for a tensor a Resident of f32"
                )
            if each.shape != inputs[at].shape:
                raise ValueError(
                    f"{self._name}: gradient {at} has the shape {each.shape}, not {inputs[at].shape}"
                )
        return gradients


def op(forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Tensor]:
    """A function of tensors, from two functions that call kernels on Residents and do not wait.

    `forward(*inputs)` returns the result. `backward(grad, *inputs)` returns each tensor's gradient,
    or None. Both get copies of the tensors, which they may overwrite, and the other arguments as they
    were at the call.
    """
    if not (callable(forward) and callable(backward)):
        raise TypeError("nn.op takes two functions: forward(*inputs) and backward(grad, *inputs)")
    return _CustomOperation(forward, backward)
