"""The recorder of a program, and its errors, which point at the author's line."""

from __future__ import annotations

import contextlib
import itertools
import linecache
import math
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from treadle import ir
from treadle.backends.base import DeviceNumber
from treadle.errors import CompileError, Span
from treadle.frontend import Captures
from treadle.graph.nodes import Allocate, Command, Input, Node, Section, Step
from treadle.graph.routines import Routine
from treadle.graph.symbols import leaves_among
from treadle.lang.types import ValueType
from treadle.recording.guards.observer import Observer
from treadle.runtime import deferral, host_arrays
from treadle.runtime.compiled import proofs_of
from treadle.runtime.creation import copy
from treadle.runtime.deferral import Pending, Recorder
from treadle.runtime.executor import evaluate
from treadle.runtime.operands import Operands
from treadle.runtime.residents import Resident, raw_storage
from treadle.runtime.scalars import Scalar, mark_of, raw_numbers
from treadle.runtime.settings import Settings
from treadle.runtime.storage import Storage

_ON_THE_DEVICE = (
    "A program's values exist only when it is replayed. Return the value, or decide on the device with `if`, "
    "td.loop or td.where, in a function that has @td.program. To convert it use astype(), and for "
    "maths td.sqrt or a kernel."
)


def author_span(frame: Any = None, instruction: int | None = None) -> Span | None:
    """Returns the span that is running in the innermost function that is not Treadle's or NumPy's."""
    frame = frame or sys._getframe(1)
    libraries = ("treadle", "numpy", "contextlib")
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in libraries:
        frame = frame.f_back
    if not frame:
        return None
    code, at = frame.f_code, frame.f_lasti if instruction is None else instruction
    first, last, start, end = next(itertools.islice(code.co_positions(), at // 2, None))
    line = first or frame.f_lineno
    text = linecache.getline(code.co_filename, line, frame.f_globals).rstrip("\r\n")
    offsets = (start or 0, end if first == last and end else None)
    column, end_column = (len(text.encode()[:at].decode(errors="ignore")) for at in offsets)
    return Span(code.co_filename, line, column, end_column, text)


class ProgramRecorder(Recorder):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.functions = [function]
        """The program, and those inside it that are being recorded."""
        self.nodes = self.block
        self.depth = 0
        """How many device loops and branches enclose the next node."""
        self.marks: set[Any] = set()
        self.observer = Observer()
        self.pinned: dict[Input, Any] = {}
        """The arguments whose present values the recording relies on."""
        self.allocated: dict[Storage, int] = {}
        """The arrays that the program allocates, each with the depth at which it does."""
        self.own: set[Storage] = set()
        """The arrays that exist only inside the program: those that it allocates, and the stand-ins."""
        self.carried: set[Storage] = set()
        """The stand-ins of carried names."""
        self.residents: list[weakref.ref[Resident]] = []
        self.failure: BaseException | None = None
        """The first refusal, or error inside a loop or branch. It is raised even if the program caught it."""
        self.entry_depth = 0
        """The depth at which the innermost program was called."""

    def refuse(self, action: str) -> NoReturn:
        remedy = _ON_THE_DEVICE if action.startswith("reading") else "Do that outside the program."
        if action == "reading a count":
            remedy = (
                "Only the device knows it. Compute with `.count`, which gives a Scalar, size arrays by its "
                "`.maximum`, and repeat with `td.loop(lambda: i < count, max_iterations=count.maximum)`."
            )
        if action.startswith("writing a host array"):
            remedy = "Pass the array to the program as an argument, or make it a Resident."
        self.fail(CompileError(f"{action} cannot be recorded in a program", author_span(), remedy))

    def fail(self, error: CompileError) -> NoReturn:
        """Raises the error and remembers it, so that an `except` in the program cannot hide it."""
        self.failure = self.failure or error
        raise error

    def allow_write(self) -> None:
        """Permits `write()`, which a program records as a copy."""

    def read(self, scalar: Scalar) -> Sequence[Any]:
        """Reads an integer or bool that follows from plain arguments, and pins the recording to those."""
        is_on_device = isinstance(raw_numbers(scalar)[0], DeviceNumber)
        numbers = None if scalar.dtype.kind == "f" or is_on_device else self.pin(raw_numbers(scalar))
        if numbers is None or not isinstance(mark_of(scalar), Pending):
            self.refuse("reading a Scalar")
        return numbers

    def pin(self, values: Sequence[Any]) -> list[Any] | None:
        """Computes values that follow from plain arguments alone, and pins those. Otherwise returns None."""
        numbers = self._evaluated(values)
        if numbers is not None:
            leaves = leaves_among(values)
            self.pinned.update((leaf, leaf.number) for leaf in leaves if isinstance(leaf, Input))
        return numbers

    def _evaluated(self, values: Sequence[Any]) -> list[Any] | None:
        leaves = leaves_among(values)
        if not all(isinstance(leaf, ir.Const) or getattr(leaf, "is_plain", False) for leaf in leaves):
            return None
        with self.unobserved():
            return evaluate(values, lambda leaf: leaf.number)

    def call(self, routine: Routine, operands: Operands, settings: Settings) -> deferral.Outcome:
        with self.unobserved():
            return super().call(routine, operands, settings)

    def append(self, step: Step, result_types: Sequence[ir.ScalarType]) -> deferral.Outcome:
        if isinstance(step, Command):
            step.span = author_span()
        return super().append(step, result_types)

    def prove(self, routine: Routine, numbers: list[Any]) -> None:
        """Reports a call's races. If the proof needs an argument's value, the recording is pinned to it."""
        numbers[:] = [each.value if isinstance(each, ir.Const) else each for each in numbers]
        proofs = proofs_of(routine)
        summary = proofs.find(numbers)[1]
        unknown = [at for at in proofs.relevant if isinstance(numbers[at], ir.Value)]
        if unknown and (summary.conflicts or summary.order_may_change):
            actual = self._evaluated([numbers[at] for at in unknown])
            if actual is None and summary.order_may_change:
                raise CompileError(
                    f"the order of the reduction in `{routine.name}` depends on a Scalar that its "
                    "indices use",
                    author_span(),
                    "Pass that number from the host, or take it from an array's shape.",
                )
            found = dict(zip(unknown, actual or (), strict=False))
            trial = [found.get(at, each) for at, each in enumerate(numbers)]
            if (better := proofs.find(trial)[1]) != summary:
                self.pin([numbers[at] for at in unknown])
                numbers[:], summary = trial, better
        proofs.report_conflicts(summary)

    def source_for(self, step: Step) -> frozenset[Any]:
        return frozenset()

    def sources_of(self, marks: Any) -> frozenset[Any]:
        """A program fails as one call, so the marks that it takes are kept together."""
        self.marks |= super().sources_of(marks)
        return frozenset()

    def scalar_of(self, type: ValueType, numbers: Sequence[Any]) -> Scalar:
        return Scalar(type, tuple(numbers), Pending(self, frozenset()))

    def numbers_of(self, scalar: Scalar) -> list[Any]:
        self.sources_of([mark_of(scalar)])
        return self.symbolic(raw_numbers(scalar))

    def stand_in(self, model: host_arrays.ArrayLike, storage: Storage | None = None) -> Resident:
        """Returns a Resident with no contents, which stands for an argument or a loop-carried name."""
        nbytes = model.dtype.itemsize * math.prod(model.shape)
        self.own.add(storage := storage or Storage(nbytes, host_arrays.row_bytes(model)))
        return Resident(model.shape, host_arrays.native(model.dtype), storage)

    def made(self, resident: Resident, *, is_view: bool) -> None:
        self.residents.append(weakref.ref(resident))
        if not is_view:
            self.allocated[raw_storage(resident)] = self.depth
            self.own.add(raw_storage(resident))
            self.block.append(Allocate(raw_storage(resident)))

    def constant(self, resident: Resident) -> Resident:
        """Copies it at each replay, since the program may write it and must start from the host's data."""
        return copy(resident)

    def depends_on(self, captures: Captures) -> None:
        self.observer.add_translation(captures)

    def unobserved(self) -> contextlib.AbstractContextManager[None]:
        return self.observer.paused()

    @contextlib.contextmanager
    def into(self, block: list[Node], depth: int = 0) -> Iterator[None]:
        outer, self.block = self.block, block
        self.depth += depth
        try:
            yield
        finally:
            self.block = outer
            self.depth -= depth

    def operation(self, name: str) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        self.block.append(section := Section("call", name))
        return self.into(section.body)


def recorder_now() -> ProgramRecorder | None:
    recorder = deferral.active()
    return recorder if isinstance(recorder, ProgramRecorder) else None
