"""Turns calls into nodes, and Scalar arithmetic into IR values. Fuse scopes and programs share this."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from treadle import ir
from treadle.backends.base import DeviceNumber
from treadle.graph.nodes import Action, Call, Command, Held, Input, Node, Operation, Step, as_value
from treadle.graph.routines import Routine
from treadle.lang.types import ValueType
from treadle.runtime import host_arrays, queue
from treadle.runtime.calls import scalars_of
from treadle.runtime.compiled import proofs_of
from treadle.runtime.deferral import Pending, Recorder, require_settled
from treadle.runtime.operands import Operands
from treadle.runtime.scalars import Scalar
from treadle.runtime.settings import Settings
from treadle.runtime.storage import Storage


class NodeRecorder(Recorder):
    def __init__(self) -> None:
        self.block: list[Node] = []
        """Where the next node goes."""
        self.inputs: dict[DeviceNumber, Input] = {}
        self.scalars: list[weakref.ref[Scalar]] = []
        self.committed: set[Node] = set()
        """The nodes that stay even if a fuse scope around them raises."""

    def track(self, scalar: Scalar) -> None:
        self.scalars.append(weakref.ref(scalar))

    def live_scalars(self, start: int = 0) -> list[Scalar]:
        return [scalar for held in self.scalars[start:] if (scalar := held()) is not None]

    def abandon_scalars(self, problem: str, start: int = 0) -> None:
        """Whoever still holds one of them gets a `TypeError` from it."""
        for scalar in self.live_scalars(start):
            scalar._numbers, scalar._mark = (0,) * scalar._type.count, queue.failed_mark(TypeError, problem)
        del self.scalars[start:]

    def symbolic(self, numbers: Iterable[Any]) -> list[Any]:
        """With an `Input` for each number that is on a device."""
        return [self._input(each) if type(each) is DeviceNumber else each for each in numbers]

    def _input(self, number: DeviceNumber) -> Input:
        if number not in self.inputs:
            self.inputs[number] = Input("scalar", number.type, number)
        return self.inputs[number]

    def sources_of(self, marks: Iterable[Any]) -> frozenset[Any]:
        found: frozenset[Any] = frozenset()
        for mark in filter(None, marks):
            is_ours = isinstance(mark, Pending) and mark.recorder is self
            require_settled(() if is_ours else [mark])
            found |= mark.sources if is_ours else {mark}
        return found

    def call(self, routine: Routine, operands: Operands, result: ValueType | None, settings: Settings) -> Any:
        numbers, sources = self.symbolic(operands.numbers), self.sources_of(operands.marks)
        if result and routine.is_scalar and not (function := routine.function).body:
            pairs = zip(function.params, numbers, strict=True)
            given: dict[ir.Value, ir.Value] = {param: as_value(each, param.type) for param, each in pairs}
            return scalars_of(result, ir.substitute(function.results, given), Pending(self, sources))
        arrays = self.storages_of(routine.name, operands, routine.writes)
        self.prove(routine, numbers)
        call = Call.of(routine, arrays, numbers, clears=operands.clears, sources=sources, settings=settings)
        return self.append(call, result)

    def operate(
        self, node: Operation, operands: Operands, result: ValueType | None, settings: Settings
    ) -> Any:
        node.numbers, node.sources = self.symbolic(node.numbers), self.sources_of(operands.marks)
        node.settings = settings
        return self.append(node, result)

    def prove(self, routine: Routine, numbers: list[Any]) -> None:
        """A conflict that may be due only to numbers that are not known yet is left for later."""
        proofs = proofs_of(routine)
        summary = proofs.find(numbers)[1]
        if summary.conflicts and None not in proofs.key(numbers):
            proofs.report_conflicts(summary)

    def command(
        self,
        name: str,
        action: Action,
        operands: Operands,
        writes: Sequence[bool],
        result: ValueType | None = None,
    ) -> Any:
        for storage in itertools.compress(operands.arrays, writes):
            if isinstance(storage, Storage):
                storage.require_writable()
        arrays, numbers = self.storages_of(name, operands, writes), self.symbolic(operands.numbers)
        sources = self.sources_of(operands.marks)
        return self.append(Command(name, arrays, writes, numbers, action, sources=sources), result)

    def append(self, step: Step, result: ValueType | None) -> Any:
        """Adds a step, and gives the Scalars that stand for its results."""
        self.block.append(step)
        if result:
            step.results = tuple(Held(step.name, leaf.loaded) for _, leaf in result.leaves)
            return scalars_of(result, step.results, Pending(self, self.source_for(step)))
        return None

    def at_this_point(self, make: Callable[..., Scalar]) -> Callable[..., Scalar]:
        block, latest = self.block, self.block[-1]

        def inserting(*operands: Any) -> Scalar:
            outer, self.block = self.block, []
            try:
                return make(*operands)
            finally:
                # A block that has dropped the node belongs to nothing that will run.
                at = block.index(latest) + 1 if latest in block else len(block)
                block[at:at], self.block = self.block, outer

        return inserting

    def source_for(self, step: Step) -> frozenset[Any]:
        return frozenset([step])

    def storages_of(self, name: str, operands: Operands, writes: Sequence[bool]) -> list[Storage]:
        """A host array is taken as it is now."""
        storages = []
        for array, is_written in zip(operands.arrays, writes, strict=True):
            if not isinstance(array, Storage):
                if is_written:
                    self.refuse(f"writing a host array, as `{name}` does,")
                array = _copy_of(array)
            storages.append(array)
        return storages


def _copy_of(array: host_arrays.HostArray) -> Storage:
    storage = Storage(array.nbytes, host_arrays.row_bytes(array))
    storage.write(host_arrays.bytes_of(host_arrays.dense(array)))
    return storage
