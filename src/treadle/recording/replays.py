"""A program's graph on the tier that accepted it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from treadle.backends.base import DeviceNumber, Driver
from treadle.errors import Declined, TierError
from treadle.graph.graphs import Graph
from treadle.graph.nodes import Node
from treadle.runtime.executor import Executable
from treadle.runtime.settings import Settings

if TYPE_CHECKING:
    from treadle.compiler.programs.functions import LoweredProgram


class Replay:
    """`numbers` are those of a first call. Raises `Declined`. Callers hold the queue's lock."""

    def __init__(self, graph: Graph, driver: Driver, settings: Settings, numbers: Sequence[Any]) -> None:
        self.graph, self.driver, self.settings = graph, driver, settings.only(driver)
        self.executable = Executable(graph, f"program `{graph.name}`")
        # A number on another tier's device will be read before each run, so only its place matters here.
        here = [0 if type(each) is DeviceNumber and each.driver is not driver else each for each in numbers]
        try:
            self.runner = self.executable.prepare(here, self.settings)[0]
        except TierError as error:
            raise Declined(error.reasons[driver.name]) from None
        arrays, first = graph.arrays, len(graph.arguments) + len(graph.outputs)
        self.written = {array for at, array in enumerate(arrays) if at in self.runner.written}
        self.captured = {x: x.nbytes for at, x in enumerate(arrays) if at >= first and at in self.runner.used}
        """The Residents' storage that it uses without being given it, with the size that it relies on."""

    def require_captured(self, subject: str) -> None:
        if any(storage.nbytes != nbytes for storage, nbytes in self.captured.items()):
            raise TypeError(f"{subject} uses a Resident that has since been destroyed or resized")

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """The graph's nodes as this tier runs them, with each operation as a section of its passes."""
        from treadle.compiler.pipeline import expand

        return expand(self.graph.nodes, self.driver.entry_target(self.settings.limits))

    @functools.cached_property
    def lowered(self) -> LoweredProgram:
        """What the compiler makes of the graph on the way to a schedule, for `plan.explain()`."""
        from treadle.compiler.pipeline import prove
        from treadle.compiler.programs.functions import LoweredProgram

        return LoweredProgram(self.graph, prove(self.nodes, {}), self.driver, self.settings.compile_options)
