"""Turns calls into nodes, and Scalar arithmetic into IR values. Fuse scopes and programs share this."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from treadle import ir
from treadle.backends.base import DeviceNumber, Known
from treadle.graph.nodes import Call, Held, Input, Node, Opaque
from treadle.lang.types import ValueType
from treadle.runtime import host_arrays, queue
from treadle.runtime.calls import Operands, scalars_of
from treadle.runtime.deferral import Command, Pending, Recorder
from treadle.runtime.routines import Routine, Variant
from treadle.runtime.scalars import Scalar
from treadle.runtime.settings import Settings
from treadle.runtime.storage import Storage


def as_value(number: Any, type: ir.ScalarType) -> ir.Value:
    return number if isinstance(number, ir.Value) else ir.const(type, number)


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

    def sources_of(self, scalars: Iterable[Scalar]) -> frozenset[Any]:
        found: frozenset[Any] = frozenset()
        for scalar in scalars:
            mark = scalar._mark
            if isinstance(mark, Pending) and mark.recorder is not self:
                scalar._require_settled()
            if mark:
                found |= mark.sources if isinstance(mark, Pending) else {mark}
        return found

    def call(self, routine: Routine, operands: Operands, result: ValueType | None, settings: Settings) -> Any:
        numbers, sources = self.symbolic(operands.numbers), self.sources_of(operands.scalars)
        function = routine.function
        if result and routine.is_scalar and not function.body:
            given: dict[ir.Value, ir.Value] = {
                param: as_value(each, param.type)
                for param, each in zip(function.params, numbers, strict=True)
            }
            return scalars_of(result, ir.substitute(function.results, given), Pending(self, sources))
        storages = self._storages(routine.name, operands, routine.writes)
        known, variant = self.prove(routine, numbers)
        results = _results(routine.name, result)
        node = Call(
            routine.name,
            storages,
            numbers,
            result,
            results,
            sources,
            routine,
            variant,
            known,
            settings,
            operands.clears,
        )
        return self._append(node)

    def prove(self, routine: Routine, numbers: list[Any]) -> tuple[Known, Variant]:
        """A conflict that may be due only to numbers that are not known yet is left for later."""
        known, variant = routine.proof(numbers)
        if variant.conflicts and len(known) == len(routine.relevant):
            routine.report_conflicts(variant)
        return known, variant

    def command(self, command: Command, operands: Operands, result: ValueType | None = None) -> Any:
        storages = self._storages(command.name, operands, command.writes)
        numbers, sources = self.symbolic(operands.numbers), self.sources_of(operands.scalars)
        return self._append(
            Opaque(command.name, storages, numbers, result, _results(command.name, result), sources, command)
        )

    def _append(self, node: Call | Opaque) -> Any:
        self.block.append(node)
        return node.result and scalars_of(node.result, node.results, Pending(self, self.source_for(node)))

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

    def source_for(self, node: Call | Opaque) -> frozenset[Any]:
        return frozenset([node])

    def _storages(self, name: str, operands: Operands, writes: Sequence[bool]) -> list[Storage]:
        """A host array is taken as it is now."""
        storages = []
        for array, is_written in zip(operands.arrays, writes, strict=True):
            if not isinstance(array, Storage):
                if is_written:
                    self.refuse(f"writing a host array, as `{name}` does,")
                array = _copy_of(array)
            elif is_written and array.read_only_because is not None:
                array.require_writable()
            storages.append(array)
        return storages


def _results(name: str, result: ValueType | None) -> tuple[Held, ...]:
    return tuple(Held(name, leaf.loaded) for _, leaf in result.leaves) if result else ()


def _copy_of(array: host_arrays.HostArray) -> Storage:
    storage = Storage(array.nbytes, host_arrays.row_bytes(array))
    storage.write(host_arrays.bytes_of(host_arrays.dense(array)))
    return storage
