"""One call of a routine or an operation: it is recorded in a fuse scope or a program, and otherwise run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.graph.nodes import Operation
from treadle.graph.routines import Routine
from treadle.lang.types import TupleType, ValueType
from treadle.runtime import deferral, queue
from treadle.runtime.executor import executable_for, executable_of
from treadle.runtime.operands import Operands
from treadle.runtime.scalars import Scalar
from treadle.runtime.settings import Settings, current
from treadle.runtime.storage import Storage


def run(routine: Routine, operands: Operands, result: ValueType | None, settings: Settings) -> Any:
    """Gives Scalars, or NumPy values if the call is not queued. The caller holds the queue's lock."""
    for array, writes in zip(operands.arrays, routine.writes, strict=True):
        if writes and type(array) is Storage and array.read_only_because is not None:
            array.require_writable()
    if recorder := deferral.active():
        return recorder.call(routine, operands, result, current())
    deferral.require_settled(operands.marks)
    numbers, mark = executable_of(routine, operands.clears).run(operands, settings)
    return result and (scalars_of(result, numbers, mark) if operands.is_queued else result.build(numbers))


def run_operation(node: Operation, operands: Operands, result: ValueType | None) -> Any:
    """As `run`, for a new node whose arrays and numbers are the operands, which are all resident."""
    for storage in node.written():
        storage.require_writable()
    if recorder := deferral.active():
        return recorder.operate(node, operands, result, current())
    deferral.require_settled(operands.marks)
    types = [leaf.loaded for _, leaf in result.leaves] if result else ()
    numbers, mark = executable_for(node, types).run(operands, current())
    return result and scalars_of(result, numbers, mark)


def scalars_of(type: ValueType, numbers: Sequence[Any], mark: queue.Mark | deferral.Pending | None) -> Any:
    """A Scalar, or a tuple of them."""
    if not isinstance(type, TupleType):
        return Scalar(type, tuple(numbers), mark)
    remaining = iter(numbers)
    return tuple(scalars_of(item, [next(remaining) for _ in range(item.count)], mark) for item in type.items)
