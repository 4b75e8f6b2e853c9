"""Where the runtime hands its work to a fuse scope or a program that is being recorded."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from treadle.runtime.settings import Settings, overriding

if TYPE_CHECKING:
    from treadle.frontend import Captures
    from treadle.graph.nodes import Action, Operation
    from treadle.graph.routines import Routine
    from treadle.lang.types import ValueType
    from treadle.runtime.operands import Operands
    from treadle.runtime.residents import Resident
    from treadle.runtime.scalars import Scalar


class Pending(NamedTuple):
    """In place of a mark, on a Scalar whose numbers are still IR values."""

    recorder: Recorder
    sources: frozenset[Any]
    """The recorded calls, and the marks, whose failures it would inherit."""


def require_settled(marks: Iterable[Any]) -> None:
    if Pending in map(type, marks):
        raise TypeError("this Scalar belongs to a fuse scope that has not ended; use it after the scope")


class Recorder(ABC):
    """Its methods are called with the queue's lock held."""

    is_open = True

    @abstractmethod
    def call(self, routine: Routine, operands: Operands, result: ValueType | None, settings: Settings) -> Any:
        """Gives what the call would: None, a Scalar or a tuple."""

    @abstractmethod
    def operate(
        self, node: Operation, operands: Operands, result: ValueType | None, settings: Settings
    ) -> Any:
        """As `call`, for an operation."""

    @abstractmethod
    def command(
        self,
        name: str,
        action: Action,
        operands: Operands,
        writes: Sequence[bool],
        result: ValueType | None = None,
    ) -> Any:
        """Records work that has no IR form, such as a draw."""

    @abstractmethod
    def refuse(self, action: str) -> NoReturn:
        """`action` is something that cannot be put off, such as "reading a Resident"."""

    @abstractmethod
    def track(self, scalar: Scalar) -> None:
        """Every pending Scalar is announced here."""

    def read(self, scalar: Scalar) -> Sequence[Any]:
        """The numbers of a Scalar that the host does not have."""
        self.refuse("reading a Scalar")

    def at_this_point(self, make: Callable[..., Scalar]) -> Callable[..., Scalar]:
        """A function that records its calls after the latest one, however much later it is called."""
        return make

    def allow_write(self) -> None:
        self.refuse("write()")

    def made(self, resident: Resident, *, is_view: bool) -> None:  # noqa: B027 - only a program cares
        """Every new Resident is announced here."""

    def constant(self, resident: Resident) -> Resident:
        """Takes a new Resident that holds the host's data, and gives the one to use."""
        return resident

    def depends_on(self, captures: Captures) -> None:  # noqa: B027 - likewise
        """What a kernel that is called has compiled in."""

    def unobserved(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def operation(self, name: str) -> Iterator[None]:
        yield


_recorder: ContextVar[Recorder | None] = ContextVar("treadle_recorder", default=None)


def active() -> Recorder | None:
    """A task that was started inside a scope may outlive it, and then runs its calls at once."""
    recorder = _recorder.get()
    return recorder if recorder and recorder.is_open else None


def is_recording() -> bool:
    """Whether a fuse scope or a program is recording calls now, so that nothing can be read."""
    return active() is not None


@contextlib.contextmanager
def recording(recorder: Recorder | None) -> Iterator[None]:
    """With None, calls in the block run at once, whatever is being recorded around it."""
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
    """Names the calls in the block in a program's plan, for an operation whose kernels suit every tier."""
    recorder = active()
    return recorder.operation(name) if recorder else contextlib.nullcontext()


def unobserved() -> contextlib.AbstractContextManager[None]:
    """For a block that compiles, so that a program need not follow the Python that runs in it."""
    recorder = active()
    return recorder.unobserved() if recorder else contextlib.nullcontext()
