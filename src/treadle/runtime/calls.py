"""One call of a routine or an operation: it is recorded in a fuse scope or a program, and otherwise run."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle import ir
from treadle.graph.nodes import Operation
from treadle.graph.routines import Routine
from treadle.runtime import deferral, queue
from treadle.runtime.executor import executable_for, executable_of
from treadle.runtime.operands import Operands
from treadle.runtime.settings import Settings, current
from treadle.runtime.storage import Storage


def submit(routine: Routine, operands: Operands, settings: Settings) -> deferral.Outcome:
    """Records the call if a recorder is open, and otherwise runs it. The caller holds the queue's lock."""
    for array, writes in zip(operands.arrays, routine.writes, strict=True):
        if writes and type(array) is Storage and array.read_only_because is not None:
            return _through_copy(array, lambda: submit(routine, operands, settings))
    if recorder := deferral.active():
        return recorder.call(routine, operands, current())
    deferral.require_settled(operands.marks)
    if queue.attended:
        queue.attend()
    return executable_of(routine, operands.clears).run(operands, settings)


def submit_operation(
    node: Operation, operands: Operands, result_types: Sequence[ir.ScalarType]
) -> deferral.Outcome:
    """Does the same for an operation's new node, whose operands are all resident."""
    for storage in node.written():
        if storage.read_only_because is not None:
            return _through_copy(storage, lambda: submit_operation(node, operands, result_types))
    if recorder := deferral.active():
        node.numbers, node.sources = recorder.symbolic(node.numbers), recorder.sources_of(operands.marks)
        node.settings = current()
        return recorder.append(node, result_types)
    deferral.require_settled(operands.marks)
    if queue.attended:
        queue.attend()
    return executable_for(node, result_types).run(operands, current())


def _through_copy(storage: Storage, again: Callable[[], deferral.Outcome]) -> deferral.Outcome:
    """Lets a call write the copy of a slice, and then stores that in the slice. Others are refused."""
    if not (write_back := storage.write_back):
        storage.require_writable()
    assert write_back
    storage.read_only_because = None
    outcome = again()
    write_back(storage)
    return outcome


def wait() -> None:
    """Waits for every queued call, and raises the earliest error that nothing has raised yet."""
    deferral.refuse("td.wait()")
    queue.drain()
