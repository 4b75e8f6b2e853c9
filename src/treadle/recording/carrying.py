"""The names that a device loop or branch rebinds: which type each has, and what holds it meanwhile."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle import ir
from treadle.errors import CompileError
from treadle.graph.nodes import Carry, Held
from treadle.graph.recorder import as_value
from treadle.lang.types import ValueType, scalar_type, type_of
from treadle.lang.vectors import Shaped
from treadle.recording.recorders import ProgramRecorder
from treadle.recording.rewriting import Site
from treadle.recording.structures import flatten, mapped, taken_apart, with_leaves
from treadle.runtime.cells import Cell
from treadle.runtime.residents import Resident
from treadle.runtime.scalar_maths import retyped
from treadle.runtime.scalars import Loose, Scalar, as_snapshot, scalar
from treadle.structured.counts import Count

UNBOUND: Any = object()


class Typing(NamedTuple):
    type: ValueType
    is_loose: bool


def is_number(value: Any) -> bool:
    return isinstance(value, (Scalar, int, float, np.number, np.bool_, Shaped))


def _type(value: Any) -> ValueType:
    return value._type if isinstance(value, Scalar) else type_of(value)


def _is_loose(value: Any) -> bool:
    return type(value) in (int, float, Loose)


def typing_of(first: Any, later: Sequence[Any]) -> Typing:
    """As a kernel's local: one that starts from a literal or nothing has the type of what is stored."""
    if is_number(first) and not _is_loose(first):
        return Typing(_type(first), False)
    values = [each for each in (first, *later) if is_number(each)]
    firm = [_type(each) for each in values if not _is_loose(each)]
    floats = [type for type in (*firm, *map(_type, values)) if type.dtype.kind == "f"]
    whole = [type for type in (*firm, *map(_type, values)) if type.dtype.kind != "b"]
    widest = max(floats, key=lambda type: type.itemsize, default=None)
    return Typing(widest or next(iter(whole), scalar_type(ir.BOOL)), not firm)


def converted(value: Any, typing: Typing) -> Scalar | None:
    """None if the value would lose something."""
    own, wanted = _type(value), typing.type
    kinds = own.dtype.kind + wanted.dtype.kind
    widens = kinds in ("if", "uf", "bi", "bu", "bf") or (
        kinds[0] == kinds[1] and own.itemsize < wanted.itemsize
    )
    if own != wanted and (
        own.shape != wanted.shape or not (widens or (_is_loose(value) and kinds in ("iu", "ff")))
    ):
        return None
    made = retyped(value, wanted)
    return Loose(made) if typing.is_loose else Scalar(wanted, made._numbers, made._mark)


def as_it_is_now(first: Any, value: Any) -> Any:
    """With snapshots of what is carried as a number: slots, and a count if the name was `first` a number."""
    if is_number(first):
        return as_snapshot(value)
    return mapped(value, as_snapshot)


def _shown(value: Any) -> str:
    if isinstance(value, Resident):
        return f"an array of {value.dtype} with shape {value.shape}"
    return (
        f"a number of type {_type(value)}" if is_number(value) else f"a value of type {type(value).__name__}"
    )


def refusal(name: str, site: Site, before: Any, after: Any) -> CompileError:
    remedy = "The device rebinds only numbers, and arrays of one type and shape. Use another name."
    if is_number(before) and is_number(after):
        remedy = "Convert it with astype(), or give it that type beforehand."
    elif isinstance(before, Count) and is_number(after):
        remedy = "A count is a live view. Start from its present value, `td.scalar(count)`."
    elif before is None:
        remedy = "Start it from a number or an array like those that it is given later."
    return CompileError(
        f"{name} cannot be carried on the device: it is {_shown(before)}, and is rebound to {_shown(after)}",
        site.span,
        remedy,
    )


def _is_joinable(leaf: Any) -> bool:
    """Whether it is a host value that may differ between paths, as a tensor's need for a gradient does.

    Its `__treadle_join__(others)` gives the one object that stands for it and the others, or raises
    `ValueError(problem, remedy)`.
    """
    return hasattr(type(leaf), "__treadle_join__")


class Carrier:
    """What stands for one name. `values` are what it may be given; the first may be `UNBOUND`."""

    def __init__(
        self,
        recorder: ProgramRecorder,
        name: str,
        site: Site,
        values: Sequence[Any],
        *,
        all_known: bool,
        moving: Collection[Cell] = (),
    ) -> None:
        self._name = name
        self._site = site
        self._model = next(value for value in values if value is not UNBOUND)
        self._shape, leaves = taken_apart(self._model)
        self.typings: list[Typing | None] = []
        self._leaves: list[Any] = []
        stand_ins: dict[tuple[int, ...], Resident] = {}
        columns = zip(*(self._flattened(value) or [UNBOUND] * len(leaves) for value in values), strict=True)
        for leaf, (first, *later) in zip(leaves, columns, strict=True):
            self.typings.append(typing := typing_of(first, later) if is_number(leaf) else None)
            if typing:
                held = tuple(Held(name, storage.loaded) for _, storage in typing.type.leaves)
                made = recorder.scalar_of(typing.type, held)
                self._leaves.append(Loose(made) if typing.is_loose else made)
            elif isinstance(leaf, Resident) and not (
                all_known and leaf._cell not in moving and all(each is leaf for each in later)
            ):
                key = tuple(map(id, later)) if all_known else (len(stand_ins),)
                if key not in stand_ins:
                    stand_ins[key] = recorder.stand_in(leaf)
                    recorder.carried.add(stand_ins[key]._cell)
                self._leaves.append(stand_ins[key])
            elif _is_joinable(leaf):
                self._leaves.append(self._join(leaf, [each for each in later if each is not UNBOUND]))
            else:
                self._leaves.append(leaf)
        self._recorder = recorder

    def _join(self, leaf: Any, others: Sequence[Any]) -> Any:
        try:
            return leaf.__treadle_join__(others)
        except ValueError as error:
            problem, remedy = error.args
            raise CompileError(
                f"{self._name} cannot be carried on the device: {problem}", self._site.span, remedy
            ) from None

    @property
    def joined(self) -> list[Any]:
        """Its leaves that stand for several host values."""
        return list(filter(_is_joinable, self._leaves))

    @property
    def value(self) -> Any:
        return with_leaves(self._model, iter(self._leaves))

    def _flattened(self, value: Any) -> list[Any]:
        leaves: list[Any] = []
        if value is not UNBOUND and flatten(value, leaves) != self._shape:
            raise refusal(self._name, self._site, self._model, value)
        return leaves

    def firm_up(self, typings: Sequence[Typing | None]) -> None:
        """Takes typings that differ from its own only in being loose."""
        for at, typing in enumerate(typings):
            if typing and not typing.is_loose:
                self._leaves[at] = self._recorder.scalar_of(typing.type, self._leaves[at]._numbers)

    def take(self, value: Any, carry: Carry) -> None:
        if value is UNBOUND:
            raise CompileError(
                f"{self._name} is deleted in a device loop or branch", self._site.span, "Leave `del` out."
            )
        for ours, theirs, typing in zip(self._leaves, self._flattened(value), self.typings, strict=True):
            made = converted(theirs, typing) if typing and is_number(theirs) else None
            if made is not None:
                numbers = self._recorder.numbers_of(made)
                carry.numbers += [
                    (held, as_value(each, held.type))
                    for held, each in zip(ours._numbers, numbers, strict=True)
                ]
            elif _are_alike(ours, theirs):
                if ours is not theirs:
                    carry.arrays.append((ours._cell, theirs._live_cell()))
            elif _is_joinable(ours) and self._join(ours, [theirs]) is ours:
                continue
            elif typing or not (ours is theirs or (isinstance(ours, str) and ours == theirs)):
                raise refusal(self._name, self._site, ours, theirs)


def _are_alike(ours: Any, theirs: Any) -> bool:
    are_arrays = isinstance(ours, Resident) and isinstance(theirs, Resident)
    return are_arrays and (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)


def settled(first: Any, value: Any, hints: Sequence[Typing | None] | None) -> Any:
    """For a program that runs eagerly: a value with its numbers as a recording would carry them."""
    shape, leaves = taken_apart(value)
    starts: list[Any] = []
    if first is UNBOUND or flatten(first, starts) != shape:
        starts = [UNBOUND] * len(leaves)

    def settle(at: int, leaf: Any) -> Any:
        hint = hints[at] if hints and len(hints) == len(leaves) else None
        typing = hint or typing_of(starts[at], [leaf])
        made = converted(leaf, typing)
        if type(leaf) in (int, float) and isinstance(made, Loose) and not hint:
            made.literal = leaf
        return scalar(leaf) if made is None else made

    return with_leaves(
        value, (settle(at, leaf) if is_number(leaf) else leaf for at, leaf in enumerate(leaves))
    )
