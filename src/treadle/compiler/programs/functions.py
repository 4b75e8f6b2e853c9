"""A program as IR functions over planned memory. It is one function, unless the program draws."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from treadle import ir
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.passes.simplify import simplify
from treadle.compiler.passes.subroutines import CallRewriter, specialise_subroutines
from treadle.compiler.programs import places, segments
from treadle.compiler.programs.bodies import ArenaAccesses, Bodies, HostCommand
from treadle.compiler.programs.lowering import Lowering, TooManyScenes
from treadle.compiler.programs.pools import Pooling
from treadle.compiler.proofs import CodeGenerator, ProvedCall
from treadle.compiler.schedule import CompileOptions
from treadle.errors import CompileError, Declined
from treadle.graph.graphs import Graph
from treadle.graph.nodes import ArrayName, LoopNode, Node, walk

_STATE_SLOT = 8


class LoweredProgram:
    """`nodes` are the graph's, expanded and proved. Raises `Declined`."""

    def __init__(self, graph: Graph, nodes: list[Node], tier: CodeGenerator, options: CompileOptions) -> None:
        self.graph, self.nodes = graph, nodes
        if not tier.fuses and any(isinstance(node, LoopNode) for node in walk(nodes)):
            raise Declined("it has no loops on the device, which td.loop needs")
        self.conflicts = [x for n in walk(nodes) if isinstance(n, ProvedCall) for x in n.variant.conflicts]
        lasting = {*graph.outputs, *graph.kept}

        def lower(nodes: list[Node]) -> None:
            self.bodies = Bodies(tier.storage_bindings(options.limits), options.fusion and tier.fuses)
            self.lowering = Lowering(nodes, self.bodies, lasting, graph.aliases, options.peek)

        try:
            lower(nodes)
        except TooManyScenes:
            lower(Pooling(nodes, lasting, graph.aliases).nodes)
        body, holders = self.lowering.out, tuple(ir.Var("result", value.type) for value in graph.results)
        body += map(ir.Set, holders, self.bodies.values(body, graph.results))
        commands = [each for each in ir.walk(body) if isinstance(each, HostCommand)]
        self.homes: dict[Hashable, ArrayName] = {}
        """The memory in which each temporary lives."""
        self.array_of: dict[ir.Buffer, ArrayName] = {}
        self.private: set[ArrayName] = set()
        """The memory that no command sees, and that therefore needs no mark."""
        self._plan_memory({memory for command in commands for memory in command.memories})
        body = self._with_arena(body, commands)
        self.parts: list[segments.CodeSegment | segments.Repeat] = (
            segments.cut(body, holders) if commands else [segments.CodeSegment(body, holders)]
        )
        offsets = {var: _STATE_SLOT * at for at, var in enumerate(segments.shared_variables(self.parts))}
        self._state = ir.Buffer("state", (ir.ONE,), _STATE_SLOT * max(len(offsets), 1), None)
        self.state = ArrayName.blank(self._state.itemsize) if commands else None
        """Holds the variables that live across a command, and passes marks from function to function."""
        if self.state:
            self.array_of[self._state] = self.state
        self.functions = {id(code): self._function(code, offsets) for code in segments.codes(self.parts)}

    def _plan_memory(self, drawn: set[Any]) -> None:
        self.allocations = places.share(self.bodies.spans, drawn)
        for users in self.allocations:
            nbytes, itemsize = max(x.array.nbytes for x in users), max(x.array.itemsize for x in users)
            self.homes.update(dict.fromkeys(users, home := ArrayName.blank(nbytes, itemsize)))
            self.private.update([] if users[0] in drawn else [home])
        first: dict[ArrayName, ir.Buffer] = {}
        for (memory, _), buffer in self.bodies.buffers.items():
            if isinstance(memory, ArrayName) or memory in self.homes:
                array = self.array_of[buffer] = self.homes.get(memory, memory)
                buffer.alias_of = first.get(array)
                first.setdefault(array, buffer)

    def _with_arena(self, body: ir.Block, commands: Sequence[HostCommand]) -> ir.Block:
        slots = self.graph.slots
        for command in commands:
            if not slots.keys().isdisjoint(command.memories):
                remedy = "Pass the slot itself, as a Scalar."
                raise CompileError("a draw cannot take a view of the arena", command.node.span, remedy)
        offsets = {buffer: slots[array] for buffer, array in self.array_of.items() if array in slots}
        if not offsets:
            return body
        # Between two functions, a draw may use the device's own space for scalars.
        arena = ir.Buffer("arena", (ir.ONE,), self.graph.arena_bytes + 7 & ~7, None, is_arena=not commands)
        self.array_of[arena] = ArrayName.blank(arena.itemsize)
        self.private.add(self.array_of[arena])
        zeros: ir.Block = [
            ir.Store(arena, (ir.ZERO,), ir.const(ir.I32, offset), buffer.unit, ir.const(buffer.unit, 0))
            for offset, buffer in {offset: buffer for buffer, offset in offsets.items()}.items()
            if buffer.unit
        ]
        body = CallRewriter(lambda call: call if offsets.keys().isdisjoint(call.buffers) else None).block(
            body
        )
        return zeros + ArenaAccesses(arena, offsets).block(body)

    def _function(self, code: segments.CodeSegment, offsets: Mapping[ir.Var, int]) -> ir.Function:
        loads, stores, assigned = [], [], Effects(code.body).assigned if offsets else {}
        for var, offset in offsets.items():
            stored = ir.U32 if var.type is ir.BOOL else var.type
            place = (self._state, (ir.ZERO,), ir.const(ir.I32, offset), stored)
            loads += [load := ir.Load(*place), ir.Set(var, ir.cast(load, var.type))]
            if var in assigned:
                stores += [read := ir.Get(var), ir.Store(*place, ir.cast(read, stored))]
        gets = tuple(map(ir.Get, code.results))
        body = [ir.Attempt([*loads, *code.body, *stores]), *gets]
        function = ir.Function(self.graph.name, (), tuple(self.graph.inputs), body, gets)
        function = simplify(specialise_subroutines(function))
        used = [buffer for buffer in Effects(function.body).accesses if buffer.space == "storage"]
        return replace(function, buffers=tuple(dict.fromkeys([*(buffer.memory for buffer in used), *used])))
