"""Emits the schedule of a graph that is no program: one launch for each call or fused group."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from treadle import ir, symbolic
from treadle.compiler.builder import ScheduleBuilder
from treadle.compiler.proofs import ProvedCall
from treadle.compiler.schedule import CallSite, FreeStep, LaunchStep, Schedule, TemporarySlot
from treadle.graph.nodes import Allocate, Draw, Fused, Node, Section, flattened, walk


def emit_calls(nodes: list[Node], builder: ScheduleBuilder) -> Schedule:
    for node in walk(nodes):
        if isinstance(node, ProvedCall):
            builder.assume(node.guards, node.numbers)
        elif isinstance(node, Section):
            # Errors and reports name the operation that the user called.
            for call in node.body:
                if isinstance(call, ProvedCall):
                    call.name = node.name
    launches = []
    for node in flattened(nodes):
        if isinstance(node, Allocate):
            _allocate(node, builder)
        elif isinstance(node, Draw):
            from treadle.compiler.draws import DrawCompiler

            launches += DrawCompiler(node, builder).steps()
        else:
            launches.append(_launch(node, builder))
    return builder.finish(_with_frees(launches, builder), builder.numbers(builder.graph.results))


def _allocate(node: Allocate, builder: ScheduleBuilder) -> None:
    array = node.array
    nbytes = array.nbytes if node.nbytes is None else cast(int, builder.known.number(node.nbytes))
    builder.temporary(TemporarySlot(symbolic.expr_of(nbytes), array.itemsize, array.is_blank), [array])


def _launch(node: Node, builder: ScheduleBuilder) -> LaunchStep:
    fused = node if isinstance(node, Fused) else Fused([node], frozenset(), frozenset())
    calls, slots = cast(list[ProvedCall], fused.calls), builder.slots
    first, last = calls[0], calls[-1]
    if node is fused or any(isinstance(number, ir.Op) for number in first.numbers):
        from treadle.compiler.fusion.composites import FusedFunction

        composite = FusedFunction(calls, fused.registers)
        variant, arrays, numbers, known = (
            composite.variant,
            composite.arrays,
            composite.numbers,
            composite.known,
        )
    else:
        variant, arrays, numbers, known = first.variant, first.arrays, first.numbers, first.known()
    scratch = [builder.temporary(TemporarySlot(x.nbytes, x.itemsize)) for x in variant.scratch]
    buffers = (*[slots[array] for array in arrays], *scratch)
    code, buffers, places = builder.emit(variant, numbers, known, buffers)
    return LaunchStep(
        code,
        buffers,
        places,
        builder.results(last.results),
        tuple([_site_of(call, slots) for call in calls]),
        tuple(sorted(slots[array] for array in fused.overwritten)),
    )


def _site_of(call: ProvedCall, slots: Mapping[Any, int]) -> CallSite:
    written = [slots[array] for array in call.written()]
    takes = [slots[array] for array in call.arrays if not (call.clears and slots[array] in written)]
    return CallSite(call.name, tuple(call.variant.sites), tuple(takes), tuple(written))


def _with_frees(launches: Sequence[LaunchStep], builder: ScheduleBuilder) -> Iterator[Any]:
    """Frees each temporary after its last use, so that the next can take its memory."""
    last_use = {slot: step for step in launches for slot in step.buffers if builder.is_own(slot)}
    for step in launches:
        yield step
        if freed := tuple([slot for slot, last in last_use.items() if last is step]):
            yield FreeStep(freed)
