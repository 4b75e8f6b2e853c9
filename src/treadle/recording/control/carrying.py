"""Carried names, which a device loop or branch rebinds: the type of each, and what stands for it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle import ir
from treadle.errors import CompileError
from treadle.graph.nodes import Carry, Held, as_value
from treadle.lang.types import NumberType, ValueType, scalar_type, type_of
from treadle.lang.vectors import Shaped
from treadle.recording.control.rewriting import ControlSite
from treadle.recording.recorders import ProgramRecorder
from treadle.recording.structures import flatten, mapped, taken_apart, with_leaves
from treadle.runtime.residents import Resident, raw_storage, whole_storage_of
from treadle.runtime.scalars import (
    Scalar,
    WeakScalar,
    Widening,
    as_snapshot,
    is_literal,
    is_weak,
    retyped,
    scalar,
    seen_as,
    value_type,
    wide_type,
    widened,
)
from treadle.runtime.storage import Storage
from treadle.structured.counts import Count

UNBOUND: Any = object()


class Typing(NamedTuple):
    """The type of a carried number, with whether it is weak, and whether only literals made it."""

    type: ValueType
    is_weak: bool = False
    is_literal: bool = False


def is_number(value: Any) -> bool:
    return isinstance(value, (Scalar, int, float, np.number, np.bool_, Shaped))


def _type(value: Any) -> ValueType:
    return value_type(value) if isinstance(value, Scalar) else type_of(value)


def typing_of(first: Any, later: Sequence[Any]) -> Typing:
    """Types a carried number as a kernel's local: if it starts weak or unbound, by what is assigned later."""
    if is_number(first) and not is_weak(first):
        return Typing(_type(first))
    values = [each for each in (first, *later) if is_number(each)]
    firm = [_type(each) for each in sorted(values, key=is_weak) if not is_literal(each)]
    floats = [type for type in (*firm, *map(_type, values)) if type.dtype.kind == "f"]
    whole = [type for type in (*firm, *map(_type, values)) if type.dtype.kind != "b"]
    widest = max(floats, key=lambda type: type.itemsize, default=None)
    return Typing(widest or next(iter(whole), scalar_type(ir.BOOL)), all(map(is_weak, values)), not firm)


def converted(value: Any, typing: Typing) -> Scalar | None:
    """Converts a number to a typing implicitly, or gives None if that would lose something."""
    own, wanted = _type(value), typing.type
    kinds = own.dtype.kind + wanted.dtype.kind
    widens = kinds in ("if", "uf", "bi", "bu", "bf") or (
        kinds[0] == kinds[1] and own.itemsize < wanted.itemsize
    )
    adapts = kinds in ("iu", "ff") and (is_literal(value) or (is_weak(value) and wanted.itemsize == 8))
    if own != wanted and not (own.shape == wanted.shape and (widens or adapts)):
        return None
    made = retyped(value, wanted)
    return _typed_as(made, typing, Widening(lambda wide: wide.astype(_wide_type(typing)), [value]))


def _wide_type(typing: Typing) -> NumberType:
    return wide_type(typing.type.dtype.kind == "f")


def _typed_as(made: Scalar, typing: Typing, widening: Widening) -> Scalar:
    if not typing.is_weak:
        return seen_as(made, typing.type)
    return WeakScalar(made, widening, is_literal=typing.is_literal, counts=True)


class _CarriedNumber:
    """A carried number. If it is weak, it is carried in 64 bits too from when a use first asks for that."""

    def __init__(self, recorder: ProgramRecorder, name: str, typing: Typing) -> None:
        self._recorder, self._typing = recorder, typing
        self.held = tuple(Held(name, storage.loaded) for _, storage in typing.type.leaves)
        self._wide = Held(name, _wide_type(typing).scalar)
        self._given: list[tuple[Any, Carry]] | None = []
        """The values assigned so far, kept in case a use asks for 64 bits later. None once one has."""
        self._widening = Widening(self._widen)

    @property
    def is_widened(self) -> bool:
        return self._given is None

    def scalar(self, typing: Typing) -> Scalar:
        return _typed_as(self._recorder.scalar_of(typing.type, self.held), typing, self._widening)

    def _widen(self) -> Scalar:
        # A value that it is given may be computed from itself, which asks for this again.
        given, self._given = self._given or [], None
        for value, carry in given:
            self._give_wide(value, carry)
        return self._recorder.scalar_of(_wide_type(self._typing), [self._wide])

    def _give_wide(self, value: Any, carry: Carry) -> None:
        (number,) = self._recorder.numbers_of(widened(value).astype(_wide_type(self._typing)))
        carry.numbers.append((self._wide, as_value(number, self._wide.type)))

    def give(self, value: Any, carry: Carry) -> bool:
        """Makes `carry` assign it a value. Gives False if the value does not convert to its type."""
        made = converted(value, self._typing) if is_number(value) else None
        if made is None:
            return False
        pairs = zip(self.held, self._recorder.numbers_of(made), strict=True)
        carry.numbers += [(held, as_value(each, held.type)) for held, each in pairs]
        if self._given is None:
            self._give_wide(value, carry)
        else:
            self._given.append((value, carry))
        return True


def as_it_is_now(first: Any, value: Any) -> Any:
    """Takes snapshots of the live numbers in a value: slots, and a count if the name was `first` a number."""
    if is_number(first):
        return as_snapshot(value)
    return mapped(value, as_snapshot)


def _shown(value: Any) -> str:
    if isinstance(value, Resident):
        return f"an array of {value.dtype} with shape {value.shape}"
    return (
        f"a number of type {_type(value)}" if is_number(value) else f"a value of type {type(value).__name__}"
    )


def refusal(name: str, site: ControlSite, before: Any, after: Any) -> CompileError:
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
    """Stands for one carried name. `values` are all that it may hold, the first perhaps `UNBOUND`."""

    def __init__(
        self,
        recorder: ProgramRecorder,
        name: str,
        site: ControlSite,
        values: Sequence[Any],
        *,
        all_known: bool,
        moving: Collection[Storage] = (),
    ) -> None:
        self._name = name
        self._site = site
        self._model = next(value for value in values if value is not UNBOUND)
        self._shape, leaves = taken_apart(self._model)
        self.typings: list[Typing | None] = []
        self._leaves: list[Any] = []
        self._numbers: dict[int, _CarriedNumber] = {}
        stand_ins: dict[tuple[int, ...], Resident] = {}
        columns = zip(*(self._flattened(value) or [UNBOUND] * len(leaves) for value in values), strict=True)
        for leaf, (first, *later) in zip(leaves, columns, strict=True):
            self.typings.append(typing := typing_of(first, later) if is_number(leaf) else None)
            if typing:
                self._numbers[len(self._leaves)] = number = _CarriedNumber(recorder, name, typing)
                self._leaves.append(number.scalar(typing))
            elif isinstance(leaf, Resident) and not (
                all_known and raw_storage(leaf) not in moving and all(each is leaf for each in later)
            ):
                key = tuple(map(id, later)) if all_known else (len(stand_ins),)
                if key not in stand_ins:
                    stand_ins[key] = recorder.stand_in(leaf)
                    recorder.carried.add(raw_storage(stand_ins[key]))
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
        """The leaves that each stand for several host values, which `__treadle_join__` has merged."""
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
        """Adopts the final typings, which differ from its own only in being less weak."""
        for at, typing in enumerate(typings):
            if typing:
                self._leaves[at] = self._numbers[at].scalar(typing)

    def is_misled(self, typings: Sequence[Typing | None]) -> bool:
        """Whether a number was used in 64 bits as a weak one, and has turned out to be typed."""
        widened = (typings[at] for at, number in self._numbers.items() if number.is_widened)
        return not all(typing and typing.is_weak for typing in widened)

    def take(self, value: Any, carry: Carry) -> None:
        """Makes `carry` assign a value to the name, or refuses one of another structure, type or shape."""
        if value is UNBOUND:
            raise CompileError(
                f"{self._name} is deleted in a device loop or branch", self._site.span, "Leave `del` out."
            )
        columns = zip(self._leaves, self._flattened(value), self.typings, strict=True)
        for at, (ours, theirs, typing) in enumerate(columns):
            if typing and self._numbers[at].give(theirs, carry):
                continue
            if _are_alike(ours, theirs):
                if ours is not theirs:
                    carry.arrays.append(
                        (
                            raw_storage(ours),
                            whole_storage_of(theirs, "a name that a loop or a branch rebinds"),
                        )
                    )
            elif _is_joinable(ours) and self._join(ours, [theirs]) is ours:
                continue
            elif typing or not (ours is theirs or (isinstance(ours, str) and ours == theirs)):
                raise refusal(self._name, self._site, ours, theirs)


def _are_alike(ours: Any, theirs: Any) -> bool:
    are_arrays = isinstance(ours, Resident) and isinstance(theirs, Resident)
    return are_arrays and (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)


def settled(first: Any, value: Any, recorded: Sequence[Typing | None] | None) -> Any:
    """Gives a value's numbers the types that a recording would carry them in, for an eager run."""
    shape, leaves = taken_apart(value)
    starts: list[Any] = []
    if first is UNBOUND or flatten(first, starts) != shape:
        starts = [UNBOUND] * len(leaves)

    def settle(at: int, leaf: Any) -> Any:
        known = recorded[at] if recorded and len(recorded) == len(leaves) else None
        typing = known or typing_of(starts[at], [leaf])
        made = converted(leaf, typing)
        if type(leaf) in (int, float) and isinstance(made, WeakScalar) and not known:
            made.literal = leaf
        return scalar(leaf) if made is None else made

    return with_leaves(
        value, (settle(at, leaf) if is_number(leaf) else leaf for at, leaf in enumerate(leaves))
    )
