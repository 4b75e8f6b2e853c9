"""Changes in place. As in PyTorch, every name and every view of a tensor sees one, and so do their graphs."""

from __future__ import annotations

import math
from typing import Any, Self

from treadle.nn import gradients, rules, sharing
from treadle.nn.elementwise import apply, assembled, converted, full, whole
from treadle.nn.folds import summed_to
from treadle.nn.gradients import Cut, Edge, Origin
from treadle.nn.graph import F32, Value
from treadle.nn.layouts import Layout, Shape
from treadle.nn.leaves import Leaf
from treadle.nn.variables import Variable, common_device

_FIXED = (
    "a broadcast cannot be changed in place, nor can a leaf that requires a gradient, or a view of one, "
    "except under no_grad(); change a clone(), or leave `inplace` out"
)


class Mutable(Variable):
    """A tensor that can be changed in place."""

    def copy_(self, source: Any) -> Self:
        """Overwrites it now. What was computed from it earlier keeps the old contents."""
        if self.requires_grad and (gradients.is_enabled.get() or not self.is_leaf):
            raise RuntimeError(
                "a tensor that requires a gradient is changed in place only as a leaf, under no_grad()"
            )
        if self._is_fixed:
            raise RuntimeError(_FIXED)
        source = self._lifted(source)
        device = common_device([self, source]) or self.device
        new, _ = rules.expand(converted(source._value, self.dtype), self.shape)
        sharing.overwrite(device.tier, self._value, new)
        if source._origin and self.dtype == F32 and gradients.is_enabled.get():
            self._rebase(gradients.CUT_BY_COPY)
        elif isinstance(self._origin, Cut) and self._base is None:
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
        return (isinstance(base._origin, Leaf) and gradients.is_enabled.get()) or self._held.layout.repeats

    def _augmented(self, result: Any) -> Any:
        """For `+=` and its like. Where PyTorch would refuse to store the result, only the name is rebound."""
        if self._is_state:
            if result.dtype == F32 != self.dtype:
                raise RuntimeError(f"a tensor of {self.dtype} would lose the fraction; write x = x + y")
            return self.copy_(result)
        if self._is_fixed or (result.shape, result.dtype) != (self.shape, self.dtype):
            return result
        return self._become(result)

    def _become(self, result: Any) -> Self:
        """As `copy_` of a result that was just computed from it, but the gradient passes, and it may wait."""
        if self._is_fixed:
            raise RuntimeError(_FIXED)
        if self._is_state:
            return self.copy_(result)
        self._put_in_order()
        self._device = result._device
        sharing.replace(self.device.tier, self._value, result._value)
        if result._origin:
            self._rebase(result._origin)
        return self

    def _rebase(self, origin: Origin | None) -> None:
        """Gives it the graph of its new contents, and passes that on to its base and to the other views."""
        base = self if self._base is None else self._base
        if origin and base is not self:
            base._set_origin(_patched(base.shape, base._origin, self._held.layout, origin))
        self._set_origin(origin)
        for view in base._live_views():
            if view is not self:
                view._set_origin(base._origin and _viewed(base.shape, base._origin, view._held.layout))

    def _set_origin(self, origin: Origin | None) -> None:
        self._origin = origin


def _patched(shape: Shape, old: Origin | None, slot: Layout, new: Origin) -> Origin | None:
    """The graph of a tensor of which a slice has new contents."""

    def outside(g: Value) -> Value:
        is_inside = assembled(shape, F32, [(full(slot.shape, 1.0), slot)])
        return apply(lambda g, is_inside: 0.0 if is_inside > 0.0 else g, g, is_inside, name="select")

    edges = [Edge(new, lambda g: whole(g).seen_as(slot))]
    if old and slot.size < math.prod(shape):
        edges.append(Edge(old, outside))
    return gradients.linked(shape, edges)


def _viewed(shape: Shape, base: Origin, view: Layout) -> Origin | None:
    """The graph of a view of a tensor that has this shape and graph."""
    once = tuple(extent if stride else min(extent, 1) for extent, stride in zip(*view[:2], strict=True))
    slot = view._replace(shape=once)
    edge = Edge(base, lambda g: assembled(shape, F32, [(summed_to(g, once), slot)]))
    return gradients.linked(view.shape, [edge])
