"""`plan.explain()`: what the compiler made of a program, in words."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from treadle import ir
from treadle.compiler.programs.aliases import Temporary
from treadle.graph import nodes
from treadle.recording.arenas import Arena, slots_of
from treadle.recording.portable import PlannedCall
from treadle.recording.replays import Replay
from treadle.runtime.explanations import in_sections


def explain(plan: PlannedCall, arena: Arena, max_dispatches: int) -> str:
    replay = plan.replay
    names = _names(plan)
    sections = {
        "Access roles": list(_roles(replay, names)),
        "Subpasses of operations": list(_subpasses(replay)),
        "Fusion groups": list(_groups(replay, names)),
        "Buffers": [
            *_buffers(replay, names),
            f"arena: {arena.byte_length:,} of {arena.capacity_byte_length:,} bytes",
        ],
        "Loops and indirect plans": list(_launches(replay)),
    }
    heading = f"program {replay.graph.name}, on the {replay.driver.name} tier"
    return in_sections(f"{heading}; at most {max_dispatches:,} dispatches on WebGPU", sections)


def _names(plan: PlannedCall) -> dict[Any, str]:
    graph, given = plan.recording.graph, plan.invocation.names
    names: dict[Any, str] = {
        storage: name if given.count(name) == 1 else f"{name}[{given[:at].count(name)}]"
        for at, (storage, name) in enumerate(zip(graph.arguments, given, strict=True))
    }
    names |= {storage: f"result {at}" for at, storage in enumerate(graph.outputs)}
    names |= {storage: f"slot {slot.name}" for storage, slot in slots_of(plan.recording.arena).items()}
    counts = {"temporary": 0, "captured": 0}
    for memory, _ in plan.replay.lowered.runs.buffers:
        if memory not in names:
            kind = "temporary" if isinstance(memory, Temporary) else "captured"
            names[memory] = f"{kind} {counts[kind]}"
            counts[kind] += 1
    return names


def _roles(replay: Replay, names: dict[Any, str]) -> Iterator[str]:
    for _, group in replay.lowered.runs.groups.values():
        for member in group.members:
            roles = [
                f"{'writes' if reach.writes else 'reads' if reach.owner else 'gathers from'} {names[memory]}"
                for memory, reach in member.uses()
            ]
            if not member.call.routine.is_scalar:
                yield f"{member.call.name}: {', '.join(roles) or 'uses no array'}"


def _subpasses(replay: Replay) -> Iterator[str]:
    for node in nodes.walk(replay.lowered.nodes):
        if isinstance(node, nodes.Section) and node.kind == "call":
            steps = (each for each in nodes.walk(node.body) if isinstance(each, nodes.Call))
            yield f"{node.name}: {', '.join(step.name for step in steps if not step.routine.is_scalar)}"


def _groups(replay: Replay, names: dict[Any, str]) -> Iterator[str]:
    for _, group in replay.lowered.runs.groups.values():
        if calls := [member.call.name for member in group.members if not member.call.routine.is_scalar]:
            held = sorted(names[memory] for memory in group.registers)
            yield " + ".join(calls) + f", with {', '.join(held)} in registers" * bool(held)
            yield from [f"  apart because {group.why}"] if group.why else []


def _buffers(replay: Replay, names: dict[Any, str]) -> Iterator[str]:
    for memory, name in names.items():
        if not isinstance(memory, Temporary) and memory not in replay.graph.slots:
            fate = "new at each replay" if memory in replay.graph.outputs else "retained by the caller"
            yield f"{name}: {memory.nbytes:,} bytes, {fate}"
    for users in replay.lowered.allocations:
        size, fate = max(each.array.nbytes for each in users), "shared, and " * (len(users) > 1)
        listed = ", ".join(names.get(each, "a temporary") for each in users)
        yield f"{listed}: {size:,} bytes, {fate}retained by the plan"


def _launches(replay: Replay) -> Iterator[str]:
    for loop, is_dynamic in replay.lowered.dynamic_loops.items():
        how = (
            "dynamic: each child's indirect dispatch is gated"
            if is_dynamic
            else "unroll: direct dispatches test the predicate"
        )
        yield f"loop {loop.name}: {'a native loop here; on WebGPU, ' * replay.driver.loops_natively}{how}"
    for _, group in replay.lowered.runs.groups.values():
        member = group.members[0]
        if any(not isinstance(extent, ir.Const) for extent in member.outline.extents):
            yield f"{member.call.name}: indirect, sized on the device, with 12 bytes of private arguments"
    for node in nodes.walk(replay.graph.nodes):
        if isinstance(node, nodes.Command):
            is_indirect = isinstance(node.numbers[node.action.gate], ir.Value)
            how = "an indirect draw, with 16 or 20 bytes of private arguments" if is_indirect else "a draw"
            yield f"{node.name}: {how}"
