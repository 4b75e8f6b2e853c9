"""Lowers a program's runs of calls, with no control flow between them, and notes the memory that they use."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from treadle import ir
from treadle.compiler.fusion.groups import FusionGroup, Grouping, Member
from treadle.compiler.fusion.outlines import View
from treadle.compiler.fusion.splicing import SplicedCall, splice
from treadle.compiler.programs.aliases import Memory, Temporary
from treadle.compiler.programs.pooling import Pool, word_of
from treadle.compiler.proofs import ProvedCall, proved
from treadle.graph import own_routines
from treadle.graph.nodes import Allocate, ArrayName, Call, Command, Held, as_value

Resolved = tuple[Any, tuple[Memory, ...]]
"""A call, a command or an allocation, with the memory of each array that it mentions."""


@dataclass(eq=False)
class HostCommand(ir.Statement):
    """Marks where the host must queue a command that has no IR form."""

    inputs = ("values",)
    node: Command
    memories: tuple[Memory, ...]
    values: tuple[ir.Value, ...]
    """One for each of the node's numbers that is an IR value."""


def current_values(out: ir.Block, values: Sequence[ir.Value]) -> tuple[ir.Value, ...]:
    """Reads the variables of the graph's numbers at the end of a block, and gives the values there."""
    gets: dict[Any, ir.Get] = {leaf: ir.Get(leaf.var) for leaf in ir.leaves(values) if isinstance(leaf, Held)}
    out += gets.values()
    return ir.substitute(values, gets)


class RunLowering:
    """Fuses the calls of each run, and makes a `SubroutineCall` of each group."""

    def __init__(self, bindings: int | None, fusion: bool) -> None:
        self._fusion = fusion
        self._bindings = bindings
        self.buffers: dict[tuple[Any, View], ir.Buffer] = {}
        self.sites = [ir.CUT_SHORT]
        self.groups: dict[Hashable, tuple[int, FusionGroup]] = {}
        """Each with its label. A group that is lowered for several alias states counts once."""
        self.members: list[Member] = []
        """The calls of all groups, once for each alias state, since each state gives them other memory."""
        self.clock = 0
        """Counts the groups and commands so far."""
        self.lifetimes: dict[Temporary, tuple[int, int]] = {}
        """The clock at each temporary's first and last use."""
        self.cleared: dict[Hashable, bool] = {}
        """For each memory that is used, whether its first use replaces it and its mark."""
        self._zeroers: dict[Hashable, ProvedCall] = {}

    def keep_alive(self, memories: Iterable[Hashable], since: int) -> None:
        for each in memories:
            if isinstance(each, Temporary):
                self.lifetimes[each] = min(since, self.lifetimes.get(each, (since,))[0]), self.clock

    def lower(
        self, run: Sequence[Resolved], outliving: Collection[Memory], why: str | None, *, always_runs: bool
    ) -> ir.Block:
        """`outliving` is the memory that is used later, and `why` says why the first group is apart."""
        out: ir.Block = []
        last_use = {memory: at for at, (_, memories) in enumerate(run) for memory in memories}
        end = 0
        for are_commands, same_kind in groupby(run, lambda each: isinstance(each[0], Command)):
            end += len(part := list(same_kind))
            for node, memories in part if are_commands else ():
                self.clock += 1
                self.keep_alive(memories, self.clock)
                values = current_values(out, [each for each in node.numbers if isinstance(each, ir.Value)])
                out.append(HostCommand(node, memories, values))
                why = f"it follows `{node.name}`, which is a draw"
            if not are_commands:
                new = {memories[0] for node, memories in part if isinstance(node, Allocate)}
                local = {
                    x for x in new if isinstance(x, Temporary) and last_use[x] < end and x not in outliving
                }
                members = self._members(part, local, always_runs)
                # Every group is gated, since even outside loops and branches a failure stops what follows it.
                groups = Grouping(members, local, self._bindings, fusion=self._fusion, is_gated=True).groups
                for group in groups:
                    group.why = why if group is groups[0] else group.why
                    out += self._call(group, always_runs)
        return out

    def _members(self, part: list[Resolved], local: Collection[Memory], always_runs: bool) -> list[Member]:
        """Returns the calls, with those that zero new arrays. No call after these uses the `local` memory.

        An array is zeroed just before its first use, so that the two may fuse, unless that overwrites it all.
        """
        members: list[Member] = []
        unzeroed: dict[Hashable, tuple[Allocate, int]] = {}
        for node, memories in part:
            if isinstance(node, Allocate):
                self.cleared.setdefault(memories[0], always_runs)
                if not node.array.is_blank:
                    unzeroed[memories[0]] = node, len(members)
            elif not _copies_onto_itself(node, memories):
                member = _member(node, memories)
                for memory, reach in member.uses():
                    if (pending := unzeroed.pop(memory, None)) and not reach.overwrites:
                        members.append(self._zeroer(pending[0], memory, reach.view))
                members.append(member)
        for memory, (node, position) in reversed(unzeroed.items()):
            if memory not in local:
                members.insert(position, self._zeroer(node, memory, None))
        return members

    def _zeroer(self, node: Allocate, memory: Hashable, view: View | None) -> Member:
        if view is None or view.unit is None or view.itemsize > 64 or not view.shape:
            word = word_of(node.array)
            view = View((node.array.nbytes // word.size,), word.size, word)
        if (node, view) not in self._zeroers:
            routine = own_routines.zeroer(len(view.shape), view.itemsize, view.unit)
            self._zeroers[node, view] = proved(Call.of(routine, [node.array], list(view.shape), clears=True))
        return Member(self._zeroers[node, view], (memory,))

    def _call(self, group: FusionGroup, always_runs: bool) -> ir.Block:
        """Returns a call of the group's function. Its sites follow all earlier ones, as its failures do."""
        self.clock += 1
        label, _ = self.groups.setdefault(tuple(x.call for x in group.members), (len(self.groups), group))
        self.members += group.members
        first_site = len(self.sites)
        places: dict[tuple[Hashable, View], int] = {}
        spliced: list[SplicedCall] = []
        numbers: list[ir.Value] = []
        for member in group.members:
            call, function, own = member.call, member.call.variant.function, []
            for buffer, memory, reach in zip(
                function.buffers, member.memories, member.outline.reaches, strict=True
            ):
                if (key := (memory, reach.view)) not in self.buffers:
                    shape = tuple(ir.const(ir.I32, extent) for extent in reach.view.shape)
                    self.buffers[key] = replace(buffer, shape=shape)
                own.append(places.setdefault(key, len(places)))
                self.cleared.setdefault(memory, always_runs and call.clears and reach.writes)
            self.keep_alive(
                (memory for memory, _ in member.uses() if memory not in group.registers), self.clock
            )
            spliced.append(
                SplicedCall(function, tuple(own), (None,) * len(call.numbers), len(self.sites) - first_site)
            )
            for site in call.variant.sites[1:]:
                self.sites.append(site._replace(order=len(self.sites), kernel=call.name))
            numbers += map(as_value, call.numbers, (param.type for param in function.params))
        registers = frozenset(place for (memory, _), place in places.items() if memory in group.registers)
        buffers = tuple(self.buffers[key] for key, place in places.items() if place not in registers)
        if len(spliced) > 1 or len(buffers) < len(own):
            function = splice(tuple(spliced), registers, (), False)
        out: ir.Block = []
        results = tuple(ir.Slot("result", result.type) for result in function.results)
        out.append(
            ir.SubroutineCall(function, buffers, current_values(out, numbers), results, first_site - 1, label)
        )
        return out + [ir.Set(held.var, result) for held, result in zip(call.results, results, strict=False)]


def _member(call: ProvedCall, memories: tuple[Memory, ...]) -> Member:
    for array, memory, writes in zip(call.arrays, memories, call.routine.writes, strict=True):
        if writes and memories.count(memory) > 1 and not isinstance(array, Pool):
            raise TypeError(
                f"kernel `{call.name}`: the same Resident is passed twice, on some path through its "
                "program; pass td.copy() of it"
            )
    scratch = (Temporary(ArrayName(buffer.nbytes, buffer.itemsize)) for buffer in call.variant.scratch)
    return Member(call, (*memories, *scratch))


def _copies_onto_itself(call: Call, memories: tuple[Memory, ...]) -> bool:
    """As `x.write(u)` does where a loop has left `u` as `x`. A pool is many arrays in one memory."""
    is_copy = call.clears and len(memories) == 2
    return is_copy and memories[0] == memories[1] and not isinstance(call.arrays[0], Pool)
