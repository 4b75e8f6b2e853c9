"""The numbers that the host computes before a call: guards, the sizes of arrays, and narrowed floats."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

from treadle.bounded import keep
from treadle.frontend.interface import Interface
from treadle.graph.routines import Routine
from treadle.ir.encoding import decode
from treadle.runtime.executor import compute


class Prologue:
    """The host's part of one translation."""

    def __init__(self, interface: Interface) -> None:
        self.interface = interface
        self.capacities = [0] * interface.capacities
        """The room that each array of unknown size has needed so far."""
        self._routine = Routine.of(decode(interface.prologue), is_scalar=True)
        self._results: dict[Hashable, Sequence[Any]] = {}

    def numbers(self, given: Sequence[Any]) -> Sequence[Any] | None:
        """Computes its results from a call's numbers, or gives None if the translation does not hold."""
        offered = [*given, *self.capacities]
        inputs = [offered[at] for at in self.interface.inputs]
        if None in inputs:
            return None
        # The two zeros are equal, but are not the same number.
        key = (*inputs, *(math.copysign(1, x) for x in inputs if x == 0))
        found = self._results.get(key) or keep(self._results, key, compute(self._routine, inputs))
        return found if found[0] else None
