"""Turns a program's straight runs of calls into IR, and keeps account of the memory that they use."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle import ir
from treadle.compiler.fusion.groups import FusionGroup, Grouping, Member
from treadle.compiler.fusion.outlines import View
from treadle.compiler.fusion.splicing import SplicedCall, splice
from treadle.compiler.programs.places import Lifetime, Memory, Temporary
from treadle.compiler.programs.pools import Pool
from treadle.compiler.proofs import ProvedCall, proved
from treadle.graph import own_routines
from treadle.graph.nodes import Allocate, ArrayName, Call, Command, Held, Step, as_value

Resolved = tuple[Allocate | Step, tuple[Memory, ...]]
"""A node, with the memory of each array that it mentions."""


@dataclass(eq=False)
class HostCommand(ir.Statement):
    """Where the host must queue a command that has no IR form."""

    inputs = ("values",)
    node: Command
    memories: tuple[Memory, ...]
    values: tuple[ir.Value, ...]
    """One for each of the node's numbers that is an IR value."""


class Bodies:
    def __init__(self, bindings: int | None, fusion: bool) -> None:
        self._fusion = fusion
        self._bindings = bindings
        self.buffers: dict[tuple[Any, View], ir.Buffer] = {}
        self.sites = [ir.CUT_SHORT]
        self.groups: dict[Hashable, tuple[int, FusionGroup]] = {}
        """With their labels. The copies that lowering makes of one count once."""
        self.spans: dict[Temporary, Lifetime] = {}
        self.clock = 0
        self.cleared: dict[Memory, bool] = {}
        """For each memory that is used, whether its first use replaces it and its mark."""
        self._zeroers: dict[Hashable, ProvedCall] = {}

    def touch(self, memories: Iterable[Any], first: int) -> None:
        for memory in memories:
            if isinstance(memory, Temporary):
                self.spans[memory] = Lifetime(min(first, self.spans.get(memory, (first,))[0]), self.clock)

    def values(self, out: ir.Block, values: Sequence[ir.Value]) -> tuple[ir.Value, ...]:
        """In terms of what the graph holds now."""
        gets: dict[ir.Value, Any] = {
            leaf: ir.Get(leaf.var) for leaf in ir.leaves(values) if isinstance(leaf, Held)
        }
        out += gets.values()
        return ir.substitute(values, gets) if gets else tuple(values)

    def run(
        self, nodes: Sequence[Resolved], outliving: Collection[Memory], why: str | None, *, is_sure: bool
    ) -> ir.Block:
        """`why` is the reason for the first group. With `is_sure`, these calls run at every replay."""
        out: ir.Block = []
        members: list[Member] = []
        unzeroed: dict[Memory, tuple[Allocate, Member | None]] = {}
        needed = {
            *outliving,
            *(each for node, memories in nodes if isinstance(node, Command) for each in memories),
        }
        new: set[Hashable] = set()

        def flush() -> None:
            for memory, (birth, previous) in reversed(unzeroed.items()):
                if memory in needed or isinstance(memory, ArrayName):
                    members.insert(
                        members.index(previous) + 1 if previous else 0, self._zeroer(birth, memory, None)
                    )
            unzeroed.clear()
            # Even outside loops and branches, a failure stops what follows it.
            grouping = Grouping(members, new - needed, self._bindings, fusion=self._fusion, is_gated=True)
            for position, group in enumerate(grouping.groups):
                group.why = group.why if position else why
                out.extend(self._group(group, is_sure))
            members.clear()
            new.clear()

        for at, (node, memories) in enumerate(nodes):
            if isinstance(node, Allocate):
                new.update(memory for memory in memories if isinstance(memory, Temporary))
                unzeroed.update(
                    {} if node.array.is_blank else {memories[0]: (node, next(reversed(members), None))}
                )
                self.cleared.setdefault(memories[0], is_sure)
            elif isinstance(node, Command):
                needed.update(each for _, later in nodes[at:] for each in later)
                flush()
                self.clock += 1
                self.touch(memories, self.clock)
                symbolic = [number for number in node.numbers if isinstance(number, ir.Value)]
                out.append(HostCommand(node, memories, self.values(out, symbolic)))
                why = f"it follows `{node.name}`, which is a draw"
            elif not _copies_onto_itself(node, memories):
                assert isinstance(node, ProvedCall)
                member = self._member(node, memories)
                for memory, reach in member.uses():
                    if (birth := unzeroed.pop(memory, None)) and not reach.overwrites:  # type: ignore[call-overload]
                        members.append(self._zeroer(birth[0], memory, reach.view))
                members.append(member)
        flush()
        return out

    def _member(self, call: ProvedCall, memories: tuple[Memory, ...]) -> Member:
        written = {memory for memory, writes in zip(memories, call.routine.writes, strict=True) if writes}
        written -= {
            memory for array, memory in zip(call.arrays, memories, strict=True) if isinstance(array, Pool)
        }
        if any(memories.count(memory) > 1 for memory in written):
            raise TypeError(
                f"kernel `{call.name}`: the same Resident is passed twice, on some path through its "
                "program; pass td.copy() of it"
            )
        scratch = []
        for buffer in call.variant.scratch:
            scratch.append(Temporary(ArrayName(buffer.nbytes, buffer.itemsize), 0))
        return Member(call, (*memories, *scratch))

    def _zeroer(self, birth: Allocate, memory: Any, view: View | None) -> Member:
        nbytes = birth.array.nbytes
        if view is None or view.unit is None or view.itemsize > 64 or not view.shape:
            unit = ir.U8 if nbytes % 4 else ir.U32
            view = View((nbytes // unit.size,), unit.size, unit)
        if (birth, view) not in self._zeroers:
            routine = own_routines.zeroer(len(view.shape), view.itemsize, view.unit)
            self._zeroers[birth, view] = proved(
                Call.of(routine, [birth.array], list(view.shape), clears=True)
            )
        return Member(self._zeroers[birth, view], (memory,))

    def _group(self, group: FusionGroup, is_sure: bool) -> ir.Block:
        """Returns a call of the group's function. Its sites follow all earlier ones, as its failures do."""
        self.clock += 1
        label, _ = self.groups.setdefault(tuple(x.call for x in group.members), (len(self.groups), group))
        site_offset, places, spliced, numbers = len(self.sites) - 1, {}, [], []
        for member in group.members:
            call, function = member.call, member.call.variant.function
            uses = zip(function.buffers, member.memories, member.outline.reaches, strict=True)
            own = []
            for buffer, memory, reach in uses:
                if (key := (memory, reach.view)) not in self.buffers:
                    shape = tuple(ir.const(ir.I32, extent) for extent in reach.view.shape)
                    self.buffers[key] = replace(buffer, shape=shape)
                own.append(places.setdefault(key, len(places)))
                self.cleared.setdefault(memory, is_sure and call.clears and reach.writes)
            self.touch((memory for memory, _ in member.uses() if memory not in group.registers), self.clock)
            before = len(self.sites) - 1
            self.sites += (
                x._replace(order=before + x.order, kernel=call.name) for x in call.variant.sites[1:]
            )
            spliced.append(
                SplicedCall(function, tuple(own), (None,) * len(call.numbers), before - site_offset)
            )
            numbers += map(as_value, call.numbers, (param.type for param in function.params))
        registers = frozenset(place for (memory, _), place in places.items() if memory in group.registers)
        keys = [key for key, place in places.items() if place not in registers]
        if len(spliced) > 1 or registers or len(keys) < len(own):
            function = splice(tuple(spliced), registers, (), False)
        out: ir.Block = []
        results = tuple(ir.Slot("result", result.type) for result in function.results)
        buffers, arguments = tuple(self.buffers[key] for key in keys), self.values(out, numbers)
        out.append(ir.SubroutineCall(function, buffers, arguments, results, site_offset, label))
        return out + [ir.Set(held.var, result) for held, result in zip(call.results, results, strict=False)]


def _copies_onto_itself(step: Step, memories: tuple[Memory, ...]) -> bool:
    """As `x.write(u)` does where a loop has left `u` as `x`. A pool is many arrays in one memory."""
    is_copy = isinstance(step, Call) and step.clears and len(memories) == 2
    return is_copy and memories[0] == memories[1] and not isinstance(step.arrays[0], Pool)


class ArenaAccesses(ir.Rewriter):
    """Moves the accesses to each slot, which calls see as an array of one, into the arena."""

    def __init__(self, arena: ir.Buffer, offsets: Mapping[ir.Buffer, int]) -> None:
        super().__init__()
        self._arena = arena
        self._offsets = offsets

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Access) and statement.buffer in self._offsets:
            offset = self.value(statement.offset) + self._offsets[statement.buffer]
            self.emit(self.copy(statement, buffer=self._arena, indices=(ir.ZERO,), offset=offset))
        else:
            super().statement(statement)
