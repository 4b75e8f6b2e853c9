"""Finds a program's *logs*: captured variables that it only adds to, such as a list that counts its calls.

They get no guards, or the program would record anew at every call. That is right only while nothing else
reads them, which is known once the recording has ended.
"""

from __future__ import annotations

import ast
import gc
from collections.abc import Callable, Collection, Iterator
from types import FunctionType
from typing import Any

from treadle.frontend import source
from treadle.recording.guards.kinds import attribute_of
from treadle.recording.guards.native_state import is_immutable


def _written_only(nodes: list[ast.AST]) -> dict[str, int]:
    """The names that the code only adds to, as in `log.append(x)` or `calls[0] += 1`.

    With each comes how many steps lead from the variable to the farthest object that is changed: 0 for
    `count += 1`, 1 for the two above, and 2 for `rows[0].time += 1`.
    """
    calls = (node.value for node in nodes if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call))
    changed: list[ast.AST] = [
        call.func for call in calls if getattr(call.func, "attr", "") in ("append", "add")
    ]
    changed += (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store))
    steps = dict(sorted(map(source.root_of, changed), key=lambda pair: pair[1]))
    read = {node.id for node in nodes if isinstance(node, ast.Name) and node not in steps}
    return {node.id: n for node, n in steps.items() if isinstance(node, ast.Name) and node.id not in read}


class Logs:
    def __init__(self, function: FunctionType) -> None:
        self._globals = function.__globals__
        self._cells = source.cells_of(function)
        nodes = list(ast.walk(source.definition(function).node))
        local = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
        self.names = {name: steps for name, steps in _written_only(nodes).items() if name not in local}
        updated = (source.root_of(node.target)[0] for node in nodes if isinstance(node, ast.AugAssign))
        self._augmented = {node.id for node in updated if isinstance(node, ast.Name)}
        """The names that the target of a `+=` or its like starts with, which it may change in place."""

    def drop_those_watched(self) -> None:
        """Drops, before a recording, those that change a tensor. A replay must repeat `w.grad = None`."""
        self._drop(lambda name: self._leads_to("__treadle_watch__", name, name in self._augmented))

    def drop_those_deferring(self) -> bool:
        """Drops, after a recording, those that hold a tensor, which a replay would only overwrite."""
        return self._drop(lambda name: self._leads_to("__treadle_flush__", name, 1))

    def drop_those_read(self, places: Collection[tuple[int, Any]], objects: Collection[int]) -> bool:
        """Drops those that a recording has read after all, given the addresses of all that it read."""
        return self._drop(lambda name: self._is_read(name, places, objects))

    def _drop(self, test: Callable[[str], bool]) -> bool:
        """Stops treating the names that pass the test as logs, and gives whether there were any."""
        dropped = list(filter(test, self.names))
        for name in dropped:
            del self.names[name]
        return bool(dropped)

    def _leads_to(self, method: str, name: str, further: int) -> bool:
        return any(hasattr(type(each), method) for each in self._reached(name, self.names[name] + further))

    def _is_read(self, name: str, places: Collection[tuple[int, Any]], objects: Collection[int]) -> bool:
        cell = self._cells.get(name)
        if ((id(cell), "cell_contents") if cell else (id(self._globals), name)) in places:
            return True
        return any(id(each) in objects for each in self._reached(name, self.names[name]))

    def _reached(self, name: str, steps: int) -> Iterator[Any]:
        """Yields the mutable objects that are fewer than so many steps from the variable."""
        cell = self._cells.get(name)
        level = [attribute_of(cell, "cell_contents") if cell else self._globals.get(name)]
        for _ in range(steps):
            level = [each for each in level if not is_immutable(type(each))]
            level += [vars(each) for each in level if hasattr(each, "__dict__")]
            yield from level
            level = [each for each in gc.get_referents(*level) if not callable(each)]
