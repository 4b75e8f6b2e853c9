"""From a translated function to something that runs: the proof for a call's numbers, then the first tier."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from treadle import ir
from treadle.backends.base import Compilation, DeviceNumber, Driver, Known, Launch
from treadle.bounded import keep
from treadle.compiler.analysis.conflicts import Conflict
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.analysis.fits import FitFinder, Fitting
from treadle.compiler.analysis.known import Known as CallNumbers
from treadle.compiler.analysis.loops import TopLoop
from treadle.compiler.analysis.proof import ParallelSchedule, ProofResult, Prover
from treadle.compiler.passes.conditions import nest_conjunctions
from treadle.compiler.passes.narrow import narrow
from treadle.compiler.passes.nests import lift_inner_bounds
from treadle.compiler.passes.simplify import simplify
from treadle.compiler.passes.specialise import Specialised, specialise
from treadle.errors import Declined, RaceError, SequentialWarning, Span, TierError, describe
from treadle.runtime import reports
from treadle.runtime.settings import Settings
from treadle.runtime.tiers import candidates
from treadle.target import Limits


class Variant:
    """A routine as one verdict has it. Most calls of a routine share one."""

    def __init__(
        self, made: Specialised, loops: Sequence[tuple[TopLoop, ParallelSchedule | Conflict]] = ()
    ) -> None:
        self.function, self.sites, self.scratch = made
        self.loops = loops
        self.conflicts = [(top, outcome) for top, outcome in loops if isinstance(outcome, Conflict)]
        self.order_may_change = any(
            not top.conflict
            and not all(fold.any_order for fold in top.folds)
            and (isinstance(outcome, Conflict) or outcome.axes < len(top.nest))
            for top, outcome in loops
        )
        """Whether a proof that knew more numbers might fold a reduction in another order."""
        self._executables: dict[Hashable, Compilation | str] = {}

    def require_parallel(self) -> None:
        """As every tier but the CPU does."""
        for top, conflict in self.conflicts:
            line = f" at line {top.loop.span.line}" if top.loop.span else ""
            raise Declined(f"the loop{line} must run in order, because {conflict.cause}")

    def prepare(self, driver: Driver, on_device: frozenset[ir.Param], limits: Limits, known: Known) -> Launch:
        """Raises `Declined`."""
        if not driver.runs_in_order:
            self.require_parallel()
        key = (driver, on_device, limits)
        if key not in self._executables:
            try:
                self._executables[key] = driver.compile(self.function, on_device, limits)
            except Declined as reason:
                self._executables[key] = str(reason)
        executable = self._executables[key]
        if isinstance(executable, str):
            raise Declined(executable)
        numbers = [ir.number_of(known.get(param, param)) for param in self.function.params]
        return reports.timed(
            driver, driver.load(executable.code(CallNumbers(self.function.params, numbers)), numbers)
        )


class Plan(NamedTuple):
    """How calls with particular sizes run."""

    variant: Variant
    driver: Driver
    launch: Launch


class Routine:
    """Callers hold the queue's lock. `numbers` always has one entry for each of the function's parameters."""

    kind = "kernel"

    def __init__(
        self, function: ir.Function, warned: set[Span | None] | None = None, *, is_scalar: bool = False
    ) -> None:
        self.name = function.name
        self.is_scalar = is_scalar
        """Whether it is the runtime's own work on single numbers, which a plan does not show."""
        written = Effects(function.body).written
        self.writes = tuple(buffer in written for buffer in function.buffers)
        self.function = lift_inner_bounds(simplify(nest_conjunctions(function), forward_stores=False))
        self.prover = Prover(self.function)
        relevant = set(self.prover.relevant)
        self.relevant = [position for position, param in enumerate(function.params) if param in relevant]
        """The positions of the numbers that a plan depends on."""
        self._warned = set() if warned is None else warned
        self._fit_finder = FitFinder(self.prover)
        self._provers: dict[Fitting, Prover] = {frozenset(): self.prover}
        self._variants: dict[tuple[Prover, ProofResult], Variant] = {}
        self._proved: dict[Hashable, Variant] = {}
        self._by_numbers: dict[Hashable, tuple[Known, Variant]] = {}
        self._plans: dict[Hashable, Plan | None] = {}

    def known(self, numbers: Sequence[Any]) -> Known:
        params = self.function.params
        return {
            params[position]: ir.const(params[position].type, numbers[position])
            for position in self.relevant
            if isinstance(numbers[position], (int, float))
        }

    def variant(self, known: Known) -> Variant:
        key = tuple(known.items())
        if key not in self._proved:
            prover = self._narrowed(known)
            verdict = prover.prove(known)
            if (prover, verdict) not in self._variants:
                loops = list(zip(prover.loops, verdict.loops, strict=True))
                self._variants[prover, verdict] = Variant(specialise(prover, verdict), loops)
            keep(self._proved, key, self._variants[prover, verdict])
        return self._proved[key]

    def _narrowed(self, known: Known) -> Prover:
        """For the function in which the 64-bit integers that these numbers keep small have 32 bits."""
        fitting = self._fit_finder.find(known)
        if fitting not in self._provers:
            self._provers[fitting] = Prover(simplify(narrow(self.function, fitting), forward_stores=False))
        return self._provers[fitting]

    def proof(self, numbers: Sequence[Any]) -> tuple[Known, Variant]:
        """`known` and `variant` at once. Equal numbers mostly give the very same objects."""
        key = tuple([numbers[at] if isinstance(numbers[at], (int, float)) else None for at in self.relevant])
        if key not in self._by_numbers:
            known = self.known(numbers)
            keep(self._by_numbers, key, (known, self.variant(known)))
        return self._by_numbers[key]

    def plan(self, numbers: Sequence[Any], settings: Settings) -> Plan | None:
        """None if the numbers that are on a device must first be read: for the proof, or for another tier."""
        places = tuple([(at, each.driver) for at, each in enumerate(numbers) if type(each) is DeviceNumber])
        sizes = tuple([None if type(numbers[at]) is DeviceNumber else numbers[at] for at in self.relevant])
        key = (settings, sizes, places)
        if key not in self._plans:
            keep(self._plans, key, self._choose(self.known(numbers), dict(places), settings))
        return self._plans[key]

    def _choose(self, known: Known, places: dict[int, Driver], settings: Settings) -> Plan | None:
        variant = self.variant(known)
        if (variant.conflicts and places) or (variant.order_may_change and len(known) < len(self.relevant)):
            return None
        self.report_conflicts(variant)
        on_device = frozenset(self.function.params[position] for position in places)
        reasons: dict[str, str] = {}
        for tier, driver in candidates(settings):
            if isinstance(driver, str):
                reasons[tier] = driver
                continue
            if any(home is not driver for home in places.values()):
                return None
            try:
                return self._plan_on(driver, variant, on_device, settings.limits, known)
            except Declined as reason:
                reasons[tier] = str(reason)
        raise self._refusal(reasons)

    def on(self, driver: Driver, limits: Limits) -> Routine:
        """The routine that a tier runs in this one's place, with the same operands. Raises `Declined`.

        It differs only for an entry, which may ask what the device can do.
        """
        return self

    def _plan_on(
        self, driver: Driver, variant: Variant, on_device: frozenset[ir.Param], limits: Limits, known: Known
    ) -> Plan:
        return Plan(variant, driver, variant.prepare(driver, on_device, limits, known))

    def _refusal(self, reasons: Mapping[str, str]) -> Exception:
        return TierError(f"{self.kind} `{self.name}`", reasons)

    def refuse_races(self, variant: Variant) -> None:
        for top, conflict in variant.conflicts:
            if conflict.is_race and top.loop.mode != "range":
                raise RaceError(*self._describe(top, conflict, "cannot be proved free of races"))

    def report_conflicts(self, variant: Variant) -> None:
        """Raises `RaceError` for a loop that was declared parallel, and warns once of any other."""
        self.refuse_races(variant)
        for top, conflict in variant.conflicts:
            span = top.loop.span
            if span not in self._warned:
                text = describe(*self._describe(top, conflict, "runs in order, and only on the CPU tier"))
                warnings.warn_explicit(text, SequentialWarning, *(span[:2] if span else ("<kernel>", 0)))
                # Only now: where warnings are errors, every call must raise.
                self._warned.add(span)

    def _describe(self, top: TopLoop, conflict: Conflict, outcome: str) -> tuple[str, Span | None, str]:
        line = f" at line {top.loop.span.line}" if top.loop.span else ""
        message = f"the loop{line} of kernel `{self.name}` {outcome}: {conflict.cause}"
        return message, conflict.span or top.loop.span, conflict.remedy
