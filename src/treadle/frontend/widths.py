"""Width inference: which weak numbers must be computed in 64 bits as well as in 32.

A number is weak when its author gave it no width. Each use of one chooses a width for itself, so a weak
number may exist in several versions. A pass over the source notes how weak numbers are made and used, `solve`
follows each use back to its sources, and the next pass computes the versions that were asked for. A kernel
whose uses all have 32 bits asks for none.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Literal


class Width(IntEnum):
    NARROW = 0
    """Everything has 32 bits."""
    LONG = 1
    """Integers have 64 bits and floats 32, as an integer that becomes an `f32` needs. Every tier has this."""
    WIDE = 2
    """Everything has 64 bits."""


Role = Literal["float", "integer", "choice", "index", "comparison", "subscript"]
"""The first four make a number: a float, integer arithmetic, one of several integers, and the index of a loop
with computed bounds. The last two are uses that have no width of their own."""

Solution = dict[int, frozenset[Width]]
"""By key, the versions to compute besides the narrow one."""


class WidthGraph:
    """The weak numbers of one pass, each under a key that is the same in every pass."""

    def __init__(self) -> None:
        self._roles: dict[int, Role] = {}
        self._sources: defaultdict[int, set[int]] = defaultdict(set)
        self._users: defaultdict[int, set[int]] = defaultdict(set)
        self._uses: set[tuple[int, Width]] = set()

    def define(self, key: int, role: Role, sources: Iterable[int | None] = ()) -> None:
        """A local is defined once for each assignment. A source of None is one that 32 bits hold exactly."""
        self._roles.setdefault(key, role)
        for source in sources:
            if source is not None:
                self._sources[key].add(source)
                self._users[source].add(key)

    def use(self, key: int | None, width: Width) -> None:
        if key is not None and width is not Width.NARROW:
            self._uses.add((key, width))

    def solve(self) -> Solution:
        if not self._uses:
            return {}
        # A choice among numbers that 32 bits hold exactly is exact too.
        inexact = self._downstream(key for key, role in self._roles.items() if role != "choice")
        needed: set[tuple[int, Width]] = set()
        pending = list(self._uses)
        while pending:
            while pending:
                key, width = use = pending.pop()
                has_version = width is Width.WIDE or self._roles[key] not in ("float", "index")
                if has_version and key in inexact and use not in needed:
                    needed.add(use)
                    pending += ((source, width) for source in self._sources[key])
            pending = [use for use in self._followers(needed) if use not in needed]
        # Among integers alone the long and the wide version are the same, so one of them will do.
        differs = self._downstream(self._with_role("float", "index"))
        solution: Solution = {}
        for key, width in needed:
            solution[key] = solution.get(key, frozenset()) | {width if key in differs else Width.LONG}
        return solution

    def _followers(self, needed: set[tuple[int, Width]]) -> list[tuple[int, Width]]:
        """The uses with no width of their own that depend on a number that is computed in 64 bits anyway.

        They take that version. Otherwise `k = int(t)` could index one cell while `t - k` belongs to the next,
        and `while t < 1.0` could stop at another step than the `f64` that `t` is stored in.
        """
        floats = self._downstream(key for key, _ in needed if self._roles[key] == "float")
        integers = self._downstream(
            (key for key, _ in needed if self._roles[key] in ("integer", "choice")),
            through=lambda key: self._roles[key] not in ("float", "index"),
        )
        return [
            *((key, Width.WIDE) for key in self._with_role("comparison", "subscript", "index") & floats),
            *((key, Width.LONG) for key in self._with_role("comparison") & integers),
        ]

    def _with_role(self, *roles: Role) -> set[int]:
        return {key for key, role in self._roles.items() if role in roles}

    def _downstream(self, keys: Iterable[int], through: Callable[[int], bool] = lambda key: True) -> set[int]:
        """The keys, and everything that is computed from them."""
        found = set(keys)
        stack = list(found)
        while stack:
            for user in self._users[stack.pop()]:
                if user not in found and through(user):
                    found.add(user)
                    stack.append(user)
        return found
