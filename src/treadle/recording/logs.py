"""The captured variables that a program only adds to, such as a list in which it counts its recordings.

They get no guards, or the program would record anew at every call. That is right only while nothing else
reads them, which is known once the recording has ended.
"""

from __future__ import annotations

import gc
from collections.abc import Collection, Iterator
from types import FunctionType
from typing import Any

from treadle.recording import rewriting
from treadle.recording.guards import attribute_of
from treadle.recording.snapshots import is_immutable


class Logs:
    def __init__(self, function: FunctionType) -> None:
        self._globals = function.__globals__
        self._cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        local = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
        self.names = {
            name: steps for name, steps in rewriting.written_only(function).items() if name not in local
        }
        self._augmented = rewriting.augmented(function)

    def drop_those_watched(self) -> None:
        """Before a recording. `w.grad = None` or `total += x` on a tensor is work that a replay repeats."""
        for name, steps in list(self.names.items()):
            changed = self._reached(name, steps + (name in self._augmented))
            if any(hasattr(type(each), "__treadle_watch__") for each in changed):
                del self.names[name]

    def drop_those_deferring(self) -> bool:
        """After a recording. A replay would overwrite a tensor that was stored in one, not make another."""
        held = [
            name
            for name, steps in self.names.items()
            if any(hasattr(type(each), "__treadle_flush__") for each in self._reached(name, steps + 1))
        ]
        for name in held:
            del self.names[name]
        return bool(held)

    def drop_those_read(self, places: Collection[tuple[int, Any]], objects: Collection[int]) -> bool:
        """Takes what a recording has read, by address. Gives whether any was not a log after all."""
        read = [name for name in self.names if self._is_read(name, places, objects)]
        for name in read:
            del self.names[name]
        return bool(read)

    def _is_read(self, name: str, places: Collection[tuple[int, Any]], objects: Collection[int]) -> bool:
        cell = self._cells.get(name)
        if ((id(cell), "cell_contents") if cell else (id(self._globals), name)) in places:
            return True
        return any(id(each) in objects for each in self._reached(name, self.names[name]))

    def _reached(self, name: str, steps: int) -> Iterator[Any]:
        """The mutable objects that are fewer than so many steps from the variable."""
        cell = self._cells.get(name)
        level = [attribute_of(cell, "cell_contents") if cell else self._globals.get(name)]
        for _ in range(steps):
            level = [each for each in level if not is_immutable(type(each))]
            level += [vars(each) for each in level if hasattr(each, "__dict__")]
            yield from level
            level = [each for each in gc.get_referents(*level) if not callable(each)]
