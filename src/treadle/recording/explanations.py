"""What the compiler made of a program's graph, in words and numbers, whether it was recorded or loaded."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from treadle import ir
from treadle.compiler.analysis.effects import effects_of
from treadle.compiler.programs.aliases import Temporary
from treadle.compiler.programs.runs import HostCommand
from treadle.compiler.roles import roles_of
from treadle.compiler.schedule import LaunchStep, RepeatStep
from treadle.graph import nodes
from treadle.recording.arenas import CAPACITY, slots_of
from treadle.recording.hierarchy import PlanNode, hierarchy, tree_lines
from treadle.recording.portable import webgpu_costs
from treadle.recording.recordings import Recording
from treadle.recording.replays import Replay
from treadle.recording.structures import leaves_of
from treadle.render.canvases import Canvas
from treadle.render.drawings import CLEARING, Drawing
from treadle.render.meshes import Mesh
from treadle.render.pixels import pixels_of
from treadle.runtime import queue
from treadle.runtime.explanations import in_sections
from treadle.runtime.residents import Resident, raw_storage

_PER_DRAW = 4
"""A draw's dispatches: its gate, its vertex checks, its indirect arguments and the draw itself."""


class PlanDescription:
    """Describes one replay.

    `arguments` pairs each storage among the arguments with its parameter's name. `slots` names the arena's
    slots by their storages, and `from_host` has the inputs that the caller passes as plain numbers.
    """

    def __init__(
        self,
        replay: Replay,
        arguments: Iterable[tuple[Any, str]],
        slots: dict[Any, str],
        from_host: Collection[ir.Value],
    ) -> None:
        self._replay, self._slots, self._from_host = replay, slots, from_host
        self._arguments = dict(arguments)

    @classmethod
    def of(cls, recording: Recording, replay: Replay) -> PlanDescription:
        slots = {storage: slot.name for storage, slot in slots_of(recording.arena).items()}
        arguments = [*zip(replay.graph.arguments, recording.array_names, strict=True)]
        arguments += [(storage, name) for name, value in recording.constants for storage in _held_by(value)]
        return cls(replay, arguments, slots, {x for x in replay.graph.inputs if x.is_plain})

    @functools.cached_property
    def nodes(self) -> list[PlanNode]:
        with queue.LOCK:
            return hierarchy(self._replay.nodes, self._from_host)

    def tree(self) -> str:
        return "\n".join([f"program {self._replay.graph.name}", *tree_lines(self.nodes, "  ")])

    @functools.cached_property
    def _webgpu_costs(self) -> list[tuple[int, int]]:
        with queue.LOCK:
            return webgpu_costs(self._replay)

    @property
    def arena_bytes(self) -> int:
        words = max((words for _, words in self._webgpu_costs), default=0)
        return max(self._replay.graph.arena_bytes, min(4 * words, CAPACITY))

    @property
    def max_dispatches(self) -> int:
        runner = self._replay.runner
        if runner.driver.loops_natively:
            dispatches = (count for count, _ in self._webgpu_costs)
        else:
            dispatches = (each.launch.dispatches for each in runner.launches.values())

        def count(step: Any) -> int:
            if isinstance(step, RepeatStep):
                return step.trips * sum(map(count, step.body))
            return next(dispatches) if isinstance(step, LaunchStep) else _PER_DRAW

        return sum(map(count, runner.schedule.steps))

    def explain(self) -> str:
        with queue.LOCK:
            replay, names = self._replay, self._names()
            sections = {
                "Access roles": list(dict.fromkeys(_accesses(replay, names))),
                "Roles of arrays and resources": list(_roles(replay, names)),
                "Subpasses of operations": list(_subpasses(replay)),
                "Fusion groups": list(_groups(replay, names)),
                "Buffers": [*_buffers(replay, names), f"arena: {self.arena_bytes:,} of {CAPACITY:,} bytes"],
                "Loops and indirect plans": list(_launches(replay)),
            }
            heading = f"program {replay.graph.name}, on the {replay.driver.name} tier"
            return in_sections(f"{heading}; at most {self.max_dispatches:,} dispatches on WebGPU", sections)

    def _names(self) -> dict[Any, str]:
        graph, lowered = self._replay.graph, self._replay.lowered
        headers = {x for (x, _), buffer in lowered.runs.buffers.items() if buffer.name.endswith(".count")}
        given = [name + ".count" * (storage in headers) for storage, name in self._arguments.items()]
        names: dict[Any, str] = {
            storage: name if given.count(name) == 1 else f"{name}[{given[:at].count(name)}]"
            for at, (storage, name) in enumerate(zip(self._arguments, given, strict=True))
        }
        names |= {storage: f"result {at}" for at, storage in enumerate(graph.outputs)}
        names |= {storage: f"slot {name}" for storage, name in self._slots.items()}
        counts = {"temporary": 0, "captured": 0}
        drawn = (memory for command in lowered.commands for memory in command.memories)
        for memory in (*(memory for memory, _ in lowered.runs.buffers), *drawn):
            if memory not in names:
                kind = "temporary" if isinstance(memory, Temporary) else "captured"
                names[memory] = f"{kind} {counts[kind]}"
                counts[kind] += 1
        return names


def _held_by(value: Any) -> list[Any]:
    """Returns the storages of a canvas or a mesh, which a recording captures although it is passed them."""
    if isinstance(value, Canvas):
        return [pixels_of(value)]
    parts = leaves_of([*vars(value).values()]) if isinstance(value, Mesh) else ()
    return [raw_storage(each) for each in parts if isinstance(each, Resident)]


def _drawn(command: HostCommand) -> Iterator[tuple[Any, str]]:
    """Yields each memory of a draw or a clear with its role."""
    drawing = command.node.action.run
    assert isinstance(drawing, Drawing)
    pipeline = drawing.pipeline
    target = "blended target" if pipeline.blend else "target"
    roles = ["cleared" if drawing is CLEARING else target + " with a depth test" * (pipeline.depth == "test")]
    roles += ["positions"] * bool(pipeline.positions) + ["indices"] * bool(pipeline.indices)
    roles += ["attribute"] * len(pipeline.attributes)
    for stage in pipeline.stages:
        which = "vertex" if stage is pipeline.vertex else "fragment"
        roles += [f"gathered by the {which} function"] * len(stage.routine.writes)
    return zip(command.memories, roles, strict=True)


def _title(command: HostCommand) -> str:
    return "clear" if command.node.action.run is CLEARING else f"draw {command.node.name}"


def _accesses(replay: Replay, names: dict[Any, str]) -> Iterator[str]:
    for member in replay.lowered.runs.members:
        # Fusion does not look at the indices of a call that it cannot fuse.
        far = "reads" if member.outline.obstacle else "gathers from"
        uses = [
            f"{'writes' if reach.writes else 'reads' if reach.owner else far} {names[memory]}"
            for memory, reach in member.uses()
        ]
        if not member.call.routine.is_scalar:
            yield f"{member.call.name}: {', '.join(uses) or 'uses no array'}"
    for command in replay.lowered.commands:
        canvas, *others = (names[memory] for memory in command.memories)
        yield f"{_title(command)}: " + ", ".join([f"writes {canvas}", *(f"reads {x}" for x in others)])


def _roles(replay: Replay, names: dict[Any, str]) -> Iterator[str]:
    users: dict[Any, dict[str, dict[str, None]]] = {memory: {} for memory in names}
    for member in (each for each in replay.lowered.runs.members if not each.call.routine.is_scalar):
        function = member.call.variant.function
        roles, accesses = roles_of(function), effects_of(function).accesses
        for buffer, memory in zip(function.buffers, member.memories, strict=True):
            for role in roles.get(buffer, ()):
                # Treadle's own routines have no source, and their parameters' names would say nothing.
                is_renamed = buffer.name != names[memory] and any(x.span for x in accesses[buffer])
                user = member.call.name + f" (as {buffer.name})" * is_renamed
                users[memory].setdefault(role, {})[user] = None
    for command in replay.lowered.commands:
        for memory, role in _drawn(command):
            users[memory].setdefault(role, {})[_title(command)] = None
    for memory, found in users.items():
        if found:
            yield f"{names[memory]}: " + "; ".join(f"{role} in {', '.join(x)}" for role, x in found.items())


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
