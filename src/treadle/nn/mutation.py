"""Changes in place. As in PyTorch, every name and every view of a tensor sees one, and so do their graphs."""

from __future__ import annotations

import math
from typing import Any, Self

from treadle.nn import autograd, hazards, rules
from treadle.nn.autograd import Cut, Edge, GradFn
from treadle.nn.elementwise import apply, assembled, converted, full, whole
from treadle.nn.graph import F32, NodeView
from treadle.nn.layouts import Layout, Shape
from treadle.nn.leaves import Leaf
from treadle.nn.reductions import summed_to
from treadle.nn.variables import Variable, common_device

_FIXED = (
    "a broadcast cannot be changed in place, nor can a leaf that requires a gradient, or a view of one, "
    "except under no_grad(); change a clone(), or leave `inplace` out"
)


class Mutable(Variable):
    """A tensor that can be changed in place."""

    def copy_(self, source: Any) -> Self:
        """Overwrites the tensor now. What was computed from it earlier keeps the old contents."""
        if self.requires_grad and (autograd.is_enabled.get() or not self.is_leaf):
            raise RuntimeError(
                "a tensor that requires a gradient is changed in place only as a leaf, under no_grad()"
            )
        if self._is_fixed:
            raise RuntimeError(_FIXED)
        source = self._lifted(source)
        device = common_device([self, source]) or self.device
        new, _ = rules.expand(converted(source._value, self.dtype), self.shape)
        hazards.overwrite(device.tier, self._value, new)
        if source._grad_fn and self.dtype == F32 and autograd.is_enabled.get():
            self._rebase(autograd.CUT_BY_COPY)
        elif isinstance(self._grad_fn, Cut) and self._base is None:
            self._rebase(None)
        return self

    def zero_(self) -> Self:
        return self.copy_(self._derived(full(self.shape, 0)))

    def fill_(self, value: Any) -> Self:
        return self.copy_(value)

    @property
    def _is_fixed(self) -> bool:
        """Whether PyTorch refuses any change in place: it is a broadcast, or a leaf or a view of one."""
        base = self if self._base is None else self._base
        return (isinstance(base._grad_fn, Leaf) and autograd.is_enabled.get()) or self._held.layout.repeats

    def _augmented(self, result: Any) -> Any:
        """Stores the result of `+=` or its like. Where PyTorch would refuse, only the name is rebound."""
        if self._is_state:
            if result.dtype == F32 != self.dtype:
                raise RuntimeError(f"a tensor of {self.dtype} would lose the fraction; write x = x + y")
            return self.copy_(result)
        if self._is_fixed or (result.shape, result.dtype) != (self.shape, self.dtype):
            return result
        return self._become(result)

    def _become(self, result: Any) -> Self:
        """Stores a result computed from this tensor. Unlike `copy_`, it is lazy and keeps gradients."""
        if self._is_fixed:
            raise RuntimeError(_FIXED)
        if self._is_state:
            return self.copy_(result)
        self._put_in_order()
        self._device = result._device
        hazards.replace(self.device.tier, self._value, result._value)
        if result._grad_fn:
            self._rebase(result._grad_fn)
        return self

    def _rebase(self, grad_fn: GradFn | None) -> None:
        """Gives it the graph of its new contents, and passes that on to its base and to the other views."""
        base = self if self._base is None else self._base
        if grad_fn and base is not self:
            base._set_grad_fn(_patched(base.shape, base._grad_fn, self._held.layout, grad_fn))
        self._set_grad_fn(grad_fn)
        for view in base._live_views():
            if view is not self:
                view._set_grad_fn(base._grad_fn and _viewed(base.shape, base._grad_fn, view._held.layout))

    def _set_grad_fn(self, grad_fn: GradFn | None) -> None:
        self._grad_fn = grad_fn


def _patched(shape: Shape, old: GradFn | None, slot: Layout, new: GradFn) -> GradFn | None:
    """Makes the backward graph of a tensor of which one slice has new contents."""

    def outside(g: NodeView) -> NodeView:
        is_inside = assembled(shape, F32, [(full(slot.shape, 1.0), slot)])
        return apply(lambda g, is_inside: 0.0 if is_inside > 0.0 else g, g, is_inside, name="select")

    edges = [Edge(new, lambda g: whole(g).seen_as(slot))]
    if old and slot.size < math.prod(shape):
        edges.append(Edge(old, outside))
    return autograd.linked(shape, edges)


def _viewed(shape: Shape, base: GradFn, view: Layout) -> GradFn | None:
    """Makes the backward graph of a view of a tensor that has this shape and graph."""
    once = tuple(extent if stride else min(extent, 1) for extent, stride in zip(*view[:2], strict=True))
    slot = view._replace(shape=once)
    edge = Edge(base, lambda g: assembled(shape, F32, [(summed_to(g, once), slot)]))
    return autograd.linked(view.shape, [edge])
