"""`Schedule`: a graph as one tier runs it. All of it is plain data, which the disk cache can store.

Steps refer to arrays and numbers by their places in two lists. The arrays are those of `Graph.arrays` and
then the schedule's temporaries. The numbers are the graph's inputs and then the schedule's registers.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from treadle import ir
from treadle.errors import Span
from treadle.symbolic import Expr


class CompileOptions(NamedTuple):
    """The settings that change what is compiled."""

    limits: tuple[tuple[str, int], ...] = ()
    fusion: bool = True
    peek: bool = True


class CallSite(NamedTuple):
    """One of the calls that a launch runs: what it may raise, and how marks pass through it."""

    name: str
    sites: tuple[ir.Site, ...]
    takes: tuple[int, ...]
    """The arrays whose marks it inherits."""
    writes: tuple[int, ...]
    """The arrays that get its mark."""


class GroupLabel(NamedTuple):
    """A fusion group inside a program's launch, for reports."""

    label: int
    """The label of the group's parallel loop."""
    calls: tuple[str, ...]
    why: str | None


class LaunchStep(NamedTuple):
    code: Any
    """The plain data that the tier's driver loads: object code or shader text, with launch sizes."""
    buffers: tuple[int, ...]
    """The array for each of the code's buffers."""
    numbers: tuple[int, ...]
    results: tuple[int, ...]
    calls: tuple[CallSite, ...]
    overwritten: tuple[int, ...] = ()
    """The arrays whose earlier contents need not be brought to the tier."""
    groups: tuple[GroupLabel, ...] = ()
    is_auxiliary: bool = False
    """Whether it only serves the next launch, so that reports show the two as one."""


class CommandStep(NamedTuple):
    """Runs one of `Graph.commands`. Numbers that depend on the inputs alone are taken from that node."""

    command: int
    arrays: tuple[int, ...]
    computed: tuple[tuple[int, int], ...]
    """The position among the command's numbers, and the register, of each number that a launch computed."""
    gate: int | None
    """The register that says whether the command is to have any effect, unless it always is."""
    state: int
    """The array that carries the mark of everything that ran before."""


class RepeatStep(NamedTuple):
    """A loop that the host must run, because it holds a command. Other loops are inside a launch's code."""

    trips: int
    body: tuple[Any, ...]
    running: int
    """The register that says, after each trip, whether the loop goes on."""


class FreeStep(NamedTuple):
    arrays: tuple[int, ...]


class TemporarySlot(NamedTuple):
    nbytes: Expr
    itemsize: int
    is_blank: bool = True
    is_retained: bool = False
    """Whether it is kept from one run to the next, so that a program's replay allocates nothing."""
    is_zeroed: bool = False
    """Whether its launch finds it all zeros and leaves it so. All schedules then share one block."""


class Schedule(NamedTuple):
    steps: tuple[Any, ...]
    temporaries: tuple[TemporarySlot, ...]
    registers: tuple[Any, ...]
    """Each register's first value: a constant, an `Expr` over the inputs, or None for a launch's result."""
    results: tuple[int, ...]
    cleared: tuple[int, ...] = ()
    """The arrays that a run replaces whole, so that it starts by removing their marks."""


def all_steps(steps: Iterable[Any]) -> Iterator[Any]:
    """Yields each step once, those inside loops included."""
    for step in steps:
        yield from all_steps(step.body) if isinstance(step, RepeatStep) else [step]


class LoopConflict(NamedTuple):
    """Why a loop cannot run in parallel."""

    loop: Span | None
    cause: str
    span: Span | None
    remedy: str
    is_error: bool
    """Whether the author declared the loop parallel, so that it may not run in order instead."""
    is_alone: bool
    """Whether it is at the top level and holds no parallel loop, so that only the CPU can run it."""
    warns: bool


class ProofSummary(NamedTuple):
    """What a caller must know of a routine's proof, before any tier is chosen."""

    axes: tuple[int, ...]
    """For each top-level loop, how many of its axes run in parallel."""
    conflicts: tuple[LoopConflict, ...]
    order_may_change: bool
    """Whether a proof that knew more numbers might fold a reduction in another order."""
    work: Expr
    """An estimate of the operations in all its iterations, over the routine's parameters."""
    span: Expr
    """The same estimate for one iteration of each loop, which no number of lanes can shorten."""
    is_fast: bool
    """Whether it has operations of `math="fast"`, whose results differ between tiers."""


class GroupPlan(NamedTuple):
    """One group of a fuse scope's calls."""

    calls: tuple[int, ...]
    """The calls' positions in the scope."""
    why: str | None
    """Why it did not join the group before it."""
    buffers: tuple[tuple[int, ...], ...] = ()
    """For each array of each call, its buffer in the fused function. Empty if fusing would gain nothing."""
    registers: frozenset[int] = frozenset()
    overwritten: frozenset[int] = frozenset()
