"""How a tensor passes into or out of a program, or through one of its device loops or branches.

A program takes a tensor apart into its storage, a `Header` and its extents, and puts another array in the
place of the storage. The graph stays behind, and so the header says whether there was one.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import treadle as td
from treadle.nn import aliasing, gradients, sharing
from treadle.nn.gradients import Cut, Origin
from treadle.nn.graph import evaluate, serials, stored
from treadle.nn.layouts import Shape, overlap
from treadle.nn.leaves import Leaf
from treadle.nn.mutation import Mutable
from treadle.nn.places import Place

Role = Literal["plain", "state", "trainable", "view", "carried view", "former view", "broadcast"]
"""State is a parameter or a gradient, and a trainable tensor is a leaf.

A view passes as a dense copy. That of an argument is written back after the replay, but nothing would write
back that of a name that a loop or branch rebinds. A former view is such a name that only starts as a view.
"""

_READ_ONLY = {
    "carried view": (
        "it is a copy of a slice or transpose that a td.loop or a device branch rebinds, so a change in "
        "place would not reach the whole tensor. Start from a clone(), or write x = x + y for x += y"
    ),
    "broadcast": sharing.BROADCAST,
}


class Header:
    """What a recording depends on of a tensor. Programs compare by identity, so equal ones are one object."""

    __slots__ = ("__weakref__", "device", "has_graph", "is_lent", "role", "shape", "views_leaf")
    _known: ClassVar[weakref.WeakValueDictionary[tuple[Any, ...], Header]] = weakref.WeakValueDictionary()

    device: Place | None
    shape: Shape
    has_graph: bool
    is_lent: bool
    views_leaf: bool
    role: Role

    @classmethod
    def of(
        cls, device: Place | None, shape: Shape, has_graph: bool, is_lent: bool, views_leaf: bool, role: Role
    ) -> Header:
        key = device, shape, has_graph, is_lent, views_leaf, role
        found = cls._known.get(key)
        if found is None:
            found = cls()
            found.device, found.shape, found.has_graph, found.is_lent, found.views_leaf, found.role = key
            found = cls._known.setdefault(key, found)
        return found

    def __treadle_watch__(self) -> tuple[()]:
        return ()

    def __treadle_join__(self, others: Sequence[Header]) -> Header:
        """The header of a name that a device loop or branch rebinds to tensors with the other headers."""
        every = [self, *others]
        roles = {each.role for each in every}
        if "trainable" in roles and len(roles) > 1:
            raise ValueError(*TRAINABLE_REBOUND)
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
        return Header.of(
            devices[0] if devices else None,
            self.shape,
            any(each.has_graph for each in every),
            any(each.is_lent for each in every),
            any(each.views_leaf for each in every),
            role,
        )


TRAINABLE_REBOUND = (
    "it is a tensor that requires a gradient, and gradients do not pass through device loops and branches",
    "Start from its detach(), or loop over range(), which is unrolled and keeps the gradient.",
)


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
            raise ValueError(*TRAINABLE_REBOUND)
        return self


class Parcel:
    """A tensor's parts, while a program has put something other than an array in the place of its storage."""

    def __init__(self, kind: Any, parts: tuple[Any, ...]) -> None:
        self._kind = kind
        self._parts = parts

    def __treadle_parts__(self) -> tuple[Any, ...]:
        return self._parts

    def __treadle_shape__(self) -> Shape | None:
        """Of the array that stands for the tensor in a saved plan. None for one that is captured."""
        header: Header = self._parts[1]
        return None if header.role == "trainable" else header.shape or (1,)

    def __treadle_rebuild__(self, parts: tuple[Any, ...]) -> Any:
        return (
            self._kind._from_parts(parts) if isinstance(parts[0], td.Resident) else Parcel(self._kind, parts)
        )


class Passable(Mutable):
    """A tensor with the methods through which a program captures it, or takes it apart."""

    _header: Header | None = None
    """What it was made from, if it stands for another tensor in a recording."""
    _seen: tuple[Any, ...] = (False, False)
    """Whether it was lent, whether its graph was cut, and its windows, before the last call of a program."""
    _has_recorded_graph = False
    """Whether a recording changed it in place with a gradient, although it comes from outside."""

    @functools.cached_property
    def _sources(self) -> list[Leaf]:
        """The leaves that a computed tensor came from."""
        found = gradients.ancestors(self._origin) if self._origin and not self.is_leaf else []
        return [each for each in found if isinstance(each, Leaf)]

    @functools.cached_property
    def _anchor(self) -> TrainableTensor:
        return TrainableTensor(self)

    @property
    def _is_fixed(self) -> bool:
        header = self._header
        if header and (header.role == "broadcast" or (header.views_leaf and gradients.is_enabled.get())):
            return True
        return super()._is_fixed

    def _set_origin(self, origin: Origin | None) -> None:
        self._origin = origin
        if td.is_recording() and self._value.node.is_captured:
            self._has_recorded_graph = origin is not None
        else:
            vars(self).pop("_sources", None)

    def _leave_graph_behind(self) -> None:
        """The Python that made the graph ran once, however often the device repeats or skips the change."""
        self._origin, self._has_recorded_graph = gradients.CUT_BY_PROGRAM, False

    def __treadle_watch__(self) -> tuple[Any, ...]:
        """A program asks before it records or replays, which is the last moment to need the old contents."""
        if self._may_be_strided:
            self._put_in_order()
        if not self._held.is_settled:
            self._held = sharing.protected(self.device.tier, self._value)
        if self._has_recorded_graph:
            self._leave_graph_behind()
        node = self._held.node
        if not node.is_captured:
            node.is_captured = True
            aliasing.captured.add(node)
        aliasing.block_start = next(serials)
        seen = bool(node.lent_on), isinstance(self._origin, Cut), *node.windows
        if seen != self._seen and not td.is_recording():
            self._seen = seen
        if self._leaf:
            return node.storage, *self._seen, *self._leaf.watched(self)
        return node.storage, *self._seen, *(each for leaf in self._sources for each in leaf.watched(self))

    def __treadle_flush__(self) -> None:
        """At the end of a recording, what the host still holds of it must be computed by the program."""
        node = self._value.node
        if node.making or node.readers:
            evaluate(self.device.tier, (), [node])
        if self._has_recorded_graph:
            self._leave_graph_behind()

    def __treadle_parts__(self) -> tuple[Any, ...]:
        if isinstance(self._origin, Leaf) and not (self._header and td.is_recording()):
            return self._anchor, Header.of(None, self.shape, False, False, False, "trainable"), *self.shape
        if self._may_be_strided:
            self._put_in_order()
        value = self._held
        is_whole = value.is_whole
        if not (is_whole and value.is_settled):
            value = self._evaluated()
            # The program may write an argument. A recording's own results need no such care.
            if value.node.readers or (value.node.savers and not td.is_recording()):
                value = sharing.protected(self.device.tier, value)
        has_graph = self._origin is not None and gradients.is_enabled.get()
        if self._header and td.is_recording():
            old = self._header
            has_graph = old.has_graph or (has_graph and not isinstance(self._origin, Leaf))
            header = Header.of(old.device, old.shape, has_graph, old.is_lent, old.views_leaf, old.role)
        else:
            role: Role = "state" if self._is_state else "plain"
            if not is_whole:
                role = "broadcast" if self._held.layout.repeats else "view"
            views_leaf = self._base is not None and isinstance(self._base._origin, Leaf)
            header = Header.of(
                self._device, value.shape, has_graph, bool(value.node.lent_on), views_leaf, role
            )
        return value.storage, header, *value.shape

    def __treadle_writing__(self, parts: tuple[Any, ...], others: Sequence[Any]) -> Callable[[], None]:
        """A replay is about to write the storage that it was given for this argument."""
        storage, header = parts[:2]
        if header.role == "view" and any(map(self._overlaps, others)):
            raise ValueError(
                "this program changes a slice or transpose in place, and also takes or captures a tensor "
                "that overlaps it, which would not see the change. Pass the whole tensor, and slice it inside"
            )

        def finish() -> None:
            self._dense = None
            if header.role == "view":
                sharing.replace(self.device.tier, self._value, stored(storage, self.shape))
            if header.has_graph and not (header.views_leaf or header.role == "broadcast"):
                self._rebase(gradients.CUT_BY_PROGRAM)

        return finish

    def _overlaps(self, other: Any) -> bool:
        if other is self or not isinstance(other, Passable):
            return False
        ours, theirs = self._held.current(), other._held.current()
        return ours.node is theirs.node and overlap(ours.layout, theirs.layout, ours.node.size)

    def __treadle_shape__(self) -> Shape | None:
        return Parcel(self._tensor, self.__treadle_parts__()).__treadle_shape__()

    def __treadle_rebuild__(self, parts: tuple[Any, ...]) -> Any:
        """A loop turns the extents into Scalars even where it leaves the tensor alone."""
        if parts[1].role == "trainable" or (parts[0] is self._held.node.storage and self._held.is_whole):
            return self
        return Parcel(type(self), parts).__treadle_rebuild__(parts)

    @classmethod
    def _from_parts(cls, parts: tuple[Any, ...]) -> Any:
        storage, header = parts[:2]
        made = cls._tensor(stored(storage, header.shape), header.device)
        made._origin = gradients.CUT_BY_PROGRAM if header.has_graph else None
        if header.is_lent:
            made._held.node.lent_on = made.device.tier
        if td.is_recording():
            made._header, made._is_state = header, header.role == "state"
            aliasing.stand_ins.add(made._held.node)
            aliasing.block_start = next(serials)
            if header.role in _READ_ONLY:
                storage.make_read_only(_READ_ONLY[header.role])
        return made
