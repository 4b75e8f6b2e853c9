"""Writes the texts of `kernel.explain` and `kernel.source`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, TypeVar

from treadle import ir
from treadle.backends.registry import BACKENDS, TIERS, require_tier
from treadle.compiler.analysis.conflicts import Conflict
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.analysis.known import Known
from treadle.compiler.analysis.loops import TopLoop
from treadle.compiler.analysis.proof import ParallelSchedule
from treadle.compiler.passes.entries import as_parallel_loops
from treadle.compiler.proofs import Variant, prover_of
from treadle.errors import Declined, TierError
from treadle.frontend import ParameterSpec
from treadle.frontend.signatures import BundleSpec, InferredType
from treadle.graph.routines import Routine
from treadle.lang.callables import CallableType
from treadle.lang.types import ArrayType, GenericFixed, WeakType, fixed_type, resolve_value
from treadle.runtime.arguments import widest_type
from treadle.runtime.compiled import proofs_of
from treadle.runtime.executor import executable_of
from treadle.runtime.operands import Operands, host_numbers
from treadle.runtime.settings import current
from treadle.runtime.tiers import candidates, driver_for
from treadle.target import Target

_IDEAL = Target(i64_atomics=True, binding_bytes=1 << 31)
_OPERATORS = {
    "add": "sum",
    "mul": "product",
    "min": "minimum",
    "max": "maximum",
    "least": "argmin",
    "greatest": "argmax",
}

TYPICAL_INTEGER = 16


class NeedsArguments(TypeError):
    """A function cannot be explained until the arguments of a call say what its parameters are."""

    def __init__(self, subject: str, cause: str) -> None:
        super().__init__(subject, cause)
        self.problem = f"{subject} {cause}"

    def __str__(self) -> str:
        return f"{self.problem}, so pass it the arguments of a call, or call it first"


def typical_extent(axes: int) -> int:
    return 1 << 12 // axes


def typical_numbers(function: ir.Function) -> list[int | None]:
    typical: dict[ir.Value, int] = {param: TYPICAL_INTEGER for param in function.params if param.type.is_int}
    for buffer in function.buffers:
        typical.update(dict.fromkeys(buffer.shape, typical_extent(len(buffer.shape))))
    return list(map(typical.get, function.params))


def typical_types(subject: str, parameters: Sequence[ParameterSpec]) -> tuple[Any, ...]:
    """Returns the parameters' types, with a type variable as its first constraint or as `f32`."""

    def concrete(declared: Any) -> Any:
        if isinstance(declared, ArrayType):
            return replace(declared, element=concrete(declared.element))
        if isinstance(declared, GenericFixed):
            return fixed_type(concrete(declared.element), declared.length)
        if isinstance(declared, WeakType):
            return widest_type(declared, None)
        if isinstance(declared, TypeVar):
            return resolve_value((*declared.__constraints__, float)[0])
        if isinstance(declared, (CallableType, InferredType, BundleSpec)):
            what = "a function" if isinstance(declared, CallableType) else "arguments of any type"
            raise NeedsArguments(subject, f"takes {what}")
        return declared

    return tuple(concrete(parameter.type) for parameter in parameters)


def proved_for(routine: Routine, numbers: Sequence[Any] | None) -> tuple[Variant, Known]:
    """Proves a routine for the numbers of a call, or else for typical sizes."""
    prover = prover_of(routine)
    plain = host_numbers(typical_numbers(prover.function) if numbers is None else numbers)
    return prover.prove(plain)[1], prover.known(plain)


def source(tier: str, routine: Routine, numbers: Sequence[Any] | None) -> str:
    require_tier(tier)
    proofs_of(routine).refuse_races(proved_for(routine, numbers)[0].summary)
    try:
        return _source(tier, routine, numbers)
    except Declined as reason:
        raise TierError(f"{routine.kind} `{routine.name}`", {tier: str(reason)}) from None


def _source(tier: str, routine: Routine, numbers: Sequence[Any] | None, *, only_checks: bool = False) -> str:
    """Returns a tier's code, for an ideal device if the machine has none. Raises `Declined`."""
    found, limits = driver_for(tier, current(), opens=False), current().limits
    driver = None if isinstance(found, str) else found
    variant, known = proved_for(
        routine.for_target(driver.entry_target(limits)) if driver else routine, numbers
    )
    if not (driver and driver.runs_in_order):
        variant.require_parallel()
    elif only_checks:
        # Such a tier declines only some entries, and finding that out needs no code.
        as_parallel_loops(variant.function)
        return ""
    target = driver.entry_target(limits) if driver else _IDEAL.lowered(limits)
    return BACKENDS[tier].source(variant.lowered(target, known)[0].function, known, driver, limits)


def explain(routine: Routine, numbers: Sequence[Any] | None, operands: Operands | None = None) -> str:
    variant = proved_for(routine, numbers)[0]
    proofs_of(routine).refuse_races(variant.summary)
    answers = {tier: _acceptance(tier, routine, numbers) for tier in TIERS}
    described = (
        ["  " * len(top.around) + line for line in _loop(top, outcome, top in variant.time_loops)]
        for top, outcome in variant.loops
    )
    # One line of array code may become several loops, and they are of no interest apart.
    loops = [line for lines, _ in groupby(described) for line in lines]
    sections = {
        "Loops": loops or [_launch(routine)],
        **memory_sections(routine, variant),
        "Tiers": [f"{tier}: {answer}" for tier, answer in answers.items()],
    }
    if operands:
        sections["Placement"] = [_placement(routine, operands, answers)]
    return in_sections(f"{routine.kind} {routine.name}{', for typical sizes' * (numbers is None)}", sections)


def memory_sections(routine: Routine, variant: Variant) -> dict[str, list[str]]:
    checks = [f"line {site.span.line}: {site.span.text}" for site in variant.sites if site.span]
    return {
        "Arrays": list(dict.fromkeys(_roles(routine, variant))),
        "Checked as it runs": list(dict.fromkeys(checks)) or ["nothing: every index is proved in range"],
    }


def in_sections(heading: str, sections: Mapping[str, Sequence[str]]) -> str:
    lines = [heading]
    for title, entries in sections.items():
        lines += [f"  {title}", *(f"    {entry}" for entry in entries or ["none"])]
    return "\n".join(lines)


def _placement(routine: Routine, operands: Operands, answers: Mapping[str, str]) -> str:
    placement = executable_of(routine).placer.place(operands, current())
    order = [tier for tier, _ in candidates(placement.settings, opens=False)]
    chosen = next((tier for tier in order if answers[tier] == "yes"), None)
    if chosen is None:
        return "no tier would take this call"
    skipped = " or ".join(order[: order.index(chosen)])
    caveat = f"; it cannot run on {skipped}" if skipped else ""
    return f"this call would run on {chosen}: {placement.reason}{caveat}"


def _loop(top: TopLoop, outcome: ParallelSchedule | Conflict, is_time_loop: bool) -> Iterator[str]:
    span = top.loop.span
    place = f"line {span.line}, `{span.source.strip()}`" if span else "a loop"
    if top.is_array_statement and span and span.source.lstrip().startswith("def "):
        place = "copying the result"
    if isinstance(outcome, Conflict):
        kind = "a time loop" if is_time_loop else "sequential"
        yield f"{place}: {kind}. It runs in order, because {outcome.cause}"
        if outcome.remedy and not is_time_loop:
            yield f"  {outcome.remedy}"
        return
    indices = ", ".join(axis.index.name for axis in top.nest[: outcome.axes])
    indices = "the elements of an array" if top.is_array_statement or top.loop.mode == "scatter" else indices
    how = {"assumed": ", on the author's word", "unordered": ", unordered"}.get(top.loop.mode, "")
    yield f"{place}: parallel over {indices}{how}"
    for fold in top.folds:
        names = ", ".join(dict.fromkeys(var.name for var in fold.vars))
        yield f"  reduction into {names}: {_OPERATORS.get(fold.operator, fold.operator)}, in tree order"
    for buffer in outcome.scattered:
        is_exact = any(x.buffer is buffer and y.operator == "sum" for x, y in outcome.scatters)
        yield f"  {'exact' if is_exact else 'atomic'} scatter into {buffer.name}"


def _launch(routine: Routine) -> str:
    for launch in routine.function.body:
        if isinstance(launch, ir.Workgroups):
            shared = [buffer for buffer in Effects(launch.body).accesses if buffer.space == "shared"]
            nbytes = sum(buffer.nbytes for buffer in shared)
            size = " x ".join(map(str, launch.size))
            return f"workgroups of {size} with {nbytes:,} bytes of shared memory, and no race proof"
    return "none"


def _roles(routine: Routine, variant: Variant) -> Iterator[str]:
    accesses = Effects(variant.function.body).accesses
    words = {ir.Load: "read", ir.Store: "written", ir.Atomic: "updated atomically"}
    for buffer in variant.function.buffers[: len(routine.writes)]:
        kinds = {type(access) for access in accesses.get(buffer, ())}
        role = " and ".join(word for kind, word in words.items() if kind in kinds)
        if any(isinstance(each, ir.Store) and each.reserved for each in accesses.get(buffer, ())):
            role += ", at places that a counter hands out"
        yield f"{buffer.name}: {role or 'only its shape is used'}"


def _acceptance(tier: str, routine: Routine, numbers: Sequence[Any] | None) -> str:
    try:
        _source(tier, routine, numbers, only_checks=True)
    except Declined as reason:
        return f"no: {reason}"
    found = driver_for(tier, current(), opens=False)
    return f"yes, but not on this machine: {found}" if isinstance(found, str) else "yes"
