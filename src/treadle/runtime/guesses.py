"""The sizes that a gradient's recording has to guess. A run checks them, and a wrong one is revised."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from treadle import ir
from treadle.errors import CapacityError
from treadle.graph.routines import Routine
from treadle.ir.sites import Field
from treadle.runtime import calls, host_arrays
from treadle.runtime.operands import Operands
from treadle.runtime.settings import current

FIRST_ROOM = 1024
_MOST_ITERATIONS = 1 << 20
_SHORTFALL = re.compile(r"(array|size) (\d+) (?:needs room for|is) (-?\d+)")


def grown(room: int, error: CapacityError) -> int:
    """The room to try next for the array that an error names."""
    needed = int(_SHORTFALL.findall(str(error))[0][2])
    host_arrays.require_size((needed,))
    return min(max(needed, 2 * room), ir.MAX_ELEMENTS)


def named_by(error: CapacityError) -> int:
    return int(_SHORTFALL.findall(str(error))[0][1])


@functools.cache
def _comparer(which: int, type: ir.ScalarType) -> Routine:
    actual, guess, message = ir.Param("size", type), ir.Param("guess", type), f"size {which} is "
    site = ir.Site(0, CapacityError, message, None, fields=(Field(len(message), type),))
    check = ir.Check(ir.op("eq", actual, guess), site, (actual,))
    return Routine.of(ir.Function("gradient", (), (actual, guess), [check]), is_scalar=True)


class Guesses:
    def __init__(self, iterations: int) -> None:
        self.iterations = iterations
        """How many a loop with no known bound has room for."""
        self.is_relied_on = False
        self._rooms: dict[int, int] = {}
        self._sizes: dict[int, int] = {}

    def rooms(self, count: int) -> list[int]:
        """How long each of a call's arrays may be, whose sizes depend on data."""
        self.is_relied_on = True
        return [self._rooms.setdefault(which, FIRST_ROOM) for which in range(count)]

    def sizes(self, actual: Sequence[Any]) -> list[int]:
        """Gives the numbers that describe a call's array results, and records a check of each."""
        self.is_relied_on = True
        for which, each in enumerate(actual):
            operands = Operands([], [each, self._sizes.setdefault(which, 0)])
            calls.submit(_comparer(which, each.type), operands, current())
        return [self._sizes[which] for which in range(len(actual))]

    def revise(self, error: CapacityError) -> None:
        if not (found := _SHORTFALL.search(str(error))):
            if self.iterations >= _MOST_ITERATIONS:
                raise error
            self.iterations *= 4
        elif found[1] == "size":
            self._sizes[named_by(error)] = int(found[3])
        else:
            self._rooms[named_by(error)] = grown(self._rooms[named_by(error)], error)


guessing: ContextVar[Guesses | None] = ContextVar("treadle_guesses", default=None)
"""Set while a gradient records a kernel's call that it can make again."""
