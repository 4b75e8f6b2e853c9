"""The recorder to which calls go, in place of the executor, inside a fuse scope or a program."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from treadle import ir
from treadle.backends.base import DeviceNumber
from treadle.graph.nodes import Action, Call, Command, Held, Input, Node, Step, as_value
from treadle.graph.routines import Routine
from treadle.runtime import host_arrays, queue
from treadle.runtime.operands import Operands
from treadle.runtime.settings import Settings, overriding
from treadle.runtime.storage import Storage

if TYPE_CHECKING:
    from treadle.frontend import Captures
    from treadle.runtime.residents import Resident
    from treadle.runtime.scalars import Scalar

Outcome = tuple[Sequence[Any], Any]
"""A step's results and their mark. While it is only recorded, they are IR values and a `Pending`."""


class Pending(NamedTuple):
    """Stands in place of a mark on a Scalar that was only recorded, whose numbers are still IR values."""

    recorder: Recorder
    sources: frozenset[Any]
    """The recorded calls and the earlier marks from which the Scalar would inherit a failure."""


def require_settled(marks: Iterable[Any]) -> None:
    if Pending in map(type, marks):
        raise TypeError("this Scalar belongs to a fuse scope that has not ended; use it after the scope")


class Recorder(ABC):
    """Turns calls into a graph's nodes, and Scalar arithmetic into IR values. The queue's lock is held."""

    def __init__(self) -> None:
        self.is_open = True
        self.block: list[Node] = []
        """Where the next node goes."""
        self.inputs: dict[DeviceNumber, Input] = {}
        self.scalars: list[weakref.ref[Scalar]] = []
        self.committed: set[Node] = set()
        """The nodes that stay even if a fuse scope around them raises."""

    def track(self, scalar: Scalar) -> None:
        """Notes a pending Scalar, which must get its numbers or be abandoned when the recording ends."""
        self.scalars.append(weakref.ref(scalar))

    def live_scalars(self, start: int = 0) -> list[Scalar]:
        return [scalar for held in self.scalars[start:] if (scalar := held()) is not None]

    def abandon_scalars(self, problem: str, start: int = 0) -> None:
        """Gives up the pending Scalars from `start` on. Using one then raises `TypeError`."""
        for scalar in self.live_scalars(start):
            scalar._numbers, scalar._mark = (0,) * scalar._type.count, queue.failed_mark(TypeError, problem)
        del self.scalars[start:]

    def symbolic(self, numbers: Iterable[Any]) -> list[Any]:
        """Returns the numbers with a graph input in place of each one that lies on a device."""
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

    def call(self, routine: Routine, operands: Operands, settings: Settings) -> Outcome:
        numbers, sources = self.symbolic(operands.numbers), self.sources_of(operands.marks)
        if routine.result_types and routine.is_scalar and not (function := routine.function).body:
            pairs = zip(function.params, numbers, strict=True)
            given: dict[ir.Value, ir.Value] = {param: as_value(each, param.type) for param, each in pairs}
            return ir.substitute(function.results, given), Pending(self, sources)
        arrays = self.storages_of(routine.name, operands, routine.writes)
        self.prove(routine, numbers)
        call = Call.of(routine, arrays, numbers, clears=operands.clears, sources=sources, settings=settings)
        return self.append(call, routine.result_types)

    @abstractmethod
    def prove(self, routine: Routine, numbers: list[Any]) -> None:
        """Reports the races of a call as it is recorded, so that the error points at its line."""

    def command(
        self,
        name: str,
        action: Action,
        operands: Operands,
        writes: Sequence[bool],
        result_types: Sequence[ir.ScalarType] = (),
    ) -> Outcome:
        """Records work that has no IR form, such as a draw."""
        for storage in itertools.compress(operands.arrays, writes):
            if isinstance(storage, Storage):
                storage.require_writable()
        arrays, numbers = self.storages_of(name, operands, writes), self.symbolic(operands.numbers)
        sources = self.sources_of(operands.marks)
        return self.append(Command(name, arrays, writes, numbers, action, sources=sources), result_types)

    def append(self, step: Step, result_types: Sequence[ir.ScalarType]) -> Outcome:
        self.block.append(step)
        step.results = tuple([Held(step.name, type) for type in result_types])
        return step.results, Pending(self, self.source_for(step)) if result_types else None

    def at_this_point(self, make: Callable[..., Scalar]) -> Callable[..., Scalar]:
        """Wraps `make` so that its calls are recorded here in the graph, however late it is called."""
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
        """Returns the storage of each array. A host array is copied, since the call runs later."""
        storages = []
        for array, is_written in zip(operands.arrays, writes, strict=True):
            if not isinstance(array, Storage):
                if is_written:
                    self.refuse(f"writing a host array, as `{name}` does,")
                array = _copy_of(array)
            storages.append(array)
        return storages

    @abstractmethod
    def refuse(self, action: str) -> NoReturn:
        """Raises the error for an action that cannot be recorded, such as "reading a Resident"."""

    def read(self, scalar: Scalar) -> Sequence[Any]:
        """Returns the numbers of a Scalar that is pending or on a device, if the recorder can know them."""
        self.refuse("reading a Scalar")

    def allow_write(self) -> None:
        self.refuse("write()")

    def made(self, resident: Resident, *, is_view: bool) -> None:  # noqa: B027 - only a program cares
        """Is called for every Resident that is made during the recording."""

    def constant(self, resident: Resident) -> Resident:
        """Takes a new Resident that holds the host's data, and gives the one to use."""
        return resident

    def depends_on(self, captures: Captures) -> None:  # noqa: B027 - likewise
        """Is called with the captures of each kernel that the recording calls."""

    def unobserved(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def operation(self, name: str) -> Iterator[None]:
        yield


def _copy_of(array: host_arrays.HostArray) -> Storage:
    storage = Storage(array.nbytes, host_arrays.row_bytes(array))
    storage.write(host_arrays.bytes_of(host_arrays.dense(array)))
    storage.is_snapshot = True
    return storage


_recorder: ContextVar[Recorder | None] = ContextVar("treadle_recorder", default=None)


def active() -> Recorder | None:
    """Returns the recorder that is open. A task that outlives its fuse scope runs its calls at once."""
    recorder = _recorder.get()
    return recorder if recorder and recorder.is_open else None


def is_recording() -> bool:
    """Tells whether a fuse scope or a program is recording calls now, in which case nothing can be read."""
    recorder = _recorder.get()
    return recorder is not None and recorder.is_open


@contextlib.contextmanager
def recording(recorder: Recorder | None) -> Iterator[None]:
    """Sends the block's calls to a recorder. With None they run at once, even inside a recording."""
    token = _recorder.set(recorder)
    try:
        with overriding({"is_recording": recorder is not None}):
            yield
    finally:
        _recorder.reset(token)


def refuse(action: str) -> None:
    """Raises if calls are being recorded."""
    if recorder := active():
        recorder.refuse(action)


def operation(name: str) -> contextlib.AbstractContextManager[None]:
    """Makes the block's calls one named operation in a program's plan."""
    recorder = active()
    return recorder.operation(name) if recorder else contextlib.nullcontext()


def unobserved() -> contextlib.AbstractContextManager[None]:
    """Marks a block that only compiles, so that a program need not trace the Python that runs in it."""
    recorder = active()
    return recorder.unobserved() if recorder else contextlib.nullcontext()
