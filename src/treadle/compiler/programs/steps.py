"""Emits the schedule of a lowered program: a launch for each function, and the commands between them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from treadle import ir
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.analysis.known import Known
from treadle.compiler.builder import ScheduleBuilder
from treadle.compiler.passes.specialise import Specialised
from treadle.compiler.programs.functions import LoweredProgram
from treadle.compiler.programs.segments import CodeSegment, SegmentLoop
from treadle.compiler.proofs import Variant
from treadle.compiler.schedule import (
    CallSite,
    CommandStep,
    GroupLabel,
    LaunchStep,
    RepeatStep,
    Schedule,
    TemporarySlot,
)


def emit_program(program: LoweredProgram, builder: ScheduleBuilder) -> Schedule:
    own = [*program.homes.values(), *(x for x in program.array_of.values() if x not in builder.slots)]
    for array in dict.fromkeys(own):
        builder.temporary(TemporarySlot(array.nbytes, array.itemsize, is_retained=True), [array])
    steps = list(_steps(program, program.parts, builder))
    replaced = [array for array in builder.graph.arrays if program.runs.cleared.get(array)]
    cleared = {builder.slots[array] for array in (*replaced, *own) if array not in program.private}
    return builder.finish(steps, steps[-1].results, sorted(cleared))


def _steps(
    program: LoweredProgram, parts: Sequence[CodeSegment | SegmentLoop], builder: ScheduleBuilder
) -> Iterator[Any]:
    for part in parts:
        if isinstance(part, SegmentLoop):
            body = tuple(_steps(program, part.body, builder))
            yield RepeatStep(part.trips, body, body[-1].results[0])
            continue
        yield (launch := _launch(program, program.functions[part], builder))
        if part.command:
            yield _command(program, part, launch.results, builder)


def _launch(program: LoweredProgram, function: ir.Function, builder: ScheduleBuilder) -> LaunchStep:
    sites, inputs = tuple(program.runs.sites), program.graph.inputs
    variant = Variant(Specialised(function, sites, ()), program.conflicts)
    arrays = [program.array_of[buffer] for buffer in function.buffers]
    written = {program.array_of[x] for x in Effects(function.body).written if x.space == "storage"}
    marked = [x for x in dict.fromkeys([*arrays, program.state]) if x and x not in program.private]
    site = CallSite(
        program.graph.name,
        sites,
        tuple([builder.slots[array] for array in marked]),
        tuple([builder.slots[array] for array in marked if array in written or array is program.state]),
    )
    buffers = tuple([builder.slots[array] for array in arrays])
    code, buffers, numbers = builder.emit(variant, inputs, Known(inputs, [None] * len(inputs)), buffers)
    results = builder.results(object() for _ in function.results)
    return LaunchStep(code, buffers, numbers, results, (site,), groups=tuple(_labels(program, function)))


def _labels(program: LoweredProgram, function: ir.Function) -> Iterator[GroupLabel]:
    present = {
        each.label for each in ir.walk(function.body) if isinstance(each, (ir.Parallel, ir.SubroutineCall))
    }
    for label, group in program.runs.groups.values():
        names = [member.call.name for member in group.members if not member.call.routine.is_scalar]
        if names and (label in present or not program.state):
            yield GroupLabel(label, tuple(names), group.why)


def _command(
    program: LoweredProgram, segment: CodeSegment, results: Sequence[int], builder: ScheduleBuilder
) -> CommandStep:
    """`results` are those of the segment's launch: the gate, if any, and then the computed numbers."""
    command, is_gated = segment.command, segment.is_gated
    assert command
    node = command.node
    symbolic = [at for at, number in enumerate(node.numbers) if isinstance(number, ir.Value)]
    computed = [at for at, value in zip(symbolic, command.values, strict=True) if not value.static]
    return CommandStep(
        next(at for at, each in enumerate(program.graph.commands) if each.action is node.action),
        tuple([builder.slots[program.homes.get(memory, memory)] for memory in command.memories]),
        tuple(zip(computed, results[is_gated:], strict=True)),
        results[0] if is_gated else None,
        builder.slots[program.state],
    )
