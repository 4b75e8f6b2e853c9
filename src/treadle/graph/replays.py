"""A recorded program, compiled for one tier, with the memory that it owns."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from treadle import ir
from treadle.backends.base import DeviceNumber, Driver, Launch
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.passes.simplify import simplify
from treadle.compiler.passes.specialise import Specialised
from treadle.compiler.programs import places, segments
from treadle.compiler.programs.bodies import ArenaAccesses, Bodies, HostCommand
from treadle.compiler.programs.lowering import Lowering, TooManyScenes
from treadle.compiler.programs.places import Temporary
from treadle.compiler.programs.pools import Pooling
from treadle.errors import CompileError, Declined
from treadle.graph.nodes import Call, Input, Loop, Node, walk
from treadle.graph.symbols import evaluator, standardised
from treadle.lang.types import TupleType, scalar_type
from treadle.runtime import calls, reports
from treadle.runtime.routines import Plan, Variant
from treadle.runtime.scalar_maths import apply
from treadle.runtime.scalars import Scalar, where
from treadle.runtime.settings import Settings
from treadle.runtime.storage import Storage, blank_storage

_STATE_SLOT = 8


@dataclass
class Graph:
    """What a recording leaves."""

    name: str
    nodes: list[Node]
    inputs: list[Input]
    results: list[ir.Value]
    arguments: list[Storage]
    outputs: list[Storage]
    """Stand-ins for the arrays that each replay is given, and for those that it makes."""
    kept: list[Storage] = field(default_factory=list)
    """Born in the program, and still held by the host."""
    slots: dict[Storage, int] = field(default_factory=dict)
    """The arena's, with their offsets."""
    arena_bytes: int = 0


class Segment:
    """One function of a program: all of it, unless it draws."""

    def __init__(self, replay: Replay, code: segments.Code, state: Mapping[ir.Var, int]) -> None:
        self.name = replay.graph.name
        self.code = code
        self._replay = replay
        body = self._with_state(code, state)
        gets = tuple(map(ir.Get, code.results))
        function = simplify(
            ir.Function(self.name, (), tuple(replay.graph.inputs), [ir.Attempt(body), *gets], gets)
        )
        effects = Effects(function.body)
        used = [buffer for buffer in effects.accesses if buffer.space == "storage"]
        function.buffers = tuple(dict.fromkeys([*(buffer.memory for buffer in used), *used]))
        self.storages = [
            storage
            for storage in dict.fromkeys(map(replay.storage_of.get, function.buffers))
            if storage and storage not in replay.private
        ]
        """Those that it takes as operands."""
        written = {replay.storage_of[buffer] for buffer in effects.written if buffer.space == "storage"}
        if replay.state and replay.state not in self.storages:
            self.storages.append(replay.state)
        self.writes = tuple(storage in written or storage is replay.state for storage in self.storages)
        self.result = TupleType([scalar_type(var.type) for var in code.results]) if gets else None
        self.variant = Variant(Specialised(function, tuple(replay.bodies.sites), ()), replay.conflicts)
        self.plans: dict[tuple[int, ...], Plan] = {}

    def _with_state(self, code: segments.Code, state: Mapping[ir.Var, int]) -> ir.Block:
        """The variables that cross a draw wait in an array, which also passes the marks along."""
        effects, buffer = Effects(code.body), self._replay.state_buffer
        loads, stores = [], []
        for var, offset in state.items():
            place = (
                buffer,
                (ir.ZERO,),
                ir.const(ir.I32, offset),
                ir.U32 if var.type is ir.BOOL else var.type,
            )
            loads += [load := ir.Load(*place), ir.Set(var, ir.cast(load, var.type))]
            if var in effects.assigned:
                stores += [read := ir.Get(var), ir.Store(*place, ir.cast(read, place[-1]))]
        return [*loads, *code.body, *stores]

    def plan(self, numbers: Sequence[Any], settings: Settings) -> Plan | None:
        """None if a number is on another tier's device. Raises `Declined`."""
        driver = self._replay.driver
        on_device = tuple([at for at, each in enumerate(numbers) if type(each) is DeviceNumber])
        if on_device and any(numbers[at].driver is not driver for at in on_device):
            return None
        if on_device not in self.plans:
            params = frozenset(self.variant.function.params[at] for at in on_device)
            launch = self.variant.prepare(driver, params, settings.limits, {})
            groups = self._groups(launch)
            launch = launch._replace(
                run=self._with_handles(launch.run), groups=list(groups.values()), labels=list(groups)
            )
            self.plans[on_device] = Plan(self.variant, driver, launch)
        return self.plans[on_device]

    def _with_handles(self, run: Any) -> Any:
        """Several buffers may be one operand, and the private memory is no operand at all."""
        replay, count = self._replay, len(self.storages)
        storages = [replay.storage_of[buffer] for buffer in self.variant.function.buffers]
        private = [storage for storage in dict.fromkeys(storages) if storage in replay.private]
        order = [(self.storages + private).index(storage) for storage in storages]
        pick = (
            operator.itemgetter(*order) if len(order) > 1 else lambda handles: [handles[at] for at in order]
        )
        own_handles = functools.cache(
            lambda driver=replay.driver: tuple(storage.handle_on(driver) for storage in private)
        )
        return lambda *passed: run(*pick(passed[:count] + own_handles()), *passed[count:])

    def _groups(self, launch: Launch) -> dict[int, reports.Group]:
        labels = {each.label for each in ir.walk(self.variant.function.body) if isinstance(each, ir.Parallel)}
        tier, found = self._replay.driver.name, {}
        for label, group in self._replay.bodies.groups.values():
            names = [member.call.name for member in group.members if not member.call.routine.is_scalar]
            if names and (label in labels or not self._replay.state):
                workgroup, indirect = (launch.loops or {}).get(label) or (None, False)
                found[label] = reports.Group(names, tier, workgroup, indirect, group.why)
        return found


class Replay:
    """`same` are the arguments that the program also captured. Callers hold the queue's lock."""

    def __init__(
        self, graph: Graph, same: Mapping[Storage, Storage], driver: Driver, settings: Settings
    ) -> None:
        self.graph = graph
        self.driver = driver
        self._settings = settings
        if not driver.fuses and any(isinstance(node, Loop) for node in walk(graph.nodes)):
            raise Declined("it has no loops on the device, which td.loop needs")
        lasting = {*graph.outputs, *graph.kept}
        try:
            self._lower(graph.nodes, lasting, same)
        except TooManyScenes:
            self._lower(Pooling(graph.nodes, lasting, same, settings).nodes, lasting, same)
        bodies = self.bodies
        body, holders = self.lowering.out, tuple(ir.Var("result", value.type) for value in graph.results)
        body += map(ir.Set, holders, bodies.values(body, graph.results))
        halts = [each for each in ir.walk(body) if isinstance(each, HostCommand)]
        recorded = (node for node in walk(graph.nodes) if isinstance(node, Call))
        self.conflicts = [conflict for call in recorded for conflict in call.variant.conflicts]

        self.storage_of: dict[ir.Buffer, Storage] = {}
        self.private: set[Storage] = set()
        """Memory that only the program's functions see."""
        self._homes: dict[Any, Storage] = {}
        drawn = {memory for halt in halts for memory in halt.memories}
        self._allocate(drawn)
        body = self._with_arena(body, halts)
        self.parts: list[segments.Code | segments.Repeat] = (
            segments.cut(body, holders) if halts else [segments.Code(body, holders)]
        )
        state = {var: _STATE_SLOT * at for at, var in enumerate(segments.shared_variables(self.parts))}
        self.state_buffer = ir.Buffer("state", (ir.ONE,), _STATE_SLOT * max(len(state), 1), None)
        self.state = blank_storage(self.state_buffer.itemsize) if halts else None
        if self.state:
            self.storage_of[self.state_buffer] = self.state
        self.segments = {id(code): Segment(self, code, state) for code in segments.codes(self.parts)}
        given = {*graph.arguments, *graph.outputs}
        used = [
            *(storage for each in self.segments.values() for storage in each.storages),
            *(self._home(m) for halt in halts for m in halt.memories),
        ]
        self.captured = {storage: storage.nbytes for storage in used if storage not in given}
        self.written = {
            storage
            for each in self.segments.values()
            for storage, writes in zip(each.storages, each.writes, strict=True)
            if writes
        }
        self._unmarked = [
            storage
            for storage in dict.fromkeys(used)
            if bodies.cleared.get(storage) or storage is self.state or storage in self._homes.values()
        ]

    def _lower(self, nodes: list[Node], lasting: set[Storage], same: Mapping[Storage, Storage]) -> None:
        settings, driver = self._settings, self.driver
        grouping = settings if driver.fuses else Settings(None, (), None, fusion=False)
        self.bodies = Bodies(grouping, driver.storage_bindings(settings.limits))
        self.lowering = Lowering(nodes, self.bodies, lasting, same, settings.peek)

    def _home(self, memory: Any) -> Storage:
        return self._homes[memory] if isinstance(memory, Temporary) else memory

    def _allocate(self, drawn: set[Any]) -> None:
        self.allocations = places.share(self.bodies.spans, drawn)
        for users in self.allocations:
            storage = blank_storage(
                max(each.storage.nbytes for each in users), max(each.storage.itemsize for each in users)
            )
            self._homes.update(dict.fromkeys(users, storage))
            self.private.update([] if users[0] in drawn else [storage])
        first: dict[Storage, ir.Buffer] = {}
        for (memory, _), buffer in self.bodies.buffers.items():
            if isinstance(memory, Storage) or memory in self._homes:
                storage = self.storage_of[buffer] = self._home(memory)
                buffer.alias_of = first.get(storage)
                first.setdefault(storage, buffer)

    def _with_arena(self, body: ir.Block, halts: Sequence[HostCommand]) -> ir.Block:
        slots = self.graph.slots
        for halt in halts:
            if not slots.keys().isdisjoint(halt.memories):
                raise CompileError(
                    "a draw cannot take a view of the arena",
                    halt.node.span,
                    "Pass the slot itself, as a Scalar.",
                )
        offsets = {buffer: slots[storage] for buffer, storage in self.storage_of.items() if storage in slots}
        if not offsets:
            return body
        # Between two functions, a draw may use the device's own space for scalars.
        arena = ir.Buffer("arena", (ir.ONE,), self.graph.arena_bytes + 7 & ~7, None, is_arena=not halts)
        self.storage_of[arena] = blank_storage(arena.itemsize)
        self.private.add(self.storage_of[arena])
        zeros: ir.Block = [
            ir.Store(arena, (ir.ZERO,), ir.const(ir.I32, offset), buffer.unit, ir.const(buffer.unit, 0))
            for offset, buffer in {offset: buffer for buffer, offset in offsets.items()}.items()
            if buffer.unit
        ]
        return zeros + ArenaAccesses(arena, offsets).block(body)

    def require_captured(self, subject: str) -> None:
        if any(storage.nbytes != nbytes for storage, nbytes in self.captured.items()):
            raise TypeError(f"{subject} uses a Resident that has since been destroyed or resized")

    def compile(self, numbers: Sequence[Any]) -> None:
        """Raises `Declined`."""
        here = [
            0 if type(each) is DeviceNumber and each.driver is not self.driver else each for each in numbers
        ]
        for segment in self.segments.values():
            segment.plan(here, self._settings)

    def run(self, arrays: Mapping[Storage, Any], given: calls.Operands) -> Any:
        """`arrays` has one for each stand-in. Gives a tuple of the results, if there are any."""
        for storage in self._unmarked:
            if isinstance(array := arrays.get(storage, storage), Storage):
                array.mark = None
        return self._run(self.parts, arrays, given, given.is_queued)

    def _run(
        self, parts: Sequence[Any], arrays: Mapping[Storage, Any], given: calls.Operands, is_queued: bool
    ) -> Any:
        results = None
        for part in parts:
            if isinstance(part, segments.Repeat):
                for _ in range(part.trips):
                    (running,) = self._run(part.body, arrays, given, True)
                    if (running._mark and running._mark.failure) or not (
                        running._driver or running._numbers[0]
                    ):
                        break
                continue
            segment, operands = self.segments[id(part)], calls.Operands()
            operands.arrays = [arrays.get(storage, storage) for storage in segment.storages]
            operands.numbers, operands.scalars = given.numbers, given.scalars
            operands.is_queued = is_queued or part is not parts[-1]
            results = calls.execute(segment, operands, segment.result, self._settings)
            if part.halt:
                self._draw(part, list(results or ()), arrays, given)
        return results

    def _draw(
        self, code: segments.Code, results: list[Scalar], arrays: Mapping[Storage, Any], given: calls.Operands
    ) -> None:
        halt = code.halt
        assert halt and self.state
        gate, command = results.pop(0) if code.is_gated else None, halt.node.command
        scalars = self._scalars(halt, iter(results), dict(zip(self.graph.inputs, given.numbers, strict=True)))
        numbers = [next(scalars) if isinstance(each, ir.Value) else each for each in halt.node.numbers]
        if gate is not None:
            numbers[command.gate] = where(gate, numbers[command.gate], 0)
        operands = calls.Operands()
        operands.arrays = [arrays.get(storage, storage) for storage in map(self._home, halt.memories)]
        operands.numbers = [each._numbers[0] if isinstance(each, Scalar) else each for each in numbers]
        operands.scalars = [Scalar(scalar_type(ir.I32), (0,), self.state.mark)] if self.state.mark else []
        operands.is_queued = True
        command.run(operands)

    def _scalars(
        self, halt: HostCommand, results: Iterator[Scalar], inputs: Mapping[Any, Any]
    ) -> Iterator[Scalar]:
        """What follows from the arguments alone is computed where they are, which is mostly on the host."""
        for value in halt.values:
            if value.static:
                standard, params, leaves = standardised([value])
                operands = [Scalar(scalar_type(leaf.type), (inputs[leaf],)) for leaf in leaves]
                yield apply(evaluator(standard, params), scalar_type(value.type), operands)
            else:
                yield next(results)
