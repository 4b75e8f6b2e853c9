"""How a tensor passes into or out of a program, or through one of its device loops or branches.

A program takes a tensor apart into its storage, a `TensorSpec` and its extents, and puts another array in the
place of the storage. The backward graph stays behind, and so the spec says whether there was one.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import treadle as td
from treadle.errors import CutGraph
from treadle.nn import autograd, hazards
from treadle.nn.autograd import Cut, GradFn
from treadle.nn.devices import DeviceBase
from treadle.nn.graph import evaluate, in_order, serials, stored
from treadle.nn.layouts import Shape, overlap
from treadle.nn.leaves import Leaf
from treadle.nn.variables import Variable

Role = Literal["plain", "state", "trainable", "view", "carried view", "former view", "broadcast"]
"""What a tensor is to a program. `state` is a parameter or a gradient, and `trainable` is a leaf.

A view passes as a dense copy. That of an argument is written back after the replay, but nothing would write
back that of a name that a loop or branch rebinds. A former view is such a name that only starts as a view.
"""

_READ_ONLY = {
    "carried view": (
        "it is a copy of a slice or transpose that a td.loop or a device branch rebinds, so a change in "
        "place would not reach the whole tensor. Start from a clone(), or write x = x + y for x += y"
    ),
    "broadcast": hazards.BROADCAST,
}
_TRAINABLE_REBOUND = (
    "it is a tensor that requires a gradient, and gradients do not pass through device loops and branches",
    "Start from its detach(), or loop over range(), which is unrolled and keeps the gradient.",
)


class TensorSpec:
    """All that a recording assumes about a tensor. Programs compare by identity, so make one with `of`."""

    __slots__ = (
        "__weakref__",
        "device",
        "flags",
        "has_graph",
        "is_lent",
        "needs_graph",
        "role",
        "shape",
        "views_leaf",
    )
    _known: ClassVar[weakref.WeakValueDictionary[tuple[Any, ...], TensorSpec]] = weakref.WeakValueDictionary()

    def __init__(self, device: DeviceBase | None, shape: Shape, role: Role, *flags: bool) -> None:
        self.device, self.shape, self.role, self.flags = device, shape, role, flags
        self.has_graph, self.is_lent, self.views_leaf, self.needs_graph = flags
        """A program keeps the graph, by running call by call, if an argument and a result both need it."""

    @classmethod
    def of(cls, *fields: Any) -> TensorSpec:
        return cls._known.get(fields) or cls._known.setdefault(fields, cls(*fields))

    def __treadle_watch__(self) -> tuple[()]:
        return ()

    def __treadle_join__(self, others: Sequence[TensorSpec]) -> TensorSpec:
        """Gives the spec of a name that a device loop or branch rebinds to tensors with the other specs."""
        every = [self, *others]
        roles = {each.role for each in every}
        if "trainable" in roles and len(roles) > 1:
            raise CutGraph(*_TRAINABLE_REBOUND)
        devices = list(dict.fromkeys(each.device for each in every if each.device))
        shapes = list(dict.fromkeys(each.shape for each in every))
        for kind, found in (("devices", devices), ("shapes", shapes)):
            if len(found) > 1:
                raise ValueError(
                    f"it is given tensors of different {kind}, {found[0]} and {found[1]}", "Use another name."
                )
        role: Role = self.role if len(roles) == 1 else "plain"
        is_given_a_view = any(each.role in ("view", "carried view") for each in others)
        if self.role == "former view" or (self.role == "view" and others and not is_given_a_view):
            role = "former view"
        elif is_given_a_view or self.role in ("view", "carried view"):
            role = "carried view"
        flags = map(any, zip(*(each.flags for each in every), strict=True))
        return TensorSpec.of(devices[0] if devices else None, self.shape, role, *flags)


class TrainableTensor:
    """Stands in the place of the storage of a leaf, whose gradient belongs to that very object.

    A program therefore captures it. Errors show this class's name.
    """

    __slots__ = ("tensor",)

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def __treadle_watch__(self) -> tuple[Any]:
        return (self.tensor,)

    def __treadle_join__(self, others: Sequence[Any]) -> TrainableTensor:
        if any(each is not self for each in others):
            raise CutGraph(*_TRAINABLE_REBOUND)
        return self


class TensorParts:
    """A tensor's parts, while a program has put something other than an array in the place of its storage."""

    def __init__(self, kind: Any, parts: tuple[Any, ...]) -> None:
        self._kind, self._parts = kind, parts

    def __treadle_parts__(self) -> tuple[Any, ...]:
        return self._parts

    def __treadle_shape__(self) -> Shape | None:
        """The shape of the array that stands for the tensor in a saved plan, or None if it is captured."""
        spec: TensorSpec = self._parts[1]
        return None if spec.role == "trainable" else spec.shape or (1,)

    def __treadle_rebuild__(self, parts: tuple[Any, ...]) -> Any:
        is_array = isinstance(parts[0], td.Resident)
        return self._kind._from_parts(parts) if is_array else TensorParts(self._kind, parts)


class Passable(Variable):
    """A tensor with the methods through which a program captures it, or takes it apart."""

    _spec: TensorSpec | None = None
    """If it stands for another tensor in a recording, the spec of that one."""
    _seen: tuple[Any, ...] = (False, False)
    """Whether it was lent, whether its graph was cut, and its windows, before the last call of a program."""
    _has_recorded_graph = False
    """Whether a recording changed it in place with a gradient, although it comes from outside."""

    @functools.cached_property
    def _sources(self) -> list[Leaf]:
        """The leaves that a computed tensor came from."""
        ends = [self._grad_fn] if self._grad_fn and not self.is_leaf else []
        found = in_order(ends, lambda grad_fn: [source for source, _ in grad_fn.edges or ()])
        return [each for each in found if isinstance(each, Leaf)]

    @property
    def _is_undifferentiated(self) -> bool:
        ends = [self._grad_fn] if self._grad_fn else []
        return not any(
            x.has_served for x in in_order(ends, lambda x: [source for source, _ in x.edges or ()])
        )

    @functools.cached_property
    def _anchor(self) -> TrainableTensor:
        return TrainableTensor(self)

    @property
    def _is_fixed(self) -> bool:
        spec = self._spec
        if spec and (spec.role == "broadcast" or (spec.views_leaf and autograd.is_enabled.get())):
            return True
        return super()._is_fixed

    def _set_grad_fn(self, grad_fn: GradFn | None) -> None:
        self._grad_fn = grad_fn
        if td.is_recording() and self._value.node.is_captured:
            self._has_recorded_graph = grad_fn is not None
        else:
            vars(self).pop("_sources", None)

    def _leave_graph_behind(self) -> None:
        """Cuts the backward graph, whose Python ran once however often the device makes the change."""
        self._grad_fn, self._has_recorded_graph = autograd.CUT_BY_PROGRAM, False

    def __treadle_watch__(self) -> tuple[Any, ...]:
        """Gives what a recording assumes. All that needs the old contents is computed before a replay."""
        if self._may_be_strided:
            self._put_in_order()
        if not self._held.is_settled:
            self._held = hazards.protected(self.device.tier, self._value)
        if self._has_recorded_graph:
            self._leave_graph_behind()
        node = self._held.node
        if not node.is_captured:
            node.is_captured = True
            hazards.captured.add(node)
        hazards.block_start = next(serials)
        seen = bool(node.lent_on), isinstance(self._grad_fn, Cut), *node.mirrors
        if seen != self._seen and not td.is_recording():
            self._seen = seen
        if self._leaf:
            return node.storage, *self._seen, *self._leaf.watched(self)
        if not self._sources:
            return node.storage, *self._seen
        return node.storage, *self._seen, *(each for leaf in self._sources for each in leaf.watched(self))

    def __treadle_flush__(self) -> None:
        """Records the work that is still pending on this tensor, when a recording ends."""
        node = self._value.node
        if node.thunk or node.readers:
            evaluate(self.device.tier, (), [node])
        if self._has_recorded_graph:
            self._leave_graph_behind()

    def __treadle_parts__(self) -> tuple[Any, ...]:
        if isinstance(self._grad_fn, Leaf) and not (self._spec and td.is_recording()):
            spec = TensorSpec.of(
                None, self.shape, "trainable", False, False, False, autograd.is_enabled.get()
            )
            return self._anchor, spec, *self.shape
        if self._may_be_strided:
            self._put_in_order()
        value = self._held
        is_whole = value.is_whole
        if not (is_whole and value.is_settled):
            value = self._evaluated()
            # The program may write an argument. A recording's own results need no such care.
            if value.node.readers or (value.node.savers and not td.is_recording()):
                value = hazards.protected(self.device.tier, value)
        has_graph = self._grad_fn is not None and autograd.is_enabled.get()
        needs_graph = has_graph and (self._is_undifferentiated if td.is_recording() else self.requires_grad)
        if self._spec and td.is_recording():
            old = self._spec
            has_graph = old.has_graph or (has_graph and not isinstance(self._grad_fn, Leaf))
            spec = TensorSpec.of(
                old.device, old.shape, old.role, has_graph, old.is_lent, old.views_leaf, needs_graph
            )
        else:
            role: Role = "state" if self._is_state else "plain"
            if not is_whole:
                role = "broadcast" if self._held.layout.repeats else "view"
            of_leaf = self._base is not None and isinstance(self._base._grad_fn, Leaf)
            spec = TensorSpec.of(
                self._device, value.shape, role, has_graph, bool(value.node.lent_on), of_leaf, needs_graph
            )
        return value.storage, spec, *value.shape

    def __treadle_writing__(self, parts: tuple[Any, ...], others: Sequence[Any]) -> Callable[[], None]:
        """Is called before a replay writes this argument, and gives a function to call afterwards."""
        storage, spec = parts[:2]
        if spec.role == "view" and any(map(self._overlaps, others)):
            raise ValueError(
                "this program changes a slice or transpose in place, and also takes or captures a tensor "
                "that overlaps it, which would not see the change. Pass the whole tensor, and slice it inside"
            )

        def finish() -> None:
            self._dense = None
            if spec.role == "view":
                hazards.replace(self.device.tier, self._value, stored(storage, self.shape))
            if spec.has_graph and not (spec.views_leaf or spec.role == "broadcast"):
                self._rebase(autograd.CUT_BY_PROGRAM)

        return finish

    def _overlaps(self, other: Any) -> bool:
        if other is self or not isinstance(other, Passable):
            return False
        ours, theirs = self._held.current(), other._held.current()
        return ours.node is theirs.node and overlap(ours.layout, theirs.layout, ours.node.size)

    def __treadle_shape__(self) -> Shape | None:
        return TensorParts(self._tensor, self.__treadle_parts__()).__treadle_shape__()

    def __treadle_rebuild__(self, parts: tuple[Any, ...]) -> Any:
        """Ignores the extents among the parts, which a loop makes Scalars even if it leaves them alone."""
        if parts[1].role == "trainable" or (parts[0] is self._held.node.storage and self._held.is_whole):
            return self
        return TensorParts(type(self), parts).__treadle_rebuild__(parts)

    @classmethod
    def _from_parts(cls, parts: tuple[Any, ...]) -> Any:
        storage, spec = parts[:2]
        made = cls._tensor(stored(storage, spec.shape), spec.device)
        made._grad_fn = autograd.CUT_BY_PROGRAM if spec.has_graph else None
        if spec.is_lent:
            made._held.node.lent_on = made.device.tier
        if td.is_recording():
            made._spec, made._is_state = spec, spec.role == "state"
            hazards.stand_ins.add(made._held.node)
            hazards.block_start = next(serials)
            if spec.role in _READ_ONLY:
                storage.make_read_only(_READ_ONLY[spec.role])
        return made
