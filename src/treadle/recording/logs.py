"""The captured variables that a program only adds to, such as a list in which it counts its recordings.

They get no guards, or the program would record anew at every call. That is right only while nothing else
reads them, which is known once the recording has ended.
"""

from __future__ import annotations

import gc
from collections.abc import Collection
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
        level = [attribute_of(cell, "cell_contents") if cell else self._globals.get(name)]
        for _ in range(self.names[name]):
            level = [each for each in level if not is_immutable(type(each))]
            level += [vars(each) for each in level if hasattr(each, "__dict__")]
            if any(id(each) in objects for each in level):
                return True
            level = [each for each in gc.get_referents(*level) if not callable(each)]
        return False
