"""`td.fuse`: a block whose calls are queued together when it ends."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np

from treadle.errors import TierError
from treadle.graph.nodes import Allocate, Carry, Node, Section, Step, next_serial, walk
from treadle.graph.routines import Routine
from treadle.recording.batches import Batch
from treadle.runtime import deferral, queue, reports
from treadle.runtime.compiled import proofs_of
from treadle.runtime.creation import zeros
from treadle.runtime.deferral import Recorder
from treadle.runtime.operands import Operands
from treadle.runtime.residents import Resident, disown, raw_storage, storage_of
from treadle.runtime.settings import Settings
from treadle.runtime.storage import Storage

_DID_NOT_RUN = "this Scalar comes from a fuse scope whose calls did not run"
_RAISED = "this Scalar comes from a fuse scope that raised, so its calls did not run"


class Scope:
    """The scope that `with td.fuse() as scope` gives."""

    def __init__(self) -> None:
        self.report = reports.Report()
        """A `Report` of what the scope's calls did. It is complete once the outermost scope has ended."""
        self._scratch: list[Resident] | None = []
        self._nodes: Callable[[], list[Node]] = list
        self._committed: set[Node] = set()
        self._before_running: Callable[[Batch], None] | None = None

    def scratch(self, shape: Any, dtype: Any = np.float32) -> Resident:
        """Returns a zeroed Resident of this shape and dtype, which exists only until the scope ends.

        It takes no memory if all the calls that use it fuse into one loop. Raises `TypeError` if the scope
        has ended.
        """
        if self._scratch is None:
            raise TypeError("this fuse scope has ended; call scratch() inside its `with` block")
        self._scratch.append(made := zeros(shape, dtype))
        return made

    def writes(self, resident: Resident) -> bool:
        """Returns whether any call that the open scope has recorded so far writes `resident`."""
        return any(raw_storage(resident) in _written_by(node) for node in walk(self._nodes()))

    def substitute(self, resident: Resident, other: Resident) -> None:
        """Makes the calls that the open scope has recorded so far use `other` in place of `resident`.

        Raises `ValueError` if the two differ in size or dtype.
        """
        old, new = raw_storage(resident), storage_of(other)
        for node in walk(self._nodes()):
            if old not in node.mentions():
                continue
            if (old.nbytes, resident.dtype) != (new.nbytes, other.dtype):
                raise ValueError(f"{other} cannot stand for {resident}; keep the array's size and dtype")
            if isinstance(node, Step):
                node.arrays = [new if storage is old else storage for storage in node.arrays]
            elif isinstance(node, Carry):
                node.arrays = [(name, new if storage is old else storage) for name, storage in node.arrays]

    def commit(self) -> None:
        """Makes the calls recorded so far run even if this scope, or one around it, raises."""
        self._committed.update(self._nodes())

    def _begin(self, recorder: Recorder) -> None:
        block, start = recorder.block, len(recorder.block)
        self._nodes, self._committed = lambda: block[start:], recorder.committed

    def _end(self) -> list[Storage]:
        """Gives the scratch arrays' storages, which are the caller's to free."""
        made, self._scratch, self._nodes = self._scratch or [], None, list
        self._committed = set()
        for resident in made:
            disown(resident)
        return [raw_storage(resident) for resident in made]


class _ScopeRecorder(Recorder):
    def __init__(self) -> None:
        super().__init__()
        self.scratch: set[Storage] = set()
        self.inner: list[tuple[reports.Report, list[Any]]] = []
        """The report and the nodes of each scope that has ended."""

    def call(self, routine: Routine, operands: Operands, settings: Settings) -> deferral.Outcome:
        if routine.result_types and not operands.is_queued:
            self.refuse(f"waiting for `{routine.name}`, which has nothing resident among its arguments,")
        return super().call(routine, operands, settings)

    def prove(self, routine: Routine, numbers: list[Any]) -> None:
        """Reports a call's conflicts now, unless they may be due to numbers that are not known yet."""
        proofs = proofs_of(routine)
        summary = proofs.find(numbers)[1]
        if summary.conflicts and None not in proofs.key(numbers):
            proofs.report_conflicts(summary)

    def refuse(self, action: str) -> NoReturn:
        raise TypeError(
            f"{action} is not possible inside td.fuse(), whose calls run only when the block ends. "
            "Move it before or after the block, or pass Residents"
        )


@contextlib.contextmanager
def fuse() -> Iterator[Scope]:
    """Collects the calls of a `with` block, and queues them when it ends, fusing those that can share a loop.

    The results are the same as without it. `with td.fuse() as scope` gives a `FuseScope`, and scopes may
    nest. If the block raises, none of its calls runs, except those before a `scope.commit()`.

    Inside the block no call has run yet, so reading a Resident or a Scalar, or writing a host array, raises
    `TypeError`.
    """
    scope, outer = Scope(), deferral.active()
    if isinstance(outer, _ScopeRecorder):
        yield from _collect(outer, scope)
    elif outer:
        # A program fuses all its calls anyway.
        block, nodes, scalars = outer.block, len(outer.block), len(outer.scalars)
        scope._begin(outer)
        try:
            yield scope
        except Exception:
            block[nodes:] = list(_surviving(block[nodes:], outer.committed))
            outer.abandon_scalars(_RAISED, scalars)
            raise
        finally:
            scope._end()
    else:
        if queue.attended:
            with queue.LOCK:
                queue.attend()
        recorder, batch, first = _ScopeRecorder(), None, next_serial()
        try:
            with deferral.recording(recorder):
                yield from _collect(recorder, scope)
            recorder.is_open = False
            with queue.LOCK:
                batch = Batch(recorder, recorder.scratch)
                if scope._before_running:
                    scope._before_running(batch)
                batch.run(scope.report, recorder.inner[:-1])
        except BaseException:
            recorder.is_open = False
            if batch is None:
                _run_committed(recorder, first)
            raise
        finally:
            recorder.is_open = False
            with queue.LOCK:
                recorder.abandon_scalars(_DID_NOT_RUN)
                for storage in recorder.scratch:
                    storage.free()


def rehearsed(record: Callable[..., None], *args: Any) -> list[Step]:
    """Gives the calls that a function makes in a scope, which is its first argument. None of them runs."""
    with deferral.recording(recorder := _ScopeRecorder()):
        record(Scope(), *args)
    return [node for node in recorder.block if isinstance(node, Step)]


def _written_by(node: Node) -> list[Storage]:
    return node.written() if isinstance(node, Step) else []


def _results_among(node: Node, first: int) -> Iterator[Storage]:
    """Yields the arrays, newer than the serial `first`, whose first contents this call was to give."""
    for storage in _written_by(node):
        if storage.serial > first and (storage.is_blank or getattr(node, "clears", False)):
            yield storage


def _surviving(nodes: list[Node], committed: set[Node]) -> Iterator[Node]:
    """Yields what a program keeps of a scope that raised: the committed calls and the allocations."""
    for node in nodes:
        if node in committed:
            yield node
        elif isinstance(node, Section):
            yield from _surviving(node.body, committed)
        else:
            yield from (each for each in walk([node]) if isinstance(each, Allocate))


def _mark_unwritten(storages: Iterable[Storage]) -> None:
    for storage in storages:
        storage.mark = queue.failed_mark(
            TypeError, "this Resident comes from a fuse scope that raised, so its calls did not run"
        )


def _drop(recorder: _ScopeRecorder, start: int, first: int) -> None:
    """Removes the calls from `start` on, except for committed ones that take no Scalar from the others."""
    dropped: set[Node] = set()
    filled: set[Storage] = set()
    for node in recorder.block[start:]:
        if node not in recorder.committed:
            _mark_unwritten(each for each in _results_among(node, first) if each not in filled)
        elif isinstance(node, Step) and not dropped.isdisjoint(node.sources):
            _mark_unwritten(_written_by(node))
        else:
            filled.update(_written_by(node))
            continue
        dropped.add(node)
    recorder.block[start:] = [node for node in recorder.block[start:] if node not in dropped]


def _run_committed(recorder: _ScopeRecorder, first: int) -> None:
    """Runs the committed calls after the block has raised, or has held a call that no tier can run."""
    with queue.LOCK:
        _drop(recorder, 0, first)
        recorder.abandon_scalars(_DID_NOT_RUN)
        try:
            Batch(recorder, recorder.scratch).run(reports.Report(), ())
        except TierError:
            _mark_unwritten(storage for node in recorder.block for storage in _written_by(node))


def _collect(recorder: _ScopeRecorder, scope: Scope) -> Iterator[Scope]:
    nodes, scalars, first = len(recorder.block), len(recorder.scalars), next_serial()
    scope._begin(recorder)
    try:
        yield scope
        recorder.inner.append((scope.report, recorder.block[nodes:]))
    except BaseException:
        _drop(recorder, nodes, first)
        recorder.abandon_scalars(_RAISED, scalars)
        raise
    finally:
        recorder.scratch.update(scope._end())
