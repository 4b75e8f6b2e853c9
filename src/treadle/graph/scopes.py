"""`td.fuse`: a block whose calls are queued together when it ends."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from treadle.graph.batches import Batch
from treadle.graph.nodes import Birth, Call, Node, Opaque, walk
from treadle.graph.recorder import NodeRecorder
from treadle.lang.types import ValueType
from treadle.runtime import deferral, queue, reports
from treadle.runtime.calls import Operands
from treadle.runtime.cells import Cell, next_serial
from treadle.runtime.creation import zeros
from treadle.runtime.residents import Resident
from treadle.runtime.routines import Routine
from treadle.runtime.settings import Settings

_RAISED = "this Scalar comes from a fuse scope that raised, so its calls did not run"


class Scope:
    """What `with td.fuse() as scope` gives."""

    def __init__(self) -> None:
        self.report = reports.Report()
        """Complete once the outermost scope has ended."""
        self._scratch: list[Resident] | None = []
        self._nodes: Callable[[], list[Node]] = list

    def scratch(self, shape: Any, dtype: Any = np.float32) -> Resident:
        """A zeroed array that lives only in the scope. It takes no memory if one group holds all its uses."""
        if self._scratch is None:
            raise TypeError("this fuse scope has ended; call scratch() inside its `with` block")
        self._scratch.append(made := zeros(shape, dtype))
        return made

    def writes(self, resident: Resident) -> bool:
        """Whether a call that the open scope has recorded so far writes the Resident."""
        return any(resident._cell in _written_by(node) for node in walk(self._nodes()))

    def _begin(self, block: list[Node]) -> None:
        start = len(block)
        self._nodes = lambda: block[start:]

    def _end(self) -> list[Cell]:
        """Gives the scratch arrays' cells, which are the caller's to free."""
        made, self._scratch, self._nodes = self._scratch or [], None, list
        for resident in made:
            resident._disown()
        return [resident._cell for resident in made]


class _ScopeRecorder(NodeRecorder):
    def __init__(self) -> None:
        super().__init__()
        self.scratch: set[Cell] = set()
        self.results: set[Cell] = set()
        """The arrays that operations made."""
        self.inner: list[tuple[reports.Report, list[Any]]] = []
        """The report and the nodes of each scope that has ended."""

    def call(self, routine: Routine, operands: Operands, result: ValueType | None, settings: Settings) -> Any:
        if result and not operands.is_queued:
            self.refuse(f"waiting for `{routine.name}`, which has nothing resident among its arguments,")
        return super().call(routine, operands, result, settings)

    @contextlib.contextmanager
    def operation(self, name: str) -> Iterator[None]:
        start, first = len(self.block), next_serial()
        yield
        self.results.update(
            cell for node in self.block[start:] for cell in node.mentions() if cell.serial > first
        )

    def refuse(self, action: str) -> NoReturn:
        raise TypeError(
            f"{action} is not possible inside td.fuse(), whose calls run only when the block ends. "
            "Move it before or after the block, or pass Residents"
        )


@contextlib.contextmanager
def fuse() -> Iterator[Scope]:
    """Records the calls of a `with` block, and queues them together, fused, when it ends.

    If the block raises, none of them runs.
    """
    scope, outer = Scope(), deferral.active()
    if isinstance(outer, _ScopeRecorder):
        yield from _collect(outer, scope)
    elif isinstance(outer, NodeRecorder):
        # A program fuses all its calls anyway.
        block, nodes, scalars = outer.block, len(outer.block), len(outer.scalars)
        scope._begin(block)
        try:
            yield scope
        except Exception:
            block[nodes:] = [node for node in walk(block[nodes:]) if isinstance(node, Birth)]
            outer.abandon_scalars(_RAISED, scalars)
            raise
        finally:
            scope._end()
    else:
        recorder = _ScopeRecorder()
        try:
            with deferral.recording(recorder):
                yield from _collect(recorder, scope)
            recorder.is_open = False
            with queue.LOCK:
                Batch(recorder, recorder.scratch).run(scope.report, recorder.inner[:-1])
        finally:
            recorder.is_open = False
            with queue.LOCK:
                recorder.abandon_scalars("this Scalar comes from a fuse scope whose calls did not run")
                for cell in recorder.scratch:
                    cell.free()


def _written_by(node: Node) -> list[Cell]:
    if not isinstance(node, (Call, Opaque)):
        return []
    writes = node.routine.writes if isinstance(node, Call) else node.command.writes
    return [cell for cell, is_written in zip(node.cells, writes, strict=True) if is_written]


def _results_among(node: Node, first: int, results: set[Cell]) -> Iterator[Cell]:
    """The arrays made since the cell `first` that this call was to give their first contents."""
    for cell in _written_by(node):
        if cell.serial > first and (cell.is_blank or cell in results or getattr(node, "clears", False)):
            yield cell


def _collect(recorder: _ScopeRecorder, scope: Scope) -> Iterator[Scope]:
    nodes, scalars, first = len(recorder.block), len(recorder.scalars), next_serial()
    scope._begin(recorder.block)
    try:
        yield scope
        recorder.inner.append((scope.report, recorder.block[nodes:]))
    except BaseException:
        for node in recorder.block[nodes:]:
            for cell in _results_among(node, first, recorder.results):
                cell.mark = queue.failed_mark(
                    TypeError, "this Resident comes from a fuse scope that raised, so its calls did not run"
                )
        del recorder.block[nodes:]
        recorder.abandon_scalars(_RAISED, scalars)
        raise
    finally:
        recorder.scratch.update(scope._end())
