"""Width inference: which weak numbers must be computed in 64 bits as well as in 32.

A number is weak when its author gave it no width. Each use of one chooses a width for itself, so a weak
number may need a wide version beside its narrow one. A pass over the source notes how weak numbers are made
and used, `solve` follows each use back to its sources, and the next pass computes the wide versions that were
asked for. A kernel whose uses all have 32 bits asks for none.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from enum import IntEnum
from typing import Literal


class Width(IntEnum):
    """What a use asks of the numbers that it is computed from."""

    NARROW = 0
    LONG = 1
    """Integers have 64 bits and floats 32, as an integer that becomes an `f32` needs. Every tier has this."""
    WIDE = 2
    """Everything has 64 bits."""


Role = Literal["float", "parameter", "integer", "choice", "rounded", "index", "test", "float test"]
"""How a weak number arises. In order: float arithmetic; a `float` parameter; integer arithmetic; a choice
among integers; an integer made from a float; the index of a loop with computed bounds; a comparison of
integers; and a comparison or rounding of floats. The last two have no width of their own."""

_INTEGERS: tuple[Role, ...] = ("integer", "choice", "rounded")


class WidthGraph:
    """The data flow among the weak numbers of one pass. Each has a key that is the same in every pass."""

    def __init__(self) -> None:
        self._roles: dict[int, Role] = {}
        self._sources: defaultdict[int, set[int]] = defaultdict(set)
        self._users: defaultdict[int, set[int]] = defaultdict(set)
        self._uses: set[tuple[int, Width]] = set()
        self._expressions: defaultdict[Hashable, list[int]] = defaultdict(list)
        self._equals: dict[int, list[int]] = {}

    def define(self, key: int, role: Role, sources: Iterable[int | None] = ()) -> None:
        """Adds edges from the sources to a key. A source of None is a number that 32 bits hold exactly."""
        self._roles.setdefault(key, role)
        for source in sources:
            if source is not None:
                self._sources[key].add(source)
                self._users[source].add(key)

    def identify(self, key: int, expression: Hashable) -> None:
        """Notes what a number is, so that writing an expression twice means the same as naming it."""
        self._equals[key] = self._expressions[expression]
        self._equals[key].append(key)

    def use(self, key: int | None, width: Width) -> None:
        if key is not None and width is not Width.NARROW:
            self._uses.add((key, width))

    def solve(self) -> frozenset[int]:
        """The keys of the numbers that need a wide version, and of the tests that take it."""
        if not self._uses:
            return frozenset()
        # A choice among numbers that 32 bits hold exactly is exact too.
        inexact = self._downstream(self._roles.keys() - self._with_role("choice"))
        needed: set[tuple[int, Width]] = set()
        pending = list(self._uses)
        while pending:
            while pending:
                key, width = use = pending.pop()
                is_asked = width is Width.WIDE or self._roles[key] in (*_INTEGERS, "test")
                if is_asked and key in inexact and use not in needed:
                    needed.add(use)
                    pending += ((source, width) for source in self._sources[key])
            pending = [use for use in self._following({key for key, _ in needed}) if use not in needed]
        return frozenset(key for key, _ in needed)

    def _following(self, widened: set[int]) -> list[tuple[int, Width]]:
        """The tests of a number that is computed in 64 bits anyway, or that is computed from such a one.

        They take the wide version. Otherwise `k = int(t)` could index one cell while `t - k` belongs to the
        next, and `while t < 1.0` could stop at another step than the `f64` that `t` is stored in.
        """
        floats = self._downstream(widened & self._with_role("float"), ("float", "float test"))
        # One wide use of a parameter does not make every test that involves the parameter wide.
        floats.update(user for key in widened & self._with_role("parameter") for user in self._users[key])
        # No range is known for what comes from a float, so its tests would stay in 64 bits, at a cost.
        bounded = self._with_role(*_INTEGERS) - self._downstream(self._with_role("rounded"), _INTEGERS)
        integers = self._downstream(widened & bounded, (*_INTEGERS, "test"))
        return [
            *((key, Width.WIDE) for key in floats & self._with_role("float test")),
            *((key, Width.LONG) for key in integers & self._with_role("test")),
        ]

    def _with_role(self, *roles: Role) -> set[int]:
        return {key for key, role in self._roles.items() if role in roles}

    def _downstream(self, keys: Iterable[int], through: Collection[Role] = ()) -> set[int]:
        """Gives the keys with their equals and what is computed from them, `through` these roles if any."""
        found = set(keys)
        stack = list(found)
        while stack:
            key = stack.pop()
            for other in (*self._users[key], *self._equals.get(key, ())):
                if other not in found and (not through or self._roles[other] in through):
                    found.add(other)
                    stack.append(other)
        return found
