"""A program as IR functions over planned memory. It is one function, unless the program draws."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace

from treadle import ir
from treadle.compiler.analysis.effects import Effects
from treadle.compiler.passes.simplify import simplify
from treadle.compiler.passes.subroutines import CallRewriter, specialise_subroutines
from treadle.compiler.programs.aliases import Temporary
from treadle.compiler.programs.control_flow import ControlFlowLowering, TooManyAliasStates
from treadle.compiler.programs.pooling import Pooling, Relocator
from treadle.compiler.programs.runs import HostCommand, RunLowering, current_values
from treadle.compiler.programs.segments import CodeSegment, cut, segments_in, shared_variables
from treadle.compiler.proofs import CodeGenerator, ProvedCall
from treadle.compiler.schedule import CompileOptions
from treadle.errors import CompileError, Declined
from treadle.graph.graphs import Graph
from treadle.graph.nodes import ArrayName, LoopNode, Node, walk

_STATE_SLOT = 8


class LoweredProgram:
    """A program on its way to IR. `compiler/pipeline.py` calls its three passes, which raise `Declined`."""

    def __init__(self, graph: Graph, nodes: list[Node]) -> None:
        self.graph, self.nodes = graph, nodes
        self.conflicts = [x for n in walk(nodes) if isinstance(n, ProvedCall) for x in n.variant.conflicts]
        self.homes: dict[Hashable, ArrayName] = {}
        """The memory in which each temporary lives."""
        self.array_of: dict[ir.Buffer, ArrayName] = {}
        self.private: set[ArrayName] = set()
        """The memory that no command sees, and that therefore needs no mark."""

    def fuse(self, tier: CodeGenerator, options: CompileOptions) -> None:
        """Makes one block of IR: the program's loops and branches around a call of each fusion group."""
        graph = self.graph
        if not tier.fuses and any(isinstance(node, LoopNode) for node in walk(self.nodes)):
            raise Declined("it has no loops on the device, which td.loop needs")

        def follow(nodes: list[Node]) -> ControlFlowLowering:
            self.runs = RunLowering(tier.storage_bindings(options.limits), options.fusion and tier.fuses)
            return ControlFlowLowering(graph, nodes, self.runs, options.peek)

        try:
            lowering = follow(self.nodes)
        except TooManyAliasStates:
            lowering = follow(Pooling(graph, self.nodes).nodes)
        self.dynamic_loops, self._body = lowering.dynamic, lowering.out
        self._results = tuple(ir.Var("result", value.type) for value in graph.results)
        self._body += map(ir.Set, self._results, current_values(self._body, graph.results))
        self.commands = [each for each in ir.walk(self._body) if isinstance(each, HostCommand)]

    def plan_memory(self) -> None:
        """Gives each temporary an allocation, which it shares with those whose lifetimes are apart."""
        drawn = {memory for command in self.commands for memory in command.memories}
        self.allocations = _allocations(self.runs.lifetimes, drawn)
        for users in self.allocations:
            nbytes, itemsize = max(x.array.nbytes for x in users), max(x.array.itemsize for x in users)
            self.homes.update(dict.fromkeys(users, home := ArrayName.blank(nbytes, itemsize)))
            self.private.update([] if users[0] in drawn else [home])
        first: dict[ArrayName, ir.Buffer] = {}
        for (memory, _), buffer in self.runs.buffers.items():
            if isinstance(memory, ArrayName) or memory in self.homes:
                array = self.array_of[buffer] = self.homes.get(memory, memory)
                buffer.alias_of = first.get(array)
                first.setdefault(array, buffer)

    def lower(self) -> None:
        """Cuts the block at its commands, and makes a function of each segment."""
        self.parts = cut(self._with_arena(self._body, self.commands), self._results)
        segments = segments_in(self.parts)
        offsets = {var: _STATE_SLOT * at for at, var in enumerate(shared_variables(segments))}
        self._state = ir.Buffer("state", (ir.ONE,), _STATE_SLOT * max(len(offsets), 1), None)
        self.state = ArrayName.blank(self._state.itemsize) if self.commands else None
        """Holds the variables that live across a command, and passes marks from function to function."""
        if self.state:
            self.array_of[self._state] = self.state
        self.functions = {segment: self._function(segment, offsets) for segment in segments}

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
        inliner = CallRewriter(lambda call: call if offsets.keys().isdisjoint(call.buffers) else None)
        places = {buffer: (arena, ir.ZERO, offset) for buffer, offset in offsets.items()}
        return zeros + Relocator(places).block(inliner.block(body))

    def _function(self, segment: CodeSegment, offsets: Mapping[ir.Var, int]) -> ir.Function:
        """The variables in `offsets` are loaded from the state as it starts, and stored there as it ends."""
        loads, stores, assigned = [], [], Effects(segment.body).assigned
        for var, offset in offsets.items():
            stored = ir.U32 if var.type is ir.BOOL else var.type
            place = (self._state, (ir.ZERO,), ir.const(ir.I32, offset), stored)
            loads += [load := ir.Load(*place), ir.Set(var, ir.cast(load, var.type))]
            if var in assigned:
                stores += [read := ir.Get(var), ir.Store(*place, ir.cast(read, stored))]
        gets = tuple(map(ir.Get, segment.results))
        body = [ir.Attempt([*loads, *segment.body, *stores]), *gets]
        function = ir.Function(self.graph.name, (), tuple(self.graph.inputs), body, gets)
        function = simplify(specialise_subroutines(function))
        used = [buffer for buffer in Effects(function.body).accesses if buffer.space == "storage"]
        return replace(function, buffers=tuple(dict.fromkeys([*(buffer.memory for buffer in used), *used])))


def _allocations(
    lifetimes: Mapping[Temporary, tuple[int, int]], apart: Collection[Hashable]
) -> list[list[Temporary]]:
    """Returns sets of temporaries that can take turns in one allocation. Those `apart` share none."""
    sizes: dict[Temporary, int] = {}
    users: dict[Temporary, list[Temporary]] = {}
    for each in sorted(lifetimes, key=lambda each: lifetimes[each][0]):
        need, start = each.array.nbytes, lifetimes[each][0]
        free = (
            x for x in users if lifetimes[users[x][-1]][1] < start and each not in apart and x not in apart
        )
        # The smallest that is large enough, or else the one that must grow least. Its first user names it.
        best = min(free, key=lambda x: (sizes[x] < need, abs(sizes[x] - need)), default=each)
        users.setdefault(best, []).append(each)
        sizes[best] = max(sizes.get(best, 0), need)
    return list(users.values())
