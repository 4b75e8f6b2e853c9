"""How a tensor passes into or out of a program, or through one of its device loops or branches.

A program takes a tensor apart into its storage, a `Header` and its extents, and puts another array in the
place of the storage. The graph stays behind, and so the header says whether there was one.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import treadle as td
from treadle.nn.layouts import Shape
from treadle.nn.places import Place

Role = Literal["plain", "state", "view", "trainable"]
"""`+=` changes state in place, nothing changes a view in place, and a trainable tensor is a leaf."""


class Header:
    """What a recording depends on of a tensor. Programs compare by identity, so equal ones are one object."""

    __slots__ = ("__weakref__", "device", "has_graph", "is_lent", "role", "shape")
    _known: ClassVar[weakref.WeakValueDictionary[tuple[Any, ...], Header]] = weakref.WeakValueDictionary()

    device: Place | None
    shape: Shape
    has_graph: bool
    is_lent: bool
    role: Role

    @classmethod
    def of(cls, device: Place | None, shape: Shape, has_graph: bool, is_lent: bool, role: Role) -> Header:
        key = device, shape, has_graph, is_lent, role
        found = cls._known.get(key)
        if found is None:
            found = cls()
            found.device, found.shape, found.has_graph, found.is_lent, found.role = key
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
        return Header.of(
            devices[0] if devices else None,
            self.shape,
            any(each.has_graph for each in every),
            any(each.is_lent for each in every),
            self.role if len(roles) == 1 else "plain",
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
