"""Proves a routine for a call's numbers, and specialises it to what was proved."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from treadle import ir
from treadle.compiler.analysis.conflicts import Conflict
from treadle.compiler.analysis.fits import FitFinder, Fitting
from treadle.compiler.analysis.known import Known
from treadle.compiler.analysis.loops import TopLoop
from treadle.compiler.analysis.proof import ParallelSchedule, ProofResult, Prover
from treadle.compiler.analysis.work import estimate_work
from treadle.compiler.passes.conditions import nest_conjunctions
from treadle.compiler.passes.narrow import narrow
from treadle.compiler.passes.nests import lift_inner_bounds
from treadle.compiler.passes.simplify import simplify
from treadle.compiler.passes.specialise import Specialised, specialise
from treadle.compiler.passes.strides import with_strides
from treadle.compiler.scatters.lowering import Lowered, lower_scatters, plan_scatters, special_loops
from treadle.compiler.schedule import LoopConflict, ProofSummary
from treadle.errors import Declined
from treadle.graph.graphs import numbers_of
from treadle.graph.nodes import Call
from treadle.graph.routines import Routine
from treadle.symbolic import Guards
from treadle.target import Limits, Target

_MOST_PROOFS = 64
_OWN_MODES = ("array", "tree", "steps", "ordered", "scatter")


class CodeGenerator(Protocol):
    """What the compiler asks of a tier. Every `Driver` is one."""

    fuses: bool
    runs_in_order: bool
    keeps_numbers: bool

    def entry_target(self, limits: Limits) -> Target | None: ...

    def storage_bindings(self, limits: Limits) -> int | None: ...

    def compile(self, function: ir.Function, on_device: frozenset[ir.Param], limits: Limits) -> Any: ...

    def compile_draw(self, draw: Any) -> list[Any]: ...


class Variant:
    """A function that is specialised to one result of the proof. Most calls of a routine share one."""

    def __init__(
        self, made: Specialised, loops: Sequence[tuple[TopLoop, ParallelSchedule | Conflict]] = ()
    ) -> None:
        self.function, self.sites, self.scratch = made
        self.loops = loops
        self.time_loops = {
            x for top, outcome in loops if isinstance(outcome, ParallelSchedule) for x in top.around
        }
        """The loops that run in order, but have parallel ones inside them."""
        self.conflicts = [
            (top, outcome)
            for top, outcome in loops
            if isinstance(outcome, Conflict)
            and not (top.outer or top in self.time_loops or top.loop.mode in _OWN_MODES)
        ]
        """The top-level loops that only a tier which runs in order can take."""
        self._compilations: dict[tuple[Any, ...], Any] = {}
        self._lowered: dict[Hashable, Lowered] = {}

    @functools.cached_property
    def summary(self) -> ProofSummary:
        counts = {top: 0 if isinstance(outcome, Conflict) else outcome.axes for top, outcome in self.loops}
        axes = tuple(count for top, count in counts.items() if not top.outer)
        conflicts = tuple(
            LoopConflict(
                top.loop.span,
                x.cause,
                x.span,
                x.remedy,
                is_declared and not top.outer,
                is_alone,
                top.loop.mode != "quiet",
            )
            for top, x in self.loops
            if isinstance(x, Conflict)
            for is_declared in [x.is_race and top.loop.mode not in ("range", "quiet", *_OWN_MODES)]
            if (is_alone := (top, x) in self.conflicts) or is_declared
        )
        order_may_change = any(
            not (top.conflict or top.outer)
            and not all(fold.any_order for fold in top.folds)
            and count < len(top.nest)
            for top, count in counts.items()
        )
        order_may_change |= any(isinstance(x, ParallelSchedule) and x.is_exact for _, x in self.loops)
        work, span = estimate_work(self.function.params, counts)
        values = ir.postorder([*ir.roots(self.function.body), *self.function.results])
        is_fast = any(isinstance(value, ir.Op) and value.fast for value in values)
        return ProofSummary(axes, conflicts, order_may_change, work, span, is_fast)

    @functools.cached_property
    def _special_loops(self) -> list[ir.Parallel]:
        return special_loops(self.function)

    def lowered(self, target: Target | None, known: Known) -> tuple[Lowered, int]:
        """Returns it with only the scatters that devices have, and the bytes of zeroed memory for them."""
        if not self._special_loops:
            return Lowered(self.function, 0, ()), 0
        methods, nbytes = plan_scatters(self._special_loops, target, known)
        assert target
        if (key := (methods, target.workgroups)) not in self._lowered:
            self._lowered[key] = lower_scatters(self.function, methods, target)
        return self._lowered[key], nbytes

    def require_parallel(self) -> None:
        for top, conflict in self.conflicts:
            line = f" at line {top.loop.span.line}" if top.loop.span else ""
            raise Declined(f"the loop{line} must run in order, because {conflict.cause}")

    def emit(
        self,
        tier: CodeGenerator,
        on_device: frozenset[ir.Param],
        limits: Limits,
        known: Known,
        strides: tuple[ir.Strides | None, ...] = (),
    ) -> Any:
        """Returns the tier's code for it. `strides` is empty or has each buffer's. Raises `Declined`."""
        if not tier.runs_in_order:
            self.require_parallel()
        function = self.lowered(tier.entry_target(limits), known)[0].function
        key = (function, tier, on_device, limits, strides)
        if key not in self._compilations:
            if strides:
                function = with_strides(function, strides + (None,) * (len(function.buffers) - len(strides)))
            self._compilations[key] = tier.compile(function, on_device, limits)
        return self._compilations[key].code(known)


class RoutineProver:
    """Keeps each proof with its guards, so that other numbers within them need no new one.

    `numbers` has an entry for each parameter, which is None where the host lacks the number.
    """

    def __init__(self, routine: Routine) -> None:
        simple = simplify(nest_conjunctions(routine.function), forward_stores=False)
        self.function = lift_inner_bounds(simple)
        self.prover = Prover(self.function)
        relevant = set(self.prover.relevant)
        self.relevant = tuple(at for at, param in enumerate(self.function.params) if param in relevant)
        """The positions of the numbers that a proof, or the size of a loop, may depend on."""
        self._fit_finder = FitFinder(self.prover)
        self._provers: dict[Fitting, Prover] = {frozenset(): self.prover}
        self._variants: dict[tuple[Prover, ProofResult], Variant] = {}
        self._proofs: deque[tuple[list[bool], Guards, Variant]] = deque(maxlen=_MOST_PROOFS)

    def known(self, numbers: Sequence[Any]) -> Known:
        relevant = [number if at in self.relevant else None for at, number in enumerate(numbers)]
        return Known(self.function.params, relevant)

    def prove(self, numbers: Sequence[Any]) -> tuple[Guards, Variant]:
        missing = [numbers[at] is None for at in self.relevant]
        for was_missing, guards, variant in self._proofs:
            if was_missing == missing and guards.hold(numbers):
                return guards, variant
        known = self.known(numbers)
        prover = self.narrowed(known)
        result = prover.prove(known)
        if (prover, result) not in self._variants:
            self._variants[prover, result] = Variant(specialise(prover, result), result.loops)
        self._proofs.appendleft((missing, known.guards(), self._variants[prover, result]))
        return self._proofs[0][1:]

    def narrowed(self, known: Known) -> Prover:
        """Returns a prover for the function with 32 bits wherever these numbers keep an `i64` small."""
        fitting = self._fit_finder.find(known)
        if fitting not in self._provers:
            self._provers[fitting] = Prover(simplify(narrow(self.function, fitting), forward_stores=False))
        return self._provers[fitting]


def prover_of(routine: Routine) -> RoutineProver:
    return routine.derived(RoutineProver)


@dataclass(eq=False, repr=False)
class ProvedCall(Call):
    variant: Variant = field(kw_only=True)
    guards: Guards = field(kw_only=True)
    """The guards under which the proof holds, over the routine's parameters."""
    relevant_numbers: tuple[Any, ...] = field(kw_only=True)
    """The numbers that the proof was given, with None for all others."""
    needs_numbers: bool = field(kw_only=True)
    """Whether the order of a reduction depends on a number that the proof was not given."""

    def known(self) -> Known:
        return Known(self.variant.function.params, self.relevant_numbers)


def proved(call: Call, plain: Mapping[ir.Value, Any] | None = None) -> ProvedCall:
    """Returns the call with its proof. `plain` has the values of the inputs that the proof may rely on."""
    prover, given = prover_of(call.routine), numbers_of(call, plain or {})
    numbers = tuple([number if at in prover.relevant else None for at, number in enumerate(given)])
    guards, variant = prover.prove(numbers)
    needs_numbers = any(numbers[at] is None for at in prover.relevant) and variant.summary.order_may_change
    return ProvedCall(
        **vars(call), variant=variant, guards=guards, relevant_numbers=numbers, needs_numbers=needs_numbers
    )
