"""The compiler's results, from memory or from the disk cache. The compiler is imported only on a miss."""

from __future__ import annotations

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from treadle import cache
from treadle.backends.base import Driver
from treadle.bounded import keep
from treadle.compiler.schedule import CompileOptions, LoopConflict, ProofSummary, Schedule
from treadle.errors import RaceError, SequentialWarning, Span, describe
from treadle.graph.graphs import Graph, digest_of
from treadle.graph.routines import Routine
from treadle.runtime import deferral
from treadle.runtime.notices import preparing
from treadle.symbolic import Guards

T = TypeVar("T")
_MOST_IN_MEMORY = 64
_MOST_ON_DISK = 16


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Pauses the garbage collector, which would walk the growing IR again and again and free next to nothing.

    A program that is being recorded need not follow the compiler's Python either.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with deferral.unobserved():
            yield
    finally:
        if was_enabled:
            gc.enable()


def cached(name: str, key: object, make: Callable[[], T]) -> T:
    """Returns what `make` gives, from the disk if it is there. That must depend on the key alone.

    `name` is that of the function which is being compiled.
    """
    found: T | None = cache.fetch(key)
    if found is None:
        with compiling(), preparing(f"`{name}`"):
            cache.put(key, found := make())
    return found


class Alternatives(Generic[T]):
    """The results for one key, each with the guards on a call's numbers under which it holds."""

    def __init__(self, name: str, key: object) -> None:
        self._name, self._key = name, key
        self._found: list[tuple[Guards, T]] = cache.fetch(key) or []
        self._added = 0

    def get(self, numbers: Sequence[Any], make: Callable[[], tuple[Guards, T]]) -> tuple[Guards, T]:
        for entry in self._found:
            if entry[0].hold(numbers):
                return entry
        with compiling(), preparing(f"`{self._name}`"):
            self._found = [entry := make(), *self._found[: _MOST_IN_MEMORY - 1]]
        self._added += 1
        # A caller whose every call needs a new result should not pay for a write each time.
        if self._added <= _MOST_ON_DISK:
            cache.put(self._key, self._found[:_MOST_ON_DISK])
        return entry


def schedules_for(
    graph: Graph,
    driver: Driver,
    options: CompileOptions,
    on_device: tuple[int, ...],
    strides: tuple[Any, ...],
) -> Callable[[Sequence[Any]], tuple[Guards, Schedule | str]]:
    """Returns a function from a run's numbers to its schedule, or to the reason why the tier declines."""
    digest = digest_of(graph, driver.entry_target(options.limits))
    known: Alternatives[Schedule | str] = Alternatives(
        graph.name, ("schedule", digest, driver.identity, options, on_device, strides)
    )

    def compile(numbers: Sequence[Any]) -> tuple[Guards, Schedule | str]:
        from treadle.compiler.pipeline import compile_graph

        return compile_graph(graph, driver, options, numbers, on_device, strides)

    return lambda numbers: known.get(numbers, functools.partial(compile, numbers))


class Proofs:
    """The summaries of a routine's proofs. A number that is not a Python number counts as unknown."""

    def __init__(self, routine: Routine) -> None:
        self._routine = routine
        self.relevant: tuple[int, ...] = cached(
            routine.name, ("relevant", routine.digest), lambda: self._prover().relevant
        )
        """The positions of the numbers that a proof, or the size of a loop, may depend on."""
        self._by_numbers: dict[Hashable, tuple[Guards, ProofSummary]] = {}
        self._by_missing: dict[tuple[bool, ...], Alternatives[ProofSummary]] = {}

    def _prover(self) -> Any:
        from treadle.compiler.proofs import prover_of

        return prover_of(self._routine)

    def key(self, numbers: Sequence[Any]) -> tuple[Any, ...]:
        """Returns the relevant numbers, with None for each unknown one."""
        return tuple([numbers[at] if isinstance(numbers[at], (int, float)) else None for at in self.relevant])

    def find(self, numbers: Sequence[Any]) -> tuple[Guards, ProofSummary]:
        key = self.key(numbers)
        return self._by_numbers.get(key) or keep(self._by_numbers, key, self._find(key, len(numbers)))

    def _find(self, key: tuple[Any, ...], count: int) -> tuple[Guards, ProofSummary]:
        given, missing = dict(zip(self.relevant, key, strict=True)), tuple([each is None for each in key])
        numbers = list(map(given.get, range(count)))

        def prove() -> tuple[Guards, ProofSummary]:
            guards, variant = self._prover().prove(numbers)
            return guards, variant.summary

        if missing not in self._by_missing:
            self._by_missing[missing] = Alternatives(
                self._routine.name, ("proof", self._routine.digest, missing)
            )
        return self._by_missing[missing].get(numbers, prove)

    def refuse_races(self, summary: ProofSummary) -> None:
        for conflict in summary.conflicts:
            if conflict.is_error:
                raise RaceError(*self._describe(conflict, "cannot be proved free of races"))

    def report_conflicts(self, summary: ProofSummary) -> None:
        """Raises `RaceError` for a loop that was declared parallel, and warns once of any other."""
        self.refuse_races(summary)
        for conflict in summary.conflicts:
            if (span := conflict.loop) not in self._routine.warned and conflict.warns:
                outcome = "runs in order" + ", and only on the CPU tier" * conflict.is_alone
                text = describe(*self._describe(conflict, outcome))
                warnings.warn_explicit(text, SequentialWarning, *(span[:2] if span else ("<kernel>", 0)))
                # It is noted only now, because every call must raise where warnings are errors.
                self._routine.warned.add(span)

    def _describe(self, conflict: LoopConflict, outcome: str) -> tuple[str, Span | None, str]:
        line = f" at line {conflict.loop.line}" if conflict.loop else ""
        message = f"the loop{line} of kernel `{self._routine.name}` {outcome}: {conflict.cause}"
        return message, conflict.span or conflict.loop, conflict.remedy


def proofs_of(routine: Routine) -> Proofs:
    return routine.derived(Proofs)
