"""An operation's passes, recorded once and replayed. Working them out costs more than most take to run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from treadle.frontend import Captures
from treadle.graph.graphs import Graph
from treadle.graph.nodes import Allocate, ArrayName, Call
from treadle.runtime import deferral
from treadle.runtime.executor import Executable
from treadle.runtime.recorder import NodeRecorder
from treadle.runtime.residents import Resident
from treadle.runtime.settings import current
from treadle.runtime.storage import Storage, new_storage
from treadle.structured.counts import Counted


class Recipe(NodeRecorder):
    def __init__(self, name: str, inputs: Sequence[Storage], work: Callable[[], Any]) -> None:
        """Raises `TierError` if a pass is declined, before any has run."""
        super().__init__()
        self._name = name
        self._captures: list[Captures] = []
        self._outputs: list[Storage] = []
        with deferral.recording(self):
            self._build = self._builder(work())
        calls = [node for node in self.block if isinstance(node, Call)]
        names = {x: ArrayName(x.nbytes, x.itemsize) for x in (*inputs, *self._outputs)}
        allocations = []
        for call in calls:
            for storage in call.arrays:
                if storage not in names:
                    names[storage] = ArrayName(storage.nbytes, storage.itemsize)
                    names[storage].is_blank = storage.is_blank
                    allocations.append(Allocate(names[storage]))
            call.name, call.arrays = name, [names[storage] for storage in call.arrays]
        given, made = [names[x] for x in inputs], [names[x] for x in self._outputs]
        graph = Graph(name, [*allocations, *calls], [], [], given, made)
        self._runner = Executable(graph, f"`td.{name}`").prepare([], current())[0]

    def _builder(self, made: Any) -> Callable[[list[Storage]], Any]:
        if isinstance(made, tuple):
            parts = [self._builder(part) for part in made]
            return lambda storages: tuple([part(storages) for part in parts])
        if isinstance(made, Counted):
            both = self._builder((made._elements, made._header))
            return lambda storages: Counted(*both(storages))
        if made is None:
            return lambda storages: None
        self._outputs += [] if made._storage in self._outputs else [made._storage]
        slot, shape, dtype = self._outputs.index(made._storage), made.shape, made.dtype
        return lambda storages: Resident(shape, dtype, storages[slot])

    def depends_on(self, captures: Captures) -> None:
        if not any(captures is each for each in self._captures):
            self._captures.append(captures)

    def refuse(self, action: str) -> NoReturn:
        raise TypeError(f"{action} cannot be part of `td.{self._name}`")

    def is_current(self) -> bool:
        """Whether what its functions capture is as it was."""
        return all([captures.unchanged() for captures in self._captures])  # noqa: C419 - quicker

    def replay(self, inputs: Sequence[Storage]) -> Any:
        """The caller holds the queue's lock."""
        for slot in self._runner.written.intersection(range(len(inputs))):
            inputs[slot].require_writable()
        outputs = [new_storage(x.nbytes, x.itemsize, is_blank=x.is_blank) for x in self._outputs]
        self._runner.run([*inputs, *outputs], [], [()])
        return self._build(outputs)
